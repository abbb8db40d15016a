"""Builds report.html, which shows the scores and the photos with their boxes; and draws one answer on its photos."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from nanoground.data.images import load_image
from nanoground.errors import UserError
from nanoground.evaluation.answers import CAUSES
from nanoground.evaluation.page import THUMBNAIL, build_page, cut, drawable, question_of, thumbnail
from nanoground.evaluation.remarks import notes_on, warnings_on
from nanoground.evaluation.scores import Graded

PHOTO_BYTES = 15_000_000  # the limit for all thumbnails together, in base64
MOST_MISTAKES = 60
QUALITY_METRICS = ("iou_f1", "accuracy", "reward", "lowest score")  # a row is ranked by the first of these that it has
SMALLEST_DRAWING = 512  # pixels; a smaller photo is enlarged toward this, or a label would cover it


def build_report(
    title: str,
    graded: dict[str, list[Graded]],
    scores: dict,
    most_rows: int,
    note: str = "",
    mistakes: Sequence[dict] = (),
) -> str:
    """Returns the HTML of a report with the scores, the likeliest label mistakes, and up to `most_rows` answers.

    `graded` and `scores` are keyed by the data file's name. `note` is a text that stands above the answers.
    """
    photo_numbers: dict[str, int] = {}  # the page holds each photo once, and the cards refer to it by its number

    def number_photos(paths: Sequence[str]) -> list[int]:
        return [photo_numbers.setdefault(path, len(photo_numbers)) for path in paths]

    mistake_cards = [mistake | {"photos": number_photos([mistake["image"]])} for mistake in mistakes[:MOST_MISTAKES]]

    answers = [(file_name, answer) for file_name, file_answers in graded.items() for answer in file_answers]
    qualities = [_quality(answer) for _, answer in answers]
    changes = [_quality(answer) - _quality(answer.before or answer) for _, answer in answers]
    row_cards = []
    for index in choose_rows(qualities, changes, most_rows):
        file_name, answer = answers[index]
        row_cards.append(_row_card(file_name, answer, number_photos(answer.row.images)))

    data = {
        "title": title,
        "scores": scores,
        "total": len(answers),
        "rows": row_cards,
        "photos": list(_thumbnails(photo_numbers)),
        "note": note,
        "mistakes": mistake_cards,
        "all_mistakes": len(mistakes),
        "warnings": [f"{name}: {text}" for name, summary in scores.items() for text in warnings_on(summary)],
        "notes": [f"{name}: {text}" for name, summary in scores.items() for text in notes_on(summary)],
    }
    return build_page("nanoground.evaluation", "report", data)


def choose_rows(qualities: Sequence[float], changes: Sequence[float], most: int) -> list[int]:
    """Returns the indices of at most `most` rows to show, the worst first.

    A third are the worst rows, up to a third changed most from the baseline, and the rest are spread over all others.
    """
    worst_first = sorted(range(len(qualities)), key=lambda index: qualities[index])
    if len(worst_first) <= most:
        return worst_first
    chosen = set(worst_first[: math.ceil(most / 3)])

    most_lost_first = sorted(worst_first, key=lambda index: changes[index])
    most_gained_first = most_lost_first[::-1]
    chosen.update(index for index in most_lost_first[: most // 6] if changes[index] < 0)
    chosen.update(index for index in most_gained_first[: most // 6] if changes[index] > 0)

    others = [index for index in reversed(worst_first) if index not in chosen]
    room = most - len(chosen)
    chosen.update(others[slot * len(others) // room] for slot in range(room))
    return [index for index in worst_first if index in chosen]


def _thumbnails(paths: Iterable[str]) -> Iterator[dict[str, Any]]:
    """Yields each photo's thumbnail. A photo that is unreadable, or past PHOTO_BYTES, gets the reason instead."""
    bytes_used = 0
    for path in paths:
        if bytes_used >= PHOTO_BYTES:
            yield {"absent": "photo left out to save space"}
            continue
        try:
            small = thumbnail(load_image(path, (THUMBNAIL, THUMBNAIL)))
        except (UserError, OSError):
            yield {"absent": "photo missing or unreadable"}
            continue
        bytes_used += len(small["jpeg"])
        yield small


def _row_card(file_name: str, answer: Graded, photo_numbers: list[int]) -> dict[str, Any]:
    """Returns what the page shows of one row: the question, the targets, the answer and the baseline's answer."""
    return {
        "data": file_name,
        "id": cut(answer.row.id),
        "task": answer.row.task or "",
        "question": question_of(answer.row),
        "solution": cut(answer.row.solution),
        "photos": photo_numbers,
        "targets": drawable(answer.targets),
        "after": _answer_card(answer),
        "before": _answer_card(answer.before) if answer.before else None,
    }


def _answer_card(answer: Graded) -> dict[str, Any]:
    """Returns what the page shows of one answer: its text, its boxes, its quality, and what was wrong with it."""
    reading = answer.reading
    boxes = drawable(reading.items)
    return {
        "text": cut(answer.completion),
        "boxes": boxes,
        "undrawn": len(reading.items or []) - len(boxes),
        "unparsed": answer.metrics.get("parse_rate") == 0,
        "unreadable": CAUSES[reading.unreadable].meaning if reading.unreadable else None,
        "repaired": CAUSES[reading.repaired].meaning if reading.repaired else None,
        "clipped": reading.clipped,
        "quality": _quality(answer),
        "measure": _quality_metric(answer),
    }


def _quality_metric(answer: Graded) -> str | None:
    """Returns the name of the metric that ranks an answer on the page, or None if it has no such metric."""
    return next((name for name in QUALITY_METRICS if name in answer.metrics), None)


def _quality(answer: Graded) -> float:
    """Returns the value that ranks an answer on the page, which is 0 if it has none of QUALITY_METRICS."""
    name = _quality_metric(answer)
    return answer.metrics[name] if name else 0.0


def draw_answer(paths: Sequence[str], items: list | None) -> list[Image.Image]:
    """Returns each photo of a question with the answer's boxes and labels drawn on it. A small photo is enlarged."""
    images = []
    for number, path in enumerate(paths):
        image = load_image(path)
        zoom = SMALLEST_DRAWING // max(image.size)
        if zoom > 1:
            image = image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
        for box in drawable(items):
            if len(paths) == 1 or box["image"] in (None, number):
                _draw_box(image, box["box"], box["label"])
        images.append(image)
    return images


def _draw_box(image: Image.Image, box: Sequence[float], label: str) -> None:
    """Draws a box in 0-1 onto the image, with its label above it. Lines and letters grow with the image."""
    pen = ImageDraw.Draw(image)
    line_width = max(2, max(image.size) // 250)
    x1, y1, x2, y2 = box
    corners = [x1 * image.width, y1 * image.height, x2 * image.width, y2 * image.height]
    pen.rectangle(corners, outline="#ff2d95", width=line_width)

    printable_label = "".join(character if character.isprintable() else " " for character in label)
    position = (corners[0], max(0, corners[1] - 9 * line_width))
    font = ImageFont.load_default(7 * line_width)
    outline_width = max(1, line_width // 2)
    pen.text(position, printable_label, fill="white", font=font, stroke_width=outline_width, stroke_fill="black")
