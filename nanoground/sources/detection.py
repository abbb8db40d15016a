"""Turns the labelled photos of a VOC, COCO or YOLO set into questions: one for each class, or one for all classes."""

import argparse
import math
import os
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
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
NEGATIVES = 0.5  # By default, each question with boxes brings this many about an absent class.


class Annotation(NamedTuple):
    """One labelled object in a photo."""

    name: str
    corners: Sequence[float]  # x1, y1, x2, y2; empty for a crowd that has only a mask
    crowd: bool = False
    difficult: bool = False


@dataclass(slots=True)
class Photo:
    """A photo with its objects, as one entry of a data set's labels gives it. Two entries may name the same file."""

    id: str
    path: str
    stated_size: tuple[float, float]  # as the labels give it, or (0, 0) if they do not
    where: str  # the entry's place in the labels, for messages
    objects: list[Annotation] = field(default_factory=list)
    sought: Collection[str] | None = None  # the classes that its labeller looked for, or None for all of the set's
    coco_id: int | None = None
    name: str = ""  # the path by which the labels know it
    label_file: str = ""  # the photo's own label file, in formats that have one for each photo
    split: str = ""  # the data set's own split: "train", "val" or "test"
    in_pixels: bool = True  # False if its boxes are in 0-1
    labelled: bool = True  # whether anybody has said what is in it, even if that is nothing

    # DetectionSet fills in these two, in 0-1. `boxes` holds the rows' targets, by class. A class that is present only
    # as a crowd or a box with no area has an empty list. `exact` holds all objects, neither rounded nor clipped.
    boxes: dict[str, list[Box]] = field(default_factory=dict, init=False)
    exact: list[Annotation] = field(default_factory=list, init=False)

    def example(self, task: str, row_id: str, label: str, answer: list[Box]) -> Example:
        """Returns an example that asks for `label` in this photo, and is answered by these boxes, sorted."""
        return Example(
            row_id, task, [self.path], sorted(answer), label, where=self.where, coco_id=self.coco_id, split=self.split
        )

    def all_boxes(self) -> list[Box]:
        return [box for class_boxes in self.boxes.values() for box in class_boxes]


# A format's reader takes --input, --images and the tally. It returns the photos, and the classes that the set declares.
Reader = Callable[[Path, Path | None, Tally], tuple[list[Photo], list[str]]]


class _Queries(NamedTuple):
    """What can be asked about one photo."""

    positives: dict[str, list[Box]]  # each query that has boxes, with those boxes
    negatives: list[str]  # the queries whose true answer is []


class DetectionSet:
    """A detection data set, read whole, that makes its rows in two steps.

    Iterating over it gives one example for each photo, by which the photos are assigned to splits. `questions` then
    makes the rows of one split.
    """

    def __init__(self, reader: Reader, args: argparse.Namespace, folder: Path, tally: Tally) -> None:
        self.args = args
        self.task = args.source
        self.asks_for_all = args.ask == "all"
        self.tally = tally
        entries, declared = reader(Path(args.input), args.images, tally)
        names = Counter(annotation.name for entry in entries for annotation in entry.objects)
        self.class_of, self.classes = wanted_classes(names, declared, args.labels, args.keep_case, self.task, tally)

        # A held-out split that has labels is scored on all of its photos, so its unlabelled ones stay for now.
        scored_splits = {entry.split for entry in entries if entry.labelled}.intersection(HELD_OUT)
        self.photos: dict[tuple[str, str], Photo] = {}  # by path and the data set's own split
        for file_entries in _group_by_file(entries, self.task, tally):
            photo = file_entries[0]
            photo.labelled = args.unlabelled_as_background or any(entry.labelled for entry in file_entries)
            if not photo.labelled and photo.split not in scored_splits:
                tally.skip(self.task, UNLABELLED, photo.path)
                continue
            with tally.rejecting(self.task, "photo that is unreadable or does not fit its boxes", photo.where):
                for entry in file_entries:
                    self._add_boxes(photo, entry)
                self.photos[photo.path, photo.split] = photo

    def __iter__(self) -> Iterator[Example]:
        return (photo.example(self.task, photo.id, "", photo.all_boxes()) for photo in self.photos.values())

    def _add_boxes(self, photo: Photo, entry: Photo) -> None:
        """Converts the objects of `entry` to 0-1, and adds them to `photo`, the first entry for the same file.

        Only the wanted classes are added. Crowds and boxes with no area go into `photo.exact`, but not `photo.boxes`.
        """
        box_frame = self.args.box_frame if entry.objects else "upright"  # Without boxes, a wrong size does no harm.
        frame = frame_of(entry.path, entry.stated_size, box_frame, self.task, entry.where, self.tally)
        if not entry.in_pixels:
            frame = frame._replace(width=1, height=1)

        for name, corners, crowd, difficult in entry.objects:
            label = self.class_of.get(name)
            if label is None:  # --labels leaves this class out.
                continue
            class_boxes = photo.boxes.setdefault(label, [])
            where = f"{entry.where}: {label} {corners or ''}".strip()
            if corners:
                exact = Annotation(label, frame.in_unit(corners), crowd, difficult)
                if exact not in photo.exact:
                    photo.exact.append(exact)
            if crowd:
                self.tally.skip(self.task, "crowd box", where)
                continue
            if entry.in_pixels and is_fractions(corners):
                raise UserError(f"the {label} box {corners} is in 0-1, but this format holds pixels")

            box = Box(label, frame.target(corners, self.task, where, self.tally))
            if not has_area(box.bbox):
                self.tally.skip(self.task, "box of zero area", where)
            elif box in class_boxes:
                self.tally.skip(self.task, "box given twice", where)
            else:
                class_boxes.append(box)

    def questions(self, examples: Iterable[Example], file: Path, splitter: Splitter) -> tuple[list[Example], dict]:
        """Returns the questions about one split's photos, and that split's counts for summary.json.

        `examples` stand for the photos that were assigned to the split, and `file` is where its rows will go. This also
        writes the split's exact labels beside that file.
        """
        split = file.stem
        photos = self._photos_by_id(examples, split, splitter)
        present: dict[int, set[str]] = {}  # the classes in any copy of a photo, by the original's number
        for photo in photos.values():
            present.setdefault(splitter.original_of(photo.path), set()).update(photo.boxes)
        queries = {
            photo_id: self._queries(photo, present[splitter.original_of(photo.path)])
            for photo_id, photo in photos.items()
        }
        negatives = self._draw_negatives(queries)

        rows = []
        empty_photos = []
        relative = relative_to(file.parent)
        for photo_id, photo in photos.items():
            answers = dict(queries[photo_id].positives)
            answers |= {query: [] for query in negatives.get(photo_id, [])}
            for query, answer in sorted(answers.items()):
                row_id = f"{photo_id}/all" if self.asks_for_all else f"{photo_id}/{query}"
                rows.append(photo.example(self.task, row_id, query, answer))
            if not answers:
                self.tally.skip(self.task, "photo with no box of a wanted class", photo.where)
                empty_photos.append(relative(photo.path))

        exact_labels = {photo.path: photo.exact for photo in photos.values()}
        _write_labels(file.with_suffix(".labels.json"), exact_labels, self.classes)
        counts: dict = {
            "photos": len(photos),
            "boxes": sum(len(row.answer) for row in rows),
            "negatives": sum(map(len, negatives.values())),
        }
        if split in HELD_OUT:
            counts["empty_photos"] = empty_photos
        return rows, counts

    def _photos_by_id(self, examples: Iterable[Example], split: str, splitter: Splitter) -> dict[str, Photo]:
        """Returns the photos that `examples` stand for, under ids that are unique within the split.

        An unlabelled photo is kept only if `split` is the set's own held-out split, which is scored on every photo.
        """
        # Two of the set's own splits may name one photo with the same boxes.
        distinct_examples = {(example.images[0], *example.answer): example for example in examples}
        photos: dict[str, Photo] = {}
        for example in distinct_examples.values():
            photo = self.photos[example.images[0], example.split]
            if photo.labelled or splitter.own.get(photo.split) == split:
                photo_id = f"{photo.split}/{photo.id}" if photo.id in photos else photo.id
                photos[photo_id] = photo
            else:
                self.tally.skip(self.task, UNLABELLED, photo.path)
        return photos

    def _queries(self, photo: Photo, present: set[str]) -> _Queries:
        """Returns what can be asked about a photo, given the classes that are `present` in it or in a copy of it.

        There is a query for each class. With --ask all there is at most one, which lists the classes.
        """
        boxes_by_class = {label: boxes for label, boxes in photo.boxes.items() if boxes}
        absent = [label for label in self._sought_classes(photo) if label not in present]
        if not self.asks_for_all:
            return _Queries(boxes_by_class, absent)

        # These classes may be in the photo, yet have no box. An answer to a question about them would deny them.
        uncertain = set(self.class_of.values()).difference(absent, boxes_by_class)
        query = phrasings.all_objects([label for label in self.classes if label not in uncertain])
        if boxes_by_class:
            return _Queries({query: photo.all_boxes()}, [])
        return _Queries({}, [] if uncertain else [query])

    def _sought_classes(self, photo: Photo) -> list[str]:
        """Returns the classes that the photo's labeller looked for, among those that have a box anywhere in the set."""
        if not photo.labelled:
            return []
        names = [name for name in self.class_of if photo.sought is None or name in photo.sought]
        return list(dict.fromkeys(self.class_of[name] for name in names))

    def _draw_negatives(self, queries: dict[str, _Queries]) -> dict[str, list[str]]:
        """Draws at random the queries about absent classes that get a row, and returns them by photo id.

        Their number is --negatives times the number of positive queries in all the photos, if there are that many.
        """
        share = NEGATIVES if self.args.negatives is None else self.args.negatives
        num_positives = sum(len(photo_queries.positives) for photo_queries in queries.values())
        num_candidates = sum(len(photo_queries.negatives) for photo_queries in queries.values())
        num_wanted = min(num_candidates, math.ceil(share * num_positives))
        drawn_positions = set(random.Random(self.args.seed).sample(range(num_candidates), num_wanted))

        candidates = ((photo_id, query) for photo_id in queries for query in queries[photo_id].negatives)
        drawn: dict[str, list[str]] = {}
        for position, (photo_id, query) in enumerate(candidates):
            if position in drawn_positions:
                drawn.setdefault(photo_id, []).append(query)
        return drawn


def _write_labels(file: Path, labels: dict[str, list[Annotation]], classes: Sequence[str]) -> None:
    """Writes the objects of each photo as COCO JSON, neither rounded nor clipped. Evaluation computes mAP from it."""
    category_ids = {name: number for number, name in enumerate(classes, 1)}
    relative = relative_to(file.parent)
    images: list[dict] = []
    annotations: list[dict] = []
    for image_id, (path, objects) in enumerate(labels.items(), 1):
        width, height = image_size(path)
        images.append({"id": image_id, "file_name": relative(path), "width": width, "height": height})
        for name, (x1, y1, x2, y2), crowd, difficult in objects:
            xywh = (x1 * width, y1 * height, (x2 - x1) * width, (y2 - y1) * height)
            bbox = [round(value, 8) for value in xywh]
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": category_ids[name],
                "bbox": bbox,
                "area": bbox[2] * bbox[3],
                "iscrowd": int(crowd),
                "difficult": int(difficult),
            }
            annotations.append(annotation)
    categories = [{"id": number, "name": name} for name, number in category_ids.items()]
    write_json(file, {"info": {}, "categories": categories, "images": images, "annotations": annotations})


def photo_ids(paths: Sequence[str | Path]) -> list[str]:
    """Returns a unique id for each path: its stem, with the folders and then the suffix added if ids would clash."""
    stems = [Path(path).stem for path in paths]
    if len(set(stems)) == len(paths):
        return stems
    common_folder = os.path.commonpath(paths)
    relative_paths = [os.path.relpath(path, common_folder) for path in paths]
    without_suffixes = [os.path.splitext(path)[0] for path in relative_paths]
    if len(set(without_suffixes)) == len(paths):
        return without_suffixes
    return relative_paths


def is_true(flag: object) -> bool:
    """Returns whether a label file's flag, such as `iscrowd`, is set. It may be a number, a boolean or text."""
    return str(flag).strip().lower() in ("1", "1.0", "true")


def _group_by_file(entries: Sequence[Photo], task: str, tally: Tally) -> Iterator[list[Photo]]:
    """Yields the entries that share a photo file and a split, as one list for each such pair.

    An entry is rejected if another entry's path fits the file better.
    """
    entries_of_file: dict[str, list[Photo]] = {}
    for entry in entries:
        entries_of_file.setdefault(os.path.realpath(entry.path), []).append(entry)
    for claimants in entries_of_file.values():
        owners = _rightful_owners(claimants, task, tally)
        for split in dict.fromkeys(entry.split for entry in owners):
            split_entries = [entry for entry in owners if entry.split == split]
            for entry in split_entries[1:]:
                tally.fix(task, "second set of labels for one photo; both were kept", entry.where)
            yield split_entries


class _Claim(NamedTuple):
    """How well an entry fits the file that was found for it. The greater tuple is the stronger claim."""

    is_current: bool  # False if the entry's path is stale, and only its end fits the file
    shared_tail: int = 0  # how many parts the ends of the two paths share
    shared_head: int = 0  # how many parts their starts share


def _rightful_owners(claimants: list[Photo], task: str, tally: Tally) -> list[Photo]:
    """Returns the entries whose paths fit best, of those that led to one file, and rejects the others.

    If cam2/1.jpg is missing, the search finds cam1/1.jpg for it, which must not get the other camera's boxes. If
    different stale paths fit equally well, all are rejected.
    """
    claims = [_claim(entry) for entry in claimants]
    best = max(claims)
    best_names = {entry.name for entry, claim in zip(claimants, claims) if claim == best}
    is_tied = not best.is_current and len(set(map(path_parts, best_names))) > 1
    owners = []
    for entry, claim in zip(claimants, claims):
        if is_tied or claim < best:
            problem = f"{entry.where}: its image seems to be missing, since {entry.path} fits another entry as well"
            tally.reject(task, "missing photo with a namesake", problem)
        else:
            owners.append(entry)
    if owners and not best.is_current:
        tally.fix(task, MOVED, f"{owners[0].where}: {owners[0].name} is {owners[0].path}")
    return owners


def _claim(entry: Photo) -> _Claim:
    """Rates how well an entry fits the photo file that was found for it.

    An entry with its own label file is rated by how alike the two files' folders are. Any other entry is rated by the
    path that it gives.
    """
    if entry.label_file:
        photo_folder = os.path.dirname(entry.path)
        label_folder = os.path.dirname(entry.label_file)
        shared_head = os.path.commonprefix([path_parts(photo_folder), path_parts(label_folder)])
        return _Claim(
            is_current=True, shared_tail=common_tail(photo_folder, label_folder), shared_head=len(shared_head)
        )
    if is_stale(entry.name, entry.path):
        return _Claim(is_current=False, shared_tail=common_tail(entry.path, entry.name))
    return _Claim(is_current=True)
