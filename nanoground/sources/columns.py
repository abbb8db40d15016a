"""Finds the columns of a table that hold each part of a row, by a flag or by a usual name, and reads their cells."""

import math
from collections.abc import Sequence
from typing import Any

from nanoground.data.examples import Tally
from nanoground.data.rows import column_type
from nanoground.errors import UserError
from nanoground.reading import check_unicode, excerpt
from nanoground.sources import tables

_RESERVED_NAMES = ("messages", "solution", "completions", "prompts")  # Rows or rewards use these names themselves.


class Header:
    """The names of the columns in a source's first table."""

    def __init__(self, source: tables.Source) -> None:
        table = next(iter(source.tables.values()))
        self.input = source.args.input
        self.is_csv = tables.is_csv(table)
        self.names = tables.column_names(table)
        if not self.names:
            raise UserError(f"{self.input}: the file is empty: it holds no rows")

    def find(self, usual_names: Sequence[str]) -> str | None:
        """Returns the column that has the earliest of `usual_names`, in any case, or None if no column has one."""
        for usual_name in usual_names:
            for name in self.names:
                if name.strip().lower() == usual_name:
                    return name
        return None

    def required(self, part: str, given: str | None, usual_names: Sequence[str]) -> str:
        """Returns the column for a `part` such as "question": the one that its flag has `given`, or a usual one."""
        flag = f"--{part}_column"
        name = given or self.find(usual_names)
        if name is None:
            raise self.missing(f"for the {part}", flag)
        if name not in self.names:
            raise self.missing(repr(name), flag)
        return name

    def optional(self, flag: str, given: Sequence[str], usual_names: Sequence[str] = ()) -> list[str]:
        """Returns the columns that `flag` has `given`, or else the one usual column, if any. "none" gives no column."""
        names = [name for name in given if name]
        if names == ["none"]:
            return []
        for name in names:
            if name not in self.names:
                raise self.missing(repr(name), flag)
        if names:
            return names
        usual = self.find(usual_names)
        return [usual] if usual else []

    def missing(self, column: str, flag: str) -> UserError:
        """Returns the error for a column that the table lacks, which lists the columns that `flag` could name."""
        message = f"{self.input} has no column {column}; give {flag} one of: {', '.join(self.names)}"
        if self.is_csv:
            message += ". If that line is a title, remove it."
        return UserError(message)


def cell_text(cell: Any, column: str) -> str:
    """Returns a cell's text or number as stripped text, and raises UserError for an empty cell or one of another type.

    A list that only repeats one value counts as that value, and 3.0 is written as "3".
    """
    if isinstance(cell, list) and cell and all(item == cell[0] for item in cell):
        cell = cell[0]
    is_nan = isinstance(cell, float) and math.isnan(cell)
    if not isinstance(cell, str | int | float) or is_nan or tables.is_blank(cell):
        raise UserError(f"the column {column!r} must hold text or a number, not {excerpt(cell)}")
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return check_unicode(str(cell).strip())


class KeptColumns:
    """Chooses the cells of a user's own columns that go into the rows, so that all the rows fit one parquet file."""

    def __init__(self, names: Sequence[str], task: str, tally: Tally) -> None:
        """Keeps the columns with these `names`, or all columns if there are no names."""
        self.names = names
        self.task = task
        self.tally = tally
        self.types: dict[str, Any] = {}  # the Arrow type that each column has so far

    def cells(self, record: dict, where: str) -> dict:
        """Returns the cells to keep of a record.

        A reserved name gets a prefix, and a cell of a clashing type is dropped.
        """
        cells = {}
        for name, cell in record.items():
            if cell is None or (self.names and name not in self.names):
                continue
            if name in _RESERVED_NAMES:
                self.tally.fix(self.task, f"column {name!r} renamed to 'source_{name}'", where)
                name = f"source_{name}"
            arrow_type = column_type(cell, self.types.get(name))
            if arrow_type is None or "struct<>" in str(arrow_type):  # Parquet has no type for an empty dict.
                reason = f"cell of the column {name!a} that parquet cannot hold with the others"
                self.tally.skip(self.task, reason, where)
            else:
                cells[name] = cell
                self.types[name] = arrow_type
        return cells
