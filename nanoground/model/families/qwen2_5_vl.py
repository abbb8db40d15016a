"""Qwen2.5-VL."""

import math
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import apply_rotary_pos_emb_vision
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.vision_utils import get_vision_position_ids, get_vision_window_index

from nanoground.data.wording import NativePrompt
from nanoground.model.attention import Buckets
from nanoground.model.devices import upload
from nanoground.model.families.base import Arrays, Family, Size
from nanoground.model.random_parts import CHAT_TEMPLATE, IMAGE, make_tokenizer, text_shape
from nanoground.model.samples import EncodedImage, Prompt

TEMPLATE = CHAT_TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")  # of the random models


def packed_attention(layer: Any, hidden: Tensor, cu_seqlens: Buckets, position_embeddings: Any, **_: Any) -> Tensor:
    """The vision tower's attention in a few calls, where the stock one makes a call for each window or image."""
    query, key, value = layer.qkv(hidden).unflatten(1, (3, layer.num_heads, -1)).unbind(1)
    query, key = apply_rotary_pos_emb_vision(query, key, *position_embeddings)
    return layer.proj(cu_seqlens.attend(query, key, value, layer.scaling).flatten(1))


def tower_rotation(tower: Any, hidden: Tensor, places: Tensor) -> Any:
    """[patches, 2] rows and columns, on the host → the tower's `position_embeddings`."""
    (rotary,) = (module for name, module in tower.named_children() if "rotary" in name)  # its name differs by version
    return rotary(hidden, upload(places.numpy(), hidden.device))


class Qwen25Vl(Family):
    on_tree = True
    decoder, tower = "model.language_model", "model.visual"  # this tower ends in the projector
    kept = 1.3, 1.35
    packed_forwards: dict[str, Any] = {"Qwen2_5_VLVisionAttention": packed_attention}

    def _token_pixels(self) -> int:
        return self.image_processor.patch_size * self.image_processor.merge_size

    def configure(self, splitting: bool, min_tokens: int | None, max_tokens: int | None) -> None:
        size, area = self.image_processor.size, self._token_pixels() ** 2
        size["longest_edge"] = (max_tokens or 0) * area or max(size["longest_edge"], (min_tokens or 0) * area)
        size["shortest_edge"] = (min_tokens or 0) * area or min(size["shortest_edge"], size["longest_edge"])

    def native_prompt(self) -> NativePrompt:
        """That of the Qwen team's grounding cookbook."""
        question = "Locate {label}, output its bbox coordinates using JSON format."
        return NativePrompt(question, "pixels", keys=("bbox", "label"))

    def target_size(self, size: Size) -> Size:
        areas = self.image_processor.size  # despite the names of its keys
        limits = areas["shortest_edge"], areas["longest_edge"]
        return smart_resize(size[1], size[0], self._token_pixels(), *limits)[::-1]

    def stock_inputs(self, prompt: Prompt) -> Arrays:
        kinds = np.zeros((1, len(prompt.ids)), dtype=np.int64)
        kinds[0, prompt.slots] = 1
        inputs = {"mm_token_type_ids": kinds}
        if prompt.images:
            inputs["pixel_values"] = self._pixels(prompt.images, torch.device("cpu")).numpy()
            inputs["image_grid_thw"] = np.concatenate([image.inputs["image_grid_thw"] for image in prompt.images])
        return inputs

    def _pixels(self, images: list[EncodedImage], device: torch.device) -> Tensor:
        patches = [image.inputs["pixel_values"] for image in images]
        return self.pixels(patches, patches[0].shape[1] // 3, device)

    def positions(self, prompt: Prompt, length: int) -> np.ndarray:
        """[3, length] time, row and column. Text counts on all three; an image spans its longer side."""
        positions = np.tile(np.arange(length), (3, 1))
        features = 0
        for image in prompt.images:
            _, height, width = image.inputs["image_grid_thw"][0] // self.image_processor.merge_size
            first = prompt.slots[features]
            after = first + image.features
            positions[:, first:after] = positions[0, first] + np.indices((1, height, width)).reshape(3, -1)
            positions[:, after:] -= image.features - max(height, width)
            features += image.features
        return positions

    def encode_images(self, model: Any, images: list[EncodedImage]) -> list[Tensor]:
        """The stock tower's steps, with every index worked out on the host."""
        tower = model.model.visual
        device, merge = tower.patch_embed.proj.weight.device, tower.spatial_merge_size
        grids = torch.from_numpy(np.concatenate([image.inputs["image_grid_thw"] for image in images]))
        by_window, edges = get_vision_window_index(grids, merge, tower.window_size, tower.patch_size)
        order = (by_window[:, None] * merge**2 + torch.arange(merge**2)).flatten()  # of the patches
        windows, whole = (Buckets.of_segments(sizes.tolist(), device) for sizes in (edges.diff(), grids.prod(1)))

        hidden = tower.patch_embed(self._pixels(images, device).index_select(0, upload(order.numpy(), device)))
        rotation = tower_rotation(tower, hidden, get_vision_position_ids(grids, merge)[order])
        for number, block in enumerate(tower.blocks):
            seen = whole if number in tower.fullatt_block_indexes else windows
            hidden = block(hidden, cu_seqlens=seen, position_embeddings=rotation)
        # In fp16 the 3B model's last block can overflow; vLLM clamps at the same place.
        features = tower.merger(hidden.nan_to_num(math.nan))
        return [features.index_select(0, upload(by_window.argsort().numpy(), device))]


def random_tokenizer(size: int = 0) -> tuple[Any, dict[str, int]]:
    """And the ids that a config must name."""
    marks = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>", "video": "<|video_pad|>"}
    tokenizer = make_tokenizer("<|image_pad|>", list(marks.values()), size)
    ids = {f"{role}_token_id": tokenizer.convert_tokens_to_ids(token) for role, token in marks.items()}
    return tokenizer, ids | {"image_token_id": IMAGE}


def random_qwen2_5_vl() -> tuple[Any, Any]:
    tokenizer, token_ids = random_tokenizer()
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    vision = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 128}
    config = hf.Qwen2_5_VLConfig(
        text_config=text_shape(tokenizer) | {"rope_parameters": rope},
        vision_config=vision | {"fullatt_block_indexes": [1]},
        **token_ids,
    )
    images = hf.Qwen2VLImageProcessor(size={"shortest_edge": 16 * 28 * 28, "longest_edge": 30 * 28 * 28})
    return config, hf.Qwen2_5_VLProcessor(images, tokenizer, hf.Qwen2VLVideoProcessor(), chat_template=TEMPLATE)
