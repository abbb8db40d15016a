"""How other trainers spell boxes in a text, and what gives away coordinates that are no box of ours."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from nanoground.data.targets import four_numbers
from nanoground.errors import UserError
from nanoground.reading import excerpt

Y_FIRST = "box_2d"  # Gemini's and Gemma's key: y1, x1, y2, x2 in 0-1000
_KEYS = dict.fromkeys(("bbox", "bbox_2d", "box", "bounding_box", "position"), "bbox") | {Y_FIRST: Y_FIRST}
_LABEL_KEYS = ("label", "name", "category", "class", "object")

NUMBER = r"-?(?:\d*\.)?\d+"
_PAIR = rf"[\[(]\s*{NUMBER}\s*,\s*{NUMBER}\s*[\])]"
_FOUR = rf"{NUMBER}(?:\s*,\s*{NUMBER}){{3}}"
_CORNER = rf"\(\s*{NUMBER}\s*,\s*{NUMBER}\s*\)"
FOUR = re.compile(rf"[\[(]\s*{_FOUR}\s*[\])]")
BARE_BOX = re.compile(rf"{FOUR.pattern}|(?<!\), )(?<!\),){_CORNER}\s*,\s*{_CORNER}(?!\s*,\s*\()")  # but no outline
_ONLY_NUMBERS = re.compile(rf"{NUMBER}(?:[,\s]+{NUMBER}){{3}}")
_PYTHON_OBJECT = re.compile(r"\{\s*'[^{}]*\}")
_PALIGEMMA = re.compile(r"<loc(\d{4})>" * 4 + r"(?:([^;<\n]*);?)?")

# Tokens and keys that can only be coordinates; then numbers that may be, as they may be a sum's or a chart's.
_MARKED = re.compile(
    r"""<(?:loc|seg|patch_index)_?\d+>|<(?:points?|quad|box|\|\w+_start\|)(?:>[\s(\[]*| x\d?=")\d"""
    rf"""|["']\w*(?:box|point|polygon|segment|position|cent[er]+)\w*["']\s*:[\s\[("']*{NUMBER}["',\s]+\d"""
    rf"""|["'][xy]_?(?:[12]|min|max)["']\s*:\s*\d|["']\s*:[\s\[(]+{_FOUR}""",
    re.IGNORECASE,
)
_UNMARKED = re.compile(rf"""{_PAIR}|{_FOUR}|\bx["']?\s*[=:][\s"']*{NUMBER}\W+y["']?\s*[=:]""")
_NOT_A_PLACE = re.compile(  # a scale's ends, the box that stands for none, and the image's size
    rf"[\[(][0.,\s]+(?:(?<![\d.])(?:1|1\.0|100|999|1000))?[\])]|\((999|1000), ?\1\)"
    rf"|(?:size|resolution|dimensions)\D{{0,20}}{_PAIR}"
)


def numbers(text: str) -> list[float]:
    return [float(value) for value in re.findall(NUMBER, text)]


def as_box(item: Any) -> dict | None:
    """Four numbers, or an object that holds them under a usual key, as an object with our keys."""
    item = item if isinstance(item, dict) else {"bbox": item}
    item = {key: value for key, value in item.items() if value not in (None, "")}
    box = next((key for key in item if str(key).lower() in _KEYS and _is_four(item[key])), None)
    label = next((key for name in _LABEL_KEYS for key in item if str(key).lower() == name), None)
    names = {box: _KEYS.get(str(box).lower()), label: "label"}
    return None if box is None else {names.get(key, key): value for key, value in item.items()}


def _is_four(value: Any) -> bool:
    with suppress(UserError):
        return bool(four_numbers(value))
    return False


def as_json(text: str, in_answer: bool) -> str:
    """With PaliGemma's tokens, boxes in Python's objects and an answer of just four numbers spelt as JSON."""

    def from_python(found: re.Match) -> str:
        with suppress(ValueError, SyntaxError, TypeError):
            if as_box(item := ast.literal_eval(found[0])):
                return json.dumps(item, ensure_ascii=False)
        return found[0]

    def from_paligemma(found: re.Match) -> str:
        item = {Y_FIRST: [int(value) * 1000 / 1024 for value in found.groups()[:4]]}
        if in_answer and found[5].strip():
            return json.dumps({"label": found[5].strip()} | item, ensure_ascii=False)
        return json.dumps(item) + found[5]

    if in_answer and _ONLY_NUMBERS.fullmatch(text.strip()):
        return json.dumps(numbers(text))
    return _PALIGEMMA.sub(from_paligemma, _PYTHON_OBJECT.sub(from_python, text))


def refuse_coordinates(text: str, unmarked_too: bool) -> None:
    """For a text whose boxes are taken out. What is left would stay in another scale than theirs."""
    text = _NOT_A_PLACE.sub("", text)
    if found := _MARKED.search(text) or (_UNMARKED.search(text) if unmarked_too else None):
        raise UserError(
            f"the coordinates at {excerpt(text[found.start() :], 60)} cannot be converted: rows hold only a flat list "
            "of boxes [x1, y1, x2, y2]. If no numbers in this file are coordinates, give --boxes_in none"
        )
