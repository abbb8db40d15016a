"""From each row's metrics to a file's scores, with bootstrap intervals over photos."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nanoground.data.rows import Row
from nanoground.evaluation.answers import Reading

FORMAT_VERSION = 1
RESAMPLES = 2000
MIGBENCH = "migbench"  # the one metric that is a mean of the tasks' means, not of the rows
MAP_50, MAP = "map@0.5", "map@0.5:0.95"
DETECTION_METRICS = ("precision", "recall", MAP_50, MAP)


@dataclass
class Graded:
    """One answer to one row."""

    row: Row
    completion: str
    targets: list | None  # None: the row's answer is not boxes
    reading: Reading
    metrics: dict[str, float] = field(default_factory=dict)  # only those that apply to this row
    labels: set[str] | bool = False  # the classes, where the row asks for several and so labels count
    before: "Graded | None" = None  # the baseline's answer


class Table:
    """The metrics of a file's rows, summed by photo, so that photos can be drawn again with replacement."""

    def __init__(self, rows: Sequence[Row], metrics: Sequence[dict[str, float]]) -> None:
        photos: dict[str | int, int] = {}
        columns: dict[tuple[str, str | None], int] = {}  # (metric, task for MIG-Bench)
        cells = []
        for number, (row, own) in enumerate(zip(rows, metrics, strict=True)):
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
        """[draws, columns] -> each metric's [draws]; NaN for a draw that holds no row with that metric."""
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
        """95% percentile intervals. None for a metric of one photo, which says nothing about other photos."""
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


def summarize(graded: Sequence[Graded], seed: int) -> dict[str, Any]:
    """The flat metrics, their `intervals`, the `counts` of rows behind them, and all that again in `by_task`."""

    def summary(some: Sequence[Graded]) -> dict[str, Any]:
        table = Table([one.row for one in some], [one.metrics for one in some])
        counts = Counter(name for one in some for name in one.metrics)
        extras = {"intervals": table.intervals(seed), "counts": dict(counts)}
        return {"n": len(some), "photos": len(table.sums), **table.points(), **extras}

    tasks = sorted({one.row.task for one in graded} - {""})
    return summary(graded) | {"by_task": {task: summary([g for g in graded if g.row.task == task]) for task in tasks}}


def difference(new: Graded, old: Graded) -> Graded:
    """With its metrics less the baseline's. Summarized, that is the paired difference."""
    return replace(new, metrics={name: v - old.metrics[name] for name, v in new.metrics.items() if name in old.metrics})


def format_scores(scores: dict[str, dict]) -> str:
    """The scores as lines for a terminal."""

    def metric(summary: dict, name: str, sign: str = "") -> str:
        interval = summary["intervals"][name]
        ends = f" ({interval[0]:{sign}.3f} to {interval[1]:{sign}.3f})" if interval else ""
        return f"{summary[name]:{sign}.3f}{ends}"

    lines = []
    for stem, summary in scores.items():
        lines.append(f"{stem}: {summary['n']:,} rows, with 95% intervals")
        change = summary.get("baseline", {}).get("difference", {})
        width = max(map(len, summary["intervals"]), default=0)
        for name in summary["intervals"]:
            against = f"   change {metric(change, name, '+')}" if name in change else ""
            rows = f"   of {count:,} rows" if (count := summary["counts"][name]) < summary["n"] else ""
            lines.append(f"  {name:<{width}}  {metric(summary, name)}{against}{rows}")
        if names := [name for name in DETECTION_METRICS if summary.get(name) is not None]:
            lines.append("  " + ", ".join(f"{name} {summary[name]:.3f}" for name in names))
        if (alarms := summary.get("false_alarms")) and alarms["questions"]:
            lines.append(
                "  false alarms on {with_boxes:,} of {questions:,} questions about an absent class".format(**alarms)
            )
        if blind := summary.get("blind"):
            lines.append(f"  a blind model, with one constant box, has iou_f1 {blind['iou_f1']:.3f}")
    return "\n".join(lines)
