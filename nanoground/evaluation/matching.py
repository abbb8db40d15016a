"""Matches predicted boxes to labels by COCO's rules, and computes a class's average precision from the matches."""

import contextlib
import io
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from nanoground.evaluation.data_file import Annotation
from nanoground.evaluation.groups import size_of

IOUS = np.linspace(0.5, 0.95, 10)  # COCO's thresholds for a match
RECALLS = np.linspace(0, 1, 101)  # the recalls at which COCO samples the precision


class Matches(NamedTuple):
    """Whether each predicted box is right or wrong at each of IOUS. A box on a crowd or difficult label is neither."""

    right: np.ndarray  # [boxes, IoUs]
    wrong: np.ndarray  # [boxes, IoUs]


class Tally(NamedTuple):
    """The counts and the average precision (AP) of one class."""

    targets: float
    predicted: float
    right: float  # how many predicted boxes match a target at an IoU of 0.5
    ap_50: float  # at an IoU of 0.5
    ap: float  # the mean over IOUS


class ClassMatches(NamedTuple):
    """The matches of one class, the surest box first, with the number of the photo that each box is on."""

    matches: Matches
    box_photos: np.ndarray  # [boxes]
    target_photos: np.ndarray  # [targets]
    invalid_photos: np.ndarray  # [items that are no valid box]

    def tally(self, photo_weights: np.ndarray) -> Tally:
        """Returns the class's counts and AP, where each photo counts as many times as its weight says.

        This is pycocotools' `accumulate`, which cannot count a photo twice as the bootstrap needs.
        """
        right, wrong = self.matches
        box_weights = photo_weights[self.box_photos]
        num_targets = photo_weights[self.target_photos].sum()
        num_invalid = photo_weights[self.invalid_photos].sum()

        right_so_far = (right * box_weights[:, None]).cumsum(0)  # [boxes, IoUs]
        wrong_so_far = (wrong * box_weights[:, None]).cumsum(0)
        recall = right_so_far / max(num_targets, 1)
        precision = right_so_far / np.maximum(right_so_far + wrong_so_far, 1)
        best_later_precision = np.maximum.accumulate(precision[::-1])[::-1]
        recalls_reached = np.searchsorted(RECALLS, recall, side="right")
        recalls_gained = np.diff(recalls_reached, axis=0, prepend=0)
        ap = (best_later_precision * recalls_gained).sum(0) / len(RECALLS)  # [IoUs]

        num_predicted = box_weights @ (right | wrong)[:, 0] + num_invalid
        return Tally(num_targets, num_predicted, box_weights @ right[:, 0], ap[0], ap.mean())


class MatchesByClass(NamedTuple):
    """The matches of all classes, by the class's name."""

    answered: dict[str, ClassMatches]  # of the boxes in the answers
    with_weaker: dict[str, ClassMatches]  # of those together with a vote's weaker boxes; empty if there are none

    def tallies(self, photo_weights: np.ndarray) -> dict[str, Tally]:
        """Returns each class's tally. Its counts are those of the answers, and its AP ranks the weaker boxes too."""
        tallies = {name: matches.tally(photo_weights) for name, matches in self.answered.items()}
        for name in tallies.keys() & self.with_weaker.keys():
            ranked = self.with_weaker[name].tally(photo_weights)
            tallies[name] = tallies[name]._replace(ap_50=ranked.ap_50, ap=ranked.ap)
        return tallies


def match(labels: Sequence[Annotation], boxes: Sequence[Annotation], size: str | None = None) -> Matches:
    """Matches predicted boxes, which come with the surest first, to the labels of their image and class.

    The rules are COCO's, but for its limit of 100 boxes a photo, which would cap the score of a crowded photo.
    With a `size`, a box counts only if it matches a label of that size, or matches none and has that size itself.
    """
    # Each class of an image becomes an image of its own, or pycocotools would visit every pair of image and class.
    image_ids: dict[Hashable, int] = {}
    for annotation in (*labels, *boxes):
        image_ids.setdefault((annotation.image, annotation.class_name), len(image_ids))

    with contextlib.redirect_stdout(io.StringIO()):
        scorer = COCOeval(_as_coco(labels, image_ids, size), _as_coco(boxes, image_ids, size), "bbox")
        scorer.params.areaRng = scorer.params.areaRng[:1]
        scorer.params.maxDets = [len(boxes)]
        scorer.params.iouThrs = IOUS - 1e-9  # half of a box can come out as 0.4999999999999999
        scorer.evaluate()

    right = np.zeros((len(boxes), len(IOUS)), bool)
    wrong = np.zeros_like(right)
    for image_result in filter(None, scorer.evalImgs):
        indices = np.array(image_result["dtIds"], int) - 1
        matched = image_result["dtMatches"].T > 0
        counted = image_result["dtIgnore"].T == 0
        right[indices] = matched & counted
        wrong[indices] = ~matched & counted
    return Matches(right, wrong)


def _as_coco(annotations: Sequence[Annotation], image_ids: dict[Hashable, int], size: str | None) -> COCO:
    """Returns the annotations as a pycocotools data set of one category, in which earlier ones score higher.

    Difficult boxes are marked as ignored, and so are those outside the size group `size`.
    """
    entries = []
    for number, annotation in enumerate(annotations, 1):
        x1, y1, x2, y2 = annotation.bbox  # they stay in 0-1, since IoU does not depend on the scale of an axis
        has_other_size = size is not None and size_of(annotation.bbox) != size
        is_ignored = annotation.difficult or has_other_size
        entries.append(
            {
                "id": number,
                "image_id": image_ids[annotation.image, annotation.class_name],
                "category_id": 0,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": -1 if is_ignored else 1,  # pycocotools ignores what lies outside its range of areas
                "score": -number,
                "iscrowd": annotation.crowd,
            }
        )
    coco = COCO()
    images = [{"id": image_id} for image_id in image_ids.values()]
    coco.dataset = {"images": images, "categories": [{"id": 0}], "annotations": entries}
    coco.createIndex()
    return coco
