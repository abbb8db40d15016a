"""Checks a row's `messages`, and brings any of their usual spellings into one form."""

import json
import re
from typing import Any

from nanoground.data.targets import check_target
from nanoground.errors import UserError
from nanoground.reading import check_unicode, excerpt, parse_json

MAX_ROW_CHARS = 1_000_000
HOW_TO_GIVE_IMAGES = 'An image is a part of a message\'s content: {"type": "image", "image": PATH}'
IMAGE_TAG = re.compile(r"<image(?: ?(\d+))?>")
REASONING = "reasoning_content"  # the key under which an assistant's message holds its reasoning
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}


def text_part(text: str) -> dict:
    return {"type": "text", "text": text}


def image_part(path: str) -> dict:
    return {"type": "image", "image": path}


def image_paths(messages: list[dict]) -> list[str]:
    """Returns the path of every image in the messages, in order."""
    return [part["image"] for message in messages for part in message["content"] if part["type"] == "image"]


def text_of(message: dict) -> str:
    """Returns the text parts of a message, joined."""
    return "".join(part["text"] for part in message["content"] if part["type"] == "text")


def role_named(name: Any) -> str:
    """Returns "system", "user" or "assistant" for any usual name of that role, such as "human" or "gpt"."""
    role = _ROLES.get(str(name).strip().lower())
    if role is None:
        raise UserError(f"the role {excerpt(name)} is not system, user or assistant")
    return role


def normalise_chat(messages: Any) -> list[dict]:
    """Checks a chat, given as a list or as JSON, and returns it with each `content` a list of text and image parts.

    Roles get their standard names. An assistant's message becomes one text part, checked by `check_target`.
    """
    if isinstance(messages, str):
        messages = parse_json(messages, "messages")
    if not isinstance(messages, list) or not messages:
        raise UserError(f"messages must be a list of chat messages, not {excerpt(messages)}")
    chat = [_normalise_message(message) for message in messages]
    _check_ending(chat)

    num_chars = 0
    num_images = 0
    for message in chat:
        images = image_paths([message])
        text = text_of(message)
        reasoning = message.get(REASONING, "")
        num_chars += len(text) + len(reasoning) + sum(map(len, images))
        num_images += len(images)
        if num_chars > MAX_ROW_CHARS:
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


def _check_ending(chat: list[dict]) -> None:
    """Refuses a chat that does not end with a user's question and an answer to learn."""
    if chat[-1]["role"] != "assistant":
        raise UserError("the last message must be the assistant's answer")
    if "weight" in chat[-1]:  # a normalised message has this key only where it is 0
        raise UserError('the last message is the answer to learn, so its "weight" cannot be 0')
    if len(chat) < 2 or chat[-2]["role"] != "user":
        raise UserError("the answer must follow a user's message")


def _normalise_message(message: Any) -> dict:
    """Returns a message as its role and a list of parts, with its reasoning and a weight of 0 if it has them."""
    if not isinstance(message, dict) or message.get("content") is None or "role" not in message:
        raise UserError(f'a message is {{"role": …, "content": …}}, not {excerpt(message)}')
    role = role_named(message["role"])
    _refuse_stray_images(message, "a message")
    content = message["content"]
    parts = content if isinstance(content, list) else [content]
    if role == "assistant" and all(map(_is_box_object, parts)):  # the boxes were given as JSON, and not as its text
        parts = [json.dumps(parts, ensure_ascii=False, default=str)]

    weight = message.get("weight")
    if weight not in (None, 0, 1):
        raise UserError(f'a message\'s "weight" is 0 (context only) or 1, not {excerpt(weight)}')
    reasoning = (message.get(REASONING) or "") if role == "assistant" else ""
    if not isinstance(reasoning, str):
        raise UserError(f'"{REASONING}" must be text, not {excerpt(reasoning)}')

    normalised: dict = {"role": role, "content": [_normalise_part(part) for part in parts]}
    if weight == 0:
        normalised["weight"] = 0
    if reasoning.strip():
        normalised[REASONING] = reasoning
    return normalised


def _is_box_object(part: Any) -> bool:
    return isinstance(part, dict) and ("bbox" in part or "bbox_2d" in part)


def _refuse_stray_images(entry: dict, what: str) -> None:
    """Refuses a message or a text part, which the error calls `what`, that holds images under a key of its own."""
    for key in ("image", "images", "image_url"):
        if entry.get(key):
            raise UserError(f'{what} has the key "{key}", whose images would be lost. {HOW_TO_GIVE_IMAGES}')


def _normalise_part(part: Any) -> dict:
    """Returns one piece of a message's content as a text part, or as an image part with a local path."""
    if not isinstance(part, dict):
        part = text_part(part)
    default_kind = "image" if part.get("image") else "text"
    kind = str(part.get("type") or default_kind).strip().lower()
    if kind == "text" and type(part.get("text")) in (str, int, float):
        _refuse_stray_images(part, "a text part")
        return text_part(str(part["text"]))
    if kind in ("image", "image_url"):
        path = part.get("image") or part.get("image_url") or part.get("path") or part.get("url")
        if isinstance(path, dict):
            path = path.get("url") or path.get("path")
        if not isinstance(path, str) or "\0" in path or path.startswith(("http://", "https://", "data:")):
            raise UserError(f"an {kind} part must give the path of a local file, not {excerpt(path)}")
        return image_part(path)
    raise UserError(f'a part is {{"type": "text", "text": …}} or {{"type": "image", "image": …}}, not {excerpt(part)}')
