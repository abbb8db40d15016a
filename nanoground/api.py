"""Offers predict.py to Python programs: `from nanoground import load_detector`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from nanoground.errors import UserError
from nanoground.parser import Parser

if TYPE_CHECKING:
    from nanoground.evaluation.detector import Detector


class _KeywordParser(Parser):
    """A parser that raises UserError for a bad value, where argparse would end the caller's program."""

    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def load_detector(model: str | Path | None = None, **options: Any) -> "Detector":
    """Loads a model as a detector. `options` are predict.py's flags for it, as in `max_completion_length=512`.

    With `server_url`, the model may be left out. The options go through predict.py's parser as a command line,
    so that each is checked as its flag is.
    """
    from nanoground.evaluation.detector import Detector, add_detector_flags  # slow, and every stage imports this file

    parser = _KeywordParser(None)
    add_detector_flags(parser)
    command_line = []
    defaults = vars(parser.parse_args([]))
    for name, value in {"model": model, **options}.items():
        if name not in defaults:
            raise TypeError(f"load_detector() takes no option {name!r}")
        if value is not None and value is not defaults[name]:
            command_line.append(_as_flag(name, value))
    return Detector(parser.parse_args(command_line))


def _as_flag(name: str, value: Any) -> str:
    """Returns a keyword argument as a word of a command line."""
    if value is True:
        return f"--{name}"
    if value is False:
        return f"--no-{name}"
    return f"--{name}={value}"
