"""What VOC, COCO and YOLO share: photos with boxes become a question for each class in each photo, or one for all."""

import argparse
import math
import os
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import NamedTuple

from nanoground.data import phrasings
from nanoground.data.box_formats import is_fractions
from nanoground.data.examples import Example, Tally
from nanoground.data.images import image_size
from nanoground.data.paths import MOVED, common_tail, is_stale, path_parts, relative_to
from nanoground.data.splits import HELD_OUT, Splitter
from nanoground.data.targets import Box, has_area
from nanoground.errors import UserError
from nanoground.sources.class_names import wanted_classes
from nanoground.sources.frames import frame_of
from nanoground.writing import write_json

UNLABELLED = "photo that nobody labelled; --unlabelled_as_background says that such photos show nothing"
NEGATIVES = 0.5


class Annotation(NamedTuple):
    name: str
    corners: Sequence[float]  # x1, y1, x2, y2. Empty for a crowd that has only a mask
    crowd: bool = False
    difficult: bool = False


@dataclass(slots=True)
class Photo:
    id: str
    path: str
    stated_size: tuple[float, float]  # as the labels give it; (0, 0) if they do not
    where: str
    objects: list[Annotation] = field(default_factory=list)
    sought: Collection[str] | None = None  # the classes that its labeller looked for, if not all the set's
    coco_id: int | None = None
    name: str = ""  # the path by which the labels know it
    label_file: str = ""  # if it has one of its own
    split: str = ""  # the data set's own: "train", "val" or "test"
    in_pixels: bool = True  # or else its boxes are in 0-1
    labelled: bool = True  # whether anybody has said what is in it, even if that is nothing
    # Filled in by DetectionSet, in 0-1. `boxes` has each class that is present, if only as a crowd or a broken box.
    boxes: dict[str, list[Box]] = field(default_factory=dict, init=False)
    exact: list[Annotation] = field(default_factory=list, init=False)

    def example(self, task: str, row_id: str, label: str, answer: list[Box]) -> Example:
        origin: dict = {"where": self.where, "coco_id": self.coco_id, "split": self.split}
        return Example(row_id, task, [self.path], sorted(answer), label, **origin)

    def all_boxes(self) -> list[Box]:
        return [box for found in self.boxes.values() for box in found]


Reader = Callable[[Path, Path | None, Tally], tuple[list[Photo], list[str]]]  # photos, and declared classes


class DetectionSet:
    """It yields an example for each photo, to be dealt to a split. `questions` then makes that split's rows."""

    def __init__(self, reader: Reader, args: argparse.Namespace, folder: Path, tally: Tally) -> None:
        self.args, self.task, self.at_once, self.tally = args, args.source, args.ask == "all", tally
        photos, declared = reader(Path(args.input), args.images, tally)
        names = Counter(one.name for photo in photos for one in photo.objects)
        self.class_of, self.classes = wanted_classes(names, declared, args.labels, args.keep_case, self.task, tally)
        self.photos: dict[tuple[str, str], Photo] = {}  # by path and own split
        scored = {photo.split for photo in photos if photo.labelled}.intersection(HELD_OUT)
        for entries in _by_file(photos, self.task, tally):
            one = entries[0]
            one.labelled = args.unlabelled_as_background or any(entry.labelled for entry in entries)
            if not one.labelled and one.split not in scored:
                tally.skip(self.task, UNLABELLED, one.path)
                continue
            with tally.rejecting(self.task, "photo that is unreadable or does not fit its boxes", one.where):
                for photo in entries:
                    self._add_boxes(one, photo)
                self.photos[one.path, one.split] = one

    def __iter__(self) -> Iterator[Example]:
        return (photo.example(self.task, photo.id, "", photo.all_boxes()) for photo in self.photos.values())

    def _add_boxes(self, one: Photo, photo: Photo) -> None:
        """To `one`, the first entry for a file, those of `photo`, an entry for the same file."""
        task, tally, box_frame = self.task, self.tally, self.args.box_frame if photo.objects else "upright"
        frame = frame_of(photo.path, photo.stated_size, box_frame, task, photo.where, tally)
        frame = frame if photo.in_pixels else frame._replace(width=1, height=1)
        for name, corners, crowd, difficult in photo.objects:
            if (label := self.class_of.get(name)) is None:
                continue
            found, where = one.boxes.setdefault(label, []), f"{photo.where}: {label} {corners or ''}".strip()
            if corners and (exact := Annotation(label, frame.in_unit(corners), crowd, difficult)) not in one.exact:
                one.exact.append(exact)
            if crowd:
                tally.skip(task, "crowd box", where)
            elif photo.in_pixels and is_fractions(corners):
                raise UserError(f"the {label} box {corners} is in 0-1, but this format holds pixels")
            elif not has_area(bbox := frame.target(corners, task, where, tally)):
                tally.skip(task, "box of zero area", where)
            elif Box(label, bbox) in found:
                tally.skip(task, "box given twice", where)
            else:
                found.append(Box(label, bbox))

    def questions(self, examples: Iterable[Example], file: Path, splitter: Splitter) -> tuple[list[Example], dict]:
        """The rows of the split that `file` is for, and its entry in summary.json. Its labels go beside it."""
        photos: dict[str, Photo] = {}  # by id
        present: dict[int, set[str]] = {}  # in any copy of a photo
        for example in {(one.images[0], *one.answer): one for one in examples}.values():  # two splits may name a photo
            photo = self.photos[example.images[0], example.split]
            if photo.labelled or splitter.own.get(photo.split) == file.stem:  # the set's own protocol scores it
                photos[f"{photo.split}/{photo.id}" if photo.id in photos else photo.id] = photo
                present.setdefault(splitter.original_of(photo.path), set()).update(photo.boxes)
            else:
                self.tally.skip(self.task, UNLABELLED, photo.path)

        asked = {name: self._asked(photo, present[splitter.original_of(photo.path)]) for name, photo in photos.items()}
        share = NEGATIVES if self.args.negatives is None else self.args.negatives
        positives, pool = (sum(len(both[side]) for both in asked.values()) for side in (0, 1))
        chosen = set(random.Random(self.args.seed).sample(range(pool), min(pool, math.ceil(share * positives))))
        numbers, rows, empty, relative = count(), [], [], relative_to(file.parent)
        for name, photo in photos.items():
            answers, absent = asked[name]
            answers |= {query: [] for query in absent if next(numbers) in chosen}
            for query, answer in sorted(answers.items()):
                rows.append(photo.example(self.task, f"{name}/{'all' if self.at_once else query}", query, answer))
            if not answers:
                self.tally.skip(self.task, "photo with no box of a wanted class", photo.where)
                empty.append(relative(photo.path))
        entry = {"photos": len(photos), "boxes": sum(len(row.answer) for row in rows), "negatives": len(chosen)}
        _write_labels(file.with_suffix(".labels.json"), {one.path: one.exact for one in photos.values()}, self.classes)
        return rows, entry | {"empty_photos": empty} if file.stem in HELD_OUT else entry

    def _asked(self, photo: Photo, present: set[str]) -> tuple[dict[str, list[Box]], list[str]]:
        """The queries that have boxes, and those whose true answer is []. A class with no box in the set has none."""
        known = (name for name in self.class_of if photo.labelled and (photo.sought is None or name in photo.sought))
        absent = [label for label in dict.fromkeys(self.class_of[name] for name in known) if label not in present]
        answers = {label: boxes for label, boxes in photo.boxes.items() if boxes}
        if not self.at_once:
            return answers, absent
        unboxed = set(self.class_of.values()).difference(absent, answers)  # to ask for these would deny them
        query = phrasings.all_objects([label for label in self.classes if label not in unboxed])
        return ({query: photo.all_boxes()}, []) if answers else ({}, [] if unboxed else [query])


def _write_labels(file: Path, labels: dict[str, list[Annotation]], classes: Sequence[str]) -> None:
    """For a detector's scores: every photo of a split as COCO JSON, with boxes neither rounded nor clipped."""
    ids, relative = {name: number for number, name in enumerate(classes, 1)}, relative_to(file.parent)
    images: list[dict] = []
    annotations: list[dict] = []
    for number, (path, own) in enumerate(labels.items(), 1):
        width, height = image_size(path)
        images.append({"id": number, "file_name": relative(path), "width": width, "height": height})
        for name, (x1, y1, x2, y2), crowd, difficult in own:
            bbox = [round(value, 8) for value in (x1 * width, y1 * height, (x2 - x1) * width, (y2 - y1) * height)]
            place = {"id": len(annotations) + 1, "image_id": number, "category_id": ids[name], "bbox": bbox}
            annotations.append(place | {"area": bbox[2] * bbox[3], "iscrowd": int(crowd), "difficult": int(difficult)})
    categories = [{"id": number, "name": name} for name, number in ids.items()]
    write_json(file, {"info": {}, "categories": categories, "images": images, "annotations": annotations})


def photo_ids(paths: Sequence[str | Path]) -> list[str]:
    """The files' stems; with their folders, and then their suffixes, only where those are needed."""
    ids = [Path(path).stem for path in paths]
    if len(set(ids)) == len(ids):
        return ids
    home = os.path.commonpath(paths)
    relative = [os.path.relpath(path, home) for path in paths]
    ids = [os.path.splitext(path)[0] for path in relative]
    return ids if len(set(ids)) == len(ids) else relative


def is_true(flag: object) -> bool:
    return str(flag).strip().lower() in ("1", "1.0", "true")


def _by_file(photos: Sequence[Photo], task: str, tally: Tally) -> Iterator[list[Photo]]:
    """Each file's entries, by split. A missing cam2/1.jpg, for which the search found cam1/1.jpg, is left out."""
    claims: dict[str, list[Photo]] = {}
    for photo in photos:
        claims.setdefault(os.path.realpath(photo.path), []).append(photo)
    for claimants in claims.values():
        best = max(map(_fit, claimants))
        tied = not best[0] and len({path_parts(photo.name) for photo in claimants if _fit(photo) == best}) > 1
        owners = []
        for photo in claimants:
            if tied or _fit(photo) < best:
                problem = f"{photo.where}: its image seems to be missing, since {photo.path} fits another entry as well"
                tally.reject(task, "missing photo with a namesake", problem)
            else:
                owners.append(photo)
        if owners and not best[0]:
            tally.fix(task, MOVED, f"{owners[0].where}: {owners[0].name} is {owners[0].path}")
        for split in dict.fromkeys(photo.split for photo in owners):
            entries = [photo for photo in owners if photo.split == split]
            for photo in entries[1:]:
                tally.fix(task, "second set of labels for one photo; both were kept", photo.where)
            yield entries


def _fit(photo: Photo) -> tuple[int, ...]:
    """How strong an entry's claim to its file is. It starts with 0 if the entry's path is stale."""
    if photo.label_file:
        folders = os.path.dirname(photo.path), os.path.dirname(photo.label_file)
        return 1, common_tail(*folders), len(os.path.commonprefix([path_parts(folder) for folder in folders]))
    return (0, common_tail(photo.path, photo.name)) if is_stale(photo.name, photo.path) else (1,)
