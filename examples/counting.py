"""Two rewards for a count, which tell getting it right from writing it as asked."""

import re

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
NUMBER = re.compile(rf"\b(\d+|{'|'.join(WORDS)})\b")


def lenient(completions: list[str], solution: list[str]) -> list[float]:
    """1 where the first number, in digits or as a word, is the count, whatever stands around it."""
    found = [NUMBER.search(text.lower()) for text in completions]
    numbers = [match and (str(WORDS.index(match[0])) if match[0] in WORDS else match[0]) for match in found]
    return [float(number == count) for number, count in zip(numbers, solution)]


def form(completions: list[str]) -> list[float]:
    """1 for a bare number, right or wrong."""
    return [float(text.strip().removesuffix(".").isdecimal()) for text in completions]
