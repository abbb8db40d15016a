"""Reads files as users save them: in any Unicode encoding, and gzipped or not."""

import gzip
import hashlib
import io
import json
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import IO, Any

from nanoground.errors import UserError, require

_LARGE_FILE = 10_000_000  # bytes


@contextmanager
def open_text(path: str | Path) -> Iterator[IO[str]]:
    """Open text in UTF-8, -16 or -32, with or without a BOM, gzipped or not."""
    if not os.path.isfile(path):
        raise UserError(f"{path}: {'is a folder, not a file' if os.path.isdir(path) else 'no such file'}")
    try:
        with open(path, "rb") as file:
            data: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            with io.TextIOWrapper(data, encoding=json.detect_encoding(data.peek(4)[:4])) as text:
                yield text
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 20]
        raise UserError(f"{path}: not Unicode text, near {near!r}. Save it as UTF-8.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}: the gzip file is damaged ({error})") from None


def check_unicode(text: str, where: str = "") -> str:
    """JSON can spell half of an emoji, which no encoding can store and no tokenizer read."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(0, error.start - 40) : error.end + 20]
        raise UserError(f"{where}the text holds half of a Unicode surrogate pair: {excerpt(near)}") from None
    return text


def parse_json(text: str, where: str, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if error.lineno > 1 else f"column {error.colno}"
        near = text[max(0, error.pos - 20) : error.pos + 20]
        raise UserError(f"{where}: not valid JSON ({error.msg.removesuffix(' at')} at {place}: {near!r})") from None
    except (ValueError, RecursionError):
        raise UserError(f"{where}: the JSON is nested too deeply, or holds a number of thousands of digits") from None


def read_lines(path: str | Path) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number."""
    with open_text(path) as file:
        return [(number, text) for number, line in enumerate(file, 1) if (text := line.strip(" \t\n\x1a\ufeff\xa0"))]


def read_json(path: str | Path, object_hook: Callable[[dict], Any] | None = None) -> Any:
    with open_text(path) as file:
        text = file.read()
    if not text.strip():
        raise UserError(f"{path}: the file is empty")
    return parse_json(text, str(path), object_hook=object_hook)


def read_records(path: str | Path) -> Iterator[tuple[int, dict]]:
    """Stream the objects of a JSON Lines file or a JSON array, each with its line or position, counted from 1."""
    with open_text(path) as file:
        while (first := file.read(1)).isspace():
            pass
        file.seek(0)
        for number, record in (_array_items if first == "[" else _lines)(file, path):
            if not isinstance(record, dict):
                raise UserError(f"{path}, row {number}: expected a JSON object, found {excerpt(record)}")
            yield number, record


def _lines(file: IO[str], path: str | Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file, 1):
        line = line.strip().lstrip("\ufeff")  # `cat` leaves each joined file's BOM in the middle
        if line == "{":  # an object that was indented: it ends at the next brace in the first column
            line += "".join(takewhile(lambda more: not more.startswith("}"), file)) + "}"
        if line.strip("\x1a"):
            yield number, parse_json(line.removesuffix(","), f"{path}, row {number}")


def _array_items(file: IO[str], path: str | Path) -> Iterator[tuple[int, Any]]:
    if os.path.getsize(path) <= _LARGE_FILE:  # ijson refuses integers of over 63 bits, and reads half an emoji as "?"
        yield from enumerate(parse_json(file.read(), str(path)), 1)
        return
    ijson, number = require("ijson", f"{path}: reading a large JSON array"), 0
    chunks = ijson.from_iter(iter(lambda: file.read(1 << 16).encode(), b""))
    try:
        for number, item in enumerate(ijson.items(chunks, "item", use_float=True), 1):
            yield number, item
    except ijson.JSONError as error:
        raise UserError(f"{path}, row {number + 1}: not valid JSON ({' '.join(str(error).split())})") from None


def read_table(path: str | Path) -> Iterator[tuple[int, dict]]:
    """Like `read_records`, and parquet too."""
    if not is_parquet(path):
        yield from read_records(path)
        return
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            check_column_names(file.schema_arrow.names, str(path))
            yield from enumerate((row for batch in file.iter_batches(1024) for row in batch.to_pylist()), 1)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(f"{path}: the parquet file is damaged ({str(error).partition(chr(10))[0]})") from None


def check_column_names(names: list[str], where: str) -> None:
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise UserError(f"{where}: two columns are named {twice!r}, so one would be lost; rename one")


def is_parquet(path: str | Path) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1"


def data_name(path: str | Path) -> str:
    """refcoco_val for data/refcoco_val.json.gz."""
    return Path(Path(path).name.removesuffix(".gz")).stem


def excerpt(value: Any, length: int = 80) -> str:
    """The start of a value, for an error message."""
    text = repr(value)
    return text if len(text) <= length else text[:length] + "…"


def sha256(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
