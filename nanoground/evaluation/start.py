"""Chooses who answers evaluate.py and predict.py: a model's weights on this machine, or a server."""

from nanoground import flags
from nanoground.evaluation.predictor import Predictor
from nanoground.evaluation.server import ServerPredictor
from nanoground.parser import Args, Parser


def add_server_flags(parser: Parser) -> None:
    """Adds the flags by which a server answers in place of local weights."""
    add, more = parser.group("a server's answers")
    add("--server_url", help="an OpenAI-compatible server to ask; its key: $SERVER_API_KEY. Needs no --model")
    more("--server_model", default="", help="the model's name there, if the server needs one")
    more("--server_timeout", type=flags.POSITIVE, default=600, help="seconds to wait for an answer")
    parser.refuse(lambda a: a.server_model and not a.server_url, "--server_model needs --server_url")
    parser.refuse(lambda a: a.server_url and a.rollout != "auto", "--server_url takes no --rollout")
    needs_model = "each of --native_prompt, --image_splitting and --min_image_tokens needs --model"
    parser.refuse(lambda a: a.server_url and not a.model and _has_model_specific_flag(a), needs_model)


def _has_model_specific_flag(args: Args) -> bool:
    """Returns whether a flag is given that only a known model's own prompt or image processor can follow."""
    return bool(args.native_prompt or args.image_splitting or args.min_image_tokens)


def load_predictor(args: Args, longest_target: int = 0) -> Predictor:
    """Returns the model at --server_url if there is one, and otherwise loads --model.

    `longest_target` is the most tokens that a right answer can have, where the answers are known.
    """
    if args.server_url:
        return ServerPredictor(args, longest_target)
    from nanoground.evaluation.inference import LocalPredictor  # imports torch

    return LocalPredictor(args, longest_target)
