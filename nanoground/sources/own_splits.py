"""The names that data sets give their own splits."""

import re
from pathlib import PurePath

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def split_named(path: PurePath) -> str:
    """val for valid/images and for instances_val2017.json; "" for a path that names no split, or two."""
    splits = {SPLIT_NAMES[word] for word in re.findall("[a-z]+", str(path).lower()) if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else ""
