"""Box parsing, the box rewards, and LFM2-VL's image-token reconciliation.

A grounding answer is a JSON array in 0-1 of the image, `[]` for none:

    [{"label": "red car", "bbox": [x1, y1, x2, y2]}]        with "image_id" too where there are several images

The rewards follow TRL's convention, `fn(completions, solution, **columns) -> list[float]`. They and the metrics
of evaluate.py share one parser (`parse_boxes`) and one matcher (`matched_f1`). No text makes them raise.
"""

import json
import math
import string
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate, groupby
from typing import Any

Box = Sequence[float]  # x1, y1, x2, y2
Similarity = Callable[[Box, Box], float]
Labels = bool | Collection[str]  # whether labels must match; in place of True, the names of the classes

# ---- Parsing


def parse_boxes(text: str) -> list | None:
    """The items of the answer's JSON array, valid or not; None where there is no array.

    The array is the whole text, or else the first Markdown code fence that holds one.
    """
    fenced = (one.lstrip(" ").lstrip(string.ascii_letters) for one in text.split("```")[1::2])  # less a language's name
    return next((items for items in map(_bare_array, (text, *fenced)) if items is not None), None)


def _bare_array(text: str) -> list | None:
    try:
        value = json.loads(text.strip())
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, list) else None


def valid_box(item: Any) -> Box | None:
    """An item's box if it is four finite numbers in 0-1 with x2 > x1 and y2 > y1, else None."""
    box = item.get("bbox") if isinstance(item, dict) else None
    if not isinstance(box, list) or len(box) != 4:
        return None
    # `type` keeps out true and false. The comparison keeps out NaN, and cannot overflow on a 400-digit integer.
    if not all(type(value) in (int, float) and 0 <= value <= 1 for value in box):
        return None
    return box if box[2] > box[0] and box[3] > box[1] else None


# ---- Two boxes


def iou(a: Box, b: Box) -> float:
    """Intersection over union."""
    overlap = max(0.0, min(a[2], b[2]) - max(a[0], b[0])) * max(0.0, min(a[3], b[3]) - max(a[1], b[1]))
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - overlap
    return overlap / union if overlap > 0 else 0.0


def ciou(a: Box, b: Box) -> float:
    """Complete IoU (Zheng et al. 2020): IoU, less penalties for distant centres and for another aspect ratio."""
    overlap = iou(a, b)
    distance = math.hypot(a[0] + a[2] - b[0] - b[2], a[1] + a[3] - b[1] - b[3]) / 2
    diagonal = math.hypot(max(a[2], b[2]) - min(a[0], b[0]), max(a[3], b[3]) - min(a[1], b[1]))
    v = 4 / math.pi**2 * (math.atan2(a[2] - a[0], a[3] - a[1]) - math.atan2(b[2] - b[0], b[3] - b[1])) ** 2
    alpha = v / (1 - overlap + v) if overlap >= 0.5 and v > 0 else 0.0
    return overlap - (distance / diagonal) ** 2 - alpha * v


def pair_score(predicted: Any, target: Any, similarity: Similarity = iou, labels: Labels = False) -> float:
    """How well one predicted item fits one target, in 0-1. An invalid box, or one in another image, scores 0."""
    a, b = valid_box(predicted), valid_box(target)
    if a is None or b is None:
        return 0.0
    wanted, given = target.get("image_id"), predicted.get("image_id")
    if wanted is not None and (given != wanted or isinstance(given, bool)):
        return 0.0
    if labels and not _same_label(_label(predicted), _label(target), () if labels is True else labels):
        return 0.0
    return min(1.0, max(0.0, similarity(a, b)))


def _label(item: dict) -> str | None:
    label = item.get("label")
    return label.strip() if isinstance(label, str) else None


def _same_label(given: str | None, wanted: str | None, classes: Collection[str]) -> bool:
    """But for case, unless the given label is a class of its own, as k may be beside K."""
    if given is None or wanted is None:
        return False
    return given == wanted or (given.casefold() == wanted.casefold() and given not in classes)


# ---- Two answers


def matched_f1(predicted: list | None, targets: list, similarity: Similarity = iou, labels: Labels = False) -> float:
    """2 * (sum of matched similarities) / (predicted + targets), under the best one-to-one matching.

    Every predicted item counts in the denominator, so duplicates, grids and junk all cost reward.
    """
    if predicted is None:
        return 0.0
    if not predicted or not targets:
        return float(not predicted and not targets)
    scores = [[pair_score(item, target, similarity, labels) for target in targets] for item in predicted]
    if len(predicted) == 1 or len(targets) == 1:
        matched = max(map(max, scores))
    else:
        from scipy.optimize import linear_sum_assignment  # takes a second to import, which `--help` should not pay

        matched = sum(scores[i][j] for i, j in zip(*linear_sum_assignment(scores, maximize=True)))
    return 2 * matched / (len(predicted) + len(targets))


# ---- Rewards


def format_reward(completions: Sequence[str], solution: Sequence[str] = (), **columns: Any) -> list[float]:
    """1 for a bare array whose every item has a string label and a valid box, else 0."""
    arrays = [_bare_array(completion) for completion in completions]
    return [float(items is not None and all(valid_box(i) and _label(i) is not None for i in items)) for items in arrays]


def iou_f1_reward(completions: Sequence[str], solution: Sequence[str], **columns: Any) -> list[float]:
    """F1 over boxes matched by IoU."""
    return [_f1(text, answer, iou) for text, answer in zip(completions, solution, strict=True)]


def ciou_f1_reward(completions: Sequence[str], solution: Sequence[str], **columns: Any) -> list[float]:
    """F1 over boxes matched by max(0, CIoU): the recipe's reward."""
    return [_f1(text, answer, ciou) for text, answer in zip(completions, solution, strict=True)]


def labeled_ciou_f1_reward(completions: Sequence[str], solution: Sequence[str], **columns: Any) -> list[float]:
    """CIoU-F1 in which a box matches only a target of the same label, but for case and outer spaces.

    Labels that differ only in case stay apart where the solution has both, or the row's `class_names` do.
    """
    rows = zip(completions, solution, columns.get("class_names") or [()] * len(solution), strict=True)
    return [_f1(text, answer, ciou, names or ()) for text, answer, names in rows]


def _f1(text: str, solution: str, similarity: Similarity, classes: Collection[str] | None = None) -> float:
    if (targets := parse_boxes(solution)) is None:
        return 0.0
    labels = classes is not None and {*classes, *(_label(one) or "" for one in targets if valid_box(one))}
    return matched_f1(parse_boxes(text), targets, similarity, labels)


BOX_REWARDS: dict[str, Callable[..., list[float]]] = {
    "format": format_reward,
    "iou_f1": iou_f1_reward,
    "ciou_f1": ciou_f1_reward,
    "labeled_ciou_f1": labeled_ciou_f1_reward,
}

# ---- LFM2-VL's image tokens


def reconcile_image_tokens(
    input_ids: Sequence[int], spatial_shapes: Sequence[Sequence[int]], image_token_id: int, downsample_factor: int = 2
) -> str | None:
    """Check one row's prompt against its image features: None if they agree, else a sentence that says how not.

    `spatial_shapes` holds an (h, w) in patches for each tile. The model pours the features of all rows into the
    placeholders in order, so one miscounted row would shift the images of every row after it. Pass the prompt
    alone: an image token that the policy sampled is text, and is no placeholder.
    """
    features = [(int(h) // downsample_factor) * (int(w) // downsample_factor) for h, w in spatial_shapes]
    runs = [len(list(run)) for is_image, run in groupby(int(i) == image_token_id for i in input_ids) if is_image]
    if sum(runs) != sum(features):
        return f"the prompt has {sum(runs)} image placeholders, but its images give {sum(features)} features"
    # Tiles with no separator between them share a run, so a run may end wherever a tile ends, and nowhere else.
    if not set(accumulate(runs)) <= set(accumulate(features)):
        return (
            f"the prompt's {sum(runs)} image placeholders stand in runs of {runs}, "
            f"but its {sum(features)} features come in tiles of {features}"
        )
    return None
