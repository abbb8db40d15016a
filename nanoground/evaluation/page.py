"""What report.html and rollouts.html share: one offline file, with small photos, boxes and bounded text."""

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
LONGEST_TEXT, MOST_BOXES = 1500, 100


def build_page(package: str, name: str, data: dict) -> str:
    """The package's NAME.html inside page.html. The data goes in as JSON, and is shown as text, never as markup."""
    frame = files("nanoground.evaluation").joinpath("page.html").read_text("utf-8").replace("{{NAME}}", name)
    page = frame.replace("{{BODY}}", files(package).joinpath(f"{name}.html").read_text("utf-8"))
    return page.replace("{{DATA}}", json.dumps(data).replace("<", "\\u003c"))  # no `<`, so no `</script>`


def thumbnail(image: Image.Image) -> dict[str, Any]:
    image, jpeg = image.copy(), io.BytesIO()
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(jpeg, "JPEG", quality=70 if max(image.size) == THUMBNAIL else 90)
    return {"jpeg": base64.b64encode(jpeg.getvalue()).decode(), "width": image.width, "height": image.height}


def question_of(row: Row) -> str:
    """The conversation before the answer, less the format hint, which would fill every card with the same words."""
    text = "\n".join(text_of(turn) for turn in row.prompt if turn["role"] != "system")
    for index in range(len(FORMAT_HINTS)):
        text = text.replace(format_hint(index, len(row.images) > 1), "")
    return cut(text.strip())


def cut(text: str) -> str:
    return text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]}… ({len(text) - LONGEST_TEXT} more characters)"


def drawable(items: list | None) -> list[dict[str, Any]]:
    """What can be drawn of an answer. `image` is None for a box that names none, which is then drawn on each."""
    boxes = []
    for item in items or ():
        if box := valid_box(item):
            label, image = item.get("label"), item.get("image_id")
            if image is not None:
                image = int(image) if image in range(1000) else -1
            boxes.append({"box": list(box), "label": label[:60] if isinstance(label, str) else "", "image": image})
    return boxes[:MOST_BOXES]
