"""Compares training runs on one plot, or evaluations in one table, with the seeds of one setting taken together.

    python -m scripts.compare_runs runs/lr-* --output compare.png
    python -m scripts.compare_runs eval/lr-* --format csv
    python -m scripts.compare_runs --group SFT eval/sft-* --group GRPO eval/grpo-*

Installed, the command is `nanoground compare_runs`. Folders count as seeds of one setting if their records differ by
nothing but the trainer's --seed, or if --group says so. Runs are drawn as their mean, in a band that is their range.
Evaluations are printed as mean ± standard deviation.
"""

import csv
import re
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev
from textwrap import shorten
from typing import Any

from nanoground.errors import UserError, require, run_main, warn
from nanoground.model.settings import read_versioned
from nanoground.reading import read_json
from nanoground.training.curves import Curve, choose_panels, deciding_key, draw, read_curves
from nanoground.training.metrics import EVAL_HASH, METRICS, read_metrics
from nanoground.training.origin import read_origin

IGNORED_TRAINER_FLAGS = ("seed", "output_dir", "resume")
# The model counts by its run, and the data by its hash. The other four change no score that the table shows.
IGNORED_EVALUATION_FLAGS = ("model", "data", "output_dir", "baseline", "report_rows", "seed")

Setting = dict[str, Any]  # all that decides a result, except the seed
Scores = dict[str, Any]  # one data file's entry in scores.json


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folders", type=Path, nargs="*", help="of sft.py and grpo.py, finished or not; or else of evaluate.py")
    add("--group", nargs="+", action="append", default=[], metavar=("NAME", "FOLDER"), help="seeds of one setting")
    add("--output", type=Path, help="for training runs: the picture (default: compare.png)")
    add("--format", choices=("markdown", "csv"), help="for evaluations: the table's format (default: markdown)")
    return parser


# ---- Which folders are seeds of one setting


@dataclass
class Group:
    """Folders that are seeds of one setting, and the words that tell that setting from the others."""

    label: str
    folders: list[Path]


class ContentNames:
    """Gives each distinct content one name, so that a moved file is the same and an edited one is another."""

    def __init__(self) -> None:
        self.by_hash: dict[str, str] = {}

    def name(self, path: str, content_hash: str) -> str:
        """Returns the first path seen with this content, followed by the hash if another content has that path."""
        if content_hash not in self.by_hash:
            is_taken = path in self.by_hash.values()
            self.by_hash[content_hash] = f"{path} ({content_hash[:6]})" if is_taken else path
        return self.by_hash[content_hash]


def training_setting(record: dict[str, Any], names: ContentNames) -> Setting:
    """Returns the setting of a run.json: its flags but the seed, with data, model and script named by content."""
    flags = record["flags"]
    setting = {name: value for name, value in flags.items() if name not in IGNORED_TRAINER_FLAGS}
    script = record.get("script", {"path": record["stage"], "sha256": record["stage"]})  # early runs record none
    setting["script"] = names.name(Path(script["path"]).name, script["sha256"])
    setting["data"] = names.name(flags["data"], record["data_hash"])
    if not flags["model"].startswith("random:"):  # a random model's weights follow from the seed
        setting["model"] = names.name(flags["model"], record["model_hash"])
    setting["changes on resume"] = record.get("changes", [])
    return setting


def evaluation_setting(origin: dict[str, Any], scores: dict[str, Scores], names: ContentNames) -> Setting:
    """Returns the setting of an evaluation: that of its model's run, the checkpoint, its own flags and its rows."""
    setting = training_setting(origin["run"], names)
    setting["checkpoint"] = origin["checkpoint"]
    for name, value in origin["flags"].items():
        if name not in IGNORED_EVALUATION_FLAGS:
            setting[f"evaluate.py's {name}"] = value
    setting["scored on"] = " and ".join(names.name(name, scores[name]["data_hash"]) for name in sorted(scores))
    return setting


def label_of(setting: Setting, all_settings: list[Setting]) -> str:
    """Returns the entries of `setting` for which another setting has another value, as text."""
    parts = []
    for name, value in setting.items():
        if any(name in other and other[name] != value for other in all_settings):
            parts.append(f"{name} {value}")
    return ", ".join(parts) or "all runs"


def group_by_setting(settings: dict[Path, Setting], seeds: dict[Path, int]) -> list[Group]:
    """Returns groups of folders with equal settings. A seed that comes again is no new seed, and starts a new group."""
    groups: list[Group] = []
    for folder, setting in settings.items():
        for group in groups:
            group_seeds = [seeds[member] for member in group.folders]
            if settings[group.folders[0]] == setting and seeds[folder] not in group_seeds:
                group.folders.append(folder)
                break
        else:
            groups.append(Group(label_of(setting, list(settings.values())), [folder]))
    return groups


# ---- Training runs


def read_comparable_curves(run: Path) -> tuple[dict[str, Curve], str | None]:
    """Returns a run's curves, and the hash of the held-out rows that it scored last, if it logs one.

    If those rows changed when the run was resumed, the scores on the earlier rows are left out.
    """
    curves = read_curves(run / METRICS)
    hashes = {line["step"]: line[EVAL_HASH] for line in read_metrics(run / METRICS) if EVAL_HASH in line}
    last_hash = hashes[max(hashes)] if hashes else None
    outdated = [step for step in hashes if hashes[step] != last_hash]
    if outdated:
        warn(f"{run}: the held-out scores of {len(outdated)} steps are on other rows than the last, and are left out")
    comparable = {}
    for key, curve in curves.items():
        if key.startswith("eval/"):
            curve = {step: score for step, score in curve.items() if step not in outdated}
        if curve:
            comparable[key] = curve
    return comparable, last_hash


def print_best_scores(runs: list[Path], records: dict[Path, dict], curves: dict[Path, dict[str, Curve]]) -> None:
    """Prints each run's best held-out score with its step, and then the mean and the range of those scores."""
    best_scores = []
    for run in runs:
        flags = records[run]["flags"]
        key = deciding_key(flags, curves[run])
        curve = curves[run].get(key)
        if not curve:
            print(f"   {run}, seed {flags['seed']}: no held-out score")
            continue
        best_score, best_step = max((score, step) for step, score in curve.items())  # of equal scores, the later wins
        best_scores.append(best_score)
        print(f"   {run}, seed {flags['seed']}: best {key} {best_score:.3f}, at step {best_step}")
    if len(best_scores) > 1:
        lowest, highest = min(best_scores), max(best_scores)
        print(f"   mean of {len(best_scores)}: {mean(best_scores):.3f}, from {lowest:.3f} to {highest:.3f}")


def plot_groups(groups: list[Group], curves: dict[Path, dict[str, Curve]], picture: Path) -> None:
    """Draws a panel for each metric that any run has logged, with a line for each group."""
    logged = sorted({key for run_curves in curves.values() for key in run_curves})
    shown = [key for keys in choose_panels(logged).values() for key in keys]
    panels: dict[str, dict[str, list[Curve]]] = {key: {} for key in shown}
    for number, group in enumerate(groups, 1):
        label = shorten(f"{number}. {group.label}", 140)
        for key in shown:
            panels[key][label] = [curves[run][key] for run in group.folders if key in curves[run]]
    draw(panels, picture, one_legend=True)


def compare_training(ungrouped: list[Path], named_groups: list[Group], picture: Path) -> None:
    """Prints the best scores of training runs, group by group, and draws their curves into `picture`."""
    require("matplotlib", "the plot")
    if picture.suffix not in (".png", ".svg", ".pdf") or not picture.parent.is_dir():
        raise UserError(f"--output {picture}: name a .png, .svg or .pdf file in a folder that exists")
    runs = all_folders(ungrouped, named_groups)
    records = {run: read_versioned(run / "run.json") for run in runs}
    curves = {}
    eval_hashes = {}
    for run in runs:
        curves[run], eval_hashes[run] = read_comparable_curves(run)
        if not curves[run]:
            raise UserError(f"{run} has logged no step yet")

    names = ContentNames()
    settings = {}
    for run in ungrouped:
        settings[run] = training_setting(records[run], names)
        if eval_hash := eval_hashes[run]:
            settings[run]["eval_data"] = names.name(" ".join(settings[run]["eval_data"]), eval_hash)
    seeds = {run: records[run]["flags"]["seed"] for run in ungrouped}
    groups = named_groups + group_by_setting(settings, seeds)
    for number, group in enumerate(groups, 1):
        print(f"{number}. {group.label}")
        print_best_scores(group.folders, records, curves)
    plot_groups(groups, curves, picture)
    print(f"see {picture}")


# ---- Evaluations


@dataclass
class TableRow:
    """The scores of one group on one data file."""

    data: str
    label: str
    folders: list[Path]
    values: dict[str, list[float]]  # each metric's value in every folder


def group_evaluations(folders: list[Path], scores: dict[Path, dict[str, Scores]]) -> list[Group]:
    """Returns the evaluations in groups of one setting. One that records no run stands alone, under its own name."""
    names = ContentNames()
    settings = {}
    seeds = {}
    unknown = []
    for folder in folders:
        origin = read_origin(folder)
        if origin and origin["run"]:
            settings[folder] = evaluation_setting(origin, scores[folder], names)
            seeds[folder] = origin["run"]["flags"]["seed"]
        else:
            unknown.append(folder)
    if len(unknown) > 1:
        warn(f"{len(unknown)} evaluations record no training run, so each stands alone. --group joins seeds by hand")
    return group_by_setting(settings, seeds) + [Group(str(folder), [folder]) for folder in unknown]


def table_row(data: str, label: str, seed_scores: dict[Path, Scores]) -> TableRow:
    """Collects each metric's values from the seeds' scores on one file. A metric that a seed lacks is left out."""
    metrics = dict.fromkeys(metric for scores in seed_scores.values() for metric in scores["intervals"])
    values = {}
    for metric in metrics:
        lacking = [folder for folder, scores in seed_scores.items() if scores.get(metric) is None]
        if lacking:
            warn(f"{lacking[0]} has no {metric} on {data}, so its group has no mean of it")
        else:
            values[metric] = [scores[metric] for scores in seed_scores.values()]
    return TableRow(data, label, list(seed_scores), values)


def table_rows(groups: list[Group], scores: dict[Path, dict[str, Scores]]) -> list[TableRow]:
    """Returns a row for each data file and each group that was scored on it."""
    rows = []
    data_names = dict.fromkeys(data for folder_scores in scores.values() for data in folder_scores)
    for data in data_names:
        on_this_data = {folder: scores[folder][data] for folder in scores if data in scores[folder]}
        scored_rows = {(entry.get("data_hash"), entry["n"]) for entry in on_this_data.values()}
        if len(scored_rows) > 1:
            warn(f"the evaluations on {data} did not all score the same rows")
        for group in groups:
            seed_scores = {folder: on_this_data[folder] for folder in group.folders if folder in on_this_data}
            if seed_scores:
                rows.append(table_row(data, group.label, seed_scores))
    return rows


def markdown_line(cells: list[str]) -> str:
    """Returns a line of a Markdown table, in which every cell stays plain text."""
    one_line_cells = [" ".join(cell.split()) for cell in cells]
    escaped = [re.sub(r"([\\|<&*`\[~$])", r"\\\1", cell) for cell in one_line_cells]
    return "| " + " | ".join(escaped) + " |"


def print_markdown(rows: list[TableRow], metrics: list[str]) -> None:
    """Prints a table with each metric as mean ± sample standard deviation; for a single seed, as its value."""
    header = ["data", "setting", "seeds", *metrics, "folders"]
    print(markdown_line(header))
    print("|" + "---|" * len(header))
    for row in rows:
        cells = []
        for metric in metrics:
            values = row.values.get(metric, [])
            if len(values) > 1:
                cells.append(f"{mean(values):.3f} ± {stdev(values):.3f}")
            else:
                cells.append(f"{values[0]:.3f}" if values else "")
        folders = ", ".join(map(str, row.folders))
        print(markdown_line([row.data, row.label, str(len(row.folders)), *cells, folders]))


def print_csv(rows: list[TableRow], metrics: list[str]) -> None:
    """Prints a table with two columns of numbers for each metric: its mean, and its sample standard deviation."""
    metric_columns = [f"{metric} {statistic}" for metric in metrics for statistic in ("mean", "std")]
    writer = csv.DictWriter(sys.stdout, ["data", "setting", "seeds", *metric_columns, "folders"], lineterminator="\n")
    writer.writeheader()
    for row in rows:
        folders = ", ".join(map(str, row.folders))
        cells = {"data": row.data, "setting": row.label, "seeds": len(row.folders), "folders": folders}
        for metric, values in row.values.items():
            cells[f"{metric} mean"] = f"{mean(values):.6g}"
            if len(values) > 1:
                cells[f"{metric} std"] = f"{stdev(values):.6g}"
        writer.writerow(cells)


def compare_evaluations(ungrouped: list[Path], named_groups: list[Group], table_format: str) -> None:
    """Prints the scores of evaluations as one table, with the mean and the spread over each group's seeds."""
    scores = {folder: read_json(folder / "scores.json") for folder in all_folders(ungrouped, named_groups)}
    rows = table_rows(named_groups + group_evaluations(ungrouped, scores), scores)
    metrics = list(dict.fromkeys(metric for row in rows for metric in row.values))
    if table_format == "csv":
        print_csv(rows, metrics)
    else:
        print_markdown(rows, metrics)


# ---- The command


def all_folders(ungrouped: list[Path], named_groups: list[Group]) -> list[Path]:
    grouped = [folder for group in named_groups for folder in group.folders]
    return grouped + ungrouped


def read_group(words: list[str]) -> Group:
    """Returns the group that one `--group NAME FOLDER ...` names."""
    name, *paths = words
    if not paths or Path(name, "scores.json").exists() or Path(name, "run.json").exists():
        raise UserError(f"--group {name}: give a name that is no run's folder, and then the folders")
    folders = [Path(path) for path in paths]
    if len({folder.resolve() for folder in folders}) < len(folders):
        raise UserError(f"--group {name} has one folder twice")
    return Group(name, folders)


def main(argv: list[str] | None = None) -> None:
    """Compares the folders as training runs or as evaluations, whichever they all are."""
    parser = build_parser()
    args = parser.parse_args(argv)
    named_groups = [read_group(words) for words in args.group]
    folders = all_folders(args.folders, named_groups)
    if not folders:
        parser.error("give the folders to compare")

    runs = [folder for folder in folders if (folder / "run.json").exists()]
    evaluations = [folder for folder in folders if (folder / "scores.json").exists()]
    for folder in folders:
        if folder not in runs and folder not in evaluations:
            raise UserError(f"{folder} is not a trainer's output folder, nor that of a finished evaluation")
    if runs and evaluations:
        raise UserError(f"{runs[0]} is a training run, and {evaluations[0]} an evaluation. Compare one kind at a time")

    if runs:
        if args.format:
            raise UserError("--format is for evaluations; training runs are drawn into --output")
        compare_training(args.folders, named_groups, args.output or Path("compare.png"))
    else:
        if args.output:
            raise UserError("--output is for the picture of training runs; a table of evaluations is printed")
        compare_evaluations(args.folders, named_groups, args.format or "markdown")


if __name__ == "__main__":
    run_main(main)
