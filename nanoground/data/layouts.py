"""The columns in which other trainers keep a row's parts, and how to tell the user that a file needs converting."""

import glob
import os
import re
import shlex
from pathlib import Path

from nanoground.data.images import holds_image
from nanoground.reading import data_name

CHAT_COLUMNS = ("messages", "conversations", "conversation")
QUESTION_COLUMNS = ("prompt", "problem", "instruction", "query", "question", "prefix")
ANSWER_COLUMNS = ("completion", "output", "response", "solution", "answer", "suffix")
IMAGE_COLUMNS = ("images", "image")

_FOREIGN_CHAT = re.compile(r"""data:image/|["'](?:from|bytes|input_text|input_image)["']""")


def is_another_trainers(record: dict) -> bool:
    """For a record that could not be read as a row."""
    theirs = (*CHAT_COLUMNS[1:], *QUESTION_COLUMNS, *ANSWER_COLUMNS, *IMAGE_COLUMNS)
    beside = any(map(record.get, theirs)) or any(map(holds_image, record.values()))
    return beside or bool(_FOREIGN_CHAT.search(str(record.get("messages"))))


def images_flag(missing: str, home: str | Path) -> list[str]:
    """--images, with the folder below or beside `home` in which a path that starts at `home` is found."""
    name, near = os.path.relpath(missing, home), glob.escape(str(home))
    folders = {os.path.normpath(one) for at in ("*", "*/*", "..", "../*") for one in glob.glob(f"{near}/{at}/")}
    found = [folder for folder in folders if os.path.isfile(os.path.join(folder, name))]
    return ["--images", found[0] if len(found) == 1 else "FOLDER_THAT_PATHS_START_FROM"]


def how_to_convert(path: str | Path, *more: str) -> str:
    """Lines to end an error with."""
    flags = ["--source", "chats", "--input", str(path), *more, "--output", f"data/{data_name(path)}_rows"]
    return (
        f"\nThis converts rows in another trainer's layout, or whose paths start from another folder:"
        f"\n    python prepare_data.py {shlex.join(flags)}\n"
        "Add --boxes_in pixels or thousandths for boxes that are not in 0-1, and --shares 0 0 1 for a test file."
    )
