"""What a model family must tell the token tree, the prompts and the rollout engines."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanoground.data.wording import NativePrompt
from nanoground.errors import UserError
from nanoground.model.devices import upload
from nanoground.model.samples import EncodedImage, Prompt

Arrays = dict[str, np.ndarray]
Size = tuple[int, int]  # (width, height)


@cache
def _statistics(values: tuple[float, ...], device: torch.device) -> Tensor:
    return upload(np.array(values, dtype=np.float32)[:, None], device)


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Whatever fails in an unknown model's own code becomes a message. Running out of memory has one already."""
    try:
        yield
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UserError(f"{what}: {type(error).__name__}: {' '.join(str(error).split()):.500}") from error


class Family:
    """Any model of transformers. All that is known of it is its stock `forward`, so it runs on the plain path."""

    on_tree = False
    decoder = ""  # module paths
    final_norm = "norm"  # within the decoder
    tower = ""
    tiles = False  # whether --image_splitting means anything
    boxes_in_photo = False  # whether --box_format pixels means those of the photo, not of the resized image
    kept = 1.3, 1.0  # activations in the decoder and in the tower, over their linear layers' inputs and outputs
    # By a stock layer's class name: its `forward` over a Tree, or over packed images.
    packed_forwards: dict[str, Callable] = {}

    def __init__(self, config: Any, processor: Any):
        self.config, self.processor = config, processor
        self.image_processor: Any = getattr(processor, "image_processor", None)

    def part_of(self, name: str) -> str:
        """Which of flags.PARTS a parameter or a module belongs to; or "audio", which no row reaches."""
        if "audio" in name:
            return "audio"
        if any(word in name for word in ("projector", "connector", "merger", "embed_vision")):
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

    def native_prompt(self) -> NativePrompt | None:
        """How the model's makers taught it to give boxes, if they did."""
        return None

    def adapt_model(self, model: Any) -> None:
        """Adapt a model that was just loaded to what `configure` set."""

    def vllm_unsupported_reason(self) -> str | None:
        """Why vLLM cannot run the model as it is configured, if it cannot."""
        return None

    def target_size(self, size: Size) -> Size | None:
        """The one size that the processor resizes an image to, if there is one."""
        return None

    def estimate_tokens(self, size: Size) -> int:
        """About how many tokens an image costs; used only to balance the processes."""
        return int(np.prod(self.target_size(size) or (512, 512))) // 32**2

    def pixels(self, arrays: list[np.ndarray], run: int, device: torch.device) -> Tensor:
        """Bytes, joined and normalised as the processor would. In them, a colour stands `run` times in a row."""
        values, processor = upload(np.concatenate(arrays), device), self.image_processor
        scale = 1 / processor.rescale_factor if processor.do_rescale else 1.0
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
        mean, std = (_statistics(tuple(np.broadcast_to(x, 3)), device) * scale for x in (mean, std))
        return ((values.view(-1, 3, run) - mean) / std).view(values.shape)

    def patches_per_token(self) -> int:
        """How many of the vision tower's positions make one image token; used only to estimate memory."""
        return 4

    def unpad(self, inputs: Arrays) -> Arrays:
        """What to keep of the processor's output for one image."""
        return inputs

    def check_image_tokens(self, prompt: Prompt) -> str | None:
        """Why the prompt's placeholders and its images' features disagree, if they do."""
        return None

    def stock_inputs(self, prompt: Prompt) -> Arrays:
        """A prompt's inputs to the stock `forward`, besides its ids."""
        return prompt.inputs

    def positions(self, prompt: Prompt, length: int) -> np.ndarray:
        """[..., length] the rotary positions of the prompt and of what follows it."""
        return np.arange(length)

    def rotations(self, decoder: Any, hidden: Tensor, positions: Tensor) -> list[Any]:
        """Each of the decoder's layers' `position_embeddings`."""
        return [decoder.rotary_emb(hidden, positions)] * len(decoder.layers)

    def encode_images(self, model: Any, images: list[EncodedImage]) -> list[Tensor]:
        """Run `tower` once, on all the images together."""
        raise NotImplementedError

    def project(self, model: Any, images: list[EncodedImage], vision_output: list[Tensor]) -> Tensor:
        """`encode_images`'s output → [features, hidden], image after image."""
        return vision_output[0]

    def layer_features(self, vision_output: list[Tensor]) -> list[Tensor]:
        """[features, hidden] for each of the decoder's first layers, to add to its output at the images' tokens."""
        return []
