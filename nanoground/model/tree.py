"""The token tree: a micro-batch as one flat sequence in which every shared prefix stands once.

    prompt ─┬─ [{"label": "car", "bbox": [0. ─┬─ 12, ...
            │                                 └─ 31, ...
            └─ []

Each token has a parent. Its position is that of its own sequence, it attends to its ancestors, and a convolution
reads its ancestors in place of its neighbours. So its hidden state is what it would be in a row of its own.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.modeling_layers import GradientCheckpointingLayer

from nanoground.model.attention import Block, Buckets
from nanoground.model.devices import upload
from nanoground.model.samples import EncodedImage, Prompt, Sample

BLOCK = {"cpu": 128, "cuda": 512}  # queries that attend to one set of keys


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


def count_nodes(paths: list[list[int]]) -> int:
    paths = sorted(paths)
    return sum(len(path) - common_prefix(before, path) for before, path in zip([[], *paths], paths))


def number_features(prompts: Sequence[Prompt]) -> tuple[list[EncodedImage], dict[Prompt, list[int]]]:
    """The prompts' distinct images, and each prompt's ids with -1 - k where the k-th of their features belongs."""
    images = list({image.key: image for prompt in prompts for image in prompt.images}.values())
    start = dict(zip((image.key for image in images), np.cumsum([0] + [p.features for p in images])))
    keys = {}
    for prompt in dict.fromkeys(prompts):
        ids = np.array(prompt.ids)
        if prompt.images:
            ids[prompt.slots] = -1 - np.concatenate([start[p.key] + np.arange(p.features) for p in prompt.images])
        keys[prompt] = ids.tolist()
    return images, keys


class Tree:
    """Nodes are in depth-first order: j is an ancestor of i, or i itself, exactly when j <= i < end[j]."""

    def __init__(self, samples: Sequence[Sample], positions: Callable[[Prompt, int], np.ndarray], device: torch.device):
        self.device = device
        self.images, keys = number_features([sample.prompt for sample in samples])
        paths = [(keys[sample.prompt] + sample.ids)[:-1] for sample in samples]  # a last token predicts nothing

        # In sorted order, a sequence shares its longest prefix with the one just before it.
        tokens: list[int] = []
        parents: list[int] = []
        depths: list[int] = []
        places = []
        end = np.zeros(sum(map(len, paths)), dtype=np.int64)
        edges: dict[tuple[int, int], int] = {}  # (node, the token that it must predict) → its number
        edge_of = np.zeros((len(samples), max(len(sample.scored) for sample in samples)), dtype=np.int64)
        self.paths: list[list[int]] = [[] for _ in samples]  # each sample's nodes
        before: list[int] = []
        nodes: list[int] = []
        for i in sorted(range(len(samples)), key=paths.__getitem__):
            sample, path = samples[i], paths[i]
            shared = common_prefix(before, path)
            nodes = nodes[:shared] + list(range(len(tokens), len(tokens) + len(path) - shared))
            tokens += path[shared:]
            parents += [-1, *nodes][shared:-1]
            depths += range(shared, len(path))
            places.append(positions(sample.prompt, len(path))[..., shared:])
            end[nodes] = len(tokens)
            ids = sample.prompt.ids + sample.ids
            numbers = [edges.setdefault((nodes[at - 1], ids[at]), len(edges)) for at in sample.scored]
            edge_of[i, : len(numbers)] = numbers
            before, self.paths[i] = path, nodes

        self.keys = np.array(tokens)  # [N] token ids; negative where an image feature stands
        self.parents = np.array(parents)  # [N] -1 for a root
        self.depth = np.array(depths)  # [N]
        self.end = end[: len(tokens)]  # [N]
        self.positions = upload(np.concatenate(places, axis=-1), device)  # [N], or [3, N] with three-axis positions
        self.scored_nodes, self.targets = upload(np.array(list(edges)), device).T  # [E], [E]
        self.edge_of = upload(edge_of, device)  # [B, T] which edge each sample's t-th scored token is
        self.vision_output: list[Tensor] | None = None  # a frozen vision tower's output, left here for the next model
        self._buckets: dict[int | None, Buckets] = {}
        self._ancestors: dict[int, Tensor] = {}

    @torch.compiler.disable
    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """[N, heads, D] → [N, heads, D]. In a `window`, a token sees itself and its `window - 1` nearest ancestors."""
        return self.buckets(window).attend(query, key, value, scale)

    def earlier(self, module: nn.Module, x: Tensor, steps: int) -> list[Tensor]:
        """[N, H] → `steps` times [N, H]: x at each node's parent, its grandparent and so on; zeros above a root."""
        x = F.pad(x, (0, 0, 0, 1))
        return [x.index_select(0, self.ancestors(step + 1)) for step in range(steps)]

    @torch.compiler.disable
    def ancestors(self, steps: int) -> Tensor:
        """[N] each node's ancestor `steps` up, or N where it has none."""
        if steps not in self._ancestors:
            parents = np.append(self.parents, -1)
            nodes = np.arange(len(self.parents))
            for _ in range(steps):
                nodes = parents[nodes]
            self._ancestors[steps] = upload(nodes % len(parents), self.device)
        return self._ancestors[steps]

    def buckets(self, window: int | None = None) -> Buckets:
        def sees(query: np.ndarray, key: np.ndarray) -> Tensor:
            at, first, end = (upload(x, self.device) for x in (query, key, self.end[key]))
            visible = (first <= at) & (at < end)
            if window:
                visible &= upload(self.depth[query] - window, self.device) < upload(self.depth[key], self.device)
            return visible

        if window not in self._buckets:
            self._buckets[window] = Buckets(self.attention_blocks(window), self.device, sees)
        return self._buckets[window]

    def attention_blocks(self, window: int | None = None) -> list[Block]:
        """Outside itself a block of queries sees only its first node's ancestors: attention costs N × depth, not N²."""
        size, blocks = BLOCK.get(self.device.type, BLOCK["cuda"]), []
        for first in range(0, len(self.end), size):
            last = min(first + size, len(self.end))
            keys = np.flatnonzero(self.end[:last] > first)
            if window:  # an ancestor counts if the highest of its descendants in the block is near enough
                highest = np.minimum.accumulate(self.depth[first:last])[np.minimum(self.end[keys], last) - 1 - first]
                keys = keys[highest - self.depth[keys] < window]
            blocks.append((np.arange(first, last), keys))
        return blocks


def tree_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, tree: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """[1, heads, N, D] → [1, N, heads, D]. The tree arrives as the attention mask; any other mask gets plain SDPA."""
    if not isinstance(tree, Tree):
        return sdpa_attention_forward(module, query, key, value, tree, **kwargs)
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return tree.attend(module, query, key, value, kwargs.get("scaling"), kwargs.get("sliding_window"))[None], None


def patch_for_trees(model: nn.Module, decoder: Any, forwards: dict[str, Callable]) -> None:
    """Let a decoder's layers take a Tree as their attention mask. `forwards`: a family's `packed_forwards`.

    The tree is an argument and never a module's state, so it is still right when gradient checkpointing runs a layer
    again. No parameter is moved or renamed, so PEFT and FSDP2 see the stock model.
    """
    AttentionInterface.register("tree", tree_attention)
    AttentionMaskInterface.register("tree", sdpa_mask)
    decoder.config._attn_implementation = "tree"
    for module in model.modules():
        if forward := forwards.get(type(module).__name__):
            module.__class__ = _subclass(type(module), forward)  # type: ignore[arg-type]


@cache
def _subclass(stock: Any, packed: Callable) -> type:
    return type(stock.__name__, (stock,), {"forward": _either(packed, stock.forward)})


def _either(packed: Callable, stock: Callable) -> Callable:
    """A `forward` that is `packed` where it is given a Tree or packed images."""

    def forward(*values: Any, **named: Any) -> Any:
        is_packed = any(isinstance(value, Tree | Buckets) for value in (*values, *named.values()))
        return (packed if is_packed else stock)(*values, **named)

    return forward


def compile_layers(model: nn.Module) -> None:
    """--compile: each layer's `forward`, for trees and packed images only. The engine turns it off to decode.

    Layers of one kind share their graphs, and the number of tokens is dynamic. Attention stays outside them, and so do
    FSDP2's hooks and gradient checkpointing.
    """
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.forward = _either(torch.compile(layer.forward, dynamic=True), layer.forward)
