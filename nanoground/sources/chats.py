"""Other trainers' rows: TRL's, LLaVA's and ShareGPT's, LLaMA-Factory's, ms-swift's, VLM-R1's and OpenAI's."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanoground.data.chats import image_paths, normalise_chat, text_of
from nanoground.data.examples import Example, Tally
from nanoground.data.layouts import IMAGE_COLUMNS
from nanoground.data.rows import column_type, to_id
from nanoground.data.splits import SPLIT_NAMES
from nanoground.data.targets import WrongScale
from nanoground.errors import UserError
from nanoground.reading import check_unicode, excerpt
from nanoground.sources import tables
from nanoground.sources.chat_boxes import BoxReader
from nanoground.sources.chat_layouts import place_images, take_chat

_RESERVED = ("messages", "solution", "completions", "prompts")  # rows or rewards use these names themselves


def read(args: argparse.Namespace, folder: Path, tally: Tally) -> Iterator[Example]:
    """Embedded images are saved in `folder`."""
    converter = _Converter(args, folder, tally)
    unseen = {*args.image_column, *args.keep_columns} - {"none"}
    for index, (split, _, where, record) in enumerate(converter.source.records()):
        unseen -= record.keys()
        if record.get("kto_tag") is False or record.get("label") is False:
            tally.skip("chats", "answer that is marked as undesirable", where)
            continue
        try:
            yield replace(converter.example(record, index, where), split=SPLIT_NAMES.get(split, ""))
        except UserError as error:
            reason = "box that does not fit --boxes_in" if isinstance(error, WrongScale) else "unreadable row"
            tally.reject("chats", reason, f"{where}: {error}")
    if unseen:
        raise UserError(f"{args.input} has no column {min(unseen)!r}, which --image_column or --keep_columns names")


class _Converter:
    def __init__(self, args: argparse.Namespace, folder: Path, tally: Tally) -> None:
        self.args, self.tally, self.source = args, tally, tables.Source(args, folder, tally, self._all_images)
        self.ids: set[str] = set()
        self.types: dict[str, Any] = {}  # Arrow's, of each column so far

    def example(self, record: dict, index: int, where: str) -> Example:
        def lost(key: str) -> None:
            self.tally.skip("chats", f"key {excerpt(key)} of a message or its part", where)

        row_id = check_unicode(to_id(record.pop("id", None), default=index))
        task = check_unicode(str(record.pop("task", None) or "").strip()) or "chats"
        named = {name: record.get(name) for name in self.args.keep_columns}  # even if the chat is made of them
        messages = take_chat(record, lost)
        names = self._image_columns(record)
        beside, parts = tables.images_in(record, names), _image_parts(messages)
        for name in self.source.unshown(record, [*names, *named], beside + [part["image"] for part in parts]):
            self.tally.skip("chats", f"column {name!r}, whose image is not shown", where)
            del record[name]
        record = {name: cell for name, cell in record.items() if name not in (*names, *IMAGE_COLUMNS)}
        for part in parts:
            part["image"] = self.source.path(part["image"])
        place_images(messages, list(map(self.source.path, beside)))
        if self.args.boxes_in != "none":
            BoxReader(self.args, record, where, self.tally).convert(messages)

        chat = normalise_chat(messages)
        question = "\n".join(text_of(message) for message in chat if message["role"] == "user")
        if not question.strip():
            self.tally.assume("chats", "a question with no text is its images alone", where)
        if row_id in self.ids:  # LLaVA's ids are those of the photos
            self.tally.fix("chats", "id that an earlier row has; the row's number was added", where)
        while row_id in self.ids:
            row_id = f"{row_id}/{index}"
        self.ids.add(row_id)
        images, answer, columns = image_paths(chat), text_of(chat[-1]), self._columns(record | named, where)
        return Example(row_id, task, images, answer, question=question, columns=columns, where=where, chat=chat)

    def _image_columns(self, record: dict) -> Sequence[str]:
        return self.args.image_column or [name for name in IMAGE_COLUMNS if tables.images_in(record, [name])][:1]

    def _all_images(self, record: dict) -> Iterator:
        yield from tables.images_in(record, self._image_columns(record))
        with suppress(UserError):  # such a row is reported when its turn comes
            yield from (part["image"] for part in _image_parts(take_chat(record, lambda _: None)))

    def _columns(self, record: dict, where: str) -> dict:
        columns = {}
        for name, cell in record.items():
            if cell is None or (self.args.keep_columns and name not in self.args.keep_columns):
                continue
            if name in _RESERVED:
                self.tally.fix("chats", f"column {name!r} renamed to 'source_{name}'", where)
                name = f"source_{name}"
            kind = column_type(cell, self.types.get(name))
            if kind is None or "struct<>" in str(kind):  # parquet has no empty object
                self.tally.skip("chats", f"cell of the column {name!a} that parquet cannot hold with the others", where)
            else:
                columns[name], self.types[name] = cell, kind
        return columns


def _image_parts(messages: list[dict]) -> list[dict]:
    """But for placeholders."""
    return [part for message in messages for part in message["content"] if part.get("image") is not None]
