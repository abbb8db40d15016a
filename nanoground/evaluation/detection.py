"""Computes the scores that a detector is judged by: precision, recall, mAP and false alarms, also for each class."""

import re
from collections.abc import Hashable, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from nanoground.data.rows import Row
from nanoground.evaluation.answers import AnswerReader, Completion, Reading, count_causes
from nanoground.evaluation.boxes import detections
from nanoground.evaluation.data_file import Annotation, DataFile
from nanoground.evaluation.grading import read_targets
from nanoground.evaluation.groups import size_of
from nanoground.evaluation.matching import ClassMatches, Matches, MatchesByClass, Tally, match
from nanoground.evaluation.scores import DETECTION_METRICS, interval, photo_of, resamples
from nanoground.utils import find_class, valid_box

NO_CLASS = "(no class)"  # the class of a box whose label is none of the file's classes
DRAWS = 500  # the bootstrap has fewer draws here, because each goes through all boxes
CURVE_POINTS = 50
START_OF_A_BOX = re.compile(r"""bbox\w*["']?\s*:|\[\s*\d""")


class Detections:
    """The boxes that predict.py would give for a file's questions, the surest first, matched to the file's labels.

    With `upside_down`, the model saw the photos flipped vertically, and its boxes are flipped back.
    """

    def __init__(self, file: DataFile, reader: AnswerReader, upside_down: bool = False):
        self.file = file
        self.reader = reader
        self.photo_numbers = {photo: number for number, photo in enumerate(file.photos())}

        self.labels = [label for photo_labels in file.labels.values() for label in photo_labels]
        self.boxes: list[Annotation] = []
        self.weaker: list[Annotation] = []  # the boxes that too few samples of a vote gave; only mAP sees them
        self.invalid: list[Annotation] = []  # the answers' items that are no box; they count as wrong boxes
        self.alarms: list[bool] = []  # for each question whose right answer is [], whether it got a box
        self.unfinished: set[str] = set()  # the photos with a missing, cut or unreadable answer
        self.num_repeats = 0
        self.has_scores = False  # whether any answer came with scores
        for row in file.rows:
            targets = read_targets(row, reader.tags)
            if targets is not None:
                self._add_answer(row, targets)
        self.absent_readings = [self._add_answer(row, targets=[]) for row in file.answered(file.absent)]

        if upside_down:
            for box in self.boxes + self.weaker:
                x1, y1, x2, y2 = box.bbox
                box.bbox = [x1, round(1 - y2, 6), x2, round(1 - y1, 6)]
        self.num_unscored = sum(box.score is None for box in self.boxes) if self.has_scores else 0
        self.can_rank = self.has_scores and not self.num_unscored  # mAP and its curve need a score for every box
        self.boxes = self._surest_first(self.boxes)
        self.ranked = self._surest_first(self.boxes + self.weaker)

        self.targets = [label for label in self.labels if not (label.crowd or label.difficult)]
        self.matches = match(self.labels, self.boxes)
        self.each_photo_once = np.ones(len(self.photo_numbers))
        self.by_class = self._match_by_class()
        self.tallies = self.by_class.tallies(self.each_photo_once)

    def _surest_first(self, boxes: Sequence[Annotation]) -> list[Annotation]:
        return sorted(boxes, key=lambda box: (-(box.score or 0), self.photo_numbers[box.photo]))

    def _add_answer(self, row: Row, targets: list) -> Reading:
        """Collects the boxes of one row's answer, notes its faults and any false alarm, and returns its reading.

        The `targets` are added to the labels, unless the file has exact labels for the photo.
        """
        completion = Completion.of(self.file.answers.get(row.id, ""))
        photo = photo_of(row)
        asked_class = self.file.class_of(row)
        targets_name_images = len(row.images) > 1 and all("image_id" in target for target in targets)

        def class_of(item: Any) -> str:
            if not self.file.classes:
                return ""
            written_label = item.get("label") if isinstance(item, dict) else None
            return find_class(asked_class or written_label, self.file.classes) or NO_CLASS

        def image_of(item: dict) -> Hashable:
            if self.file.exhaustive:
                return photo
            return row.id, repr(item.get("image_id")) if targets_name_images else ""

        reading, num_repeats = detections(completion, self.reader, class_of)
        for item, score in reading.scored_items():
            if valid_box(item):
                self.boxes.append(Annotation(photo, image_of(item), class_of(item), item["bbox"], score))
            else:
                self.invalid.append(Annotation(photo, None, class_of(item), ()))
        for item in completion.weaker:
            self.weaker.append(Annotation(photo, image_of(item), class_of(item), item["bbox"], item["score"]))
        if photo not in self.file.labels:
            self.labels += [Annotation(photo, image_of(target), class_of(target), target["bbox"]) for target in targets]

        self.num_repeats += num_repeats
        if reading.scores is not None:
            self.has_scores = True
        if reading.unreadable or completion.truncated:
            self.unfinished.add(photo)
        if not targets and not self._has_label(photo, asked_class):
            self.alarms.append(_gives_a_box(completion, reading))
        return reading

    def _has_label(self, photo: str, class_name: str | None) -> bool:
        """Says whether the photo's exact labels hold this class, or any class for None.

        A class that is there only as a crowd is in no row's targets, and yet it is not absent.
        """
        labels = self.file.labels.get(photo, [])
        return any(class_name is None or label.class_name == class_name for label in labels)

    def _match_by_class(self, size: str | None = None) -> MatchesByClass:
        """Returns each class's matches, without and with the weaker boxes. With a `size`, only such objects count."""
        matches = match(self.labels, self.boxes, size) if size else self.matches
        answered = self._split_by_class(self.boxes, matches, size)
        if not self.weaker:
            return MatchesByClass(answered, with_weaker={})
        return MatchesByClass(answered, self._split_by_class(self.ranked, match(self.labels, self.ranked, size), size))

    def _split_by_class(
        self, boxes: Sequence[Annotation], matches: Matches, size: str | None
    ) -> dict[str, ClassMatches]:
        """Returns the matches of each class: first the file's own classes, then any other that a box has."""
        box_classes, box_photos = self._classes_and_photos(boxes)
        target_classes, target_photos = self._classes_and_photos(self.targets_of_size(size) if size else self.targets)
        invalid_classes, invalid_photos = self._classes_and_photos([] if size else self.invalid)
        counted = (matches.right | matches.wrong).any(1)  # the other boxes would only slow the bootstrap
        by_class = {}
        for name in dict.fromkeys([*(self.file.classes or [""]), *box_classes, *target_classes, *invalid_classes]):
            of_class = (box_classes == name) & counted
            by_class[name] = ClassMatches(
                Matches(matches.right[of_class], matches.wrong[of_class]),
                box_photos[of_class],
                target_photos[target_classes == name],
                invalid_photos[invalid_classes == name],
            )
        return by_class

    def _classes_and_photos(self, annotations: Sequence[Annotation]) -> tuple[np.ndarray, np.ndarray]:
        """Returns an array of the annotations' class names, and an array of the numbers of their photos."""
        classes = np.array([annotation.class_name for annotation in annotations], object)
        photos = np.array([self.photo_numbers[annotation.photo] for annotation in annotations], int)
        return classes, photos

    def _metrics(self, tallies: Sequence[Tally]) -> np.ndarray:
        """Returns the DETECTION_METRICS of these classes together, with NaN for a metric that is not defined.

        mAP is the mean over the classes that have a target.
        """
        total = Tally(*np.sum(tallies, 0))
        num_classes = sum(tally.targets > 0 for tally in tallies) if self.can_rank else np.nan
        with np.errstate(invalid="ignore"):
            precision = total.right / total.predicted
            recall = total.right / total.targets
            return np.array([total.ap_50 / num_classes, total.ap / num_classes, precision, recall])

    def targets_of_size(self, size: str) -> list[Annotation]:
        """Returns the targets that are "small", "medium" or "large", as `size` says."""
        return [target for target in self.targets if size_of(target.bbox) == size]

    def resampled(self, seed: int, size: str | None = None) -> np.ndarray:
        """Returns the DETECTION_METRICS of the file in row 0, and those of a bootstrap draw in each further row.

        With a `size`, they are for the objects of that size alone, as COCO's AP for small objects is.
        """
        by_class = self._match_by_class(size) if size else self.by_class
        num_photos = len(self.photo_numbers)
        bootstrap_draws = islice(resamples(num_photos, seed), DRAWS if num_photos > 1 else 0)
        metrics = []
        for photo_weights in chain([self.each_photo_once], bootstrap_draws):
            tallies = by_class.tallies(photo_weights)
            metrics.append(self._metrics(list(tallies.values())))
        return np.array(metrics)

    def curve(self) -> dict[str, Any]:
        """Returns scores.json's "curve" of precision and recall as the score falls, and its point "best_f1".

        "best_f1" is advice for --min_score, so it leaves out a vote's weaker boxes, as predict.py does. The curve
        includes them, and is thinned to about CURVE_POINTS points.
        """
        points = self._points(self.boxes, self.matches)
        if not points:
            return {"best_f1": None, "curve": []}
        best = max(points, key=lambda point: point["f1"])
        if self.weaker:
            points = self._points(self.ranked, match(self.labels, self.ranked))
        stride = 1 + len(points) // CURVE_POINTS
        shown = [point for index, point in enumerate(points) if index % stride == 0 or point in (best, points[-1])]
        return {"best_f1": best, "curve": shown}

    def _points(self, boxes: Sequence[Annotation], matches: Matches) -> list[dict[str, float]]:
        """Returns the precision, recall and F1 at every threshold between these boxes' scores, the highest first.

        Matches are those at an IoU of 0.5. The list is empty if a box lacks a score, or if no box is right.
        """
        right = matches.right[:, 0]  # at an IoU of 0.5
        wrong = matches.wrong[:, 0]
        if not (self.can_rank and right.any()):
            return []

        # Entry i of each array is for a threshold that keeps the boxes up to and including box i.
        scores = np.array([box.score for box in boxes], float)
        below_all = 0 if scores[-1] > 0 else scores[-1] - 1
        next_scores = np.append(scores[1:], below_all)
        num_right = right.cumsum()
        num_kept = (right | wrong).cumsum()

        def point(index: int) -> dict[str, float]:
            min_score = _threshold_between(next_scores[index], scores[index])
            return {
                "min_score": max(0.0, min_score) if scores[index] >= 0 else min_score,
                "f1": 2 * num_right[index] / (num_kept[index] + len(self.targets)),
                "precision": num_right[index] / num_kept[index],
                "recall": num_right[index] / len(self.targets),
            }

        cuts = np.flatnonzero((scores > next_scores) & (num_kept > 0))  # no threshold can part two equal scores
        return [point(cut) for cut in cuts]

    def counts(self) -> dict[str, Any]:
        """Returns the entries "by_class", "false_alarms", "absent" and "boxes" of scores.json."""
        by_class = {}
        if self.file.classes:
            for name, tally in self.tallies.items():
                counts = {"targets": int(tally.targets), "predicted": int(tally.predicted)}
                by_class[name] = counts | _named(self._metrics([tally]))
        num_alarms = sum(self.alarms)
        return {
            "by_class": by_class,
            "false_alarms": {
                "questions": len(self.alarms),
                "with_boxes": num_alarms,
                "rate": num_alarms / len(self.alarms) if self.alarms else None,
            },
            "absent": {
                "asked": len(self.absent_readings),
                "unasked": len(self.file.absent) - len(self.absent_readings),
                "unreadable": count_causes([reading.unreadable for reading in self.absent_readings]),
            },
            "boxes": {"repeats": self.num_repeats, "unscored": self.num_unscored},
        }


def add_metrics(summary: dict[str, Any], resampled: np.ndarray, first: bool) -> None:
    """Adds the metrics of `Detections.resampled`, and their intervals, to a summary of the rows' metrics.

    The terminal and the report follow the order of "intervals". With `first`, the detector's metrics lead it.
    """
    summary |= _named(resampled[0])
    intervals = {}
    for name, draws in zip(DETECTION_METRICS, resampled[1:].T):
        if summary[name] is not None:
            intervals[name] = interval(draws)
    summary["intervals"] = intervals | summary["intervals"] if first else summary["intervals"] | intervals


def _named(metrics: np.ndarray) -> dict[str, float | None]:
    """Returns an array of DETECTION_METRICS as a dict by name, with None in place of NaN."""
    return {name: None if np.isnan(value) else float(value) for name, value in zip(DETECTION_METRICS, metrics)}


def _gives_a_box(completion: str, reading: Reading) -> bool:
    """Says whether an answer claims an object: it has a valid box, or is unreadable and holds the start of a box."""
    if reading.unreadable and START_OF_A_BOX.search(completion):
        return True
    return any(valid_box(item) for item in reading.items or [])


def _threshold_between(low: float, high: float) -> float:
    """Returns a number with few digits near the middle of two scores, or `high` if no number lies between them.

    A threshold at a score itself would be fragile, since another engine's scores differ in their last digits.
    """
    for digits in range(2, 17):
        middle = float(f"{(high + low) / 2:.{digits}g}")
        if low < middle < high:
            return middle
    return high
