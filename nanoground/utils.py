"""Gives the package the names of the root's utils.py.

The file is run by its path, and not imported: a program in another folder has no `utils`, or has one of its own.
"""

from pathlib import Path
from typing import TYPE_CHECKING

_PACKAGE = Path(__file__).resolve().parent
# The root files lie in nanoground/stages/ in a wheel, and beside the package in a checkout.
STAGES = _PACKAGE / "stages" if (_PACKAGE / "stages").is_dir() else _PACKAGE.parent

if TYPE_CHECKING:
    from utils import *  # noqa: F403, TID251
else:
    exec(compile((STAGES / "utils.py").read_bytes(), STAGES / "utils.py", "exec"))
