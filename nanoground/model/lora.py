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

TRAINED, REFERENCE = "default", "reference"


def round_stochastically(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """To either neighbour in `dtype`, with the chances that keep the mean; by the same draws at every call.

    A bf16 weight plus a small update is nearest to the weight itself, so plain rounding would take the update away.
    """
    near = exact.to(dtype)
    far = near.nextafter(torch.full_like(near, torch.inf).copysign(exact - near).to(dtype))
    draws = torch.rand(exact.shape, device=exact.device, generator=torch.Generator(exact.device).manual_seed(0))
    return far.where(draws < (exact - near) / (far - near), near)


class Adapters:
    """The adapters that PEFT has put into `model`, in place."""

    def __init__(self, model: Any, peft: Any, source: ModelSource):
        self.source, self.config = source, peft.peft_config[TRAINED]
        self.config.base_model_name_or_path = source.base
        self.base_hash = source.base_hash or hash_weights(Path(source.base))  # now: another model may lie there later
        self.layers = {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}

    @classmethod
    def stored(cls, model: Any, source: ModelSource, with_reference: bool = False) -> "Adapters":
        """Those that `--model` names."""
        assert source.adapter
        config = read_config(source.adapter, source.quantized)
        peft = load_adapter(model, source.adapter, config)
        if with_reference:  # the starting policy is the base plus a frozen copy of this adapter
            twin = deepcopy(config)
            twin.init_lora_weights = True  # PiSSA and OLoRA would take their part out of the base once more
            peft.add_adapter(REFERENCE, twin)
            tensors = dict(model.named_parameters())
            for name in (name for name in tensors if f".{REFERENCE}." in name):
                tensors[name].data = tensors[name.replace(f".{REFERENCE}.", f".{TRAINED}.")].data.clone()
                tensors[name].requires_grad_(False)
        return cls(model, peft, source)

    @classmethod
    def to_train(cls, model: Any, source: ModelSource, args: Args, with_reference: bool) -> "Adapters":
        """Those that `--model` names, or new ones that start as a no-op."""
        if source.adapter:
            self = cls.stored(model, source, with_reference)
            for flag, stored in (("lora_rank", self.config.r), ("lora_alpha", self.config.lora_alpha)):
                if (given := vars(args)[flag]) and given != stored:
                    raise UserError(f"--{flag} {given} contradicts the {stored} of the adapter {source.adapter}")
            if args.lora_vision and not set(map(source.family.part_of, self.layers)) & {"vision", "projector"}:
                raise UserError(f"--lora_vision contradicts the adapter {source.adapter}, which has no vision layers")
            return self
        parts = {"language", *(("vision", "projector") if args.lora_vision else ())} - set(args.freeze)
        linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
        targets = [name for name in linear if source.family.part_of(name) in parts]
        if not targets:
            raise UserError("--freeze leaves no layer for a LoRA adapter")
        config = LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha or 2 * args.lora_rank, target_modules=targets)
        torch.manual_seed(args.seed)
        return cls(model, get_peft_model(model, config), source)

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Run as the starting policy. PEFT's own switches also flip requires_grad, which FSDP2 does not follow."""
        try:
            for layer in self.layers.values():
                layer._active_adapter = [REFERENCE] if REFERENCE in layer.lora_A else []
            yield
        finally:
            for layer in self.layers.values():
                layer._active_adapter = [TRAINED]

    def merge(self, name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """The base tensor `name` plus its adapter, as a new tensor. Merging and unmerging in place would round the
        base a little further at every weight update. `dtype` is the precision that the model runs in."""
        layer = self.layers.get(name.removesuffix(".weight"))
        if layer is None:
            return weight
        down, up = full_tensor(layer.lora_A[TRAINED].weight), full_tensor(layer.lora_B[TRAINED].weight)
        merged = torch.addmm(weight.to(dtype).float(), up.float(), down.float(), alpha=layer.scaling[TRAINED])
        return merged if dtype == torch.float32 else round_stochastically(merged, dtype)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for path, layer in self.layers.items():
            for half in ("lora_A", "lora_B"):
                yield self.stored_name(f"{path}.{half}.weight"), full_tensor(getattr(layer, half)[TRAINED].weight)

    @staticmethod
    def stored_name(name: str) -> str:
        return "base_model.model." + name.replace(f".{TRAINED}.", ".")

    def write(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        self.config.save_pretrained(folder)
        save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        if self.base_hash:
            way = os.path.relpath(self.source.base, folder.resolve())
            write_json(folder / BASE_RECORD, {"relative_path": way, "sha256": self.base_hash})
        if self.source.quantized:
            (folder / QUANTIZED_MARK).touch()
