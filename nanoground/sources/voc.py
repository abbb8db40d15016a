"""Pascal VOC: an XML file for each photo, with boxes as corners in pixels."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from xml.etree.ElementTree import Element, ParseError

from nanoground.data.examples import Tally
from nanoground.data.held_out import Annotation
from nanoground.data.images import IMAGE_SUFFIXES
from nanoground.data.paths import path_parts
from nanoground.data.targets import to_number
from nanoground.errors import UserError, require
from nanoground.files import read_lines
from nanoground.sources.detection import Photo, is_true
from nanoground.sources.frames import around_rotated, refuse_rotation, stated_size
from nanoground.sources.image_sets import splits_of
from nanoground.sources.photo_index import PhotoIndex, files_under

MAX_XML_BYTES = 10_000_000


def read(source: Path, images: Path | None, tally: Tally) -> tuple[list[Photo], list[str]]:
    """Read every annotation under `source`. Photos are looked for under `images`, or else around the annotations."""
    parser = require("defusedxml.ElementTree", "--source voc")
    if not source.exists():
        raise UserError(f"{source}: no such folder")
    source = Path(os.path.abspath(source))
    root = source if source.is_dir() else source.parent
    files = files_under(source, [".xml"]) if source.is_dir() else [source]
    index = PhotoIndex.around(root, images)
    splits = splits_of(files, root, tally)

    photos = []
    for file in files:
        try:
            tree = _parse(file, parser)
            if tree.tag != "annotation":
                tally.skip("voc", "XML file that is not a VOC annotation", str(file))
                continue
            path = _photo(file, tree, index, tally)
            nodes = enumerate(tree.findall("object"), 1)
            objects = [_object(node, number, str(file), tally) for number, node in nodes]
        except UserError as error:
            tally.reject("voc", "unreadable annotation or missing photo", f"{file}: {error}")
            continue
        name = file.relative_to(root).as_posix()[:-4]
        size = stated_size(tree.findtext("size/width"), tree.findtext("size/height"))
        photo = Photo(name, path, size, str(file), objects, name=name, label_file=str(file))
        photos += [replace(photo, split=split) for split in splits[file]]
    if not photos:
        raise UserError("\n".join([f"{source}: found no usable Pascal VOC annotation (.xml)", *tally.lines()]))

    stems = [photo.id.rpartition("/")[2] for photo in photos]
    if len(set(stems)) == len({photo.label_file for photo in photos}):  # ids carry their folders only where they must
        for photo, stem in zip(photos, stems):
            photo.id = stem
    lists = [file for name in ("labelmap.txt", "classes.txt") if (file := root / name).is_file()]  # CVAT's, LabelImg's
    declared = [line.partition(":")[0] for file in lists for _, line in read_lines(file)]
    used = {one.name for photo in photos for one in photo.objects}
    return photos, sorted(used.intersection(declared))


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


def _object(node: Element, number: int, where: str, tally: Tally) -> Annotation:
    if not (name := node.findtext("name", "").strip()):
        raise UserError(f"object {number} has no <name>")
    corners = []
    for corner in ("xmin", "ymin", "xmax", "ymax"):
        try:
            corners.append(to_number(node.findtext(f"bndbox/{corner}", "")))
        except UserError as error:
            raise UserError(f"object {number}, <{corner}>: {error}") from None
    attributes = {one.findtext("name", "").strip(): one.findtext("value") for one in node.iter("attribute")}
    try:
        for tag in ("rotation", "bndbox/rotation", "bndbox/angle", "robndbox/angle"):
            refuse_rotation(f"<{tag}>", node.findtext(tag, "").strip())
        corners = around_rotated(corners, attributes.get("rotation"), "voc", where, tally)
        return Annotation(name, corners, difficult=is_true(node.findtext("difficult")))
    except UserError as error:
        raise UserError(f"object {number}: {error}") from None
