"""Writes output that overwrites nothing, and leaves no half-written file behind."""

import json
import os
import shutil
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nanoground.errors import UserError

_LOCK = ".lock"  # in an output folder, while a run writes to it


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
