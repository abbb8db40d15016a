"""How a model was trained to read and write. It travels with every checkpoint, as nanoground.json."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from nanoground.data.box_formats import BoxFormat
from nanoground.data.chats import text_of
from nanoground.data.classes import declared_classes, target_labels
from nanoground.data.rows import Row, Rows
from nanoground.data.trained_photos import model_file
from nanoground.data.wording import NativePrompt, Wording, query_of, sample, wording_of
from nanoground.errors import UserError, warn
from nanoground.parser import Args
from nanoground.writing import write_json

FILE = "nanoground.json"
FORMAT_VERSION = 1  # of nanoground.json, run.json and a checkpoint's state.json
SET_BY_FLAGS = ("box_format", "box_decimals", "system_prompt", "image_splitting", "native_prompt", "tile_size")


class NewerFormat(UserError):
    pass


def read_versioned(path: Path) -> dict[str, Any]:
    """A JSON file that this project wrote, less its format version."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        version = content.pop("format_version")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: damaged or missing ({error})") from None
    if version != FORMAT_VERSION:
        raise NewerFormat(f"{path}: format version {version}, but this release reads {FORMAT_VERSION}; upgrade it")
    return content


def write_versioned(path: Path, content: dict[str, Any]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, **content})


@dataclass(frozen=True)
class Settings:
    box_format: str = "bbox"
    box_decimals: int = 4
    system_prompt: str = ""
    image_splitting: bool = False
    tile_size: int = 0
    max_completion_length: int = 256  # room for the training rows' answers
    # How the training rows were worded, so that a new question can be worded alike. See `Wording`.
    format_hint: bool = True
    question_first: bool = False
    question: str | None = None
    ask: str = "class"
    system: str = ""
    objects: str = ""
    classes: Sequence[str] = ()
    native_prompt: bool = False
    # Not stored: whether this project trained the model, and the native prompt of its family.
    tuned: bool = field(default=False, compare=False)
    native: NativePrompt | None = field(default=None, compare=False)

    @staticmethod
    def of(args: Args, rows: Sequence[Row] = (), native: NativePrompt | None = None) -> "Settings":
        """The model's own settings, then the flags that were given, then the wording of the training rows."""
        path = model_file(args.model, FILE)
        stored = Settings(**read_versioned(path), tuned=True) if path else Settings()
        given = {name: value for name, value in vars(args).items() if name in SET_BY_FLAGS and value is not None}
        settings = replace(stored, **given, native=native)
        if settings.native_prompt:
            if not native:
                raise UserError(f"--native_prompt: none is known for {args.model}")
            if given.get("box_format", native.box_format) != native.box_format:
                raise UserError(f"the native prompt of {args.model} asks for --box_format {native.box_format}")
            settings = replace(settings, box_format=native.box_format)
        if not rows:
            return settings
        file = rows.path if isinstance(rows, Rows) else None
        if os.environ.get("RANK", "0") == "0":
            settings.warn_of_mismatch(rows, file or "the rows", args)
        wording = wording_of(rows)
        classes: Sequence[str] | None = declared_classes(file, wording.objects)
        if not classes and (classes := target_labels(rows)) is not None and set(classes) <= set(stored.classes):
            classes = stored.classes  # a later stage's rows may lack a rare class
        return replace(settings, **asdict(wording), classes=classes or (), tuned=True)

    @property
    def wording(self) -> Wording:
        return Wording(**{one.name: vars(self)[one.name] for one in fields(Wording)})

    def question_row(self, row_id: str, images: Sequence[str], query: str) -> Row:
        """Returns a row that asks this model for `query` on these images, in the wording that it was taught."""
        return self.wording.row(row_id, images, query)

    def prompt_text(self, row: Row) -> str:
        """Returns a row's last question as the model reads it: in any native prompt, and in its box format."""
        messages = self.native.reword(row) if self.native and self.native_prompt else row.messages
        sizes = [(1000, 1000)] * len(row.images)  # no photo is opened; only a box inside a question needs its size
        (question,) = BoxFormat(self.box_format, self.box_decimals).to_model(messages[-2:-1], sizes)
        return text_of(question)

    def warn_of_mismatch(self, rows: Sequence[Row], name: str, args: Args) -> None:
        """A model that is asked otherwise than it was taught can get every answer wrong."""
        some = sample(rows)
        ours = sum(query_of(row) is not None for row in some)
        if self.native_prompt and ours < len(some):
            warn(
                f"{name}: about {1 - ours / len(some):.0%} of the questions are in words of their own, "
                "which --native_prompt leaves as they are"
            )
        if not self.tuned:
            if ours and self.native and args.native_prompt is None and not args.model.startswith("random:"):
                warn(f"{name} is not worded in the native prompt of {args.model}; --native_prompt rewords it")
        elif any(row.images for row in some):
            theirs = wording_of(rows)
            if self.native_prompt:  # which takes only what is asked for from the rows
                theirs = replace(self.wording, ask=theirs.ask, objects=theirs.objects)
            if differences := theirs.differences(self.wording):
                warn(f"{name} asks otherwise than the model was trained, and is not reworded: {'; '.join(differences)}")

    def save(self, folder: Path) -> None:
        write_versioned(folder / FILE, {name: v for name, v in vars(self).items() if name not in ("tuned", "native")})
