"""Errors that the user can fix: a few lines and a non-zero exit, with no traceback."""

import errno
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any


class UserError(Exception):
    """Bad input or a bad setting. The message names the file, the row and the cause."""


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)


def run_main(main: Callable[[], None]) -> None:
    """Run a script's `main`, and turn what the user can fix into a short message."""
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.ENOTDIR):
            raise
        sys.exit(f"error: {error}")
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # torch's, which the converters never import
            raise
        sys.exit("error: out of GPU memory. Lower --rollout_batch_size, --max_tokens_per_batch or --max_image_tokens")
    except KeyboardInterrupt:
        sys.exit(130)


def require(module: str, needed_for: str, package: str | None = None) -> Any:
    """Import a library that only one source or flag needs."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        package = package or module.partition(".")[0]
        raise UserError(f"{needed_for} needs {package}: pip install {package}") from None
