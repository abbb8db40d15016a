"""Rewrites the grounding tags in another trainer's chat as plain words and JSON.

A "ref" is a tagged phrase that names an object. Qwen-VL and InternVL write a ref's words and a box's numbers between
their tags. ms-swift writes the placeholders <ref-object> and <bbox>, and keeps their values in the column `objects`.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nanoground.data.targets import four_numbers
from nanoground.errors import UserError
from nanoground.reading import excerpt
from nanoground.sources.notations import listed_boxes, numbers
from nanoground.sources.turns import is_asked_for

PLACEHOLDER = re.compile("<ref-object>|<bbox>")
_BOX_START = r"<bbox>|<\|box_start\|>|<box>"
_TAG = re.compile(
    r'(?P<quoted_ref>"<ref-object>")'  # a placeholder as a JSON string
    r'|(?P<keyed_box>"bbox(?:_2d)?"\s*:\s*<bbox>)'  # a placeholder in a JSON object, with its key
    r"|(?:<ref-object>|(?:<\|object_ref_start\|>|<ref>)(?P<words>[^<]*)(?:<\|object_ref_end\|>|</ref>))"  # a ref
    rf"(?P<box_follows>(?=\s*(?:{_BOX_START})))?"
    rf"|(?P<box>(?:{_BOX_START})(?P<corners>[-\d\s.,()\[\]]+)(?:<\|box_end\|>|</b?box>)|<bbox>)"
)
# Only such words may stand between a ref and a box that it labels.
_FILLER = re.compile(r"(?:\W|\b(?:is|are|at|in|located|and|image\W?\d+)\b)*", re.IGNORECASE)
# ms-swift's `bbox_type`, and our name for that scale.
_SWIFT_SCALES = {"real": "pixels", "norm1": "unit", "norm_1": "unit", "norm_1000": "thousandths"}
# Before version 3, ms-swift's `objects` was a list with a dict for each object. This maps today's keys to those.
_OLD_SWIFT_KEYS = {"ref": "caption", "bbox": "bbox", "image_id": "image", "bbox_type": "bbox_type"}


class SwiftBox(NamedTuple):
    """The value of one <bbox> placeholder, as the file gives it."""

    corners: Any  # four numbers, or a list of such boxes
    image_id: Any


@dataclass
class Placeholders:
    """The values that one row has for ms-swift's placeholders, and that no placeholder has taken yet."""

    refs: list = field(default_factory=list)
    boxes: list[SwiftBox] = field(default_factory=list)
    scale: str | None = None  # the boxes' scale, if the row states it

    @classmethod
    def from_objects(cls, objects: Any) -> "Placeholders":
        """Reads a row's cell `objects`, in today's layout of ms-swift or in the one before its version 3."""
        if isinstance(objects, list) and all(isinstance(entry, dict) for entry in objects):
            objects = {key: _values_of(old_key, objects) for key, old_key in _OLD_SWIFT_KEYS.items()}
        list_keys = ("ref", "bbox", "image_id")
        if not isinstance(objects, dict) or not all(isinstance(objects.get(key) or [], list) for key in list_keys):
            raise UserError(f'the placeholders need "objects" with lists "bbox" and "ref", not {excerpt(objects)}')
        refs = list(objects.get("ref") or [])
        all_corners = objects.get("bbox") or []
        image_ids = objects.get("image_id") or [0] * len(all_corners)
        if len(image_ids) != len(all_corners):
            raise UserError(f'"objects" has {len(all_corners)} boxes, and an image_id for {len(image_ids)}')
        boxes = [SwiftBox(corners, image_id) for corners, image_id in zip(all_corners, image_ids)]
        return cls(refs, boxes, _stated_scale(objects.get("bbox_type")))

    def take_ref(self) -> str:
        if not self.refs:
            raise UserError('the chat has more placeholders than "objects" has ref')
        return str(self.refs.pop(0))

    def take_boxes(self) -> list[dict]:
        """Returns what the next <bbox> stands for, as dicts with "bbox" and "image_id". One <bbox> may have several."""
        if not self.boxes:
            raise UserError('the chat has more placeholders than "objects" has bbox')
        corners, image_id = self.boxes.pop(0)
        return [{"bbox": four_numbers(box), "image_id": image_id} for box in listed_boxes(corners)]

    def check_all_taken(self) -> None:
        if self.refs or self.boxes:
            raise UserError(f'"objects" has {len(self.refs)} ref and {len(self.boxes)} bbox that no placeholder takes')


def _values_of(key: str, entries: list[dict]) -> list:
    return [entry[key] for entry in entries if key in entry]


def _stated_scale(bbox_type: Any) -> str | None:
    """Returns our name for the scale that ms-swift's `bbox_type` states, once or for each box. None if it is empty."""
    names = bbox_type if isinstance(bbox_type, list) else [bbox_type]
    scales = {_SWIFT_SCALES.get(str(name)) for name in names if name}
    if len(scales) > 1 or None in scales:
        raise UserError(f"bbox_type is real or norm1, the same for all boxes; not {excerpt(bbox_type)}")
    return scales.pop() if scales else None


def rewrite_tags(text: str, placeholders: Placeholders, in_answer: bool) -> tuple[str, set[str]]:
    """Returns the text with each ref as plain words and each box as JSON, and the refs that the text may ask to find.

    The boxes keep their numbers. In an answer, a ref becomes the "label" of the boxes that follow it, until other
    words come between. A ref is asked for unless a box follows it, or it only locates another object, as "the sofa"
    does in "next to the sofa".
    """
    pieces = []
    asked_for = set()
    label = ""
    position = 0
    for tag in _TAG.finditer(text):
        words_before = text[position : tag.start()]
        position = tag.end()
        pieces.append(words_before)
        if not _FILLER.fullmatch(words_before):
            label = ""

        if tag[0] == "<bbox>" and "</bbox>" in text:  # This is the user's own tag, as in a prompt's format.
            pieces.append(tag[0])
        elif tag["box"] or tag["keyed_box"]:
            pieces.append(_boxes_as_json(tag, placeholders, label if in_answer else ""))
        else:
            words = placeholders.take_ref() if tag["words"] is None else tag["words"]
            label = words.strip()
            pieces.append(_ref_as_text(tag, label, in_answer))
            if tag["box_follows"] is None and is_asked_for(tag):
                asked_for.add(label)
    return "".join(pieces) + text[position:], asked_for


def _ref_as_text(tag: re.Match, label: str, in_answer: bool) -> str:
    """Returns what replaces a ref: its words, or nothing where they move into the label of an answer's box."""
    if tag["quoted_ref"]:
        return json.dumps(label, ensure_ascii=False)
    if tag["box_follows"] is None:
        return label
    return "" if in_answer else f"{label} "


def _boxes_as_json(tag: re.Match, placeholders: Placeholders, label: str) -> str:
    """Returns what replaces a box tag: a JSON object for each of its boxes, with `label` if that is not empty."""
    if tag["corners"]:
        values = numbers(tag["corners"])
        starts = range(0, max(len(values), 1), 4)  # A tag with no numbers makes one box too, which is then refused.
        boxes: list[dict] = [{"bbox": four_numbers(values[start : start + 4])} for start in starts]
    else:
        boxes = placeholders.take_boxes()
    if tag["keyed_box"]:  # The text has the object's braces already.
        if len(boxes) > 1:
            raise UserError(f"{tag[0]} has room for one box, not {len(boxes)}; give each box a JSON object of its own")
        return json.dumps(boxes[0]).removeprefix("{").removesuffix("}")
    if label:
        boxes = [{"label": label} | box for box in boxes]
    return " ".join(json.dumps(box, ensure_ascii=False) for box in boxes)
