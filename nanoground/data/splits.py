"""Splits that share no photo and no video with each other, and no photo with an evaluation file."""

import os
import pickle
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from nanoground.data import fingerprints, videos
from nanoground.data.examples import Example, Tally
from nanoground.data.fingerprints import FINGERPRINT, stable_hash
from nanoground.data.rows import batched, read_rows
from nanoground.errors import UserError, warn

OWN_SPLITS = ("train", "val", "test")
SPLIT_NAMES = {name: name for name in OWN_SPLITS}
SPLIT_NAMES |= {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
HELD_OUT = ("val", "test")
EXCLUDED = "row whose photo is in an evaluation file"
VIDEO_TASKS = ("Object_Tracking",)  # whose photos are frames, whatever their names
HUGE_GROUP = 10_000  # photos. Such a group is for training: by chance it could make most of the rows a test


def split_named(path: Path) -> str:
    """val for valid/images and for instances_val2017.json; "" for a path that names no split, or two."""
    splits = {SPLIT_NAMES[word] for word in re.findall("[a-z]+", str(path).lower()) if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else ""


def _groups(count: int, *pairs: np.ndarray) -> np.ndarray:
    """A number for each of `count` things, equal for those that the [2, n] `pairs` link, directly or through others."""
    first, second = np.concatenate(pairs, 1)
    return connected_components(coo_array((np.ones(len(first), bool), (first, second)), (count, count)), False)[1]


class Splitter:
    """Groups examples that share a photo, a copy or a video, and deals whole groups to the splits.

    The examples wait in `spool`, a temporary file, so memory grows only with the number of photos.
    """

    def __init__(self, examples: Iterable[Example], spool: IO[bytes], check_images: bool, tally: Tally) -> None:
        self.spool, self.check_images, self.tally = spool, check_images, tally
        self.numbers: dict[str, int] = {}  # of the photos, by path
        self.own: dict[str, str] = {}  # the data set's own splits that are followed, and what each is used as
        self.notes: list[str] = []
        self.offsets, self.places = array("q"), []  # of each example: where it is in the spool, and its own split
        answered, uses, entries, frames = bytearray(), array("q"), bytearray(), set()
        names: dict[int, int] = {}  # of photos whose file names hide their COCO ids
        for batch in batched(examples, 512):
            new = (path for example in batch for path in example.images if path not in self.numbers)
            read = fingerprints.in_threads(fingerprints.fingerprint, new if check_images else ())
            for example in batch:
                if error := next((e for e in map(read.get, example.images) if isinstance(e, UserError)), None):
                    tally.reject(example.task, "missing or corrupt photo", f"{example.where}: {error}")
                    continue
                # Without photos, it is a repeated question that could leak.
                for path in example.images or [f"/{stable_hash(example.question)}.question"]:
                    if path not in self.numbers:
                        self.numbers[path] = len(self.numbers)
                        entries += found if isinstance(found := read.get(path), bytes) else fingerprints.unread(path)
                    if example.coco_id is not None:
                        names[self.numbers[path]] = fingerprints.name_key(path, example.coco_id)
                    uses.extend((len(self.offsets), self.numbers[path]))
                    if example.task in VIDEO_TASKS:
                        frames.add(self.numbers[path])
                answered.append(bool(example.answer))
                self.places.append(example.split)
                self.offsets.append(spool.tell())
                pickle.dump(example, spool)

        self.paths, self.photos = list(self.numbers), np.frombuffer(entries, FINGERPRINT)
        self.photos["name"][list(names)] = list(names.values())
        self.user, self.used = np.array(uses).reshape(-1, 2).T  # an example, and one of its photos
        self.first_photo = self.used[np.unique(self.user, return_index=True)[1]]
        self.answered, self.kept = np.array(answered, bool), np.ones(len(answered), bool)
        self.copies = fingerprints.copies(self.photos, self.photos)
        self.original = _groups(len(self.photos), self.copies)  # equal for the copies of a photo
        self.shots = videos.shots(self.paths, self.photos, frames)
        pairs = [pair for shot in self.shots.values() for pair in videos.neighbours(shot)]
        self.neighbours = np.array(pairs, int).reshape(-1, 2).T

    def original_of(self, path: str) -> int:
        return self.original[self.numbers[path]]

    def load(self, indices: Iterable[int]) -> Iterator[Example]:
        for index in indices:
            self.spool.seek(self.offsets[index])
            yield pickle.load(self.spool)

    def _leave_out(self, indices: Iterable[int], reason: str) -> None:
        indices = [index for index in dict.fromkeys(indices) if self.kept[index]]
        self.kept[indices] = False
        for example in self.load(indices):
            self.tally.skip(example.task, reason, f"{example.where}: {', '.join(example.images)}")

    def exclude(self, files: Sequence[str]) -> dict[str, str]:
        """Leave out the examples that show a photo of these evaluation files. Returns each such photo's row there."""
        rows = {image: row.where for file in files for row in read_rows(file, False) for image in row.images}
        views, paths = fingerprints.every_view(rows, self.check_images)
        if unknown := rows.keys() - {path for path, view in zip(paths, views) if view["file_size"] or view["name"]}:
            unread = f"--exclude: {len(unknown):,} of its {len(rows):,} photos were not read and have no COCO id"
            if self.check_images:
                raise UserError(f"{unread}, so copies would stay. Restore them, or drop their rows: {min(unknown)}")
            warn(f"{unread}, so only their paths are matched")
        theirs, ours = fingerprints.copies(views, self.photos)
        where = dict(zip(self.original[ours].tolist(), (rows[paths[index]] for index in theirs)))
        found = np.isin(self.original, list(where))
        self._leave_out(self.user[found[self.used]], EXCLUDED)
        return {self.paths[index]: where[self.original[index]] for index in np.flatnonzero(found)}

    def follow_own_splits(self, val_as_test: bool) -> None:
        """Unless there is only one. Of the copies of a photo, those in the last of train, val and test stay."""
        places, original = np.array(self.places)[self.user], self.original[self.used]
        photos = {split: set(original[places == split]) for split in OWN_SPLITS if split in self.places}
        own = {split: next(first for first in photos if photos[first] <= photos[split]) for split in photos}
        self.notes += [
            f"the data set's {split} split has all the photos of its {first} split, so it counts as none"
            for split, first in own.items()
            if split != first
        ]
        if len(set(own.values())) < 2:
            return
        if "test" not in own.values():
            own = {split: "test" if val_as_test and used == "val" else used for split, used in own.items()}
            instead = "its val split is test.parquet" if val_as_test else "test.parquet is empty: score val.parquet"
            self.notes.append(f"the data set has no test split, so {instead}")
        if "train" not in own:
            self.notes.append("the data set has no train split, so sft.parquet and grpo.parquet are empty")
        self.own, self.places = own, [own.get(place, "") for place in self.places]
        rank = np.array([("", *OWN_SPLITS).index(place) for place in self.places])
        highest = np.zeros(len(self.photos), int)
        np.maximum.at(highest, original, rank[self.user])
        self._leave_out(np.flatnonzero(rank == 0), "photo that is in none of the data set's splits; list it in one")
        self._leave_out(self.user[rank[self.user] < highest[original]], "photo that is held out too, or a copy of one")

    def assign(self, shares: dict[str, float], seed: int) -> dict[str, np.ndarray]:
        """The examples of each split, in the source's order. `shares` divide those that the set does not hold out."""
        fixed = np.array([place if self.own and place in HELD_OUT else "" for place in self.places], "U4")
        free = self.kept & (fixed == "")
        together = np.stack([self.first_photo[self.user], self.used])[:, free[self.user]]
        # Frames need to stay together only against a split that is scored. SFT and GRPO both gain from every video.
        with_videos = any(shares.get(split) for split in HELD_OUT)
        group = _groups(len(self.photos), self.copies, together, *[self.neighbours] * with_videos)
        dealt, of_example = np.unique(group[self.first_photo[free]], return_inverse=True)
        keys = self._keys(group, with_videos)[dealt].tolist()
        draws = np.array([stable_hash(seed, key) % 2**53 / 2**53 for key in keys])
        draws[np.bincount(group)[dealt] > HUGE_GROUP] = 1
        has_answer = np.isin(range(len(dealt)), of_example[self.answered[free]])
        fixed[free] = self._deal(draws, has_answer if has_answer.any() else ~has_answer, shares)[of_example]

        got = {split: np.mean(fixed[free] == split) for split in shares} if free.any() else shares
        if any(abs(got[split] - share) > 0.05 or (share and not got[split]) for split, share in shares.items()):
            found, wanted = ("/".join(f"{100 * share:.0f}" for share in one.values()) for one in (got, shares))
            self.notes.append(
                f"{'/'.join(shares)} got {found}% and not {wanted}%: each of {len(dealt):,} group(s) of copies, "
                "neighbouring frames and photos of one row goes whole to the split that it draws with --seed, and the "
                f"largest is {np.bincount(of_example).max() / free.sum():.0%} of all"
            )
        splits = [split for split in ("sft", "grpo", *HELD_OUT) if split in shares or split in self.own.values()]
        return {split: np.flatnonzero(self.kept & (fixed == split)) for split in splits}

    def _keys(self, group: np.ndarray, with_videos: bool) -> np.ndarray:
        """What each group draws with. It stays as the group grows: a video's name, an original's, or its best copy."""
        photos, named = self.photos, self.photos["name"] != 0
        keys, rank = np.where(named, photos["name"], photos["pixels"]), np.where(named, 1, 2)
        for index in np.flatnonzero(~named & (photos["file_size"] == 0)):  # not read, and its folder may move
            keys[index] = stable_hash(self.paths[index].split("/")[-2:]) % 2**64
        for name, shot in self.shots.items() if with_videos else ():
            keys[shot[0]], rank[shot[0]] = stable_hash(name) % 2**64, 0
        worse = [np.where(rank == 2, -photos[size].astype(int), 0) for size in ("file_size", "area")]
        order = np.lexsort([keys, *worse, rank])
        return keys[order[np.unique(group[order], return_index=True)[1]]]

    def _deal(self, draws: np.ndarray, counts: np.ndarray, shares: dict[str, float]) -> np.ndarray:
        """The split of each draw from 0 to 1. One that would get no group that `counts` takes the nearest."""
        asked = [split for split in ("test", "val", "grpo", "sft") if shares.get(split)]  # so test ignores the others
        asked = asked[:-1][: max(counts.sum() - 1, 0)] + asked[-1:]  # with too few groups, training has the first
        order = np.argsort(draws, kind="stable")
        counted, least = np.flatnonzero(counts[order]), np.arange(1, len(asked))
        cuts = np.searchsorted(draws[order], np.cumsum([shares[split] for split in asked[:-1]]))
        before = np.searchsorted(counted, cuts)  # must grow by at least one from cut to cut, and leave one over
        needed = np.maximum.accumulate(np.maximum(before - least, 0)).clip(max=len(counted) - len(asked)) + least
        if (needed != before).any():
            self.notes.append("a split that drew nothing took a group from the next, which may move as the set grows")
        cuts = np.where(needed == before, cuts, counted[needed])
        return np.array(asked)[np.searchsorted(cuts, np.argsort(order), "right")]

    def beside_training(self, members: dict[str, np.ndarray], split: str) -> int:
        """How many photos of a held-out split have a neighbouring frame in training."""
        trained = self.used[np.isin(self.user, np.concatenate([members["sft"], members["grpo"]]))]
        pairs = self.original[np.concatenate([self.neighbours, self.neighbours[::-1]], 1)]
        own = np.unique(self.used[np.isin(self.user, members[split])])
        return int(np.isin(self.original[own], pairs[0, np.isin(pairs[1], self.original[trained])]).sum())

    def photo_folder(self, outside: Path) -> str | None:
        """The folder that holds all the photos, unless that is within `outside`."""
        folders = {path.rpartition("/")[0] or "/" for path in self.paths if not path.endswith(".question")}
        folder = Path(os.path.commonpath(folders) if folders else outside).resolve()
        return None if folder.is_relative_to(outside.resolve()) else str(folder)
