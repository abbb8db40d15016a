"""Lets a completion's text carry what the model read and sampled, for the rewards that need more than the text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Exchange:
    """What a model read and wrote, with boxes in its own --box_format."""

    messages: list[dict]  # the row's chat as the model was asked, with any system prompt, and then the right answer
    text: str  # the completion, without control tokens
    ids: Sequence[int]  # the sampled token ids, with the one that ended them


class Sampled(str):
    """A completion's text with boxes in 0–1, together with its `Exchange`.

    If `text` is itself a `Sampled`, the fields that are not given are taken from it.
    """

    exchange: Exchange | None
    thinking: bool  # whether the chat template or the row had the model think first, which the text cannot tell

    def __new__(cls, text: str, exchange: Exchange | None = None, thinking: bool = False) -> Self:
        self = super().__new__(cls, text)
        self.exchange = exchange or exchange_of(text)
        self.thinking = thinking or is_thinking(text)
        return self


def exchange_of(text: str) -> Exchange | None:
    """Returns how a text was sampled; None if no model sampled it here, as for a line of --predictions."""
    return text.exchange if isinstance(text, Sampled) else None


def is_thinking(text: str) -> bool:
    """Returns whether a text was sampled from a model that was made to reason before it answers."""
    return isinstance(text, Sampled) and text.thinking
