"""Fingerprints: what we keep of a photo in order to recognise its copies. None of it shows the photo."""

import hashlib
import io
import os
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile, get_sampling

from nanoground.data.images import load_image
from nanoground.errors import UserError, require

# A field that is not known is 0. Checkpoints store this type, so a field must keep its name and its meaning.
FINGERPRINT = np.dtype(
    [
        ("pixels", "<u8"),  # a digest of the pixels; of the path, if the photo was not read
        ("resaved", "<u8"),  # a digest of a JPEG's pixels after it is saved again with its own settings
        ("encoding", "<u8"),  # a digest of the size, the file format and the JPEG settings
        ("name", "<u8"),  # a digest of the original that the file name points to, which is only a guess
        ("coco_id", "<u4"),  # only of a photo that is known to come from COCO
        ("area", "<u4"),  # in pixels; 0 where there is no perceptual hash
        ("file_size", "<u4"),
        ("hash", "u1", 32),  # ImageHash's perceptual hash, of 256 bits
        ("colours", "u1", 48),  # the mean colours of 4×4 cells, since the hash sees neither colour nor brightness
        ("sketch", "u1", 128),  # checksums that change with any small region: see `_checksums`
    ]
)
ROBOFLOW_NAME = re.compile(r"(.+?)\.rf\.[0-9a-z]+", re.IGNORECASE)  # NAME.rf.HASH.jpg is an augmented copy of NAME
THREADS = min(16, os.cpu_count() or 1)

_COCO_NAME = re.compile(r"(?:(?P<prefix>COCO_[a-z]+201\d_)|^)0{6}(?P<id>\d{6})(?!\d)", re.IGNORECASE)
# NumPy promises that RandomState gives the same numbers in every release, as stored fingerprints need.
_PATTERN = np.random.RandomState(0).standard_normal((64, 64))
_CHECKSUM_PIXELS = np.random.RandomState(1).permutation(64 * 64).reshape(2, 128, 16)
_real_folder = cache(os.path.realpath)


def stable_hash(*parts: object) -> int:
    """Returns a 96-bit hash of the arguments that, unlike Python's `hash`, is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(errors="replace"), digest_size=12).digest())


def digest(*parts: object) -> int:
    """Returns `stable_hash` cut to the 64 bits of a fingerprint's field."""
    return stable_hash(*parts) % 2**64


def coco_id(path: str) -> int | None:
    """Returns 309 for COCO_train2014_000000000309.jpg, and for 000000000309.jpg, as COCO 2017 names that photo.

    The second kind of name may also be a plain counter, so it does not prove that the photo comes from COCO.
    """
    match = _COCO_NAME.search(path.rpartition("/")[2])
    return int(match["id"]) if match else None


def unread(path: str) -> np.ndarray:
    """Returns the fingerprint, as an array of one, of a photo that is known by its path and file name alone."""
    folder, _, file_name = path.rpartition("/")
    photo = np.zeros(1, FINGERPRINT)
    photo["pixels"] = digest(_real_folder(folder), file_name)
    if coco_name := _COCO_NAME.search(file_name):
        photo["name"] = digest(int(coco_name["id"]))
        if coco_name["prefix"]:
            photo["coco_id"] = int(coco_name["id"])
    elif roboflow_name := ROBOFLOW_NAME.match(file_name):
        photo["name"] = digest(roboflow_name[1])
    return photo


def read_fingerprints(paths: Iterable[str], turns: Sequence[Image.Transpose] = ()) -> dict[str, np.ndarray | UserError]:
    """Reads photos in threads. Returns each path's `fingerprint`, or the error that says why it cannot be read."""

    def read(path: str) -> np.ndarray | UserError:
        try:
            return fingerprint(path, turns)
        except UserError as error:
            return error

    unique_paths = list(dict.fromkeys(paths))
    if unique_paths:
        require("imagehash", "recognising the copies of a photo", "ImageHash")
    with ThreadPoolExecutor(THREADS) as pool:
        return dict(zip(unique_paths, pool.map(read, unique_paths)))


def fingerprint(path: str, turns: Sequence[Image.Transpose] = ()) -> np.ndarray:
    """Reads a photo. Returns its fingerprint, followed by that of the photo after each of `turns`."""
    image = load_image(path)
    with Image.open(path) as file:
        jpeg_settings = _jpeg_settings(file)
    thumbnail = image.resize((64, 64), Image.Resampling.BILINEAR)

    views = np.repeat(unread(path), 1 + len(turns))
    views["area"] = image.width * image.height
    views["file_size"] = os.path.getsize(path) % 2**32
    _describe(views[0], image, thumbnail, (file.format, jpeg_settings))
    if jpeg_settings:
        views[0]["resaved"] = _pixel_digest(_saved_again(image.convert(file.mode), jpeg_settings))
    for view, turn in zip(views[1:], turns):
        turned_thumbnail = thumbnail.transpose(turn)
        # A turned copy of a JPEG never has exactly its pixels, so we spare ourselves turning the whole photo.
        turned = turned_thumbnail if jpeg_settings else image.transpose(turn)
        _describe(view, turned, turned_thumbnail, (file.format, jpeg_settings))
    return views


def _describe(view: np.void, image: Image.Image, thumbnail: Image.Image, compression: tuple) -> None:
    """Fills in the fields of one fingerprint that change when the photo is flipped or rotated."""
    grey = np.asarray(thumbnail.convert("F"))
    view["pixels"] = _pixel_digest(image)
    view["encoding"] = digest(image.size, *compression)
    view["hash"] = _perceptual_hash(grey)
    view["colours"] = np.asarray(thumbnail.reduce(16)).ravel()
    view["sketch"] = _checksums(grey)


def _pixel_digest(image: Image.Image) -> int:
    return int.from_bytes(hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()[:8])


def _jpeg_settings(file: Image.Image) -> dict:
    """Returns the options with which Pillow compresses as this JPEG was compressed, or {} for another format."""
    if not isinstance(file, JpegImageFile):
        return {}
    return {"qtables": list(file.quantization.values()), "subsampling": get_sampling(file)}


def _saved_again(image: Image.Image, jpeg_settings: dict) -> Image.Image:
    """Returns the image as it looks after being saved as a JPEG with these settings."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", **jpeg_settings)
    return Image.open(buffer).convert("RGB")


def _perceptual_hash(grey: np.ndarray) -> np.ndarray:
    """Returns ImageHash's pHash of a 64×64 thumbnail, as 32 bytes.

    Where a photo has no detail, the noise of compression would decide the bits. We add a faint fixed pattern, which
    decides them instead.
    """
    import imagehash

    normalised = (grey - grey.mean()) / max(grey.std(), 1)
    patterned = 128 + 24 * (normalised + 0.2 * _PATTERN)
    image = Image.fromarray(patterned.clip(0, 255).astype(np.uint8))
    return np.packbits(imagehash.phash(image, 16).hash)


def _checksums(grey: np.ndarray) -> np.ndarray:
    """Returns 128 checksums of a 64×64 thumbnail, which compression barely changes and a small new object does.

    Each checksum adds 16 scattered pixels and subtracts 16 others, and every pixel belongs to one checksum. So a
    change in one place shows whole in a few checksums, while noise cancels out. The sums wrap around at 256, and
    are far too few to rebuild the thumbnail from.
    """
    added, subtracted = grey.ravel()[_CHECKSUM_PIXELS].sum(axis=-1)
    return np.round(added - subtracted).astype(int) % 256


def from_stored(stored: np.ndarray) -> np.ndarray:
    """Returns stored fingerprints in today's type. The fields that an earlier release did not have are 0."""
    if stored.dtype == FINGERPRINT:
        return stored
    photos = np.zeros(len(stored), FINGERPRINT)
    fields = ["pixels", "name", "area", "file_size", "hash", "colours"]
    photos[fields] = stored[fields]
    return photos
