"""Decides which class a label's name means, however it is spelt."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

from nanoground.data.examples import Tally
from nanoground.errors import UserError


def wanted_classes(
    names: Counter[str], declared: Sequence[str], labels: Sequence[str], keep_case: bool | None, task: str, tally: Tally
) -> tuple[dict[str, str], list[str]]:
    """Merges the spellings of each class, and returns (the class of each name, the list of classes).

    `names` counts the boxes of each name, `declared` is the data set's own list of classes, and `labels` limits the
    result to those classes, unless it is empty. A class takes its commonest spelling. Names that differ only in case
    are one class, unless `keep_case` is set, or it is None and the data set declares such a pair.

    The mapping is in alphabetical order. The list has the declared classes first, whether or not any box has them.
    """
    if keep_case is None:
        keep_case = len(set(map(_caseless, declared))) < len(set(map(_tidy, declared)))
    key_of = _tidy if keep_case else _caseless

    spellings: Counter[str] = Counter()
    for name in dict.fromkeys([*names, *declared]):
        spellings[_tidy(name)] += names[name]
    class_of_key: dict[str, str] = {}
    for spelling, _ in spellings.most_common():
        class_of_key.setdefault(key_of(spelling), spelling)
    all_classes = sorted(class_of_key.values())

    for label in labels:
        if key_of(label) not in class_of_key:
            raise UserError(f"--labels {label!r}: no such class. There are: {', '.join(all_classes)}")
    wanted_keys = set(map(key_of, labels or all_classes))

    for spelling in spellings:
        key = key_of(spelling)
        if key in wanted_keys and spelling != class_of_key[key]:
            reason = "class names that differ only in case are one class; --keep_case keeps them apart"
            tally.assume(task, reason, f"{spelling} became {class_of_key[key]}")

    wanted_names = [name for name in sorted(names, key=key_of) if key_of(name) in wanted_keys]
    class_of_name = {name: class_of_key[key_of(name)] for name in wanted_names}
    keys_in_order = dict.fromkeys(map(key_of, [*declared, *all_classes]))
    return class_of_name, [class_of_key[key] for key in keys_in_order if key in wanted_keys]


def _tidy(name: str) -> str:
    """Returns the name with single spaces, and with its accents in one Unicode form."""
    return unicodedata.normalize("NFC", " ".join(name.split()))


def _caseless(name: str) -> str:
    """Returns the tidy name in lower case. It is tidied again, since lowering can change the form of an accent."""
    return _tidy(_tidy(name).casefold())
