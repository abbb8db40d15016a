"""The KV cache of the transformers engine: a token tree that grows, in which each pass runs only its new tokens.

A group is a prompt with its n sequences, and has one row of keys and values. The prompt stands there once, padded on
the left so that all prompts end at the same slot. After it the sequences take turns:

    slot    0  1  2  3  4  5  6  7  8        . is padding, p the prompt, a and b the two sequences;
    token   .  p  p  p  a  b  a  b  a        t counts a sequence's tokens from the prompt's end
    t      -4 -3 -2 -1  0  0  1  1  2

A drafted token that was rejected is a dead leaf: no later token sees it, and the next token in its slot overwrites it.

Shapes: P prompts, of which R still have a running sequence, and so a row; N tokens in a pass, at most Q of them in one
row; H numbers in a hidden state, and D in a head.
"""

import math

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

GROWTH = 64  # the rows grow by so many slots at a time


class Cache:
    """What each decoder layer remembers of earlier tokens, while `sampling.n` sequences of each prompt are decoded.

    `width` is the most new tokens that one sequence may have in a pass.
    """

    def __init__(self, prompts: list[Prompt], sampling: Sampling, width: int, family: Family, device: torch.device):
        self.prompts = prompts
        self.group_size = sampling.n
        self.width = width
        self.family = family
        self.device = device
        self.prompt_lengths = np.array([len(prompt.ids) for prompt in prompts])  # [P]
        self.prompt_end = int(self.prompt_lengths.max())  # the first slot after the prompts
        self.slot_count = self.prompt_end
        self.groups = np.arange(len(prompts))  # [R] the group in each row

        completion_positions = []
        for prompt in prompts:
            positions = family.positions(prompt, len(prompt.ids) + sampling.max_tokens)
            completion_positions.append(positions[..., len(prompt.ids) :])
        self.positions = np.stack(completion_positions, axis=-2)  # [..., P, max_tokens] the rotary position at each t

        # For each attention layer, [2, R, key heads, slots, D].
        self.keys_and_values: dict[nn.Module, Tensor] = {}
        # For each convolution, its last inputs: [P, n, ring size, H]. Token t stands at t modulo the ring's size.
        self.conv_inputs: dict[nn.Module, Tensor] = {}

    def store(self, module: nn.Module, key: Tensor, value: Tensor, rows: Tensor, slots: Tensor) -> Tensor:
        """Writes an attention layer's new keys and values, [N, key heads, D], into the [N] given rows and slots.

        Returns all that the layer has cached, [2, R, key heads, slots, D].
        """
        if module not in self.keys_and_values:
            _, heads, head_size = key.shape
            self.keys_and_values[module] = value.new_zeros(2, len(self.groups), heads, self.slot_count, head_size)
        cached = self.keys_and_values[module]
        cached[:, rows, :, slots] = torch.stack([key.to(value.dtype), value], dim=1)  # [N, 2, key heads, D]
        return cached

    def resize(self, groups: np.ndarray, slots_needed: int) -> None:
        """Drops the rows of all groups but `groups`, and lengthens the rest to at least `slots_needed` slots."""
        extra_slots = 0
        if slots_needed > self.slot_count:
            extra_slots = GROWTH * math.ceil(slots_needed / GROWTH) - self.slot_count
        if extra_slots or len(groups) < len(self.groups):
            kept_rows = upload(self.groups.searchsorted(groups), self.device)
            for module, cached in self.keys_and_values.items():
                self.keys_and_values[module] = F.pad(cached.index_select(1, kept_rows), (0, 0, 0, extra_slots))
            self.groups = groups
            self.slot_count += extra_slots

    def fork(self, leaders: list[int], followers: list[int], length: int) -> None:
        """Gives each follower what is cached of its leader's first `length` tokens. Both are sequences' numbers."""
        end = self.prompt_end + length * self.group_size
        self.resize(self.groups, end)
        groups, leader_members = np.divmod(leaders, self.group_size)  # [followers] each
        follower_members = np.mod(followers, self.group_size)
        indices = np.stack([groups, self.groups.searchsorted(groups), leader_members, follower_members])
        group, row, leader, follower = upload(indices, self.device)  # [followers] each
        for cached in self.keys_and_values.values():
            # [2, R, key heads, length, n, D] a view, so writing to it caches
            by_member = cached[:, :, :, self.prompt_end : end].unflatten(3, (length, self.group_size))
            by_member[:, row, :, :, follower] = by_member[:, row, :, :, leader]
        for inputs in self.conv_inputs.values():
            inputs[group, follower] = inputs[group, leader]


class PrefillTree(Tree):
    """The token tree of some groups' prompts. It runs like any tree, and fills the cache on the way."""

    def __init__(self, cache: Cache, groups: list[int]):
        # A sample's last token gets no node, so with a stand-in completion of one token the tree is the prompts'.
        samples = [Sample(cache.prompts[group], [0]) for group in groups]
        super().__init__(samples, cache.family.positions, cache.device)
        self.cache = cache

        # For each token of each prompt: its node, and its place in the cache. A shared node goes into several rows.
        lengths = cache.prompt_lengths[groups]
        nodes = np.concatenate(self.paths)
        rows = np.repeat(groups, lengths)
        slots = np.concatenate([np.arange(cache.prompt_end - length, cache.prompt_end) for length in lengths])
        self.nodes, self.rows, self.slots = upload(np.stack([nodes, rows, slots]), self.device)

        last_nodes = [path[-1] for path in self.paths]
        self.groups, self.last_nodes = upload(np.array([groups, last_nodes]), self.device)  # [groups] each

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """Caches the layer's keys and values, and then attends as any tree does."""
        self.cache.store(module, key[self.nodes], value[self.nodes], self.rows, self.slots)
        return super().attend(module, query, key, value, scale, window)

    def earlier(self, module: nn.Module, x: Tensor, steps: int) -> list[Tensor]:
        """Returns `x` at each node's `steps` ancestors as any tree does, and caches it at the prompts' ends."""
        cache = self.cache
        earlier = super().earlier(module, x, steps)
        if module not in cache.conv_inputs:
            ring_size = cache.width + steps
            cache.conv_inputs[module] = x.new_zeros(len(cache.prompts), cache.group_size, ring_size, x.shape[1])
        newest_first = [values[self.last_nodes] for values in [x, *earlier][:steps]]  # at t = -1, -2, ...
        prompt_tails = torch.stack(newest_first[::-1], dim=1)  # [groups, steps, H]
        cache.conv_inputs[module][self.groups, :, -steps:] = prompt_tails[:, None]  # the same for all n sequences
        return earlier


class DecodeTree(Tree):
    """The new tokens of one decoding pass: each running sequence's last token, and its draft.

    The decoder takes it like any tree, but these tokens' ancestors are in the cache. So it builds nothing of what
    `Tree` builds, and has its own `attend` and `earlier`. Making one also resizes the cache for the pass.
    """

    def __init__(self, cache: Cache, sequences: list[Sequence]):
        self.cache = cache
        self.device = cache.device
        self.images = []

        new_tokens = []
        for sequence in sequences:
            for t, token in enumerate(sequence.ids[-1:] + sequence.draft, start=len(sequence.ids) - 1):
                new_tokens.append((sequence.number, t, token))
        sequence_numbers, self.t, self.tokens = np.array(new_tokens).T.copy()  # [N] each
        self.group, self.member = np.divmod(sequence_numbers, cache.group_size)  # [N] each; a member is 0 to n - 1

        running_groups, first_of_row, rows = np.unique(self.group, return_index=True, return_inverse=True)
        slots = cache.prompt_end + self.t * cache.group_size + self.member  # [N]
        cache.resize(running_groups, int(slots.max()) + 1)
        self.positions = upload(np.ascontiguousarray(cache.positions[..., self.group, self.t]), self.device)

        # Attention runs row by row, so the tokens are laid out in a padded table.
        self.tokens_by_row, is_real = padded(np.split(np.arange(len(new_tokens)), first_of_row[1:]))  # [R, Q] each
        self.to_rows = upload(self.tokens_by_row, self.device)
        indices = np.stack([rows, slots, np.flatnonzero(is_real)])
        self.rows, self.slots, self.from_rows = upload(indices, self.device)  # [N] each
        self._masks: dict[int | None, Tensor] = {}  # by the size of the sliding window
        self._ring_places: dict[int, Tensor] = {}  # by the number of steps that a convolution looks back

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """Caches the new keys and values, and lets each token attend to its ancestors there. Returns [N, heads, D]."""
        keys, values = self.cache.store(module, key, value, self.rows, self.slots)  # [R, key heads, slots, D] each
        # The G heads that share a key head run as G times as many queries, so that the cache is never copied.
        heads_per_key = query.shape[1] // key.shape[1]
        if window not in self._masks:
            visible = self._visible_slots(self.tokens_by_row.repeat(heads_per_key, axis=1), window)  # [R, Q·G, slots]
            self._masks[window] = visible.to(value.dtype).log()[:, None]  # 0 where it is visible, and otherwise -inf

        query = query.to(value.dtype)[self.to_rows]  # [R, Q, heads, D]
        query = query.unflatten(2, (-1, heads_per_key))  # [R, Q, key heads, G, D]
        query = query.transpose(1, 2).flatten(2, 3)  # [R, key heads, Q·G, D]
        output = F.scaled_dot_product_attention(query, keys, values, self._masks[window], scale=scale)
        output = output.unflatten(2, (-1, heads_per_key))  # [R, key heads, Q, G, D]
        output = output.transpose(1, 2).flatten(2, 3)  # [R, Q, heads, D]
        return output.flatten(0, 1)[self.from_rows]

    def _visible_slots(self, queries: np.ndarray, window: int | None) -> Tensor:
        """Returns [R, Q, slots] whether a cache slot holds the query itself, or one of its ancestors in the `window`.

        `queries` is [R, Q] indices into this pass's tokens.
        """
        cache = self.cache
        oldest = -cache.prompt_lengths[self.group]  # [N] the lowest t that each token sees
        if window:
            oldest = np.maximum(oldest, self.t - window + 1)
        of_queries = np.stack([oldest[queries, None], self.t[queries, None], self.member[queries, None]])
        oldest_t, query_t, query_member = upload(of_queries, self.device)  # [R, Q, 1] each

        offset = np.arange(cache.slot_count) - cache.prompt_end  # [slots] negative in the prompt
        of_slots = np.stack([np.where(offset < 0, offset, offset // cache.group_size), offset % cache.group_size])
        slot_t, slot_member = upload(of_slots, self.device)  # [slots] each

        in_reach = (oldest_t <= slot_t) & (slot_t <= query_t)
        in_prompt_or_same_sequence = (slot_t < 0) | (slot_member == query_member)
        return in_reach & in_prompt_or_same_sequence

    def earlier(self, module: nn.Module, x: Tensor, steps: int) -> list[Tensor]:
        """Caches a convolution's new inputs `x`, [N, H], and returns its inputs 1 to `steps` tokens before each."""
        rings = self.cache.conv_inputs[module].flatten(0, 2)  # [P·n·ring size, H] a view, so writing to it caches
        if steps not in self._ring_places:
            ring_size = self.cache.width + steps
            ring_start = (self.group * self.cache.group_size + self.member) * ring_size  # [N]
            earlier_t = self.t - np.arange(1 + steps)[:, None]  # [1 + steps, N] each token's t, its parent's, and so on
            self._ring_places[steps] = upload(ring_start + earlier_t % ring_size, self.device)
        places = self._ring_places[steps]
        rings[places[0]] = x
        return list(rings[places[1:]])
