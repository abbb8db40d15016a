"""Draws seeded scenes of coloured shapes: data that needs no download, and whose labels are exact."""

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
SIDES = (0.28, 0.45)  # the least and the greatest side of a shape, as shares of the image's side
MAX_COUNT = 5  # the most shapes in a scene for counting

Square = tuple[int, int, int, int]  # x1, y1, x2, y2 in pixels


def read(args: argparse.Namespace, folder: Path, tally: Tally) -> Iterator[Example]:
    """Draws --num_scenes scenes into `folder`, and yields the questions about them. The scenes take --tasks in turn."""
    colours = list(dict.fromkeys(args.colours))
    shapes = list(dict.fromkeys(args.shapes))
    if len(colours) < 2:
        raise UserError("--colours needs at least two, or no question would have to choose a shape")
    wanted_labels = _wanted_labels(args.labels, colours, shapes)
    counting_question = _counting_question(shapes, args.format_hint)
    folder.mkdir(parents=True, exist_ok=True)

    for index in range(args.num_scenes):
        rng = random.Random(f"{args.seed}/{index}")
        name = f"scene-{index:06d}"
        task = args.tasks[index % len(args.tasks)]
        label = rng.choice(wanted_labels)
        contents = _choose_contents(task, label, colours, shapes, rng)
        images = [str(folder / f"{name}-{image_id}.png") for image_id in range(len(contents))]
        boxes = _draw_scene(contents, images, args.image_size, rng)

        if task == "count":
            yield Example(name, task, images, str(len(boxes)), question=counting_question, where=name)
        elif task == "refer":
            # Every shape is asked for. With one question a scene, a small model long guesses from the picture alone.
            targets = [box for box in boxes if box.label in wanted_labels]
            for number, box in enumerate(targets):
                yield Example(f"{name}-{number}", task, images, [box], label=box.label, where=name)
        else:
            targets = sorted(box for box in boxes if box.label == label)
            yield Example(name, task, images, targets, label=label, where=name)

        present = {box.label for box in boxes}
        absent = [wanted for wanted in wanted_labels if wanted not in present]
        if absent and rng.random() < (args.negatives or 0):
            yield Example(f"{name}-absent", "absent", images, [], label=rng.choice(absent), where=name)


def _counting_question(shapes: list[str], format_hint: bool) -> str:
    noun = shapes[0] if len(shapes) == 1 else "shape"
    question = f"How many {noun}s?"
    return f"{question} Answer with a number." if format_hint else question


def _wanted_labels(names: Sequence[str], colours: list[str], shapes: list[str]) -> list[str]:
    """Returns the labels, such as "red circle", that --labels names by colour, by shape or in full.

    No names mean all.
    """
    all_labels = [f"{colour} {shape}" for colour in colours for shape in shapes]
    if not names:
        return all_labels
    wanted = set()
    for name in names:
        matches = [label for label in all_labels if name.strip().lower() in (label, *label.split())]
        if not matches:
            raise UserError(f"--labels {name!r}: scenes hold {', '.join(colours)} shapes: {', '.join(shapes)}")
        wanted.update(matches)
    return sorted(wanted)


def _choose_contents(
    task: str, label: str, colours: list[str], shapes: list[str], rng: random.Random
) -> list[list[str]]:
    """Chooses what a scene shows for a question about `label`, and returns the labels of the shapes in each image."""
    other_colours = [colour for colour in colours if colour != label.split()[0]]

    def distractors(count: int) -> list[str]:
        """Returns the labels of up to `count` shapes, in colours that differ from each other and from the target's."""
        chosen_colours = rng.sample(other_colours, min(count, len(other_colours)))
        return [f"{colour} {rng.choice(shapes)}" for colour in chosen_colours]

    if task == "count":
        num_shapes = rng.randint(1, MAX_COUNT)
        return [[f"{rng.choice(colours)} {rng.choice(shapes)}" for _ in range(num_shapes)]]
    if task == "single":
        return [[label]]
    if task == "multi":
        return [[label] * rng.randint(2, 3) + distractors(1)]
    if task == "absent":
        return [distractors(rng.randint(2, 3))]
    contents = [[label, *distractors(rng.randint(1, 2))]]
    if task == "multi_image":
        num_other_images = rng.randint(1, 2)
        contents += [distractors(rng.randint(2, 3)) for _ in range(num_other_images)]
        rng.shuffle(contents)
    return contents


def _draw_scene(contents: list[list[str]], paths: list[str], size: int, rng: random.Random) -> list[Box]:
    """Draws the shapes in `contents` at random places, saves an image to each of `paths`, and returns all the boxes."""
    boxes = []
    for index, (labels, path) in enumerate(zip(contents, paths)):
        squares = _place_squares(len(labels), size, rng)
        _draw_image(labels, squares, size).save(path, compress_level=1)
        image_id = index if len(paths) > 1 else None
        for label, square in zip(labels, squares):
            boxes.append(Box(label, tuple(pixel / size for pixel in square), image_id))
    return boxes


def _place_squares(count: int, size: int, rng: random.Random) -> list[Square]:
    """Returns `count` random squares that do not touch, in an image of `size` pixels a side.

    After a clash the whole layout is drawn anew, so that a shape's place in the list says nothing about its position.
    """
    shrink = min(1.0, 3 / count)  # More than three shapes are drawn smaller, so that they fit.
    squares: list[Square] = []
    while len(squares) < count:
        side = round(size * shrink * rng.uniform(*SIDES))
        x = rng.randint(0, size - side)
        y = rng.randint(0, size - side)
        clashes = any(x <= x2 and x1 <= x + side and y <= y2 and y1 <= y + side for x1, y1, x2, y2 in squares)
        if clashes:
            squares = []
        else:
            squares.append((x, y, x + side, y + side))
    return squares


def _draw_image(labels: list[str], squares: list[Square], size: int) -> Image.Image:
    """Returns an image in which each square is filled by the shape that its label names, such as "red circle"."""
    image = Image.new("RGB", (size, size), BACKGROUND)
    pen = ImageDraw.Draw(image)
    for label, (left, top, x2, y2) in zip(labels, squares):
        colour, shape = label.split()
        right = x2 - 1  # Pillow includes the far edges.
        bottom = y2 - 1
        if shape == "triangle":
            pen.polygon([(left, bottom), (right, bottom), ((left + right) // 2, top)], COLOURS[colour])
        elif shape == "circle":
            pen.ellipse((left, top, right, bottom), COLOURS[colour])
        else:
            pen.rectangle((left, top, right, bottom), COLOURS[colour])
    return image
