"""Finds the columns of a table that hold each part of a row, by a flag or by a usual name, and reads their cells."""

import re
from collections.abc import Sequence
from typing import Any

from nanoground.data.examples import Tally, naming
from nanoground.data.rows import column_type
from nanoground.data.targets import to_number
from nanoground.errors import UserError
from nanoground.reading import check_unicode, excerpt
from nanoground.sources import tables

# Rows or rewards use these names themselves.
_RESERVED_NAMES = ("id", "task", "messages", "solution", "completions", "prompts")
_ANSWER_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*)</answer>", re.DOTALL)


def plain_name(column: str) -> str:
    """Returns a column's name in lower case and without separators, so that "Image Path" equals "image_path"."""
    return re.sub(r"[\s_-]", "", column).lower()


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
        """Returns the column that has the earliest of `usual_names`, or None if no column has one of them."""
        for usual_name in usual_names:
            for name in self.names:
                if plain_name(name) == plain_name(usual_name):
                    return name
        return None

    def find_only(self, usual_names: Sequence[str], flag: str) -> str | None:
        """Returns the one column that has any of `usual_names`, or None. If several do, a UserError asks for `flag`."""
        wanted = set(map(plain_name, usual_names))
        names = [name for name in self.names if plain_name(name) in wanted]
        if len(names) > 1:
            raise UserError(f"{self.input} has the columns {' and '.join(names)}; give {flag} the one that is meant")
        return names[0] if names else None

    def required(self, part: str, given: str | None, usual_names: Sequence[str] = ()) -> str:
        """Returns the column for a `part` such as "question": the name `given` by its flag, or else a usual name.

        Raises UserError if the table has no such column.
        """
        flag = f"--{part}_column"
        name = given or self.find(usual_names)
        if name is None:
            raise self.missing(f"for the {part}", flag)
        if name not in self.names:
            raise self.missing(repr(name), flag)
        return name

    def optional(self, flag: str, given: Sequence[str], usual_names: Sequence[str] = ()) -> list[str]:
        """Returns the columns `given` by `flag`, or else the first usual column, if any. The name "none" gives [].

        Raises UserError if the table lacks a given column.
        """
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

    def missing(self, column: str, flag: str, how_many: str = "one") -> UserError:
        """Returns the error for a column that the table lacks, which lists the columns that `flag` could name."""
        message = f"{self.input} has no column {column}; give {flag} {how_many} of: {', '.join(self.names)}"
        if self.is_csv:
            message += ". If that line is a title, remove it."
        return UserError(message)


def cell_text(cell: Any, column: str) -> str:
    """Returns a cell's text or number as stripped text, and raises UserError for an empty cell or one of another type.

    A list that only repeats one value counts as that value, and 3.0 is written as "3".
    """
    if isinstance(cell, list) and cell and all(item == cell[0] for item in cell):
        cell = cell[0]
    if not isinstance(cell, str | int | float) or tables.is_blank(cell):
        raise UserError(f"the column {column!r} must hold text or a number, not {excerpt(cell)}")
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return check_unicode(str(cell).strip())


def cell_number(cell: Any, column: str) -> float:
    """Returns the number in a cell, which may be saved as text. For other cells, a UserError names `column`."""
    with naming(f"the column {column!r}"):
        return to_number(cell)


def without_answer_tag(text: str) -> str:
    """Returns what <answer> and </answer> enclose, if that is the whole text. Any other text stays as it is."""
    match = _ANSWER_TAG.fullmatch(text)
    return match[1] if match else text


class KeptColumns:
    """Chooses the cells of a user's own columns that go into the rows, so that all the rows fit one parquet file."""

    def __init__(self, names: Sequence[str], task: str, tally: Tally) -> None:
        """Keeps the columns with these `names`, or all columns if there are no names."""
        self.names = names
        self.task = task
        self.tally = tally
        self.types: dict[str, Any] = {}  # the Arrow type that each column has so far

    def cells(self, record: dict, where: str) -> dict:
        """Returns the cells to keep of a record. Cells that are None are left out.

        A reserved name gets the prefix "source_". A cell is dropped if its type clashes with earlier rows'.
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
