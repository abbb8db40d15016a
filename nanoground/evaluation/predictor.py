"""What evaluate.py and predict.py know of the model that answers them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nanoground.data.rows import Row
from nanoground.data.wording import NativePrompt
from nanoground.evaluation.answers import AnswerReader
from nanoground.evaluation.parts import Answer
from nanoground.model.settings import Settings
from nanoground.parser import Args
from nanoground.rewards.text import Tags

if TYPE_CHECKING:
    from nanoground.rollout.engine import Engine

ROOM_TO_THINK = 2048  # tokens in an answer, for a model that may think first and has no stored length
# An engine or a server is compared with the weights on this many rows, and on enough tokens to reach a box's digits.
CHECKED_ROWS = 8
CHECKED_TOKENS = 64


class Predictor:
    """A model that answers rows. `start.load_predictor` makes one from the flags."""

    def __init__(self, args: Args, settings: Settings, may_think: bool, longest_target: int):
        """Sets the limit on an answer's tokens, which is --max_completion_length if that is given.

        Otherwise it is the settings' limit, or ROOM_TO_THINK for an untuned model that `may_think`. Without tiles, that
        default is raised to `longest_target`: the most tokens that a right answer can have, or 0 if unknown.
        """
        self.args = args
        self.settings = settings
        self.reader = AnswerReader(Tags.of(args), args.lenient)
        room = ROOM_TO_THINK if may_think and not settings.tuned else settings.max_completion_length
        if not settings.tile_size:  # a tile holds only a part of the target
            room = max(room, longest_target)
        self.max_completion_length: int = args.max_completion_length or room

    @property
    def name(self) -> str:
        """Who answers, in a few words for a title."""
        return self.args.model

    @property
    def answered_by(self) -> dict[str, Any]:
        """Who has answered, for scores.json and summary.json."""
        return {"model": self.args.model, "server_url": None, "wording_of": self.args.model, "logprob_gap": None}

    def prompt_of(self, row: Row) -> str:
        """Returns a row's last question as the model reads it."""
        return self.settings.prompt_text(row)

    def stream(self, rows: Sequence[Row], upside_down: bool = False) -> Iterator[Answer]:
        """Yields each row's greedy or voted answer as soon as it is done. A row that cannot be run yields its error."""
        raise NotImplementedError

    def option_logprobs(self, rows: Sequence[Row], options: list[list[str]]) -> list[list[float]]:
        """Returns for each row the log-prob of each of its options as the whole answer, or -inf if it cannot be run."""
        raise NotImplementedError

    def adopt(self, engine: "Engine | None") -> None:
        """Takes over the engine that `close` returned for an earlier model of the same shape."""

    def close(self) -> "Engine | None":
        """Frees the model. Returns its engine if that is slow to start, so that the next model can adopt it."""
        return None


def inference_settings(args: Args, native: NativePrompt | None) -> Settings:
    """Returns the settings by which --model is asked: those of its training, as far as no flag overrides them.

    An untuned model gets its `native` prompt and box format, unless a flag chooses the prompt or the format.
    """
    settings = Settings.of(args, native=native)
    prompt_was_chosen = args.native_prompt is not None or args.box_format
    if native and not settings.tuned and not prompt_was_chosen:
        return replace(settings, native_prompt=True, box_format=native.box_format)
    return settings
