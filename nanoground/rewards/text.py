"""Scores answers that are text: by their reasoning tags, by exact match, or as mathematics."""

import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from nanoground.errors import UserError
from nanoground.parser import Args
from nanoground.rewards.sampled import is_thinking

THINK_START, THINK_END = "<think>", "</think>"  # as chat templates write them


def after_thinking(text: str) -> str:
    """Returns what follows a thinking model's reasoning, or "" if that is unfinished. Any other text stays whole."""
    if not is_thinking(text):
        return text
    rest = text.rpartition(THINK_END)[2]
    return "" if THINK_START in rest else rest.strip()


@dataclass(frozen=True)
class Tags:
    """The layout `<think>reasoning</think><answer>answer</answer>`, under any two names."""

    think: str = "think"
    answer: str = "answer"

    @classmethod
    def of(cls, args: Args) -> Self:
        """Returns the tags that --think_tag and --answer_tag name."""
        think = "think" if args.think_tag is None else args.think_tag.strip("<> ")
        answer = "answer" if args.answer_tag is None else args.answer_tag.strip("<> ")
        if not answer or think == answer or set(think + answer) & set("<>/"):
            raise UserError("--think_tag and --answer_tag take two different names, such as reasoning and solution")
        return cls(think, answer)

    def inside(self, text: str) -> str | None:
        """Returns the text in the last answer tag, or None. Earlier tags are ignored, so extra guesses earn nothing."""
        before, closed, _ = text.rpartition(f"</{self.answer}>")
        _, opened, inside = before.rpartition(f"<{self.answer}>")
        return inside.strip() if opened and closed else None

    def read(self, text: str) -> str:
        """Returns the text in the last answer tag or, lacking one, what follows the reasoning.

        A text with neither is returned whole. A thinking model's unfinished reasoning gives "".
        """
        text = after_thinking(text)
        inside = self.inside(text)
        return text.rpartition(f"</{self.think}>")[2] if inside is None else inside

    def like(self, solution: str, answer: str) -> str:
        """Returns `answer`, wrapped in the answer tag if the `solution` is."""
        return answer if self.inside(solution) is None else f"<{self.answer}>{answer}</{self.answer}>"

    def reward(self, completions: Sequence[str]) -> list[float]:
        """Returns 1 for each completion in the exact layout, with an answer that is not empty.

        Any other gets half the share of the tags that occur exactly once, which gives a weak model a slope to climb.
        """
        names = [name for name in (self.think, self.answer) if name]
        tags = [tag for name in names for tag in (f"<{name}>", f"</{name}>")]
        blocks = [f"<{re.escape(name)}>.*</{re.escape(name)}>" for name in names]
        layout = re.compile(r"\s*".join(blocks), re.DOTALL)
        rewards = []
        for text in completions:
            if f"<{self.think}>" != THINK_START:
                text = after_thinking(text)  # tags inside the model's own <think> block do not count
            share = sum(text.count(tag) == 1 for tag in tags) / len(tags)
            is_exact = share == 1 and layout.fullmatch(text.strip()) and self.inside(text)
            rewards.append(1.0 if is_exact else share / 2)
        return rewards


def exact_match(completions: Sequence[str], solution: Sequence[str]) -> list[float]:
    """Returns 1 for each answer that equals its solution, ignoring case, spacing and a closing full stop; else 0."""

    def plain(text: str) -> str:
        return " ".join(text.casefold().split()).removesuffix(".")

    return [float(plain(answer) == plain(target)) for answer, target in zip(completions, solution)]


def math_match(completions: Sequence[str], solution: Sequence[str]) -> list[float | None]:
    """Returns 1 where math-verify finds answer and solution equal, else 0. None if the solution is not mathematics."""
    import math_verify

    # math-verify's time limit is a signal, which only the main thread can use.
    seconds: Any = 5 if threading.current_thread() is threading.main_thread() else None

    def parse(text: str) -> list:
        return math_verify.parse(_with_math_delimiters(text), parsing_timeout=seconds)

    targets = {text: parse(text) for text in set(solution)}
    return [
        float(math_verify.verify(targets[text], parse(answer), timeout_seconds=seconds)) if targets[text] else None
        for answer, text in zip(completions, solution)
    ]


def _with_math_delimiters(text: str) -> str:
    """Returns an answer's formula between dollar signs, with `sqrt(3)` and `√3` written as LaTeX.

    An answer that has delimiters already stays as it is. Of prose, only the last formula is returned, unless that is a
    plain number, and then the prose stays whole.

    math-verify finds LaTeX only between delimiters: it would read `2\\sqrt{3}` and `2*sqrt(3) units` as 2.
    """
    if re.search(r"\$|\\boxed|\\[(\[]", text):
        return text
    text = re.sub(r"(?<![\\a-zA-Z])sqrt\(([^()]*)\)", r"\\sqrt{\1}", text)
    text = re.sub(r"√\s*(\d+)", r"\\sqrt{\1}", text)
    is_prose = re.search(r"(?<![\\{a-zA-Z])[a-zA-Z]{3}", text)  # three letters that are not a LaTeX command
    if not is_prose:
        return f"${text.strip()}$"
    # In prose, the answer is the last stretch between words that holds a number or a command.
    between_words = re.split(r"(?<!\S)[a-zA-Z]{2,}[.,:]?(?!\S)", text)
    formulas = [stretch for stretch in between_words if re.search(r"[\d\\π]", stretch)]
    if formulas and re.search(r"[\\π^]", formulas[-1]):
        return f"${formulas[-1].strip().strip('.,:')}$"
    return text  # math-verify finds a plain number by itself
