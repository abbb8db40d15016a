"""`random:NAME`: real architectures with seeded random weights and a tokenizer made on the spot. No download."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers as hf
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch import nn

from nanoground.errors import UserError

PREFIX = "random:"

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}{{ '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}IMAGE{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
PAD, BOS, END_OF_TEXT, TURN_START, TURN_END, IMAGE = 0, 1, 2, 6, 7, 396  # LFM2.5-VL's ids

# Each of these is one token. So is every digit, and every byte of any other text.
PHRASES = ['[{"label": "', '{"label": "', '", "bbox": [', '", "bbox_2d": [', '], "image_id": ', "]}]", "]}, ", "}]"]
PHRASES += ["}, ", "[]", ", 0.", ", 1.", "0.", "1.", ", ", "<think>", "</think>", "<answer>", "</answer>"]
WORDS = """system user assistant Find find Locate Where How many is are there the all every a an in of and with as or
image images picture shape shapes box boxes bounding JSON list label bbox answer Answer coordinates WBC RBC Platelets
red green blue yellow purple orange cyan circle square triangle rectangle circles squares triangles"""


def _tokenizer(image_token: str, control: list[str], size: int = 0, **roles: str) -> Any:
    fixed = {PAD: "<|pad|>", BOS: "<|startoftext|>", END_OF_TEXT: "<|endoftext|>"}
    fixed |= {TURN_START: "<|im_start|>", TURN_END: "<|im_end|>", IMAGE: image_token}
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    texts = [*PHRASES, *(space + word for word in WORDS.split() for space in ("", " "))]
    pieces = sorted(to_bytes.alphabet()) + [to_bytes.pre_tokenize_str(text)[0][0] for text in texts]
    pieces = list(dict.fromkeys(pieces + control))
    size = size or 64 * math.ceil(max(len(pieces) + len(fixed), IMAGE + 1) / 64)
    rest = iter(pieces + [f"~{i}~" for i in range(size)])  # fillers, so that every id decodes
    vocabulary = {fixed.get(i) or next(rest): i for i in range(size)}

    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[], ignore_merges=True))
    pattern = "|".join([*map(re.escape, sorted(PHRASES, key=len, reverse=True)), " ?[A-Za-z]+", "."])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*fixed.values(), *control])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=fixed[PAD],
        bos_token=fixed[BOS],
        eos_token=fixed[TURN_END],
        extra_special_tokens={"image_token": image_token, **roles},
    )


def _text(tokenizer: Any, hidden: int = 128, heads: int = 4, kv_heads: int = 2, layers: int = 2) -> dict[str, Any]:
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


def _vision(hidden: int = 64, mlp: int = 128, layers: int = 2, heads: int = 2) -> dict[str, Any]:
    return {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads}


def _lfm2_vl(text: tuple[int, ...] = (128, 4, 4, 4), vision: tuple[int, ...] = (), mlp: int = 0) -> tuple[Any, Any]:
    """With no arguments the tiny one; otherwise one of LFM2.5-VL's shapes."""
    tiny = not vision
    marks = {"image_start_token": "<|image_start|>", "image_end_token": "<|image_end|>"}
    marks["image_thumbnail_token"] = "<|img_thumbnail|>"
    tiles = [f"<|img_row_{row}_col_{col}|>" for row in range(1, 11) for col in range(1, 10 // row + 1)]
    tokenizer = _tokenizer("<image>", [*marks.values(), *tiles], 0 if tiny else 65536, **marks)
    text_config = _text(tokenizer, *text)
    hidden = text_config["hidden_size"]
    text_config |= {
        "full_attn_idxs": [1, 3] if tiny else [2, 5, 8, 10, 12, 14],
        "intermediate_size": mlp or 2 * hidden,
        "block_auto_adjust_ff_dim": not tiny,
        "conv_dim": hidden,  # these two are for vLLM
        "block_dim": hidden,
    }
    config = hf.Lfm2VlConfig(
        text_config=text_config,
        vision_config=_vision(*vision) | {"patch_size": 16, "num_patches": 256, "vision_use_head": False},
        image_token_id=IMAGE,
        projector_hidden_size=256 if tiny else 2048,
        projector_use_layernorm=False,
    )
    images = hf.Lfm2VlImageProcessor(
        **{"min_image_tokens": 16, "max_image_tokens": 20, "tile_size": 128} if tiny else {}
    )
    template = "{{ bos_token }}" + CHAT_TEMPLATE.replace("IMAGE", "<image>")
    return config, hf.Lfm2VlProcessor(images, tokenizer, chat_template=template)


def _smolvlm() -> tuple[Any, Any]:
    tiles = [f"<row_{row}_col_{col}>" for row in range(1, 7) for col in range(1, 7)]
    tokenizer = _tokenizer("<image>", ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles])
    config = hf.Idefics3Config(
        text_config=_text(tokenizer) | {"model_type": "llama"},
        vision_config=_vision() | {"patch_size": 16, "image_size": 128},
        image_token_id=IMAGE,
        pad_token_id=PAD,
    )
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 256}, max_image_size={"longest_edge": 128})
    template = CHAT_TEMPLATE.replace("IMAGE", "<image>")
    return config, hf.Idefics3Processor(images, tokenizer, image_seq_len=16, chat_template=template)


def _qwen25_vl() -> tuple[Any, Any]:
    marks = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>", "video": "<|video_pad|>"}
    tokenizer = _tokenizer("<|image_pad|>", list(marks.values()))
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    vision = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 128}
    config = hf.Qwen2_5_VLConfig(
        text_config=_text(tokenizer) | {"rope_parameters": rope},
        vision_config=vision | {"fullatt_block_indexes": [1]},
        image_token_id=IMAGE,
        **{f"{role}_token_id": tokenizer.convert_tokens_to_ids(token) for role, token in marks.items()},
    )
    images = hf.Qwen2VLImageProcessor(size={"shortest_edge": 16 * 28 * 28, "longest_edge": 30 * 28 * 28})
    template = CHAT_TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    return config, hf.Qwen2_5_VLProcessor(images, tokenizer, hf.Qwen2VLVideoProcessor(), chat_template=template)


def _llama() -> tuple[Any, Any]:
    tokenizer = _tokenizer("<image>", [])
    tokenizer.chat_template = CHAT_TEMPLATE
    return hf.LlamaConfig(**_text(tokenizer)), tokenizer


SHAPES: dict[str, Callable[[], tuple[Any, Any]]] = {
    "lfm2-vl-tiny": _lfm2_vl,
    "lfm2-vl-450m": partial(_lfm2_vl, (1024, 16, 8, 16), (768, 3072, 12, 12), 6656),
    "lfm2-vl-1.6b": partial(_lfm2_vl, (2048, 32, 8, 16), (1152, 4304, 27, 16), 12288),
    "smolvlm-tiny": _smolvlm,
    "qwen2.5-vl-tiny": _qwen25_vl,
    "llama-tiny": _llama,
}


def describe(name: str) -> tuple[Any, Any]:
    """The config and the processor of `random:NAME` or `random:NAME@SEED`."""
    match = re.fullmatch(f"{PREFIX}([^@]*)(@[0-9]+)?", name)
    if not match or match[1] not in SHAPES:
        raise UserError(f"unknown model {name}; there are " + ", ".join(PREFIX + shape for shape in SHAPES))
    return SHAPES[match[1]]()


def build(name: str, auto_class: Any) -> Any:
    """The model `random:NAME@SEED`."""
    config, processor = describe(name)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(int(name.partition("@")[2]))
        model = auto_class.from_config(config, dtype=torch.float32)
        if "-tiny" in name:
            _initialise_to_learn(
                model, getattr(processor, "tokenizer", processor).convert_tokens_to_ids([*"0123456789"])
            )
    return model


def _waves(points: int, count: int) -> torch.Tensor:
    """[points, count] the slowest cosines over a line; the first is constant."""
    return torch.cos(math.pi * torch.arange(count) * (torch.arange(points)[:, None] + 0.5) / points)


def _mix(basis: torch.Tensor, width: int, std: float) -> torch.Tensor:
    """[n, k] → [n, width]: random vectors that are alike where the basis's rows are."""
    mixed = basis @ torch.randn(basis.shape[1], width)
    return mixed * std / mixed.std()


def _initialise_to_learn(model: Any, digits: list[int]) -> None:
    """transformers' default, std 0.02 everywhere, suits wide models; from it a tiny one ignores image and question.

    These weights are still random and know no task, but they are smooth: nearby places, nearby pixels and nearby
    digits start alike, so what is learned about one carries over to its neighbours.
    """
    for name, module in model.named_modules():
        in_tower = ("vision" in name or "visual" in name) and "merger" not in name
        if isinstance(module, (nn.Linear, nn.Conv1d)) and not in_tower:
            # Keep the signal's size from layer to layer, but let convolutions and MLPs start quiet beside attention.
            quiet = name.endswith(("conv.out_proj", "feed_forward.w2", "mlp.down_proj"))
            module.weight.normal_(std=(0.1 if quiet else 1) / math.sqrt(module.weight[0].numel()))
        elif name.endswith(("self_attn.out_proj", "mlp.fc2")):
            module.weight *= 0.1  # the tower starts by passing colour and place through
        elif name.endswith(("q_layernorm", "k_layernorm")):
            module.weight.fill_(1.3)  # attention sharp enough to tell tokens apart
        elif name.endswith("embedding_norm"):
            module.weight.fill_(0.3)  # the head is the embedding, which is large
        elif name.endswith("position_embedding"):
            waves = _waves(math.isqrt(module.num_embeddings), 4)
            speed = (torch.arange(4)[:, None] + torch.arange(4)).clamp(min=1)
            basis = (torch.einsum("ya,xb->yxab", waves, waves) / speed**2).reshape(-1, 16)[:, 1:]
            module.weight.copy_(_mix(basis, module.embedding_dim, 0.6))
        elif name.endswith("patch_embedding") and isinstance(module, nn.Linear):
            # Each filter reads a patch's mean colour, more its hue than its brightness, and the colour's slopes.
            waves = _waves(16, 2)
            mix = torch.randn(module.out_features, 2, 2, 3)
            mix[:, 0, 0] -= 0.7 * mix[:, 0, 0].mean(-1, keepdim=True)
            module.weight.copy_(torch.einsum("oabc,ya,xb->oyxc", mix, waves, waves).flatten(1) * 0.7 / 256)
    embeddings = model.get_input_embeddings().weight.normal_(std=0.5)
    by_value = _mix(_waves(10, 4)[:, 1:] * torch.tensor([1, 0.8, 0.5]), embeddings.shape[1], 0.5)
    embeddings[digits] = 0.9 * by_value + 0.44 * embeddings[digits]
