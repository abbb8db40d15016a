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

_LARGE_FILE = 10_000_000  # A JSON array of more bytes than this is streamed, and not loaded whole.
_GZIP_MAGIC = b"\x1f\x8b"
_PARQUET_MAGIC = b"PAR1"
_BOM = "\ufeff"
_DOS_END_OF_FILE = "\x1a"
_BLANKS = f" \t\n\xa0{_BOM}{_DOS_END_OF_FILE}"


@contextmanager
def open_text(path: str | Path) -> Iterator[IO[str]]:
    """Opens a text file in UTF-8, -16 or -32, with or without a BOM, gzipped or not.

    Raises UserError if the file is missing, damaged or in another encoding.
    """
    if os.path.isdir(path):
        raise UserError(f"{path}: is a folder, not a file")
    if not os.path.isfile(path):
        raise UserError(f"{path}: no such file")
    try:
        with open(path, "rb") as file:
            is_gzipped = file.peek(2)[:2] == _GZIP_MAGIC
            stream: Any = gzip.GzipFile(fileobj=file) if is_gzipped else file
            encoding = json.detect_encoding(stream.peek(4)[:4])
            with io.TextIOWrapper(stream, encoding=encoding) as text:
                yield text
    except UnicodeDecodeError as error:
        context = error.object[max(0, error.start - 20) : error.end + 20]
        raise UserError(f"{path}: not Unicode text, near {context!r}. Save it as UTF-8.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}: the gzip file is damaged ({error})") from None


def check_unicode(text: str, where: str = "") -> str:
    """Returns `text` unchanged, or raises UserError if it holds half of a surrogate pair.

    JSON can spell half of an emoji, which no encoding can store and no tokenizer can read. The error's message begins
    with `where`.
    """
    try:
        text.encode()
    except UnicodeEncodeError as error:
        context = text[max(0, error.start - 40) : error.end + 20]
        raise UserError(f"{where}the text holds half of a Unicode surrogate pair: {excerpt(context)}") from None
    return text


def parse_json(text: str, where: str, **options: Any) -> Any:
    """Parses JSON like `json.loads`. Bad JSON raises a UserError that starts with `where` and shows the bad spot."""
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        place = f"line {error.lineno}, column {error.colno}" if error.lineno > 1 else f"column {error.colno}"
        context = text[max(0, error.pos - 20) : error.pos + 20]
        raise UserError(f"{where}: not valid JSON ({cause} at {place}: {context!r})") from None
    except (ValueError, RecursionError):
        raise UserError(f"{where}: the JSON is nested too deeply, or holds a number of thousands of digits") from None


def read_lines(path: str | Path) -> list[tuple[int, str]]:
    """Returns (line number, stripped text) for each line of a file that is not blank. Lines count from 1."""
    with open_text(path) as file:
        lines = [line.strip(_BLANKS) for line in file]
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def read_json(path: str | Path, object_hook: Callable[[dict], Any] | None = None) -> Any:
    """Returns the one JSON value that a file holds. `object_hook` goes to `json.loads`."""
    with open_text(path) as file:
        text = file.read()
    if not text.strip():
        raise UserError(f"{path}: the file is empty")
    return parse_json(text, str(path), object_hook=object_hook)


def read_records(path: str | Path) -> Iterator[tuple[int, dict]]:
    """Yields (number, object) for each object of a JSON Lines file or a JSON array.

    The number is the object's line, or its position in the array, counted from 1.
    """
    with open_text(path) as file:
        read_values = _array_items if _starts_an_array(file) else _json_lines
        for number, record in read_values(file, path):
            if not isinstance(record, dict):
                raise UserError(f"{path}, row {number}: expected a JSON object, found {excerpt(record)}")
            yield number, record


def _starts_an_array(file: IO[str]) -> bool:
    """Returns whether the file's first character after any white space is "[", and rewinds the file."""
    character = file.read(1)
    while character.isspace():
        character = file.read(1)
    file.seek(0)
    return character == "["


def _json_lines(file: IO[str], path: str | Path) -> Iterator[tuple[int, Any]]:
    """Yields (line number, value) for each value of a JSON Lines file. An indented object may span several lines.

    Blank lines are skipped, and a comma at the end of a line is ignored.
    """
    for number, line in enumerate(file, 1):
        line = line.strip().lstrip(_BOM)  # `cat` leaves each joined file's BOM in the middle.
        if line == "{":  # An indented object ends at the next brace in the first column.
            body = takewhile(lambda later_line: not later_line.startswith("}"), file)
            line = "{" + "".join(body) + "}"
        if line.strip(_DOS_END_OF_FILE):
            yield number, parse_json(line.removesuffix(","), f"{path}, row {number}")


def _array_items(file: IO[str], path: str | Path) -> Iterator[tuple[int, Any]]:
    """Yields (position from 1, item) for each item of a file's JSON array.

    Only a large file is streamed, because ijson refuses integers of over 63 bits, and reads half an emoji as "?".
    """
    if os.path.getsize(path) <= _LARGE_FILE:
        yield from enumerate(parse_json(file.read(), str(path)), 1)
        return
    ijson = require("ijson", f"{path}: reading a large JSON array")
    utf8_chunks = iter(lambda: file.read(1 << 16).encode(), b"")
    items = ijson.items(ijson.from_iter(utf8_chunks), "item", use_float=True)
    number = 0
    try:
        for number, item in enumerate(items, 1):
            yield number, item
    except ijson.JSONError as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{path}, row {number + 1}: not valid JSON ({cause})") from None


def read_table(path: str | Path) -> Iterator[tuple[int, dict]]:
    """Yields (number from 1, record) for each record of a parquet file, a JSON Lines file or a JSON array."""
    if not is_parquet(path):
        yield from read_records(path)
        return
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            check_column_names(file.schema_arrow.names, str(path))
            records = (record for batch in file.iter_batches(1024) for record in batch.to_pylist())
            yield from enumerate(records, 1)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        first_line = str(error).partition("\n")[0]
        raise UserError(f"{path}: the parquet file is damaged ({first_line})") from None


def check_column_names(names: list[str], where: str) -> None:
    """Raises UserError if two columns have the same name. Any number of columns may have no name."""
    for name in names:
        if name and names.count(name) > 1:
            raise UserError(f"{where}: two columns are named {name!r}, so one would be lost; rename one")


def is_parquet(path: str | Path) -> bool:
    """Returns whether `path` is a parquet file, judged by its first bytes and not by its name."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(4) == _PARQUET_MAGIC


def data_name(path: str | Path) -> str:
    """Returns a data file's name without its folder, .gz and extension: "refcoco_val" for data/refcoco_val.json.gz."""
    return Path(Path(path).name.removesuffix(".gz")).stem


def excerpt(value: Any, length: int = 80) -> str:
    """Returns `repr(value)`, cut after `length` characters, for an error message."""
    text = repr(value)
    return text if len(text) <= length else text[:length] + "…"


def sha256(path: Path) -> str:
    """Returns the SHA-256 of a file's bytes, in hexadecimal."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
