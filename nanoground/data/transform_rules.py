"""What may be done to a row's images, so that the row stays true. The words that are looked for are English."""

import json
import re
import unicodedata
from collections.abc import Collection
from typing import Any

from nanoground.data.augment import WORD, names_a_side
from nanoground.data.box_formats import is_four_numbers, json_objects, rewrite_objects
from nanoground.data.chats import REASONING, text_of
from nanoground.data.classes import DETECTION_TASKS
from nanoground.data.rows import Row
from nanoground.data.targets import has_area
from nanoground.data.wording import query_of
from nanoground.flags import IMAGE_TRANSFORMS

GEOMETRY = ("crop", "flip")

_EMPTY_ARRAY = r"\[[\s,]*\]\s*(?:</[^<>]+>|```)?\s*"
_NOTHING_FOUND = re.compile(_EMPTY_ARRAY + "$")
_ONLY_AN_ARRAY = re.compile(r"\s*(?:<[^<>]+>|```(?:json)?)?\s*" + _EMPTY_ARRAY)
_RANGE = re.compile(r"(?<![\d.])0(?:\.0)?\s*(?:,|-|–|to|and)\s*(?:1(?:\.0)?|1000)(?!\.?\d)")  # as in "scaled to [0, 1]"
_COORDINATES = re.compile(
    r"""\d[\s,;"'\\]+-?\.?\d|<loc"""
    r"""|(?<![a-z])(?:c?[xy]_?(?:\d|min|max|center|centre)?|left|top)["'\\]*\s*[=:]["'\\\s]*-?\.?\d""",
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
_PLACE_IN_FRAME = re.compile(r"\b(?:middle|cent(?:er|re|ral)|corner|edge|from (?:the )?(?:left|right|top|bottom))\b")
_COMPARISON = re.compile(r"\b(?:differ|chang|compar)")


def is_box(item: dict) -> bool:
    """Whether a JSON object is a box as rows hold them. Those of a question have not been checked before."""
    bbox = item.get("bbox")
    return is_four_numbers(bbox) and min(bbox) >= 0 and max(bbox) <= 1 and has_area(bbox)


def boxes_in(text: str) -> list[tuple[dict, int, int]]:
    """Each box, with its start and end."""
    return [found for found in json_objects(text) if is_box(found[0])]


def image_of(box: dict, images: list[str]) -> str | None:
    number = box.get("image_id") if len(images) > 1 else 0
    return images[number] if type(number) is int and 0 <= number < len(images) else None


def texts_of(messages: list[dict]) -> list[str]:
    return [part["text"] for message in messages for part in message["content"] if part["type"] == "text"]


def is_one_array(row: Row) -> bool:
    """Whether the row's only answer is a list of boxes, with no prose that could count them or name their order."""
    rest = rewrite_objects(row.solution, lambda item, source: "" if is_box(item) else source)
    return sum(message["role"] == "assistant" for message in row.messages) == 1 and bool(_ONLY_AN_ARRAY.fullmatch(rest))


def ruled_out(row: Row, columns: Collection[str] = ()) -> dict[str, str]:
    """The transforms that could make the row untrue, each with a reason. `columns`: those that a reward reads."""
    images, texts = row.images, texts_of(row.messages)
    answers = [text_of(message) for message in row.messages if message["role"] == "assistant"]
    boxes = [box for text in texts for box, _, _ in boxes_in(text)]
    cells = {name: _dump({name: cell}) for name, cell in row.columns.items() if name in columns and cell is not None}
    said = " | ".join([*texts, *map(_dump, boxes), *cells.values()])  # a label may be written with escapes
    words = " ".join(WORD.findall(plain := unicodedata.normalize("NFKC", said))).lower()

    # In our question for a class, the numbers and the words are the class's name: "7, 8", "centre back".
    about_a_class = row.task in DETECTION_TASKS and query_of(row) is not None
    rest = " | ".join(rewrite_objects(text, _less_its_box) for text in (answers if about_a_class else texts))
    rest = _RANGE.sub(" | ", rest)
    column = next((name for name, cell in cells.items() if _COORDINATES.search(cell)), None)
    rules: list[tuple[Any, Collection[str], str]] = [
        (not all(boxes_in(one) or _NOTHING_FOUND.search(one) for one in answers), IMAGE_TRANSFORMS,
         "an answer is text"),
        (any(REASONING in message for message in row.messages) or any("</think>" in one for one in answers),
         IMAGE_TRANSFORMS, "an answer has reasoning"),
        (len(images) > 1 and not about_a_class and _COMPARISON.search(words), IMAGE_TRANSFORMS,
         "it compares its images"),
        (any(image_of(box, images) is None for box in boxes), GEOMETRY, "a box does not say which image it is in"),
        (_COORDINATES.search(rest) or _FRACTION.search(rest), GEOMETRY,
         'it has numbers that may be coordinates, outside a {"bbox": [...]} in 0-1'),
        (column is not None, GEOMETRY, f"a reward gets its column {column!r}, which may hold coordinates"),
        (names_a_side(said), ["flip"], "it says left or right"),
        (_COLOUR.search(words) or _COLOUR.search(plain.lower()), ["colour"], "it names a colour"),
        (not about_a_class and _PLACE_IN_FRAME.search(words), ["crop"], "it names a place in the frame"),
    ]  # fmt: skip
    return {kind: reason for holds, kinds, reason in reversed(rules) if holds for kind in kinds}


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _less_its_box(item: dict, source: str) -> str:
    rest = {key: item[key] for key in item if key not in ("bbox", "image_id", "label")}
    return _dump(rest) if is_box(item) else source
