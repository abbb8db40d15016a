"""COCO JSON: one file of images, categories and annotations, with boxes as x, y, width and height in pixels."""

import os
from collections.abc import Iterator
from pathlib import Path

from nanoground.data.examples import Tally, naming
from nanoground.data.fingerprints import coco_id
from nanoground.data.paths import common_tail, is_stale
from nanoground.data.rows import to_id
from nanoground.data.splits import HELD_OUT, OWN_SPLITS, split_named
from nanoground.data.targets import four_numbers
from nanoground.errors import UserError
from nanoground.reading import excerpt, read_json
from nanoground.sources.detection import Annotation, Photo, is_true
from nanoground.sources.frames import around_rotated, refuse_rotation, stated_size
from nanoground.sources.photo_index import PhotoIndex, files_under


def read(source: Path, images: Path | None, tally: Tally) -> tuple[list[Photo], list[str]]:
    """The photos, and the classes in the order of their ids. A folder may hold a file for each split."""
    photos: list[Photo] = []
    categories: list[tuple[str, str]] = []
    for split, file in _label_files(source, tally).items():
        around = source if source.is_dir() and not split else file.parent
        own_photos, own_categories = _read_file(file, around, images, split, tally)
        photos += own_photos
        categories += own_categories.items()
    categories.sort(key=lambda one: (0, int(one[0]), "") if one[0].removeprefix("-").isdecimal() else (1, 0, one[0]))
    return photos, list(dict.fromkeys(name for _, name in categories))


def _read_file(
    file: Path, around: Path, images: Path | None, split: str, tally: Tally
) -> tuple[list[Photo], dict[str, str]]:
    data = read_json(file, object_hook=_without_masks)
    home = Path(os.path.abspath(file)).parent
    if not isinstance(data, dict):
        raise UserError(f"{file}: not COCO JSON, which is an object with images, annotations and categories")
    if split in HELD_OUT:  # a benchmark keeps the labels of its test photos to itself
        data.setdefault("annotations", [])
    entries = {key: _entries(data, key, file) for key in ("categories", "images", "annotations")}
    index = PhotoIndex.around(around, images)
    own_index = index.for_split(split) if split else index

    names: dict[str, str] = {}
    for where, category in entries["categories"]:
        with naming(where):
            if not (name := str(_field(category, "name")).strip()):
                raise UserError("its name is empty")
            if names.setdefault(to_id(_field(category, "id")), name) != name:
                raise UserError(f"another category has the id {category['id']} too")

    declared = set(names.values())
    photos: dict[str, Photo | None] = {}  # None for one that is left out
    for where, image in entries["images"]:
        with tally.rejecting("coco", "unreadable image entry or missing photo", where):
            key = to_id(_field(image, "id"))
            repeated, photos[key] = key in photos, None
            if repeated:
                raise UserError(f"another image has the id {key} too")
            url = str(image.get("coco_url") or "")
            name = str(image.get("file_name") or url or _field(image, "file_name"))
            path = os.path.abspath(home / name)
            if images or not os.path.isfile(path):
                path = (index if split_named(Path(name).parent) else own_index).find([name], home)
            if _is_from_another_folder(path, name, index.folder):
                raise UserError(f"its image seems to be missing; {path} is not {name}")
            size = stated_size(image.get("width"), image.get("height"))
            absent = image.get("neg_category_ids")  # LVIS labels only some classes in a photo, and lists those it lacks
            sought = {names.get(str(number), "") for number in absent} if isinstance(absent, list) else declared
            number = coco_id(url) if "coco" in url.lower() else None  # some tools fill coco_url with a local path
            photos[key] = Photo(key, path, size, where, [], sought, number, name, split=split, labelled=False)

    spoilt, used = set(), set()
    for where, annotation in entries["annotations"]:
        photo = None
        try:
            if (key := to_id(_field(annotation, "image_id"))) not in photos:
                raise UserError(f"no image has the id {key}")
            photo = photos[key]
            if (category_id := to_id(_field(annotation, "category_id"))) not in names:
                raise UserError(f"no category has the id {category_id}")
            used.add(category_id)
            crowd = is_true(annotation.get("iscrowd"))  # it may come with a mask alone
            corners = [] if crowd and not annotation.get("bbox") else _corners(annotation, where, tally)
            if photo:
                photo.objects.append(Annotation(names[category_id], corners, crowd))
                photo.labelled = True
        except UserError as error:
            # Its photo goes with it: an answer that lacks one of the boxes would teach the model to miss it.
            tally.reject("coco", "unreadable annotation, with its photo", f"{where}: {error}")
            spoilt.add(photo and photo.path)  # under every id that it has

    # Roboflow lists the project's name as a category, above the classes.
    parents = {str(one.get("supercategory")) for one in data["categories"] if one.get("supercategory") != one["name"]}
    tops = {to_id(one["id"]) for one in data["categories"] if one.get("supercategory") == "none"}
    classes = {key: name for key, name in names.items() if key in used or key not in tops or name not in parents}
    return [photo for photo in photos.values() if photo and photo.path not in spoilt], classes


def _is_from_another_folder(path: str, name: str, root: Path) -> bool:
    """masks/1.png is not a moved images/1.png, if images/ still stands beside masks/ under `root`."""
    parts, shared = name.replace("\\", "/").split("/"), common_tail(path, name)
    if not is_stale(name, path) or not 0 < shared < len(Path(path).parents):
        return False
    fork = Path(path).parents[shared]
    return fork.is_relative_to(root) and os.path.isdir(fork / parts[-shared - 1])


def _corners(annotation: dict, where: str, tally: Tally) -> list[float]:
    x, y, width, height = four_numbers(_field(annotation, "bbox"))
    refuse_rotation('"rotation"', annotation.get("rotation"))
    attributes = annotation.get("attributes")
    rotation = attributes.get("rotation") if isinstance(attributes, dict) else None
    return around_rotated([x, y, x + width, y + height], rotation, "coco", where, tally)


def _label_files(source: Path, tally: Tally) -> dict[str, Path]:
    """By split, or under "" the only one. Beside COCO's own instances_*.json lie captions and keypoints."""
    if not source.is_dir():
        return {"": source}
    source = Path(os.path.abspath(source))
    files = files_under(source, [".json", ".json.gz"])
    files = [file for file in files if file.name.startswith("instances")] or files
    if len(files) == 1:
        return {"": files[0]}
    found: dict[str, Path] = {}
    for file in files:
        if not (split := split_named(file.relative_to(source))):
            tally.skip("coco", "JSON file whose path names no split", str(file))
        elif found.setdefault(split, file) != file:
            raise UserError(f"both {found[split]} and {file} could be the labels of {split}; move one away")
    if len(found) < 2:
        raise UserError(
            f"{source}: give --input one COCO JSON file, or a folder with a file for each split, whose path says "
            f"train, valid or test (found: {excerpt([str(file.relative_to(source)) for file in files], 200)})"
        )
    return {split: found[split] for split in OWN_SPLITS if split in found}


def _without_masks(entry: dict) -> dict:
    entry.pop("segmentation", None)  # nine tenths of the file, and never needed
    return entry


def _entries(data: dict, key: str, file: Path) -> Iterator[tuple[str, dict]]:
    if not isinstance(data.get(key), list):
        raise UserError(f'{file}: not COCO JSON: it has no list "{key}", only {excerpt(list(data))}')
    return ((f"{file}, {key} row {number}", entry) for number, entry in enumerate(data[key], 1))


def _field(entry: object, key: str) -> object:
    if not isinstance(entry, dict) or entry.get(key) is None:
        raise UserError(f'"{key}" is missing from {excerpt(entry)}')
    return entry[key]
