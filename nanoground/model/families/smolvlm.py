"""SmolVLM, whose architecture is Idefics3."""

from typing import Any

import torch
import transformers as hf
from torch import Tensor

from nanoground.errors import UserError
from nanoground.model.devices import upload
from nanoground.model.families.base import Arrays, Family, Size
from nanoground.model.random_parts import CHAT_TEMPLATE, IMAGE, PAD, make_tokenizer, text_shape, vision_shape
from nanoground.model.samples import EncodedImage, Prompt


class Idefics3(Family):
    """SmolVLM. Every tile is a full square."""

    on_tree = tiles = True
    decoder, tower = "model.text_model", "model.vision_model"

    def configure(self, splitting: bool, min_tokens: int | None, max_tokens: int | None) -> None:
        self.image_processor.do_image_splitting = splitting
        if min_tokens:
            raise UserError("--min_image_tokens does not apply to SmolVLM: every tile has --max_image_tokens")
        if max_tokens:
            side = int(max_tokens**0.5)
            self.image_processor.max_image_size = {"longest_edge": side * self._token_pixels()}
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

    def adapt_model(self, model: Any) -> None:
        """Make the tile's size the model's own, as vLLM demands, by keeping the positions that such a tile uses."""
        vision, pixels = model.config.vision_config, self.image_processor.max_image_size["longest_edge"]
        if pixels != vision.image_size and not self.vllm_unsupported_reason():
            embeddings, side = model.model.vision_model.embeddings, pixels // vision.patch_size
            rows = embeddings.position_embedding.weight.detach()[self._cells(model.model.vision_model, side)]
            embeddings.position_embedding = torch.nn.Embedding.from_pretrained(rows, freeze=False)
            embeddings.num_patches_per_side, vision.image_size = side, pixels

    def vllm_unsupported_reason(self) -> str | None:
        # In a table whose side is no power of two, transformers and vLLM round a patch into different cells.
        vision, pixels = self.config.vision_config, self.image_processor.max_image_size["longest_edge"]
        if pixels == vision.image_size or (pixels // vision.patch_size).bit_count() == 1:
            return None
        return "vLLM takes SmolVLM's tiles only at their own size, or with --max_image_tokens 1, 4, 16, 64 or 256"

    def estimate_tokens(self, size: Size) -> int:
        return self.processor.image_seq_len * (1 + 12 * self.image_processor.do_image_splitting)

    def unpad(self, inputs: Arrays) -> Arrays:
        return {"pixel_values": inputs["pixel_values"][0]}  # [tiles, 3, side, side]

    def check_image_tokens(self, prompt: Prompt) -> str | None:
        shapes = [image.inputs["pixel_values"].shape for image in prompt.images]
        features = sum(tiles * (side // self._token_pixels()) ** 2 for tiles, _, _, side in shapes)
        return None if features == len(prompt.slots) else f"{len(prompt.slots)} image tokens for {features} features"

    def _pixels(self, images: list[EncodedImage], device: torch.device) -> Tensor:
        tiles = [image.inputs["pixel_values"] for image in images]
        return self.pixels(tiles, tiles[0][0, 0].size, device)

    def stock_inputs(self, prompt: Prompt) -> Arrays:
        return {"pixel_values": self._pixels(prompt.images, torch.device("cpu")).numpy()[None]} if prompt.images else {}

    def patches_per_token(self) -> int:
        return self.config.scale_factor**2

    def encode_images(self, model: Any, images: list[EncodedImage]) -> list[Tensor]:
        tower = model.model.vision_model
        table = tower.embeddings.position_embedding
        hidden = tower.embeddings.patch_embedding(self._pixels(images, table.weight.device).to(table.weight.dtype))
        where = table(upload(self._cells(tower, hidden.shape[-1]).numpy(), hidden.device))
        hidden = tower.encoder(inputs_embeds=hidden.flatten(2).transpose(1, 2) + where).last_hidden_state
        return [tower.post_layernorm(hidden)]

    def project(self, model: Any, images: list[EncodedImage], vision_output: list[Tensor]) -> Tensor:
        return model.model.connector(vision_output[0]).flatten(0, 1)


def random_smolvlm() -> tuple[Any, Any]:
    tiles = [f"<row_{row}_col_{col}>" for row in range(1, 7) for col in range(1, 7)]
    tokenizer = make_tokenizer("<image>", ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles])
    config = hf.Idefics3Config(
        text_config=text_shape(tokenizer) | {"model_type": "llama"},
        vision_config=vision_shape() | {"patch_size": 16, "image_size": 128},
        image_token_id=IMAGE,
        pad_token_id=PAD,
    )
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 256}, max_image_size={"longest_edge": 128})
    template = CHAT_TEMPLATE.replace("IMAGE", "<image>")
    return config, hf.Idefics3Processor(images, tokenizer, image_seq_len=16, chat_template=template)
