"""LFM2-VL, whose architecture LFM2.5-VL shares, and its text model LFM2.

Its decoder mixes attention layers with short convolutions. Its vision tower, SigLIP2, takes tiles of any shape.
Shapes: N nodes of a token tree; H numbers in a hidden state.
"""

from collections import defaultdict
from functools import cache, partial
from typing import Any, NamedTuple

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
    """Runs LFM2's gated short convolution over a token tree, from [1, N, H] to [1, N, H].

    It reads each node's ancestors. The stock one reads the tokens to the left, which may be another branch's.
    """
    tree = attention_mask
    in_gate, out_gate, x = layer.in_proj(hidden_states.squeeze(0)).chunk(3, dim=-1)  # [N, H] each
    x = in_gate * x
    taps = layer.conv.weight.squeeze(1).to(x.dtype).unbind(1)[::-1]  # taps[k]: [H] weighs the token k steps back
    convolved = x * taps[0]  # [N, H]
    if layer.conv.bias is not None:
        convolved = convolved + layer.conv.bias
    for earlier_x, tap in zip(tree.earlier(layer, x, len(taps) - 1), taps[1:]):
        convolved = torch.addcmul(convolved, earlier_x, tap)
    return layer.out_proj(out_gate * convolved)[None]


def packed_attention(layer: Any, hidden_states: Tensor, attention_mask: Buckets, **_: Any) -> tuple[Tensor, None]:
    """Runs an attention layer of the vision tower over the [patches, H] of many tiles. Each sees only itself."""
    # Cast once here. Autocast would make, and keep for the backward pass, a copy for each projection.
    device_type = hidden_states.device.type
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        hidden_states = hidden_states.to(torch.get_autocast_dtype(device_type))
    by_head = (layer.num_heads, -1)
    query = layer.q_proj(hidden_states).unflatten(1, by_head)  # [patches, heads, head size]
    key = layer.k_proj(hidden_states).unflatten(1, by_head)
    value = layer.v_proj(hidden_states).unflatten(1, by_head)
    output = attention_mask.attend(query, key, value, layer.scale).flatten(1)  # [patches, H]
    return layer.out_proj(output), None


class Tile(NamedTuple):
    """What the vision tower sees at once: a whole image, or one part of an image that was split."""

    number: int  # its place among the tiles of all the images at hand
    height: int  # in patches
    width: int
    pixels: np.ndarray  # [height·width, the bytes of one patch]


def _tiles(images: list[EncodedImage]) -> list[Tile]:
    """Returns the tiles of some images, in the order in which a prompt shows them."""
    tiles: list[Tile] = []
    for image in images:
        start = 0
        for height, width in image.inputs["spatial_shapes"].tolist():
            end = start + height * width
            tiles.append(Tile(len(tiles), height, width, image.inputs["pixel_values"][start:end]))
            start = end
    return tiles


def _tiles_by_shape(images: list[EncodedImage]) -> list[Tile]:
    """Returns the tiles of some images in the order in which the tower runs them: those of one shape stand together."""
    groups = defaultdict(list)
    for tile in _tiles(images):
        groups[tile.height, tile.width].append(tile)
    return [tile for group in groups.values() for tile in group]


@cache
def _resampling_weights(table_side: int, tile_side: int) -> np.ndarray:
    """Returns [tile_side, table_side] the weights by which SigLIP2 resizes one axis of its position table."""
    identity = torch.eye(table_side)[None, :, None]  # [1, table_side, 1, table_side]
    return F.interpolate(identity, (1, tile_side), mode="bilinear", antialias=True)[0, :, 0].T.numpy()


def _position_embeddings(embeddings: Any, tiles: list[Tile]) -> Tensor:
    """Returns the position embedding of each patch of some tiles, [patches, H], from the tower's `embeddings` layer.

    SigLIP2 resizes a square table to each tile's shape. Resizing is linear, so one product does it for all the tiles.
    """
    table = embeddings.position_embedding.weight  # [side², H]
    side = embeddings.position_embedding_size
    by_row = [_resampling_weights(side, tile.height).repeat(tile.width, axis=0) for tile in tiles]
    by_column = [np.tile(_resampling_weights(side, tile.width), (tile.height, 1)) for tile in tiles]
    row_weights = upload(np.concatenate(by_row), table.device)  # [patches, side]
    column_weights = upload(np.concatenate(by_column), table.device)  # [patches, side]
    with torch.autocast("cuda" if table.is_cuda else "cpu", enabled=False):
        weights = (row_weights[:, :, None] * column_weights[:, None]).flatten(1)  # [patches, side²]
        return (weights @ table.float()).to(table.dtype)


class Lfm2Text(Text):
    """LFM2, the text model."""

    final_norm = "embedding_norm"
    packed_forwards = {"Lfm2ShortConv": short_conv}


class Lfm2Vl(Family):
    """LFM2-VL and LFM2.5-VL."""

    on_tree = True
    decoder = "model.language_model"
    final_norm = "embedding_norm"
    tower = "model.vision_tower"
    tiles = True
    packed_forwards = {"Lfm2ShortConv": short_conv, "Siglip2Attention": packed_attention}

    def stored_name(self, name: str) -> str:
        """Returns a parameter's name in a checkpoint. vLLM expects the tower one level deeper than it is here."""
        return name.replace("vision_tower.", "vision_tower.vision_model.")

    def native_prompt(self) -> NativePrompt:
        """Returns Liquid AI's prompt for a model of this size. The 3B is known by its depth."""
        return NATIVE_3B if self.config.text_config.num_hidden_layers > 16 else NATIVE

    def adapt_model(self, model: Any) -> None:
        """Puts two keys into the model's text config that llama.cpp's converter reads from a saved model."""
        text_config = model.config.text_config
        text_config.block_ff_dim = text_config.intermediate_size  # transformers drops this one as it loads
        text_config.architectures = ["Lfm2ForCausalLM"]

    def configure(self, splitting: bool, min_tokens: int | None, max_tokens: int | None) -> None:
        """Writes the image flags into the processor.

        A token limit that is not given keeps its value, unless it must change so that the minimum is not the larger.
        """
        processor = self.image_processor
        processor.do_image_splitting = splitting
        if not splitting:  # vLLM ignores do_image_splitting, and reads only the numbers of tiles
            processor.min_tiles = processor.max_tiles = 1
        elif processor.max_tiles == 1:  # the model was saved without splitting, so the class's defaults come back
            processor.min_tiles = type(processor).min_tiles
            processor.max_tiles = type(processor).max_tiles
        processor.max_image_tokens = max_tokens or max(processor.max_image_tokens, min_tokens or 0)
        processor.min_image_tokens = min_tokens or min(processor.min_image_tokens, processor.max_image_tokens)

    def target_size(self, size: Size) -> Size | None:
        """Returns the size that the processor resizes an image of `size` to, or None if it splits images."""
        return None if self.image_processor.do_image_splitting else self._single_tile_size(size)

    def _single_tile_size(self, size: Size) -> Size:
        """Returns the size of an image as one tile. An image that is split gets such a tile too, as its thumbnail."""
        processor = self.image_processor
        width, height = size
        token_bounds = (processor.min_image_tokens, processor.max_image_tokens)
        return processor.smart_resize(
            height, width, processor.downsample_factor, *token_bounds, processor.encoder_patch_size
        )

    def estimate_tokens(self, size: Size) -> int:
        """Returns about how many tokens an image of `size` costs, with its tiles if it is split."""
        processor = self.image_processor
        pixels = int(np.prod(self._single_tile_size(size)))
        if processor.do_image_splitting:
            pixels += min(size[0] * size[1], processor.max_tiles * processor.tile_size**2)
        return pixels // 32**2

    def unpad(self, inputs: Arrays) -> Arrays:
        """Returns one image's patches, tile after tile without the processor's padding, and the tiles' shapes."""
        shapes = inputs["spatial_shapes"]  # [tiles, 2] height and width, in patches
        patches = [tile[: height * width] for tile, (height, width) in zip(inputs["pixel_values"], shapes)]
        return {"pixel_values": np.concatenate(patches), "spatial_shapes": shapes}

    def check_image_tokens(self, prompt: Prompt) -> str | None:
        """Returns why a prompt's image tokens do not match its tiles' features in number, or None if they do."""
        shapes = [shape for image in prompt.images for shape in image.inputs["spatial_shapes"].tolist()]
        return reconcile_image_tokens(prompt.ids, shapes, self.config.image_token_id, self.config.downsample_factor)

    def stock_inputs(self, prompt: Prompt) -> Arrays:
        """Returns a prompt's tiles as the stock `forward` takes them: normalised, padded to one length, and masked."""
        if not prompt.images:
            return {}
        tiles = _tiles(prompt.images)
        longest = max(len(tile.pixels) for tile in tiles)
        padded_tiles = []
        masks = []
        for tile in tiles:
            pixels = self.pixels([tile.pixels], 1, torch.device("cpu")).numpy()
            padded_tiles.append(np.pad(pixels, ((0, longest - len(pixels)), (0, 0))))
            masks.append(np.arange(longest) < len(pixels))
        return {
            "pixel_values": np.stack(padded_tiles),  # [tiles, longest, the values of one patch]
            "pixel_attention_mask": np.stack(masks).astype(np.int32),  # [tiles, longest]
            "spatial_shapes": np.array([(tile.height, tile.width) for tile in tiles]),  # [tiles, 2]
        }

    def encode_images(self, model: Any, images: list[EncodedImage]) -> list[Tensor]:
        """Runs the tower on all the images' tiles as one sequence without padding, and returns its [patches, H]."""
        tower = model.model.vision_tower
        tiles = _tiles_by_shape(images)
        positions = _position_embeddings(tower.embeddings, tiles)  # [patches, H]
        pixels = self.pixels([tile.pixels for tile in tiles], 1, positions.device)
        hidden = tower.embeddings.patch_embedding(pixels.to(positions.dtype)) + positions  # [patches, H]
        buckets = Buckets.of_segments([tile.height * tile.width for tile in tiles], positions.device)
        hidden = tower.encoder(inputs_embeds=hidden, attention_mask=buckets).last_hidden_state
        return [tower.post_layernorm(hidden)]

    def project(self, model: Any, images: list[EncodedImage], vision_output: list[Tensor]) -> Tensor:
        """Turns the tower's patches into the decoder's input: [features, H], image after image.

        The projector makes one feature of each square of patches. It takes only images of one shape, so it is given
        each square as an image of its own.
        """
        (patches,) = vision_output
        side = self.config.downsample_factor  # of a square, in patches
        patch_numbers = {}  # by a tile's number: its rows in `patches`, square after square
        start = 0
        for tile in _tiles_by_shape(images):
            end = start + tile.height * tile.width
            grid = np.arange(start, end).reshape(tile.height // side, side, tile.width // side, side)
            patch_numbers[tile.number] = grid.swapaxes(1, 2).ravel()
            start = end
        order = np.concatenate([patch_numbers[number] for number in sorted(patch_numbers)])  # [patches]
        squares = patches.index_select(0, upload(order, patches.device)).unflatten(0, (-1, side, side))
        return model.model.multi_modal_projector(squares).flatten(0, 2)  # from [features, side, side, tower's H]


def random_lfm2_vl(
    text: tuple[int, ...] = (128, 4, 4, 4), vision: tuple[int, ...] = (), mlp: int = 0
) -> tuple[Any, Any]:
    """Returns the config and the processor of a random LFM2-VL: with no `vision` a tiny one, and else like LFM2.5-VL.

    `text` is the decoder's hidden size, heads, key heads and layers, and `mlp` its MLP's size. `vision` is the tower's
    hidden size, MLP size, layers and heads.
    """
    tiny = not vision
    image_marks = {
        "image_start_token": "<|image_start|>",
        "image_end_token": "<|image_end|>",
        "image_thumbnail_token": "<|img_thumbnail|>",
    }
    tile_marks = [f"<|img_row_{row}_col_{column}|>" for row in range(1, 11) for column in range(1, 10 // row + 1)]
    tokenizer = make_tokenizer("<image>", [*image_marks.values(), *tile_marks], 0 if tiny else 65536, **image_marks)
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


random_lfm2_vl_450m = partial(random_lfm2_vl, text=(1024, 16, 8, 16), vision=(768, 3072, 12, 12), mlp=6656)
random_lfm2_vl_1_6b = partial(random_lfm2_vl, text=(2048, 32, 8, 16), vision=(1152, 4304, 27, 16), mlp=12288)
