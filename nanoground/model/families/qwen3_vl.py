"""Qwen3-VL. Its processor and its three-axis positions are Qwen2.5-VL's; the model itself interleaves the axes.

Its DeepStack also takes features from within the vision tower, and adds them after the decoder's first layers.
"""

from typing import Any

import torch
import transformers as hf
from torch import Tensor
from transformers.vision_utils import get_vision_interpolation_indices_and_weights, get_vision_position_ids

from nanoground.data.wording import NativePrompt
from nanoground.model.attention import Buckets
from nanoground.model.devices import upload
from nanoground.model.families.qwen2_5_vl import (
    TEMPLATE,
    Qwen25Vl,
    image_grids,
    packed_attention,
    random_tokenizer,
    tower_rotation,
)
from nanoground.model.random_parts import text_shape
from nanoground.model.samples import EncodedImage


class Qwen3Vl(Qwen25Vl):
    """Qwen3-VL, without its mixture-of-experts variants."""

    boxes_in_photo = True
    packed_forwards = {"Qwen3VLVisionAttention": packed_attention}

    def native_prompt(self) -> NativePrompt:
        """Returns the prompt of the Qwen team's grounding cookbook."""
        question = (
            'Locate every instance that belongs to the following categories: "{label}". '
            "Report bbox coordinates in JSON format."
        )
        return NativePrompt(question, "bbox_2d", keys=("bbox", "label"))

    def encode_images(self, model: Any, images: list[EncodedImage]) -> list[Tensor]:
        """Runs the tower and its projectors on all the images, and returns their features, followed by DeepStack's.

        These are the stock tower's steps, but every index is worked out on the host, so nothing waits for a GPU.
        """
        tower = model.model.visual
        device = tower.pos_embed.weight.device
        grids = image_grids(images)
        positions = _position_embeddings(tower, grids, device)  # [patches, hidden]
        hidden = tower.patch_embed(self._pixels(images, device))  # [patches, hidden]
        hidden = hidden + positions.to(hidden.dtype)
        rotation = tower_rotation(tower, hidden, get_vision_position_ids(grids, tower.spatial_merge_size))
        within_images = Buckets.of_segments(grids.prod(1).tolist(), device)

        deepstack_mergers = dict(zip(tower.deepstack_visual_indexes, tower.deepstack_merger_list))
        deepstack_features = []  # [features, the decoder's hidden] each
        for number, block in enumerate(tower.blocks):
            hidden = block(hidden, cu_seqlens=within_images, position_embeddings=rotation)
            if number in deepstack_mergers:
                deepstack_features.append(deepstack_mergers[number](hidden))
        return [tower.merger(hidden), *deepstack_features]

    def layer_features(self, vision_output: list[Tensor]) -> list[Tensor]:
        """Returns DeepStack's features, which are added to the output of the decoder's first layers."""
        return vision_output[1:]


def _position_embeddings(tower: Any, grids: Tensor, device: torch.device) -> Tensor:
    """Returns each patch's position embedding, [patches, hidden]: a blend of the four nearest in the tower's table."""
    corners, weights = get_vision_interpolation_indices_and_weights(
        grids, tower.num_grid_per_side, mode="bilinear", align_corners=True, spatial_merge_size=tower.spatial_merge_size
    )  # [patches, 4] each
    corner_embeddings = tower.pos_embed(upload(corners.numpy(), device))  # [patches, 4, hidden]
    return (corner_embeddings * upload(weights.numpy()[:, :, None], device)).sum(1)


def random_image_processor(tiny: bool) -> Any:
    """Returns a random model's image processor. Unless it is `tiny`, it has the published models' limits."""
    min_tokens, max_tokens = (16, 30) if tiny else (64, 16384)
    areas = {"shortest_edge": min_tokens * 32 * 32, "longest_edge": max_tokens * 32 * 32}
    return hf.Qwen2VLImageProcessor(size=areas, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)


def random_qwen3_vl(tiny: bool = True) -> tuple[Any, Any]:
    """Returns the config and the processor of a random Qwen3-VL: a tiny one, or else one of the 2B model's shape."""
    tokenizer, token_ids = random_tokenizer(0 if tiny else 151936)
    text: dict[str, Any]
    vision: dict[str, Any]
    rope: dict[str, Any] = {"rope_type": "default"}
    if tiny:
        text = text_shape(tokenizer, layers=3) | {"head_dim": 32}
        vision = {"depth": 3, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2}
        vision |= {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 36}
        rope |= {"rope_theta": 1e4, "mrope_section": [6, 5, 5]}
    else:
        text = text_shape(tokenizer, hidden=2048, heads=16, kv_heads=8, layers=28)
        text |= {"intermediate_size": 6144, "head_dim": 128}
        vision = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "deepstack_visual_indexes": [5, 11, 17]}
        rope |= {"rope_theta": 5e6, "mrope_section": [24, 20, 20]}
    rope["mrope_interleaved"] = True  # transformers always interleaves, but vLLM only where the config says so
    config = hf.Qwen3VLConfig(
        text_config=text | {"rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=not tiny,
        **token_ids,
    )
    image_processor = random_image_processor(tiny)
    return config, hf.Qwen3VLProcessor(image_processor, tokenizer, hf.Qwen3VLVideoProcessor(), chat_template=TEMPLATE)
