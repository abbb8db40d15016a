"""Attention over a packed sequence, in a few calls: blocks of similar shape are padded to one, and run as a batch."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nanoground.model.devices import upload

# The padding, in pairs of a query and a key, that costs about as much as one more call.
PAIRS_PER_CALL = {"cpu": 2**12, "cuda": 2**21}

Block = tuple[np.ndarray, np.ndarray]  # the places of some queries, and of the keys that they may see
Sees = Callable[[np.ndarray, np.ndarray], Tensor]


def group_by_shape(shapes: Sequence[tuple[int, int]], allowance: int) -> list[list[int]]:
    """The numbers of (queries, keys) shapes, in groups whose padding to their largest is at most `allowance` pairs."""
    groups: list[list[int]] = []
    height = width = used = 0
    for number in sorted(range(len(shapes)), key=lambda number: -shapes[number][1]):
        queries, keys = shapes[number]
        if not groups or (len(groups[-1]) + 1) * max(height, queries) * width - used - queries * keys > allowance:
            groups.append([])
            height, width, used = 0, keys, 0
        groups[-1].append(number)
        height, used = max(height, queries), used + queries * keys
    return groups


def padded(rows: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """[rows, longest], in which a row repeats its last entry; and which entries are its own."""
    lengths = np.array([len(row) for row in rows])[:, None]
    columns = np.arange(lengths.max())
    return np.concatenate(rows)[lengths.cumsum(0) - lengths + np.minimum(columns, lengths - 1)], columns < lengths


class Buckets:
    """Who attends to whom. Every token is a query of exactly one block. All indices are built on the host.

    `sees`: [B, Q, 1] queries, [B, 1, K] keys → [B, Q, K] on the device. Without it, a query sees its block's keys.
    """

    def __init__(self, blocks: Sequence[Block], device: torch.device, sees: Sees | None = None):
        self.shapes: list[tuple[int, int, int]] = []  # of each bucket: blocks, queries, keys
        self.masks: list[Tensor | None] = []  # [B, 1, Q or 1, K]
        queries, keys, real = [], [], []
        allowance = PAIRS_PER_CALL.get(device.type, PAIRS_PER_CALL["cuda"])
        for group in group_by_shape([(len(query), len(key)) for query, key in blocks], allowance):
            (query, real_query), (key, real_key) = (padded([blocks[i][side] for i in group]) for side in (0, 1))
            mask = None if real_key.all() else upload(real_key[:, None, None], device)
            if sees:
                visible = sees(query[:, :, None], key[:, None])[:, None]
                mask = visible if mask is None else visible & mask
            self.masks.append(mask)
            self.shapes.append((*query.shape, key.shape[1]))
            queries.append(query.ravel())
            keys.append(key.ravel())
            real.append(real_query.ravel())
        query, rows = np.concatenate(queries), np.flatnonzero(np.concatenate(real))

        def gather(index: np.ndarray, source: int) -> Tensor | None:
            """None where it would change nothing."""
            return None if np.array_equal(index, np.arange(source)) else upload(index, device)

        self.queries, self.outputs = gather(query, len(rows)), gather(rows[np.argsort(query[rows])], len(query))
        # Each bucket's keys; or None, where every block's keys are its queries.
        square = all(map(np.array_equal, queries, keys)) and all(q == k for _, q, k in self.shapes)
        self.keys = None if square else upload(np.concatenate(keys), device).split(list(map(len, keys)))

    @staticmethod
    def of_segments(lengths: Sequence[int], device: torch.device) -> "Buckets":
        """Consecutive stretches, such as images, each of which sees all of itself and nothing else."""
        places = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
        return Buckets([(one, one) for one in places], device)

    @torch.compiler.disable
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """[N, heads, D] → [N, heads, D]. Keys and values may have fewer heads."""

        def by_bucket(x: Tensor) -> Sequence[Tensor]:
            x = x if self.queries is None else x.index_select(0, self.queries)
            return x.split([count * size for count, size, _ in self.shapes]) if len(self.shapes) > 1 else [x]

        def run(number: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if self.keys:
                k, v = (x.index_select(0, self.keys[number]) for x in (k, v))
            if k.shape[1] < q.shape[1]:
                k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
            q, k, v = (x.unflatten(0, (self.shapes[number][0], -1)).transpose(1, 2) for x in (q, k, v))
            output = F.scaled_dot_product_attention(q, k, v, self.masks[number], scale=scale)
            return output.transpose(1, 2).flatten(0, 1)

        queries, key = by_bucket(query.to(value.dtype)), key.to(value.dtype)  # autocast leaves rotated ones in fp32
        if self.keys:
            # Blocks share keys, and copies for all of them would grow with the square of a row's length. So a bucket's
            # copies are not kept: the backward pass gathers them, and attends, again.
            again = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
            outputs = [again(number, q, key, value) for number, q in enumerate(queries)]
        else:
            outputs = list(map(run, range(len(queries)), queries, by_bucket(key), by_bucket(value)))
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return output if self.outputs is None else output.index_select(0, self.outputs)
