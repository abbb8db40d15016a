"""Draws new tiles, crops, flips and changes of colour at each step, and transforms the boxes with the pixels.

A photo has one view in a step. Its random numbers come from the seed, the step and the photo's name. A transform is
left out if it would make any of the step's rows on that photo untrue, whichever process holds the row.
"""

import json
import math
import os
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from PIL import Image

from nanoground.data.box_formats import BOX_FIELD, JsonObject, rewrite_objects
from nanoground.data.chats import text_part
from nanoground.data.classes import DETECTION_TASKS
from nanoground.data.images import image_size
from nanoground.data.rows import Row
from nanoground.data.transform_rules import boxes_in, image_of, is_box, is_one_array, ruled_out, texts_of
from nanoground.data.wording import query_of
from nanoground.errors import UserError
from nanoground.utils import Corners

# The largest changes, at strength 1.
MAX_CUT = 0.7  # the share of a side that a crop cuts off
MAX_JITTER = 0.6  # the relative change of brightness, contrast and saturation
MAX_HUE = 0.1  # in turns of the colour wheel

MIN_VISIBLE = 0.5  # the share of its area that a box needs in a crop, to stay
MIN_IN_TILE = 0.25  # the same for a tile. Pieces of objects are taught too, since inference joins them across tiles
TILE_OVERLAP = 0.2  # the least share of their side by which the tiles overlap that cover a photo for inference
ON_AN_OBJECT = 0.5  # the share of tiles that are placed on an object. The others lie anywhere, and may be empty

REMEMBERED_SIZES = 4096  # of photos

WHOLE = (0.0, 0.0, 1.0, 1.0)
Span = tuple[float, float]  # a start and an end along one axis, in 0-1
Choice = list[Corners]  # boxes of which a crop must keep one whole


@dataclass(frozen=True)
class View:
    """How a photo is shown in one step."""

    window: tuple[float, ...] = WHOLE  # x1, y1, x2, y2 of the part that is shown, in 0-1 and on the edges of pixels
    flip: bool = False
    colour: tuple[float, ...] = ()  # factors for brightness, contrast and saturation, and a turn of the hue
    withheld: frozenset[str] = frozenset()  # the transforms that were asked for, but that a row ruled out
    tile: tuple[int, int] | None = None  # the tile's size in pixels, if the window is a tile or a crop of one

    def show(self, image: Image.Image, size: tuple[int, int]) -> Image.Image:
        """Returns the photo cropped, recoloured and flipped as this view says.

        A cropped or recoloured photo is also resized to `size`, which keeps the number of image tokens.
        """
        if self.window != WHOLE:
            image = image.crop(self.pixel_box(image.size))
        return self.show_crop(image, size)

    def pixel_box(self, photo_size: tuple[int, int]) -> tuple[int, int, int, int]:
        """Returns the window's left, top, right and bottom edges in the pixels of a photo of this size."""
        width, height = photo_size
        left, top, right, bottom = self.window
        return round(left * width), round(top * height), round(right * width), round(bottom * height)

    def show_crop(self, image: Image.Image, size: tuple[int, int]) -> Image.Image:
        """Returns the same as `show`, from an image that has already been cropped to the window."""
        from torchvision.transforms.v2 import functional  # imported here, since it imports torch

        if self.window != WHOLE or self.colour:
            width, height = size
            image = functional.resize(image, [height, width])
        if self.colour:
            brightness, contrast, saturation, hue = self.colour
            image = functional.adjust_brightness(image, brightness)
            image = functional.adjust_contrast(image, contrast)
            image = functional.adjust_saturation(image, saturation)
            image = functional.adjust_hue(image, hue)
        return functional.horizontal_flip(image) if self.flip else image

    def move(self, bbox: Corners) -> list[float] | None:
        """Returns a box as this view shows it: cropped, flipped, and in 0-1 of the window. None if too little shows."""
        left, top, right, bottom = self.window
        x1, x2 = max(bbox[0], left), min(bbox[2], right)
        y1, y2 = max(bbox[1], top), min(bbox[3], bottom)
        if not self._shows_enough(bbox, visible_width=max(0, x2 - x1), visible_height=max(0, y2 - y1)):
            return None
        # From here on, the edges are measured from the view's own left and top.
        if self.flip:
            x1, x2 = right - x2, right - x1
        else:
            x1, x2 = x1 - left, x2 - left
        y1, y2 = y1 - top, y2 - top
        width, height = right - left, bottom - top
        return [round(edge, 6) for edge in (x1 / width, y1 / height, x2 / width, y2 / height)]

    def _shows_enough(self, bbox: Corners, visible_width: float, visible_height: float) -> bool:
        """Returns whether a box stays in the answer, given how much of it lies in the window."""
        box_width = bbox[2] - bbox[0]
        box_height = bbox[3] - bbox[1]
        least_share = MIN_IN_TILE if self.tile else MIN_VISIBLE
        if visible_width * visible_height >= least_share * (box_width * box_height):
            return True
        if not self.tile:
            return False
        # A long object may have a large share in no tile. A piece can be left out only if it is shorter than the
        # tiles' overlap, for then the neighbouring tile sees all of it too.
        left, top, right, bottom = self.window
        wide_enough = visible_width >= min(box_width, TILE_OVERLAP * (right - left))
        high_enough = visible_height >= min(box_height, TILE_OVERLAP * (bottom - top))
        return wide_enough and high_enough


@dataclass(frozen=True)
class TransformedRow(Row):
    """A row whose boxes were cropped and flipped to fit the views of its images."""

    withheld: frozenset[str] = frozenset()  # the transforms that were ruled out for all of its images


class _Draws(NamedTuple):
    """A view's random numbers, each in 0-1. All are always drawn, so that one transform never changes another."""

    cut: float
    across: float
    down: float
    box: float
    flip: float
    brightness: float
    contrast: float
    saturation: float
    hue: float


class Transforms:
    """Draws the views of a step's photos, for the `kinds` of transform that --image_transforms names."""

    def __init__(self, kinds: Collection[str], strength: float, seed: int, columns: Collection[str] = ()):
        self.kinds = frozenset(kinds)
        self.strength = strength
        self.seed = seed
        self.columns = columns  # those that a reward reads: coordinates in them could not follow the pixels
        self.image_size = lru_cache(REMEMBERED_SIZES)(image_size)  # a PNG is decoded to find its size

    def views(self, rows: Sequence[Row], step: int, photos: Collection[str], tile_size: int = 0) -> dict[str, View]:
        """Returns the view of each of `photos`. Pass the step's rows of all processes, so that all draw the same."""
        withheld: dict[str, set[str]] = defaultdict(set)
        choices: dict[str, list[Choice]] = defaultdict(list)
        for row in rows:
            paths = [path for path in row.images if path in photos]
            if not paths:
                continue
            unsafe_kinds = self.kinds & ruled_out(row, self.columns).keys()
            row_choices = _must_keep(row)
            for path in paths:
                withheld[path] |= unsafe_kinds
                choices[path] += row_choices[path]
        return {path: self._draw(path, step, withheld[path], choices[path], tile_size) for path in photos}

    def _draw(self, path: str, step: int, withheld: set[str], choices: list[Choice], tile_size: int) -> View:
        """Draws one photo's view, without the `withheld` transforms.

        A crop keeps one box of each of `choices` whole, and is withheld if those boxes span the photo. With a
        `tile_size` the window is a tile, which may cut or miss any box.
        """
        name = os.path.basename(path).lower()  # the folder is left out, since it may have moved when a run resumes
        rng = random.Random(os.fsencode(f"{self.seed}/{step}/{name}"))
        draws = _Draws(*(rng.random() for _ in _Draws._fields))
        kept_boxes = [boxes[int(draws.box * len(boxes))] for boxes in choices]
        if "crop" in self.kinds and not tile_size and _longest_side_around(kept_boxes) == 1:
            withheld = withheld | {"crop"}
        kinds = self.kinds - withheld

        window: tuple[float, ...] = WHOLE
        tile = None
        if "crop" in kinds or tile_size:
            try:
                width, height = self.image_size(path)
            except UserError:  # the encoder will drop this photo's rows, and say why
                return View()
            scale = 1 - draws.cut * MAX_CUT * self.strength if "crop" in kinds else 1.0
            if tile_size:
                tile = (min(tile_size, width), min(tile_size, height))
                target = rng.choice(kept_boxes) if kept_boxes and rng.random() < ON_AN_OBJECT else None
                left, right = _place_tile(round(scale * tile[0]), draws.across, target and target[0::2], width)
                top, bottom = _place_tile(round(scale * tile[1]), draws.down, target and target[1::2], height)
                window = (left, top, right, bottom)
            else:
                window = _crop_window(scale, draws, kept_boxes, width, height)

        flip = "flip" in kinds and draws.flip < 0.5
        colour = self._colour(draws) if "colour" in kinds else ()
        return View(window, flip, colour, frozenset(withheld), tile)

    def _colour(self, draws: _Draws) -> tuple[float, ...]:
        """Returns the factors for brightness, contrast and saturation, and the turn of the hue."""

        def change(draw: float) -> float:  # from -strength to +strength
            return self.strength * (2 * draw - 1)

        factors = [1 + MAX_JITTER * change(draw) for draw in (draws.brightness, draws.contrast, draws.saturation)]
        return (*factors, MAX_HUE * change(draws.hue))


def _must_keep(row: Row) -> dict[str | None, list[Choice]]:
    """Returns, for each image of a row, lists of boxes. The row stays true if a crop keeps one of each list whole."""
    images = row.images
    choices: dict[str | None, list[Choice]] = defaultdict(list)
    may_lose_targets = row.task in DETECTION_TASKS and is_one_array(row)
    for text in texts_of(row.prompt if may_lose_targets else row.messages):
        for box, _, _ in boxes_in(text):
            choices[image_of(box, images)].append([box["bbox"]])

    targets = [box for box, _, _ in boxes_in(row.solution)] if may_lose_targets else []
    for path in images:
        # One target stays, since it is for prepare_data.py's --negatives to say how often [] is taught.
        if targets_here := [box["bbox"] for box in targets if image_of(box, images) == path]:
            choices[path].append(targets_here)
        # "Find the toy of the first image in the second" has no box on the first image, but needs all of it.
        if len(images) > 1 and not choices[path] and query_of(row) is None:
            choices[path].append([WHOLE])
    return choices


def _longest_side_around(boxes: list[Corners]) -> float:
    """Returns the longer side of the smallest box that holds all of `boxes`, or 0 if there are none."""
    if not boxes:
        return 0
    lefts, tops, rights, bottoms = zip(*boxes)
    return max(max(rights) - min(lefts), max(bottoms) - min(tops))


def _crop_window(scale: float, draws: _Draws, boxes: list[Corners], width: int, height: int) -> tuple[float, ...]:
    """Returns a random window with the photo's aspect ratio that holds all `boxes`.

    Its sides are `scale` times the photo's, or longer where the boxes need that.
    """
    scale = max(scale, _longest_side_around(boxes))
    left, right = _place_crop(scale, draws.across, [edge for bbox in boxes for edge in bbox[0::2]], width)
    top, bottom = _place_crop(scale, draws.down, [edge for bbox in boxes for edge in bbox[1::2]], height)
    return (left, top, right, bottom)


def _place_crop(length: float, draw: float, edges: list[float], pixels: int) -> Span:
    """Places a span of `length` on an axis so that it holds all `edges`, and widens it to whole pixels."""
    earliest_start = max([0, *(edge - length for edge in edges)])
    latest_start = min([1 - length, *edges])
    start = earliest_start + draw * (latest_start - earliest_start)
    first_pixel = max(0, math.floor(start * pixels))
    end_pixel = min(pixels, math.ceil((start + length) * pixels))
    return first_pixel / pixels, end_pixel / pixels


def _place_tile(length: int, draw: float, target: Sequence[float] | None, pixels: int) -> Span:
    """Places a span of `length` pixels on an axis, and returns it in 0-1.

    The span lies on the `target`, which is given by its two edges in 0-1. Without a target it may lie anywhere.
    A span that would reach past the photo is pushed back in, so the borders are shown at least as often as the rest.
    """
    length = max(1, length)
    low, high = target or (0, 1)
    if target and (high - low) * pixels <= length:
        start = (low + high) / 2 * pixels - draw * length  # the span holds the target's middle
    else:
        start = (low + draw * (high - low)) * pixels - length / 2  # the span's middle is anywhere between the edges
    start = min(max(0, round(start)), pixels - length)
    return start / pixels, (start + length) / pixels


def move_boxes(row: Row, views: dict[str, View]) -> Row:
    """Returns the row with every box cropped and flipped as these views of its images are.

    A box of which too little shows is removed. A list of matches that ran from left to right is sorted again.
    """
    images = row.images
    if not images:
        return row

    def transform_box(item: dict, source: str) -> str:
        """Returns the JSON text `source` with its box transformed, or "" if too little of the box shows."""
        path = image_of(item, images) if is_box(item) else None
        if path is None or (views[path].window == WHOLE and not views[path].flip):
            return source
        bbox = views[path].move(item["bbox"])
        return BOX_FIELD.sub(f'"bbox": {json.dumps(bbox)}', source, count=1) if bbox else ""

    def transform_part(part: dict) -> dict:
        return text_part(rewrite_objects(part["text"], transform_box)) if part["type"] == "text" else part

    messages = [
        message | {"content": [transform_part(part) for part in message["content"]]} for message in row.messages
    ]
    # A plain list of matches may lose boxes, and is sorted again. The answer to "the largest first" keeps its order.
    targets = boxes_in(row.solution)
    if len(targets) > 1 and is_one_array(row) and (row.task in DETECTION_TASKS or query_of(row) is not None):
        messages[-1]["content"] = [text_part(_transform_list(row.solution, targets, transform_box))]
    withheld = frozenset.intersection(*(views[path].withheld for path in images))
    return TransformedRow(row.id, messages, row.task, row.columns, row.where, withheld)


def _transform_list(answer: str, targets: list[JsonObject], transform: Callable[[dict, str], str]) -> str:
    """Applies `transform` to the JSON of each box in an answer, and drops the boxes for which it returns "".

    If the boxes ran from left to right, they are sorted so again.
    """
    sources = [transform(target.item, answer[target.start : target.end]) for target in targets]
    sources = [source for source in sources if source]
    if sort_key := _sort_key_of([target.item for target in targets]):
        sources.sort(key=lambda source: sort_key(json.loads(source)))
    separator = answer[targets[0].end : targets[1].start]
    return answer[: targets[0].start] + separator.join(sources) + answer[targets[-1].end :]


def _sort_key_of(boxes: list[dict]) -> Callable[[dict], tuple] | None:
    """Returns the key by which boxes run from left to right, class by class or all together. None if they do not."""
    labels = [box.get("label") for box in boxes]

    def by_place(box: dict) -> tuple:
        return (box.get("image_id", 0), box["bbox"])

    def by_class_then_place(box: dict) -> tuple:
        return (labels.index(box.get("label")), *by_place(box))

    return next((key for key in (by_class_then_place, by_place) if boxes == sorted(boxes, key=key)), None)
