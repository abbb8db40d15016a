"""Finds the columns of a table that hold a box, and reads their cells as corners."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from nanoground.data.targets import four_numbers
from nanoground.errors import UserError
from nanoground.sources import tables
from nanoground.sources.columns import Header, cell_number, plain_name, without_answer_tag
from nanoground.sources.notations import listed_boxes

BOX_ORDERS = ("xyxy", "xywh", "cxcywh")
ORDERS_EXPLAINED = (
    "xyxy (left, top, right, bottom), xywh (left, top, width, height) or cxcywh (centre x, centre y, width, height)"
)

# These are the usual names of one column that holds a whole box, and of four columns that hold a number each.
_BOX_NAMES = ("bbox", "box", "bounding_box", "bbox_2d", "bboxes", "boxes")
_CORNER_NAMES = (
    ("x1", "y1", "x2", "y2"),
    ("x0", "y0", "x1", "y1"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("left", "top", "right", "bottom"),
)
_POINT_NAMES = (("x", "y"), ("x1", "y1"), ("xmin", "ymin"), ("left", "top"), ("cx", "cy"), ("x_center", "y_center"))
_SIZE_NAMES = (("w", "h"), ("width", "height"))


class BoxColumns(NamedTuple):
    """Where a table holds its boxes, and how to read them."""

    names: list[str]  # one column, or four
    order: str  # one of BOX_ORDERS

    def corners(self, record: dict) -> list[list[float]]:
        """Returns x1, y1, x2, y2, still in the table's scale, for each box of a record. Empty cells give no box."""
        for name in self.names:
            if name not in record:  # A misspelt key must not teach that the object is absent.
                raise UserError(f'it has no {name!r}. Write "{name}": null if the photo does not show the object')
        cells = [record[name] for name in self.names]
        if all(map(tables.is_blank, cells)):
            return []
        if len(cells) == 1:
            boxes = boxes_in_cell(cells[0])
        else:
            boxes = [[cell_number(cell, name) for cell, name in zip(cells, self.names)]]
        return [_as_corners(box, self.order) for box in boxes]


def boxes_in_cell(cell: Any) -> list[list[float]]:
    """Returns the boxes in one cell: four numbers or a list of such, also as text. Raises UserError for other cells."""
    if isinstance(cell, str):
        cell = tables.parsed(without_answer_tag(cell.strip()))
    if cell == []:
        return []
    return [four_numbers(box) for box in listed_boxes(cell)]


def _as_corners(box: list[float], order: str) -> list[float]:
    """Converts four numbers from one of BOX_ORDERS to x1, y1, x2, y2."""
    if order == "xyxy":
        return box
    x, y, width, height = box
    if order == "xywh":
        return [x, y, x + width, y + height]
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def refuse_grouped_thousands(source: tables.Source, columns: list[str]) -> None:
    """Raises UserError if every number with a dot in these columns looks like 1.024, which may mean 1024.

    Spreadsheets in many countries group thousands so. One number such as 12.5 shows that the dot is a decimal point.
    """
    first_doubt = None
    for line in source.records(columns):
        for column in columns:
            cell = line.record.get(column)
            if not isinstance(cell, str) or "." not in cell:
                continue
            if not re.fullmatch(r"[1-9]\.\d{3}", cell.strip()):
                return
            first_doubt = first_doubt or f"{line.where}: {cell} in the column {column!r}"
    if first_doubt:
        raise UserError(
            f"{first_doubt} could be a whole number or a decimal. "
            "Save the table without thousands separators, or write a decimal with four places"
        )


def find_box_columns(header: Header, given: Sequence[str], order: str | None) -> BoxColumns:
    """Returns the columns that --box_columns has `given`, or else the usual ones, with the order of their numbers.

    Only names such as x1, y1, x2, y2 tell the order. Otherwise --box_order must give it, since the same four numbers
    are often a valid box in each order.
    """
    names = header.optional("--box_columns", given) or usual_box_columns(header)
    if not names:
        raise header.missing("for the box", "--box_columns", how_many="one or four")
    if len(names) not in (1, 4) or len(set(names)) < len(names):
        raise UserError("--box_columns takes one column that holds the whole box, or four that hold a number each")

    listed = ", ".join(names)
    if corner_names := corner_columns(names):
        if order not in (None, "xyxy"):
            raise UserError(f"{header.input}: the columns {listed} are corners, so --box_order {order} cannot be right")
        return BoxColumns(corner_names, "xyxy")
    if order is None:
        raise UserError(
            f"{header.input}: the numbers in {listed} could be read in several ways. "
            f"Give --box_order {ORDERS_EXPLAINED}"
        )
    if order == "xyxy" and any(_columns_named(names[2:], size_names) for size_names in _SIZE_NAMES):
        raise UserError(f"{header.input}: the columns {listed} end in a size, so --box_order xyxy cannot be right")
    return BoxColumns(names, order)


def usual_box_columns(header: Header) -> list[str]:
    """Returns the columns that are named like a box, or [] if there are none.

    It looks first for four corners, then for one column with the whole box, and then for a point and a size.
    """
    if corner_names := corner_columns(header.names):
        return corner_names
    if box_name := header.find_only(_BOX_NAMES, "--box_columns"):
        return [box_name]
    for size_names in _SIZE_NAMES:
        for point_names in _POINT_NAMES:
            if names := _columns_named(header.names, point_names + size_names):
                return names
    return []


def corner_columns(columns: Sequence[str]) -> list[str]:
    """Returns the four of `columns` whose names say that they are corners, in the order x1, y1, x2, y2; or []."""
    for corner_names in _CORNER_NAMES:
        if names := _columns_named(columns, corner_names):
            return names
    return []


def _columns_named(columns: Sequence[str], usual_names: Sequence[str]) -> list[str]:
    """Returns the column for each of `usual_names`, in that order, or [] unless all of them are among `columns`."""
    column_of = {plain_name(column): column for column in columns}
    wanted = [plain_name(name) for name in usual_names]
    return [column_of[name] for name in wanted] if set(wanted) <= column_of.keys() else []
