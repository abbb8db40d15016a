"""Recognises the ways in which other trainers spell a box in a text, and refuses coordinates that are no box."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from nanoground.data.targets import four_numbers
from nanoground.errors import UserError
from nanoground.reading import excerpt

Y_FIRST = "box_2d"  # Under this key, Gemini and Gemma write y1, x1, y2, x2 in 0-1000.
_BOX_KEYS = ("bbox", "bbox_2d", "box", "bounding_box", "position", Y_FIRST)
_LABEL_KEYS = ("label", "name", "category", "class", "object")

_NUMBER = r"-?(?:\d*\.)?\d+"
_PAIR = rf"[\[(]\s*{_NUMBER}\s*,\s*{_NUMBER}\s*[\])]"  # [1, 2] or (1, 2)
_FOUR_NUMBERS = rf"{_NUMBER}(?:\s*,\s*{_NUMBER}){{3}}"  # 1, 2, 3, 4
_CORNER = rf"\(\s*{_NUMBER}\s*,\s*{_NUMBER}\s*\)"  # (1, 2)
_TWO_CORNERS = rf"(?<!\), )(?<!\),){_CORNER}\s*,\s*{_CORNER}(?!\s*,\s*\()"  # (1, 2), (3, 4), with no third beside them
BRACKETED_BOX = re.compile(rf"[\[(]\s*{_FOUR_NUMBERS}\s*[\])]")  # [1, 2, 3, 4] or (1, 2, 3, 4)
BARE_BOX = re.compile(rf"{BRACKETED_BOX.pattern}|{_TWO_CORNERS}")
_ONLY_NUMBERS = re.compile(rf"{_NUMBER}(?:[,\s]+{_NUMBER}){{3}}")  # 1 2 3 4
_PYTHON_DICT = re.compile(r"\{\s*'[^{}]*\}")
_PALIGEMMA_BOX = re.compile(r"<loc(\d{4})>" * 4 + r"(?:(?P<label>[^;<\n]*);?)?")  # y1, x1, y2, x2 in 0-1024

# These tokens and keys can only be coordinates.
_MARKED_COORDINATES = re.compile(
    r"<(?:loc|seg|patch_index)_?\d+>"  # <loc_12>
    r"""|<(?:points?|quad|box|\|\w+_start\|)(?:>[\s(\[]*| x\d?=")\d"""  # <point>(1 or <point x="1
    rf"""|["']\w*(?:box|point|polygon|segment|position|cent[er]+)\w*["']\s*:[\s\[("']*{_NUMBER}["',\s]+\d"""
    r"""|["'][xy]_?(?:[12]|min|max)["']\s*:\s*\d"""  # "xmin": 1
    rf"""|["']\s*:[\s\[(]+{_FOUR_NUMBERS}""",  # four numbers under any key
    re.IGNORECASE,
)
# These numbers may be coordinates, but they may also belong to a sum or a chart.
_UNMARKED_COORDINATES = re.compile(
    rf"{_PAIR}|{_FOUR_NUMBERS}"  # (1, 2) or 1, 2, 3, 4
    rf"""|\bx["']?\s*[=:][\s"']*{_NUMBER}\W+y["']?\s*[=:]"""  # x=1, y=
)
# These numbers look like coordinates, and are no place in the image.
_NOT_A_PLACE = re.compile(
    r"[\[(][0.,\s]+(?:(?<![\d.])(?:1|1\.0|100|999|1000))?[\])]"  # a scale, as [0, 1000], or [0, 0, 0, 0] for no box
    r"|\((999|1000), ?\1\)"  # a scale's far corner
    rf"|(?:size|resolution|dimensions)\D{{0,20}}{_PAIR}"  # the image's size
)


def numbers(text: str) -> list[float]:
    """Returns all the numbers in a text, in their order."""
    return [float(number) for number in re.findall(_NUMBER, text)]


def listed_boxes(value: Any) -> list:
    """Returns a list of boxes, for a value that is either a list of boxes or one box. Their numbers are not checked."""
    is_list_of_lists = isinstance(value, list) and bool(value) and all(isinstance(box, list) for box in value)
    return value if is_list_of_lists else [value]


def as_box(item: Any) -> dict | None:
    """Returns a box as a dict with our keys, "bbox" and "label", or None if `item` is no box.

    A box is four numbers, or a dict that holds them under a usual key. The key Y_FIRST is not renamed, since its
    numbers have another order. Other keys stay, unless their value is None or "".
    """
    if not isinstance(item, dict):
        item = {"bbox": item}
    item = {key: value for key, value in item.items() if value not in (None, "")}
    box_keys = [key for key in item if str(key).lower() in _BOX_KEYS and _is_four_numbers(item[key])]
    if not box_keys:
        return None
    box_key = box_keys[0]
    new_names = {box_key: Y_FIRST if str(box_key).lower() == Y_FIRST else "bbox"}
    label_keys = [key for usual_key in _LABEL_KEYS for key in item if str(key).lower() == usual_key]
    if label_keys:
        new_names[label_keys[0]] = "label"
    return {new_names.get(key, key): value for key, value in item.items()}


def _is_four_numbers(value: Any) -> bool:
    try:
        four_numbers(value)
    except UserError:
        return False
    return True


def as_json(text: str, in_answer: bool) -> str:
    """Rewrites as JSON the boxes that a text spells as Python dicts or as PaliGemma's <loc> tokens.

    PaliGemma's numbers are scaled to 0-1000, under the key Y_FIRST. In an answer, the words after them become the box's
    "label", and a text of just four numbers becomes a JSON list.
    """

    def from_python(match: re.Match) -> str:
        with suppress(ValueError, SyntaxError, TypeError):
            item = ast.literal_eval(match[0])
            if as_box(item):
                return json.dumps(item, ensure_ascii=False)
        return match[0]

    def from_paligemma(match: re.Match) -> str:
        box = {Y_FIRST: [int(value) * 1000 / 1024 for value in match.groups()[:4]]}
        label = match["label"]
        if in_answer and label.strip():
            return json.dumps({"label": label.strip()} | box, ensure_ascii=False)
        return json.dumps(box) + label

    if in_answer and _ONLY_NUMBERS.fullmatch(text.strip()):
        return json.dumps(numbers(text))
    text = _PYTHON_DICT.sub(from_python, text)
    return _PALIGEMMA_BOX.sub(from_paligemma, text)


def refuse_coordinates(text: str, unmarked_too: bool) -> None:
    """Raises UserError if a text, whose boxes have been taken out, still holds coordinates such as a point.

    They would stay in another scale than the converted boxes. With `unmarked_too`, bare numbers such as (20, 30) count.
    """
    text = _NOT_A_PLACE.sub("", text)
    match = _MARKED_COORDINATES.search(text)
    if not match and unmarked_too:
        match = _UNMARKED_COORDINATES.search(text)
    if match:
        raise UserError(
            f"the coordinates at {excerpt(text[match.start() :], 60)} cannot be converted: rows hold only a flat list "
            "of boxes [x1, y1, x2, y2]. If no numbers in this file are coordinates, give --boxes_in none"
        )
