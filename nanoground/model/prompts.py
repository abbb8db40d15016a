"""Rows → token ids and pixels, and sampled ids → text."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image
from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image
from transformers.image_processing_backends import TorchvisionBackend
from transformers.image_utils import SizeDict

from nanoground.data.box_formats import BoxFormat, Sizes
from nanoground.data.chats import REASONING, image_paths, text_of, text_part
from nanoground.data.images import image_size, load_image
from nanoground.data.rows import Row
from nanoground.errors import UserError
from nanoground.model.chat_template import BREAK, ChatTemplate, Messages, opening
from nanoground.model.families.base import Family, refusing
from nanoground.model.samples import EncodedImage, Prompt, Sample
from nanoground.model.settings import Settings
from nanoground.model.tree import common_prefix
from nanoground.rewards.sampled import Exchange, Sampled

Load = Callable[[str], Image.Image]
ENOUGH_PIXELS = 3_000_000  # for all the tiles of an image
SHRINK, MOST_SHRINKS = 0.9, 30  # images that make a prompt too long lose a tenth of each side, so many times at most


class PromptEncoder:
    def __init__(self, family: Family, settings: Settings, stop_ids: Sequence[int], limit: int):
        self.family, self.settings, self.limit = family, settings, limit
        self.processor = family.processor
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.boxes = BoxFormat(settings.box_format, settings.box_decimals)
        self.image_id: int = getattr(family.config, "image_token_id", -1)

        added = self.tokenizer.added_tokens_decoder
        control = {i: token.content for i, token in added.items() if token.special or i == self.image_id}
        self.template = ChatTemplate(self.processor, control.values(), text_only=family.image_processor is None)
        # Whatever ends an assistant's turn in the template stops a completion, as do the model's own stop tokens.
        ending = self._tokenize(self.template.end_of_turn)
        ends = [*[i for i in ending if i in control][:1], self.tokenizer.eos_token_id, *stop_ids]
        self.stop_ids: list[int] = [i for i in dict.fromkeys(ends) if i is not None]

    def encode_all(self, rows: Sequence[Row], keep_pil: bool = True, load: Load = load_image) -> list[Prompt | str]:
        """For each row its prompt, or the reason why it cannot be run. An image is opened once, by `load`."""
        images: dict[str, EncodedImage] = {}
        results: list[Prompt | str] = []
        for row in rows:
            try:
                images.update({path: self.encode_image(path, load) for path in row.images if path not in images})
                results.append(self.encode(row, [images[path] for path in row.images]))
            except UserError as error:
                results.append(f"{row.where} (id {row.id}): {error}")
        if not keep_pil:
            for image in (image for prompt in results if isinstance(prompt, Prompt) for image in prompt.images):
                image.pil, image.smaller = None, {}
        return results

    def decode(self, sample: Sample) -> str:
        """A completion's text, with its boxes in 0–1. Stray control tokens stay in it, for the rewards to see.

        Where the prompt opened the reasoning, the text begins with that tag.
        """
        ids = sample.ids if sample.truncated else sample.ids[:-1]
        text = sample.prompt.opening + self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        sizes = [image.size for image in sample.prompt.images]
        written = self.tokenizer.decode(sample.ids, skip_special_tokens=True)  # as TRL's rewards get it
        exchange = Exchange(self.as_asked(sample.prompt.row, sizes), written, sample.ids)
        return Sampled(self.boxes.to_unit(text.strip(), sizes), exchange, sample.prompt.thinking)

    def encode_image(self, path: str, load: Load = load_image) -> EncodedImage:
        photo = load(path)
        if self.family.image_processor is None:
            raise UserError("the row has an image, but the model reads only text")
        image = self._preprocess(path, photo)
        if self.family.boxes_in_photo:
            image.size = image_size(path)
        return image

    def _preprocess(self, path: str, image: Image.Image) -> EncodedImage:
        if not self.family.on_tree:
            return EncodedImage(path, image, image.size, {}, [], 0)
        try:
            # Shrink now what the processor would shrink anyway: vLLM then has little to do, and little is held.
            size, photo_size = self.family.target_size(image.size), image.size
            if size and size != image.size and self.family.target_size(size) == size:
                image = self.resize(image, *size)  # with the processor's own resampling
            elif (factor := math.isqrt(math.prod(image.size) // max(ENOUGH_PIXELS, math.prod(size or ())))) > 1:
                image = image.reduce(factor)
                size = self.family.target_size(image.size)
            raw = {"do_rescale": False, "do_normalize": False}  # `Family.pixels` normalises them on the device
            text = [self.processor.image_token]
            output = self.processor(images=[[image]], text=text, add_special_tokens=False, **raw)
        except ValueError as error:
            raise UserError(f"{path}: {error}") from None
        ids = [int(i) for i in output.pop("input_ids")[0]]
        inputs = self.family.unpad({key: np.asarray(value) for key, value in output.items()})
        inputs["pixel_values"] = inputs["pixel_values"].astype(np.uint8, copy=False)
        return EncodedImage(path, image, size or photo_size, inputs, ids, ids.count(self.image_id))

    def _shrunk(self, image: EncodedImage, times: int) -> EncodedImage:
        if times not in image.smaller:
            assert image.pil
            width, height = (math.ceil(side * SHRINK**times) for side in image.pil.size)
            image.smaller[times] = self._preprocess(image.path, image.pil.resize((width, height)))
            if self.family.boxes_in_photo or not self.family.on_tree:
                image.smaller[times].size = image.size
        return image.smaller[times]

    def resize(self, image: Image.Image, width: int, height: int) -> Image.Image:
        own, size = self.family.image_processor, SizeDict(height=height, width=width)
        return to_pil_image(TorchvisionBackend.resize(own, pil_to_tensor(image), size, resample=own.resample))

    def as_asked(self, row: Row, sizes: Sizes) -> Messages:
        """A row's messages as the model reads and writes them, on images of these sizes."""
        native = self.settings.native if self.settings.native_prompt else None
        messages = self.boxes.to_model(native.reword(row) if native else row.messages, sizes)
        for message, given in zip(reversed(messages), reversed(row.messages)):
            if REASONING in given:
                as_answer = {"role": "assistant", "content": [text_part(given[REASONING])]}
                message[REASONING] = text_of(self.boxes.to_model([as_answer], sizes)[0])
        if self.settings.system_prompt and messages[0]["role"] != "system":
            system = {"role": "system", "content": [{"type": "text", "text": self.settings.system_prompt}]}
            messages = [system, *messages]
        return messages

    def encode(self, row: Row, images: list[EncodedImage]) -> Prompt:
        """Where the images make the prompt too long, they are scaled down together until it fits."""
        prompt, times = self._encode(row, images), 0
        length = len(prompt.ids)
        while (excess := len(prompt.ids) - self.limit) > 0:
            if excess >= len(prompt.slots) or times >= MOST_SHRINKS:
                raise UserError(f"its prompt has {length} tokens, over --max_prompt_length {self.limit}")
            times += math.ceil(math.log(1 - excess / len(prompt.slots), SHRINK**2))
            prompt = self._encode(row, [self._shrunk(image, times) for image in images])
        return prompt

    def _encode(self, row: Row, images: list[EncodedImage]) -> Prompt:
        messages = self.as_asked(row, [image.size for image in images])

        # The chat is tokenized stretch by stretch, split where generation would begin: so an answer's tokens are
        # those that the model will be asked to sample.
        prompt = Prompt(row, [], [], images, [])
        done = ""
        for turn, (before, written) in self.template.turns(messages).items():
            if not before.startswith(done):
                raise UserError("the model's chat template rewrites earlier turns; give it rows of one turn")
            self._append(prompt, before[len(done) :])
            ids = self._tokenize(written)
            if images and not self.family.on_tree:
                self._process(prompt, before, len(image_paths(messages[:turn])))
                if turn < len(messages) - 1:  # the processor will read this answer in one piece with its prompt
                    head, whole = (self._tokenize(_spaced(text)) for text in (before, before + written))
                    shared = common_prefix(head, whole)
                    prompt.ids, ids = prompt.ids[: len(prompt.ids) - len(head) + shared], whole[shared:]
            stop = next((i for i, token in enumerate(ids) if token in self.stop_ids), None)
            prompt.answer = ids + self.stop_ids[:1] if stop is None else ids[: stop + 1]
            if turn < len(messages) - 1:
                scored = min(len(ids), len(prompt.answer)) if messages[turn].get("weight", 1) else 0
                prompt.earlier_answers += range(len(prompt.ids), len(prompt.ids) + scored)
                prompt.ids += ids
                prompt.unexpanded_ids += ids
            done = before + written
        prompt.opening = opening(before)
        prompt.thinking = self.template.thinks or bool(prompt.opening)

        prompt.slots = [i for i, token in enumerate(prompt.ids) if token == self.image_id]
        if self.family.on_tree and prompt.unexpanded_ids.count(self.image_id) != len(images):
            raise UserError(f"the chat template did not place the row's {len(images)} images")
        if problem := self.family.check_image_tokens(prompt):
            raise UserError(problem)
        return prompt

    def _append(self, prompt: Prompt, text: str) -> None:
        """Add `text` to the prompt, with each image placeholder expanded."""
        ids = self._tokenize(text)
        images = iter(prompt.images[prompt.unexpanded_ids.count(self.image_id) :])
        for token in ids:
            image = next(images, None) if token == self.image_id else None
            prompt.ids += image.ids if image else [token]
        prompt.unexpanded_ids += ids

    def _process(self, prompt: Prompt, text: str, num_images: int) -> None:
        """Make `text` the prompt of an unknown model, whose processor alone knows how it expands the placeholders."""
        placeholder = getattr(self.processor, "image_token", None)
        if placeholder and text.count(str(placeholder)) != num_images:
            raise UserError(f"the chat template did not place the row's {num_images} images")
        pils = [image.pil for image in prompt.images[:num_images]]
        with refusing("the model's processor fails on it"):
            output = self.processor(
                images=[pils] if pils else None, text=[_spaced(text)], add_special_tokens=False, return_tensors="pt"
            )
            prompt.ids = output.pop("input_ids")[0].tolist()
            prompt.inputs = {key: np.asarray(value) for key, value in output.items() if key != "attention_mask"}

    def _tokenize(self, text: str) -> list[int]:
        return [i for piece in text.split(BREAK) for i in self.tokenizer.encode(piece, add_special_tokens=False)]


def _spaced(text: str) -> str:
    """For a processor, which tokenizes a text in one piece: control tokens are broken by a space of no width."""
    return text.replace(BREAK, "\u200b")
