"""Parses boxes, computes the box rewards, and reconciles LFM2-VL's image tokens.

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

Corners = Sequence[float]  # x1, y1, x2, y2
Similarity = Callable[[Corners, Corners], float]
Labels = bool | Collection[str]  # whether labels must match; the classes' names may stand in place of True

# ---- Parsing


def parse_boxes(text: str) -> list | None:
    """Returns the items of an answer's JSON array, valid or not; or None if it has no array.

    The array is the whole text, or else the first Markdown code fence that holds one.
    """
    items = _bare_array(text)
    if items is not None:
        return items
    for fenced in text.split("```")[1::2]:
        without_language = fenced.lstrip(" ").lstrip(string.ascii_letters)  # a fence may open with ```json
        items = _bare_array(without_language)
        if items is not None:
            return items
    return None


def _bare_array(text: str) -> list | None:
    """Returns the JSON array that the whole text is, or None."""
    try:
        value = json.loads(text.strip())
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, list) else None


def valid_box(item: Any) -> Corners | None:
    """Returns an item's box if it is four finite numbers in 0-1 with x2 > x1 and y2 > y1, else None."""
    box = item.get("bbox") if isinstance(item, dict) else None
    if not isinstance(box, list) or len(box) != 4:
        return None
    # `type` keeps out true and false. The comparison keeps out NaN, and cannot overflow on a 400-digit integer.
    if not all(type(value) in (int, float) and 0 <= value <= 1 for value in box):
        return None
    return box if box[2] > box[0] and box[3] > box[1] else None


# ---- Two boxes


def iou(a: Corners, b: Corners) -> float:
    """Returns the area of two boxes' intersection, divided by the area of their union."""
    shared_width = max(0.0, min(a[2], b[2]) - max(a[0], b[0]))
    shared_height = max(0.0, min(a[3], b[3]) - max(a[1], b[1]))
    intersection = shared_width * shared_height
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection
    return intersection / union if intersection > 0 else 0.0


def ciou(a: Corners, b: Corners) -> float:
    """Returns the Complete IoU (Zheng et al. 2020): IoU, less penalties for distant centres and unlike aspect ratios.

    It can be negative. The aspect ratios count only from an IoU of 0.5.
    """
    overlap = iou(a, b)

    centre_distance = math.hypot(a[0] + a[2] - b[0] - b[2], a[1] + a[3] - b[1] - b[3]) / 2
    enclosing_width = max(a[2], b[2]) - min(a[0], b[0])
    enclosing_height = max(a[3], b[3]) - min(a[1], b[1])
    distance_penalty = (centre_distance / math.hypot(enclosing_width, enclosing_height)) ** 2

    # v measures how far the aspect ratios differ. Its weight, alpha, is 0 until the boxes overlap well.
    angle_a = math.atan2(a[2] - a[0], a[3] - a[1])
    angle_b = math.atan2(b[2] - b[0], b[3] - b[1])
    v = 4 / math.pi**2 * (angle_a - angle_b) ** 2
    alpha = v / (1 - overlap + v) if overlap >= 0.5 and v > 0 else 0.0
    return overlap - distance_penalty - alpha * v


def centre_inside(box: Corners, target: Corners) -> float:
    """Returns 1 if the centre of `box` lies in `target` or on its edge, else 0."""
    x = round((box[0] + box[2]) / 2, 9)  # without rounding, the centre of 0.1 and 0.2 would lie beyond 0.15
    y = round((box[1] + box[3]) / 2, 9)
    return float(target[0] <= x <= target[2] and target[1] <= y <= target[3])


def find_class(label: Any, classes: Collection[str]) -> str | None:
    """Returns the class that a label names, or None. Outer spaces and case do not count.

    An exact spelling wins, so that classes such as "K" and "k" stay apart.
    """
    if not isinstance(label, str):
        return None
    label = label.strip()
    if label in classes:
        return label
    return next((name for name in classes if name.strip().casefold() == label.casefold()), None)


def pair_score(predicted: Any, target: Any, similarity: Similarity = iou, labels: Labels = False) -> float:
    """Returns the similarity of a predicted item's box and a target's, clamped to 0-1.

    An invalid box scores 0, and so does a box in another image. If `labels` is set, so does a box of another class.
    """
    predicted_box = valid_box(predicted)
    target_box = valid_box(target)
    if predicted_box is None or target_box is None or not _in_targets_image(predicted, target):
        return 0.0
    score = min(1.0, max(0.0, similarity(predicted_box, target_box)))
    if score and labels:
        wanted = _label(target)
        classes = () if labels is True else labels
        if wanted is None or find_class(predicted.get("label"), [wanted, *classes]) != wanted:
            return 0.0
    return score


def _in_targets_image(predicted: dict, target: dict) -> bool:
    """Returns whether the predicted item has the target's `image_id`. A target without one matches any."""
    if target.get("image_id") is None:
        return True
    image_id = predicted.get("image_id")
    return image_id == target["image_id"] and not isinstance(image_id, bool)  # in Python, True == 1


def _label(item: dict) -> str | None:
    """Returns an item's label without outer spaces, or None if it is not text."""
    label = item.get("label")
    return label.strip() if isinstance(label, str) else None


# ---- Two answers


def matched_f1(predicted: list | None, targets: list, similarity: Similarity = iou, labels: Labels = False) -> float:
    """Returns 2 * (sum of matched similarities) / (predicted + targets), under the best one-to-one matching.

    Every predicted item counts in the denominator, so duplicates, grids and junk all cost reward.
    Two empty lists score 1. An answer with no array, which is None, scores 0.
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

        rows, columns = linear_sum_assignment(scores, maximize=True)
        matched = sum(scores[row][column] for row, column in zip(rows, columns))
    return 2 * matched / (len(predicted) + len(targets))


def click(predicted: list | None, targets: list) -> float:
    """Returns 1 if the centre of the first predicted box lies in a target, else 0. With no target, `[]` scores 1.

    This is how GUI benchmarks score a model that answers with boxes. Labels and the box's size do not count.
    """
    if predicted is None:
        return 0.0
    if not predicted or not targets:
        return float(not predicted and not targets)
    return max(pair_score(predicted[0], target, centre_inside) for target in targets)


# ---- Rewards


def format_reward(completions: Sequence[str], solution: Sequence[str] = (), **columns: Any) -> list[float]:
    """Returns 1 for each completion that is only a JSON array of valid boxes with string labels, else 0."""
    return [float(_is_well_formed(completion)) for completion in completions]


def _is_well_formed(completion: str) -> bool:
    items = _bare_array(completion)
    return items is not None and all(valid_box(item) and _label(item) is not None for item in items)


def iou_f1_reward(completions: Sequence[str], solution: Sequence[str], **columns: Any) -> list[float]:
    """Returns each completion's F1, with boxes matched by IoU."""
    return [_f1(text, answer, iou) for text, answer in zip(completions, solution, strict=True)]


def ciou_f1_reward(completions: Sequence[str], solution: Sequence[str], **columns: Any) -> list[float]:
    """Returns each completion's F1, with boxes matched by max(0, CIoU). This is the published recipe's reward."""
    return [_f1(text, answer, ciou) for text, answer in zip(completions, solution, strict=True)]


def labeled_ciou_f1_reward(completions: Sequence[str], solution: Sequence[str], **columns: Any) -> list[float]:
    """Returns each completion's CIoU-F1, where a box can match only a target with the same label.

    Outer spaces do not count. Nor does case, unless the solution or the row's `class_names` hold both spellings.
    """
    class_names = columns.get("class_names") or [()] * len(solution)
    rows = zip(completions, solution, class_names, strict=True)
    return [_f1(text, answer, ciou, names or ()) for text, answer, names in rows]


def click_reward(completions: Sequence[str], solution: Sequence[str], **columns: Any) -> list[float]:
    """Returns 1 for each completion whose first box has its centre in a target, else 0. With no target, `[]` is 1."""
    rewards = []
    for completion, answer in zip(completions, solution, strict=True):
        targets = parse_boxes(answer)
        rewards.append(0.0 if targets is None else click(parse_boxes(completion), targets))
    return rewards


def _f1(text: str, solution: str, similarity: Similarity, classes: Collection[str] | None = None) -> float:
    """Returns one completion's F1 against its solution. Labels must match if `classes` is given, even if empty."""
    targets = parse_boxes(solution)
    if targets is None:
        return 0.0
    labels: Labels = False
    if classes is not None:
        labels = {*classes, *(_label(target) or "" for target in targets if valid_box(target))}
    return matched_f1(parse_boxes(text), targets, similarity, labels)


BOX_REWARDS: dict[str, Callable[..., list[float]]] = {
    "format": format_reward,
    "iou_f1": iou_f1_reward,
    "ciou_f1": ciou_f1_reward,
    "labeled_ciou_f1": labeled_ciou_f1_reward,
    "click": click_reward,
}

# ---- LFM2-VL's image tokens


def reconcile_image_tokens(
    input_ids: Sequence[int], spatial_shapes: Sequence[Sequence[int]], image_token_id: int, downsample_factor: int = 2
) -> str | None:
    """Checks a prompt's image placeholders against its image features. Returns None, or how they disagree.

    `spatial_shapes` holds an (h, w) in patches for each tile. The model fills the placeholders of all rows with the
    features in order, so one miscounted row would shift the images of every row after it. Pass the prompt
    alone: an image token that the policy sampled is text, and is no placeholder.
    """
    features = [(int(h) // downsample_factor) * (int(w) // downsample_factor) for h, w in spatial_shapes]
    is_placeholder = [int(token) == image_token_id for token in input_ids]
    runs = [len(list(run)) for is_image, run in groupby(is_placeholder) if is_image]  # the length of each unbroken run
    if sum(runs) != sum(features):
        return f"the prompt has {sum(runs)} image placeholders, but its images give {sum(features)} features"
    # Tiles with no separator between them share a run, so a run may end wherever a tile ends, and nowhere else.
    if not set(accumulate(runs)) <= set(accumulate(features)):
        return (
            f"the prompt's {sum(runs)} image placeholders stand in runs of {runs}, "
            f"but its {sum(features)} features come in tiles of {features}"
        )
    return None
