"""Prints the quick start's closing table, and draws its picture of boxes: `python -m scripts.summary OUT_DIR`."""

import sys
from pathlib import Path

from PIL import Image, ImageDraw

from nanoground import utils
from nanoground.data.chats import text_of
from nanoground.data.images import load_image
from nanoground.data.rows import Row, read_rows
from nanoground.reading import read_json, read_records

STAGES = {"start": "untrained", "sft": "after SFT", "grpo": "after GRPO"}
METRICS = ("acc@0.5", "acc@0.75", "iou_f1", "parse_rate")
COLUMNS = 6  # photos in a line of the picture
PHOTO_SIDE = 128  # this and the next three are in pixels
GAP = 6
LEFT_MARGIN = 84
TOP_MARGIN = 22


def print_table(out: Path) -> None:
    """Prints a line of test scores for each stage of the quick start that wrote into `out`."""

    def print_line(title: str, cells: list[str]) -> None:
        print(f"{title:<12}" + "".join(f"{cell:>12}" for cell in cells))

    print()
    print_line("held out", ["rows", *METRICS])
    for stage, title in STAGES.items():
        scores = read_json(out / f"eval-{stage}/scores.json")["test"]
        cells = ["-" if scores.get(name) is None else f"{scores[name]:.3f}" for name in METRICS]
        print_line(title, [str(scores["n"]), *cells])


def rows_to_show(out: Path) -> list[Row]:
    """Returns up to COLUMNS test rows with one photo each. They are evenly spaced, and not chosen by their scores."""
    test_rows = read_rows(out / "data/test.parquet", check_images=False)
    spacing = max(1, len(test_rows) // COLUMNS)
    with_one_photo = [row for row in test_rows[::spacing] if len(row.images) == 1]
    return with_one_photo[:COLUMNS]


def draw_answer(pen: ImageDraw.ImageDraw, completion: str, left: int, top: int) -> None:
    """Outlines the valid boxes of a completion on the photo whose upper left corner is at (left, top)."""
    for box in utils.parse_boxes(completion) or []:
        if utils.valid_box(box):
            x1, y1, x2, y2 = (PHOTO_SIDE * value for value in box["bbox"])
            pen.rectangle([left + x1, top + y1, left + x2, top + y2], outline="black", width=2)


def draw_boxes(out: Path) -> None:
    """Writes boxes.png, which has a column for each of a few test rows and a line for each stage's boxes."""
    rows = rows_to_show(out)
    cell = PHOTO_SIDE + GAP
    page = Image.new("RGB", (LEFT_MARGIN + COLUMNS * cell, TOP_MARGIN + len(STAGES) * cell), "white")
    pen = ImageDraw.Draw(page)
    for line, (stage, title) in enumerate(STAGES.items()):
        records = read_records(out / f"eval-{stage}/predictions.jsonl")
        completions = {record["id"]: record["completion"] for _, record in records if record["data"] == "test"}
        top = TOP_MARGIN + line * cell
        pen.text((4, top + PHOTO_SIDE // 2), title, "black", anchor="lm", font_size=13)
        for column, row in enumerate(rows):
            left = LEFT_MARGIN + column * cell
            page.paste(load_image(row.images[0]).resize((PHOTO_SIDE, PHOTO_SIDE)), (left, top))
            if line == 0:
                question = text_of(row.prompt[-1])
                pen.text((left, 3), question[:20], "black", font_size=13)
            draw_answer(pen, completions.get(row.id, ""), left, top)
    page.save(out / "boxes.png")


def main(out: Path) -> None:
    """Prints the table, draws the picture, and says where to look next."""
    print_table(out)
    draw_boxes(out)
    test_split = read_json(out / "data/summary.json")["splits"]["test"]
    if test_split.get("own") == "val":
        print("The data set has no test split: these are its validation photos, which chose nothing.")
    print(f"\nSee the boxes in {out / 'boxes.png'}, and every row in {out / 'eval-grpo/report.html'}")
    print(f"The model is {out / 'grpo/best'}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
