"""`random:NAME`: real architectures with seeded random weights and a tokenizer made on the spot. No download."""

import math
import re
from typing import Any

import torch
from torch import nn

from nanoground.errors import UserError
from nanoground.model.families.registry import SHAPES

PREFIX = "random:"


def config_and_processor(name: str) -> tuple[Any, Any]:
    """The config and the processor of `random:NAME` or `random:NAME@SEED`."""
    match = re.fullmatch(f"{PREFIX}([^@]*)(@[0-9]+)?", name)
    if not match or match[1] not in SHAPES:
        raise UserError(f"unknown model {name}; there are " + ", ".join(PREFIX + shape for shape in SHAPES))
    return SHAPES[match[1]]()


def build(name: str, auto_class: Any) -> Any:
    """The model `random:NAME@SEED`."""
    config, processor = config_and_processor(name)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(int(name.partition("@")[2]))
        model = auto_class.from_config(config, dtype=torch.float32)
        if "-tiny" in name:
            tokenizer = getattr(processor, "tokenizer", processor)
            _initialise_to_learn(model, tokenizer.convert_tokens_to_ids([*"0123456789"]))
    return model


def _waves(points: int, count: int) -> torch.Tensor:
    """[points, count] the slowest cosines over a line; the first is constant."""
    return torch.cos(math.pi * torch.arange(count) * (torch.arange(points)[:, None] + 0.5) / points)


def _mix(basis: torch.Tensor, width: int, std: float) -> torch.Tensor:
    """[n, k] → [n, width]: random vectors that are alike where the basis's rows are."""
    mixed = basis @ torch.randn(basis.shape[1], width)
    return mixed * std / mixed.std()


def _initialise_to_learn(model: Any, digits: list[int]) -> None:
    """transformers' default, std 0.02 everywhere, suits wide models; from it a tiny one ignores image and question.

    These weights are still random and know no task, but they are smooth: nearby places, nearby pixels and nearby
    digits start alike, so what is learned about one carries over to its neighbours.
    """
    for name, module in model.named_modules():
        in_tower = ("vision" in name or "visual" in name) and "merger" not in name
        if isinstance(module, (nn.Linear, nn.Conv1d)) and not in_tower:
            # Keep the signal's size from layer to layer, but let convolutions and MLPs start quiet beside attention.
            quiet = name.endswith(("conv.out_proj", "feed_forward.w2", "mlp.down_proj"))
            module.weight.normal_(std=(0.1 if quiet else 1) / math.sqrt(module.weight[0].numel()))
        elif name.endswith(("self_attn.out_proj", "mlp.fc2")):
            module.weight *= 0.1  # the tower starts by passing colour and place through
        elif name.endswith(("q_layernorm", "k_layernorm")):
            module.weight.fill_(1.3)  # attention sharp enough to tell tokens apart
        elif name.endswith("embedding_norm"):
            module.weight.fill_(0.3)  # the head is the embedding, which is large
        elif name.endswith("position_embedding"):
            waves = _waves(math.isqrt(module.num_embeddings), 4)
            speed = (torch.arange(4)[:, None] + torch.arange(4)).clamp(min=1)
            basis = (torch.einsum("ya,xb->yxab", waves, waves) / speed**2).reshape(-1, 16)[:, 1:]
            module.weight.copy_(_mix(basis, module.embedding_dim, 0.6))
        elif name.endswith("patch_embedding") and isinstance(module, nn.Linear):
            # Each filter reads a patch's mean colour, more its hue than its brightness, and the colour's slopes.
            waves = _waves(16, 2)
            mix = torch.randn(module.out_features, 2, 2, 3)
            mix[:, 0, 0] -= 0.7 * mix[:, 0, 0].mean(-1, keepdim=True)
            module.weight.copy_(torch.einsum("oabc,ya,xb->oyxc", mix, waves, waves).flatten(1) * 0.7 / 256)
    embeddings = model.get_input_embeddings().weight.normal_(std=0.5)
    by_value = _mix(_waves(10, 4)[:, 1:] * torch.tensor([1, 0.8, 0.5]), embeddings.shape[1], 0.5)
    embeddings[digits] = 0.9 * by_value + 0.44 * embeddings[digits]
