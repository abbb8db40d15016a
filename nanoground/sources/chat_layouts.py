"""The chat in another trainer's record, whatever columns and keys hold it. What is read is taken out of the record."""

import json
import re
from collections.abc import Callable
from typing import Any

from nanoground.data.chats import REASONING, role_named, text_part
from nanoground.data.layouts import ANSWER_COLUMNS, CHAT_COLUMNS, QUESTION_COLUMNS
from nanoground.errors import UserError
from nanoground.reading import excerpt, parse_json
from nanoground.sources.tables import parsed

_TEXT_KINDS = (None, "text", "input_text", "output_text")
_IMAGE_KEYS = ("image", "image_url", "path", "url")
_IMAGE_TAG = re.compile(r"\s*<image>\s*")
_PATH_TAG = re.compile(r"\s*<img>([^<>]+)</img>\s*")  # Qwen-VL's
_UNSUPPORTED = ("video", "videos", "audio", "audios", "tools", "tool_calls", "function_call")

Lost = Callable[[str], None]  # told each key that rows have no place for


def take_chat(record: dict, lost: Lost) -> list[dict]:
    """Messages of text and image parts. An image part holds what the record does, or None for a placeholder."""
    _refuse_unsupported(record)
    if record.get("suffix") == "" and str(record.get("prefix")).startswith("detect "):  # PaliGemma's "not there"
        record["suffix"] = "[]"
    system = _take(record, "system")
    if (chat := _take(record, *CHAT_COLUMNS)) is not None:
        chat = parse_json(chat, "messages") if isinstance(chat, str) else chat
        if isinstance(chat, dict) and all(isinstance(cell, list) for cell in chat.values()):  # a list for each key
            chat = [dict(zip(chat, cells)) for cells in zip(*chat.values())]
        if not _is_chat(chat):
            raise UserError(f'a chat is a list of {{"role", "content"}} or {{"from", "value"}}, not {excerpt(chat)}')
    else:
        chat = _history(record) + _question(record)
    messages = [_message(message, lost) for message in chat]

    if messages[-1]["role"] != "assistant":
        if (answer := _take(record, *ANSWER_COLUMNS)) is None:
            raise UserError(f"there is no answer: neither a last assistant's message nor {', '.join(ANSWER_COLUMNS)}")
        messages += [_message(message, lost) for message in _as_chat(answer, "assistant")]
    if system is not None and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": system}, lost))
    elif system is not None:
        record["system"] = system
    return messages


def place_images(messages: list[dict], images: list[str]) -> None:
    """Put the images of the record's column where the chat has placeholders, or else before the first question."""
    questions = [message for message in messages if message["role"] == "user"]
    if not questions:
        raise UserError("the chat has no user's message")
    parts = [part for message in messages for part in message["content"] if part["type"] == "image"]
    tags = sum(len(_IMAGE_TAG.findall(part.get("text", ""))) for one in questions for part in one["content"])
    if parts and tags > len(parts):
        raise UserError(f"the chat has <image> {tags} times, but {len(parts)} image part(s)")
    for message in questions:  # beside image parts, the tags only repeat them
        message["content"] = [new for part in message["content"] for new in _without_tags(part, as_slots=not parts)]

    slots = [part for one in messages for part in one["content"] if part["type"] == "image" and part["image"] is None]
    if not slots and not parts:
        questions[0]["content"][:0] = [{"type": "image", "image": path} for path in images]
    elif not slots and set(images) <= {part["image"] for part in parts}:
        return
    else:
        numbers = [slot.pop("index", position) for position, slot in enumerate(slots)]
        if set(numbers) != set(range(len(images))):
            raise UserError(
                f"the chat has <image> or an empty image part for {len(slots)} image(s), but the row has "
                f"{len(images)} beside it; --image_column names the columns that hold them"
            )
        for slot, number in zip(slots, numbers):
            slot["image"] = images[number]


def _without_tags(part: dict, as_slots: bool) -> list[dict]:
    if part["type"] != "text" or len(pieces := _IMAGE_TAG.split(part["text"])) == 1:
        return [part]
    if not as_slots:
        pieces = [" ".join(filter(None, pieces))]
    parts = [new for piece in pieces for new in ({"type": "image", "image": None}, text_part(piece))]
    return [part for part in parts[1:] if part.get("text") != ""]


def _take(record: dict, *names: str) -> Any:
    """The first of these keys that holds anything. In parquet, every row has the keys of all the others."""
    name = next((name for name in names if record.get(name) not in (None, "")), None)
    return None if name is None else record.pop(name)


def _refuse_unsupported(entry: dict) -> None:
    for key in _UNSUPPORTED:
        if parsed(entry.get(key)):
            raise UserError(f'it has "{key}", and rows hold only text and images')


def _is_chat(value: Any) -> bool:
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(isinstance(one, dict) and (one.get("role") or one.get("from")) for one in value)


def _as_chat(cell: Any, role: str) -> list[dict]:
    return chat if _is_chat(chat := parsed(cell)) else [{"role": role, "content": cell}]


def _question(record: dict) -> list[dict]:
    columns = list(record)
    more = _take(record, "input") if record.get("instruction") is not None else None  # Alpaca's question has two parts
    question = _take(record, *QUESTION_COLUMNS)
    if more is not None:
        question = f"{question}\n{more}" if question else more
    if question is None:
        known = ", ".join((*CHAT_COLUMNS, *QUESTION_COLUMNS))
        raise UserError(f"none of the columns {known} holds anything; there are {excerpt(columns)}")
    return _as_chat(question, "user")


def _history(record: dict) -> list[dict]:
    pairs = parsed(_take(record, "history")) or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError(f'"history" is a list of [question, answer], not {excerpt(pairs)}')
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(("user", "assistant"), pair)]


def _message(given: dict, lost: Lost) -> dict:
    given = {key: value for key, value in given.items() if value not in (None, "")}
    _refuse_unsupported(given)
    role, content = role_named(_take(given, "role", "from")), _take(given, "content", "value")
    items = [] if content is None else content if isinstance(content, list) else [content]
    if role == "assistant" and isinstance(content, list | dict) and not _are_parts(items):
        items = [json.dumps(content, ensure_ascii=False, default=str)]
    beside = _take(given, "images", "image", "image_url") or []
    parts = [{"type": "image", "image": image} for image in (beside if isinstance(beside, list) else [beside])]
    message: dict = {"role": role, "content": parts + [part for item in items for part in _parts(item, role, lost)]}

    extras = {"weight": _take(given, "weight", "loss"), REASONING: _take(given, REASONING, "reasoning", "thinking")}
    for key in given:
        lost(key)
    return message | extras if role == "assistant" else message


def _are_parts(items: list) -> bool:
    """Or else an answer is JSON itself, and not its text."""

    def is_part(item: Any) -> bool:
        if not isinstance(item, dict):
            return isinstance(item, str) and len(items) == 1
        return bool(item.get("type") or item.get("text")) and not (item.get("bbox") or item.get("bbox_2d"))

    return bool(items) and all(map(is_part, items))


def _parts(item: Any, role: str, lost: Lost) -> list[dict]:
    given = {key: one for key, one in item.items() if one is not None} if isinstance(item, dict) else {"text": item}
    _refuse_unsupported(given)
    kind, text, image = given.pop("type", None), given.pop("text", ""), _take(given, *_IMAGE_KEYS)
    is_image = image is not None or kind in ("image", "image_url", "input_image")
    if not (is_image or kind in _TEXT_KINDS) or isinstance(text, list | dict | bytes):
        raise UserError(f"a part is text or an image, not {excerpt(item)}")
    index = given.pop("index", None)
    for key in given:
        lost(key)

    parts: list[dict] = [{"type": "image", "image": image}] if is_image else []
    if is_image and image is None and type(index) is int:
        parts[0]["index"] = index
    pieces = _PATH_TAG.split(str(text)) if role == "user" else [str(text)]
    return parts + [{"type": "image", "image": one} if i % 2 else text_part(one) for i, one in enumerate(pieces) if one]
