"""Words a row and resizes its photos for a server: as --model was trained, or for a model that we know nothing of."""

import math
from dataclasses import replace
from typing import NamedTuple

from PIL import Image

from nanoground.data.box_formats import BoxFormat, Sizes, qwen_size
from nanoground.data.chats import text_of, text_part
from nanoground.data.images import data_url
from nanoground.data.phrasings import format_hint
from nanoground.data.rows import Row
from nanoground.evaluation.chat_client import request_messages
from nanoground.evaluation.grading import wants_boxes
from nanoground.evaluation.parts import PhotoReader
from nanoground.evaluation.predictor import inference_settings
from nanoground.evaluation.tiles import Window
from nanoground.model.samples import Prompt
from nanoground.model.settings import Settings
from nanoground.parser import Args
from nanoground.rewards.text import Tags

# Without --model, a photo is scaled down to this many squares of this side. Most models make a token of each.
IMAGE_TOKENS = 1024
TOKEN_SIDE = 32


class Request(NamedTuple):
    """One prompt, ready to be sent."""

    row: Row
    messages: list[dict]  # as the API takes them
    sizes: Sizes  # of the images, as the model sees them
    prompt: Prompt | None  # the tokens that training would make of it, if there is a --model


class KnownModel:
    """Makes requests as --model expects them. It reads that model's settings and processor, and not its weights."""

    def __init__(self, args: Args):
        from nanoground.model.loading import ModelSource  # these import torch, which `UnknownModel` does not need
        from nanoground.model.prompts import PromptEncoder

        self.family = ModelSource(args.model, args.seed).family
        self.settings = inference_settings(args, self.family.native_prompt())
        self.family.configure(self.settings.image_splitting, args.min_image_tokens, args.max_image_tokens)
        self.encoder = PromptEncoder(self.family, self.settings, [], args.max_prompt_length)
        self.may_think = self.encoder.template.thinks

    def prompt_of(self, row: Row) -> str:
        """Returns a row's last question as it is sent."""
        return self.settings.prompt_text(row)

    def request(self, row: Row, photos: PhotoReader, tile: Window | None) -> Request:
        """Returns a row's request, with its photos at the size of training: a server resizes by rules of its own."""
        prompt = self.encoder.encode(row, [photos.encode(self.encoder, path, tile) for path in row.images])
        urls = []
        for image in prompt.images:
            assert image.pil
            size = self.family.target_size(image.pil.size)
            urls.append(data_url(self.encoder.resize(image.pil, *size) if size else image.pil))
        sizes = [image.size for image in prompt.images]
        return Request(row, request_messages(self.encoder.as_asked(row, sizes), urls), sizes, prompt)


class UnknownModel:
    """Makes requests for anyone's model: a photo of a bounded size, and a question that describes the box format."""

    may_think = True

    def __init__(self, args: Args):
        self.settings = Settings(
            box_format=args.box_format or ("bbox" if args.box_decimals else "bbox_2d"),
            box_decimals=args.box_decimals or Settings.box_decimals,
            system_prompt=args.system_prompt or "",
            tile_size=args.tile_size or 0,
        )
        self.boxes = BoxFormat(self.settings.box_format, self.settings.box_decimals)
        self.image_tokens: int = args.max_image_tokens or IMAGE_TOKENS
        self.tags = Tags.of(args)

    def prompt_of(self, row: Row) -> str:
        """Returns a row's last question as it is sent."""
        return self.settings.prompt_text(self._with_format_hint(row))

    def request(self, row: Row, photos: PhotoReader, tile: Window | None) -> Request:
        """Returns the request for a row's photos, or for one tile of its photo."""
        images = [self._scaled_down(photos.read(path, tile)) for path in row.images]
        sizes = [image.size for image in images]
        messages = self.boxes.to_model(self._with_format_hint(row).messages, sizes)
        if self.settings.system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": [text_part(self.settings.system_prompt)]})
        return Request(row, request_messages(messages, [data_url(image) for image in images]), sizes, None)

    def _scaled_down(self, photo: Image.Image) -> Image.Image:
        """Scales a photo down to the limit on image tokens. For boxes in pixels, it is resized as Qwen2.5-VL would."""
        if self.boxes.name == "pixels":  # Qwen2.5-VL's format. At any other size, its pixels would not be ours
            return photo.resize(qwen_size(*photo.size, max_tokens=self.image_tokens))
        scale = min(1.0, math.sqrt(self.image_tokens * TOKEN_SIDE**2 / (photo.width * photo.height)))
        return photo.resize((max(1, int(scale * photo.width)), max(1, int(scale * photo.height))))

    def _with_format_hint(self, row: Row) -> Row:
        """Puts our format hint before a row's last question, if the row wants boxes and no turn mentions "bbox"."""
        if not wants_boxes(row, self.tags) or any("bbox" in text_of(turn) for turn in row.prompt):
            return row
        *history, question, answer = row.messages
        content = list(question["content"])
        first_text = next((place for place, part in enumerate(content) if part["type"] == "text"), len(content))
        content.insert(first_text, text_part(format_hint(0, several_images=len(row.images) > 1) + "\n"))
        return replace(row, messages=[*history, question | {"content": content}, answer])
