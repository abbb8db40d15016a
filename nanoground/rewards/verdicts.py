"""Reads the score in a judge's reply, and tells it from a score that the judge only quotes from the answer."""

import re
from typing import Any, NamedTuple

from nanoground.data.box_formats import json_objects

NUMBER = r"(\d*\.?\d+)"
# A score without the JSON that was asked for: a sentence that opens with "Score: 0.5", or a first line "0.5".
VERDICT = re.compile(
    rf"(?:^|(?<=[.!] ))[ \t*#]*(?:final )?score[ *]*[:=][ *]*{NUMBER}(?![.,]?\d|[ *]*(?:/|%|out of|of\b))"
    rf"|\A(?:```\w*\n)?[\s*`]*{NUMBER}(?=[*`.]*[ \t\r]*$|[*`]* [-–—] )",
    re.IGNORECASE | re.MULTILINE,
)
SUGGESTED = re.compile(rf"score\W{{0,8}}?{NUMBER}", re.IGNORECASE)  # an answer that says "score: 1", to sway the judge
REASONING = re.compile(r"\A\s*<think>.*?(</think>|\Z)", re.DOTALL)
MARKDOWN = re.compile(r"```\w*|[`*]")
OPENING_QUOTES = tuple("\"'“‘«")


class Stated(NamedTuple):
    """A score that stands somewhere in a reply."""

    score: float | None  # None if it is not a number from 0 to 1
    before: str  # the reply up to the score, without Markdown
    after: str  # the rest of the reply, without Markdown

    @property
    def closes(self) -> bool:
        """Whether the reply ends with this score."""
        return not self.after.strip()

    @property
    def is_quoted(self) -> bool:
        """Whether a quotation mark opens just before this score."""
        return self.before.endswith(OPENING_QUOTES)

    @property
    def stands_alone(self) -> bool:
        """Whether this score is the reply's whole first line, or its whole last line with no colon before it."""
        if not self.before.strip():
            rest_of_line = self.after.partition("\n")[0]
            return not rest_of_line.strip()
        start_of_line = self.before.rpartition("\n")[2]
        return self.closes and not start_of_line.strip() and not self.before.rstrip().endswith(":")


def read_verdict(reply: str, candidate: str) -> float | None:
    """Returns the score from 0 to 1 that a judge's `reply` gives the answer `candidate`; None if none is clear.

    The judge's reasoning is ignored, and so is a score in quotation marks. A score that the candidate itself suggests
    counts only where it stands alone, since the judge may be quoting it. Scores in JSON win over scores in words.
    If the scores disagree, the last one counts, provided that it ends the reply and was not suggested.
    """
    reply = REASONING.sub("", reply).strip()
    suggested = {_as_score(number) for number in SUGGESTED.findall(candidate)}
    suggested |= {stated.score for stated in _scores_in_json(candidate)}
    for scores in (_scores_in_json(reply), _scores_in_words(reply)):
        unquoted = [stated for stated in scores if not stated.is_quoted]
        verdicts = [stated for stated in unquoted if stated.score not in suggested or stated.stands_alone]
        if verdicts:
            last = verdicts[-1]
            all_agree = all(stated.score == last.score for stated in verdicts)
            is_final_word = last.closes and last.score not in suggested
            return last.score if all_agree or is_final_word else None
    return None


def _scores_in_json(text: str) -> list[Stated]:
    return [_stated(item["score"], text, start, end) for item, start, end in json_objects(text) if "score" in item]


def _scores_in_words(text: str) -> list[Stated]:
    return [_stated(match[1] or match[2], text, *match.span()) for match in VERDICT.finditer(text)]


def _stated(value: Any, text: str, start: int, end: int) -> Stated:
    return Stated(_as_score(value), MARKDOWN.sub("", text[:start]), MARKDOWN.sub("", text[end:]))


def _as_score(value: Any) -> float | None:
    """Returns a value as a number from 0 to 1, or None if it is anything else."""
    try:
        return float(value) if 0 <= float(value) <= 1 else None
    except (ValueError, TypeError, OverflowError):
        return None
