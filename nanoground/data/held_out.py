"""Beside the held-out rows, for a detector's scores: every photo of the split with its exact labels, as COCO JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nanoground.data.images import image_size
from nanoground.data.paths import relative_to
from nanoground.files import write_json


class Annotation(NamedTuple):
    name: str
    corners: Sequence[float]  # x1, y1, x2, y2. Empty for a crowd that has only a mask
    crowd: bool = False
    difficult: bool = False


def write_labels(file: Path, labels: dict[str, list[Annotation]], classes: Sequence[str]) -> None:
    """`labels` are by the photo's path, in 0-1 of the upright photo, and neither rounded nor clipped."""
    ids, relative = {name: number for number, name in enumerate(classes, 1)}, relative_to(file.parent)
    images: list[dict] = []
    annotations: list[dict] = []
    for number, (path, own) in enumerate(labels.items(), 1):
        width, height = image_size(path)
        images.append({"id": number, "file_name": relative(path), "width": width, "height": height})
        for name, (x1, y1, x2, y2), crowd, difficult in own:
            bbox = [round(value, 8) for value in (x1 * width, y1 * height, (x2 - x1) * width, (y2 - y1) * height)]
            place = {"image_id": number, "category_id": ids[name], "bbox": bbox, "area": bbox[2] * bbox[3]}
            annotations.append(
                {"id": len(annotations) + 1, **place, "iscrowd": int(crowd), "difficult": int(difficult)}
            )
    categories = [{"id": number, "name": name} for name, number in ids.items()]
    write_json(file, {"info": {}, "categories": categories, "images": images, "annotations": annotations})
