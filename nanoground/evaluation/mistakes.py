"""Likely label mistakes: where a model disagrees with the labels that it was trained on."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import Any

from nanoground.evaluation.data_file import Box
from nanoground.evaluation.detection import Detections
from nanoground.utils import iou


def likely_mistakes(*views: Detections) -> list[dict[str, Any]]:
    """Those of each view of the same photos. A place is listed for the first view that doubts it."""
    lines, listed = [], defaultdict[str, list](list)  # by photo
    for view in views:
        for one in _doubts(view):
            place = (one["labelled"] or one["predicted"])["bbox"]
            if all(earlier is view or iou(place, old) < 0.5 for earlier, old in listed[one["image"]]):
                listed[one["image"]].append((view, place))
                lines.append(one)
    return lines


def _doubts(found: Detections) -> list[dict[str, Any]]:
    """Boxes with no label, labels with no box, and pairs of the two in one place. `suspicion` ranks them."""
    if any(len(row.images) != 1 for row in found.file.rows):  # a line names one photo
        return []
    labels, boxes = defaultdict[Any, list[Box]](list), defaultdict[Any, list[Box]](list)  # by image
    for groups, own in ((labels, found.labels), (boxes, found.boxes)):
        for one in own:
            groups[one.image].append(one)
    typical = median([box.score or 1 for box, hit in zip(found.boxes, found.hit[:, 0]) if hit] or [1])
    # How far a class's boxes, and their absence, can be trusted: its precision and recall, drawn a little to a half.
    precision = {name: (hits + 1) / (predicted + 2) for name, (_, predicted, hits, *_) in found.tallies.items()}
    recall = {name: (hits + 1) / (targets + 2) for name, (targets, _, hits, *_) in found.tallies.items()}

    def line(kind: str, suspicion: float, box: Box | None, label: Box | None) -> dict[str, Any]:
        return {
            "image": next(one.photo for one in (box, label) if one),
            "kind": kind,
            "suspicion": round(suspicion, 4),
            "labelled": label and {"label": label.name, "bbox": label.bbox},
            "predicted": box and {"label": box.name, "bbox": box.bbox, "score": box.score},
        }

    lines = []
    missed = {id(one): recall[one.name] * _apart(one, boxes[one.image]) for one in found.targets}
    for box, false in zip(found.boxes, found.false[:, 0]):
        if false and (apart := _apart(box, labels[box.image])):
            suspicion = precision[box.name] * apart * min(1, (box.score or 1) / typical)
            label = next((x for x in labels[box.image] if missed.get(id(x)) and iou(x.bbox, box.bbox) >= 0.5), None)
            suspicion += missed.pop(id(label), 0)
            lines.append(line("swapped_class" if label else "no_label", suspicion, box, label))
    lost = [label for label in found.targets if missed.get(id(label)) and label.photo not in found.unfinished]
    return lines + [line("not_found", missed[id(label)], None, label) for label in lost]


def _apart(one: Box, others: Sequence[Box]) -> float:
    """From 1 where nothing of its class touches it, to 0 at an IoU of 0.5: a loose box is the lesser mistake."""
    return max(0, 1 - 2 * max((iou(one.bbox, other.bbox) for other in others if other.name == one.name), default=0))
