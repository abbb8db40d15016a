"""A row's `messages`, from any of the usual spellings into one."""

import json
import re
from typing import Any

from nanoground.data.targets import check_target
from nanoground.errors import UserError
from nanoground.reading import check_unicode, excerpt, parse_json

MAX_ROW_CHARS = 1_000_000
HOW_TO_GIVE_IMAGES = 'An image is a part of a message\'s content: {"type": "image", "image": PATH}'
IMAGE_TAG = re.compile(r"<image(?: ?(\d+))?>")
REASONING = "reasoning_content"  # of an assistant's message, beside its content
_ROLES = {"system": "system", "user": "user", "assistant": "assistant"}
_ROLES |= {"developer": "system", "human": "user", "gpt": "assistant"}


def text_part(text: str) -> dict:
    return {"type": "text", "text": text}


def image_part(path: str) -> dict:
    return {"type": "image", "image": path}


def image_paths(messages: list[dict]) -> list[str]:
    return [part["image"] for message in messages for part in message["content"] if part["type"] == "image"]


def text_of(message: dict) -> str:
    return "".join(part["text"] for part in message["content"] if part["type"] == "text")


def role_named(name: Any) -> str:
    if (role := _ROLES.get(str(name).strip().lower())) is None:
        raise UserError(f"the role {excerpt(name)} is not system, user or assistant")
    return role


def normalise_chat(messages: Any) -> list[dict]:
    """Check a chat, and return it with every `content` as a list of text and image parts."""
    if isinstance(messages, str):
        messages = parse_json(messages, "messages")
    if not isinstance(messages, list) or not messages:
        raise UserError(f"messages must be a list of chat messages, not {excerpt(messages)}")
    chat = [_message(message) for message in messages]
    if chat[-1]["role"] != "assistant":
        raise UserError("the last message must be the assistant's answer")
    if "weight" in chat[-1]:
        raise UserError('the last message is the answer to learn, so its "weight" cannot be 0')
    if len(chat) < 2 or chat[-2]["role"] != "user":
        raise UserError("the answer must follow a user's message")

    size = num_images = 0
    for message in chat:
        images = image_paths([message])
        text, reasoning = text_of(message), message.get(REASONING, "")
        size += len(text) + len(reasoning) + sum(map(len, images))
        num_images += len(images)
        if size > MAX_ROW_CHARS:
            raise UserError(f"over the limit of {MAX_ROW_CHARS:,} characters a row")
        check_unicode(text + reasoning)
        if message["role"] != "system" and not images and not text.strip():
            raise UserError(f"the {message['role']}'s message is empty")
        if message["role"] == "assistant":
            if images:
                raise UserError("the assistant's message holds an image; only text can be learnt")
            message["content"] = [text_part(check_target(text, num_images))]
    if not num_images and any(message["role"] == "user" and IMAGE_TAG.search(text_of(message)) for message in chat):
        raise UserError(f"the question holds <image>, but the row has no image. {HOW_TO_GIVE_IMAGES}")
    return chat


def _message(message: Any) -> dict:
    if not isinstance(message, dict) or message.get("content") is None or "role" not in message:
        raise UserError(f'a message is {{"role": …, "content": …}}, not {excerpt(message)}')
    role, content = role_named(message["role"]), message["content"]
    _refuse_images_beside(message, "a message")
    parts = content if isinstance(content, list) else [content]
    if role == "assistant" and all(isinstance(part, dict) and {"bbox", "bbox_2d"} & part.keys() for part in parts):
        parts = [json.dumps(parts, ensure_ascii=False, default=str)]  # the target as JSON itself, not as its text
    weight = message.get("weight")
    if weight not in (None, 0, 1):
        raise UserError(f'a message\'s "weight" is 0 (context only) or 1, not {excerpt(weight)}')
    reasoning = (message.get(REASONING) or "") if role == "assistant" else ""
    if not isinstance(reasoning, str):
        raise UserError(f'"{REASONING}" must be text, not {excerpt(reasoning)}')
    extras: dict = {"weight": 0} if weight == 0 else {}
    if reasoning.strip():
        extras[REASONING] = reasoning
    return {"role": role, "content": [_part(part) for part in parts]} | extras


def _refuse_images_beside(entry: dict, what: str) -> None:
    for key in ("image", "images", "image_url"):
        if entry.get(key):
            raise UserError(f'{what} has the key "{key}", whose images would be lost. {HOW_TO_GIVE_IMAGES}')


def _part(part: Any) -> dict:
    if not isinstance(part, dict):
        part = text_part(part)
    kind = str(part.get("type") or ("image" if part.get("image") else "text")).strip().lower()
    if kind == "text" and type(part.get("text")) in (str, int, float):
        _refuse_images_beside(part, "a text part")
        return text_part(str(part["text"]))
    if kind in ("image", "image_url"):
        path = part.get("image") or part.get("image_url") or part.get("path") or part.get("url")
        path = path.get("url") or path.get("path") if isinstance(path, dict) else path
        if not isinstance(path, str) or "\0" in path or path.startswith(("http://", "https://", "data:")):
            raise UserError(f"an {kind} part must give the path of a local file, not {excerpt(path)}")
        return image_part(path)
    raise UserError(f'a part is {{"type": "text", "text": …}} or {{"type": "image", "image": …}}, not {excerpt(part)}')
