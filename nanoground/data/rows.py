"""Rows: the one format that the converters write and that training and evaluation read."""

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

IMAGE_CHECK_SECONDS = 30  # for each of two passes: that the photos exist, and that they decode
_BLOCK = 32  # rows that are compressed together

T = TypeVar("T")


@dataclass(frozen=True)
class Row:
    id: str
    messages: list[dict]  # every content is a list of image and text parts; the last message is the answer
    task: str = ""
    columns: dict = field(default_factory=dict)  # the user's own
    where: str = ""  # "data/sft.parquet, row 12", for error messages

    @property
    def images(self) -> list[str]:
        return image_paths(self.messages)

    @property
    def prompt(self) -> list[dict]:
        return self.messages[:-1]

    @property
    def solution(self) -> str:
        return text_of(self.messages[-1])


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def _with_paths(messages: list[dict], change: Callable[[str], str]) -> list[dict]:
    return [
        m | {"content": [image_part(change(p["image"])) if p["type"] == "image" else p for p in m["content"]]}
        for m in messages
    ]


class Rows(Sequence[Row]):
    """A file's rows, held compressed, so that every process of a run can afford a million. Indexing builds a Row."""

    def __init__(self, path: str | Path) -> None:
        self.path = str(path)
        self.folders, kept_columns = _from_summary(Path(path))
        self.moved: deque[str] = deque(maxlen=1)  # a photo that was found by the end of its path
        self.finder = ImageFinder(self.folders, self._image_names, self.moved.append)
        self.blocks: list[bytes] = []
        self.length = 0
        for block in batched(_checked_records(path, kept_columns), _BLOCK):
            self.blocks.append(zlib.compress(pickle.dumps([pickle.dumps(record) for record in block]), 1))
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
        row = self.as_written(range(self.length)[index])
        row.messages[:] = _with_paths(row.messages, self.finder.find)
        return row

    def _image_names(self) -> Iterator[str]:
        return (name for row in as_written(self) for name in row.images)

    def as_written(self, index: int) -> Row:
        """The row with its image paths as the file spells them, which needs no look at the disk."""
        number, row_id, messages, task, columns = pickle.loads(_unpack(self.blocks[index // _BLOCK])[index % _BLOCK])
        return Row(row_id, messages, task, columns, f"{self.path}, row {number}")


@lru_cache(maxsize=4)
def _unpack(block: bytes) -> list[bytes]:
    return pickle.loads(zlib.decompress(block))


def _from_summary(path: Path) -> tuple[list[str], list[str]]:
    """Where to look for photos, in case the rows have moved without them; and the columns of `--keep_columns`."""
    folder = path.resolve().parent
    try:
        summary = read_json(folder / "summary.json")
        photos, kept_columns = summary.get("photo_folder"), summary.get("settings", {}).get("keep_columns")
    except (UserError, AttributeError):  # there is none, or it is not ours
        photos = kept_columns = None
    return list(dict.fromkeys([str(folder), os.path.abspath(path.parent), str(photos or folder)])), kept_columns or []


def _checked_records(path: str | Path, kept_columns: list[str]) -> Iterator[tuple]:
    seen: dict[str, int] = {}
    not_images = {"id", "task", "messages", "choices", *kept_columns}
    for index, (number, record) in enumerate(read_table(path)):
        try:
            if "messages" not in record:
                raise UserError(f'there is no "messages" column, only {excerpt(list(record))}')
            row_id = to_id(record.pop("id", None), default=index)
            if seen.setdefault(row_id, number) != number:
                raise UserError(f"duplicate id {excerpt(row_id)}, which row {seen[row_id]} has too")
            messages = normalise_chat(record["messages"])
            if column := _lost_images(record, not_images, len(image_paths(messages))):
                raise UserError(
                    f'the column "{column}" holds an image that the messages lack, so the model would not see it. '
                    f"{HOW_TO_GIVE_IMAGES}. If the row needs no image, remove the column."
                )
        except UserError as error:
            foreign = isinstance(error, WrongScale) or is_another_trainers(record)
            raise UserError(f"{path}, row {number}: {error}{how_to_convert(path) if foreign else ''}") from None
        del record["messages"]
        task = record.pop("task", None)
        yield number, row_id, messages, "" if task is None else str(task).strip(), record


def _lost_images(record: dict, not_images: set[str], num_images: int) -> str | None:
    """The column in which other trainers would look for the row's images, if the chat has fewer."""
    for name, cell in record.items():
        if name in not_images or not cell:
            continue
        if num_images:
            if name == "images" and isinstance(cell, list) and len(cell) > num_images:
                return name
        elif name in ("image", "images") or holds_image(cell):
            return name
    return None


def to_id(value: Any, default: int | None = None) -> str:
    """An id as text: 7, 7.0 and "7" are the same id."""
    value = default if value is None or value == "" else value
    if type(value) not in (str, int, float):
        raise UserError(f"an id is text or a number, not {excerpt(value)}")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def read_rows(path: str | Path, check_images: bool = True) -> Rows:
    """Read and check a parquet, JSON Lines or JSON file of rows. With `check_images=False` no photo is opened."""
    rows = Rows(path)
    if not rows:
        raise UserError(f"{path}: the file is empty: it holds no rows")
    if check_images:
        for check, verb in ((_check_exists, "looked for"), (check_image, "decoded")):
            if (done := _check_photos(rows, check)) < len(rows):
                warn(f"{path}: {verb} the photos of {done:,} of {len(rows):,} rows; the rest are checked when used")
    if rows.moved:
        warn(f"{path}: some photos have moved, and were found by the end of their paths ({rows.moved[0]})")
    return rows


def _check_exists(path: str) -> None:
    if not os.path.exists(path):
        raise UserError(f"the image {path} is missing")


def _check_photos(rows: Rows, check: Callable[[str], None]) -> int:
    """Check photos until the time is up, all over the file if it is large. Returns the number of rows covered."""
    starts = list(range(0, len(rows), _BLOCK))
    if len(rows) > 10_000:
        random.Random(0).shuffle(starts)
    deadline, done, seen = time.monotonic() + IMAGE_CHECK_SECONDS, 0, set()
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for start in starts:
            block, jobs = rows[start : start + _BLOCK], []
            for row in block:
                jobs += [(row, image, pool.submit(check, image)) for image in row.images if image not in seen]
                seen.update(row.images)
            for row, image, job in jobs:
                try:
                    job.result()
                except UserError as error:
                    flag = [] if os.path.exists(image) else images_flag(image, rows.folders[0])
                    raise UserError(f"{row.where}: {error}{how_to_convert(rows.path, *flag) if flag else ''}") from None
            done += len(block)
            if time.monotonic() > deadline:
                break
    return done


def write_rows(path: str | Path, rows: Iterable[Row]) -> None:
    """Write parquet, or JSON Lines if the name ends in .jsonl. Image paths become relative to the file."""
    relative = relative_to(Path(path).resolve().parent)

    def record(row: Row) -> dict:
        return {"id": row.id, "task": row.task, "messages": _with_paths(row.messages, relative), **row.columns}

    with replacing(path) as partial:
        if Path(path).suffix != ".jsonl":
            _write_parquet(partial, ((row.where, record(row)) for row in rows))
            return
        with open(partial, "w", encoding="utf-8") as file:
            file.writelines(_to_json(record(row), row.where) + "\n" for row in rows)


def _to_json(value: Any, where: str) -> str:
    return check_unicode(json.dumps(value, ensure_ascii=False), f"{where}: ")


def _write_parquet(path: Path, records: Iterable[tuple[str, dict]]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    # A later row may bring a new column, so batches wait, compressed, until the whole schema is known. They wait in
    # Arrow's own memory: its threads let go of a file some time after the read, and for a Python object they then
    # need the GIL, which aborts the process if the interpreter is exiting.
    schema, parts = pa.schema(dict.fromkeys(("id", "task", "messages"), pa.string())), []
    for placed in batched(records, 4096):
        batch = [record | {"messages": _to_json(record["messages"], where)} for where, record in placed]
        columns = {}
        for name in dict.fromkeys(name for record in batch for name in record):
            try:
                columns[name] = pa.array([record.get(name) for record in batch])
                schema = pa.unify_schemas([schema, pa.schema({name: columns[name].type})], promote_options="permissive")
            except (pa.ArrowException, OverflowError, UnicodeError) as error:
                for where, record in placed:
                    if column_type(cell := record.get(name)) is None:
                        raise UserError(f"{where}: the column {name!r} holds {excerpt(cell)}: {error}") from None
                raise UserError(f"the column {name!r} mixes types, which parquet cannot hold ({error})") from None
        sink = pa.BufferOutputStream()
        pq.write_table(pa.table(columns), sink, compression="zstd")
        parts.append(sink.getvalue())
    with pq.ParquetWriter(path, schema, compression="zstd", write_page_checksum=True) as writer:
        for part in parts:
            tables = [schema.empty_table(), pq.ParquetFile(pa.BufferReader(part)).read()]
            writer.write_table(pa.concat_tables(tables, promote_options="permissive"))


def column_type(cell: Any, earlier: Any = None) -> Any:
    """Arrow's type for a column that has the type `earlier` and gains this cell. None if parquet cannot hold that."""
    import pyarrow as pa

    try:
        if (kind := pa.array([cell]).type) == (earlier or kind):
            return kind
        schemas = [pa.schema({"cell": one}) for one in (earlier, kind)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pa.ArrowException, OverflowError, UnicodeError):
        return None


def as_written(rows: Sequence[Row]) -> Iterable[Row]:
    """For a pass over all rows that opens no photo: it does not look for them on the disk either."""
    return map(rows.as_written, range(len(rows))) if isinstance(rows, Rows) else rows


def data_hashes(rows: Sequence[Row]) -> dict[str, str]:
    """Fingerprints of the ids, texts, columns and image file names, in order. Moving the folder keeps them.

    The reasoning has its own, because stored runs and scores have a `data_hash` without it.
    """
    digest, reasoning = hashlib.sha256(), hashlib.sha256()
    for row in as_written(rows):
        messages = _with_paths(row.messages, lambda image: image.replace("\\", "/").rpartition("/")[2].strip().lower())
        reasoning.update(json.dumps([message.pop(REASONING, "") for message in messages]).encode())
        columns = {name: value for name, value in row.columns.items() if value is not None}
        digest.update(json.dumps([row.id, row.task, messages, columns], sort_keys=True, default=str).encode())
    return {"data_hash": digest.hexdigest()[:16], "reasoning_hash": reasoning.hexdigest()[:16]}
