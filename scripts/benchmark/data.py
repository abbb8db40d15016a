"""Makes the benchmark's photos and rows, which hold noise and random boxes."""

from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

from nanoground.data.examples import Example, to_row
from nanoground.data.fingerprints import unread
from nanoground.data.rows import Row, write_rows
from nanoground.data.targets import Box
from nanoground.data.trained_photos import store_beside

PROSE = "Describe this image in detail, in at least five long sentences."  # so that answers run to the limit
LABELS = ("red circle", "blue square", "green triangle", "yellow circle")  # one for each question on a photo
ONE_SHAPE = [(576, 416)]
# These are 19 shapes within LFM2.5-VL's limits of 64 to 256 tokens, in tokens across and down. Three come twice.
# fmt: off
SHAPES_IN_TOKENS = [
    (18, 13), (13, 18), (16, 16), (19, 13), (13, 19), (20, 12), (12, 20), (21, 12), (17, 15), (15, 17), (18, 14),
    (14, 18), (22, 11), (16, 12), (12, 16), (15, 11), (24, 10), (14, 14), (12, 9), (18, 13), (19, 13), (16, 16),
]
# fmt: on
MIXED_SHAPES = [(32 * across, 32 * down) for across, down in SHAPES_IN_TOKENS]
MIXED_COUNTS = (1, 4, 2, 3, 4, 2, 3, 3)  # images in each of 8 prompts; MGrounding too has several to a question


def noise_images(folder: Path, sizes: Sequence[tuple[int, int]], total: int) -> list[str]:
    """Writes `total` JPEG files of smooth noise, which take the `sizes` in turn, and returns their paths."""
    rng = np.random.default_rng(0)
    paths = []
    for number, size in zip(range(total), cycle(sizes)):
        path = str(folder / f"{number}.jpg")
        pixels = rng.integers(0, 256, (13, 18, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize(size).save(path)
        paths.append(path)
    return paths


def write_data(
    folder: Path, images: list[str], images_per_prompt: Sequence[int], boxes_per_answer: Sequence[int] = (1,)
) -> str:
    """Writes rows.jsonl with questions about the images, and returns its path.

    The images are cut into groups, whose sizes repeat `images_per_prompt`. A group gets one row for each number in
    `boxes_per_answer`, whose answer has that many random boxes. For the number 0 the row asks for prose.
    """
    rng = np.random.default_rng(0)
    rows: list[Row] = []
    unused_images = iter(images)
    for group_size in cycle(images_per_prompt):
        group = list(islice(unused_images, group_size))
        if not group:
            break
        image_id = 0 if group_size > 1 else None
        for singular_label, box_count in zip(LABELS, boxes_per_answer):
            label = "blue squares" if box_count > 1 else singular_label
            all_corners = rng.uniform(0, 0.499, (box_count, 4)) + [0, 0, 0.5, 0.5]  # x2 > x1 and y2 > y1
            boxes = [Box(label, tuple(corners), image_id) for corners in all_corners]
            if boxes:
                example = Example(str(len(rows)), "", group, boxes, label, "")
            else:
                example = Example(str(len(rows)), "", group, "A blur.", label, PROSE)
            rows.append(to_row(example, format_hint=False))
    write_rows(folder / "rows.jsonl", rows)
    # With fingerprints beside the rows, a trainer hashes no photo. So it needs no ImageHash, which a GPU node may lack.
    store_beside(folder / "rows.jsonl", np.concatenate([unread(path) for path in images]))
    return str(folder / "rows.jsonl")


def mixed_data(folder: Path, prompts: int) -> str:
    """Writes that many rows, with 2.75 images of mixed shapes each on average, and returns the file's path."""
    total_images = sum(islice(cycle(MIXED_COUNTS), prompts))
    return write_data(folder, noise_images(folder, MIXED_SHAPES, total_images), MIXED_COUNTS)
