"""Reads YOLO labels: a text file for each photo, with a line for each object in 0-1.

yolo_config.py reads the classes, and the places where the photos are.
"""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from nanoground.data.examples import Tally, naming
from nanoground.data.images import IMAGE_SUFFIXES, stored_size
from nanoground.data.paths import MOVED, ImageFinder, ignoring_case
from nanoground.data.splits import split_named
from nanoground.data.targets import is_far_outside, to_number
from nanoground.errors import UserError
from nanoground.reading import excerpt, read_lines
from nanoground.sources.detection import Annotation, Photo, photo_ids
from nanoground.sources.photo_index import files_under
from nanoground.sources.yolo_config import Config, read_config

# Text files whose names start like this lie among the labels, and are no labels.
_NOT_LABELS = ("classes.", "readme", "train.", "val.", "valid.", "test.")


def read(source: Path, images: Path | None, tally: Tally) -> tuple[list[Photo], list[str]]:
    """Reads the set whose data.yaml or folder is `source`, and returns its photos and its classes, in their order."""
    config = read_config(source, tally)
    splits_of = _find_photos(config, tally)
    label_file_of = {path: ignoring_case(_label_path(path)) for path in splits_of}
    photos_per_label_file = Counter(label_file_of.values())
    reader = _LabelReader(config, tally)

    photos: list[Photo] = []
    for path, photo_id in zip(splits_of, photo_ids(list(splits_of))):
        file = label_file_of[path]
        photo = Photo(photo_id, path, stated_size=(0, 0), where=file or path, in_pixels=False, labelled=bool(file))
        try:
            if file and photos_per_label_file[file] > 1:
                raise UserError(f"{file}: it could be the labels of {path} or of another photo of that stem")
            if file:
                reader.add_objects(photo, file)
            photos += [replace(photo, split=split) for split in splits_of[path]]
        except UserError as error:
            tally.reject("yolo", "unreadable label file, with its photo", str(error))
    if config.keypoint_values is None:
        _refuse_poses(reader.polygons)
    return photos, [name for names in config.names.values() for name in names.values()]


def _find_photos(config: Config, tally: Tally) -> dict[str, list[str]]:
    """Returns the path of each photo in the set, with the set's own splits that it is in ("" for none)."""
    splits_of: dict[str, list[str]] = {}
    for stated_split, place in config.places:
        paths = _photos_in_folder(place, tally) if place.is_dir() else _photos_in_list(place, config.root, tally)
        for path in paths:
            split = stated_split or split_named(Path(path).parent.relative_to(config.root))
            splits = splits_of.setdefault(path, [])
            if split not in splits:
                splits.append(split)
    return splits_of


def _label_folder(folder: Path) -> Path:
    """Returns the folder of labels for a folder of photos: its path with the last `images` turned into `labels`.

    If no `labels` folder exists there, it returns `folder` itself, since the labels then lie beside their photos.
    """
    for ancestor in (folder, *folder.parents):
        if ancestor.name.lower() == "images":
            for labels in (ancestor.with_name("labels"), ancestor.with_name("Labels")):
                if labels.is_dir():
                    return labels / folder.relative_to(ancestor)
            break
    return folder


def _label_path(photo: str) -> str:
    """Returns the path that a photo's label file has, whether or not that file exists."""
    return str(_label_folder(Path(photo).parent) / f"{Path(photo).stem}.txt")


def _photos_in_folder(folder: Path, tally: Tally) -> list[str]:
    """Returns the sorted paths of the photos under a folder, and counts the label files that have no photo.

    A file with an unusual suffix is a photo if it has a label file and opens as an image.
    """
    files = [str(path) for path in files_under(folder, [""])]
    photos = [path for path in files if path.lower().endswith(IMAGE_SUFFIXES)]
    label_files = {str(path) for path in files_under(_label_folder(folder), [".txt"])}
    unclaimed = label_files - {ignoring_case(_label_path(photo)) for photo in photos}
    if unclaimed:
        for path in files:
            label_file = ignoring_case(_label_path(path))
            if label_file in unclaimed and label_file != path and _is_image(path):
                photos.append(path)
                unclaimed.remove(label_file)
    for label_file in sorted(unclaimed):
        if not Path(label_file).name.lower().startswith(_NOT_LABELS):
            tally.skip("yolo", "label file with no photo", label_file)
    return sorted(photos)


def _is_image(path: str) -> bool:
    try:
        stored_size(path)
    except UserError:
        return False
    return True


def _photos_in_list(file: Path, root: Path, tally: Tally) -> Iterator[str]:
    """Yields the path of each photo that a list such as train.txt names, and rejects the lines of missing photos."""
    lines = read_lines(file)
    names = [name for _, name in lines]
    finder = ImageFinder([file.parent, root], lambda: names, partial(tally.fix, "yolo", MOVED))
    for number, name in lines:
        path = finder.find(name)
        if os.path.isfile(path):
            yield path
        else:
            tally.reject("yolo", "missing photo", f"{file}, line {number}: the image {path} is missing")


class _LabelReader:
    """Reads the label files of one data set, and remembers the lines that it took for polygons."""

    def __init__(self, config: Config, tally: Tally) -> None:
        self.config = config
        self.tally = tally
        self.class_list_for = cache(config.class_list)
        self.polygons: dict[str, list[float]] = {}  # by their place, as in "a.txt, line 3"

    def add_objects(self, photo: Photo, file: str) -> None:
        """Adds the objects in a label file to its photo, and notes which classes its labeller could choose from."""
        class_list = self.class_list_for(Path(file).parent, Path(photo.path).parent)
        class_names = self.config.names[class_list]
        photo.sought = class_names.values()
        for line_number, line in read_lines(file):
            where = f"{file}, line {line_number}"
            with naming(where):
                class_number, *values = map(to_number, line.split())
                if class_number not in class_names:
                    raise UserError(f"{class_list} names no class {class_number:g}")
                if self._ends_in_a_track_id(values):
                    values.pop()
                    self.tally.fix("yolo", "track id at the end of a line was passed over", where)
                corners = self._corners(values, where)
                if is_far_outside(corners):
                    message = f"{excerpt(line)} lies far outside the photo. YOLO labels are in 0-1"
                    if len(values) > 4 and not self.config.keypoint_values:
                        message += "; keypoints need kpt_shape in the YAML file, and a confidence must be removed"
                    raise UserError(message)
            photo.objects.append(Annotation(class_names[int(class_number)], corners))

    def _ends_in_a_track_id(self, values: list[float]) -> bool:
        """Returns whether a line's `values` are a box or a polygon plus one whole number, which is CVAT's track id."""
        if not values or not values[-1].is_integer():
            return False
        shape_length = len(values) - 1
        keypoint_values = self.config.keypoint_values
        if shape_length == 4:
            return True
        if keypoint_values:
            return shape_length == 4 + keypoint_values
        if keypoint_values is None and _has_visibility_flags(values[4:]):
            return False  # The whole number may be the flag of a last keypoint, so kpt_shape has to say.
        return _is_polygon_length(shape_length)

    def _corners(self, values: list[float], where: str) -> list[float]:
        """Returns x1, y1, x2, y2 for the numbers after a line's class: a box, a box and keypoints, or a polygon."""
        keypoint_values = self.config.keypoint_values or 0
        if len(values) in (4, 4 + keypoint_values):
            x, y, width, height = values[:4]
            return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        if keypoint_values:
            raise UserError(f"{len(values)} numbers, but a box and kpt_shape make {4 + keypoint_values}")
        if not _is_polygon_length(len(values)):
            raise UserError(
                f"{len(values)} numbers follow the class, which are neither a box of 4 nor a polygon's pairs. "
                "Keypoints need kpt_shape in the YAML file (`kpt_shape: []` says that there are none), "
                "and a detector's confidence must be removed"
            )
        self.polygons[where] = values
        self.tally.fix("yolo", "polygon or four corners replaced by the upright box around them", where)
        xs = values[::2]
        ys = values[1::2]
        return [min(xs), min(ys), max(xs), max(ys)]


def _is_polygon_length(num_values: int) -> bool:
    """Returns whether this many numbers can be the x and y of three or more points."""
    return num_values >= 6 and num_values % 2 == 0


def _has_visibility_flags(keypoints: Sequence[float]) -> bool:
    """Returns whether the numbers after a box read as triples of x, y and a flag of visibility, which is 0, 1 or 2."""
    return len(keypoints) % 3 == 0 and set(keypoints[2::3]) <= {0, 1, 2}


def _refuse_poses(polygons: dict[str, list[float]]) -> None:
    """Raises UserError if the lines that were read as polygons seem to be boxes with keypoints.

    They do if all have one length, unlike most polygons, and over a third look like a pose. Read as polygons, they
    would silently give wrong boxes.
    """
    lengths = {len(values) for values in polygons.values()}
    poses = [where for where, values in polygons.items() if _looks_like_a_pose(values)]
    if len(lengths) == 1 and len(poses) > len(polygons) / 3:
        raise UserError(
            f"{poses[0]}: this looks like a box and keypoints, which need kpt_shape in the YAML file. "
            "If it is a polygon, write `kpt_shape: []` there"
        )


def _looks_like_a_pose(values: Sequence[float]) -> bool:
    """Returns whether a line's numbers read as a box (centre, width, height) followed by keypoints inside that box."""
    x, y, width, height, *keypoints = values

    def is_in_box(point_x: float, point_y: float) -> bool:
        return abs(point_x - x) <= 0.55 * width and abs(point_y - y) <= 0.55 * height

    box_is_in_photo = max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) <= 0.51
    has_flags = _has_visibility_flags(keypoints)
    step = 3 if has_flags else 2
    points = [point for point in zip(keypoints[::step], keypoints[1::step]) if point != (0, 0)]  # (0, 0) is unlabelled.
    if not box_is_in_photo or not all(is_in_box(*point) for point in points):
        return False
    # In a polygon, (width, height) would be the second point, and so would lie among the others.
    return has_flags or not is_in_box(width, height)
