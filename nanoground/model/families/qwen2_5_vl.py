"""Qwen2.5-VL.

Its processor keeps an image whole, at any size. Its decoder gives each token a position on three axes. Most layers of
its vision tower attend within small windows. H is the size of a hidden state.
"""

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
MAX_IMAGE_TOKENS = 1024  # for an untuned model. Under the published limit, a phone photo takes over 10,000


def packed_attention(layer: Any, hidden: Tensor, cu_seqlens: Buckets, position_embeddings: Any, **_: Any) -> Tensor:
    """Runs an attention layer of the vision tower over the [patches, H] of many images, in a few calls.

    The stock layer makes a call for each window or image. Here the Buckets arrive in place of its `cu_seqlens`.
    """
    query, key, value = layer.qkv(hidden).unflatten(1, (3, layer.num_heads, -1)).unbind(1)  # [patches, heads, size]
    query, key = apply_rotary_pos_emb_vision(query, key, *position_embeddings)
    output = cu_seqlens.attend(query, key, value, layer.scaling).flatten(1)  # [patches, H]
    return layer.proj(output)


def image_grids(images: list[EncodedImage]) -> Tensor:
    """Returns [images, 3] each image's size in patches, on the host: frames (always 1), height and width."""
    return torch.from_numpy(np.concatenate([image.inputs["image_grid_thw"] for image in images]))


def tower_rotation(tower: Any, hidden: Tensor, patch_positions: Tensor) -> Any:
    """Returns the `position_embeddings` for the tower's layers, from [patches, 2] rows and columns on the host."""
    # The rotary module's name differs between versions of transformers.
    (rotary,) = (module for name, module in tower.named_children() if "rotary" in name)
    return rotary(hidden, upload(patch_positions.numpy(), hidden.device))


class Qwen25Vl(Family):
    """Qwen2.5-VL. Qwen3-VL and LFM3-VL have the same kind of processor, and inherit from it."""

    on_tree = True
    decoder = "model.language_model"
    tower = "model.visual"  # it ends in the projector
    kept = 1.3, 1.35
    packed_forwards: dict[str, Any] = {"Qwen2_5_VLVisionAttention": packed_attention}

    def native_prompt(self) -> NativePrompt:
        """Returns the prompt of the Qwen team's grounding cookbook."""
        question = "Locate {label}, output its bbox coordinates using JSON format."
        return NativePrompt(question, "pixels", keys=("bbox", "label"))

    def _token_side(self) -> int:
        """Returns the side, in pixels, of the square that makes one image token."""
        return self.image_processor.patch_size * self.image_processor.merge_size

    def configure(self, splitting: bool, min_tokens: int | None, max_tokens: int | None) -> None:
        """Writes the limits on image tokens into the processor. `splitting` does not apply.

        A limit that is not given keeps its value, unless it must change so that the minimum is not the larger. But
        where `max_tokens` is None, an untuned model's maximum is lowered to MAX_IMAGE_TOKENS.
        """
        areas = self.image_processor.size  # the least and the most pixels of an image, despite the names of its keys
        token_area = self._token_side() ** 2
        if max_tokens is None and not self.tuned:
            areas["longest_edge"] = min(areas["longest_edge"], MAX_IMAGE_TOKENS * token_area)
        min_area = (min_tokens or 0) * token_area
        max_area = (max_tokens or 0) * token_area
        areas["longest_edge"] = max_area or max(areas["longest_edge"], min_area)
        areas["shortest_edge"] = min_area or min(areas["shortest_edge"], areas["longest_edge"])

    def target_size(self, size: Size) -> Size:
        """Returns the size that the processor resizes an image of `size` to."""
        areas = self.image_processor.size
        width, height = size
        height, width = smart_resize(height, width, self._token_side(), areas["shortest_edge"], areas["longest_edge"])
        return width, height

    def _pixels(self, images: list[EncodedImage], device: torch.device) -> Tensor:
        """Returns the normalised patches of all the images, [patches, the values of one patch]."""
        patches = [image.inputs["pixel_values"] for image in images]
        values_per_colour = patches[0].shape[1] // 3
        return self.pixels(patches, values_per_colour, device)

    def stock_inputs(self, prompt: Prompt) -> Arrays:
        """Returns a prompt's patches and image sizes for the stock `forward`, and which tokens are an image's."""
        is_image_token = np.zeros((1, len(prompt.ids)), dtype=np.int64)
        is_image_token[0, prompt.slots] = 1
        inputs = {"mm_token_type_ids": is_image_token}
        if prompt.images:
            inputs["pixel_values"] = self._pixels(prompt.images, torch.device("cpu")).numpy()
            inputs["image_grid_thw"] = np.concatenate([image.inputs["image_grid_thw"] for image in prompt.images])
        return inputs

    def positions(self, prompt: Prompt, length: int) -> np.ndarray:
        """Returns the positions in time, row and column, [3, length], of a row that begins with the prompt.

        Text counts up on all three axes. An image's tokens count its rows and columns from where it starts, so it
        takes up only as many positions as its longer side has tokens.
        """
        positions = np.tile(np.arange(length), (3, 1))
        features_before = 0
        for image in prompt.images:
            _, height, width = image.inputs["image_grid_thw"][0] // self.image_processor.merge_size  # in tokens
            start = prompt.slots[features_before]
            end = start + image.features
            positions[:, start:end] = positions[0, start] + np.indices((1, height, width)).reshape(3, -1)
            positions[:, end:] -= image.features - max(height, width)
            features_before += image.features
        return positions

    def encode_images(self, model: Any, images: list[EncodedImage]) -> list[Tensor]:
        """Runs the tower and its projector on all the images, and returns their [features, H].

        These are the stock tower's steps, but every index is worked out on the host, so nothing waits for a GPU.
        """
        tower = model.model.visual
        device = tower.patch_embed.proj.weight.device
        merge = tower.spatial_merge_size  # a square of merge × merge patches makes one feature
        grids = image_grids(images)

        # The tower runs the patches window after window.
        feature_order, window_bounds = get_vision_window_index(grids, merge, tower.window_size, tower.patch_size)
        patch_order = (feature_order[:, None] * merge**2 + torch.arange(merge**2)).flatten()  # [patches]
        window_sizes = window_bounds.diff()
        image_sizes = grids.prod(1)
        within_windows = Buckets.of_segments(window_sizes.tolist(), device)
        within_images = Buckets.of_segments(image_sizes.tolist(), device)

        pixels = self._pixels(images, device).index_select(0, upload(patch_order.numpy(), device))
        hidden = tower.patch_embed(pixels)  # [patches, H]
        rotation = tower_rotation(tower, hidden, get_vision_position_ids(grids, merge)[patch_order])
        for number, block in enumerate(tower.blocks):
            buckets = within_images if number in tower.fullatt_block_indexes else within_windows
            hidden = block(hidden, cu_seqlens=buckets, position_embeddings=rotation)
        # In fp16 the 3B model's last block can overflow. This clamps infinities and keeps NaN; vLLM clamps here too.
        features = tower.merger(hidden.nan_to_num(math.nan))  # [features, the decoder's H]
        return [features.index_select(0, upload(feature_order.argsort().numpy(), device))]


def random_tokenizer(size: int = 0) -> tuple[Any, dict[str, int]]:
    """Returns a random model's tokenizer with Qwen's image tokens, and their ids as a config's arguments."""
    marks = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>", "video": "<|video_pad|>"}
    tokenizer = make_tokenizer("<|image_pad|>", list(marks.values()), size)
    token_ids = {f"{role}_token_id": tokenizer.convert_tokens_to_ids(token) for role, token in marks.items()}
    return tokenizer, token_ids | {"image_token_id": IMAGE}


def random_qwen2_5_vl() -> tuple[Any, Any]:
    """Returns the config and the processor of a tiny random Qwen2.5-VL."""
    tokenizer, token_ids = random_tokenizer()
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    vision = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 128}
    config = hf.Qwen2_5_VLConfig(
        text_config=text_shape(tokenizer) | {"rope_parameters": rope},
        vision_config=vision | {"fullatt_block_indexes": [1]},
        **token_ids,
    )
    image_processor = hf.Qwen2VLImageProcessor(size={"shortest_edge": 16 * 28 * 28, "longest_edge": 30 * 28 * 28})
    processor = hf.Qwen2_5_VLProcessor(image_processor, tokenizer, hf.Qwen2VLVideoProcessor(), chat_template=TEMPLATE)
    return config, processor
