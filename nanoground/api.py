"""predict.py for Python programs: `from nanoground import load_detector`."""

from argparse import ArgumentError
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nanoground import flags
from nanoground.errors import UserError

if TYPE_CHECKING:
    from nanoground.evaluation.detector import Detector


def load_detector(model: str | Path, **options: Any) -> "Detector":
    """`options` are predict.py's flags for the model, the engine and the reading, as in `max_completion_length=512`."""
    from nanoground.evaluation.detector import Detector, add_detector_flags  # imports torch

    parser = flags.Parser(None)
    add_detector_flags(parser)
    parser.exit_on_error = False
    args = parser.parse_args([f"--model={model}"])
    if unknown := options.keys() - vars(args).keys():
        raise TypeError(f"load_detector() takes no option {min(unknown)!r}")
    vars(args).update(options)
    try:  # as a command line, so that a keyword is checked as its flag is
        return Detector(parser.parse_args(flags.as_words(args, ["model", *options])))
    except ArgumentError as error:
        raise UserError(str(error)) from None
