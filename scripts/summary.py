"""The quick start's closing table and its picture of boxes: `python -m scripts.summary OUT_DIR`."""

import json
import sys
from pathlib import Path

from PIL import Image, ImageDraw

from nanoground import utils
from nanoground.data.chats import text_of
from nanoground.data.images import load_image
from nanoground.data.rows import read_rows
from nanoground.reading import read_records

STAGES = {"start": "untrained", "sft": "after SFT", "grpo": "after GRPO"}
METRICS = ("acc@0.5", "acc@0.75", "iou_f1", "parse_rate")
SIDE, GAP, MARGIN, HEADER, COLUMNS = 128, 6, 84, 22, 6


def print_table(out: Path) -> None:
    print(f"\n{'held out':<12}" + "".join(f"{name:>12}" for name in ("rows", *METRICS)))
    for stage, title in STAGES.items():
        scores = json.loads((out / f"eval-{stage}/scores.json").read_text())["test"]
        cells = ["-" if scores.get(name) is None else f"{scores[name]:.3f}" for name in METRICS]
        print(f"{title:<12}" + "".join(f"{cell:>12}" for cell in (scores["n"], *cells)))


def draw_boxes(out: Path) -> None:
    """Evenly spaced test rows, not chosen ones, with each stage's boxes."""
    test = read_rows(out / "data/test.parquet", check_images=False)
    rows = [row for row in test[:: max(1, len(test) // COLUMNS)] if len(row.images) == 1][:COLUMNS]
    page = Image.new("RGB", (MARGIN + COLUMNS * (SIDE + GAP), HEADER + len(STAGES) * (SIDE + GAP)), "white")
    pen = ImageDraw.Draw(page)
    for line, (stage, title) in enumerate(STAGES.items()):
        answers = read_records(out / f"eval-{stage}/predictions.jsonl")
        said = {one["id"]: one["completion"] for _, one in answers if one["data"] == "test"}
        top = HEADER + line * (SIDE + GAP)
        pen.text((4, top + SIDE // 2), title, "black", anchor="lm", font_size=13)
        for column, row in enumerate(rows):
            left = MARGIN + column * (SIDE + GAP)
            page.paste(load_image(row.images[0]).resize((SIDE, SIDE)), (left, top))
            if line == 0:
                pen.text((left, 3), text_of(row.prompt[-1])[:20], "black", font_size=13)
            for box in filter(utils.valid_box, utils.parse_boxes(said.get(row.id, "")) or []):
                pen.rectangle([at + SIDE * x for at, x in zip((left, top) * 2, box["bbox"])], outline="black", width=2)
    page.save(out / "boxes.png")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    print_table(folder)
    draw_boxes(folder)
    if json.loads((folder / "data/summary.json").read_bytes())["splits"]["test"].get("own") == "val":
        print("The data set has no test split: these are its validation photos, which chose nothing.")
    print(f"\nSee the boxes in {folder / 'boxes.png'}, and every row in {folder / 'eval-grpo/report.html'}")
    print(f"The model is {folder / 'grpo/best'}")
