"""Builds what report.html and rollouts.html share: one offline file, with small photos, boxes and bounded text."""

import base64
import io
import json
from importlib.resources import files
from typing import Any

from PIL import Image

from nanoground.data.chats import text_of
from nanoground.data.phrasings import FORMAT_HINTS, format_hint
from nanoground.data.rows import Row
from nanoground.utils import valid_box

THUMBNAIL = 400  # pixels on the longer side
LONGEST_TEXT = 1500  # characters of a question or an answer
LONGEST_LABEL = 60
MOST_BOXES = 100  # of one answer


def build_page(package: str, name: str, data: dict) -> str:
    """Returns the HTML of page.html, with the package's NAME.html as its body and `data` embedded as JSON."""
    template = files("nanoground.evaluation").joinpath("page.html").read_text("utf-8")
    body = files(package).joinpath(f"{name}.html").read_text("utf-8")
    data_json = json.dumps(data).replace("<", "\\u003c")  # without a `<`, no text in the data can close its <script>
    return template.replace("{{NAME}}", name).replace("{{BODY}}", body).replace("{{DATA}}", data_json)


def thumbnail(image: Image.Image) -> dict[str, Any]:
    """Returns a small copy of an image for a page: its JPEG in base64, its width and its height."""
    small = image.copy()
    small.thumbnail((THUMBNAIL, THUMBNAIL))
    quality = 70 if max(small.size) == THUMBNAIL else 90  # the page enlarges a smaller image, which shows its flaws
    jpeg = io.BytesIO()
    small.save(jpeg, "JPEG", quality=quality)
    return {"jpeg": base64.b64encode(jpeg.getvalue()).decode(), "width": small.width, "height": small.height}


def question_of(row: Row) -> str:
    """Returns the text of a row's prompt for a page, without the system message and the format hint.

    Those would fill every card with the same words. A long text is shortened by `cut`.
    """
    text = "\n".join(text_of(turn) for turn in row.prompt if turn["role"] != "system")
    for index in range(len(FORMAT_HINTS)):
        text = text.replace(format_hint(index, len(row.images) > 1), "")
    return cut(text.strip())


def cut(text: str) -> str:
    """Shortens a text to LONGEST_TEXT characters, and adds how many were left out."""
    if len(text) <= LONGEST_TEXT:
        return text
    return f"{text[:LONGEST_TEXT]}… ({len(text) - LONGEST_TEXT} more characters)"


def drawable(items: list | None) -> list[dict[str, Any]]:
    """Returns the first MOST_BOXES valid boxes of an answer, each as the "box", "label" and "image" to draw."""
    boxes = []
    for item in items or []:
        if box := valid_box(item):
            label = item.get("label")
            shown_label = label[:LONGEST_LABEL] if isinstance(label, str) else ""
            boxes.append({"box": list(box), "label": shown_label, "image": _image_number(item.get("image_id"))})
            if isinstance(item.get("colour"), int):  # predict.py's page gives each class a number for its colour
                boxes[-1]["colour"] = item["colour"]
    return boxes[:MOST_BOXES]


def _image_number(image_id: Any) -> int | None:
    """Returns the number of the image to draw a box on. No id gives None (every image), and a bad id -1 (no image)."""
    if image_id is None:
        return None
    return int(image_id) if image_id in range(1000) else -1
