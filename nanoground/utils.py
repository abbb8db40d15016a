"""The root's utils.py, run by its path: a program in another folder has no such file, or one of its own."""

from pathlib import Path
from typing import TYPE_CHECKING

_PACKAGE = Path(__file__).resolve().parent
STAGES = _PACKAGE / "stages" if (_PACKAGE / "stages").is_dir() else _PACKAGE.parent  # in a wheel, or in a checkout

if TYPE_CHECKING:
    from utils import *  # noqa: F403, TID251
else:
    exec(compile((STAGES / "utils.py").read_bytes(), STAGES / "utils.py", "exec"))
