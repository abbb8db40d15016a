"""Text models with rotary positions and attention in every layer: Llama, Qwen2 and Qwen3."""

from typing import Any

import transformers as hf

from nanoground.model.families.base import Family
from nanoground.model.random_parts import CHAT_TEMPLATE, make_tokenizer, text_shape


class Text(Family):
    """A text model whose layers need nothing but the tree's attention."""

    on_tree = True
    decoder = "model"


def random_llama() -> tuple[Any, Any]:
    """Returns the config and the tokenizer of a tiny random Llama."""
    tokenizer = make_tokenizer("<image>", [])
    tokenizer.chat_template = CHAT_TEMPLATE
    return hf.LlamaConfig(**text_shape(tokenizer)), tokenizer
