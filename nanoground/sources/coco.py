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

Entries = Iterator[tuple[str, dict]]  # of one list in the file, each with its place for messages


def read(source: Path, images: Path | None, tally: Tally) -> tuple[list[Photo], list[str]]:
    """Reads a COCO file, or a folder with one for each split. Returns the photos, and the classes sorted by id."""
    photos: list[Photo] = []
    categories: list[tuple[str, str]] = []
    for split, file in _label_files(source, tally).items():
        search_folder = source if source.is_dir() and not split else file.parent
        file_photos, file_categories = _read_file(file, search_folder, images, split, tally)
        photos += file_photos
        categories += file_categories.items()
    categories.sort(key=lambda category: _id_order(category[0]))
    return photos, list(dict.fromkeys(name for _, name in categories))


def _id_order(category_id: str) -> tuple[int, int, str]:
    """Returns a key that sorts whole numbers by their value, and other ids after them, as text."""
    if category_id.removeprefix("-").isdecimal():
        return 0, int(category_id), ""
    return 1, 0, category_id


def _label_files(source: Path, tally: Tally) -> dict[str, Path]:
    """Returns the COCO file of each split that a folder holds. A single file is returned under the split "".

    If the folder has files named instances*, its other JSON files are ignored.
    """
    if not source.is_dir():
        return {"": source}
    source = Path(os.path.abspath(source))
    files = files_under(source, [".json", ".json.gz"])
    # Beside COCO's own instances_*.json lie its captions and keypoints.
    files = [file for file in files if file.name.startswith("instances")] or files
    if len(files) == 1:
        return {"": files[0]}

    file_of_split: dict[str, Path] = {}
    for file in files:
        split = split_named(file.relative_to(source))
        if not split:
            tally.skip("coco", "JSON file whose path names no split", str(file))
        elif split in file_of_split:
            raise UserError(f"both {file_of_split[split]} and {file} could be the labels of {split}; move one away")
        else:
            file_of_split[split] = file
    if len(file_of_split) < 2:
        raise UserError(
            f"{source}: give --input one COCO JSON file, or a folder with a file for each split, whose path says "
            f"train, valid or test (found: {excerpt([str(file.relative_to(source)) for file in files], 200)})"
        )
    return {split: file_of_split[split] for split in OWN_SPLITS if split in file_of_split}


def _read_file(
    file: Path, search_folder: Path, images: Path | None, split: str, tally: Tally
) -> tuple[list[Photo], dict[str, str]]:
    """Reads one COCO file. Returns its photos with their boxes, and the name of each class by its id.

    The photos are looked for in the folder `images`, or without one around `search_folder`. A photo with an unreadable
    annotation is left out, and so is an unused category that only names a Roboflow project.
    """
    data = read_json(file, object_hook=_without_masks)
    if not isinstance(data, dict):
        raise UserError(f"{file}: not COCO JSON, which is an object with images, annotations and categories")
    if split in HELD_OUT:  # a benchmark keeps the labels of its test photos to itself
        data.setdefault("annotations", [])
    category_entries = _entries(data, "categories", file)
    image_entries = _entries(data, "images", file)
    annotation_entries = _entries(data, "annotations", file)

    finder = _PhotoFinder(file, search_folder, images, split)
    class_names = _read_categories(category_entries)
    photos = _read_images(image_entries, finder, class_names, split, tally)
    used_category_ids, rejected_paths = _add_annotations(annotation_entries, photos, class_names, tally)

    for category_id in _project_categories(data["categories"], class_names) - used_category_ids:
        del class_names[category_id]
    return [photo for photo in photos.values() if photo and photo.path not in rejected_paths], class_names


def _read_categories(entries: Entries) -> dict[str, str]:
    """Returns the name of each category by its id."""
    class_names: dict[str, str] = {}
    for where, category in entries:
        with naming(where):
            name = str(_field(category, "name")).strip()
            if not name:
                raise UserError("its name is empty")
            category_id = to_id(_field(category, "id"))
            if class_names.get(category_id, name) != name:
                raise UserError(f"another category has the id {category['id']} too")
            class_names[category_id] = name
    return class_names


def _project_categories(categories: list[dict], class_names: dict[str, str]) -> set[str]:
    """Returns the ids of the top-level categories that are another's supercategory, as a Roboflow project's name is."""
    parent_names = set()
    top_ids = set()
    for category in categories:
        if category.get("supercategory") != category["name"]:
            parent_names.add(str(category.get("supercategory")))
        if category.get("supercategory") == "none":
            top_ids.add(to_id(category["id"]))
    return {category_id for category_id in top_ids if class_names[category_id] in parent_names}


class _PhotoFinder:
    """Finds the photos that one COCO file names."""

    def __init__(self, file: Path, search_folder: Path, images: Path | None, split: str) -> None:
        self.labels_folder = Path(os.path.abspath(file)).parent
        self.images = images
        self.index = PhotoIndex.around(search_folder, images)
        self.split_index = self.index.for_split(split) if split else self.index

    def find(self, file_name: str) -> str:
        """Returns the path of the photo with this "file_name". Raises if it is missing."""
        path = os.path.abspath(self.labels_folder / file_name)
        if self.images or not os.path.isfile(path):
            names_its_split = split_named(Path(file_name).parent)
            index = self.index if names_its_split else self.split_index
            path = index.find([file_name], self.labels_folder)
        if self._is_from_another_folder(path, file_name):
            raise UserError(f"its image seems to be missing; {path} is not {file_name}")
        return path

    def _is_from_another_folder(self, path: str, file_name: str) -> bool:
        """Returns whether the photo at `path` is another file than "file_name" means, and only has the same name.

        For example, masks/1.png cannot stand in for a missing images/1.png if the folder images/ lies beside masks/.
        """
        shared_parts = common_tail(path, file_name)
        if not is_stale(file_name, path) or not 0 < shared_parts < len(Path(path).parents):
            return False
        named_folder = file_name.replace("\\", "/").split("/")[-shared_parts - 1]
        parent = Path(path).parents[shared_parts]
        return parent.is_relative_to(self.index.folder) and os.path.isdir(parent / named_folder)


def _read_images(
    entries: Entries, finder: _PhotoFinder, class_names: dict[str, str], split: str, tally: Tally
) -> dict[str, Photo | None]:
    """Returns each image's photo by its id, still without boxes. It is None for an image that --skip_bad left out."""
    all_classes = set(class_names.values())
    photos: dict[str, Photo | None] = {}
    for where, image in entries:
        with tally.rejecting("coco", "unreadable image entry or missing photo", where):
            image_id = to_id(_field(image, "id"))
            is_repeated = image_id in photos
            photos[image_id] = None  # it stays None if anything below fails
            if is_repeated:
                raise UserError(f"another image has the id {image_id} too")
            url = str(image.get("coco_url") or "")
            file_name = str(image.get("file_name") or url or _field(image, "file_name"))
            path = finder.find(file_name)
            size = stated_size(image.get("width"), image.get("height"))

            # LVIS labels only some classes in a photo, and lists those that it looked for in vain.
            absent_ids = image.get("neg_category_ids")
            sought = all_classes
            if isinstance(absent_ids, list):
                sought = {class_names.get(str(category_id), "") for category_id in absent_ids}
            photos[image_id] = Photo(
                image_id,
                path,
                size,
                where,
                sought=sought,
                coco_id=coco_id(url) if url.startswith("http") else None,  # some tools write a local path there
                name=file_name,
                split=split,
                labelled=False,
            )
    return photos


def _add_annotations(
    entries: Entries, photos: dict[str, Photo | None], class_names: dict[str, str], tally: Tally
) -> tuple[set[str], set[str]]:
    """Adds each annotation to its photo. Returns the category ids in use, and the paths of the photos to leave out.

    A photo with an unreadable annotation must go: an answer that lacks a box would teach the model to miss it.
    """
    used_category_ids = set()
    rejected_paths = set()  # by path, since one photo may be listed under several ids
    for where, annotation in entries:
        photo = None
        try:
            image_id = to_id(_field(annotation, "image_id"))
            if image_id not in photos:
                raise UserError(f"no image has the id {image_id}")
            photo = photos[image_id]
            category_id = to_id(_field(annotation, "category_id"))
            if category_id not in class_names:
                raise UserError(f"no category has the id {category_id}")
            used_category_ids.add(category_id)
            is_crowd = is_true(annotation.get("iscrowd"))
            has_only_a_mask = is_crowd and not annotation.get("bbox")
            corners = [] if has_only_a_mask else _corners(annotation, where, tally)
            if photo:
                photo.objects.append(Annotation(class_names[category_id], corners, is_crowd))
                photo.labelled = True
        except UserError as error:
            tally.reject("coco", "unreadable annotation, with its photo", f"{where}: {error}")
            if photo:
                rejected_paths.add(photo.path)
    return used_category_ids, rejected_paths


def _corners(annotation: dict, where: str, tally: Tally) -> list[float]:
    """Returns an annotation's box as x1, y1, x2, y2. A box that CVAT rotated becomes the upright box around it."""
    x, y, width, height = four_numbers(_field(annotation, "bbox"))
    refuse_rotation('"rotation"', annotation.get("rotation"))
    attributes = annotation.get("attributes")
    rotation = attributes.get("rotation") if isinstance(attributes, dict) else None
    return around_rotated([x, y, x + width, y + height], rotation, "coco", where, tally)


def _without_masks(entry: dict) -> dict:
    """Drops the segmentation from a JSON object. Masks are nine tenths of a COCO file, and we never need them."""
    entry.pop("segmentation", None)
    return entry


def _entries(data: dict, key: str, file: Path) -> Entries:
    """Returns the entries of the list under `key`, each with its place for messages. Raises if there is none."""
    if not isinstance(data.get(key), list):
        raise UserError(f'{file}: not COCO JSON: it has no list "{key}", only {excerpt(list(data))}')
    return ((f"{file}, {key} row {number}", entry) for number, entry in enumerate(data[key], 1))


def _field(entry: object, key: str) -> object:
    """Returns an entry's value under `key`. Raises if it has none."""
    if not isinstance(entry, dict) or entry.get(key) is None:
        raise UserError(f'"{key}" is missing from {excerpt(entry)}')
    return entry[key]
