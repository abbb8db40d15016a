"""Holds the state of one data file's evaluation: its questions, its exact labels, and the answers as they come."""

from collections.abc import Collection, Hashable, Sequence
from copy import copy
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
class Annotation:
    """A box on a photo, as COCO's scoring sees it: either a label of the data set, or a model's prediction."""

    photo: str  # the bootstrap draws boxes by this
    image: Hashable  # a prediction can match only a label with the same value here
    class_name: str
    bbox: Sequence[float]  # x1, y1, x2, y2 in 0-1
    score: float | None = None  # a prediction's confidence
    crowd: bool = False  # any number of predictions may lie in such a label, and they count for nothing
    difficult: bool = False  # as in VOC, neither finding nor missing such a label counts


class DataFile:
    """One file of `--data`, with everything that its evaluation collects."""

    def __init__(self, path: Path, check_images: bool):
        rows = read_rows(path, check_images)
        self.path = path
        self.name = path.stem
        self.rows = list(rows)
        self.data_hash = data_hashes(rows)["data_hash"]
        self.wording = wording_of(rows)
        self.classes: list[str] | None = None  # None where the labels are referring expressions, and not classes
        if not self.wording.own_words:
            self.classes = declared_classes(path, self.wording.objects) or target_labels(rows)
        self.asks_for_several = Classes(rows).asks_for_several
        # A detection data set labels every object, so a class with no box on a photo is known to be absent.
        self.exhaustive = all(row.task in DETECTION_TASKS and len(row.images) == 1 for row in self.rows)
        # prepare_data.py counted the photos that have a nearby frame of their video in training.
        split = summary_beside(path).get("splits", {}).get(self.name, {})
        self.neighbours = {"photos": split.get("neighbours_in_training", 0), "of": split.get("photos")}

        self.labels: dict[str, list[Annotation]] = {}  # by photo, from the split's .labels.json
        self.absent: list[Row] = []  # added questions about the classes that a photo lacks; their answer is []
        if self.exhaustive and self.classes:
            self._add_detector_questions(path.with_name(f"{path.stem}.labels.json"), rows, self.classes)

        # The evaluation fills in the rest.
        self.answers: dict[str, Completion] = {}  # by id, with boxes in 0-1
        self.baseline: DataFile | None = None  # the same file with another model's answers
        self.asked: dict[str, Any] | None = None  # how the model was asked
        self.answered_by: dict[str, Any] | None = None  # which model or server that was
        self.left_out: list[str] = []  # the ids of the questions about photos that the model trained on
        self.trained = {"rows": 0, "photos": 0}  # how many rows and photos were left out for that
        self.lookalike_ids: list[str] = []  # of the questions whose photo resembles a trained one, without proof
        self.dropped = 0  # how many rows the model could not run

    def class_of(self, row: Row) -> str | None:
        """Returns the one class that a row asks for. None if it asks for several, so that each box names its own."""
        if self.asks_for_several(row):
            return None
        names = classes_listed(row) or labels_of(row)
        return names[0] if names else query_of(row)

    def leave_out(self, ids: Collection[str]) -> None:
        """Removes the questions with these ids, and their photos' labels, and counts them as trained on."""
        removed = [row for row in self.rows + self.absent if row.id in ids]
        removed_photos = {photo_of(row) for row in removed}
        kept_rows = [row for row in self.rows if row.id not in ids]
        self.left_out = [row.id for row in removed]
        self.trained = {"rows": len(self.rows) - len(kept_rows), "photos": len(removed_photos)}
        self.rows = kept_rows
        self.absent = [row for row in self.absent if row.id not in ids]
        self.labels = {photo: labels for photo, labels in self.labels.items() if photo not in removed_photos}

    def count_lookalikes(self) -> dict[str, int]:
        """Returns how many rows and photos are scored although they resemble a photo that the model trained on."""
        ids = set(self.lookalike_ids)
        photos = {photo_of(row) for row in self.rows + self.absent if row.id in ids}
        return {"rows": sum(row.id in ids for row in self.rows), "photos": len(photos)}

    def photos(self) -> list[str]:
        """Returns each photo that has labels or a question, once."""
        asked_photos = [photo_of(row) for row in self.rows + self.absent]
        return list(dict.fromkeys([*self.labels, *asked_photos]))

    def answered(self, rows: Sequence[Row]) -> list[Row]:
        """Returns those of the given rows that have an answer."""
        return [row for row in rows if row.id in self.answers]

    def completions(self) -> list[str]:
        """Returns the answer to each row, which is an empty text where there is none."""
        return [self.answers.get(row.id, "") for row in self.rows]

    def with_answers(self, answers: dict[str, Completion]) -> "DataFile":
        """Returns a copy of this file that holds other answers."""
        other = copy(self)
        other.answers = answers
        return other

    def _add_detector_questions(self, labels_path: Path, rows: Rows, classes: list[str]) -> None:
        """Loads the exact labels, and adds to `absent` a question for each photo and class that no row asks about.

        A detector is tested that way. An added question's id is "PHOTO/CLASS", or "PHOTO/all" for all classes at once.
        """
        asks_all = self.wording.ask == "all"
        asked: set[tuple[str, str | None]] = set()  # pairs of a photo and a class; None stands for all classes
        id_prefixes: dict[str, str] = {}  # by photo
        for row in self.rows:
            class_name = None if asks_all else self.class_of(row)
            asked.add((row.images[0], class_name))
            id_prefixes.setdefault(row.images[0], row.id.removesuffix(f"/{class_name or 'all'}"))

        if labels_path.is_file():
            labels, file_names = _read_labels(labels_path, rows)
            # Labels that share no photo with the rows are left over from other rows. They need not have every photo,
            # since they lack the copies that --augment made.
            if not id_prefixes.keys().isdisjoint(labels):
                self.labels = labels
                id_prefixes = file_names | id_prefixes

        taken_ids = {row.id for row in self.rows}
        wanted_classes: Sequence[str | None] = [None] if asks_all else classes
        for photo, id_prefix in id_prefixes.items():
            for class_name in wanted_classes:
                row_id = f"{id_prefix}/{class_name or 'all'}"
                if (photo, class_name) not in asked and row_id not in taken_ids:
                    row = self.wording.row(row_id, [photo], class_name or self.wording.objects)
                    self.absent.append(replace(row, task=self.rows[0].task))


def _read_labels(path: Path, rows: Rows) -> tuple[dict[str, list[Annotation]], dict[str, str]]:
    """Reads a split's COCO file. Returns two dicts by each photo's path: its labels, and its name in that file.

    Duplicate labels, and labels with no area, are left out.
    """
    coco = read_json(path)
    try:
        images = {image["id"]: image for image in coco["images"]}
        photos = {image_id: rows.finder.find(image["file_name"]) for image_id, image in images.items()}
        class_names = {category["id"]: category["name"] for category in coco["categories"]}
        labels: dict[str, list[Annotation]] = {photo: [] for photo in photos.values()}
        for entry in coco["annotations"]:
            photo = photos[entry["image_id"]]
            label = Annotation(
                photo=photo,
                image=photo,
                class_name=class_names[entry["category_id"]],
                bbox=_unit_corners(entry["bbox"], images[entry["image_id"]]),
                crowd=bool(entry["iscrowd"]),
                difficult=bool(entry.get("difficult")),
            )
            # No detector could find a box with no area, or the same object twice.
            if has_area(label.bbox) and label not in labels[photo]:
                labels[photo].append(label)
    except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"{path}: not the COCO file that prepare_data.py wrote ({error!r})") from None
    file_names = {photos[image_id]: image["file_name"] for image_id, image in images.items()}
    return labels, file_names


def _unit_corners(coco_box: Sequence[float], image: dict) -> tuple[float, ...]:
    """Converts COCO's x, y, width and height in pixels to x1, y1, x2, y2 in 0-1 of the image."""
    x, y, width, height = coco_box
    return x / image["width"], y / image["height"], (x + width) / image["width"], (y + height) / image["height"]
