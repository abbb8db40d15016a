"""The best answer of a model that never looks: one constant box."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from nanoground.evaluation.grading import box_metrics
from nanoground.evaluation.scores import Graded, Table

CANDIDATES = 200  # of the targets themselves, from which the search starts


def blind_scores(graded: Sequence[Graded]) -> dict | None:
    """The box with the highest mean IoU-F1 on these rows, and its metrics. A local search, from the best target."""
    targets = [one.targets for one in graded if one.targets]
    labels = Counter(target.get("label") for one in graded if one.labels for target in one.targets or ())
    image_ids = [one["image_id"] for own in targets for one in own if "image_id" in one]
    image_id = max(sorted(set(image_ids)), key=image_ids.count, default=None)
    reachable = [[one["bbox"] for one in own if one.get("image_id", image_id) == image_id] for own in targets]
    sizes = np.array([(len(boxes), len(own)) for boxes, own in zip(reachable, targets) if boxes])
    if not len(sizes):
        return None
    boxes = np.array([box for own in reachable for box in own], dtype=float)  # [N, 4]
    areas, starts = (boxes[:, 2:] - boxes[:, :2]).prod(1), sizes[:, 0].cumsum() - sizes[:, 0]

    def score(box: np.ndarray) -> float:
        if (box[2:] <= box[:2]).any():
            return -1.0
        shared = (np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])).clip(0).prod(1)
        iou = shared / (areas + (box[2:] - box[:2]).prod() - shared)
        return float((2 * np.maximum.reduceat(iou, starts) / (1 + sizes[:, 1])).sum())

    best = max([*boxes[:: 1 + len(boxes) // CANDIDATES], np.median(boxes, 0)], key=score)
    for step in 0.128 / 2 ** np.arange(8):
        moves = step * np.vstack([np.eye(4), -np.eye(4)])
        while score(moved := max((best + moves).clip(0, 1), key=score)) > score(best):
            best = moved
    item = {"bbox": best.round(4).tolist()} | ({} if image_id is None else {"image_id": image_id})
    item |= {"label": labels.most_common(1)[0][0]} if labels else {}
    metrics = [{} if one.targets is None else box_metrics([item], one.targets, one.labels) for one in graded]
    return item | Table([one.row for one in graded], metrics).points()
