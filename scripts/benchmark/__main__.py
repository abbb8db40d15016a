"""Time our real scripts against TRL's trainers, and our decoding against stock `generate` and vLLM.

    python -m scripts.benchmark --cases grpo4 label --rounds 3

The sides alternate, on the same saved model, rows, precision and lengths. A side's first step is warm-up.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch

from scripts.benchmark.data import ONE_SHAPE, noise_images, write_data
from scripts.benchmark.processes import Result, run_side, run_trl
from scripts.benchmark.sides import ON_GPU, Work

BOX_TOKENS = 31
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CASES = {  # a title; the boxes of each row on a photo, where 0 is prose; completions, where 0 is SFT
    "grpo4": ("whole GRPO step, 4 completions of one box", [1], 4),
    "grpo8": ("whole GRPO step, 8 completions of one box", [1], 8),
    "crowd": ("whole GRPO step, 4 completions of 10 boxes", [10], 4),
    "smolvlm": ("whole GRPO step, SmolVLM-256M, one tile, 4 completions", [0], 4),
    "sft1": ("SFT, one question a photo", [1], 0),
    "sft4": ("SFT, four questions on the same four photos", [1] * 4, 0),
    "label": ("answering one photo with 10 boxes", [10], 1),
    "label_smolvlm": ("answering one photo in prose, SmolVLM-256M", [0], 1),
}


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--model", default="boxes:3", help="any model; boxes:N is the 450M's shape, taught to write N decimals")
    add("--prompts", type=int, default=2 if ON_GPU else 1, help="GRPO prompts a step; SFT takes 4 times as many rows")
    add("--steps", type=int, default=5 if ON_GPU else 1, help="timed steps in a round")
    add("--rounds", type=int, default=1, help="turns that each side takes")
    add("--output", type=Path, help="also write every figure to this JSON file")
    return parser.parse_args()


def run_ours(side: str, work: Work) -> Result:
    result = run_side(side, work)
    if "failed" in result:
        sys.exit(f"{result.get('output', '')}\nerror: our script failed: {result['failed']}")
    return result


def spread(values: list[float], unit: str) -> str:
    """The median of the rounds, and their range."""
    return f"{statistics.median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f})"


def make_work(case: str, args: argparse.Namespace, folder: Path, saved: dict[str, str]) -> Work:
    (_, boxes, generations), model = CASES[case], SMOLVLM if "smolvlm" in case else args.model
    batch, steps = args.prompts * (1 if generations else 4), 1 + args.steps
    images = noise_images(folder, ONE_SHAPE, 2 * (1 + args.rounds) if "label" in case else batch * steps)
    vllm = bool(find_spec("vllm")) and generations > 0 and (ON_GPU or "label" in case or model == SMOLVLM)
    work = Work(model, write_data(folder, images, [len(boxes)], boxes), batch, generations, steps, vllm)
    saved[model] = saved.get(model) or run_ours("export", work)["folder"]
    return replace(work, model=saved[model], length=BOX_TOKENS * boxes[0] + 5 if boxes[0] else 36)


def measure_labelling(work: Work) -> Result:
    results = run_ours("label", work)
    for name, rounds in results.items():
        first, each = ([one[key] for one in rounds] for key in ("first", "each"))
        print(f"  {name}: first token {spread(first, ' s')}, then {spread([1000 * x for x in each], ' ms')} a token")
        if name != "ours":
            print(f"    we decode {spread([x / our['each'] for x, our in zip(each, results['ours'])], '×')} as fast")
    return results


def measure(work: Work, rounds: int) -> Result:
    ours, theirs = [], list[Result]([{}])
    for _ in range(rounds):  # TRL with the settings that worked in the round before
        theirs.append(run_trl(replace(work, **{k: v for k, v in theirs[-1].items() if k in ("vllm", "micro_batch")})))
        ours.append(run_ours("ours", work))

    failure = next((result["failed"] for result in theirs if "failed" in result), None)
    sides = {"ours": ours} if failure else {"ours": ours, "TRL": theirs[1:]}
    seconds = {name: [statistics.median(result["time/step"]) for result in sides[name]] for name in sides}
    for name, results in sides.items():
        memory = spread([result["peak_gb"] for result in results], " GB")
        print(f"  {name}: {spread(seconds[name], ' s')}, {memory}, {results[0]['length']:.0f} tokens each")
    phases = {key[5:]: [value for result in ours for value in result[key]] for key in ours[0] if "time/" in key}
    print("  our phases: " + ", ".join(f"{name} {statistics.median(own):.2f}" for name, own in phases.items()))
    if failure:
        print(f"  no ratio: {failure}")
    else:
        print(f"  {spread([a / b for a, b in zip(seconds['TRL'], seconds['ours'])], '×')} as fast as TRL")
    return sides


def main() -> None:
    args = parse_args()
    hardware = f"{torch.cuda.get_device_name()}, bf16" if ON_GPU else f"CPU, {os.cpu_count()} cores, fp32"
    print(hardware)
    results: Result = {"hardware": hardware}
    saved: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for case in args.cases:
            print(CASES[case][0], flush=True)
            work = make_work(case, args, Path(tempfile.mkdtemp(dir=scratch)), saved)
            results[case] = measure_labelling(work) if "label" in case else measure(work, args.rounds)
            if args.output:
                args.output.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
