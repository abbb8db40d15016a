"""Questions and answers, with or without images and options, from any table, by column names."""

import argparse
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from nanoground.data.chats import IMAGE_TAG
from nanoground.data.examples import Example, Tally
from nanoground.data.splits import SPLIT_NAMES
from nanoground.data.targets import check_target
from nanoground.errors import UserError
from nanoground.reading import check_unicode, excerpt
from nanoground.sources import tables

_USUAL_NAMES = {
    "question": ("question", "problem", "prompt", "query"),
    "answer": ("answer", "solution", "label"),
    "image": ("images", "image"),
    "choices": ("choices", "options"),
}
_ANSWER_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*)</answer>", re.DOTALL)

# How an answer may point at its option: each gives the option's position, from the answer and the options.
ANSWER_KINDS: dict[str, Callable[[str, list[str]], int]] = {
    "text": lambda answer, choices: _position_of_text(answer, choices),
    "letter": lambda answer, _: list("ABCDEFGHIJKLMNOPQRSTUVWXYZ").index(answer.strip("().").upper()),
    "index": lambda answer, _: int(answer),
    "index_from_1": lambda answer, _: int(answer) - 1,
}


class Columns(NamedTuple):
    """Those that the flags name, or else those that have the usual names."""

    question: str
    answer: str
    images: list[str]
    choices: list[str]
    keep: list[str]


def read(args: argparse.Namespace, folder: Path, tally: Tally) -> Iterator[Example]:
    """Embedded images are saved in `folder`."""
    source = tables.Source(args, folder, tally, lambda record: tables.images_in(record, columns.images))
    columns = _columns(args, next(iter(source.tables.values())))
    kind = args.answer_is or (_answer_kind(source, columns, args) if columns.choices else "text")
    used = {columns.question, columns.answer, *columns.images, *columns.choices, *columns.keep}
    for split, index, where, record in source.records():
        with tally.rejecting("qa", "unreadable row", where):
            shown = tables.images_in(record, columns.images)
            source.unshown(record, used, shown)
            paths = list(map(source.path, shown))
            question = _question(_text(record, columns.question), len(paths), blind=args.image_column == ["none"])
            answer = check_target(_answer(record, columns.answer, args.answer_pattern), len(paths))
            extra = {name: record.get(name) for name in columns.keep}
            if choices := _choices(record, columns):
                if (position := _position(answer, choices, kind)) is None:
                    raise UserError(f"the answer {excerpt(answer)} is no {kind} of {excerpt(choices)}")
                answer, extra["choices"] = choices[position], choices
                if not all(re.search(rf"(?<!\w){re.escape(choice)}(?!\w)", question) for choice in choices):
                    question += "\nOptions:" + "".join(f"\n- {choice}" for choice in choices)
            if columns.images and not paths:
                tally.assume("qa", "a row whose image cell is empty needs no image, and is kept as text", where)
            origin: dict = {"where": where, "split": SPLIT_NAMES.get(split, "")}
            yield Example(f"{split}/{index}", "qa", paths, answer, question=question, columns=extra, **origin)


def _columns(args: argparse.Namespace, table: tables.Table) -> Columns:
    if not (names := tables.column_names(table)):
        raise UserError(f"{args.input}: the file is empty: it holds no rows")

    def pick(kind: str, given: Sequence[str | None], needed: bool = False) -> list[str]:
        usual = [name for usual in _USUAL_NAMES.get(kind, ()) for name in names if name.strip().lower() == usual]
        picked = [name for name in given if name] or usual[:1]
        if picked == ["none"] and not needed:
            return []
        if (needed and not picked) or not set(picked) <= set(names):
            flag = "--keep_columns" if kind == "keep" else f"--{kind}_column"
            missing = next((repr(name) for name in picked if name not in names), f"for the {kind}")
            title = ". If that line is a title, remove it." if tables.is_csv(table) else ""
            raise UserError(f"{args.input} has no column {missing}; give {flag} one of: {', '.join(names)}{title}")
        return picked

    if reserved := {"id", "task", "messages", "choices", "solution", "completions"} & set(args.keep_columns):
        raise UserError(f"--keep_columns {min(reserved)}: rows or rewards use that name themselves")
    try:
        re.compile(args.answer_pattern or "")
    except re.error as error:
        raise UserError(f"--answer_pattern is not a regular expression ({error})") from None
    return Columns(
        pick("question", [args.question_column], needed=True)[0],
        pick("answer", [args.answer_column], needed=True)[0],
        pick("image", args.image_column),
        pick("choices", args.choices_column),
        pick("keep", args.keep_columns),
    )


def _position_of_text(answer: str, choices: list[str]) -> int:
    """Case, the form of accents and a closing full stop count only where two options differ in nothing else."""
    wanted, *plain = (unicodedata.normalize("NFKC", text).casefold().removesuffix(".") for text in (answer, *choices))
    return plain.index(wanted) if plain.count(wanted) == 1 else choices.index(answer)


def _text(record: dict, name: str) -> str:
    value = record.get(name)
    if isinstance(value, list) and value and all(item == value[0] for item in value):
        value = value[0]
    if not isinstance(value, str | int | float) or value != value or not str(value).strip():
        raise UserError(f"the column {name!r} must hold text or a number, not {excerpt(value)}")
    return check_unicode(str(int(value) if isinstance(value, float) and value.is_integer() else value).strip())


def _question(text: str, num_images: int, blind: bool) -> str:
    """Images go before the text, so their placeholders go. Among several, one inside the text leaves its number."""
    tags = IMAGE_TAG.findall(text)
    if not blind and (needed := max([tags.count(""), *(int(tag) or 1 for tag in tags if tag)])) > num_images:
        raise UserError(
            f"the question has <image> for {needed} image(s), but the row has {num_images}; "
            "--image_column names the columns that hold them"
        )
    numbers = count(1)

    def replace(tag: re.Match) -> str:
        number = next(numbers)
        leading = not IMAGE_TAG.sub("", text[: tag.start()]).strip()
        return "" if leading or num_images <= 1 else f"(image {tag[1] or number})"

    return IMAGE_TAG.sub(replace, text).strip()


def _answer(record: dict, column: str, pattern: str | None) -> str:
    answer = _text(record, column)
    if pattern:
        if not (match := re.search(pattern, answer)):
            raise UserError(f"--answer_pattern does not match {excerpt(answer)}")
        answer = match[match.lastindex or 0]
    elif match := _ANSWER_TAG.fullmatch(answer):
        answer = match[1]
    if not answer.strip():
        raise UserError("the answer is empty")
    return answer.strip()


def _choices(record: dict, columns: Columns) -> list[str]:
    choices: Any = [record.get(name) for name in columns.choices]
    if len(choices) == 1:
        choices = tables.parsed(choices[0]) or []
        if isinstance(choices, dict):  # {"text": […], "label": […]}, or {"A": …, "B": …}
            choices = choices.get("text") or [choices[key] for key in sorted(choices)]
    if not isinstance(choices, list):
        raise UserError(f'the options in {columns.choices[0]!r} must be a list like ["a", "b"], not {excerpt(choices)}')
    while choices and choices[-1] in (None, ""):
        choices = choices[:-1]
    return [_text({"options": choice}, "options") for choice in choices]


def _position(answer: str, choices: list[str], kind: str) -> int | None:
    try:
        position = ANSWER_KINDS[kind](answer, choices)
    except ValueError:
        return None
    return position if 0 <= position < len(choices) else None


def _answer_kind(source: tables.Source, columns: Columns, args: argparse.Namespace) -> str:
    """How the answers point at their options, judged over the whole table: "2" alone could be three things."""
    readings: dict[str, list[int | None]] = {kind: [] for kind in ANSWER_KINDS}
    for *_, record in source.records([columns.answer, *columns.choices]):
        with suppress(UserError):  # such a row is reported when its turn comes
            answer, choices = _answer(record, columns.answer, args.answer_pattern), _choices(record, columns)
            for kind, positions in readings.items():
                positions.append(_position(answer, choices, kind))
    misses = {kind: positions.count(None) for kind, positions in readings.items()}
    best = [kind for kind in readings if misses[kind] == min(misses.values())]
    if any(readings[kind] != readings[best[0]] for kind in best):
        raise UserError(f"{args.input}: the answers could be an option's {' or '.join(best)}; give --answer_is")
    return best[0]
