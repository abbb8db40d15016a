"""The rows that a run trains on, and those that it is evaluated on."""

from pathlib import Path
from typing import NamedTuple

from nanoground.data.rows import Rows, read_rows
from nanoground.errors import UserError
from nanoground.parser import Args


class RunData(NamedTuple):
    rows: Rows  # of --data
    eval_files: list[Rows]  # of each --eval_data file


def read_run_data(args: Args) -> RunData:
    """Reads and checks --data and --eval_data, so that a mistake in them does not wait for the model to load."""
    names = {Path(path).stem for path in args.eval_data}
    if len(names) < len(args.eval_data):
        raise UserError("two --eval_data files have the same name, so their scores could not be told apart")
    check_images = not args.skip_image_check
    rows = read_rows(args.data, check_images)
    eval_files = [read_rows(path, check_images) for path in args.eval_data]
    return RunData(rows, eval_files)
