"""Splits that share no photo with each other or with an evaluation file.

One rule holds throughout: a guess may keep photos together, and only proof may drop one. A name, a number or a likeness
can put two photos into one split. A photo is left out only if it is proven to be the same picture as a held-out one.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from nanoground.data import videos
from nanoground.data.copies import MAX_ALIKE, Views, compare_files, every_view, pairs_by_key
from nanoground.data.dealing import Groups, deal
from nanoground.data.examples import Tally
from nanoground.data.fingerprints import ROBOFLOW_NAME, digest, stable_hash
from nanoground.data.rows import read_rows
from nanoground.data.spool import Spool
from nanoground.errors import UserError, warn

OWN_SPLITS = ("train", "val", "test")
SPLIT_NAMES = {name: name for name in OWN_SPLITS}
SPLIT_NAMES |= {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
HELD_OUT = ("val", "test")
EXCLUDED = "row whose photo is in an evaluation file"


def split_named(path: Path) -> str:
    """Returns the split that a path names: "val" for valid/images. For a path that names none, or two, it is ""."""
    splits = {SPLIT_NAMES[word] for word in re.findall("[a-z]+", str(path).lower()) if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else ""


def _linked_groups(count: int, *links: np.ndarray) -> np.ndarray:
    """Returns a group number for each of `count` photos, equal for those that a chain of [2, n] `links` connects."""
    first, second = np.hstack(links)
    graph = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    return connected_components(graph, directed=False)[1]


class Exclusion(NamedTuple):
    """What `--exclude` found. Both map a photo's path to the row of an evaluation file that it matches."""

    copies: dict[str, str]  # which were left out
    lookalikes: dict[str, str]  # which stay, since nothing proves that they are the same picture


class Splitter:
    """Decides which of a source's examples are kept, and in which split.

    Links between photos are arrays of shape [2, pairs] that hold the photos' numbers in the spool.
    """

    def __init__(self, spool: Spool, tally: Tally) -> None:
        self.spool = spool
        self.tally = tally
        self.kept = np.ones(len(spool.offsets), bool)  # of each example
        self.own: dict[str, str] = {}  # the data set's own splits that are followed, and what each is used as
        self.notes: list[str] = []  # for the user, on each departure from what was asked for

        photo_count = len(spool.photos)
        self.views = Views(spool.photos, spool.paths, [None] * photo_count)
        self.copies, self.lookalikes = compare_files(self.views, self.views)
        self.original = _linked_groups(photo_count, self.copies)  # of each photo; equal for proven copies
        self.names = self._distinctive_names()
        self.videos = videos.find_videos(spool.paths, spool.photos, spool.known_frames)
        neighbours = [pair for frames in self.videos.values() for pair in videos.neighbours(frames)]
        self.neighbours = np.array(neighbours, int).reshape(-1, 2).T

    def _distinctive_names(self) -> np.ndarray:
        """Returns each photo's original name as a digest, or 0 if it has none.

        A name that more than MAX_ALIKE photos and more than a tenth of all share, such as image.jpg, also gives 0.
        """
        names = self.spool.photos["name"]
        _, name_numbers, counts = np.unique(names, return_inverse=True, return_counts=True)
        is_common = counts[name_numbers] > max(MAX_ALIKE, len(names) / 10)
        return np.where(is_common, 0, names)

    def _namesakes(self) -> np.ndarray:
        """Links the photos that have the same original name.

        Roboflow's names always count. A name of 12 digits may be a COCO id or a counter, so it counts only if the
        photos were not read.
        """
        names = self.names
        if self.spool.check_images:
            is_roboflows = [bool(ROBOFLOW_NAME.match(path.rpartition("/")[2])) for path in self.spool.paths]
            names = np.where(is_roboflows, names, 0)
        return pairs_by_key(names, names)

    def _few_lookalikes(self) -> np.ndarray:
        """Links the photos that look alike, except in groups of over MAX_ALIKE, as from a fixed camera."""
        group = _linked_groups(len(self.original), self.original[self.lookalikes])  # copies count as one photo
        is_few = np.bincount(group)[group] <= MAX_ALIKE
        return self.lookalikes[:, is_few[self.original[self.lookalikes[0]]]]

    def original_of(self, path: str) -> int:
        """Returns a number that is the same for a photo and its proven copies."""
        return self.original[self.spool.photo_numbers[path]]

    def _leave_out(self, examples: np.ndarray, reason: str) -> None:
        """Drops the examples with these numbers, and counts each one that was still kept."""
        examples = np.unique(examples[self.kept[examples]])
        self.kept[examples] = False
        for example in self.spool.load(examples):
            self.tally.skip(example.task, reason, f"{example.where}: {', '.join(example.images)}")

    def exclude(self, files: Sequence[str]) -> Exclusion:
        """Leaves out the examples that show a photo of these evaluation files, or a proven copy of one."""
        rows_by_original: dict[int, str] = {}
        rows_by_lookalike: dict[int, str] = {}
        for file in files:
            rows_by_path = {path: row.where for row in read_rows(file, check_images=False) for path in row.images}
            views = every_view(list(rows_by_path), file, read=self.spool.check_images)
            self._check_recognisable(views, file)
            copies, lookalikes = compare_files(self.views, views)
            rows_by_original |= {self.original[photo]: rows_by_path[views.paths[view]] for photo, view in copies.T}
            rows_by_lookalike |= {photo: rows_by_path[views.paths[view]] for photo, view in lookalikes.T}

        is_copy = np.isin(self.original, list(rows_by_original))
        self._leave_out(self.spool.use_example[is_copy[self.spool.use_photo]], EXCLUDED)
        paths = self.spool.paths
        return Exclusion(
            copies={paths[photo]: rows_by_original[self.original[photo]] for photo in np.flatnonzero(is_copy)},
            lookalikes={paths[photo]: row for photo, row in rows_by_lookalike.items() if not is_copy[photo]},
        )

    def _check_recognisable(self, views: Views, file: str) -> None:
        """Refuses an evaluation file with a photo that was not read and has no COCO id, since its copies would stay."""
        is_recognisable = (views.photos["area"] != 0) | (views.photos["coco_id"] != 0)
        all_paths = set(views.paths)
        unknown_paths = all_paths - {views.paths[view] for view in np.flatnonzero(is_recognisable)}
        if not unknown_paths:
            return
        problem = (
            f"--exclude {file}: {len(unknown_paths):,} of its {len(all_paths):,} photos were not read and have no "
            "COCO id"
        )
        if self.spool.check_images:
            raise UserError(f"{problem}, so copies would stay. Restore them, or drop their rows: {min(unknown_paths)}")
        warn(f"{problem}, so only their paths are matched")

    def follow_own_splits(self, val_as_test: bool) -> None:
        """Takes over the data set's own splits, if it has at least two that differ. Examples in no split are left out.

        Where copies of a photo lie in several splits, only those in the last of train, val and test stay.
        With `val_as_test`, a data set that has no test split has its val split used as test.
        """
        own = self._distinct_own_splits()
        if len(set(own.values())) < 2:
            return
        if "test" not in own.values():
            if val_as_test:
                own = {split: "test" if used_as == "val" else used_as for split, used_as in own.items()}
            instead = "its val split is test.parquet" if val_as_test else "test.parquet is empty: score val.parquet"
            self.notes.append(f"the data set has no test split, so {instead}")
        if "train" not in own:
            self.notes.append("the data set has no train split, so sft.parquet and grpo.parquet are empty")
        self.own = own

        spool = self.spool
        ranks = {split: OWN_SPLITS.index(used_as) for split, used_as in own.items()}
        example_rank = np.array([ranks.get(split, -1) for split in spool.own_splits])
        self._leave_out(
            np.flatnonzero(example_rank < 0), "photo that is in none of the data set's splits; list it in one"
        )
        use_rank = example_rank[spool.use_example]
        use_original = self.original[spool.use_photo]
        highest_rank = np.zeros(len(spool.photos), int)  # of each original
        np.maximum.at(highest_rank, use_original, use_rank)
        is_outranked = use_rank < highest_rank[use_original]
        self._leave_out(spool.use_example[is_outranked], "photo that is held out too, or a copy of one")

    def _distinct_own_splits(self) -> dict[str, str]:
        """Maps each of the data set's splits to itself. A split with every photo of an earlier one maps to that one."""
        spool = self.spool
        use_split = np.array(spool.own_splits)[spool.use_example]
        use_original = self.original[spool.use_photo]
        originals = {split: set(use_original[use_split == split]) for split in OWN_SPLITS if split in spool.own_splits}
        own = {}
        for split in originals:
            own[split] = next(first for first in originals if originals[first] <= originals[split])
            if own[split] != split:
                self.notes.append(
                    f"the data set's {split} split has all the photos of its {own[split]} split, so it counts as none"
                )
        return own

    def assign(self, shares: dict[str, float], seed: int) -> dict[str, np.ndarray]:
        """Returns the numbers of each split's examples, in the source's order.

        `shares` divide the examples that the data set does not hold out itself.
        """
        held_out = {split: used_as for split, used_as in self.own.items() if used_as in HELD_OUT}
        example_split = np.array([held_out.get(split, "") for split in self.spool.own_splits], "U4")
        is_free = self.kept & (example_split == "")
        if is_free.any():
            example_split[is_free] = self._deal(is_free, shares, seed)
        splits = [split for split in ("sft", "grpo", *HELD_OUT) if split in shares or split in held_out.values()]
        return {split: np.flatnonzero(self.kept & (example_split == split)) for split in splits}

    def _deal(self, is_free: np.ndarray, shares: dict[str, float], seed: int) -> np.ndarray:
        """Groups the examples for which `is_free` holds, and deals the groups. Returns each such example's split.

        A group joins the photos of one example, proven copies, and photos with the same original name. If val or test
        has a share, it also joins a video's frames and a few lookalikes.
        """
        spool = self.spool
        first_photo = spool.use_photo[np.unique(spool.use_example, return_index=True)[1]]  # of each example
        in_one_example = np.stack([first_photo[spool.use_example], spool.use_photo])[:, is_free[spool.use_example]]
        links = [in_one_example, self.copies, self._namesakes()]
        # Similar photos need to stay together only against a split that is scored. SFT and GRPO both gain from them.
        keeps_videos = any(shares.get(split) for split in HELD_OUT)
        if keeps_videos:
            links += [self.neighbours, self._few_lookalikes()]
        photo_group = _linked_groups(len(spool.photos), *links)

        dealt_groups, example_group = np.unique(photo_group[first_photo[is_free]], return_inverse=True)
        keys = self._group_keys(photo_group, keeps_videos)[dealt_groups].tolist()
        groups = Groups(
            draws=np.array([stable_hash(seed, key) % 2**53 / 2**53 for key in keys]),
            examples=np.bincount(example_group),
            photos=np.bincount(photo_group)[dealt_groups],
            has_answer=np.bincount(example_group, weights=spool.has_answer[is_free]) > 0,
        )
        group_split, notes = deal(groups, shares)
        self.notes += notes
        self._note_missed_shares(group_split[example_group], shares, groups)
        return group_split[example_group]

    def _group_keys(self, photo_group: np.ndarray, keeps_videos: bool) -> np.ndarray:
        """Returns the number from which each group's draw is made. It stays the same as the group gains photos.

        It comes from a video's name, or else from an original's name, or else from the pixels of the best copy.
        """
        photos = self.spool.photos
        by_video, by_name, by_pixels = range(3)
        kinds = np.where(self.names != 0, by_name, by_pixels)
        keys = np.where(self.names != 0, self.names, photos["pixels"])
        for photo in np.flatnonzero((kinds == by_pixels) & (photos["area"] == 0)):
            # This photo was not read. We take only the end of its path, since the data set's folder may move.
            keys[photo] = digest(self.spool.paths[photo].split("/")[-2:])
        if keeps_videos:
            for name, frames in self.videos.items():
                keys[frames[0]] = digest(name)
                kinds[frames[0]] = by_video

        # The best copy is the largest picture, and among those the largest file. `lexsort` sorts by its last key first.
        area = np.where(kinds == by_pixels, photos["area"].astype(int), 0)
        file_size = np.where(kinds == by_pixels, photos["file_size"].astype(int), 0)
        best_first = np.lexsort([keys, -file_size, -area, kinds])
        first_of_each_group = np.unique(photo_group[best_first], return_index=True)[1]
        return keys[best_first[first_of_each_group]]

    def _note_missed_shares(self, example_split: np.ndarray, shares: dict[str, float], groups: Groups) -> None:
        """Adds a note if a split with a share is empty, or if any is over 5 percentage points from its share."""
        got = {split: np.mean(example_split == split) for split in shares}
        is_off = any(abs(got[split] - share) > 0.05 for split, share in shares.items())
        is_empty = any(share > 0 and got[split] == 0 for split, share in shares.items())
        if not (is_off or is_empty):
            return
        got_text = "/".join(f"{100 * share:.0f}" for share in got.values())
        asked_text = "/".join(f"{100 * share:.0f}" for share in shares.values())
        cause = f"Each photo draws its split at random, so with only {len(groups.draws):,} photos the shares are rough"
        if groups.photos.max() > 1:
            cause = (
                f"Photos that belong together, such as a video's frames, stay in one split. There are "
                f"{len(groups.draws):,} such groups, and the largest is "
                f"{groups.examples.max() / groups.examples.sum():.0%} of the data"
            )
        self.notes.append(f"{'/'.join(shares)} got {got_text}% and not {asked_text}%. {cause}")

    def neighbours_in_training(self, members: dict[str, np.ndarray], split: str) -> int:
        """Counts the photos of a held-out split that have a neighbouring frame of their video in training."""
        return self._linked_to_training(self.neighbours, members, split)

    def lookalikes_in_training(self, members: dict[str, np.ndarray], split: str) -> int:
        """Counts the photos of a held-out split that resemble a training photo, without being a proven copy of it."""
        return self._linked_to_training(self.lookalikes, members, split)

    def _linked_to_training(self, links: np.ndarray, members: dict[str, np.ndarray], split: str) -> int:
        """Counts the photos of a split that `links` tie to a training photo. `members` is the result of `assign`."""
        trained = self.original[self.spool.photos_of(np.concatenate([members["sft"], members["grpo"]]))]
        held_out = self.original[self.spool.photos_of(members[split])]
        first, second = self.original[np.hstack([links, links[::-1]])]
        return int(np.isin(held_out, first[np.isin(second, trained)]).sum())
