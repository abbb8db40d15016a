"""From each row's metrics to a file's scores, with bootstrap intervals over photos."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nanoground.data.rows import Row
from nanoground.evaluation.answers import Reading, explain

FORMAT_VERSION = 1
RESAMPLES = 2000
MIGBENCH = "migbench"  # the one metric that is a mean of the tasks' means, not of the rows
MAP_50, MAP = "map@0.5", "map@0.5:0.95"
DETECTION_METRICS = (MAP_50, MAP, "precision", "recall")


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


def photo_of(row: Row) -> str:
    """Questions on one photo are not independent. A row with several goes with its first; one with none, alone."""
    return row.images[0] if row.images else row.id


def resamples(photos: int, seed: int) -> Iterator[np.ndarray]:
    """For each bootstrap draw, how often it holds each photo."""
    rng = np.random.default_rng(seed)
    return (np.bincount(rng.integers(photos, size=photos), minlength=photos) for _ in range(RESAMPLES))


def interval(draws: np.ndarray) -> list[float] | None:
    return None if np.isnan(draws).all() else np.nanpercentile(draws, [2.5, 97.5]).tolist()


class Table:
    """The metrics of a file's rows, summed by photo, so that photos can be drawn again with replacement."""

    def __init__(self, rows: Sequence[Row], metrics: Sequence[dict[str, float]]) -> None:
        photos: dict[str, int] = {}
        columns: dict[tuple[str, str | None], int] = {}  # (metric, task for MIG-Bench)
        cells = []
        for row, own in zip(rows, metrics, strict=True):
            photo = photos.setdefault(photo_of(row), len(photos))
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
        both = np.hstack([self.sums, self.counts])
        draws = np.array([weights @ both for weights in resamples(len(both), seed)])
        intervals: dict[str, list[float] | None] = {}
        for name, values in self._means(*np.hsplit(draws, 2)).items():
            held = self.counts[:, [other == name for other in self.names]].any(1).sum()
            intervals[name] = interval(values) if held > 1 else None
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
        ends = " to ".join(f"{end:{sign}.3f}" for end in summary["intervals"][name] or ())
        return f"{summary[name]:{sign}.3f}" + (f" ({ends})" if ends else "")

    lines = []
    for stem, summary in scores.items():
        lines.append(f"{stem}: {summary['n']:,} rows, with 95% intervals")
        change = summary.get("baseline", {}).get("difference", {})
        width = max(map(len, summary["intervals"]), default=0)
        for name in summary["intervals"]:
            against = f"   change {metric(change, name, '+')}" if change.get(name) is not None else ""
            rows = f"   of {count:,} rows" if 0 < (count := summary["counts"].get(name, 0)) < summary["n"] else ""
            lines.append(f"  {name:<{width}}  {metric(summary, name)}{against}{rows}")
        if blind := summary.get("blind"):
            lines.append(f"  a blind model, with one constant box, has iou_f1 {blind['iou_f1']:.3f}")
        lines += [f"  {note}" for note in notes_on(summary)]
    return "\n".join(lines)


def warnings_on(summary: dict) -> list[str]:
    """What lowers or bends a file's scores, and can be mended. A forgotten flag looks like a bad model."""
    reading, absent, counts = summary["reading"], summary.get("absent", {}), summary["counts"]
    unscored = summary["n"] - counts["iou_f1"] if absent and "reward" not in summary else 0
    warnings = [
        (summary["missing"], f"of the {summary['n']:,} rows have no prediction, and count as wrong"),
        (summary["dropped"], "rows could not be run, and count as wrong"),
        *(
            (count, f"{answers} are unreadable and count as wrong: {explain(cause, reading['lenient'])}")
            for answers, own in (("answers", summary), ("answers about absent classes", absent))
            for cause, count in own.get("unreadable", {}).items()
        ),
        (reading["truncated"] - reading["looped"], "answers were cut at --max_completion_length"),
        (reading["invalid_boxes"], "items are invalid or in another box format, and count as wrong"),
        (unscored, "rows' answers are not boxes, and only a --reward would score them"),
        (summary.get(MAP) and absent["unasked"], "absent classes were not asked for, so precision and mAP flatter"),
        (absent and summary["boxes"]["unscored"], "boxes have no score, so there is no mAP"),
    ]
    return [f"{count:,} {text}" for count, text in warnings if count]


def notes_on(summary: dict) -> list[str]:
    """What else the metrics do not show."""
    near, reading, alarms = summary["neighbours"], summary["reading"], summary.get("false_alarms", {})
    notes = [
        (summary["trained"]["rows"], "rows are left out: the model trained on their photos (see --include_trained)"),
        (near["photos"], f"of {near['of']} photos have a nearby frame of their video in training, so scores flatter"),
        ((summary["asked"] or {}).get("reworded"), "questions were reworded, as predict.py would ask this model"),
        (alarms.get("questions"), f"questions are about an absent class; false alarms: {alarms.get('with_boxes')}"),
        (reading["looped"], "answers were ended where they looped"),
        (sum(reading["repaired"].values()), "answers were repaired by --lenient"),
        (reading["clipped_boxes"], "boxes reach a little past an edge of the image, and are clipped"),
        (summary.get("boxes", {}).get("repeats"), "repeated boxes are dropped from precision, recall and mAP"),
    ]
    return [f"{count:,} {text}" for count, text in notes if count]
