"""From each row's figures to a file's scores, with bootstrap intervals over photos; and the predictions file."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nanoground.errors import UserError, warn
from nanoground.files import read_table
from nanoground.rows import Row, to_id

FORMAT_VERSION = 1
RESAMPLES = 2000
MIGBENCH = "migbench"  # the one figure that is a mean of the tasks' means, not of the rows


@dataclass
class Graded:
    """One answer to one row."""

    completion: str
    targets: list | None  # None: the row's answer is not boxes
    predicted: list | None  # None: the completion does not parse
    figures: dict[str, float] = field(default_factory=dict)  # only those that apply to this row


# ----------------------------------------------------------------------------------------------------------------------
# Scores


class Table:
    """The figures of a file's rows, summed by photo, so that photos can be drawn again with replacement."""

    def __init__(self, rows: Sequence[Row], figures: Sequence[dict[str, float]]) -> None:
        photos: dict[str | int, int] = {}
        columns: dict[tuple[str, str | None], int] = {}  # (figure, task for MIG-Bench)
        cells = []
        for number, (row, own) in enumerate(zip(rows, figures, strict=True)):
            # Questions on one photo are not independent. A row with several goes with its first; one with none, alone.
            photo = photos.setdefault(row.images[0] if row.images else number, len(photos))
            for name, value in own.items():
                column = columns.setdefault((name, row.task if name == MIGBENCH else None), len(columns))
                cells.append((photo, column, value))
        self.names = [name for name, _ in columns]
        self.sums = np.zeros((len(photos), len(columns)))
        self.counts = np.zeros_like(self.sums)
        for photo, column, value in cells:
            self.sums[photo, column] += value
            self.counts[photo, column] += 1

    def _means(self, sums: np.ndarray, counts: np.ndarray) -> dict[str, np.ndarray]:
        """[draws, columns] -> each figure's [draws]; NaN for a draw that holds no row with that figure."""
        means = {}
        with np.errstate(invalid="ignore"):
            for name in dict.fromkeys(self.names):
                own = [column for column, other in enumerate(self.names) if other == name]
                means[name] = np.nansum(sums[:, own] / counts[:, own], 1) / (counts[:, own] > 0).sum(1)
        return means

    def points(self) -> dict[str, float]:
        means = self._means(self.sums.sum(0, keepdims=True), self.counts.sum(0, keepdims=True))
        return {name: float(values[0]) for name, values in means.items()}

    def intervals(self, seed: int) -> dict[str, list[float] | None]:
        """95% percentile intervals. None for a figure of one photo, which says nothing about other photos."""
        rng, photos = np.random.default_rng(seed), len(self.sums)
        both = np.hstack([self.sums, self.counts])
        draws = np.array(
            [np.bincount(rng.integers(photos, size=photos), minlength=photos) @ both for _ in range(RESAMPLES)]
        )
        intervals: dict[str, list[float] | None] = {}
        for name, values in self._means(*np.hsplit(draws, 2)).items():
            held = self.counts[:, [other == name for other in self.names]].any(1).sum()
            intervals[name] = np.nanpercentile(values, [2.5, 97.5]).tolist() if held > 1 else None
        return intervals


def summarize(rows: Sequence[Row], figures: Sequence[dict[str, float]], seed: int = 0) -> dict[str, Any]:
    """The flat figures, their `intervals`, the `counts` of rows behind them, and all that again in `by_task`."""

    def summary(numbers: Sequence[int]) -> dict[str, Any]:
        table = Table([rows[i] for i in numbers], [figures[i] for i in numbers])
        counts = Counter(name for i in numbers for name in figures[i])
        extras = {"intervals": table.intervals(seed), "counts": dict(counts)}
        return {"n": len(numbers), "photos": len(table.sums), **table.points(), **extras}

    tasks: dict[str, list[int]] = {}
    for number, row in enumerate(rows):
        if row.task:
            tasks.setdefault(row.task, []).append(number)
    return {**summary(range(len(rows))), "by_task": {task: summary(tasks[task]) for task in sorted(tasks)}}


def difference(after: Sequence[Graded], before: Sequence[Graded]) -> list[dict[str, float]]:
    """Each row's figures less the baseline's. Summarized, that is the paired difference."""
    pairs = [(new.figures, old.figures) for new, old in zip(after, before, strict=True)]
    return [{name: new[name] - old[name] for name in new if name in old} for new, old in pairs]


def format_scores(scores: dict[str, dict]) -> str:
    """The scores as lines for a terminal."""

    def figure(summary: dict, name: str, sign: str = "") -> str:
        interval = summary["intervals"][name]
        ends = f" ({interval[0]:{sign}.3f} to {interval[1]:{sign}.3f})" if interval else ""
        return f"{summary[name]:{sign}.3f}{ends}"

    lines = []
    for stem, summary in scores.items():
        lines.append(f"{stem}: {summary['n']:,} rows, with 95% intervals")
        change = summary.get("baseline", {}).get("difference", {})
        width = max(map(len, summary["intervals"]), default=0)
        for name in summary["intervals"]:
            against = f"   change {figure(change, name, '+')}" if name in change else ""
            rows = f"   of {count:,} rows" if (count := summary["counts"][name]) < summary["n"] else ""
            lines.append(f"  {name:<{width}}  {figure(summary, name)}{against}{rows}")
    return "\n".join(lines)


# ----------------------------------------------------------------------------------------------------------------------
# Predictions


@dataclass(frozen=True)
class Prediction:
    completion: str
    image_sizes: list[list[int]] | None = (
        None  # for boxes in pixels: each image's width and height, as the model saw it
    )


def read_predictions(path: Path, data: dict[str, list[Row]], quiet: bool = False) -> dict[str, list[Prediction | None]]:
    """For each data file's stem, the prediction of each of its rows; None for a row that has none."""
    ids = {stem: {row.id for row in rows} for stem, rows in data.items()}
    lines = [(f"{path}, row {number}", record) for number, record in read_table(path)]
    if not lines:
        raise UserError(f"{path} holds no predictions")
    # One data file on both sides is the same file, whatever it was called then.
    ignore_names = len(data) == 1 and len({str(record.get("data")) for _, record in lines}) == 1
    found: dict[tuple[str, str], Prediction] = {}
    unused = []
    for where, record in lines:
        row_id, prediction = _read_line(record, where)
        named = None if ignore_names else record.get("data")
        stems = [stem for stem in data if row_id in ids[stem] and named in (None, stem)]
        if len(stems) > 1:
            raise UserError(
                f"{where}: the id {row_id!r} is in both {stems[0]} and {stems[1]}. "
                f'Add "data": "{stems[0]}" to the lines of that file, or score one file at a time.'
            )
        if not stems:
            unused.append(row_id)
        elif found.setdefault((stems[0], row_id), prediction) != prediction:
            raise UserError(f"{where}: a second, different prediction for the id {row_id!r}")
    if not found:
        stem = next(iter(data))
        raise UserError(
            f"{path}: no prediction belongs to a row of the data. "
            f"Its first id is {unused[0]!r}; the first id of {stem} is {data[stem][0].id!r}."
        )
    if unused and not quiet:
        warn(
            f"{path}: {len(unused)} predictions belong to no row of the data and are not scored, such as {unused[0]!r}"
        )
    return {stem: [found.get((stem, row.id)) for row in rows] for stem, rows in data.items()}


def _read_line(record: dict, where: str) -> tuple[str, Prediction]:
    record = {str(key).strip().lower(): value for key, value in record.items()}
    if record.get("id") is None or "completion" not in record:
        raise UserError(f'{where}: a prediction needs "id" and "completion", but this one has {sorted(record)}')
    row_id, completion, sizes = record["id"], record["completion"], record.get("image_sizes")
    try:
        row_id = to_id(row_id)
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
    if not isinstance(completion, str):  # an answer stored as JSON rather than as its text, or null for none
        completion = "" if completion is None else json.dumps(completion)
    if sizes:
        try:
            sizes = [[int(width), int(height)] for width, height in sizes]
        except (TypeError, ValueError, OverflowError):
            sizes = []
        if not sizes or min(map(min, sizes)) < 1:
            raise UserError(f'{where}: "image_sizes" must hold a [width, height] for each image')
    return row_id, Prediction(completion, sizes)


def format_predictions(data: dict[str, list[Row]], predictions: dict[str, list[Prediction | None]]) -> str:
    """The text of predictions.jsonl. Each line names its data file, since ids repeat between files."""
    return "".join(
        json.dumps({"id": row.id, "data": stem, "completion": prediction.completion}) + "\n"
        for stem in predictions
        for row, prediction in zip(data[stem], predictions[stem], strict=True)
        if prediction is not None
    )


def read_baseline(folder: Path, data: dict[str, list[Row]], hashes: dict[str, str]) -> dict[str, list[str]]:
    """Another evaluation's completions, for each data file that it scored on the very same rows."""
    try:
        scores = json.loads((folder / "scores.json").read_bytes())
        theirs = {stem: figures["data_hash"] for stem, figures in scores.items()}
        newest = max(figures["format_version"] for figures in scores.values())
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"--baseline {folder}: not an output folder of evaluate.py ({error!r} on scores.json)"
        ) from None
    if newest > FORMAT_VERSION:
        raise UserError(f"--baseline {folder} was written by a newer nanoground")
    completions = {}
    for stem, rows in data.items():
        same = [name for name in theirs if theirs[name] == hashes[stem]]
        if same:
            name = stem if stem in same else same[0]
            predictions = read_predictions(folder / "predictions.jsonl", {name: rows}, quiet=True)[name]
            completions[stem] = [prediction.completion if prediction else "" for prediction in predictions]
        elif stem in theirs:
            raise UserError(
                f"--baseline {folder} scored other rows as {stem}: the data hashes differ. Evaluate it again."
            )
    if not completions:
        raise UserError(f"--baseline {folder} scored {', '.join(theirs)}, and none of these data files")
    if lacking := [stem for stem in data if stem not in completions]:
        warn(f"--baseline {folder} did not score {', '.join(lacking)}, which get no comparison")
    return completions
