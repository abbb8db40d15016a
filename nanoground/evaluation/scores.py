"""Averages the rows' metrics into a file's scores, with bootstrap intervals over photos."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nanoground.data.rows import Row
from nanoground.evaluation.answers import Reading
from nanoground.evaluation.groups import SIZES, size_of_row, value_of

FORMAT_VERSION = 1  # of scores.json
RESAMPLES = 2000
MIGBENCH = "migbench"  # the one metric that is a mean of the tasks' means, not of the rows
MAP_50 = "map@0.5"
MAP = "map@0.5:0.95"
DETECTION_METRICS = (MAP_50, MAP, "precision", "recall")


@dataclass
class Graded:
    """One answer to one row, with the row's targets and the answer's metrics."""

    row: Row
    completion: str
    targets: list | None  # None where the row's right answer is not boxes
    reading: Reading
    metrics: dict[str, float] = field(default_factory=dict)  # only the metrics that apply to this row
    labels: set[str] | bool = False  # the class names, where the row asks for several and so labels must match
    before: "Graded | None" = None  # the baseline's answer to the same row


def photo_of(row: Row) -> str:
    """Returns the photo that a row is grouped under in the bootstrap: its first image, or its id if it has none.

    Questions on one photo are not independent, so the bootstrap draws photos and not rows.
    """
    return row.images[0] if row.images else row.id


def resamples(num_photos: int, seed: int) -> Iterator[np.ndarray]:
    """Yields, for each bootstrap draw, an array that says how often the draw holds each photo."""
    rng = np.random.default_rng(seed)
    for _ in range(RESAMPLES):
        drawn_photos = rng.integers(num_photos, size=num_photos)
        yield np.bincount(drawn_photos, minlength=num_photos)


def interval(draws: np.ndarray) -> list[float] | None:
    """Returns the 95% interval of a metric's bootstrap draws, ignoring NaN; or None if all of them are NaN."""
    if np.isnan(draws).all():
        return None
    return np.nanpercentile(draws, [2.5, 97.5]).tolist()


class Table:
    """The metrics of some rows, summed by photo, so that the bootstrap can draw photos with replacement.

    Each metric has a column. MIG-Bench's has a column for each task, since it averages the tasks' means.
    """

    def __init__(self, rows: Sequence[Row], metrics: Sequence[dict[str, float]]) -> None:
        photo_numbers: dict[str, int] = {}
        column_numbers: dict[tuple[str, str | None], int] = {}
        cells = []
        for row, row_metrics in zip(rows, metrics, strict=True):
            photo = photo_numbers.setdefault(photo_of(row), len(photo_numbers))
            for name, value in row_metrics.items():
                task = row.task if name == MIGBENCH else None
                column = column_numbers.setdefault((name, task), len(column_numbers))
                cells.append((photo, column, value))

        self.num_photos = len(photo_numbers)
        self.columns_of: dict[str, list[int]] = {}  # by metric
        for (name, _), column in column_numbers.items():
            self.columns_of.setdefault(name, []).append(column)
        self.sums = np.zeros((self.num_photos, len(column_numbers)))  # [photos, columns]
        self.counts = np.zeros_like(self.sums)  # [photos, columns]: how many rows each sum holds
        for photo, column, value in cells:
            self.sums[photo, column] += value
            self.counts[photo, column] += 1

    def means(self) -> dict[str, float]:
        """Returns each metric's mean over the rows that have it. MIG-Bench's is the mean of its tasks' means."""
        sums = self.sums.sum(0, keepdims=True)
        counts = self.counts.sum(0, keepdims=True)
        return {name: float(means[0]) for name, means in self._means_by_draw(sums, counts).items()}

    def intervals(self, seed: int) -> dict[str, list[float] | None]:
        """Returns each metric's 95% bootstrap interval. A metric of a single photo gets None, as it has no spread."""
        if self.num_photos < 2:
            return dict.fromkeys(self.columns_of)
        sums_and_counts = np.hstack([self.sums, self.counts])
        draws = np.array([weights @ sums_and_counts for weights in resamples(self.num_photos, seed)])
        sums, counts = np.hsplit(draws, 2)
        intervals: dict[str, list[float] | None] = {}
        for name, means in self._means_by_draw(sums, counts).items():
            photos_with_metric = self.counts[:, self.columns_of[name]].any(1).sum()
            intervals[name] = interval(means) if photos_with_metric > 1 else None
        return intervals

    def _means_by_draw(self, sums: np.ndarray, counts: np.ndarray) -> dict[str, np.ndarray]:
        """Returns each metric's mean in every draw, from sums and counts of shape [draws, columns].

        The mean is NaN in a draw that holds no row with that metric.
        """
        means = {}
        with np.errstate(invalid="ignore"):
            for name, columns in self.columns_of.items():
                column_means = sums[:, columns] / counts[:, columns]
                means[name] = np.nansum(column_means, 1) / (counts[:, columns] > 0).sum(1)
        return means


def summarize(graded: Sequence[Graded], seed: int, columns: Sequence[str] = ()) -> dict[str, Any]:
    """Returns the mean metrics of graded answers with their intervals, and the same for each group of them.

    The groups stand in "by_task", in "by_size" if the answers are boxes, and in "by_COLUMN" for each of `columns`.
    """
    summary = _summarize_group(graded, seed)
    with_task = [answer for answer in graded if answer.row.task]
    summary["by_task"] = _summarize_by([answer.row.task for answer in with_task], with_task, seed)
    if any(answer.targets is not None for answer in graded):
        summary["by_size"] = _summarize_by_size(graded, seed)
    for column in columns:
        if column != "task":
            summary[f"by_{column}"] = _summarize_by([value_of(answer.row, column) for answer in graded], graded, seed)
    return summary


def _summarize_by(names: Sequence[str], graded: Sequence[Graded], seed: int) -> dict[str, dict]:
    """Returns the summary of each group, sorted by name. `names` holds the name of each answer's group."""
    groups: dict[str, list[Graded]] = {}
    for name, answer in zip(names, graded, strict=True):
        groups.setdefault(name, []).append(answer)
    return {name: _summarize_group(groups[name], seed) for name in sorted(groups)}


def _summarize_by_size(graded: Sequence[Graded], seed: int) -> dict[str, dict]:
    """Returns the summary of the rows of each size, with its bounds as "area". A row with no target has no size."""
    groups: dict[str, list[Graded]] = {size: [] for size in SIZES}
    for answer in graded:
        if answer.targets:
            groups[size_of_row(answer.targets)].append(answer)
    return {size: {"area": list(SIZES[size])} | _summarize_group(groups[size], seed) for size in SIZES}


def _summarize_group(graded: Sequence[Graded], seed: int) -> dict[str, Any]:
    """Returns each metric's mean, its interval, and the number of rows that have the metric."""
    rows = [answer.row for answer in graded]
    table = Table(rows, [answer.metrics for answer in graded])
    counts = Counter(name for answer in graded for name in answer.metrics)
    return {
        "n": len(graded),
        "photos": table.num_photos,
        **table.means(),
        "intervals": table.intervals(seed),
        "counts": dict(counts),
    }


def difference(new: Graded, old: Graded) -> Graded:
    """Returns a copy of `new` in which each metric is the new value minus the old. A metric that `old` lacks is gone.

    `summarize` turns a list of these into the paired difference between two models.
    """
    changes = {name: value - old.metrics[name] for name, value in new.metrics.items() if name in old.metrics}
    return replace(new, metrics=changes)
