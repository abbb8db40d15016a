"""Seeded scenes of coloured shapes, drawn on the spot: data that needs no download and whose labels are exact."""

import argparse
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from nanoground.data.examples import Example, Tally
from nanoground.data.targets import Box
from nanoground.errors import UserError

COLOURS = {"red": (220, 40, 40), "green": (40, 170, 60), "blue": (40, 80, 230), "yellow": (235, 200, 30)}
SHAPES = ("circle", "square", "triangle")
BACKGROUND = (240, 240, 240)
SIDES = (0.28, 0.45)  # of a shape, as shares of the image's side
MAX_COUNT = 5


def read(args: argparse.Namespace, folder: Path, tally: Tally) -> Iterator[Example]:
    """Draw the scenes into `folder`, taking the tasks in turn. `--labels` limits what is asked for."""
    colours, shapes = list(dict.fromkeys(args.colours)), list(dict.fromkeys(args.shapes))
    if len(colours) < 2:
        raise UserError("--colours needs at least two, or no question would have to choose a shape")
    asked = _kinds_named(args.labels, colours, shapes)
    how_many = f"How many {'shape' if shapes[1:] else shapes[0]}s?" + " Answer with a number." * args.format_hint
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(args.num_scenes):
        rng = random.Random(f"{args.seed}/{index}")
        name, task, label = f"scene-{index:06d}", args.tasks[index % len(args.tasks)], rng.choice(asked)
        scenes = _contents(task, label, colours, shapes, rng)
        images, boxes = [], []
        for image_id, kinds in enumerate(scenes):
            images.append(str(folder / f"{name}-{image_id}.png"))
            for kind, bbox in zip(kinds, _draw(kinds, args.image_size, rng, images[-1])):
                boxes.append(Box(kind, bbox, image_id if len(scenes) > 1 else None))
        if task == "count":
            yield Example(name, task, images, str(len(scenes[0])), question=how_many, where=name)
        elif task == "refer":
            # Every shape is asked for. With one question a scene, a small model long guesses from the picture alone.
            for number, box in enumerate(box for box in boxes if box.label in asked):
                yield Example(f"{name}-{number}", task, images, [box], label=box.label, where=name)
        else:
            targets = sorted(box for box in boxes if box.label == label)
            yield Example(name, task, images, targets, label=label, where=name)
        absent = [kind for kind in asked if all(kind not in kinds for kinds in scenes)]
        if absent and rng.random() < (args.negatives or 0):
            yield Example(f"{name}-absent", "absent", images, [], label=rng.choice(absent), where=name)


def _kinds_named(labels: Sequence[str], colours: list[str], shapes: list[str]) -> list[str]:
    known = [f"{colour} {shape}" for colour in colours for shape in shapes]
    named = {label: [kind for kind in known if label.strip().lower() in (kind, *kind.split())] for label in labels}
    for label, kinds in named.items():
        if not kinds:
            raise UserError(f"--labels {label!r}: scenes hold {', '.join(colours)} shapes: {', '.join(shapes)}")
    return sorted({kind for kinds in named.values() for kind in kinds}) or known


def _contents(task: str, label: str, colours: list[str], shapes: list[str], rng: random.Random) -> list[list[str]]:
    """The kinds of shape in each image of a scene."""

    def others(count: int) -> list[str]:
        rest = [colour for colour in colours if colour != label.split()[0]]
        return [f"{colour} {rng.choice(shapes)}" for colour in rng.sample(rest, min(count, len(rest)))]

    if task == "count":
        return [[f"{rng.choice(colours)} {rng.choice(shapes)}" for _ in range(rng.randint(1, MAX_COUNT))]]
    if task == "single":
        return [[label]]
    if task == "multi":
        return [[label] * rng.randint(2, 3) + others(1)]
    if task == "absent":
        return [others(rng.randint(2, 3))]
    scenes = [[label, *others(rng.randint(1, 2))]]
    if task == "multi_image":
        scenes += [others(rng.randint(2, 3)) for _ in range(rng.randint(1, 2))]
        rng.shuffle(scenes)
    return scenes


def _place(count: int, size: int, rng: random.Random) -> list[tuple[int, int, int, int]]:
    """Squares in pixels that do not touch. The whole layout is drawn again on a clash, so no slot is favoured."""
    shrink = min(1.0, 3 / count)
    while True:
        placed: list[tuple[int, int, int, int]] = []
        for _ in range(count):
            side = round(size * shrink * rng.uniform(*SIDES))
            x, y = rng.randint(0, size - side), rng.randint(0, size - side)
            if any(x <= x2 and x1 <= x + side and y <= y2 and y1 <= y + side for x1, y1, x2, y2 in placed):
                break
            placed.append((x, y, x + side, y + side))
        else:
            return placed


def _draw(kinds: list[str], size: int, rng: random.Random, path: str) -> list[tuple[float, ...]]:
    image = Image.new("RGB", (size, size), BACKGROUND)
    pen = ImageDraw.Draw(image)
    placed = _place(len(kinds), size, rng)
    for kind, (x1, y1, x2, y2) in zip(kinds, placed):
        colour, shape = kind.split()
        x2, y2 = x2 - 1, y2 - 1  # Pillow includes the far edge
        if shape == "triangle":
            pen.polygon([(x1, y2), (x2, y2), ((x1 + x2) // 2, y1)], COLOURS[colour])
        else:
            (pen.ellipse if shape == "circle" else pen.rectangle)((x1, y1, x2, y2), COLOURS[colour])
    image.save(path, compress_level=1)
    return [tuple(value / size for value in box) for box in placed]
