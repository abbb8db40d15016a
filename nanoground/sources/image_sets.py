"""The splits of a Pascal VOC data set: the lists in ImageSets, or else its folders' names."""

import os
from collections.abc import Sequence
from pathlib import Path

from nanoground.data.examples import Tally
from nanoground.data.images import IMAGE_SUFFIXES
from nanoground.data.paths import path_parts
from nanoground.data.splits import OWN_SPLITS
from nanoground.errors import UserError
from nanoground.files import read_lines
from nanoground.sources.own_splits import SPLIT_NAMES, split_named
from nanoground.sources.photo_index import files_under

_LISTS = SPLIT_NAMES | {"trainval": "trainval"}  # not cat_train.txt, which lists every photo for one class


def splits_of(files: Sequence[Path], root: Path, tally: Tally) -> dict[Path, list[str]]:
    """The splits that hold each annotation under `root`. What is in trainval and not in val is train."""
    lists = _lists(root)
    if not lists and root.name.lower() == "annotations":
        lists = {path: home for path, home in _lists(root.parent).items() if home == root.parent}
    found = {file: set() if lists else {split_named(file.parent.relative_to(root))} for file in files}
    for path, home in lists.items():
        by_tail: dict[tuple[str, ...], list[Path]] = {}  # by every end of a path, less its suffix
        for file in (file for file in files if file.is_relative_to(home)):
            parts = path_parts(str(file.with_suffix("")))
            for start in range(len(parts)):
                by_tail.setdefault(parts[start:], []).append(file)
        for number, line in read_lines(path):
            try:
                found[_annotation(line, by_tail)].add(_LISTS[path.stem.lower()])
            except UserError as error:
                tally.skip("voc", "listed photo without an annotation of its own", f"{path}, line {number}: {error}")

    for splits in found.values():
        if "trainval" in splits and "val" not in splits:
            splits.add("train")
    return {file: [split for split in OWN_SPLITS if split in splits] or [""] for file, splits in found.items()}


def _lists(root: Path) -> dict[Path, Path]:
    """Each list, with the folder of the data set that it divides: VOCdevkit holds one for each year."""
    lists = {}
    for path in files_under(root, [".txt"]):
        folder = path.parents[1] if path.parent.name.lower() == "main" else path.parent
        if folder.name.lower() == "imagesets" and path.stem.lower() in _LISTS:
            lists[path] = folder.parent
    return lists


def _annotation(line: str, by_tail: dict[tuple[str, ...], list[Path]]) -> Path:
    stem, suffix = os.path.splitext(line)
    name = stem if path_parts(line)[-1:] not in by_tail and suffix.lower() in (*IMAGE_SUFFIXES, ".xml") else line
    parts = path_parts(name)
    if not (best := next((by_tail[parts[i:]] for i in range(len(parts)) if parts[i:] in by_tail), None)):
        raise UserError(f"there is no annotation {name}.xml")
    if len(best) > 1:
        raise UserError(f"{line} could be {best[0]} or {best[1]}")
    return best[0]
