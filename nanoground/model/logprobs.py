"""Log-probabilities of chosen tokens, a micro-batch at a time: over the token tree, or over padded rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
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
    """[B, T] each: sample by scored token. Entries outside the batch's mask are finite and mean nothing."""

    logp: Tensor  # at the sampling temperature
    raw_logp: Tensor  # at temperature 1; the only one without a gradient
    entropy: Tensor  # at the sampling temperature


class MicroBatch:
    """Some of a step's samples. A `dummy` one only keeps FSDP2's collectives in step, and its mask is all false."""

    def __init__(
        self, samples: Sequence[Sample], index: list[int], family: Family, device: torch.device, dummy: bool = False
    ):
        self.samples, self.family, self.device = [samples[i] for i in index], family, device
        lengths = np.array([len(sample.scored) for sample in self.samples])
        self.index = upload(np.array(index), device)  # [B] their places among the step's
        self.mask = upload((np.arange(lengths.max()) < lengths[:, None]) & (not dummy), device)  # [B, T]

    @cached_property
    def tree(self) -> Tree:
        return Tree(self.samples, self.family.positions, self.device)

    @property
    def advantages(self) -> Tensor:
        """[B]"""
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
        return upload(np.array(values, dtype=np.float32), self.device)


def split(samples: Sequence[Sample], budget: int, on_tree: bool) -> list[list[int]]:
    """Indices of the samples, in micro-batches of at most `budget` tokens. What is over budget by itself runs alone."""
    batches: list[list[int]] = []
    if not on_tree:
        lengths = [len(sample.prompt.ids) + len(sample.ids) for sample in samples]
        for i in sorted(range(len(samples)), key=lengths.__getitem__):
            if not batches or (len(batches[-1]) + 1) * lengths[i] > budget:
                batches.append([])
            batches[-1].append(i)
        return batches

    def prefix(i: int) -> tuple[list, list[int]]:
        return [image.key for image in samples[i].prompt.images], samples[i].prompt.ids

    used = 0
    before: tuple[list, list[int]] = ([], [])
    for (images, ids), members in groupby(sorted(range(len(samples)), key=prefix), key=prefix):
        group = list(members)
        size = len(ids) + count_nodes([samples[i].ids[:-1] for i in group])
        shared = common_prefix(before[1], ids) if images == before[0] else 0
        if not batches or used + size - shared > budget:
            batches.append([])
            used = shared = 0
        batches[-1] += group
        used += size - shared
        before = images, ids
    return batches


class _Gather(torch.autograd.Function):
    """[N, V] log-probs, [N] targets → the targets' log-probs, and zeros that carry the entropy's gradient.

    Plain autograd would keep [N, V] tensors for the entropy, whether or not a loss uses it. Here an unused entropy
    arrives in `backward` as None, and costs nothing.
    """

    @staticmethod
    def forward(context: Any, logp: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        context.set_materialize_grads(False)
        context.save_for_backward(logp, targets)
        return logp.gather(1, targets[:, None])[:, 0], logp.new_zeros(len(logp))

    @staticmethod
    def backward(context: Any, for_chosen: Tensor | None, for_entropy: Tensor | None) -> tuple[Tensor, None]:
        logp, targets = context.saved_tensors
        gradient = torch.zeros_like(logp) if for_entropy is None else -for_entropy[:, None] * logp.exp() * (logp + 1)
        if for_chosen is not None:
            gradient.scatter_add_(1, targets[:, None], for_chosen[:, None])
        return gradient, None


def score_logits(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """[N, V], [N] → the three of Scores, [N] each."""
    logits = logits.float()
    logp = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    chosen, entropy_gradient = _Gather.apply(logp, targets)
    with torch.no_grad():
        raw = chosen.clone() if temperature == 1 else logits.gather(1, targets[:, None])[:, 0] - logits.logsumexp(-1)
        entropy = -(logp.exp() * logp).sum(-1)
    return chosen, raw, entropy + entropy_gradient


def chunked_head(head: Any, hidden: Tensor, targets: Tensor, temperature: float) -> list[Tensor]:
    """The output head on [E, H]. One chunk's logits exist at a time; the backward pass makes them again."""

    def run(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return score_logits(head(hidden), targets, temperature)

    size = max(1, LOGITS_PER_CHUNK // head.out_features)
    chunks = [
        checkpoint(run, *chunk, use_reentrant=False, preserve_rng_state=False)
        for chunk in zip(hidden.split(size), targets.split(size))
    ]
    return [torch.cat(parts) for parts in zip(*chunks)]


def embed(
    model: Any, family: Family, keys: np.ndarray, images: list[EncodedImage], vision_output: list[Tensor] | None
) -> Tensor:
    """[N] token ids, with -1 - k for the images' k-th feature → [N, H]. A sampled image token is just a token."""
    table = model.get_input_embeddings()
    hidden = table(upload(keys.clip(min=0), table.weight.device))
    if vision_output is None:
        return hidden
    places, numbers = _slots(keys, hidden.device)
    features = family.project(model, images, vision_output).index_select(0, numbers)
    return hidden.index_copy(0, places, features.to(hidden.dtype))


def _slots(keys: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where image features stand, and which they are."""
    return upload(np.flatnonzero(keys < 0), device), upload(-1 - keys[keys < 0], device)


def after_layers(family: Family, keys: np.ndarray, vision_output: list[Tensor] | None) -> list[Callable]:
    """For the decoder's first layers: functions that add the family's `layer_features` to their output, [..., H]."""
    if not (each := family.layer_features(vision_output) if vision_output else []):
        return []
    places, numbers = _slots(keys, each[0].device)

    def add(features: Tensor, hidden: Tensor) -> Tensor:
        features = features.index_select(0, numbers).to(hidden.dtype)
        return hidden.flatten(0, -2).index_add(0, places, features).view_as(hidden)

    return [partial(add, features) for features in each]


def run_decoder(model: Any, family: Family, tree: Tree, vision_output: list[Tensor] | None) -> Tensor:
    """[N, H] each node's hidden state, before the final norm."""
    hidden = embed(model, family, tree.keys, tree.images, vision_output)[None]  # [1, N, H]
    decoder = model.get_submodule(family.decoder)
    rotations = family.rotations(decoder, hidden, tree.positions.unsqueeze(-2))
    additions = after_layers(family, tree.keys, vision_output)
    for number, layer in enumerate(decoder.layers):
        hidden = layer(hidden, attention_mask=tree, position_embeddings=rotations[number])
        if number < len(additions):
            hidden = additions[number](hidden)
    return hidden.squeeze(0)


def tree_scores(model: Any, family: Family, tree: Tree, frozen_tower: bool, temperature: float) -> Scores:
    vision_output = tree.vision_output
    if vision_output is None and tree.images:
        vision_output = family.encode_images(model, tree.images)
        tree.vision_output = vision_output if frozen_tower else None
    hidden = run_decoder(model, family, tree, vision_output).index_select(0, tree.scored_nodes)  # [E, H]
    hidden = model.get_submodule(f"{family.decoder}.{family.final_norm}")(hidden)
    by_edge = chunked_head(model.get_output_embeddings(), hidden, tree.targets, temperature)
    return Scores(*(values.index_select(0, tree.edge_of.flatten()).view_as(tree.edge_of) for values in by_edge))


def stock_batch(
    family: Family, prompts: list[Prompt], tails: list[list[int]], device: torch.device
) -> dict[str, Tensor]:
    """The arguments of the stock `forward` for prompt + tail, one a row, padded on the right."""
    rows = [family.stock_inputs(prompt) for prompt in prompts]
    ids = _joined([np.array([prompt.ids + tail]) for prompt, tail in zip(prompts, tails)])
    lengths = np.array([len(prompt.ids) + len(tail) for prompt, tail in zip(prompts, tails)])
    batch = {"input_ids": ids, "attention_mask": (np.arange(ids.shape[1]) < lengths[:, None]).astype(ids.dtype)}
    of_images = family.image_processor.model_input_names if family.image_processor else ()
    for key in dict.fromkeys(key for row in rows for key in row):
        own = [(row[key], prompt) for row, prompt in zip(rows, prompts) if key in row]
        if key in of_images or any(array.shape[:2] != (1, len(prompt.ids)) for array, prompt in own):
            # Image inputs are indexed by tile or by patch, never by row: they are joined, and never sliced.
            batch[key] = _joined([array for array, _ in own])
            continue
        # A value for each token, such as its type. The prompt's last goes on, as in `generate`; a row of text has 0.
        parts = [row.get(key, np.zeros_like(own[0][0])) for row in rows]
        batch[key] = _joined([part[:, np.arange(ids.shape[1]).clip(max=part.shape[1] - 1)] for part in parts])
    return {key: torch.from_numpy(array).to(device) for key, array in batch.items()}


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    """Along the first axis, with zeros to fill the others."""
    shape = np.max([part.shape for part in parts], axis=0)
    return np.concatenate([np.pad(part, [(0, 0), *((0, gap) for gap in (shape - part.shape)[1:])]) for part in parts])


@contextmanager
def sampled_as_text(model: Any, is_sampled: Callable[[], Tensor | bool]) -> Iterator[None]:
    """A stock model takes every image token for a feature's place. A sampled one is hidden from it, but embedded."""
    image_id, hidden = getattr(model.config, "image_token_id", -1), torch.empty(0)

    def hide(_: nn.Module, values: tuple, inputs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        nonlocal hidden
        hidden = (inputs["input_ids"] == image_id) & is_sampled()
        return values, inputs | {"input_ids": inputs["input_ids"].masked_fill(hidden, 0)}

    def show(_: nn.Module, values: tuple) -> tuple | None:
        return (values[0].masked_fill(hidden, image_id),) if values[0].shape == hidden.shape else None

    table = model.get_input_embeddings()
    with model.register_forward_pre_hook(hide, with_kwargs=True), table.register_forward_pre_hook(show):
        yield


def plain_scores(model: Any, family: Family, batch: MicroBatch, temperature: float) -> Scores:
    """One padded row a sample through the stock `forward`: the tree's oracle, and the path of unknown models."""
    samples = batch.samples
    inputs = stock_batch(family, [s.prompt for s in samples], [s.ids for s in samples], batch.device)
    ids = inputs["input_ids"]  # [B, L]
    sampled = torch.arange(ids.shape[1]) >= torch.tensor([len(sample.prompt.ids) for sample in samples])[:, None]

    first = min(sample.scored[0] for sample in samples) - 1
    keep = {"logits_to_keep": ids.shape[1] - first} if "logits_to_keep" in signature(model.forward).parameters else {}
    with sampled_as_text(model, lambda: sampled.to(ids.device)):
        logits = model(**inputs, **keep, use_cache=False).logits[:, first - ids.shape[1] :]
    width = batch.mask.shape[1]
    at = torch.tensor([(sample.scored + [first + 1] * width)[:width] for sample in samples], device=ids.device)
    rows = torch.arange(len(samples), device=ids.device)[:, None]
    scores = score_logits(logits[rows, at - 1 - first].flatten(0, 1), ids[rows, at].flatten(), temperature)
    return Scores(*(values.view_as(at) for values in scores))
