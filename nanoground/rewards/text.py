"""The built-in rewards for answers that are text: reasoning tags, exact match and mathematics."""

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
    """What follows a thinking model's reasoning: nothing, if that is unfinished. Any other text stays whole."""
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
        think = "think" if args.think_tag is None else args.think_tag.strip("<> ")
        answer = "answer" if args.answer_tag is None else args.answer_tag.strip("<> ")
        if not answer or think == answer or set(think + answer) & set("<>/"):
            raise UserError("--think_tag and --answer_tag take two different names, such as reasoning and solution")
        return cls(think, answer)

    def inside(self, text: str) -> str | None:
        """The text of the last answer tag, so that a list of guesses earns one guess's reward."""
        before, closed, _ = text.rpartition(f"</{self.answer}>")
        _, opened, inside = before.rpartition(f"<{self.answer}>")
        return inside.strip() if opened and closed else None

    def read(self, text: str) -> str:
        """The answer in a text: what is in its tag, or lacking one, what follows the reasoning."""
        text = after_thinking(text)
        inside = self.inside(text)
        return text.rpartition(f"</{self.think}>")[2] if inside is None else inside

    def like(self, solution: str, answer: str) -> str:
        """`answer`, in the answer tag if the solution has one."""
        return answer if self.inside(solution) is None else f"<{self.answer}>{answer}</{self.answer}>"

    def reward(self, completions: Sequence[str]) -> list[float]:
        """1 for the exact layout. Short of it, up to 0.5 for tags that stand once: a slope for a weak model."""
        marks = [mark for name in (self.think, self.answer) if name for mark in (f"<{name}>", f"</{name}>")]
        pairs = [f"{re.escape(start)}.*{re.escape(end)}" for start, end in zip(marks[::2], marks[1::2])]
        layout = re.compile(r"\s*".join(pairs), re.DOTALL)
        rewards = []
        for text in completions:
            if f"<{self.think}>" != THINK_START:
                text = after_thinking(text)  # other tags are looked for after the model's own; none count inside it
            share = sum(text.count(mark) == 1 for mark in marks) / len(marks)
            rewards.append(1.0 if share == 1 and layout.fullmatch(text.strip()) and self.inside(text) else share / 2)
        return rewards


def exact_match(completions: Sequence[str], solution: Sequence[str]) -> list[float]:
    """1 where the answer is the solution, but for case, spacing and a closing full stop."""

    def plain(text: str) -> str:
        return " ".join(text.casefold().split()).removesuffix(".")

    return [float(plain(answer) == plain(target)) for answer, target in zip(completions, solution)]


def math_match(completions: Sequence[str], solution: Sequence[str]) -> list[float | None]:
    """1 where math-verify finds the answer equal to the solution; None where the solution is not mathematics."""
    import math_verify

    limit: Any = 5 if threading.current_thread() is threading.main_thread() else None  # its time limit is a signal

    def parse(text: str) -> list:
        return math_verify.parse(_delimited(text), parsing_timeout=limit)

    targets = {text: parse(text) for text in set(solution)}
    return [
        float(math_verify.verify(targets[text], parse(answer), timeout_seconds=limit)) if targets[text] else None
        for answer, text in zip(completions, solution)
    ]


def _delimited(text: str) -> str:
    """math-verify finds LaTeX only between delimiters: it would read `2\\sqrt{3}` and `2*sqrt(3) units` as 2."""
    if re.search(r"\$|\\boxed|\\[(\[]", text):
        return text
    text = re.sub(r"(?<![\\a-zA-Z])sqrt\(([^()]*)\)", r"\\sqrt{\1}", text)
    text = re.sub(r"√\s*(\d+)", r"\\sqrt{\1}", text)
    if not re.search(r"(?<![\\{a-zA-Z])[a-zA-Z]{3}", text):
        return f"${text.strip()}$"
    # In prose, the answer is the last stretch between words that holds a number or a command.
    stretches = [part for part in re.split(r"(?<!\S)[a-zA-Z]{2,}[.,:]?(?!\S)", text) if re.search(r"[\d\\π]", part)]
    return f"${stretches[-1].strip().strip('.,:')}$" if stretches and re.search(r"[\\π^]", stretches[-1]) else text
