"""The photos that a model has trained on, through all its stages. The record travels with every checkpoint."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from nanoground.data.fingerprints import FINGERPRINT, copies, every_view, fingerprint, in_threads, unread
from nanoground.data.rows import Row, Rows, batched
from nanoground.errors import UserError, require, warn
from nanoground.reading import sha256

FILE = "trained_photos.npy"
HASHING_SECONDS = 300  # the other processes wait meanwhile, and would give up after ten minutes


def model_file(model: str, name: str) -> Path | None:
    """A file of a model's folder, or fetched from its hub repository. None if it has none."""
    if Path(model).is_dir() or model.startswith("random:"):
        return path if (path := Path(model) / name).is_file() else None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, name))
    except (errors.EntryNotFoundError, errors.HFValidationError):  # also offline, or a path that loading will refuse
        return None
    except errors.HfHubHTTPError as error:  # cached weights would still load, and without their settings or record
        raise UserError(f"cannot load the model {model}: the hub refused its {name}. {error}") from None


def store_beside(rows_file: Path, photos: np.ndarray) -> None:
    """Keep the fingerprints of a file's photos, so that training need not read a million of them first."""
    np.savez(rows_file.with_suffix(".photos.npz"), photos=photos, rows=sha256(rows_file))


def _of_rows(rows: Sequence[Row]) -> np.ndarray:
    if isinstance(rows, Rows):
        file = Path(rows.path).resolve()
        with (
            suppress(OSError, ValueError, KeyError, EOFError, BadZipFile),
            np.load(file.with_suffix(".photos.npz")) as stored,
        ):
            if stored["rows"] == sha256(file):  # or else the rows were edited
                return stored["photos"]
    paths = list(dict.fromkeys(path for row in rows for path in row.images))
    deadline, entries, late = time.monotonic() + HASHING_SECONDS, [], 0
    for batch in batched(paths, 256):
        read = in_threads(fingerprint, batch) if time.monotonic() < deadline else {}
        entries += [found if isinstance(found := read.get(path), bytes) else unread(path) for path in batch]
        late += len(batch) - len(read)
    if late:
        warn(
            f"{late:,} of the {len(paths):,} training photos are recorded by path and name only, so evaluation would "
            "miss a copy of them. Rows from this release's prepare_data.py come with their photos' fingerprints"
        )
    return np.frombuffer(b"".join(entries), FINGERPRINT)


class Overlap(NamedTuple):
    """Rows that are to be scored, sorted by what a model's record says of their photos."""

    held_out: list[Row]  # to be scored
    trained: list[Row]  # left out, since a photo of theirs is proven to be trained on
    lookalikes: list[Row]  # those of `held_out` with a photo that resembles a trained one, without proof


class TrainedPhotos:
    """The fingerprints of the photos that a model has trained on."""

    def __init__(self, photos: np.ndarray | None = None) -> None:
        self.photos = np.zeros(0, FINGERPRINT) if photos is None else photos

    @classmethod
    def load(cls, model: str | Path, training_rows: Sequence[Row] = ()) -> "TrainedPhotos":
        """Returns the model's record, if it has one, with the photos of the rows that it is about to train on."""
        record = cls()
        if path := model_file(str(model), FILE):
            try:
                record = cls(np.load(path).astype(FINGERPRINT, casting="no"))
            except (OSError, ValueError, TypeError, EOFError) as error:
                raise UserError(f"{path}: damaged ({error}). Without the file, no photo counts as trained on") from None
        record.add(training_rows)
        return record

    def add(self, rows: Sequence[Row]) -> None:
        photos = np.concatenate([self.photos, _of_rows(rows)])
        keys = photos["pixels"] ^ photos["name"]
        self.photos = photos[np.unique(keys, return_index=True)[1]]

    def save(self, folder: str | Path) -> None:
        np.save(Path(folder) / FILE, self.photos)

    def hold_out(self, rows: Sequence[Row], file_name: str, added_rows: Sequence[Row] = ()) -> Overlap:
        """Sorts a file's rows into those to score and those trained on. Raises if none of `rows` is left to score.

        `added_rows` are questions that evaluation adds to the file. They are sorted too, but cannot stand in for it.
        """
        if self.photos["area"].any():
            require("imagehash", "leaving out copies of the photos that the model trained on", "ImageHash")
        all_rows = [*rows, *added_rows]
        seen = self.seen(all_rows)
        if all(seen[: len(rows)]):
            raise UserError(
                f"the model has trained on the photos of all rows of {file_name}, so their score would say nothing "
                "about new photos. Give held-out rows, or --include_trained."
            )
        held_out = [row for row, is_trained in zip(all_rows, seen) if not is_trained]
        trained = [row for row, is_trained in zip(all_rows, seen) if is_trained]
        return Overlap(held_out, trained, lookalikes=[])

    def seen(self, rows: Sequence[Row]) -> list[bool]:
        """For each row, whether it shows a recorded photo, or a resized, re-saved, mirrored or turned copy of one."""
        if not self.photos.size:
            return [False] * len(rows)
        images = [row.images for row in rows]
        views, paths = every_view(path for own in images for path in own)
        trained = {paths[index] for index in copies(views, self.photos)[0]}
        return [not trained.isdisjoint(own) for own in images]
