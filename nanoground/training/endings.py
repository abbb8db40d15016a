"""How a run ends: stopped by a signal, with a checkpoint; or finished, with final/ and best/."""

import os
import signal
import time
from contextlib import ExitStack

from nanoground.model.distributed import World
from nanoground.training.checkpointing import Checkpoints
from nanoground.training.log import TrainLog


class StopSignal(ExitStack):
    """Catches SIGTERM, SIGUSR1 and Ctrl-C until it is closed, so that the loop can save before the process ends.

    Ctrl-C acts at once before the first call of `requested`, when there is nothing to save. So does a second Ctrl-C.
    If a Ctrl-C was caught, closing raises KeyboardInterrupt, which makes the exit status 130.
    """

    def __init__(self, world: World):
        super().__init__()
        self.world = world
        self.received = False  # any of the three signals
        self.interrupted = False  # Ctrl-C
        self.has_progress = False
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            previous_handler = signal.signal(number, self._receive)
            self.callback(signal.signal, number, previous_handler)
        self.push(self._raise_interrupt)

    def _receive(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)
            if not self.has_progress:
                raise KeyboardInterrupt
            self.interrupted = True
            if self.world.is_main:  # `print` is not safe in a handler
                os.write(2, b"\nsaving after this step; Ctrl-C again exits at once\n")
        self.received = True

    def requested(self) -> bool:
        """Whether any process has received a signal. Every process must ask."""
        self.has_progress = True
        received, interrupted = zip(*self.world.gather([(self.received, self.interrupted)]))
        if any(interrupted):
            self.interrupted = True
        return any(received)

    def _raise_interrupt(self, error: type[BaseException] | None, *_: object) -> None:
        if self.interrupted and not error:
            raise KeyboardInterrupt


def stop_run(step: int, checkpoints: Checkpoints, log: TrainLog) -> None:
    """Saves a checkpoint from which --resume can continue, and says so."""
    checkpoints.save(step)
    log.finish(f"stopped by a signal at step {step} and saved; continue with --resume")


def finish_run(checkpoints: Checkpoints, log: TrainLog, stop_signal: StopSignal) -> None:
    """Waits for the scores that are still pending, writes final/ and best/, and says where they are.

    If a stop signal comes during the wait, this saves a checkpoint instead.
    """
    validation = checkpoints.validation
    while validation.pending():
        time.sleep(0.2)
        if stop_signal.requested():
            checkpoints.save(checkpoints.plan.total_steps)
            return log.finish("stopped by a signal with evaluations pending; --resume collects them")
        log.add_scores(validation.collect())

    best_step = checkpoints.write_models()
    message = f"saved {checkpoints.path / 'final'}"
    if best_step is not None:
        which = f"step {best_step}" if best_step else "the start, which no later step beat"
        message += f"; the best model is {checkpoints.path / 'best'}: {which}, with {validation.scores[best_step]:.3f}"
    elif checkpoints.args.eval_data:
        message += "; no step has a score, so there is no best/"
    log.finish(message)
