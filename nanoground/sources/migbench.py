"""MIG-Bench (You Li et al., 2025): ten tasks over several images, each answered by one box in 0-1."""

import argparse
import os
from collections.abc import Iterator, Sequence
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
    """Yields, for each file of rows to write, its name, the input that it comes from, and its examples."""
    fetch_photos = not (args.skip_image_check or args.images)
    for source in args.input or [HUB_NAME]:
        file = _labels_file(source, args.download_dir, fetch_photos)
        name = data_name(file) if os.path.isfile(source) else "migbench"
        yield name, str(file), _examples(name, file, args.images, tally)


def _labels_file(source: str, download_dir: Path, fetch_photos: bool) -> Path:
    """Returns the benchmark's JSON file, given that file, a folder that holds it, or a hub name to download."""
    if is_hub_name(source):
        folder = download_dir / source.replace("/", "--")
        _download(source, folder, fetch_photos)
    elif os.path.isdir(source):
        folder = Path(source)
    else:
        return Path(source)
    json_files = files_under(folder, [".json", ".jsonl", ".json.gz"])
    candidates = [file for file in json_files if file.name.startswith("MIG_data")] or json_files
    if len(candidates) != 1:
        raise UserError(f"{folder}: found {len(candidates)} JSON files; give --input the benchmark's MIG_data.json")
    return candidates[0]


def _download(hub_name: str, folder: Path, fetch_photos: bool) -> None:
    """Fetches a hub data set into `folder`, and unpacks its archives. Without `fetch_photos`, it fetches only JSON."""
    hub = HubRepo(hub_name, folder)
    files = [hub.fetch(name) for name in hub.files() if fetch_photos or ".json" in name]
    for file in files:
        if file.suffix == ".zip":
            unpack(file, file.with_suffix(""))


def _image_names(record: dict) -> list[str]:
    images = record.get("images")
    return [str(image) for image in images] if isinstance(images, list) else [str(images)]


def _examples(name: str, file: Path, images: Path | None, tally: Tally) -> Iterator[Example]:
    """Yields an example for each record of the benchmark's JSON file. The photos lie in `images`, or beside the file.

    A record is skipped if its question is unreadable or its box has no area. The targets carry no image_id, because the
    official score does not ask which image a box is in.
    """

    def all_image_names() -> Iterator[str]:
        for _, record in read_records(file):
            yield from _image_names(record)

    photo_folder = os.path.abspath(images or file.parent)
    finder = ImageFinder([photo_folder], all_image_names, partial(tally.fix, name, MOVED))
    for index, (number, record) in enumerate(read_records(file)):
        where = f"{file}, row {number}"
        with naming(where):
            answer = _checked_answer(record)
            corners = [min(value, 1 + OVERSHOOT) for value in answer]  # a slip in the benchmark must not stop the run
            bbox = Frame(1, 1).target(corners, name, f"{where}: {answer}", tally)
        paths = [finder.find(image_name) for image_name in _image_names(record)]
        tagged_question = str(record["question"])
        try:
            question = turns.plain_text(tagged_question, len(paths))
        except turns.Unreadable as reason:
            tally.skip(name, f"question: {reason}", f"{where}: {tagged_question}")
            continue
        if not has_area(bbox):
            tally.skip(name, "box of zero area", f"{where}: {answer}")
            continue
        labels = turns.labels_in(tagged_question)
        box = Box(labels[0] if labels else "object", bbox)
        task = str(record["task"]).strip()
        yield Example(f"{name}/{index}", task, paths, [box], question=question, columns=_COLUMNS, where=where)


def _checked_answer(record: dict) -> Sequence[float]:
    """Returns the four numbers of a record's box. Raises if the record lacks a field, or a number is 2 or more."""
    for key in ("task", "images", "question", "answer"):
        if not record.get(key):
            raise UserError(f'"{key}" is missing or empty in {excerpt(record)}')
    answer = four_numbers(record["answer"])
    if max(answer) >= 2:
        raise UserError(f"the answer {answer} is in pixels or 0-1000, but MIG-Bench holds 0-1")
    return answer
