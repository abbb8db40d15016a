"""Lists likely label mistakes: the places where a model disagrees with the labels that it was trained on."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import median
from typing import Any

from nanoground.evaluation.data_file import Annotation
from nanoground.evaluation.detection import Detections
from nanoground.utils import iou

SAME_PLACE = 0.5  # two boxes with this IoU are taken for the same object

Mistake = dict[str, Any]  # a line of label_mistakes.jsonl


def likely_mistakes(*views: Detections) -> list[Mistake]:
    """Returns the likely label mistakes in several views of the same photos, such as upright and upside down.

    Where several views find a mistake at the same place on a photo, only the first view's is listed.
    """
    mistakes = []
    listed_places: dict[str, list[Sequence[float]]] = defaultdict(list)  # by photo, from the earlier views
    for view in views:
        new_mistakes = []
        for mistake in _disagreements(view):
            earlier_places = listed_places[mistake["image"]]
            if all(iou(_place(mistake), place) < SAME_PLACE for place in earlier_places):
                new_mistakes.append(mistake)
        for mistake in new_mistakes:
            listed_places[mistake["image"]].append(_place(mistake))
        mistakes += new_mistakes
    return mistakes


def _place(mistake: Mistake) -> Sequence[float]:
    """Returns the box that a mistake is about: the label's if it has a label, or else the prediction's."""
    return (mistake["labelled"] or mistake["predicted"])["bbox"]


def _disagreements(view: Detections) -> list[Mistake]:
    """Returns the boxes with no label, the labels with no box, and the pairs of both that differ only in class.

    Each has a suspicion, which is higher where the model is usually right about that class. A label with no box is not
    listed on a photo whose answer is missing, cut or unreadable. The list is empty unless every row has one image.
    """
    if any(len(row.images) != 1 for row in view.file.rows):  # a mistake can name only one photo
        return []
    labels_by_image = _by_image(view.labels)
    boxes_by_image = _by_image(view.boxes)
    right_scores = [box.score or 1 for box, is_right in zip(view.boxes, view.matches.right[:, 0]) if is_right]
    typical_score = median(right_scores or [1])

    miss_suspicions = {}  # by id() of the label; 0 for a label that the model found
    for label in view.targets:
        tally = view.tallies[label.class_name]
        recall = _smoothed_share(tally.right, tally.targets)
        miss_suspicions[id(label)] = recall * _isolation(label, boxes_by_image[label.image])

    mistakes = []
    for box, is_wrong in zip(view.boxes, view.matches.wrong[:, 0]):
        isolation = _isolation(box, labels_by_image[box.image]) if is_wrong else 0
        if not isolation:
            continue
        tally = view.tallies[box.class_name]
        precision = _smoothed_share(tally.right, tally.predicted)
        confidence = min(1, (box.score or 1) / typical_score)
        suspicion = precision * isolation * confidence
        for label in labels_by_image[box.image]:
            if miss_suspicions.get(id(label)) and iou(label.bbox, box.bbox) >= SAME_PLACE:
                suspicion += miss_suspicions.pop(id(label))
                mistakes.append(_mistake("swapped_class", box.photo, suspicion, box, label))
                break
        else:
            mistakes.append(_mistake("no_label", box.photo, suspicion, box, None))

    for label in view.targets:
        if miss_suspicions.get(id(label)) and label.photo not in view.unfinished:
            mistakes.append(_mistake("not_found", label.photo, miss_suspicions[id(label)], None, label))
    return mistakes


def _mistake(kind: str, photo: str, suspicion: float, box: Annotation | None, label: Annotation | None) -> Mistake:
    """Builds a line of label_mistakes.jsonl."""
    return {
        "image": photo,
        "kind": kind,
        "suspicion": round(suspicion, 4),
        "labelled": {"label": label.class_name, "bbox": label.bbox} if label else None,
        "predicted": {"label": box.class_name, "bbox": box.bbox, "score": box.score} if box else None,
    }


def _by_image(annotations: Sequence[Annotation]) -> dict[Hashable, list[Annotation]]:
    """Groups annotations by their image. Looking up any other image gives an empty list."""
    groups = defaultdict(list)
    for annotation in annotations:
        groups[annotation.image].append(annotation)
    return groups


def _smoothed_share(part: float, whole: float) -> float:
    """Returns (part + 1) / (whole + 2). This Laplace smoothing keeps a class with few boxes from being trusted."""
    return (part + 1) / (whole + 2)


def _isolation(annotation: Annotation, candidates: Sequence[Annotation]) -> float:
    """Returns 1 - 2 × the annotation's best IoU with a candidate of its class, or 0 if that IoU is 0.5 or more.

    A loose box thus counts as a smaller mistake than a missing one.
    """
    overlaps = [iou(annotation.bbox, box.bbox) for box in candidates if box.class_name == annotation.class_name]
    return max(0, 1 - 2 * max(overlaps, default=0))
