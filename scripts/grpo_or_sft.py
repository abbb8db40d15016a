"""Tells whether GRPO is worth its time on your rows. From one SFT model, GRPO and more SFT get equal time.

    python -m scripts.grpo_or_sft --model runs/sft/best --data data/sft.parquet --eval_data data/val.parquet \\
        --output_dir runs/grpo-or-sft

Installed, the command is `nanoground grpo_or_sft`. The same command continues what was stopped.
Both trainers take LoRA, augmentation and the like from the run that made the model, and a share of its learning rate.
SFT_FLAGS and GRPO_FLAGS add flags to one trainer, TRAIN_FLAGS to both, and FLAGS also to evaluate.py.
"""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from pathlib import Path
from statistics import mean
from types import ModuleType
from typing import Any

import evaluate
import grpo
import sft
from nanoground import flags
from nanoground.errors import UserError, run_main, warn
from nanoground.parser import Args, as_words
from nanoground.reading import read_json
from nanoground.training.curves import read_curves
from nanoground.training.pipeline import Stage, claim, flags_from
from nanoground.writing import locked

# Both trainers take these flags from the first SFT run, and the second SFT run takes three more.
INHERITED_FLAGS = ["lora_rank", "lora_alpha", "lora_vision", "load_in_4bit", "freeze", "gradient_checkpointing"]
INHERITED_FLAGS += ["precision", "image_transforms", "image_transforms_strength"]
INHERITED_BY_SFT = ["batch_size", "weight_decay", "adam_beta2"]
RATE_SHARES = {"sft": 1 / 10, "grpo": 1 / 50}  # of the first SFT's peak learning rate; 1/50 is the published recipe's
TRIAL_STEPS = 20  # a short SFT run measures the time of a step, since a schedule must know its length in advance
WARM_UP_STEPS = 4  # these first steps of the trial are slower, and are not counted
METRICS = ("iou_f1", "accuracy", "reward", "map@0.5:0.95", "recall")  # the first of them that the rows have decides

Scores = dict[str, Any]  # one data file's entry in scores.json


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, required=True, help="the best/ or final/ of sft.py")
    parser.add_argument("--data", type=Path, required=True, help="the rows that both train on")
    parser.add_argument("--eval_data", type=Path, required=True, help="validation rows; the test rows stay unseen")
    parser.add_argument("--output_dir", type=Path, required=True, help="a new folder")
    parser.add_argument("--steps", type=flags.COUNT, default=200, help="of GRPO; SFT gets their time (default: 200)")
    return parser


def first_sft_flags(model: Path) -> dict[str, Any]:
    """Returns the flags of the SFT run that made `model`, or sft.py's defaults if no such run.json lies beside it."""
    defaults = vars(sft.build_parser().parse_args(["--data", "", "--output_dir", ""]))
    record_file = model.resolve().parent / "run.json"
    if not record_file.exists():
        return defaults
    record = read_json(record_file)
    return defaults | record["flags"] if record["stage"] == "sft" else defaults


def training(args: Namespace, script: ModuleType, folder_name: str, steps: int) -> Stage:
    """Returns the stage in which sft.py or grpo.py trains --model for that many steps."""
    name = script.__name__
    first_run = Args(**first_sft_flags(args.model))
    first_run.parser = script.build_parser()  # `as_words` leaves out what this trainer's own defaults say anyway
    inherited = INHERITED_FLAGS + INHERITED_BY_SFT if script is sft else INHERITED_FLAGS
    learning_rate = first_run.learning_rate * RATE_SHARES[name]

    words: list[str | Path] = ["--model", args.model, "--data", args.data, *as_words(first_run, inherited), "--resume"]
    words.append(f"--seed={first_run.seed + 1}")  # another seed gives crops that the model has not seen
    words.append(f"--learning_rate={learning_rate:.3g}")
    if script is grpo:
        words += ["--prompts_per_step=8", "--num_generations=8"]
    words += flags_from("FLAGS", "TRAIN_FLAGS", f"{name.upper()}_FLAGS")
    return Stage(script, args.output_dir / folder_name, [*words, f"--max_steps={steps}"])


def scoring(args: Namespace, folder_name: str, model: Path, baseline: Path | None = None) -> Stage:
    """Returns the stage in which evaluate.py scores `model` on --eval_data, and compares it with a `baseline`."""
    words: list[str | Path] = ["--model", model, "--data", args.eval_data]
    if baseline:
        words += ["--baseline", baseline]
    return Stage(evaluate, args.output_dir / folder_name, [*words, *flags_from("FLAGS")])


def train(stage: Stage) -> list[float]:
    """Runs a training stage, and returns the seconds that each of its steps took."""
    stage.run()
    return list(read_curves(stage.folder / "metrics.jsonl")["time/step"].values())


def score(stage: Stage, eval_data: Path) -> Scores:
    """Runs a scoring stage, and returns its scores on that file."""
    stage.run()
    return read_json(stage.folder / "scores.json")[eval_data.stem]


def table_line(title: str, cells: list[str]) -> str:
    return f"{title:<34}" + "".join(f"{cell:>20}" for cell in cells)


def verdict(metric: str, low: float, high: float, scores: dict[str, Scores]) -> str:
    """Returns a sentence on who wins, given the ends of the interval of GRPO's lead in `metric`."""
    start, after_sft, after_grpo = scores.values()
    if low > 0:
        outcome = "GRPO wins"
    elif high < 0:
        outcome = "more SFT wins"
    else:
        outcome = "the two cannot be told apart"
    if max(after_grpo[metric], after_sft[metric]) <= start[metric]:
        outcome += ", and neither is above the start"
    photos = after_grpo["baseline"]["difference"]["photos"]
    return f"By {metric} on {photos} photos, with one seed, {outcome}."


def report(scores: dict[str, Scores]) -> str:
    """Returns a table of three models' scores, and the verdict.

    `scores` maps a title to the scores of the start, of more SFT, and of GRPO with more SFT as its baseline.
    """
    start, after_sft, after_grpo = scores.values()
    lead = after_grpo["baseline"]["difference"]
    metrics = [name for name in METRICS if None not in (start.get(name), after_sft.get(name), lead.get(name))]

    lines = [table_line("", [*metrics, "false alarms"])]
    for title, model_scores in scores.items():
        alarms = model_scores.get("false_alarms")
        alarms_cell = f"{alarms['with_boxes']} of {alarms['questions']}" if alarms else "-"
        cells = [f"{model_scores[name]:.3f}" for name in metrics]
        lines.append(table_line(title, [*cells, alarms_cell]))

    intervals = [lead["intervals"][name] or [-1, 1] for name in metrics]  # one photo gives no interval
    lines.append(table_line("GRPO - more SFT", [f"{lead[name]:+.3f}" for name in metrics]))
    lines.append(table_line("  paired 95% interval", [f"{low:+.3f} to {high:+.3f}" for low, high in intervals]))
    low, high = intervals[0]
    lines.append(verdict(metrics[0], low, high, scores))
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    """Trains by GRPO, then by SFT for as long, and prints the scores of both beside the start's."""
    args = build_parser().parse_args(argv)
    out = args.output_dir
    for path in (args.model, args.data, args.eval_data):
        if not path.exists():
            raise UserError(f"{path}: no such file or folder")
    # Building a stage checks its flags, so each script's are checked before anything is written or moved.
    start_stage = scoring(args, "val-start", args.model)
    grpo_stage = training(args, grpo, "grpo", args.steps)
    trial_stage = training(args, sft, "pace", TRIAL_STEPS)

    claim(out)
    with locked(out / ".lock", wait=False):
        start_scores = score(start_stage, args.eval_data)
        grpo_seconds = train(grpo_stage)
        seconds_per_sft_step = mean(train(trial_stage)[WARM_UP_STEPS:])
        sft_steps = max(1, round(sum(grpo_seconds) / seconds_per_sft_step))
        sft_seconds = train(training(args, sft, "sft", sft_steps))
        sft_scores = score(scoring(args, "val-sft", out / "sft/final"), args.eval_data)
        grpo_scores = score(scoring(args, "val-grpo", out / "grpo/final", baseline=out / "val-sft"), args.eval_data)

    scores = {
        "the start": start_scores,
        f"more SFT, {len(sft_seconds)} steps in {sum(sft_seconds):.0f} s": sft_scores,
        f"GRPO, {len(grpo_seconds)} steps in {sum(grpo_seconds):.0f} s": grpo_scores,
    }
    print("\n" + report(scores))
    if not 0.8 < sum(sft_seconds) / sum(grpo_seconds) < 1.25:
        warn("the machine's speed changed, so the two times are not equal. Run it anew where nothing else runs")


if __name__ == "__main__":
    run_main(main)
