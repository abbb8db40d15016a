"""A run: its inputs and its output folder. It holds no loop, and saves or evaluates when the script says so."""

import math
import os
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from accelerate import Accelerator
from torch.optim import Optimizer

from nanoground.data.chats import REASONING, text_of
from nanoground.data.rows import Row, as_written, batched, data_hash, read_rows
from nanoground.errors import UserError, warn
from nanoground.files import checked_write, locked
from nanoground.flags import Args, check_flags
from nanoground.model.distributed import World
from nanoground.model.memory import naming_out_of_memory, plan_memory
from nanoground.model.prompts import PromptEncoder
from nanoground.model.saving import save_model
from nanoground.model.trainable import TrainablePolicy
from nanoground.rewards.weighted import Rewards
from nanoground.rollout.engine import Engine
from nanoground.training import run_folder
from nanoground.training.checkpoints import prune, publishing, restore_checkpoint, save_checkpoint
from nanoground.training.loader import DataOrder, Loader
from nanoground.training.log import TrainLog
from nanoground.training.metrics import Meter
from nanoground.training.model_card import write_card
from nanoground.training.optimization import NonFiniteGuard
from nanoground.training.validation import Validation


class Run(ExitStack):
    """`with Run(...) as run`, then `restore`, then `begin`. Every process makes every call."""

    def __init__(self, stage: str, script: str, args: Args, default_rewards: Sequence[str] = ()):
        """Check the flags, the folder and the data, so that a mistake does not wait for the model."""
        super().__init__()
        check_flags(args)
        self.args, self.path = args, Path(args.output_dir)
        run_folder.check_free(self.path, args.resume)
        self.rewards = Rewards(args, default_rewards)
        self.rows, *eval_rows = (read_rows(path, not args.skip_image_check) for path in (args.data, *args.eval_data))
        self.eval_sets: dict[str, Sequence[Row]] = dict(zip((Path(path).stem for path in args.eval_data), eval_rows))
        if len(self.eval_sets) < len(eval_rows):
            raise UserError("two --eval_data files have the same name, so their scores could not be told apart")
        self.sampled = [*[self.rows] * (stage == "grpo"), *eval_rows]  # the rows that the model will answer
        for rows in self.sampled:
            self.rewards.check(rows)

        batch, together = (args.prompts_per_step, 1) if stage == "grpo" else (args.batch_size, args.questions_per_photo)
        self.order = DataOrder(self.rows, batch, args.seed, together)
        by_epochs = math.ceil(args.epochs * self.order.steps_per_epoch)
        self.total_steps: int = by_epochs if args.max_steps is None else args.max_steps
        self.facts: dict[str, Any] = {"stage": stage, "script": run_folder.describe_script(script)}  # for run.json
        self.world = World(args.fsdp_offload)

    def __enter__(self) -> Self:
        """Lock the folder. `start` is the step to resume after, and `finished` says that nothing is left to do."""
        try:
            self.start, self.finished = self.world.on_main(self._open)
        except BaseException:
            self.close()
            raise
        self.stop_requested = self.enter_context(StopSignal(self.world)).requested
        return self

    def _open(self) -> tuple[int, bool]:
        self.enter_context(locked(self.path / run_folder.LOCK, wait=False))
        self.facts |= {"data_hash": data_hash(self.rows), "rows": len(self.rows), "total_steps": self.total_steps}
        run_folder.check_continues(self.args, self.facts)
        return run_folder.find_start(self.path, self.total_steps)

    def restore(self, policy: TrainablePolicy, optimizer: Optimizer, accelerator: Accelerator) -> Optimizer:
        """With --resume, bring both to the newest checkpoint. Returns the optimizer as accelerate wraps it."""
        self.facts |= {"model_hash": policy.fingerprint, "processes": self.world.size}
        self.world.on_main(lambda: run_folder.check_continues(self.args, self.facts))
        self.enter_context(naming_out_of_memory(policy))
        self.guard = NonFiniteGuard(accelerator, self.args.max_skipped_steps, self.world)
        self.policy, self.optimizer = policy, accelerator.prepare_optimizer(optimizer)
        if self.start:
            self.guard.load_state_dict(restore_checkpoint(self.path / f"checkpoint-{self.start}", policy, optimizer))
        self.saved_step, self.saved_at = self.start, time.monotonic()
        return self.optimizer

    def begin(self, engine: Engine | None = None) -> Loader:
        """Plan the memory, open the log, and make the evaluation that is due before the first step."""
        args, start, policy, rewards = self.args, self.start, self.policy, self.rewards
        rewards.progress.start(self.total_steps, self.order.steps_per_epoch)
        rewards.progress.step = start
        self.validation = Validation(policy, self.eval_sets, rewards, engine)
        self.queue = self.validation.queue
        self.callback(self.queue.close)
        held = self.validation.held_bytes + (engine.held_bytes + rewards.load_models() if engine else 0)
        plan_memory(policy, self.rows, args.num_generations * args.max_completion_length if engine else 0, held)
        for rows in self.sampled if self.world.is_main else ():
            warn_of_long_targets(policy.encoder, rows, args.max_completion_length)
        loader = Loader(self.rows, self.order, policy, self.steps, rewards if engine else None)
        self.callback(loader.ahead.close)

        self.world.on_main(self._open_log)
        self._collect_scores()
        due = args.eval_on_start if start == 0 else (start % args.eval_steps == 0 or start == self.total_steps)
        if args.eval_data and due and start not in self.scores:  # a stop can come between a checkpoint and its scores
            self.evaluate(start)
        return loader

    def _open_log(self) -> None:
        record = run_folder.write_record(self.args, self.facts, self.start)
        self.train_log = self.enter_context(TrainLog(self.args, record, self.start))
        self.queue.resume(self.start)

    @property
    def steps(self) -> range:
        """Those that are left, counted from 1."""
        return range(self.start + 1, self.total_steps + 1)

    def is_finite(self, grad_norm: float, step: int) -> bool:
        """It ends a run whose gradients stay otherwise."""
        return self.guard.admits(grad_norm, step)

    def log(self, step: int, meter: Meter, **values: float) -> None:
        line = {"step": step, **meter.result(self.world), **values}
        self.rewards.progress.step = step
        self.world.on_main(lambda: self.train_log.write(line))
        if self.args.eval_data:
            self._collect_scores()

    def _collect_scores(self) -> None:
        self.scores: dict[int, float] = self.world.on_main(lambda: self.train_log.add_scores(self.queue.collect()))

    def evaluate(self, step: int) -> None:
        """Score --eval_data, here or in the background."""
        self.validation.submit(step, last=step == self.total_steps)
        self._collect_scores()
        self._prune(step)

    @property
    def best_step(self) -> int | None:
        return max(filter(None, self.scores), key=self.scores.__getitem__, default=None)  # step 0 is --model itself

    def minutes_since_save(self) -> float:
        """By the main process's clock, so that all agree."""
        return self.world.on_main(lambda: (time.monotonic() - self.saved_at) / 60)

    def save(self, step: int) -> None:
        if step != self.saved_step:
            state = {"step": step, **self.guard.state_dict()}
            save_checkpoint(self.path / f"checkpoint-{step}", self.policy, self.optimizer, state)
            self.saved_step, self.saved_at = step, time.monotonic()
        self._prune(step)

    def _prune(self, step: int) -> None:
        limit = self.args.save_total_limit
        self.world.on_main(lambda: prune(self.path, step, limit, self.scores, self.queue.pending()))

    def stop(self, step: int) -> None:
        self.save(step)
        self._say(f"stopped by a signal at step {step} and saved; continue with --resume")

    def finish(self) -> None:
        """Wait for scores from the background, and write final/: with LoRA, merged and with the adapter inside."""
        while self.world.on_main(self.queue.pending):
            time.sleep(0.2)
            if self.stop_requested():
                self.save(self.total_steps)
                return self._say("stopped by a signal with evaluations pending; --resume collects them")
            self._collect_scores()
        self._prune(self.total_steps)
        with publishing(self.path / "final", self.world, {"step": self.total_steps}) as folder:
            save_model(self.policy, folder, final=True)
            if self.policy.adapters:
                save_model(self.policy, folder / "adapter", merged=False)
            self.world.on_main(lambda: checked_write(folder, lambda: write_card(folder, self.policy)))
        self._say(f"saved {self.path / 'final'}")

    def _say(self, ending: str) -> None:
        self.world.on_main(lambda: self.train_log.finish(ending))


def warn_of_long_targets(encoder: PromptEncoder, rows: Sequence[Row], limit: int) -> None:
    """A model that may not write a row's whole answer cannot get it right."""
    count, longest, where = 0, 0, ""
    for batch in batched(as_written(rows), 1024):
        # Boxes in pixels depend on the image's size, which is not read here; any of three digits is as good.
        answers = [encoder.boxes.to_model(row.messages[-1:], [(999, 999)] * max(1, len(row.images))) for row in batch]
        texts = [answer.get(REASONING, "") + text_of(answer) for (answer,) in answers]
        encoded = encoder.tokenizer(texts, add_special_tokens=False)["input_ids"]
        for row, ids in zip(batch, encoded):
            count += len(ids) + 1 > limit  # the end of turn counts
            longest, where = max((longest, where), (len(ids) + 1, row.where))
    if count:
        warn(
            f"{count:,} of {len(rows):,} answers are longer than --max_completion_length {limit}, so the model cannot "
            f"write them. {longest} would fit all; the longest is in {where}"
        )


class StopSignal(ExitStack):
    """Until it is closed, SIGTERM and SIGUSR1 only set a flag. The loop decides when to look at it.

    So does the first Ctrl-C, once the loop has looked, since there is then a step to save. Closing raises it again, so
    that the exit status is 130. A second Ctrl-C ends the process at once.
    """

    def __init__(self, world: World):
        super().__init__()
        self.world = world
        self.received = self.interrupted = self.has_progress = False
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            self.callback(signal.signal, number, signal.signal(number, self._receive))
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
        """Whether any process has had a signal. Every process must ask."""
        self.has_progress = True
        received, interrupted = zip(*self.world.gather([(self.received, self.interrupted)]))
        if any(interrupted):
            self.interrupted = True
        return any(received)

    def _raise_interrupt(self, error: type[BaseException] | None, *_: object) -> None:
        if self.interrupted and not error:
            raise KeyboardInterrupt
