"""LFM3-VL. Its processor is Qwen3-VL's kind; its decoder is LFM2's with longer convolutions and sliding windows."""

from typing import Any

import transformers as hf
from torch import Tensor
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import apply_rotary_pos_emb_vision
from transformers.vision_utils import get_vision_position_ids

from nanoground.data.wording import NativePrompt
from nanoground.model.attention import Buckets
from nanoground.model.families.base import Arrays, Family
from nanoground.model.families.lfm2 import NATIVE_3B, short_conv
from nanoground.model.families.qwen2_5_vl import TEMPLATE, Qwen25Vl, image_grids, random_tokenizer, tower_rotation
from nanoground.model.families.qwen3_vl import random_image_processor
from nanoground.model.random_parts import text_shape, vision_shape
from nanoground.model.samples import EncodedImage, Prompt

# Liquid AI's documented system prompt is LFM2.5-VL-3B's, without the image's number and with one more blank line.
SYSTEM = NATIVE_3B.system.replace("- image_id: the 0-based index of the image\n", "").replace("\nReturn", "\n\nReturn")
# transformers gives these the names on the left as it loads. vLLM and the published checkpoint have those on the right.
TOWER_NAMES = {".patch_embed.": ".patchifier.", ".q_norm.": ".q_layernorm.", ".k_norm.": ".k_layernorm."}
DECODER_NAMES = {".g_proj.": ".gate_proj."}


def packed_attention(
    layer: Any, hidden_states: Tensor, cu_seqlens: Buckets, position_embeddings: Any, **_: Any
) -> tuple[Tensor, None]:
    """Runs an attention layer of the vision tower over the [patches, hidden] of many images, in a few calls.

    The stock layer makes a call for each image. Here the Buckets arrive in place of its `cu_seqlens`.
    """
    by_head = (-1, layer.head_dim)
    query = layer.q_proj(hidden_states).unflatten(1, by_head)  # [patches, heads, head size]
    key = layer.k_proj(hidden_states).unflatten(1, by_head)  # [patches, key heads, head size]
    value = layer.v_proj(hidden_states).unflatten(1, by_head)  # [patches, key heads, head size]
    query, key = apply_rotary_pos_emb_vision(layer.q_norm(query), layer.k_norm(key), *position_embeddings)
    output = cu_seqlens.attend(query, key, value, layer.scaling).flatten(1)  # [patches, hidden]
    return layer.out_proj(output), None


class Lfm3Vl(Qwen25Vl):
    """LFM3-VL. It inherits the handling of images from Qwen2.5-VL."""

    tower = "model.vision_tower"
    final_norm = "embedding_norm"
    boxes_in_photo = True
    kept = 1.7, 1.55
    packed_forwards = {"Lfm3ShortConv": short_conv, "Lfm3VlVisionAttention": packed_attention}
    positions = Family.positions  # on one axis, unlike Qwen's

    def stored_name(self, name: str) -> str:
        """Returns the name that a parameter has in the published checkpoint, which vLLM expects too."""
        renamings = TOWER_NAMES if name.startswith(self.tower) else DECODER_NAMES
        for loaded, stored in renamings.items():
            name = name.replace(loaded, stored)
        return name

    def native_prompt(self) -> NativePrompt:
        """Returns the prompt of Liquid AI's documentation."""
        return NativePrompt(NATIVE_3B.question, "bbox_2d", keys=("bbox", "label"), system=SYSTEM)

    def adapt_model(self, model: Any) -> None:
        """Fixes the published config's rotary type, and removes its `auto_map`, which names code that we do not run.

        That code, and vLLM, take a partial "default" rotation for a "proportional" one. transformers would rotate the
        whole head, and give other logits with no warning.
        """
        decoder = model.get_submodule(self.decoder)
        for rope in decoder.config.rope_parameters.values():
            if rope["rope_type"] == "default" and rope.get("partial_rotary_factor", 1) < 1:
                rope["rope_type"] = "proportional"
                decoder.rotary_emb = type(decoder.rotary_emb)(decoder.config)
        vars(model.config).pop("auto_map", None)  # it points to that code, which a saved model does not carry

    def stock_inputs(self, prompt: Prompt) -> Arrays:
        """Returns a prompt's patches and image sizes for the stock `forward`, which takes no token types."""
        inputs = super().stock_inputs(prompt)
        del inputs["mm_token_type_ids"]
        return inputs

    def rotations(self, decoder: Any, hidden: Tensor, positions: Tensor) -> list[Any]:
        """Returns each decoder layer's `position_embeddings`: that of its kind of attention, or None for a conv."""
        layer_types = decoder.config.layer_types
        attention_types = set(layer_types) - {"conv"}
        tables = {layer_type: decoder.rotary_emb(hidden, positions, layer_type) for layer_type in attention_types}
        return [tables.get(layer_type) for layer_type in layer_types]

    def encode_images(self, model: Any, images: list[EncodedImage]) -> list[Tensor]:
        """Runs the tower on all the images, and returns its [patches, hidden].

        These are the stock tower's steps, but every index is worked out on the host, so nothing waits for a GPU.
        """
        tower = model.model.vision_tower
        weight = tower.patch_embed.weight
        grids = image_grids(images)
        pixels = self._pixels(images, weight.device).to(weight.dtype)
        hidden = tower.embedding_norm(tower.patch_embed(pixels))  # [patches, hidden]
        rotation = tower_rotation(tower, hidden, get_vision_position_ids(grids, tower.spatial_merge_size))
        within_images = Buckets.of_segments(grids.prod(1).tolist(), weight.device)
        for layer in tower.layers:
            hidden = layer(hidden, cu_seqlens=within_images, grid_thw=grids.tolist(), position_embeddings=rotation)
        return [hidden]

    def project(self, model: Any, images: list[EncodedImage], vision_output: list[Tensor]) -> Tensor:
        """Turns the tower's patches into the decoder's input: [features, hidden], image after image."""
        return model.model.multi_modal_projector(vision_output[0])


def random_lfm3_vl(tiny: bool = True) -> tuple[Any, Any]:
    """Returns the config and the processor of a random LFM3-VL: a tiny one, or else one of the 2B model's shape."""
    tokenizer, token_ids = random_tokenizer(0 if tiny else 128000)
    tiny_text = text_shape(tokenizer, layers=5)
    if tiny:
        config = hf.Lfm3VlConfig(
            text_config=tiny_text | {"head_dim": 32, "sliding_window": 16},
            vision_config=vision_shape(layers=3) | {"num_key_value_heads": 1},
            projector_hidden_size=256,
            **token_ids,
        )
    else:  # the config's defaults are the 2B's shape
        text_token_ids = {key: value for key, value in tiny_text.items() if key.endswith("_id")}
        config = hf.Lfm3VlConfig(text_config=text_token_ids, **token_ids)
    template = "{{ bos_token }}" + TEMPLATE + "{% if add_generation_prompt %}<think>{% endif %}"
    image_processor = random_image_processor(tiny)
    return config, hf.Lfm3VlProcessor(image_processor, tokenizer, hf.Qwen3VLVideoProcessor(), chat_template=template)
