"""From `--model` to a transformers model: a hub name, a folder, a LoRA adapter's folder, or `random:NAME`."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors import SafetensorError
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from nanoground.errors import UserError
from nanoground.model import random_models
from nanoground.model.families.base import Family
from nanoground.model.families.registry import check_version, family_of
from nanoground.reading import read_json, sha256

ADAPTER_CONFIG = "adapter_config.json"
BASE_RECORD = "base.json"  # beside an adapter whose base is a folder: the way there, and the hash of its weights
QUANTIZED_MARK = "trained_in_4bit"  # an empty file beside an adapter whose base was held in NF4
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

hf.utils.logging.disable_progress_bar()
# Its advice to install a CUDA convolution kernel does not apply: the token tree has a convolution of its own.
hf.utils.logging.get_logger("transformers.integrations.hub_kernels").setLevel("ERROR")


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto" and os.environ.get("ACCELERATE_MIXED_PRECISION") in DTYPES:
        precision = os.environ["ACCELERATE_MIXED_PRECISION"]
    if device.type != "cuda":
        return DTYPES.get(precision, torch.float32)
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "bf16" and not has_bf16:
        raise UserError("this GPU has no bf16; use --precision fp16")
    return DTYPES.get(precision, torch.bfloat16 if has_bf16 else torch.float16)


class ModelSource:
    """Where a model comes from, and all that can be known of it before its weights are read."""

    def __init__(self, model: str, seed: int, load_in_4bit: bool = False):
        name, folder = str(model), Path(model)
        self.adapter = folder if (folder / ADAPTER_CONFIG).is_file() else None
        self.quantized = load_in_4bit or (folder / QUANTIZED_MARK).exists()
        name, self.base_hash = _base_of(folder) if self.adapter else (name, None)
        if name.startswith(random_models.PREFIX):
            self.base = name if "@" in name else f"{name}@{seed}"
            check_version(name, name.removeprefix(random_models.PREFIX))
            config, processor = random_models.config_and_processor(name)
        else:
            self.base = _locate(name)
            with _loading(name):
                check_version(name, str(hf.PreTrainedConfig.get_config_dict(name)[0].get("model_type")))
            config, processor = _read(hf.AutoConfig, name), None
        if getattr(config, "is_encoder_decoder", False):
            raise UserError(f"cannot load the model {name}: it is an encoder-decoder, and only decoders train here")
        self.is_multimodal = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        # Ours save the whole processor beside an adapter, with its image settings. Other trainers save any part of it.
        needed = ["tokenizer_config.json", "chat_template.jinja", *["processor_config.json"] * self.is_multimodal]
        has_own = all((folder / file).exists() for file in needed)
        if has_own or processor is None:
            processor = _read(hf.AutoProcessor if self.is_multimodal else hf.AutoTokenizer, folder if has_own else name)
        if self.adapter and not has_own:
            processor = _with_parts(processor, folder, self.is_multimodal)
        self.family: Family = family_of(config, processor)

    def load(self, dtype: torch.dtype, compute: torch.dtype, device: torch.device) -> Any:
        """The base model, on the CPU unless it is quantized."""
        auto_class = hf.AutoModelForImageTextToText if self.is_multimodal else hf.AutoModelForCausalLM
        options = self._quantization(auto_class, compute, device) if self.quantized else {}
        if not self.base.startswith(random_models.PREFIX):
            model = self._pretrained(auto_class, self.base, dtype=dtype, **options)
        else:
            model = random_models.build(self.base, auto_class)
            if options or dtype != torch.float32:  # only loading quantizes, and only loading keeps buffers in fp32
                with tempfile.TemporaryDirectory() as folder:
                    model.save_pretrained(folder)
                    model = self._pretrained(auto_class, folder, dtype=dtype, **options)
        for module in model.modules():  # with dropout, the policy that is scored is not the one that sampled
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            for rate in ("attention_dropout", "dropout"):
                if isinstance(getattr(module, rate, None), float):
                    setattr(module, rate, 0.0)
            # On some CPUs bitsandbytes repacks a layer for inference at its first rollout, and it can then not train.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
        return model

    def _pretrained(self, auto_class: Any, name: str, **options: Any) -> Any:
        # Newer transformers would fetch kernels from the hub, and swap them at every turn from training to sampling.
        model, report = _read(auto_class, name, output_loading_info=True, use_kernels=False, **options)
        if report["missing_keys"]:  # transformers would fill them with random numbers
            raise UserError(f"cannot load the model {name}: it lacks {', '.join(sorted(report['missing_keys'])[:3])}")
        if getattr(model, "_hf_peft_config_loaded", False):  # transformers has put it in, and saving would lose it
            raise UserError(f"cannot load the model {name}: it holds an adapter. Download that, and give its folder")
        return model

    def _quantization(self, auto_class: Any, compute: torch.dtype, device: torch.device) -> dict[str, Any]:
        if not find_spec("bitsandbytes"):
            raise UserError("a 4-bit model needs bitsandbytes: pip install bitsandbytes")
        with torch.device("meta"):
            modules = auto_class.from_config(self.family.config).named_modules()
        skip = [
            name
            for name, module in modules
            if isinstance(module, nn.Linear) and self.family.part_of(name) != "language"
        ]
        config = hf.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute, llm_int8_skip_modules=skip
        )
        return {"quantization_config": config, "device_map": {"": device}}


def _base_of(adapter: Path) -> tuple[str, str | None]:
    """Its name; and the hash of its weights, where the adapter has recorded one."""
    path, key = adapter / ADAPTER_CONFIG, "base_model_name_or_path"
    config = read_json(path)
    name = config.get(key) if isinstance(config, dict) else None
    if not name or not isinstance(name, str):
        raise UserError(f'{path}: "{key}" must name the base model')
    if (adapter / BASE_RECORD).is_file():
        record = read_json(adapter / BASE_RECORD)
        places = dict.fromkeys(place.resolve() for place in (adapter / record["relative_path"], Path(name)))
        for place in places:  # the first moves with the project's folder
            if hash_weights(place) == record["sha256"]:
                return str(place), record["sha256"]
        if other := next((place for place in places if (place / "config.json").is_file()), None):
            raise UserError(
                f'{adapter} was trained on another model than the one that now lies at {other}. Set the "{key}" of '
                f"{path} to where its own base is, or use a merged model, as final/ is"
            )
    try:
        _locate(name)
    except UserError as error:
        raise UserError(f'{error}. It is the "{key}" of {path}') from None
    return name, None


def hash_weights(folder: Path) -> str | None:
    """None where it is no folder with weights."""
    paths = sorted([*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")])
    digests = bytes.fromhex("".join(map(sha256, paths)))
    return hashlib.sha256(digests).hexdigest() if digests else None


def _with_parts(base: Any, adapter: Path, is_multimodal: bool) -> Any:
    """The base's processor, with those of its parts that stand in the adapter's folder."""
    tokenizer = base.tokenizer if is_multimodal else base
    template = base.chat_template
    if (adapter / "tokenizer_config.json").exists():
        own = _read(hf.AutoTokenizer, adapter)
        # The base's tokenizer may have a template for text alone, which a trainer then saved without a change.
        template = template if own.chat_template in (None, tokenizer.chat_template) else own.chat_template
        tokenizer = own
    elif (adapter / "chat_template.jinja").exists():
        template = (adapter / "chat_template.jinja").read_text(encoding="utf-8")
    if not is_multimodal:
        tokenizer.chat_template = template
        return tokenizer
    if (adapter / "chat_template.json").exists():
        template = read_json(adapter / "chat_template.json")["chat_template"]
    if (adapter / "processor_config.json").exists() and tokenizer is not base.tokenizer:
        base = _read(hf.AutoProcessor, adapter)
    elif (adapter / "preprocessor_config.json").exists():
        base.image_processor = _read(type(base.image_processor), adapter)
    base.tokenizer, base.chat_template = tokenizer, template
    return base


def _locate(name: str) -> str:
    """A folder's absolute path, or a hub name as it is. A mistyped path is not looked for on the hub."""
    path = Path(name)
    if (path / "config.json").is_file():
        return str(path.resolve())
    if path.exists() or name.count("/") > 1 or ("/" in name and path.parent.is_dir()):
        hint = f"; did you mean {path / 'final'}?" if (path / "final").is_dir() else ""
        raise UserError(f"cannot load the model {name}: it is not a folder with a config.json{hint}")
    return name


def _read(auto_class: Any, name: str | Path, **options: Any) -> Any:
    with _loading(name):
        return auto_class.from_pretrained(name, **options)


@contextmanager
def _loading(name: str | Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise UserError(f"cannot load the model {name}: {str(error).strip().splitlines()[0]}") from None
