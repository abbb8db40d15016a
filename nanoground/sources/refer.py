"""Reads a table in which each line has a photo, a text and a box: referring expressions, or instructions on screens.

The text is the whole question, and the label of its boxes, so what stood in the table is what a user later types.
Lines with the same photo and text become one row.
"""

import argparse
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from nanoground.data.examples import Example, Tally
from nanoground.data.phrasings import OWN_WORDS_TASK
from nanoground.data.splits import SPLIT_NAMES
from nanoground.data.targets import Box
from nanoground.errors import UserError
from nanoground.reading import excerpt
from nanoground.sources import box_scales, tables
from nanoground.sources.box_columns import (
    ORDERS_EXPLAINED,
    BoxColumns,
    corner_columns,
    find_box_columns,
    refuse_grouped_thousands,
)
from nanoground.sources.columns import Header, KeptColumns, cell_number, cell_text
from nanoground.sources.frames import Frame, frame_of

SCALES = ("unit", "pixels", "thousandths")
IMAGE_NAMES = ["image", "images", "img", "photo", "screenshot", "image_path", "img_path", "image_file", "image_name"]
IMAGE_NAMES += ["image_filename", "img_filename", "filename", "file", "file_path", "path"]
_TEXT_NAMES = ("text", "instruction", "expression", "phrase", "sentence", "sents", "query", "question", "prompt")
# Columns of these names often stand beside the text, so they count only where there is none of the above.
_FALLBACK_TEXT_NAMES = ("caption", "description", "problem", "label", "class")
_WIDTH_NAMES = ("image_width", "img_width", "width")
_HEIGHT_NAMES = ("image_height", "img_height", "height")


class Columns(NamedTuple):
    """The names of the table's columns that hold each part of a line."""

    image: str
    text: str
    box: BoxColumns
    size: list[str]  # the photo's width and height, or [] if the table does not state them
    split: str | None  # the column that says train, val or test, if that is to be followed


@dataclass
class _Row:
    """What the lines with one photo and one text have said so far."""

    id: str
    where: str  # the place of its first line
    cells: dict  # the user's own columns, on which its lines agree
    boxes: set[tuple[float, ...]] = field(default_factory=set)
    has_empty_line: bool = False


class _RowKey(NamedTuple):
    """What lines must share to become one row."""

    split: str
    photo: str
    text: str


def read(args: argparse.Namespace, folder: Path, tally: Tally) -> Iterator[Example]:
    """Yields an example for each photo and text in the table that --input names. Embedded photos are saved in `folder`.

    The whole table is read first, since the lines of one row need not stand together.
    """
    if args.boxes_in not in (None, *SCALES):
        raise UserError(f"--boxes_in {args.boxes_in} does not apply to --source refer, which reads {', '.join(SCALES)}")
    reader = _LineReader(args, folder, tally)
    for line in reader.source.records():
        if not all(map(tables.is_blank, line.record.values())):
            with tally.rejecting("refer", "unreadable line, with the others of its photo and text", line.where):
                reader.add(line)

    kept_columns = KeptColumns(args.keep_columns, "refer", tally)
    for key, row in reader.rows.items():
        if key in reader.bad_rows:  # An answer that lacks one of its boxes would teach the model to miss that object.
            continue
        if not row.boxes:
            tally.assume("refer", "an empty box means that the photo does not show it, so the answer is []", row.where)
        elif row.has_empty_line:
            tally.skip("refer", "empty box, where another line has a box for the same photo and text", row.where)
        yield Example(
            id=row.id,
            task=OWN_WORDS_TASK,
            images=[key.photo],
            answer=[Box(key.text, bbox) for bbox in sorted(row.boxes)],
            label=key.text,
            question=key.text,
            columns=kept_columns.cells(row.cells, row.where),
            where=row.where,
            split=key.split,
        )


class _LineReader:
    """Reads the lines of a table one by one, and collects them in `rows`."""

    def __init__(self, args: argparse.Namespace, folder: Path, tally: Tally) -> None:
        self.args = args
        self.tally = tally
        self.source = tables.Source(args, folder, tally, self._images_in)
        self.columns = _find_columns(self.source, args)
        if args.boxes_in in ("pixels", "thousandths"):
            refuse_grouped_thousands(self.source, self.columns.box.names)
        self.frames: dict[tuple, Frame] = {}  # by a photo's path and its stated size
        self.rows: dict[_RowKey, _Row] = {}
        self.bad_rows: set[_RowKey] = set()  # those with a line that could not be read

    def _images_in(self, record: dict) -> list:
        return tables.images_in(record, [self.columns.image])

    def add(self, line: tables.PlacedRecord) -> None:
        """Adds a line's boxes to the row of its photo and text. A kept cell on which the row's lines differ is dropped.

        A bad line raises UserError. If its photo and text could be read, their row is also marked as bad.
        """
        images = self._images_in(line.record)
        if len(images) != 1:
            raise UserError(f"the column {self.columns.image!r} must hold one photo, and holds {len(images)}")
        key = _RowKey(self._split(line), self.source.path(images[0]), self._text(line))
        try:
            cells = self._own_cells(line, images)
            boxes = [self._in_unit(corners, key.photo, line) for corners in self.columns.box.corners(line.record)]
        except UserError:
            self.bad_rows.add(key)
            raise

        row = self.rows.setdefault(key, _Row(f"{line.split}/{line.position}", line.where, cells))
        if not boxes:
            row.has_empty_line = True
        for bbox in boxes:
            if bbox in row.boxes:
                self.tally.skip("refer", "box given twice", line.where)
            row.boxes.add(bbox)
        differing = [name for name, cell in row.cells.items() if cell != cells.get(name)]
        for name in differing:
            self.tally.skip("refer", f"cell of the column {name!r}, on which the lines of a row differ", line.where)
            del row.cells[name]

    def _split(self, line: tables.PlacedRecord) -> str:
        """Returns the data set's own split that a line is in: "train", "val", "test", or "" for none of them."""
        if self.columns.split is None:
            return SPLIT_NAMES.get(line.split, "")
        cell = line.record.get(self.columns.split)
        split = _split_in(cell)
        if not split:
            raise UserError(
                f"the column {self.columns.split!r} says {excerpt(cell)}, which is not train, val or test. "
                "--no-keep_splits pools all the lines"
            )
        return split

    def _text(self, line: tables.PlacedRecord) -> str:
        """Returns a line's text without a leading <image>, and with single spaces, as predict.py treats a --query."""
        cell = line.record.get(self.columns.text)
        if isinstance(cell, str) and cell.startswith("<image>"):
            self.tally.fix("refer", "<image> before the text was removed", line.where)
            cell = cell.removeprefix("<image>")
        return " ".join(cell_text(cell, self.columns.text).split())

    def _own_cells(self, line: tables.PlacedRecord, images: list) -> dict:
        """Returns a line's non-blank cells in the columns that --keep_columns names.

        Without that flag, it takes every column that has no other use and holds no image.
        """
        used_columns = [self.columns.image, self.columns.text, *self.columns.box.names, *self.columns.size]
        if self.columns.split:
            used_columns.append(self.columns.split)
        for column in self.source.unshown(line.record, [*used_columns, *self.args.keep_columns], images):
            self.tally.skip("refer", f"column {column!r}, whose image is not shown", line.where)
            used_columns.append(column)
        wanted_columns = self.args.keep_columns or [name for name in line.record if name and name not in used_columns]
        cells = {}
        for name in wanted_columns:
            cell = line.record.get(name)
            if not tables.is_blank(cell):
                cells[name] = cell.strip() if isinstance(cell, str) else cell  # Or "icon " would be a group of its own.
        return cells

    def _in_unit(self, corners: list[float], photo: str, line: tables.PlacedRecord) -> tuple[float, ...]:
        """Converts one of a line's boxes from corners in the table's scale to 0-1 of the upright photo."""
        size = self._stated_size(line.record)
        if (photo, size) not in self.frames:
            self.frames[photo, size] = self._frame(photo, size, line.where)
        frame = self.frames[photo, size]
        try:
            box_scales.check_scale(corners, frame, self.args.boxes_in, "pixels or thousandths")
            return box_scales.target_with_area(corners, frame, "refer", line.where, self.tally)
        except UserError as error:
            box = self.columns.box
            raise UserError(
                f"{error} (These are the corners of {', '.join(box.names)}, read as {box.order}.)"
            ) from None

    def _stated_size(self, record: dict) -> tuple[float, float]:
        """Returns the photo's width and height as a line states them.

        It returns (0, 0) if the line states none, or if the boxes are not in pixels.
        """
        cells = [record.get(name) for name in self.columns.size]
        if self.args.boxes_in != "pixels" or all(map(tables.is_blank, cells)):
            return 0, 0
        width, height = map(cell_number, cells, self.columns.size)
        return width, height

    def _frame(self, photo: str, size: tuple[float, float], where: str) -> Frame:
        """Returns the coordinate system of a photo's boxes, in the scale of --boxes_in.

        `size` is the photo's size according to the table, or (0, 0). With --skip_image_check, the photo is opened only
        if that size is missing for boxes in pixels, or if --box_frame is given.
        """
        scale = self.args.boxes_in
        table_suffices = scale != "pixels" or min(size) > 0
        if self.args.skip_image_check and table_suffices and not self.args.box_frame:
            return box_scales.in_scale(Frame(*size), scale)
        if not table_suffices and not os.path.isfile(photo):
            raise UserError(f"the image {photo} is missing, so boxes in pixels need the columns width and height")
        return box_scales.in_scale(frame_of(photo, size, self.args.box_frame, "refer", where, self.tally), scale)


def _find_columns(source: tables.Source, args: argparse.Namespace) -> Columns:
    """Returns the columns that the flags name, or else those that have the usual names."""
    header = Header(source)
    if len(args.image_column) > 1:
        raise UserError("--source refer shows one photo in each row, so --image_column takes one column")
    image = header.required("image", next(iter(args.image_column), None), IMAGE_NAMES)
    text = args.question_column
    for usual_names in (_TEXT_NAMES, _FALLBACK_TEXT_NAMES):
        text = text or header.find_only(usual_names, "--question_column")
    text = header.required("question", text)
    box = find_box_columns(header, args.box_columns, args.box_order)
    header.optional("--keep_columns", args.keep_columns)  # This raises if the table lacks one of them.

    size = []
    width = header.find(_WIDTH_NAMES)
    height = header.find(_HEIGHT_NAMES)
    if width and height and width not in box.names:  # Among the box's columns, they are the size of the box.
        size = [width, height]
    return Columns(image, text, box, size, _split_column(source, header) if args.keep_splits else None)


def _split_column(source: tables.Source, header: Header) -> str | None:
    """Returns the name of the column `split`, if any line says train, val or test in it, and otherwise None.

    It is also None if the source has several splits of its own.
    """
    column = header.find(["split"])
    if column is None or source.has_several_splits:
        return None
    names_a_split = any(_split_in(line.record.get(column)) for line in source.records([column]))
    return column if names_a_split else None


def _split_in(cell: object) -> str:
    """Returns "train", "val" or "test" for a cell that names such a split, as "Validation" does, and otherwise ""."""
    return SPLIT_NAMES.get(str(cell).strip().lower(), "")


def use_refer_error(args: argparse.Namespace, box_names: list[str]) -> UserError:
    """Returns the error for a table of boxes that was given another --source. It shows the --source refer command."""
    flags = ["--source", "refer", "--input", args.input]
    for flag in ("images", "config", "split", "question_column"):
        if vars(args)[flag]:
            flags += [f"--{flag}", str(vars(args)[flag])]
    if args.image_column:
        flags += ["--image_column", *args.image_column]
    flags += ["--box_columns", *box_names, "--boxes_in", "SCALE"]
    explanation = "SCALE is unit (0-1), pixels or thousandths."
    if not corner_columns(box_names):
        flags += ["--box_order", "ORDER"]
        explanation += f" ORDER is {ORDERS_EXPLAINED}."
    return UserError(
        f"{args.input} holds boxes in {', '.join(box_names)}, which --source {args.source} does not convert. This does:"
        f"\n    python prepare_data.py {shlex.join([*flags, '--output', str(args.output)])}\n{explanation}"
    )
