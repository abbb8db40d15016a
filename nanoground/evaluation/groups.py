"""Splits a file's rows into the groups that get scores of their own: by task, by target size, and by --by COLUMN."""

import json
from collections.abc import Sequence
from typing import Any

from nanoground.data.rows import Row
from nanoground.errors import UserError

# A box's size is the share of its image that it covers: from the first number, up to but not including the second.
# COCO's bounds are in pixels, but a model sees each photo resized, and --predictions opens no photo.
SIZES = {"small": (0.0, 0.01), "medium": (0.01, 0.1), "large": (0.1, 1.0)}
NO_VALUE = "(none)"  # the group of the rows whose cell in a --by column is empty
TAKEN_NAMES = ("size", "class")  # scores.json has a by_size and a by_class of its own


def size_of(bbox: Sequence[float]) -> str:
    """Returns "small", "medium" or "large" for a box in 0-1, by the bounds in SIZES."""
    for name, (_, upper_bound) in SIZES.items():
        if _area(bbox) < upper_bound:
            return name
    return "large"  # the box is the whole image


def size_of_row(targets: Sequence[dict]) -> str:
    """Returns the size of a row's median target. Of two targets in the middle, the smaller counts."""
    by_area = sorted((target["bbox"] for target in targets), key=_area)
    return size_of(by_area[(len(by_area) - 1) // 2])


def _area(bbox: Sequence[float]) -> float:
    x1, y1, x2, y2 = bbox
    return round((x2 - x1) * (y2 - y1), 9)  # unrounded, a tenth by a tenth could fall on either side of 0.01


def value_of(row: Row, column: str) -> str:
    """Returns a row's cell in a column as the name of its group. 7, 7.0 and "7" are one group."""
    cell: Any = row.columns.get(column)
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    if cell is None or cell != cell:  # only NaN differs from itself
        return NO_VALUE
    text = json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, bool | list | dict) else str(cell)
    return text.strip() or NO_VALUE


def check_columns(columns: Sequence[str], rows: Sequence[Row]) -> None:
    """Raises if --by names a column that no row has, or one whose key in scores.json is taken."""
    known = {"task"}.union(*(row.columns for row in rows))
    for column in columns:
        if column in TAKEN_NAMES:
            raise UserError(
                f"--by {column}: scores.json always has by_{column}, which is about the boxes. "
                "To group by a column of that name, rename the column"
            )
        if column not in known:
            raise UserError(f"--by {column}: no row has that column. The rows have {', '.join(sorted(known))}")
