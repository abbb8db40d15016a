"""Guess a sequence's next tokens from what followed the same tokens before, with all numbers counted as alike.

It knows no format. Each token that the model writes shows at no cost whether the guess would have been right, and only
the kinds of guess that have proved right are drafted. No clock is read, so a run repeats to the bit.
"""

from collections import defaultdict
from functools import cache
from typing import Any

from nanoground.rollout.sampler import Sequence

LENGTHS = (64, 32, 16, 8, 4, 2)  # of the contexts that are looked up: the longest reaches the box before
MAX_CONTEXTS = 2**18  # then all are forgotten: prose adds six with every token
NUMBER, START = "\0", "\1" * LENGTHS[0]  # a context is a string, which is quick to look up: a character for a token
CREDIT = 40  # right guesses
TRUST = 4  # a draft is at most this many times as long as what was guessed of its sequence so far


class Drafter:
    def __init__(self, tokenizer: Any):
        self.symbol = cache(lambda token: NUMBER if tokenizer.decode([token]).strip().isdigit() else chr(2 + token))
        self.followed: dict[str, tuple[int, int]] = {}  # context → the token that last followed, and how often in a row
        self.records: dict[tuple, list[int]] = defaultdict(lambda: [0, 0])  # kind of guess → right ones, and all
        # A step is too short to earn credit. So what followed the same 16 tokens starts with some; a number, if thrice.
        for is_number, times in (False, 1), (False, 2), (False, 3), (True, 3):
            self.records[is_number, True, times] = [CREDIT, CREDIT]

    def read(self, context: str, tokens: list[int]) -> str:
        """Remember that `tokens` followed `context`. Returns the context after them."""
        if len(self.followed) > MAX_CONTEXTS:
            self.followed.clear()
        for token in tokens:
            for length in LENGTHS:
                last, times = self.followed.get(end := context[-length:], (token, 0))
                self.followed[end] = token, times + 1 if token == last else 1
            context = context[1:] + self.symbol(token)
        return context

    def _guess(self, context: str) -> tuple[int, list[int]]:
        """What followed the longest known end of `context`, or -1; and the record of guesses of that kind."""
        guess, longest, most = -1, 0, 0
        for length in LENGTHS:
            token, times = self.followed.get(context[-length:], (-1, 0))
            if guess < 0:
                guess, longest = token, length
            if token == guess and (most := max(most, times)) >= 3:
                break
        return guess, self.records[self.symbol(guess) == NUMBER, longest > 8, min(most, 3)] if most else [0, 0]

    def learn(self, sequence: Sequence, tokens: list[int]) -> None:
        """From tokens that the model has just written."""
        for token in tokens:
            guess, record = self._guess(sequence.context)
            record[:] = record[0] + (guess == token), record[1] + 1
            sequence.guessed += guess == token
            sequence.context = self.read(sequence.context, [token])

    def draft(self, sequence: Sequence, limit: int, min_chance: float) -> list[int]:
        """At most `limit` tokens, which by the records are all right with at least that chance."""
        context, chance, tokens = sequence.context, 1.0, []
        for _ in range(min(limit, TRUST * sequence.guessed)):
            token, (right, guesses) = self._guess(context)
            if (chance := chance * right / (guesses + 0.5)) < min_chance:
                break
            tokens.append(token)
            context = context[1:] + self.symbol(token)
        return tokens
