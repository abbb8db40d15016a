"""The families on the token tree, by `model_type`; and the `random:` models, by name."""

from collections.abc import Callable
from typing import Any

import transformers as hf
from packaging.version import Version

from nanoground.errors import UserError
from nanoground.model.families import lfm2, lfm3, qwen2_5_vl, qwen3_vl, smolvlm, text
from nanoground.model.families.base import Family

FAMILIES: dict[str, type[Family]] = {
    "lfm2_vl": lfm2.Lfm2Vl,
    "lfm3_vl": lfm3.Lfm3Vl,
    "idefics3": smolvlm.Idefics3,
    "qwen2_5_vl": qwen2_5_vl.Qwen25Vl,
    "qwen3_vl": qwen3_vl.Qwen3Vl,
    "lfm2": lfm2.Lfm2Text,
    "llama": text.Text,
    "qwen2": text.Text,
    "qwen3": text.Text,
}
SHAPES: dict[str, Callable[[], tuple[Any, Any]]] = {  # each returns a config and a processor
    "lfm2-vl-tiny": lfm2.random_lfm2_vl,
    "lfm2-vl-450m": lfm2.random_lfm2_vl_450m,
    "lfm2-vl-1.6b": lfm2.random_lfm2_vl_1_6b,
    "lfm3-vl-tiny": lfm3.random_lfm3_vl,
    "lfm3-vl-2b": lambda: lfm3.random_lfm3_vl(tiny=False),
    "smolvlm-tiny": smolvlm.random_smolvlm,
    "qwen2.5-vl-tiny": qwen2_5_vl.random_qwen2_5_vl,
    "qwen3-vl-tiny": qwen3_vl.random_qwen3_vl,
    "qwen3-vl-2b": lambda: qwen3_vl.random_qwen3_vl(tiny=False),
    "llama-tiny": text.random_llama,
}
# The models that the installed transformers lacks, by how their `model_type` or their `random:` name begins.
TOO_NEW = ("lfm3",) if Version(hf.__version__) < Version("5.23") else ()


def check_version(name: str, model_type: str) -> None:
    """Raises a UserError if the model `name`, of this `model_type`, needs a newer transformers."""
    if model_type.startswith(TOO_NEW):
        needs = f"it needs transformers 5.23 or newer, and this is {hf.__version__}"
        raise UserError(f"cannot load the model {name}: {needs}: pip install -U 'transformers<5.28'")


def family_of(config: Any, processor: Any, tuned: bool = False) -> Family:
    """Returns a model's family. An unknown model gets the base class, and so runs on the plain path."""
    family_class = FAMILIES.get(config.model_type, Family)
    return family_class(config, processor, tuned)
