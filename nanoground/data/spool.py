"""Reads a source once. Its examples wait in a temporary file, so memory grows only with the number of photos."""

import os
import pickle
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from nanoground.data.examples import Example, Tally
from nanoground.data.fingerprints import FINGERPRINT, digest, read_fingerprints, stable_hash, unread
from nanoground.data.rows import batched
from nanoground.errors import UserError

VIDEO_TASKS = ("Object_Tracking",)  # whose photos are frames, whatever their names and their look
_QUESTION = ".question"  # ends the made-up path that stands for a question without photos


class Spool:
    """A source's examples and their photos, both numbered from 0 in the order in which they were read."""

    def __init__(self, examples: Iterable[Example], file: IO[bytes], check_images: bool, tally: Tally) -> None:
        self.file = file
        self.check_images = check_images
        self.offsets = array("q")  # of each example in the file
        self.own_splits: list[str] = []  # of each example: its split in the data set, or ""
        self.photo_numbers: dict[str, int] = {}  # by path
        self.known_frames: set[int] = set()  # the photos that the source calls frames of a video

        has_answer = bytearray()
        uses = array("q")
        fingerprints = bytearray()
        coco_ids: dict[int, int] = {}  # by photo, where the source states them
        for example, read_photos in self._with_fingerprints(examples, tally):
            # A question without photos can leak too, by being repeated. So it counts as a photo.
            for path in example.images or [f"/{stable_hash(example.question)}{_QUESTION}"]:
                if path not in self.photo_numbers:
                    self.photo_numbers[path] = len(self.photo_numbers)
                    fingerprints += (read_photos[path] if path in read_photos else unread(path)).tobytes()
                photo = self.photo_numbers[path]
                uses.extend((len(self.offsets), photo))
                if example.coco_id is not None:
                    coco_ids[photo] = example.coco_id
                if example.task in VIDEO_TASKS:
                    self.known_frames.add(photo)
            has_answer.append(bool(example.answer))
            self.own_splits.append(example.split)
            self.offsets.append(file.tell())
            pickle.dump(example, file)

        self.has_answer = np.array(has_answer, bool)  # of each example
        self.paths = list(self.photo_numbers)
        self.photos = np.frombuffer(fingerprints, FINGERPRINT)
        for photo, coco_id in coco_ids.items():
            self.photos["coco_id"][photo] = coco_id
            self.photos["name"][photo] = digest(coco_id)
        # A "use" is one photo in one example. These two arrays hold the example and the photo of each use.
        self.use_example, self.use_photo = np.array(uses).reshape(-1, 2).T

    def _with_fingerprints(
        self, examples: Iterable[Example], tally: Tally
    ) -> Iterator[tuple[Example, dict[str, np.ndarray]]]:
        """Yields each example with the fingerprints of the new photos in its batch; none without `check_images`.

        An example with an unreadable photo goes to `tally.reject` instead.
        """
        for batch in batched(examples, 512):
            new_paths = (path for example in batch for path in example.images if path not in self.photo_numbers)
            results = read_fingerprints(new_paths if self.check_images else ())
            read_photos = {path: result for path, result in results.items() if not isinstance(result, UserError)}
            for example in batch:
                errors = [results[path] for path in example.images if path in results and path not in read_photos]
                if errors:
                    tally.reject(example.task, "missing or corrupt photo", f"{example.where}: {errors[0]}")
                else:
                    yield example, read_photos

    def load(self, numbers: Iterable[int]) -> Iterator[Example]:
        """Reads the examples with these numbers back from the file."""
        for number in numbers:
            self.file.seek(self.offsets[number])
            yield pickle.load(self.file)

    def photos_of(self, examples: np.ndarray) -> np.ndarray:
        """Returns the numbers of the photos that these examples show, each once."""
        return np.unique(self.use_photo[np.isin(self.use_example, examples)])

    def photo_folder(self, outside: Path) -> str | None:
        """Returns the deepest folder that holds all the photos, or None if that lies within the folder `outside`."""
        folders = {path.rpartition("/")[0] or "/" for path in self.paths if not path.endswith(_QUESTION)}
        folder = Path(os.path.commonpath(folders) if folders else outside).resolve()
        return None if folder.is_relative_to(outside.resolve()) else str(folder)
