"""The scores that a detector is judged by: precision, recall, mAP and false alarms, with a table by class."""

import contextlib
import io
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from nanoground.data.targets import Label
from nanoground.errors import UserError, require, warn
from nanoground.evaluation.answers import count_causes
from nanoground.evaluation.data_file import DataFile
from nanoground.evaluation.grading import reaches
from nanoground.evaluation.scores import MAP, MAP_50, Graded
from nanoground.utils import iou, matched_f1, valid_box

OTHER = "(no class)"  # of a box whose label is none of the classes
_BOX = re.compile(r"""bbox\w*["']?\s*:|\[\s*\d""")  # even the start of one, in an answer that cannot be read

Found = list[tuple[Hashable, Label, float]]  # image, box, score


class ClassNames:
    """A model's spelling of a class → the class."""

    def __init__(self, classes: Sequence[str]):
        self.exact, self.folded = set(classes), {name.strip().casefold(): name for name in reversed(classes)}

    def find(self, label: Any) -> str | None:
        if not isinstance(label, str):
            return None
        return label if label in self.exact else self.folded.get(label.strip().casefold())


def detection_scores(file: DataFile, graded: Sequence[Graded]) -> dict[str, Any]:
    """Of a file's rows, followed by those of `file.absent` that were answered."""
    names = ClassNames(file.classes or ())
    labels = file.labels
    counts: dict[str, Counter[str]] = defaultdict(Counter, {name: Counter() for name in file.classes or ()})
    truth: list[tuple[Hashable, Label]] = [(photo, one) for photo, own in labels.items() for one in own]
    found: Found = []
    alarms, unscored = [], []
    for number, one in enumerate(graded):
        if one.targets is None:
            continue
        row, asked, items = one.row, file.class_of(one.row), one.reading.items or []

        def class_of(item: Any, asked: str | None = asked) -> str:
            label = asked or (item.get("label") if isinstance(item, dict) else None)
            return (names.find(label) or OTHER) if file.classes else ""

        by_image = len(row.images) > 1 and all("image_id" in target for target in one.targets)
        image = row.images[0] if file.exhaustive else number
        for item, score in zip(items, one.reading.scores or [None] * len(items)):
            if (box := valid_box(item)) and score is None:
                unscored.append(row.id)
            elif box and score is not None:
                found.append(
                    ((image, repr(item.get("image_id"))) if by_image else image, Label(class_of(item), box), score)
                )
        if not labels:
            truth += [
                ((image, repr(t["image_id"])) if by_image else image, Label(class_of(t), t["bbox"]))
                for t in one.targets
            ]
        if not one.targets and row.images and any(asked in (None, own.name) for own in labels.get(row.images[0], ())):
            continue  # there is a crowd, or a box too small for a row: only mAP can judge the answer
        if not one.targets:
            alarms.append(any(map(valid_box, items)) or bool(one.reading.unreadable and _BOX.search(one.completion)))
        for name in dict.fromkeys(map(class_of, (*one.targets, *items))):
            predicted, targets = ([item for item in side if class_of(item) == name] for side in (items, one.targets))
            f1 = matched_f1(predicted, targets, lambda a, b: reaches(iou(a, b), 0.5))
            hits = round(f1 * (len(predicted) + len(targets)) / 2)
            counts[name].update(targets=len(targets), predicted=len(predicted), hits=hits)

    precisions: dict[str, np.ndarray] = {}
    if any(one.reading.scores is not None for one in graded):
        if unscored:
            warn(f"{file.name} has no mAP: {len(unscored)} boxes have no score (the first in {unscored[0]!r:.80})")
        else:
            precisions = _average_precisions(file.name, truth, found)

    def line(count: Counter[str], own: list[np.ndarray]) -> dict[str, Any]:
        return {
            "precision": count["hits"] / count["predicted"] if count["predicted"] else None,
            "recall": count["hits"] / count["targets"] if count["targets"] else None,
            MAP_50: float(np.mean([one[0] for one in own])) if own else None,
            MAP: float(np.mean(own)) if own else None,
        }

    by_class = {
        name: {key: count[key] for key in ("targets", "predicted")}
        | line(count, [precisions[name]] if name in precisions else [])
        for name, count in (counts.items() if file.classes else ())
    }
    rate = sum(alarms) / len(alarms) if alarms else None
    more = [one.reading.unreadable for one in graded[len(file.rows) :]]
    return line(sum(counts.values(), Counter()), list(precisions.values())) | {
        "by_class": by_class,
        "false_alarms": {"questions": len(alarms), "with_boxes": sum(alarms), "rate": rate},
        "absent": {"asked": len(more), "unasked": len(file.absent) - len(more), "unreadable": count_causes(more)},
    }


def _average_precisions(stem: str, truth: list[tuple[Hashable, Label]], found: Found) -> dict[str, np.ndarray]:
    """For each class that has a target, COCO's average precision at the IoUs 0.5, 0.55, … 0.95."""
    try:
        coco, cocoeval = (require(f"pycocotools.{name}", "mAP") for name in ("coco", "cocoeval"))
    except UserError as error:  # the other scores are worth more than a refusal
        warn(f"{stem}: {error}")
        return {}
    if not (classes := {name: i for i, name in enumerate(dict.fromkeys(label.name for _, label in truth), 1)}):
        return {}
    images = {key: i for i, key in enumerate(dict.fromkeys(entry[0] for entry in (*truth, *found)), 1)}

    def dataset(entries: Found) -> Any:
        annotations: list[dict] = []
        for image, (name, (x1, y1, x2, y2), crowd), score in entries:
            if name in classes:  # IoU does not depend on the scale of an axis, so the boxes stay in 0-1
                place = {"image_id": images[image], "category_id": classes[name], "bbox": [x1, y1, x2 - x1, y2 - y1]}
                annotations.append(
                    place | {"id": len(annotations) + 1, "area": 1, "iscrowd": int(crowd), "score": score}
                )
        api = coco.COCO()
        api.dataset = {"annotations": annotations, "images": [{"id": i} for i in images.values()]}
        api.dataset["categories"] = [{"id": i} for i in classes.values()]
        api.createIndex()
        return api

    with contextlib.redirect_stdout(io.StringIO()):
        scorer = cocoeval.COCOeval(dataset([(*entry, 1.0) for entry in truth]), dataset(found), "bbox")
        scorer.params.areaRng, scorer.params.maxDets = scorer.params.areaRng[:1], [100]  # all sizes
        scorer.evaluate()
        scorer.accumulate()
    precision = scorer.eval["precision"][..., 0, 0].mean(1)  # [IoUs, classes]; -1 for a class with only crowds
    return {name: precision[:, i - 1] for name, i in classes.items() if precision[0, i - 1] >= 0}
