"""Which class a label's name means, however it is spelt."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

from nanoground.data.examples import Tally
from nanoground.errors import UserError


def wanted_classes(
    names: Counter[str], declared: Sequence[str], labels: Sequence[str], keep_case: bool | None, task: str, tally: Tally
) -> tuple[dict[str, str], list[str]]:
    """Each of `names` that spells a wanted class → the class, which takes its commonest spelling; and the classes.

    The mapping is in alphabetical order. The list has the `declared` classes first, whether or not any box has them.
    Names that differ only in case are one class, unless `keep_case` or the data set declares such a pair.
    """

    def tidy(name: str) -> str:
        return unicodedata.normalize("NFC", " ".join(name.split()))

    def folded(name: str) -> str:
        return tidy(tidy(name).casefold())

    if keep_case is None:
        keep_case = len(set(map(folded, declared))) < len(set(map(tidy, declared)))
    key = tidy if keep_case else folded

    spellings: Counter[str] = Counter()
    for name in dict.fromkeys([*names, *declared]):
        spellings[tidy(name)] += names[name]
    classes = {key(name): name for name, _ in reversed(spellings.most_common())}
    for label in labels:
        if key(label) not in classes:
            raise UserError(f"--labels {label!r}: no such class. There are: {', '.join(sorted(classes.values()))}")
    wanted = set(map(key, labels) if labels else classes)
    for name in spellings:
        if key(name) in wanted and name != classes[key(name)]:
            reason = "class names that differ only in case are one class; --keep_case keeps them apart"
            tally.assume(task, reason, f"{name} became {classes[key(name)]}")
    class_of = {name: classes[key(name)] for name in sorted(names, key=key) if key(name) in wanted}
    in_order = [classes[key(name)] for name in (*declared, *sorted(classes.values())) if key(name) in wanted]
    return class_of, list(dict.fromkeys(in_order))
