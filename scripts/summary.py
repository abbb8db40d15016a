"""Prints the quick start's closing table, and draws its picture of boxes: `python -m scripts.summary OUT_DIR`."""

import sys
import textwrap
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from nanoground import utils
from nanoground.data.chats import text_of
from nanoground.data.images import load_image
from nanoground.data.rows import Row, read_rows
from nanoground.reading import read_json, read_records

STAGES = {"start": "untrained", "sft": "after SFT", "vote": "SFT with the vote", "grpo": "after GRPO"}
METRICS = {"acc@0.5": "Acc@0.5", "acc@0.75": "Acc@0.75", "iou_f1": "IoU-F1", "map@0.5:0.95": "mAP"}
COMPARED_STAGES = {"vote": "the vote", "grpo": "GRPO"}  # their evaluations have SFT's as the baseline
COMPARED_METRICS = ("iou_f1", "map@0.5:0.95")

DRAWN_STAGES = ("start", "sft", "grpo")
COLUMNS = 6  # questions in the picture
QUESTION_WIDTH = 21  # characters in a line above a photo
PHOTO_SIDE = 160  # this and the rest are in pixels
GAP = 10
FONT_SIZE = 15
LINE_HEIGHT = 22
LEFT_MARGIN = 100

Answers = dict[str, str]  # a model's completions, by the id of their row


def read_answers(out: Path, stage: str) -> Answers:
    """Returns the answers that a stage's model gave to the test rows."""
    records = read_records(out / f"eval-{stage}/predictions.jsonl")
    return {record["id"]: record["completion"] for _, record in records if record["data"] == "test"}


def read_scores(out: Path, stage: str, split: str = "test") -> dict:
    """Returns the entry of scores.json for a stage's model on one split."""
    return read_json(out / f"eval-{stage}/scores.json")[split]


def is_empty(answer: str) -> bool:
    """Says whether an answer is `[]`, which means that the object is not there. An unreadable answer is not."""
    return utils.parse_boxes(answer) == []


# ---- The table


def print_table(out: Path, rows: list[Row], answers: dict[str, Answers]) -> None:
    """Prints a line of test scores for each stage. The last column is left out if no row asks for an absent object."""

    def print_line(title: str, cells: list[str]) -> None:
        print(f"{title:<20}" + "".join(f"{cell:>12}" for cell in cells))

    absent_rows = [row for row in rows if is_empty(row.solution)]
    header = list(METRICS.values())
    if absent_rows:
        header.append("absent: []")
    print_line(f"{len(rows):,} test questions", header)
    for stage, title in STAGES.items():
        scores = read_scores(out, stage)
        cells = ["-" if scores.get(name) is None else f"{scores[name]:.3f}" for name in METRICS]
        if absent_rows:
            num_right = sum(is_empty(answers[stage][row.id]) for row in absent_rows)
            cells.append(f"{num_right} of {len(absent_rows)}")
        print_line(title, cells)

    print("\nAcc@0.5 is the share of single objects that are found with an IoU of at least 0.5. mAP is mAP@[.5:.95].")
    if absent_rows:
        print("The last column counts the right answer, [], to questions about an object that is not there.")
    else:
        print("No test row asks for an object that is not there.")


def print_changes(out: Path) -> None:
    """Prints how the vote and GRPO each change SFT's test scores, with the 95% intervals of the paired differences."""
    print("Changes from SFT on the same questions, with 95% intervals:")
    for stage, title in COMPARED_STAGES.items():
        changes = read_scores(out, stage)["baseline"]["difference"]
        parts = [describe_change(changes, name) for name in COMPARED_METRICS if changes.get(name) is not None]
        print(f"  {title:<10}" + ", ".join(parts))


def describe_change(changes: dict, metric: str) -> str:
    """Formats one metric's change like "mAP +0.138 (+0.120 to +0.156)". A single photo gives no interval."""
    text = f"{METRICS[metric]} {changes[metric]:+.3f}"
    if not changes["intervals"][metric]:
        return text
    low, high = changes["intervals"][metric]
    return f"{text} ({low:+.3f} to {high:+.3f})"


# ---- The picture


def iou_f1(row: Row, answer: str) -> float:
    """Returns an answer's IoU-F1. For one box and one target, that is their IoU."""
    return utils.matched_f1(utils.parse_boxes(answer), utils.parse_boxes(row.solution) or [])


def rows_to_show(rows: list[Row], sft_answers: Answers) -> list[Row]:
    """Returns up to COLUMNS rows with one photo each, of which the last asks for an absent object if any row does.

    The others are evenly spaced along SFT's scores, from its worst answer up. GRPO's answers do not affect the choice.
    """
    with_one_photo = [row for row in rows if len(row.images) == 1]
    absent_rows = [row for row in with_one_photo if is_empty(row.solution)][:1]
    present_rows = [row for row in with_one_photo if utils.parse_boxes(row.solution)]
    present_rows.sort(key=lambda row: iou_f1(row, sft_answers[row.id]))
    count = min(len(present_rows), COLUMNS - len(absent_rows))
    return [present_rows[index * len(present_rows) // count] for index in range(count)] + absent_rows


def caption_of(row: Row, answer: str) -> str:
    """Returns the few words under a photo that say how good the answer is."""
    targets = utils.parse_boxes(row.solution)
    boxes = utils.parse_boxes(answer)
    if boxes is None:
        return "no readable answer"
    if not targets:
        return "wrong: not there" if boxes else "right: [ ]"
    if not boxes:
        return "wrong: [ ]"
    if not any(map(utils.valid_box, boxes)):
        return "no valid box"
    metric = "IoU" if len(boxes) == len(targets) == 1 else "IoU-F1"
    return f"{metric} {iou_f1(row, answer):.2f}"


def photo_with_boxes(row: Row, answer: str) -> Image.Image:
    """Returns the row's photo, scaled to fit into PHOTO_SIDE, with the answer's valid boxes outlined."""
    photo = ImageOps.contain(load_image(row.images[0]), (PHOTO_SIDE, PHOTO_SIDE))
    pen = ImageDraw.Draw(photo)
    for box in utils.parse_boxes(answer) or []:
        if utils.valid_box(box):
            x1, y1, x2, y2 = box["bbox"]
            corners = (x1 * photo.width, y1 * photo.height, x2 * photo.width, y2 * photo.height)
            pen.rectangle(corners, outline="black", width=3)
    return photo


def draw_picture(rows: list[Row], answers: dict[str, Answers]) -> Image.Image:
    """Returns a picture with a column for each row, under its question, and a line of answers for each drawn stage."""
    questions = [textwrap.wrap(text_of(row.prompt[-1]), QUESTION_WIDTH, max_lines=3) for row in rows]
    top_margin = GAP + LINE_HEIGHT * max(map(len, questions), default=0)
    cell_width = PHOTO_SIDE + GAP
    cell_height = PHOTO_SIDE + LINE_HEIGHT + GAP
    bottom = top_margin + len(DRAWN_STAGES) * cell_height
    picture = Image.new("RGB", (LEFT_MARGIN + COLUMNS * cell_width, bottom + LINE_HEIGHT + GAP), "white")
    pen = ImageDraw.Draw(picture)

    for column, question in enumerate(questions):
        pen.text((LEFT_MARGIN + column * cell_width, GAP), "\n".join(question), "black", font_size=FONT_SIZE)
    for line, stage in enumerate(DRAWN_STAGES):
        top = top_margin + line * cell_height
        pen.text((GAP, top + PHOTO_SIDE // 2), STAGES[stage], "black", anchor="lm", font_size=FONT_SIZE)
        for column, row in enumerate(rows):
            left = LEFT_MARGIN + column * cell_width
            answer = answers[stage][row.id]
            photo = photo_with_boxes(row, answer)
            picture.paste(photo, (left, top))
            pen.text((left, top + photo.height + 2), caption_of(row, answer), "black", font_size=FONT_SIZE)
    note = "Held-out questions. Those with an object are evenly spaced along SFT's scores, starting with its worst."
    pen.text((LEFT_MARGIN, bottom), note, "dimgray", font_size=FONT_SIZE)
    return picture


def main(out: Path) -> None:
    """Prints the table, draws the picture, and says where to look next."""
    answers = {stage: read_answers(out, stage) for stage in STAGES}
    test_rows = read_rows(out / "data/test.parquet", check_images=False)
    rows = [row for row in test_rows if row.id in answers["grpo"]]  # an evaluation leaves out trained photos

    print()
    print_table(out, rows, answers)
    test_split = read_json(out / "data/summary.json")["splits"]["test"]
    if test_split.get("own") == "val":
        print("The data set has no test split: these are its validation photos, which chose nothing.")
    print_changes(out)

    draw_picture(rows_to_show(rows, answers["sft"]), answers).save(out / "boxes.png")
    print(f"\nSee the boxes in {out / 'boxes.png'}, and every row in {out / 'eval-grpo/report.html'}")
    best_f1 = read_scores(out, "grpo", "val").get("best_f1")
    if best_f1:
        print(f"On the validation rows, the best F1 is at predict.py --min_score {best_f1['min_score']}")
    print(f"The model is {out / 'grpo/best'}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
