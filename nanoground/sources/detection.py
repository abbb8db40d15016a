"""What VOC, COCO and YOLO share: photos with boxes become a question for each class in each photo, or one for all."""

import argparse
import hashlib
import os
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nanoground.data import phrasings
from nanoground.data.examples import Example, Tally
from nanoground.data.paths import MOVED, common_tail, is_stale, path_parts
from nanoground.data.targets import Box, Label, clip, has_area, is_far_outside
from nanoground.errors import UserError
from nanoground.sources.class_names import wanted_classes
from nanoground.sources.frames import Frame, frame_of, unstated_frame

NAMESAKE = "missing photo with a namesake"


@dataclass(slots=True)
class Photo:
    id: str
    path: str
    stated_size: tuple[float, float]  # as the labels give it; (0, 0) if they do not
    where: str
    objects: list[tuple[str, list[float] | None]] = field(default_factory=list)  # class, xyxy or None for a crowd
    coco_id: int | None = None
    name: str = ""  # the path by which the labels know it
    label_file: str = ""  # if it has one of its own
    split: str = ""  # the data set's own, if that is kept: "train", "val" or "test"
    crowds: list[tuple[str, list[float]]] = field(default_factory=list)  # class and xyxy of COCO's crowd regions
    in_pixels: bool = True  # or else its boxes are in 0-1


@dataclass
class Questions:
    """A data set's examples, and what else a detector's scores need to know of it."""

    examples: list[Example]
    classes: list[str]  # the wanted ones, in the data set's order
    empty: list[Example]  # one for each photo that has no question
    labels: dict[tuple[str, str], list[Label]]  # by the photo's path and its own split
    splits: set[str]  # the data set's own, if they are kept

    def __iter__(self) -> Iterator[Example]:
        return iter(self.examples)


Reader = Callable[[Path, Path | None, Tally, bool], tuple[list[Photo], list[str]]]  # photos, and declared classes


def read(reader: Reader, args: argparse.Namespace, folder: Path, tally: Tally) -> Questions:
    """A question for each class in each photo, or one for all; then `--negatives` as many about what is absent."""
    photos, declared = reader(Path(args.input), args.images, tally, args.keep_splits)
    task, ask = args.source, args.ask
    names = Counter(name for photo in photos for name, _ in photo.objects)
    class_of, classes = wanted_classes(names, declared, args.labels, args.keep_case, task, tally)
    queries = [phrasings.all_objects(classes)] if ask == "all" else list(dict.fromkeys(class_of.values()))
    usable = []
    exact: dict[tuple[str, str], list[Label]] = {}
    for entries in _by_file(photos, task, tally):
        boxes: dict[str, list[Box]] = {}
        own: list[Label] = []
        try:
            for photo in entries:
                frame = _frame(photo, args.box_frame, task, tally)
                _add_boxes(boxes, photo, frame, class_of, task, tally)
                own += [label for label in _labels(photo, frame, class_of) if label not in own]
        except UserError as error:
            tally.reject(task, "photo that is unreadable or does not fit its boxes", f"{photo.where}: {error}")
            continue
        exact[entries[0].path, entries[0].split] = own
        if ask == "all" and boxes:
            boxes = {queries[0]: [box for found in boxes.values() for box in found]}
        usable.append((entries, boxes))

    absent = _absent(usable, queries, args.negatives, args.seed)
    questions, empty = [], []
    for index, (entries, boxes) in enumerate(usable):
        photo = entries[0]
        asked = {label: sorted(found) for label, found in boxes.items() if found}
        for label in absent.get(index, ()):
            asked[label] = []
            if not any(entry.objects for entry in entries):
                reason = "a photo with no label at all shows none of the classes, so --negatives teaches [] for it"
                tally.assume(task, reason, f"{os.path.basename(photo.path)}: {photo.where}")
        if not asked:
            tally.skip(task, "photo with no box of a wanted class", photo.where)
            empty.append(_example(photo, task, "", "", []))
        for label, answer in sorted(asked.items()):
            questions.append(_example(photo, task, "all" if ask == "all" else label, label, answer))
    return Questions(questions, classes, empty, exact, {photo.split for photo in photos} - {""})


def _example(photo: Photo, task: str, name: str, label: str, answer: list[Box]) -> Example:
    origin: dict = {"where": photo.where, "coco_id": photo.coco_id, "split": photo.split}
    return Example(f"{photo.id}/{name}", task, [photo.path], answer, label, **origin)


def _by_file(photos: Sequence[Photo], task: str, tally: Tally) -> Iterator[list[Photo]]:
    """Each file's entries, by split. A missing cam2/1.jpg, for which the search found cam1/1.jpg, is left out."""
    claims: dict[str, list[Photo]] = {}
    for photo in photos:
        claims.setdefault(os.path.realpath(photo.path), []).append(photo)
    for claimants in claims.values():
        fits = [_fit(photo) for photo in claimants]
        best = max(fits)
        owners = [photo for photo, fit in zip(claimants, fits) if fit == best]
        stale = not best[0]
        tied = stale and len({path_parts(photo.name) for photo in owners}) > 1
        for photo, fit in zip(claimants, fits):
            if tied or fit < best:
                rival = owners[-1] if photo is owners[0] else owners[0]
                problem = f"{photo.where}: its image seems to be missing; {photo.path} is also that of {rival.where}"
                tally.reject(task, NAMESAKE, problem)
        if tied:
            continue
        if stale:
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


def _frame(photo: Photo, box_frame: str | None, task: str, tally: Tally) -> Frame:
    if photo.in_pixels:
        return frame_of(photo.path, photo.stated_size, box_frame, task, photo.where, tally)
    frame = unstated_frame(photo.path, box_frame if photo.objects else "upright", task, photo.where, tally)
    return frame._replace(width=1, height=1)


def _in_unit(pixels: list[float], frame: Frame) -> tuple[float, ...]:
    (x1, x2), (y1, y2) = sorted(pixels[::2]), sorted(pixels[1::2])
    return x1 / frame.width, y1 / frame.height, x2 / frame.width, y2 / frame.height


def _labels(photo: Photo, frame: Frame, class_of: dict[str, str]) -> Iterator[Label]:
    for crowd, objects in ((False, photo.objects), (True, photo.crowds)):
        for name, pixels in objects:
            if pixels and name in class_of:
                yield Label(class_of[name], frame.upright(_in_unit(pixels, frame)), crowd)


def _add_boxes(
    boxes: dict[str, list[Box]], photo: Photo, frame: Frame, class_of: dict[str, str], task: str, tally: Tally
) -> None:
    """Add the usable boxes of each wanted class that is in the photo, in 0-1 of the upright image."""
    for name, pixels in photo.objects:
        if (label := class_of.get(name)) is None:
            continue
        found, where = boxes.setdefault(label, []), f"{photo.where}: {label} {pixels or ''}".strip()
        if pixels is None:
            tally.skip(task, "crowd box", where)
            continue
        if pixels[0] > pixels[2] or pixels[1] > pixels[3]:
            tally.fix(task, "box with swapped corners", where)
        if is_far_outside(unit := _in_unit(pixels, frame)):
            size = f"{frame.width:g}×{frame.height:g}"
            raise UserError(f"the {label} box {pixels} lies far outside the photo of {size} pixels{frame.doubt}")
        if photo.in_pixels and 0 < max(pixels) <= 1 and any(value % 1 for value in pixels):
            raise UserError(f"the {label} box {pixels} is in 0-1, but this format holds pixels")
        bbox = clip(frame.upright(unit))
        if not has_area(bbox):
            tally.skip(task, "box of zero area", where)
        elif Box(label, bbox) in found:
            tally.skip(task, "box given twice", where)
        else:
            if min(unit) < 0 or max(unit) > 1:
                tally.fix(task, "box clipped to the photo", where)
            found.append(Box(label, bbox))


def _absent(
    usable: list[tuple[list[Photo], dict[str, list[Box]]]], classes: list[str], share: float, seed: int
) -> dict[int, list[str]]:
    """The classes to ask for in vain, by the photo's position.

    A class is in a photo even if it has only a crowd or a broken box there, or is labelled only in a copy of the file.
    """
    if not (wanted := round(share * sum(bool(found) for _, boxes in usable for found in boxes.values()))):
        return {}
    by_content: dict[bytes, set[str]] = {}
    present = []
    for entries, boxes in usable:
        present.append(by_content.setdefault(hashlib.sha256(Path(entries[0].path).read_bytes()).digest(), set()))
        present[-1].update(boxes)
    pool = sum(len(classes) - len(own) for own in present)
    chosen = set(random.Random(seed).sample(range(pool), min(pool, wanted)))
    candidates = ((index, label) for index, own in enumerate(present) for label in classes if label not in own)
    absent: dict[int, list[str]] = {}
    for number, (index, label) in enumerate(candidates):
        if number in chosen:
            absent.setdefault(index, []).append(label)
    return absent
