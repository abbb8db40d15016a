"""Decides which augmentations would make a row untrue. The words that it looks for are English."""

import json
import re
import unicodedata
from collections.abc import Collection, Iterator
from typing import Any

from nanoground.data.box_formats import JsonObject, is_four_numbers, json_objects, rewrite_objects
from nanoground.data.chats import REASONING, text_of
from nanoground.data.classes import DETECTION_TASKS
from nanoground.data.rows import Row
from nanoground.data.spatial_words import names_a_place, names_a_side, names_an_order, plain_words
from nanoground.data.targets import has_area
from nanoground.data.wording import query_of
from nanoground.flags import IMAGE_TRANSFORMS

GEOMETRY = ("crop", "flip")  # the transforms that move pixels

Objection = tuple[Collection[str], str]  # some transforms, and why they could make a row untrue

_EMPTY_ARRAY = r"\[[\s,]*\]\s*(?:</[^<>]+>|```)?\s*"  # a closing tag or fence may follow it
_NOTHING_FOUND = re.compile(_EMPTY_ARRAY + "$")
_ONLY_AN_ARRAY = re.compile(r"\s*(?:<[^<>]+>|```(?:json)?)?\s*" + _EMPTY_ARRAY)
_RANGE = re.compile(r"(?<![\d.])0(?:\.0)?\s*(?:,|-|–|to|and)\s*(?:1(?:\.0)?|1000)(?!\.?\d)")  # as in "scaled to [0, 1]"
_COORDINATES = re.compile(
    r"""\d[\s,;"'\\]+-?\.?\d"""  # two numbers in a row: (120, 40)
    r"""|<loc"""  # PaliGemma's location tokens
    r"""|(?<![a-z])(?:c?[xy]_?(?:\d|min|max|center|centre)?|left|top)["'\\]*\s*[=:]["'\\\s]*-?\.?\d""",  # xmin=12
    re.IGNORECASE,
)
_FRACTION = re.compile(r"(?<![\w.])0?\.\d")
# A false alarm costs only some augmentation, so most names count inside a word too: darkblue, redcar, greyish.
_COLOUR = re.compile(
    r"colou?r|black|white|gr[ae]y|green|blue|bluish|whitish|yellow|orang|purpl|violet|pink|brown|beige|cyan|magenta"
    r"|maroon|turquoise|indigo|crimson|scarlet|burgundy|khaki|lavender|lilac|silver|gold|bronze|copper|amber|ivory"
    r"|blond|brunette|ginger|dark|bright|ripe\b|\b(?:tan|teal|navy|olive|lime|cream|aqua|pale\w*|hues?|reds?)\b"
    r"|(?:light|deep)red|(?<![pc])red(?!uc|und|ient|irect|raw)[a-z]{2}"
)
_COMPARISON = re.compile(r"\b(?:differ|chang|compar)")


def is_box(item: dict) -> bool:
    """Returns whether a JSON object has a "bbox" in 0-1 with an area. Nothing has checked those in a question."""
    bbox = item.get("bbox")
    return is_four_numbers(bbox) and min(bbox) >= 0 and max(bbox) <= 1 and has_area(bbox)


def boxes_in(text: str) -> list[JsonObject]:
    """Returns the JSON objects in a text that are valid boxes, each with its start and end."""
    return [json_object for json_object in json_objects(text) if is_box(json_object.item)]


def image_of(box: dict, images: list[str]) -> str | None:
    """Returns the path of a box's image: the only one, or that of its `image_id`. None if that id is invalid."""
    image_id = box.get("image_id") if len(images) > 1 else 0
    return images[image_id] if type(image_id) is int and 0 <= image_id < len(images) else None


def texts_of(messages: list[dict]) -> list[str]:
    """Returns every text part of every message."""
    return [part["text"] for message in messages for part in message["content"] if part["type"] == "text"]


def is_one_array(row: Row) -> bool:
    """Returns whether the row has one answer, which is a list of boxes with no prose that could count or order them."""
    without_boxes = rewrite_objects(row.solution, lambda item, source: "" if is_box(item) else source)
    num_answers = sum(message["role"] == "assistant" for message in row.messages)
    return num_answers == 1 and bool(_ONLY_AN_ARRAY.fullmatch(without_boxes))


def ruled_out(row: Row, columns: Collection[str] = ()) -> dict[str, str]:
    """Returns the transforms that could make the row untrue, each with a reason.

    `columns` names those of the row's columns that a reward reads. They must stay true as well.
    """
    reasons: dict[str, str] = {}
    for kinds, reason in _objections(row, columns):
        for kind in kinds:
            reasons.setdefault(kind, reason)
    return reasons


def _objections(row: Row, columns: Collection[str]) -> Iterator[Objection]:
    """Yields every objection to augmenting the row, the most general first."""
    texts = texts_of(row.messages)
    answers = [text_of(message) for message in row.messages if message["role"] == "assistant"]
    boxes = [box for text in texts for box, _, _ in boxes_in(text)]
    cells = {name: _dump({name: cell}) for name, cell in row.columns.items() if name in columns and cell is not None}
    # The boxes are written out again, because a label may be spelt with escapes.
    all_text = " | ".join([*texts, *map(_dump, boxes), *cells.values()])
    words = plain_words(all_text)
    # In a built-in question for a class, numbers and words are only the class's name: "7, 8" or "centre back".
    about_a_class = row.task in DETECTION_TASKS and query_of(row) is not None

    if not all(boxes_in(answer) or _NOTHING_FOUND.search(answer) for answer in answers):
        yield IMAGE_TRANSFORMS, "an answer is text"
    if any(REASONING in message for message in row.messages) or any("</think>" in answer for answer in answers):
        yield IMAGE_TRANSFORMS, "an answer has reasoning"
    if len(row.images) > 1 and not about_a_class and _COMPARISON.search(words):
        yield IMAGE_TRANSFORMS, "it compares its images"

    if any(image_of(box, row.images) is None for box in boxes):
        yield GEOMETRY, "a box does not say which image it is in"
    if _has_loose_coordinates(answers if about_a_class else texts):
        yield GEOMETRY, 'it has numbers that may be coordinates, outside a {"bbox": [...]} in 0-1'
    for name, cell in cells.items():
        if _COORDINATES.search(cell):
            yield GEOMETRY, f"a reward gets its column {name!r}, which may hold coordinates"

    if names_a_side(all_text):
        yield ["flip"], "it says left or right"
    if _COLOUR.search(words) or _COLOUR.search(unicodedata.normalize("NFKC", all_text).lower()):
        yield ["colour"], "it names a colour"
    if not about_a_class and names_a_place(all_text):
        yield ["crop"], "it names a place in the frame, or beside another object"
    # With several images, "the second" most likely counts the images, and their order never changes.
    if not about_a_class and len(row.images) == 1 and names_an_order(all_text):
        yield GEOMETRY, "it counts objects in some direction"


def _has_loose_coordinates(texts: list[str]) -> bool:
    """Returns whether the texts may hold coordinates outside a valid "bbox", which a crop or flip would not update."""
    rest = " | ".join(rewrite_objects(text, _without_box_fields) for text in texts)
    rest = _RANGE.sub(" | ", rest)
    return bool(_COORDINATES.search(rest) or _FRACTION.search(rest))


def _without_box_fields(item: dict, source: str) -> str:
    """Returns the JSON text of a box without its usual keys. Any other object keeps its `source` text."""
    if not is_box(item):
        return source
    return _dump({key: value for key, value in item.items() if key not in ("bbox", "image_id", "label")})


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
