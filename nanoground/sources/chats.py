"""Reads other trainers' rows: those of TRL, LLaVA and ShareGPT, LLaMA-Factory, ms-swift, VLM-R1 and OpenAI."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from nanoground.data.chats import image_paths, normalise_chat, text_of
from nanoground.data.examples import Example, Tally
from nanoground.data.layouts import IMAGE_COLUMNS
from nanoground.data.rows import to_id
from nanoground.data.splits import SPLIT_NAMES
from nanoground.data.targets import WrongScale
from nanoground.errors import UserError
from nanoground.reading import check_unicode, excerpt
from nanoground.sources import tables
from nanoground.sources.chat_boxes import BoxReader
from nanoground.sources.chat_layouts import image_parts, place_images, take_chat
from nanoground.sources.columns import KeptColumns


def read(args: argparse.Namespace, folder: Path, tally: Tally) -> Iterator[Example]:
    """Yields an example for each record of the table that --input names. Embedded images are saved in `folder`.

    Records that a KTO data set marks as undesirable are skipped.
    """
    converter = _Converter(args, folder, tally)
    unseen_columns = {*args.image_column, *args.keep_columns} - {"none"}
    for index, (split, _, where, record) in enumerate(converter.source.records()):
        unseen_columns -= record.keys()
        if record.get("kto_tag") is False or record.get("label") is False:  # KTO's sets mark their bad answers so.
            tally.skip("chats", "answer that is marked as undesirable", where)
            continue
        try:
            yield converter.example(record, index, where, SPLIT_NAMES.get(split, ""))
        except UserError as error:
            reason = "box that does not fit --boxes_in" if isinstance(error, WrongScale) else "unreadable row"
            tally.reject("chats", reason, f"{where}: {error}")
    if unseen_columns:
        column = min(unseen_columns)
        raise UserError(f"{args.input} has no column {column!r}, which --image_column or --keep_columns names")


class _Converter:
    """Turns the records of one source into examples, whose ids are unique and whose columns fit one parquet file."""

    def __init__(self, args: argparse.Namespace, folder: Path, tally: Tally) -> None:
        self.args = args
        self.tally = tally
        self.source = tables.Source(args, folder, tally, self._all_images)
        self.kept_columns = KeptColumns(args.keep_columns, "chats", tally)
        self.used_ids: set[str] = set()

    def example(self, record: dict, index: int, where: str, split: str) -> Example:
        """Converts the record with this `index` in the source. It removes the keys that it reads from `record`."""

        def count_lost_key(key: str) -> None:
            self.tally.skip("chats", f"key {excerpt(key)} of a message or its part", where)

        row_id = check_unicode(to_id(record.pop("id", None), default=index))
        task = check_unicode(str(record.pop("task", None) or "").strip()) or "chats"
        # --keep_columns may name a column that the chat is made of, so these cells are copied before that is taken.
        named_cells = {name: record.get(name) for name in self.args.keep_columns}
        messages = take_chat(record, count_lost_key)
        self._take_images(record, messages, where)
        if self.args.boxes_in != "none":
            BoxReader(messages, record, self.args, where, self.tally).convert()

        chat = normalise_chat(messages)
        question = "\n".join(text_of(message) for message in chat if message["role"] == "user")
        if not question.strip():
            self.tally.assume("chats", "a question with no text is its images alone", where)
        return Example(
            id=self._unique_id(row_id, index, where),
            task=task,
            images=image_paths(chat),
            answer=text_of(chat[-1]),
            question=question,
            columns=self.kept_columns.cells(record | named_cells, where),
            where=where,
            split=split,
            chat=chat,
        )

    def _take_images(self, record: dict, messages: list[dict], where: str) -> None:
        """Moves the images from the record's columns into the messages, and makes each image part a file's path.

        An image in any other column raises UserError. With --image_column, that column is dropped instead.
        """
        image_columns = self._image_columns(record)
        column_images = tables.images_in(record, image_columns)
        filled_parts = _filled_image_parts(messages)
        shown_images = column_images + [part["image"] for part in filled_parts]
        for column in self.source.unshown(record, [*image_columns, *self.args.keep_columns], shown_images):
            self.tally.skip("chats", f"column {column!r}, whose image is not shown", where)
            del record[column]
        for column in (*image_columns, *IMAGE_COLUMNS):
            record.pop(column, None)

        for part in filled_parts:
            part["image"] = self.source.path(part["image"])
        place_images(messages, [self.source.path(image) for image in column_images])

    def _unique_id(self, row_id: str, index: int, where: str) -> str:
        """Returns `row_id`, with the record's index added if an earlier row has that id. LLaVA repeats a photo's id."""
        if row_id in self.used_ids:
            self.tally.fix("chats", "id that an earlier row has; the row's number was added", where)
        while row_id in self.used_ids:
            row_id = f"{row_id}/{index}"
        self.used_ids.add(row_id)
        return row_id

    def _image_columns(self, record: dict) -> Sequence[str]:
        """Returns the columns that --image_column names, or else the first usual column that has an image, if any."""
        if self.args.image_column:
            return self.args.image_column
        return [column for column in IMAGE_COLUMNS if tables.images_in(record, [column])][:1]

    def _all_images(self, record: dict) -> Iterator:
        """Yields a record's images as it holds them, from its columns and from its messages."""
        yield from tables.images_in(record, self._image_columns(record))
        with suppress(UserError):  # Such a record is reported when its turn comes.
            messages = take_chat(record, on_lost_key=lambda key: None)
            yield from (part["image"] for part in _filled_image_parts(messages))


def _filled_image_parts(messages: list[dict]) -> list[dict]:
    """Returns the image parts that hold an image, and are not just placeholders."""
    return [part for part in image_parts(messages) if part["image"] is not None]
