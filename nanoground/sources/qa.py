"""Reads questions and answers, with or without images and options, from any table, by the names of its columns."""

import argparse
import re
import string
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

from nanoground.data.chats import IMAGE_TAG
from nanoground.data.examples import Example, Tally
from nanoground.data.splits import SPLIT_NAMES
from nanoground.data.targets import check_target
from nanoground.errors import UserError
from nanoground.reading import excerpt
from nanoground.sources import refer, tables
from nanoground.sources.box_columns import boxes_in_cell, usual_box_columns
from nanoground.sources.columns import Header, cell_text, without_answer_tag

_QUESTION_NAMES = ("question", "problem", "prompt", "query")
_ANSWER_NAMES = ("answer", "solution", "label")
_IMAGE_NAMES = ("images", "image")
_CHOICES_NAMES = ("choices", "options")
_RESERVED_NAMES = {"id", "task", "messages", "choices", "solution", "completions"}
_SAMPLED_ANSWERS = 100  # This many of the first records show whether the answers are boxes.

ANSWER_KINDS = ("text", "letter", "index", "index_from_1")  # An answer may point at its option in these ways.


class Columns(NamedTuple):
    """The names of the table's columns that hold each part of a row."""

    question: str
    answer: str
    images: list[str]
    choices: list[str]
    keep: list[str]


def read(args: argparse.Namespace, folder: Path, tally: Tally) -> Iterator[Example]:
    """Yields an example for each record of the table that --input names. Embedded images are saved in `folder`.

    The question loses its <image> tags. A multiple-choice question gets its options listed after it, and its answer
    becomes the text of the right option. A table whose answers are boxes raises UserError.
    """
    source = tables.Source(args, folder, tally, lambda record: tables.images_in(record, columns.images))
    header = Header(source)
    _refuse_a_table_of_boxes(source, header, args)
    columns = _find_columns(args, header)
    answer_kind = args.answer_is
    if columns.choices and not answer_kind:
        answer_kind = _infer_answer_kind(source, columns, args)
    used_columns = {columns.question, columns.answer, *columns.images, *columns.choices, *columns.keep}
    ignores_images = args.image_column == ["none"]

    for split, position, where, record in source.records():
        with tally.rejecting("qa", "unreadable row", where):
            images = tables.images_in(record, columns.images)
            source.unshown(record, used_columns, images)  # This raises if an image in another column would be lost.
            paths = [source.path(image) for image in images]
            question = cell_text(record.get(columns.question), columns.question)
            if not ignores_images:
                _check_image_tags(question, len(paths))
            question = _without_image_tags(question, len(paths))
            answer = check_target(_read_answer(record, columns.answer, args.answer_pattern), len(paths))
            kept_cells = {name: record.get(name) for name in columns.keep}

            choices = _read_choices(record, columns.choices)
            if choices:
                answer = _chosen_option(answer, choices, answer_kind)
                question = _with_options(question, choices)
                kept_cells["choices"] = choices
            if columns.images and not paths:
                tally.assume("qa", "a row whose image cell is empty needs no image, and is kept as text", where)
            yield Example(
                id=f"{split}/{position}",
                task="qa",
                images=paths,
                answer=answer,
                question=question,
                columns=kept_cells,
                where=where,
                split=SPLIT_NAMES.get(split, ""),
            )


def _refuse_a_table_of_boxes(source: tables.Source, header: Header, args: argparse.Namespace) -> None:
    """Raises a UserError with the command for --source refer, if the table's photos come with boxes for answers.

    As the text of an answer, a box would be taught in the table's own scale, and scored by its exact digits.
    """
    has_photos = args.image_column != ["none"] and (args.image_column or header.find(refer.IMAGE_NAMES))
    if not has_photos:
        return
    answer_column = args.answer_column or header.find(_ANSWER_NAMES)
    question_column = args.question_column or header.find(_QUESTION_NAMES)
    if not answer_column or not question_column:
        box_names = usual_box_columns(header)
        if box_names:
            raise refer.use_refer_error(args, box_names)

    has_options = args.choices_column or header.find(_CHOICES_NAMES)
    if answer_column in header.names and not has_options and not args.answer_is:
        sample = islice(source.records([answer_column]), _SAMPLED_ANSWERS)
        answers = [placed.record.get(answer_column) for placed in sample]
        if _are_mostly_boxes(answers):
            error = refer.use_refer_error(args, [answer_column])
            raise UserError(f"{error}\nIf these numbers are no boxes, give --answer_is text.")


def _are_mostly_boxes(answers: list) -> bool:
    """Returns whether over half of the answers are just box coordinates. Blank answers and [] are not counted."""
    num_boxes = 0
    num_others = 0
    for answer in answers:
        try:
            if not tables.is_blank(answer) and boxes_in_cell(answer):
                num_boxes += 1
        except UserError:
            num_others += 1
    return num_boxes > num_others


def _find_columns(args: argparse.Namespace, header: Header) -> Columns:
    """Returns the columns that the flags name, or else those that have the usual names."""
    reserved = _RESERVED_NAMES.intersection(args.keep_columns)
    if reserved:
        raise UserError(f"--keep_columns {min(reserved)}: rows or rewards use that name themselves")
    try:
        re.compile(args.answer_pattern or "")
    except re.error as error:
        raise UserError(f"--answer_pattern is not a regular expression ({error})") from None
    return Columns(
        question=header.required("question", args.question_column, _QUESTION_NAMES),
        answer=header.required("answer", args.answer_column, _ANSWER_NAMES),
        images=header.optional("--image_column", args.image_column, _IMAGE_NAMES),
        choices=header.optional("--choices_column", args.choices_column, _CHOICES_NAMES),
        keep=header.optional("--keep_columns", args.keep_columns),
    )


def _check_image_tags(question: str, num_images: int) -> None:
    """Raises UserError if the question's placeholders, <image> or <image 2>, call for more images than the row has."""
    tag_numbers = IMAGE_TAG.findall(question)  # A plain <image> gives "".
    num_needed = tag_numbers.count("")
    for number in filter(None, tag_numbers):
        num_needed = max(num_needed, int(number), 1)
    if num_needed > num_images:
        raise UserError(
            f"the question has <image> for {num_needed} image(s), but the row has {num_images}; "
            "--image_column names the columns that hold them"
        )


def _without_image_tags(question: str, num_images: int) -> str:
    """Returns the question without its <image> placeholders, since a row's images go before its text.

    If there are several images, a placeholder that follows some text becomes words, such as "(image 2)".
    """
    positions = count(1)

    def replacement(tag: re.Match) -> str:
        position = next(positions)
        words_before = IMAGE_TAG.sub("", question[: tag.start()]).strip()
        if not words_before or num_images <= 1:
            return ""
        return f"(image {tag[1] or position})"

    return IMAGE_TAG.sub(replacement, question).strip()


def _read_answer(record: dict, column: str, pattern: str | None) -> str:
    """Returns a record's answer, stripped. Raises UserError if it is empty, or if `pattern` does not match.

    With a `pattern`, the answer is its last matched group, or the whole match if it has none. Without one, the answer
    is the whole cell, less any <answer> tags around it.
    """
    answer = cell_text(record.get(column), column)
    if pattern:
        match = re.search(pattern, answer)
        if not match:
            raise UserError(f"--answer_pattern does not match {excerpt(answer)}")
        answer = match[match.lastindex or 0]
    else:
        answer = without_answer_tag(answer)
    if not answer.strip():
        raise UserError("the answer is empty")
    return answer.strip()


def _read_choices(record: dict, columns: Sequence[str]) -> list[str]:
    """Returns the options of a multiple-choice question, from one column that lists them, or from a column for each."""
    choices: Any = [record.get(name) for name in columns]
    if len(columns) == 1:
        choices = tables.parsed(choices[0]) or []
    if isinstance(choices, dict):  # It is {"text": […], "label": […]}, or {"A": …, "B": …}.
        choices = choices.get("text") or [choices[letter] for letter in sorted(choices)]
    if not isinstance(choices, list):
        raise UserError(f'the options in {columns[0]!r} must be a list like ["a", "b"], not {excerpt(choices)}')
    while choices and choices[-1] in (None, ""):  # This question has fewer options than the table has columns.
        choices = choices[:-1]
    return [cell_text(choice, "options") for choice in choices]


def _with_options(question: str, choices: list[str]) -> str:
    """Returns the question followed by a list of its options, unless it names all of them already."""
    if all(re.search(rf"(?<!\w){re.escape(choice)}(?!\w)", question) for choice in choices):
        return question
    return question + "\nOptions:" + "".join(f"\n- {choice}" for choice in choices)


def _chosen_option(answer: str, choices: list[str], answer_kind: str) -> str:
    """Returns the text of the option that the answer points at, or raises UserError if it points at none."""
    position = _position(answer, choices, answer_kind)
    if position is None:
        raise UserError(f"the answer {excerpt(answer)} is no {answer_kind} of {excerpt(choices)}")
    return choices[position]


def _position(answer: str, choices: list[str], answer_kind: str) -> int | None:
    """Returns the position of the option that the answer points at, read as one of ANSWER_KINDS, or else None."""
    try:
        if answer_kind == "text":
            position = _position_of_text(answer, choices)
        elif answer_kind == "letter":
            position = list(string.ascii_uppercase).index(answer.strip("().").upper())
        elif answer_kind == "index":
            position = int(answer)
        else:
            position = int(answer) - 1
    except ValueError:
        return None
    return position if 0 <= position < len(choices) else None


def _position_of_text(answer: str, choices: list[str]) -> int:
    """Returns the position of the option whose text is the answer, or raises ValueError.

    Case, the form of accents and a closing full stop count only where two options differ in nothing else.
    """

    def simplified(text: str) -> str:
        return unicodedata.normalize("NFKC", text).casefold().removesuffix(".")

    simple_answer = simplified(answer)
    simple_choices = [simplified(choice) for choice in choices]
    if simple_choices.count(simple_answer) == 1:
        return simple_choices.index(simple_answer)
    return choices.index(answer)


def _infer_answer_kind(source: tables.Source, columns: Columns, args: argparse.Namespace) -> str:
    """Returns the one of ANSWER_KINDS that fits the most records.

    The whole table is judged, since an answer "2" alone could be an option's text, or its index from 0 or from 1.
    Raises UserError if two kinds fit equally well and choose different options.
    """
    positions: dict[str, list[int | None]] = {kind: [] for kind in ANSWER_KINDS}
    for placed in source.records([columns.answer, *columns.choices]):
        with suppress(UserError):  # Such a record is reported when its turn comes.
            answer = _read_answer(placed.record, columns.answer, args.answer_pattern)
            choices = _read_choices(placed.record, columns.choices)
            for kind in ANSWER_KINDS:
                positions[kind].append(_position(answer, choices, kind))
    misses = {kind: positions[kind].count(None) for kind in ANSWER_KINDS}
    best_kinds = [kind for kind in ANSWER_KINDS if misses[kind] == min(misses.values())]
    if any(positions[kind] != positions[best_kinds[0]] for kind in best_kinds):
        raise UserError(f"{args.input}: the answers could be an option's {' or '.join(best_kinds)}; give --answer_is")
    return best_kinds[0]
