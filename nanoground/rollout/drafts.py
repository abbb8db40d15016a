"""Speculative decoding without a second model: a draft is what followed the same tokens before.

All numbers count as the same token in a context. So after one box, the drafter guesses the JSON around the next box's
numbers, although it knows no format. Each token that the model writes shows at no cost whether a guess would have been
right, and only the kinds of guess that have proved right are drafted. No clock is read, so a run repeats to the bit.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from nanoground.rollout.sampler import Sequence

# A context is the last 64 tokens as a string, which is quick to slice and to look up: one character for each token.
CONTEXT_LENGTHS = (64, 32, 16, 8, 4, 2)  # the ends of a context that are looked up; the longest reaches the box before
NUMBER = "\0"  # the character of every token that is a number
START = "\1" * CONTEXT_LENGTHS[0]  # the context before any token
MAX_CONTEXTS = 2**18  # beyond so many, all are forgotten: prose adds six with every token

NO_GUESS = -1
LONG_CONTEXT = 16  # tokens
MANY_REPEATS = 3
PRIOR_RIGHT_GUESSES = 40  # with which the record of a trusted kind of guess starts
DRAFT_PER_RIGHT_GUESS = 4  # a draft has at most so many tokens for each one of its sequence that was guessed right


class Kind(NamedTuple):
    """What a guess rests on. Guesses of one kind are taken to be equally likely to be right."""

    is_number: bool  # whether the guessed token is a number
    has_long_context: bool  # whether it followed the same LONG_CONTEXT tokens or more
    repeats: int  # how many times in a row it followed, counted up to MANY_REPEATS


@dataclass(slots=True)
class Record:
    """How many guesses of one kind were made, and how many of them were right."""

    right: int = 0
    total: int = 0


class Drafter:
    """Guesses a sequence's next tokens from the text that it has read, and keeps count of which guesses come true."""

    def __init__(self, tokenizer: Any):
        """Starts with no text read, and with a prior in favour of the guesses that rest on a long context."""

        @cache
        def symbol(token: int) -> str:
            is_number = tokenizer.decode([token]).strip().isdigit()
            return NUMBER if is_number else chr(2 + token)  # the characters 0 and 1 are NUMBER's and START's

        self.symbol = symbol  # a token's character in a context
        # context → the token that last followed, and how often in a row
        self.followers: dict[str, tuple[int, int]] = {}
        self.records: dict[Kind, Record] = defaultdict(Record)

        # A step is too short to build up a record, so guesses from a long context are trusted from the start. A guess
        # of a number is trusted only if that number followed MANY_REPEATS times in a row.
        trusted = [Kind(is_number=False, has_long_context=True, repeats=count) for count in range(1, MANY_REPEATS + 1)]
        trusted.append(Kind(is_number=True, has_long_context=True, repeats=MANY_REPEATS))
        for kind in trusted:
            self.records[kind] = Record(right=PRIOR_RIGHT_GUESSES, total=PRIOR_RIGHT_GUESSES)

    def read(self, context: str, tokens: list[int]) -> str:
        """Remembers that `tokens` followed `context`, and returns the context after them.

        A context is the latest tokens, written as a string with one character for each.
        """
        if len(self.followers) > MAX_CONTEXTS:
            self.followers.clear()
        for token in tokens:
            for length in CONTEXT_LENGTHS:
                ending = context[-length:]
                last_follower, repeats = self.followers.get(ending, (token, 0))
                self.followers[ending] = (token, repeats + 1 if token == last_follower else 1)
            context = context[1:] + self.symbol(token)
        return context

    def learn(self, sequence: Sequence, tokens: list[int]) -> None:
        """Reads the tokens that the model has just added to a sequence, and records which it would have guessed."""
        for token in tokens:
            guess, record = self._guess(sequence.context)
            record.total += 1
            if guess == token:
                record.right += 1
                sequence.right_guesses += 1
            sequence.context = self.read(sequence.context, [token])

    def draft(self, sequence: Sequence, limit: int, min_chance: float) -> list[int]:
        """Returns a guess at a sequence's next tokens, at most `limit` of them.

        The draft ends where the chance that all of it is right would, by the records, fall under `min_chance`. It has
        at most DRAFT_PER_RIGHT_GUESS tokens for each right guess in this sequence so far.
        """
        tokens = []
        context = sequence.context
        chance = 1.0
        for _ in range(min(limit, DRAFT_PER_RIGHT_GUESS * sequence.right_guesses)):
            token, record = self._guess(context)
            chance = chance * record.right / (record.total + 0.5)  # the half makes a short record count for less
            if chance < min_chance:
                break
            tokens.append(token)
            context = context[1:] + self.symbol(token)
        return tokens

    def _guess(self, context: str) -> tuple[int, Record]:
        """Returns the token that followed the longest known end of `context`, and the record of that kind of guess.

        Where no end is known, it returns NO_GUESS and an empty record.
        """
        guess = NO_GUESS
        matched_length = 0
        most_repeats = 0  # a shorter end that agrees with the guess may have seen it more often
        for length in CONTEXT_LENGTHS:
            follower, repeats = self.followers.get(context[-length:], (NO_GUESS, 0))
            if guess == NO_GUESS:
                guess = follower
                matched_length = length
            if follower == guess:
                most_repeats = max(most_repeats, repeats)
            if most_repeats >= MANY_REPEATS:
                break
        if guess == NO_GUESS:
            return NO_GUESS, Record()
        kind = Kind(self.symbol(guess) == NUMBER, matched_length >= LONG_CONTEXT, min(most_repeats, MANY_REPEATS))
        return guess, self.records[kind]
