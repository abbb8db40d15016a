"""YOLO: a text file for each photo, with a line for each object in 0-1. yolo_config.py finds the photos."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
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


def read(source: Path, images: Path | None, tally: Tally) -> tuple[list[Photo], list[str]]:
    """The photos, and the classes in the order of their numbers. `source` is a data.yaml or its folder."""
    config = read_config(source, tally)
    splits: dict[str, list[str]] = {}  # of each photo
    for split, place in config.places:
        for path in _in_folder(place, tally) if place.is_dir() else _in_list(place, config.root, tally):
            own = split or split_named(Path(path).parent.relative_to(config.root))
            splits[path] = list(dict.fromkeys([*splits.get(path, []), own]))

    label_files = {path: ignoring_case(_label_path(path)) for path in splits}
    claims, class_list = Counter(label_files.values()), cache(config.class_list)
    photos: list[Photo] = []
    polygons: dict[str, list[float]] = {}  # by their line
    for (path, file), name in zip(label_files.items(), photo_ids(list(splits))):
        photo = Photo(name, path, (0, 0), file or path, in_pixels=False, labelled=bool(file))
        try:
            if file and claims[file] > 1:
                raise UserError(f"{file}: it could be the labels of {path} or of another photo of that stem")
            if file:
                classes = class_list(Path(file).parent, Path(path).parent)
                photo.sought = config.names[classes].values()
            for number, line in read_lines(file) if file else ():
                with naming(where := f"{file}, line {number}"):
                    photo.objects.append(_object(line, where, classes, config, polygons, tally))
            photos += [replace(photo, split=split) for split in splits[path]]
        except UserError as error:
            tally.reject("yolo", "unreadable label file, with its photo", str(error))
    _refuse_poses(polygons if config.keypoint_values is None else {})
    return photos, [name for names in config.names.values() for name in names.values()]


def _label_folder(folder: Path) -> Path:
    """With the last `images` turned into `labels`. Where there is none, labels lie beside their photos."""
    for parent in (folder, *folder.parents):
        if parent.name.lower() == "images":
            labels = parent.with_name("labels")
            if not labels.is_dir() and parent.with_name("Labels").is_dir():
                labels = parent.with_name("Labels")
            return labels / folder.relative_to(parent) if labels.is_dir() else folder
    return folder


def _label_path(photo: str) -> str:
    return str(_label_folder(Path(photo).parent) / f"{Path(photo).stem}.txt")


def _in_folder(folder: Path, tally: Tally) -> list[str]:
    """Its photos. A file of an unusual suffix is one if it has labels and opens. Labels of no photo are counted."""
    files = [str(path) for path in files_under(folder, [""])]
    photos = [path for path in files if path.lower().endswith(IMAGE_SUFFIXES)]
    left = set(map(str, files_under(_label_folder(folder), [".txt"]))) - {ignoring_case(_label_path(p)) for p in photos}
    for path in files if left else ():
        if (file := ignoring_case(_label_path(path))) in left and file != path:
            with suppress(UserError):
                stored_size(path)
                photos.append(path)
                left.remove(file)
    for file in sorted(left):
        if not Path(file).name.lower().startswith(("classes.", "readme", "train.", "val.", "valid.", "test.")):
            tally.skip("yolo", "label file with no photo", file)
    return sorted(photos)


def _in_list(file: Path, root: Path, tally: Tally) -> Iterator[str]:
    lines = read_lines(file)
    finder = ImageFinder([file.parent, root], lambda: (line for _, line in lines), partial(tally.fix, "yolo", MOVED))
    for number, name in lines:
        if os.path.isfile(path := finder.find(name)):
            yield path
        else:
            tally.reject("yolo", "missing photo", f"{file}, line {number}: the image {path} is missing")


def _object(line: str, where: str, classes: Path, config: Config, polygons: dict, tally: Tally) -> Annotation:
    number, *values = map(to_number, line.split())
    if number not in config.names[classes]:
        raise UserError(f"{classes} names no class {number:g}")

    if len(values) in (4, 4 + (config.keypoint_values or 0)):
        x, y, width, height = values[:4]
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    elif config.keypoint_values:
        raise UserError(f"{len(values)} numbers, but a box and kpt_shape make {4 + config.keypoint_values}")
    elif len(values) >= 6 and len(values) % 2 == 0:
        corners = [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
        polygons[where] = values
        tally.fix("yolo", "polygon or four corners replaced by the upright box around them", where)
    else:
        raise UserError(
            f"{len(values)} numbers follow the class, which are neither a box of 4 nor a polygon's pairs. "
            "Keypoints need kpt_shape in the YAML file, and a detector's confidence must be removed"
        )
    if is_far_outside(corners):
        doubt = "; keypoints need kpt_shape in the YAML file" if len(values) > 4 and not config.keypoint_values else ""
        raise UserError(f"{excerpt(line)} lies far outside the photo. YOLO labels are in 0-1{doubt}")
    return Annotation(config.names[classes][int(number)], corners)


def _refuse_poses(polygons: dict[str, list[float]]) -> None:
    """Lines of a box and keypoints have one length. Read as polygons they would give wrong boxes, in silence."""
    poses = [where for where, values in polygons.items() if _looks_like_a_pose(*values)]
    if len(set(map(len, polygons.values()))) == 1 and len(poses) > len(polygons) / 3:
        raise UserError(
            f"{poses[0]}: this looks like a box and keypoints, which need kpt_shape in the YAML file. "
            "If it is a polygon, write `kpt_shape: []` there"
        )


def _looks_like_a_pose(x: float, y: float, width: float, height: float, *rest: float) -> bool:
    """Points within a box, which have flags of visibility, or else lie apart from the "point" (width, height)."""

    def inside(across: float, down: float) -> bool:
        return abs(across - x) <= 0.55 * width and abs(down - y) <= 0.55 * height

    step = 3 if len(rest) % 3 == 0 and set(rest[2::3]) <= {0, 1, 2} else 2
    points = [point for point in zip(rest[::step], rest[1::step]) if any(point)]
    in_photo = max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) <= 0.51
    return in_photo and all(inside(*point) for point in points) and (step == 3 or not inside(width, height))
