"""The log-probs that a model gives to chosen tokens, a micro-batch at a time.

There are two ways to the same numbers. `tree_scores` runs the token tree, and is the fast one. `plain_scores` runs
padded rows through the model's stock `forward`: it works for any model, and the tests hold the tree to it.

Shapes: B samples of at most T scored tokens; N nodes and E edges of a tree, or L tokens of a padded row; H numbers in
a hidden state; V tokens in the vocabulary.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from inspect import signature
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nanoground.model.devices import upload
from nanoground.model.families.base import Family
from nanoground.model.samples import EncodedImage, Prompt, Sample
from nanoground.model.tree import Tree, common_prefix, count_nodes

LOGITS_PER_CHUNK = 2**25  # 128 MB in fp32


class Scores(NamedTuple):
    """What a model says of each scored token, [B, T] each. Entries outside the batch's mask are finite, and unused."""

    logp: Tensor  # the token's log-prob at the sampling temperature
    raw_logp: Tensor  # its log-prob at temperature 1, as an engine gives it; the only one without a gradient
    entropy: Tensor  # of the distribution that it was drawn from, at the sampling temperature


# ---- Micro-batches


class MicroBatch:
    """The samples that run in one forward pass, with what the loss needs of them as tensors.

    `index` picks them from the step's `samples`. A `dummy` micro-batch only keeps FSDP2's collectives in step with the
    other processes, and its mask is all false.
    """

    def __init__(
        self, samples: Sequence[Sample], index: list[int], family: Family, device: torch.device, dummy: bool = False
    ):
        self.samples = [samples[i] for i in index]
        self.family = family
        self.device = device
        self.index = upload(np.array(index), device)  # [B] their places among the step's samples
        lengths = np.array([len(sample.scored) for sample in self.samples])  # [B]
        mask = np.arange(lengths.max()) < lengths[:, None]
        if dummy:
            mask[:] = False
        self.mask = upload(mask, device)  # [B, T] true for a scored token, and false for padding

    @cached_property
    def tree(self) -> Tree:
        """The samples' token tree. It is built once, for the policy and the reference."""
        return Tree(self.samples, self.family.positions, self.device)

    @property
    def advantages(self) -> Tensor:
        """[B] each sample's advantage."""
        return self._upload([sample.advantage for sample in self.samples])

    @property
    def weights(self) -> Tensor:
        """[B, T] each token's weight in the loss; 0 on padding."""
        return self._upload([sample.weight for sample in self.samples])[:, None] * self.mask

    @cached_property
    def engine_logp(self) -> Tensor:
        """[B, T] the rollout engine's raw log-probs; 0 on padding. NaN for a sample that no engine drew."""
        width = self.mask.shape[1]
        rows = []
        for sample in self.samples:
            logprobs = sample.logprobs or [math.nan] * len(sample.scored)
            rows.append(logprobs + [0.0] * (width - len(logprobs)))
        return self._upload(rows)

    def _upload(self, values: list) -> Tensor:
        """Returns a list of numbers, or of rows of them, as an fp32 tensor on the device."""
        return upload(np.array(values, dtype=np.float32), self.device)


def split(samples: Sequence[Sample], budget: int, on_tree: bool) -> list[list[int]]:
    """Splits samples into micro-batches of at most `budget` tokens, and returns each one's indices into `samples`.

    On the tree, a prompt stays with all its completions. What is over the budget by itself runs alone.
    """
    return _split_into_trees(samples, budget) if on_tree else _split_into_padded_rows(samples, budget)


def _split_into_padded_rows(samples: Sequence[Sample], budget: int) -> list[list[int]]:
    """Groups samples of similar length into micro-batches that have at most `budget` tokens, padding included."""
    lengths = [len(sample.prompt.ids) + len(sample.ids) for sample in samples]
    batches: list[list[int]] = []
    for index in sorted(range(len(samples)), key=lambda index: lengths[index]):
        # This sample is the longest so far, so every row of its micro-batch is padded to its length.
        if not batches or (len(batches[-1]) + 1) * lengths[index] > budget:
            batches.append([])
        batches[-1].append(index)
    return batches


def _split_into_trees(samples: Sequence[Sample], budget: int) -> list[list[int]]:
    """Groups samples into micro-batches whose trees have at most `budget` nodes, keeping each prompt's together."""

    def images_and_ids(index: int) -> tuple[list, list[int]]:
        """Returns the images and the tokens of a sample's prompt, which are equal within a group."""
        prompt = samples[index].prompt
        return [image.key for image in prompt.images], prompt.ids

    batches: list[list[int]] = []
    nodes_used = 0  # by the micro-batch that is being filled
    previous_images: list = []
    previous_ids: list[int] = []
    # Sorting brings prompts that begin alike side by side, so that they share nodes.
    order = sorted(range(len(samples)), key=images_and_ids)
    for (images, ids), members in groupby(order, key=images_and_ids):
        group = list(members)
        nodes = len(ids) + count_nodes([samples[index].ids[:-1] for index in group])
        shared = common_prefix(previous_ids, ids) if images == previous_images else 0
        if batches and nodes_used + nodes - shared <= budget:
            batches[-1] += group
            nodes_used += nodes - shared
        else:
            batches.append(group)
            nodes_used = nodes
        previous_images = images
        previous_ids = ids
    return batches


# ---- From logits to scores


class _GatherTargets(torch.autograd.Function):
    """Picks the targets' log-probs, [E], out of [E, V]. It also returns [E] zeros that carry the entropy's gradient.

    Plain autograd would keep [E, V] tensors for the entropy, whether or not a loss uses it. Here the gradient of an
    unused entropy arrives in `backward` as None, and costs nothing.
    """

    @staticmethod
    def forward(context: Any, logp: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        context.set_materialize_grads(False)
        context.save_for_backward(logp, targets)
        target_logp = logp.gather(1, targets[:, None])[:, 0]  # [E]
        return target_logp, logp.new_zeros(len(logp))

    @staticmethod
    def backward(context: Any, target_grad: Tensor | None, entropy_grad: Tensor | None) -> tuple[Tensor, None]:
        logp, targets = context.saved_tensors
        # [E, V]. The entropy is -Σ p·log p, whose derivative by log p is -p·(log p + 1).
        logp_grad = torch.zeros_like(logp) if entropy_grad is None else -entropy_grad[:, None] * logp.exp() * (logp + 1)
        if target_grad is not None:
            logp_grad.scatter_add_(1, targets[:, None], target_grad[:, None])
        return logp_grad, None


def score_logits(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the log-prob, the raw log-prob and the entropy, [E] each, from [E, V] logits and [E] target tokens."""
    logits = logits.float()
    logp = (logits if temperature == 1 else logits / temperature).log_softmax(-1)  # [E, V]
    target_logp, zeros_with_entropy_grad = _GatherTargets.apply(logp, targets)  # [E], [E]
    with torch.no_grad():
        if temperature == 1:
            raw_logp = target_logp.clone()
        else:
            raw_logp = logits.gather(1, targets[:, None])[:, 0] - logits.logsumexp(-1)  # [E]
        entropy = -(logp.exp() * logp).sum(-1)  # [E]
    return target_logp, raw_logp, entropy + zeros_with_entropy_grad


def chunked_head(head: Any, hidden: Tensor, targets: Tensor, temperature: float) -> list[Tensor]:
    """Runs the output head on [E, H] hidden states, and returns the targets' log-probs, raw log-probs and entropies.

    All logits at once would take more memory than the rest of the pass. So only one chunk's logits exist at a time,
    and the backward pass computes them again.
    """

    def score_chunk(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return score_logits(head(hidden), targets, temperature)

    chunk_size = max(1, LOGITS_PER_CHUNK // head.out_features)
    chunk_scores = [
        checkpoint(score_chunk, chunk_hidden, chunk_targets, use_reentrant=False, preserve_rng_state=False)
        for chunk_hidden, chunk_targets in zip(hidden.split(chunk_size), targets.split(chunk_size))
    ]
    return [torch.cat(parts) for parts in zip(*chunk_scores)]  # [E] each


# ---- Over the token tree


def tree_scores(model: Any, family: Family, tree: Tree, frozen_tower: bool, temperature: float) -> Scores:
    """Runs a model over a token tree, and returns the scores of its samples' tokens.

    The output of a `frozen_tower` stays on the tree, so that the policy and the reference need only one pass of it.
    """
    vision_output = tree.vision_output
    if vision_output is None and tree.images:
        vision_output = family.encode_images(model, tree.images)
        if frozen_tower:
            tree.vision_output = vision_output
    hidden = run_decoder(model, family, tree, vision_output)  # [N, H]
    hidden = hidden.index_select(0, tree.scored_nodes)  # [E, H]
    hidden = model.get_submodule(f"{family.decoder}.{family.final_norm}")(hidden)
    edge_scores = chunked_head(model.get_output_embeddings(), hidden, tree.targets, temperature)  # [E] each
    edge_of = tree.edge_of  # [B, T]
    return Scores(*(values.index_select(0, edge_of.flatten()).view_as(edge_of) for values in edge_scores))


def run_decoder(model: Any, family: Family, tree: Tree, vision_output: list[Tensor] | None) -> Tensor:
    """Runs the decoder's layers over a tree, and returns each node's hidden state before the final norm, [N, H]."""
    hidden = embed(model, family, tree.tokens, tree.images, vision_output)[None]  # [1, N, H]
    decoder = model.get_submodule(family.decoder)
    rotations = family.rotations(decoder, hidden, tree.positions.unsqueeze(-2))
    # Some families add more image features to the output of the first layers.
    layer_features = family.layer_features(vision_output) if vision_output else []
    if layer_features:
        image_nodes, feature_numbers = _image_nodes(tree.tokens, hidden.device)
    for number, layer in enumerate(decoder.layers):
        hidden = layer(hidden, attention_mask=tree, position_embeddings=rotations[number])  # [1, N, H]
        if number < len(layer_features):
            features = layer_features[number].index_select(0, feature_numbers).to(hidden.dtype)  # [image nodes, H]
            hidden = hidden.flatten(0, -2).index_add(0, image_nodes, features).view_as(hidden)
    return hidden.squeeze(0)


def embed(
    model: Any, family: Family, tokens: np.ndarray, images: list[EncodedImage], vision_output: list[Tensor] | None
) -> Tensor:
    """Returns the decoder's input for a tree's [N] tokens, [N, H]: embeddings, and image features where they belong.

    Only a negative token stands for a feature. An image token that the model sampled is embedded like any other.
    """
    table = model.get_input_embeddings()
    hidden = table(upload(tokens.clip(min=0), table.weight.device))  # [N, H]
    if vision_output is None:
        return hidden
    image_nodes, feature_numbers = _image_nodes(tokens, hidden.device)
    features = family.project(model, images, vision_output)  # [features, H]
    features = features.index_select(0, feature_numbers)  # [image nodes, H]
    return hidden.index_copy(0, image_nodes, features.to(hidden.dtype))


def _image_nodes(tokens: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the nodes of a tree that stand for an image feature, and the index of the feature at each of them."""
    nodes = np.flatnonzero(tokens < 0)
    return upload(nodes, device), upload(-1 - tokens[nodes], device)


# ---- Over padded rows


def plain_scores(model: Any, family: Family, batch: MicroBatch, temperature: float) -> Scores:
    """Runs each sample as a padded row through the model's stock `forward`, and returns the scores of its tokens."""
    samples = batch.samples
    prompts = [sample.prompt for sample in samples]
    inputs = stock_batch(family, prompts, [sample.ids for sample in samples], batch.device)
    ids = inputs["input_ids"]  # [B, L]
    length = ids.shape[1]
    is_sampled = torch.arange(length) >= torch.tensor([len(prompt.ids) for prompt in prompts])[:, None]  # [B, L]

    # The logits at one position predict the next token, and none are needed before the first scored one.
    first_scored = min(sample.scored[0] for sample in samples)
    kept = length - first_scored + 1
    options = {"logits_to_keep": kept} if "logits_to_keep" in signature(model.forward).parameters else {}
    with sampled_as_text(model, lambda: is_sampled.to(ids.device)):
        logits = model(**inputs, **options, use_cache=False).logits[:, -kept:]  # [B, kept, V]

    width = batch.mask.shape[1]
    padded_positions = [sample.scored + [first_scored] * (width - len(sample.scored)) for sample in samples]
    positions = torch.tensor(padded_positions, device=ids.device)  # [B, T]
    rows = torch.arange(len(samples), device=ids.device)[:, None]  # [B, 1]
    scored_logits = logits[rows, positions - first_scored].flatten(0, 1)  # [B·T, V]
    targets = ids[rows, positions].flatten()  # [B·T]
    return Scores(*(values.view_as(positions) for values in score_logits(scored_logits, targets, temperature)))


def stock_batch(
    family: Family, prompts: list[Prompt], completions: list[list[int]], device: torch.device
) -> dict[str, Tensor]:
    """Returns the arguments of a model's stock `forward` for rows of prompt + completion, padded on the right."""
    sequences = [prompt.ids + completion for prompt, completion in zip(prompts, completions)]
    ids = _concatenate_padded([np.array([sequence]) for sequence in sequences])  # [B, L]
    length = ids.shape[1]
    lengths = np.array([len(sequence) for sequence in sequences])  # [B]
    batch = {"input_ids": ids, "attention_mask": (np.arange(length) < lengths[:, None]).astype(ids.dtype)}

    row_inputs = [family.stock_inputs(prompt) for prompt in prompts]
    image_input_names = family.image_processor.model_input_names if family.image_processor else ()
    for name in dict.fromkeys(name for inputs in row_inputs for name in inputs):
        arrays = [inputs.get(name) for inputs in row_inputs]  # None for a row without it, as for one without images
        present = [array for array in arrays if array is not None]
        per_token = all(
            array is None or array.shape[:2] == (1, len(prompt.ids)) for array, prompt in zip(arrays, prompts)
        )
        if name in image_input_names or not per_token:
            # Image inputs are indexed by tile or by patch, never by row: they are joined, and never sliced.
            batch[name] = _concatenate_padded(present)
        else:
            # A value for each token, such as its type. A row without it gets zeros.
            filled = [np.zeros_like(present[0]) if array is None else array for array in arrays]
            batch[name] = _concatenate_padded([_repeat_last_token(array, length) for array in filled])
    return {name: torch.from_numpy(array).to(device) for name, array in batch.items()}


def _repeat_last_token(values: np.ndarray, length: int) -> np.ndarray:
    """Extends [1, tokens, ...] to [1, length, ...] with copies of the last token's value, as `generate` does."""
    return values[:, np.arange(length).clip(max=values.shape[1] - 1)]


def _concatenate_padded(arrays: list[np.ndarray]) -> np.ndarray:
    """Joins arrays along their first axis, after padding their other axes with zeros to the largest size."""
    largest = np.max([array.shape for array in arrays], axis=0)
    padded_arrays = []
    for array in arrays:
        padding = [(0, missing) for missing in (largest - array.shape)[1:]]
        padded_arrays.append(np.pad(array, [(0, 0), *padding]))
    return np.concatenate(padded_arrays)


@contextmanager
def sampled_as_text(model: Any, is_sampled: Callable[[], Tensor | bool]) -> Iterator[None]:
    """Makes a stock model treat an image token that it sampled as ordinary text, within this context.

    A stock model takes every image token for a feature's place, and fails if there are more of them than features. So
    a sampled one is hidden from the model's `forward`, and shown again to its embedding table alone. `is_sampled` is
    called at every pass, and says which of that pass's tokens were sampled.
    """
    image_id = getattr(model.config, "image_token_id", -1)
    is_hidden = torch.empty(0)

    def hide(_model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        """Replaces each sampled image token in the model's input by token 0."""
        nonlocal is_hidden
        is_hidden = (kwargs["input_ids"] == image_id) & is_sampled()  # [B, L]
        return args, kwargs | {"input_ids": kwargs["input_ids"].masked_fill(is_hidden, 0)}

    def show(_table: nn.Module, args: tuple) -> tuple | None:
        """Puts the hidden image tokens back into the embedding table's input."""
        ids = args[0]
        if ids.shape != is_hidden.shape:  # the model looks up other tokens than the pass's
            return None
        return (ids.masked_fill(is_hidden, image_id),)

    table = model.get_input_embeddings()
    with model.register_forward_pre_hook(hide, with_kwargs=True), table.register_forward_pre_hook(show):
        yield
