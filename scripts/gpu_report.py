"""Checks a machine on `random:` models, and times a step beside TRL's. gpu_check.sh runs this if it has no flags."""

import statistics
import sys
import tempfile
import time
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import torch

from nanoground.errors import UserError, run_main
from nanoground.model.devices import refuse_unusable_gpus
from nanoground.writing import write_json
from scripts.benchmark.data import mixed_data
from scripts.benchmark.processes import Result, run_process, run_side, run_trl
from scripts.benchmark.sides import ON_GPU, Work

SECONDS = 460  # a part that is not done by then is stopped, and reported as out of time
PACKAGES = ("torch", "transformers", "accelerate", "vllm", "trl")


def run_checks(engine: str, data: str, folder: Path, deadline: float) -> Result:
    """Runs gpu_check.py's checks of one rollout engine in a new process, and prints a line for each."""
    if engine == "vllm" and not find_spec("vllm"):
        return {"skipped": "vLLM is not installed, so neither it nor its sleep was checked"}
    command = [sys.executable, "-m", "scripts.gpu_check", "tiny", data, str(folder / engine), engine]
    (folder / engine).mkdir()
    result = run_process(command, folder / engine / "result.json", deadline)
    for check in result.get("checks", ()):
        verdict = "ok  " if check["ok"] else "FAIL"
        print(f"{verdict} {engine}, {check.get('model', 'GRPO')}: {check['check']}: {check['value']}")
    return result


def largest_model_that_fits() -> str:
    """Returns the name of the largest random LFM2-VL that this GPU can train; without a GPU, of the tiny one."""
    memory = torch.cuda.get_device_properties(0).total_memory if ON_GPU else 0
    if memory > 75e9:
        return "random:lfm2-vl-1.6b"
    if memory > 23e9:
        return "random:lfm2-vl-450m"
    return "random:lfm2-vl-tiny"


def time_steps(data: str, prompts: int, profile: Path, deadline: float) -> dict[str, Result]:
    """Times GRPO steps of `prompts` prompts with 4 completions each, in our trainer and in TRL's.

    Returns the results under "ours" and "trl", or under "export" why the model could not be saved for them.
    """
    model = largest_model_that_fits()
    work = Work(model, data, prompts, generations=4, steps=3, vllm=ON_GPU and bool(find_spec("vllm")))
    exported = run_side("export", work, deadline)
    if "failed" in exported:
        return {"export": exported}
    work.model = exported["folder"]

    ours = run_side("ours", replace(work, profile=str(profile)), deadline)
    ours |= {"model": model, "prompts": prompts, "rollout": "vllm" if work.vllm else "transformers"}
    if not (find_spec("trl") and find_spec("datasets")):
        return {"ours": ours, "trl": {"skipped": "TRL is not installed, so there is no ratio"}}
    trl_work = replace(work, steps=2, vllm=False, micro_batch=4)  # TRL 1.20 cannot send LFM2-VL's weights to vLLM
    return {"ours": ours, "trl": run_trl(trl_work, deadline)}


def passed(part: Result) -> bool:
    """Returns whether a part of the report ran without an error and without a failed check."""
    return "failed" not in part and all(check["ok"] for check in part.get("checks", ()))


def main(output: Path) -> None:
    """Runs every part, and writes gpu_check.json and profile.txt into `output`. Raises if one of our parts failed."""
    refuse_unusable_gpus()
    began = time.monotonic()
    deadline = began + SECONDS
    output.mkdir(parents=True, exist_ok=True)
    prompts = 32 if ON_GPU else 2  # the published recipe has 32
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        data = mixed_data(folder, max(prompts, 4))
        parts = {engine: run_checks(engine, data, folder, deadline) for engine in ("transformers", "vllm")}
        parts |= time_steps(data, prompts, output / "profile.txt", deadline)

    step_seconds = {}
    for name, part in parts.items():
        if "time/step" in part:
            step_seconds[name] = statistics.median(part["time/step"])
            print(f"{name}: {step_seconds[name]:.2f} s a step, {part['peak_gb']:.1f} GB at the peak")
        elif "skipped" in part:
            print(f"{name}: {part['skipped']}")
        elif "failed" in part:
            print(f"{part.get('output', '')}{name}: failed: {part['failed']}")

    ok = all(passed(part) for name, part in parts.items() if name != "trl")  # TRL's failure is not the machine's
    device = torch.cuda.get_device_name() if ON_GPU else "cpu"
    versions = {name: metadata.version(name) if find_spec(name) else None for name in PACKAGES}
    both_timed = "ours" in step_seconds and "trl" in step_seconds
    report = {
        "ok": ok,
        "device": device,
        "versions": versions,
        "speed_against_trl": step_seconds["trl"] / step_seconds["ours"] if both_timed else None,
        "seconds": time.monotonic() - began,
        **parts,
    }
    write_json(output / "gpu_check.json", report)
    print(f"on {device}; see {output / 'gpu_check.json'} and {output / 'profile.txt'}")
    if not ok:
        raise UserError("a check failed; do not start the long run")


if __name__ == "__main__":
    run_main(lambda: main(Path(sys.argv[1])))
