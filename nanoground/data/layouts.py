"""The columns in which other trainers keep a row's parts, and how to tell the user that a file needs converting."""

import re
import shlex
from pathlib import Path

from nanoground.data.images import holds_image
from nanoground.files import data_name

CHAT_COLUMNS = ("messages", "conversations", "conversation")
QUESTION_COLUMNS = ("prompt", "problem", "instruction", "query", "question")
ANSWER_COLUMNS = ("completion", "output", "response", "solution", "answer")
IMAGE_COLUMNS = ("images", "image")

_FOREIGN_CHAT = re.compile(r"""data:image/|["'](?:from|bytes|input_text|input_image|developer)["']""")


def is_another_trainers(record: dict) -> bool:
    """For a record that could not be read as a row."""
    if any(record.get(name) for name in (*CHAT_COLUMNS[1:], *QUESTION_COLUMNS)) and not record.get("messages"):
        return True
    beside = any(record.get(name) for name in (*IMAGE_COLUMNS, *ANSWER_COLUMNS))
    beside = beside or any(map(holds_image, record.values()))
    return "messages" in record and (beside or bool(_FOREIGN_CHAT.search(str(record["messages"]))))


def how_to_convert(path: str | Path) -> str:
    """Lines to end an error with."""
    flags = ["--source", "chats", "--input", str(path), "--output", f"data/{data_name(path)}_rows"]
    return (
        f"\nThis converts another trainer's rows:\n    python prepare_data.py {shlex.join(flags)}\n"
        "Add --boxes_in pixels or thousandths for boxes that are not in 0-1, and --shares 0 0 1 for a test file."
    )
