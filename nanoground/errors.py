"""Reports errors that the user can fix in a few lines, with a non-zero exit and no traceback."""

import errno
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

# A full disk, a quota, or a path that cannot be written is the user's to fix. Any other OSError keeps its traceback.
_FIXABLE_OS_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.ENOTDIR)
_EXIT_CODE_OF_CTRL_C = 130


class UserError(Exception):
    """Bad input or a bad setting, which the user can fix. The message names the file, the row and the cause."""


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)


def run_main(main: Callable[[], None]) -> None:
    """Runs a script's `main`, and exits with a short message in place of a traceback if the user can fix the error."""
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if error.errno not in _FIXABLE_OS_ERRORS:
            raise
        sys.exit(f"error: {error}")
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # We go by the name, since the converters never import torch.
            raise
        sys.exit("error: out of GPU memory. Lower --rollout_batch_size, --max_tokens_per_batch or --max_image_tokens")
    except KeyboardInterrupt:
        sys.exit(_EXIT_CODE_OF_CTRL_C)


def require(module: str, needed_for: str, package: str | None = None) -> Any:
    """Imports and returns an optional library. If it is not installed, raises a UserError that says how to get it.

    `needed_for` names the source or flag that needs the library. `package` is the name on PyPI, if that differs.
    """
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        is_itself_missing = f"{module}.".startswith(f"{error.name}.")
        if not is_itself_missing:  # The library is there, but something that it imports is not.
            raise
        package = package or module.partition(".")[0]
        raise UserError(f"{needed_for} needs {package}: pip install {package}") from None
