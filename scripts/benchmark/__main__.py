"""Time our real scripts against TRL's trainers, on the same model, rows, precision and lengths.

    python -m scripts.benchmark --photos coco/val2017      every case; about an hour and 22 GB on 2 CPU cores
    python -m scripts.benchmark --cases grpo4 calls --rounds 3

The sides alternate, each in a process of its own. A side's first step is warm-up and is not timed.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch

from scripts.benchmark.calls import count_calls
from scripts.benchmark.data import ONE_SHAPE, noise_images, real_images, write_data
from scripts.benchmark.processes import Result, run_side, run_trl
from scripts.benchmark.sides import Work

ON_GPU = torch.cuda.is_available()
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CASES = {
    "grpo4": "whole GRPO step, 4 completions",
    "grpo8": "whole GRPO step, 8 completions",
    "smolvlm": "whole GRPO step, SmolVLM-256M, one tile, 4 completions",
    "sft1": "SFT, one question a photo",
    "sft4": "SFT, four questions on the same four photos",
    "photos": "SFT, one question a photo, on real photos of mixed shapes",
    "calls": "operator calls in one training pass",
    "scale": "ten times the prompts a step",
}


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--model", default="random:lfm2-vl-1.6b" if ON_GPU else "random:lfm2-vl-450m")
    add("--prompts", type=int, default=2 if ON_GPU else 1, help="GRPO prompts a step; SFT takes 4 times as many rows")
    add("--steps", type=int, default=5 if ON_GPU else 1, help="timed steps in a round")
    add("--rounds", type=int, default=1, help="turns that each side takes")
    add("--photos", type=Path, help="a folder of JPEGs, for the case of that name")
    add("--output", type=Path, help="also write every figure to this JSON file")
    return parser.parse_args()


def matmul_rate() -> float:
    """The best FLOP/s of a large matrix product, in the precision that training uses."""
    size, device, dtype = (8192, "cuda", torch.bfloat16) if ON_GPU else (2048, "cpu", torch.float32)
    a, b = torch.randn(2, size, size, device=device, dtype=dtype)
    seconds = []
    for _ in range(8):
        began = time.perf_counter()
        (a @ b)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def run_ours(work: Work) -> Result:
    result = run_side("ours", work)
    if "failed" in result:
        sys.exit(f"{result.get('output', '')}\nerror: our script failed: {result['failed']}")
    return result


def median(results: list[Result], key: str) -> float:
    return statistics.median(value for result in results for value in result[key])


def spread(values: list[float], unit: str) -> str:
    """The median of the rounds, and their range."""
    return f"{statistics.median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f})"


def make_work(case: str, args: argparse.Namespace, folder: Path) -> Work:
    model = {"smolvlm": SMOLVLM, "scale": "random:lfm2-vl-tiny"}.get(case, args.model)
    generations = {"grpo8": 8, "sft1": 0, "sft4": 0, "photos": 0}.get(case, 4)
    batch = 80 if case == "scale" else args.prompts * (1 if generations else 4)
    steps = 1 + (max(args.steps, 5) if case == "scale" else args.steps)
    shared = 4 if case == "sft4" else 1
    # Every step of the real photos sees the same ones, so that the sides' own shuffles give them the same work.
    images = real_images(args.photos, batch) if case == "photos" else noise_images(folder, ONE_SHAPE, batch * steps)
    data = write_data(folder, images, [shared], shared, describe=case == "smolvlm")
    vllm = bool(find_spec("vllm")) and generations > 0 and (ON_GPU or case == "smolvlm")
    work = Work(model, data, batch, generations, steps, vllm, budget=512 if case == "scale" else 0)
    return replace(work, model=run_side("export", work)["folder"])


def measure(case: str, work: Work, rounds: int, rate: float) -> Result:
    ours, theirs = [], []
    for _ in range(rounds):
        if case == "scale":
            theirs.append(run_ours(replace(work, batch=work.batch // 10)))
        else:  # with the settings that worked in the round before
            known = {key: theirs[-1][key] for key in ("vllm", "micro_batch") if theirs and key in theirs[-1]}
            theirs.append(run_trl(replace(work, **known)))
        ours.append(run_ours(work))

    failure = next((result["failed"] for result in theirs if "failed" in result), None)
    sides = {"ours": ours} if failure else {"ours": ours, "a tenth" if case == "scale" else "TRL": theirs}
    seconds = {name: [statistics.median(result["time/step"]) for result in sides[name]] for name in sides}
    for name, results in sides.items():
        memory = spread([result["peak_gb"] for result in results], " GB")
        print(f"  {name}: {spread(seconds[name], ' s')}, {memory}, {results[0]['length']:.0f} tokens each")
    print("  our phases: " + ", ".join(f"{key[5:]} {median(ours, key):.2f}" for key in ours[0] if "time/" in key))
    share = ours[0]["flops"] / median(ours, "time/train") / rate
    print(f"  our training pass's linear layers reach {share:.0%} of the matmul rate", flush=True)
    if failure:
        print(f"  no ratio: {failure}")
    elif case == "scale":
        activations = ours[0]["activation_bytes"] / theirs[0]["activation_bytes"]
        slower = median(ours, "time/step") / median(theirs, "time/step")
        print(f"  against a tenth of the prompts: {slower:.2f}× the time, {activations:.2f}× the activation memory")
    else:
        print(f"  {spread([a / b for a, b in zip(seconds['TRL'], seconds['ours'])], '×')} as fast as TRL")
    return {"ours": ours, "against": theirs}


def main() -> None:
    args, rate = parse_args(), matmul_rate()
    hardware = f"{torch.cuda.get_device_name()}, bf16" if ON_GPU else f"CPU, {os.cpu_count()} cores, fp32"
    print(f"{hardware}; matmul rate {rate / 1e9:.0f} GFLOP/s")
    results: Result = {"hardware": hardware, "matmul_rate": rate}
    for case in args.cases:
        print(CASES[case], flush=True)
        if case == "photos" and not (args.photos and any(args.photos.rglob("*.jpg"))):
            print("  not run: --photos must name a folder of JPEGs")
            continue
        with tempfile.TemporaryDirectory() as folder:
            if case == "calls":
                results[case] = count_calls(Path(folder))
            else:
                results[case] = measure(case, make_work(case, args, Path(folder)), args.rounds, rate)
        if args.output:
            args.output.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
