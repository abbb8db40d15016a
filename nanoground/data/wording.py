"""Reads from rows how their questions are worded, and words new questions in the same way.

A query is what to find, such as "red car". A question is the text that the model reads, such as "Find red car."
A model that is asked in other words than it was trained on can get every answer wrong.
"""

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

SLOT = "{label}"  # the place of the query in a question's template
SAMPLED_ROWS = 256
MOST_CLASSES = 100  # rows with more labels than this are taken for referring expressions, unless a summary says not

T = TypeVar("T")


def _question_pattern(template: str) -> re.Pattern[str]:
    """Returns a pattern that matches a template's questions, with the query as its group."""
    pattern = re.escape(template)
    # A query that ends in ? or ! gets no full stop after it.
    pattern = pattern.replace(re.escape(SLOT + "."), r"(.+?)(?:\.|(?<=[?!]))")
    return re.compile(pattern.replace(re.escape(SLOT), "(.+)"))


_QUESTIONS = [_question_pattern(template) for template in phrasings.QUESTIONS]
_SHORT_QUESTION = re.compile(phrasings.short_question("(.+)"))
# The longest hint comes first, since one hint may begin with another.
_HINTS = sorted((phrasings.format_hint(*kind) for kind in phrasings.HINT_KINDS), key=len, reverse=True)


@dataclass(frozen=True)
class Wording:
    """How a file's rows put their questions: all that is needed to word a new one alike."""

    format_hint: bool = True  # a sentence about the answer's format goes before the question
    question_first: bool = False  # the text stands before the images
    # The template that most rows share, with SLOT for the query. "" stands for the templates of phrasings.py, and
    # None means that the rows share no template.
    question: str | None = ""
    ask: str = "class"  # or "all": one question asks for the objects of every class
    system: str = ""  # the rows' system message
    objects: str = ""  # with ask="all", the query that lists the classes: "every object (cat, dog)"
    own_words: bool = False  # the rows come from `--source refer`: the query is the whole question

    @property
    def has_own_template(self) -> bool:
        """Whether the rows share a question of the user's making, such as "Box the {label}, please"."""
        return bool(self.question) and not self.own_words

    def row(self, row_id: str, images: Sequence[str], query: str, answer: str = "[]") -> Row:
        """Returns a new row that asks for `query` in this wording."""
        if self.question:
            text = self.question.replace(SLOT, query)
        elif self.format_hint:
            text = phrasings.question(0, query)
        else:
            text = phrasings.short_question(query)
        if self.format_hint:
            hint = phrasings.format_hint(0, several_images=len(images) > 1)
            text = f"{hint}\n{text}"
        messages = _chat(self.system, text, images, self.question_first, answer)
        return Row(row_id, messages, phrasings.OWN_WORDS_TASK if self.own_words else "", where=row_id)

    def at_once(self, queries: Sequence[str], classes: Sequence[str]) -> bool:
        """Returns whether one question covers all `queries`: the wording is `--ask all`, and all are in `classes`."""
        return self.ask == "all" and set(queries) <= set(classes)

    def differences(self, taught: "Wording") -> list[str]:
        """Returns a phrase for each way in which this wording differs from the one that a model was taught."""
        phrases = []
        if self.question_first != taught.question_first:
            phrases.append(f"the question comes {'before' if self.question_first else 'after'} the image")
        if self.format_hint != taught.format_hint:
            phrases.append(f"the question opens with {'a' if self.format_hint else 'no'} format hint")
        if self.ask != taught.ask:
            phrases.append(f"they were made with --ask {self.ask}")
        if self.objects and taught.objects and self.objects != taught.objects:
            phrases.append(f"they do not ask for {taught.objects:.200}")
        if None not in (self.question, taught.question) and self.question != taught.question:
            template = repr(taught.question or phrasings.QUESTIONS[0])
            phrases.append(f"the question is not {'the query alone' if taught.question == SLOT else template:.200}")
        if taught.system and self.system != taught.system:
            phrases.append("they lack its system message")
        return phrases


@dataclass(frozen=True)
class NativePrompt:
    """The prompt and the answer format with which a model's makers taught it to give boxes."""

    question: str  # a template, with SLOT for the query
    box_format: str
    keys: tuple[str, ...]  # a box's keys, in the order in which the model writes them
    system: str = ""

    def reword(self, row: Row) -> list[dict]:
        """Returns the row's messages, reworded in this prompt. A row with no readable query stays as it is."""
        query = query_of(row)
        if query is None:
            return row.messages
        question = self.question.replace(SLOT, phrasings.listed_in(query))
        answer = rewrite_objects(row.solution, lambda item, source: self._native_item(item, source, len(row.images)))
        return _chat(self.system or system_of(row), question, row.images, question_first=False, answer=answer)

    def _native_item(self, item: dict, source: str, num_images: int) -> str:
        """Returns the JSON of a box with its keys in the native order. Any other object keeps its `source` text.

        If the native keys include "image_id", a box on a single image gets an "image_id" of 0.
        """
        if "bbox" not in item:
            return source
        if "image_id" in self.keys and num_images == 1:
            item = {"image_id": 0} | item
        native_keys = {key: item[key] for key in self.keys if key in item}
        return json.dumps(native_keys | item, ensure_ascii=False)


def _chat(system: str, question: str, images: Sequence[str], question_first: bool, answer: str) -> list[dict]:
    """Returns the messages of a chat with one question and its answer."""
    image_parts = [image_part(path) for path in images]
    parts = [text_part(question), *image_parts] if question_first else [*image_parts, text_part(question)]
    messages = [{"role": "system", "content": [text_part(system)]}] if system else []
    messages.append({"role": "user", "content": parts})
    messages.append({"role": "assistant", "content": [text_part(answer)]})
    return messages


# ---- Reading one row


def system_of(row: Row) -> str:
    """Returns the text of the row's system message, or "" if it has none."""
    return text_of(row.messages[0]) if row.messages[0]["role"] == "system" else ""


def labels_of(row: Row) -> list[str]:
    """Returns the distinct labels of the row's target boxes, in their order."""
    labels = [item.get("label") for item, _, _ in json_objects(row.solution) if "bbox" in item]
    return list(dict.fromkeys(label for label in labels if isinstance(label, str)))


def _hint_of(row: Row) -> str:
    """Returns the built-in format hint that the row's last question holds, or ""."""
    text = text_of(row.messages[-2])
    return next((hint for hint in _HINTS if hint in text), "")


def question_of(row: Row) -> str:
    """Returns the row's last question, without its format hint."""
    text = text_of(row.messages[-2])
    hint = _hint_of(row)
    return text.replace(hint + "\n", "", 1) if hint else text


def _has_one_turn(row: Row) -> bool:
    return sum(message["role"] == "user" for message in row.messages) == 1


def is_in_own_words(row: Row) -> bool:
    """Returns whether the row's whole question is its query, as in the rows of `--source refer`."""
    return row.task == phrasings.OWN_WORDS_TASK and _has_one_turn(row)


def query_of(row: Row) -> str | None:
    """Returns what the row asks to find: "cat" for "Where is cat?". None unless it has one turn, in a known wording.

    In a built-in wording, the query must also be the one label of the answer's boxes, or the answer must be `[]`.
    The query of `--ask all` needs neither.
    """
    if not _has_one_turn(row):
        return None
    question = question_of(row)
    if is_in_own_words(row):
        return question
    patterns = _QUESTIONS if _hint_of(row) else [_SHORT_QUESTION]
    matches = (pattern.fullmatch(question) for pattern in patterns)
    match = next(filter(None, matches), None)
    if not match:
        return None
    query = match[1]
    if query.startswith(phrasings.EVERY_OBJECT):
        return query
    # "Find the cat in this picture" and "Find x" fit a template too. A real query is also the label of the boxes.
    if labels := labels_of(row):
        is_the_label = len(labels) == 1 and labels[0].removesuffix(".") == query.removesuffix(".")
        return query if is_the_label else None
    return query if "[]" in row.solution else None


def classes_listed(row: Row) -> list[str]:
    """Returns the classes that a question made with `--ask all` lists. Any other question lists none."""
    query = query_of(row) or ""
    return phrasings.listed_in(query).split(", ") if query.startswith(phrasings.EVERY_OBJECT) else []


def _layout_of(row: Row) -> Wording:
    """Returns the row's wording without its template: the hint, the order of text and images, the system message."""
    parts = next(message for message in row.messages if message["role"] == "user")["content"]
    question_first = parts[0]["type"] == "text" and parts[-1]["type"] == "image"
    return Wording(bool(_hint_of(row)), question_first, question=None, system=system_of(row))


def _template_of(row: Row) -> str | None:
    """Returns the question with SLOT in place of its one label.

    A built-in wording gives "". A question that does not hold exactly one label of its answer gives None.
    """
    if is_in_own_words(row):
        return SLOT
    if query_of(row) is not None:
        return ""
    labels = labels_of(row)
    if len(labels) != 1 or not labels[0].strip():
        return None
    word_start = f"(?<![a-z0-9]){re.escape(labels[0])}"
    whole_word = word_start + "(?![a-z0-9])"
    for pattern in (whole_word, word_start):  # the second finds "car" in "cars"
        template, count = re.subn(pattern, SLOT, question_of(row), flags=re.IGNORECASE)
        if count:
            return template
    return None


# ---- Reading a file


def sample(rows: Sequence[Row]) -> list[Row]:
    """Returns up to SAMPLED_ROWS evenly spaced rows. Their photos are not looked for on the disk."""
    row_at = rows.as_written if isinstance(rows, Rows) else rows.__getitem__
    return [row_at(index) for index in range(0, len(rows), 1 + len(rows) // SAMPLED_ROWS)]


def _majority(values: list[T]) -> T | None:
    """Returns the value that makes up over half of the list, or None."""
    return next((value for value, count in Counter(values).most_common(1) if count > len(values) / 2), None)


def wording_of(rows: Sequence[Row]) -> Wording:
    """Returns the wording that most of the rows have.

    Its `question` is "" for our built-in phrasings, or else the template that over half of the rows share. It is None
    if they share none.
    """
    rows = sample(rows)
    rows = [row for row in rows if row.images] or rows
    layout, _ = Counter(map(_layout_of, rows)).most_common(1)[0]
    if _majority([is_in_own_words(row) for row in rows]):
        return replace(layout, question=SLOT, own_words=True)
    rows = [row for row in rows if labels_of(row)] or rows  # only a label shows where a question names its object

    template = _majority([_template_of(row) for row in rows])
    if template == "":  # our built-in phrasings
        query = _majority([query_of(row) for row in rows]) or ""
        if query.startswith(phrasings.EVERY_OBJECT):
            return replace(layout, question="", ask="all", objects=query)
        return replace(layout, question="")

    question = _majority([question_of(row) for row in rows])
    if question and _asks_for_all_classes(question, rows, has_template=template is not None):
        return replace(layout, question=question, ask="all")
    return replace(layout, question=template)


def _asks_for_all_classes(question: str, rows: Sequence[Row], has_template: bool) -> bool:
    """Returns whether a question that most rows share asks for whatever is there, as "Detect all objects" does."""
    all_labels = {label for row in rows for label in labels_of(row)}
    its_labels = {label for row in rows if question_of(row) == question for label in labels_of(row)}
    if len(its_labels) == 1:  # "Where is it?" asks for everything in a file of cats, but "Where is the cat?" does not
        return its_labels == all_labels and not has_template
    return len(its_labels) > 1


def names_its_labels(rows: Sequence[Row]) -> bool:
    """Returns False if most questions with boxes lack their boxes' label, as "Click Save" lacks "object"."""
    return _majority([_template_of(row) is not None for row in sample(rows) if labels_of(row)]) is not False


def example_query(rows: Sequence[Row], wording: Wording) -> str:
    """Returns a query from which `wording` makes one of the rows' real questions. A plain row is preferred."""
    candidates = sample(rows)
    candidates.sort(key=lambda row: (_has_one_turn(row), len(row.images) == 1, bool(labels_of(row))), reverse=True)
    if wording.question is None:
        return question_of(candidates[0])
    for row in candidates:
        if _template_of(row) == wording.question:
            return query_of(row) or next(iter(labels_of(row)), "")
    return ""  # the rows share one whole question, which has no place for a query


class Classes:
    """Tells which rows of a file ask for several classes at once. In those, a box needs the right label too."""

    def __init__(self, rows: Sequence[Row]):
        self.names = {label for row in sample(rows) for label in labels_of(row)}
        wording = wording_of(rows) if len(self.names) > 1 else Wording()
        # A row whose photo holds only cats cannot show that "Detect all objects" is such a question. The file can.
        self.question_for_all = wording.question if wording.ask == "all" and wording.question else None

    def asks_for_several(self, row: Row) -> bool:
        """Returns whether the row's question asks for more than one class.

        It does if it lists several. It also does if the row has one image and the file at most MOST_CLASSES labels, and
        either its answer has several labels, or its question is the file's question for all classes.
        """
        if listed := classes_listed(row):
            return len(listed) > 1
        # With several images, or with very many labels, a label is a description, which other words may give too.
        labels_are_classes = len(row.images) == 1 and len(self.names) <= MOST_CLASSES
        return labels_are_classes and (len(labels_of(row)) > 1 or question_of(row) == self.question_for_all)

    def names_for(self, row: Row) -> set[str]:
        """Returns the class names that an answer to this row may use: the file's, and those of the row itself."""
        return {*self.names, *classes_listed(row), *labels_of(row)}
