"""RefCOCO, RefCOCO+ and RefCOCOg, in three schemas: jxu124's, lmms-lab's and flat JSON."""

import argparse
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanoground.data.examples import Example, Tally, naming
from nanoground.data.fingerprints import coco_id
from nanoground.data.images import image_size
from nanoground.data.targets import Box, four_numbers, has_area
from nanoground.errors import UserError, warn
from nanoground.reading import data_name, excerpt, parse_json
from nanoground.sources import tables
from nanoground.sources.archives import unpack
from nanoground.sources.download import download
from nanoground.sources.frames import Frame, stated_size
from nanoground.sources.photo_index import PhotoIndex, files_under

HUB_NAMES = ["jxu124/refcoco", "jxu124/refcocoplus", "jxu124/refcocog"]
COCO_URL = "http://images.cocodataset.org/zips/train2014.zip"
EXPRESSIONS = ("normalised", "raw")


@dataclass
class Referent:
    """One object in one photo, with the expressions that a record gives for it."""

    photo: str  # the file's name
    corners: list[float]  # xyxy pixels
    size: tuple[float, float]
    expressions: list
    embedded: bytes | None = None


class Photos:
    """COCO train2014: in `images`, beside the input, or else downloaded when the first photo is asked for."""

    def __init__(self, args: argparse.Namespace) -> None:
        near = [Path(source).resolve() for source in args.input or () if os.path.exists(source)]
        nearby = [folder / "train2014" for path in near for folder in (path, *path.parents[:2])]
        self.download_dir, self.url, self.check = args.download_dir, args.coco_url, not args.skip_image_check
        found = args.images or next(filter(Path.is_dir, nearby), self.download_dir / "train2014")
        self.folder = Path(os.path.abspath(found))
        self.index: PhotoIndex | None = None

    def prepare(self) -> None:
        if self.index is not None:
            return
        self.index = PhotoIndex(self.folder) if self.folder.is_dir() else None
        if self.check and not (self.index and self.index.by_stem):
            print(f"{self.folder} holds no photos: fetching COCO train2014 (13 GB) from {self.url}", file=sys.stderr)
            archive = download(self.url, self.download_dir / "train2014.zip")
            with suppress(OSError):
                self.folder.rmdir()  # only an empty one goes, to make way for the unpacked one
            in_place = self.folder.name == "train2014" and not self.folder.exists()
            unpack(archive, self.folder if in_place else self.folder / "train2014")
            self.index = PhotoIndex(self.folder)

    def find(self, name: str) -> str:
        number = coco_id(name)
        try:
            if self.index:
                return self.index.find([name] if number is None else [name, f"{number:012d}.jpg"], near=self.folder)
        except UserError:
            if self.check:
                raise
        return str(self.folder / name)


def read(args: argparse.Namespace, tally: Tally) -> Iterator[tuple[str, str, Iterator[Example]]]:
    """Each file to write: its name, where it comes from, and its examples."""
    photos = Photos(args)
    for source in args.input or HUB_NAMES:
        for name, place, table in _splits(source):
            yield name, place, _examples(name, place, table, photos, args, tally)


def _splits(source: str) -> Iterator[tuple[str, str, tables.Table]]:
    """Each evaluation split of a source: its name, its place for messages, and its table."""
    path = Path(source)
    if path.is_dir() and not files_under(path, [".parquet", ".arrow"]):
        if not (files := files_under(path, [".json", ".jsonl", ".json.gz", ".jsonl.gz"])):
            raise UserError(f"{source} holds no JSON or parquet file")
        yield from ((data_name(file), str(file), file) for file in files)
        return
    if path.is_file():
        yield data_name(path), source, tables.open_splits(source)["train"]
        return
    # Left to itself, `datasets` can miss a folder's testA and testB, which are not among its usual names.
    files = files_under(path, [".parquet"])
    splits = tables.splits_by_file_name(files) if files else tables.open_splits(source)
    family = Path(os.path.abspath(source)).name.lower().replace("plus", "+")
    for split, table in splits.items():
        if split != "train" or len(splits) == 1:
            is_test_a = split == "test" and "testB" in splits and "testA" not in splits
            name = "testA" if is_test_a else {"validation": "val"}.get(split, split)
            yield name if name.lower().startswith("refcoco") else f"{family}_{name}", f"{source} ({split})", table


def _examples(
    name: str, place: str, table: tables.Table, photos: Photos, args: argparse.Namespace, tally: Tally
) -> Iterator[Example]:
    """A row for each expression, in the source's order. Embedded photos are saved with the rows."""
    seen: set[tuple] = set()
    position = 0
    for number, record in tables.records(table):
        where = f"{place}, row {number}"
        if "question_id" in record and not position and name.endswith("val"):
            warn(f"{place}: lmms-lab's val splits hold more rows than the standard ones, so scores do not compare")
        if "image" not in record or isinstance(record["image"], str):
            photos.prepare()
        with naming(where):
            referent = _referent(record, raw=args.expressions == "raw")
            if referent.embedded:
                path = tables.save_image(referent.embedded, args.output / "images", Path(referent.photo).stem or None)
            else:
                path = photos.find(referent.photo)
            frame = Frame(*(referent.size if min(referent.size) > 0 else image_size(path)))
            bbox = frame.target(referent.corners, name, where, tally)
        for expression in referent.expressions:
            position += 1
            label = " ".join(str("" if expression is None else expression).split())
            if not label or not has_area(bbox):
                tally.skip(name, "box of zero area" if label else "empty expression", where)
            elif args.first_expression and (path, bbox) in seen:
                tally.skip(name, "later expression of an object (--first_expression)", where)
            else:
                seen.add((path, bbox))
                yield Example(f"{name}/{position - 1}", name, [path], [Box(label, bbox)], label, where=where)


def _referent(record: dict, raw: bool) -> Referent:
    if "bbox" not in record:
        raise UserError(f'there is no "bbox" column, only {excerpt(list(record))}')
    x, y, third, fourth = four_numbers(record["bbox"])
    if "raw_image_info" in record and "sentences" in record:  # jxu124: the only one whose bbox is xyxy
        info, sentences = record["raw_image_info"], record["sentences"]
        info = parse_json(info, "raw_image_info") if isinstance(info, str) else info
        if not isinstance(info, dict) or "file_name" not in info or not isinstance(sentences, list | dict):
            raise UserError("raw_image_info must give the file_name, and sentences must be a list")
        if isinstance(sentences, dict):  # `datasets` may turn a list of records into a record of lists
            sentences = [dict(zip(sentences, values)) for values in zip(*sentences.values())]
        if raw and not all(isinstance(s, dict) and "raw" in s for s in sentences):
            raise UserError('--expressions raw needs a "raw" in each of the sentences')
        texts = [(s["raw"] if raw else s.get("sent") or s.get("raw")) if isinstance(s, dict) else s for s in sentences]
        size = stated_size(info.get("width"), info.get("height"))
        return Referent(_photo(info["file_name"]), [x, y, third, fourth], size, texts)

    if raw:
        raise UserError("--expressions raw needs jxu124's schema; this one holds each expression in one form only")
    corners, size = [x, y, x + third, y + fourth], stated_size(record.get("width"), record.get("height"))
    if "answer" in record and isinstance(record.get("image"), dict):  # lmms-lab
        photo = _photo(record.get("file_name") or "")
        return Referent(photo, corners, size, _listed(record["answer"]), record["image"].get("bytes"))
    if "img_id" in record and "sents" in record:
        return Referent(_photo(record["img_id"]), corners, size, _listed(record["sents"]))
    raise UserError(
        f"the columns {excerpt(list(record))} are none of the RefCOCO schemas: img_id, sents, bbox, width, height; "
        "or sentences, bbox, raw_image_info; or image, answer, bbox"
    )


def _listed(value: Any) -> list:
    return value if isinstance(value, list) and value else [value or None]


def _photo(name: Any) -> str:
    """COCO_train2014_000000000309.jpg for COCO_train2014_000000000309_12, whose suffix numbers the object."""
    name = str(name).strip().replace("\\", "/").rpartition("/")[2]
    match = re.fullmatch(r"(.*\d{12})(?:_\d+)?(?:\.jpg)?", name, re.IGNORECASE)
    return f"{match[1]}.jpg" if match else name if "." in name or not name else re.sub(r"_\d+$", "", name) + ".jpg"
