"""LoRA through PEFT: adding adapters, standing in for the reference, and merging without touching the base."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from torch import Tensor, nn

from nanoground.errors import UserError
from nanoground.model.distributed import full_tensor
from nanoground.model.loading import BASE_RECORD, QUANTIZED_MARK, ModelSource, hash_weights
from nanoground.model.stored_adapters import load_adapter, read_config
from nanoground.parser import Args
from nanoground.writing import write_json

# PEFT's names for the adapter that trains, and for the frozen copy of a stored one that serves as the reference.
TRAINED = "default"
REFERENCE = "reference"


def round_stochastically(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds each number up or down to `dtype` at random, with the chances that keep its mean.

    A bf16 weight plus a small update is nearest to the weight itself, so plain rounding would take the update away.
    The random numbers are the same at every call, so equal inputs give equal results.
    """
    nearest = exact.to(dtype)
    direction = torch.full_like(nearest, torch.inf).copysign(exact - nearest).to(dtype)
    other_neighbour = nearest.nextafter(direction)
    generator = torch.Generator(exact.device).manual_seed(0)
    draws = torch.rand(exact.shape, device=exact.device, generator=generator)
    chance_of_other = (exact - nearest) / (other_neighbour - nearest)
    return other_neighbour.where(draws < chance_of_other, nearest)


class Adapters:
    """The LoRA layers that PEFT has put into `model`, in place. `stored` and `to_train` make them."""

    def __init__(self, model: Any, peft_model: Any, source: ModelSource):
        self.source = source
        self.config = peft_model.peft_config[TRAINED]
        self.config.base_model_name_or_path = source.base
        # The base is hashed now, since another model may lie in its folder by the time that the adapter is saved.
        self.base_hash = source.base_hash or hash_weights(Path(source.base))
        self.layers = {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}

    @classmethod
    def stored(cls, model: Any, source: ModelSource, with_reference: bool = False) -> "Adapters":
        """Loads the adapter that --model names into its base `model`.

        `with_reference` also adds a frozen copy of the adapter, which serves as the KL term's reference.
        """
        assert source.adapter
        config = read_config(source.adapter, source.quantized)
        peft_model = load_adapter(model, source.adapter, config)
        if with_reference:
            reference_config = deepcopy(config)
            reference_config.init_lora_weights = True  # PiSSA and OLoRA would take their part out of the base once more
            peft_model.add_adapter(REFERENCE, reference_config)
            parameters = dict(model.named_parameters())
            for name, parameter in parameters.items():
                if f".{REFERENCE}." in name:
                    trained = parameters[name.replace(f".{REFERENCE}.", f".{TRAINED}.")]
                    parameter.data = trained.data.clone()
                    parameter.requires_grad_(False)
        return cls(model, peft_model, source)

    @classmethod
    def to_train(cls, model: Any, source: ModelSource, args: Args, with_reference: bool) -> "Adapters":
        """Puts the adapters to train into `model`: the stored adapter that --model names, or else new ones.

        New adapters go on the decoder's linear layers, and with --lora_vision on the tower's and the projector's too.
        Parts that --freeze names get none. Alpha defaults to twice the rank.
        """
        if source.adapter:
            adapters = cls.stored(model, source, with_reference)
            adapters._refuse_contradicting_flags(args)
            return adapters

        parts = {"language", "vision", "projector"} if args.lora_vision else {"language"}
        parts -= set(args.freeze)
        targets = [
            name
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear) and source.family.part_of(name) in parts
        ]
        if not targets:
            raise UserError("--freeze leaves no layer for a LoRA adapter")
        config = LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha or 2 * args.lora_rank, target_modules=targets)
        torch.manual_seed(args.seed)
        return cls(model, get_peft_model(model, config), source)

    def _refuse_contradicting_flags(self, args: Args) -> None:
        """Raises a UserError if the LoRA flags ask for another adapter than the stored one."""
        folder = self.source.adapter
        given_and_stored = {
            "--lora_rank": (args.lora_rank, self.config.r),
            "--lora_alpha": (args.lora_alpha, self.config.lora_alpha),
        }
        for flag, (given, stored) in given_and_stored.items():
            if given and given != stored:
                raise UserError(f"{flag} {given} contradicts the {stored} of the adapter {folder}")
        has_vision_layers = any(self.source.family.part_of(name) in ("vision", "projector") for name in self.layers)
        if args.lora_vision and not has_vision_layers:
            raise UserError(f"--lora_vision contradicts the adapter {folder}, which has no vision layers")

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Makes the model run as the starting policy within this context: with the frozen copy, or with no adapter.

        PEFT's own switches are of no use here, because they also flip requires_grad, which FSDP2 does not follow.
        """
        try:
            for layer in self.layers.values():
                layer._active_adapter = [REFERENCE] if REFERENCE in layer.lora_A else []
            yield
        finally:
            for layer in self.layers.values():
                layer._active_adapter = [TRAINED]

    def merge(self, name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the base's tensor `name` plus its adapter's update, in `dtype`. Below fp32, rounding is stochastic.

        A tensor without an adapter comes back as it is. `weight` itself never changes: merging and unmerging in place
        would round the base a little further at every weight update.
        """
        layer = self.layers.get(name.removesuffix(".weight"))
        if layer is None:
            return weight
        down = full_tensor(layer.lora_A[TRAINED].weight)  # [rank, in]
        up = full_tensor(layer.lora_B[TRAINED].weight)  # [out, rank]
        merged = torch.addmm(weight.to(dtype).float(), up.float(), down.float(), alpha=layer.scaling[TRAINED])
        return merged if dtype == torch.float32 else round_stochastically(merged, dtype)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the trained adapter's tensors, whole and under the names that PEFT's files give them."""
        for name, layer in self.layers.items():
            yield self.stored_name(f"{name}.lora_A.weight"), full_tensor(layer.lora_A[TRAINED].weight)
            yield self.stored_name(f"{name}.lora_B.weight"), full_tensor(layer.lora_B[TRAINED].weight)

    @staticmethod
    def stored_name(name: str) -> str:
        """Returns the name that one of the adapter's parameters has in PEFT's files."""
        return "base_model.model." + name.replace(f".{TRAINED}.", ".")

    def write(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        """Writes `tensors`, as `weights()` yields them, as an adapter that PEFT loads, with a record of its base."""
        self.config.save_pretrained(folder)
        save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        if self.base_hash:
            relative_path = os.path.relpath(self.source.base, folder.resolve())
            write_json(folder / BASE_RECORD, {"relative_path": relative_path, "sha256": self.base_hash})
        if self.source.quantized:
            (folder / QUANTIZED_MARK).touch()
