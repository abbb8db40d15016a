"""The benchmark's rows."""

from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

from nanoground.data.examples import Example, to_row
from nanoground.data.rows import Row, write_rows
from nanoground.data.targets import Box

PROSE = "Describe this image in detail, in at least five long sentences."  # so that answers run to the limit
ONE_SHAPE = [(576, 416)]
# 19 shapes at LFM2.5-VL's limits of 64 to 256 tokens, in tokens across and down; three of them come twice.
MIXED_SHAPES = [
    (32 * across, 32 * down)
    for across, down in [
        *((18, 13), (13, 18), (16, 16), (19, 13), (13, 19), (20, 12), (12, 20), (21, 12), (17, 15), (15, 17), (18, 14)),
        *((14, 18), (22, 11), (16, 12), (12, 16), (15, 11), (24, 10), (14, 14), (12, 9), (18, 13), (19, 13), (16, 16)),
    ]
]
MIXED_COUNTS = (1, 4, 2, 3, 4, 2, 3, 3)  # images in each of 8 prompts: 22, as in MGrounding's several to a question


def noise_images(folder: Path, sizes: Sequence[tuple[int, int]], total: int) -> list[str]:
    rng, paths = np.random.default_rng(0), []
    for number, size in zip(range(total), cycle(sizes)):
        paths.append(str(folder / f"{number}.jpg"))
        Image.fromarray(rng.integers(0, 256, (13, 18, 3), dtype=np.uint8)).resize(size).save(paths[-1])
    return paths


def write_data(folder: Path, images: list[str], counts: Sequence[int], boxes: Sequence[int] = (1,)) -> str:
    """The images, dealt out by `counts` in turn. Each share gets a row for each of `boxes`, of so many; 0 is prose."""
    rng, rows, left = np.random.default_rng(0), list[Row](), iter(images)
    for size in cycle(counts):
        if not (own := list(islice(left, size))):
            break
        for name, many in zip(("red circle", "blue square", "green triangle", "yellow circle"), boxes):
            label, corners = "blue squares" if many > 1 else name, rng.uniform(0, 0.499, (many, 4)) + [0, 0, 0.5, 0.5]
            answer = [Box(label, tuple(one), 0 if size > 1 else None) for one in corners]
            example = Example(str(len(rows)), "", own, answer or "A blur.", label, "" if many else PROSE)
            rows.append(to_row(example, format_hint=False))
    write_rows(folder / "rows.jsonl", rows)
    return str(folder / "rows.jsonl")


def mixed_data(folder: Path, prompts: int) -> str:
    """Prompts with 2.75 images each on average, of mixed shapes."""
    total = sum(islice(cycle(MIXED_COUNTS), prompts))
    return write_data(folder, noise_images(folder, MIXED_SHAPES, total), MIXED_COUNTS)
