"""From detections.jsonl to the files that other tools read, and to the report."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from nanoground.data.wording import SLOT, Wording
from nanoground.errors import UserError, warn
from nanoground.evaluation.answers import Reading
from nanoground.evaluation.detector import Line
from nanoground.evaluation.report import build_report
from nanoground.evaluation.scores import Graded
from nanoground.writing import replacing

CUT = "the answer did not end, so boxes may be missing"


def common_folder(places: Sequence[str | Path]) -> str:
    """What the exports' file names are relative to."""
    paths = map(os.path.abspath, places)
    return os.path.commonpath([path if os.path.isdir(path) else os.path.dirname(path) for path in paths])


def _photos(detections: Path) -> Iterator[Line]:
    """Each photo's lines as one, with all its boxes."""
    with open(detections, encoding="utf-8") as file:
        for _, group in groupby(map(json.loads, file), key=lambda line: line["image"]):
            lines = list(group)
            faulty = [line for line in lines if "truncated" in line or "unreadable" in line]
            yield lines[0] | {"boxes": [box for line in lines for box in line["boxes"]], "faulty": faulty}


def _labelled(detections: Path) -> Iterator[Line]:
    """Less those whose cut or unreadable answers left no box: every tool would take them for empty photos."""
    return (photo for photo in _photos(detections) if photo["boxes"] or not photo["faulty"])


def _in_unit(box: dict, photo: Line) -> list[float]:
    return [value / photo[side] for value, side in zip(box["bbox"], ("width", "height") * 2)]


def write_coco(detections: Path, path: Path, root: str, classes: Sequence[str]) -> None:
    """A COCO data set, whose annotations also have a score."""
    ids = {name: number for number, name in enumerate(classes, 1)}
    categories = [{"id": number, "name": name, "supercategory": ""} for name, number in ids.items()]
    images: list[dict] = []
    annotations: list[dict] = []
    for image, photo in enumerate(_labelled(detections), 1):
        name = Path(os.path.relpath(photo["image"], root)).as_posix()
        images.append({"id": image, "file_name": name, "width": photo["width"], "height": photo["height"]})
        for box in photo["boxes"]:
            x1, y1, x2, y2 = box["bbox"]
            width, height = round(x2 - x1, 4), round(y2 - y1, 4)
            one = {"id": len(annotations) + 1, "image_id": image, "category_id": ids[box["label"]], "iscrowd": 0}
            place = {"bbox": [x1, y1, width, height], "area": round(width * height, 4), "segmentation": []}
            annotations.append(one | place | {"score": box["score"]})
    about = {"info": {"description": "model-labelled with nanoground"}, "licenses": []}
    with replacing(path) as partial, open(partial, "w", encoding="utf-8") as file:
        json.dump(about | {"categories": categories, "images": images, "annotations": annotations}, file)


def _yolo_name(photo: str, root: str) -> Path:
    """YOLO finds a label by turning the last folder called images into labels, so there may be only one of either."""
    parts = Path(os.path.relpath(photo, root)).parts
    return Path(*(f"{part}_" if part in ("images", "labels") else part for part in parts))


def check_yolo_names(photos: Sequence[str], root: str) -> None:
    for name, count in Counter(str(_yolo_name(photo, root).with_suffix(".txt")) for photo in photos).most_common(1):
        if count > 1:
            raise UserError(f"--yolo: {count} photos would share the label file {name}; rename them")


def write_yolo(detections: Path, folder: Path, root: str, classes: Sequence[str]) -> None:
    """images/ and labels/ mirror the photos' folders. No links: Ultralytics rewrites some JPEGs in place."""
    for photo in _labelled(detections):
        if not os.path.exists(photo["image"]):
            warn(f"--yolo: {photo['image']} has gone, and is left out")
            continue
        lines = []
        for box in photo["boxes"]:
            x1, y1, x2, y2 = _in_unit(box, photo)
            numbers = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
            lines.append(f"{classes.index(box['label'])} " + " ".join(f"{value:.6f}" for value in numbers) + "\n")
        name = _yolo_name(photo["image"], root)
        # The label first: after a full disk, a photo without its whole label file would pass for an empty one.
        with replacing(folder / "labels" / name.with_suffix(".txt")) as partial:
            partial.write_text("".join(lines))
        with replacing(folder / "images" / name) as partial:
            shutil.copyfile(photo["image"], partial)
    (folder / "classes.txt").write_text("".join(f"{name}\n" for name in classes), encoding="utf-8")
    names = json.dumps(list(classes), ensure_ascii=False)  # JSON is YAML
    config = f"train: images\nval: images\nnc: {len(classes)}\nnames: {names}\n"  # Ultralytics requires both splits
    (folder / "data.yaml").write_text(config, encoding="utf-8")


def build_page(detections: Path, title: str, note: str, queries: Sequence[str], shown: range) -> str:
    """report.html, with a card for each of the photos whose numbers are in `shown`."""
    graded = []
    for photo in (photo for number, photo in enumerate(_photos(detections)) if number in shown):
        row = Wording(False, question=SLOT).row(photo["image"], [photo["image"]], ", ".join(queries), answer="")
        items: list[dict] = []
        text = [f"{line['query']}: {line.get('completion', CUT)}" for line in photo["faulty"]]
        for box in photo["boxes"]:
            label = f"{box['label']} {box['score']:.2f}"
            items.append({"label": label, "bbox": [min(1.0, value) for value in _in_unit(box, photo)]})
            text.append(f"{label} {[round(value) for value in box['bbox']]}")
        cause = next((line["unreadable"] for line in photo["faulty"] if "unreadable" in line), None)
        metrics = {"lowest score": min(box["score"] for box in photo["boxes"])} if items else {}
        graded.append(Graded(row, "\n".join(text) or "nothing found", None, Reading(items, cause), metrics))
    return build_report(title, {"": graded}, {}, len(graded), note)
