"""Qwen3-VL. Its processor and its positions are Qwen2.5-VL's; the model itself interleaves the three axes."""

from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor
from transformers.vision_utils import get_vision_interpolation_indices_and_weights, get_vision_position_ids

from nanoground.data.wording import NativePrompt
from nanoground.model.attention import Buckets
from nanoground.model.devices import upload
from nanoground.model.families.qwen2_5_vl import TEMPLATE, Qwen25Vl, packed_attention, random_tokenizer, tower_rotation
from nanoground.model.random_parts import text_shape
from nanoground.model.samples import EncodedImage


class Qwen3Vl(Qwen25Vl):
    boxes_in_photo = True
    packed_forwards = {"Qwen3VLVisionAttention": packed_attention}

    def native_prompt(self) -> NativePrompt:
        """That of the Qwen team's grounding cookbook."""
        question = (
            'Locate every instance that belongs to the following categories: "{label}". '
            "Report bbox coordinates in JSON format."
        )
        return NativePrompt(question, "bbox_2d", keys=("bbox", "label"))

    def encode_images(self, model: Any, images: list[EncodedImage]) -> list[Tensor]:
        """The stock tower's steps, with every index worked out on the host. Returns its features, then DeepStack's."""
        tower = model.model.visual
        device, merge = tower.pos_embed.weight.device, tower.spatial_merge_size
        grids = torch.from_numpy(np.concatenate([image.inputs["image_grid_thw"] for image in images]))
        corners, shares = get_vision_interpolation_indices_and_weights(
            grids, tower.num_grid_per_side, mode="bilinear", align_corners=True, spatial_merge_size=merge
        )  # [patches, 4] each: rows of the position table, and their weights
        where = (tower.pos_embed(upload(corners.numpy(), device)) * upload(shares.numpy()[:, :, None], device)).sum(1)
        hidden = tower.patch_embed(self._pixels(images, device))
        hidden = hidden + where.to(hidden.dtype)
        rotation = tower_rotation(tower, hidden, get_vision_position_ids(grids, merge))
        whole = Buckets.of_segments(grids.prod(1).tolist(), device)

        mergers, deep = dict(zip(tower.deepstack_visual_indexes, tower.deepstack_merger_list)), []
        for number, block in enumerate(tower.blocks):
            hidden = block(hidden, cu_seqlens=whole, position_embeddings=rotation)
            if number in mergers:
                deep.append(mergers[number](hidden))
        return [tower.merger(hidden), *deep]

    def layer_features(self, vision_output: list[Tensor]) -> list[Tensor]:
        return vision_output[1:]


def random_qwen3_vl(tiny: bool = True) -> tuple[Any, Any]:
    """The tiny one, or the 2B model's shape."""
    tokenizer, token_ids = random_tokenizer(0 if tiny else 151936)
    text: dict[str, Any]
    vision: dict[str, Any]
    if tiny:
        text = text_shape(tokenizer, layers=3) | {"head_dim": 32}
        vision = {"depth": 3, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2}
        vision |= {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 36}
        theta, sections, tokens = 1e4, [6, 5, 5], (16, 30)
    else:
        text = text_shape(tokenizer, 2048, 16, 8, 28) | {"intermediate_size": 6144, "head_dim": 128}
        vision = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "deepstack_visual_indexes": [5, 11, 17]}
        theta, sections, tokens = 5e6, [24, 20, 20], (64, 16384)
    # transformers always interleaves; vLLM only where the config says so.
    rope = {"rope_type": "default", "rope_theta": theta, "mrope_section": sections, "mrope_interleaved": True}
    config = hf.Qwen3VLConfig(
        text_config=text | {"rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=not tiny,
        **token_ids,
    )
    size = {"shortest_edge": tokens[0] * 32 * 32, "longest_edge": tokens[1] * 32 * 32}
    images = hf.Qwen2VLImageProcessor(size=size, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    return config, hf.Qwen3VLProcessor(images, tokenizer, hf.Qwen3VLVideoProcessor(), chat_template=TEMPLATE)
