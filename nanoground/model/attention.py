"""Attention over a packed sequence, in a few calls.

A packed sequence holds many rows or images end to end. One attention call over all of it would spend most of its time
on pairs of tokens that may not see each other, and a call for each row would keep a GPU idle. So the tokens are cut
into blocks, each with only the keys that it may see. Blocks of similar shape are padded to one shape, and run as one
batch, which is called a bucket.

Shapes: N tokens, of D numbers a head; a bucket has B blocks, each padded to Q queries and K keys.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nanoground.model.devices import upload

# The padding, in pairs of a query and a key, that costs about as much as one more attention call.
PAIRS_PER_CALL = {"cpu": 2**12, "cuda": 2**21}

# [B, Q, 1] the queries' places, [B, 1, K] the keys' places → [B, Q, K] whether the query sees the key.
Visibility = Callable[[np.ndarray, np.ndarray], Tensor]


class Block(NamedTuple):
    """Some tokens of a packed sequence, and the tokens that they may attend to."""

    queries: np.ndarray  # places in the sequence
    keys: np.ndarray


class BucketShape(NamedTuple):
    """How many blocks a bucket holds, and how many queries and keys each of them is padded to."""

    blocks: int
    queries: int
    keys: int


def group_by_shape(shapes: Sequence[tuple[int, int]], allowance: int) -> list[list[int]]:
    """Groups (queries, keys) shapes that are alike, and returns each group's indices into `shapes`.

    Padding a group's members to its largest shape adds at most `allowance` pairs of a query and a key.
    """
    groups: list[list[int]] = []
    most_queries = most_keys = real_pairs = 0  # of the group that is being filled
    widest_first = sorted(range(len(shapes)), key=lambda index: -shapes[index][1])
    for index in widest_first:
        queries, keys = shapes[index]
        fits = False
        if groups:
            padded_pairs = (len(groups[-1]) + 1) * max(most_queries, queries) * most_keys
            fits = padded_pairs - (real_pairs + queries * keys) <= allowance
        if not fits:
            groups.append([])
            most_keys = keys
            most_queries = real_pairs = 0
        groups[-1].append(index)
        most_queries = max(most_queries, queries)
        real_pairs += queries * keys
    return groups


def padded(rows: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Stacks arrays of different lengths, filling each up with copies of its last entry.

    Returns the table, and a mask that is true for the entries that are no padding: [rows, longest] both.
    """
    lengths = np.array([len(row) for row in rows])[:, None]  # [rows, 1]
    starts = lengths.cumsum(0) - lengths  # [rows, 1] where each row begins once they are joined
    columns = np.arange(lengths.max())  # [longest]
    table = np.concatenate(rows)[starts + np.minimum(columns, lengths - 1)]
    return table, columns < lengths


class Buckets:
    """A plan of who attends to whom in a packed sequence. `attend` carries it out, with one call for each bucket.

    Every token must be a query of exactly one block. A query sees all the keys of its block, unless `visibility`
    says otherwise. All indices are built on the host, so nothing here waits for a GPU.
    """

    def __init__(self, blocks: Sequence[Block], device: torch.device, visibility: Visibility | None = None):
        self.shapes: list[BucketShape] = []
        self.masks: list[Tensor | None] = []  # for each bucket [B, 1, Q or 1, K], or None if everything is visible
        bucket_queries = []  # for each bucket [B·Q] places in the sequence
        bucket_keys = []  # for each bucket [B·K] places in the sequence
        bucket_is_real = []  # for each bucket [B·Q] whether the query is no padding

        allowance = PAIRS_PER_CALL.get(device.type, PAIRS_PER_CALL["cuda"])
        block_shapes = [(len(block.queries), len(block.keys)) for block in blocks]
        for members in group_by_shape(block_shapes, allowance):
            queries, is_real_query = padded([blocks[index].queries for index in members])  # [B, Q]
            keys, is_real_key = padded([blocks[index].keys for index in members])  # [B, K]
            mask = None if is_real_key.all() else upload(is_real_key[:, None, None], device)  # [B, 1, 1, K]
            if visibility:
                visible = visibility(queries[:, :, None], keys[:, None])[:, None]  # [B, 1, Q, K]
                mask = visible if mask is None else visible & mask
            self.masks.append(mask)
            self.shapes.append(BucketShape(len(members), queries.shape[1], keys.shape[1]))
            bucket_queries.append(queries.ravel())
            bucket_keys.append(keys.ravel())
            bucket_is_real.append(is_real_query.ravel())

        # One index lays the tokens out bucket after bucket. Another drops the padding, and restores their order.
        all_queries = np.concatenate(bucket_queries)
        real_rows = np.flatnonzero(np.concatenate(bucket_is_real))  # [N]
        rows_in_token_order = real_rows[np.argsort(all_queries[real_rows])]  # [N]
        self.to_buckets = _index_unless_identity(all_queries, len(real_rows), device)
        self.from_buckets = _index_unless_identity(rows_in_token_order, len(all_queries), device)

        # Where every block's keys are its queries, as for images, `to_buckets` lays out the keys too.
        all_square = all(shape.queries == shape.keys for shape in self.shapes)
        self.key_places: Sequence[Tensor] | None = None  # for each bucket [B·K]
        if not (all_square and all(map(np.array_equal, bucket_queries, bucket_keys))):
            sizes = [len(keys) for keys in bucket_keys]
            self.key_places = upload(np.concatenate(bucket_keys), device).split(sizes)

    @staticmethod
    def of_segments(lengths: Sequence[int], device: torch.device) -> "Buckets":
        """Returns the plan for consecutive segments, such as images, of which each sees itself and nothing else."""
        segments = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
        return Buckets([Block(places, places) for places in segments], device)

    @torch.compiler.disable
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Returns each token's attention output, [N, heads, D] like `query`. Keys and values may have fewer heads."""
        # Autocast leaves queries and keys in fp32 after their rotation.
        bucket_queries = self._split(query.to(value.dtype))
        key = key.to(value.dtype)
        outputs = []
        if self.key_places is None:
            by_bucket = zip(bucket_queries, self._split(key), self._split(value))
            for bucket, (queries, keys, values) in enumerate(by_bucket):
                outputs.append(self._attend_bucket(bucket, queries, keys, values, scale))
        else:
            # Blocks share keys, and copies for all of them would grow with the square of a row's length. So a bucket's
            # copies are not kept: the backward pass gathers them, and attends, again.
            attend_without_keeping = partial(
                checkpoint, self._attend_bucket, use_reentrant=False, preserve_rng_state=False
            )
            for bucket, queries in enumerate(bucket_queries):
                outputs.append(attend_without_keeping(bucket, queries, key, value, scale))
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]  # [all buckets' B·Q, heads, D]
        return output if self.from_buckets is None else output.index_select(0, self.from_buckets)

    def _split(self, tokens: Tensor) -> Sequence[Tensor]:
        """Splits [N, heads, D] into each bucket's padded queries, [B·Q, heads, D]."""
        if self.to_buckets is not None:
            tokens = tokens.index_select(0, self.to_buckets)
        if len(self.shapes) == 1:
            return [tokens]
        return tokens.split([shape.blocks * shape.queries for shape in self.shapes])

    def _attend_bucket(self, bucket: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Runs one bucket's attention, and returns [B·Q, heads, D] like `query`.

        `key` and `value` are the whole sequence's if there are `key_places`, and otherwise already the bucket's.
        """
        if self.key_places is not None:
            key = key.index_select(0, self.key_places[bucket])  # [B·K, key heads, D]
            value = value.index_select(0, self.key_places[bucket])
        heads_per_key = query.shape[1] // key.shape[1]
        if heads_per_key > 1:
            key = key.repeat_interleave(heads_per_key, dim=1)  # [B·K, heads, D]
            value = value.repeat_interleave(heads_per_key, dim=1)
        by_block = (self.shapes[bucket].blocks, -1)
        query = query.unflatten(0, by_block).transpose(1, 2)  # [B, heads, Q, D]
        key = key.unflatten(0, by_block).transpose(1, 2)  # [B, heads, K, D]
        value = value.unflatten(0, by_block).transpose(1, 2)  # [B, heads, K, D]
        output = F.scaled_dot_product_attention(query, key, value, self.masks[bucket], scale=scale)  # [B, heads, Q, D]
        return output.transpose(1, 2).flatten(0, 1)


def _index_unless_identity(index: np.ndarray, source_length: int, device: torch.device) -> Tensor | None:
    """Returns `index` on the device, or None if selecting by it from `source_length` rows would change nothing."""
    return None if np.array_equal(index, np.arange(source_length)) else upload(index, device)
