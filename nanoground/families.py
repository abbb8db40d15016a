"""All that differs between model families. A new family is one subclass, and one entry in FAMILIES."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.vision_utils import get_vision_position_ids

from nanoground.errors import UserError
from nanoground.samples import Picture, Prompt

Arrays = dict[str, np.ndarray]
Size = tuple[int, int]  # (width, height)
Reconcile = Callable[..., str | None]  # utils.reconcile_image_tokens


def _batch(arrays: list[np.ndarray], like: Tensor) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays)).to(like.device, non_blocking=True).to(like.dtype)


class Family:
    """Any model of transformers. All that is known of it is its stock `forward`, so it runs on the plain path."""

    on_tree = False
    decoder = ""  # module paths
    final_norm = "norm"  # within the decoder
    tower = ""

    def __init__(self, config: Any, processor: Any):
        self.config, self.processor = config, processor
        self.images: Any = getattr(processor, "image_processor", None)

    def part_of(self, name: str) -> str:
        """Which of flags.PARTS a parameter or a module belongs to."""
        if any(word in name for word in ("projector", "connector", "merger")):
            return "projector"
        if any(word in name for word in ("vision", "visual")):
            return "vision"
        return "embeddings" if any(word in name for word in ("embed_tokens", "lm_head", "wte")) else "language"

    def stored_name(self, name: str) -> str:
        """A parameter's name in a checkpoint, which both transformers and vLLM must understand."""
        return name

    def configure(self, splitting: bool, min_tokens: int | None, max_tokens: int | None) -> None:
        """Write the image flags into the processor, which is saved with every checkpoint and read by vLLM."""
        if min_tokens or max_tokens:
            raise UserError(f"--min_image_tokens and --max_image_tokens do not apply to {self.config.model_type}")

    def fit(self, model: Any) -> None:
        """Adapt a model that was just loaded to what `configure` set."""

    def vllm_obstacle(self) -> str | None:
        """Why vLLM cannot run the model as it is configured, if it cannot."""
        return None

    def target_size(self, size: Size) -> Size | None:
        """The one size that the processor resizes an image to, if there is one."""
        return None

    def estimate_tokens(self, size: Size) -> int:
        """About how many tokens an image costs; used only to balance the processes."""
        return 256

    def unpad(self, inputs: Arrays) -> Arrays:
        """What to keep of the processor's output for one image."""
        return inputs

    def mismatch(self, prompt: Prompt, reconcile: Reconcile) -> str | None:
        """Why the prompt's placeholders and its images' features disagree, if they do."""
        return None

    def stock_inputs(self, prompt: Prompt) -> Arrays:
        """A prompt's inputs to the stock `forward`, besides its ids."""
        return prompt.inputs

    def positions(self, prompt: Prompt, length: int) -> np.ndarray:
        """[..., length] the rotary positions of the prompt and of what follows it."""
        return np.arange(length)

    def look(self, model: Any, pictures: list[Picture]) -> list[Tensor]:
        """Run `tower` on each picture once."""
        raise NotImplementedError

    def project(self, model: Any, pictures: list[Picture], seen: list[Tensor]) -> Tensor:
        """`look`'s output → [features, hidden], picture after picture."""
        raise NotImplementedError


class Text(Family):
    on_tree = True
    decoder = "model"


class Lfm2Text(Text):
    final_norm = "embedding_norm"


class Lfm2Vl(Family):
    on_tree = True
    decoder, final_norm, tower = "model.language_model", "embedding_norm", "model.vision_tower"

    def stored_name(self, name: str) -> str:
        return name.replace("vision_tower.", "vision_tower.vision_model.")

    def configure(self, splitting: bool, min_tokens: int | None, max_tokens: int | None) -> None:
        images = self.images
        images.do_image_splitting = splitting
        if not splitting:  # vLLM ignores do_image_splitting, and reads only the numbers of tiles
            images.min_tiles = images.max_tiles = 1
        elif images.max_tiles == 1:
            images.min_tiles, images.max_tiles = type(images).min_tiles, type(images).max_tiles
        images.max_image_tokens = max_tokens or max(images.max_image_tokens, min_tokens or 0)
        images.min_image_tokens = min_tokens or min(images.min_image_tokens, images.max_image_tokens)

    def _thumbnail(self, size: Size) -> Size:
        images = self.images
        limits = images.min_image_tokens, images.max_image_tokens
        return images.smart_resize(size[1], size[0], images.downsample_factor, *limits, images.encoder_patch_size)

    def target_size(self, size: Size) -> Size | None:
        return None if self.images.do_image_splitting else self._thumbnail(size)

    def estimate_tokens(self, size: Size) -> int:
        images = self.images
        tiled = min(size[0] * size[1], images.max_tiles * images.tile_size**2) if images.do_image_splitting else 0
        pixels = tiled + int(np.prod(self._thumbnail(size)))
        return pixels // (images.encoder_patch_size * images.downsample_factor) ** 2

    def unpad(self, inputs: Arrays) -> Arrays:
        shapes = inputs["spatial_shapes"]  # [tiles, 2]
        patches = [tile[: height * width] for tile, (height, width) in zip(inputs["pixel_values"], shapes)]
        return {"pixel_values": np.concatenate(patches), "spatial_shapes": shapes}

    def _tiles(self, pictures: list[Picture]) -> list[tuple[Size, np.ndarray]]:
        tiles: list[tuple[Size, np.ndarray]] = []
        for picture in pictures:
            shapes = picture.inputs["spatial_shapes"]
            patches = np.split(picture.inputs["pixel_values"], shapes.prod(axis=1).cumsum()[:-1])
            tiles += zip(map(tuple, shapes.tolist()), patches)
        return tiles

    def _by_shape(self, pictures: list[Picture]) -> dict[Size, dict[int, np.ndarray]]:
        groups: dict[Size, dict[int, np.ndarray]] = defaultdict(dict)
        for number, (shape, patches) in enumerate(self._tiles(pictures)):
            groups[shape][number] = patches
        return groups

    def mismatch(self, prompt: Prompt, reconcile: Reconcile) -> str | None:
        shapes = [shape for picture in prompt.pictures for shape in picture.inputs["spatial_shapes"].tolist()]
        return reconcile(prompt.ids, shapes, self.config.image_token_id, self.config.downsample_factor)

    def stock_inputs(self, prompt: Prompt) -> Arrays:
        if not prompt.pictures:
            return {}
        shapes, tiles = zip(*self._tiles(prompt.pictures))
        longest = max(map(len, tiles))
        return {
            "pixel_values": np.stack([np.pad(tile, ((0, longest - len(tile)), (0, 0))) for tile in tiles]),
            "pixel_attention_mask": np.stack([np.arange(longest) < len(tile) for tile in tiles]).astype(np.int32),
            "spatial_shapes": np.array(shapes),
        }

    def look(self, model: Any, pictures: list[Picture]) -> list[Tensor]:
        """Tiles of one shape run together, so no patch is padding and no mask is needed."""
        tower = model.model.vision_tower
        table = tower.embeddings.position_embedding.weight
        grid = table.view(tower.embeddings.position_embedding_size, -1, table.shape[-1])
        seen = []
        for (height, width), tiles in self._by_shape(pictures).items():
            hidden = tower.embeddings.patch_embedding(_batch([tile[None] for tile in tiles.values()], table))
            where = tower.embeddings.resize_positional_embeddings(grid, torch.tensor([[height, width]]), height * width)
            hidden = tower.encoder(inputs_embeds=hidden + where).last_hidden_state
            seen.append(tower.post_layernorm(hidden).unflatten(1, (height, width)))  # [tiles, h, w, D]
        return seen

    def project(self, model: Any, pictures: list[Picture], seen: list[Tensor]) -> Tensor:
        features: dict[int, Tensor] = {}
        for tiles, hidden in zip(self._by_shape(pictures).values(), seen):
            features.update(zip(tiles, model.model.multi_modal_projector(hidden).flatten(1, 2)))
        return torch.cat([features[number] for number in sorted(features)])


class Idefics3(Family):
    """SmolVLM. Every tile is a full square."""

    on_tree = True
    decoder, tower = "model.text_model", "model.vision_model"

    def configure(self, splitting: bool, min_tokens: int | None, max_tokens: int | None) -> None:
        self.images.do_image_splitting = splitting
        if min_tokens:
            raise UserError("--min_image_tokens does not apply to SmolVLM: every tile has --max_image_tokens")
        if max_tokens:
            side = int(max_tokens**0.5)
            self.images.max_image_size = {"longest_edge": side * self._token_pixels()}
            self.processor.image_seq_len = side * side

    def _token_pixels(self) -> int:
        return self.config.vision_config.patch_size * self.config.scale_factor

    def _cells(self, tower: Any, side: int) -> Tensor:
        """[side²] each patch's row in the position table: that of the cell which the patch starts in.

        Worked out on the host: the stock embedding layer does it with boolean indexing, which waits for the GPU.
        """
        cells = tower.embeddings.num_patches_per_side
        starts = torch.arange(side) * (1 / torch.tensor(side))
        cell = torch.bucketize(starts, torch.arange(1 / cells, 1, 1 / cells), right=True)
        return (cell[:, None] * cells + cell).flatten()

    def fit(self, model: Any) -> None:
        """Make the tile's size the model's own, as vLLM demands, by keeping the positions that such a tile uses."""
        vision, pixels = model.config.vision_config, self.images.max_image_size["longest_edge"]
        if pixels != vision.image_size and not self.vllm_obstacle():
            embeddings, side = model.model.vision_model.embeddings, pixels // vision.patch_size
            rows = embeddings.position_embedding.weight.detach()[self._cells(model.model.vision_model, side)]
            embeddings.position_embedding = torch.nn.Embedding.from_pretrained(rows, freeze=False)
            embeddings.num_patches_per_side, vision.image_size = side, pixels

    def vllm_obstacle(self) -> str | None:
        # In a table whose side is no power of two, transformers and vLLM round a patch into different cells.
        vision, pixels = self.config.vision_config, self.images.max_image_size["longest_edge"]
        if pixels == vision.image_size or (pixels // vision.patch_size).bit_count() == 1:
            return None
        return "vLLM takes SmolVLM's tiles only at their own size, or with --max_image_tokens 1, 4, 16, 64 or 256"

    def estimate_tokens(self, size: Size) -> int:
        return self.processor.image_seq_len * (1 + 12 * self.images.do_image_splitting)

    def unpad(self, inputs: Arrays) -> Arrays:
        return {"pixel_values": inputs["pixel_values"][0]}  # [tiles, 3, side, side]

    def mismatch(self, prompt: Prompt, reconcile: Reconcile) -> str | None:
        shapes = [picture.inputs["pixel_values"].shape for picture in prompt.pictures]
        features = sum(tiles * (side // self._token_pixels()) ** 2 for tiles, _, _, side in shapes)
        return None if features == len(prompt.slots) else f"{len(prompt.slots)} image tokens for {features} features"

    def stock_inputs(self, prompt: Prompt) -> Arrays:
        tiles = [picture.inputs["pixel_values"] for picture in prompt.pictures]
        return {"pixel_values": np.concatenate(tiles)[None]} if tiles else {}

    def look(self, model: Any, pictures: list[Picture]) -> list[Tensor]:
        tower = model.model.vision_model
        table = tower.embeddings.position_embedding
        hidden = tower.embeddings.patch_embedding(_batch([p.inputs["pixel_values"] for p in pictures], table.weight))
        where = table(self._cells(tower, hidden.shape[-1]).to(hidden.device, non_blocking=True))
        hidden = tower.encoder(inputs_embeds=hidden.flatten(2).transpose(1, 2) + where).last_hidden_state
        return [tower.post_layernorm(hidden)]

    def project(self, model: Any, pictures: list[Picture], seen: list[Tensor]) -> Tensor:
        return model.model.connector(seen[0]).flatten(0, 1)


class Qwen25Vl(Family):
    on_tree = True
    decoder, tower = "model.language_model", "model.visual"  # this tower ends in the projector

    def _token_pixels(self) -> int:
        return self.images.patch_size * self.images.merge_size

    def configure(self, splitting: bool, min_tokens: int | None, max_tokens: int | None) -> None:
        if splitting:
            raise UserError("--image_splitting does not apply to Qwen2.5-VL; raise --max_image_tokens")
        size, area = self.images.size, self._token_pixels() ** 2
        size["longest_edge"] = (max_tokens or 0) * area or max(size["longest_edge"], (min_tokens or 0) * area)
        size["shortest_edge"] = (min_tokens or 0) * area or min(size["shortest_edge"], size["longest_edge"])

    def target_size(self, size: Size) -> Size:
        limits = self.images.size["shortest_edge"], self.images.size["longest_edge"]  # areas, despite their names
        return smart_resize(size[1], size[0], self._token_pixels(), *limits)[::-1]

    def estimate_tokens(self, size: Size) -> int:
        return int(np.prod(self.target_size(size))) // self._token_pixels() ** 2

    def stock_inputs(self, prompt: Prompt) -> Arrays:
        kinds = np.zeros((1, len(prompt.ids)), dtype=np.int64)
        kinds[0, prompt.slots] = 1
        keys = ("pixel_values", "image_grid_thw") if prompt.pictures else ()
        images = {key: np.concatenate([picture.inputs[key] for picture in prompt.pictures]) for key in keys}
        return {"mm_token_type_ids": kinds, **images}

    def positions(self, prompt: Prompt, length: int) -> np.ndarray:
        """[3, length] time, row and column. Text counts on all three; an image spans its longer side."""
        positions = np.tile(np.arange(length), (3, 1))
        features = 0
        for picture in prompt.pictures:
            _, height, width = picture.inputs["image_grid_thw"][0] // self.images.merge_size
            first = prompt.slots[features]
            after = first + picture.features
            positions[:, first:after] = positions[0, first] + np.indices((1, height, width)).reshape(3, -1)
            positions[:, after:] -= picture.features - max(height, width)
            features += picture.features
        return positions

    def look(self, model: Any, pictures: list[Picture]) -> list[Tensor]:
        tower = model.model.visual
        patches = _batch([picture.inputs["pixel_values"] for picture in pictures], tower.patch_embed.proj.weight)
        grids = torch.from_numpy(np.concatenate([picture.inputs["image_grid_thw"] for picture in pictures]))
        # The grid stays on the host, where every block reads its windows' lengths without waiting for the GPU.
        where = get_vision_position_ids(grids, tower.spatial_merge_size).to(patches.device, non_blocking=True)
        # In fp16 the 3B model's last block can overflow; vLLM clamps at the same place.
        with tower.merger.register_forward_pre_hook(lambda _, inputs: inputs[0].nan_to_num(math.nan)):
            return [tower(patches, grid_thw=grids, position_ids=where).pooler_output]

    def project(self, model: Any, pictures: list[Picture], seen: list[Tensor]) -> Tensor:
        return seen[0]


FAMILIES: dict[str, type[Family]] = {
    "lfm2_vl": Lfm2Vl,
    "idefics3": Idefics3,
    "qwen2_5_vl": Qwen25Vl,
    "lfm2": Lfm2Text,
    "llama": Text,
    "qwen2": Text,
    "qwen3": Text,
}


def family_of(config: Any, processor: Any) -> Family:
    sliding = "sliding_attention" in (getattr(config.get_text_config(), "layer_types", None) or ())
    return (Family if sliding else FAMILIES.get(config.model_type, Family))(config, processor)
