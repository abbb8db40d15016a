"""Tables of records with images in them: a hub name or a folder through `datasets`, or a single file."""

import argparse
import ast
import base64
import csv
import hashlib
import io
import json
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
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


def open_splits(source: str, config: str | None = None, class_labels: bool = True) -> dict[str, Table]:
    """By name. A single file is the split "train", as in `datasets`, which a parquet file's `class_labels` need."""
    if os.path.isfile(source) and config:
        raise UserError(f"{source} is one file, so --config does not apply")
    if os.path.isfile(source) and not (class_labels and is_parquet(source)):
        return {"train": Path(source)}
    if not os.path.exists(source) and not is_hub_name(source):
        raise UserError(f"{source}: no such file or folder")
    datasets = require("datasets", f"reading {source}")
    try:
        if os.path.isfile(source):
            loaded = datasets.Dataset.from_parquet(source)
        elif any(os.path.exists(os.path.join(source, name)) for name in ("dataset_dict.json", "state.json")):
            loaded = datasets.load_from_disk(source)
        else:
            loaded = datasets.load_dataset(source, config)
    except Exception as error:  # it raises dozens of kinds, and each is about the source or the network
        raise UserError(f"{source}: `datasets` cannot load it ({brief(error.__cause__ or error)})") from None
    return {str(name): split for name, split in loaded.items()} if isinstance(loaded, dict) else {"train": loaded}


def splits_by_file_name(files: list[Path]) -> dict[str, Table]:
    """Parquet files named as on the hub: testB-00000-of-00002.parquet is a part of the split testB."""
    datasets = require("datasets", "reading a folder of parquet files")
    parts: dict[str, list[Table]] = {}
    for file in files:
        parts.setdefault(re.sub(r"-\d+-of-\d+.*", "", file.stem), []).append(open_splits(str(file))["train"])
    return {name: datasets.concatenate_datasets(tables) for name, tables in parts.items()}


def is_csv(table: Table) -> bool:
    return isinstance(table, Path) and table.name.lower().removesuffix(".gz").endswith((".csv", ".tsv"))


def column_names(table: Table) -> list[str]:
    """Those of every row: in JSON, a column may first appear in the last."""
    if isinstance(table, Path):
        return list(dict.fromkeys(name for _, record in records(table) for name in record))
    return table.column_names if len(table) else []


def records(table: Table, columns: list[str] | None = None) -> Iterator[tuple[int, dict]]:
    """Numbered records. An embedded image stays `{"bytes", "path"}`, and a class label becomes its name."""
    if isinstance(table, Path):
        yield from _csv_records(table) if is_csv(table) else read_table(table)
        return
    table = table.select_columns(columns) if columns else table
    class_label = require("datasets", "reading a table").ClassLabel
    classes = {name: feature.names for name, feature in table.features.items() if isinstance(feature, class_label)}
    rows = (row for batch in table.with_format("arrow").iter(batch_size=64) for row in batch.to_pylist())
    try:
        for number, row in enumerate(rows, 1):
            for name, names in classes.items():
                row[name] = names[row[name]] if row[name] in range(len(names)) else None
            yield number, row
    except (ValueError, OverflowError) as error:
        raise UserError(f"the table is damaged ({brief(error)})") from None


def _csv_records(path: Path) -> Iterator[tuple[int, dict]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    with open_text(path) as file:
        names: list[str] = []
        above, delimiter = 0, ","
        while sum(map(bool, names)) < 2 and (line := file.readline()):  # a title above the header has one cell
            above, delimiter = above + 1, max(",;\t|", key=line.count)
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
        if above and sum(map(bool, names)) < 2:
            raise UserError(f"{path}: found no line that names two or more columns")
        check_column_names(names, f"{path}, line {above}")
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        start = above + 1  # the line on which the next row begins
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells[len(names) :]):
                    raise csv.Error(
                        f"{len(cells)} cells under the {len(names)} column names of line {above}, {excerpt(names)}; "
                        "is that line a title, or is a separator not quoted?"
                    )
                # Some programs quote in a TSV, and others take quotes for text.
                if delimiter == "\t" and any("\n" in cell and cell.count("\t") >= len(names) - 1 for cell in cells):
                    raise csv.Error(
                        f"a quote opens on line {start} and closes on line {above + reader.line_num}, around what "
                        'could be rows. Write a quote that is text as """", or save the table as CSV'
                    )
                if any(cell.strip() for cell in cells):
                    yield start, dict.fromkeys(names) | dict(zip(names, cells))
                start = above + reader.line_num + 1
        except csv.Error as error:
            raise UserError(f"{path}, row {start}: not valid CSV ({error}). Check its quotes") from None


def parsed(cell: Any) -> Any:
    """A list or mapping that a CSV cell spells in JSON, or exactly as Python does, which is how pandas saves it."""
    if isinstance(cell, str) and (text := cell.strip()).startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if repr(value := ast.literal_eval(text)) == text:  # NumPy's ['a' 'b'] would be read as ['ab']
                return value
    return cell


def images_in(record: dict, names: Sequence[str]) -> list:
    """Each image in these columns, as the table holds it."""
    cells = [parsed(record.get(name)) for name in names]
    items = [item for cell in cells for item in (cell if isinstance(cell, list) else [cell])]
    return [item for item in items if item is not None and (not isinstance(item, str) or item.strip())]


def _unwrapped(image: Any) -> Any:
    """The bytes or text in `datasets`' {"bytes", "path"} or OpenAI's {"url"}."""
    return image.get("bytes") or image.get("path") or image.get("url") or image if isinstance(image, dict) else image


class Source:
    """The splits to read, and their images as files. Embedded ones are saved in `folder`."""

    def __init__(self, args: argparse.Namespace, folder: Path, tally: Tally, images_of: Callable[[dict], Iterable]):
        self.args, self.folder, source = args, folder, args.input
        splits = open_splits(source, args.config, class_labels=args.source == "qa")
        if (first := args.split or (min(splits) if len(splits) == 1 else "train")) not in splits:
            raise UserError(f"{source} has no split {first!r}; give --split one of {', '.join(splits)}")
        self.tables, self.several = {first: splits.pop(first)}, bool(splits)
        for name in () if args.split else splits:
            if name in SPLIT_NAMES:
                self.tables[name] = splits[name]
            else:
                tally.skip(args.source, "split that is not called train, val or test; --split reads one", name)

        def all_paths() -> Iterator[str]:
            images = (_unwrapped(image) for *_, record in self.records() for image in images_of(record))
            return filter(_is_path, images)

        self.home = os.path.abspath(args.images or (source if os.path.isdir(source) else os.path.dirname(source)))
        self.finder = ImageFinder([self.home], all_paths, partial(tally.fix, args.source, MOVED))

    def records(self, columns: list[str] | None = None) -> Iterator[tuple[str, int, str, dict]]:
        """Each with its split, its position in that, and its place for messages."""
        for split, table in self.tables.items():
            name = f"{self.args.input} ({split})" if self.several else self.args.input
            for index, (number, record) in enumerate(records(table, columns)):
                yield split, index, f"{name}, row {number}", record

    def path(self, image: Any) -> str:
        stem, image = _own_stem(image), _unwrapped(image)
        if isinstance(image, str) and image.startswith("data:"):
            try:
                image = base64.b64decode(unquote(image.partition(";base64,")[2]))
            except ValueError as error:
                raise UserError(f"the data URL {excerpt(image)} is not valid base64 ({error})") from None
        if isinstance(image, bytes):
            return save_image(image, self.folder, stem)
        if not _is_path(image):
            raise UserError(f"{excerpt(image)} is no local path, data URL or embedded image. Nothing is downloaded")
        if not os.path.isfile(path := self.finder.find(check_unicode(image))) and not self.args.skip_image_check:
            raise UserError(f"the image {path} is missing. Give {shlex.join(images_flag(path, self.home))}")
        return path

    def unshown(self, record: dict, used: Collection[str], shown: list) -> list[str]:
        """The other columns that hold an image. They are refused, unless --image_column has said which to show.

        Beside the images that are shown, a column may well repeat their names, or say where they came from.
        """

        def is_new(name: str) -> bool:
            own, others = (
                [find_image(one, [self.home]) if _is_path(one) else one for one in map(_unwrapped, images)]
                for images in (shown, images_in(record, [name]))
            )
            return not own or any(one not in own and (type(one) is not str or os.path.exists(one)) for one in others)

        names = [name for name in record if name not in used and holds_image(record[name]) and is_new(name)]
        if names and not self.args.image_column:
            what = 'Give --image_column every column of images to show, or "none"'
            raise UserError(f"the column {names[0]!r} holds an image, which would be lost. {what}")
        return names


def _own_stem(image: Any) -> str | None:
    """An embedded image keeps its name, by which its copies and neighbouring frames stay in one split."""
    name = str(image.get("path") or "").replace("\\", "/").rpartition("/")[2] if isinstance(image, dict) else ""
    return Path(name).stem if name.isprintable() and len(name.encode()) < 200 else None


def _is_path(image: Any) -> bool:
    is_text = isinstance(image, str) and len(image) <= _LONGEST_PATH and "\0" not in image
    return is_text and not image.startswith(("http://", "https://", "data:"))


def save_image(data: bytes, folder: Path, stem: str | None = None) -> str:
    """Write an embedded image as it is, once however often it occurs. Its name is `stem`, or else its hash."""
    try:
        with Image.open(io.BytesIO(data)) as image:
            suffix = {"JPEG": "jpg", "MPO": "jpg"}.get(str(image.format), str(image.format).lower())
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
