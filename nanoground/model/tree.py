"""The token tree: a micro-batch as one flat sequence in which every shared prefix stands once.

    prompt ─┬─ [{"label": "car", "bbox": [0. ─┬─ 12, ...
            │                                 └─ 31, ...
            └─ []

Each token is a node with a parent. Its position is the one that it has in its own row, it attends to its ancestors,
and a convolution reads its ancestors in place of its neighbours. So its hidden state is what it would be in a row of
its own. An edge is a node together with a token that it must predict: a node at a fork has several.

Shapes: N nodes, E edges, B samples of at most T scored tokens; H numbers in a hidden state, and D in a head.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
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

QUERIES_PER_BLOCK = {"cpu": 128, "cuda": 512}  # consecutive nodes that attend to one set of keys

# A family's `positions`: a prompt and a length → [..., length] the rotary positions of a row that begins with it.
Positions = Callable[[Prompt, int], np.ndarray]


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    """Returns the number of tokens at the start of two sequences that are equal."""
    for length, (from_a, from_b) in enumerate(zip(a, b)):
        if from_a != from_b:
            return length
    return min(len(a), len(b))


def count_nodes(sequences: list[list[int]]) -> int:
    """Returns the number of nodes in a tree of these token sequences, in which a shared prefix counts once."""
    count = 0
    previous: list[int] = []
    for sequence in sorted(sequences):
        count += len(sequence) - common_prefix(previous, sequence)
        previous = sequence
    return count


def number_features(prompts: Sequence[Prompt]) -> tuple[list[EncodedImage], dict[Prompt, list[int]]]:
    """Returns the prompts' distinct images, and each prompt's tokens with a negative number for every image feature.

    The features of all those images are numbered in one run, and feature k becomes -1 - k. All images have the same
    placeholder token, so without this, prompts on different photos would seem to share a prefix.
    """
    images = {image.key: image for prompt in prompts for image in prompt.images}
    feature_numbers = {}
    count = 0
    for key, image in images.items():
        feature_numbers[key] = np.arange(count, count + image.features)
        count += image.features

    prompt_tokens = {}
    for prompt in dict.fromkeys(prompts):
        tokens = np.array(prompt.ids)
        if prompt.images:
            tokens[prompt.slots] = -1 - np.concatenate([feature_numbers[image.key] for image in prompt.images])
        prompt_tokens[prompt] = tokens.tolist()
    return list(images.values()), prompt_tokens


class Tree:
    """Some samples as one token tree. A patched decoder layer takes it as its attention mask.

    The nodes are numbered depth first, so a node's descendants follow it without a gap: j is an ancestor of i, or is i
    itself, exactly when j <= i < subtree_end[j].
    """

    def __init__(self, samples: Sequence[Sample], positions: Positions, device: torch.device):
        self.device = device
        self.images, prompt_tokens = number_features([sample.prompt for sample in samples])
        # A sample's last token is only predicted, and predicts nothing, so it needs no node.
        sequences = [(prompt_tokens[sample.prompt] + sample.ids)[:-1] for sample in samples]
        # In sorted order, a sequence shares its longest prefix with the one just before it.
        order = sorted(range(len(samples)), key=lambda index: sequences[index])

        tokens: list[int] = []
        parents: list[int] = []
        depths: list[int] = []
        branch_positions = []
        subtree_end = np.zeros(sum(map(len, sequences)), dtype=np.int64)  # long enough even if nothing is shared
        self.paths: list[list[int]] = [[] for _ in samples]  # each sample's nodes, from its root down
        previous: list[int] = []
        path: list[int] = []
        for index in order:
            # Follow the previous sequence's path as far as the two agree. The rest is a new branch.
            sequence = sequences[index]
            shared = common_prefix(previous, sequence)
            branch = sequence[shared:]
            path = path[:shared] + list(range(len(tokens), len(tokens) + len(branch)))
            tokens += branch
            parents += [-1, *path][shared:-1]  # the path, shifted by one node
            depths += range(shared, len(sequence))
            branch_positions.append(positions(samples[index].prompt, len(sequence))[..., shared:])
            subtree_end[path] = len(tokens)
            self.paths[index] = path
            previous = sequence

        self.tokens = np.array(tokens)  # [N] token ids; negative where an image feature stands
        self.parents = np.array(parents)  # [N] -1 for a root
        self.depth = np.array(depths)  # [N] the number of ancestors
        self.subtree_end = subtree_end[: len(tokens)]  # [N] the first node after a node's descendants
        self.positions = upload(np.concatenate(branch_positions, axis=-1), device)  # [N], or [3, N] on three axes

        edges, edge_of = _number_edges(samples, self.paths, order)
        self.scored_nodes, self.targets = upload(edges, device).T  # [E] each edge's node, [E] the token it predicts
        self.edge_of = upload(edge_of, device)  # [B, T] the edge of each sample's t-th scored token

        self.vision_output: list[Tensor] | None = None  # a frozen vision tower's output, kept for the next model
        self._buckets: dict[int | None, Buckets] = {}  # by the size of the sliding window
        self._ancestors: dict[int, Tensor] = {}  # by the number of steps up

    @torch.compiler.disable
    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """Lets each node attend to itself and its ancestors, and returns [N, heads, D] like `query`.

        In a sliding `window`, a node sees only its `window - 1` nearest ancestors. `module` is the layer that asks,
        by which a subclass finds that layer's cache.
        """
        return self.buckets(window).attend(query, key, value, scale)

    def earlier(self, module: nn.Module, x: Tensor, steps: int) -> list[Tensor]:
        """Returns `x`, [N, H], as it is at each node's parent, at its grandparent, and so on for `steps` ancestors.

        A causal convolution reads these in place of the tokens to the left. Above a root there are zeros.
        """
        x = F.pad(x, (0, 0, 0, 1))  # [N + 1, H] the last row is for the ancestors that do not exist
        return [x.index_select(0, self.ancestors(step + 1)) for step in range(steps)]

    @torch.compiler.disable
    def ancestors(self, steps: int) -> Tensor:
        """Returns [N] the number of each node's ancestor `steps` levels up, or N where it has none."""
        if steps not in self._ancestors:
            parents = np.append(self.parents, -1)  # [N + 1] so that the parent of -1 is -1 again
            nodes = np.arange(len(self.parents))
            for _ in range(steps):
                nodes = parents[nodes]
            self._ancestors[steps] = upload(np.where(nodes < 0, len(nodes), nodes), self.device)
        return self._ancestors[steps]

    def buckets(self, window: int | None = None) -> Buckets:
        """Returns the plan of the tree's attention. It is made once, for all the layers with this sliding `window`."""
        if window not in self._buckets:
            visibility = partial(self._visibility, window=window)
            self._buckets[window] = Buckets(self.attention_blocks(window), self.device, visibility)
        return self._buckets[window]

    def _visibility(self, queries: np.ndarray, keys: np.ndarray, window: int | None) -> Tensor:
        """Returns whether each key node is the query node itself, or one of its ancestors within the `window`."""
        query_node = upload(queries, self.device)  # [blocks, Q, 1]
        key_node = upload(keys, self.device)  # [blocks, 1, K]
        key_subtree_end = upload(self.subtree_end[keys], self.device)  # [blocks, 1, K]
        visible = (key_node <= query_node) & (query_node < key_subtree_end)  # [blocks, Q, K]
        if window:
            visible &= upload(self.depth[queries] - window, self.device) < upload(self.depth[keys], self.device)
        return visible

    def attention_blocks(self, window: int | None = None) -> list[Block]:
        """Cuts the nodes into blocks of consecutive queries, and returns each with the keys that it may see.

        A block's keys are its own nodes and its first node's ancestors, so attention costs N × depth, and not N².
        With a sliding `window` of so many tokens, ancestors that lie too far back are left out.
        """
        size = QUERIES_PER_BLOCK.get(self.device.type, QUERIES_PER_BLOCK["cuda"])
        blocks = []
        for start in range(0, len(self.tokens), size):
            stop = min(start + size, len(self.tokens))
            keys = np.flatnonzero(self.subtree_end[:stop] > start)  # the nodes whose subtree reaches into the block
            if window:
                # An ancestor is needed if the shallowest of its descendants in the block is near enough to see it.
                shallowest_so_far = np.minimum.accumulate(self.depth[start:stop])
                last_descendant = np.minimum(self.subtree_end[keys], stop) - 1
                distance = shallowest_so_far[last_descendant - start] - self.depth[keys]
                keys = keys[distance < window]
            blocks.append(Block(np.arange(start, stop), keys))
        return blocks


def _number_edges(samples: Sequence[Sample], paths: list[list[int]], order: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Lists the distinct pairs of a node and a scored token that it predicts, visiting the samples in `order`.

    Returns those edges, [E, 2]; and [B, T] the edge of each sample's t-th scored token, with 0 as padding.
    """
    edge_numbers: dict[tuple[int, int], int] = {}
    edge_of = np.zeros((len(samples), max(len(sample.scored) for sample in samples)), dtype=np.int64)
    for index in order:
        sample = samples[index]
        path = paths[index]
        ids = sample.prompt.ids + sample.ids
        sample_edges = [(path[position - 1], ids[position]) for position in sample.scored]
        numbers = [edge_numbers.setdefault(edge, len(edge_numbers)) for edge in sample_edges]
        edge_of[index, : len(numbers)] = numbers
    return np.array(list(edge_numbers)), edge_of


# ---- Making a stock model run over a tree


def tree_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Runs a decoder layer's attention for transformers: over the tree if `mask` is a Tree, and otherwise as SDPA.

    It takes [1, heads, N, D], and returns [1, N, heads, D] and no attention weights.
    """
    if not isinstance(mask, Tree):
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    query = query.squeeze(0).transpose(0, 1)  # [N, heads, D]
    key = key.squeeze(0).transpose(0, 1)  # [N, key heads, D]
    value = value.squeeze(0).transpose(0, 1)  # [N, key heads, D]
    output = mask.attend(module, query, key, value, kwargs.get("scaling"), kwargs.get("sliding_window"))
    return output[None], None


def patch_for_trees(model: nn.Module, decoder: Any, packed_forwards: dict[str, Callable]) -> None:
    """Changes a model so that its decoder's layers also take a Tree as their attention mask.

    `packed_forwards` is the family's: by class name, the `forward` of each further kind of layer that must change.
    The tree is an argument and never a module's state, so it is still right when gradient checkpointing runs a layer
    again. No parameter is moved or renamed, so PEFT and FSDP2 see the stock model.
    """
    AttentionInterface.register("tree", tree_attention)
    AttentionMaskInterface.register("tree", sdpa_mask)
    decoder.config._attn_implementation = "tree"
    for module in model.modules():
        packed_forward = packed_forwards.get(type(module).__name__)
        if packed_forward:
            module.__class__ = _subclass_with(type(module), packed_forward)  # type: ignore[arg-type]


@cache
def _subclass_with(stock_class: Any, packed_forward: Callable) -> type:
    """Returns a subclass of a stock layer, of the same name, that runs `packed_forward` on a tree or packed images."""
    forward = _packed_or_stock(packed_forward, stock_class.forward)
    return type(stock_class.__name__, (stock_class,), {"forward": forward})


def _packed_or_stock(packed_forward: Callable, stock_forward: Callable) -> Callable:
    """Returns a `forward` that calls `packed_forward` if an argument is a Tree or Buckets, and else `stock_forward`."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(argument, Tree | Buckets) for argument in (*args, *kwargs.values())):
            return packed_forward(*args, **kwargs)
        return stock_forward(*args, **kwargs)

    return forward


def compile_layers(model: nn.Module) -> None:
    """Makes each layer run through `torch.compile` when it is given a tree or packed images. This is --compile.

    Layers of one kind share their graphs, and the number of tokens is dynamic. Attention stays outside the graphs, and
    so do FSDP2's hooks and gradient checkpointing. The transformers engine turns compiling off while it decodes.
    """
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.forward = _packed_or_stock(torch.compile(layer.forward, dynamic=True), layer.forward)
