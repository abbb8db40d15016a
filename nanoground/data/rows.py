"""Reads and writes rows: the one format that the converters write, and that training and evaluation read."""

import hashlib
import json
import os
import pickle
import random
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar, overload

from nanoground.data.chats import HOW_TO_GIVE_IMAGES, REASONING, image_part, image_paths, normalise_chat, text_of
from nanoground.data.images import check_image, holds_image
from nanoground.data.layouts import how_to_convert, images_flag, is_another_trainers
from nanoground.data.paths import ImageFinder, relative_to
from nanoground.data.targets import WrongScale
from nanoground.errors import UserError, warn
from nanoground.reading import check_unicode, excerpt, read_json, read_table
from nanoground.writing import replacing

IMAGE_CHECK_SECONDS = 30  # the time for each of two passes: that the photos exist, and that they decode
_BLOCK = 32  # rows that are compressed together

T = TypeVar("T")


@dataclass(frozen=True)
class Row:
    """One chat to learn from or to be scored on."""

    id: str
    messages: list[dict]  # every content is a list of image and text parts; the last message is the answer
    task: str = ""
    columns: dict = field(default_factory=dict)  # the file's further columns, for the user's rewards
    where: str = ""  # "data/sft.parquet, row 12", for error messages

    @property
    def images(self) -> list[str]:
        """The paths of the row's images, in order."""
        return image_paths(self.messages)

    @property
    def prompt(self) -> list[dict]:
        """All messages but the answer."""
        return self.messages[:-1]

    @property
    def solution(self) -> str:
        """The text of the answer."""
        return text_of(self.messages[-1])


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yields lists of `size` items. The last may be shorter."""
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def _with_paths(messages: list[dict], change: Callable[[str], str]) -> list[dict]:
    """Returns a copy of the messages in which each image's path is replaced by `change(path)`."""
    changed = []
    for message in messages:
        parts = [image_part(change(part["image"])) if part["type"] == "image" else part for part in message["content"]]
        changed.append(message | {"content": parts})
    return changed


class Rows(Sequence[Row]):
    """A file's rows, held compressed, so that every process of a run can afford a million. Indexing builds a Row."""

    def __init__(self, path: str | Path) -> None:
        self.path = str(path)
        self.folders, kept_columns = _read_summary(Path(path))
        self.moved: deque[str] = deque(maxlen=1)  # a note on the latest photo that was found by the end of its path
        self.finder = ImageFinder(self.folders, self._image_names, self.moved.append)
        self.blocks: list[bytes] = []
        self.length = 0
        for block in batched(_checked_rows(path, kept_columns), _BLOCK):
            # Each row is pickled alone, so that reading one does not build the others of its block.
            pickles = [pickle.dumps((row.id, row.messages, row.task, row.columns, row.where)) for row in block]
            self.blocks.append(zlib.compress(pickle.dumps(pickles), level=1))
            self.length += len(block)

    def __len__(self) -> int:
        return self.length

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return [self[i] for i in range(self.length)[index]]
        row = self.as_written(range(self.length)[index])  # the range resolves a negative index, and checks the bounds
        row.messages[:] = _with_paths(row.messages, self.finder.find)
        return row

    def _image_names(self) -> Iterator[str]:
        return (name for row in as_written(self) for name in row.images)

    def as_written(self, index: int) -> Row:
        """Returns a row with its image paths as the file spells them, which needs no look at the disk."""
        block, place = divmod(index, _BLOCK)
        return Row(*pickle.loads(_decompress(self.blocks[block])[place]))


@lru_cache(maxsize=4)
def _decompress(block: bytes) -> list[bytes]:
    return pickle.loads(zlib.decompress(block))


def _read_summary(path: Path) -> tuple[list[str], list[str]]:
    """Returns the folders in which to look for a rows file's photos, and the columns that --keep_columns kept.

    The summary.json beside the file remembers where the photos were, in case the rows have moved without them.
    """
    folder = path.resolve().parent
    try:
        summary = read_json(folder / "summary.json")
        photo_folder = summary.get("photo_folder")
        kept_columns = summary.get("settings", {}).get("keep_columns")
    except (UserError, AttributeError):  # there is no summary, or another program wrote it
        photo_folder = kept_columns = None
    folders = [str(folder), os.path.abspath(path.parent), str(photo_folder or folder)]
    return list(dict.fromkeys(folders)), kept_columns or []


def _checked_rows(path: str | Path, kept_columns: list[str]) -> Iterator[Row]:
    """Yields a file's rows, and raises a UserError that names the first bad one."""
    number_of_id: dict[str, int] = {}
    not_image_columns = {"id", "task", "messages", "choices", *kept_columns}
    for index, (number, record) in enumerate(read_table(path)):
        where = f"{path}, row {number}"
        try:
            if "messages" not in record:
                raise UserError(f'there is no "messages" column, only {excerpt(list(record))}')
            row_id = to_id(record.pop("id", None), default=index)
            if number_of_id.setdefault(row_id, number) != number:
                raise UserError(f"duplicate id {excerpt(row_id)}, which row {number_of_id[row_id]} has too")
            messages = normalise_chat(record["messages"])
            if column := _column_of_lost_images(record, not_image_columns, len(image_paths(messages))):
                raise UserError(
                    f'the column "{column}" holds an image that the messages lack, so the model would not see it. '
                    f"{HOW_TO_GIVE_IMAGES}. If the row needs no image, remove the column."
                )
        except UserError as error:
            needs_converting = isinstance(error, WrongScale) or is_another_trainers(record)
            raise UserError(f"{where}: {error}{how_to_convert(path) if needs_converting else ''}") from None
        del record["messages"]
        task = record.pop("task", None)
        yield Row(row_id, messages, "" if task is None else str(task).strip(), record, where)


def _column_of_lost_images(record: dict, not_image_columns: set[str], num_images: int) -> str | None:
    """Returns the name of a column with images that the chat lacks, or None. The chat has `num_images` images.

    If the chat has any, only an "images" list that is longer counts.
    """
    for name, cell in record.items():
        if name in not_image_columns or not cell:
            continue
        if num_images:
            if name == "images" and isinstance(cell, list) and len(cell) > num_images:
                return name
        elif name in ("image", "images") or holds_image(cell):
            return name
    return None


def to_id(value: Any, default: int | None = None) -> str:
    """Returns an id as text, so that 7, 7.0 and "7" are the same id. An empty cell gives `default`."""
    if value is None or value == "":
        value = default
    if type(value) not in (str, int, float):
        raise UserError(f"an id is text or a number, not {excerpt(value)}")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip()


def read_rows(path: str | Path, check_images: bool = True) -> Rows:
    """Reads and checks a parquet, JSON Lines or JSON file of rows. With `check_images=False` no photo is opened."""
    rows = Rows(path)
    if not rows:
        raise UserError(f"{path}: the file is empty: it holds no rows")
    if check_images:
        for check, verb in ((_check_exists, "looked for"), (check_image, "decoded")):
            checked = _check_photos(rows, check)
            if checked < len(rows):
                warn(f"{path}: {verb} the photos of {checked:,} of {len(rows):,} rows; the rest are checked when used")
    if rows.moved:
        warn(f"{path}: some photos have moved, and were found by the end of their paths ({rows.moved[0]})")
    return rows


def _check_exists(path: str) -> None:
    if not os.path.exists(path):
        raise UserError(f"the image {path} is missing")


def _check_photos(rows: Rows, check: Callable[[str], None]) -> int:
    """Runs `check` on the rows' photos until the time is up, and returns how many rows it covered."""
    block_starts = list(range(0, len(rows), _BLOCK))
    if len(rows) > 10_000:  # the time may not suffice, so the checks are spread over the whole file
        random.Random(0).shuffle(block_starts)
    deadline = time.monotonic() + IMAGE_CHECK_SECONDS
    checked_rows = 0
    checked_images: set[str] = set()
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for start in block_starts:
            block = rows[start : start + _BLOCK]
            jobs = []
            for row in block:
                jobs += [(row, image, pool.submit(check, image)) for image in row.images if image not in checked_images]
                checked_images.update(row.images)
            for row, image, job in jobs:
                try:
                    job.result()
                except UserError as error:
                    is_missing = not os.path.exists(image)
                    advice = how_to_convert(rows.path, *images_flag(image, rows.folders[0])) if is_missing else ""
                    raise UserError(f"{row.where}: {error}{advice}") from None
            checked_rows += len(block)
            if time.monotonic() > deadline:
                break
    return checked_rows


def write_rows(path: str | Path, rows: Iterable[Row]) -> None:
    """Writes rows as parquet, or as JSON Lines if the name ends in .jsonl. Image paths become relative to the file."""
    relative = relative_to(Path(path).resolve().parent)

    def record(row: Row) -> dict:
        return {"id": row.id, "task": row.task, "messages": _with_paths(row.messages, relative), **row.columns}

    with replacing(path) as partial:
        if Path(path).suffix == ".jsonl":
            with open(partial, "w", encoding="utf-8") as file:
                file.writelines(_to_json(record(row), row.where) + "\n" for row in rows)
        else:
            _write_parquet(partial, ((row.where, record(row)) for row in rows))


def _to_json(value: Any, where: str) -> str:
    return check_unicode(json.dumps(value, ensure_ascii=False), f"{where}: ")


def _write_parquet(path: Path, records: Iterable[tuple[str, dict]]) -> None:
    """Writes one parquet file from (where, record) pairs. `where` is the record's place in the source, for errors."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    # A later row may bring a new column, so batches wait, compressed, until the whole schema is known. They wait in
    # Arrow's own memory: its threads let go of a file some time after the read, and for a Python object they then
    # need the GIL, which aborts the process if the interpreter is exiting.
    schema = pa.schema(dict.fromkeys(("id", "task", "messages"), pa.string()))
    waiting_batches = []
    for batch in batched(records, 4096):
        table, schema = _to_arrow(batch, schema)
        sink = pa.BufferOutputStream()
        pq.write_table(table, sink, compression="zstd")
        waiting_batches.append(sink.getvalue())
    with pq.ParquetWriter(path, schema, compression="zstd", write_page_checksum=True) as writer:
        for buffer in waiting_batches:
            table = pq.ParquetFile(pa.BufferReader(buffer)).read()
            # Joined to an empty table of the whole schema, the batch gains the columns that it lacks.
            writer.write_table(pa.concat_tables([schema.empty_table(), table], promote_options="permissive"))


def _to_arrow(batch: list[tuple[str, dict]], schema: Any) -> tuple[Any, Any]:
    """Returns a batch of records as an Arrow table, and `schema` widened to hold that table's columns."""
    import pyarrow as pa

    records = [record | {"messages": _to_json(record["messages"], where)} for where, record in batch]
    columns = {}
    for name in dict.fromkeys(name for record in records for name in record):
        try:
            columns[name] = pa.array([record.get(name) for record in records])
            schema = pa.unify_schemas([schema, pa.schema({name: columns[name].type})], promote_options="permissive")
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            for where, record in batch:
                cell = record.get(name)
                if column_type(cell) is None:
                    raise UserError(f"{where}: the column {name!r} holds {excerpt(cell)}: {error}") from None
            raise UserError(f"the column {name!r} mixes types, which parquet cannot hold ({error})") from None
    return pa.table(columns), schema


def column_type(cell: Any, earlier: Any = None) -> Any:
    """Returns the Arrow type that holds both `cell` and a column of the type `earlier`, or None if there is none."""
    import pyarrow as pa

    try:
        cell_type = pa.array([cell]).type
        if not earlier or cell_type == earlier:
            return cell_type
        schemas = [pa.schema({"cell": earlier}), pa.schema({"cell": cell_type})]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pa.ArrowException, OverflowError, UnicodeError):
        return None


def as_written(rows: Sequence[Row]) -> Iterable[Row]:
    """Yields the rows with their image paths as the file spells them: a fast pass, with no look at the disk."""
    return map(rows.as_written, range(len(rows))) if isinstance(rows, Rows) else rows


def _file_name(image: str) -> str:
    return image.replace("\\", "/").rpartition("/")[2].strip().lower()


def data_hashes(rows: Sequence[Row]) -> dict[str, str]:
    """Returns hashes of the rows' ids, tasks, texts, columns and image file names, in order. Pixels are not hashed.

    Moving the folder keeps the hashes. The reasoning has a hash of its own, because stored runs and scores have a
    `data_hash` without it.
    """
    data_hash = hashlib.sha256()
    reasoning_hash = hashlib.sha256()
    for row in as_written(rows):
        messages = _with_paths(row.messages, _file_name)
        reasonings = [message.pop(REASONING, "") for message in messages]
        reasoning_hash.update(json.dumps(reasonings).encode())
        columns = {name: value for name, value in row.columns.items() if value is not None}
        data_hash.update(json.dumps([row.id, row.task, messages, columns], sort_keys=True, default=str).encode())
    return {"data_hash": data_hash.hexdigest()[:16], "reasoning_hash": reasoning_hash.hexdigest()[:16]}
