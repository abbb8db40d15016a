"""LFM3-VL. Its processor is Qwen3-VL's kind; its decoder is LFM2's with longer convolutions and sliding windows."""

from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import apply_rotary_pos_emb_vision
from transformers.vision_utils import get_vision_position_ids

from nanoground.data.wording import NativePrompt
from nanoground.model.attention import Buckets
from nanoground.model.families.base import Arrays, Family
from nanoground.model.families.lfm2 import NATIVE_3B, short_conv
from nanoground.model.families.qwen2_5_vl import TEMPLATE, Qwen25Vl, random_tokenizer, tower_rotation
from nanoground.model.random_parts import text_shape, vision_shape
from nanoground.model.samples import EncodedImage, Prompt

# Liquid AI's documented prompt is LFM2.5-VL-3B's, less the image's number.
SYSTEM = NATIVE_3B.system.replace("- image_id: the 0-based index of the image\n", "").replace("\nReturn", "\n\nReturn")
# transformers renames these as it loads. vLLM and the published checkpoint have only the names on the right.
TOWER_NAMES = {".patch_embed.": ".patchifier.", ".q_norm.": ".q_layernorm.", ".k_norm.": ".k_layernorm."}
DECODER_NAMES = {".g_proj.": ".gate_proj."}


def packed_attention(
    layer: Any, hidden_states: Tensor, cu_seqlens: Buckets, position_embeddings: Any, **_: Any
) -> tuple[Tensor, None]:
    """The vision tower's attention in a few calls, where the stock one makes a call for each image."""
    projections = layer.q_proj, layer.k_proj, layer.v_proj
    query, key, value = (one(hidden_states).unflatten(1, (-1, layer.head_dim)) for one in projections)
    query, key = apply_rotary_pos_emb_vision(layer.q_norm(query), layer.k_norm(key), *position_embeddings)
    return layer.out_proj(cu_seqlens.attend(query, key, value, layer.scaling).flatten(1)), None


class Lfm3Vl(Qwen25Vl):
    tower, final_norm = "model.vision_tower", "embedding_norm"
    boxes_in_photo, kept = True, (1.7, 1.55)
    packed_forwards = {"Lfm3ShortConv": short_conv, "Lfm3VlVisionAttention": packed_attention}
    positions = Family.positions  # on one axis

    def stored_name(self, name: str) -> str:
        for ours, stored in (TOWER_NAMES if name.startswith(self.tower) else DECODER_NAMES).items():
            name = name.replace(ours, stored)
        return name

    def native_prompt(self) -> NativePrompt:
        return NativePrompt(NATIVE_3B.question, "bbox_2d", keys=("bbox", "label"), system=SYSTEM)

    def adapt_model(self, model: Any) -> None:
        """The published config is written for the checkpoint's own code, which a saved model does not carry.

        That code, and vLLM, take a partial "default" rotation for a "proportional" one. transformers would rotate the
        whole head, and give other logits without a word.
        """
        decoder = model.get_submodule(self.decoder)
        for rope in decoder.config.rope_parameters.values():
            if rope["rope_type"] == "default" and rope.get("partial_rotary_factor", 1) < 1:
                rope["rope_type"] = "proportional"
                decoder.rotary_emb = type(decoder.rotary_emb)(decoder.config)
        vars(model.config).pop("auto_map", None)

    def stock_inputs(self, prompt: Prompt) -> Arrays:
        return {key: value for key, value in super().stock_inputs(prompt).items() if key != "mm_token_type_ids"}

    def rotations(self, decoder: Any, hidden: Tensor, positions: Tensor) -> list[Any]:
        kinds = decoder.config.layer_types
        tables = {kind: decoder.rotary_emb(hidden, positions, kind) for kind in set(kinds) - {"conv"}}
        return [tables.get(kind) for kind in kinds]

    def encode_images(self, model: Any, images: list[EncodedImage]) -> list[Tensor]:
        """The stock tower's steps, with every index worked out on the host."""
        tower = model.model.vision_tower
        table = tower.patch_embed.weight
        grids = torch.from_numpy(np.concatenate([image.inputs["image_grid_thw"] for image in images]))
        hidden = tower.embedding_norm(tower.patch_embed(self._pixels(images, table.device).to(table.dtype)))
        rotation = tower_rotation(tower, hidden, get_vision_position_ids(grids, tower.spatial_merge_size))
        whole = Buckets.of_segments(grids.prod(1).tolist(), table.device)
        for layer in tower.layers:
            hidden = layer(hidden, cu_seqlens=whole, grid_thw=grids.tolist(), position_embeddings=rotation)
        return [hidden]

    def project(self, model: Any, images: list[EncodedImage], vision_output: list[Tensor]) -> Tensor:
        return model.model.multi_modal_projector(vision_output[0])


def random_lfm3_vl(tiny: bool = True) -> tuple[Any, Any]:
    """The tiny one, or the 2B model's shape, which the configs' defaults are."""
    tokenizer, token_ids = random_tokenizer(0 if tiny else 128000)
    text = {key: value for key, value in text_shape(tokenizer, layers=5).items() if tiny or key.endswith("_id")}
    shape: dict[str, Any] = {"text_config": text}
    if tiny:
        text |= {"head_dim": 32, "sliding_window": 16}
        shape |= {"vision_config": vision_shape(layers=3) | {"num_key_value_heads": 1}, "projector_hidden_size": 256}
    least, most = (16, 30) if tiny else (64, 16384)
    size = {"shortest_edge": least * 32 * 32, "longest_edge": most * 32 * 32}
    images = hf.Qwen2VLImageProcessor(size=size, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    template = "{{ bos_token }}" + TEMPLATE + "{% if add_generation_prompt %}<think>{% endif %}"
    processor = hf.Lfm3VlProcessor(images, tokenizer, hf.Qwen3VLVideoProcessor(), chat_template=template)
    return hf.Lfm3VlConfig(**shape, **token_ids), processor
