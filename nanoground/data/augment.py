"""Makes the mirrored and turned copies of training examples that prepare_data.py's --augment asks for."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from nanoground.data.examples import Example, Tally
from nanoground.data.images import load_image
from nanoground.data.phrasings import OWN_WORDS_TASK
from nanoground.data.spatial_words import names_a_direction, names_a_place, names_a_side, names_an_order
from nanoground.data.targets import Box


class _Flip(NamedTuple):
    """A flip, as it acts on an image and on the corners of a box."""

    photo: Image.Transpose
    corners: Callable[[float, float, float, float], tuple[float, ...]]


_FLIP = _Flip(Image.Transpose.FLIP_LEFT_RIGHT, lambda x1, y1, x2, y2: (1 - x2, y1, 1 - x1, y2))
_UPSIDE_DOWN = _Flip(Image.Transpose.FLIP_TOP_BOTTOM, lambda x1, y1, x2, y2: (x1, 1 - y2, x2, 1 - y1))
_SWAP_AXES = _Flip(Image.Transpose.TRANSPOSE, lambda x1, y1, x2, y2: (y1, x1, y2, x2))
_FLIPS = {"flip": _FLIP, "down": _UPSIDE_DOWN, "swap": _SWAP_AXES}

# The copies that each value of --augment makes. A copy's name lists its flips, in order.
COPIES = {
    "none": (),
    "flip": ("flip",),
    "turns": ("flip", "down", "swap", "flip-down", "flip-swap", "down-swap", "flip-down-swap"),
}


def _why_untrue(example: Example, flips: str) -> str | None:
    """Returns why these flips, such as "flip-down", would make the example's label wrong, or None if they would not."""
    text = example.label
    if example.task != OWN_WORDS_TASK:
        return "mirrored copy of a class that names left or right" if names_a_side(text) else None
    if names_a_side(text) or names_an_order(text):
        return "mirrored copy of a text that names a side or an order"
    if flips != "flip" and (names_a_place(text) or names_a_direction(text)):
        return "turned copy of a text that names a place or a direction"
    return None


def _save_flipped_image(path: str, flips: str, folder: Path, number: int) -> str:
    """Applies flips, such as "flip-down", to an image, saves the result in `folder`, and returns its path.

    A JPEG is saved as a JPEG, and any other image as a PNG. `number` keeps images of one name apart.
    """
    image = load_image(path)
    for flip in flips.split("-"):
        image = image.transpose(_FLIPS[flip].photo)
    suffix = ".jpg" if path.lower().endswith((".jpg", ".jpeg")) else ".png"
    folder.mkdir(parents=True, exist_ok=True)
    new_path = str(folder / f"{Path(path).stem}-{flips}{number}{suffix}")
    image.save(new_path, quality=95)
    return new_path


def _flipped_box(box: Box, flips: str) -> Box:
    for flip in flips.split("-"):
        box = box._replace(bbox=_FLIPS[flip].corners(*box.bbox))
    return box


def with_copies(examples: Iterable[Example], kind: str, folder: Path, tally: Tally) -> Iterator[Example]:
    """Yields each example, and then its flipped copies for this `kind` of --augment, with their images in `folder`.

    A copy that would contradict the example's label, as for "left hand", is left out and counted in `tally`.
    """
    new_paths: dict[tuple[str, str], str] = {}  # by the photo's path and the copy's name
    for example in examples:
        yield example
        for flips in COPIES[kind]:
            if reason := _why_untrue(example, flips):
                tally.skip(example.task, reason, example.where)
                continue
            for path in example.images:
                if (path, flips) not in new_paths:
                    new_paths[path, flips] = _save_flipped_image(path, flips, folder, len(new_paths))
            images = [new_paths[path, flips] for path in example.images]
            answer = example.answer
            if not isinstance(answer, str):
                answer = sorted(_flipped_box(box, flips) for box in answer)
            yield replace(example, id=f"{example.id}/{flips}", images=images, answer=answer)
