"""Writes boxes as a row's target answer, and checks the targets that a user wrote."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from nanoground.errors import UserError
from nanoground.reading import excerpt

DECIMALS = 4
OVERSHOOT = 0.1  # a box may reach this share of the photo beyond an edge, and is clipped

_AS_ROWS_HOLD = 'Rows always hold "bbox" in 0-1, and --box_format sets what the model reads and writes.'
_BOX_KEY = re.compile(r"""["']?\bbbox(?:_2d)?["']?\s*:|["']label["']\s*:""")
_THOUSANDS_OR_DECIMALS = re.compile(r"\s*-?[1-9]\d{0,2},\d{3}\s*")  # "1,234" could be either, and is refused


class WrongScale(UserError):
    """A box that is not in 0-1, or not in the scale that a flag gives."""


class Box(NamedTuple):
    """A labelled box of a target answer."""

    label: str
    bbox: tuple[float, ...]  # x1, y1, x2, y2 in 0-1 of the upright image
    image_id: int | None = None  # only where the prompt has several images

    def as_dict(self) -> dict:
        """Returns the box as the JSON object that an answer holds."""
        item = {"label": self.label, "bbox": [round(value, DECIMALS) for value in self.bbox]}
        return item if self.image_id is None else item | {"image_id": self.image_id}


def format_target(boxes: Iterable[Box]) -> str:
    """Returns the JSON array that stands in a row as the answer with these boxes."""
    return json.dumps([box.as_dict() for box in boxes], ensure_ascii=False)


def to_number(value: Any) -> float:
    """Reads a finite number, also from text with a decimal point or a decimal comma. Raises a UserError otherwise."""
    try:
        if isinstance(value, str) and not _THOUSANDS_OR_DECIMALS.fullmatch(value):
            value = float(value.replace(",", "."))
        if not isinstance(value, bool) and math.isfinite(value):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise UserError(f"expected a number, found {excerpt(value)}")


def four_numbers(values: Any) -> list[float]:
    """Reads a box's four numbers from a list, or from text such as "(1, 2, 3, 4)". Raises a UserError otherwise."""
    if isinstance(values, str):
        values = re.split(r"[,\s]+", values.strip("[]() "))
    if not isinstance(values, list | tuple) or len(values) != 4:
        raise UserError(f"a box is four numbers, not {excerpt(values)}")
    return [to_number(value) for value in values]


def clip(bbox: Sequence[float]) -> tuple[float, ...]:
    """Returns a box with its edges clipped to 0-1, and rounded as rows hold them."""
    return tuple(map(_clip_edge, bbox))


def _clip_edge(edge: float) -> float:
    if edge <= 0:
        return 0.0
    return 1.0 if edge >= 1 else round(edge, DECIMALS)


def has_area(bbox: Sequence[float]) -> bool:
    """Returns whether x2 > x1 and y2 > y1."""
    return bbox[2] > bbox[0] and bbox[3] > bbox[1]


def is_far_outside(bbox: Sequence[float]) -> bool:
    """Returns whether a box reaches further beyond 0-1 than careless labelling explains."""
    return min(bbox) < -OVERSHOOT or max(bbox) > 1 + OVERSHOOT


def closing_tag(text: str) -> str | None:
    """Returns the name of the tag that ends a text, such as "answer" for </answer>. None unless it was opened too."""
    match = re.fullmatch(r"([^<>/]+)>\s*", text.rpartition("</")[2])
    return match[1] if match and f"<{match[1]}>" in text else None


def split_reasoning(text: str) -> tuple[str, str]:
    """Splits an answer into its <think> block, which may be empty, and the rest."""
    answer = text.rpartition("</think>")[2].lstrip()
    return text.removesuffix(answer), answer


def check_target(text: str, num_images: int) -> str:
    """Checks an answer that holds boxes, and returns it with harmless slips fixed. Any other answer passes as it is.

    Boxes are clipped to 0-1, numbers that were written as text are read, and a lone box is put into an array.
    """
    span = _json_span(text)
    if span is None:
        return text
    start, end = span
    body = text[start:end]
    holds_boxes = _BOX_KEY.search(body) and ("bbox" in body or body.lstrip().startswith("["))
    if not holds_boxes:
        return text
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError):
        raise UserError(f"the target is not valid JSON: {excerpt(body)}") from None
    items = parsed if isinstance(parsed, list) else [parsed]
    checked = [_check_item(item, num_images) for item in items]
    if checked == parsed:
        return text
    return text[:start] + json.dumps(checked, ensure_ascii=False) + text[end:]


def _json_span(text: str) -> tuple[int, int] | None:
    """Returns the start and end of an answer's JSON: the whole text, or the inside of its tag or its code fence."""
    if text.lstrip().startswith(("[", "{")):
        return 0, len(text)
    tag = closing_tag(text) or "answer"
    opening = re.search(rf"(?:<{re.escape(tag)}>|```(?:json)?)(?=\s*[\[{{])", text)
    if not opening:
        return None
    closing = f"</{tag}>" if opening[0] == f"<{tag}>" else "```"
    end = text.find(closing, opening.end())
    return opening.end(), end if end > 0 else len(text)


def _check_item(item: Any, num_images: int) -> dict:
    """Checks one box of a target, and returns it clipped to 0-1, with a text label and a whole `image_id`, if any."""
    if isinstance(item, dict) and "bbox" not in item and "bbox_2d" in item:
        raise WrongScale(f'the target uses "bbox_2d". {_AS_ROWS_HOLD}')
    if not isinstance(item, dict) or "bbox" not in item or type(item.get("label")) not in (str, int):
        raise UserError(f'a target\'s item is {{"label": text, "bbox": [x1, y1, x2, y2]}}, not {excerpt(item)}')
    bbox = four_numbers(item["bbox"])
    if is_far_outside(bbox):
        raise WrongScale(f"the target's bbox {bbox} lies far outside 0-1, as pixels or 0-1000 do. {_AS_ROWS_HOLD}")
    bbox = [min(1.0, max(0.0, edge)) for edge in bbox]
    if not has_area(bbox):
        raise UserError(f"the target's bbox {bbox} has no area: it must be [x1, y1, x2, y2] with x2 > x1 and y2 > y1")

    checked = item | {"label": str(item["label"]), "bbox": bbox}
    image_id = checked.get("image_id")
    if image_id is None:
        checked.pop("image_id", None)
    elif to_number(image_id) in range(max(num_images, 1)):
        checked["image_id"] = int(to_number(image_id))
    else:
        raise UserError(f"the target's image_id is {image_id}, but the row has {num_images} image(s), counted from 0")
    return checked
