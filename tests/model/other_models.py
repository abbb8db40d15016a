"""Tiny random image-text models of families that have no file, saved as a user would bring them."""

import torch
import transformers as hf

from nanoground.model.families.qwen2_5_vl import random_tokenizer
from nanoground.model.families.qwen3_vl import random_qwen3_vl
from nanoground.model.random_parts import CHAT_TEMPLATE, IMAGE, make_tokenizer, text_shape, vision_shape

LAYERS = {"head_dim": 32, "sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}


def tokenizer_with(**roles):
    return make_tokenizer("<image>", [token for token in roles.values() if token != "<image>"], **roles)


def template(image="<image>"):
    return CHAT_TEMPLATE.replace("IMAGE", image)


def llava():
    tokenizer = tokenizer_with()
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**vision_shape(), image_size=32, patch_size=8),
        text_config=hf.LlamaConfig(**text_shape(tokenizer)),
        image_token_index=IMAGE,
        vision_feature_layer=-1,
    )
    images = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    return config, hf.LlavaProcessor(images, tokenizer, 8, "default", template(), num_additional_image_tokens=1)


def gemma3():
    tokenizer = tokenizer_with(boi_token="<boi>", eoi_token="<eoi>")
    config = hf.Gemma3Config(
        text_config=text_shape(tokenizer) | LAYERS,
        vision_config=vision_shape() | {"image_size": 32, "patch_size": 8, "vision_use_head": False},
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
    )
    images = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    return config, hf.Gemma3Processor(images, tokenizer, template("<boi>"), image_seq_length=4)


def gemma4():
    roles = {f"{role}_token": f"<|{role}|>" for role in ("boi", "eoi", "boa", "eoa", "audio", "video")}
    tokenizer = tokenizer_with(**roles)
    per_layer = {"vocab_size_per_layer_input": len(tokenizer), "hidden_size_per_layer_input": 8}
    config = hf.Gemma4Config(
        text_config=text_shape(tokenizer) | LAYERS | per_layer | {"global_head_dim": 32},
        vision_config=vision_shape(layers=1)
        | {"num_key_value_heads": 2, "head_dim": 32, "pooling_kernel_size": 2, "position_embedding_size": 128},
        image_token_id=IMAGE,
        **{f"{role}_id": tokenizer.convert_tokens_to_ids(roles[role]) for role in roles if role != "eoa_token"},
    )
    config.text_config.use_bidirectional_attention = "vision"
    images = hf.Gemma4ImageProcessor(max_soft_tokens=70, pooling_kernel_size=2)
    return config, hf.Gemma4Processor(
        hf.Gemma4AudioFeatureExtractor(), images, tokenizer, hf.Gemma4VideoProcessor(), template()
    )


def internvl():
    roles = {"start_image_token": "<img>", "end_image_token": "</img>", "video_token": "<video>"}
    tokenizer = tokenizer_with(context_image_token="<image>", **roles)
    config = hf.InternVLConfig(
        text_config=text_shape(tokenizer) | {"model_type": "qwen2"},
        vision_config=vision_shape() | {"image_size": 32, "patch_size": 8},
        image_token_id=IMAGE,
        image_seq_length=4,
    )
    images = hf.GotOcr2ImageProcessor(size={"height": 32, "width": 32}, max_patches=4)
    return config, hf.InternVLProcessor(images, tokenizer, hf.InternVLVideoProcessor(), 4, template())


def qwen3_5():
    """Its linear attention carries a state along the row."""
    tokenizer, token_ids = random_tokenizer()
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [4, 2, 2]}
    linear = {f"linear_{role}_head_dim": 16 for role in ("key", "value")}
    linear |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    layers = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 128}
    config = hf.Qwen3_5Config(text_config=text_shape(tokenizer) | linear | layers, vision_config=vision, **token_ids)
    return config, random_qwen3_vl()[1]


OTHER_MODELS = {make.__name__: make for make in (gemma3, gemma4, internvl, llava, qwen3_5)}


def save_model(folder, config, processor):
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("mm_input_projection_weight"):  # Gemma 3's starts at zero
            parameter.data.normal_(std=0.1)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
