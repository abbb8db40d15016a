"""What each family builds its `random:` models from: a tokenizer made on the spot, a chat template, small shapes."""

import math
import re
from typing import Any

import transformers as hf
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

# ChatML. A family puts its own placeholder where IMAGE stands.
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}{{ '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}IMAGE{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)

# The ids of the special tokens, which are LFM2.5-VL's.
PAD = 0
BOS = 1
END_OF_TEXT = 2
TURN_START = 6
TURN_END = 7
IMAGE = 396

# Each of these phrases and words is one token. So is every digit, and every byte of any other text.
PHRASES = ['[{"label": "', '{"label": "', '", "bbox": [', '", "bbox_2d": [', '], "image_id": ', "]}]", "]}, ", "}]"]
PHRASES += ["}, ", "[]", ", 0.", ", 1.", "0.", "1.", ", ", "<think>", "</think>", "<answer>", "</answer>"]
WORDS = """system user assistant Find find Locate Where How many is are there the all every a an in of and with as or
image images picture shape shapes box boxes bounding JSON list label bbox answer Answer coordinates WBC RBC Platelets
red green blue yellow purple orange cyan circle square triangle rectangle circles squares triangles"""


def make_tokenizer(image_token: str, control: list[str], size: int = 0, **roles: str) -> Any:
    """Returns a tokenizer for a random model, which encodes any text and decodes every id.

    `control` lists further special tokens, and `roles` gives some of them the names that a processor asks for. `size`
    is the vocabulary's; 0 takes the smallest multiple of 64 that is enough.
    """
    special = {
        PAD: "<|pad|>",
        BOS: "<|startoftext|>",
        END_OF_TEXT: "<|endoftext|>",
        TURN_START: "<|im_start|>",
        TURN_END: "<|im_end|>",
        IMAGE: image_token,
    }
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    texts = list(PHRASES)
    for word in WORDS.split():
        texts += [word, " " + word]
    spelt_in_bytes = [to_bytes.pre_tokenize_str(text)[0][0] for text in texts]
    pieces = list(dict.fromkeys(sorted(to_bytes.alphabet()) + spelt_in_bytes + control))

    ids_needed = max(len(pieces) + len(special), IMAGE + 1)
    size = size or 64 * math.ceil(ids_needed / 64)
    fillers = [f"~{number}~" for number in range(size)]  # so that every id decodes
    unplaced = iter(pieces + fillers)
    vocabulary = {special.get(token_id) or next(unplaced): token_id for token_id in range(size)}

    # The text is split into phrases, words and single characters. A piece that is no token falls apart into its bytes.
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[], ignore_merges=True))
    longest_phrases_first = [re.escape(phrase) for phrase in sorted(PHRASES, key=len, reverse=True)]
    pattern = "|".join([*longest_phrases_first, " ?[A-Za-z]+", "."])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*special.values(), *control])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=special[PAD],
        bos_token=special[BOS],
        eos_token=special[TURN_END],
        extra_special_tokens={"image_token": image_token, **roles},
    )


def text_shape(tokenizer: Any, hidden: int = 128, heads: int = 4, kv_heads: int = 2, layers: int = 2) -> dict[str, Any]:
    """Returns the arguments for a random decoder's config. The defaults are a tiny model's."""
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": hidden,
        "intermediate_size": 2 * hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": layers,
        "max_position_embeddings": 32768,
        "pad_token_id": PAD,
        "bos_token_id": BOS,
        "eos_token_id": TURN_END,
    }


def vision_shape(hidden: int = 64, mlp: int = 128, layers: int = 2, heads: int = 2) -> dict[str, Any]:
    """Returns the arguments for a random vision tower's config. The defaults are a tiny model's."""
    return {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads}
