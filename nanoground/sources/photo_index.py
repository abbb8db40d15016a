"""Finds the photo that a label file names by a search under a folder, since paths in label files are often stale."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from nanoground.data.images import IMAGE_SUFFIXES
from nanoground.data.paths import path_parts
from nanoground.data.splits import split_named
from nanoground.errors import UserError

# A folder of such a name holds labels, and usually no photos.
_LABEL_FOLDER = re.compile(r"(?:ann|annotation|label|xml|json)s?", re.IGNORECASE)


def files_under(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """Returns the sorted, absolute paths of the files under `folder` whose names end in one of `suffixes`.

    It follows links, and passes over the hidden files and folders that editors and archivers leave.
    """
    files = []
    visited = set()
    endings = tuple(suffixes)
    for parent, subfolders, names in os.walk(os.path.abspath(folder), followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited:  # A link has led back to a folder that was read already.
            subfolders.clear()
            continue
        visited.add(real_path)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
        files += [Path(parent, name) for name in names if name.lower().endswith(endings) and not name.startswith(".")]
    return sorted(files)


class _Preference(NamedTuple):
    """A rule for choosing among files of one name: the longest common prefix of `describe(path)` and `wanted` wins."""

    describe: Callable[[Path], tuple]
    wanted: tuple


class PhotoIndex:
    """An index of the files under a folder, by name. A search takes no longer where thousands of them share a name."""

    def __init__(self, folder: Path, files: Sequence[Path] | None = None) -> None:
        """Indexes `files`, or by default all the files under `folder`."""
        if not folder.is_dir():
            raise UserError(f"{folder}: no such folder")
        self.folder = Path(os.path.abspath(folder))
        self.by_name: dict[str, list[Path]] = {}  # all files
        self.by_stem: dict[str, list[Path]] = {}  # only those with a photo's suffix
        self._prefix_tables: dict[tuple, dict[tuple, list[Path]]] = {}  # the cache of `_narrow`
        if files is None:
            files = files_under(folder, [""])
        for path in files:
            if path.parent.name.startswith("Segmentation"):  # VOC's masks are named like its photos.
                continue
            name = _file_name(path.name)
            self.by_name.setdefault(name, []).append(path)
            stem, suffix = os.path.splitext(name)
            if suffix in IMAGE_SUFFIXES:
                self.by_stem.setdefault(stem, []).append(path)

    @classmethod
    def around(cls, labels: Path, images: Path | None) -> "PhotoIndex":
        """Returns the index in which to look for the photos of the label files in the folder `labels`.

        It covers `images`, if the user gave that folder. Otherwise it covers `labels`; or its parent, if `labels` has
        a name such as annotations/ and holds no photos.
        """
        labels = Path(os.path.abspath(labels))
        index = cls(images or labels)
        if images or not _LABEL_FOLDER.match(labels.name):
            return index
        photos = index._photos()
        if _LABEL_FOLDER.fullmatch(labels.name):  # COCO keeps its masks in annotations/panoptic_val2017/.
            photos = [path for path in photos if path.parent == labels]
        return index if photos else cls(labels.parent)

    def _photos(self) -> list[Path]:
        return [path for paths in self.by_stem.values() for path in paths]

    def for_split(self, split: str) -> "PhotoIndex":
        """Returns an index without the other splits' folders, since each split may number its photos from 1.

        If `split` has no folder of photos of its own, it returns this whole index.
        """
        files = [path for paths in self.by_name.values() for path in paths]
        folders = {path.parent for path in files}
        split_of = {folder: split_named(folder.relative_to(self.folder)) for folder in folders}
        if not any(split_of[path.parent] == split for path in self._photos()):
            return self
        return PhotoIndex(self.folder, [path for path in files if split_of[path.parent] in ("", split)])

    def find(self, names: Sequence[str], near: Path) -> str:
        """Returns the path of the photo for the first of `names` that `search` finds, or raises UserError."""
        for name in names:
            path = self.search(name, near)
            if path:
                return path
        raise UserError(f"the image {names[0]} is missing from {self.folder} (--images names the photos' folder)")

    def search(self, name: str, near: Path) -> str | None:
        """Returns the path of the file called `name`, or of the photo with that stem, or None if there is neither.

        Case is ignored, and the folders in `name` need not exist. Among several files of that name, it takes the best
        fit for a label file in the folder `near`, and raises UserError on a tie.
        """
        file_name = _file_name(name)
        candidates = self.by_name.get(file_name) or self.by_stem.get(file_name)
        if not candidates:
            return None
        if len(candidates) == 1:
            return str(candidates[0])
        cache_key: tuple = (file_name,)
        for preference in self._preferences(name, near):
            cache_key, candidates = self._narrow(cache_key, candidates, preference)
            if len(candidates) == 1:
                return str(candidates[0])
        raise UserError(f"{name} could be {candidates[0]} or {candidates[1]}; name their folder with --images")

    def _preferences(self, name: str, near: Path) -> list[_Preference]:
        """Returns the rules for choosing among the files called `name`, with the strongest rule first."""
        in_the_named_folders = _Preference(_folders_inside_out, _folders_inside_out(name))
        beside_the_labels = _Preference(lambda path: (path.parent,), (near,))
        in_the_same_data_set = _Preference(lambda path: path.parent.parts, self._data_set_folder(near))
        in_a_folder_named_alike = _Preference(lambda path: (path.parent.name,), (near.name,))  # images/val, labels/val
        just_where_named = _Preference(lambda path: (path,), (self.folder / name,))
        in_the_same_case = _Preference(lambda path: (path.name,), (name.rpartition("/")[2],))  # a.jpg before A.jpg
        return [
            in_the_named_folders,
            beside_the_labels,
            in_the_same_data_set,
            in_a_folder_named_alike,
            just_where_named,
            in_the_same_case,
        ]

    def _data_set_folder(self, near: Path) -> tuple[str, ...]:
        """Returns the parts of the path `near`, cut before its last folder with a name such as annotations/.

        Without the cut, masks that lie among the labels would seem nearer to them than the photos are.
        """
        for depth in reversed(range(len(self.folder.parts), len(near.parts))):
            if _LABEL_FOLDER.fullmatch(near.parts[depth]):
                return near.parts[:depth]
        return near.parts

    def _narrow(self, cache_key: tuple, candidates: list[Path], preference: _Preference) -> tuple[tuple, list[Path]]:
        """Returns a new cache key, and those of the candidates that fit the preference best.

        `cache_key` stands for this list of candidates. They are sorted into a table by prefix only once, so that a
        later search among them is a look-up.
        """
        if cache_key not in self._prefix_tables:
            self._prefix_tables[cache_key] = _by_prefix(candidates, preference.describe)
        by_prefix = self._prefix_tables[cache_key]
        prefix = preference.wanted
        while prefix not in by_prefix:  # This ends, since all the candidates share the empty prefix.
            prefix = prefix[:-1]
        return (*cache_key, prefix), by_prefix[prefix]


def _by_prefix(paths: list[Path], describe: Callable[[Path], tuple]) -> dict[tuple, list[Path]]:
    """Returns a table that lists each path under every prefix of `describe(path)`."""
    table: dict[tuple, list[Path]] = {}
    for path in paths:
        description = describe(path)
        for length in range(len(description) + 1):
            table.setdefault(description[:length], []).append(path)
    return table


def _folders_inside_out(path: str | Path) -> tuple[str, ...]:
    """Returns the folders of a file's path, with the innermost first: ("b", "a") for a/b/1.jpg."""
    folders = path_parts(str(path))[:-1]
    return folders[::-1]


def _file_name(path: str) -> str:
    """Returns the last part of a path, in the lower case and the Unicode form in which names are compared."""
    parts = path_parts(path)
    return parts[-1] if parts else ""
