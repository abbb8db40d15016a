"""Whether the model can learn the rows' targets: it needs room to write them, and enough pixels to see them."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nanoground.data.chats import REASONING, text_of
from nanoground.data.classes import DETECTION_TASKS, is_tiled
from nanoground.data.images import image_size, stored_size
from nanoground.data.rows import Row, Rows
from nanoground.data.transform_rules import boxes_in, image_of
from nanoground.data.transforms import Transforms, move_boxes
from nanoground.errors import UserError, warn
from nanoground.model.policy import Policy
from nanoground.model.settings import Settings

MEASURED_ROWS = 20_000  # of a file, where only their text is read
MEASURED_PHOTOS = 1_000  # of a file, where their photos are opened
COVERED_SHARE = 0.999  # of the answers, so that a few outliers do not size a large run; under 1,000 rows, all
CROWD_ROOM = 1.5  # a new photo may hold more objects than any labelled one
MIN_PIXELS = 4  # of a target's side, as the model sees it


class AnswerLength(NamedTuple):
    tokens: int  # with the end of the turn
    row: Row


def fit_completion_length(policy: Policy, rows: Rows, answered: Sequence[Rows], min_length: int) -> int:
    """Returns the most tokens that a completion may have, which is --max_completion_length if that is given.

    Otherwise it is the largest of `min_length`, the room that the targets need, and any unusually large room that an
    earlier stage stored in the model. The policy's settings, and so every checkpoint, get that room or the result,
    whichever is larger.

    `answered` holds the files that the model will answer in this run. Their targets are measured along with those of
    `rows`, and a warning names those that do not fit.
    """
    lengths = {file: answer_lengths(policy, file) for file in {rows, *answered}}
    room = max(map(_room_for, lengths.values()))
    stored_room = policy.settings.max_completion_length
    if stored_room > Settings().max_completion_length:  # an earlier stage's targets needed more than is usual
        room = max(room, stored_room)

    limit = policy.args.max_completion_length
    if limit is None:
        limit = max(min_length, room)
        if limit > min_length:
            policy.world.print(f"answers get up to {limit:,} tokens (--max_completion_length)")
    policy.settings = replace(policy.settings, max_completion_length=max(stored_room, room, limit))

    if policy.world.is_main:
        for file in answered:
            _warn_of_long_answers(lengths[file], limit)
    return limit


def answer_lengths(policy: Policy, rows: Rows) -> list[AnswerLength]:
    """Returns the tokens of each answer, with its reasoning, for evenly spaced rows of a file.

    With tiles, a row's answer holds only the boxes of one random tile.
    """
    tile_size = policy.settings.tile_size
    if tile_size:
        measured = [_one_tile_of(rows[i], tile_size) for i in _spread_over(rows, MEASURED_PHOTOS)]
    else:
        measured = [rows.as_written(i) for i in _spread_over(rows, MEASURED_ROWS)]
    texts = []
    for row in measured:
        # Boxes in pixels depend on the image's size, which is not read here. Any size of three digits is as good.
        sizes = [(999, 999)] * max(1, len(row.images))
        (answer,) = policy.encoder.boxes.to_model(row.messages[-1:], sizes)
        texts.append(answer.get(REASONING, "") + text_of(answer))
    encoded = policy.encoder.tokenizer(texts, add_special_tokens=False)["input_ids"]
    return [AnswerLength(len(ids) + 1, row) for ids, row in zip(encoded, measured)]


def _spread_over(rows: Rows, count: int) -> range:
    """Returns the indices of at most `count` rows, evenly spaced."""
    return range(0, len(rows), math.ceil(len(rows) / count))


def _one_tile_of(row: Row, tile_size: int) -> Row:
    """Returns the row with the boxes of one random tile of its photo. A row that is never tiled stays as it is."""
    if not is_tiled(row):
        return row
    views = Transforms((), 0, seed=0).views([row], 0, row.images, tile_size)
    return move_boxes(row, views)


def _room_for(lengths: list[AnswerLength]) -> int:
    """Returns a length that holds COVERED_SHARE of these answers, rounded up to a multiple of 32 tokens.

    The length of a detection row's answer is first multiplied by CROWD_ROOM.
    """
    needed = [tokens * CROWD_ROOM if row.task in DETECTION_TASKS else tokens for tokens, row in lengths]
    covered = np.quantile(needed, COVERED_SHARE, method="higher")
    return 32 * math.ceil(covered / 32)


def _warn_of_long_answers(lengths: list[AnswerLength], limit: int) -> None:
    too_long = [length for length in lengths if length.tokens > limit]
    if too_long:
        longest = max(too_long, key=lambda length: length.tokens)
        warn(
            f"{len(too_long):,} of {len(lengths):,} answers are longer than --max_completion_length {limit}, "
            f"so they cannot be written. {longest.tokens} would fit all; see {longest.row.where}"
        )


def check_target_sizes(policy: Policy, rows: Rows) -> None:
    """Refuses rows whose median box is under MIN_PIXELS across, once the photo is scaled for the model.

    `--tile_size 0` skips this check. A --tile_size is refused too, if none of the measured rows can be tiled.
    """
    measured = [rows[i] for i in _spread_over(rows, MEASURED_PHOTOS // 4)]
    if policy.args.tile_size and not any(map(is_tiled, measured)):
        raise UserError(
            f'--tile_size is for detection rows: one image, and a "task" of {", ".join(DETECTION_TASKS)}. For '
            'these rows, raise --max_image_tokens instead: one tile cannot tell which is "the second button".'
        )
    if policy.args.tile_size == 0:
        return
    sides = [side for row in measured for side in _target_sides(policy, row)]
    if sides and np.median(sides) < MIN_PIXELS:
        median = float(np.median(sides))
        raise UserError(
            f"{rows.path}: most targets are too small to learn: the median one is {median:.1f} pixels across, once "
            f"its photo is scaled for the model.\n{_how_to_enlarge(policy, measured, median)} "
            "Pass --tile_size 0 to skip this check."
        )


def _how_to_enlarge(policy: Policy, rows: Sequence[Row], median_side: float) -> str:
    """Returns advice on how to show the model these rows' targets larger. Tiles suit only detection rows."""
    if sum(map(is_tiled, rows)) > len(rows) / 2:
        tiles = "a smaller --tile_size" if policy.settings.tile_size else "--tile_size"
        return f"Give {tiles}, about 10 times an object's side in the photo, or raise --max_image_tokens."
    tokens_now = max(policy.family.estimate_tokens(stored_size(path)) for row in rows for path in row.images)
    tokens = 100 * math.ceil(tokens_now * (2 * MIN_PIXELS / median_side) ** 2 / 100)  # tokens grow with the area
    if tokens >= policy.args.max_prompt_length:
        return "Crop the photos around their targets: whole ones would need more tokens than --max_prompt_length."
    return f"Give --max_image_tokens {tokens}, or crop the photos around their targets."


def _target_sides(policy: Policy, row: Row) -> list[float]:
    """Returns the size of each of a row's boxes as the model sees it: the side of a square of its area, in pixels."""
    tile_size = policy.settings.tile_size
    sides = []
    for box, _, _ in boxes_in(row.solution):
        with suppress(UserError, ValueError):  # the encoder will drop the row, and say why
            width, height = image_size(image_of(box, row.images) or "")
            shown = (min(tile_size, width), min(tile_size, height)) if tile_size and is_tiled(row) else (width, height)
            scaled = policy.family.target_size(shown) or shown
            x1, y1, x2, y2 = box["bbox"]
            area = (x2 - x1) * width * (y2 - y1) * height
            sides.append(math.sqrt(area * math.prod(scaled) / math.prod(shown)))
    return sides
