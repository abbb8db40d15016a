"""Which photos are the same picture, and which only look alike. A guess names candidates; only proof makes a copy.

Functions here return pairs as an array of shape [2, pairs]: positions in `fingerprints`, and positions in `among`.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.spatial import KDTree

from nanoground.data.fingerprints import FINGERPRINT, THREADS, coco_id, read_fingerprints, unread
from nanoground.data.images import load_image
from nanoground.errors import UserError
from nanoground.reading import read_json

# Two photos look alike if their perceptual hashes and their mean colours are this close.
MAX_HASH_BITS = 40
MAX_COLOUR_STEP = 8
# More photos than this that look alike are views of a fixed camera, or forms, rather than copies of one photo.
MAX_ALIKE = 10
# Resizing and compression explain these differences, in levels of 0 to 255.
MAX_GREY_CHANGE = 40  # in the brightness of a region of 2×2 pixels
MAX_COLOUR_CHANGE = 16  # in a colour of a region of 16×16 pixels
MAX_CHECKSUM_CHANGE = 12  # in any checksum of the field "sketch". A heavily compressed copy may reach twice that

_FILES_COMPARED = 3  # for each photo, so that the time grows only in step with the number of photos


class Views(NamedTuple):
    """Fingerprints, in `photos`, each with the path of its file and the flip or rotation that was applied to it."""

    photos: np.ndarray
    paths: Sequence[str]
    turns: Sequence[Image.Transpose | None]

    def load(self, position: int) -> Image.Image:
        """Reads the image that the fingerprint at this position describes."""
        image = load_image(self.paths[position])
        turn = self.turns[position]
        return image if turn is None else image.transpose(turn)


class Matches(NamedTuple):
    """The pairs that a comparison found."""

    copies: np.ndarray  # proven to be the same picture
    lookalikes: np.ndarray  # alike, whether or not they are copies too


def every_view(paths: Sequence[str], rows_file: str, read: bool = True) -> Views:
    """Returns all the fingerprints by which the photos of a rows file could be recognised elsewhere.

    Each photo gets one as it is, one for each of the seven flips and rotations, and one from its path alone. A photo
    that cannot be read gets only the last. With `read=False`, no photo is read.
    """
    all_turns = list(Image.Transpose)
    read_photos = read_fingerprints(paths if read else (), all_turns)
    is_from_coco = _is_refcoco(Path(rows_file))
    fingerprints = [np.zeros(0, FINGERPRINT)]
    view_paths: list[str] = []
    turns: list[Image.Transpose | None] = []
    for path in paths:
        views = unread(path)
        read_views = read_photos.get(path)
        if isinstance(read_views, np.ndarray):
            views["name"] = 0  # the other views carry the name, together with the look that may refute it
            views = np.concatenate([read_views, views])
            turns += [None, *all_turns]
        turns.append(None)
        if is_from_coco:
            views["coco_id"] = coco_id(path) or 0
        fingerprints.append(views)
        view_paths += [path] * len(views)
    return Views(np.concatenate(fingerprints), view_paths, turns)


def _is_refcoco(rows_file: Path) -> bool:
    """Tells whether prepare_evals.py wrote this file from RefCOCO, so that a 12-digit file name is a COCO id."""
    try:
        summary = read_json(rows_file.resolve().with_name("summary.json"))
        return summary["source"] == "refcoco" and rows_file.stem in summary["files"]
    except (UserError, KeyError, TypeError):  # there is no summary, or it is not that script's
        return False


def compare_files(views: Views, among: Views) -> Matches:
    """Finds the copies and the lookalikes of `views` in `among`, where both sides' files are at hand.

    The fingerprints name the candidates, and the pixels decide.
    """
    alike = _alike_pairs(views.photos, among.photos)
    candidates = _likeliest_copies(views.photos, among.photos, alike)

    def is_copy(position: int, other: int) -> bool:
        return is_same_picture(views.load(position), among.load(other))

    with ThreadPoolExecutor(THREADS) as pool:
        is_proven = np.array(list(pool.map(is_copy, *candidates)), bool)
    copies = np.hstack([_equal_pairs(views.photos, among.photos), candidates[:, is_proven]])
    return Matches(copies, np.hstack([alike, _alike_namesakes(views.photos, among.photos)]))


def compare_with_record(fingerprints: np.ndarray, record: np.ndarray) -> Matches:
    """Finds the copies and the lookalikes of `fingerprints` in a checkpoint's record, which has no files to compare.

    Equal pixels or an equal COCO id prove a copy. A lookalike is a copy too if both have the same original name, or if
    their checksums agree and their encodings differ. But the lookalike's checksums must be near those of exactly one
    recorded photo: if they are near several, the fingerprint is too coarse for such photos, and proves nothing.
    """
    alike = _alike_pairs(fingerprints, record)
    photo = fingerprints[alike[0]]
    recorded = record[alike[1]]
    has_checksums = recorded["encoding"] != 0  # the first records had none
    change = _checksum_change(photo, recorded)

    fits = ~has_checksums | (change <= 2 * MAX_CHECKSUM_CHANGE)
    fits_no_other = np.bincount(alike[0], weights=fits)[alike[0]] == 1
    checksums_agree = has_checksums & (change <= MAX_CHECKSUM_CHANGE) & _encodings_differ(photo, recorded)
    names_agree = (photo["name"] != 0) & (photo["name"] == recorded["name"])
    is_proven = fits & fits_no_other & (checksums_agree | names_agree)

    copies = np.hstack([_equal_pairs(fingerprints, record), alike[:, is_proven]])
    return Matches(copies, np.hstack([alike, _alike_namesakes(fingerprints, record)]))


def is_same_picture(first: Image.Image, second: Image.Image) -> bool:
    """Tells whether no region of two images differs by more than resizing and compression explain.

    Both are shrunk to the smaller size in three ways, and a match in any one way is enough.
    """
    size = (min(first.width, second.width), min(first.height, second.height))
    for first_shrunk, second_shrunk in zip(_shrunk(first, size), _shrunk(second, size)):
        grey_change = _largest_change(first_shrunk.convert("L"), second_shrunk.convert("L"), side=2)
        colour_change = _largest_change(first_shrunk, second_shrunk, side=16)
        if grey_change <= MAX_GREY_CHANGE and colour_change <= MAX_COLOUR_CHANGE:
            return True
    return False


def _shrunk(image: Image.Image, size: tuple[int, int]) -> Iterator[Image.Image]:
    """Yields the image at this size in each usual way: smoothed, interpolated without smoothing, and sampled."""
    yield image.resize(size, Image.Resampling.BICUBIC)
    yield image.transform(size, Image.Transform.EXTENT, (0, 0, *image.size), Image.Resampling.BILINEAR)
    yield image.resize(size, Image.Resampling.NEAREST)


def _largest_change(first: Image.Image, second: Image.Image, side: int) -> int:
    """Returns the largest difference between two images' means over a square region with this side."""
    regions = (max(first.width // side, 1), max(first.height // side, 1))
    first_means = np.asarray(first.resize(regions, Image.Resampling.BOX), np.int16)
    second_means = np.asarray(second.resize(regions, Image.Resampling.BOX), np.int16)
    return int(np.abs(first_means - second_means).max())


def bits_apart(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the number of bits in which two arrays of perceptual hashes differ, row by row."""
    return np.bitwise_count(first ^ second).sum(axis=-1)


def _checksum_change(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the largest difference between the checksums of two arrays of fingerprints, row by row."""
    wrapped = (first["sketch"] - second["sketch"]).view(np.int8)
    return np.abs(wrapped.astype(np.int16)).max(axis=-1)


def _encodings_differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Tells, row by row, whether two photos differ in size, file format or JPEG settings.

    If they do not, as with the photos of one camera, then neither resizing nor compression can explain a difference
    between their pixels, however small it is.
    """
    return first["encoding"] != second["encoding"]


def _likeliest_copies(fingerprints: np.ndarray, among: np.ndarray, alike: np.ndarray) -> np.ndarray:
    """Returns those pairs of `alike` whose files are worth comparing.

    Pairs with the same size, file format and JPEG settings are dropped. Of the rest, each photo keeps the
    _FILES_COMPARED pairs whose checksums differ least.
    """
    pairs = alike[:, _encodings_differ(fingerprints[alike[0]], among[alike[1]])]
    change = _checksum_change(fingerprints[pairs[0]], among[pairs[1]])
    pairs = pairs[:, np.lexsort([change, pairs[0]])]
    rank_within_photo = np.arange(pairs.shape[1]) - np.searchsorted(pairs[0], pairs[0])
    return pairs[:, rank_within_photo < _FILES_COMPARED]


def _equal_pairs(fingerprints: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Returns the pairs that have equal pixels or the same COCO id.

    Pixels also count as equal if one photo is what the other becomes when it is saved again with its own JPEG settings.
    """
    fields = [("pixels", "pixels"), ("pixels", "resaved"), ("resaved", "pixels"), ("coco_id", "coco_id")]
    return np.hstack([pairs_by_key(fingerprints[field], among[other_field]) for field, other_field in fields])


def pairs_by_key(keys: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Pairs the position of each key, unless it is 0, with the first position of that key in `among`."""
    values, first_positions = np.unique(among, return_index=True)
    positions = np.flatnonzero((keys != 0) & np.isin(keys, values))
    return np.stack([positions, first_positions[np.searchsorted(values, keys[positions])]])


def _alike_namesakes(fingerprints: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Returns the pairs with the same original name, unless their perceptual hashes are far apart.

    This finds augmented copies in other colours. If either photo was not read, the name alone decides.
    """
    pairs = pairs_by_key(fingerprints["name"], among["name"])
    is_unread = (fingerprints["area"][pairs[0]] == 0) | (among["area"][pairs[1]] == 0)
    is_alike = bits_apart(fingerprints["hash"][pairs[0]], among["hash"][pairs[1]]) <= MAX_HASH_BITS
    return pairs[:, is_unread | is_alike]


def _alike_pairs(fingerprints: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Returns the pairs whose perceptual hashes and mean colours are close. Photos that were not read are left out.

    A photo with many lookalikes gets only its nearest. Of equal photos in `among`, only the first is paired. We search
    by colours, which survive any compression, and by checksums, which find a copy among a thousand scanned forms.
    """
    hashed = np.flatnonzero(fingerprints["area"])
    distinct = np.unique(among["pixels"], return_index=True)[1]
    distinct = distinct[among["area"][distinct] != 0]
    by_colours = _nearest(fingerprints["colours"][hashed], among["colours"][distinct], MAX_COLOUR_STEP)
    by_checksums = _nearest(
        fingerprints["sketch"][hashed], among["sketch"][distinct], 2 * MAX_CHECKSUM_CHANGE, wrap_at=256
    )
    near = np.unique(np.hstack([by_colours, by_checksums]), axis=1)
    first = hashed[near[0]]
    second = distinct[near[1]]

    hashes_are_close = bits_apart(fingerprints["hash"][first], among["hash"][second]) <= MAX_HASH_BITS
    colour_steps = np.abs(fingerprints["colours"][first].astype(np.int16) - among["colours"][second])
    colours_are_close = colour_steps.max(axis=-1) <= MAX_COLOUR_STEP
    return np.stack([first, second])[:, hashes_are_close & colours_are_close]


def _nearest(points: np.ndarray, among: np.ndarray, radius: int, wrap_at: int | None = None) -> np.ndarray:
    """Pairs each point with a few near ones in `among`. The distance is the largest difference in any one value.

    Among the photos of one camera, an exact search would compare nearly every pair. So we accept neighbours that are
    up to twice as far as the true nearest (`eps`), and look twice as far, so as to miss none within `radius`.
    """
    pairs = [np.zeros((2, 0), int)]
    tree = KDTree(among, boxsize=wrap_at, balanced_tree=False)
    for start in range(0, len(points), 4096):
        batch = points[start : start + 4096]
        distances, neighbours = tree.query(batch, k=MAX_ALIKE + 1, eps=1, p=np.inf, distance_upper_bound=2 * radius + 1)
        positions, ranks = np.nonzero(np.isfinite(distances))
        pairs.append(np.stack([start + positions, neighbours[positions, ranks]]))
    return np.hstack(pairs)
