"""Imports a user's own reward, which --reward names as file.py::function."""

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
    """Imports a Python file, and returns its function of this name. The file may import others from its folder."""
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
    """An import finder that lets a reward import the modules in its `folder`, such as its own utils.py.

    They win over a script or another reward's file of the same name, but never over an installed library.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = str(folder)
        local_names = {module.name for module in pkgutil.iter_modules([self.folder])} - {"nanoground", "__main__"}
        self.names = {name for name in local_names if _is_hidden_by_a_script(name, folder)}
        for name in self.names:
            sys.modules.pop(name, None)  # code that has already imported the other module keeps it

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self.folder]) if name in self.names else None


def _is_hidden_by_a_script(name: str, folder: Path) -> bool:
    """Returns whether `import name` would find a file that is neither in `folder` nor part of a library."""
    spec = importlib.util.find_spec(name)
    if not spec or not spec.origin:
        return False
    is_library = name in sys.stdlib_module_names or "-packages" in spec.origin
    return not is_library and spec.origin not in (f"{folder / name}.py", f"{folder / name}/__init__.py")


def _import_file(file: Path) -> Any:
    """Imports a file, once, and returns the module.

    The module is named after the file if `import NAME` finds this very file. It gets a name from the path's hash
    if the name is no identifier, as for my-reward.py, or belongs to another module, as for math.py.
    """
    spec = importlib.util.find_spec(file.stem) if file.stem.isidentifier() else None
    if spec and spec.origin and Path(spec.origin).resolve() == file:
        return importlib.import_module(file.stem)
    name = "reward_" + hashlib.sha256(bytes(file)).hexdigest()[:12]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def describe(error: BaseException) -> str:
    """Returns one line with an exception's type, its message, and the file and line that raised it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    # A SyntaxError's message names its place already.
    place = "" if isinstance(error, SyntaxError) else f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{place}"


def reward_file(spec: str) -> Path | None:
    """Returns the Python file that a --reward value such as `trl:mine.py::fn:0.5` names, or None if it names none."""
    file = spec.removeprefix("trl:").rpartition("::")[0]
    return Path(file).expanduser() if file else None
