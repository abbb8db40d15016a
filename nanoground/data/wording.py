"""How a row puts its question, read back from the row; and a model's native way to put it."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from nanoground.data import phrasings
from nanoground.data.box_formats import json_objects, rewrite_objects
from nanoground.data.chats import image_part, text_of, text_part
from nanoground.data.rows import Row, Rows

SLOT = "{label}"
SAMPLED_ROWS = 256
MOST_CLASSES = 100  # in rows with no summary. More labels than this are referring expressions

T = TypeVar("T")

_HINTS = sorted((phrasings.format_hint(*kind) for kind in phrasings.HINT_KINDS), key=len, reverse=True)
_QUESTIONS = [
    re.compile(re.escape(one).replace(re.escape(SLOT + "."), r"(.+?)(?:\.|(?<=[?!]))").replace(re.escape(SLOT), "(.+)"))
    for one in phrasings.QUESTIONS
]
_SHORT = re.compile(phrasings.short_question("(.+)"))


@dataclass(frozen=True)
class Wording:
    format_hint: bool = True
    question_first: bool = False
    question: str | None = ""  # the rows' own, with SLOT where it names what to find. "": ours. None: not known
    ask: str = "class"  # or "all": one question for the objects of every class
    system: str = ""  # the rows' own system message
    objects: str = ""  # with "all", what our question asks for: every object of a list of classes

    def row(self, row_id: str, images: Sequence[str], query: str, answer: str = "[]") -> Row:
        """A new row that asks for `query` in this wording."""
        if self.question:
            text = self.question.replace(SLOT, query)
        else:
            text = phrasings.question(0, query) if self.format_hint else phrasings.short_question(query)
        if self.format_hint:
            text = f"{phrasings.format_hint(0, len(images) > 1)}\n{text}"
        return Row(row_id, _chat(self.system, text, images, self.question_first, answer), where=row_id)

    def at_once(self, queries: Sequence[str], classes: Sequence[str]) -> bool:
        """Whether a model that was taught this wording and these classes gets its one question, or one a query."""
        return self.ask == "all" and set(queries) <= set(classes)

    def differences(self, taught: "Wording") -> list[str]:
        """In words, how rows in this wording differ from what a model was taught."""
        found = []
        if self.question_first != taught.question_first:
            found.append(f"the question comes {'before' if self.question_first else 'after'} the image")
        if self.format_hint != taught.format_hint:
            found.append(f"the question opens with {'a' if self.format_hint else 'no'} format hint")
        if self.ask != taught.ask:
            found.append(f"they were made with --ask {self.ask}")
        if self.objects and taught.objects and self.objects != taught.objects:
            found.append(f"they do not ask for {taught.objects:.200}")
        if None not in (self.question, taught.question) and self.question != taught.question:
            found.append(f"the question is not {taught.question or phrasings.QUESTIONS[0]!r:.200}")
        if taught.system and self.system != taught.system:
            found.append("they lack its system message")
        return found


@dataclass(frozen=True)
class NativePrompt:
    """How a model's makers taught it to give boxes."""

    question: str  # with SLOT
    box_format: str
    keys: tuple[str, ...]  # of a box, in the order in which the model writes them
    system: str = ""

    def reword(self, row: Row) -> list[dict]:
        """The row's messages in this prompt. Only a question of ours can be taken apart; any other stays."""
        if (query := query_of(row)) is None:
            return row.messages
        answer = rewrite_objects(row.solution, lambda item, source: self._ordered(item, source, len(row.images)))
        system = self.system or system_of(row)
        return _chat(system, self.question.replace(SLOT, phrasings.listed_in(query)), row.images, False, answer)

    def _ordered(self, item: dict, source: str, num_images: int) -> str:
        if "bbox" not in item:
            return source
        item = {"image_id": 0} | item if "image_id" in self.keys and num_images == 1 else item
        return json.dumps({key: item[key] for key in (*self.keys, *item) if key in item}, ensure_ascii=False)


def _chat(system: str, question: str, images: Sequence[str], question_first: bool, answer: str) -> list[dict]:
    parts = [image_part(path) for path in images]
    parts.insert(0 if question_first else len(parts), text_part(question))
    turns = [("system", [text_part(system)])] if system else []
    return [
        {"role": role, "content": content}
        for role, content in (*turns, ("user", parts), ("assistant", [text_part(answer)]))
    ]


def system_of(row: Row) -> str:
    return text_of(row.messages[0]) if row.messages[0]["role"] == "system" else ""


def labels_of(row: Row) -> list[str]:
    """Those of its target boxes, once each."""
    boxes = (item for item, _, _ in json_objects(row.solution) if "bbox" in item)
    return list(dict.fromkeys(item["label"] for item in boxes if isinstance(item.get("label"), str)))


def _question(row: Row) -> tuple[bool, str]:
    """Whether the last question has our format hint, and the rest of it."""
    text = text_of(row.messages[-2])
    hint = next((hint for hint in _HINTS if hint in text), "")
    return bool(hint), text.replace(hint + "\n", "", 1) if hint else text


def query_of(row: Row) -> str | None:
    """What a row of one turn asks for, if the question is in our wording."""
    hinted, text = _question(row)
    found = next(filter(None, (one.fullmatch(text) for one in (_QUESTIONS if hinted else [_SHORT]))), None)
    if not found or sum(message["role"] == "user" for message in row.messages) > 1:
        return None
    labels = [label.removesuffix(".") for label in labels_of(row)]
    # "Find the cat in this picture", "Detect all objects" and "Find x" are other questions, whatever they look like.
    ours = labels == [found[1].removesuffix(".")] if labels else "[]" in row.solution
    return found[1] if ours or found[1].startswith(phrasings.EVERY_OBJECT) else None


def classes_listed(row: Row) -> list[str]:
    """Those that our question for several classes names; none for any other question."""
    query = query_of(row) or ""
    return phrasings.listed_in(query).split(", ") if query.startswith(phrasings.EVERY_OBJECT) else []


def _frame(row: Row) -> Wording:
    """All of a row's wording but the question's own words."""
    parts = next(message for message in row.messages if message["role"] == "user")["content"]
    question_first = parts[0]["type"] == "text" and parts[-1]["type"] == "image"
    return Wording(_question(row)[0], question_first, None, system=system_of(row))


def _template(row: Row) -> str | None:
    """The question with SLOT in the place of its one label, which may be the stem of a plural. "" if it is ours."""
    if query_of(row) is not None:
        return ""
    text, labels = _question(row)[1], labels_of(row)
    for end in ("(?![a-z0-9])", "") if len(labels) == 1 and labels[0].strip() else ():
        template, count = re.subn(f"(?<![a-z0-9]){re.escape(labels[0])}{end}", SLOT, text, flags=re.IGNORECASE)
        if count:
            return template
    return None


def _of_most(values: list[T]) -> T | None:
    """The value that over half have."""
    return next((value for value, count in Counter(values).most_common(1) if count > len(values) / 2), None)


def sample(rows: Sequence[Row]) -> list[Row]:
    """Some rows from all over a file, without a look at the disk."""
    row_at = rows.as_written if isinstance(rows, Rows) else rows.__getitem__
    return [row_at(i) for i in range(0, len(rows), 1 + len(rows) // SAMPLED_ROWS)]


def wording_of(rows: Sequence[Row]) -> Wording:
    """That of most rows. A question of their own counts only if over half of them share it."""
    rows = sample(rows)
    rows = [row for row in rows if row.images] or rows
    frame = Counter(map(_frame, rows)).most_common(1)[0][0]
    rows = [row for row in rows if labels_of(row)] or rows  # only a label shows where a question names its object
    template = _of_most([_template(row) for row in rows])
    if template == "":
        query = _of_most([query_of(row) for row in rows]) or ""
        at_once = query.startswith(phrasings.EVERY_OBJECT)
        return replace(frame, question="", ask="all", objects=query) if at_once else replace(frame, question="")
    if text := _of_most([_question(row)[1] for row in rows]):
        labels = {label for row in rows for label in labels_of(row)}
        covered = {label for row in rows if _question(row)[1] == text for label in labels_of(row)}
        if len(covered) > 1 or (covered and covered == labels and not template):  # one question, whatever is there
            return replace(frame, question=text, ask="all")
    return replace(frame, question=template)


class Classes:
    """Which of a file's rows ask for several classes at once. There a box is right only with the right label."""

    def __init__(self, rows: Sequence[Row]):
        self.names = {label for row in sample(rows) for label in labels_of(row)}
        wording = wording_of(rows) if len(self.names) > 1 else Wording()
        # One row cannot show that "Detect all objects" is such a question, where its photo holds only cats.
        self.question = wording.question if wording.ask == "all" and wording.question else None

    def asks_for_several(self, row: Row) -> bool:
        if listed := classes_listed(row):
            return len(listed) > 1
        # With several images, or with very many labels, a label is a description, which other words may give too.
        of_classes = len(row.images) == 1 and len(self.names) <= MOST_CLASSES
        return of_classes and (len(labels_of(row)) > 1 or _question(row)[1] == self.question)

    def names_for(self, row: Row) -> set[str]:
        return {*self.names, *classes_listed(row), *labels_of(row)}
