"""Pascal VOC: an XML file for each photo, with boxes as corners in pixels."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from xml.etree.ElementTree import Element, ParseError

from nanoground.data.examples import Tally, naming
from nanoground.data.images import IMAGE_SUFFIXES
from nanoground.data.paths import path_parts
from nanoground.data.splits import OWN_SPLITS, SPLIT_NAMES, split_named
from nanoground.data.targets import to_number
from nanoground.errors import UserError, require
from nanoground.reading import read_lines
from nanoground.sources.detection import Annotation, Photo, is_true, photo_ids
from nanoground.sources.frames import around_rotated, refuse_rotation, stated_size
from nanoground.sources.photo_index import PhotoIndex, files_under

MAX_XML_BYTES = 10_000_000
_LISTS = SPLIT_NAMES | {"trainval": "trainval"}  # not cat_train.txt, which lists every photo for one class


def read(source: Path, images: Path | None, tally: Tally) -> tuple[list[Photo], list[str]]:
    """Read every annotation under `source`. Photos are looked for under `images`, or else around the annotations."""
    parser = require("defusedxml.ElementTree", "--source voc")
    if not source.exists():
        raise UserError(f"{source}: no such folder")
    source = Path(os.path.abspath(source))
    root = source if source.is_dir() else source.parent
    files = files_under(source, [".xml"]) if source.is_dir() else [source]
    index = PhotoIndex.around(root, images)
    splits = _splits_of(files, root, tally)

    photos = []
    for file, name in zip(files, photo_ids(files)):
        with tally.rejecting("voc", "unreadable annotation or missing photo", file):
            tree = _parse(file, parser)
            if tree.tag != "annotation":
                tally.skip("voc", "XML file that is not a VOC annotation", str(file))
                continue
            size = stated_size(tree.findtext("size/width"), tree.findtext("size/height"))
            photo = Photo(name, _photo(file, tree, index, tally), size, str(file), label_file=str(file))
            for number, node in enumerate(tree.findall("object"), 1):
                with naming(f"object {number}"):
                    photo.objects.append(_object(node, str(file), tally))
            photos += [replace(photo, split=split) for split in splits[file]]
    if not photos:
        raise UserError("\n".join([f"{source}: found no usable Pascal VOC annotation (.xml)", *tally.lines()]))

    lists = [file for name in ("labelmap.txt", "classes.txt") if (file := root / name).is_file()]  # CVAT's, LabelImg's
    declared = [line.partition(":")[0] for file in lists for _, line in read_lines(file)]
    used = {one.name for photo in photos for one in photo.objects}
    return photos, sorted(used.intersection(declared))


def _splits_of(files: list[Path], root: Path, tally: Tally) -> dict[Path, list[str]]:
    """By the lists in ImageSets, or else by the folders' names. What is in trainval and not in val is train."""
    lists = _lists(root)
    if not lists and root.name.lower() == "annotations":
        lists = {path: home for path, home in _lists(root.parent).items() if home == root.parent}
    found = {file: set() if lists else {split_named(file.parent.relative_to(root))} for file in files}
    for path, home in lists.items():
        by_tail: dict[tuple[str, ...], list[Path]] = {}  # by every end of a path, less its suffix
        for file in (file for file in files if file.is_relative_to(home)):
            for tail in _tails(str(file.with_suffix(""))):
                by_tail.setdefault(tail, []).append(file)
        for number, line in read_lines(path):
            tails = [*_tails(line), *_tails(re.sub(r"\.[a-zA-Z]{3,4}$", "", line))]  # some lists keep the suffix
            if len(fits := next((by_tail[tail] for tail in tails if tail in by_tail), [])) == 1:
                found[fits[0]].add(_LISTS[path.stem.lower()])
            else:
                tally.skip("voc", "listed name that fits no annotation, or several", f"{path}, line {number}: {line}")
    for splits in found.values():
        if "trainval" in splits and "val" not in splits:
            splits.add("train")
    return {file: [split for split in OWN_SPLITS if split in splits] or [""] for file, splits in found.items()}


def _tails(path: str) -> list[tuple[str, ...]]:
    parts = path_parts(path)
    return [parts[start:] for start in range(len(parts))]


def _lists(root: Path) -> dict[Path, Path]:
    """Each list, with the folder of the data set that it divides: VOCdevkit holds one for each year."""
    lists = {}
    for path in files_under(root, [".txt"]):
        folder = path.parents[1] if path.parent.name.lower() == "main" else path.parent
        if folder.name.lower() == "imagesets" and path.stem.lower() in _LISTS:
            lists[path] = folder.parent
    return lists


def _photo(file: Path, tree: Element, index: PhotoIndex, tally: Tally) -> str:
    """The photo that <filename> or <path> names; or the XML file's namesake, as both go stale on renaming."""
    names = [name for tag in ("filename", "path") if path_parts(name := tree.findtext(tag, "").strip())]
    if not names:
        return index.find([file.stem], file.parent)
    given, own_stem = path_parts(names[0])[-1], "".join(path_parts(file.stem))
    named = next(filter(None, (index.search(name, file.parent) for name in names)), None)
    if named and own_stem in (*path_parts(Path(named).stem), *path_parts(Path(named).name)):
        return named

    own = index.search(file.stem, file.parent)
    if own and given.endswith(IMAGE_SUFFIXES) and Path(own).suffix.lower() != Path(given).suffix:
        # Of another file type, it may be a mask, unless it lies where VOC keeps photos.
        folder = Path(own).parent
        if folder not in (file.parent, index.folder) and folder.name.lower() not in ("jpegimages", "images"):
            own = None
    if not own:
        return named or index.find(names, file.parent)
    if named and not file.with_stem(Path(named).stem).exists():
        raise UserError(f"it names {named}, but is itself named like {own}; correct <filename>, or rename the file")
    tally.fix("voc", "stale <filename>; the photo named like the XML file was used", f"{file}: {own}")
    return own


def _parse(file: Path, parser: ModuleType) -> Element:
    if file.stat().st_size > MAX_XML_BYTES:
        raise UserError(f"over the limit of {MAX_XML_BYTES:,} bytes for an XML file")
    try:
        tree = parser.fromstring(_decode(file.read_bytes()).strip())
    except parser.EntitiesForbidden:
        raise UserError("the XML declares entities, which are refused; write their text in place") from None
    except ParseError as error:
        raise UserError(f"not valid XML ({error})") from None
    for node in tree.iter():
        node.tag = node.tag.rpartition("}")[2].lower()
    return tree


def _decode(data: bytes) -> str:
    """Editors change the encoding and leave the declaration, so that is believed only if the bytes are not Unicode."""
    declared = re.match(rb"""\s*<\?xml[^>]*encoding=["']([\w.-]+)""", data)
    for encoding in (json.detect_encoding(data), declared[1].decode() if declared else "utf-8"):
        try:
            return data.decode(encoding)
        except (UnicodeError, LookupError):
            continue
    raise UserError("not Unicode text, and no encoding that fits is declared. Save it as UTF-8.")


def _object(node: Element, where: str, tally: Tally) -> Annotation:
    if not (name := node.findtext("name", "").strip()):
        raise UserError("it has no <name>")
    corners = []
    for corner in ("xmin", "ymin", "xmax", "ymax"):
        with naming(f"<{corner}>"):
            corners.append(to_number(node.findtext(f"bndbox/{corner}", "")))
    for tag in ("rotation", "bndbox/rotation", "bndbox/angle", "robndbox/angle"):
        refuse_rotation(f"<{tag}>", node.findtext(tag, "").strip())
    attributes = {one.findtext("name", "").strip(): one.findtext("value") for one in node.iter("attribute")}
    corners = around_rotated(corners, attributes.get("rotation"), "voc", where, tally)
    return Annotation(name, corners, difficult=is_true(node.findtext("difficult")))
