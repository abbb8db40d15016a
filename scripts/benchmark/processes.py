"""Running one side in a process of its own, within the machine's memory and a deadline."""

import json
import math
import os
import sys
import tempfile
import time
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from scripts.benchmark.sides import ON_GPU, Work

Result = dict[str, Any]
SPARE_MEMORY = 2**30  # a side that leaves less is stopped: a machine without swap would hang


def run_process(command: list[str], result: Path, deadline: float = math.inf) -> Result:
    """What the command writes to `result`, or else why it "failed". `deadline` is on `time.monotonic`."""
    with tempfile.TemporaryFile("w+") as log:
        # Huge pages make torch's large CPU tensors cheaper to allocate, for all sides alike.
        child = psutil.Popen(command, stdout=log, stderr=log, env={"THP_MEM_ALLOC_ENABLE": "1", **os.environ})
        while child.poll() is None:
            time.sleep(0.1)
            if (late := time.monotonic() > deadline) or psutil.virtual_memory().available < SPARE_MEMORY:
                for process in (*child.children(recursive=True), child):
                    process.kill()
                child.wait()
                return {"failed": "out of time" if late else "out of memory"}
        if child.returncode == 0:
            return json.loads(result.read_text())
        log.seek(0)
        output = log.read()
    errors = [line.strip() for line in output.splitlines() if "error" in line.lower()]
    cause = errors[-1][:200] if errors else f"exit {child.returncode}, perhaps out of memory"
    return {"failed": cause, "output": output[-4000:]}


def run_side(side: str, work: Work, deadline: float = math.inf) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "scripts.benchmark.sides", side, json.dumps(asdict(work)), folder]
        return run_process(command, Path(folder) / "result.json", deadline)


def run_trl(work: Work, deadline: float = math.inf) -> Result:
    """TRL at the first of its settings that works, the fastest first: from `work.micro_batch`, or the whole step."""
    if not (find_spec("trl") and find_spec("datasets")):
        return {"failed": "trl is not installed"}
    rows = work.micro_batch or work.batch * max(1, work.generations)
    for vllm in (True, False) if work.vllm and ON_GPU else (False,):  # TRL cannot update the CPU build's weights
        for micro_batch in (size for size in (rows, rows // 2, rows // 4) if size):
            result = run_side("trl", replace(work, vllm=vllm, micro_batch=micro_batch), deadline)
            if "failed" not in result:
                return result | {"micro_batch": micro_batch, "vllm": vllm}
            print(f"  TRL{' with vLLM' * vllm} at micro-batch {micro_batch} failed: {result['failed']}", flush=True)
            if "memory" not in result["failed"].lower():
                break
    return result
