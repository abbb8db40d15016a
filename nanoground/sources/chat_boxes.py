"""The boxes in another trainer's chat, from its notation and its scale into ours."""

import argparse
import json
import re
from functools import cache
from typing import Any

from nanoground.data import phrasings, targets
from nanoground.data.box_formats import is_fractions, json_objects, rewrite_objects
from nanoground.data.chats import REASONING, image_paths, text_of, text_part
from nanoground.data.examples import Tally, has_hint
from nanoground.data.targets import WrongScale, four_numbers, has_area, to_number
from nanoground.errors import UserError
from nanoground.reading import excerpt
from nanoground.sources.frames import Frame, frame_of, stated_size
from nanoground.sources.notations import BARE_BOX, FOUR, Y_FIRST, as_box, as_json, numbers, refuse_coordinates
from nanoground.sources.tables import parsed
from nanoground.sources.turns import is_asked_for

SCALES = ("unit", "pixels", "thousandths", "padded", "none")

_BOX_KEY = re.compile(r"""["']bbox(?:_2d)?["']\s*:""")
_ONLY_A_POINT = re.compile(r"[\w.]*[\[({][\W\dxy]*")  # as in click(x=200, y=300)
_FENCE = re.compile(r"```[A-Za-z]*")
_DESCRIBES = re.compile(r"\bdescribes:\s*(.+?)\.?\s*$|\bthe category '([^']+)'", re.MULTILINE)  # VLM-R1, Visual-RFT
_AS_LLAVA = re.compile(r"the region this sentence describes:|short description for this region:")
_FILLER = re.compile(r"(?:\W|\b(?:is|are|at|in|located|and|image\W?\d+)\b)*", re.IGNORECASE)  # from a ref to its box
_HINT_AFTER = 2  # the one of our hints that leaves room for reasoning and tags
_OWN_FORMAT = re.compile(r"bbox_2d|\bx_?(?:1|min)\s*,\s*y_?(?:1|min)\b|\b0(?: to |[-–]|, ?)1000\b")
_SWIFT_SCALES = {"real": "pixels", "norm1": "unit", "norm_1": "unit", "norm_1000": "thousandths"}
_SWIFT_LISTS = ("ref", "bbox", "image_id")
_BOX_TAG = r"<bbox>|<\|box_start\|>|<box>"
_TAG = re.compile(
    r'(?P<value>"<ref-object>")|(?P<key>"bbox(?:_2d)?"\s*:\s*<bbox>)'  # ms-swift's placeholders inside JSON
    r"|(?:<ref-object>|(?:<\|object_ref_start\|>|<ref>)(?P<ref>[^<]*)(?:<\|object_ref_end\|>|</ref>))"
    rf"(?P<boxed>(?=\s*(?:{_BOX_TAG})))?"
    rf"|(?P<box>(?:{_BOX_TAG})(?P<corners>[-\d\s.,()\[\]]+)(?:<\|box_end\|>|</b?box>)|<bbox>)"
)


class BoxReader:
    """Converts the texts of one row, in their order."""

    def __init__(self, args: argparse.Namespace, record: dict, where: str, tally: Tally) -> None:
        self.record, self.where, self.tally = record, where, tally
        self.scale, self.box_frame, self.frame_of = args.boxes_in, args.box_frame, cache(self._frame_of)
        self.images: list[str] = []  # those that the chat has shown so far
        self.stated: tuple[float, float] = 0, 0  # the size that the row gives its only image
        self.refs: list = []  # what ms-swift's placeholders stand for
        self.boxes: list[tuple[Any, Any]] = []  # corners, and the image's number
        self.asked: set[str] = set()  # what the question since the last answer asks for
        self.may_be_padded = False

    def convert(self, messages: list[dict]) -> None:
        if len(image_paths(messages)) == 1:
            self.stated = stated_size(self.record.get("width"), self.record.get("height"))
        if self.record.get("objects") and re.search("<ref-object>|<bbox>", "".join(map(text_of, messages))):
            self._take_objects(parsed(self.record.pop("objects")))
        self.may_be_padded = self.scale is None and bool(_AS_LLAVA.search("".join(map(text_of, messages))))
        caption, one_turn = str(self.record.get("normal_caption") or ""), len(messages) <= 3
        for index, message in enumerate(messages):
            self.images += image_paths([message])
            if message["role"] == "user" and self.images:
                for part in (part for part in message["content"] if part["type"] == "text"):
                    part["text"] = self._question(part["text"])
                if caption and (one_turn or caption.casefold() in text_of(message).casefold()):
                    self.asked = {caption}
            elif message["role"] == "assistant" and self.images and not image_paths([message]):
                if isinstance(reasoning := message.get(REASONING), str):
                    message[REASONING] = self._prose(self._untagged(reasoning))
                message["content"] = [text_part(self._answer(text_of(message), messages[:index]))]
                self.asked = set()
        if self.refs or self.boxes:
            raise UserError(f'"objects" has {len(self.refs)} ref and {len(self.boxes)} bbox that no placeholder takes')

    def _frame_of(self, path: str, in_pixels: bool) -> Frame:
        return frame_of(path, self.stated if in_pixels else (0, 0), self.box_frame, "chats", self.where, self.tally)

    def _take_objects(self, objects: Any) -> None:
        """ms-swift's column, which may state the scale."""
        if isinstance(objects, list) and all(isinstance(one, dict) for one in objects):  # as before its version 3
            columns = {"ref": "caption", "bbox": "bbox", "image_id": "image", "bbox_type": "bbox_type"}
            objects = {key: [one[name] for one in objects if name in one] for key, name in columns.items()}
        if not isinstance(objects, dict) or not all(isinstance(objects.get(key) or [], list) for key in _SWIFT_LISTS):
            raise UserError(f'the placeholders need "objects" with lists "bbox" and "ref", not {excerpt(objects)}')
        refs, boxes, places = (objects.get(key) or [] for key in _SWIFT_LISTS)
        if places and len(places) != len(boxes):
            raise UserError(f'"objects" has {len(boxes)} boxes, and an image_id for {len(places)}')
        self.refs, self.boxes = list(refs), list(zip(boxes, places or [0] * len(boxes)))
        if kind := objects.get("bbox_type"):
            scales = {_SWIFT_SCALES.get(str(one)) for one in (kind if isinstance(kind, list) else [kind]) if one}
            if len(scales) > 1 or None in scales:
                raise UserError(f"bbox_type is real or norm1, the same for all boxes; not {excerpt(kind)}")
            self.scale = scales.pop() if scales else self.scale

    def _question(self, text: str) -> str:
        text = self._prose(self._untagged(text, in_question=True))
        if found := _DESCRIBES.search(text):
            self.asked = {found[1] or found[2]}
        return text

    def _prose(self, text: str) -> str:
        """With each box converted where it stands. Four numbers with no area are no box: they may show a format."""
        pieces, done = [], 0
        for item, start, end in json_objects(text):
            if (box := as_box(item)) and has_area(four_numbers(box.get("bbox") or box[Y_FIRST])):
                pieces += [self._unmarked(text[done:start]), json.dumps(self._item(box), ensure_ascii=False)]
                done = end
        return "".join(pieces) + self._unmarked(text[done:])

    def _unmarked(self, text: str) -> str:
        refuse_coordinates(text, unmarked_too=False)
        bare = BARE_BOX if self.scale else FOUR  # with no scale given, two points may be geometry's
        boxes = {found: numbers(found) for found in bare.findall(text) if has_area(numbers(found))}
        refuse_coordinates(bare.sub(lambda found: "" if found[0] in boxes else found[0], text), bool(self.scale))
        converted = {found: json.dumps(self._item({"bbox": corners})) for found, corners in boxes.items()}
        return bare.sub(lambda found: converted.get(found[0], found[0]), text)

    def _answer(self, text: str, earlier: list[dict]) -> str:
        """With its boxes as our array. Reasoning and an answer tag stay around it."""
        if (tag := targets.closing_tag(text)) and tag not in ("think", "ref", "box", "bbox", "point", "points"):
            before, opening, rest = text.rpartition(f"<{tag}>")
            before, body, after = before + opening, rest.rpartition("</")[0], f"</{tag}>"
        else:
            (before, body), after = targets.split_reasoning(text), ""
        before, body = self._prose(self._untagged(before)), self._untagged(body, in_answer=True)
        if (items := self._items(body)) is None:
            return before + self._prose(body) + after

        boxes = [self._item(item) for item in items]
        if not all("label" in box for box in boxes):
            labels = {str(box["label"]) for box in boxes if "label" in box}
            if len(self.asked) > 1 or not labels <= self.asked:
                raise UserError("a box has no label or ref of its own, and there are several: its label is not known")
            if not self.asked:
                self.tally.assume("chats", 'a box without a label is called "object"', self.where)
        if len(self.images) > 1 and not all("image_id" in box for box in boxes):
            self.tally.assume("chats", "a box that names none of several images matches in any of them", self.where)
        self._hint(earlier)
        boxes = [{"label": min(self.asked, default="object")} | box for box in boxes]
        return before.lstrip() + json.dumps(boxes, ensure_ascii=False) + after

    def _hint(self, earlier: list[dict]) -> None:
        """A prompt's own description of a box format cannot be cut out with certainty, so ours gets the last word."""
        prompt = " ".join(text_of(message) for message in earlier if message["role"] != "assistant")
        if _OWN_FORMAT.search(prompt) and not has_hint(prompt):
            hint = phrasings.format_hint(_HINT_AFTER, len(self.images) > 1)
            earlier[-1]["content"].append(text_part(f"\n{hint}"))
            self.tally.fix("chats", "prompt that describes its own box format; ours was added after it", self.where)

    def _items(self, body: str) -> list[dict] | None:
        """The boxes of an answer, as objects; None if it is not a list of boxes."""
        body = _FENCE.sub("", body).strip()
        if (bare := BARE_BOX.findall(body)) and not re.search(r"[\w{]", BARE_BOX.sub("", body)):
            return [{"bbox": numbers(one)} for one in bare]
        value: Any = parsed(body)
        if isinstance(value, list) and all(boxes := [as_box(one) for one in ([value] if as_box(value) else value)]):
            return list(filter(None, boxes))

        items = [box for item, _, _ in json_objects(body) if (box := as_box(item))]
        prose = rewrite_objects(body, lambda item, source: "" if as_box(item) else source)
        if _BOX_KEY.search(prose):
            raise UserError(f"the answer's boxes are not a valid JSON list of objects: {excerpt(body)}")
        if items or _ONLY_A_POINT.fullmatch(prose):
            refuse_coordinates(prose, unmarked_too=True)
        if items and re.search(r"\w", prose):
            self.tally.skip("chats", "words around an answer's boxes", f"{excerpt(prose.strip())}: {self.where}")
        return items or None

    def _item(self, item: dict) -> dict:
        scale, images = self.scale, self.images
        if Y_FIRST in item:
            y1, x1, y2, x2 = four_numbers(item.pop(Y_FIRST))
            scale, item["bbox"] = "thousandths", [x1, y1, x2, y2]
        refuse_coordinates(json.dumps(item | {"bbox": None, "label": None}), unmarked_too=True)
        if "image_id" in item:
            if (number := to_number(item.pop("image_id"))) not in range(len(images)):
                raise UserError(f"image_id is {number:g}, but there are {len(images)} image(s), counted from 0")
            images = [images[int(number)]]
            item |= {"image_id": int(number)} if len(self.images) > 1 else {}
        return item | {"bbox": list(self._in_unit(four_numbers(item["bbox"]), scale, images))}

    def _in_unit(self, corners: list[float], scale: str | None, images: list[str]) -> tuple[float, ...]:
        in_pixels, steps = scale == "pixels", 1000 if scale == "thousandths" else 1
        frames = {self.frame_of(image, in_pixels) for image in images}
        frames = frames if in_pixels else {Frame(steps, steps, frame.orientation) for frame in frames}
        if len(frames) > 1:
            raise UserError(f"the box {corners} has no image_id, and the images differ in size or rotation")
        frame = frames.pop()
        if scale == "padded" or (scale is None and self.may_be_padded):
            width, height, _ = self.frame_of(images[0], False)
            if scale == "padded":  # 0-1 of the square that has the photo in its middle
                corners = [0.5 + (v - 0.5) * max(width, height) / (width, height)[i % 2] for i, v in enumerate(corners)]
            elif width != height and not targets.is_far_outside(corners):
                raise WrongScale(
                    "it asks as LLaVA-1.5 does, whose boxes are in 0-1 of the photo padded to a square. "
                    "Give --boxes_in padded for those, or --boxes_in unit if they are in 0-1 of the photo itself"
                )

        if scale in ("pixels", "thousandths") and is_fractions(corners):
            raise WrongScale(f"the box {corners} is in 0-1, not in {scale}; see --boxes_in")
        if targets.is_far_outside(frame.in_unit(corners)):
            if scale is None:
                raise WrongScale(f"the box {corners} is outside 0-1; give --boxes_in pixels, thousandths or none")
            size = f"{frame.width:g}×{frame.height:g}"
            raise WrongScale(f"the box {corners} lies far outside {size}; is --boxes_in {scale} right?")
        if not has_area(corners) or not has_area(bbox := frame.target(corners, "chats", self.where, self.tally)):
            raise UserError(f"the box {corners} has no area: it must be [x1, y1, x2, y2] with x2 > x1 and y2 > y1")
        return bbox

    def _untagged(self, text: str, in_question: bool = False, in_answer: bool = False) -> str:
        """With ms-swift's placeholders, the tags of Qwen-VL and InternVL and other notations as words and JSON."""
        label, done = "", 0  # a ref labels the boxes that follow it, until other words come between

        def take(values: list, name: str) -> Any:
            if not values:
                raise UserError(f'the chat has more placeholders than "objects" has {name}')
            return values.pop(0)

        def replace(tag: re.Match) -> str:
            nonlocal label, done
            label, done = label if _FILLER.fullmatch(text, done, tag.start()) else "", tag.end()
            if tag[0] == "<bbox>" and "</bbox>" in text:  # a tag of the user's own, as in a prompt's format
                return tag[0]
            if not tag["key"] and not tag["box"]:
                label = str(take(self.refs, "ref") if tag["ref"] is None else tag["ref"]).strip()
                if in_question and tag["boxed"] is None and is_asked_for(tag):
                    self.asked.add(label)
                if tag["value"]:
                    return json.dumps(label, ensure_ascii=False)
                return label if tag["boxed"] is None else "" if in_answer else f"{label} "
            if tag["corners"]:
                values = numbers(tag["corners"])
                items = [{"bbox": four_numbers(values[i : i + 4])} for i in range(0, max(len(values), 1), 4)]
            else:
                corners, image_id = take(self.boxes, "bbox")
                items = [{"bbox": four_numbers(corners), "image_id": image_id}]
            if tag["key"]:
                return json.dumps(items[0])[1:-1]
            own = {"label": label} if in_answer and label else {}
            return " ".join(json.dumps(own | item, ensure_ascii=False) for item in items)

        return as_json(_TAG.sub(replace, text), in_answer)
