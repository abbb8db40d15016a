"""All that can be checked before torch is imported, so that a mistake costs seconds and not a model's loading."""

from argparse import Namespace
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from nanoground.errors import UserError
from nanoground.flags import check_flags
from nanoground.rows import Row, read_rows
from nanoground.run_folder import check_free


def preflight(args: Namespace) -> tuple[Sequence[Row], dict[str, Sequence[Row]]]:
    """Check the flags, the output folder and the data. Returns the training rows, and the evaluation rows by stem."""
    check_flags(args)
    if args.rollout == "vllm" and not find_spec("vllm"):
        raise UserError("--rollout vllm: vLLM is not installed. Use --rollout transformers")
    check_free(Path(args.output_dir), args.resume)
    stems = [Path(path).stem for path in args.eval_data]
    if len(set(stems)) < len(stems):
        raise UserError("two --eval_data files have the same name, so their scores could not be told apart")
    rows, *eval_rows = (read_rows(path, not args.skip_image_check) for path in (args.data, *args.eval_data))
    return rows, dict(zip(stems, eval_rows))
