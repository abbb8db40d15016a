"""Spots the English words that tie a text to how a photo is framed, so that augmentation can leave that photo alone.

A false alarm costs only some augmentation, while a miss teaches a wrong answer. So the lists are generous.
"""

import re
import unicodedata

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # it splits turnLeft in two, and LEDRight too
_SIDE = re.compile(r"(?<![a-z])(left|right)(?![a-z])", re.IGNORECASE)
_NO_SIDE = re.compile(r"(?:b|f|w|sp|up|out|copy|playw)right.*|cleft.*|leftovers?")  # "bright" and "upright" name none

# The patterns below are for the output of `plain_words`, in which "2nd" is "nd".
_ORDER = re.compile(
    r"\b(?:first|second|third|(?:four|fif|six|seven|eigh|nin|ten|eleven|twelf)th|\w+(?:teen|tie)th|st|nd|rd|th"
    r"|last|final|penultimate|previous|next(?! to)|before|after|rows?|columns?"
    r"|(?:north|south)?(?:east|west)\w*|o clock|\w*clockwise)\b"
)
_PLACE_IN_FRAME = re.compile(
    r"\b(?:middle|cent(?:er|re|ral)|corner|edge|side|top\w*|bottom\w*|upper\w*|lower\w*|north\w*|south\w*"
    r"|(?:from|on|at|to|in) (?:the )?(?:far )?(?:left|right))\b"
)
_RELATION = re.compile(
    r"\b(?:(?:left|right|front) of|(?:next|close|closer|closest|adjacent) to|beside|near\w*|between|among|opposite"
    r"|above|below|under|underneath|beneath|over|behind|(?:far|farther|farthest|further|furthest) from)\b"
)
_DIRECTION = re.compile(r"\b(?:up|down|upward|downward|upside|(?:high|low|tall|short|wid|horizontal|vertical)\w*)\b")


def plain_words(text: str) -> str:
    """Returns a text's runs of letters, in lower case and joined by spaces: "top left" for "topLeft_2"."""
    return " ".join(_WORD.findall(unicodedata.normalize("NFKC", text))).lower()


def names_a_side(text: str) -> bool:
    """Returns whether a text says left or right, also inside a word such as "noleftturn"."""
    for word in plain_words(text).split():
        if ("left" in word or "right" in word) and not _NO_SIDE.fullmatch(word):
            return True
    return bool(_SIDE.search(text))


def names_an_order(text: str) -> bool:
    """Returns whether a text counts along a direction, as "the 2nd tab" does. A flip or a crop changes the count."""
    return bool(_ORDER.search(plain_words(text)))


def names_a_place(text: str) -> bool:
    """Returns whether a text names a place in the image or beside another object, which a crop may move or cut off."""
    words = plain_words(text)
    return bool(_PLACE_IN_FRAME.search(words) or _RELATION.search(words))


def names_a_direction(text: str) -> bool:
    """Returns whether a text depends on which way is up, as "the tallest tree" does."""
    return bool(_DIRECTION.search(plain_words(text)))
