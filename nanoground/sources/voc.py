"""Reads Pascal VOC: an XML file for each photo, with boxes as corners in pixels."""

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
# The split of each list in ImageSets/. A list such as cat_train.txt is no split: it rates every photo for one class.
_SPLIT_OF_LIST = SPLIT_NAMES | {"trainval": "trainval"}
_CLASS_LISTS = ("labelmap.txt", "classes.txt")  # CVAT's and LabelImg's


def read(source: Path, images: Path | None, tally: Tally) -> tuple[list[Photo], list[str]]:
    """Reads every annotation under `source`, and returns the photos and the classes that the set declares.

    The photos are looked for under `images`, or else around the annotations.
    """
    parser = require("defusedxml.ElementTree", "--source voc")
    if not source.exists():
        raise UserError(f"{source}: no such folder")
    source = Path(os.path.abspath(source))
    root = source if source.is_dir() else source.parent
    files = files_under(source, [".xml"]) if source.is_dir() else [source]
    index = PhotoIndex.around(root, images)
    splits_of = _splits_of(files, root, tally)

    photos = []
    for file, photo_id in zip(files, photo_ids(files)):
        with tally.rejecting("voc", "unreadable annotation or missing photo", file):
            tree = _parse(file, parser)
            if tree.tag != "annotation":
                tally.skip("voc", "XML file that is not a VOC annotation", str(file))
                continue
            size = stated_size(tree.findtext("size/width"), tree.findtext("size/height"))
            path = _find_photo(file, tree, index, tally)
            photo = Photo(photo_id, path, size, where=str(file), label_file=str(file))
            for number, node in enumerate(tree.findall("object"), 1):
                with naming(f"object {number}"):
                    photo.objects.append(_read_object(node, str(file), tally))
            photos += [replace(photo, split=split) for split in splits_of[file]]
    if not photos:
        raise UserError("\n".join([f"{source}: found no usable Pascal VOC annotation (.xml)", *tally.lines()]))
    return photos, _declared_classes(root, photos)


def _declared_classes(root: Path, photos: list[Photo]) -> list[str]:
    """Returns, sorted, the classes that a class list in `root` names and that some object has."""
    declared = set()
    for name in _CLASS_LISTS:
        if (root / name).is_file():
            declared |= {line.partition(":")[0] for _, line in read_lines(root / name)}
    used = {annotation.name for photo in photos for annotation in photo.objects}
    return sorted(used & declared)


def _splits_of(files: list[Path], root: Path, tally: Tally) -> dict[Path, list[str]]:
    """Returns the data set's own splits that each XML file is in, or [""] for a file that is in none.

    The lists in ImageSets/ decide, or without those the folders' names. What is in trainval and not in val is train.
    """
    split_lists = _split_lists(root)
    if not split_lists and root.name.lower() == "annotations":
        split_lists = {path: folder for path, folder in _split_lists(root.parent).items() if folder == root.parent}
    if not split_lists:
        return {file: [split_named(file.parent.relative_to(root))] for file in files}

    listed_in: dict[Path, set[str]] = {file: set() for file in files}
    for split_list, data_set_folder in split_lists.items():
        data_set_files = [file for file in files if file.is_relative_to(data_set_folder)]
        for file in _listed_files(split_list, data_set_files, tally):
            listed_in[file].add(_SPLIT_OF_LIST[split_list.stem.lower()])

    splits_of = {}
    for file, splits in listed_in.items():
        if "trainval" in splits and "val" not in splits:
            splits.add("train")
        splits_of[file] = [split for split in OWN_SPLITS if split in splits] or [""]
    return splits_of


def _split_lists(root: Path) -> dict[Path, Path]:
    """Finds the lists such as ImageSets/Main/train.txt under `root`, each with the folder of the set that it divides.

    There may be several such folders: VOCdevkit holds one for each year.
    """
    split_lists = {}
    for path in files_under(root, [".txt"]):
        folder = path.parents[1] if path.parent.name.lower() == "main" else path.parent
        if folder.name.lower() == "imagesets" and path.stem.lower() in _SPLIT_OF_LIST:
            split_lists[path] = folder.parent
    return split_lists


def _listed_files(split_list: Path, files: list[Path], tally: Tally) -> list[Path]:
    """Returns those of the XML `files` that the lines of a split's list name.

    A line that fits no file, or several, is skipped and counted in `tally`.
    """
    files_by_tail: dict[tuple[str, ...], list[Path]] = {}
    for file in files:
        for tail in _tails(str(file.with_suffix(""))):
            files_by_tail.setdefault(tail, []).append(file)

    listed = []
    for number, line in read_lines(split_list):
        without_suffix = re.sub(r"\.[a-zA-Z]{3,4}$", "", line)  # Some lists keep the photo's suffix.
        known_tails = [tail for tail in _tails(line) + _tails(without_suffix) if tail in files_by_tail]
        matches = files_by_tail[known_tails[0]] if known_tails else []
        if len(matches) == 1:
            listed.append(matches[0])
        else:
            tally.skip("voc", "listed name that fits no annotation, or several", f"{split_list}, line {number}: {line}")
    return listed


def _tails(path: str) -> list[tuple[str, ...]]:
    """Returns every ending of a path, with the longest first: (a, b, c), (b, c) and (c,) for a/b/c."""
    parts = path_parts(path)
    return [parts[start:] for start in range(len(parts))]


def _find_photo(file: Path, tree: Element, index: PhotoIndex, tally: Tally) -> str:
    """Returns the path of the photo that an XML file annotates.

    A photo with the XML file's own stem comes first, unless it may be a mask, because <filename> and <path> go stale
    when files are renamed. Otherwise it is the photo that those tags name. Raises UserError if the tags name a second
    photo, which has no XML file of its own.
    """
    tag_texts = [tree.findtext(tag, "").strip() for tag in ("filename", "path")]
    names = [text for text in tag_texts if path_parts(text)]
    if not names:
        return index.find([file.stem], file.parent)

    named = None
    for name in names:
        named = named or index.search(name, file.parent)
    if named and _is_named_after(file, Path(named)):
        return named

    namesake = index.search(file.stem, file.parent)
    if not namesake or _may_be_a_mask(Path(namesake), names[0], file, index):
        return named or index.find(names, file.parent)
    if named and not file.with_stem(Path(named).stem).exists():
        raise UserError(
            f"it names {named}, but is itself named like {namesake}; correct <filename>, or rename the file"
        )
    tally.fix("voc", "stale <filename>; the photo named like the XML file was used", f"{file}: {namesake}")
    return namesake


def _is_named_after(file: Path, photo: Path) -> bool:
    """Returns whether an XML file has the photo's name, as both a.xml and a.jpg.xml do for a.jpg."""
    file_stem = "".join(path_parts(file.stem))
    return file_stem in path_parts(photo.stem) or file_stem in path_parts(photo.name)


def _may_be_a_mask(image: Path, stated_name: str, file: Path, index: PhotoIndex) -> bool:
    """Returns whether `image` has another suffix than `stated_name`, and lies outside the usual folders of photos.

    Those are the folder of the XML `file`, the index's top folder, JPEGImages/ and images/.
    """
    stated_file_name = path_parts(stated_name)[-1]
    if not stated_file_name.endswith(IMAGE_SUFFIXES) or image.suffix.lower() == Path(stated_file_name).suffix:
        return False
    folder = image.parent
    return folder not in (file.parent, index.folder) and folder.name.lower() not in ("jpegimages", "images")


def _parse(file: Path, parser: ModuleType) -> Element:
    """Parses an XML file with defusedxml's `parser`, and returns its root. Tags lose their namespace and case."""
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
    """Decodes XML as Unicode, or if that fails in the encoding that it declares.

    The declaration comes second, because editors change a file's encoding and leave its declaration as it was.
    """
    declaration = re.match(rb"""\s*<\?xml[^>]*encoding=["']([\w.-]+)""", data)
    declared_encoding = declaration[1].decode() if declaration else "utf-8"
    for encoding in (json.detect_encoding(data), declared_encoding):
        try:
            return data.decode(encoding)
        except (UnicodeError, LookupError):
            continue
    raise UserError("not Unicode text, and no encoding that fits is declared. Save it as UTF-8.")


def _read_object(node: Element, where: str, tally: Tally) -> Annotation:
    """Reads the class and the corners of one <object>.

    A box that CVAT has rotated becomes the upright box around it.
    """
    name = node.findtext("name", "").strip()
    if not name:
        raise UserError("it has no <name>")
    corners = []
    for corner in ("xmin", "ymin", "xmax", "ymax"):
        with naming(f"<{corner}>"):
            corners.append(to_number(node.findtext(f"bndbox/{corner}", "")))
    for tag in ("rotation", "bndbox/rotation", "bndbox/angle", "robndbox/angle"):
        refuse_rotation(f"<{tag}>", node.findtext(tag, "").strip())
    attributes = {
        attribute.findtext("name", "").strip(): attribute.findtext("value") for attribute in node.iter("attribute")
    }
    corners = around_rotated(corners, attributes.get("rotation"), "voc", where, tally)
    return Annotation(name, corners, difficult=is_true(node.findtext("difficult")))
