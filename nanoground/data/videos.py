"""Which photos are frames of one video. Their file names give an order, and their look decides."""

import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nanoground.data.copies import bits_apart
from nanoground.data.fingerprints import ROBOFLOW_NAME

MIN_ALIKE_SHARE = 0.4  # of the steps from one file to the next, before a series is a video
MIN_ALIKE_STEPS = 6  # where the path does not say video; fewer could be alike by chance
CUT_FACTOR = 2.5  # a step that is this many times the usual one begins another video

# The frame's number follows the word "frame", or else it is the last number in the name.
_NUMBERED = re.compile(r"(?P<before>.*frame[ _-]?|.*?(?=\d+\D*$))(?P<number>\d{1,18})(?P<after>.*)")
_VIDEO_WORD = re.compile(r"video|frame|(?<![a-z])(mp4|avi|mov|mkv|webm|mpe?g|wmv|vid|clip)(?![a-z])")
_SPLIT_FOLDER = re.compile(r"/(train(ing)?|val(id|idation)?|test(ing)?)(?=/)", re.IGNORECASE)

Frame = list[int]  # the photos with one frame number; Roboflow keeps several copies of a frame


class Series(NamedTuple):
    """What the paths of numbered files have in common."""

    folder: str
    before: str  # the file name up to the number
    after: str


def find_videos(
    paths: Sequence[str], fingerprints: np.ndarray, known_frames: Collection[int]
) -> dict[tuple, list[Frame]]:
    """Returns the frames of each video in order, under a name that stays the same as the data set grows or moves.

    `fingerprints` are those of `paths`. `known_frames` holds the positions of the paths that the source calls frames.
    """
    all_series = _numbered_series(paths)
    folder_counts = Counter((series.before, series.after) for series in all_series)
    unrelated_bits = _unrelated_bits(fingerprints["hash"][fingerprints["area"] != 0])
    videos: dict[tuple, list[Frame]] = {}
    for series, by_number in all_series.items():
        if len(by_number) < 2:
            continue
        numbers = sorted(by_number)
        frames = [by_number[number] for number in numbers]
        if frames[0][0] in known_frames:
            starts = [0]
        else:
            starts = _video_starts(series, fingerprints[[frame[0] for frame in frames]], unrelated_bits)
        # Folders get moved, so the folder is part of the name only where two videos would otherwise share one.
        file_name = (series.before, series.after)
        name = tuple(series) if folder_counts[file_name] > 1 else file_name
        for start, end in pairwise([*starts, len(frames)]):
            if end - start > 1:
                videos[*name, numbers[start] if start else None] = frames[start:end]
    return videos


def _numbered_series(paths: Sequence[str]) -> dict[Series, dict[int, Frame]]:
    """Groups the paths that differ only in one number. Returns, for each series, the positions with each number."""
    folders = {path.rpartition("/")[0] or "/" for path in paths}
    common_folder = os.path.commonpath(folders) if folders else ""
    all_series: dict[Series, dict[int, Frame]] = {}
    for position, path in enumerate(paths):
        folder, _, file_name = path.rpartition("/")
        roboflow_name = ROBOFLOW_NAME.match(file_name)
        stem = roboflow_name[1] if roboflow_name else os.path.splitext(file_name)[0]
        stem = re.sub(r"mp4|m4v", "video", stem.lower())  # their 4 is no frame number
        if match := _NUMBERED.fullmatch(stem):
            # A data set's own splits scatter a video over train/, valid/ and test/.
            folder = _SPLIT_FOLDER.sub("", folder[len(common_folder) :] + "/")
            by_number = all_series.setdefault(Series(folder, match["before"], match["after"]), {})
            by_number.setdefault(int(match["number"]), []).append(position)
    return all_series


def _video_starts(series: Series, fingerprints: np.ndarray, unrelated_bits_in_set: float) -> list[int]:
    """Returns the positions at which a video begins in a series' fingerprints, or [] if they are separate stills.

    In a video, a frame is more like the next one than like distant ones, and a large jump begins another video.
    If the path has a word such as "video", the series is never cut, and its frames need only be more alike than the
    data set's other photos, which differ by `unrelated_bits_in_set`. That finds a video that barely moves.
    """
    says_video = bool(_VIDEO_WORD.search(" ".join(series).lower()))
    if not fingerprints["area"].all():  # the photos were not read, so the path is all that we have
        return [0] if says_video else []

    hashes = fingerprints["hash"]
    steps = bits_apart(hashes[1:], hashes[:-1])
    if says_video:
        is_alike = steps < max(_unrelated_bits(hashes), unrelated_bits_in_set)
        return [0] if is_alike.mean() >= MIN_ALIKE_SHARE else []

    is_alike = steps < _unrelated_bits(hashes)
    if is_alike.mean() < MIN_ALIKE_SHARE or is_alike.sum() < MIN_ALIKE_STEPS:
        return []
    usual_step = np.quantile(steps, MIN_ALIKE_SHARE, method="lower")
    is_cut = ~is_alike & (steps > CUT_FACTOR * usual_step)
    return [0, *(np.flatnonzero(is_cut) + 1).tolist()]


def _unrelated_bits(hashes: np.ndarray) -> float:
    """Returns how many bits unrelated hashes differ by: the 10th percentile over pairs far apart in the list."""
    if len(hashes) == 0:
        return 0
    shifts = [round(len(hashes) * share) for share in (0.25, 0.33, 0.41, 0.5)]
    distances = [bits_apart(hashes, np.roll(hashes, shift, axis=0)) for shift in shifts]
    return float(np.quantile(distances, 0.1))


def neighbours(frames: list[Frame]) -> list[tuple[int, int]]:
    """Returns pairs of photos that link each frame of a video, with all its copies, to the two frames after it."""
    pairs = []
    for position, frame in enumerate(frames):
        for later_frame in frames[position + 1 : position + 3]:
            pairs += [(frame[0], photo) for photo in later_frame]
            pairs += [(photo, later_frame[0]) for photo in frame[1:]]
    return pairs
