"""What follows from the rows where no flag says it: the batch, the run's length, and the room for an answer."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from nanoground.data.chats import REASONING, text_of
from nanoground.data.classes import DETECTION_TASKS, is_tiled
from nanoground.data.images import image_size
from nanoground.data.rows import Row, Rows
from nanoground.data.transform_rules import boxes_in, image_of
from nanoground.data.transforms import Transforms, move_boxes
from nanoground.errors import UserError, warn
from nanoground.model.policy import Policy
from nanoground.parser import Args

SMALLEST_BATCH, MOST_EPOCHS = 8, 30
EVALUATIONS, LEAST_EVAL_STEPS = 10, 20  # in a short run
MEASURED_ROWS, MEASURED_PHOTOS = 20_000, 1_000
COVERED = 0.999  # of the answers, so that a few outliers do not size a large run; under 1,000 rows, all
CROWD_ROOM = 1.5  # a new photo may hold more objects than any labelled one
LEAST_PIXELS = 4  # of a target's side, as the model sees it


def fit_schedule(args: Args, rows: int, batch_flag: str) -> None:
    """Where the defaults would give fewer than --min_steps, halve the batch, and then add epochs."""
    batch = vars(args)[batch_flag]
    while batch_flag not in args.typed and batch > SMALLEST_BATCH and rows < batch * args.min_steps:
        batch = vars(args)[batch_flag] = max(SMALLEST_BATCH, batch // 2)
    steps_per_epoch = math.ceil(rows / batch)
    if "epochs" not in args.typed and args.max_steps is None:
        args.epochs = max(args.epochs, min(MOST_EPOCHS, math.ceil(args.min_steps / steps_per_epoch)))
    if "eval_steps" not in args.typed and args.min_steps:
        steps = args.epochs * steps_per_epoch if args.max_steps is None else args.max_steps
        args.eval_steps = min(args.eval_steps, max(LEAST_EVAL_STEPS, math.ceil(steps / EVALUATIONS)))


def _some(rows: Rows, count: int) -> range:
    return range(0, len(rows), math.ceil(len(rows) / count))


def answer_lengths(policy: Policy, rows: Rows) -> list[tuple[int, Row]]:
    """The tokens of the answers, end of turn included, of rows from all over a file; with tiles, of a tile of each."""
    if side := policy.settings.tile_size:
        tiles, some = Transforms((), 0, seed=0), [rows[i] for i in _some(rows, MEASURED_PHOTOS)]
        some = [move_boxes(row, tiles.views([row], 0, row.images, side)) if is_tiled(row) else row for row in some]
    else:
        some = [rows.as_written(i) for i in _some(rows, MEASURED_ROWS)]
    # Boxes in pixels depend on the image's size, which is not read here; any of three digits is as good.
    answers = [policy.encoder.boxes.to_model(row.messages[-1:], [(999, 999)] * max(1, len(row.images))) for row in some]
    texts = [answer.get(REASONING, "") + text_of(answer) for (answer,) in answers]
    encoded = policy.encoder.tokenizer(texts, add_special_tokens=False)["input_ids"]
    return [(len(ids) + 1, row) for ids, row in zip(encoded, some)]


def fit_answer_length(policy: Policy, rows: Rows, sampled: Sequence[Rows], fixed: bool) -> None:
    """Store room for the answers with the model. Unless `fixed`, --max_completion_length grows to it.

    `sampled`: the files that the model will answer in this run. It cannot get right what it may not write.
    """
    args, lengths = policy.args, {each: answer_lengths(policy, each) for each in {rows, *sampled}}
    room = policy.settings.max_completion_length
    for own in lengths.values():
        needed = [length * (CROWD_ROOM if row.task in DETECTION_TASKS else 1) for length, row in own]
        room = max(room, 32 * math.ceil(np.quantile(needed, COVERED, method="higher") / 32))
    if not fixed and room > args.max_completion_length:
        args.max_completion_length = room
        policy.world.print(f"answers get up to {room:,} tokens (--max_completion_length)")
    policy.settings = replace(policy.settings, max_completion_length=max(room, args.max_completion_length))
    for own in (lengths[each] for each in sampled if policy.world.is_main):
        if count := sum(length > args.max_completion_length for length, _ in own):
            longest, row = max(own, key=lambda pair: pair[0])
            warn(
                f"{count:,} of {len(own):,} answers are longer than --max_completion_length "
                f"{args.max_completion_length}, so they cannot be written. {longest} would fit all; see {row.where}"
            )


def check_target_sizes(policy: Policy, rows: Rows) -> None:
    """Refuse to teach boxes around what the model cannot see. A typed `--tile_size 0` insists."""
    side, some = policy.settings.tile_size, [rows[i] for i in _some(rows, MEASURED_PHOTOS // 4)]
    if policy.args.tile_size and not any(map(is_tiled, some)):
        raise UserError(f'--tile_size is for detection rows: one image, and a "task" of {", ".join(DETECTION_TASKS)}')
    sides = []
    for row in some:
        for box, _, _ in boxes_in(row.solution):
            with suppress(UserError, ValueError):  # the encoder will drop the row, and say why
                width, height = image_size(image_of(box, row.images) or "")
                shown = (min(side, width), min(side, height)) if side and is_tiled(row) else (width, height)
                seen, (x1, y1, x2, y2) = policy.family.target_size(shown) or shown, box["bbox"]
                sides.append(math.sqrt((x2 - x1) * width * (y2 - y1) * height * math.prod(seen) / math.prod(shown)))
    if sides and (median := np.median(sides)) < LEAST_PIXELS and policy.args.tile_size != 0:
        raise UserError(
            f"{rows.path}: most targets are too small to learn: the median one is {median:.1f} pixels across, once its "
            f"photo is scaled for the model.\nGive {'a smaller ' if side else ''}--tile_size, about 10 times an "
            "object's side in the photo, or raise --max_image_tokens. --tile_size 0 keeps whole photos anyway."
        )
