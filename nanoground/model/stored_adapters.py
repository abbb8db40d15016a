"""Loads an adapter's folder, from any trainer that uses PEFT. It loads whole, or is refused with the cause.

PEFT itself only warns of a tensor that fits no layer, and goes on with the bare base.
"""

import re
from collections import Counter
from dataclasses import fields
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, NamedTuple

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
# Values of init_lora_weights: those that leave the base as it is, and those that change it alike at every load.
KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "nora")
CHANGE_THE_BASE = ("pissa", "olora")
# A stored tensor's key: the layer's name, and then which of the layer's tensors it is.
KEY = re.compile(r"(?:base_model\.model\.)?(.+?)\.(lora_[AB]\.weight|lora_embedding_[AB]|(?:base_layer\.)?weight)")
MERGE_FIRST = "merge this one first, with PEFT's merge_and_unload"


class TensorName(NamedTuple):
    """Names one tensor of an adapter."""

    layer: str  # the module path of the layer that it belongs to
    kind: str  # which of that layer's tensors it is, such as lora_A.weight


def read_config(folder: Path, quantized: bool) -> Any:
    """Returns a stored adapter's LoraConfig, trainable and without dropout. Raises a UserError unless it is plain LoRA.

    `quantized` says whether the base will be held in 4 bits.
    """
    method = read_json(folder / ADAPTER_CONFIG).get("peft_type", "LORA")
    if method != "LORA":
        raise UserError(f"{folder}: only plain LoRA adapters can be continued, not {method}; {MERGE_FIRST}")
    try:
        config = LoraConfig.from_pretrained(folder)
    except (ValueError, TypeError) as error:
        raise UserError(f"{folder / ADAPTER_CONFIG}: {error}") from None
    if option := _unsupported_option(config, quantized):
        raise UserError(f"{folder}: only plain LoRA adapters can be continued, and it sets {option}; {MERGE_FIRST}")
    if config.revision not in (None, "main"):
        warn(f"{folder} names the revision {config.revision} of its base, but gets the newest")

    if _initialisation(config) in KEEP_THE_BASE:  # the stored weights replace it, so the cheapest one will do
        config.init_lora_weights = True
        config.eva_config = None
    config.lora_dropout = 0.0
    config.inference_mode = False
    return config


def _initialisation(config: Any) -> bool | str:
    """Returns a LoraConfig's init_lora_weights, in lower case if it is a name."""
    method = config.init_lora_weights
    return method.lower() if isinstance(method, str) else method


def _unsupported_option(config: Any, quantized: bool) -> str | None:
    """Returns the first option of a LoraConfig that makes it more than plain LoRA, or None if there is none."""
    initialisation = _initialisation(config)
    if initialisation not in KEEP_THE_BASE:
        if quantized:
            return f"init_lora_weights={initialisation} on a 4-bit base"
        if initialisation not in CHANGE_THE_BASE:
            return f"init_lora_weights={initialisation}"
    defaults = LoraConfig()
    for option in fields(defaults):
        value = vars(config)[option.name]
        if option.name not in PLAIN_OPTIONS.split() and value and value != vars(defaults)[option.name]:
            return option.name
    return None


def load_adapter(model: Any, folder: Path, config: Any) -> Any:
    """Puts the adapter that is stored in `folder` into `model`, in place, and returns PEFT's wrapper around it."""
    stored = _read_tensors(folder)
    current_names = _current_names(model, {name.layer for name in stored})
    _check_against_base(model, folder, stored, current_names)

    lora_names = [name for name in stored if name.kind.startswith("lora_")]
    if any(stored_name != current_name for stored_name, current_name in current_names.items()):
        _retarget(config, {name.layer: current_names[name.layer] for name in lora_names})
    try:
        peft_model = PeftModel(model, config)
    except (ValueError, TypeError) as error:
        raise UserError(f"{folder}: PEFT cannot put it into its base: {str(error).splitlines()[0]:.300}") from None

    matrices = {}  # by the layer's current name, and lora_A or lora_B
    for name in lora_names:
        matrices[current_names[name.layer], name.kind.removesuffix(".weight")] = stored[name]
    _fill_layers(model, folder, matrices, peft_model.active_adapter)
    return peft_model


def _read_tensors(folder: Path) -> dict[TensorName, Tensor]:
    """Returns the tensors in an adapter's folder. It raises a UserError if one is no part of a plain LoRA adapter."""
    if not any((folder / f"adapter_model.{suffix}").is_file() for suffix in ("safetensors", "bin")):
        raise UserError(f"{folder}: it has no adapter_model.safetensors")
    try:
        stored = load_peft_weights(str(folder), device="cpu")
    except (SafetensorError, UnpicklingError, RuntimeError, EOFError) as error:
        raise UserError(f"{folder}: its weights are damaged ({str(error).strip():.200})") from None
    tensors = {}
    for key, tensor in stored.items():
        match = KEY.fullmatch(key)
        if not match:
            raise UserError(f"{folder}: it holds {key}, which is no part of a plain LoRA adapter; {MERGE_FIRST}")
        tensors[TensorName(layer=match[1], kind=match[2])] = tensor
    return tensors


def _current_names(model: Any, stored_names: set[str]) -> dict[str, str]:
    """Returns, for each layer name that an adapter has stored, the name that this layer has in `model`.

    An older transformers named some layers otherwise. They are renamed by the rules that it has for checkpoints.
    """
    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    known_keys = {f"{name}.weight": module for name, module in model.named_modules()}
    current_names = {}
    for name in stored_names:
        key = f"{name}.weight"  # the rules are written for the names of weights
        if key not in known_keys:
            key = rename_source_key(key, renamings, [], model.base_model_prefix, known_keys)[0]
        current_names[name] = key.removesuffix(".weight")
    return current_names


def _check_against_base(
    model: Any, folder: Path, stored: dict[TensorName, Tensor], current_names: dict[str, str]
) -> None:
    """Raises a UserError unless the stored tensors fit the base `model`.

    A LoRA matrix must belong to a linear layer whose weight is not tied to another's. Any other tensor must equal its
    layer's weight in the base.
    """
    modules = dict(model.named_modules())
    unknown_layers = sorted(name for name, current_name in current_names.items() if current_name not in modules)
    if unknown_layers:
        raise UserError(f"{folder}: it has weights for {unknown_layers[0]}, which its base model lacks")

    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    for (name, kind), tensor in stored.items():
        layer = modules[current_names[name]]
        if not kind.startswith("lora_"):  # beside an adapted embedding or head, PEFT stores that layer's own weight
            if not _equal_but_for_precision(tensor, layer.weight):
                raise UserError(f"{folder}: it holds a {name} of its own, which is not its base's; {MERGE_FIRST}")
        elif uses[id(layer.weight)] > 1:
            raise UserError(
                f"{folder}: it adapts {name}, whose weight is tied to another layer's, so no merged model would act "
                "like it. Merge it with PEFT into a base that is loaded with tie_word_embeddings=False"
            )
        elif not isinstance(layer, nn.Linear):
            raise UserError(f"{folder}: it adapts {name}, which is no linear layer; {MERGE_FIRST}")


def _equal_but_for_precision(a: Tensor, b: Tensor) -> bool:
    """Returns whether two tensors are equal once either of them is rounded to the other's dtype."""
    b = b.detach().cpu()
    return torch.equal(a.to(b.dtype), b) or torch.equal(a, b.to(a.dtype))


def _retarget(config: Any, current_names: dict[str, str]) -> None:
    """Rewrites a LoraConfig for layers that were renamed. `current_names` maps the stored names to today's.

    Its patterns were written for the stored names, so they are replaced by the list of the layers that they meant.
    """

    def spelt_out(values_by_pattern: dict[str, Any]) -> dict[str, Any]:
        """Returns the value of each layer that one of the patterns matches, by the layer's current name."""
        values_by_layer = {}
        for stored_name, current_name in current_names.items():
            pattern = get_pattern_key(values_by_pattern.keys(), stored_name)
            if pattern in values_by_pattern:
                values_by_layer[current_name] = values_by_pattern[pattern]
        return values_by_layer

    config.rank_pattern = spelt_out(config.rank_pattern)
    config.alpha_pattern = spelt_out(config.alpha_pattern)
    config.target_modules = set(current_names.values())
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None


def _fill_layers(model: Any, folder: Path, matrices: dict[tuple[str, str], Tensor], adapter_name: str) -> None:
    """Copies stored LoRA matrices into the layers that PEFT has made.

    Raises a UserError if a matrix is missing, has no layer, or has the wrong shape.
    """
    layers = {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}
    needed = {(name, matrix) for name in layers for matrix in ("lora_A", "lora_B")}
    unmatched = needed.symmetric_difference(matrices)
    if unmatched:
        name, matrix = min(unmatched)
        fault = "its weights lack" if (name, matrix) in needed else f"its {ADAPTER_CONFIG} does not target"
        raise UserError(f"{folder}: {fault} {name}.{matrix}")

    for (name, matrix), tensor in matrices.items():
        weight = layers[name].get_submodule(f"{matrix}.{adapter_name}").weight
        if weight.shape != tensor.shape:
            raise UserError(f"{folder}: its {name}.{matrix} is {[*tensor.shape]}, but its base needs {[*weight.shape]}")
        weight.data.copy_(tensor)
