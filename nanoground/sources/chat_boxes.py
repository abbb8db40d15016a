"""Converts the boxes in another trainer's chat from its notation and its scale to ours."""

import argparse
import json
import re
from functools import cache

from nanoground.data import phrasings, targets
from nanoground.data.box_formats import json_objects, rewrite_objects
from nanoground.data.chats import REASONING, image_paths, text_of, text_part
from nanoground.data.examples import Tally, has_hint
from nanoground.data.targets import WrongScale, four_numbers, has_area, is_far_outside, to_number
from nanoground.errors import UserError
from nanoground.reading import excerpt
from nanoground.sources import box_scales
from nanoground.sources.chat_tags import PLACEHOLDER, Placeholders, rewrite_tags
from nanoground.sources.frames import Frame, frame_of, stated_size
from nanoground.sources.notations import BARE_BOX, BRACKETED_BOX, Y_FIRST, as_box, as_json, numbers, refuse_coordinates
from nanoground.sources.tables import parsed

_BOX_KEY = re.compile(r"""["']bbox(?:_2d)?["']\s*:""")
_ONLY_A_POINT = re.compile(r"[\w.]*[\[({][\W\dxy]*")  # as in click(x=200, y=300)
_CODE_FENCE = re.compile(r"```[A-Za-z]*")
# This finds the wanted object in the questions of VLM-R1 and of Visual-RFT.
_DESCRIBED_OBJECT = re.compile(r"\bdescribes:\s*(.+?)\.?\s*$|\bthe category '([^']+)'", re.MULTILINE)
_LLAVA_QUESTION = re.compile(r"the region this sentence describes:|short description for this region:")
_DESCRIBES_A_FORMAT = re.compile(r"bbox_2d|\bx_?(?:1|min)\s*,\s*y_?(?:1|min)\b|\b0(?: to |[-–]|, ?)1000\b")
_LENIENT_HINT = 2  # Of our format hints, this one leaves room for reasoning and tags.
_NOT_ANSWER_TAGS = ("think", "ref", "box", "bbox", "point", "points")


class BoxReader:
    """Converts the boxes in one row's messages, from the first message to the last."""

    def __init__(self, messages: list[dict], record: dict, args: argparse.Namespace, where: str, tally: Tally) -> None:
        """Prepares to convert `messages`. `record` has the row's other cells, and loses `objects` if that is used."""
        self.messages = messages
        self.box_frame = args.box_frame
        self.where = where
        self.tally = tally
        self.frame_of = cache(self._frame_of)
        self.caption = str(record.get("normal_caption") or "")  # VLM-R1 keeps the wanted object's name there.
        self.stated_size: tuple[float, float] = (0, 0)
        if len(image_paths(messages)) == 1:
            self.stated_size = stated_size(record.get("width"), record.get("height"))

        all_text = "".join(map(text_of, messages))
        self.placeholders = Placeholders()
        if record.get("objects") and PLACEHOLDER.search(all_text):
            self.placeholders = Placeholders.from_objects(parsed(record.pop("objects")))
        self.scale = self.placeholders.scale or args.boxes_in
        self.asks_like_llava = bool(_LLAVA_QUESTION.search(all_text))

        # These two change as `convert` goes through the chat.
        self.images: list[str] = []  # the images that the chat has shown so far
        self.asked_for: set[str] = set()  # the objects that the current question asks for

    def convert(self) -> None:
        """Rewrites the messages in place, with every box as JSON in 0-1. Text before the first image stays as it is."""
        for index, message in enumerate(self.messages):
            message_images = image_paths([message])
            self.images += message_images
            if not self.images:
                continue
            if message["role"] == "user":
                self._convert_question(message)
            elif message["role"] == "assistant" and not message_images:
                if isinstance(message.get(REASONING), str):
                    message[REASONING] = self._convert_prose(self._untagged(message[REASONING]))
                message["content"] = [text_part(self._convert_answer(text_of(message), self.messages[:index]))]
                self.asked_for = set()
        self.placeholders.check_all_taken()

    def _convert_question(self, message: dict) -> None:
        """Converts the boxes in a user's message, and notes in `asked_for` which objects it asks for."""
        for part in message["content"]:
            if part["type"] != "text":
                continue
            text, refs = rewrite_tags(part["text"], self.placeholders, in_answer=False)
            part["text"] = self._convert_prose(as_json(text, in_answer=False))
            self.asked_for |= refs
            if match := _DESCRIBED_OBJECT.search(part["text"]):
                self.asked_for = {match[1] or match[2]}
        has_one_turn = len(self.messages) <= 3  # a system message, a question and an answer
        if self.caption and (has_one_turn or self.caption.casefold() in text_of(message).casefold()):
            self.asked_for = {self.caption}

    def _untagged(self, text: str, in_answer: bool = False) -> str:
        """Returns an assistant's text with tagged phrases as plain words, and boxes as JSON in their old scale."""
        text, _ = rewrite_tags(text, self.placeholders, in_answer)
        return as_json(text, in_answer)

    def _convert_prose(self, text: str) -> str:
        """Returns the text with each box, be it a JSON object or bare numbers, replaced by a JSON object in 0-1.

        Four numbers with no area are no box: they may only show a format, as [0, 0, 0, 0] does.
        """
        pieces = []
        position = 0
        for item, start, end in json_objects(text):
            box = as_box(item)
            if box and has_area(four_numbers(box.get("bbox") or box[Y_FIRST])):
                pieces.append(self._convert_bare_boxes(text[position:start]))
                pieces.append(json.dumps(self._convert_box(box), ensure_ascii=False))
                position = end
        pieces.append(self._convert_bare_boxes(text[position:]))
        return "".join(pieces)

    def _convert_bare_boxes(self, text: str) -> str:
        """Returns the text with each bare box, such as [1, 2, 3, 4], as a JSON object in 0-1.

        Other coordinates, such as a point, raise UserError.
        """
        refuse_coordinates(text, unmarked_too=False)
        # Where no scale is given, two points such as (1, 2), (3, 4) may belong to a geometry problem.
        pattern = BARE_BOX if self.scale else BRACKETED_BOX
        spellings = [spelling for spelling in pattern.findall(text) if has_area(numbers(spelling))]
        without_boxes = pattern.sub(lambda match: "" if match[0] in spellings else match[0], text)
        refuse_coordinates(without_boxes, unmarked_too=bool(self.scale))
        converted = {
            spelling: json.dumps(self._convert_box({"bbox": numbers(spelling)}))
            for spelling in dict.fromkeys(spellings)
        }
        return pattern.sub(lambda match: converted.get(match[0], match[0]), text)

    def _convert_answer(self, text: str, earlier_messages: list[dict]) -> str:
        """Returns an answer with its boxes as our JSON array in 0-1. Reasoning and an answer tag stay around the array.

        An answer in prose stays prose. For an answer of boxes, our format hint may be added to `earlier_messages`.
        """
        before, body, after = _split_answer(text)
        before = self._convert_prose(self._untagged(before))
        body = self._untagged(body, in_answer=True)
        items = self._answer_boxes(body)
        if items is None:
            return before + self._convert_prose(body) + after

        boxes = self._labelled([self._convert_box(item) for item in items])
        if len(self.images) > 1 and not all("image_id" in box for box in boxes):
            self.tally.assume("chats", "a box that names none of several images matches in any of them", self.where)
        self._overrule_format(earlier_messages)
        return before.lstrip() + json.dumps(boxes, ensure_ascii=False) + after

    def _labelled(self, boxes: list[dict]) -> list[dict]:
        """Returns the boxes with "label" as their first key.

        A box without a label takes the object that the question asks for, or else "object". Raises UserError if
        several labels could be meant.
        """
        if not all("label" in box for box in boxes):
            labels = {str(box["label"]) for box in boxes if "label" in box}
            if len(self.asked_for) > 1 or not labels <= self.asked_for:
                raise UserError("a box has no label or ref of its own, and there are several: its label is not known")
            if not self.asked_for:
                self.tally.assume("chats", 'a box without a label is called "object"', self.where)
        default_label = next(iter(self.asked_for), "object")
        return [{"label": default_label} | box for box in boxes]

    def _overrule_format(self, earlier_messages: list[dict]) -> None:
        """Appends our format hint to the last question, if the prompt describes its own box format and lacks our hint.

        The prompt's description cannot be cut out safely, so ours comes after it.
        """
        prompt = " ".join(text_of(message) for message in earlier_messages if message["role"] != "assistant")
        if _DESCRIBES_A_FORMAT.search(prompt) and not has_hint(prompt):
            hint = phrasings.format_hint(_LENIENT_HINT, len(self.images) > 1)
            earlier_messages[-1]["content"].append(text_part(f"\n{hint}"))
            self.tally.fix("chats", "prompt that describes its own box format; ours was added after it", self.where)

    def _answer_boxes(self, body: str) -> list[dict] | None:
        """Returns the boxes that make up an answer, as dicts in the file's scale, or None if the answer is prose.

        Words around boxes in JSON are dropped, and counted.
        """
        body = _CODE_FENCE.sub("", body).strip()
        bare_boxes = BARE_BOX.findall(body)
        if bare_boxes and not re.search(r"[\w{]", BARE_BOX.sub("", body)):
            return [{"bbox": numbers(spelling)} for spelling in bare_boxes]

        value = parsed(body)
        if isinstance(value, list):
            items = [value] if as_box(value) else value
            boxes = _boxes_among(items)
            if len(boxes) == len(items):
                return boxes

        boxes = _boxes_among([item for item, _, _ in json_objects(body)])
        prose = rewrite_objects(body, lambda item, spelling: "" if as_box(item) else spelling)
        if _BOX_KEY.search(prose):
            raise UserError(f"the answer's boxes are not a valid JSON list of objects: {excerpt(body)}")
        if boxes or _ONLY_A_POINT.fullmatch(prose):
            refuse_coordinates(prose, unmarked_too=True)
        if boxes and re.search(r"\w", prose):
            self.tally.skip("chats", "words around an answer's boxes", f"{excerpt(prose.strip())}: {self.where}")
        return boxes or None

    def _convert_box(self, box: dict) -> dict:
        """Returns a box's dict with "bbox" in 0-1, and with "image_id" only if the chat has several images."""
        scale = self.scale
        if Y_FIRST in box:
            y1, x1, y2, x2 = four_numbers(box.pop(Y_FIRST))
            box["bbox"] = [x1, y1, x2, y2]
            scale = "thousandths"
        other_keys = box | {"bbox": None, "label": None}
        refuse_coordinates(json.dumps(other_keys), unmarked_too=True)

        possible_images = self.images
        if "image_id" in box:
            image_id = to_number(box.pop("image_id"))
            if image_id not in range(len(self.images)):
                raise UserError(f"image_id is {image_id:g}, but there are {len(self.images)} image(s), counted from 0")
            possible_images = [self.images[int(image_id)]]
            if len(self.images) > 1:
                box["image_id"] = int(image_id)
        bbox = self._in_unit(four_numbers(box["bbox"]), scale, possible_images)
        return box | {"bbox": list(bbox)}

    def _in_unit(self, corners: list[float], scale: str | None, possible_images: list[str]) -> tuple[float, ...]:
        """Converts corners from `scale` to 0-1 of the upright photo, rounded and clipped.

        Raises UserError if the box does not fit the scale, or if the `possible_images` would give different results.
        """
        frames = {box_scales.in_scale(self.frame_of(image, scale == "pixels"), scale) for image in possible_images}
        if len(frames) > 1:
            raise UserError(f"the box {corners} has no image_id, and the images differ in size or rotation")
        frame = frames.pop()

        if scale == "padded":
            photo = self.frame_of(possible_images[0], False)
            corners = box_scales.without_padding(corners, photo.width, photo.height)
        elif scale is None and self.asks_like_llava:
            photo = self.frame_of(possible_images[0], False)
            if photo.width != photo.height and not is_far_outside(corners):
                raise WrongScale(
                    "it asks as LLaVA-1.5 does, whose boxes are in 0-1 of the photo padded to a square. "
                    "Give --boxes_in padded for those, or --boxes_in unit if they are in 0-1 of the photo itself"
                )
        box_scales.check_scale(corners, frame, scale, "pixels, thousandths or none")
        return box_scales.target_with_area(corners, frame, "chats", self.where, self.tally)

    def _frame_of(self, path: str, in_pixels: bool) -> Frame:
        """Returns the pixel coordinate system of the boxes on the photo at `path`.

        The width and height that the row states are used only if the boxes are `in_pixels`.
        """
        size = self.stated_size if in_pixels else (0, 0)
        return frame_of(path, size, self.box_frame, "chats", self.where, self.tally)


def _split_answer(text: str) -> tuple[str, str, str]:
    """Splits an answer in three: its reasoning and opening tag, its body, and its closing tag. Either end may be ""."""
    tag = targets.closing_tag(text)
    if tag and tag not in _NOT_ANSWER_TAGS:
        reasoning, opening_tag, rest = text.rpartition(f"<{tag}>")
        body = rest.rpartition("</")[0]
        return reasoning + opening_tag, body, f"</{tag}>"
    reasoning, body = targets.split_reasoning(text)
    return reasoning, body, ""


def _boxes_among(items: list) -> list[dict]:
    """Returns those of the items that are boxes, as dicts with our keys."""
    return [box for box in map(as_box, items) if box]
