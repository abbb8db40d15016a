"""What a source yields, how that is worded as a row, and the count of everything left out on the way."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from nanoground.data import phrasings
from nanoground.data.chats import image_part, text_of, text_part
from nanoground.data.rows import Row
from nanoground.data.targets import Box, closing_tag, format_target, split_reasoning
from nanoground.errors import UserError, warn

_HINTS = [phrasings.format_hint(*kind) for kind in phrasings.HINT_KINDS]
_TARGET = re.compile(r'\[(?:\{"label": .*"bbox": .*\})?\]')


@dataclass
class Example:
    id: str
    task: str
    images: list[str]  # absolute paths
    answer: list[Box] | str  # boxes, or the text of any other answer
    label: str = ""  # what to find, for a question in our own wording …
    question: str = ""  # … or the whole question, in the source's
    history: list[tuple[str, str]] = field(default_factory=list)  # earlier questions and answers that it depends on
    columns: dict = field(default_factory=dict)
    where: str = ""  # its place in the source, for messages
    coco_id: int | None = None  # of its photo, where the source says so and the file name may not
    split: str = ""  # the data set's own, if that is kept: "train", "val" or "test"
    chat: list[dict] = field(default_factory=list)  # the whole chat, from a source that has chats

    def __reduce__(self) -> tuple:  # several times faster than the default, for a million trips to disk and back
        return Example, tuple(vars(self).values())


def to_row(
    example: Example,
    wording: int = 0,
    format_hint: bool = True,
    question_first: bool = False,
    answer_tag: str | None = None,
) -> Row:
    """Word an example as a chat. Any integer picks a wording, and 0 is the pinned one."""
    hint_index, question_index = divmod(wording, len(phrasings.QUESTIONS))
    hint = phrasings.format_hint(hint_index % len(phrasings.FORMAT_HINTS), len(example.images) > 1)
    hint = hint if format_hint else ""
    chat = example.chat or _as_chat(example, question_index, hint)
    chat = _reworded(chat, hint if example.chat and example.images else "", question_first, answer_tag)
    return Row(example.id, chat, example.task, example.columns, example.where)


def _as_chat(example: Example, question_index: int, hint: str) -> list[dict]:
    question, answer, label = example.question, example.answer, example.label
    if label and not question:
        question = phrasings.question(question_index, label) if hint else phrasings.short_question(label)
    if not isinstance(answer, str):
        question, answer = f"{hint}\n{question}" if hint else question, format_target(answer)
    chat: list[dict] = []
    for asked, answered in [*example.history, (question, answer)]:
        chat.append({"role": "user", "content": [text_part(asked)]})
        chat.append({"role": "assistant", "content": [text_part(answered)]})
    for earlier in chat[1:-1:2]:  # only context: an earlier answer with boxes has a row of its own
        earlier["weight"] = 0
    chat[0]["content"][:0] = map(image_part, example.images)
    return chat


def has_hint(text: str) -> bool:
    return any(hint in text for hint in _HINTS)


def _reworded(chat: list[dict], hint: str, question_first: bool, answer_tag: str | None) -> list[dict]:
    """`hint` opens each question that is answered by boxes alone and has no hint yet."""
    chat = [message | {"content": list(message["content"])} for message in chat]
    for asked, answered in pairwise(chat):
        if asked["role"] != "user" or answered["role"] != "assistant":
            continue
        parts, answer = asked["content"], text_of(answered)
        if hint and _TARGET.fullmatch(answer) and not has_hint(text_of(asked)):
            if (first := next((i for i, part in enumerate(parts) if part["type"] == "text"), None)) is None:
                parts.append(text_part(hint))
            else:
                parts[first] = text_part(f"{hint}\n{parts[first]['text']}")
        if question_first:
            parts.sort(key=lambda part: part["type"] == "image")
        if answer_tag and closing_tag(answer) != answer_tag:
            reasoning, answer = split_reasoning(answer)
            answered["content"] = [text_part(f"{reasoning}<{answer_tag}>{answer}</{answer_tag}>")]
    return chat


@contextmanager
def naming(where: object) -> Iterator[None]:
    """Put a place before the message of an error that the user can fix."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


class Tally:
    """Counts what was skipped, fixed or assumed, by task and reason, with the first example, for summary.json."""

    def __init__(self, skip_bad: bool = False) -> None:
        self.skip_bad = skip_bad
        self.counts: dict[str, dict[str, dict[str, dict]]] = {"skipped": {}, "mended": {}, "assumed": {}}
        # What is assumed was taken in one of its possible meanings, which the user should check.
        self.skip, self.fix, self.assume = (partial(self._count, kind) for kind in self.counts)

    def _count(self, kind: str, task: str, reason: str, example: str) -> None:
        reasons = self.counts[kind].setdefault(task, {})
        reasons.setdefault(reason, {"count": 0, "example": example[:1000]})["count"] += 1

    def reject(self, task: str, reason: str, message: str) -> None:
        """Input that the user can fix: an error, unless they asked to go on without it."""
        if not self.skip_bad:
            raise UserError(f"{message}\nMend it, or pass --skip_bad to leave out and count such input.")
        self.skip(task, reason, message)

    @contextmanager
    def rejecting(self, task: str, reason: str, where: object) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.reject(task, reason, f"{where}: {error}")

    def lines(self) -> list[str]:
        return [
            f"{verb} {entry['count']:,} in {task}: {reason} (first: {entry['example'][:200]!r})"
            for verb, table in zip(("skipped", "fixed", "assumed for"), self.counts.values())
            for task, reasons in table.items()
            for reason, entry in reasons.items()
        ]

    def report(self) -> dict:
        """Tell the user, and return the same for summary.json."""
        for line in self.lines():
            warn(line)
        return self.counts
