"""Files as users save them, in any Unicode encoding and gzipped or not; and output that overwrites nothing."""

import gzip
import hashlib
import io
import json
import os
import shutil
import signal
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from nanoground.errors import UserError, require

_LARGE_FILE = 10_000_000  # bytes
_LOCK = ".lock"  # in an output folder, while a run writes to it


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


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nanoground"


def checked_write(folder: Path, write: Callable[[], None]) -> None:
    """Run `write`. Each library reports a full disk in its own way, and tokenizers as a bare Exception."""
    from safetensors import SafetensorError

    try:
        write()
    except Exception as error:
        if not isinstance(error, OSError | SafetensorError) and type(error) is not Exception:
            raise
        advice = "Earlier checkpoints are complete: make room, then --resume"
        raise UserError(f"cannot write {folder}: {error}. {advice}") from None


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """A temporary name to write to, which becomes `path` only once the writing has succeeded."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: str | Path, obj: Any) -> None:
    with replacing(path) as partial:
        text = json.dumps(obj, indent=2, ensure_ascii=False) + "\n"
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def locked(file: Path, wait: bool = True) -> Iterator[None]:
    """Keep other runs out while the block lasts. The lock's file exists only for that long."""
    lock = FileLock(file, blocking=wait)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"another run is writing to {file.parent}. Choose a new folder.") from None
    except OSError:  # some cluster file systems have no locks
        pass
    try:
        yield
    finally:
        file.unlink(missing_ok=True)
        lock.release()


@contextmanager
def fresh_output(folder: str | Path, *lasting: str | Path | None) -> Iterator[Path]:
    """Claim a folder, and leave it as it was found if the work fails, so that the corrected command can run.

    `lasting` are places for downloads, which must outlive a failure.
    """
    for place in filter(None, lasting):
        if Path(place).resolve().is_relative_to(Path(folder).resolve()):
            raise UserError(f"{place} is inside {folder}, which a failed run empties. Keep downloads outside it.")
    folder, existed = Path(folder), os.path.isdir(folder)
    if os.path.lexists(folder) and not existed:
        raise UserError(f"{folder} is a file; the output must be a new or empty folder")
    folder.mkdir(parents=True, exist_ok=True)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop counts as failing
    try:
        with locked(folder / _LOCK, wait=False):
            if held := min(set(os.listdir(folder)) - {_LOCK}, default=None):
                raise UserError(f"{folder} already holds {held}, and nothing is overwritten. Choose a new folder.")
            try:
                yield folder
            except BaseException:
                for entry in set(folder.iterdir()) - {folder / _LOCK}:
                    shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
                raise
    except BaseException:
        if not existed and not os.listdir(folder):
            folder.rmdir()
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
