"""Rows are put to a model as predict.py would put them: one that is asked otherwise than it was taught does badly."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, repeat
from typing import Any

from nanoground.data.chats import text_of
from nanoground.data.rows import Row
from nanoground.data.wording import SLOT, classes_listed, labels_of, query_of, system_of
from nanoground.errors import UserError
from nanoground.evaluation.answers import AnswerReader, Completion
from nanoground.evaluation.boxes import detections
from nanoground.evaluation.detection import ClassNames
from nanoground.model.settings import Settings


class Asking:
    """The `questions` for a model with these settings. One may serve several rows, and a row may need several."""

    def __init__(self, rows: Sequence[Row], settings: Settings, reader: AnswerReader, reword: bool):
        self.rows, self.settings, self.reader = rows, settings, reader
        self.names, self.taught = ClassNames(settings.classes), settings.wording
        self.wanted = [self._wanted(row) if reword else {} for row in rows]
        self.questions: dict[str, Row] = {}
        self.needs: list[list[str]] = []  # for each row, the keys of its questions
        for row, wanted in zip(rows, self.wanted):
            own = {json.dumps(one.prompt): one for one in self._reworded(row, wanted)} if wanted else {row.id: row}
            self.questions |= own
            self.needs.append(list(own))

    def _wanted(self, row: Row) -> dict[str, str]:
        """What a row asks for, as the model spells it and as the row does. Empty: it is asked as it is written."""
        if not (row.images and (query := query_of(row))):
            return {}
        listed = classes_listed(row)
        wanted = {self.names.find(name) or name: name for name in listed or [query]}
        if listed and not (set(labels_of(row)) <= set(listed) and len(wanted) == len(listed)):  # names hold commas
            return {}
        return wanted if self._at_once(wanted) or SLOT in (self.taught.question or SLOT) else {}

    def _at_once(self, wanted: dict[str, str]) -> bool:
        return self.taught.at_once(list(wanted), self.settings.classes)

    def _reworded(self, row: Row, wanted: dict[str, str]) -> list[Row]:
        wording = replace(self.taught, system=self.taught.system or system_of(row))
        queries = [wording.objects] if self._at_once(wanted) else wanted
        return [replace(row, messages=wording.row(row.id, row.images, query).messages) for query in queries]

    def answers(self, generate: Callable[[Sequence[Row]], Iterable[Any]]) -> Iterator[tuple[Row, Any]]:
        """Each row with its answer, as soon as `generate` has answered its questions; or with the error instead."""
        given: dict[str, Any] = {}
        stream = zip(self.questions, generate(list(self.questions.values())) if self.rows else ())
        for row, wanted, needs in zip(self.rows, self.wanted, self.needs):
            given.update(islice(stream, sum(key not in given for key in needs)))
            parts = [given[key] for key in needs]
            as_it_is = len(wanted) == len(self.settings.classes) if self._at_once(wanted) else not classes_listed(row)
            error = next((part for part in parts if isinstance(part, UserError)), None)
            yield row, error or (parts[0] if as_it_is or not wanted else self._joined(parts, wanted))

    def _joined(self, parts: list[Completion], wanted: dict[str, str]) -> Completion:
        """One answer with the boxes that predict.py would give for these classes."""
        items: list[Any] = []
        repeats = 0
        for part, asked in zip(parts, [None] if self._at_once(wanted) else wanted):

            def class_of(item: Any, asked: str | None = asked) -> Any:
                return asked or self.names.find(item.get("label"))

            reading, dropped = detections(part, self.reader, class_of)
            if reading.unreadable and len(parts) == 1:
                return part
            repeats += dropped
            for item, score in zip([part] if reading.items is None else reading.items, reading.scores or repeat(None)):
                if not isinstance(item, dict):  # an invalid item: counted, and wrong
                    items.append(item)
                elif class_of(item) in wanted:
                    items.append(item | {"label": wanted[class_of(item)], "score": score})
        cut, looped = any(part.truncated for part in parts), any(part.looped for part in parts)
        return Completion(json.dumps(items, ensure_ascii=False), cut, None, None if items else [], looped, repeats)

    def describe(self) -> dict[str, Any]:
        """For scores.json: how the model was asked."""
        native = self.settings.native if self.settings.native_prompt else None
        asked = {key: (native.reword(one) if native else one.messages)[:-1] for key, one in self.questions.items()}
        reworded = sum([asked[key] for key in needs] != [row.prompt] for row, needs in zip(self.rows, self.needs))
        first = next((text_of(prompt[-1]) for prompt in asked.values()), None)
        settings = {name: vars(self.settings)[name] for name in ("native_prompt", "box_format", "tile_size")}
        return {"questions": len(asked), "reworded": reworded, "first": first} | settings
