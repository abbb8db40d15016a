"""scripts/gpu_check.sh with no argument: every check on `random:` models, and a step timed beside TRL's."""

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
    if engine == "vllm" and not find_spec("vllm"):
        return {"skipped": "vLLM is not installed, so neither it nor its sleep was checked"}
    command = [sys.executable, "-m", "scripts.gpu_check", "tiny", data, str(folder / engine), engine]
    (folder / engine).mkdir()
    result = run_process(command, folder / engine / "result.json", deadline)
    for one in result.get("checks", ()):
        print(f"{'ok  ' if one['ok'] else 'FAIL'} {engine}, {one.get('model', 'GRPO')}: {one['check']}: {one['value']}")
    return result


def time_steps(data: str, prompts: int, profile: Path, deadline: float) -> Result:
    """The published recipe's step, of 32 prompts with 4 completions each, on the largest shape that fits."""
    memory = torch.cuda.get_device_properties(0).total_memory if ON_GPU else 0
    model = "random:lfm2-vl-" + ("1.6b" if memory > 75e9 else "450m" if memory > 23e9 else "tiny")
    work = Work(model, data, prompts, generations=4, steps=3, vllm=ON_GPU and bool(find_spec("vllm")))
    parts = {"export": run_side("export", work, deadline)}
    if "failed" in parts["export"]:
        return parts
    work.model = parts.pop("export")["folder"]
    parts["ours"] = run_side("ours", replace(work, profile=str(profile)), deadline)
    parts["ours"] |= {"model": model, "prompts": prompts, "rollout": "vllm" if work.vllm else "transformers"}
    if find_spec("trl") and find_spec("datasets"):  # TRL 1.20 cannot send LFM2-VL's weights to vLLM
        parts["trl"] = run_trl(replace(work, steps=2, vllm=False, micro_batch=4), deadline)
    else:
        parts["trl"] = {"skipped": "TRL is not installed, so there is no ratio"}
    return parts


def main(output: Path) -> None:
    refuse_unusable_gpus()
    began = time.monotonic()
    output.mkdir(parents=True, exist_ok=True)
    prompts = 32 if ON_GPU else 2
    with tempfile.TemporaryDirectory() as scratch:
        folder, deadline = Path(scratch), began + SECONDS
        data = mixed_data(folder, max(prompts, 4))
        parts = {engine: run_checks(engine, data, folder, deadline) for engine in ("transformers", "vllm")}
        parts |= time_steps(data, prompts, output / "profile.txt", deadline)

    seconds = {name: statistics.median(part["time/step"]) for name, part in parts.items() if "time/step" in part}
    for name, part in parts.items():
        if name in seconds:
            print(f"{name}: {seconds[name]:.2f} s a step, {part['peak_gb']:.1f} GB at the peak")
        elif "checks" not in part:
            print(f"{part.get('output', '')}{name}: {part.get('skipped') or 'failed: ' + part['failed']}")
    ours = [part for name, part in parts.items() if name != "trl"]  # TRL's failure says nothing about this machine
    report = {
        "ok": all("failed" not in part and all(one["ok"] for one in part.get("checks", ())) for part in ours),
        "device": torch.cuda.get_device_name() if ON_GPU else "cpu",
        "versions": {name: metadata.version(name) if find_spec(name) else None for name in PACKAGES},
        "speed_against_trl": seconds["trl"] / seconds["ours"] if len(seconds) == 2 else None,
        "seconds": time.monotonic() - began,
        **parts,
    }
    write_json(output / "gpu_check.json", report)
    print(f"on {report['device']}; see {output / 'gpu_check.json'} and {output / 'profile.txt'}")
    if not report["ok"]:
        raise UserError("a check failed; do not start the long run")


if __name__ == "__main__":
    run_main(lambda: main(Path(sys.argv[1])))
