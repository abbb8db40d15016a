"""Finds the chat in another trainer's record, whatever columns and keys hold it."""

import json
import re
from collections.abc import Callable
from typing import Any

from nanoground.data.chats import REASONING, role_named, text_part
from nanoground.data.layouts import ANSWER_COLUMNS, CHAT_COLUMNS, QUESTION_COLUMNS
from nanoground.errors import UserError
from nanoground.reading import excerpt, parse_json
from nanoground.sources.tables import parsed

_TEXT_TYPES = (None, "text", "input_text", "output_text")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "path", "url")
_IMAGE_TAG = re.compile(r"\s*<image>\s*")
_PATH_TAG = re.compile(r"\s*<img>([^<>]+)</img>\s*")  # Qwen-VL writes an image's path into the text like this.
_UNSUPPORTED = ("video", "videos", "audio", "audios", "tools", "tool_calls", "function_call")

OnLostKey = Callable[[str], None]  # It is called with each key of a message that our rows have no place for.


def take_chat(record: dict, on_lost_key: OnLostKey) -> list[dict]:
    """Removes the chat's columns from a record, and returns the chat as messages of text parts and image parts.

    An image part still holds what the record held, such as a path or bytes, or None if it is a placeholder.
    """
    _refuse_unsupported(record)
    if record.get("suffix") == "" and str(record.get("prefix")).startswith("detect "):
        record["suffix"] = "[]"  # PaliGemma answers with nothing where the object is not there.
    system = _take(record, "system")
    messages = [_read_message(message, on_lost_key) for message in _take_raw_messages(record)]

    if messages[-1]["role"] != "assistant":
        answer = _take(record, *ANSWER_COLUMNS)
        if answer is None:
            raise UserError(f"there is no answer: neither a last assistant's message nor {', '.join(ANSWER_COLUMNS)}")
        messages += [_read_message(message, on_lost_key) for message in _as_chat(answer, "assistant")]
    if system is not None:
        if messages[0]["role"] == "system":
            record["system"] = system  # The chat has a system message already, so this stays an ordinary column.
        else:
            messages.insert(0, _read_message({"role": "system", "content": system}, on_lost_key))
    return messages


def image_parts(messages: list[dict]) -> list[dict]:
    """Returns the image parts of all the messages, placeholders included."""
    return [part for message in messages for part in message["content"] if part["type"] == "image"]


def place_images(messages: list[dict], images: list[str]) -> None:
    """Puts the images of a record's column into its chat, in place, at its <image> tags or its empty image parts.

    A chat with no tag and no image part gets the images before its first question.
    """
    questions = [message for message in messages if message["role"] == "user"]
    if not questions:
        raise UserError("the chat has no user's message")
    given_parts = image_parts(messages)
    question_texts = [part.get("text", "") for question in questions for part in question["content"]]
    num_tags = sum(len(_IMAGE_TAG.findall(text)) for text in question_texts)
    if given_parts and num_tags > len(given_parts):
        raise UserError(f"the chat has <image> {num_tags} times, but {len(given_parts)} image part(s)")

    # Beside image parts, the <image> tags only repeat them. Otherwise each tag becomes a placeholder.
    replace_tags = _without_tags if given_parts else _tags_as_placeholders
    for question in questions:
        question["content"] = [new_part for part in question["content"] for new_part in replace_tags(part)]

    placeholders = [part for part in image_parts(messages) if part["image"] is None]
    if not placeholders and not given_parts:
        questions[0]["content"] = [*map(_image_part, images), *questions[0]["content"]]
    elif placeholders or not set(images) <= {part["image"] for part in given_parts}:
        _fill_placeholders(placeholders, images)


def _fill_placeholders(placeholders: list[dict], images: list[str]) -> None:
    """Gives each placeholder its image, by its "index" or else in order.

    Raises UserError unless every placeholder gets an image and every image is used.
    """
    indices = [placeholder.pop("index", position) for position, placeholder in enumerate(placeholders)]
    if set(indices) != set(range(len(images))):
        raise UserError(
            f"the chat has <image> or an empty image part for {len(placeholders)} image(s), but the row has "
            f"{len(images)} beside it; --image_column names the columns that hold them"
        )
    for placeholder, index in zip(placeholders, indices):
        placeholder["image"] = images[index]


def _image_part(image: Any) -> dict:
    return {"type": "image", "image": image}


def _without_tags(part: dict) -> list[dict]:
    """Removes a text part's <image> tags, and returns [part], or [] if no text is left. An image part is kept."""
    if part["type"] != "text":
        return [part]
    text = " ".join(piece for piece in _IMAGE_TAG.split(part["text"]) if piece)
    return [text_part(text)] if text else []


def _tags_as_placeholders(part: dict) -> list[dict]:
    """Splits a text part at its <image> tags, and returns the pieces of text with an empty image part for each tag."""
    parts = []
    for position, piece in enumerate(_IMAGE_TAG.split(part["text"])):
        if position > 0:
            parts.append(_image_part(None))
        if piece:
            parts.append(text_part(piece))
    return parts


def _take(record: dict, *keys: str) -> Any:
    """Removes and returns the value of the first of these keys that is neither None nor "". Returns None if none is.

    A key that is present proves nothing, since in parquet every row has the keys of all the others.
    """
    for key in keys:
        if record.get(key) not in (None, ""):
            return record.pop(key)
    return None


def _refuse_unsupported(entry: dict) -> None:
    """Raises UserError if a record, a message or a part holds video, audio or tool calls."""
    for key in _UNSUPPORTED:
        if parsed(entry.get(key)):
            raise UserError(f'it has "{key}", and rows hold only text and images')


def _is_chat(value: Any) -> bool:
    """Returns whether a value is a list of one or more dicts, each of which names its speaker."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(message, dict) and (message.get("role") or message.get("from")) for message in value)


def _as_chat(cell: Any, role: str) -> list[dict]:
    """Returns the chat that a cell holds. Any other cell becomes the content of a single message from `role`."""
    value = parsed(cell)
    return value if _is_chat(value) else [{"role": role, "content": cell}]


def _take_raw_messages(record: dict) -> list[dict]:
    """Removes and returns a record's messages as they are: from a chat's column, or from its history and question."""
    chat = _take(record, *CHAT_COLUMNS)
    if chat is None:
        return _take_history(record) + _take_question(record)
    if isinstance(chat, str):
        chat = parse_json(chat, "messages")
    if isinstance(chat, dict) and all(isinstance(values, list) for values in chat.values()):
        # `datasets` may turn a list of messages into one dict, with a list for each key.
        chat = [dict(zip(chat, values)) for values in zip(*chat.values())]
    if not _is_chat(chat):
        raise UserError(f'a chat is a list of {{"role", "content"}} or {{"from", "value"}}, not {excerpt(chat)}')
    return chat


def _take_question(record: dict) -> list[dict]:
    """Removes the question's column from a record, and returns the question as a chat."""
    column_names = list(record)
    # Alpaca's question has two parts, "instruction" and "input".
    second_part = _take(record, "input") if record.get("instruction") is not None else None
    question = _take(record, *QUESTION_COLUMNS)
    if second_part is not None:
        question = f"{question}\n{second_part}" if question else second_part
    if question is None:
        known_columns = ", ".join((*CHAT_COLUMNS, *QUESTION_COLUMNS))
        raise UserError(f"none of the columns {known_columns} holds anything; there are {excerpt(column_names)}")
    return _as_chat(question, "user")


def _take_history(record: dict) -> list[dict]:
    """Removes the column "history", which has pairs of question and answer, from a record, and returns it as a chat."""
    pairs = parsed(_take(record, "history")) or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError(f'"history" is a list of [question, answer], not {excerpt(pairs)}')
    chat = []
    for question, answer in pairs:
        chat.append({"role": "user", "content": question})
        chat.append({"role": "assistant", "content": answer})
    return chat


def _read_message(raw_message: dict, on_lost_key: OnLostKey) -> dict:
    """Returns a message in any trainer's spelling as one with a "role", and a list of parts as its "content".

    An assistant's message also keeps its loss weight and its reasoning. Other keys are reported to `on_lost_key`.
    """
    unread = {key: value for key, value in raw_message.items() if value not in (None, "")}
    _refuse_unsupported(unread)
    role = role_named(_take(unread, "role", "from"))
    content = _take(unread, "content", "value")
    items = _as_list(content)
    if role == "assistant" and isinstance(content, list | dict) and not _are_parts(items):
        items = [json.dumps(content, ensure_ascii=False, default=str)]  # The answer is JSON itself, and not its text.

    images_beside = _take(unread, "images", "image", "image_url") or []
    parts = [_image_part(image) for image in _as_list(images_beside)]
    for item in items:
        parts += _read_part(item, role, on_lost_key)

    weight = _take(unread, "weight", "loss")
    reasoning = _take(unread, REASONING, "reasoning", "thinking")
    for key in unread:
        on_lost_key(key)
    if role == "assistant":
        return {"role": role, "content": parts, "weight": weight, REASONING: reasoning}
    return {"role": role, "content": parts}


def _as_list(value: Any) -> list:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _are_parts(items: list) -> bool:
    """Returns whether the items of an answer's content are parts of a message, and not JSON data such as boxes."""

    def is_part(item: Any) -> bool:
        if not isinstance(item, dict):
            return isinstance(item, str) and len(items) == 1
        is_box = item.get("bbox") or item.get("bbox_2d")
        return bool(item.get("type") or item.get("text")) and not is_box

    return bool(items) and all(map(is_part, items))


def _read_part(item: Any, role: str, on_lost_key: OnLostKey) -> list[dict]:
    """Returns our text parts and image parts for one item of a message's content.

    There may be several: an item can hold both an image and text, and a user's text can hold <img>path</img>.
    """
    if isinstance(item, dict):
        unread = {key: value for key, value in item.items() if value is not None}
    else:
        unread = {"text": item}
    _refuse_unsupported(unread)
    part_type = unread.pop("type", None)
    text = unread.pop("text", "")
    image = _take(unread, *_IMAGE_KEYS)
    index = unread.pop("index", None)
    is_image = image is not None or part_type in _IMAGE_TYPES
    if not (is_image or part_type in _TEXT_TYPES) or isinstance(text, list | dict | bytes):
        raise UserError(f"a part is text or an image, not {excerpt(item)}")
    for key in unread:
        on_lost_key(key)

    parts = []
    if is_image:
        parts.append(_image_part(image))
        if image is None and type(index) is int:  # This placeholder says which of the record's images it stands for.
            parts[0]["index"] = index
    pieces = _PATH_TAG.split(str(text)) if role == "user" else [str(text)]
    for position, piece in enumerate(pieces):
        is_path = position % 2 == 1  # `split` returns texts and the paths between them in turn.
        if piece:
            parts.append(_image_part(piece) if is_path else text_part(piece))
    return parts
