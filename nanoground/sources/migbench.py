"""MIG-Bench (You Li et al., 2025): ten tasks over several images, each answered by one box in 0-1."""

import argparse
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from nanoground.data.examples import Example, Tally, naming
from nanoground.data.paths import MOVED, ImageFinder
from nanoground.data.targets import OVERSHOOT, Box, four_numbers, has_area
from nanoground.errors import UserError
from nanoground.reading import data_name, excerpt, read_records
from nanoground.sources import turns
from nanoground.sources.archives import unpack
from nanoground.sources.download import HubRepo, is_hub_name
from nanoground.sources.frames import Frame
from nanoground.sources.photo_index import files_under

HUB_NAME = "Michael4933/MIG-Bench"
_COLUMNS = {"benchmark": "migbench"}


def read(args: argparse.Namespace, tally: Tally) -> Iterator[tuple[str, str, Iterator[Example]]]:
    """Each file to write: its name, where it comes from, and its examples."""
    for source in args.input or [HUB_NAME]:
        file = _labels_file(source, args.download_dir, fetch_photos=not (args.skip_image_check or args.images))
        name = data_name(file) if os.path.isfile(source) else "migbench"
        yield name, str(file), _examples(name, file, args.images, tally)


def _labels_file(source: str, download_dir: Path, fetch_photos: bool) -> Path:
    """The benchmark's JSON file. A hub name is downloaded first, and its archives are unpacked."""
    folder = Path(source)
    if is_hub_name(source):
        hub = HubRepo(source, folder := download_dir / source.replace("/", "--"))
        for file in [hub.fetch(name) for name in hub.files() if fetch_photos or ".json" in name]:
            if file.suffix == ".zip":
                unpack(file, file.with_suffix(""))
    elif not folder.is_dir():
        return folder
    files = files_under(folder, [".json", ".jsonl", ".json.gz"])
    files = [file for file in files if file.name.startswith("MIG_data")] or files
    if len(files) != 1:
        raise UserError(f"{folder}: found {len(files)} JSON files; give --input the benchmark's MIG_data.json")
    return files[0]


def _image_names(record: dict) -> list[str]:
    images = record.get("images")
    return [str(image) for image in (images if isinstance(images, list) else [images])]


def _examples(name: str, file: Path, images: Path | None, tally: Tally) -> Iterator[Example]:
    """The targets carry no image_id, because the official score does not ask which image a box is in."""

    def all_names() -> Iterator[str]:
        return (image for _, record in read_records(file) for image in _image_names(record))

    finder = ImageFinder([os.path.abspath(images or file.parent)], all_names, partial(tally.fix, name, MOVED))
    for index, (number, record) in enumerate(read_records(file)):
        with naming(where := f"{file}, row {number}"):
            if missing := [key for key in ("task", "images", "question", "answer") if not record.get(key)]:
                raise UserError(f'"{missing[0]}" is missing or empty in {excerpt(record)}')
            if max(answer := four_numbers(record["answer"])) >= 2:
                raise UserError(f"the answer {answer} is in pixels or 0-1000, but MIG-Bench holds 0-1")
            corners = [min(value, 1 + OVERSHOOT) for value in answer]  # a benchmark's own slip must not stop it
            bbox = Frame(1, 1).target(corners, name, f"{where}: {answer}", tally)
        paths, text = list(map(finder.find, _image_names(record))), str(record["question"])
        try:
            question = turns.plain_text(text, len(paths))
        except turns.Unreadable as reason:
            tally.skip(name, f"question: {reason}", f"{where}: {text}")
            continue
        if not has_area(bbox):
            tally.skip(name, "box of zero area", f"{where}: {answer}")
            continue
        task, boxes = str(record["task"]).strip(), [Box((turns.labels_in(text) or ["object"])[0], bbox)]
        yield Example(f"{name}/{index}", task, paths, boxes, question=question, columns=_COLUMNS, where=where)
