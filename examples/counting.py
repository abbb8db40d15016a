"""Scores a count with two rewards: one for the right number, and one for writing it as asked."""

import re

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
NUMBER = re.compile(rf"\b(\d+|{'|'.join(WORDS)})\b")


def first_number(text: str) -> str | None:
    """Returns a text's first number in digits, also where it was written as a word; or None."""
    match = NUMBER.search(text.lower())
    if not match:
        return None
    return str(WORDS.index(match[0])) if match[0] in WORDS else match[0]


def lenient(completions: list[str], solution: list[str]) -> list[float]:
    """Returns 1 for each completion whose first number is the count, whatever stands around it; else 0."""
    return [float(first_number(text) == count) for text, count in zip(completions, solution)]


def form(completions: list[str]) -> list[float]:
    """Returns 1 for each completion that is a bare number, right or wrong; else 0."""
    return [float(text.strip().removesuffix(".").isdecimal()) for text in completions]
