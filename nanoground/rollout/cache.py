"""A token tree that grows: each pass runs only its new tokens, and a cache stands for their ancestors.

A group has one row of keys and values. Its prompt stands there once, and after it its n sequences take turns:

    slot    0  1  2  3  4  5  6  7  8        . is padding, p the prompt, a and b the two sequences;
    token   .  p  p  p  a  b  a  b  a        t counts from the prompt's end
    t      -4 -3 -2 -1  0  0  1  1  2

A rejected token is a dead leaf: no later token sees it, and the next token at its place overwrites it.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanoground.model.attention import padded
from nanoground.model.devices import upload
from nanoground.model.families.base import Family
from nanoground.model.samples import Prompt, Sample, Sampling
from nanoground.model.tree import Tree
from nanoground.rollout.sampler import Sequence

GROWTH = 64  # slots that a row grows by


class Cache:
    """For passes in which a sequence has at most `width` new tokens."""

    def __init__(self, prompts: list[Prompt], sampling: Sampling, width: int, family: Family, device: torch.device):
        self.prompts, self.n, self.width, self.family, self.device = prompts, sampling.n, width, family, device
        self.lengths = np.array([len(prompt.ids) for prompt in prompts])  # [P]
        self.start = self.slots = int(self.lengths.max())
        self.groups = np.arange(len(prompts))  # [R] those that still have a row
        ahead = [family.positions(p, len(p.ids) + sampling.max_tokens)[..., len(p.ids) :] for p in prompts]
        self.positions = np.stack(ahead, axis=-2)  # [..., P, T]
        self.keys_and_values: dict[nn.Module, Tensor] = {}  # [2, R, heads, slots, D]
        self.inputs: dict[nn.Module, Tensor] = {}  # of a convolution, [P, n, width + steps, H]: a ring, indexed by t

    def store(self, module: nn.Module, key: Tensor, value: Tensor, rows: Tensor, slots: Tensor) -> Tensor:
        if module not in self.keys_and_values:
            self.keys_and_values[module] = value.new_zeros(2, len(self.groups), key.shape[1], self.slots, key.shape[2])
        self.keys_and_values[module][:, rows, :, slots] = torch.stack([key.to(value.dtype), value], dim=1)
        return self.keys_and_values[module]

    def resize(self, groups: np.ndarray, slots: int) -> None:
        """Keep the rows of `groups` only, with at least so many slots."""
        more = GROWTH * math.ceil(slots / GROWTH) - self.slots if slots > self.slots else 0
        if more or len(groups) < len(self.groups):
            rows = upload(self.groups.searchsorted(groups), self.device)
            for module, held in self.keys_and_values.items():
                self.keys_and_values[module] = F.pad(held.index_select(1, rows), (0, 0, 0, more))
            self.groups, self.slots = groups, self.slots + more


class Trunks(Tree):
    """The prompts of some of a cache's groups. Their pass fills it."""

    def __init__(self, cache: Cache, groups: list[int]):
        super().__init__([Sample(cache.prompts[group], [0]) for group in groups], cache.family.positions, cache.device)
        lengths = cache.lengths[groups]
        slots = np.concatenate([np.arange(cache.start - length, cache.start) for length in lengths])
        places = np.stack([np.concatenate(self.paths), np.repeat(groups, lengths), slots])
        self.cache, (self.nodes, self.rows, self.slots) = cache, upload(places, self.device)
        self.groups, self.tips = upload(np.array([groups, [path[-1] for path in self.paths]]), self.device)

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
        self.cache.store(module, key[self.nodes], value[self.nodes], self.rows, self.slots)
        return super().attend(module, query, key, value, *options)

    def earlier(self, module: nn.Module, x: Tensor, steps: int) -> list[Tensor]:
        cache, earlier = self.cache, super().earlier(module, x, steps)
        if module not in cache.inputs:
            cache.inputs[module] = x.new_zeros(len(cache.prompts), cache.n, cache.width + steps, x.shape[1])
        last = [one[self.tips] for one in [x, *earlier][:steps]]  # at t = -1, -2, ...
        cache.inputs[module][self.groups, :, -steps:] = torch.stack(last[::-1], dim=1)[:, None]
        return earlier


class Leaves(Tree):
    """The new tokens of one pass: each running sequence's last token, and its draft."""

    def __init__(self, cache: Cache, sequences: list[Sequence]):
        self.cache, self.device, self.images = cache, cache.device, []
        new = [(s.number, t, token) for s in sequences for t, token in enumerate(s.ids[-1:] + s.draft, len(s.ids) - 1)]
        number, self.t, self.keys = np.array(new).T.copy()  # [N] each
        self.group, self.member = np.divmod(number, cache.n)
        groups, firsts, rows = np.unique(self.group, return_index=True, return_inverse=True)
        slots = cache.start + self.t * cache.n + self.member
        cache.resize(groups, int(slots.max()) + 1)
        self.positions = upload(np.ascontiguousarray(cache.positions[..., self.group, self.t]), self.device)
        self.by_row, real = padded(np.split(np.arange(len(new)), firsts[1:]))  # [R, Q] each row's tokens
        self.queries = upload(self.by_row, self.device)
        self.rows, self.slots, self.outputs = upload(np.stack([rows, slots, np.flatnonzero(real)]), self.device)
        self._masks: dict[int | None, Tensor] = {}
        self._ancestors = {}

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        keys, values = self.cache.store(module, key, value, self.rows, self.slots)
        share = query.shape[1] // key.shape[1]  # heads that share their keys run as more queries, so nothing is copied
        if window not in self._masks:
            self._masks[window] = self._sees(self.by_row.repeat(share, axis=1), window).to(value.dtype).log()[:, None]
        query = query.to(value.dtype)[self.queries].unflatten(2, (-1, share)).transpose(1, 2).flatten(2, 3)
        output = F.scaled_dot_product_attention(query, keys, values, self._masks[window], scale=scale)
        return output.unflatten(2, (-1, share)).transpose(1, 2).flatten(2, 3).flatten(0, 1)[self.outputs]

    def _sees(self, nodes: np.ndarray, window: int | None) -> Tensor:
        """[R, Q] → [R, Q, slots] which slots hold a node's ancestors, or itself."""
        cache, first = self.cache, -self.cache.lengths[self.group]
        first = np.maximum(first, self.t - window + 1) if window else first
        first, last, member = upload(np.stack([x[nodes, None] for x in (first, self.t, self.member)]), self.device)
        slot = np.arange(cache.slots) - cache.start
        t, owner = upload(np.stack([np.where(slot < 0, slot, slot // cache.n), slot % cache.n]), self.device)
        return (first <= t) & (t <= last) & ((t < 0) | (owner == member))

    def earlier(self, module: nn.Module, x: Tensor, steps: int) -> list[Tensor]:
        ring, size = self.cache.inputs[module].flatten(0, 2), self.cache.width + steps
        if steps not in self._ancestors:  # [1 + steps, N] the places of each node, its parent, and so on
            places = (self.group * self.cache.n + self.member) * size + (self.t - np.arange(1 + steps)[:, None]) % size
            self._ancestors[steps] = upload(places, self.device)
        ring[self._ancestors[steps][0]] = x
        return list(ring[self._ancestors[steps][1:]])
