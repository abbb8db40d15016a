"""How a model reads and writes boxes. Rows, rewards and metrics always hold 0-1 under the key "bbox".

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
from typing import Any, TypeGuard

from nanoground.data.phrasings import HINT_KINDS, format_hint
from nanoground.errors import UserError, warn

Sizes = Sequence[Sequence[int]]  # (width, height) of each image, as the model sees it

OBJECT_START = re.compile(r'\{\s*"')
BOX_FIELD = re.compile(r'"bbox"\s*:\s*\[[^\[\]]*\]')
FOREIGN_HINT = re.compile(r"""(?<=["'])bbox(?=["'])""")
DECODER = json.JSONDecoder()
BOX_KEY = re.compile(r"""([{,]\s*\\?["']?)bbox(?:_2d)?(?=\\?["']?\s*:)""")  # in broken JSON too
WRONG_FORMAT = "bbox_in_wrong_format"


@dataclass(frozen=True)
class BoxFormat:
    name: str = "bbox"
    decimals: int = 4  # for "bbox"; the others are whole numbers

    def to_model(self, messages: list[dict], sizes: Sizes) -> list[dict]:
        """A copy of a row's messages as the model reads and writes them."""

        def convert(part: dict, role: str) -> dict:
            if "bbox" not in part.get("text", ""):
                return dict(part)
            text = rewrite_objects(part["text"], lambda item, source: self._write_box(item, source, sizes))
            if self.name != "bbox" and role != "assistant":
                text = self._swap_hint(text, several_images=len(sizes) > 1)
            return {**part, "text": text}

        return [{**turn, "content": [convert(part, turn["role"]) for part in turn["content"]]} for turn in messages]

    def to_unit(self, completion: str, sizes: Sizes) -> str:
        """The model's text with its boxes in 0-1. All else stays, so that the rewards judge it as it was written."""
        if self.name == "bbox":
            return completion
        return rewrite_objects(completion, lambda item, source: self._read_box(item, source, sizes))

    def scales(self, sizes: Sizes) -> Sizes | None:
        """What `to_unit` divides by, across and down: one pair for all images, or one for each."""
        return {"bbox": None, "bbox_2d": [(1000, 1000)], "pixels": sizes}[self.name]

    def _write_box(self, item: dict, source: str, sizes: Sizes) -> str:
        box = item.get("bbox")
        if not is_four_numbers(box):
            return source
        scale = self._scale(item, sizes)
        if scale is None:
            raise UserError(f"cannot write {source} in pixels: the row has {len(sizes)} images")
        x1, x2 = _round_edges(box[0], box[2], scale[0])
        y1, y2 = _round_edges(box[1], box[3], scale[1])
        if self.name == "bbox":
            field = '"bbox": [' + ", ".join(f"{v / scale[0]:.{self.decimals}f}" for v in (x1, y1, x2, y2)) + "]"
        else:
            field = f'"bbox_2d": [{x1}, {y1}, {x2}, {y2}]'
        return BOX_FIELD.sub(field, source, count=1)  # the label keeps its very characters

    def _read_box(self, item: dict, source: str, sizes: Sizes) -> str:
        if "bbox" not in item and "bbox_2d" not in item:
            return source
        # Whatever is in another convention goes under a key that no reward reads.
        names = {"bbox": WRONG_FORMAT}
        box, scale = item.get("bbox_2d"), self._scale(item, sizes)
        if is_four_numbers(box) and scale and not is_fractions(box):
            item["bbox_2d"] = [round(value / scale[i % 2], 6) for i, value in enumerate(box)]
            names["bbox_2d"] = "bbox"
        return json.dumps({names.get(key, key): value for key, value in item.items()}, ensure_ascii=False)

    def _scale(self, item: dict, sizes: Sizes) -> Sequence[int] | None:
        """The steps across and down the image that holds this box; None if there is no such image."""
        if self.name != "pixels":
            return (10**self.decimals if self.name == "bbox" else 1000,) * 2
        image = (item.get("image_id") or 0) if len(sizes) > 1 else 0
        return sizes[int(image)] if image in range(len(sizes)) else None

    def _swap_hint(self, text: str, several_images: bool) -> str:
        for held, wanted in _hints(self.name):
            text = text.replace(held, wanted)
        # A question with no hint stays without one. A hint in somebody else's words cannot be cut out with certainty,
        # and still asks for "bbox": it gets the right key, and our own hint has the last word.
        if FOREIGN_HINT.search(text):
            _warn_of_foreign_hint(self.name)
            text = f"{FOREIGN_HINT.sub('bbox_2d', text)}\n{format_hint(0, several_images, self.name)}"
        return text


def qwen_size(width: int, height: int, min_tokens: int | None = None, max_tokens: int | None = None) -> tuple[int, int]:
    """The size at which Qwen2.5-VL sees a photo: squares of 28 pixels, a token each. Needs no torch."""
    min_pixels, max_pixels = (min_tokens or 4) * 28**2, (max_tokens or 16384) * 28**2
    columns, rows = round(width / 28), round(height / 28)
    if columns * rows * 28**2 > max_pixels:
        shrink = math.sqrt(width * height / max_pixels)
        columns, rows = max(1, math.floor(width / shrink / 28)), max(1, math.floor(height / shrink / 28))
    elif columns * rows * 28**2 < min_pixels:
        grow = math.sqrt(min_pixels / (width * height))
        columns, rows = math.ceil(width * grow / 28), math.ceil(height * grow / 28)
    return columns * 28, rows * 28


def with_box_key(text: str, key: str) -> str:
    """The text with its boxes under `key`, whichever of "bbox" and "bbox_2d" they stood under."""
    return BOX_KEY.sub(rf"\g<1>{key}", text)


def json_objects(text: str) -> Iterator[tuple[dict, int, int]]:
    """Each outermost JSON object in a text, wherever it stands, with its start and end."""
    end = 0
    for match in OBJECT_START.finditer(text):
        if match.start() < end:
            continue
        try:
            item, end = DECODER.raw_decode(text, match.start())
        except (ValueError, RecursionError):
            continue
        yield item, match.start(), end


def rewrite_objects(text: str, rewrite: Callable[[dict, str], str]) -> str:
    """Replace each JSON object in a text by `rewrite(object, its source)`."""
    pieces, done = [], 0
    for item, start, end in json_objects(text):
        with suppress(ValueError, RecursionError):
            pieces += [text[done:start], rewrite(item, text[start:end])]
            done = end
    return "".join(pieces) + text[done:]


def is_fractions(box: Sequence[float]) -> bool:
    """In 0-1, and so not in pixels or thousandths."""
    return max(box) <= 1 and any(value % 1 for value in box)


def is_four_numbers(box: Any) -> TypeGuard[list[float]]:
    return isinstance(box, list) and len(box) == 4 and all(type(v) in (int, float) and abs(v) < 1e9 for v in box)


def _round_edges(low: float, high: float, steps: int) -> tuple[int, int]:
    """Round two edges to the grid. Where they would meet, take the one step that holds their middle."""
    start, end = round(low * steps), round(high * steps)
    if start == end and high > low:
        start = min(int((low + high) / 2 * steps), steps - 1)
        end = start + 1
    return start, end


@cache
def _hints(name: str) -> list[tuple[str, str]]:
    """Each hint as rows hold it and as this format words it; longest first, since one may begin with another."""
    pairs = [(format_hint(*kind), format_hint(*kind, name)) for kind in HINT_KINDS]
    return sorted(pairs, key=lambda pair: -len(pair[0]))


@cache
def _warn_of_foreign_hint(name: str) -> None:
    warn(
        f'some questions describe the "bbox" format in their own words; a description of {name} is added after each. '
        "If theirs gives a range such as 0 to 1, take it out of the rows, or use --box_format bbox."
    )
