"""Runs one side of the benchmark in a process of its own, within the machine's memory and a deadline."""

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

Result = dict[str, Any]  # a side's measurements, or under "failed" the reason why there are none
SPARE_MEMORY = 2**30  # a side that leaves less is stopped, since a machine without swap would hang


def wait_or_kill(child: psutil.Popen, deadline: float) -> str | None:
    """Waits for a process, and kills it and its children if time or memory runs out. Returns why, if it did."""
    while child.poll() is None:
        time.sleep(0.1)
        late = time.monotonic() > deadline
        if late or psutil.virtual_memory().available < SPARE_MEMORY:
            for process in (*child.children(recursive=True), child):
                process.kill()
            child.wait()
            return "out of time" if late else "out of memory"
    return None


def run_process(command: list[str], result_file: Path, deadline: float = math.inf) -> Result:
    """Runs a command, and returns the JSON that it wrote to `result_file`, or else {"failed": the cause}.

    `deadline` is a time on the clock of `time.monotonic`.
    """
    # Huge pages make torch's large CPU tensors cheaper to allocate, for all sides alike.
    environment = {"THP_MEM_ALLOC_ENABLE": "1", **os.environ}
    with tempfile.TemporaryFile("w+") as log:
        child = psutil.Popen(command, stdout=log, stderr=log, env=environment)
        why_killed = wait_or_kill(child, deadline)
        if why_killed:
            return {"failed": why_killed}
        if child.returncode == 0:
            return json.loads(result_file.read_text())
        log.seek(0)
        output = log.read()
    errors = [line.strip() for line in output.splitlines() if "error" in line.lower()]
    cause = errors[-1][:200] if errors else f"exit {child.returncode}, perhaps out of memory"
    return {"failed": cause, "output": output[-4000:]}


def run_side(side: str, work: Work, deadline: float = math.inf) -> Result:
    """Runs the function of sides.py that `side` names on this work, in a new process, and returns its result."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "scripts.benchmark.sides", side, json.dumps(asdict(work)), folder]
        return run_process(command, Path(folder) / "result.json", deadline)


def run_trl(work: Work, deadline: float = math.inf) -> Result:
    """Times TRL with the fastest settings that work, and returns its result together with those settings.

    It tries vLLM before transformers. The micro-batch starts at `work.micro_batch`, or at the whole step, and is
    halved up to twice if memory runs out.
    """
    if not (find_spec("trl") and find_spec("datasets")):
        return {"failed": "trl is not installed"}
    largest = work.micro_batch or work.sequences_per_step
    micro_batches = [size for size in (largest, largest // 2, largest // 4) if size]
    vllm_choices = [True, False] if work.vllm and ON_GPU else [False]  # TRL cannot update the CPU build's weights
    for vllm in vllm_choices:
        for micro_batch in micro_batches:
            result = run_side("trl", replace(work, vllm=vllm, micro_batch=micro_batch), deadline)
            if "failed" not in result:
                return result | {"micro_batch": micro_batch, "vllm": vllm}
            name = "TRL with vLLM" if vllm else "TRL"
            print(f"  {name} at micro-batch {micro_batch} failed: {result['failed']}", flush=True)
            if "memory" not in result["failed"].lower():
                break
    return result
