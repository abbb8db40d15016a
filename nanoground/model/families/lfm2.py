"""LFM2-VL, which LFM2.5-VL is too, and its text model LFM2."""

from collections import defaultdict
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor

from nanoground.data.wording import NativePrompt
from nanoground.model.attention import Buckets
from nanoground.model.devices import upload
from nanoground.model.families.base import Arrays, Family, Size
from nanoground.model.families.text import Text
from nanoground.model.random_parts import CHAT_TEMPLATE, IMAGE, make_tokenizer, text_shape, vision_shape
from nanoground.model.samples import EncodedImage, Prompt
from nanoground.model.tree import Tree
from nanoground.utils import reconcile_image_tokens

# The prompts that Liquid AI documents: for the 450M, which the 1.6B gets too, and for the deeper 3B.
NATIVE = NativePrompt(
    'Detect all instances of: {label}. Response must be a JSON array: [{"label": ..., "bbox": [x1, y1, x2, y2]}, ...]. '
    "Coordinates are normalized to [0,1].",
    "bbox",
    keys=("label", "bbox"),
)
NATIVE_3B = NativePrompt(
    "Provide bounding boxes for {label}",
    "bbox_2d",
    keys=("image_id", "bbox", "label"),
    system="When asked for bounding boxes for objects, return a valid JSON array.\n"
    "Each array item must be an object with:\n"
    "- image_id: the 0-based index of the image\n"
    "- bbox_2d: [xmin, ymin, xmax, ymax] normalized integer coordinates in [0, 1000]\n"
    "- label: a concise label you choose for the predicted object or region\n"
    "Return one item per visible matching object or region. Return [] if none are visible.",
)


def short_conv(layer: Any, hidden_states: Tensor, attention_mask: Tree, **_: Any) -> Tensor:
    """LFM2's gated short convolution. The stock one knows no mask, so it would read other branches' tokens."""
    in_gate, out_gate, x = layer.in_proj(hidden_states.squeeze(0)).chunk(3, dim=-1)  # [N, H] each
    x = in_gate * x
    taps = layer.conv.weight.squeeze(1).to(x.dtype).unbind(1)[::-1]  # taps[k]: [H], for the token k steps back
    y = x * taps[0] if layer.conv.bias is None else x * taps[0] + layer.conv.bias
    for earlier, tap in zip(attention_mask.earlier(layer, x, len(taps) - 1), taps[1:]):
        y = torch.addcmul(y, earlier, tap)
    return layer.out_proj(out_gate * y)[None]


def packed_attention(layer: Any, hidden_states: Tensor, attention_mask: Buckets, **_: Any) -> tuple[Tensor, None]:
    """The vision tower's attention, over [patches, D] of any number of images."""
    # Autocast would make, and keep for the backward pass, a copy for each projection.
    kind = hidden_states.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        hidden_states = hidden_states.to(torch.get_autocast_dtype(kind))
    projections = layer.q_proj, layer.k_proj, layer.v_proj
    query, key, value = (one(hidden_states).unflatten(1, (layer.num_heads, -1)) for one in projections)
    return layer.out_proj(attention_mask.attend(query, key, value, layer.scale).flatten(1)), None


@cache
def _resampling(side: int, size: int) -> np.ndarray:
    """[size, side] the weights by which SigLIP2 resizes one axis of its position table."""
    identity = torch.eye(side)[None, :, None]
    return F.interpolate(identity, (1, size), mode="bilinear", antialias=True)[0, :, 0].T.numpy()


class Lfm2Text(Text):
    final_norm = "embedding_norm"
    packed_forwards = {"Lfm2ShortConv": short_conv}


class Lfm2Vl(Family):
    on_tree = tiles = True
    decoder, final_norm, tower = "model.language_model", "embedding_norm", "model.vision_tower"
    packed_forwards = {"Lfm2ShortConv": short_conv, "Siglip2Attention": packed_attention}

    def stored_name(self, name: str) -> str:
        return name.replace("vision_tower.", "vision_tower.vision_model.")

    def configure(self, splitting: bool, min_tokens: int | None, max_tokens: int | None) -> None:
        processor = self.image_processor
        processor.do_image_splitting = splitting
        if not splitting:  # vLLM ignores do_image_splitting, and reads only the numbers of tiles
            processor.min_tiles = processor.max_tiles = 1
        elif processor.max_tiles == 1:
            processor.min_tiles, processor.max_tiles = type(processor).min_tiles, type(processor).max_tiles
        processor.max_image_tokens = max_tokens or max(processor.max_image_tokens, min_tokens or 0)
        processor.min_image_tokens = min_tokens or min(processor.min_image_tokens, processor.max_image_tokens)

    def adapt_model(self, model: Any) -> None:
        text = model.config.text_config  # llama.cpp's converter reads these; transformers drops the first
        text.block_ff_dim, text.architectures = text.intermediate_size, ["Lfm2ForCausalLM"]

    def native_prompt(self) -> NativePrompt:
        return NATIVE_3B if self.config.text_config.num_hidden_layers > 16 else NATIVE

    def _thumbnail(self, size: Size) -> Size:
        own = self.image_processor
        limits = own.min_image_tokens, own.max_image_tokens
        return own.smart_resize(size[1], size[0], own.downsample_factor, *limits, own.encoder_patch_size)

    def target_size(self, size: Size) -> Size | None:
        return None if self.image_processor.do_image_splitting else self._thumbnail(size)

    def estimate_tokens(self, size: Size) -> int:
        own = self.image_processor
        tiled = min(size[0] * size[1], own.max_tiles * own.tile_size**2) * own.do_image_splitting
        return (tiled + int(np.prod(self._thumbnail(size)))) // 32**2

    def unpad(self, inputs: Arrays) -> Arrays:
        shapes = inputs["spatial_shapes"]  # [tiles, 2]
        patches = [tile[: height * width] for tile, (height, width) in zip(inputs["pixel_values"], shapes)]
        return {"pixel_values": np.concatenate(patches), "spatial_shapes": shapes}

    def _tiles(self, images: list[EncodedImage]) -> list[tuple[Size, np.ndarray]]:
        tiles: list[tuple[Size, np.ndarray]] = []
        for image in images:
            shapes = image.inputs["spatial_shapes"]
            patches = np.split(image.inputs["pixel_values"], shapes.prod(axis=1).cumsum()[:-1])
            tiles += zip(map(tuple, shapes.tolist()), patches)
        return tiles

    def _by_shape(self, images: list[EncodedImage]) -> dict[Size, dict[int, np.ndarray]]:
        groups: dict[Size, dict[int, np.ndarray]] = defaultdict(dict)
        for number, (shape, patches) in enumerate(self._tiles(images)):
            groups[shape][number] = patches
        return groups

    def check_image_tokens(self, prompt: Prompt) -> str | None:
        shapes = [shape for image in prompt.images for shape in image.inputs["spatial_shapes"].tolist()]
        return reconcile_image_tokens(prompt.ids, shapes, self.config.image_token_id, self.config.downsample_factor)

    def stock_inputs(self, prompt: Prompt) -> Arrays:
        if not prompt.images:
            return {}
        shapes, tiles = zip(*self._tiles(prompt.images))
        longest = max(map(len, tiles))
        tiles = tuple(self.pixels([tile], 1, torch.device("cpu")).numpy() for tile in tiles)
        return {
            "pixel_values": np.stack([np.pad(tile, ((0, longest - len(tile)), (0, 0))) for tile in tiles]),
            "pixel_attention_mask": np.stack([np.arange(longest) < len(tile) for tile in tiles]).astype(np.int32),
            "spatial_shapes": np.array(shapes),
        }

    def encode_images(self, model: Any, images: list[EncodedImage]) -> list[Tensor]:
        """All tiles as one sequence of patches, with no padding. Tiles of one shape stand together."""
        tower, groups = model.model.vision_tower, self._by_shape(images)
        table, side = tower.embeddings.position_embedding.weight, tower.embeddings.position_embedding_size
        shapes = [shape for shape, tiles in groups.items() for _ in tiles]
        # Resizing the position table is linear, so one product does it for every patch of every shape.
        rows = upload(np.concatenate([_resampling(side, h).repeat(w, 0) for h, w in shapes]), table.device)
        columns = upload(np.concatenate([np.tile(_resampling(side, w), (h, 1)) for h, w in shapes]), table.device)
        with torch.autocast("cuda" if table.is_cuda else "cpu", enabled=False):
            where = ((rows[:, :, None] * columns[:, None]).flatten(1) @ table.float()).to(table.dtype)
        pixels = self.pixels([tile for tiles in groups.values() for tile in tiles.values()], 1, table.device)
        hidden = tower.embeddings.patch_embedding(pixels.to(table.dtype)) + where
        buckets = Buckets.of_segments([height * width for height, width in shapes], table.device)
        return [tower.post_layernorm(tower.encoder(inputs_embeds=hidden, attention_mask=buckets).last_hidden_state)]

    def project(self, model: Any, images: list[EncodedImage], vision_output: list[Tensor]) -> Tensor:
        """The projector takes each square of patches that makes a feature for an image of its own."""
        side, squares, start = self.config.downsample_factor, {}, 0
        for (height, width), tiles in self._by_shape(images).items():
            places = np.arange(height * width).reshape(height // side, side, width // side, side).swapaxes(1, 2).ravel()
            for number in tiles:
                squares[number], start = start + places, start + height * width
        order = upload(np.concatenate([squares[number] for number in sorted(squares)]), vision_output[0].device)
        patches = vision_output[0].index_select(0, order).unflatten(0, (-1, side, side))
        return model.model.multi_modal_projector(patches).flatten(0, 2)


def random_lfm2_vl(
    text: tuple[int, ...] = (128, 4, 4, 4), vision: tuple[int, ...] = (), mlp: int = 0
) -> tuple[Any, Any]:
    """With no arguments the tiny one; otherwise one of LFM2.5-VL's shapes."""
    tiny = not vision
    marks = {"image_start_token": "<|image_start|>", "image_end_token": "<|image_end|>"}
    marks["image_thumbnail_token"] = "<|img_thumbnail|>"
    tiles = [f"<|img_row_{row}_col_{col}|>" for row in range(1, 11) for col in range(1, 10 // row + 1)]
    tokenizer = make_tokenizer("<image>", [*marks.values(), *tiles], 0 if tiny else 65536, **marks)
    text_config = text_shape(tokenizer, *text)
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
        vision_config=vision_shape(*vision) | {"patch_size": 16, "num_patches": 256, "vision_use_head": False},
        image_token_id=IMAGE,
        projector_hidden_size=256 if tiny else 2048,
        projector_use_layernorm=False,
    )
    limits = {"min_image_tokens": 16, "max_image_tokens": 20, "tile_size": 128} if tiny else {}
    template = "{{ bos_token }}" + CHAT_TEMPLATE.replace("IMAGE", "<image>")
    return config, hf.Lfm2VlProcessor(hf.Lfm2VlImageProcessor(**limits), tokenizer, chat_template=template)


random_lfm2_vl_450m = partial(random_lfm2_vl, (1024, 16, 8, 16), (768, 3072, 12, 12), 6656)
random_lfm2_vl_1_6b = partial(random_lfm2_vl, (2048, 32, 8, 16), (1152, 4304, 27, 16), 12288)
