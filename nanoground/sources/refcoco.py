"""RefCOCO, RefCOCO+ and RefCOCOg, in three schemas: jxu124's, lmms-lab's and flat JSON."""

import argparse
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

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


class Split(NamedTuple):
    """One evaluation split of the benchmark."""

    name: str  # of the file of rows to write
    place: str  # where it comes from, for messages
    table: tables.Table


@dataclass
class Referent:
    """One object in one photo, with the expressions that a record gives for it."""

    file_name: str  # of the photo
    corners: list[float]  # x1, y1, x2, y2 in pixels
    size: tuple[float, float]  # of the photo, as the record states it; (0, 0) if it does not
    expressions: list
    embedded_photo: bytes | None = None


class CocoPhotos:
    """The photos of COCO train2014: in --images, in a train2014 folder near the input, or else in --download_dir."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.download_dir = args.download_dir
        self.url = args.coco_url
        self.are_needed = not args.skip_image_check
        folder = args.images or _train2014_near(args.input or []) or self.download_dir / "train2014"
        self.folder = Path(os.path.abspath(folder))
        self.index: PhotoIndex | None = None  # made when first needed, since some tables embed their photos

    def prepare(self) -> None:
        """Lists the folder's photos, unless that is done. If it has none and they are needed, downloads them."""
        if self.index is not None:
            return
        if self.folder.is_dir():
            self.index = PhotoIndex(self.folder)
        has_photos = self.index is not None and self.index.by_stem
        if self.are_needed and not has_photos:
            self._download()
            self.index = PhotoIndex(self.folder)

    def _download(self) -> None:
        print(f"{self.folder} holds no photos: fetching COCO train2014 (13 GB) from {self.url}", file=sys.stderr)
        archive = download(self.url, self.download_dir / "train2014.zip")
        with suppress(OSError):
            self.folder.rmdir()  # this removes only an empty folder, to make way for the unpacked one
        in_place = self.folder.name == "train2014" and not self.folder.exists()
        unpack(archive, self.folder if in_place else self.folder / "train2014")

    def find(self, file_name: str) -> str:
        """Returns the path of the photo with this name, or with the name that COCO 2017 gives the same photo.

        Under --skip_image_check a missing photo is no error, and gets the path where it would lie.
        """
        number = coco_id(file_name)
        names = [file_name] if number is None else [file_name, f"{number:012d}.jpg"]
        if self.index is not None:
            try:
                return self.index.find(names, near=self.folder)
            except UserError:
                if self.are_needed:
                    raise
        return str(self.folder / file_name)


def _train2014_near(sources: list[str]) -> Path | None:
    """Returns a folder named train2014 that lies in one of these paths, or up to two levels above one."""
    for source in filter(os.path.exists, sources):
        path = Path(source).resolve()
        for folder in (path, *path.parents[:2]):
            if (folder / "train2014").is_dir():
                return folder / "train2014"
    return None


def read(args: argparse.Namespace, tally: Tally) -> Iterator[tuple[str, str, Iterator[Example]]]:
    """Yields, for each file of rows to write, its name, the input that it comes from, and its examples."""
    photos = CocoPhotos(args)
    for source in args.input or HUB_NAMES:
        for split in _splits(source):
            yield split.name, split.place, _examples(split, photos, args, tally)


def _splits(source: str) -> Iterator[Split]:
    """Yields the evaluation splits of a file, of a folder of JSON or parquet files, or of a hub data set."""
    path = Path(source)
    if path.is_file():
        yield Split(data_name(path), source, tables.open_splits(source)["train"])
    elif path.is_dir() and not files_under(path, [".parquet", ".arrow"]):
        json_files = files_under(path, [".json", ".jsonl", ".json.gz", ".jsonl.gz"])
        if not json_files:
            raise UserError(f"{source} holds no JSON or parquet file")
        for file in json_files:
            yield Split(data_name(file), str(file), file)
    else:
        yield from _splits_of_data_set(source)


def _splits_of_data_set(source: str) -> Iterator[Split]:
    """Yields the splits of a hub data set or of a local copy, under names such as refcoco+_testA.

    The split "train" is left out, unless it is the only one.
    """
    # Left to itself, `datasets` can miss a folder's testA and testB, which are not among its usual names.
    parquet_files = files_under(Path(source), [".parquet"])
    tables_by_split = tables.splits_by_file_name(parquet_files) if parquet_files else tables.open_splits(source)
    usual_names = {"validation": "val"}
    if "testB" in tables_by_split and "testA" not in tables_by_split:
        usual_names["test"] = "testA"
    family = Path(os.path.abspath(source)).name.lower().replace("plus", "+")
    for split, table in tables_by_split.items():
        if split == "train" and len(tables_by_split) > 1:
            continue
        name = usual_names.get(split, split)
        if not name.lower().startswith("refcoco"):
            name = f"{family}_{name}"
        yield Split(name, f"{source} ({split})", table)


def _examples(split: Split, photos: CocoPhotos, args: argparse.Namespace, tally: Tally) -> Iterator[Example]:
    """Yields an example for each expression of a split, in the source's order. Embedded photos go into --output.

    It skips empty expressions, boxes with no area, and with --first_expression an object's later expressions.
    """
    name = split.name
    seen_objects: set[tuple] = set()
    expression_count = 0  # it includes the skipped ones, so that a row's id does not depend on the flags
    for number, record in tables.records(split.table):
        where = f"{split.place}, row {number}"
        if "question_id" in record and expression_count == 0 and name.endswith("val"):
            warn(
                f"{split.place}: lmms-lab's val splits hold more rows than the standard ones, so scores do not compare"
            )
        if "image" not in record or isinstance(record["image"], str):
            photos.prepare()
        with naming(where):
            referent = _referent(record, raw=args.expressions == "raw")
            if referent.embedded_photo:
                stem = Path(referent.file_name).stem or None
                path = tables.save_image(referent.embedded_photo, args.output / "images", stem)
            else:
                path = photos.find(referent.file_name)
            width, height = referent.size if min(referent.size) > 0 else image_size(path)
            bbox = Frame(width, height).target(referent.corners, name, where, tally)

        for expression in referent.expressions:
            row_id = f"{name}/{expression_count}"
            expression_count += 1
            label = "" if expression is None else " ".join(str(expression).split())
            if not label:
                tally.skip(name, "empty expression", where)
            elif not has_area(bbox):
                tally.skip(name, "box of zero area", where)
            elif args.first_expression and (path, bbox) in seen_objects:
                tally.skip(name, "later expression of an object (--first_expression)", where)
            else:
                seen_objects.add((path, bbox))
                yield Example(row_id, name, [path], [Box(label, bbox)], label, where=where)


def _referent(record: dict, raw: bool) -> Referent:
    """Reads a record in any of the three schemas. With `raw`, the expressions are as their authors typed them."""
    if "bbox" not in record:
        raise UserError(f'there is no "bbox" column, only {excerpt(list(record))}')
    bbox = four_numbers(record["bbox"])
    if "raw_image_info" in record and "sentences" in record:
        return _jxu124_referent(record, list(bbox), raw)  # the only schema whose bbox holds corners
    if raw:
        raise UserError("--expressions raw needs jxu124's schema; this one holds each expression in one form only")

    x, y, width, height = bbox
    corners = [x, y, x + width, y + height]
    size = stated_size(record.get("width"), record.get("height"))
    if "answer" in record and isinstance(record.get("image"), dict):  # lmms-lab's schema
        file_name = _file_name(record.get("file_name") or "")
        return Referent(file_name, corners, size, _as_list(record["answer"]), record["image"].get("bytes"))
    if "img_id" in record and "sents" in record:  # flat JSON
        return Referent(_file_name(record["img_id"]), corners, size, _as_list(record["sents"]))
    raise UserError(
        f"the columns {excerpt(list(record))} are none of the RefCOCO schemas: img_id, sents, bbox, width, height; "
        "or sentences, bbox, raw_image_info; or image, answer, bbox"
    )


def _jxu124_referent(record: dict, corners: list[float], raw: bool) -> Referent:
    """Reads a record in jxu124's schema, which has each expression both as typed ("raw") and normalised ("sent")."""
    image_info = record["raw_image_info"]
    if isinstance(image_info, str):
        image_info = parse_json(image_info, "raw_image_info")
    sentences = record["sentences"]
    if not isinstance(image_info, dict) or "file_name" not in image_info or not isinstance(sentences, list | dict):
        raise UserError("raw_image_info must give the file_name, and sentences must be a list")
    if isinstance(sentences, dict):  # `datasets` may turn a list of records into a record of lists
        sentences = [dict(zip(sentences, values)) for values in zip(*sentences.values())]

    expressions = []
    for sentence in sentences:
        if raw:
            if not isinstance(sentence, dict) or "raw" not in sentence:
                raise UserError('--expressions raw needs a "raw" in each of the sentences')
            expressions.append(sentence["raw"])
        elif isinstance(sentence, dict):
            expressions.append(sentence.get("sent") or sentence.get("raw"))
        else:
            expressions.append(sentence)
    size = stated_size(image_info.get("width"), image_info.get("height"))
    return Referent(_file_name(image_info["file_name"]), corners, size, expressions)


def _as_list(expressions: Any) -> list:
    """Returns a cell's expressions as a list. An empty cell gives [None], so that it is counted as skipped."""
    if not expressions:
        return [None]
    return expressions if isinstance(expressions, list) else [expressions]


def _file_name(image_id: Any) -> str:
    """Returns a photo's file name: COCO_train2014_000000000309.jpg for COCO_train2014_000000000309_12.

    The suffix _12 numbers the object in the photo. A folder before the name is left out.
    """
    name = str(image_id).strip().replace("\\", "/").rpartition("/")[2]
    if coco_name := re.fullmatch(r"(.*\d{12})(?:_\d+)?(?:\.jpg)?", name, re.IGNORECASE):
        return f"{coco_name[1]}.jpg"
    if "." in name or not name:
        return name
    return re.sub(r"_\d+$", "", name) + ".jpg"
