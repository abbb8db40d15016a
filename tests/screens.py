"""Drawn screens, with a table of instructions for them, as a user of `--source refer` would have."""

import csv
import random

from PIL import Image, ImageDraw

WIDTH, HEIGHT = 128, 96
BUTTON_WIDTH, BUTTON_HEIGHT = 36, 26
# What each button does can only be learnt from the table: no instruction says how its button looks, or where it is.
BUTTONS = {"green": ("save my work", "keep it"), "red": ("close this", "get me out"), "blue": ("show help", "a hint")}


def overlap(a, b):
    return a[0] <= b[2] and b[0] <= a[2] and a[1] <= b[3] and b[1] <= a[3]


def place_buttons(rng):
    """A box in pixels for each button, anywhere on the screen, and clear of the others."""
    while True:
        corners = [(rng.randint(0, WIDTH - BUTTON_WIDTH), rng.randint(0, HEIGHT - BUTTON_HEIGHT)) for _ in BUTTONS]
        boxes = [(x, y, x + BUTTON_WIDTH, y + BUTTON_HEIGHT) for x, y in corners]
        if not any(overlap(box, other) for number, box in enumerate(boxes) for other in boxes[:number]):
            return boxes


def write_screens(folder, count, seed=0):
    """Draws `count` screens, and returns the path of a CSV with an instruction for each button of each."""
    rng = random.Random(seed)
    (folder / "screens").mkdir(parents=True)
    with open(folder / "table.csv", "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["image", "instruction", "x1", "y1", "x2", "y2"])
        for number in range(count):
            screen = Image.new("RGB", (WIDTH, HEIGHT), "whitesmoke")
            for (colour, instructions), (x1, y1, x2, y2) in zip(BUTTONS.items(), place_buttons(rng)):
                ImageDraw.Draw(screen).rounded_rectangle((x1, y1, x2 - 1, y2 - 1), radius=4, fill=colour)
                table.writerow([f"screens/{number}.png", rng.choice(instructions), x1, y1, x2, y2])
            screen.save(folder / f"screens/{number}.png")
    return folder / "table.csv"
