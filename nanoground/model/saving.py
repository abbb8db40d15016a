"""A policy's weights on their way out. Under FSDP2 these are collectives: every process must make the call."""

import shutil
from collections.abc import Callable, Iterator
from copy import deepcopy
from pathlib import Path

import torch
from huggingface_hub import save_torch_state_dict
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from nanoground.model.distributed import full_tensor
from nanoground.model.policy import Policy
from nanoground.model.settings import FILE as SETTINGS_FILE
from nanoground.writing import checked_write


def stock_weights(policy: Policy, stored_names: bool = True) -> Iterator[tuple[str, Tensor]]:
    """The weights of the stock model that acts like this policy, one whole tensor at a time."""
    for name, parameter in policy.model.named_parameters():
        if ".lora_" in name:
            continue
        name = name.replace(".base_layer.", ".")
        if getattr(parameter, "quant_state", None) is None:
            weight = full_tensor(parameter)
        else:
            from bitsandbytes.functional import dequantize_4bit

            weight = dequantize_4bit(parameter.data, parameter.quant_state)
        weight = policy.adapters.merge(name, weight, policy.dtype) if policy.adapters else weight
        yield policy.family.stored_name(name) if stored_names else name, weight


def collect(
    policy: Policy, tensors: Iterator[tuple[str, Tensor]], dtype: torch.dtype = torch.float32
) -> dict[str, Tensor]:
    """All the tensors in the main process's CPU memory; nothing elsewhere."""
    if not (policy.sharded or policy.world.is_main):
        return {}
    return {name: tensor.to("cpu", dtype).contiguous() for name, tensor in tensors if policy.world.is_main}


def save_model(
    policy: Policy, folder: Path, merged: bool = True, dtype: torch.dtype = torch.float32, final: bool = False
) -> None:
    """A folder that `--model` takes. Unless `merged`, a LoRA policy writes only its adapter."""
    adapters, model = None if merged else policy.adapters, policy.model
    tensors = collect(policy, adapters.weights()) if adapters else collect(policy, stock_weights(policy), dtype)

    def write() -> None:
        save_config(policy, folder, dtype, with_config=not adapters)
        if adapters:
            return adapters.write(folder, tensors)
        state = tensors if policy.family.on_tree or not final else revert_weight_conversion(model, tensors)
        buffers = model.state_dict().keys() & dict(model.named_buffers()).keys()
        state |= {name: model.get_buffer(name).cpu() for name in buffers}
        save_torch_state_dict(state, folder, metadata={"format": "pt"})

    policy.world.on_main(lambda: write_tensors(folder, write))


def save_config(policy: Policy, folder: Path, dtype: torch.dtype, with_config: bool = True) -> None:
    """Write all of a checkpoint but its weights."""
    folder.mkdir(parents=True, exist_ok=True)
    policy.family.processor.save_pretrained(folder)
    policy.settings.save(folder)
    if with_config:
        config = deepcopy(policy.model.config)
        config.architectures = [type(policy.model).__name__]
        vars(config).pop("quantization_config", None)
        for part in (config, *filter(None, (getattr(config, name) for name in config.sub_configs))):
            part.dtype = dtype
            if theta := (vars(part).get("rope_parameters") or {}).get("rope_theta"):
                part.rope_theta = theta  # where llama.cpp's older converters look, and else take a default
        config.save_pretrained(folder)
        generation = deepcopy(policy.model.generation_config)
        generation.eos_token_id = policy.encoder.stop_ids
        generation.to_json_file(folder / "generation_config.json")


def write_tensors(folder: Path, write: Callable[[], None]) -> None:
    """safetensors makes its files private. They get the mode that the user's umask gave the settings beside them."""
    checked_write(folder, write)
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / SETTINGS_FILE, path)
