"""Finds out which classes a file of rows is about."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nanoground.data.phrasings import listed_in
from nanoground.data.rows import Row, as_written
from nanoground.data.wording import MOST_CLASSES, labels_of
from nanoground.errors import UserError
from nanoground.reading import read_json

DETECTION_TASKS = ("voc", "coco", "yolo")  # these label every object, so a class with no box is absent


def is_tiled(row: Row) -> bool:
    """Returns whether --tile_size applies to a row. Only for a detection row is each tile's answer known."""
    return row.task in DETECTION_TASKS and len(row.images) == 1


def summary_beside(path: str | Path) -> dict[str, Any]:
    """Returns the summary.json that prepare_data.py wrote with this rows file, or {} for a file from elsewhere."""
    with suppress(UserError, KeyError, TypeError):
        summary = read_json(Path(path).resolve().with_name("summary.json"))
        if Path(path).stem in summary["splits"]:
            return summary
    return {}


def declared_classes(path: str | Path | None, objects: str = "") -> list[str]:
    """Returns the classes in the data set's own order, from the summary.json beside `path`.

    Without one, they are read from `objects`, a query such as "every object (cat, dog)". Without that, there are none.
    """
    if path and (classes := summary_beside(path).get("classes")):
        return classes
    return listed_in(objects).split(", ") if objects else []


def target_labels(rows: Sequence[Row]) -> list[str] | None:
    """Returns the sorted labels of all target boxes, or None if they are too many to be classes."""
    labels: set[str] = set()
    for row in as_written(rows):
        labels.update(labels_of(row))
        if len(labels) > MOST_CLASSES:
            return None
    return sorted(labels)
