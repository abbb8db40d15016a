"""Covers a photo with overlapping tiles, and joins their answers into one for the whole photo."""

import json
import math
from collections.abc import Callable
from itertools import combinations, product, repeat
from typing import NamedTuple

from nanoground.data.targets import has_area
from nanoground.data.transforms import TILE_OVERLAP
from nanoground.evaluation.answers import AnswerReader, Completion
from nanoground.evaluation.boxes import detections
from nanoground.utils import Corners, iou, valid_box

SAME_OBJECT = 0.5  # the least IoU of two tiles' boxes of one object, within the strip that both tiles see

Window = tuple[int, int, int, int]  # x1, y1, x2, y2 in the photo's pixels


class Piece(NamedTuple):
    """As much of an object as one tile sees."""

    tile: Window
    label: str
    class_name: str  # only pieces of one class can be of the same object
    box: Corners  # in the photo's pixels
    score: float


def cover(size: tuple[int, int], side: int) -> list[Window]:
    """Returns the fewest evenly spaced, overlapping squares of this side that cover a photo, line by line.

    Where the photo is narrower or lower than `side`, the tiles are as wide or as high as the photo.
    """
    width, height = size
    return [(x1, y1, x2, y2) for y1, y2 in _spans(height, side) for x1, x2 in _spans(width, side)]


def _spans(length: int, side: int) -> list[tuple[int, int]]:
    """Returns where the tiles start and end along one edge of the photo."""
    if length <= side:
        return [(0, length)]
    last_start = length - side
    num_steps = math.ceil(last_start / (side * (1 - TILE_OVERLAP)))
    starts = [step * last_start // num_steps for step in range(num_steps + 1)]
    return [(start, start + side) for start in starts]


def _label_of(item: dict) -> str:
    return str(item.get("label"))


def join(
    answers: dict[Window, Completion], reader: AnswerReader, class_of: Callable[[dict], str] = _label_of
) -> Completion:
    """Joins the answers for all tiles of a photo into one, in 0-1 of the photo and with the surest box first.

    Pieces join only where `class_of` gives their items the same class.
    A tile's faults carry over: the answer is cut if a tile's is, and gets an invalid item for each unreadable one.
    """
    pieces: dict[Window, list[Piece]] = {}
    invalid_items: list[str] = []
    num_repeats = 0
    truncated = False
    for tile, answer in answers.items():
        reading, repeats_in_tile = detections(answer, reader, class_of)
        num_repeats += repeats_in_tile
        truncated = truncated or answer.truncated or reading.repaired == "cut_off"
        num_invalid = 1 if reading.unreadable else reading.invalid
        invalid_items += [f"no box in the tile at {tile[0]}, {tile[1]}"] * num_invalid
        for item, score in zip(reading.items or (), reading.scores or repeat(None)):
            if box := valid_box(item):
                piece = Piece(tile, _label_of(item), class_of(item), _in_photo(box, tile), score or 0.0)
                pieces.setdefault(tile, []).append(piece)

    _, _, width, height = max(answers)  # the last tile ends in the photo's corner
    objects = sorted(_group_by_object(pieces), key=lambda object_pieces: -object_pieces[0].score)
    items = [_as_item(object_pieces, width, height) for object_pieces in objects]
    text = json.dumps([*items, *invalid_items], ensure_ascii=False)
    scored_tiles = {tile for tile, answer in answers.items() if answer.scores is not None}
    has_scores = scored_tiles and scored_tiles.issuperset(pieces)  # a server may give no log-probs
    scores = [object_pieces[0].score for object_pieces in objects] if has_scores else None
    looped = any(answer.looped for answer in answers.values())
    faulty_samples = sum(answer.faulty_samples for answer in answers.values())
    return Completion(
        text,
        truncated,
        scores=scores,
        looped=looped,
        repeats=num_repeats,
        weaker=_join_weaker(answers, pieces, class_of),
        faulty_samples=faulty_samples,
        lacks_voters=any(answer.lacks_voters for answer in answers.values()),
    )


def _join_weaker(
    answers: dict[Window, Completion], voted_pieces: dict[Window, list[Piece]], class_of: Callable[[dict], str]
) -> list[dict]:
    """Returns the weaker boxes of the tiles' votes as items of the whole photo, each with its score.

    An object that is in one tile's answer is left out, however weak it is in the others.
    """
    if not any(answer.weaker for answer in answers.values()):
        return []
    pieces = {}
    for tile, answer in answers.items():
        weaker = [
            Piece(tile, _label_of(item), class_of(item), _in_photo(item["bbox"], tile), item["score"])
            for item in answer.weaker
        ]
        pieces[tile] = voted_pieces.get(tile, []) + weaker
    voted = {piece for tile_pieces in voted_pieces.values() for piece in tile_pieces}
    objects = [object_pieces for object_pieces in _group_by_object(pieces) if voted.isdisjoint(object_pieces)]
    _, _, width, height = max(answers)
    return [_as_item(object_pieces, width, height) | {"score": object_pieces[0].score} for object_pieces in objects]


def _in_photo(box: Corners, tile: Window) -> Corners:
    """Converts a box from 0-1 of a tile to the photo's pixels."""
    left, top, right, bottom = tile
    width = right - left
    height = bottom - top
    return left + box[0] * width, top + box[1] * height, left + box[2] * width, top + box[3] * height


def _as_item(pieces: list[Piece], width: int, height: int) -> dict:
    """Returns an answer's item for an object: the box around its pieces, in 0-1 of a photo of this size."""
    lefts, tops, rights, bottoms = zip(*(piece.box for piece in pieces))
    box = min(lefts) / width, min(tops) / height, max(rights) / width, max(bottoms) / height
    return {"label": pieces[0].label, "bbox": [round(edge, 6) for edge in box]}


def _group_by_object(pieces: dict[Window, list[Piece]]) -> list[list[Piece]]:
    """Groups the tiles' pieces by object, and returns each object's pieces with the highest score first.

    Linked pieces are merged in the order of their IoU, the highest first. Two pieces of one tile are never merged.
    """
    object_of = {piece: [piece] for tile_pieces in pieces.values() for piece in tile_pieces}
    for _, first, second in sorted(_links(pieces), reverse=True):
        merged = sorted(object_of[first] + object_of[second], key=lambda piece: -piece.score)
        tiles = {piece.tile for piece in merged}
        if len(tiles) == len(merged):
            object_of.update(dict.fromkeys(merged, merged))
    return [object_pieces for piece, object_pieces in object_of.items() if piece == object_pieces[0]]


def _links(pieces: dict[Window, list[Piece]]) -> list[tuple[float, Piece, Piece]]:
    """Returns (IoU, piece, piece) for pieces of two tiles that have one class and an IoU of SAME_OBJECT or more.

    The IoU is taken within the strip that both tiles see, since neither tile knows what lies beyond its edge.
    """
    links = []
    for first_tile, second_tile in combinations(pieces, 2):
        strip = _intersection(first_tile, second_tile)
        if not has_area(strip):
            continue
        for first, second in product(pieces[first_tile], pieces[second_tile]):
            agreement = iou(_intersection(first.box, strip), _intersection(second.box, strip))
            if first.class_name == second.class_name and agreement >= SAME_OBJECT:
                links.append((agreement, first, second))
    return links


def _intersection(a: Corners, b: Corners) -> Corners:
    return max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])
