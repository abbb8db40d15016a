"""report.html: scores, then photos with their boxes, in one offline file. And one answer drawn on its photos."""

import base64
import io
import json
import math
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from nanoground.data.chats import text_of
from nanoground.data.images import load_image
from nanoground.data.phrasings import FORMAT_HINTS, format_hint
from nanoground.data.rows import Row
from nanoground.errors import UserError
from nanoground.evaluation.answers import CAUSES
from nanoground.evaluation.scores import Graded, notes_on, warnings_on
from nanoground.utils import valid_box

THUMBNAIL = 400  # pixels on the longer side
PHOTO_BYTES = 15_000_000  # of all thumbnails together, as text
LONGEST_TEXT = 1500
MOST_BOXES, MOST_MISTAKES = 100, 60
QUALITY = ("iou_f1", "accuracy", "reward", "lowest score")  # rows are ranked by the first of these that they have


def build_report(
    title: str,
    graded: dict[str, list[Graded]],
    scores: dict,
    most_rows: int,
    note: str = "",
    mistakes: Sequence[dict] = (),
) -> str:
    """The page. What the data or a model wrote goes in as JSON, which the page shows as text, never as markup."""
    entries = [(stem, one) for stem, own in graded.items() for one in own]
    qualities = [_quality(one) for _, one in entries]
    changes = [_quality(one) - _quality(one.before or one) for _, one in entries]
    photos = _Photos()
    suspects = [one | {"photos": [photos.add(one["image"])]} for one in mistakes[:MOST_MISTAKES]]
    shown = []
    for stem, new in (entries[index] for index in choose_rows(qualities, changes, most_rows)):
        row = new.row
        shown.append(
            {
                "data": stem,
                "id": _cut(row.id),
                "task": row.task or "",
                "question": _question(row),
                "solution": _cut(row.solution),
                "photos": [photos.add(path) for path in row.images],
                "targets": _boxes(new.targets),
                "after": _answer(new),
                "before": new.before and _answer(new.before),
            }
        )
    page = {"title": title, "scores": scores, "total": len(entries), "rows": shown, "photos": photos.thumbnails}
    page |= {"note": note, "mistakes": suspects, "all_mistakes": len(mistakes)}
    for key, remarks in (("warnings", warnings_on), ("notes", notes_on)):
        page[key] = [f"{stem}: {text}" for stem, summary in scores.items() for text in remarks(summary)]
    template = files("nanoground.evaluation").joinpath("report.html").read_text(encoding="utf-8")
    return template.replace("{{DATA}}", json.dumps(page).replace("<", "\\u003c"))  # no `<`, so no `</script>`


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


class _Photos:
    """Each photo once, as a small JPEG. One that is absent or over the budget leaves a blank with the reason."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.thumbnails: list[dict[str, Any]] = []
        self.spent = 0

    def add(self, path: str) -> int:
        if path not in self.numbers:
            self.numbers[path] = len(self.thumbnails)
            self.thumbnails.append(self._thumbnail(path))
        return self.numbers[path]

    def _thumbnail(self, path: str) -> dict[str, Any]:
        if self.spent >= PHOTO_BYTES:
            return {"absent": "photo left out to keep the file small"}
        try:
            image = load_image(path, (THUMBNAIL, THUMBNAIL))
        except (UserError, OSError):
            return {"absent": "photo missing or unreadable"}
        image.thumbnail((THUMBNAIL, THUMBNAIL))
        jpeg = io.BytesIO()
        image.save(jpeg, "JPEG", quality=70 if max(image.size) == THUMBNAIL else 90)
        text = base64.b64encode(jpeg.getvalue()).decode()
        self.spent += len(text)
        return {"jpeg": text, "width": image.width, "height": image.height}


def _question(row: Row) -> str:
    """The conversation before the answer, less the format hint, which would fill every card with the same words."""
    text = "\n".join(text_of(turn) for turn in row.prompt if turn["role"] != "system")
    for index in range(len(FORMAT_HINTS)):
        text = text.replace(format_hint(index, len(row.images) > 1), "")
    return _cut(text.strip())


def _quality(graded: Graded) -> float:
    return next((graded.metrics[name] for name in QUALITY if name in graded.metrics), 0.0)


def _cut(text: str) -> str:
    return text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]}… ({len(text) - LONGEST_TEXT} more characters)"


def _boxes(items: list | None) -> list[dict[str, Any]]:
    """What can be drawn of an answer. `image` is None for a box that names none, which is then drawn on each."""
    boxes = []
    for item in items or ():
        if box := valid_box(item):
            label, image = item.get("label"), item.get("image_id")
            if image is not None:
                image = int(image) if image in range(1000) else -1
            boxes.append({"box": list(box), "label": label[:60] if isinstance(label, str) else "", "image": image})
    return boxes[:MOST_BOXES]


def _answer(graded: Graded) -> dict[str, Any]:
    boxes = _boxes(graded.reading.items)
    return {
        "text": _cut(graded.completion),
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
        for box in _boxes(items):
            if len(paths) == 1 or box["image"] in (None, number):
                corners = [value * image.size[i % 2] for i, value in enumerate(box["box"])]
                pen.rectangle(corners, outline="#ff2d95", width=line)
                label = "".join(c if c.isprintable() else " " for c in box["label"])
                place = (corners[0], max(0, corners[1] - 9 * line))
                pen.text(place, label, fill="white", font=font, stroke_width=max(1, line // 2), stroke_fill="black")
        drawn.append(image)
    return drawn
