"""predict.py for Python programs: `from nanoground import load_detector`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from nanoground.errors import UserError
from nanoground.parser import Parser

if TYPE_CHECKING:
    from nanoground.evaluation.detector import Detector


class _Keywords(Parser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def load_detector(model: str | Path, **options: Any) -> "Detector":
    """`options` are predict.py's flags for the model, the engine and the reading, as in `max_completion_length=512`."""
    from nanoground.evaluation.detector import Detector, add_detector_flags  # imports torch

    parser = _Keywords(None)
    add_detector_flags(parser)
    words = [f"--model={model}"]  # a command line, so that a keyword is checked as its flag is
    defaults = vars(parser.parse_args(words))
    for name, value in options.items():
        if name not in defaults:
            raise TypeError(f"load_detector() takes no option {name!r}")
        if value is not None and value is not defaults[name]:
            words.append(f"--{name}" if value is True else f"--no-{name}" if value is False else f"--{name}={value}")
    return Detector(parser.parse_args(words))
