"""Which photos are neighbouring frames of a video. Their names give the order; a word or their look says "video"."""

import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np

from nanoground.data.fingerprints import ROBOFLOW_NAME, bits_apart, coco_id

_NUMBERED = re.compile(r"(.*frame[ _-]?|.*?(?=\d+\D*$))(\d{1,18})(.*)")  # the last number, unless one is the frame's
_VIDEO_WORD = re.compile(r"video|frame|(?<![a-z])(mp4|avi|mov|mkv|webm|mpe?g|wmv|vid|clip)(?![a-z])")
_SPLIT_FOLDER = re.compile(r"/(train(ing)?|val(id|idation)?|test(ing)?)(?=/)", re.IGNORECASE)
MIN_ALIKE = 6  # pairs of frames, before their look alone makes a video

Shot = list[list[int]]  # the photos of each frame number, in order: Roboflow keeps several copies of a frame


def shots(paths: Sequence[str], photos: np.ndarray, known_frames: Collection[int]) -> dict[tuple, Shot]:
    """Each unbroken stretch of a video, under a name that stays as the set grows or moves."""
    home = len(os.path.commonpath({path.rpartition("/")[0] or "/" for path in paths})) if paths else 0
    series: dict[tuple, dict[int, list[int]]] = {}
    for index, path in enumerate(paths):
        folder, _, name = path.rpartition("/")
        stem = original[1] if (original := ROBOFLOW_NAME.match(name)) else os.path.splitext(name)[0]
        if (match := _NUMBERED.fullmatch(re.sub(r"mp4|m4v", "video", stem.lower()))) and coco_id(path) is None:
            place = _SPLIT_FOLDER.sub("", folder[home:] + "/")  # a set's own splits scatter a video over folders
            series.setdefault((place, match[1], match[3]), {}).setdefault(int(match[2]), []).append(index)

    found: dict[tuple, Shot] = {}
    folders = Counter(key[1:] for key in series)  # a video is named by its folder only where it has to be
    for key, by_number in series.items():
        if len(numbers := sorted(by_number)) < 2:
            continue
        frames = [by_number[number] for number in numbers]
        named = frames[0][0] in known_frames or _VIDEO_WORD.search(" ".join(key).lower())
        starts = [0] if named else _starts([frame[0] for frame in frames], photos)
        video = key if folders[key[1:]] > 1 else key[1:]
        for start, end in pairwise([*starts, len(frames)]):
            if end - start > 1:
                found[*video, numbers[start] if start else None] = frames[start:end]
    return found


def _starts(frames: list[int], photos: np.ndarray) -> list[int]:
    """Where shots begin. There is none in stills that are merely numbered: the next is no more alike than any other."""
    if len(frames) <= MIN_ALIKE or not photos["area"][frames].all():
        return []
    hashes = photos["hash"][frames]
    steps = bits_apart(hashes[1:], hashes[:-1])
    far = [bits_apart(hashes, np.roll(hashes, round(len(frames) * share), 0)) for share in (0.25, 0.33, 0.41, 0.5)]
    alike = steps < np.quantile(far, 0.1)
    if alike.sum() < max(MIN_ALIKE, 0.4 * len(steps)):
        return []
    usual = np.quantile(steps, 0.4, method="lower")  # where the camera moves fast, no step stands out as a cut
    return [0, *(1 + np.flatnonzero(~alike & (steps > 2.5 * usual))).tolist()]


def neighbours(shot: Shot) -> list[tuple[int, int]]:
    """Pairs of photos that are at most two places apart."""
    pairs = []
    for frame, later in (*zip(shot, shot[1:]), *zip(shot, shot[2:])):
        pairs += [(frame[0], photo) for photo in later] + [(photo, later[0]) for photo in frame[1:]]
    return pairs
