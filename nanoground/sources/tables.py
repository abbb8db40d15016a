"""Reads tables whose records hold images: a single file, or through `datasets` a folder or a hub name."""

import argparse
import ast
import base64
import csv
import hashlib
import io
import json
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

from PIL import Image

from nanoground.data.chats import MAX_ROW_CHARS
from nanoground.data.examples import Tally
from nanoground.data.images import holds_image
from nanoground.data.layouts import images_flag
from nanoground.data.paths import MOVED, ImageFinder, find_image
from nanoground.data.splits import SPLIT_NAMES
from nanoground.errors import UserError, require
from nanoground.reading import check_column_names, check_unicode, excerpt, is_parquet, open_text, read_table
from nanoground.sources.download import brief, is_hub_name

Table = Any  # a `datasets.Dataset`, or the path of a file
_LONGEST_PATH = 4096
_LONGEST_NAME = 200  # in bytes. It leaves room for a hash within a file system's limit of 255.
_DELIMITERS = ",;\t|"


def open_splits(source: str, config: str | None = None, class_labels: bool = True) -> dict[str, Table]:
    """Returns the tables of a file, a folder or a hub name, by the name of their split. A single file is "train".

    With `class_labels`, a parquet file is opened through `datasets`, which knows the names of its numbered classes.
    """
    is_file = os.path.isfile(source)
    if is_file and config:
        raise UserError(f"{source} is one file, so --config does not apply")
    if is_file and not (class_labels and is_parquet(source)):
        return {"train": Path(source)}
    if not os.path.exists(source) and not is_hub_name(source):
        raise UserError(f"{source}: no such file or folder")

    datasets = require("datasets", f"reading {source}")
    if not sys.stderr.isatty():  # `datasets` would draw its bars into a log file too.
        datasets.disable_progress_bars()
    was_saved_to_disk = any(os.path.exists(os.path.join(source, name)) for name in ("dataset_dict.json", "state.json"))
    try:
        if is_file:
            loaded = datasets.Dataset.from_parquet(source)
        elif was_saved_to_disk:
            loaded = datasets.load_from_disk(source)
        else:
            loaded = datasets.load_dataset(source, config)
    except Exception as error:  # `datasets` raises dozens of kinds, and each is about the source or the network.
        raise UserError(f"{source}: `datasets` cannot load it ({brief(error.__cause__ or error)})") from None
    if isinstance(loaded, dict):
        return {str(split): table for split, table in loaded.items()}
    return {"train": loaded}


def splits_by_file_name(files: list[Path]) -> dict[str, Table]:
    """Joins parquet files into a table for each split. As on the hub, testB-00000-of-00002.parquet is part of testB."""
    datasets = require("datasets", "reading a folder of parquet files")
    shards: dict[str, list[Table]] = {}
    for file in files:
        split = re.sub(r"-\d+-of-\d+.*", "", file.stem)
        shards.setdefault(split, []).append(open_splits(str(file))["train"])
    return {split: datasets.concatenate_datasets(tables) for split, tables in shards.items()}


def is_csv(table: Table) -> bool:
    """Returns whether the table is a CSV or TSV file, judged by its name."""
    return isinstance(table, Path) and table.name.lower().removesuffix(".gz").endswith((".csv", ".tsv"))


def column_names(table: Table) -> list[str]:
    """Returns the names of a table's columns, or [] if it has no records.

    A file is read to its end, since in JSON a column may first appear in the last record.
    """
    if isinstance(table, Path):
        return list(dict.fromkeys(name for _, record in records(table) for name in record))
    return table.column_names if len(table) else []


def records(table: Table, columns: list[str] | None = None) -> Iterator[tuple[int, dict]]:
    """Yields (number, record) for each record of a table. The number is its line in a text file, or its position.

    `columns` is only a hint, which spares reading the other columns where the table's format allows that.
    """
    if is_csv(table):
        return _csv_records(table)
    if isinstance(table, Path):
        return read_table(table)
    return _dataset_records(table.select_columns(columns) if columns else table)


def _dataset_records(dataset: Any) -> Iterator[tuple[int, dict]]:
    """Yields a `Dataset`'s numbered records. An image stays {"bytes", "path"}, and a class number becomes its name."""
    datasets = require("datasets", "reading a table")
    class_names = {
        column: feature.names
        for column, feature in dataset.features.items()
        if isinstance(feature, datasets.ClassLabel)
    }
    batches = dataset.with_format("arrow").iter(batch_size=64)
    raw_records = (record for batch in batches for record in batch.to_pylist())
    try:
        for number, record in enumerate(raw_records, 1):
            for column, names in class_names.items():
                class_number = record[column]
                record[column] = names[class_number] if class_number in range(len(names)) else None
            yield number, record
    except (ValueError, OverflowError) as error:
        raise UserError(f"the table is damaged ({brief(error)})") from None


class _Header(NamedTuple):
    """The line of a CSV file that names its columns."""

    names: list[str]
    delimiter: str
    line_number: int


def _read_header(file: IO[str], path: Path) -> _Header | None:
    """Reads a CSV file up to its header, the first line with two or more cells. Returns None for an empty file.

    A title above the header has one cell, and so is passed over.
    """
    line_number = 0
    for line_number, line in enumerate(file, 1):
        delimiter = max(_DELIMITERS, key=line.count)
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        names = [cell.strip() for cell in cells]
        if len(names) - names.count("") >= 2:
            check_column_names(names, f"{path}, line {line_number}")
            return _Header(names, delimiter, line_number)
    if line_number:
        raise UserError(f"{path}: found no line that names two or more columns")
    return None


def _csv_records(path: Path) -> Iterator[tuple[int, dict]]:
    """Yields (line number, record) for each record of a CSV or TSV file. A short line's missing cells are None."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    with open_text(path) as file:
        header = _read_header(file, path)
        if header is None:
            return
        reader = csv.reader(file, delimiter=header.delimiter, skipinitialspace=True, strict=True)
        first_line = header.line_number + 1  # A record may span several lines.
        try:
            for cells in reader:
                last_line = header.line_number + reader.line_num
                _check_cells(cells, header, first_line, last_line)
                if any(cell.strip() for cell in cells):
                    yield first_line, dict.fromkeys(header.names) | dict(zip(header.names, cells))
                first_line = last_line + 1
        except csv.Error as error:
            raise UserError(f"{path}, row {first_line}: not valid CSV ({error}). Check its quotes") from None


def _check_cells(cells: list[str], header: _Header, first_line: int, last_line: int) -> None:
    """Raises csv.Error if a record has more cells than the header, or if a quote in a TSV has swallowed other lines."""
    num_columns = len(header.names)
    if any(cell.strip() for cell in cells[num_columns:]):
        raise csv.Error(
            f"{len(cells)} cells under the {num_columns} column names of line {header.line_number}, "
            f"{excerpt(header.names)}; is that line a title, or is a separator not quoted?"
        )
    # Some programs quote cells in a TSV, and others write quotes as plain text.
    if header.delimiter == "\t" and any("\n" in cell and cell.count("\t") >= num_columns - 1 for cell in cells):
        raise csv.Error(
            f"a quote opens on line {first_line} and closes on line {last_line}, around what "
            'could be rows. Write a quote that is text as """", or save the table as CSV'
        )


def parsed(cell: Any) -> Any:
    """Returns the list or dict that a text cell holds as JSON or as a Python literal. Other cells are unchanged."""
    if not isinstance(cell, str):
        return cell
    text = cell.strip()
    if text.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(text)
            if repr(value) == text:  # Without this check, NumPy's ['a' 'b'] would be read as ['ab'].
                return value
    return cell


def is_blank(cell: Any) -> bool:
    """Returns whether a cell is None, or only white space, or NaN, which is how pandas holds an empty cell."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def images_in(record: dict, columns: Sequence[str]) -> list:
    """Returns the images in these columns of a record, in one flat list, each still a path, a URL or embedded bytes."""
    images = []
    for column in columns:
        cell = parsed(record.get(column))
        images += cell if isinstance(cell, list) else [cell]
    return [image for image in images if not is_blank(image)]


def _unwrapped(image: Any) -> Any:
    """Returns the bytes or text inside `datasets`' {"bytes", "path"} or OpenAI's {"url"}. Other values stay."""
    if isinstance(image, dict):
        return image.get("bytes") or image.get("path") or image.get("url") or image
    return image


class PlacedRecord(NamedTuple):
    """A record of a table, with the place where it stands."""

    split: str
    position: int  # within its split, counted from 0
    where: str  # as in "clicks.csv, row 12", for messages
    record: dict


class Source:
    """The tables that --input and --split name. It yields their records, and turns the images in those into files."""

    def __init__(self, args: argparse.Namespace, folder: Path, tally: Tally, images_of: Callable[[dict], Iterable]):
        """Opens the tables. Embedded images will be saved in `folder`, and `images_of` gives a record's images."""
        self.args = args
        self.folder = folder
        self.images_of = images_of
        splits = open_splits(args.input, args.config, class_labels=args.source != "chats")
        self.has_several_splits = len(splits) > 1
        self.tables = _splits_to_read(splits, args, tally)
        input_folder = args.input if os.path.isdir(args.input) else os.path.dirname(args.input)
        self.image_root = os.path.abspath(args.images or input_folder)
        self.finder = ImageFinder([self.image_root], self._all_paths, partial(tally.fix, args.source, MOVED))

    def _all_paths(self) -> Iterator[str]:
        """Yields every image path in the tables, as it is written there."""
        for placed in self.records():
            images = map(_unwrapped, self.images_of(placed.record))
            yield from filter(_is_path, images)

    def records(self, columns: list[str] | None = None) -> Iterator[PlacedRecord]:
        """Yields the records of all the tables in turn. With `columns`, a record may lack the other columns."""
        for split, table in self.tables.items():
            table_name = f"{self.args.input} ({split})" if self.has_several_splits else self.args.input
            for position, (number, record) in enumerate(records(table, columns)):
                yield PlacedRecord(split, position, f"{table_name}, row {number}", record)

    def path(self, image: Any) -> str:
        """Returns the absolute path of the file for an image in a cell.

        Embedded bytes or a data URL are saved first.
        """
        content = _unwrapped(image)
        if isinstance(content, str) and content.startswith("data:"):
            content = _decode_data_url(content)
        if isinstance(content, bytes):
            return save_image(content, self.folder, _embedded_stem(image))
        if not _is_path(content):
            raise UserError(f"{excerpt(content)} is no local path, data URL or embedded image. Nothing is downloaded")
        path = self.finder.find(check_unicode(content))
        if not os.path.isfile(path) and not self.args.skip_image_check:
            raise UserError(f"the image {path} is missing. Give {shlex.join(images_flag(path, self.image_root))}")
        return path

    def unshown(self, record: dict, used_columns: Collection[str], shown_images: list) -> list[str]:
        """Returns the columns, apart from `used_columns`, that hold an image which the model would not be shown.

        If there is such a column and --image_column was not given, it raises UserError instead.
        """
        columns = [
            column
            for column, cell in record.items()
            if column not in used_columns and holds_image(cell) and self._adds_an_image(record, column, shown_images)
        ]
        if columns and not self.args.image_column:
            advice = 'Give --image_column every column of images to show, or "none"'
            raise UserError(f"the column {columns[0]!r} holds an image, which would be lost. {advice}")
        return columns

    def _adds_an_image(self, record: dict, column: str, shown_images: list) -> bool:
        """Returns whether a column that seems to hold images has one that is not among `shown_images`.

        If any image is shown, a path to no existing file does not count: it may only name a shown image, or its origin.
        """
        if not shown_images:
            return True
        shown = [self._path_or_bytes(image) for image in shown_images]
        for image in map(self._path_or_bytes, images_in(record, [column])):
            is_only_a_name = type(image) is str and not os.path.exists(image)
            if image not in shown and not is_only_a_name:
                return True
        return False

    def _path_or_bytes(self, image: Any) -> Any:
        """Returns an image in the form in which two can be compared: its absolute path, or its embedded content."""
        content = _unwrapped(image)
        return find_image(content, [self.image_root]) if _is_path(content) else content


def _splits_to_read(splits: dict[str, Table], args: argparse.Namespace, tally: Tally) -> dict[str, Table]:
    """Returns the split that --split names, or the only one, or else train followed by the val and test splits."""
    default_split = next(iter(splits)) if len(splits) == 1 else "train"
    first_split = args.split or default_split
    if first_split not in splits:
        raise UserError(f"{args.input} has no split {first_split!r}; give --split one of {', '.join(splits)}")
    chosen = {first_split: splits[first_split]}
    if args.split:
        return chosen
    for split, table in splits.items():
        if split in SPLIT_NAMES:
            chosen[split] = table
        elif split != first_split:
            tally.skip(args.source, "split that is not called train, val or test; --split reads one", split)
    return chosen


def _decode_data_url(url: str) -> bytes:
    try:
        return base64.b64decode(unquote(url.partition(";base64,")[2]))
    except ValueError as error:
        raise UserError(f"the data URL {excerpt(url)} is not valid base64 ({error})") from None


def _embedded_stem(image: Any) -> str | None:
    """Returns the stem of the file name that an embedded image came with, if it can serve as a file name again.

    The image is saved under that name, which helps to keep its copies and neighbouring frames in one split.
    """
    if not isinstance(image, dict):
        return None
    name = str(image.get("path") or "").replace("\\", "/").rpartition("/")[2]
    return Path(name).stem if name.isprintable() and len(name.encode()) < _LONGEST_NAME else None


def _is_path(image: Any) -> bool:
    """Returns whether a cell's image is text that could be a local path, and not a URL or bytes."""
    if not isinstance(image, str) or len(image) > _LONGEST_PATH or "\0" in image:
        return False
    return not image.startswith(("http://", "https://", "data:"))


def save_image(data: bytes, folder: Path, stem: str | None = None) -> str:
    """Writes an embedded image's bytes to a file in `folder`, once however often it occurs, and returns the path.

    The file is named `stem`, or without one by the image's hash. If another image has that name, it is `stem`_hash.
    """
    try:
        with Image.open(io.BytesIO(data)) as image:
            suffix = "jpg" if image.format in ("JPEG", "MPO") else str(image.format).lower()
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"the embedded image is corrupt or too large ({type(error).__name__})") from None
    digest = hashlib.sha256(data).hexdigest()[:20]
    path = folder / f"{stem or digest}.{suffix}"
    if stem and path.exists() and path.read_bytes() != data:
        path = folder / f"{stem}_{digest}.{suffix}"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return os.path.abspath(path)
