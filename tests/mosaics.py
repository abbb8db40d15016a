"""Large photos with small objects: 3x3 mosaics of a VOC set's photos, split by split, as a COCO export.

python -m tests.mosaics BCCD mosaics
"""

import random
import sys
from pathlib import Path

from defusedxml import ElementTree
from PIL import Image

from nanoground.writing import fresh_output, write_json

WIDTH, HEIGHT, LABEL = 640, 480, "WBC"


def write_split(source: Path, split: str, folder: Path) -> None:
    names, rng = (source / f"ImageSets/Main/{split}.txt").read_text().split(), random.Random(0)
    # A training photo meets other neighbours in each of four rounds. What does not fill a last mosaic is left out.
    names = [name for _ in range(4 if split == "train" else 1) for name in rng.sample(names, len(names))]
    images, boxes = [], []
    folder.mkdir()
    for number in range(len(names) // 9):
        mosaic = Image.new("RGB", (3 * WIDTH, 3 * HEIGHT))
        for place, name in enumerate(names[9 * number : 9 * number + 9]):
            left, top = place % 3 * WIDTH, place // 3 * HEIGHT
            mosaic.paste(Image.open(source / f"JPEGImages/{name}.jpg"), (left, top))
            for one in ElementTree.parse(source / f"Annotations/{name}.xml").findall(f"object[name='{LABEL}']/bndbox"):
                x1, y1, x2, y2 = (int(one.findtext(edge)) for edge in ("xmin", "ymin", "xmax", "ymax"))
                boxes.append({"image_id": number, "category_id": 1, "bbox": [left + x1, top + y1, x2 - x1, y2 - y1]})
        images.append({"id": number, "file_name": f"{split}-{number}.bmp", "width": 3 * WIDTH, "height": 3 * HEIGHT})
        mosaic.save(folder / f"{split}-{number}.bmp")  # decoding a JPEG would take longer than the tiny model's step
    labels = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": LABEL}]}
    write_json(folder / "_annotations.coco.json", labels)


if __name__ == "__main__":
    with fresh_output(sys.argv[2]) as output:
        for split in ("train", "val", "test"):
            write_split(Path(sys.argv[1]), split, output / split)
