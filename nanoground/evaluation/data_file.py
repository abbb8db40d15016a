"""One data file's evaluation: its questions, its exact labels, and the answers as they come."""

from collections.abc import Sequence
from pathlib import Path

from nanoground.data.classes import DETECTION_TASKS, declared_classes, target_labels
from nanoground.data.rows import Row, Rows, data_hash, read_rows
from nanoground.data.targets import Label
from nanoground.data.wording import labels_of, query_of, wording_of
from nanoground.errors import UserError, warn
from nanoground.evaluation.answers import Completion
from nanoground.files import read_json


class DataFile:
    def __init__(self, path: Path, check_images: bool):
        rows = read_rows(path, check_images)
        self.name, self.rows, self.data_hash = path.stem, list(rows), data_hash(rows)
        self.wording = wording_of(rows)
        self.classes = declared_classes(path, self.wording.objects) or target_labels(rows)  # None: too many labels
        self.exhaustive = all(row.task in DETECTION_TASKS and len(row.images) == 1 for row in self.rows)
        self.labels: dict[str, list[Label]] = {}  # by photo, from the split's .labels.json
        self.absent: list[Row] = []  # the questions that the file lacks; their answer is []
        self.answers: dict[str, Completion] = {}  # by id, with boxes in 0-1
        self.baseline: dict[str, Completion] | None = None
        self.dropped = 0  # rows that the model could not run
        if self.exhaustive and self.classes and isinstance(rows, Rows):
            self._ask_as_a_detector(path.with_name(f"{path.stem}.labels.json"), rows, self.classes)

    def class_of(self, row: Row) -> str | None:
        """The one class that a row asks for. None where an answer's own labels say what its boxes are."""
        labels = labels_of(row)
        return None if self.wording.ask == "all" or len(labels) > 1 else labels[0] if labels else query_of(row)

    def answered(self, rows: Sequence[Row]) -> list[Row]:
        return [row for row in rows if row.id in self.answers]

    def _ask_as_a_detector(self, file: Path, rows: Rows, classes: list[str]) -> None:
        """A detector is tested on every class of every photo, against the exact labels."""
        names: dict[str, str] = {}  # by photo: what its questions' ids start with
        asked: set[tuple[str, str | None]] = set()
        for row in self.rows:
            asked.add((row.images[0], own := self.class_of(row)))
            names.setdefault(row.images[0], row.id.removesuffix(f"/{own or 'all'}"))
        if file.is_file():
            labels, file_names = _read_labels(file, rows)
            if names.keys() <= labels.keys():
                self.labels, names = labels, file_names | names
            else:
                warn(f"{file} lacks photos of {rows.path}, so it is not used")

        taken = {row.id for row in self.rows}
        for photo, name in names.items():
            for own in [None] if self.wording.ask == "all" else classes:
                if (photo, own) not in asked and (row_id := f"{name}/{own or 'all'}") not in taken:
                    self.absent.append(self.wording.row(row_id, [photo], own or self.wording.objects))


def _read_labels(file: Path, rows: Rows) -> tuple[dict[str, list[Label]], dict[str, str]]:
    """By the path of each photo: its labels, and its name in the file."""
    coco = read_json(file)
    try:
        images = {image["id"]: image for image in coco["images"]}
        names = [image["file_name"] for image in images.values()]
        paths = {number: rows.finder.find(image["file_name"], lambda: names) for number, image in images.items()}
        classes = {category["id"]: category["name"] for category in coco["categories"]}
        labels: dict[str, list[Label]] = {path: [] for path in paths.values()}
        for one in coco["annotations"]:
            (x, y, w, h), image = one["bbox"], images[one["image_id"]]
            bbox = x / image["width"], y / image["height"], (x + w) / image["width"], (y + h) / image["height"]
            labels[paths[image["id"]]].append(Label(classes[one["category_id"]], bbox, bool(one["iscrowd"])))
    except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"{file}: not the COCO file that prepare_data.py wrote ({error!r})") from None
    return labels, dict(zip(paths.values(), names))
