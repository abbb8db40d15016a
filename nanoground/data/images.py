"""The one way a photo is read, so that preparation, training, rollouts and reports see the same pixels."""

import base64
import io
import re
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
_IMAGE_NAME = re.compile(rf"""\S\.(?:{"|".join(s[1:] for s in IMAGE_SUFFIXES)})(?:\?\S*|['"]\])?\s*$""", re.IGNORECASE)

# Pillow warns only above our own limit, where the photo is refused anyway.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@contextmanager
def _opened(path: str | Path | io.BytesIO) -> Iterator[Image.Image]:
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
        raise UserError(f"the image {path} is corrupt, or not an image") from None
    except (OSError, ValueError, SyntaxError, EOFError, struct.error) as error:
        raise UserError(f"the image {path} is corrupt or unreadable ({error})") from None


def load_image(path: str | Path, at_least: tuple[int, int] | None = None) -> Image.Image:
    """The photo as a viewer shows it: upright, in 8-bit RGB, with white behind what is transparent."""
    with _opened(path) as image:
        image.draft(None, at_least)  # for a thumbnail, a JPEG is decoded at down to an eighth of its size
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
            image = _to_8_bits(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
        image.info.clear()  # nothing downstream may turn it a second time
        return image


def _to_8_bits(image: Image.Image) -> Image.Image:
    import numpy as np

    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    top = float(values.max())
    whites = (1, 255, 4095, 65535) if image.mode == "F" else (255, 4095, 65535)  # cameras put 12 bits into 16
    white = next((white for white in whites if top <= white), top)
    if image.mode == "F" and 1 < top < white / 4:  # floats overshoot their range, and 1.01 is not 1% of 255
        white = top
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def image_header(path: str | Path) -> tuple[int, int, int]:
    """The upright width and height, and the EXIF orientation (1 for none). Only a PNG may be decoded for it."""
    with _opened(path) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)  # a PNG's may stand after its pixels
        turned = orientation in (5, 6, 7, 8) and image.format != "TIFF"  # Pillow gives a TIFF's size upright
        width, height = image.size[::-1] if turned else image.size
        return width, height, orientation if orientation in range(1, 9) else 1


def image_size(path: str | Path) -> tuple[int, int]:
    return image_header(path)[:2]


def stored_size(path: str | Path) -> tuple[int, int]:
    """The size before any turn, from the header alone: enough to estimate an image's tokens."""
    with _opened(path) as image:
        return image.size


def check_image(path: str | Path) -> None:
    """Read the whole file, as cheaply as its format allows, to find out whether it is corrupt or truncated."""
    with _opened(path) as image:
        image.draft(None, (1, 1))
        image.load()


def data_url(image: Any) -> str:
    image.save(png := io.BytesIO(), "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def holds_image(cell: object) -> bool:
    """Whether a table's cell holds an embedded image or an image's path, alone or in a list."""
    if isinstance(cell, list):
        return any(map(holds_image, cell))
    if isinstance(cell, dict):
        return any(holds_image(cell.get(key)) for key in ("bytes", "path", "url"))
    if isinstance(cell, bytes):
        with suppress(UserError), _opened(io.BytesIO(cell)):
            return True
    return isinstance(cell, str) and (cell.startswith("data:image/") or bool(_IMAGE_NAME.search(cell[-300:])))
