"""Finds the photo that a file's path means, even if the path was written on Windows or the data has moved."""

import filecmp
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

MOVED = "photo found by the end of its path"

Parts = tuple[str, ...]  # what `path_parts` returns


def path_parts(path: str) -> Parts:
    """Splits a path into folders and file name, without "." and "..", in a form that is the same on every system.

    Backslashes count as slashes, case is folded, and the two Unicode spellings of an accent become one.
    """
    parts = unicodedata.normalize("NFC", path).strip().replace("\\", "/").casefold().split("/")
    return tuple(part for part in parts if part not in ("", ".", ".."))


def common_tail(path: str, name: str) -> int:
    """Returns how many parts two paths share at their ends: 2 for "a/cats/1.jpg" and "b/cats/1.jpg"."""
    return len(os.path.commonprefix([path_parts(path)[::-1], path_parts(name)[::-1]]))


def is_stale(name: str, path: str) -> bool:
    """Returns whether `name`, as a file spells it, has leading folders that the photo's real `path` lacks."""
    return not path.endswith(name) and common_tail(path, name) < len(path_parts(name))


def find_image(name: str, folders: Sequence[str | Path]) -> str:
    """Returns the absolute path of the photo that a file in `folders[0]` calls `name`, whether or not it exists.

    Backslashes and the case of the file name are forgiven. If the photo's whole folder is gone, the data has
    moved, and the end of the path is looked for under each of `folders`.
    """
    literal_path = os.path.abspath(os.path.join(folders[0], name))
    if os.path.exists(literal_path):
        return literal_path
    path = _absolute(name, folders[0])
    if os.path.isdir(os.path.dirname(path)):
        return ignoring_case(path) or path
    return _find_moved(name, folders) or path


def _find_moved(name: str, folders: Sequence[str | Path]) -> str | None:
    """Returns the file under `folders` whose path shares the longest end with `name`.

    Returns None if there is no such file, or if files with different contents tie.
    """
    parts = [part for part in _tidy(name).split("/") if part not in ("", ".", "..")]
    fits: dict[str, int] = {}
    for start in range(len(parts)):
        for folder in folders:
            if path := ignoring_case(os.path.abspath(os.path.join(folder, *parts[start:]))):
                fits[path] = common_tail(path, name)
    if not fits:
        return None
    best, *tied = [path for path, fit in fits.items() if fit == max(fits.values())]
    return best if all(filecmp.cmp(best, other, shallow=False) for other in tied) else None


class ImageFinder:
    """Runs `find_image` for the paths of one file, and makes sure that a missing photo never becomes another row's."""

    def __init__(
        self, folders: Sequence[str | Path], all_names: Callable[[], Iterable[str]], moved: Callable[[str], None]
    ) -> None:
        self.folders = folders
        self.all_names = all_names  # it gives every path in the file, and is called only if a photo has moved
        self.moved = moved  # it is called with a sentence about each photo that was found elsewhere
        self._claims: dict[Parts, Counter[str]] = {}  # by file name: how many distinct paths lead to each photo

    @cached_property
    def _paths_by_file_name(self) -> dict[Parts, dict[Parts, str]]:
        """The file's distinct paths, grouped by file name. It takes a pass over the file, but no look at the disk."""
        groups: dict[Parts, dict[Parts, str]] = {}
        for name in dict.fromkeys(self.all_names()):
            parts = path_parts(_absolute(name, self.folders[0]))
            groups.setdefault(parts[-1:], {})[parts] = name
        return groups

    def find(self, name: str) -> str:
        """Returns the absolute path of the photo that the file calls `name`.

        If that path is gone, and another path of the file leads to the same moved photo, the photo stays missing.
        """
        path = find_image(name, self.folders)
        path_as_written = _absolute(name, self.folders[0])
        if path == path_as_written or not is_stale(name, path):
            return path
        file_name = path_parts(name)[-1:]
        if file_name not in self._claims:
            namesakes = self._paths_by_file_name.get(file_name, {}).values()
            self._claims[file_name] = Counter(find_image(namesake, self.folders) for namesake in namesakes)
        if self._claims[file_name][path] > 1:
            return path_as_written
        self.moved(f"{name} is {path}")
        return path


def relative_to(folder: str | Path) -> Callable[[str], str]:
    """Returns a function that makes an image's path relative to `folder`, with forward slashes."""
    home = Path(folder).resolve()

    @lru_cache(maxsize=4096)  # resolving a folder looks at the disk, and many images share one
    def prefix(parent: str) -> str:
        relative_parent = Path(os.path.relpath(os.path.realpath(parent), home)).as_posix()
        return "" if relative_parent == "." else relative_parent + "/"

    def relative(image: str) -> str:
        parent, slash, name = str(image).rpartition("/")
        return prefix(parent + slash) + name

    return relative


def _tidy(name: str) -> str:
    """Returns a path without outer spaces, `file://` or backslashes, and with `~` expanded."""
    return os.path.expanduser(name.strip().removeprefix("file://").replace("\\", "/"))


def _absolute(name: str, folder: str | Path) -> str:
    return os.path.abspath(os.path.join(folder, _tidy(name)))


def ignoring_case(path: str) -> str | None:
    """Returns `path` if it is a file; else the one file beside it whose name differs just in case; else None.

    The two ways in which Unicode can write an accent do not count as a difference either.
    """
    if os.path.isfile(path):
        return path
    folder, name = os.path.split(path)
    try:
        matches = _listing(folder, os.stat(folder).st_mtime_ns).get(path_parts(name), [])
    except (OSError, ValueError):
        return None
    return os.path.join(folder, matches[0]) if len(matches) == 1 else None


@lru_cache(maxsize=16)
def _listing(folder: str, modified: int) -> dict[Parts, list[str]]:
    """Returns a folder's file names, grouped by their `path_parts`. `modified` only renews the cache."""
    listing: dict[Parts, list[str]] = {}
    for name in os.listdir(folder):
        listing.setdefault(path_parts(name), []).append(name)
    return listing
