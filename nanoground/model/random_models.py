"""`random:NAME`: real architectures with seeded random weights and a tokenizer made on the spot. No download."""

import math
import re
from typing import Any

import torch
from torch import Tensor, nn

from nanoground.errors import UserError
from nanoground.model.families.registry import SHAPES

PREFIX = "random:"


def config_and_processor(name: str) -> tuple[Any, Any]:
    """Returns the config and the processor of the model `random:NAME` or `random:NAME@SEED`."""
    match = re.fullmatch(f"{PREFIX}([^@]*)(@[0-9]+)?", name)
    if not match or match[1] not in SHAPES:
        raise UserError(f"unknown model {name}; there are " + ", ".join(PREFIX + shape for shape in SHAPES))
    make_config_and_processor = SHAPES[match[1]]
    return make_config_and_processor()


def build(name: str, auto_class: Any) -> Any:
    """Returns the model `random:NAME@SEED`, with weights drawn from that seed. torch's own random state is kept.

    A "-tiny" model gets an initialisation of our own, from which it learns faster.
    """
    config, processor = config_and_processor(name)
    _, _, seed = name.partition("@")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(int(seed))
        model = auto_class.from_config(config, dtype=torch.float32)
        if "-tiny" in name:
            tokenizer = getattr(processor, "tokenizer", processor)
            _initialise_to_learn(model, tokenizer.convert_tokens_to_ids(list("0123456789")))
    return model


def _initialise_to_learn(model: Any, digit_ids: list[int]) -> None:
    """Draws a tiny model's weights anew, so that it can learn to give boxes in minutes on a CPU.

    transformers' default, a standard deviation of 0.02 everywhere, suits wide models; from it a tiny one learns to
    ignore the image and the question. These weights are still random and know no task, but they are smooth: nearby
    places, nearby pixels and nearby digits start alike, so what is learned about one carries over to its neighbours.
    """
    for name, module in model.named_modules():
        in_tower = ("vision" in name or "visual" in name) and "merger" not in name
        if isinstance(module, (nn.Linear, nn.Conv1d)) and not in_tower:
            # Keep the signal's size from layer to layer, but let convolutions and MLPs start small beside attention.
            starts_small = name.endswith(("conv.out_proj", "feed_forward.w2", "mlp.down_proj"))
            gain = 0.1 if starts_small else 1
            fan_in = module.weight[0].numel()
            module.weight.normal_(std=gain / math.sqrt(fan_in))
        elif name.endswith(("self_attn.out_proj", "mlp.fc2")):
            module.weight *= 0.1  # so that the tower starts by passing colour and place through
        elif name.endswith(("q_layernorm", "k_layernorm")):
            module.weight.fill_(1.3)  # so that attention is sharp enough to tell tokens apart
        elif name.endswith("embedding_norm"):
            module.weight.fill_(0.3)  # because the output head is the embedding table, whose values are large
        elif name.endswith("position_embedding"):
            module.weight.copy_(_smooth_position_table(math.isqrt(module.num_embeddings), module.embedding_dim))
        elif name.endswith("patch_embedding") and isinstance(module, nn.Linear):
            module.weight.copy_(_smooth_patch_filters(module.out_features))

    embeddings = model.get_input_embeddings().weight.normal_(std=0.5)  # [vocabulary, hidden]
    digit_waves = _waves(10, 4)[:, 1:] * torch.tensor([1, 0.8, 0.5])  # [10, 3]
    by_value = _random_mixture(digit_waves, embeddings.shape[1], std=0.5)  # [10, hidden] alike for nearby digits
    embeddings[digit_ids] = 0.9 * by_value + 0.44 * embeddings[digit_ids]  # 0.9² + 0.44² ≈ 1 keeps their size


def _smooth_position_table(side: int, width: int) -> Tensor:
    """Returns random embeddings for a square grid of patches, [side², width], in which nearby patches are alike."""
    waves = _waves(side, 4)  # [side, 4]
    frequency = (torch.arange(4)[:, None] + torch.arange(4)).clamp(min=1)  # [4, 4] of a wave down times a wave across
    grid_waves = torch.einsum("ya,xb->yxab", waves, waves) / frequency**2  # [side, side, 4, 4] faster ones are weaker
    without_constant = grid_waves.reshape(-1, 16)[:, 1:]  # [side², 15]
    return _random_mixture(without_constant, width, std=0.6)


def _smooth_patch_filters(count: int) -> Tensor:
    """Returns random filters that read the mean colour and the slopes of a patch of 16 × 16: [count, 16·16·3]."""
    waves = _waves(16, 2)  # [16, 2] a constant and a slope
    mixture = torch.randn(count, 2, 2, 3)  # [count, wave down, wave across, colour]
    mixture[:, 0, 0] -= 0.7 * mixture[:, 0, 0].mean(-1, keepdim=True)  # the mean colour's hue outweighs its brightness
    filters = torch.einsum("oabc,ya,xb->oyxc", mixture, waves, waves)  # [count, 16, 16, 3]
    return filters.flatten(1) * 0.7 / 256


def _waves(points: int, count: int) -> Tensor:
    """Returns the `count` slowest cosines over a line of points, [points, count]. The first is constant."""
    return torch.cos(math.pi * torch.arange(count) * (torch.arange(points)[:, None] + 0.5) / points)


def _random_mixture(basis: Tensor, width: int, std: float) -> Tensor:
    """Returns `basis` times a random matrix, [rows, width], scaled to the standard deviation `std`.

    Similar rows of `basis` thus get similar vectors.
    """
    mixed = basis @ torch.randn(basis.shape[1], width)
    return mixed * std / mixed.std()
