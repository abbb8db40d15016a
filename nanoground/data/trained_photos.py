"""The photos that a model has trained on, through all its stages. This record travels with every checkpoint."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from nanoground.data.copies import compare_with_record, every_view
from nanoground.data.fingerprints import FINGERPRINT, from_stored, read_fingerprints, unread
from nanoground.data.model_files import model_file
from nanoground.data.rows import Row, Rows, batched
from nanoground.errors import UserError, require, warn
from nanoground.reading import sha256

FILE = "trained_photos.npy"
HASHING_SECONDS = 300  # the other processes wait meanwhile, and would give up after ten minutes

_DAMAGED = (OSError, ValueError, TypeError, LookupError, EOFError, BadZipFile)  # what NumPy raises for a bad file


class Overlap(NamedTuple):
    """Rows that are to be scored, sorted by what a model's record says of their photos."""

    held_out: list[Row]  # to be scored
    trained: list[Row]  # left out, since a photo of theirs is proven to be trained on
    lookalikes: list[Row]  # those of `held_out` with a photo that resembles a trained one, without proof


class TrainedPhotos:
    """The fingerprints of the photos that a model has trained on."""

    def __init__(self, photos: np.ndarray) -> None:
        self.photos = photos

    @classmethod
    def load(cls, model: str | Path, training_rows: Sequence[Row] = ()) -> "TrainedPhotos":
        """Returns the model's record, if it has one, joined with the photos of the rows that it is about to train on.

        Their fingerprints come from the .photos.npz beside the rows' file, or else the photos are read now.
        """
        recorded = _read_record(str(model))
        added = _stored_beside(training_rows)
        if added is None:
            added = _read_photos(training_rows)
        # Of two fingerprints of one photo we keep the first, so the newer goes first: it may be the finer.
        photos = np.concatenate([added, recorded])
        keys = photos["pixels"] ^ photos["name"] ^ photos["coco_id"]
        return cls(photos[np.unique(keys, return_index=True)[1]])

    def save(self, folder: str | Path) -> None:
        """Writes the record into a checkpoint's folder."""
        np.save(Path(folder) / FILE, self.photos)

    def hold_out(self, rows: Sequence[Row], file_name: str, added_rows: Sequence[Row] = ()) -> Overlap:
        """Sorts a file's rows into those to score and those trained on. Raises if none of `rows` is left to score.

        A row is trained on if any of its photos is a proven copy of a recorded one, even flipped or rotated.
        `file_name` is the path of the rows' file. `added_rows` are questions that evaluation adds to the file. They are
        sorted too, but do not prevent the error.
        """
        all_rows = [*rows, *added_rows]
        if len(self.photos) == 0:
            return Overlap(all_rows, trained=[], lookalikes=[])
        paths = list(dict.fromkeys(path for row in all_rows for path in row.images))
        if paths:
            require("imagehash", "leaving out copies of the photos that the model trained on", "ImageHash")
        views = every_view(paths, file_name)
        matches = compare_with_record(views.photos, self.photos)
        trained_paths = {views.paths[view] for view in matches.copies[0]}
        alike_paths = {views.paths[view] for view in matches.lookalikes[0]}

        if all(trained_paths.intersection(row.images) for row in all_rows[: len(rows)]):
            raise UserError(
                f"the model has trained on the photos of all rows of {file_name}, so their score would say nothing "
                "about new photos. Give held-out rows, or --include_trained."
            )
        held_out = [row for row in all_rows if trained_paths.isdisjoint(row.images)]
        trained = [row for row in all_rows if trained_paths.intersection(row.images)]
        lookalikes = [row for row in held_out if alike_paths.intersection(row.images)]
        return Overlap(held_out, trained, lookalikes)


def store_beside(rows_file: Path, photos: np.ndarray) -> None:
    """Saves the fingerprints of a rows file's photos beside it, so that training need not read them all first."""
    np.savez(rows_file.with_suffix(".photos.npz"), photos=photos, rows=sha256(rows_file))


def _stored_beside(rows: Sequence[Row]) -> np.ndarray | None:
    """Returns the fingerprints that lie beside the rows' file, or None if there are none, or the rows were edited."""
    if not isinstance(rows, Rows):
        return None
    rows_file = Path(rows.path).resolve()
    try:
        with np.load(rows_file.with_suffix(".photos.npz")) as stored:
            return from_stored(stored["photos"]) if stored["rows"] == sha256(rows_file) else None
    except _DAMAGED:
        return None


def _read_record(model: str) -> np.ndarray:
    """Returns the fingerprints that a model's checkpoint holds, or none for a model without a record."""
    path = model_file(model, FILE)
    if path is None:
        return np.zeros(0, FINGERPRINT)
    try:
        return from_stored(np.load(path))
    except _DAMAGED as error:
        raise UserError(f"{path}: damaged ({error}). Without the file, no photo counts as trained on") from None


def _read_photos(rows: Sequence[Row]) -> np.ndarray:
    """Returns the fingerprints of the rows' photos.

    A photo that is unreadable, or is not reached within HASHING_SECONDS, gets a fingerprint of its path and name alone.
    """
    paths = list(dict.fromkeys(path for row in rows for path in row.images))
    deadline = time.monotonic() + HASHING_SECONDS
    fingerprints = bytearray()
    late_count = 0
    for batch in batched(paths, 256):
        read_photos = read_fingerprints(batch) if time.monotonic() < deadline else {}
        late_count += len(batch) - len(read_photos)
        for path in batch:
            photo = read_photos.get(path)
            fingerprints += (photo if isinstance(photo, np.ndarray) else unread(path)).tobytes()
    if late_count:
        warn(
            f"{late_count:,} of the {len(paths):,} training photos are recorded by path and name only, so evaluation "
            "would miss a copy of them. Rows from prepare_data.py come with their photos' fingerprints"
        )
    return np.frombuffer(fingerprints, FINGERPRINT)
