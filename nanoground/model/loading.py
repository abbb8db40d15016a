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

from nanoground.data.model_files import model_file
from nanoground.errors import UserError
from nanoground.model import random_models
from nanoground.model.families.base import Family
from nanoground.model.families.registry import check_version, family_of
from nanoground.model.settings import FILE as SETTINGS_FILE
from nanoground.reading import read_json, sha256

ADAPTER_CONFIG = "adapter_config.json"
BASE_KEY = "base_model_name_or_path"  # in ADAPTER_CONFIG
BASE_RECORD = "base.json"  # beside an adapter whose base is a folder: the path to it, and the hash of its weights
QUANTIZED_MARK = "trained_in_4bit"  # an empty file beside an adapter whose base was held in NF4
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

hf.utils.logging.disable_progress_bar()
# This logger advises installing a CUDA convolution kernel, but the token tree has a convolution of its own.
hf.utils.logging.get_logger("transformers.integrations.hub_kernels").setLevel("ERROR")


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Returns the dtype that a model computes in, for a value of --precision.

    "auto" takes accelerate's setting, if there is one. Without one, it takes fp32 on a CPU, bf16 on a GPU that has it,
    and fp16 on an older GPU. Asking for bf16 on an older GPU raises a UserError.
    """
    if precision == "auto" and os.environ.get("ACCELERATE_MIXED_PRECISION") in DTYPES:
        precision = os.environ["ACCELERATE_MIXED_PRECISION"]
    if device.type != "cuda":
        return DTYPES.get(precision, torch.float32)
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "bf16" and not has_bf16:
        raise UserError("this GPU has no bf16; use --precision fp16")
    return DTYPES.get(precision, torch.bfloat16 if has_bf16 else torch.float16)


class ModelSource:
    """Where a model comes from, and all that can be known of it before its weights are read.

    `model` is the value of --model, and `seed` seeds the weights of a `random:` model.
    """

    def __init__(self, model: str, seed: int, load_in_4bit: bool = False):
        folder = Path(model)
        self.adapter = folder if (folder / ADAPTER_CONFIG).is_file() else None  # the folder, if it holds an adapter
        self.quantized = load_in_4bit or (folder / QUANTIZED_MARK).exists()
        base_name = str(model)
        self.base_hash: str | None = None  # of the base's weights, where an adapter has recorded it
        if self.adapter:
            base_name, self.base_hash = _base_of(self.adapter)

        # `base` names the model without any adapter: a hub name, an absolute path, or random:NAME@SEED.
        if base_name.startswith(random_models.PREFIX):
            self.base = base_name if "@" in base_name else f"{base_name}@{seed}"
            check_version(base_name, base_name.removeprefix(random_models.PREFIX))
            config, random_processor = random_models.config_and_processor(base_name)
        else:
            self.base = _locate(base_name)
            config = _read_config(base_name)
            random_processor = None
        self.is_multimodal = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        processor = self._read_processor(folder, base_name, random_processor)
        tuned = model_file(str(model), SETTINGS_FILE) is not None
        self.family: Family = family_of(config, processor, tuned)

    def _read_processor(self, folder: Path, base_name: str, random_processor: Any) -> Any:
        """Returns the model's processor, or a text model's tokenizer: from `folder` as far as it holds one.

        We save the whole processor beside an adapter, with its image settings. Other trainers save any part of it, and
        the rest is then the base model's.
        """
        auto_class = hf.AutoProcessor if self.is_multimodal else hf.AutoTokenizer
        files = ["tokenizer_config.json", "chat_template.jinja"]
        if self.is_multimodal:
            files.append("processor_config.json")
        if all((folder / file).exists() for file in files):
            return _from_pretrained(auto_class, folder)
        processor = _from_pretrained(auto_class, base_name) if random_processor is None else random_processor
        return _with_adapters_parts(processor, self.adapter, self.is_multimodal) if self.adapter else processor

    def load(self, dtype: torch.dtype, compute: torch.dtype, device: torch.device) -> Any:
        """Returns the base model with its weights in `dtype`, on the CPU, and without dropout.

        A 4-bit model is the exception: it is loaded straight onto `device`, and computes in `compute`.
        """
        auto_class = hf.AutoModelForImageTextToText if self.is_multimodal else hf.AutoModelForCausalLM
        options = self._quantization_options(auto_class, compute, device) if self.quantized else {}
        if not self.base.startswith(random_models.PREFIX):
            model = _load_weights(auto_class, self.base, dtype=dtype, **options)
        else:
            model = random_models.build(self.base, auto_class)
            if self.quantized or dtype != torch.float32:
                # Only loading from files quantizes a model, or lowers its precision while its buffers stay in fp32.
                with tempfile.TemporaryDirectory() as folder:
                    model.save_pretrained(folder)
                    model = _load_weights(auto_class, folder, dtype=dtype, **options)
        _turn_off_dropout(model)
        for module in model.modules():
            # On some CPUs bitsandbytes repacks a layer for inference at its first rollout, and it can then not train.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
        return model

    def _quantization_options(self, auto_class: Any, compute: torch.dtype, device: torch.device) -> dict[str, Any]:
        """Returns the arguments of `from_pretrained` that quantize only the decoder's linear layers to NF4."""
        if not find_spec("bitsandbytes"):
            raise UserError("a 4-bit model needs bitsandbytes: pip install bitsandbytes")
        with torch.device("meta"):
            skeleton = auto_class.from_config(self.family.config)
        unquantized = [
            name
            for name, module in skeleton.named_modules()
            if isinstance(module, nn.Linear) and self.family.part_of(name) != "language"
        ]
        config = hf.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=compute,
            llm_int8_skip_modules=unquantized,
        )
        return {"quantization_config": config, "device_map": {"": device}}


def _read_config(name: str) -> Any:
    """Returns the config of a hub name or a folder. It raises a UserError for a kind of model that cannot run here."""
    with _naming_failures(name):
        config_values, _ = hf.PreTrainedConfig.get_config_dict(name)
        check_version(name, str(config_values.get("model_type")))
    config = _from_pretrained(hf.AutoConfig, name)
    if getattr(config, "is_encoder_decoder", False):
        raise UserError(f"cannot load the model {name}: it is an encoder-decoder, and only decoders train here")
    return config


def _load_weights(auto_class: Any, name: str, **options: Any) -> Any:
    """Returns the pretrained model `name`. It raises a UserError if weights are missing, or `name` holds an adapter."""
    # Newer transformers would fetch kernels from the hub, and swap them at every turn from training to sampling.
    model, report = _from_pretrained(auto_class, name, output_loading_info=True, use_kernels=False, **options)
    if report["missing_keys"]:  # transformers would fill them with random numbers
        raise UserError(f"cannot load the model {name}: it lacks {', '.join(sorted(report['missing_keys'])[:3])}")
    if getattr(model, "_hf_peft_config_loaded", False):  # transformers has put an adapter in, which saving would lose
        raise UserError(f"cannot load the model {name}: it holds an adapter. Download that, and give its folder")
    return model


def _turn_off_dropout(model: nn.Module) -> None:
    """Sets all of a model's dropout rates to 0. With dropout, the policy that is scored is not the one that sampled."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for attribute in ("attention_dropout", "dropout"):  # attention layers hold their rate as a plain number
            if isinstance(getattr(module, attribute, None), float):
                setattr(module, attribute, 0.0)


def _base_of(adapter: Path) -> tuple[str, str | None]:
    """Returns the name of an adapter's base model, and the hash of the base's weights if the adapter has recorded it.

    It raises a UserError if the base is missing, or if another model now lies in its place.
    """
    config_path = adapter / ADAPTER_CONFIG
    config = read_json(config_path)
    name = config.get(BASE_KEY) if isinstance(config, dict) else None
    if not name or not isinstance(name, str):
        raise UserError(f'{config_path}: "{BASE_KEY}" must name the base model')

    if (adapter / BASE_RECORD).is_file():
        record = read_json(adapter / BASE_RECORD)
        # The relative path comes first, since it stays right when the project's folder moves.
        folders = dict.fromkeys([(adapter / record["relative_path"]).resolve(), Path(name).resolve()])
        for folder in folders:
            if hash_weights(folder) == record["sha256"]:
                return str(folder), record["sha256"]
        for folder in folders:
            if (folder / "config.json").is_file():
                raise UserError(
                    f"{adapter} was trained on another model than the one that now lies at {folder}. Set the "
                    f'"{BASE_KEY}" of {config_path} to where its own base is, or use a merged model, as final/ is'
                )
    try:
        _locate(name)
    except UserError as error:
        raise UserError(f'{error}. It is the "{BASE_KEY}" of {config_path}') from None
    return name, None


def hash_weights(folder: Path) -> str | None:
    """Returns one SHA-256 of all the weight files in a model's folder, or None if there is no such folder or file."""
    paths = sorted([*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")])
    if not paths:
        return None
    digests = b"".join(bytes.fromhex(sha256(path)) for path in paths)
    return hashlib.sha256(digests).hexdigest()


def _with_adapters_parts(processor: Any, adapter: Path, is_multimodal: bool) -> Any:
    """Returns the base model's `processor`, with its parts replaced by those that the folder `adapter` holds.

    The parts are the tokenizer, the chat template and the image processor.
    """
    tokenizer = processor.tokenizer if is_multimodal else processor
    template = processor.chat_template
    has_tokenizer = (adapter / "tokenizer_config.json").exists()
    if has_tokenizer:
        adapters_tokenizer = _from_pretrained(hf.AutoTokenizer, adapter)
        # The base's tokenizer may have a template for text alone, which a trainer then saved without a change.
        if adapters_tokenizer.chat_template not in (None, tokenizer.chat_template):
            template = adapters_tokenizer.chat_template
        tokenizer = adapters_tokenizer
    elif (adapter / "chat_template.jinja").exists():
        template = (adapter / "chat_template.jinja").read_text(encoding="utf-8")
    if not is_multimodal:
        tokenizer.chat_template = template
        return tokenizer

    if (adapter / "chat_template.json").exists():
        template = read_json(adapter / "chat_template.json")["chat_template"]
    if has_tokenizer and (adapter / "processor_config.json").exists():
        processor = _from_pretrained(hf.AutoProcessor, adapter)
    elif (adapter / "preprocessor_config.json").exists():
        processor.image_processor = _from_pretrained(type(processor.image_processor), adapter)
    processor.tokenizer = tokenizer
    processor.chat_template = template
    return processor


def _locate(name: str) -> str:
    """Returns a model folder's absolute path, or a hub name as it is.

    What looks like a path but holds no model raises a UserError, so a mistyped path is not looked for on the hub.
    """
    path = Path(name)
    if (path / "config.json").is_file():
        return str(path.resolve())
    looks_like_path = path.exists() or name.count("/") > 1 or ("/" in name and path.parent.is_dir())
    if looks_like_path:
        hint = f"; did you mean {path / 'final'}?" if (path / "final").is_dir() else ""
        raise UserError(f"cannot load the model {name}: it is not a folder with a config.json{hint}")
    return name


def _from_pretrained(auto_class: Any, name: str | Path, **options: Any) -> Any:
    """Calls `auto_class.from_pretrained`, and raises a UserError if that fails."""
    with _naming_failures(name):
        return auto_class.from_pretrained(name, **options)


@contextmanager
def _naming_failures(name: str | Path) -> Iterator[None]:
    """Turns a failure to read the model `name`, in this context, into a UserError of one line."""
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        first_line = str(error).strip().splitlines()[0]
        raise UserError(f"cannot load the model {name}: {first_line}") from None
