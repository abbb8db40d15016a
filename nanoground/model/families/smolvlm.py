"""SmolVLM, whose architecture is Idefics3. Every tile is a square of one size, so the tower runs a plain batch."""

import math
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from nanoground.errors import UserError
from nanoground.model.devices import upload
from nanoground.model.families.base import Arrays, Family, Size
from nanoground.model.random_parts import CHAT_TEMPLATE, IMAGE, PAD, make_tokenizer, text_shape, vision_shape
from nanoground.model.samples import EncodedImage, Prompt

TYPICAL_TILES = 13  # of an image that is split: 4 × 3, and the whole image


def _position_rows(tower: Any, patches_per_side: int) -> Tensor:
    """Returns, for each patch of a square tile, the row of the tower's position table that it uses: [patches].

    The table is a grid of cells over the tile, and a patch takes the cell in which it starts. This is worked out on
    the host. The stock embedding layer does it with boolean indexing, which waits for the GPU.
    """
    cells_per_side = tower.embeddings.num_patches_per_side
    patch_starts = torch.arange(patches_per_side) * (1 / torch.tensor(patches_per_side))  # in 0–1
    cell_bounds = torch.arange(1 / cells_per_side, 1, 1 / cells_per_side)
    cells = torch.bucketize(patch_starts, cell_bounds, right=True)  # [patches_per_side] along either axis
    return (cells[:, None] * cells_per_side + cells).flatten()


class Idefics3(Family):
    """SmolVLM, and other models of the Idefics3 architecture."""

    on_tree = True
    decoder = "model.text_model"
    tower = "model.vision_model"
    tiles = True

    def _token_side(self) -> int:
        """Returns the side, in pixels, of the square that makes one image token."""
        return self.config.vision_config.patch_size * self.config.scale_factor

    def _tile_side(self) -> int:
        """Returns the side, in pixels, of the tiles that the processor makes."""
        return self.image_processor.max_image_size["longest_edge"]

    def adapt_model(self, model: Any) -> None:
        """Cuts the tower's position table down to the rows that a tile of the configured size uses.

        No output changes. But the tile's size is then the model's own, as vLLM demands.
        """
        vision_config = model.config.vision_config
        if self._tile_side() == vision_config.image_size or self.vllm_unsupported_reason():
            return
        tower = model.model.vision_model
        patches_per_side = self._tile_side() // vision_config.patch_size
        table = tower.embeddings.position_embedding.weight.detach()[_position_rows(tower, patches_per_side)]
        tower.embeddings.position_embedding = torch.nn.Embedding.from_pretrained(table, freeze=False)
        tower.embeddings.num_patches_per_side = patches_per_side
        vision_config.image_size = self._tile_side()

    def vllm_unsupported_reason(self) -> str | None:
        """Returns why vLLM cannot run tiles of the configured size, or None if it can."""
        vision_config = self.config.vision_config
        patches_per_side = self._tile_side() // vision_config.patch_size
        # In a table whose side is no power of two, transformers and vLLM round a patch into different cells.
        is_power_of_two = patches_per_side.bit_count() == 1
        if self._tile_side() == vision_config.image_size or is_power_of_two:
            return None
        return "vLLM takes SmolVLM's tiles only at their own size, or with --max_image_tokens 1, 4, 16, 64 or 256"

    def configure(self, splitting: bool, min_tokens: int | None, max_tokens: int | None) -> None:
        """Writes the image flags into the processor. `max_tokens`, rounded down to a square, is every tile's size."""
        self.image_processor.do_image_splitting = splitting
        if min_tokens:
            raise UserError("--min_image_tokens does not apply to SmolVLM: every tile has --max_image_tokens")
        if max_tokens:
            tokens_per_side = math.isqrt(max_tokens)
            self.image_processor.max_image_size = {"longest_edge": tokens_per_side * self._token_side()}
            self.processor.image_seq_len = tokens_per_side**2

    def estimate_tokens(self, size: Size) -> int:
        """Returns about how many tokens an image costs, whatever its size."""
        tiles = TYPICAL_TILES if self.image_processor.do_image_splitting else 1
        return tiles * self.processor.image_seq_len

    def patches_per_token(self) -> int:
        """Returns how many of the vision tower's patches make one image token."""
        return self.config.scale_factor**2

    def unpad(self, inputs: Arrays) -> Arrays:
        """Returns one image's pixels, [tiles, 3, side, side]. No tile is padded, so the processor's mask is dropped."""
        return {"pixel_values": inputs["pixel_values"][0]}

    def check_image_tokens(self, prompt: Prompt) -> str | None:
        """Returns why a prompt's image tokens do not match its tiles' features in number, or None if they do."""
        features = 0
        for image in prompt.images:
            tiles, _, _, side = image.inputs["pixel_values"].shape
            features += tiles * (side // self._token_side()) ** 2
        return None if features == len(prompt.slots) else f"{len(prompt.slots)} image tokens for {features} features"

    def _pixels(self, images: list[EncodedImage], device: torch.device) -> Tensor:
        """Returns the normalised tiles of all the images, [tiles, 3, side, side]."""
        tiles = [image.inputs["pixel_values"] for image in images]
        _, _, height, width = tiles[0].shape
        return self.pixels(tiles, height * width, device)

    def stock_inputs(self, prompt: Prompt) -> Arrays:
        """Returns a prompt's tiles as the stock `forward` takes them, [1, tiles, 3, side, side]."""
        if not prompt.images:
            return {}
        return {"pixel_values": self._pixels(prompt.images, torch.device("cpu")).numpy()[None]}

    def encode_images(self, model: Any, images: list[EncodedImage]) -> list[Tensor]:
        """Runs the tower on all the images' tiles as one batch, and returns its [tiles, patches, hidden]."""
        tower = model.model.vision_model
        table = tower.embeddings.position_embedding
        pixels = self._pixels(images, table.weight.device).to(table.weight.dtype)
        patches = tower.embeddings.patch_embedding(pixels)  # [tiles, hidden, patches a side, patches a side]
        rows = _position_rows(tower, patches.shape[-1])
        positions = table(upload(rows.numpy(), patches.device))  # [patches, hidden]
        hidden = patches.flatten(2).transpose(1, 2) + positions  # [tiles, patches, hidden]
        hidden = tower.encoder(inputs_embeds=hidden).last_hidden_state
        return [tower.post_layernorm(hidden)]

    def project(self, model: Any, images: list[EncodedImage], vision_output: list[Tensor]) -> Tensor:
        """Turns the tower's patches into the decoder's input: [features, hidden], image after image."""
        return model.model.connector(vision_output[0]).flatten(0, 1)


def random_smolvlm() -> tuple[Any, Any]:
    """Returns the config and the processor of a tiny random SmolVLM."""
    tile_marks = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    control_tokens = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tile_marks]
    tokenizer = make_tokenizer("<image>", control_tokens)
    config = hf.Idefics3Config(
        text_config=text_shape(tokenizer) | {"model_type": "llama"},
        vision_config=vision_shape() | {"patch_size": 16, "image_size": 128},
        image_token_id=IMAGE,
        pad_token_id=PAD,
    )
    image_processor = hf.Idefics3ImageProcessor(size={"longest_edge": 256}, max_image_size={"longest_edge": 128})
    template = CHAT_TEMPLATE.replace("IMAGE", "<image>")
    return config, hf.Idefics3Processor(image_processor, tokenizer, image_seq_len=16, chat_template=template)
