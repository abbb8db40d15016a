"""Uses a model as a detector: photos and queries go in, and scored boxes in each photo's own pixels come out."""

import os
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from PIL import Image

from nanoground import flags
from nanoground.data.images import IMAGE_SUFFIXES, VIDEO_SUFFIXES, as_displayed, frame_count, image_size, refuse_video
from nanoground.data.rows import Row, batched
from nanoground.data.wording import SLOT
from nanoground.errors import UserError, warn
from nanoground.evaluation.answers import Completion, Reading
from nanoground.evaluation.boxes import detections
from nanoground.evaluation.parts import Answer
from nanoground.evaluation.start import add_server_flags, load_predictor
from nanoground.model.settings import Settings
from nanoground.parser import Args, Parser, check_flags
from nanoground.sources.photo_index import files_under
from nanoground.utils import find_class, valid_box

ImageLike = str | Path | Image.Image
Name = str | int  # of a photo: its path, or a PIL image's place in the call
Line = dict[str, Any]  # of detections.jsonl
# A line with one of these keys may lack boxes.
FAULTS = ("truncated", "faulty_samples", "invalid_boxes", "unknown_labels", "unreadable")
MOST_NAMED = 20  # of the photos that cannot be read, in warnings


def add_detector_flags(parser: Parser) -> None:
    """Adds the flags that predict.py and `load_detector` share: which model answers, and how its answers are read."""
    add, more = parser.group("the answers")
    add("--model", help="a hub name, or a folder such as a run's best/")
    add("--max_completion_length", type=flags.COUNT, help="tokens in an answer (default: the checkpoint's, if any)")
    add("--samples", type=flags.COUNT, default=1, help="answers to draw and join by vote, such as 8; 1 is greedy")
    add("--lenient", action="store_true", help="also read boxes in prose, and in broken or cut JSON; needs json-repair")
    more("--think_tag", help="name of the tag around the reasoning before an answer (default: think)")
    more("--answer_tag", help="name of the tag around an answer, if it has one (default: answer)")
    more("--seed", type=flags.NATURAL, default=0, help="of the samples, and of a random model")
    flags.add_model_flags(parser)
    flags.add_rollout_flags(parser)
    add_server_flags(parser)
    parser.refuse(lambda a: not a.model and not a.server_url, "give --model, or --server_url")


def find_photos(places: Sequence[str | Path]) -> tuple[list[str], int]:
    """Returns the photos among these files and folders, once each, and the number of other files in the folders.

    Subfolders are searched too. Raises if a path does not exist, or if there is no photo.
    """
    photos: dict[str, str] = {}  # by their absolute paths
    other_files = []
    for place in places:
        if not os.path.lexists(place):
            raise UserError(f"{place}: no such photo or folder")
        paths = [str(place)]  # a file that is named is opened, whatever its suffix
        if os.path.isdir(place):
            files = [os.path.join(place, os.path.relpath(path, place)) for path in files_under(Path(place), [""])]
            paths = [path for path in files if path.lower().endswith(IMAGE_SUFFIXES)]
            other_files += [path for path in files if not path.lower().endswith(IMAGE_SUFFIXES)]
        for path in paths:
            photos.setdefault(os.path.abspath(path), path)
    if all(path.lower().endswith(VIDEO_SUFFIXES) for path in photos):  # true of no photo at all, too
        for path in [*photos.values(), *other_files]:
            refuse_video(path)
        raise UserError(f"there is no photo in {', '.join(map(str, places))}")
    return list(photos.values()), len(other_files)


@dataclass
class Counts:
    """What a call of `Detector.predict` gave and what it left out, as summary.json reports it."""

    photos: int = 0
    boxes: int = 0
    below_min_score: int = 0
    invalid_boxes: int = 0  # items that are no box, beside those that are
    unknown_labels: int = 0  # boxes of a model that answers for all classes at once, whose label is none of them
    repeated_boxes: int = 0
    truncated: int = 0  # answers that reached the length limit
    looped: int = 0  # answers that were ended early
    faulty_samples: int = 0  # of the votes: samples that were unreadable or cut
    unreadable: Counter[str] = field(default_factory=Counter)  # answers, by cause
    bad_photos: dict[Name, str] = field(default_factory=dict)  # each with the cause
    unread_frames: dict[Name, int] = field(default_factory=dict)  # after the first, of an animation or a TIFF
    incomplete_photos: list[Name] = field(default_factory=list)  # they may lack boxes, and so are in no export


class _Result(NamedTuple):
    """One answer, as detections.jsonl holds it."""

    boxes: list[dict]
    faults: dict[str, Any]  # what was wrong with the answer, as further keys of its line


@dataclass
class _Rows(Sequence[Row]):
    """A row for each question on each photo, photo by photo. A row is made only when it is needed."""

    settings: Settings
    photos: Sequence[str]
    questions: Sequence[str]  # what each question asks for

    def __len__(self) -> int:
        return len(self.photos) * len(self.questions)

    def __getitem__(self, index: Any) -> Any:
        photo_number, question_number = divmod(index, len(self.questions))
        question = self.questions[question_number]
        row = self.settings.question_row(str(index), [self.photos[photo_number]], question)
        return replace(row, where=f"the query {question!r:.80}")


class Detector:
    """A model that finds boxes for queries on photos. `load_detector` makes one."""

    def __init__(self, args: Args):
        check_flags(args)
        self.predictor = load_predictor(args)
        self.settings = self.predictor.settings
        self.classes = list(self.settings.classes)
        self.counts = Counts()  # of the latest call

    def queries(self, given: str | Sequence[str] = ()) -> list[str]:
        """Returns the given queries without duplicates. If none are given, returns the checkpoint's classes.

        A query that names a class takes the class's spelling. Raises for a query that the model cannot be asked.
        """
        given = [given] if isinstance(given, str) else given
        texts = [" ".join(query.split()) for query in given]
        model = self.predictor.args.model or self.predictor.name
        if not all(texts):
            raise UserError("a --query is empty")
        if not texts and not self.classes:
            raise UserError(f"{model} remembers no classes; say what to find with --query")
        spelled = [find_class(text, self.classes) or text for text in texts]
        queries = list(dict.fromkeys(spelled)) or self.classes
        question = self.settings.question
        if question and SLOT not in question and not set(queries) <= set(self.classes):
            raise UserError(f"{model} was taught one question, {question!r:.200}, so --query must be a class")
        return queries

    def prompts(self, queries: str | Sequence[str] = ()) -> list[str]:
        """Returns the questions that `predict` puts to the model about each photo, word for word."""
        rows = _Rows(self.settings, ["photo"], self._questions(self.queries(queries)))
        return [self.predictor.prompt_of(rows[number]) for number in range(len(rows))]

    def _at_once(self, queries: Sequence[str]) -> bool:
        """Returns whether one question covers all queries, as for a model that was trained with --ask all."""
        return self.settings.wording.at_once(queries, self.classes)

    def _questions(self, queries: list[str]) -> list[str]:
        """Returns what each question about a photo asks for."""
        return [self.settings.objects] if self._at_once(queries) else queries

    def predict(
        self, images: ImageLike | Iterable[ImageLike], queries: str | Sequence[str] = (), min_score: float = 0.0
    ) -> Generator[Line, None, None]:
        """Yields a line of detections.jsonl for each photo and query, as the answers come.

        `images` are paths of photos and folders, or PIL images. A PIL image's "image" is its index in `images`.
        A photo that cannot be read gets no line, and is named in `counts`.
        """
        images = [images] if isinstance(images, ImageLike) else images
        with TemporaryDirectory() as folder:  # rows name their images by paths, so a PIL image becomes a file
            places = []
            place_numbers: dict[str, int] = {}
            for number, image in enumerate(images):
                if isinstance(image, Image.Image):
                    path = os.path.join(folder, f"{number}.bmp")
                    as_displayed(image.copy()).save(path)
                    place_numbers[path] = number
                    image = path
                places.append(image)
            paths, _ = find_photos(places)
            photos = {path: place_numbers.get(path, path) for path in paths}
            yield from self._predict_files(photos, self.queries(queries), min_score)

    def _predict_files(self, photos: dict[str, Name], queries: list[str], min_score: float) -> Iterator[Line]:
        """Yields a line of detections.jsonl for each photo and query, and fills `self.counts`.

        `photos` maps each path to the name to report. A photo that cannot be read or run is counted, and gets no line.
        """
        at_once = self._at_once(queries)
        if self.settings.ask == "all" and not at_once:
            warn("the model was trained with --ask all, and is now asked for each query alone")
        if self.settings.question is None and not set(queries).isdisjoint(self.classes):
            warn("the model's training rows had no question in common, so it is asked in our wording")
        questions = self._questions(queries)
        self.counts = Counts()

        answers = self.predictor.stream(_Rows(self.settings, list(photos), questions))
        for (path, name), photo_answers in zip(photos.items(), batched(answers, len(questions)), strict=True):
            try:
                completions = _completions(photo_answers)
                width, height = image_size(path)  # the photo may have gone since it was answered
                num_frames = frame_count(path)
            except UserError as error:
                self._pass_over(name, error)
                continue
            if at_once:  # the one answer's boxes are sorted by their labels
                results = [self._read(completions[0], None, (width, height), min_score)] * len(queries)
            else:
                pairs = zip(completions, queries)
                results = [self._read(completion, query, (width, height), min_score) for completion, query in pairs]
            self.counts.photos += 1
            if num_frames > 1:
                self.counts.unread_frames[name] = num_frames - 1
            if any(result.faults for result in results):
                self.counts.incomplete_photos.append(name)
            for query, result in zip(queries, results):
                boxes = [box for box in result.boxes if box["label"] == query]
                self.counts.boxes += len(boxes)
                yield {"image": name, "width": width, "height": height, "query": query, "boxes": boxes} | result.faults

    def _pass_over(self, photo: Name, error: UserError) -> None:
        """Notes a photo that cannot be read or run, and warns of the first few."""
        self.counts.bad_photos[photo] = str(error)
        if len(self.counts.bad_photos) <= MOST_NAMED:
            warn(f"passing over {photo}: {error}")

    def _read(self, completion: Completion, query: str | None, size: tuple[int, int], min_score: float) -> _Result:
        """Reads an answer's boxes as evaluate.py does, in pixels of a photo of this size. Counts what is left out.

        Each box is labelled with the `query`. If that is None, a box gets the class that its own label names, and is
        dropped if there is no such class. Repeated boxes, and boxes under `min_score`, are dropped too.
        """

        def class_of(item: dict) -> str | None:
            return query or find_class(item.get("label"), self.classes)

        reading, num_repeats = detections(completion, self.predictor.reader, class_of)
        self.counts.repeated_boxes += num_repeats
        faults = self._count_faults(completion, reading)
        # Without log-probs a box has no score. One that the model wrote into its answer would be no probability.
        scores = reading.scores if completion.scores is not None else None
        boxes = []
        for item, score in zip(reading.items or (), scores or repeat(None)):
            box = valid_box(item)
            if not box:
                continue
            if min_score and score is None:
                raise UserError(
                    "the server gives no log-probs, so its boxes have no scores. "
                    "Leave out --min_score, or get scores by vote with --samples 8"
                )
            label = class_of(item)
            if not label:
                self.counts.unknown_labels += 1
                faults["unknown_labels"] = faults.get("unknown_labels", 0) + 1
            elif score is not None and score < min_score:
                self.counts.below_min_score += 1
            else:
                pixels = [round(edge * side, 4) for edge, side in zip(box, (*size, *size))]
                boxes.append({"label": label, "bbox": pixels, "score": score})
        return _Result(boxes, faults)

    def _count_faults(self, completion: Completion, reading: Reading) -> dict[str, Any]:
        """Adds what is wrong with an answer to `counts`, and returns it as keys for the answer's line."""
        self.counts.faulty_samples += completion.faulty_samples
        faults: dict[str, Any] = {}
        if completion.truncated or reading.repaired == "cut_off":
            faults["truncated"] = True
        if completion.looped:
            faults["looped"] = True
            self.counts.looped += 1
        elif completion.truncated:
            self.counts.truncated += 1
        if completion.lacks_voters:
            faults["faulty_samples"] = completion.faulty_samples
        if reading.invalid:
            faults["invalid_boxes"] = reading.invalid
            self.counts.invalid_boxes += reading.invalid
        if reading.unreadable:
            faults |= {"unreadable": reading.unreadable, "completion": str(completion)}
            self.counts.unreadable[reading.unreadable] += 1
        return faults


def _completions(answers: Sequence[Answer]) -> list[Completion]:
    """Returns the answers if all are completions. Otherwise raises the first error among them."""
    completions = []
    for answer in answers:
        if isinstance(answer, UserError):
            raise answer
        completions.append(answer)
    return completions
