"""Encodes the prompts of rows in chunks of a bounded size, in worker processes that stay ahead of the model."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

from tqdm import tqdm

from nanoground.data.images import stored_size
from nanoground.data.prefetch import prefetch
from nanoground.data.rows import Row
from nanoground.errors import UserError
from nanoground.evaluation.parts import Part, PhotoReader, split_rows
from nanoground.evaluation.tiles import Window
from nanoground.model.policy import Policy
from nanoground.model.prompts import PromptEncoder
from nanoground.model.samples import Prompt

CHUNK_PROMPTS = 128
CHUNK_PIXELS = 40_000_000  # a pixel is held in up to 10 bytes, and a worker is two chunks ahead

Chunk = dict[Part, Prompt | UserError]  # each part's prompt, or why it cannot be run


def encoded_chunks(
    policy: Policy, rows: Sequence[Row], row_numbers: range, tile_size: int = 0, upside_down: bool = False
) -> Iterator[Chunk]:
    """Yields the encoded prompts of these rows chunk by chunk, and shows a progress bar."""
    chunk_encoder = ChunkEncoder(rows, policy.encoder, upside_down)
    chunks = plan_chunks(policy, rows, row_numbers, tile_size)
    disable = None if policy.world.is_main else True  # with None, tqdm draws only on a terminal
    with tqdm(desc="answers", total=len(row_numbers), leave=False, delay=2, disable=disable) as bar:
        for chunk in prefetch(chunk_encoder, chunks, policy.loader_workers):
            yield chunk
            bar.update(sum(part.is_last for part in chunk))


def plan_chunks(policy: Policy, rows: Sequence[Row], row_numbers: range, tile_size: int) -> Iterator[list[Part]]:
    """Splits rows into parts, and yields the lists of parts that are encoded and answered together.

    A list ends at --rollout_batch_size or CHUNK_PROMPTS parts, or once its resized images exceed CHUNK_PIXELS.
    """
    most_prompts = min(policy.args.rollout_batch_size, CHUNK_PROMPTS)
    parts: list[Part] = []
    pixels: dict[tuple[str, Window | None], int] = {}  # of each image in the chunk, as the model sees it
    for part in split_rows(rows, row_numbers, tile_size):
        parts.append(part)
        for path in rows[part.row_number].images:
            with suppress(UserError, ValueError):  # the encoder will say why
                size = (tile_size, tile_size) if part.tile else stored_size(path)
                pixels[path, part.tile] = math.prod(policy.family.target_size(size) or size)
        if len(parts) == most_prompts or sum(pixels.values()) > CHUNK_PIXELS:
            yield parts
            parts = []
            pixels = {}
    if parts:
        yield parts


class ChunkEncoder:
    """A torch data set whose keys are lists of parts: `chunk_encoder[parts]` returns their encoded prompts."""

    def __init__(self, rows: Sequence[Row], encoder: PromptEncoder, upside_down: bool = False):
        self.rows = rows
        self.encoder = encoder
        self.photos = PhotoReader(upside_down)

    def __getitem__(self, parts: Sequence[Part]) -> Chunk:
        encode_image = cache(self.photos.encode)  # the chunk's rows on one image share it
        chunk: Chunk = {}
        for part in parts:
            try:
                row = self.rows[part.row_number]
                images = [encode_image(self.encoder, path, part.tile) for path in row.images]
                chunk[part] = self.encoder.encode(row, images)
            except UserError as error:
                chunk[part] = UserError(str(error))  # the first error's traceback would hold the photo
        return chunk


def runnable(chunk: Chunk) -> dict[Part, Prompt]:
    """Returns the prompts of a chunk, without the parts that could not be encoded."""
    return {part: prompt for part, prompt in chunk.items() if isinstance(prompt, Prompt)}
