"""Splits that share no photo with each other, or with an evaluation file."""

import hashlib
import os
import pickle
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from nanoground.data.examples import Example, Tally
from nanoground.data.images import pixel_hash
from nanoground.data.rows import batched, read_rows
from nanoground.errors import UserError, warn

_COCO_NAME = re.compile(r"(?:COCO_[a-z]+201\d_0{6}|^0{6})(\d{6})(?!\d)", re.IGNORECASE)
_ROBOFLOW_NAME = re.compile(r"(.+?)\.rf\.[0-9a-z]+", re.IGNORECASE)
HELD_OUT = ("val", "test")
EXCLUDED = "row whose photo is in an evaluation file"

Key = bytes | int  # what a photo is known by: a hash of its pixels, its path or its original's name, or its COCO id


def coco_id(path: str) -> int | None:
    """309 for COCO_train2014_000000000309.jpg and for 000000000309.jpg: COCO's editions rename the same photos."""
    match = _COCO_NAME.search(path.rpartition("/")[2])
    return int(match[1]) if match else None


def _original(path: str) -> bytes | None:
    """Equal for Roboflow's augmented copies of one photo, which it names NAME.rf.HASH.jpg."""
    match = _ROBOFLOW_NAME.match(path.rpartition("/")[2])
    return _digest(f"copy of {match[1]}") if match else None


def names_its_original(path: str) -> bool:
    return coco_id(path) is not None or _original(path) is not None


def _known_by(path: str, content: bytes, number: int | None) -> list[Key]:
    keys = (content, coco_id(path) if number is None else number, _original(path))
    return [key for key in keys if key is not None]


def draw(example: Example, seed: int) -> float:
    """A seeded number from 0 up to 1 for an example's photo, which Roboflow's copies of it share."""
    return stable_hash(seed, _original(example.images[0]) or example.id) % 2**53 / 2**53


def with_val(shares: dict[str, float], val_share: float) -> dict[str, float]:
    """The shares once `val_share` has been taken from the training splits."""
    if not val_share:
        return shares
    left = 1 - val_share / (1 - shares["test"])
    training = {split: share * left for split, share in shares.items() if split != "test"}
    return training | {"val": val_share, "test": shares["test"]}


def stable_hash(*parts: object) -> int:
    return int.from_bytes(_digest(repr(parts)))


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=12).digest()


def _pixel_hashes(paths: Iterable[str]) -> dict[str, bytes | UserError]:
    def attempt(path: str) -> bytes | UserError:
        try:
            return pixel_hash(path)
        except UserError as error:
            return error

    unique = list(dict.fromkeys(paths))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(unique, pool.map(attempt, unique)))


def evaluation_photos(files: Sequence[str], by_content: bool) -> dict[Key, str]:
    """Every key of every photo in the evaluation files, with the row that holds it."""
    keys: dict[Key, str] = {}
    for file in files:
        photos = {image: row.where for row in read_rows(file, check_images=False) for image in row.images}
        hashes = _pixel_hashes(photos) if by_content else {}
        unknown = []
        for path, where in photos.items():
            found = [key for key in (hashes.get(path), coco_id(path), _original(path)) if isinstance(key, bytes | int)]
            keys.update(dict.fromkeys([*found, _digest(os.path.realpath(path)), _digest(path)], where))
            if not found:
                unknown.append(path)
        if unknown:
            warn(
                f"--exclude {file}: {len(unknown):,} of its {len(photos):,} photos were not read and have no COCO id, "
                f"so copies of them cannot be recognised (first: {unknown[0]})"
            )
    return keys


def _deal(sizes: dict[int, int], shares: dict[str, float], seed: int) -> dict[int, str]:
    """Each group's split. Groups large enough to upset the shares go first; the others, at random, even them out."""
    total = sum(sizes.values())
    large = max(total / 20, 2 * total / max(len(sizes), 1))

    def order(root: int) -> tuple[int, int]:
        return -sizes[root] if sizes[root] > large else 0, stable_hash(seed, root)

    room = {split: share * total for split, share in shares.items() if share}
    groups: dict[str, list[int]] = {split: [] for split in shares}
    for root in sorted(sizes, key=order):
        split = max(room, key=room.__getitem__)
        groups[split].append(root)
        room[split] -= sizes[root]
    for split in reversed(room):  # even a handful of photos gives every split something
        donor = max(groups.values(), key=len)
        if not groups[split] and len(donor) > 1:
            donor.remove(smallest := min(donor, key=sizes.__getitem__))
            groups[split].append(smallest)
    return {root: split for split, roots in groups.items() for root in roots}


class Splitter:
    """Groups examples that share a photo, directly or through others, and deals whole groups to the splits.

    The examples wait in `spool`, a temporary file, so memory grows only with the number of photos.
    With `keep_keys`, `keys` tells what each photo is known by.
    """

    def __init__(
        self, spool: IO[bytes], excluded: dict[Key, str], check_images: bool, tally: Tally, keep_keys: bool = False
    ) -> None:
        self.keep_keys = keep_keys
        self.keys: dict[str, list[Key]] = {}
        self.held_out: dict[int, str] = {}  # the examples that the data set itself holds out, and their splits
        self.spool, self.excluded, self.check_images, self.tally = spool, excluded, check_images, tally
        self.offsets = array("q")  # of each example in the spool
        self.links = array("q"), array("q")  # pairs of examples that share a photo
        self.first_user: dict[Key, int] = {}
        self.excluded_photos: dict[str, str] = {}
        self.largest_group = 0
        self.folders: set[str] = set()

    def add(self, examples: Iterable[Example]) -> None:
        for batch in batched(examples, 512):
            hashes = _pixel_hashes(path for example in batch for path in example.images) if self.check_images else {}
            for example in batch:
                if (keys := self._keys(example, hashes)) is None:
                    continue
                index = len(self.offsets)
                if example.split in HELD_OUT:
                    self.held_out[index] = example.split
                self.links[0].extend(self.first_user.setdefault(key, index) for key in keys)
                self.links[1].extend([index] * len(keys))
                self.folders.update(path.rpartition("/")[0] or "/" for path in example.images)
                self.offsets.append(self.spool.tell())
                pickle.dump(example, self.spool)

    def _keys(self, example: Example, hashes: dict[str, bytes | UserError]) -> list[Key] | None:
        """What the example's photos are known by, or None if it has to be left out."""
        keys: list[Key] = []
        held_out = ""
        for path in example.images:
            content = hashes.get(path) or _digest(path)
            if isinstance(content, UserError):
                self.tally.reject(example.task, "missing or corrupt photo", f"{example.where}: {content}")
                return None
            own = _known_by(path, content, example.coco_id)
            if self.keep_keys:
                self.keys[path] = own
            if self.excluded and (row := next(filter(None, map(self.excluded.get, own)), None)):
                self.excluded_photos[path] = row
                held_out = f"{example.where}: {path} is in {row}"
            keys += own
        if held_out:
            self.tally.skip(example.task, EXCLUDED, held_out)
            return None
        return keys or [_digest(example.question)]  # without photos, it is a repeated question that could leak

    def usable_photos(self, examples: Sequence[Example]) -> Iterator[Example]:
        """Of examples that get no row, those whose photo is sound and not excluded. Their keys are kept."""
        hashes = _pixel_hashes(example.images[0] for example in examples) if self.check_images else {}
        for example in examples:
            path = example.images[0]
            if isinstance(content := hashes.get(path) or _digest(path), UserError):
                leave_out = self.tally.reject if example.split in HELD_OUT else self.tally.skip
                leave_out(example.task, "missing or corrupt photo", f"{example.where}: {content}")
                continue
            self.keys[path] = _known_by(path, content, example.coco_id)
            if row := next(filter(None, map(self.excluded.get, self.keys[path])), None):
                self.excluded_photos[path] = row
            else:
                yield example

    def assign(self, shares: dict[str, float], seed: int, val_share: float = 0) -> dict[str, array]:
        """The examples of each split, in the source's order. The same examples and seed give the same splits.

        Those that the data set holds out stay where they are, and the shares are those of the others.
        """
        self.first_user.clear()
        total = len(self.offsets)
        groups = connected_components(
            coo_array((np.ones(len(self.links[0]), bool), self.links), (total, total)), False
        )[1]
        roots = np.unique(groups, return_index=True)[1][groups].tolist()  # the first example of each one's group
        sizes = Counter(root for index, root in enumerate(roots) if index not in self.held_out)
        self.largest_group = max(sizes.values(), default=0)

        split_of = _deal(sizes, shares, seed)
        if val_share:  # dealt from what is not test, so that the test rows are the same without it
            shares = with_val(shares, val_share)
            rest = {split: share / (1 - shares["test"]) for split, share in shares.items() if split != "test"}
            split_of |= _deal({root: size for root, size in sizes.items() if split_of[root] != "test"}, rest, seed)

        members = {split: array("q") for split in shares}
        for index in range(total):
            members.setdefault(self.held_out.get(index) or split_of[roots[index]], array("q")).append(index)
        return members

    def photo_folder(self, outside: Path) -> str | None:
        """The folder that holds all the photos, unless that is within `outside`."""
        folder = Path(os.path.commonpath(list(self.folders)) if self.folders else outside).resolve()
        return None if folder.is_relative_to(outside.resolve()) else str(folder)

    def load(self, indices: Iterable[int]) -> Iterator[Example]:
        for index in indices:
            self.spool.seek(self.offsets[index])
            yield pickle.load(self.spool)
