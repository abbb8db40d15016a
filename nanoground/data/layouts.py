"""Recognises rows in another trainer's layout, and tells the user how to convert them."""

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
    """Returns whether a record that could not be read as a row looks like a row of another trainer."""
    foreign_columns = (*CHAT_COLUMNS[1:], *QUESTION_COLUMNS, *ANSWER_COLUMNS, *IMAGE_COLUMNS)
    if any(map(record.get, foreign_columns)) or any(map(holds_image, record.values())):
        return True
    return bool(_FOREIGN_CHAT.search(str(record.get("messages"))))


def images_flag(missing: str, home: str | Path) -> list[str]:
    """Returns the words of an --images flag that would find the photo `missing`, a path that is not there in `home`.

    The folders up to two levels below `home`, its parent and its siblings are tried. Unless exactly one has the photo,
    the flag gets a placeholder.
    """
    relative_path = os.path.relpath(missing, home)
    nearby_folders: set[str] = set()
    for pattern in ("*", "*/*", "..", "../*"):
        nearby_folders.update(map(os.path.normpath, glob.glob(f"{glob.escape(str(home))}/{pattern}/")))
    matches = [folder for folder in nearby_folders if os.path.isfile(os.path.join(folder, relative_path))]
    return ["--images", matches[0] if len(matches) == 1 else "FOLDER_THAT_PATHS_START_FROM"]


def how_to_convert(path: str | Path, *more_flags: str) -> str:
    """Returns the lines that end an error with the `--source chats` command for this file."""
    flags = ["--source", "chats", "--input", str(path), *more_flags, "--output", f"data/{data_name(path)}_rows"]
    return (
        f"\nThis converts rows in another trainer's layout, or whose paths start from another folder:"
        f"\n    python prepare_data.py {shlex.join(flags)}\n"
        "Add --boxes_in pixels or thousandths for boxes that are not in 0-1, and --shares 0 0 1 for a test file."
    )
