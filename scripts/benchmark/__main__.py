"""Times our real scripts against TRL's trainers, and our decoding against stock `generate` and vLLM.

    python -m scripts.benchmark --cases vote grpo4 --rounds 3

The sides alternate, on the same saved model, rows, precision and lengths. A side's first step is warm-up.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import sys
import tempfile
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import torch

from scripts.benchmark.data import ONE_SHAPE, noise_images, write_data
from scripts.benchmark.processes import Result, run_side, run_trl
from scripts.benchmark.sides import ON_GPU, OUR_VOTE, Work

TOKENS_PER_BOX = 31
PROSE_TOKENS = 36
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
RANDOM_WEIGHTS = "random:lfm2-vl-450m"


@dataclass(frozen=True)
class Case:
    """One thing that the benchmark times."""

    title: str
    boxes: list[int]  # for each question about the same photos, the boxes in its answer; 0 asks for prose
    generations: int  # completions of a prompt; 0 is SFT
    model: str | None = None  # in place of --model
    kind: Literal["train", "label", "vote"] = "train"  # a training step, one answer's tokens, or whole answers


CASES = {
    "vote": Case("8 samples of one photo with one box", [1], 8, kind="vote"),
    "vote_crowd": Case("8 samples of one photo with 10 boxes", [10], 8, kind="vote"),
    "grpo4": Case("whole GRPO step, 4 completions of one box", [1], 4),
    "grpo8": Case("whole GRPO step, 8 completions of one box", [1], 8),
    "undrafted": Case("whole GRPO step, 4 completions that cannot be drafted", [1], 4, RANDOM_WEIGHTS),
    "crowd": Case("whole GRPO step, 4 completions of 10 boxes", [10], 4),
    "smolvlm": Case("whole GRPO step, SmolVLM-256M, one tile, 4 completions", [0], 4, SMOLVLM),
    "sft1": Case("SFT, one question a photo", [1], 0),
    "sft4": Case("SFT, four questions on the same four photos", [1, 1, 1, 1], 0),
    "label": Case("answering one photo with 10 boxes", [10], 1, kind="label"),
    "label_smolvlm": Case("answering one photo in prose, SmolVLM-256M", [0], 1, SMOLVLM, kind="label"),
}


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--model", default="boxes:3", help="any model; boxes:N is the 450M's shape, taught to write N decimals")
    add("--prompts", type=int, default=2 if ON_GPU else 1, help="GRPO prompts a step; SFT takes 4 times as many rows")
    add("--steps", type=int, default=5 if ON_GPU else 1, help="timed steps in a round")
    add("--rounds", type=int, default=1, help="turns that each side takes")
    add("--models_dir", type=Path, help="keep the prepared models in this folder, and use those that are there")
    add("--output", type=Path, help="also write every figure to this JSON file")
    return parser.parse_args()


def run_ours(side: str, work: Work) -> Result:
    """Runs one of our own sides and returns its result. If that side fails, the benchmark exits with its output."""
    result = run_side(side, work)
    if "failed" in result:
        sys.exit(f"{result.get('output', '')}\nerror: our script failed: {result['failed']}")
    return result


def spread(values: list[float], unit: str) -> str:
    """Returns the median of the values and their range as text, such as "1.50 s (1.20 to 1.90)"."""
    return f"{statistics.median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f})"


def make_work(case: Case, args: argparse.Namespace, folder: Path, models_dir: Path) -> Work:
    """Writes a case's photos and rows into `folder`, and returns the work that every side is given.

    The case's model is prepared and saved in `models_dir`, unless it is there already.
    """
    model = case.model or args.model
    is_sft = case.generations == 0
    batch = 4 * args.prompts if is_sft else args.prompts
    steps = 1 + args.steps  # the first is warm-up
    image_count = {"train": batch * steps, "label": 2 * (1 + args.rounds), "vote": 1 + args.rounds}[case.kind]
    data = write_data(folder, noise_images(folder, ONE_SHAPE, image_count), [len(case.boxes)], case.boxes)

    wants_vllm = ON_GPU or case.kind == "label" or model == SMOLVLM
    vllm = wants_vllm and not is_sft and bool(find_spec("vllm"))
    length = TOKENS_PER_BOX * case.boxes[0] + 5 if case.boxes[0] else PROSE_TOKENS
    work = Work(model, data, batch, case.generations, steps, vllm, length)

    saved_model = models_dir / re.sub(r"\W", "-", model)
    if not saved_model.exists():
        models_dir.mkdir(parents=True, exist_ok=True)
        shutil.move(run_ours("export", work)["folder"], saved_model)
    return replace(work, model=str(saved_model))


def measure_vote(work: Work) -> Result:
    """Times a vote's samples and the other ways to answer a photo, prints the times, and returns every round's."""
    results = run_ours("vote", work)
    vote_seconds = [timing["seconds"] for timing in results[OUR_VOTE]]
    for name, timings in results.items():
        seconds = [timing["seconds"] for timing in timings]
        tokens = statistics.median(timing["tokens"] for timing in timings)
        print(f"  {name}: {spread(seconds, ' s')}, up to {tokens:.0f} tokens each")
        if name != OUR_VOTE:
            ratios = [other / ours for other, ours in zip(seconds, vote_seconds)]
            print(f"    that is {spread(ratios, '×')} the time of {OUR_VOTE}")
    return results


def measure_labelling(work: Work) -> Result:
    """Times each way of decoding an answer, prints the times, and returns every round's."""
    results = run_ours("label", work)
    our_token_seconds = [timing["each"] for timing in results["ours"]]
    for name, timings in results.items():
        first_seconds = [timing["first"] for timing in timings]
        token_seconds = [timing["each"] for timing in timings]
        token_milliseconds = [1000 * seconds for seconds in token_seconds]
        print(f"  {name}: first token {spread(first_seconds, ' s')}, then {spread(token_milliseconds, ' ms')} a token")
        if name != "ours":
            ratios = [other / ours for other, ours in zip(token_seconds, our_token_seconds)]
            print(f"    we decode {spread(ratios, '×')} as fast")
    return results


def print_phases(results: list[Result]) -> None:
    """Prints the median seconds of each phase of our step, over the timed steps of all rounds."""
    phases = []
    for key in results[0]:
        if key.startswith("time/"):
            seconds = [value for result in results for value in result[key]]
            phases.append(f"{key.removeprefix('time/')} {statistics.median(seconds):.2f}")
    print("  our phases: " + ", ".join(phases))


def measure_training(work: Work, rounds: int) -> Result:
    """Times TRL's trainer and ours in turn, prints their times and the ratio, and returns every round's results."""
    our_results = []
    trl_results = []
    trl_work = work
    for _ in range(rounds):
        trl_result = run_trl(trl_work)
        if "failed" in trl_result:
            trl_work = work
        else:  # the next round starts from the settings that worked
            trl_work = replace(work, vllm=trl_result["vllm"], micro_batch=trl_result["micro_batch"])
        trl_results.append(trl_result)
        our_results.append(run_ours("ours", work))

    failures = [result["failed"] for result in trl_results if "failed" in result]
    sides = {"ours": our_results} if failures else {"ours": our_results, "TRL": trl_results}
    seconds = {}
    for name, results in sides.items():
        seconds[name] = [statistics.median(result["time/step"]) for result in results]
        memory = spread([result["peak_gb"] for result in results], " GB")
        print(f"  {name}: {spread(seconds[name], ' s')}, {memory}, {results[0]['length']:.0f} tokens each")
    print_phases(our_results)
    if failures:
        print(f"  no ratio: {failures[0]}")
    else:
        ratios = [trl / ours for trl, ours in zip(seconds["TRL"], seconds["ours"])]
        print(f"  {spread(ratios, '×')} as fast as TRL")
    return sides


def main() -> None:
    """Runs the cases one after the other. --output is written anew after each, so a stopped run keeps its results."""
    args = parse_args()
    hardware = f"{torch.cuda.get_device_name()}, bf16" if ON_GPU else f"CPU, {os.cpu_count()} cores, fp32"
    print(hardware)
    results: Result = {"hardware": hardware}
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.cases:
            case = CASES[name]
            print(case.title, flush=True)
            work = make_work(case, args, Path(tempfile.mkdtemp(dir=scratch)), args.models_dir or Path(scratch))
            if case.kind == "train":
                results[name] = measure_training(work, args.rounds)
            elif case.kind == "vote":
                results[name] = measure_vote(work)
            else:
                results[name] = measure_labelling(work)
            if args.output:
                args.output.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
