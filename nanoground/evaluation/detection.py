"""The scores that a detector is judged by: precision, recall, mAP and false alarms, with a table by class."""

import contextlib
import io
import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from nanoground.data.rows import Row
from nanoground.evaluation.answers import AnswerReader, Completion, count_causes
from nanoground.evaluation.boxes import detections
from nanoground.evaluation.data_file import Box, DataFile
from nanoground.evaluation.grading import read_targets
from nanoground.evaluation.scores import DETECTION_METRICS, interval, photo_of, resamples
from nanoground.utils import valid_box

OTHER = "(no class)"  # of a box whose label is none of the classes
IOUS, RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)  # COCO's
DRAWS = 500  # of the bootstrap: each goes through all boxes
CURVE_POINTS = 50
_BOX = re.compile(r"""bbox\w*["']?\s*:|\[\s*\d""")  # even the start of one, in an answer that cannot be read


class ClassNames:
    """A model's spelling of a class → the class."""

    def __init__(self, classes: Sequence[str]):
        self.exact, self.folded = set(classes), {name.strip().casefold(): name for name in reversed(classes)}

    def find(self, label: Any) -> str | None:
        if not isinstance(label, str):
            return None
        return label.strip() if label.strip() in self.exact else self.folded.get(label.strip().casefold())


class Detections:
    """The boxes that predict.py would give for a file's questions, best first, matched to the labels."""

    def __init__(self, file: DataFile, reader: AnswerReader, upside_down: bool = False):
        self.file, self.names = file, ClassNames(file.classes or ())
        self.labels = [label for own in file.labels.values() for label in own]
        self.boxes: list[Box] = []
        self.invalid: list[Box] = []  # items that are no box, and count as wrong ones
        self.alarms: list[bool] = []  # for each question whose answer is []: whether it got a box
        self.unreadable: list[str | None] = []  # for each answer about an absent class
        self.unfinished: set[str] = set()  # photos with a missing, cut or unreadable answer
        self.repeats, self.scored = 0, False
        for number, row in enumerate(file.rows + file.answered(file.absent)):
            if (targets := read_targets(row, reader.tags)) is not None:
                unreadable = self._add(row, targets, reader)
                self.unreadable += [unreadable] * (number >= len(file.rows))
        for box in self.boxes if upside_down else ():  # the model saw the photos so
            box.bbox = [box.bbox[0], round(1 - box.bbox[3], 6), box.bbox[2], round(1 - box.bbox[1], 6)]
        self.unscored = sum(box.score is None for box in self.boxes) * self.scored  # beside boxes that have a score
        self.scored &= not self.unscored
        self.targets = [label for label in self.labels if not (label.crowd or label.difficult)]
        self.photos = {photo: i for i, photo in enumerate(file.photos())}
        self.boxes.sort(key=lambda box: (-(box.score or 0), self.photos[box.photo]))
        self.hit, self.false = _match(self.labels, self.boxes)

        kinds = self.boxes, self.targets, self.invalid
        names = [np.array([box.name for box in kind], object) for kind in kinds]
        photos = [np.array([self.photos[box.photo] for box in kind], int) for kind in kinds]
        self.classes = {}  # what `_tally` takes of each
        for name in dict.fromkeys([*(file.classes or [""]), *np.concatenate(names)]):
            own = [labels == name for labels in names]
            self.classes[name] = self.hit[own[0]], self.false[own[0]], *map(np.compress, own, photos)
        self.tallies = {name: _tally(np.ones(len(self.photos)), *own) for name, own in self.classes.items()}

    def _add(self, row: Row, targets: list, reader: AnswerReader) -> str | None:
        """Take a row's boxes. Returns why its answer is unreadable, if it is."""
        file, text, asked = self.file, Completion.of(self.file.answers.get(row.id, "")), self.file.class_of(row)
        photo, by_image = photo_of(row), len(row.images) > 1 and all("image_id" in one for one in targets)

        def class_of(item: Any) -> str:
            label = asked or (item.get("label") if isinstance(item, dict) else None)
            return (self.names.find(label) or OTHER) if file.classes else ""

        def box(item: dict, score: float | None = None) -> Box:
            image = photo if file.exhaustive else (row.id, repr(item.get("image_id")) if by_image else "")
            return Box(photo, image, class_of(item), item["bbox"], score)

        reading, repeats = detections(text, reader, class_of)
        items = reading.items or []
        self.boxes += [box(*one) for one in zip(items, reading.scores or [None] * len(items)) if valid_box(one[0])]
        self.invalid += [Box(photo, None, class_of(item), ()) for item in items if not valid_box(item)]
        self.labels += [] if photo in file.labels else map(box, targets)
        self.unfinished.update([photo] if reading.unreadable or text.truncated else [])
        self.repeats += repeats
        self.scored |= reading.scores is not None
        # A class that is there only as a crowd is in no row, but it is not absent.
        if not targets and not any(asked in (None, label.name) for label in file.labels.get(photo, ())):
            self.alarms.append(any(map(valid_box, items)) or bool(reading.unreadable and _BOX.search(text)))
        return reading.unreadable

    def _metrics(self, tallies: Sequence[Sequence[float]]) -> np.ndarray:
        """DETECTION_METRICS of these classes together; NaN where there is none. mAP is over those with a target."""
        targets, predicted, hits, ap_50, ap = np.sum(tallies, 0)
        classes = sum(own[0] > 0 for own in tallies) if self.scored else np.nan
        with np.errstate(invalid="ignore"):
            return np.array([ap_50, ap, hits, hits]) / [classes, classes, predicted, targets]

    def resampled(self, seed: int) -> np.ndarray:
        """[1 + DRAWS, metrics]: of the file's photos, and then of each bootstrap draw of them."""
        draws = islice(resamples(len(self.photos), seed), DRAWS if len(self.photos) > 1 else 0)
        tallies = ([_tally(weights, *own) for own in self.classes.values()] for weights in draws)
        return np.array([self._metrics(list(self.tallies.values())), *map(self._metrics, tallies)])

    def curve(self) -> dict[str, Any]:
        """Precision and recall at an IoU of 0.5 as --min_score falls, and where their F1 is highest."""
        if not (self.scored and self.hit[:, 0].any()):
            return {"best_f1": None, "curve": []}
        scores = np.array([box.score for box in self.boxes], float)
        lower = np.append(scores[1:], 0 if scores[-1] > 0 else scores[-1] - 1)
        hits, kept = self.hit[:, 0].cumsum(), (self.hit | self.false)[:, 0].cumsum()
        f1, recall = 2 * hits / (kept + len(self.targets)), hits / len(self.targets)
        cuts = np.flatnonzero((scores > lower) & (kept > 0))

        def point(i: int) -> dict[str, float]:
            """Its threshold lies between two scores, with few digits: another engine's scores differ in the last."""
            middles = (float(f"{(scores[i] + lower[i]) / 2:.{digits}g}") for digits in range(2, 17))
            min_score = next((middle for middle in middles if lower[i] < middle < scores[i]), scores[i])
            return {"min_score": min_score, "f1": f1[i], "precision": hits[i] / kept[i], "recall": recall[i]}

        best = cuts[f1[cuts].argmax()]
        shown = sorted({best, cuts[-1], *cuts[:: 1 + len(cuts) // CURVE_POINTS]})
        return {"best_f1": point(best), "curve": list(map(point, shown))}

    def counts(self) -> dict[str, Any]:
        """For scores.json."""
        by_class = {
            name: {"targets": int(own[0]), "predicted": int(own[1])} | _named(self._metrics([own]))
            for name, own in (self.tallies.items() if self.file.classes else ())
        }
        alarms, asked = self.alarms, len(self.unreadable)
        rate = sum(alarms) / len(alarms) if alarms else None
        absent = {"asked": asked, "unasked": len(self.file.absent) - asked, "unreadable": count_causes(self.unreadable)}
        return {
            "by_class": by_class,
            "false_alarms": {"questions": len(alarms), "with_boxes": sum(alarms), "rate": rate},
            "absent": absent,
            "boxes": {"repeats": self.repeats, "unscored": self.unscored},
        }


def add_metrics(summary: dict[str, Any], resampled: np.ndarray, first: bool) -> None:
    """Put a detector's metrics among the rows'. The order of `intervals` is that of the terminal and the report."""
    summary |= _named(resampled[0])
    own = {name: interval(x) for name, x in zip(DETECTION_METRICS, resampled[1:].T) if summary[name] is not None}
    summary["intervals"] = own | summary["intervals"] if first else summary["intervals"] | own


def _named(metrics: np.ndarray) -> dict[str, float | None]:
    return {name: None if np.isnan(value) else float(value) for name, value in zip(DETECTION_METRICS, metrics)}


def _match(labels: Sequence[Box], boxes: Sequence[Box]) -> np.ndarray:
    """Which boxes hit and which are false, each [boxes, IoUs]; one in a crowd or on a difficult label is neither.

    By COCO's rules, but for its limit of 100 boxes a photo, which would cap the score of a crowded one.
    """
    # Each class of an image is an image to COCO, which would otherwise go through all pairs of the two.
    images = {key: i for i, key in enumerate(dict.fromkeys((box.image, box.name) for box in (*labels, *boxes)))}

    def dataset(own: Sequence[Box]) -> COCO:
        api = COCO()
        api.dataset = {"images": [{"id": i} for i in images.values()], "categories": [{"id": 0}], "annotations": []}
        for number, box in enumerate(own, 1):
            x1, y1, x2, y2 = box.bbox  # IoU does not depend on the scale of an axis, so they stay in 0-1
            place = {"image_id": images[box.image, box.name], "category_id": 0, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            place["area"] = -1 if box.difficult else 1  # COCO ignores what is outside its range of areas
            api.dataset["annotations"].append(place | {"id": number, "score": -number, "iscrowd": box.crowd})
        api.createIndex()
        return api

    with contextlib.redirect_stdout(io.StringIO()):
        scorer = COCOeval(dataset(labels), dataset(boxes), "bbox")
        scorer.params.areaRng, scorer.params.maxDets = scorer.params.areaRng[:1], [len(boxes)]
        scorer.params.iouThrs = IOUS - 1e-9  # half of a box can come out as 0.4999999999999999
        scorer.evaluate()
    outcomes = np.zeros((2, len(boxes), len(IOUS)), bool)
    for own in filter(None, scorer.evalImgs):
        matched, counted = own["dtMatches"].T > 0, own["dtIgnore"].T == 0
        outcomes[:, np.array(own["dtIds"], int) - 1] = matched & counted, ~matched & counted
    return outcomes


def _tally(weights: np.ndarray, hit: np.ndarray, false: np.ndarray, *photos: np.ndarray) -> list[float]:
    """One class's targets, boxes and hits at 0.5, and COCO's AP at 0.5 and over all, with each photo `weights` times.

    `photos`: of its boxes, its targets and its invalid items. pycocotools' `accumulate` cannot count a photo twice.
    """
    boxes, targets, invalid = (weights[own] for own in photos)
    right, wrong = (hit * boxes[:, None]).cumsum(0), (false * boxes[:, None]).cumsum(0)
    precision = np.maximum.accumulate((right / np.maximum(right + wrong, 1))[::-1])[::-1]  # the best from here on
    reached = np.searchsorted(RECALLS, right / max(targets.sum(), 1), side="right")
    ap = (precision * np.diff(reached, axis=0, prepend=0)).sum(0) / len(RECALLS)
    return [targets.sum(), boxes @ (hit | false)[:, 0] + invalid.sum(), boxes @ hit[:, 0], ap[0], ap.mean()]
