"""Holds how a model was trained to read and write. The settings travel with every checkpoint, as nanoground.json."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from nanoground.data.box_formats import BoxFormat
from nanoground.data.chats import text_of
from nanoground.data.classes import DETECTION_TASKS, declared_classes, target_labels
from nanoground.data.model_files import model_file
from nanoground.data.rows import Row, Rows
from nanoground.data.wording import (
    SLOT,
    NativePrompt,
    Wording,
    classes_listed,
    example_query,
    is_in_own_words,
    names_its_labels,
    query_of,
    question_of,
    sample,
    system_of,
    wording_of,
)
from nanoground.errors import UserError, warn
from nanoground.parser import Args
from nanoground.utils import find_class
from nanoground.writing import write_json

FILE = "nanoground.json"
FORMAT_VERSION = 1  # of nanoground.json, run.json and a checkpoint's state.json
SET_BY_FLAGS = ("box_format", "box_decimals", "system_prompt", "image_splitting", "native_prompt", "tile_size")
NOT_STORED = ("tuned", "native")
NO_TILES = '--tile_size is only for classes: one tile cannot tell which is "the second button" or "the largest car".'


class NewerFormat(UserError):
    """A file was written by a later release, in a format that this one cannot read."""


def read_versioned(path: Path) -> dict[str, Any]:
    """Reads a JSON file that `write_versioned` wrote, checks its format version, and returns the other keys."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        version = content.pop("format_version")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: damaged or missing ({error})") from None
    if version != FORMAT_VERSION:
        raise NewerFormat(f"{path}: format version {version}, but this release reads {FORMAT_VERSION}; upgrade it")
    return content


def write_versioned(path: Path, content: dict[str, Any]) -> None:
    """Writes `content` as JSON, together with this release's format version."""
    write_json(path, {"format_version": FORMAT_VERSION, **content})


@dataclass(frozen=True)
class Settings:
    """How to show a model its photos, word its questions and read its boxes."""

    box_format: str = "bbox"
    box_decimals: int = 4
    system_prompt: str = ""
    image_splitting: bool = False
    tile_size: int = 0
    max_completion_length: int = 256  # tokens that the training rows' answers need
    # The fields of `Wording`: how the training rows were worded.
    format_hint: bool = True
    question_first: bool = False
    question: str | None = None
    ask: str = "class"
    system: str = ""
    objects: str = ""
    own_words: bool = False

    example_query: str = ""  # a query of the training rows, for the model card
    classes: Sequence[str] = ()  # what predict.py looks for when it gets no query
    native_prompt: bool = False  # whether questions are put in the native prompt
    tuned: bool = field(default=False, compare=False)  # whether this project trained the model
    native: NativePrompt | None = field(default=None, compare=False)  # the native prompt of the model's family

    @staticmethod
    def of(args: Args, rows: Sequence[Row] = (), native: NativePrompt | None = None) -> "Settings":
        """Returns the settings stored with --model, overridden by the flags.

        Training `rows` then set the wording and the classes, with a warning if the model was taught another wording.
        Rows that ask in the user's own words turn off a stored tile size.
        """
        path = model_file(args.model, FILE)
        stored = Settings(**read_versioned(path), tuned=True) if path else Settings()
        settings = replace(stored, native=native)._with_flags(args)
        if not rows:
            if settings.own_words and settings.tile_size != stored.tile_size and settings.tile_size:
                raise UserError(f"{args.model} was taught questions in your own words, on whole photos. {NO_TILES}")
            return settings
        file = rows.path if isinstance(rows, Rows) else None
        if os.environ.get("RANK", "0") == "0":
            settings.warn_of_mismatch(rows, file or "the rows", args)
        settings = settings._trained_on(rows, file)
        if settings.own_words and not args.tile_size:
            return replace(settings, tile_size=0)  # an earlier stage may have used tiles, but these rows will not
        return settings

    def _with_flags(self, args: Args) -> "Settings":
        """Returns a copy in which each flag that was given replaces its setting.

        With the native prompt on, the box format becomes that prompt's, and another --box_format raises a UserError.
        """
        given = {name: value for name, value in vars(args).items() if name in SET_BY_FLAGS and value is not None}
        settings = replace(self, **given)
        if not settings.native_prompt:
            return settings
        if not self.native:
            raise UserError(f"--native_prompt: none is known for {args.model}")
        native_format = self.native.box_format
        if given.get("box_format", native_format) != native_format:
            raise UserError(f"the native prompt of {args.model} asks for --box_format {native_format}")
        return replace(settings, box_format=native_format)

    def _trained_on(self, rows: Sequence[Row], file: str | None) -> "Settings":
        """Returns a copy that remembers the wording and the classes of these training rows."""
        wording = wording_of(rows)
        classes = declared_classes(file, wording.objects) or self._classes_from_labels(rows) or ()
        if wording.question is None and not names_its_labels(rows):
            classes = ()  # the model was never asked for these labels
        return replace(self, **asdict(wording), classes=classes, example_query=example_query(rows, wording), tuned=True)

    def _classes_from_labels(self, rows: Sequence[Row]) -> Sequence[str] | None:
        """Returns the labels of the rows' boxes, or None if they are too many to be classes.

        If the stored classes include all those labels, it returns the stored classes instead.
        """
        labels = target_labels(rows)
        if labels is not None and set(labels) <= set(self.classes):
            return self.classes  # a later stage's rows may lack a rare class
        return labels

    @property
    def wording(self) -> Wording:
        """The wording of the training rows."""
        return Wording(**{setting.name: vars(self)[setting.name] for setting in fields(Wording)})

    def question_row(self, row_id: str, images: Sequence[str], query: str, like: Row | None = None) -> Row:
        """Returns a row that asks this model for `query` on these images, in the wording that it was taught.

        Where the training questions were in free words, the query is the whole question. `like` is a data row that
        the new one replaces, and whose system message, task and columns it keeps.
        """
        query = find_class(query, self.classes) or query
        wording = replace(self.wording, question=SLOT) if self._is_whole_question(query) else self.wording
        if like and not wording.system:
            wording = replace(wording, system=system_of(like))
        row = wording.row(row_id, images, query)
        if like:
            row = replace(row, columns=like.columns, where=like.where)
        if self.own_words or (like and is_in_own_words(like)):
            return row  # its task says whether it is in own words, and it is never tiled
        return replace(row, task=like.task if like else DETECTION_TASKS[0])  # --tile_size applies to detection tasks

    def example_row(self, image: str) -> Row:
        """Returns a row that asks a real question of the training rows about `image`, to show how to ask the model."""
        # A checkpoint of an earlier release has no example, and an untuned model has no classes either.
        query = self.objects or self.example_query or next(iter(self.classes), "the red car")
        return self.question_row("example", [image], query)

    def query_in(self, row: Row) -> str | None:
        """Returns the query to give `question_row`, so that it asks what a data row asks.

        None means that the row must be asked as it is written.
        """
        query = query_of(row)
        if query is None or (is_in_own_words(row) and not self.tuned):
            return None
        if self._is_whole_question(query) and not classes_listed(row):
            return question_of(row)
        return query

    def _is_whole_question(self, query: str) -> bool:
        """Returns whether the query is sent as it is, because the model was tuned without a question template.

        The bare name of a class is no question, so that still gets the built-in template.
        """
        return self.tuned and self.question is None and not find_class(query, self.classes)

    def prompt_text(self, row: Row) -> str:
        """Returns a row's last question as the model reads it: in any native prompt, and in its box format."""
        messages = self.native.reword(row) if self.native and self.native_prompt else row.messages
        sizes = [(1000, 1000)] * len(row.images)  # no photo is opened; only a box inside a question needs its size
        (question,) = BoxFormat(self.box_format, self.box_decimals).to_model(messages[-2:-1], sizes)
        return text_of(question)

    def warn_of_mismatch(self, rows: Sequence[Row], name: str, args: Args) -> None:
        """Warns if the rows are not worded as the model was taught. The warning calls the rows `name`.

        Such a model can get every answer wrong, and nothing else would say why. It also warns if --native_prompt cannot
        reword some rows, and if an untuned model has a native prompt that the flags do not mention.
        """
        sampled_rows = sample(rows)
        rewordable = sum(query_of(row) is not None for row in sampled_rows)
        if self.native_prompt and rewordable < len(sampled_rows):
            warn(
                f"{name}: about {1 - rewordable / len(sampled_rows):.0%} of the questions are in words of their own, "
                "which --native_prompt leaves as they are"
            )
        if not self.tuned:
            knows_native_prompt = self.native and not args.model.startswith("random:")
            if rewordable and knows_native_prompt and args.native_prompt is None:
                warn(f"{name} is not worded in the native prompt of {args.model}; --native_prompt rewords it")
        elif any(row.images for row in sampled_rows):
            wording = wording_of(rows)
            if self.native_prompt:  # the native prompt takes only the query from a row
                wording = replace(self.wording, ask=wording.ask, objects=wording.objects)
            if differences := wording.differences(self.wording):
                warn(f"{name} asks otherwise than the model was trained, and is not reworded: {'; '.join(differences)}")

    def save(self, folder: Path) -> None:
        """Writes the settings into a model's folder."""
        write_versioned(folder / FILE, {name: value for name, value in vars(self).items() if name not in NOT_STORED})
