"""What a source yields, how that is worded as a row, and the count of everything left out on the way."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise

from nanoground.data import phrasings
from nanoground.data.chats import image_part, text_of, text_part
from nanoground.data.rows import Row
from nanoground.data.targets import Box, closing_tag, format_target, split_reasoning
from nanoground.errors import UserError, warn

_HINTS = [phrasings.format_hint(*kind) for kind in phrasings.HINT_KINDS]
_BOX_ANSWER = re.compile(r'\[(?:\{"label": .*"bbox": .*\})?\]')


@dataclass
class Example:
    """One question about some photos with its answer, as a source reads it, before it is worded as a row."""

    id: str
    task: str
    images: list[str]  # absolute paths
    answer: list[Box] | str  # boxes, or the text of any other answer
    label: str = ""  # what to find, for a question in our own wording
    question: str = ""  # the whole question, where the source has words of its own
    history: list[tuple[str, str]] = field(default_factory=list)  # earlier questions and answers that it depends on
    columns: dict = field(default_factory=dict)
    where: str = ""  # its place in the source, for messages
    coco_id: int | None = None  # of its photo, where the source states that the photo comes from COCO
    split: str = ""  # the data set's own, if that is kept: "train", "val" or "test"
    chat: list[dict] = field(default_factory=list)  # the whole chat, from a source that has chats

    def __reduce__(self) -> tuple:
        """Pickles the fields as a plain tuple. That is several times faster, which counts for a million examples."""
        return Example, tuple(vars(self).values())


def to_row(
    example: Example,
    wording: int = 0,
    format_hint: bool = True,
    question_first: bool = False,
    answer_tag: str | None = None,
) -> Row:
    """Words an example as a row of chat messages.

    Any integer `wording` picks one of our phrasings of the question and of the format hint. The phrasing 0 is the one
    that evaluation uses. The other arguments are prepare_data.py's flags of the same names.
    """
    hint_index, question_index = divmod(wording, len(phrasings.QUESTIONS))
    hint = ""
    if format_hint:
        hint = phrasings.format_hint(hint_index % len(phrasings.FORMAT_HINTS), len(example.images) > 1)

    if example.chat:
        chat = [message | {"content": list(message["content"])} for message in example.chat]  # a copy to change
    else:
        chat = _as_chat(example, question_index, hint)
    for question, answer in pairwise(chat):
        if question["role"] != "user" or answer["role"] != "assistant":
            continue
        if hint and example.chat and example.images:
            _add_hint(question, answer, hint)
        if question_first:
            question["content"].sort(key=lambda part: part["type"] == "image")
        if answer_tag:
            _put_in_tag(answer, answer_tag)
    return Row(example.id, chat, example.task, example.columns, example.where)


def _as_chat(example: Example, question_index: int, hint: str) -> list[dict]:
    """Builds the messages of an example that has no chat of its own. Its images come first in the first message.

    An example with a label and no question gets the built-in phrasing number `question_index`, or "Find LABEL" if
    there is no format `hint`. The hint goes before the question if the answer is boxes.
    """
    question = example.question
    if example.label and not question:
        if hint:
            question = phrasings.question(question_index, example.label)
        else:
            question = phrasings.short_question(example.label)
    if isinstance(example.answer, str):
        answer = example.answer
    else:
        answer = format_target(example.answer)
        if hint:
            question = f"{hint}\n{question}"

    chat: list[dict] = []
    for earlier_question, earlier_answer in example.history:
        chat.append({"role": "user", "content": [text_part(earlier_question)]})
        # An earlier answer is only context. If it has boxes, it is learnt in a row of its own.
        chat.append({"role": "assistant", "content": [text_part(earlier_answer)], "weight": 0})
    chat.append({"role": "user", "content": [text_part(question)]})
    chat.append({"role": "assistant", "content": [text_part(answer)]})
    chat[0]["content"] = [*map(image_part, example.images), *chat[0]["content"]]
    return chat


def has_hint(text: str) -> bool:
    """Tells whether a question holds one of our descriptions of the answer format."""
    return any(hint in text for hint in _HINTS)


def _add_hint(question: dict, answer: dict, hint: str) -> None:
    """Puts the format hint before the text of the message `question`, in place.

    It does so only if `answer` is nothing but an array of boxes, and the question has no hint yet.
    """
    if not _BOX_ANSWER.fullmatch(text_of(answer)) or has_hint(text_of(question)):
        return
    parts = question["content"]
    for position, part in enumerate(parts):
        if part["type"] == "text":
            parts[position] = text_part(f"{hint}\n{part['text']}")
            return
    parts.append(text_part(hint))


def _put_in_tag(answer: dict, tag: str) -> None:
    """Wraps an assistant's text in <tag></tag>, in place, unless it already ends so. A <think> block stays outside."""
    text = text_of(answer)
    if closing_tag(text) != tag:
        reasoning, final_answer = split_reasoning(text)
        answer["content"] = [text_part(f"{reasoning}<{tag}>{final_answer}</{tag}>")]


@contextmanager
def naming(where: object) -> Iterator[None]:
    """Puts a place, such as a file and its row, before the message of any UserError that the block raises."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


class Tally:
    """Counts what was skipped, fixed or assumed, by task and reason, with the first example, for summary.json."""

    def __init__(self, skip_bad: bool = False) -> None:
        self.skip_bad = skip_bad
        self.counts: dict[str, dict[str, dict[str, dict]]] = {"skipped": {}, "mended": {}, "assumed": {}}

    def skip(self, task: str, reason: str, example: str) -> None:
        """Counts a piece of input that was left out. `example` says where it stands."""
        self._count("skipped", task, reason, example)

    def fix(self, task: str, reason: str, example: str) -> None:
        """Counts a piece of input that was repaired and kept. `example` says where it stands."""
        self._count("mended", task, reason, example)

    def assume(self, task: str, reason: str, example: str) -> None:
        """Counts a piece of input that was taken in one of its possible meanings, which the user should check."""
        self._count("assumed", task, reason, example)

    def _count(self, kind: str, task: str, reason: str, example: str) -> None:
        reasons = self.counts[kind].setdefault(task, {})
        entry = reasons.setdefault(reason, {"count": 0, "example": example[:1000]})
        entry["count"] += 1

    def reject(self, task: str, reason: str, message: str) -> None:
        """Raises an error for bad input that the user can fix. With --skip_bad, counts it as skipped instead."""
        if not self.skip_bad:
            raise UserError(f"{message}\nFix it, or pass --skip_bad to leave out and count such input.")
        self.skip(task, reason, message)

    @contextmanager
    def rejecting(self, task: str, reason: str, where: object) -> Iterator[None]:
        """Hands any UserError of the block to `reject`, so that --skip_bad counts it and goes on after the block."""
        try:
            yield
        except UserError as error:
            self.reject(task, reason, f"{where}: {error}")

    def lines(self) -> list[str]:
        """Returns a line of text for each count, with its task, its reason and its first example."""
        verbs = {"skipped": "skipped", "mended": "fixed", "assumed": "assumed for"}
        lines = []
        for kind, tasks in self.counts.items():
            for task, reasons in tasks.items():
                for reason, entry in reasons.items():
                    first = entry["example"][:200]
                    lines.append(f"{verbs[kind]} {entry['count']:,} in {task}: {reason} (first: {first!r})")
        return lines

    def report(self) -> dict:
        """Prints each count as a warning, and returns all the counts for summary.json."""
        for line in self.lines():
            warn(line)
        return self.counts
