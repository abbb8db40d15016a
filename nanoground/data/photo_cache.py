"""Keeps decoded photos in a temporary file, so that a tile of a large photo is read without decoding it again.

A 12-megapixel photo takes 36 MB once it is decoded, so a few hundred of them would not fit in memory, least of all once
for each of the loader's workers. A file is shared by all of them, and the operating system keeps as much of it in
memory as it can spare. The file has no name, so it vanishes with the run, however that ends.
"""

import os
import shutil
import struct
import tempfile
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from PIL import Image

from nanoground.data.images import load_image, stored_size
from nanoground.errors import UserError

MAX_BYTES = 32 * 10**9  # of the file: about 900 photos of 12 megapixels
FREE_SPACE_SHARE = 0.25  # the most that the file takes of its folder's free space, which checkpoints may need too
HEADER = struct.Struct("II")  # before a photo's pixels: its upright width and height, or zeros until it is stored
PIXEL_BYTES = 3

Size = tuple[int, int]
PixelBox = tuple[int, int, int, int]  # left, top, right, bottom


class PhotoCache:
    """Stores each photo's pixels when it is first decoded. Processes that are forked from this one share the store."""

    def __init__(self, paths: Iterable[str], tile_size: int, processes: int = 1):
        """Gives each photo that is larger than a tile its place in the file, until this process's share is used up.

        The places are fixed beforehand, so workers need no lock: two that store the same photo write the same bytes.
        """
        self.places: dict[str, range] = {}  # a photo's bytes in the file
        room = min(MAX_BYTES, FREE_SPACE_SHARE * shutil.disk_usage(tempfile.gettempdir()).free) / processes
        start = 0
        for path in paths:
            if path in self.places:
                continue
            try:
                width, height = stored_size(path)
            except UserError:  # the encoder will drop this photo's rows, and say why
                continue
            if max(width, height) <= tile_size:
                continue
            end = start + HEADER.size + width * height * PIXEL_BYTES
            if end > room:
                break
            self.places[path] = range(start, end)
            start = end
        self.file = tempfile.TemporaryFile()  # noqa: SIM115

    def close(self) -> None:
        self.file.close()

    def size_if_stored(self, path: str) -> Size | None:
        """Returns the upright photo's width and height if its pixels are in the file, and otherwise None."""
        if path not in self.places:
            return None
        header = os.pread(self.file.fileno(), HEADER.size, self.places[path].start)
        width, height = HEADER.unpack(header.ljust(HEADER.size, b"\0"))  # the file may end before this place
        return (width, height) if width and height else None

    def decode(self, path: str) -> Image.Image:
        """Reads a whole photo from its own file, and stores its pixels if it has a place."""
        photo = load_image(path)
        place = self.places.get(path)
        if place and len(place) == HEADER.size + photo.width * photo.height * PIXEL_BYTES:  # else the file has changed
            with suppress(OSError):  # on a full disk, the photo is decoded each time
                written = os.pwrite(self.file.fileno(), photo.tobytes(), place.start + HEADER.size)
                if written == len(place) - HEADER.size:  # the header comes last, so that nobody reads half a photo
                    os.pwrite(self.file.fileno(), HEADER.pack(*photo.size), place.start)
        return photo

    def crop(self, path: str, photo_size: Size, box: PixelBox) -> Image.Image:
        """Returns a part of a stored photo. The photo is mapped into memory, so that little else of it is read."""
        left, top, right, bottom = box
        width, height = photo_size
        start = self.places[path].start + HEADER.size
        pixels = np.memmap(self.file, np.uint8, mode="r", offset=start, shape=(height, width, PIXEL_BYTES))
        return Image.fromarray(pixels[top:bottom, left:right].copy())
