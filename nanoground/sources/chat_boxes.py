"""The boxes in another trainer's chat, from its notation and its scale into ours."""

import argparse
import json
import re
from contextlib import suppress
from functools import cache
from typing import Any

from nanoground.data import targets
from nanoground.data.box_formats import is_fractions, json_objects, rewrite_objects
from nanoground.data.chats import REASONING, image_paths, text_of, text_part
from nanoground.data.examples import Tally
from nanoground.data.targets import WrongScale, four_numbers, has_area, to_number
from nanoground.errors import UserError
from nanoground.files import excerpt
from nanoground.sources.frames import Frame, frame_of, unstated_frame
from nanoground.sources.tables import parsed

SCALES = ("unit", "pixels", "thousandths", "padded")

_KEYS = ("bbox", "bbox_2d")
_KEY = re.compile(r"""["']bbox(?:_2d)?["']\s*:""")
_NUMBER = r"-?\d+(?:\.\d+)?"
_FOUR = re.compile(rf"[\[(]\s*{_NUMBER}(?:\s*,\s*{_NUMBER}){{3}}\s*[\])]")
_CORNERS = re.compile(r"\s*,\s*".join([rf"\(\s*{_NUMBER}\s*,\s*{_NUMBER}\s*\)"] * 2))
_BARE = re.compile(f"{_FOUR.pattern}|{_CORNERS.pattern}")
_FENCE = re.compile(r"```[A-Za-z]*")
_DESCRIBES = re.compile(r"\bdescribes:\s*(.+?)\.?\s*$", re.MULTILINE)  # how LLaVA and VLM-R1 ask
_OWN_FORMAT = re.compile(r"bbox_2d|\bx_?(?:1|min)\s*,\s*y_?(?:1|min)\b")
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
        self.label = self.caption = str(record.get("normal_caption") or "")  # for a box that has none
        self.images: list[str] = []  # those that the chat has shown so far
        self.stated: tuple[float, float] | None = None  # the size that the row gives its only image
        self.refs: list = []  # what ms-swift's placeholders stand for
        self.boxes: list[tuple[Any, Any]] = []  # corners, and the image's number
        self.describes_format = self.asks_as_llava = False
        self.named: set[str] = set()  # the refs since the last answer that have no box

    def convert(self, messages: list[dict]) -> None:
        if len(image_paths(messages)) == 1:
            with suppress(UserError):
                self.stated = to_number(self.record.get("width")), to_number(self.record.get("height"))
        if self.record.get("objects") and re.search("<ref-object>|<bbox>", "".join(map(text_of, messages))):
            self._take_objects(parsed(self.record.pop("objects")))
        for message in messages:
            self.images += image_paths([message])
            if message["role"] == "assistant" and not image_paths([message]):
                if reasoning := message.get(REASONING):
                    message[REASONING] = self._reasoning(reasoning)
                message["content"] = [text_part(self._answer(text_of(message)))]
                continue
            for part in message["content"]:
                if part["type"] == "text" and message["role"] != "system":
                    part["text"] = self._question(part["text"])
            self.describes_format |= bool(_OWN_FORMAT.search(text_of(message)))
        if self.refs or self.boxes:
            raise UserError(f'"objects" has {len(self.refs)} ref and {len(self.boxes)} bbox that no placeholder takes')

    def _frame_of(self, path: str, in_pixels: bool) -> Frame:
        if self.stated and in_pixels:
            return frame_of(path, self.stated, self.box_frame, "chats", self.where, self.tally)
        return unstated_frame(path, self.box_frame, "chats", self.where, self.tally)

    def _take_objects(self, objects: Any) -> None:
        """ms-swift's column, which may state the scale."""
        if isinstance(objects, list) and all(isinstance(one, dict) for one in objects):  # as before its version 3
            if len(kinds := {str(one.get("bbox_type") or "") for one in objects}) > 1:
                raise UserError(f'"objects" mixes the bbox_type {" and ".join(sorted(kinds))}')
            columns = {"ref": "caption", "bbox": "bbox", "image_id": "image"}
            objects = {key: [one[name] for one in objects if name in one] for key, name in columns.items()}
            objects["bbox_type"] = "".join(kinds)
        if not isinstance(objects, dict) or not all(isinstance(objects.get(key) or [], list) for key in _SWIFT_LISTS):
            raise UserError(
                f'<bbox> and <ref-object> need "objects" with lists "bbox" and "ref", not {excerpt(objects)}'
            )
        refs, boxes, numbers = (objects.get(key) or [] for key in _SWIFT_LISTS)
        if numbers and len(numbers) != len(boxes):
            raise UserError(f'"objects" has {len(boxes)} boxes, and an image_id for {len(numbers)}')
        self.refs, self.boxes = list(refs), list(zip(boxes, numbers or [0] * len(boxes)))
        if kind := objects.get("bbox_type"):
            if str(kind) not in _SWIFT_SCALES:
                raise UserError(f"bbox_type is real or norm1, not {excerpt(kind)}")
            self.scale = _SWIFT_SCALES[kind]

    def _question(self, text: str) -> str:
        if not self.caption and (found := _DESCRIBES.search(text)):
            self.label, self.asks_as_llava = found[1], True
        return self._reasoning(text)

    def _reasoning(self, text: str) -> str:
        return self._prose(self._untagged(text, in_answer=False))

    def _prose(self, text: str) -> str:
        """With each box that is marked as one converted where it stands."""
        if not self.images:
            return text

        def convert(item: dict, source: str) -> str:
            corners = next((item[key] for key in _KEYS if key in item), None)
            is_box = _is_bare(corners) and has_area(four_numbers(corners))  # or else it shows the answer's format
            return json.dumps(self._item(item), ensure_ascii=False) if is_box else source

        if _FOUR.search(rewrite_objects(text, lambda item, source: "" if _has_box(item) else source)):
            self._assume("four numbers in a text are not marked as a box, so they stay as they are")
        return rewrite_objects(text, convert)

    def _answer(self, text: str) -> str:
        """With its boxes as our array. Reasoning and an answer tag stay around it."""
        if (tag := targets.closing_tag(text)) and tag not in ("think", "ref", "box", "bbox"):
            before, opening, rest = text.rpartition(f"<{tag}>")
            before, body, after = before + opening, rest.rpartition("</")[0], f"</{tag}>"
        else:
            (before, body), after = targets.split_reasoning(text), ""
        before, body = self._reasoning(before), self._untagged(body, in_answer=True)
        if not self.images or (items := self._items(body)) is None:
            return before + self._prose(body) + after

        boxes = []
        for item in map(self._item, items):
            label = item.pop("label", self.label)
            if label == "":
                self._assume('a box without a label is called "object"')
            if len(self.images) > 1 and "image_id" not in item:
                self._assume("a box that names none of several images matches in any of them")
            boxes.append({"label": "object" if label == "" else label} | item)
        if self.describes_format:
            self._assume("a prompt describes a box format in its own words, which must fit our array in 0-1")
        if not self.caption:
            self.label = ""
        self.named.clear()
        return before.lstrip() + json.dumps(boxes, ensure_ascii=False) + after

    def _items(self, body: str) -> list[dict] | None:
        """The boxes of an answer, as objects; None if it is not about boxes."""
        body = _FENCE.sub("", body).strip()
        if (bare := _BARE.findall(body)) and not re.search(r"[\w{]", _BARE.sub("", body)):
            return [{"bbox": [float(value) for value in re.findall(_NUMBER, one)]} for one in bare]
        value: Any = parsed(body)
        value = [value] if isinstance(value, dict) or _is_bare(value) else value
        if isinstance(value, list) and all(_is_bare(item) or _has_box(item) for item in value):
            return [item if isinstance(item, dict) else {"bbox": item} for item in value]

        items = [item for item, _, _ in json_objects(body) if _has_box(item)]
        prose = rewrite_objects(body, lambda item, source: "" if _has_box(item) else source)
        if _KEY.search(prose) or (items and _FOUR.search(prose)):
            raise UserError(f"the answer's boxes are not a valid JSON list of objects: {excerpt(body)}")
        if items and re.search(r"\w", prose):
            self.tally.skip("chats", "words around an answer's boxes", f"{excerpt(prose.strip())}: {self.where}")
        return items or None

    def _item(self, item: dict) -> dict:
        item = {"bbox" if key in _KEYS else key: value for key, value in item.items() if value is not None}
        images = self.images
        if "image_id" in item:
            if (number := to_number(item.pop("image_id"))) not in range(len(images)):
                raise UserError(f"image_id is {number:g}, but there are {len(images)} image(s), counted from 0")
            images = [images[int(number)]]
            item |= {"image_id": int(number)} if len(self.images) > 1 else {}
        return item | {"bbox": list(self._in_unit(four_numbers(item["bbox"]), images))}

    def _in_unit(self, corners: list[float], images: list[str]) -> tuple[float, ...]:
        in_pixels, steps = self.scale == "pixels", 1000 if self.scale == "thousandths" else 1
        frames = {self.frame_of(image, in_pixels) for image in images}
        frames = frames if in_pixels else {Frame(steps, steps, frame.orientation) for frame in frames}
        if len(frames) > 1:
            raise UserError(f"the box {corners} has no image_id, and the images differ in size or rotation")
        frame = frames.pop()
        bbox = [value / (frame.height if i % 2 else frame.width) for i, value in enumerate(corners)]
        if self.scale == "padded" or (self.scale is None and self.asks_as_llava):
            width, height, *_ = self.frame_of(images[0], False)
            if self.scale == "padded":  # 0-1 of the square that has the photo in its middle
                bbox = [0.5 + (v - 0.5) * max(width, height) / (width, height)[i % 2] for i, v in enumerate(bbox)]
            elif width != height and not targets.is_far_outside(bbox):
                self._assume("boxes are in 0-1 of the photo; those of LLaVA-1.5's own data need --boxes_in padded")

        if self.scale in ("pixels", "thousandths") and is_fractions(corners):
            raise WrongScale(f"the box {corners} is in 0-1, not in {self.scale}; see --boxes_in")
        if targets.is_far_outside(bbox):
            if self.scale is None:
                raise WrongScale(f"the box {corners} is outside 0-1; give --boxes_in pixels or --boxes_in thousandths")
            size = f"{frame.width:g}×{frame.height:g}{frame.doubt}"
            raise WrongScale(f"the box {corners} lies far outside {size}; is --boxes_in {self.scale} right?")
        if not has_area(upright := targets.clip(frame.upright(bbox))):
            raise UserError(f"the box {corners} has no area: it must be [x1, y1, x2, y2] with x2 > x1 and y2 > y1")
        if min(bbox) < 0 or max(bbox) > 1:
            self.tally.fix("chats", "box clipped to the photo", self.where)
        return upright

    def _untagged(self, text: str, in_answer: bool) -> str:
        """With ms-swift's placeholders and the tags of Qwen-VL and InternVL as words and JSON objects."""

        def take(values: list, name: str) -> Any:
            if not values:
                raise UserError(f'the chat has more placeholders than "objects" has {name}')
            return values.pop(0)

        def replace(tag: re.Match) -> str:
            if tag[0] == "<bbox>" and "</bbox>" in text:  # a tag of the user's own, as in a prompt's format
                return tag[0]
            if not tag["key"] and not tag["box"]:
                self.label = str(take(self.refs, "ref") if tag["ref"] is None else tag["ref"]).strip()
                self.named |= {self.label} if tag["boxed"] is None else set()
                if tag["value"]:
                    return json.dumps(self.label, ensure_ascii=False)
                return self.label if tag["boxed"] is None else "" if in_answer else f"{self.label} "
            if tag["corners"]:
                values = [float(value) for value in re.findall(_NUMBER, tag["corners"])]
                items = [{"bbox": four_numbers(values[i : i + 4])} for i in range(0, max(len(values), 1), 4)]
            else:
                corners, image_id = take(self.boxes, "bbox")
                items = [{"bbox": four_numbers(corners), "image_id": image_id}]
            if tag["key"]:
                return json.dumps(items[0])[1:-1]
            label = {"label": self.label} if in_answer and self.label else {}
            return " ".join(json.dumps(label | item, ensure_ascii=False) for item in items)

        tags = list(_TAG.finditer(text)) if in_answer and self.images else []
        if tags and tags[0]["box"] and (len(self.named) > 1 or not all(tag["box"] for tag in tags)):
            raise UserError("a box does not follow a ref of its own, and there are several: its label is not known")
        return _TAG.sub(replace, text) if self.images else text

    def _assume(self, reason: str) -> None:
        self.tally.assume("chats", reason, self.where)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) or (isinstance(value, str) and bool(re.fullmatch(_NUMBER, value.strip())))


def _is_bare(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 4 and all(map(_is_number, value))


def _has_box(item: Any) -> bool:
    return isinstance(item, dict) and any(item.get(key) is not None for key in _KEYS)
