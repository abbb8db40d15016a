"""Gathers a policy's weights, to save them or to send them to an engine.

Under FSDP2 gathering is a collective, so every process must make the call.
"""

import shutil
from collections.abc import Callable, Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from nanoground.model.distributed import full_tensor
from nanoground.model.policy import Policy
from nanoground.model.settings import FILE as SETTINGS_FILE
from nanoground.writing import checked_write


def stock_weights(policy: Policy, stored_names: bool = True) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights of a plain model that acts like the policy: unsharded, dequantized, and with LoRA merged in.

    They come one at a time, to save memory. With `stored_names` they are named as in a checkpoint, and otherwise as in
    the loaded model.
    """
    for name, parameter in policy.model.named_parameters():
        if ".lora_" in name:
            continue
        name = name.replace(".base_layer.", ".")  # PEFT has wrapped the layers that it adapts
        if getattr(parameter, "quant_state", None) is None:
            weight = full_tensor(parameter)
        else:
            from bitsandbytes.functional import dequantize_4bit

            weight = dequantize_4bit(parameter.data, parameter.quant_state)
        if policy.adapters:
            weight = policy.adapters.merge(name, weight, policy.dtype)
        if stored_names:
            name = policy.family.stored_name(name)
        yield name, weight


def collect(
    policy: Policy, tensors: Iterator[tuple[str, Tensor]], dtype: torch.dtype = torch.float32
) -> dict[str, Tensor]:
    """Returns the named `tensors` on the CPU and in `dtype` on the main process, and an empty dict on the others."""
    if policy.world.is_main:
        return {name: tensor.to("cpu", dtype).contiguous() for name, tensor in tensors}
    if policy.sharded:
        for _ in tensors:  # the iterator gathers each tensor as it goes, and needs this process's shards
            pass
    return {}


def save_model(
    policy: Policy, folder: Path, merged: bool = True, dtype: torch.dtype = torch.float32, final: bool = False
) -> None:
    """Writes the policy into a folder that --model takes. Unless `merged`, a LoRA policy writes only its adapter.

    A `final` model of no known family gets back the names and layouts that its weights were published in.
    """
    adapters = None if merged else policy.adapters
    tensors = collect(policy, adapters.weights()) if adapters else collect(policy, stock_weights(policy), dtype)

    def write() -> None:
        """Writes the folder's files, on the main process."""
        save_config(policy, folder, dtype, with_config=not adapters)
        if adapters:
            adapters.write(folder, tensors)
            return
        as_published = final and not policy.family.on_tree
        state = revert_weight_conversion(policy.model, tensors) if as_published else tensors
        state |= _persistent_buffers(policy.model)
        save_torch_state_dict(state, folder, metadata={"format": "pt"})

    policy.world.on_main(lambda: write_tensors(folder, write))


def _persistent_buffers(model: Any) -> dict[str, Tensor]:
    """Returns, on the CPU, those of a model's buffers that belong in a checkpoint."""
    saved_names = model.state_dict().keys()
    return {name: buffer.cpu() for name, buffer in model.named_buffers() if name in saved_names}


def save_config(policy: Policy, folder: Path, dtype: torch.dtype, with_config: bool = True) -> None:
    """Writes the processor and our settings. With `with_config`, also the model's config and its generation config."""
    folder.mkdir(parents=True, exist_ok=True)
    policy.family.processor.save_pretrained(folder)
    policy.settings.save(folder)
    if with_config:
        _config_to_save(policy.model, dtype).save_pretrained(folder)
        generation_config = deepcopy(policy.model.generation_config)
        generation_config.eos_token_id = policy.encoder.stop_ids
        generation_config.to_json_file(folder / "generation_config.json")


def _config_to_save(model: Any, dtype: torch.dtype) -> Any:
    """Returns a copy of a model's config that describes its weights as they are saved: in `dtype`, unquantized."""
    config = deepcopy(model.config)
    config.architectures = [type(model).__name__]
    # transformers caches only its own files of a hub model. Offline, this key tells that ours must exist too.
    config.nanoground = True
    vars(config).pop("quantization_config", None)
    sub_configs = [getattr(config, name) for name in config.sub_configs]  # such as the decoder's and the tower's
    for part in [config, *sub_configs]:
        if part is None:
            continue
        part.dtype = dtype
        rope = vars(part).get("rope_parameters") or {}
        if rope.get("rope_theta"):
            part.rope_theta = rope["rope_theta"]  # llama.cpp's older converters look here, and else take a default
    return config


def write_tensors(folder: Path, write: Callable[[], None]) -> None:
    """Calls `write`, which saves tensors into `folder`, and makes those files as readable as the settings beside them.

    safetensors makes its files private, whatever the user's umask says. A failure to write becomes a UserError.
    """
    checked_write(folder, write)
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / SETTINGS_FILE, path)
