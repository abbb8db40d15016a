"""Converts boxes to and from the format in which a model reads and writes them.

Rows, rewards and metrics always hold 0-1 under the key "bbox". A model may use any of these:

bbox       {"bbox": [0.25, 0.10, 0.50, 0.90]}       0-1, with a fixed number of decimals
bbox_2d    {"bbox_2d": [250, 100, 500, 900]}        0-1000
pixels     {"bbox_2d": [161, 48, 322, 428]}         pixels of the image as resized for the model (Qwen2.5-VL)
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeGuard

from nanoground.data.phrasings import HINT_KINDS, format_hint
from nanoground.errors import UserError, warn

Sizes = Sequence[Sequence[int]]  # (width, height) of each image, as the model sees it

OBJECT_START = re.compile(r'\{\s*"')
BOX_FIELD = re.compile(r'"bbox"\s*:\s*\[[^\[\]]*\]')  # the key and its numbers
QUOTED_BBOX = re.compile(r"""(?<=["'])bbox(?=["'])""")  # in a question, the sign of a format hint in a user's words
BOX_KEY = re.compile(r"""([{,]\s*\\?["']?)bbox(?:_2d)?(?=\\?["']?\s*:)""")  # it matches in broken JSON too
DECODER = json.JSONDecoder()
WRONG_FORMAT = "bbox_in_wrong_format"
QWEN_CELL = 28  # Qwen2.5-VL makes one token of each square of this many pixels


class JsonObject(NamedTuple):
    """A JSON object that was parsed from `text[start:end]`."""

    item: dict
    start: int
    end: int


@dataclass(frozen=True)
class BoxFormat:
    """One of the formats that --box_format names."""

    name: str = "bbox"
    decimals: int = 4  # only for "bbox"; the other formats have whole numbers

    def to_model(self, messages: list[dict], sizes: Sizes) -> list[dict]:
        """Returns a copy of a row's messages, with the boxes and the format hint converted to this format."""

        def convert(part: dict, role: str) -> dict:
            if "bbox" not in part.get("text", ""):
                return dict(part)
            text = rewrite_objects(part["text"], lambda item, source: self._write_box(item, source, sizes))
            if self.name != "bbox" and role != "assistant":
                text = self._swap_hint(text, several_images=len(sizes) > 1)
            return {**part, "text": text}

        return [{**turn, "content": [convert(part, turn["role"]) for part in turn["content"]]} for turn in messages]

    def to_unit(self, completion: str, sizes: Sizes) -> str:
        """Returns the model's text with its boxes in 0-1. All else stays, so that rewards judge it as written."""
        if self.name == "bbox":
            return completion
        return rewrite_objects(completion, lambda item, source: self._read_box(item, source, sizes))

    def scales(self, sizes: Sizes) -> Sizes | None:
        """Returns what `to_unit` divides x and y by: a pair for all images, a pair for each, or None for "bbox"."""
        return {"bbox": None, "bbox_2d": [(1000, 1000)], "pixels": sizes}[self.name]

    def _write_box(self, item: dict, source: str, sizes: Sizes) -> str:
        """Returns `source`, the JSON text of `item`, with its 0-1 box rewritten in this format."""
        box = item.get("bbox")
        if not is_four_numbers(box):
            return source
        grid = self._grid(item, sizes)
        if grid is None:
            raise UserError(f"cannot write {source} in pixels: the row has {len(sizes)} images")
        x1, x2 = _round_edges(box[0], box[2], grid[0])
        y1, y2 = _round_edges(box[1], box[3], grid[1])
        if self.name == "bbox":
            numbers = ", ".join(f"{edge / grid[0]:.{self.decimals}f}" for edge in (x1, y1, x2, y2))
            field = f'"bbox": [{numbers}]'
        else:
            field = f'"bbox_2d": [{x1}, {y1}, {x2}, {y2}]'
        return BOX_FIELD.sub(field, source, count=1)  # editing the text leaves the label exactly as it was spelt

    def _read_box(self, item: dict, source: str, sizes: Sizes) -> str:
        """Returns the JSON text of a model's `item` with its "bbox_2d" converted to 0-1, under the key "bbox".

        A box in the wrong format earns nothing: the model's own "bbox" key is renamed to WRONG_FORMAT, and a "bbox_2d"
        that is malformed or already in 0-1 keeps its key.
        """
        if "bbox" not in item and "bbox_2d" not in item:
            return source
        renamed_keys = {"bbox": WRONG_FORMAT}  # the model was asked for "bbox_2d", so its "bbox" must earn nothing
        box = item.get("bbox_2d")
        grid = self._grid(item, sizes)
        if is_four_numbers(box) and grid and not is_fractions(box):
            width, height = grid
            item["bbox_2d"] = [round(edge / steps, 6) for edge, steps in zip(box, (width, height, width, height))]
            renamed_keys["bbox_2d"] = "bbox"
        return json.dumps({renamed_keys.get(key, key): value for key, value in item.items()}, ensure_ascii=False)

    def _grid(self, item: dict, sizes: Sizes) -> Sequence[int] | None:
        """Returns how many steps this format has across and down the item's image; None if there is no such image."""
        if self.name == "bbox":
            return (10**self.decimals, 10**self.decimals)
        if self.name == "bbox_2d":
            return (1000, 1000)
        image_id = (item.get("image_id") or 0) if len(sizes) > 1 else 0
        return sizes[int(image_id)] if image_id in range(len(sizes)) else None

    def _swap_hint(self, text: str, several_images: bool) -> str:
        """Returns a question whose format hint describes this format. A question with no hint stays without one.

        If a user's own hint names "bbox", that key becomes "bbox_2d", and our hint is appended.
        """
        for row_hint, model_hint in _hint_pairs(self.name):
            text = text.replace(row_hint, model_hint)
        # A hint in a user's own words cannot be cut out with certainty. It gets the right key, and ours follows it.
        if QUOTED_BBOX.search(text):
            _warn_of_foreign_hint(self.name)
            text = f"{QUOTED_BBOX.sub('bbox_2d', text)}\n{format_hint(0, several_images, self.name)}"
        return text


def qwen_size(width: int, height: int, min_tokens: int | None = None, max_tokens: int | None = None) -> tuple[int, int]:
    """Returns the width and height to which Qwen2.5-VL resizes a photo. Unlike its processor, this needs no torch."""
    min_pixels = (min_tokens or 4) * QWEN_CELL**2
    max_pixels = (max_tokens or 16384) * QWEN_CELL**2
    columns = round(width / QWEN_CELL)
    rows = round(height / QWEN_CELL)
    if columns * rows * QWEN_CELL**2 > max_pixels:
        shrink = math.sqrt(width * height / max_pixels)
        columns = max(1, math.floor(width / shrink / QWEN_CELL))
        rows = max(1, math.floor(height / shrink / QWEN_CELL))
    elif columns * rows * QWEN_CELL**2 < min_pixels:
        grow = math.sqrt(min_pixels / (width * height))
        columns = math.ceil(width * grow / QWEN_CELL)
        rows = math.ceil(height * grow / QWEN_CELL)
    return columns * QWEN_CELL, rows * QWEN_CELL


def with_box_key(text: str, key: str) -> str:
    """Returns the text with every "bbox" or "bbox_2d" key renamed to `key`."""
    return BOX_KEY.sub(rf"\g<1>{key}", text)


def json_objects(text: str) -> Iterator[JsonObject]:
    """Yields each outermost JSON object in a text, even among prose, together with its start and end."""
    end = 0
    for match in OBJECT_START.finditer(text):
        if match.start() < end:  # it is nested in the previous object
            continue
        try:
            item, end = DECODER.raw_decode(text, match.start())
        except (ValueError, RecursionError):
            continue
        yield JsonObject(item, match.start(), end)


def rewrite_objects(text: str, rewrite: Callable[[dict, str], str]) -> str:
    """Returns the text with each outermost JSON object replaced by `rewrite(object, the object's text)`."""
    pieces = []
    copied_up_to = 0
    for item, start, end in json_objects(text):
        with suppress(ValueError, RecursionError):  # an object that cannot be written again stays as it is
            pieces += [text[copied_up_to:start], rewrite(item, text[start:end])]
            copied_up_to = end
    return "".join(pieces) + text[copied_up_to:]


def is_fractions(box: Sequence[float]) -> bool:
    """Returns whether a box is plainly in 0-1: no number is above 1, and at least one is not whole."""
    return max(box) <= 1 and any(value % 1 for value in box)


def is_four_numbers(box: Any) -> TypeGuard[list[float]]:
    """Returns whether a JSON value is a list of four numbers, none of them NaN or huge."""
    return (
        isinstance(box, list) and len(box) == 4 and all(type(edge) in (int, float) and abs(edge) < 1e9 for edge in box)
    )


def _round_edges(low: float, high: float, steps: int) -> tuple[int, int]:
    """Rounds two edges in 0-1 to a grid of `steps`. If they would meet, returns the step that holds their middle."""
    start, end = round(low * steps), round(high * steps)
    if start == end and high > low:
        start = min(int((low + high) / 2 * steps), steps - 1)
        end = start + 1
    return start, end


@cache
def _hint_pairs(box_format: str) -> list[tuple[str, str]]:
    """Returns each hint as rows hold it, with its wording for `box_format`.

    The longest comes first, since one hint may begin with another.
    """
    pairs = [(format_hint(*kind), format_hint(*kind, box_format)) for kind in HINT_KINDS]
    return sorted(pairs, key=lambda pair: -len(pair[0]))


@cache  # so that a process warns only once
def _warn_of_foreign_hint(box_format: str) -> None:
    warn(
        f'some questions describe the "bbox" format in their own words; a description of {box_format} is added after '
        "each. If theirs gives a range such as 0 to 1, take it out of the rows, or use --box_format bbox."
    )
