"""Fresh tiles, crops, flips and changes of colour at each step, with boxes that follow the pixels.

A photo has one view in a step. Its random numbers come from the seed, the step and the photo's name; the step's rows
on that photo, on whichever process, then rule out what would make any of them untrue.
"""

import json
import math
import os
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from PIL import Image

from nanoground.data.box_formats import BOX_FIELD, rewrite_objects
from nanoground.data.chats import text_part
from nanoground.data.classes import DETECTION_TASKS
from nanoground.data.images import image_size
from nanoground.data.rows import Row
from nanoground.data.transform_rules import boxes_in, image_of, is_box, is_one_array, ruled_out, texts_of
from nanoground.data.wording import query_of
from nanoground.errors import UserError

# At strength 1: the share of a side that a crop may cut; the change of brightness, contrast and saturation; and that
# of the hue, in turns.
MAX_CUT, MAX_JITTER, MAX_HUE = 0.7, 0.6, 0.1
MIN_VISIBLE = 0.5  # of a box's area, for it to stay
MIN_IN_TILE = 0.25  # of a box's area or the tile's. Pieces are taught too, as evaluation joins them across the seams
TILE_OVERLAP = 0.2  # the least share of their side by which the tiles overlap that cover a photo for inference
ON_AN_OBJECT = 0.5  # the share of tiles that are placed on one. The others lie anywhere, and may be empty

Bbox = Sequence[float]
WHOLE = (0.0, 0.0, 1.0, 1.0)


@dataclass(frozen=True)
class View:
    """How a photo is shown in one step."""

    window: tuple[float, ...] = WHOLE  # in 0-1, on the edges of pixels
    flip: bool = False
    colour: tuple[float, ...] = ()  # factors of brightness, contrast and saturation, and a turn of the hue
    withheld: frozenset[str] = frozenset()  # the transforms that were asked for, and that a row ruled out
    tile: tuple[int, int] | None = None  # its width and height in pixels, if the window is a tile or a crop of one

    def show(self, image: Image.Image, size: tuple[int, int]) -> Image.Image:
        """A crop is scaled to `size`, which keeps the number of image tokens."""
        from torchvision.transforms.v2 import functional  # late, as it imports torch

        if self.window != WHOLE or self.colour:
            left, top, right, bottom = (round(edge * image.size[i % 2]) for i, edge in enumerate(self.window))
            image = functional.resized_crop(image, top, left, bottom - top, right - left, [size[1], size[0]])
        if self.colour:
            brightness, contrast, saturation, hue = self.colour
            image = functional.adjust_contrast(functional.adjust_brightness(image, brightness), contrast)
            image = functional.adjust_hue(functional.adjust_saturation(image, saturation), hue)
        return functional.horizontal_flip(image) if self.flip else image

    def move(self, bbox: Bbox) -> list[float] | None:
        """Where a box is in the view. None if most of it is cut off."""
        left, top, right, bottom = self.window
        x1, y1, x2, y2 = max(bbox[0], left), max(bbox[1], top), min(bbox[2], right), min(bbox[3], bottom)
        area = (bbox[2] - bbox[0]) * (bbox[3] - bbox[1])
        least = MIN_IN_TILE * min(area, (right - left) * (bottom - top)) if self.tile else MIN_VISIBLE * area
        if max(0, x2 - x1) * max(0, y2 - y1) < least:
            return None
        x1, x2 = ((right - x if self.flip else x - left) / (right - left) for x in (x1, x2))
        y1, y2 = ((y - top) / (bottom - top) for y in (y1, y2))
        return [round(edge, 6) for edge in (min(x1, x2), y1, max(x1, x2), y2)]


@dataclass(frozen=True)
class TransformedRow(Row):
    withheld: frozenset[str] = frozenset()  # from every one of its images


class Transforms:
    def __init__(self, kinds: Collection[str], strength: float, seed: int, columns: Collection[str] = ()):
        """`columns`: those of the rows' own that a reward reads. Coordinates in them cannot follow the pixels."""
        self.kinds, self.strength, self.seed, self.columns = frozenset(kinds), strength, seed, columns

    def views(self, rows: Sequence[Row], step: int, photos: Collection[str], tile_size: int = 0) -> dict[str, View]:
        """The views of `photos`. `rows` are the step's on all processes, so that every process gets the same views."""
        withheld: dict[str, set[str]] = defaultdict(set)
        choices: dict[str, list[list[Bbox]]] = defaultdict(list)
        for row in rows:
            if wanted := [path for path in row.images if path in photos]:
                kinds, keep = self.kinds & ruled_out(row, self.columns).keys(), _must_keep(row)
                for path in wanted:
                    withheld[path] |= kinds
                    choices[path] += keep[path]
        return {path: self._draw(path, step, withheld[path], choices[path], tile_size) for path in photos}

    def _draw(self, path: str, step: int, withheld: set[str], choices: list[list[Bbox]], tile_size: int) -> View:
        name = os.path.basename(path).lower()  # not the folder, which may have moved when a run resumes
        rng = random.Random(os.fsencode(f"{self.seed}/{step}/{name}"))
        cut, across, down, choice, flip, *jitter = (rng.random() for _ in range(9))  # the same whatever is asked for
        keep = [boxes[int(choice * len(boxes))] for boxes in choices]
        if "crop" in self.kinds and not tile_size and _longest_side(keep) == 1:
            withheld = withheld | {"crop"}
        kinds = self.kinds - withheld
        window: tuple[float, ...] = WHOLE
        tile = None
        if "crop" in kinds or tile_size:
            try:
                width, height = image_size(path)
            except UserError:  # the encoder will drop its rows, and say why
                return View()
            side = 1 - cut * MAX_CUT * self.strength * ("crop" in kinds)
            if tile_size:
                tile = min(tile_size, width), min(tile_size, height)
                target = rng.choice(keep) if keep and rng.random() < ON_AN_OBJECT else None
                left, right = _place_tile(round(side * tile[0]), across, target and target[::2], width)
                top, bottom = _place_tile(round(side * tile[1]), down, target and target[1::2], height)
            else:
                side = max(side, _longest_side(keep))
                left, right = _place(side, across, [edge for bbox in keep for edge in bbox[::2]], width)
                top, bottom = _place(side, down, [edge for bbox in keep for edge in bbox[1::2]], height)
            window = left, top, right, bottom
        colour: tuple[float, ...] = ()
        if "colour" in kinds:
            *factors, hue = (self.strength * (2 * value - 1) for value in jitter)
            colour = *(1 + MAX_JITTER * factor for factor in factors), MAX_HUE * hue
        return View(window, "flip" in kinds and flip < 0.5, colour, frozenset(withheld), tile)


def _must_keep(row: Row) -> dict[str | None, list[list[Bbox]]]:
    """For each image, lists of boxes. A crop keeps one box of each list whole."""
    images = row.images
    keep: dict[str | None, list[list[Bbox]]] = defaultdict(list)
    may_lose = row.task in DETECTION_TASKS and is_one_array(row)
    for text in texts_of(row.prompt if may_lose else row.messages):
        for box, _, _ in boxes_in(text):
            keep[image_of(box, images)].append([box["bbox"]])
    targets = [box for box, _, _ in boxes_in(row.solution)] if may_lose else []
    for path in images:
        # One stays, since teaching the answer [] is the business of prepare_data.py's --negatives.
        if found := [box["bbox"] for box in targets if image_of(box, images) == path]:
            keep[path].append(found)
        # "Find the toy of the first image in the second" has no box on the first.
        if len(images) > 1 and not keep[path] and query_of(row) is None:
            keep[path].append([WHOLE])
    return keep


def _longest_side(boxes: list[Bbox]) -> float:
    """Of the box around them all."""
    return max((max(b[i + 2] for b in boxes) - min(b[i] for b in boxes) for i in (0, 1) if boxes), default=0)


def _place(length: float, draw: float, edges: list[float], pixels: int) -> tuple[float, float]:
    """A stretch of 0-1 that holds all `edges`, widened to whole pixels."""
    first, last = max([0, *(edge - length for edge in edges)]), min([1 - length, *edges])
    start = first + draw * (last - first)
    return max(0, math.floor(start * pixels)) / pixels, min(pixels, math.ceil((start + length) * pixels)) / pixels


def _place_tile(length: int, draw: float, edges: Bbox | None, pixels: int) -> tuple[float, float]:
    """`length` pixels as a stretch of 0-1: anywhere, or over the middle of `edges`. Borders get their share too."""
    length = max(1, length)
    start = sum(edges) / 2 * pixels - draw * length if edges else draw * pixels - length / 2
    start = min(max(0, round(start)), pixels - length)
    return start / pixels, (start + length) / pixels


def move_boxes(row: Row, views: dict[str, View]) -> Row:
    """The row as it is true of these views of its images."""
    if not (images := row.images):
        return row

    def moved(box: dict, source: str) -> str:
        """The box in the row's own spelling; nothing if it is cut off."""
        path = image_of(box, images) if is_box(box) else None
        if path is None or (views[path].window == WHOLE and not views[path].flip):
            return source
        bbox = views[path].move(box["bbox"])
        return BOX_FIELD.sub(f'"bbox": {json.dumps(bbox)}', source, count=1) if bbox else ""

    def rewritten(message: dict) -> dict:
        parts = message["content"]
        content = [text_part(rewrite_objects(p["text"], moved)) if p["type"] == "text" else p for p in parts]
        return message | {"content": content}

    messages = [rewritten(message) for message in row.messages]
    text, found = row.solution, boxes_in(row.solution)
    # Such a list may lose boxes; and its order, unlike that of "the largest first", says nothing but where they are.
    if len(found) > 1 and is_one_array(row) and (row.task in DETECTION_TASKS or query_of(row) is not None):
        sources = [source for box, start, end in found if (source := moved(box, text[start:end]))]
        if order := _order_of([box for box, _, _ in found]):
            sources.sort(key=lambda source: order(json.loads(source)))
        comma = text[found[0][2] : found[1][1]]
        messages[-1]["content"] = [text_part(text[: found[0][1]] + comma.join(sources) + text[found[-1][2] :])]
    withheld = frozenset.intersection(*(views[path].withheld for path in images))
    return TransformedRow(row.id, messages, row.task, row.columns, row.where, withheld)


def _order_of(boxes: list[dict]) -> Callable[[dict], tuple] | None:
    """The key that the boxes are sorted by, if they run from left to right, class by class or all together."""
    labels = [box.get("label") for box in boxes]
    keys: list[Callable[[dict], tuple]] = [
        lambda box: (labels.index(box.get("label")), box.get("image_id", 0), box["bbox"]),
        lambda box: (box.get("image_id", 0), box["bbox"]),
    ]
    return next((key for key in keys if boxes == sorted(boxes, key=key)), None)
