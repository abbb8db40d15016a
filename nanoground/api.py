"""predict.py for Python programs: `from nanoground import load_detector`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from nanoground import flags

if TYPE_CHECKING:
    from nanoground.evaluation.detector import Detector


def load_detector(model: str | Path, **options: Any) -> "Detector":
    """`options` are predict.py's flags for the model, the engine and the reading, as in `max_completion_length=512`."""
    from nanoground.evaluation.answers import AnswerReader
    from nanoground.evaluation.detector import Detector, add_reading_flags
    from nanoground.rewards.text import Tags

    parser = flags.Parser(None)
    for add in (add_reading_flags, flags.add_model_flags, flags.add_rollout_flags):
        add(parser)
    parser.set_defaults(model=str(model), seed=0, output_dir="")
    args = parser.parse_args([])
    if unknown := options.keys() - vars(args).keys():
        raise TypeError(f"load_detector() takes no option {min(unknown)!r}")
    vars(args).update(options)
    flags.check_flags(args)
    return Detector(args, AnswerReader(Tags(args.think_tag, args.answer_tag), args.lenient))
