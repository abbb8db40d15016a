"""A user's own reward, given as file.py::function."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nanoground.errors import UserError


def load_function(file: Path, name: str) -> Callable[..., Any]:
    if not file.is_file() or file.suffix != ".py":
        raise UserError(f"--reward {file}::{name}: {file} is not an existing .py file")
    file = file.resolve()
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # for the file's own imports, and for processes that it spawns
    importlib.invalidate_caches()
    try:
        module = _import_file(file)
    except Exception as error:
        raise UserError(f"--reward {file}::{name}: importing the file raised {describe(error)}") from error
    function = vars(module).get(name)
    if not callable(function):
        functions = ", ".join(key for key, value in vars(module).items() if inspect.isfunction(value)) or "none"
        raise UserError(f"--reward {file}::{name}: the file has no such function (it has: {functions})")
    return function


def _import_file(file: Path) -> Any:
    """Import under the file's own name, unless that means another module here, as `utils` or `math` would."""
    found = importlib.util.find_spec(file.stem) if file.stem.isidentifier() else None
    if found and found.origin and Path(found.origin).resolve() == file:
        return importlib.import_module(file.stem)
    name = "reward_" + hashlib.sha256(bytes(file)).hexdigest()[:12]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def describe(error: BaseException) -> str:
    """An exception and where it was raised, in one line. A SyntaxError names its own place."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if isinstance(error, SyntaxError) else f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{place}"
