"""From a path as a file spells it to the photo, when the path is from Windows or the data has moved."""

import filecmp
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

MOVED = "photo found by the end of its path"


def path_parts(path: str) -> tuple[str, ...]:
    """A path's folders and file name, without what differs between systems: slashes, case, the form of accents."""
    parts = unicodedata.normalize("NFC", path).strip().replace("\\", "/").casefold().split("/")
    return tuple(part for part in parts if part not in ("", ".", ".."))


def common_tail(path: str, name: str) -> int:
    return len(os.path.commonprefix([path_parts(path)[::-1], path_parts(name)[::-1]]))


def is_stale(name: str, path: str) -> bool:
    """Whether the photo at `path` fits only the end of `name`."""
    return not path.endswith(name) and common_tail(path, name) < len(path_parts(name))


def find_image(name: str, folders: Sequence[str | Path]) -> str:
    """The absolute path of the photo that a file in `folders[0]` calls `name`, whether or not it exists.

    Backslashes and the case of the file name are forgiven. If the photo's whole folder is gone, the data has
    moved, and of the tails of the path that exist under `folders`, the one that fits best is taken.
    """
    literal = os.path.abspath(os.path.join(folders[0], name))
    if os.path.exists(literal):
        return literal
    path = _named(name, folders[0])
    if os.path.isdir(os.path.dirname(path)):
        return ignoring_case(path) or path
    parts = [part for part in _tidy(name).split("/") if part not in ("", ".", "..")]
    tails = (os.path.abspath(os.path.join(folder, *parts[i:])) for i in range(len(parts)) for folder in folders)
    fits = {found: common_tail(found, name) for found in map(ignoring_case, tails) if found}
    best = [found for found, fit in fits.items() if fit == max(fits.values())]
    return best[0] if best and all(filecmp.cmp(best[0], other, shallow=False) for other in best[1:]) else path


class ImageFinder:
    """`find_image` for all the paths of one file, so that a missing photo never becomes another row's."""

    def __init__(
        self, folders: Sequence[str | Path], all_names: Callable[[], Iterable[str]], moved: Callable[[str], None]
    ) -> None:
        self.folders, self.all_names, self.moved = folders, all_names, moved  # `moved` is told of each stale path
        self._claims: dict[tuple[str, ...], Counter[str]] = {}  # by a file name: how many paths lead to each photo

    @cached_property
    def _namesakes(self) -> dict[tuple[str, ...], dict[tuple[str, ...], str]]:
        """The distinct paths of each file name. It takes a pass over the file, but no look at the disk."""
        names: dict = {}
        for name in dict.fromkeys(self.all_names()):
            parts = path_parts(_named(name, self.folders[0]))
            names.setdefault(parts[-1:], {})[parts] = name
        return names

    def find(self, name: str) -> str:
        """A stale path is left as it is, and so is missing, if another path leads to the same photo."""
        found = find_image(name, self.folders)
        if found == (named := _named(name, self.folders[0])) or not is_stale(name, found):
            return found
        if (key := path_parts(name)[-1:]) not in self._claims:
            self._claims[key] = Counter(find_image(one, self.folders) for one in self._namesakes.get(key, {}).values())
        if self._claims[key][found] > 1:
            return named
        self.moved(f"{name} is {found}")
        return found


def relative_to(folder: str | Path) -> Callable[[str], str]:
    """A function that spells an image's path as a file in `folder` holds it."""
    home = Path(folder).resolve()

    @lru_cache(maxsize=4096)
    def prefix(parent: str) -> str:
        relative = Path(os.path.relpath(os.path.realpath(parent), home)).as_posix()
        return "" if relative == "." else relative + "/"

    def relative(image: str) -> str:
        parent, slash, name = str(image).rpartition("/")
        return prefix(parent + slash) + name

    return relative


def _tidy(name: str) -> str:
    return os.path.expanduser(name.strip().removeprefix("file://").replace("\\", "/"))


def _named(name: str, folder: str | Path) -> str:
    return os.path.abspath(os.path.join(folder, _tidy(name)))


def ignoring_case(path: str) -> str | None:
    """The file at `path`, or the only one in its folder whose name differs just in case or the form of accents."""
    if os.path.isfile(path):
        return path
    folder, name = os.path.split(path)
    try:
        found = _listing(folder, os.stat(folder).st_mtime_ns).get(path_parts(name), [])
    except (OSError, ValueError):
        return None
    return os.path.join(folder, found[0]) if len(found) == 1 else None


@lru_cache(maxsize=16)
def _listing(folder: str, modified: int) -> dict[tuple[str, ...], list[str]]:
    listing: dict[tuple[str, ...], list[str]] = {}
    for name in os.listdir(folder):
        listing.setdefault(path_parts(name), []).append(name)
    return listing
