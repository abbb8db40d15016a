"""A run's plan: the batch size, the number of steps, and how often to evaluate and to save."""

import math
from dataclasses import dataclass

from nanoground.parser import Args
from nanoground.rewards.trl_arguments import Progress

MIN_BATCH_SIZE = 8  # an unset batch size is not halved below this
MAX_EPOCHS = 30  # an unset --epochs is not raised above this
EVALUATIONS = 10  # in a short run
MIN_EVAL_STEPS = 20
SAVE_MINUTES = 15


@dataclass(frozen=True)
class Plan:
    """The sizes of a run. Each is its flag's value or, where that flag is unset, follows from the number of rows."""

    batch_flag: str  # "batch_size" in sft.py, and "prompts_per_step" in grpo.py
    batch_size: int  # rows a step, over all processes
    epochs: float
    steps_per_epoch: int
    total_steps: int
    eval_steps: int
    save_minutes: float

    @property
    def flags(self) -> dict[str, float]:
        """The flags that give these sizes. run.json stores them, so that a resumed run keeps its plan."""
        return {self.batch_flag: self.batch_size, "epochs": self.epochs, "eval_steps": self.eval_steps}

    def progress(self, steps_done: int) -> Progress:
        """Returns how far the run is after so many steps, for rewards that ask for TRL's `trainer_state`."""
        return Progress(steps_done, self.total_steps, self.steps_per_epoch)

    def __str__(self) -> str:
        batch = f"--{self.batch_flag} {self.batch_size}"
        return f"{self.total_steps:,} steps with {batch}; an epoch is {self.steps_per_epoch:,} steps"


def make_plan(
    args: Args, row_count: int, batch_flag: str, max_batch_size: int, min_epochs: int, max_eval_steps: int
) -> Plan:
    """Works out the sizes that the flags leave unset, and keeps those that they give.

    With many rows, the unset sizes are `max_batch_size`, `min_epochs` and `max_eval_steps`. If the rows give fewer
    steps than --min_steps, the batch is halved, down to MIN_BATCH_SIZE, and then epochs are added, up to MAX_EPOCHS.
    Unless --min_steps is 0, a short run is also evaluated more often: about EVALUATIONS times.
    """
    batch_size = vars(args)[batch_flag]
    if batch_size is None:
        batch_size = max_batch_size
        while batch_size > MIN_BATCH_SIZE and row_count < batch_size * args.min_steps:
            batch_size = max(MIN_BATCH_SIZE, batch_size // 2)
    steps_per_epoch = math.ceil(row_count / batch_size)

    epochs = args.epochs or min_epochs
    if args.epochs is None and args.max_steps is None:
        epochs_needed = math.ceil(args.min_steps / steps_per_epoch)
        epochs = max(min_epochs, min(epochs_needed, MAX_EPOCHS))
    total_steps = math.ceil(epochs * steps_per_epoch) if args.max_steps is None else args.max_steps

    eval_steps = args.eval_steps or max_eval_steps
    if args.eval_steps is None and args.min_steps:
        eval_steps = min(max_eval_steps, max(MIN_EVAL_STEPS, math.ceil(total_steps / EVALUATIONS)))

    save_minutes = args.save_minutes
    if save_minutes is None:
        save_minutes = SAVE_MINUTES if args.save_steps else 0
    return Plan(batch_flag, batch_size, epochs, steps_per_epoch, total_steps, eval_steps, save_minutes)
