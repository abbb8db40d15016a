"""A user's own reward, given as file.py::function."""

import hashlib
import importlib
import importlib.util
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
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
    sys.meta_path.insert(0, _Neighbours(file.parent))
    try:
        module = _import_file(file)
    except Exception as error:
        raise UserError(f"--reward {file}::{name}: importing the file raised {describe(error)}") from error
    function = vars(module).get(name)
    if not callable(function):
        functions = ", ".join(key for key, value in vars(module).items() if inspect.isfunction(value)) or "none"
        raise UserError(f"--reward {file}::{name}: the file has no such function (it has: {functions})")
    return function


class _Neighbours:
    """From now on a file in `folder` goes before a script or another reward's file of its name, but not a library."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.names = str(folder), set()
        for name in {one.name for one in pkgutil.iter_modules([self.folder])} - {"nanoground", "__main__"}:
            origin = (spec := importlib.util.find_spec(name)) and spec.origin
            is_library = name in sys.stdlib_module_names or "-packages" in str(origin)
            if origin and not is_library and origin not in (f"{folder / name}.py", f"{folder / name}/__init__.py"):
                self.names.add(name)
                sys.modules.pop(name, None)  # whoever has imported it keeps it

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self.folder]) if name in self.names else None


def _import_file(file: Path) -> Any:
    """Import under the file's own name, unless that means another module here, as `math` would."""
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
