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


class _Move(NamedTuple):
    """One mirroring, as it acts on a photo and on the corners of a box."""

    photo: Image.Transpose
    corners: Callable[[float, float, float, float], tuple[float, ...]]


_FLIP = _Move(Image.Transpose.FLIP_LEFT_RIGHT, lambda x1, y1, x2, y2: (1 - x2, y1, 1 - x1, y2))
_UPSIDE_DOWN = _Move(Image.Transpose.FLIP_TOP_BOTTOM, lambda x1, y1, x2, y2: (x1, 1 - y2, x2, 1 - y1))
_SWAP_AXES = _Move(Image.Transpose.TRANSPOSE, lambda x1, y1, x2, y2: (y1, x1, y2, x2))
_MOVES = {"flip": _FLIP, "down": _UPSIDE_DOWN, "swap": _SWAP_AXES}

# The copies that each value of --augment makes. A copy's name lists its moves, in order.
COPIES = {
    "none": (),
    "flip": ("flip",),
    "turns": ("flip", "down", "swap", "flip-down", "flip-swap", "down-swap", "flip-down-swap"),
}


def _why_untrue(example: Example, copy_name: str) -> str | None:
    """Returns why a copy would not be true to the example's words, or None if it would."""
    text = example.label
    if example.task != OWN_WORDS_TASK:
        return "mirrored copy of a class that names left or right" if names_a_side(text) else None
    if names_a_side(text) or names_an_order(text):
        return "mirrored copy of a text that names a side or an order"
    if copy_name != "flip" and (names_a_place(text) or names_a_direction(text)):
        return "turned copy of a text that names a place or a direction"
    return None


def _save_moved_photo(path: str, copy_name: str, folder: Path, number: int) -> str:
    """Saves a copy of a photo in `folder`, and returns its path. `number` keeps photos of one name apart."""
    image = load_image(path)
    for move in copy_name.split("-"):
        image = image.transpose(_MOVES[move].photo)
    suffix = ".jpg" if path.lower().endswith((".jpg", ".jpeg")) else ".png"
    folder.mkdir(parents=True, exist_ok=True)
    new_path = str(folder / f"{Path(path).stem}-{copy_name}{number}{suffix}")
    image.save(new_path, quality=95)
    return new_path


def _moved_box(box: Box, copy_name: str) -> Box:
    for move in copy_name.split("-"):
        box = box._replace(bbox=_MOVES[move].corners(*box.bbox))
    return box


def with_copies(examples: Iterable[Example], kind: str, folder: Path, tally: Tally) -> Iterator[Example]:
    """Yields each example, and then its copies of this `kind` of --augment. Their photos are saved in `folder`."""
    new_paths: dict[tuple[str, str], str] = {}  # by the photo's path and the copy's name
    for example in examples:
        yield example
        for copy_name in COPIES[kind]:
            if reason := _why_untrue(example, copy_name):
                tally.skip(example.task, reason, example.where)
                continue
            for path in example.images:
                if (path, copy_name) not in new_paths:
                    new_paths[path, copy_name] = _save_moved_photo(path, copy_name, folder, len(new_paths))
            images = [new_paths[path, copy_name] for path in example.images]
            answer = example.answer
            if not isinstance(answer, str):
                answer = sorted(_moved_box(box, copy_name) for box in answer)
            yield replace(example, id=f"{example.id}/{copy_name}", images=images, answer=answer)
