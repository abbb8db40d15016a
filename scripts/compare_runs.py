"""Several runs on one plot, with the flags in which they differ and their best held-out scores.

    python -m scripts.compare_runs runs/lr-* --output compare.png

Runs that differ only by --seed become one line, their mean, in a band that is their range.
"""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from pathlib import Path
from statistics import mean
from textwrap import shorten
from typing import Any

from nanoground.errors import UserError, require, run_main
from nanoground.model.settings import read_versioned
from nanoground.training.curves import choose_panels, deciding_key, draw, read_curves


def settings_of(record: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    """What makes a run, but its seed. Data, model and script count by their content, which `names` names once."""
    flags, script = record["flags"], record.get("script", {"path": record["stage"], "sha256": record["stage"]})
    inputs = {"script": (Path(script["path"]).name, script["sha256"]), "data": (flags["data"], record["data_hash"])}
    if not flags["model"].startswith("random:"):  # whose weights follow from the seed
        inputs["model"] = flags["model"], record["model_hash"]
    for name, digest in inputs.values():
        names.setdefault(digest, f"{name} ({digest[:6]})" if name in names.values() else name)
    own = {name: value for name, value in flags.items() if name not in ("seed", "output_dir", "resume")}
    return own | {kind: names[digest] for kind, (_, digest) in inputs.items()}


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="+", help="output folders of sft.py or grpo.py, finished or not")
    parser.add_argument("--output", type=Path, default=Path("compare.png"), help="the picture (default: compare.png)")
    args = parser.parse_args(argv)
    require("matplotlib", "the plot")
    if args.output.suffix not in (".png", ".svg", ".pdf") or not args.output.parent.is_dir():
        raise UserError(f"--output {args.output}: name a .png, .svg or .pdf file in a folder that exists")
    curves = {run: read_curves(run / "metrics.jsonl") if run.is_dir() else {} for run in args.runs}
    if empty := [run for run in curves if not (curves[run] and (run / "run.json").exists())]:
        raise UserError(f"{empty[0]} is not a trainer's output folder, or has logged no step yet")
    records, names = {run: read_versioned(run / "run.json") for run in curves}, dict[str, str]()
    settings = {run: settings_of(record, names) for run, record in records.items()}

    lines: dict[str, list[Path]] = {}  # by the flags that set them apart
    for run, own in settings.items():
        differ = [name for name in own if any(other.get(name, own[name]) != own[name] for other in settings.values())]
        lines.setdefault(", ".join(f"{name} {own[name]}" for name in differ) or "all runs", []).append(run)
    labels = {}
    for number, (apart, runs) in enumerate(lines.items(), 1):
        labels[shorten(f"{number}. {apart}", 140)] = runs
        print(f"{number}. {apart}")
        best = []
        for run in runs:
            score = curves[run].get(key := deciding_key(records[run]["flags"], curves[run]), {})
            best += [max(score.values())] if score else []
            said = f"best {key} {best[-1]:.3f}, at step {max(reversed(score), key=score.__getitem__)}" if score else ""
            print(f"   {run}, seed {records[run]['flags']['seed']}: {said or 'no held-out score'}")
        if len(best) > 1:
            print(f"   mean of {len(best)}: {mean(best):.3f}, from {min(best):.3f} to {max(best):.3f}")

    keys = [key for shown in choose_panels(sorted(set().union(*curves.values()))).values() for key in shown]
    panels = {
        key: {label: [curves[run][key] for run in runs if key in curves[run]] for label, runs in labels.items()}
        for key in keys
    }
    draw(panels, args.output, one_legend=True)
    print(f"see {args.output}")


if __name__ == "__main__":
    run_main(main)
