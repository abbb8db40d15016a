"""Which file is the photo that a label file names, since the paths in label files are often stale."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from nanoground.data.images import IMAGE_SUFFIXES
from nanoground.data.paths import path_parts
from nanoground.data.splits import split_named
from nanoground.errors import UserError

_LABEL_FOLDER = re.compile(r"(?:ann|annotation|label|xml|json)s?", re.IGNORECASE)  # one for labels alone


def files_under(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """Files at any depth, through links too, but for the hidden ones that editors and archivers leave."""
    found, visited = [], set()
    for parent, folders, names in os.walk(os.path.abspath(folder), followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        found += [Path(parent, n) for n in names if n.lower().endswith(tuple(suffixes)) and not n.startswith(".")]
    return sorted(found)


class PhotoIndex:
    """The files under a folder, by name. A search takes no longer where thousands of them share one."""

    def __init__(self, folder: Path, files: Sequence[Path] | None = None) -> None:
        if not folder.is_dir():
            raise UserError(f"{folder}: no such folder")
        self.folder = Path(os.path.abspath(folder))
        self.by_name: dict[str, list[Path]] = {}
        self.by_stem: dict[str, list[Path]] = {}
        self._groups: dict[tuple, dict[tuple, list[Path]]] = {}
        for path in files_under(folder, [""]) if files is None else files:
            if not path.parent.name.startswith("Segmentation"):  # VOC's masks are named like its photos
                stem, suffix = os.path.splitext(name := _file_name(path.name))
                self.by_name.setdefault(name, []).append(path)
                if suffix in IMAGE_SUFFIXES:
                    self.by_stem.setdefault(stem, []).append(path)

    @classmethod
    def around(cls, labels: Path, images: Path | None) -> "PhotoIndex":
        """The photos in `images`; or else under the labels' folder, and beside it if it is one for labels alone."""
        labels = Path(os.path.abspath(labels))
        index = cls(images or labels)
        if images or not _LABEL_FOLDER.match(labels.name):
            return index
        photos = [path for paths in index.by_stem.values() for path in paths]
        if _LABEL_FOLDER.fullmatch(labels.name):  # COCO keeps its masks in annotations/panoptic_val2017/
            photos = [path for path in photos if path.parent == labels]
        return index if photos else cls(labels.parent)

    def for_split(self, split: str) -> "PhotoIndex":
        """Without the other splits' folders, if this split has one: each may number its photos from 1."""
        files = [path for paths in self.by_name.values() for path in paths]
        split_of = {folder: split_named(folder.relative_to(self.folder)) for folder in {path.parent for path in files}}
        if not any(split_of[path.parent] == split for paths in self.by_stem.values() for path in paths):
            return self
        return PhotoIndex(self.folder, [path for path in files if split_of[path.parent] in ("", split)])

    def find(self, names: Sequence[str], near: Path) -> str:
        """The photo with the first of `names` that any has. `near` is the folder of the label file."""
        for name in names:
            if found := self.search(name, near):
                return found
        raise UserError(f"the image {names[0]} is missing from {self.folder} (--images names the photos' folder)")

    def search(self, name: str, near: Path) -> str | None:
        """The file called `name`, or the photo of that stem if `name` has no suffix. Of namesakes, the best fit."""
        file_name = _file_name(name)
        paths = self.by_name.get(file_name) or self.by_stem.get(file_name, [])
        if len(paths) < 2:
            return str(paths[0]) if paths else None
        preferences: list[tuple[Callable[[Path], tuple], tuple]] = [
            (lambda path: path_parts(str(path))[-2::-1], path_parts(name)[-2::-1]),  # the folders that the name gives
            (lambda path: (path.parent,), (near,)),  # beside the labels
            (lambda path: path.parent.parts, self._home(near)),  # in the same data set
            (lambda path: (path.parent.name,), (near.name,)),  # images/val for labels/val
            (lambda path: (path,), (self.folder / name,)),  # just where the name says
            (lambda path: (path.name,), (name.rpartition("/")[2],)),  # a.jpg before A.jpg
        ]
        key: tuple = (file_name,)
        for trail, wanted in preferences:
            key, paths = self._closest(key, paths, trail, wanted)
        if len(paths) > 1:
            raise UserError(f"{name} could be {paths[0]} or {paths[1]}; name their folder with --images")
        return str(paths[0])

    def _home(self, near: Path) -> tuple[str, ...]:
        """The data set's folder, for labels in `near`. So masks that lie among the labels are no nearer."""
        depths = range(len(self.folder.parts), len(near.parts))
        return near.parts[: max((i for i in depths if _LABEL_FOLDER.fullmatch(near.parts[i])), default=None)]

    def _closest(
        self, key: tuple, paths: list[Path], trail: Callable[[Path], tuple], wanted: tuple
    ) -> tuple[tuple, list[Path]]:
        """Those of `paths` whose trail follows `wanted` the furthest, and the key under which that set is known."""
        if len(paths) == 1:
            return key, paths
        if key not in self._groups:
            self._groups[key] = {}
            for path in paths:
                own = trail(path)
                for length in range(len(own) + 1):
                    self._groups[key].setdefault(own[:length], []).append(path)
        shared = next(wanted[:length] for length in range(len(wanted), -1, -1) if wanted[:length] in self._groups[key])
        return (*key, shared), self._groups[key][shared]


def _file_name(name: str) -> str:
    return "".join(path_parts(name)[-1:])
