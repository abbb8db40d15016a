"""Gives each box of an answer a score, from the log-probs of its tokens."""

import math
import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from nanoground.data.box_formats import is_four_numbers
from nanoground.data.targets import to_number
from nanoground.errors import UserError

_NUMBER = r"\s*-?[\d.]+(?:[eE][+-]?\d+)?\s*"
FOUR_NUMBERS = re.compile(rf"\[{_NUMBER}(?:,{_NUMBER}){{3}}\]")  # a box in a text, in any scale
LOWEST = 1e-30  # no score is 0


def text_scores(text: str, tokens: Sequence[str], logprobs: Sequence[float]) -> list[float]:
    """Returns a confidence for each box in `text`. `tokens` spell the raw answer, and `text` has its boxes in 0-1.

    If the conversion changed the number of boxes, every box gets the lowest of the scores.
    """
    scores = box_scores(tokens, logprobs)
    num_boxes = len(FOUR_NUMBERS.findall(text))
    if len(scores) != num_boxes:  # as when an object has its key twice, and the conversion keeps one
        return [min(scores, default=LOWEST)] * num_boxes
    return scores


def box_scores(tokens: Sequence[str], logprobs: Sequence[float]) -> list[float]:
    """Returns a score in (0, 1] for each box in the text that these tokens spell, in order.

    The score is the probability that the model writes one more box, with this label, times the geometric mean of the
    probabilities of the box's digits. In a plain product the last decimals, which no model is sure of, would dominate.
    """
    text = "".join(tokens)
    token_starts = [0, *accumulate(map(len, tokens))]
    # A token belongs to the box that holds its last character. So "]}," counts as the choice to write another box.
    last_characters = [end - 1 for end in token_starts[1:]]
    boxes = list(FOUR_NUMBERS.finditer(text))
    next_box_starts = [*(box.start() for box in boxes[1:]), len(text)]
    scores = []
    previous_end = 0
    for box, next_box_start in zip(boxes, next_box_starts):
        start, end = _item_span(text, box, previous_end, next_box_start)
        item_tokens = range(bisect_left(last_characters, start), bisect_left(last_characters, end))
        digit_tokens = {
            i for i in item_tokens if box.start() <= token_starts[i] < box.end() and re.search(r"\d", tokens[i])
        }
        logprob = sum(logprobs[i] / len(digit_tokens) if i in digit_tokens else logprobs[i] for i in item_tokens)
        probability = float(f"{math.exp(logprob):.6g}")
        scores.append(min(1.0, max(LOWEST, probability)))
        previous_end = end
    return scores


def _item_span(text: str, box: re.Match, earliest: int, latest: int) -> tuple[int, int]:
    """Returns the start and end of the text that a box is scored on, between `earliest` and `latest`.

    That is the JSON object around the box, if there is one, together with the comma or bracket before it.
    """
    start, end = box.span()
    opening_brace = text.rfind("{", earliest, start)
    if opening_brace >= 0:
        start = opening_brace
        end = max(end, text.find("}", end, latest) + 1)
    text_before = text[earliest:start].rstrip()
    if text_before.endswith(("[", ",")):
        start = earliest + len(text_before) - 1
    return start, end


def item_scores(items: list, text: str, answer: str, scores: Sequence[float] | None) -> list[float | None]:
    """Returns a score for each item that was read in `answer`, which is a part of `text`. A non-box gets None.

    `scores` has a score for each box in `text`, those in its reasoning too. If it is None, each item's own "score" is
    used. Where the scores cannot be paired with the items, every box gets the lowest score.
    """
    box_numbers = [number for number, item in enumerate(items) if _holds_box(item)]
    answer_scores: Sequence[float | None]
    if scores is None:
        answer_scores = [to_score(items[number].get("score")) for number in box_numbers]
    else:
        text_before = text[: max(0, text.rfind(answer))]
        first = len(FOUR_NUMBERS.findall(text_before))
        answer_scores = scores[first : first + len(FOUR_NUMBERS.findall(answer))]
        if len(answer_scores) != len(box_numbers):
            # Prose beside the array holds boxes too, or a box was repaired. Which score is whose is then not known.
            answer_scores = [min(answer_scores or scores, default=LOWEST)] * len(box_numbers)
    by_number = dict(zip(box_numbers, answer_scores))
    return [by_number.get(number) for number in range(len(items))]


def _holds_box(item: Any) -> bool:
    return isinstance(item, dict) and any(map(is_four_numbers, item.values()))


def to_score(value: Any) -> float | None:
    """Returns the value as a number, also if it was saved as text; or None if it is no number."""
    try:
        return to_number(value)
    except UserError:
        return None
