"""Small data sets, written on the spot, for the tests of the converters."""

import json
import random

from PIL import Image, ImageDraw

import prepare_data
from nanoground.data.rows import read_rows

SPLITS = ("sft", "grpo", "test")


def photo(path, seed=0, size=(100, 50), **options):
    """A photo unlike that of any other seed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.frombytes("RGB", (4, 2), random.Random(seed).randbytes(24)).resize(size).save(path, **options)
    return path


def detailed(path, seed=0):
    """Likewise, with as much detail as a perceptual hash finds in a real one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.frombytes("RGB", (16, 12), random.Random(seed).randbytes(576)).resize((240, 180)).save(path)
    return path


def camera_view(path, camera, seed, **options):
    """What a fixed camera sees, with a small object whose place and colour follow from the seed."""
    rng = random.Random(f"{camera}/{seed}")
    image = Image.frombytes("RGB", (16, 12), random.Random(camera).randbytes(576)).resize((320, 240))
    x, y = rng.randrange(310), rng.randrange(230)
    image.paste("white" if image.convert("L").getpixel((x, y)) < 128 else "black", (x, y, x + 10, y + 10))
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def form(path, entry, **options):
    """A printed form, with this entry in its first field."""
    image = Image.new("RGB", (400, 300), "white")
    pen = ImageDraw.Draw(image)
    for line in range(7):
        pen.text((20, 25 + 36 * line), f"Field {line} of the form", "black", font_size=16)
        pen.rectangle((180, 20 + 36 * line, 380, 48 + 36 * line), outline="black")
    pen.text((190, 25), str(entry), "black", font_size=16)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def frames(paths, scene):
    """A video that pans over a scene, one frame for each path."""
    image = Image.frombytes("RGB", (16, 12), random.Random(scene).randbytes(576)).resize((240, 180))
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        image.crop((3 * number, 0, 3 * number + 180, 180)).save(path)
    return paths


def voc_xml(filename, objects, size=(100, 50)):
    boxes = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for name, (x1, y1, x2, y2) in objects
    )
    return (
        f"<annotation>\n<filename>{filename}</filename>\n"
        f"<size><width>{size[0]}</width><height>{size[1]}</height></size>\n{boxes}</annotation>\n"
    )


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content if isinstance(content, str | bytes) else json.dumps(content)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def prepare(output, source, *flags, check_images=True):
    """Run prepare_data.py, and return the rows of each split and the summary."""
    prepare_data.main(["--source", source, "--output", str(output), *map(str, flags)])
    summary = json.loads((output / "summary.json").read_text())
    return {
        split: list(read_rows(output / f"{split}.parquet", check_images)) if entry["rows"] else []
        for split, entry in summary["splits"].items()
    }, summary


def by_id(splits):
    return {row.id: row for rows in splits.values() for row in rows}


def boxes(row):
    return [item["bbox"] for item in json.loads(row.solution)]


def question(row):
    return next(part["text"] for part in row.messages[-2]["content"] if part["type"] == "text")


def counts(summary, kind="skipped"):
    return {reason: entry["count"] for reasons in summary[kind].values() for reason, entry in reasons.items()}


def go_offline(monkeypatch, cache):
    """Keep `datasets` from the network, and its cache out of the home folder."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
