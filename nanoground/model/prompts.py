"""Turns rows into the tokens and pixels that a model reads, and sampled tokens back into text."""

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
from nanoground.model.chat_template import BREAK, ChatTemplate, Messages, Turn, opening
from nanoground.model.families.base import Family, Size, refusing
from nanoground.model.samples import EncodedImage, Prompt, Sample
from nanoground.model.settings import Settings
from nanoground.model.tree import common_prefix
from nanoground.rewards.sampled import Exchange, Sampled

Load = Callable[[str], Image.Image]  # reads a photo from its path
ENOUGH_PIXELS = 3_000_000  # for all the tiles of an image
SHRINK = 0.9  # images that make a prompt too long are scaled down by this factor, several times if need be
MOST_SHRINKS = 30


class PromptEncoder:
    """Encodes rows as prompts for one model, worded as its `settings` say, and decodes its completions.

    `stop_ids` are the model's own stop tokens. `limit` is the most tokens that a prompt may have.
    """

    def __init__(self, family: Family, settings: Settings, stop_ids: Sequence[int], limit: int):
        self.family = family
        self.settings = settings
        self.limit = limit
        self.processor = family.processor
        self.tokenizer = family.tokenizer
        self.boxes = BoxFormat(settings.box_format, settings.box_decimals)
        self.image_id: int = getattr(family.config, "image_token_id", -1)

        control_tokens = {
            token_id: token.content
            for token_id, token in self.tokenizer.added_tokens_decoder.items()
            if token.special or token_id == self.image_id
        }
        self.template = ChatTemplate(self.processor, control_tokens.values(), text_only=family.image_processor is None)

        # The token that ends an assistant's turn in the template stops a completion, as do the model's own stop tokens.
        end_of_turn = [token_id for token_id in self._tokenize(self.template.end_of_turn) if token_id in control_tokens]
        candidates = [*end_of_turn[:1], self.tokenizer.eos_token_id, *stop_ids]
        self.stop_ids: list[int] = [token_id for token_id in dict.fromkeys(candidates) if token_id is not None]

    def encode_all(self, rows: Sequence[Row], keep_pil: bool = True, load: Load = load_image) -> list[Prompt | str]:
        """Returns for each row its prompt, or else a message that says why the row cannot be run.

        `load` reads each photo once, however many rows show it. Without `keep_pil` the prompts do not hold the pictures
        that vLLM would be sent, and so take less memory.
        """
        images: dict[str, EncodedImage] = {}
        results: list[Prompt | str] = []
        for row in rows:
            try:
                images.update({path: self.encode_image(path, load) for path in row.images if path not in images})
                results.append(self.encode(row, [images[path] for path in row.images]))
            except UserError as error:
                results.append(f"{row.where} (id {row.id}): {error}")
        if not keep_pil:
            prompts = [result for result in results if isinstance(result, Prompt)]
            for prompt in prompts:
                for image in prompt.images:
                    image.pil = None
                    image.smaller = {}
        return results

    def decode(self, sample: Sample) -> str:
        """Returns a completion's text as the rewards read it: without its stop token, and with its boxes in 0–1.

        Stray control tokens stay in it, for the rewards to see. If the prompt ends in `<think>`, that tag is put
        before the text.
        """
        prompt = sample.prompt
        ids = sample.ids if sample.truncated else sample.ids[:-1]
        text = prompt.opening + self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        sizes = [image.size for image in prompt.images]
        as_trl_decodes = self.tokenizer.decode(sample.ids, skip_special_tokens=True)  # for rewards written for TRL
        exchange = Exchange(self.as_asked(prompt.row, sizes), as_trl_decodes, sample.ids)
        return Sampled(self.boxes.to_unit(text.strip(), sizes), exchange, prompt.thinking)

    # ---- Images

    def encode_image(self, path: str, load: Load = load_image) -> EncodedImage:
        """Reads a photo with `load`, and returns it resized and cut into patches for the model."""
        photo = load(path)
        if self.family.image_processor is None:
            raise UserError("the row has an image, but the model reads only text")
        image = self._preprocess(path, photo)
        if self.family.boxes_in_photo:
            image.size = image_size(path)
        return image

    def _preprocess(self, path: str, photo: Image.Image) -> EncodedImage:
        """Runs the model's processor on one image, and leaves its pixels as uint8, not yet normalised.

        A model of no known family gets the image back unprocessed, since its processor needs the prompt's text too.
        """
        if not self.family.on_tree:
            return EncodedImage(path, photo, photo.size, {}, [], 0)
        try:
            picture, target_size = self._presize(photo)
            output = self.processor(
                images=[[picture]],
                text=[self.processor.image_token],
                add_special_tokens=False,
                do_rescale=False,  # the pixels stay bytes, until `Family.pixels` normalises them on the device
                do_normalize=False,
            )
        except ValueError as error:
            raise UserError(f"{path}: {error}") from None
        ids = [int(token_id) for token_id in output.pop("input_ids")[0]]
        inputs = self.family.unpad({name: np.asarray(value) for name, value in output.items()})
        inputs["pixel_values"] = inputs["pixel_values"].astype(np.uint8, copy=False)
        return EncodedImage(path, picture, target_size or photo.size, inputs, ids, ids.count(self.image_id))

    def _presize(self, photo: Image.Image) -> tuple[Image.Image, Size | None]:
        """Resizes a photo ahead of the processor, so that little memory is held and vLLM has little to do.

        Returns the picture, and the size at which the model will see it; that is None if the processor tiles it.
        """
        target_size = self.family.target_size(photo.size)
        # It can go straight to its target size only if the processor would then leave it at that size.
        if target_size and target_size != photo.size and self.family.target_size(target_size) == target_size:
            return self.resize(photo, *target_size), target_size

        pixels_needed = max(ENOUGH_PIXELS, math.prod(target_size)) if target_size else ENOUGH_PIXELS
        factor = math.isqrt(math.prod(photo.size) // pixels_needed)
        if factor > 1:
            reduced = photo.reduce(factor)
            return reduced, self.family.target_size(reduced.size)
        return photo, target_size

    def resize(self, image: Image.Image, width: int, height: int) -> Image.Image:
        """Returns a picture at another size, resampled exactly as the model's processor would do it."""
        processor = self.family.image_processor
        size = SizeDict(height=height, width=width)
        resized = TorchvisionBackend.resize(processor, pil_to_tensor(image), size, resample=processor.resample)
        return to_pil_image(resized)

    def _shrunk(self, image: EncodedImage, times: int) -> EncodedImage:
        """Returns an image encoded anew, with its sides scaled by SHRINK ** `times`. The result is cached on it."""
        if times not in image.smaller:
            assert image.pil
            width, height = (math.ceil(side * SHRINK**times) for side in image.pil.size)
            smaller = self._preprocess(image.path, image.pil.resize((width, height)))
            if self.family.boxes_in_photo or not self.family.on_tree:  # boxes in pixels still refer to the photo
                smaller.size = image.size
            image.smaller[times] = smaller
        return image.smaller[times]

    # ---- Text

    def as_asked(self, row: Row, sizes: Sizes) -> Messages:
        """Returns a row's messages in the model's own wording and box format, with its system prompt.

        `sizes` are those of the row's images, which boxes in pixels need.
        """
        native = self.settings.native if self.settings.native_prompt else None
        messages = self.boxes.to_model(native.reword(row) if native else row.messages, sizes)
        # A native prompt may have put a system message first, so the two lists are matched from their ends.
        for message, original in zip(reversed(messages), reversed(row.messages)):
            if REASONING in original:  # its boxes are converted like an answer's
                as_answer = {"role": "assistant", "content": [text_part(original[REASONING])]}
                message[REASONING] = text_of(self.boxes.to_model([as_answer], sizes)[0])
        if self.settings.system_prompt and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": [text_part(self.settings.system_prompt)]}, *messages]
        return messages

    def encode(self, row: Row, images: list[EncodedImage]) -> Prompt:
        """Returns a row's prompt, given its encoded images.

        If the prompt is too long, its images are scaled down together until it fits. If it cannot, this raises a
        UserError.
        """
        prompt = self._encode(row, images)
        full_length = len(prompt.ids)
        shrinks = 0
        while len(prompt.ids) > self.limit:
            excess = len(prompt.ids) - self.limit
            image_tokens = len(prompt.slots)
            if excess >= image_tokens or shrinks >= MOST_SHRINKS:
                raise UserError(f"its prompt has {full_length} tokens, over --max_prompt_length {self.limit}")
            # Each shrink leaves SHRINK² of an image's area, and so of its tokens.
            share_to_keep = 1 - excess / image_tokens
            shrinks += math.ceil(math.log(share_to_keep, SHRINK**2))
            prompt = self._encode(row, [self._shrunk(image, shrinks) for image in images])
        return prompt

    def _encode(self, row: Row, images: list[EncodedImage]) -> Prompt:
        """Returns a row's prompt with these images, whatever its length. The last answer's tokens go in its `answer`.

        Each answer is tokenized apart from the text before it, so its tokens are those that the model would sample.
        """
        messages = self.as_asked(row, [image.size for image in images])
        prompt = Prompt(row, ids=[], unexpanded_ids=[], images=images, slots=[])
        text_so_far = ""
        for index, turn in self.template.turns(messages).items():
            if not turn.before.startswith(text_so_far):
                raise UserError("the model's chat template rewrites earlier turns; give it rows of one turn")
            is_earlier_turn = index < len(messages) - 1
            self._append(prompt, turn.before[len(text_so_far) :])
            answer_ids = self._tokenize(turn.written)
            if images and not self.family.on_tree:
                self._encode_with_processor(prompt, turn.before, len(image_paths(messages[:index])))
                if is_earlier_turn:
                    answer_ids = self._retokenize_with_prompt(prompt, turn)
            prompt.answer = self._ending_in_stop(answer_ids)

            if is_earlier_turn:  # its answer becomes part of the next turn's prompt
                if messages[index].get("weight", 1):
                    length = min(len(answer_ids), len(prompt.answer))  # up to its stop token, if it has one
                    prompt.earlier_answers += range(len(prompt.ids), len(prompt.ids) + length)
                prompt.ids += answer_ids
                prompt.unexpanded_ids += answer_ids
            text_so_far = turn.before + turn.written

        prompt.opening = opening(turn.before)
        prompt.thinking = self.template.thinks or bool(prompt.opening)
        prompt.slots = [position for position, token in enumerate(prompt.ids) if token == self.image_id]
        if self.family.on_tree and prompt.unexpanded_ids.count(self.image_id) != len(images):
            raise UserError(f"the chat template did not place the row's {len(images)} images")
        if problem := self.family.check_image_tokens(prompt):
            raise UserError(problem)
        return prompt

    def _ending_in_stop(self, ids: list[int]) -> list[int]:
        """Returns an answer's tokens up to and including its first stop token. If it has none, one is added."""
        for position, token in enumerate(ids):
            if token in self.stop_ids:
                return ids[: position + 1]
        return ids + self.stop_ids[:1]

    def _append(self, prompt: Prompt, text: str) -> None:
        """Adds the tokens of `text` to a prompt, and expands each image placeholder into that image's tokens."""
        ids = self._tokenize(text)
        images_placed = prompt.unexpanded_ids.count(self.image_id)
        remaining_images = iter(prompt.images[images_placed:])
        for token in ids:
            image = next(remaining_images, None) if token == self.image_id else None
            prompt.ids += image.ids if image else [token]
        prompt.unexpanded_ids += ids

    def _encode_with_processor(self, prompt: Prompt, text: str, num_images: int) -> None:
        """Replaces a prompt's ids and inputs by the processor's output for `text` and the first `num_images` images.

        This is for a model of no known family, whose processor alone knows how it expands the placeholders.
        """
        placeholder = getattr(self.processor, "image_token", None)
        if placeholder and text.count(str(placeholder)) != num_images:
            raise UserError(f"the chat template did not place the row's {num_images} images")
        pictures = [image.pil for image in prompt.images[:num_images]]
        with refusing("the model's processor fails on it"):
            output = self.processor(
                images=[pictures] if pictures else None,
                text=[_for_processor(text)],
                add_special_tokens=False,
                return_tensors="pt",
            )
            prompt.ids = output.pop("input_ids")[0].tolist()
            prompt.inputs = {name: np.asarray(value) for name, value in output.items() if name != "attention_mask"}

    def _retokenize_with_prompt(self, prompt: Prompt, turn: Turn) -> list[int]:
        """Returns an earlier answer's tokens as they are when it is tokenized in one piece with the text before it.

        An unknown model's processor will read it so at the next turn. The prompt's last tokens may then merge with the
        answer's first, and those that do are taken off the prompt.
        """
        before_ids = self._tokenize(_for_processor(turn.before))
        whole_ids = self._tokenize(_for_processor(turn.before + turn.written))
        shared = common_prefix(before_ids, whole_ids)
        merged = len(before_ids) - shared
        prompt.ids = prompt.ids[: len(prompt.ids) - merged]
        return whole_ids[shared:]

    def _tokenize(self, text: str) -> list[int]:
        """Returns a text's tokens. It is tokenized in pieces between BREAK marks, so no escaped control token forms."""
        ids = []
        for piece in text.split(BREAK):
            ids += self.tokenizer.encode(piece, add_special_tokens=False)
        return ids


def _for_processor(text: str) -> str:
    """Returns the text with each BREAK mark replaced by a zero-width space.

    A processor tokenizes its text in one piece. The space keeps an escaped control token from being read as that token.
    """
    return text.replace(BREAK, "\u200b")
