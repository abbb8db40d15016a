"""Is GRPO worth its time on your rows? From one SFT model, GRPO and more SFT get equal time, and are compared.

    python -m scripts.grpo_or_sft --model runs/sft/best --data data/sft.parquet --eval_data data/val.parquet \\
        --output_dir runs/grpo-or-sft

Both take LoRA, augmentation and the like from the run that made the model, and a share of its learning rate.
SFT_FLAGS and GRPO_FLAGS add flags to one trainer, TRAIN_FLAGS to both, and FLAGS also to evaluate.py.
The same command continues what was stopped.
"""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from pathlib import Path
from statistics import mean

import sft
from nanoground import flags
from nanoground.errors import UserError, run_main, warn
from nanoground.parser import Args, as_words
from nanoground.reading import read_json
from nanoground.training.curves import read_curves
from nanoground.writing import locked
from scripts.finetune import claim, extra, stage

BOTH = "lora_rank lora_alpha lora_vision load_in_4bit freeze gradient_checkpointing precision image_transforms"
BOTH += " image_transforms_strength"
RATE_SHARES = {"sft": 1 / 10, "grpo": 1 / 50}  # of the first SFT's peak; 1/50 is the published recipe's
SHOWN = ("iou_f1", "accuracy", "reward", "map@0.5:0.95", "recall")  # the first that the rows have decides


def train(args: Args, script: str, name: str, steps: int) -> list[float]:
    """Returns the seconds of each step."""
    first = sft.build_parser().parse_args(["--data", "", "--output_dir", ""])
    if (record := args.model.resolve().parent / "run.json").exists() and read_json(record)["stage"] == "sft":
        vars(first).update(read_json(record)["flags"])
    own = ["batch_size", "weight_decay", "adam_beta2"] if script == "sft" else []
    words = as_words(first, BOTH.split() + own) + ["--resume", f"--seed={first.seed + 1}"]  # for new crops
    words += [f"--learning_rate={first.learning_rate * RATE_SHARES[script]:.3g}"]
    words += ["--prompts_per_step=8", "--num_generations=8"] if script == "grpo" else []
    words += [*extra("FLAGS", "TRAIN_FLAGS", f"{script.upper()}_FLAGS"), f"--max_steps={steps}"]
    stage(args.output_dir / name, f"{script}.py", "--model", args.model, "--data", args.data, *words)
    return list(read_curves(args.output_dir / name / "metrics.jsonl")["time/step"].values())


def score(args: Args, name: str, model: Path, *more: str | Path) -> dict:
    stage(args.output_dir / name, "evaluate.py", "--model", model, "--data", args.eval_data, *more, *extra("FLAGS"))
    return read_json(args.output_dir / name / "scores.json")[args.eval_data.stem]


def report(scores: dict[str, dict]) -> str:
    """`scores`: those of the start, of more SFT and, with that as its baseline, of GRPO."""
    start, more_sft, grpo = scores.values()
    change = grpo["baseline"]["difference"]
    names = [name for name in SHOWN if all(own.get(name) is not None for own in (start, more_sft, change))]
    lines = [f"{'':<34}" + "".join(f"{name:>20}" for name in (*names, "false alarms"))]
    for title, own in scores.items():
        alarms = "{with_boxes} of {questions}".format(**own["false_alarms"]) if "false_alarms" in own else "-"
        lines.append(f"{title:<34}" + "".join(f"{own[name]:>20.3f}" for name in names) + f"{alarms:>20}")
    ends = {name: change["intervals"][name] or [-1, 1] for name in names}  # one photo gives no interval
    lines.append(f"{'GRPO - more SFT':<34}" + "".join(f"{change[name]:>+20.3f}" for name in names))
    spans = "".join(f"{a:+.3f} to {b:+.3f}".rjust(20) for a, b in ends.values())
    lines.append(f"{'  paired 95% interval':<34}{spans}")
    (low, high), name = ends[names[0]], names[0]
    verdict = "GRPO wins" if low > 0 else "more SFT wins" if high < 0 else "the two cannot be told apart"
    stuck = ", and neither is above the start" * (max(grpo[name], more_sft[name]) <= start[name])
    return "\n".join([*lines, f"By {name} on {change['photos']} photos, with one seed, {verdict}{stuck}."])


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, required=True, help="the best/ or final/ of sft.py")
    parser.add_argument("--data", type=Path, required=True, help="the rows that both train on")
    parser.add_argument("--eval_data", type=Path, required=True, help="validation rows; the test rows stay unseen")
    parser.add_argument("--output_dir", type=Path, required=True, help="a new folder")
    parser.add_argument("--steps", type=flags.COUNT, default=200, help="of GRPO; SFT gets their time (default: 200)")
    args = parser.parse_args(argv, Args())
    if missing := [path for path in (args.model, args.data, args.eval_data) if not path.exists()]:
        raise UserError(f"{missing[0]}: no such file or folder")
    claim(out := args.output_dir)
    with locked(out / ".lock", wait=False):
        start = score(args, "val-start", args.model)
        grpo = train(args, "grpo", "grpo", args.steps)
        pace = mean(train(args, "sft", "pace", 20)[4:])  # a schedule must know its length; the first steps warm up
        more = train(args, "sft", "sft", max(1, round(sum(grpo) / pace)))
        after_sft = score(args, "val-sft", out / "sft/final")
        after_grpo = score(args, "val-grpo", out / "grpo/final", "--baseline", out / "val-sft")
    spent = [f"{len(seconds)} steps in {sum(seconds):.0f} s" for seconds in (more, grpo)]
    print("\n" + report({"the start": start, f"more SFT, {spent[0]}": after_sft, f"GRPO, {spent[1]}": after_grpo}))
    if not 0.8 < sum(more) / sum(grpo) < 1.25:
        warn("the machine's speed changed, so the two times are not equal. Run it anew where nothing else runs")


if __name__ == "__main__":
    run_main(main)
