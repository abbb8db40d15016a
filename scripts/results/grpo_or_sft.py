"""From an SFT model that has stopped gaining, GRPO against more SFT in the same wall time, on real photos.

    python -m scripts.results.grpo_or_sft runs/grpo-or-sft --bccd BCCD --cones cones

For each set, with the tiny LFM2-VL and the set's own splits:
  1. SFT goes on in rounds, until a round gains too little on val.parquet. The best round is the start.
  2. Each arm tries its four settings from there, on the same rows with the same augmentation; val.parquet picks one.
  3. That one runs with the other seeds, and only those models and the start are scored on test.parquet.

Prints the tables of docs/results.md. Run it again to continue: what is finished is kept.
"""

import argparse
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import utils
from nanoground.data.chats import image_part
from nanoground.data.rows import Row, read_rows, write_rows
from nanoground.errors import UserError, run_main
from nanoground.evaluation.scores import Table
from nanoground.files import read_records
from nanoground.training.curves import read_curves
from scripts.results.dense_crops import corners_of

# fmt: off
EVERY_STAGE = "--precision fp32 --max_completion_length 192 --rollout transformers --dataloader_num_workers 0"
TRAINING = "--image_transforms crop flip --image_transforms_strength 0.3 --save_steps 0 --eval_steps 1000000"
SFT = "--batch_size 16 --adam_beta2 0.95 --weight_decay 1"
GRPO = "--prompts_per_step 8 --num_generations 8 --beta 0"
FIRST_ROUND = "--model random:lfm2-vl-tiny --box_decimals 2 --min_image_tokens 12 --learning_rate 2e-3"
LATER_ROUND = "--learning_rate 1e-3"
ENOUGH = 0.005  # of IoU-F1: a round that gains less is the last
TRIALS = {
    "sft": [
        f"{SFT} --learning_rate 1e-4",
        f"{SFT} --learning_rate 3e-4",
        f"{SFT} --learning_rate 1e-3",
        f"{SFT} --learning_rate 3e-4 --batch_size 64",
    ],
    "grpo": [
        f"{GRPO} --learning_rate 3e-5",
        f"{GRPO} --learning_rate 1e-4",
        f"{GRPO} --learning_rate 6e-5 --temperature 0.7 --scale_rewards none",
        f"{GRPO} --learning_rate 6e-5 --prompts_per_step 16 --num_generations 4 --dynamic_sampling",
    ],
}
# fmt: on
SETS = ("white-cells", "red-cells", "cones")


def run_stage(script: str, flags: list[object], log: Path) -> None:
    log.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, str(Path(__file__).parents[2] / script), *map(str, flags)]
    with open(log, "a") as file:
        if subprocess.run(command, stdout=file, stderr=file, env=os.environ | {"OMP_NUM_THREADS": "1"}).returncode:
            raise UserError(f"{script} failed; see {log}")


def prepare(name: str, folder: Path, bccd: Path, cones: Path) -> None:
    """Both arms train on sft.parquet: a few hundred photos, all of BCCD's train split or a fifth of cones'."""
    rows = folder / ("whole-photos" if name == "red-cells" else "data")
    if not (rows / "summary.json").exists():
        cells = ["--source", "voc", "--input", bccd, "--labels", "RBC" if name == "red-cells" else "WBC"]
        source = ["--source", "yolo", "--input", cones] if name == "cones" else cells
        shares = (20, 80, 0) if name == "cones" else (100, 0, 0)
        flags = ["--keep_splits", "--shares", *shares, "--no-format_hint", "--question_first", "--output", rows]
        run_stage("prepare_data.py", [*source, *flags], folder / "log.txt")
    for split in ("sft", "val", "test") if name == "red-cells" else ():
        if not (path := folder / f"data/{split}.parquet").exists():
            whole = read_rows(rows / path.name)
            write_rows(path, [crop for row in whole for crop in corners_of(row, folder / "data/images")])


@dataclass(frozen=True)
class Run:
    """A trainer's folder, beside its set's `data`."""

    path: Path

    def train(self, arm: str, flags: str, *more: object) -> "Run":
        if not (self.path / "final").exists():
            shutil.rmtree(self.path, ignore_errors=True)  # a run that was cut short would be timed wrongly
            data = self.path.parent / "data"
            files = ["--data", data / "sft.parquet", "--output_dir", self.path]
            words = [*f"{EVERY_STAGE} {TRAINING} {flags}".split(), *files, *more]
            run_stage(f"{arm}.py", words, self.path.with_suffix(".log"))
        return self

    @property
    def step_seconds(self) -> list[float]:
        return list(read_curves(self.path / "metrics.jsonl")["time/step"].values())

    def scores(self, split: str) -> np.ndarray:
        """Each row's IoU-F1."""
        data, out = self.path.parent / f"data/{split}.parquet", self.path / split
        if not (out / "scores.json").exists():
            words = [*EVERY_STAGE.split(), "--model", self.path / "final", "--data", data, "--output_dir", out]
            run_stage("evaluate.py", words, self.path.with_suffix(".log"))
        said = {record["id"]: record["completion"] for _, record in read_records(out / "predictions.jsonl")}
        rows = read_rows(data, check_images=False)
        return np.array(utils.iou_f1_reward([said[row.id] for row in rows], [row.solution for row in rows]))

    @property
    def val(self) -> float:
        return float(self.scores("val").mean())


def converge(folder: Path, steps: int, max_rounds: int) -> list[Run]:
    """The first round is twice as long. Each has its own cosine, and a seed that no arm has, for views of its own."""
    rounds = [Run(folder / "round-1").train("sft", f"{SFT} {FIRST_ROUND}", "--max_steps", 2 * steps, "--seed", 101)]
    for number in range(2, max_rounds + 1):
        more = ["--model", rounds[-1].path / "final", "--max_steps", steps, "--seed", 100 + number]
        rounds.append(Run(folder / f"round-{number}").train("sft", f"{SFT} {LATER_ROUND}", *more))
        if rounds[-1].val < rounds[-2].val + ENOUGH:
            break
    return rounds


def run_trial(start: Run, arm: str, trial: int, seed: int, seconds: float) -> Run:
    """As many steps as fit in `seconds`, which the schedule must know at its start: a short run times them first."""
    folder, flags, model = start.path.parent, TRIALS[arm][trial], ["--model", start.path / "final"]
    pace = Run(folder / f"{arm}-{trial}-pace").train(arm, flags, *model, "--max_steps", 50 if arm == "sft" else 12)
    steps = max(1, round(seconds / np.mean(pace.step_seconds[1:])))
    return Run(folder / f"{arm}-{trial}-seed-{seed}").train(arm, flags, *model, "--max_steps", steps, "--seed", seed)


def paired(rows: Sequence[Row], after: np.ndarray, before: np.ndarray) -> str:
    """[seeds, rows] each → the mean change and its 95% bootstrap interval. Crops of one photo are drawn together."""
    photos = [Row(row.id, [{"content": [image_part(row.columns.get("photo", row.images[0]))]}]) for row in rows]
    table = Table(photos, [{"change": change} for change in (after - before).mean(0)])
    low, high = table.intervals(seed=0)["change"] or (math.nan, math.nan)
    return f"{table.points()['change']:+.3f} ({low:+.3f} to {high:+.3f})"


def compare(rounds: list[Run], seeds: list[int], seconds: float, pool: ThreadPoolExecutor) -> tuple[str, str]:
    """One set's line in the table of the search, and its line in the table of test scores."""
    start, folder = max(rounds, key=lambda run: run.val), rounds[0].path.parent
    rows = read_rows(folder / "data/test.parquet", check_images=False)
    search = [" → ".join(f"{run.val:.3f}" for run in rounds)]
    cells, test = [f"{start.scores('test').mean():.3f}"], {}
    for arm, trials in TRIALS.items():
        attempt = partial(run_trial, start, arm, seconds=seconds)
        val = [run.val for run in pool.map(partial(attempt, seed=seeds[0]), range(len(trials)))]
        best = int(np.argmax(val))
        runs = list(pool.map(partial(attempt, best), seeds))
        test[arm] = np.array([run.scores("test") for run in runs])
        search.append(", ".join(f"**{x:.3f}**" if i == best else f"{x:.3f}" for i, x in enumerate(val)))
        taken = np.mean([sum(run.step_seconds) for run in runs])
        cells.append(f"{test[arm].mean():.3f} ({len(runs[0].step_seconds)} steps, {taken:.0f} s)")
    cells.append(paired(rows, test["grpo"], test["sft"]))
    cells.append(", ".join(f"{change:+.3f}" for change in (test["grpo"] - test["sft"]).mean(1)))
    return f"| {folder.name} | {' | '.join(search)} |", f"| {folder.name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("out", type=Path, help="a folder for the runs")
    add("--bccd", type=Path, required=True, help="the folder BCCD of github.com/Shenggan/BCCD_Dataset")
    add("--cones", type=Path, required=True, help="a YOLO export of universe.roboflow.com/trigon5990/conesandcubes")
    add("--sets", nargs="+", choices=SETS, default=SETS, help="default: all")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2], help="the search runs with the first")
    add("--seconds", type=float, default=90, help="of training steps, for each run of an arm (default: 90)")
    add("--round_steps", type=int, default=1500, help="of a round of SFT (default: 1500)")
    add("--max_rounds", type=int, default=12, help="rounds of SFT at most (default: 12)")
    add("--jobs", type=int, default=2, help="runs at a time; each needs a core to itself (default: 2)")
    args = parser.parse_args()

    def start(name: str) -> list[Run]:
        prepare(name, args.out.resolve() / name, args.bccd, args.cones)
        return converge(args.out.resolve() / name, args.round_steps, args.max_rounds)

    with ThreadPoolExecutor(args.jobs) as pool:
        starts = list(pool.map(start, dict.fromkeys(args.sets)))
        search, test = zip(*(compare(rounds, list(dict.fromkeys(args.seeds)), args.seconds, pool) for rounds in starts))
    print(
        "| IoU-F1 on val | Rounds of SFT | More SFT, by trial | GRPO, by trial |", "|---" * 4 + "|", *search, sep="\n"
    )
    print("\n| IoU-F1 on test | The start | More SFT | GRPO | GRPO − more SFT | By seed |")
    print("|---" * 6 + "|", *test, sep="\n")


if __name__ == "__main__":
    run_main(main)
