"""Scores the blind baseline: the one constant box that does best on a file without a look at any photo."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from nanoground.evaluation.grading import box_metrics
from nanoground.evaluation.scores import Graded, Table

CANDIDATES = 200  # about how many of the targets are tried as the start of the search
STEPS = 0.128 / 2 ** np.arange(8)  # how far the search moves an edge, from coarse to fine


def blind_scores(graded: Sequence[Graded]) -> dict | None:
    """Searches for the constant box with the highest mean IoU-F1, and returns it with its metrics on these rows.

    The box gets the targets' commonest label and image id. "empty_iou_f1" is the score of the other blind answer,
    `[]` to every row. Returns None if no row has a target.
    """
    targets_by_row = [answer.targets for answer in graded if answer.targets]
    if not targets_by_row:
        return None
    image_id = _commonest_image_id(targets_by_row)
    item: dict[str, Any] = {"bbox": _ConstantBox(targets_by_row, image_id).search()}
    if image_id is not None:
        item["image_id"] = image_id

    label_counts: Counter[str] = Counter()
    for answer in graded:
        if answer.labels and answer.targets:
            label_counts.update(target.get("label") for target in answer.targets)
    if label_counts:
        item["label"], _ = label_counts.most_common(1)[0]

    rows = []
    metrics = []
    for answer in graded:
        if answer.targets is not None:
            rows.append(answer.row)
            metrics.append(box_metrics([item], answer.targets, answer.labels))
    empty_iou_f1 = (len(rows) - len(targets_by_row)) / len(rows)
    return item | Table(rows, metrics).means() | {"empty_iou_f1": empty_iou_f1}


def _commonest_image_id(targets_by_row: Sequence[list]) -> int | None:
    """Returns the "image_id" that most targets have, the lowest in a tie; or None if no target has one."""
    image_ids = [target["image_id"] for targets in targets_by_row for target in targets if "image_id" in target]
    return max(sorted(set(image_ids)), key=image_ids.count, default=None)


class _ConstantBox:
    """A local search for the box that has the highest IoU-F1 when it is the whole answer to every row."""

    def __init__(self, targets_by_row: Sequence[list], image_id: int | None):
        boxes: list[list[float]] = []
        row_starts = []
        num_targets = []
        for targets in targets_by_row:
            reachable = [target["bbox"] for target in targets if target.get("image_id", image_id) == image_id]
            if reachable:
                row_starts.append(len(boxes))
                num_targets.append(len(targets))
                boxes += reachable
        self.boxes = np.array(boxes, dtype=float)  # [boxes, 4]: the targets in that image, row after row
        self.areas = (self.boxes[:, 2:] - self.boxes[:, :2]).prod(1)  # [boxes]
        self.row_starts = np.array(row_starts)  # [rows]
        self.num_targets = np.array(num_targets)  # [rows]

    def total_f1(self, box: np.ndarray) -> float:
        """Returns the IoU-F1 of this box, summed over the rows; or -1 for a box with no area."""
        if (box[2:] <= box[:2]).any():
            return -1.0
        top_left = np.maximum(box[:2], self.boxes[:, :2])
        bottom_right = np.minimum(box[2:], self.boxes[:, 2:])
        intersections = (bottom_right - top_left).clip(0).prod(1)
        ious = intersections / (self.areas + (box[2:] - box[:2]).prod() - intersections)
        best_ious = np.maximum.reduceat(ious, self.row_starts)  # [rows]
        return float((2 * best_ious / (1 + self.num_targets)).sum())

    def search(self) -> list[float]:
        """Returns the best box found by starting at the best target, and moving one edge at a time while that helps."""
        stride = 1 + len(self.boxes) // CANDIDATES
        starts = [*self.boxes[::stride], np.median(self.boxes, 0)]
        best = max(starts, key=self.total_f1)
        directions = np.vstack([np.eye(4), -np.eye(4)])
        for step in STEPS:
            while True:
                moved = max((best + step * directions).clip(0, 1), key=self.total_f1)
                if self.total_f1(moved) <= self.total_f1(best):
                    break
                best = moved
        return best.round(4).tolist()
