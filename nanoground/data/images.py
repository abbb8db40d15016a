"""Reads photos in one way only, so that preparation, training, rollouts and reports see the same pixels."""

import base64
import io
import re
import shlex
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from nanoground.errors import UserError

MAX_IMAGE_PIXELS = 80_000_000
IMAGE_SUFFIXES: tuple[str, ...] = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
IMAGE_SUFFIXES += (".jfif", ".jpe", ".mpo", ".avif", ".heic", ".jp2", ".j2k", ".pbm", ".pnm", ".tga", ".pcx", ".qoi")
VIDEO_SUFFIXES = (".mp4", ".mov", ".avi", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".wmv", ".mts", ".3gp")

_ANY_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
# An image's name at the end of a text. A URL's query, or the end of a printed list, may follow it.
_IMAGE_NAME = re.compile(rf"""\S(?:{_ANY_SUFFIX})(?:\?\S*|['"]\])?\s*$""", re.IGNORECASE)
_SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height

# Pillow warns only above our own limit, where the photo is refused anyway.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@contextmanager
def _opened(path: str | Path | io.BytesIO) -> Iterator[Image.Image]:
    """Opens an image, and refuses one over MAX_IMAGE_PIXELS. A failure to read it becomes a UserError that names it."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UserError(f"the image {path} is over the limit of {MAX_IMAGE_PIXELS:,} pixels; scale it down") from None
    except FileNotFoundError:
        raise UserError(f"the image {path} is missing") from None
    except UnidentifiedImageError:
        refuse_video(str(path))
        raise UserError(f"the image {path} is corrupt, or not an image") from None
    except (OSError, ValueError, SyntaxError, EOFError, struct.error) as error:
        raise UserError(f"the image {path} is corrupt or unreadable ({error})") from None


def refuse_video(path: str) -> None:
    """Raises a UserError if a path has a video's suffix. The message says how to extract the video's frames."""
    if path.lower().endswith(VIDEO_SUFFIXES):
        frames = f"frames/{Path(path).stem.replace('%', '%%')}_frame_%05d.jpg"
        command = "mkdir -p frames && " + shlex.join(["ffmpeg", "-i", path, "-vf", "fps=2", frames])
        raise UserError(f"{path} is a video, and only photos are read. This writes two frames a second: {command}")


def load_image(path: str | Path, at_least: tuple[int, int] | None = None) -> Image.Image:
    """Reads a photo upright and in 8-bit RGB. With `at_least`, a JPEG may be decoded smaller, down to that size."""
    with _opened(path) as image:
        image.draft(None, at_least)
        return as_displayed(image)


def as_displayed(image: Image.Image) -> Image.Image:
    """Returns the image upright and in 8-bit RGB, with white behind what is transparent. It may change `image`."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        image = to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()  # without its EXIF data, no library can turn the image a second time
    return image


def to_8_bits(image: Image.Image) -> Image.Image:
    """Scales a 16-bit or floating-point image to 0-255, by the smallest usual range that holds its values."""
    import numpy as np

    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    brightest = float(values.max())
    is_float = image.mode == "F"
    usual_whites = (1, 255, 4095, 65535) if is_float else (255, 4095, 65535)  # cameras put 12 bits into 16
    white = next((level for level in usual_whites if brightest <= level), brightest)
    if is_float and 1 < brightest < white / 4:  # floats overshoot their range, and 1.01 is not 1% of 255
        white = brightest
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def image_header(path: str | Path) -> tuple[int, int, int]:
    """Returns a photo's upright width and height, and its EXIF orientation (1 for none). Only a PNG is decoded."""
    with _opened(path) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)  # a PNG's EXIF may stand after its pixels
        width, height = image.size
        if orientation in _SIDEWAYS and image.format != "TIFF":  # Pillow already gives a TIFF's size upright
            width, height = height, width
        return width, height, orientation if orientation in range(1, 9) else 1


def image_size(path: str | Path) -> tuple[int, int]:
    """Returns the width and height of the upright photo."""
    return image_header(path)[:2]


def stored_size(path: str | Path) -> tuple[int, int]:
    """Returns the size before any EXIF rotation. It reads only the header, and is enough to estimate tokens."""
    with _opened(path) as image:
        return image.size


def image_format(path: str | Path) -> str:
    """Returns a photo's real format, whatever its suffix, by Pillow's name for it: "JPEG", "PNG" and so on."""
    with _opened(path) as image:
        return str(image.format)


def frame_count(path: str | Path) -> int:
    """Returns the number of an animation's frames or a TIFF's pages. `load_image` reads only the first."""
    with _opened(path) as image:
        if image.format == "MPO":  # a phone's JPEG, whose further pictures are previews or depth maps
            return 1
        return getattr(image, "n_frames", 1)  # Pillow sets it only for formats that can hold several


def check_image(path: str | Path) -> None:
    """Raises a UserError if a photo is missing, corrupt or truncated. It is decoded as cheaply as its format allows."""
    with _opened(path) as image:
        image.draft(None, (1, 1))
        image.load()


def data_url(image: Any) -> str:
    """Returns the image as a PNG in a `data:` URL."""
    png = io.BytesIO()
    image.save(png, "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def holds_image(cell: object) -> bool:
    """Returns whether a table's cell holds an embedded image or an image's path, alone or in a list."""
    if isinstance(cell, list):
        return any(map(holds_image, cell))
    if isinstance(cell, dict):
        return any(holds_image(cell.get(key)) for key in ("bytes", "path", "url"))
    if isinstance(cell, bytes):
        with suppress(UserError), _opened(io.BytesIO(cell)):
            return True
    return isinstance(cell, str) and (cell.startswith("data:image/") or bool(_IMAGE_NAME.search(cell[-300:])))
