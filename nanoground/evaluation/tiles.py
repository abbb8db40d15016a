"""Covering a photo with overlapping tiles, and joining their answers into one for the whole photo."""

import json
import math
from itertools import combinations, product
from typing import NamedTuple

from nanoground.data.targets import has_area
from nanoground.evaluation.answers import AnswerReader, Completion
from nanoground.evaluation.boxes import detections
from nanoground.utils import Box, iou, valid_box

OVERLAP = 0.2  # of a tile's side, at the least
SAME_OBJECT = 0.5  # the IoU of two tiles' boxes, within the strip that both tiles see

Window = tuple[int, int, int, int]  # x1, y1, x2, y2 in the photo's pixels


class Piece(NamedTuple):
    """As much of an object as one tile sees."""

    tile: Window
    label: str
    box: Box  # in the photo's pixels
    score: float


def cover(size: tuple[int, int], side: int) -> list[Window]:
    """The fewest evenly spaced tiles. Along an edge that is shorter than `side`, a tile is as long as the photo."""

    def spans(length: int) -> list[tuple[int, int]]:
        steps = math.ceil((length - side) / (side * (1 - OVERLAP)))
        starts = [i * (length - side) // steps for i in range(steps + 1)] if length > side else [0]
        return [(start, min(start + side, length)) for start in starts]

    return [(x1, y1, x2, y2) for y1, y2 in spans(size[1]) for x1, x2 in spans(size[0])]


def join(answers: dict[Window, Completion], reader: AnswerReader) -> Completion:
    """One answer in 0-1 of the photo, the surest box first. What is wrong with a tile's answer stays wrong in it."""
    pieces: dict[Window, list[Piece]] = {}
    faults, repeats = [], 0
    for tile, answer in answers.items():
        reading, dropped = detections(answer, reader, lambda item: str(item.get("label")))
        repeats += dropped
        faults += [f"no box in the tile at {tile[0]}, {tile[1]}"] * (1 if reading.unreadable else reading.invalid)
        for item, score in zip(reading.items or (), reading.scores or (), strict=True):
            if box := valid_box(item):
                box = tuple(tile[i % 2] + value * (tile[i % 2 + 2] - tile[i % 2]) for i, value in enumerate(box))
                pieces.setdefault(tile, []).append(Piece(tile, str(item.get("label")), box, score or 0.0))

    size, objects = max(answers)[2:], sorted(_objects(pieces), key=lambda parts: -parts[0].score)
    items = []
    for parts in objects:
        around = [(min if i < 2 else max)(part.box[i] for part in parts) / size[i % 2] for i in range(4)]
        items.append({"label": parts[0].label, "bbox": [round(edge, 6) for edge in around]})
    return Completion(
        json.dumps([*items, *faults], ensure_ascii=False),
        truncated=any(answer.truncated for answer in answers.values()),
        looped=any(answer.looped for answer in answers.values()),
        scores=[parts[0].score for parts in objects],
        repeats=repeats,
    )


def _objects(pieces: dict[Window, list[Piece]]) -> list[list[Piece]]:
    """The pieces of each object, the surest first.

    Two pieces are of one object if they agree where both tiles look, however far each reaches beyond that.
    The best agreements count first, and what one tile sees as two objects stays two.
    """
    links = []
    for a, b in combinations(pieces, 2):
        if has_area(strip := _within(a, b)):
            for one, other in product(pieces[a], pieces[b]):
                fit = iou(_within(one.box, strip), _within(other.box, strip))
                if one.label == other.label and fit >= SAME_OBJECT:
                    links.append((fit, one, other))
    objects = {piece: [piece] for own in pieces.values() for piece in own}
    for _, one, other in sorted(links, reverse=True):
        parts = sorted(objects[one] + objects[other], key=lambda part: -part.score)
        if len({part.tile for part in parts}) == len(parts):
            objects.update(dict.fromkeys(parts, parts))
    return [parts for piece, parts in objects.items() if piece == parts[0]]


def _within(box: Box, frame: Box) -> Box:
    return max(box[0], frame[0]), max(box[1], frame[1]), min(box[2], frame[2]), min(box[3], frame[3])
