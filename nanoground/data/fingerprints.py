"""What a photo is known by, whatever its path, size and compression; and the search for its copies."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from typing import TypeVar

import numpy as np
from PIL import Image

from nanoground.data.images import load_image
from nanoground.errors import UserError, warn

FINGERPRINT = np.dtype(
    [
        ("pixels", "<u8"),  # a digest of them, or of the path of a photo that was not read
        ("name", "<u8"),  # a digest of its COCO id, or of the original of Roboflow's copies; else 0
        ("area", "<u4"),  # 0 without a perceptual hash
        ("file_size", "<u4"),
        ("lossless", "?"),
        ("hash", "u1", 32),  # ImageHash's pHash, of 256 bits
        ("colours", "u1", 48),  # the means of 4×4 cells, since the hash sees neither colour nor brightness
    ]
)
MAX_BITS, MAX_BITS_IF_SMALL, SMALL_AREA = 14, 40, 160 * 160  # between copies; compression marks a small one more
MAX_COLOUR_STEP = 8
MAX_COPIES = 10  # a photo that resembles more is one of many forms or views of a fixed camera, and no copy
_WINDOW = 8
_PATTERN = np.random.RandomState(0).standard_normal((64, 64))  # NumPy keeps this generator's numbers for ever
_COCO_NAME = re.compile(r"(?:COCO_[a-z]+201\d_0{6}|^0{6})(\d{6})(?!\d)", re.IGNORECASE)
ROBOFLOW_NAME = re.compile(r"(.+?)\.rf\.[0-9a-z]+", re.IGNORECASE)  # NAME.rf.HASH.jpg is an augmented copy of NAME

T = TypeVar("T")
_real_folder = cache(os.path.realpath)


def stable_hash(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(errors="replace"), digest_size=12).digest())


def coco_id(path: str) -> int | None:
    """309 for COCO_train2014_000000000309.jpg and for 000000000309.jpg: COCO's editions rename the same photos."""
    match = _COCO_NAME.search(path.rpartition("/")[2])
    return int(match[1]) if match else None


def name_key(path: str, number: int | None = None) -> int:
    """Not 0 where a file's name, or its COCO id `number`, tells which photo it is a copy of."""
    match = ROBOFLOW_NAME.match(path.rpartition("/")[2])
    original = next((one for one in (number, coco_id(path), match and match[1]) if one is not None), None)
    return 0 if original is None else stable_hash(original) % 2**64


def unread(path: str) -> bytes:
    """The fingerprint of a photo that is known by its path and name alone."""
    folder, _, name = path.rpartition("/")
    return np.array((stable_hash(_real_folder(folder), name) % 2**64, name_key(path), *[0] * 5), FINGERPRINT).tobytes()


@cache
def _can_hash() -> bool:
    if not (found := find_spec("imagehash") is not None):
        warn("without ImageHash, a resized or re-saved copy of a photo is not recognised: pip install ImageHash")
    return found


def fingerprint(path: str, turns: Iterable[Image.Transpose] = ()) -> bytes:
    """That of the photo, and then of each of its `turns`."""
    image = load_image(path)
    lossless = path.lower().endswith((".png", ".bmp", ".ppm", ".pgm"))
    facts = name_key(path), image.width * image.height * _can_hash(), os.path.getsize(path) % 2**32, lossless
    small = image.resize((64, 64), Image.Resampling.BILINEAR)
    # A turned copy of a lossy photo never has just its pixels, so turning the thumbnail will do.
    views = [(image, small), *(((image if lossless else small).transpose(t), small.transpose(t)) for t in turns)]
    entries = []
    for whole, thumbnail in views:
        pixels = int.from_bytes(hashlib.sha256(repr(whole.size).encode() + whole.tobytes()).digest()[:8])
        entries.append((pixels, *facts, _phash(thumbnail) if _can_hash() else 0, list(thumbnail.reduce(16).tobytes())))
    return np.array(entries, FINGERPRINT).tobytes()


def _phash(thumbnail: Image.Image) -> np.ndarray:
    """Where a photo has no detail, compression's noise would decide the bits. A faint fixed pattern does instead."""
    import imagehash

    grey = np.asarray(thumbnail.convert("F"))
    grey = 128 + 24 * ((grey - grey.mean()) / max(grey.std(), 1) + 0.2 * _PATTERN)
    return np.packbits(imagehash.phash(Image.fromarray(grey.clip(0, 255).astype(np.uint8)), 16).hash)


def in_threads(read: Callable[[str], T], paths: Iterable[str]) -> dict[str, T | UserError]:
    def attempt(path: str) -> T | UserError:
        try:
            return read(path)
        except UserError as error:
            return error

    unique = list(dict.fromkeys(paths))
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        return dict(zip(unique, pool.map(attempt, unique)))


def every_view(paths: Iterable[str], read: bool = True) -> tuple[np.ndarray, list[str]]:
    """All that could be known of some photos elsewhere, mirrored and turned too; and the path behind each entry."""
    unique = list(dict.fromkeys(paths))
    views = in_threads(lambda path: fingerprint(path, Image.Transpose), unique if read else ())
    own = {path: unread(path) + (found if isinstance(found := views.get(path), bytes) else b"") for path in unique}
    owners = [path for path in unique for _ in range(len(own[path]) // FINGERPRINT.itemsize)]
    return np.frombuffer(b"".join(own.values()), FINGERPRINT), owners


def bits_apart(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of hashes, row by row."""
    return np.bitwise_count((first ^ second).view("u8")).sum(-1)


def copies(photos: np.ndarray, among: np.ndarray) -> np.ndarray:
    """[2, pairs]: positions in `photos` and in `among` of one and the same photo."""
    pairs = [_look_the_same(photos, among)]
    for key in ("pixels", "name"):
        values, first = np.unique(among[key], return_index=True)
        found = np.flatnonzero(np.isin(photos[key], values[values != 0]))
        pairs.append(np.stack([found, first[np.searchsorted(values, photos[key][found])]]))
    return np.concatenate(pairs, 1)


def _look_the_same(photos: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Copies' hashes agree in long stretches, so a photo is compared only with those that sort next to it."""
    mine, theirs = np.flatnonzero(photos["area"]), np.unique(among["pixels"], return_index=True)[1]
    theirs = theirs[among["area"][theirs] > 0]
    found = [np.zeros(0, int)]  # each pair as one number
    for way in range(17) if len(mine) and len(theirs) else ():
        (mine, my_hashes, my_keys), (theirs, hashes, keys) = _sorted(photos, mine, way), _sorted(among, theirs, way)
        places = np.searchsorted(keys, my_keys)
        for step in range(-_WINDOW, _WINDOW + 1):
            other = (places + step) % len(theirs)
            near = bits_apart(my_hashes, hashes[other]) <= MAX_BITS_IF_SMALL
            first, second = mine[near], theirs[other[near]]
            unequal = photos["pixels"][first] != among["pixels"][second]
            first, second = first[unequal], second[unequal]
            steps = abs(photos["colours"][first].astype(np.int16) - among["colours"][second])
            found.append((first * len(among) + second)[(steps <= MAX_COLOUR_STEP).all(1)])
        found = [np.unique(np.concatenate(found))]
    pairs = np.stack(np.divmod(found[0], len(among) or 1))
    pairs = pairs[:, np.bincount(pairs[0])[pairs[0]] <= MAX_COPIES]
    a, b = photos[pairs[0]], among[pairs[1]]
    near = (bits_apart(a["hash"], b["hash"]) <= MAX_BITS) | (np.minimum(a["area"], b["area"]) < SMALL_AREA)
    untouched = a["lossless"] & b["lossless"] & (a["area"] == b["area"])  # neither is resized or compressed
    return pairs[:, near & ~untouched]


def _sorted(photos: np.ndarray, some: np.ndarray, way: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Positions, hashes and keys: by a stretch of the hash, or last by brightness, for photos without detail."""
    hashes = photos["hash"][some]
    stretch = hashes.take(range(2 * way, 2 * way + 8), 1, mode="wrap").view(">u8")[:, 0].astype(np.uint64)
    order = np.argsort(keys := stretch if way < 16 else photos["colours"][some].sum(1))
    return some[order], hashes[order], keys[order]
