"""Reads the boxes in an answer for the metrics. Where there are none, it says why, and which flag would read them.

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
JSON_START = re.compile(r"""\{|\[(?=\s*(?:[\[\]{"'\d.-]|$))""")  # a bracket that opens JSON, and not "[a word]"
ANY_BOXES = re.compile(r"[\[(]\s*(?:[\d.eE+-]+[\s,]+){3}[\d.eE+-]+[\s,]*[\])]|\[\s*\]")  # four numbers, or `[]`


class Cause(NamedTuple):
    """A reason why an answer is unreadable."""

    meaning: str
    advice: str = ""  # what the user can do about it
    repairable: bool = False  # whether --lenient tries to repair such an answer


CAUSES = {
    "empty": Cause("no text"),
    "cut_off": Cause("cut off before the end", "Unless it looped, raise --max_completion_length.", repairable=True),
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
    """A model's answer, with facts about how it was generated. It is a str, so that rewards can take it as one."""

    truncated: bool  # the answer ran into the length limit, or was ended early
    box_scales: Sizes | None  # for each image, the width and height that divide a box of broken JSON to bring it to 0-1
    scores: Sequence[float] | None  # the confidence of each box in the text
    looped: bool  # the answer was ended early, because it repeated itself
    repeats: int  # how many repeated boxes were dropped when several answers were joined into this one
    weaker: Sequence[dict]  # of a vote, for mAP only: the boxes that too few samples gave, as items with a "score"
    faulty_samples: int  # of a vote: how many of its samples were unreadable or cut
    lacks_voters: bool  # of a vote: that was over half of them, on the photo or on one of its tiles

    def __new__(
        cls,
        text: str,
        truncated: bool = False,
        box_scales: Sizes | None = None,
        scores: Sequence[float] | None = None,
        looped: bool = False,
        repeats: int = 0,
        weaker: Sequence[dict] = (),
        faulty_samples: int = 0,
        lacks_voters: bool = False,
    ) -> "Completion":
        self = super().__new__(cls, text)
        self.truncated = truncated
        self.box_scales = box_scales
        self.scores = scores
        self.looped = looped
        self.repeats = repeats
        self.weaker = weaker
        self.faulty_samples = faulty_samples
        self.lacks_voters = lacks_voters
        return self

    @classmethod
    def of(cls, text: str) -> "Completion":
        """Wraps a plain string as a Completion. A Completion is returned as it is."""
        return text if isinstance(text, cls) else cls(text)


@dataclass(frozen=True)
class Reading:
    """What was read in one answer: the items of its JSON array, and what was wrong with it."""

    items: list | None = None  # None where the answer holds no array
    unreadable: str | None = None  # a key of CAUSES, if the answer is not `[]` and has no valid box
    repaired: str | None = None  # the key of CAUSES that would have made it unreadable without the repair
    clipped: int = 0  # how many boxes reached a little past an edge of the image
    invalid: int = 0  # how many items are no valid box, in an answer that also has valid ones
    scores: list[float | None] | None = None  # the confidence of each item; None if the answer comes with no scores

    def scored_items(self) -> list[tuple[Any, float | None]]:
        """Returns each item with its confidence, which is None where the answer has no scores."""
        items = self.items or []
        return list(zip(items, self.scores or [None] * len(items)))


class AnswerReader:
    """A reader of the boxes in answers. With `lenient`, it also repairs broken JSON."""

    def __init__(self, tags: Tags, lenient: bool) -> None:
        self.tags = tags
        self.json_repair = require("json_repair", "--lenient", "json-repair") if lenient else None

    def read(self, text: str) -> Reading:
        """Returns the items of an answer with their confidences, or the cause that makes the answer unreadable."""
        completion = Completion.of(text)
        reading = self._read_strictly(completion)
        if self.json_repair and reading.unreadable and CAUSES[reading.unreadable].repairable:
            reading = self._read_leniently(completion, reading)

        scores = item_scores(reading.items or [], completion, self.tags.read(completion), completion.scores)
        if completion.scores is None and all(score is None for score in scores):
            return reading
        return replace(reading, scores=scores)

    def _read_strictly(self, completion: Completion) -> Reading:
        """Reads an answer with the parser that the rewards use, and clips its boxes to 0-1. It repairs no JSON."""
        answer = self.tags.read(completion)
        items = parse_boxes(answer)
        if items is not None:
            return _check_items(items, completion.box_scales)
        if _only_string(parse_boxes(completion)):
            return Reading(unreadable="text_in_list")
        if completion.truncated:
            return Reading(unreadable="cut_off")
        return Reading(unreadable=_why_no_array(answer))

    def _read_leniently(self, completion: Completion, strict: Reading) -> Reading:
        """Reads an answer again after repairing its JSON. Returns `strict` where the repair finds nothing."""
        items = self._repair(completion)
        if items is None:
            return strict
        lenient = _check_items(items, completion.box_scales)
        return lenient if lenient.unreadable else replace(lenient, repaired=strict.unreadable)

    def _repair(self, completion: Completion) -> list | None:
        """Returns every complete box in an answer with malformed JSON, in order and in 0-1; or None if it has no box.

        The result is `[]` only where the answer itself says `[]`: a repair must not claim that nothing is there.
        """
        answer = self.tags.read(_only_string(parse_boxes(completion)) or completion)
        start = JSON_START.search(answer)
        if not start or f"<{self.tags.think}>" in answer:  # boxes in unfinished reasoning are no answer
            return None
        last_bracket = max(answer.rfind("]"), answer.rfind("}"))  # the text after it may be half of a number
        broken_json = answer[start.start() : last_bracket + 1]
        if parse_boxes(broken_json) == []:
            return []
        assert self.json_repair
        try:
            # Without the brackets, json-repair would keep only the last of several values in a row.
            value = self.json_repair.loads(f"[{broken_json}]")
            items = list(_box_objects(value))
            if not items:
                box_key = "bbox_2d" if completion.box_scales else "bbox"
                items = [{box_key: box} for box in _bare_boxes(value)]
            return [_to_unit(item, completion.box_scales) for item in items] or None
        except (ValueError, RecursionError):
            return None


def _check_items(written_items: list, box_scales: Sizes | None) -> Reading:
    """Clips the boxes that reach a little past the image, and counts the clipped boxes and the invalid items.

    An array that has items but no valid box is unreadable, and the result names the cause.
    """
    items = [_clip(item) for item in written_items]
    num_valid = sum(valid_box(item) is not None for item in items)
    if items and not num_valid:
        return Reading(items, unreadable=_why_no_box(items, box_scales))
    num_clipped = sum(item is not written for item, written in zip(items, written_items))
    return Reading(items, clipped=num_clipped, invalid=len(items) - num_valid)


def _clip(item: Any) -> Any:
    """Returns a copy of the item with its box clipped to 0-1, if the box reaches a little past an edge.

    Any other item is returned itself. So is one whose box would not be valid after clipping.
    """
    box = item.get("bbox") if isinstance(item, dict) else None
    if not is_four_numbers(box) or is_far_outside(box) or 0 <= min(box) <= max(box) <= 1:
        return item
    clipped = item | {"bbox": [min(1.0, max(0.0, value)) for value in box]}
    return clipped if valid_box(clipped) else item


def _only_string(items: list | None) -> str | None:
    """Returns the string in a list that holds one string and nothing else, and None for any other list."""
    if items and len(items) == 1 and isinstance(items[0], str):
        return items[0]
    return None


def _box_objects(value: Any) -> Iterator[dict]:
    """Yields every object that has a box's key, at any depth of a JSON value."""
    if isinstance(value, dict) and BOX_KEYS & value.keys():
        yield value
    elif isinstance(value, dict | list):
        children = value.values() if isinstance(value, dict) else value
        for child in children:
            yield from _box_objects(child)


def _bare_boxes(value: Any) -> Iterator[list]:
    """Yields every list of four numbers within nested lists.

    Objects are not searched, since keys such as "box_2d" and "xywh" hold four numbers in another order.
    """
    if is_four_numbers(value):
        yield value
    elif isinstance(value, list):
        for child in value:
            yield from _bare_boxes(child)


def _to_unit(item: dict, box_scales: Sizes | None) -> dict:
    """Converts a repaired item's "bbox_2d" to a "bbox" in 0-1. Any other item is returned as it is."""
    if not box_scales or "bbox_2d" not in item:
        return item
    return json.loads(BoxFormat("pixels").to_unit(json.dumps(item), box_scales))


def _why_no_array(answer: str) -> str:
    """Returns the key of CAUSES that explains why an answer does not parse as a JSON array."""
    answer = re.sub(r"```[a-zA-Z]*", "", answer).strip()
    if not answer:
        return "empty"
    start = JSON_START.search(answer)
    num_opened = answer.count("[") + answer.count("{")
    num_closed = answer.count("]") + answer.count("}")
    if start and num_opened > num_closed:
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


def _why_no_box(items: list, box_scales: Sizes | None) -> str:
    """Returns the key of CAUSES that explains why no item of an array is a valid box."""
    if ANY_BOXES.search(_only_string(items) or ""):
        return "text_in_list"
    if is_four_numbers(items) or any(map(is_four_numbers, items)):
        return "bare_numbers"
    for item in items:
        if not isinstance(item, dict):
            continue
        if is_four_numbers(item.get("bbox")) and is_far_outside(item["bbox"]):
            return "out_of_range"
        if is_four_numbers(item.get("bbox_2d")):
            if not box_scales:
                return "bbox_2d_key"
            if is_fractions(item["bbox_2d"]):
                return "other_format"
        if WRONG_FORMAT in item:
            return "other_format"
    return "invalid_boxes"


def count_causes(causes: Sequence[str | None]) -> dict[str, int]:
    """Counts how often each cause occurs, the most frequent first. None, for a readable answer, is not counted."""
    return dict(Counter(cause for cause in causes if cause).most_common())


def count_readings(readings: Sequence[Reading], completions: Sequence[str], lenient: bool) -> dict[str, dict]:
    """Counts the unreadable, repaired and cut answers, as the entries "unreadable" and "reading" of scores.json.

    The counts are nested because a trainer logs every top-level number of scores.json as a metric.
    """
    unreadable = count_causes([reading.unreadable for reading in readings])
    repaired = count_causes([reading.repaired for reading in readings])
    answers = [Completion.of(text) for text in completions]
    num_truncated = sum(answer.truncated for answer in answers)
    num_looped = sum(answer.looped for answer in answers)
    num_faulty_samples = sum(answer.faulty_samples for answer in answers)
    return {
        "unreadable": unreadable,
        "reading": {
            "lenient": lenient,
            "repaired": repaired,
            "truncated": num_truncated,
            "looped": num_looped,
            "faulty_samples": num_faulty_samples,
            "clipped_boxes": sum(reading.clipped for reading in readings),
            "invalid_boxes": sum(reading.invalid for reading in readings),
        },
    }


def explain(cause: str, lenient: bool) -> str:
    """Returns a key of CAUSES in words for the user, with the flag that would read such an answer."""
    meaning, advice, repairable = CAUSES[cause]
    sentences = [f"{meaning}."]
    if advice:
        sentences.append(advice)
    if repairable and not lenient:
        sentences.append("--lenient reads the whole boxes in such an answer.")
    return " ".join(sentences)
