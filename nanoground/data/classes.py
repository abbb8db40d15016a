"""The classes that a file of rows is about."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nanoground.data.phrasings import listed_in
from nanoground.data.rows import Row, as_written
from nanoground.data.wording import MOST_CLASSES, labels_of
from nanoground.errors import UserError
from nanoground.reading import read_json

DETECTION_TASKS = ("voc", "coco", "yolo")  # their labels name every object, so what has no box is absent


def is_tiled(row: Row) -> bool:
    """Whether --tile_size applies. Of any other question, the answer for a part of the photo is not known."""
    return row.task in DETECTION_TASKS and len(row.images) == 1


def summary_beside(path: str | Path) -> dict[str, Any]:
    """The summary.json that prepare_data.py wrote with this file; empty for a file from elsewhere."""
    with suppress(UserError, KeyError, TypeError):
        summary = read_json(Path(path).resolve().with_name("summary.json"))
        if Path(path).stem in summary["splits"]:
            return summary
    return {}


def declared_classes(path: str | Path | None, objects: str = "") -> list[str]:
    """In the data set's own order: from the summary, or else from what the question of `--ask all` lists."""
    listed = listed_in(objects).split(", ") if objects else []
    return (summary_beside(path).get("classes") if path else None) or listed


def target_labels(rows: Sequence[Row]) -> list[str] | None:
    """Sorted. None if they are too many to be classes."""
    labels: set[str] = set()
    for row in as_written(rows):
        labels.update(labels_of(row))
        if len(labels) > MOST_CLASSES:
            return None
    return sorted(labels)
