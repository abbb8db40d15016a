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

_LOCK = ".lock"  # An output folder holds this file while a run writes to it.


def cache_folder() -> Path:
    """Returns the folder in which downloads stay by default, usually ~/.cache/nanoground."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nanoground"


def checked_write(folder: Path, write: Callable[[], None]) -> None:
    """Calls `write`, which saves a checkpoint in `folder`, and turns a failure to write into a UserError.

    Each library reports a full disk in its own way, and tokenizers raises a bare Exception.
    """
    from safetensors import SafetensorError

    try:
        write()
    except Exception as error:
        is_write_error = isinstance(error, OSError | SafetensorError) or type(error) is Exception
        if not is_write_error:
            raise
        advice = "Earlier checkpoints are complete: make room, then --resume"
        raise UserError(f"cannot write {folder}: {error}. {advice}") from None


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yields a temporary path to write to, and renames that file to `path` if the block ends without an error."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: str | Path, obj: Any) -> None:
    """Writes `obj` as indented JSON in UTF-8. The file appears whole or not at all."""
    with replacing(path) as partial:
        text = json.dumps(obj, indent=2, ensure_ascii=False) + "\n"
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def locked(file: Path, wait: bool = True) -> Iterator[None]:
    """Holds a lock on `file` while the block lasts, to keep other runs out, and deletes the file afterwards.

    If another run has the lock, this waits for it, or with `wait=False` raises UserError. On a file system without
    locks, the block runs unlocked.
    """
    lock = FileLock(file, blocking=wait)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"another run is writing to {file.parent}. Choose a new folder.") from None
    except OSError:  # Some cluster file systems have no locks.
        pass
    try:
        yield
    finally:
        file.unlink(missing_ok=True)
        lock.release()


@contextmanager
def fresh_output(folder: str | Path, *download_folders: str | Path | None) -> Iterator[Path]:
    """Yields a new or empty output folder, locked. If the block fails or gets SIGTERM, all that it wrote is deleted.

    The corrected command can then use the same folder. Downloads must outlive a failure, so this refuses
    `download_folders` that lie inside the output.
    """
    for download_folder in download_folders:
        if download_folder and Path(download_folder).resolve().is_relative_to(Path(folder).resolve()):
            raise UserError(
                f"{download_folder} is inside {folder}, which a failed run empties. Keep downloads outside it."
            )
    folder = Path(folder)
    existed = os.path.isdir(folder)
    if os.path.lexists(folder) and not existed:
        raise UserError(f"{folder} is a file; the output must be a new or empty folder")
    folder.mkdir(parents=True, exist_ok=True)

    # A scheduler's SIGTERM now acts like Ctrl-C, so that it too leads to the clean-up.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with locked(folder / _LOCK, wait=False):
            contents = set(os.listdir(folder)) - {_LOCK}
            if contents:
                raise UserError(
                    f"{folder} already holds {min(contents)}, and nothing is overwritten. Choose a new folder."
                )
            try:
                yield folder
            except BaseException:
                _delete_contents(folder)
                raise
    except BaseException:
        if not existed and not os.listdir(folder):
            folder.rmdir()
        raise
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _delete_contents(folder: Path) -> None:
    """Deletes everything in an output folder but its lock file."""
    for entry in set(folder.iterdir()) - {folder / _LOCK}:
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()
