"""Turns detections.jsonl into the label files that other tools read, and into predict.py's report."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from nanoground.data.chats import image_part, text_part
from nanoground.data.images import image_format, load_image
from nanoground.data.rows import Row
from nanoground.errors import UserError, warn
from nanoground.evaluation.answers import Reading
from nanoground.evaluation.detector import FAULTS, Line
from nanoground.evaluation.report import build_report
from nanoground.evaluation.scores import Graded
from nanoground.writing import replacing

# Ultralytics passes over a photo unless both its suffix and its real format are among these.
YOLO_FORMATS = ("bmp", "jpeg", "jpg", "mpo", "png", "tif", "tiff", "webp")


class LabelledPhoto(NamedTuple):
    """A photo with the boxes of all its lines in detections.jsonl."""

    path: str
    width: int
    height: int
    boxes: list[dict]
    faulty_lines: list[Line]  # those whose answer may lack boxes

    def in_unit(self, box: dict) -> list[float]:
        """Returns the corners of one of the boxes in 0-1 of the photo."""
        x1, y1, x2, y2 = box["bbox"]
        return [x1 / self.width, y1 / self.height, x2 / self.width, y2 / self.height]


def common_folder(places: Sequence[str | Path]) -> str:
    """Returns the deepest folder that holds all these photos and folders. Exported file names are relative to it."""
    paths = map(os.path.abspath, places)
    return os.path.commonpath([path if os.path.isdir(path) else os.path.dirname(path) for path in paths])


def _read_photos(detections: Path) -> Iterator[LabelledPhoto]:
    """Yields each photo of a detections.jsonl, in which the lines of a photo stand together."""
    with open(detections, encoding="utf-8") as file:
        for path, group in groupby(map(json.loads, file), key=lambda line: line["image"]):
            lines = list(group)
            boxes = [box for line in lines for box in line["boxes"]]
            faulty_lines = [line for line in lines if line.keys() & FAULTS]
            yield LabelledPhoto(path, lines[0]["width"], lines[0]["height"], boxes, faulty_lines)


def _photos_to_export(detections: Path) -> Iterator[LabelledPhoto]:
    """Yields the photos with no faulty answer. Training would take an object that lacks its box for background."""
    return (photo for photo in _read_photos(detections) if not photo.faulty_lines)


def write_coco(detections: Path, path: Path, root: str, classes: Sequence[str]) -> None:
    """Writes the detections as a COCO data set whose annotations also have a score. Names are relative to `root`.

    A photo with a faulty answer is left out.
    """
    category_ids = {name: number for number, name in enumerate(classes, 1)}
    images: list[dict] = []
    annotations: list[dict] = []
    for image_id, photo in enumerate(_photos_to_export(detections), 1):
        file_name = Path(os.path.relpath(photo.path, root)).as_posix()
        images.append({"id": image_id, "file_name": file_name, "width": photo.width, "height": photo.height})
        for box in photo.boxes:
            x1, y1, x2, y2 = box["bbox"]
            width = round(x2 - x1, 4)
            height = round(y2 - y1, 4)
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": category_ids[box["label"]],
                "iscrowd": 0,
                "bbox": [x1, y1, width, height],
                "area": round(width * height, 4),
                "segmentation": [],
                "score": box["score"],
            }
            annotations.append(annotation)
    data_set = {
        "info": {"description": "model-labelled with nanoground"},
        "licenses": [],
        "categories": [{"id": number, "name": name, "supercategory": ""} for name, number in category_ids.items()],
        "images": images,
        "annotations": annotations,
    }
    with replacing(path) as partial, open(partial, "w", encoding="utf-8") as file:
        json.dump(data_set, file)


def _yolo_name(photo: str, root: str) -> Path:
    """Returns a photo's path relative to `root`, with a _ added to any folder called images or labels.

    YOLO finds a label file by turning the last folder called images into labels, so there may be only one of either.
    """
    parts = Path(os.path.relpath(photo, root)).parts
    return Path(*(f"{part}_" if part in ("images", "labels") else part for part in parts))


def check_yolo_names(photos: Sequence[str], root: str) -> None:
    """Raises if two photos, such as a.jpg and a.png, would get the same YOLO label file."""
    label_files = Counter(_yolo_name(photo, root).with_suffix(".txt") for photo in photos)
    for name, count in label_files.most_common(1):
        if count > 1:
            raise UserError(f"--yolo: {count} photos would share the label file {name}; rename them")


def write_yolo(detections: Path, folder: Path, root: str, classes: Sequence[str]) -> None:
    """Writes the detections as a YOLO data set, whose images/ and labels/ mirror the folders below `root`.

    A photo with a faulty answer is left out. The others are copied and not linked, since Ultralytics rewrites some
    JPEGs in place.
    """
    for photo in _photos_to_export(detections):
        try:
            photo_format = image_format(photo.path).lower()
        except UserError as error:  # as when the photo has gone since it was answered
            warn(f"--yolo: {error}, and is left out")
            continue
        name = _yolo_name(photo.path, root)
        # The labels go first. After a full disk, a photo without its whole label file would pass for an empty one.
        with replacing(folder / "labels" / name.with_suffix(".txt")) as partial:
            partial.write_text("".join(_yolo_line(photo, box, classes) for box in photo.boxes))
        _copy_for_yolo(photo.path, photo_format, folder / "images" / name)
    (folder / "classes.txt").write_text("".join(f"{name}\n" for name in classes), encoding="utf-8")
    names = json.dumps(list(classes), ensure_ascii=False)  # JSON is YAML
    config = f"train: images\nval: images\nnc: {len(classes)}\nnames: {names}\n"  # Ultralytics requires both splits
    (folder / "data.yaml").write_text(config, encoding="utf-8")


def _copy_for_yolo(photo: str, photo_format: str, copy: Path) -> None:
    """Copies a photo so that Ultralytics reads it: under another suffix, or as a PNG, where that is needed."""
    if photo_format not in YOLO_FORMATS:
        with replacing(copy.with_suffix(".png")) as partial:
            load_image(photo).save(partial, "PNG")
        return
    if copy.suffix.lower().removeprefix(".") not in YOLO_FORMATS:
        copy = copy.with_suffix(f".{photo_format}")
    with replacing(copy) as partial:
        shutil.copyfile(photo, partial)


def _yolo_line(photo: LabelledPhoto, box: dict, classes: Sequence[str]) -> str:
    """Returns a box as a line of a YOLO label file: its class's number, its centre and its size, in 0-1."""
    x1, y1, x2, y2 = photo.in_unit(box)
    return f"{classes.index(box['label'])} {(x1 + x2) / 2:.6f} {(y1 + y2) / 2:.6f} {x2 - x1:.6f} {y2 - y1:.6f}\n"


def build_page(detections: Path, title: str, note: str, queries: Sequence[str], shown: Collection[int]) -> str:
    """Returns report.html, with a card for each photo whose index in the detections is in `shown`."""
    cards = [_card(photo, queries) for place, photo in enumerate(_read_photos(detections)) if place in shown]
    return build_report(title, {"": cards}, {}, len(cards), note)


def photos_to_show(detections: Path, most: int) -> set[int]:
    """Returns the indices of at most `most` photos for the report: faulty ones first, then evenly spaced others."""
    faulty: list[int] = []
    whole: list[int] = []
    for place, photo in enumerate(_read_photos(detections)):
        (faulty if photo.faulty_lines else whole).append(place)
    room = min(len(whole), most - len(faulty))
    evenly_spaced = [whole[number * len(whole) // room] for number in range(room)]
    return {*faulty[:most], *evenly_spaced}


def _card(photo: LabelledPhoto, queries: Sequence[str]) -> Graded:
    """Returns a photo as the report takes it: as a row without a target, whose answer lists the faults and boxes."""
    question = {"role": "user", "content": [image_part(photo.path), text_part(", ".join(queries))]}
    no_target = {"role": "assistant", "content": [text_part("")]}
    row = Row(photo.path, [question, no_target])

    text_lines = [_describe_fault(line) for line in photo.faulty_lines]
    items = []
    for box in photo.boxes:
        caption = box["label"] if box["score"] is None else f"{box['label']} {box['score']:.2f}"
        corners = [min(1.0, edge) for edge in photo.in_unit(box)]
        items.append({"label": caption, "bbox": corners, "colour": queries.index(box["label"])})
        text_lines.append(f"{caption} {[round(edge) for edge in box['bbox']]}")
    causes = [line["unreadable"] for line in photo.faulty_lines if "unreadable" in line]
    reading = Reading(items, unreadable=causes[0] if causes else None)

    scores = [box["score"] for box in photo.boxes if box["score"] is not None]
    metrics = {"lowest score": min(scores)} if scores and not photo.faulty_lines else {}  # without one, it comes first
    return Graded(row, "\n".join(text_lines) or "nothing found", None, reading, metrics)


def _describe_fault(line: Line) -> str:
    """Returns a line of text for the report that names a query's faults, and quotes an unreadable answer."""
    faults = ", ".join(fault.replace("_", " ") for fault in FAULTS if fault in line)
    return f"not exported ({line['query']}: {faults}) {line.get('completion', '')}".strip()
