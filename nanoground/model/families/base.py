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

Arrays = dict[str, np.ndarray]  # a model's inputs, by the names that its `forward` gives them
Size = tuple[int, int]  # (width, height)


@cache
def _statistics(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Returns a mean or a standard deviation for each colour as a [3, 1] tensor, which is uploaded only once."""
    return upload(np.array(values, dtype=np.float32)[:, None], device)


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turns any error in this context into a UserError that begins with `what`. It wraps an unknown model's code.

    Running out of memory passes through, since it gets a message of its own elsewhere.
    """
    try:
        yield
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        on_one_line = " ".join(str(error).split())
        raise UserError(f"{what}: {type(error).__name__}: {on_one_line:.500}") from error


class Family:
    """What is particular to one kind of model: where its parts are, how it sizes images, how it runs on the token tree.

    This base class serves for any model of transformers. All that it knows of one is the stock `forward`, so such a
    model runs on the plain path. A family that runs on the tree has a subclass.
    """

    on_tree = False  # whether it runs on the token tree
    decoder = ""  # the module path of the language model
    final_norm = "norm"  # the name of the decoder's last norm
    tower = ""  # the module path of the vision tower
    tiles = False  # whether its processor can split an image into tiles, as --image_splitting asks
    boxes_in_photo = False  # whether --box_format pixels means those of the photo, and not of the resized image
    # For the memory estimate: the activations that a layer keeps for the backward pass, as a multiple of its linear
    # layers' inputs and outputs. The first is the decoder's, and the second the vision tower's.
    kept = 1.3, 1.0
    # By a stock layer's class name: the `forward` that it needs over a Tree, or over packed images.
    packed_forwards: dict[str, Callable] = {}

    def __init__(self, config: Any, processor: Any, tuned: bool = False):
        self.config = config
        self.tuned = tuned  # whether this project saved the model, so that its processor has the limits of its training
        self.processor = processor  # for a text model, its tokenizer
        self.tokenizer: Any = getattr(processor, "tokenizer", processor)
        self.image_processor: Any = getattr(processor, "image_processor", None)

    # ---- The model

    def part_of(self, name: str) -> str:
        """Returns the part of the model that a parameter's or a module's name belongs to.

        That is "language", "embeddings", "vision" or "projector", as --freeze names them. It may also be "audio",
        which no row reaches.
        """
        if "audio" in name:
            return "audio"
        if any(word in name for word in ("projector", "connector", "merger", "embed_vision")):
            return "projector"
        if any(word in name for word in ("vision", "visual")):
            return "vision"
        if any(word in name for word in ("embed_tokens", "lm_head", "wte")):
            return "embeddings"
        return "language"

    def stored_name(self, name: str) -> str:
        """Returns the name that a parameter gets in a checkpoint, which both transformers and vLLM must understand."""
        return name

    def native_prompt(self) -> NativePrompt | None:
        """Returns the wording in which the model's makers taught it to give boxes, or None if they did not."""
        return None

    def adapt_model(self, model: Any) -> None:
        """Changes a model that was just loaded: to match the processor after `configure`, or to fix its config."""

    def vllm_unsupported_reason(self) -> str | None:
        """Returns why vLLM cannot run the model as it is configured, or None if it can."""
        return None

    # ---- Images, before the model

    def configure(self, splitting: bool, min_tokens: int | None, max_tokens: int | None) -> None:
        """Writes the image flags into the processor, which is saved with every checkpoint and read by vLLM.

        A bound of None leaves the choice to the family. A `max_tokens` of 0 keeps the processor's own limit.
        """
        if min_tokens or max_tokens:
            raise UserError(f"--min_image_tokens and --max_image_tokens do not apply to {self.config.model_type}")

    def target_size(self, size: Size) -> Size | None:
        """Returns the size that the processor resizes an image to; None if that is unknown, or if it splits images."""
        return None

    def estimate_tokens(self, size: Size) -> int:
        """Returns about how many tokens an image of `size` costs. It is used only to balance the processes."""
        width, height = self.target_size(size) or (512, 512)
        return width * height // 32**2

    def patches_per_token(self) -> int:
        """Returns how many of the vision tower's patches make one image token. It is used only to estimate memory."""
        return 4

    def unpad(self, inputs: Arrays) -> Arrays:
        """Returns what is kept of the processor's output for one image: the tower's inputs, without padding."""
        return inputs

    def check_image_tokens(self, prompt: Prompt) -> str | None:
        """Returns why a prompt's image tokens do not match its images' features in number, or None if they do."""
        return None

    def pixels(self, arrays: list[np.ndarray], run_length: int, device: torch.device) -> Tensor:
        """Concatenates arrays of 8-bit pixels, and returns them on the device, normalised as the processor would.

        `run_length` is how many values of one colour stand in a row: 1 for RGBRGB, and more for RR…GG…BB….
        """
        values = upload(np.concatenate(arrays), device)
        processor = self.image_processor
        white = 1 / processor.rescale_factor if processor.do_rescale else 1.0  # as a rule, 255
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
        mean = _statistics(tuple(np.broadcast_to(mean, 3)), device) * white  # [3, 1]
        std = _statistics(tuple(np.broadcast_to(std, 3)), device) * white  # [3, 1]
        by_colour = values.view(-1, 3, run_length)
        return ((by_colour - mean) / std).view(values.shape)

    # ---- The forward pass

    def stock_inputs(self, prompt: Prompt) -> Arrays:
        """Returns the arguments that the model's stock `forward` needs for a prompt, besides its token ids."""
        return prompt.inputs

    def positions(self, prompt: Prompt, length: int) -> np.ndarray:
        """Returns the rotary positions, [..., length], of a row of `length` tokens that begins with the prompt."""
        return np.arange(length)

    def rotations(self, decoder: Any, hidden: Tensor, positions: Tensor) -> list[Any]:
        """Returns the `position_embeddings` argument for each of the decoder's layers: its rotary cosines and sines."""
        return [decoder.rotary_emb(hidden, positions)] * len(decoder.layers)

    def encode_images(self, model: Any, images: list[EncodedImage]) -> list[Tensor]:
        """Runs the vision tower once on all the images together, and returns its output for `project` to read."""
        raise NotImplementedError

    def project(self, model: Any, images: list[EncodedImage], vision_output: list[Tensor]) -> Tensor:
        """Turns the output of `encode_images` into the decoder's input: [features, hidden], image after image."""
        return vision_output[0]

    def layer_features(self, vision_output: list[Tensor]) -> list[Tensor]:
        """Returns [features, hidden] for each of the decoder's first layers, to add to its output at image tokens."""
        return []
