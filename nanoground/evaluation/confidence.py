"""A score for each box of an answer, from the log-probs of its tokens."""

import math
import re
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

from nanoground.data.box_formats import is_four_numbers
from nanoground.data.targets import to_number
from nanoground.errors import UserError

_NUMBER = r"\s*-?[\d.]+(?:[eE][+-]?\d+)?\s*"
FOUR_NUMBERS = re.compile(rf"\[{_NUMBER}(?:,{_NUMBER}){{3}}\]")
LOWEST = 1e-30


def box_scores(pieces: Sequence[str], logprobs: Sequence[float]) -> list[float]:
    """One in (0, 1] for each box in the text of these tokens, in order.

    It is the probability that the model writes one more box, and of this label, times the mean (geometric)
    probability of the box's digits. In a product the last decimals, which no model is sure of, would drown the rest.
    """
    text = "".join(pieces)
    last = [end - 1 for end in accumulate(map(len, pieces))]  # a token goes with its last character: "]}," goes on
    boxes, scores, done = list(FOUR_NUMBERS.finditer(text)), [], 0
    for box, following in zip(boxes, [*(box.start() for box in boxes[1:]), len(text)]):
        start, end = box.span()
        if (opening := text.rfind("{", done, start)) >= 0:
            start, end = opening, max(end, text.find("}", end, following) + 1)
        if (before := text[done:start].rstrip()).endswith(("[", ",")):
            start = done + len(before) - 1
        tokens = range(bisect_left(last, start), bisect_left(last, end))
        digits = {
            i for i in tokens if box.start() <= last[i] - len(pieces[i]) + 1 < box.end() and re.search(r"\d", pieces[i])
        }
        total = sum(logprobs[i] / len(digits) if i in digits else logprobs[i] for i in tokens)
        scores.append(min(1.0, max(LOWEST, float(f"{math.exp(total):.6g}"))))
        done = end
    return scores


def item_scores(items: list, text: str, answer: str, scores: Sequence[float] | None) -> list[float | None]:
    """Each item's score: its own "score", or its place among the `scores` of all boxes in `text`.

    `answer` is the part of the text that the items were read in.
    """
    boxes = [i for i, item in enumerate(items) if isinstance(item, dict) and any(map(is_four_numbers, item.values()))]
    found = {i: to_score(items[i].get("score")) for i in boxes}
    if scores is not None:
        skipped = len(FOUR_NUMBERS.findall(text[: max(0, text.rfind(answer))]))
        own = scores[skipped : skipped + len(FOUR_NUMBERS.findall(answer))]
        # Where prose beside the array holds boxes too, or a box was repaired, which score is whose is not known.
        found = dict(zip(boxes, own if len(own) == len(boxes) else [min(own or scores, default=LOWEST)] * len(boxes)))
    return [found.get(i) for i in range(len(items))]


def to_score(value: Any) -> float | None:
    """A number, which may have been saved as text."""
    with suppress(UserError):
        return to_number(value)
    return None
