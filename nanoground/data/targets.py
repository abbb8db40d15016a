"""Target answers: how boxes are written into a row, and how a user's are checked."""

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


class WrongScale(UserError):
    """A box that is not in 0-1, or not in the scale that a flag gives."""


class Box(NamedTuple):
    label: str
    bbox: tuple[float, ...]  # x1, y1, x2, y2 in 0-1 of the upright image
    image_id: int | None = None  # only where the prompt has several images

    def as_dict(self) -> dict:
        item = {"label": self.label, "bbox": [round(value, DECIMALS) for value in self.bbox]}
        return item if self.image_id is None else item | {"image_id": self.image_id}


def format_target(boxes: Iterable[Box]) -> str:
    return json.dumps([box.as_dict() for box in boxes], ensure_ascii=False)


def to_number(value: Any) -> float:
    """A finite number, which may have been saved as text, with a decimal point or a decimal comma."""
    try:
        if isinstance(value, str) and not re.fullmatch(r"\s*-?[1-9]\d{0,2},\d{3}\s*", value):  # 1,234 is ambiguous
            value = float(value.replace(",", "."))
        if not isinstance(value, bool) and math.isfinite(value):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise UserError(f"expected a number, found {excerpt(value)}")


def four_numbers(values: Any) -> list[float]:
    if isinstance(values, str):
        values = re.split(r"[,\s]+", values.strip("[]() "))
    if not isinstance(values, list | tuple) or len(values) != 4:
        raise UserError(f"a box is four numbers, not {excerpt(values)}")
    return [to_number(value) for value in values]


def clip(bbox: Sequence[float]) -> tuple[float, ...]:
    return tuple([0.0 if value <= 0 else 1.0 if value >= 1 else round(value, DECIMALS) for value in bbox])


def has_area(bbox: Sequence[float]) -> bool:
    return bbox[2] > bbox[0] and bbox[3] > bbox[1]


def is_far_outside(bbox: Sequence[float]) -> bool:
    return min(bbox) < -OVERSHOOT or max(bbox) > 1 + OVERSHOOT


def closing_tag(text: str) -> str | None:
    """The name of the tag that an answer ends with, such as "answer"."""
    found = re.fullmatch(r"([^<>/]+)>\s*", text.rpartition("</")[2])
    return found[1] if found and f"<{found[1]}>" in text else None


def split_reasoning(text: str) -> tuple[str, str]:
    """An answer's <think> block, if it has one, and what follows it."""
    answer = text.rpartition("</think>")[2].lstrip()
    return text.removesuffix(answer), answer


def check_target(text: str, num_images: int) -> str:
    """Check an answer that holds boxes, and return it with harmless slips fixed. Any other answer passes as it is."""
    start, end = 0, len(text)
    if not text.lstrip().startswith(("[", "{")):
        tag = closing_tag(text) or "answer"
        if not (wrapper := re.search(rf"(?:<{re.escape(tag)}>|```(?:json)?)(?=\s*[\[{{])", text)):
            return text
        start = wrapper.end()
        end = close if (close := text.find(f"</{tag}>" if wrapper[0] == f"<{tag}>" else "```", start)) > 0 else end
    body = text[start:end]
    if not _BOX_KEY.search(body) or ("bbox" not in body and not body.lstrip().startswith("[")):
        return text
    try:
        items = json.loads(body)
    except (ValueError, RecursionError):
        raise UserError(f"the target is not valid JSON: {excerpt(body)}") from None
    checked = [_check_item(item, num_images) for item in (items if isinstance(items, list) else [items])]
    return text if checked == items else text[:start] + json.dumps(checked, ensure_ascii=False) + text[end:]


def _check_item(item: Any, num_images: int) -> dict:
    if isinstance(item, dict) and "bbox" not in item and "bbox_2d" in item:
        raise WrongScale(f'the target uses "bbox_2d". {_AS_ROWS_HOLD}')
    if not isinstance(item, dict) or "bbox" not in item or type(item.get("label")) not in (str, int):
        raise UserError(f'a target\'s item is {{"label": text, "bbox": [x1, y1, x2, y2]}}, not {excerpt(item)}')
    if is_far_outside(bbox := four_numbers(item["bbox"])):
        raise WrongScale(f"the target's bbox {bbox} lies far outside 0-1, as pixels or 0-1000 do. {_AS_ROWS_HOLD}")
    bbox = [min(1.0, max(0.0, value)) for value in bbox]
    if not has_area(bbox):
        raise UserError(f"the target's bbox {bbox} has no area: it must be [x1, y1, x2, y2] with x2 > x1 and y2 > y1")
    checked = item | {"label": str(item["label"]), "bbox": bbox}
    if (image_id := checked.get("image_id")) is None:
        checked.pop("image_id", None)
    elif to_number(image_id) in range(max(num_images, 1)):
        checked["image_id"] = int(to_number(image_id))
    else:
        raise UserError(f"the target's image_id is {image_id}, but the row has {num_images} image(s), counted from 0")
    return checked
