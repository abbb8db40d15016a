"""report.html: scores, then photos with their boxes, in one offline file. And one answer drawn on its photos."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from nanoground.data.images import load_image
from nanoground.errors import UserError
from nanoground.evaluation.answers import CAUSES
from nanoground.evaluation.page import THUMBNAIL, build_page, cut, drawable, question_of, thumbnail
from nanoground.evaluation.scores import Graded, notes_on, warnings_on

PHOTO_BYTES = 15_000_000  # of all thumbnails together, as text
MOST_MISTAKES = 60
QUALITY = ("iou_f1", "accuracy", "reward", "lowest score")  # rows are ranked by the first of these that they have


def build_report(
    title: str,
    graded: dict[str, list[Graded]],
    scores: dict,
    most_rows: int,
    note: str = "",
    mistakes: Sequence[dict] = (),
) -> str:
    entries = [(stem, one) for stem, own in graded.items() for one in own]
    qualities = [_quality(one) for _, one in entries]
    changes = [_quality(one) - _quality(one.before or one) for _, one in entries]
    photos: dict[str, int] = defaultdict(count().__next__)  # each stands in the page once, under its number
    suspects = [one | {"photos": [photos[one["image"]]]} for one in mistakes[:MOST_MISTAKES]]
    shown = []
    for stem, new in (entries[index] for index in choose_rows(qualities, changes, most_rows)):
        row = new.row
        shown.append(
            {
                "data": stem,
                "id": cut(row.id),
                "task": row.task or "",
                "question": question_of(row),
                "solution": cut(row.solution),
                "photos": [photos[path] for path in row.images],
                "targets": drawable(new.targets),
                "after": _answer(new),
                "before": new.before and _answer(new.before),
            }
        )
    page = {"title": title, "scores": scores, "total": len(entries), "rows": shown, "photos": [*_thumbnails(photos)]}
    page |= {"note": note, "mistakes": suspects, "all_mistakes": len(mistakes)}
    for key, remarks in (("warnings", warnings_on), ("notes", notes_on)):
        page[key] = [f"{stem}: {text}" for stem, summary in scores.items() for text in remarks(summary)]
    return build_page("nanoground.evaluation", "report", page)


def choose_rows(qualities: Sequence[float], changes: Sequence[float], most: int) -> list[int]:
    """At most `most` rows, worst first: a third the worst, a third the most changed, the rest from all over."""
    ranked = sorted(range(len(qualities)), key=qualities.__getitem__)
    if len(ranked) <= most:
        return ranked
    by_change = sorted(ranked, key=changes.__getitem__)
    chosen = set(ranked[: math.ceil(most / 3)])
    chosen |= {i for i in by_change[: most // 6] if changes[i] < 0}
    chosen |= {i for i in by_change[::-1][: most // 6] if changes[i] > 0}
    rest, room = [i for i in reversed(ranked) if i not in chosen], most - len(chosen)
    chosen |= {rest[k * len(rest) // room] for k in range(room)}
    return [i for i in ranked if i in chosen]


def _thumbnails(paths: Iterable[str]) -> Iterator[dict[str, Any]]:
    """A photo that is absent or over the budget leaves a blank with the reason."""
    spent = 0
    for path in paths:
        small = {"absent": "photo missing or unreadable" if spent < PHOTO_BYTES else "photo left out to save space"}
        with suppress(UserError, OSError):
            small = thumbnail(load_image(path, (THUMBNAIL, THUMBNAIL))) if spent < PHOTO_BYTES else small
        spent += len(small.get("jpeg", ""))
        yield small


def _quality(graded: Graded) -> float:
    return next((graded.metrics[name] for name in QUALITY if name in graded.metrics), 0.0)


def _answer(graded: Graded) -> dict[str, Any]:
    boxes = drawable(graded.reading.items)
    return {
        "text": cut(graded.completion),
        "boxes": boxes,
        "undrawn": len(graded.reading.items or ()) - len(boxes),
        "unparsed": graded.metrics.get("parse_rate") == 0,
        "unreadable": graded.reading.unreadable and CAUSES[graded.reading.unreadable].meaning,
        "repaired": graded.reading.repaired and CAUSES[graded.reading.repaired].meaning,
        "clipped": graded.reading.clipped,
        "quality": _quality(graded),
        "measure": next((name for name in QUALITY if name in graded.metrics), None),
    }


def draw_answer(paths: Sequence[str], items: list | None) -> list[Image.Image]:
    """Each photo with the answer's boxes and labels on it."""
    drawn = []
    for number, path in enumerate(paths):
        image = load_image(path)
        if (zoom := 512 // max(image.size)) > 1:  # else the label would cover a tiny photo
            image = image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
        pen, line = ImageDraw.Draw(image), max(2, max(image.size) // 250)
        font = ImageFont.load_default(7 * line)
        for box in drawable(items):
            if len(paths) == 1 or box["image"] in (None, number):
                corners = [value * image.size[i % 2] for i, value in enumerate(box["box"])]
                pen.rectangle(corners, outline="#ff2d95", width=line)
                label = "".join(c if c.isprintable() else " " for c in box["label"])
                place = (corners[0], max(0, corners[1] - 9 * line))
                pen.text(place, label, fill="white", font=font, stroke_width=max(1, line // 2), stroke_fill="black")
        drawn.append(image)
    return drawn
