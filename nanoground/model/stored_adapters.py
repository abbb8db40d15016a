"""An adapter's folder, from any trainer that uses PEFT. It loads whole, or is refused with the cause.

PEFT itself only warns of a tensor that fits no layer, and goes on with the bare base.
"""

import re
from collections import Counter
from dataclasses import fields
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from peft import LoraConfig, PeftModel, load_peft_weights
from peft.tuners.lora import LoraLayer
from peft.utils.other import get_pattern_key
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from nanoground.errors import UserError, warn
from nanoground.model.loading import ADAPTER_CONFIG
from nanoground.reading import read_json

# The options under which a layer still computes W x + scale · B A x. Any other must be at its default.
PLAIN_OPTIONS = """peft_type peft_version task_type auto_mapping base_model_name_or_path revision inference_mode r
lora_alpha lora_dropout use_rslora rank_pattern alpha_pattern target_modules exclude_modules layers_to_transform
layers_pattern fan_in_fan_out ensure_weight_tying init_lora_weights eva_config"""
KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "nora")  # values of init_lora_weights
CHANGE_THE_BASE = ("pissa", "olora")  # in the same way at every load
TENSOR = re.compile(r"(?:base_model\.model\.)?(.+?)\.(lora_[AB]\.weight|lora_embedding_[AB]|(?:base_layer\.)?weight)")
MERGE_FIRST = "merge this one first, with PEFT's merge_and_unload"


def read_config(folder: Path, quantized: bool) -> Any:
    if (kind := read_json(folder / ADAPTER_CONFIG).get("peft_type", "LORA")) != "LORA":
        raise UserError(f"{folder}: only plain LoRA adapters can be continued, not {kind}; {MERGE_FIRST}")
    try:
        config, plain = LoraConfig.from_pretrained(folder), LoraConfig()
    except (ValueError, TypeError) as error:
        raise UserError(f"{folder / ADAPTER_CONFIG}: {error}") from None
    options = [one.name for one in fields(plain) if one.name not in PLAIN_OPTIONS.split()]
    unusual = [name for name in options if vars(config)[name] and vars(config)[name] != vars(plain)[name]]
    init = config.init_lora_weights
    init = init.lower() if isinstance(init, str) else init
    if init in KEEP_THE_BASE:
        config.init_lora_weights, config.eva_config = True, None
    elif init not in CHANGE_THE_BASE or quantized:
        unusual.insert(0, f"init_lora_weights={init}" + " on a 4-bit base" * quantized)
    if unusual:
        raise UserError(f"{folder}: only plain LoRA adapters can be continued, and it sets {unusual[0]}; {MERGE_FIRST}")
    if config.revision not in (None, "main"):
        warn(f"{folder} names the revision {config.revision} of its base, but gets the newest")
    config.lora_dropout, config.inference_mode = 0.0, False
    return config


def load_adapter(model: Any, folder: Path, config: Any) -> Any:
    """Put the adapter into `model`. Returns PEFT's wrapper."""
    stored = _read_tensors(folder)
    modules = dict(model.named_modules())
    names = _current_names(model, {name for name, _ in stored})
    if lost := sorted(name for name in names if names[name] not in modules):
        raise UserError(f"{folder}: it has weights for {lost[0]}, which its base model lacks")
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    halves = {}
    for (name, kind), tensor in stored.items():
        layer = modules[names[name]]
        if not kind.startswith("lora_"):  # PEFT stores an adapted embedding or head itself, too
            if not _same(tensor, layer.weight):
                raise UserError(f"{folder}: it holds a {name} of its own, which is not its base's; {MERGE_FIRST}")
        elif uses[id(layer.weight)] > 1:
            raise UserError(
                f"{folder}: it adapts {name}, whose weight is tied to another layer's, so no merged model would act "
                "like it. Merge it with PEFT into a base that is loaded with tie_word_embeddings=False"
            )
        elif not isinstance(layer, nn.Linear):
            raise UserError(f"{folder}: it adapts {name}, which is no linear layer; {MERGE_FIRST}")
        else:
            halves[names[name], kind.removesuffix(".weight")] = tensor

    if any(name != names[name] for name in names):
        _retarget(config, {name: names[name] for name, kind in stored if kind.startswith("lora_")})
    try:
        peft = PeftModel(model, config)
    except (ValueError, TypeError) as error:
        raise UserError(f"{folder}: PEFT cannot put it into its base: {str(error).splitlines()[0]:.300}") from None
    layers = {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}
    wanted = {(name, half) for name in layers for half in ("lora_A", "lora_B")}
    for name, half in sorted(wanted ^ halves.keys()):
        lacking = "its weights lack" if (name, half) in wanted else f"its {ADAPTER_CONFIG} does not target"
        raise UserError(f"{folder}: {lacking} {name}.{half}")
    for (name, half), tensor in halves.items():
        weight = layers[name].get_submodule(f"{half}.{peft.active_adapter}").weight
        if weight.shape != tensor.shape:
            raise UserError(f"{folder}: its {name}.{half} is {[*tensor.shape]}, but its base needs {[*weight.shape]}")
        weight.data.copy_(tensor)
    return peft


def _read_tensors(folder: Path) -> dict[tuple[str, str], Tensor]:
    """By the layer's name, and which of its tensors it is."""
    if not any((folder / f"adapter_model.{suffix}").is_file() for suffix in ("safetensors", "bin")):
        raise UserError(f"{folder}: it has no adapter_model.safetensors")
    try:
        stored = load_peft_weights(str(folder), device="cpu")
    except (SafetensorError, UnpicklingError, RuntimeError, EOFError) as error:
        raise UserError(f"{folder}: its weights are damaged ({str(error).strip():.200})") from None
    tensors = {}
    for key, tensor in stored.items():
        if not (match := TENSOR.fullmatch(key)):
            raise UserError(f"{folder}: it holds {key}, which is no part of a plain LoRA adapter; {MERGE_FIRST}")
        tensors[match[1], match[2]] = tensor
    return tensors


def _current_names(model: Any, names: set[str]) -> dict[str, str]:
    """Layers that an older transformers named otherwise are renamed as it renames a checkpoint's."""
    renamings = [one for one in get_model_conversion_mapping(model) if isinstance(one, WeightRenaming)]
    weights = {f"{name}.weight": module for name, module in model.named_modules()}
    keys = {name: f"{name}.weight" for name in names}
    for name, key in keys.items():
        if key not in weights:
            keys[name] = rename_source_key(key, renamings, [], model.base_model_prefix, weights)[0]
    return {name: key.removesuffix(".weight") for name, key in keys.items()}


def _retarget(config: Any, renamed: dict[str, str]) -> None:
    """The config's patterns were written for the old names. Spell out what they meant."""

    def spelt_out(pattern: dict[str, Any]) -> dict[str, Any]:
        keys = {new: get_pattern_key(pattern.keys(), old) for old, new in renamed.items()}
        return {new: pattern[key] for new, key in keys.items() if key in pattern}

    config.rank_pattern, config.alpha_pattern = spelt_out(config.rank_pattern), spelt_out(config.alpha_pattern)
    config.target_modules = set(renamed.values())
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None


def _same(a: Tensor, b: Tensor) -> bool:
    """But for the rounding of either to the other's precision."""
    b = b.detach().cpu()
    return torch.equal(a.to(b.dtype), b) or torch.equal(a, b.to(a.dtype))
