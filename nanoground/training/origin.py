"""Reads and writes an evaluation's origin.json: its flags, and the record of the run that trained its model.

compare_runs needs both to tell which evaluations differ only by their run's seed. The run's record is copied, because
its folder may later be moved, deleted or filled by another run.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from nanoground.errors import UserError
from nanoground.model.settings import read_versioned, write_versioned
from nanoground.parser import Args
from nanoground.redact import without_secrets

ORIGIN = "origin.json"
SAVED_BY_A_TRAINER = re.compile(r"best|final|checkpoint-[0-9]+")


def as_stored(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns flags as they read back from a JSON file: with paths as text, and with secrets masked."""
    return without_secrets(json.loads(json.dumps(flags, default=str)))


def write_origin(folder: Path, args: Args) -> None:
    """Writes origin.json into an evaluation's folder: the flags, and the run.json of the run that trained --model.

    "run" is null unless --model is a best/, final/ or checkpoint-N/ with a run.json beside it.
    """
    origin: dict[str, Any] = {"flags": as_stored(vars(args)), "checkpoint": None, "run": None}
    model = Path(args.model or "").resolve()
    if args.model and model.is_dir() and SAVED_BY_A_TRAINER.fullmatch(model.name):
        with suppress(UserError):  # a model that was copied out of its run has no record beside it
            origin["run"] = read_versioned(model.parent / "run.json")
            origin["checkpoint"] = model.name
    write_versioned(folder / ORIGIN, origin)


def read_origin(folder: Path) -> dict[str, Any] | None:
    """Returns an evaluation's origin.json, or None if the folder has no such file."""
    path = folder / ORIGIN
    return read_versioned(path) if path.exists() else None
