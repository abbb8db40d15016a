"""Rewords a file's rows as predict.py would ask a model, and sorts the model's answers back into the rows.

A model that is asked in other words than it was taught does badly.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from nanoground.data.rows import Row
from nanoground.data.wording import SLOT, classes_listed, labels_of
from nanoground.errors import UserError
from nanoground.evaluation.answers import AnswerReader, Completion
from nanoground.evaluation.boxes import detections
from nanoground.evaluation.parts import Answer
from nanoground.model.settings import Settings
from nanoground.utils import find_class


class Request(NamedTuple):
    """A row of the data, and the questions that must be put to the model to answer it."""

    row: Row
    queries: dict[str, str]  # the model's spelling of each query → the row's. Empty if the row is asked as written
    question_keys: list[str]  # into `Asking.questions`


class Asking:
    """The questions that a model with these settings gets for some rows. Without `reword`, each row is its question.

    One question may serve several rows, where the model was taught to find all classes at once. One row may need
    several questions, where the model was taught one class at a time.
    """

    def __init__(self, rows: Sequence[Row], settings: Settings, reader: AnswerReader, reword: bool):
        self.settings = settings
        self.reader = reader
        self.taught = settings.wording
        self.questions: dict[str, Row] = {}  # by a key that equal prompts share, so that each is asked once
        self.requests: list[Request] = []
        for row in rows:
            queries = self._queries_of(row) if reword else {}
            if queries:
                questions = {json.dumps(question.prompt): question for question in self._reworded(row, queries)}
            else:
                questions = {row.id: row}
            self.questions |= questions
            self.requests.append(Request(row, queries, list(questions)))

    def answers(self, generate: Callable[[Sequence[Row]], Iterable[Answer]]) -> Iterator[tuple[Row, Answer]]:
        """Yields each row with its answer, as soon as `generate` has answered the questions that the row needs."""
        if not self.questions:
            return
        generated = zip(self.questions, generate(list(self.questions.values())))
        received: dict[str, Answer] = {}
        for request in self.requests:
            while not all(key in received for key in request.question_keys):
                key, answer = next(generated)
                received[key] = answer
            yield request.row, self._answer_to(request, [received[key] for key in request.question_keys])

    def describe(self, prompt_of: Callable[[Row], str]) -> dict[str, Any]:
        """Returns the entry "asked" of scores.json. `prompt_of` gives a question's text as the model reads it."""
        native = self.settings.native if self.settings.native_prompt else None
        prompts = {}
        for key, question in self.questions.items():
            prompts[key] = native.reword(question)[:-1] if native else question.prompt
        num_reworded = 0
        for request in self.requests:
            if [prompts[key] for key in request.question_keys] != [request.row.prompt]:
                num_reworded += 1
        first_question = next(iter(self.questions.values()), None)
        return {
            "questions": len(prompts),
            "reworded": num_reworded,
            "first": prompt_of(first_question) if first_question else None,
            "native_prompt": self.settings.native_prompt,
            "box_format": self.settings.box_format,
            "tile_size": self.settings.tile_size,
        }

    def _queries_of(self, row: Row) -> dict[str, str]:
        """Returns what a row asks for, as a dict from the model's spelling of each query to the row's spelling.

        The dict is empty where the row cannot be put into the model's wording.
        """
        query = self.settings.query_in(row)
        if not (row.images and query):
            return {}
        listed = classes_listed(row)
        queries = {find_class(name, self.settings.classes) or name: name for name in listed or [query]}
        if listed and (len(queries) != len(listed) or not set(labels_of(row)) <= set(listed)):
            return {}  # the list was split wrongly, as happens when a class's name holds a comma
        has_fixed_question = self.taught.question and SLOT not in self.taught.question
        if has_fixed_question and not self._at_once(queries):
            return {}
        return queries

    def _at_once(self, queries: dict[str, str]) -> bool:
        """Says whether the model gets its one question for all classes, and not a question for each query."""
        return self.taught.at_once(list(queries), self.settings.classes)

    def _reworded(self, row: Row, queries: dict[str, str]) -> list[Row]:
        """Returns the questions that ask for these queries on the row's images, in the model's own wording."""
        asked_for = [self.taught.objects] if self._at_once(queries) else list(queries)
        return [self.settings.question_row(row.id, row.images, query, like=row) for query in asked_for]

    def _answer_to(self, request: Request, answers: list[Answer]) -> Answer:
        """Returns a row's answer, given the answers to its questions. An error among those is returned instead.

        Unless one question asks just what the row does, the boxes are joined and filtered by class.
        """
        completions = []
        for answer in answers:
            if isinstance(answer, UserError):
                return answer
            completions.append(answer)
        if not request.queries:
            return completions[0]
        if self._at_once(request.queries):
            asks_the_same = len(request.queries) == len(self.settings.classes)
        else:
            asks_the_same = not classes_listed(request.row)
        return completions[0] if asks_the_same else self._joined(completions, request.queries)

    def _joined(self, completions: list[Completion], queries: dict[str, str]) -> Completion:
        """Joins answers into one, as predict.py would: without repeated boxes, or boxes of a class not in `queries`.

        Each box is labelled in the row's spelling. If there is one answer and it is unreadable, it is returned as is.
        """
        asked_classes: list[str | None] = [None] if self._at_once(queries) else list(queries)
        items: list[Any] = []
        weaker = []
        repeats = 0
        for completion, asked_class in zip(completions, asked_classes):
            class_of = partial(self._class_of, asked_class)
            reading, num_repeats = detections(completion, self.reader, class_of)
            if reading.unreadable and len(completions) == 1:
                return completion
            repeats += num_repeats
            if reading.items is None:
                items.append(completion)  # the unreadable text stays as an invalid item, and so counts as wrong
            for item, score in reading.scored_items():
                if not isinstance(item, dict):
                    items.append(item)
                    continue
                class_name = class_of(item)
                if class_name in queries:
                    items.append(item | {"label": queries[class_name], "score": score})
            for item in completion.weaker:
                class_name = class_of(item)
                if class_name in queries:
                    weaker.append(item | {"label": queries[class_name]})
        text = json.dumps(items, ensure_ascii=False)
        truncated = any(completion.truncated for completion in completions)
        looped = any(completion.looped for completion in completions)
        faulty_samples = sum(completion.faulty_samples for completion in completions)
        scores: list[float] | None = None if items else []  # each item holds its own score
        return Completion(
            text, truncated, scores=scores, looped=looped, repeats=repeats, weaker=weaker, faulty_samples=faulty_samples
        )

    def _class_of(self, asked_class: str | None, item: dict) -> str | None:
        """Returns `asked_class`. If that is None, returns the model's class that the item's label names, or None."""
        return asked_class or find_class(item.get("label"), self.settings.classes)
