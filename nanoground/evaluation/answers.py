"""The boxes that the metrics read in an answer; or why there are none, and which flag would read them.

No reward goes through this file: rewards see an answer as it was written, in evaluation as in training.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nanoground.data.box_formats import WRONG_FORMAT, BoxFormat, Sizes, is_four_numbers, is_fractions
from nanoground.data.targets import is_far_outside
from nanoground.errors import require
from nanoground.evaluation.confidence import item_scores
from nanoground.rewards.sampled import Sampled
from nanoground.rewards.text import Tags
from nanoground.utils import parse_boxes, valid_box

BOX_KEYS = {"bbox", "bbox_2d", WRONG_FORMAT}
JSON_START = re.compile(r"""\{|\[(?=\s*(?:[\[\]{"'\d.-]|$))""")  # not a word in brackets
ANY_BOXES = re.compile(r"[\[(]\s*(?:[\d.eE+-]+[\s,]+){3}[\d.eE+-]+[\s,]*[\])]|\[\s*\]")  # four numbers, or `[]`


class Cause(NamedTuple):
    meaning: str
    advice: str = ""
    repairable: bool = False  # by --lenient


CAUSES = {
    "empty": Cause("no text"),
    "cut_off": Cause("cut off before the end", "Unless it looped, raise --max_completion_length.", True),
    "no_boxes": Cause("text with no JSON box in it"),
    "single_object": Cause("an object in place of an array", repairable=True),
    "text_before": Cause("text before the JSON", repairable=True),
    "text_after": Cause("text after the JSON, such as an end token", repairable=True),
    "invalid_json": Cause("invalid JSON, such as a trailing comma", repairable=True),
    "text_in_list": Cause("a list that holds the answer's text", repairable=True),
    "bare_numbers": Cause('numbers with no "bbox" key', repairable=True),
    "out_of_range": Cause("boxes far outside 0-1", "With --predictions, give --boxes_in pixels or thousandths."),
    "bbox_2d_key": Cause(
        'boxes under "bbox_2d", so not in --box_format bbox',
        "Give --box_format bbox_2d (0-1000) or --box_format pixels (of the resized image); "
        "with --predictions, --boxes_in reads any scale.",
    ),
    "other_format": Cause(
        "boxes in another scale, or under another key, than was asked for",
        "For boxes in 0-1, as in a predictions.jsonl of ours, give --box_format bbox or --boxes_in unit; "
        'for another scale under "bbox", --boxes_in pixels or thousandths.',
    ),
    "invalid_boxes": Cause('no item has a "bbox" of four numbers with x2 > x1 and y2 > y1'),
}


class Completion(Sampled):
    """An answer's text, with what the text does not tell. A str, so that rewards and users' code take it as one."""

    truncated: bool  # it ran into the length limit
    box_scales: Sizes | None  # for each image, what divides a box that broken JSON kept from being converted to 0-1
    scores: Sequence[float] | None  # one for each box in the text
    looped: bool  # it was truncated early, because it repeated itself
    repeats: int  # boxes that were dropped when its tiles were joined

    def __new__(
        cls,
        text: str,
        truncated: bool = False,
        box_scales: Sizes | None = None,
        scores: Sequence[float] | None = None,
        looped: bool = False,
        repeats: int = 0,
    ) -> "Completion":
        self = super().__new__(cls, text)
        self.truncated, self.box_scales, self.scores = truncated, box_scales, scores
        self.looped, self.repeats = looped, repeats
        return self

    @classmethod
    def of(cls, text: str) -> "Completion":
        return text if isinstance(text, cls) else cls(text)


@dataclass(frozen=True)
class Reading:
    items: list | None = None  # None: no array
    unreadable: str | None = None  # a key of CAUSES, if the answer is neither `[]` nor has a valid box
    repaired: str | None = None  # why it would be unreadable without --lenient
    clipped: int = 0  # boxes that reached a little past an edge
    invalid: int = 0  # items beside the valid boxes
    scores: list[float | None] | None = None  # one for each item; None if the answer comes with no scores


class AnswerReader:
    def __init__(self, tags: Tags, lenient: bool) -> None:
        self.tags = tags
        self.json_repair = require("json_repair", "--lenient", "json-repair") if lenient else None

    def read(self, text: str) -> Reading:
        completion = Completion.of(text)
        reading = self._read(completion)
        scores = item_scores(reading.items or [], completion, self.tags.read(completion), completion.scores)
        scored = completion.scores is not None or any(score is not None for score in scores)
        return replace(reading, scores=scores) if scored else reading

    def _read(self, completion: Completion) -> Reading:
        answer = self.tags.read(completion)
        items = parse_boxes(answer)
        if items is None:
            cause = "cut_off" if completion.truncated else _why_no_array(answer)
            strict = Reading(None, "text_in_list" if _only_text(parse_boxes(completion)) else cause)
        else:
            strict = self._check(items, completion.box_scales)
        if not (self.json_repair and strict.unreadable and CAUSES[strict.unreadable].repairable):
            return strict
        if (items := self._repair(completion)) is None:
            return strict
        lenient = self._check(items, completion.box_scales)
        return lenient if lenient.unreadable else replace(lenient, repaired=strict.unreadable)

    def _check(self, written: list, scales: Sizes | None) -> Reading:
        items = [clipped if valid_box(clipped := _clip(item)) else item for item in written]
        valid = sum(bool(valid_box(item)) for item in items)
        if items and not valid:
            return Reading(items, _why_no_box(items, scales))
        return Reading(items, clipped=sum(a is not b for a, b in zip(items, written)), invalid=len(items) - valid)

    def _repair(self, completion: Completion) -> list | None:
        """Every whole box in the answer, in order. `[]` only where the answer says so: a repair must not invent one."""
        answer = self.tags.read(_only_text(parse_boxes(completion)) or completion)
        start = JSON_START.search(answer)
        if not start or f"<{self.tags.think}>" in answer:  # boxes in unfinished reasoning are no answer
            return None
        # What follows the last bracket may be half of a number.
        span = answer[start.start() : max(answer.rfind("]"), answer.rfind("}")) + 1]
        if parse_boxes(span) == []:
            return []
        assert self.json_repair
        try:
            value = self.json_repair.loads(f"[{span}]")  # of several values in a row, it would keep only the last
            bare_key = "bbox_2d" if completion.box_scales else "bbox"
            items = list(_box_objects(value)) or [{bare_key: box} for box in _bare_boxes(value)]
            return [_to_unit(item, completion.box_scales) for item in items] or None
        except (ValueError, RecursionError):
            return None


def _clip(item: Any) -> Any:
    """The same item, unless its box reaches a little past an edge."""
    box = item.get("bbox") if isinstance(item, dict) else None
    if not is_four_numbers(box) or is_far_outside(box) or 0 <= min(box) <= max(box) <= 1:
        return item
    return item | {"bbox": [min(1.0, max(0.0, value)) for value in box]}


def _only_text(items: list | None) -> str | None:
    return items[0] if items and len(items) == 1 and isinstance(items[0], str) else None


def _box_objects(value: Any) -> Iterator[dict]:
    if isinstance(value, dict) and BOX_KEYS & value.keys():
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _box_objects(inner)


def _bare_boxes(value: Any) -> Iterator[list]:
    """Not those under a key: "box_2d" and "xywh" hold four numbers too, in another order."""
    if is_four_numbers(value):
        yield value
    elif isinstance(value, list):
        for inner in value:
            yield from _bare_boxes(inner)


def _to_unit(item: dict, scales: Sizes | None) -> dict:
    if not scales or "bbox_2d" not in item:
        return item
    return json.loads(BoxFormat("pixels").to_unit(json.dumps(item), scales))


def _why_no_array(answer: str) -> str:
    answer = re.sub(r"```[a-zA-Z]*", "", answer).strip()
    start = JSON_START.search(answer)
    if not answer:
        return "empty"
    if start and answer.count("[") + answer.count("{") > answer.count("]") + answer.count("}"):
        return "cut_off"
    if not start or not ANY_BOXES.search(answer):
        return "no_boxes"
    try:
        value, end = json.JSONDecoder().raw_decode(answer, start.start())
    except (ValueError, RecursionError):
        return "invalid_json"
    if start.start() > 0:
        return "text_before"
    if isinstance(value, dict):
        return "single_object"
    return "text_after" if end < len(answer) else "invalid_json"


def _why_no_box(items: list, scales: Sizes | None) -> str:
    if ANY_BOXES.search(_only_text(items) or ""):
        return "text_in_list"
    if is_four_numbers(items) or any(map(is_four_numbers, items)):
        return "bare_numbers"
    for item in (item for item in items if isinstance(item, dict)):
        if is_four_numbers(box := item.get("bbox")) and is_far_outside(box):
            return "out_of_range"
        if is_four_numbers(box := item.get("bbox_2d")) and (not scales or is_fractions(box)):
            return "other_format" if scales else "bbox_2d_key"
        if WRONG_FORMAT in item:
            return "other_format"
    return "invalid_boxes"


def count_causes(causes: Sequence[str | None]) -> dict[str, int]:
    return dict(Counter(filter(None, causes)).most_common())


def count_readings(readings: Sequence[Reading], completions: Sequence[str], lenient: bool) -> dict[str, dict]:
    """For scores.json. Nested, because a trainer logs each number at the top as a figure."""
    return {
        "unreadable": count_causes([one.unreadable for one in readings]),
        "reading": {
            "lenient": lenient,
            "repaired": count_causes([one.repaired for one in readings]),
            "truncated": sum(Completion.of(text).truncated for text in completions),
            "looped": sum(Completion.of(text).looped for text in completions),
            "clipped_boxes": sum(one.clipped for one in readings),
            "invalid_boxes": sum(one.invalid for one in readings),
        },
    }


def explain(cause: str, lenient: bool) -> str:
    """A cause in words, with the flag that would read such an answer."""
    meaning, advice, repairable = CAUSES[cause]
    repair = "--lenient reads the whole boxes in such an answer." if repairable and not lenient else ""
    return " ".join(filter(None, [f"{meaning}.", advice, repair]))
