"""A model as a detector: photos and queries in, scored boxes in each photo's own pixels out."""

import os
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nanoground import flags
from nanoground.data.classes import DETECTION_TASKS
from nanoground.data.images import IMAGE_SUFFIXES, image_size
from nanoground.data.rows import Row
from nanoground.data.wording import SLOT, Wording
from nanoground.errors import UserError, warn
from nanoground.evaluation.answers import Completion
from nanoground.evaluation.boxes import detections
from nanoground.evaluation.detection import ClassNames
from nanoground.evaluation.inference import Predictor
from nanoground.parser import Args, Parser, check_flags
from nanoground.sources.photo_index import files_under
from nanoground.utils import valid_box

Line = dict[str, Any]  # of detections.jsonl
NAMED = 20  # bad photos that are named on the terminal


def add_detector_flags(parser: Parser) -> None:
    add, more = parser.group("the answers")
    add("--model", required=True, help="a hub name, or a folder such as a run's best/")
    add("--max_completion_length", type=flags.COUNT, help="tokens in an answer (default: the checkpoint's, or 256)")
    add("--lenient", action="store_true", help="also read boxes in prose, and in broken or cut JSON; needs json-repair")
    more("--think_tag", help="name of the tag around the reasoning before an answer (default: think)")
    more("--answer_tag", help="name of the tag around an answer, if it has one (default: answer)")
    more("--seed", type=flags.NATURAL, default=0, help="of a random model")
    flags.add_model_flags(parser)
    flags.add_rollout_flags(parser)


def find_photos(places: Sequence[str | Path]) -> tuple[list[str], int]:
    """The photos among and under `places`, once each; and how many files of other kinds lie beside them."""
    photos: dict[str, str] = {}
    others = 0
    for place in places:
        if not os.path.lexists(place):
            raise UserError(f"{place}: no such photo or folder")
        found = [str(place)]
        if os.path.isdir(place):
            files = [os.path.join(place, os.path.relpath(path, place)) for path in files_under(Path(place), [""])]
            found = [path for path in files if path.lower().endswith(IMAGE_SUFFIXES)]
            others += len(files) - len(found)
        for path in found:
            photos.setdefault(os.path.abspath(path), path)
    if not photos:
        raise UserError(f"there is no photo in {', '.join(map(str, places))}")
    return list(photos.values()), others


@dataclass
class Counts:
    photos: int = 0
    boxes: int = 0
    below_min_score: int = 0
    invalid_boxes: int = 0  # items that are no box, beside those that are
    unknown_labels: int = 0  # boxes of a model that answers for all classes at once, whose label is none of them
    repeated_boxes: int = 0
    truncated: int = 0  # answers that reached the length limit
    looped: int = 0  # answers that were ended early
    unreadable: Counter[str] = field(default_factory=Counter)
    bad_photos: dict[str, str] = field(default_factory=dict)  # with the cause
    incomplete_photos: list[str] = field(default_factory=list)  # a fault in an answer may have cost them boxes


@dataclass
class _Rows(Sequence[Row]):
    """Every question on every photo, made when it is needed."""

    wording: Wording
    photos: Sequence[str]
    asked: Sequence[str]

    def __len__(self) -> int:
        return len(self.photos) * len(self.asked)

    def __getitem__(self, index: Any) -> Any:
        photo, question = divmod(index, len(self.asked))
        row = self.wording.row(str(index), [self.photos[photo]], self.asked[question])
        return replace(row, task=DETECTION_TASKS[0])


class Detector:
    def __init__(self, args: Args):
        check_flags(args)
        self.args, self.predictor = args, Predictor(args)
        self.settings = self.predictor.settings
        self.classes, self.names = list(self.settings.classes), ClassNames(self.settings.classes)
        self.counts = Counts()  # of the latest call

    def queries(self, given: str | Sequence[str] = ()) -> list[str]:
        """Those that were given, or else the checkpoint's classes. One that is a class takes the class's spelling."""
        given = [" ".join(query.split()) for query in ([given] if isinstance(given, str) else given)]
        if not all(given):
            raise UserError("a --query is empty")
        if not given and not self.classes:
            raise UserError(f"{self.args.model} remembers no classes; say what to find with --query")
        question = self.settings.question
        queries = list(dict.fromkeys(self.names.find(query) or query for query in given)) or self.classes
        if question and SLOT not in question and not set(queries) <= set(self.classes):
            raise UserError(f"{self.args.model} was taught one question, {question!r:.200}, so --query must be a class")
        return queries

    def predict(
        self, images: str | Path | Sequence[str | Path], queries: str | Sequence[str] = (), min_score: float = 0.0
    ) -> Generator[Line, None, None]:
        """A line for each photo and query, as the answers come. A photo that cannot be read is counted in `counts`."""
        photos, _ = find_photos([images] if isinstance(images, str | Path) else images)
        queries = self.queries(queries)
        # A model that was taught one question for all classes is asked that, and its boxes are sorted by their labels.
        at_once = self.settings.wording.at_once(queries, self.classes)
        if self.settings.ask == "all" and not at_once:
            warn("the model was trained with --ask all, and is now asked for each query alone")
        if self.classes and self.settings.question is None:
            warn("the model's training rows had no question in common, so it is asked in our wording")
        asked = [self.settings.objects] if at_once else queries
        self.counts = Counts()

        answers = self.predictor.stream(_Rows(self.settings.wording, photos, asked))
        for photo, *own in zip(photos, *[answers] * len(asked), strict=True):
            try:
                if errors := [one for one in own if isinstance(one, UserError)]:
                    raise errors[0]
                size = image_size(photo)  # it may have gone since it was answered
            except UserError as error:
                self.counts.bad_photos[photo] = str(error)
                if len(self.counts.bad_photos) <= NAMED:
                    warn(f"passing over {photo}: {error}")
                continue
            found = [self._boxes(one, None if at_once else query, size, min_score) for one, query in zip(own, asked)]
            self.counts.photos += 1
            self.counts.incomplete_photos += [photo] * any(remarks for _, remarks in found)
            for query, (boxes, remarks) in zip(queries, found * len(queries) if at_once else found):
                kept = [box for box in boxes if box["label"] == query]
                self.counts.boxes += len(kept)
                yield {"image": photo, "width": size[0], "height": size[1], "query": query, "boxes": kept} | remarks

    def _boxes(
        self, completion: Completion, query: str | None, size: tuple[int, int], min_score: float
    ) -> tuple[list[dict], dict[str, Any]]:
        """An answer's boxes, read as evaluate.py reads them; and what was wrong with the answer, if anything."""

        def class_of(item: dict) -> str | None:
            return query or self.names.find(item.get("label"))

        (reading, repeats), counts, boxes = detections(completion, self.predictor.reader, class_of), self.counts, []
        counts.repeated_boxes += repeats
        counts.truncated += completion.truncated and not completion.looped
        counts.looped += completion.looped
        counts.invalid_boxes += reading.invalid
        for item, score in zip(reading.items or (), reading.scores or (), strict=True):
            if not (box := valid_box(item)):
                continue
            if not (label := class_of(item)):
                counts.unknown_labels += 1
            elif score is not None and score < min_score:
                counts.below_min_score += 1
            else:
                pixels = [round(value * size[i % 2], 4) for i, value in enumerate(box)]
                boxes.append({"label": label, "bbox": pixels, "score": score})
        remarks: dict[str, Any] = {"truncated": True} if completion.truncated else {}
        remarks |= {"looped": True} if completion.looped else {}
        remarks |= {"invalid_boxes": reading.invalid} if reading.invalid else {}
        if reading.unreadable:
            counts.unreadable[reading.unreadable] += 1
            remarks |= {"unreadable": reading.unreadable, "completion": str(completion)}
        return boxes, remarks
