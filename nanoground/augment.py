"""Mirrored copies of training examples."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from PIL import ImageOps

from nanoground.examples import Example, Tally
from nanoground.images import load_image

_SIDED = re.compile(r"(?<![a-z])(left|right)(?![a-z])", re.IGNORECASE)


def with_flips(examples: Iterable[Example], folder: Path, tally: Tally) -> Iterator[Example]:
    """Each example, then its mirror image, whose photos are saved in `folder`."""
    copies: dict[str, str] = {}
    for example in examples:
        yield example
        if _SIDED.search(example.label):
            tally.skip(example.task, "mirrored copy of a class that names left or right", example.where)
            continue
        for path in example.images:
            if path not in copies:
                suffix = ".jpg" if path.lower().endswith((".jpg", ".jpeg")) else ".png"
                copies[path] = str(folder / f"{Path(path).stem}-flip{len(copies)}{suffix}")
                folder.mkdir(parents=True, exist_ok=True)
                ImageOps.mirror(load_image(path)).save(copies[path], quality=95)
        answer = example.answer
        if not isinstance(answer, str):
            answer = sorted(b._replace(bbox=(1 - b.bbox[2], b.bbox[1], 1 - b.bbox[0], b.bbox[3])) for b in answer)
        yield replace(example, id=f"{example.id}/flip", images=[copies[path] for path in example.images], answer=answer)
