"""One data file's evaluation: its questions, its exact labels, and the answers as they come."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nanoground.data.classes import DETECTION_TASKS, declared_classes, summary_beside, target_labels
from nanoground.data.rows import Row, Rows, data_hashes, read_rows
from nanoground.data.targets import has_area
from nanoground.data.wording import Classes, classes_listed, labels_of, query_of, wording_of
from nanoground.errors import UserError
from nanoground.evaluation.answers import Completion
from nanoground.evaluation.scores import photo_of
from nanoground.reading import read_json


@dataclass
class Box:
    """A label, or a predicted box."""

    photo: str
    image: Hashable  # only boxes of one image can match
    name: str
    bbox: Sequence[float]  # x1, y1, x2, y2 in 0-1
    score: float | None = None
    crowd: bool = False  # any number of boxes may lie in it, and count for nothing
    difficult: bool = False  # as in VOC: neither finding it nor missing it counts


class DataFile:
    def __init__(self, path: Path, check_images: bool):
        rows = read_rows(path, check_images)
        self.name, self.rows, self.data_hash = path.stem, list(rows), data_hashes(rows)["data_hash"]
        self.wording = wording_of(rows)
        self.classes = declared_classes(path, self.wording.objects) or target_labels(rows)  # None: too many labels
        self.several = Classes(rows).asks_for_several
        self.exhaustive = all(row.task in DETECTION_TASKS and len(row.images) == 1 for row in self.rows)
        self.labels: dict[str, list[Box]] = {}  # by photo, from the split's .labels.json
        self.absent: list[Row] = []  # the questions that the file lacks; their answer is []
        self.answers: dict[str, Completion] = {}  # by id, with boxes in 0-1
        self.baseline: DataFile | None = None  # with another model's answers
        self.asked: dict[str, Any] | None = None  # how the model was asked
        self.left_out: list[str] = []  # the ids of questions about photos that the model trained on
        self.trained = {"rows": 0, "photos": 0}  # how many those are
        split = summary_beside(path).get("splits", {}).get(self.name, {})
        # Photos with a nearby frame of their video in training.
        self.neighbours = {"photos": split.get("neighbours_in_training", 0), "of": split.get("photos")}
        self.dropped = 0  # rows that the model could not run
        if self.exhaustive and self.classes and isinstance(rows, Rows):
            self._ask_as_a_detector(path.with_name(f"{path.stem}.labels.json"), rows, self.classes)

    def class_of(self, row: Row) -> str | None:
        """The one class that a row asks for. None where an answer's own labels say what its boxes are."""
        return None if self.several(row) else next(iter(classes_listed(row) or labels_of(row)), query_of(row))

    def leave_out(self, ids: Collection[str]) -> None:
        gone = [row for row in self.rows + self.absent if row.id in ids]
        photos = set(map(photo_of, gone))
        self.left_out = [row.id for row in gone]
        self.trained = {"rows": sum(row.id in ids for row in self.rows), "photos": len(photos)}
        self.rows, self.absent = ([row for row in rows if row.id not in ids] for rows in (self.rows, self.absent))
        self.labels = {photo: own for photo, own in self.labels.items() if photo not in photos}

    def photos(self) -> list[str]:
        return list(dict.fromkeys([*self.labels, *map(photo_of, self.rows + self.absent)]))

    def answered(self, rows: Sequence[Row]) -> list[Row]:
        return [row for row in rows if row.id in self.answers]

    def _ask_as_a_detector(self, file: Path, rows: Rows, classes: list[str]) -> None:
        """A detector is tested on every class of every photo, against the exact labels."""
        names: dict[str, str] = {}  # by photo: what its questions' ids start with
        asked: set[tuple[str, str | None]] = set()
        for row in self.rows:
            asked.add((row.images[0], own := None if self.wording.ask == "all" else self.class_of(row)))
            names.setdefault(row.images[0], row.id.removesuffix(f"/{own or 'all'}"))
        if file.is_file():
            labels, file_names = _read_labels(file, rows)
            if not names.keys().isdisjoint(labels):  # or else it is left from other rows. It lacks --augment's copies
                self.labels, names = labels, file_names | names

        taken = {row.id for row in self.rows}
        for photo, name in names.items():
            for own in [None] if self.wording.ask == "all" else classes:
                if (photo, own) not in asked and (row_id := f"{name}/{own or 'all'}") not in taken:
                    row = self.wording.row(row_id, [photo], own or self.wording.objects)
                    self.absent.append(replace(row, task=self.rows[0].task))


def _read_labels(file: Path, rows: Rows) -> tuple[dict[str, list[Box]], dict[str, str]]:
    """By the path of each photo: its labels, and its name in the file."""
    coco = read_json(file)
    try:
        images = {image["id"]: image for image in coco["images"]}
        paths = {number: rows.finder.find(image["file_name"]) for number, image in images.items()}
        classes = {category["id"]: category["name"] for category in coco["categories"]}
        labels: dict[str, list[Box]] = {path: [] for path in paths.values()}
        for one in coco["annotations"]:
            (x, y, w, h), image = one["bbox"], images[one["image_id"]]
            bbox = x / image["width"], y / image["height"], (x + w) / image["width"], (y + h) / image["height"]
            photo, kind = paths[image["id"]], {"crowd": bool(one["iscrowd"]), "difficult": bool(one.get("difficult"))}
            box = Box(photo, photo, classes[one["category_id"]], bbox, None, **kind)
            if has_area(bbox) and box not in labels[photo]:  # no detector could find a line, or one object twice
                labels[photo].append(box)
    except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"{file}: not the COCO file that prepare_data.py wrote ({error!r})") from None
    return labels, {paths[number]: image["file_name"] for number, image in images.items()}
