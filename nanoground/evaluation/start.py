"""Chooses who answers evaluate.py and predict.py."""

from nanoground.evaluation.predictor import Predictor
from nanoground.parser import Args, Parser


def add_server_flags(parser: Parser) -> None:
    """Adds the flags for a server's answers. `flags.add_rollout_flags` still adds them."""


def load_predictor(args: Args, longest_target: int = 0) -> Predictor:
    """Loads --model. `longest_target` is the most tokens that a right answer can have, where the answers are known."""
    from nanoground.evaluation.inference import LocalPredictor  # imports torch

    return LocalPredictor(args, longest_target)
