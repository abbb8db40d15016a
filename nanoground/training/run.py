"""A run: its inputs and its output folder. It holds no loop, and saves or evaluates when the script says so."""

import math
import os
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from accelerate import Accelerator
from torch.optim import Optimizer

from nanoground.data.rows import data_hashes, read_rows
from nanoground.data.trained_photos import TrainedPhotos
from nanoground.errors import UserError
from nanoground.model.distributed import World, local_shard
from nanoground.model.memory import naming_out_of_memory, plan_memory
from nanoground.model.saving import save_model
from nanoground.model.trainable import TrainablePolicy
from nanoground.parser import Args, check_flags
from nanoground.reading import sha256
from nanoground.rewards.trl_arguments import Progress
from nanoground.rewards.weighted import Rewards
from nanoground.rollout.engine import Engine
from nanoground.training import checkpoints, run_folder, sizing
from nanoground.training.loader import DataOrder, Loader
from nanoground.training.log import TrainLog
from nanoground.training.metrics import Meter
from nanoground.training.model_card import write_card
from nanoground.training.optimization import NonFiniteGuard
from nanoground.training.validation import Validation
from nanoground.writing import checked_write, locked


class Run(ExitStack):
    """`with Run(...) as run`, then `restore`, then `begin`. Every process makes every call."""

    def __init__(self, stage: str, script: str, args: Args, default_rewards: Sequence[str] = ()):
        """Check the flags, the folder and the data, so that a mistake does not wait for the model."""
        super().__init__()
        self.args, self.path = args, Path(args.output_dir)
        run_folder.check_free(self.path, args.resume)
        self.resumed = run_folder.keep_stored_flags(args)
        args.reward = args.reward or list(default_rewards) or None
        if not args.save_steps and "save_minutes" not in args.typed:
            args.save_minutes = 0
        check_flags(args)
        self.rewards = Rewards(args)
        self.rows, *eval_rows = (read_rows(path, not args.skip_image_check) for path in (args.data, *args.eval_data))
        self.eval_sets = dict(zip((Path(path).stem for path in args.eval_data), eval_rows))
        if len(self.eval_sets) < len(eval_rows):
            raise UserError("two --eval_data files have the same name, so their scores could not be told apart")
        self.sampled = [*[self.rows] * (stage == "grpo"), *eval_rows]  # the rows that the model will answer
        for rows in self.sampled:
            self.rewards.check(rows)

        batch, together = ("prompts_per_step", 1) if stage == "grpo" else ("batch_size", args.questions_per_photo)
        if not self.resumed:
            sizing.fit_schedule(args, len(self.rows), batch)
        self.order = DataOrder(self.rows, vars(args)[batch], args.seed, together)
        by_epochs = math.ceil(args.epochs * self.order.steps_per_epoch)
        self.total_steps: int = by_epochs if args.max_steps is None else args.max_steps
        self.facts: dict[str, Any] = {"stage": stage}  # for run.json
        self.facts["script"] = {"path": str(Path(script).resolve()), "sha256": sha256(Path(script))}
        self.world = World(args.fsdp_offload)
        self.world.print(
            f"{len(self.rows):,} rows: {self.total_steps:,} steps with --{batch} {self.order.batch_size}, "
            f"which is {self.total_steps / self.order.steps_per_epoch:.3g} epochs"
        )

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
        self.facts |= data_hashes(self.rows) | {"rows": len(self.rows), "total_steps": self.total_steps}
        run_folder.check_continues(self.args, self.facts)
        return run_folder.find_start(self.path, self.total_steps)

    def restore(self, policy: TrainablePolicy, optimizer: Optimizer, accelerator: Accelerator) -> Optimizer:
        """Fit the run to the model; with --resume, bring both to the newest checkpoint. Returns the optimizer."""
        if not self.resumed:
            sizing.check_target_sizes(policy, self.rows)
        fixed = self.resumed or "max_completion_length" in self.args.typed
        sizing.fit_answer_length(policy, self.rows, self.sampled, fixed)
        self.facts |= {"model_hash": policy.fingerprint, "processes": self.world.size}
        self.world.on_main(lambda: run_folder.check_continues(self.args, self.facts))
        self.enter_context(naming_out_of_memory(policy))
        self.guard = NonFiniteGuard(accelerator, self.args.max_skipped_steps, self.world)
        self.policy, self.optimizer = policy, accelerator.prepare_optimizer(optimizer)
        # The start may remain the best. Until it is beaten, whoever would write it keeps its weights in CPU memory.
        keeps = self.args.eval_data and self.args.eval_on_start and (self.world.is_main or policy.sharded)
        trained = policy.trainable_parameters().values() if keeps else ()
        self.start_weights = [(p, local_shard(p.detach()).to("cpu", copy=True)) for p in trained]
        if self.start:
            self.guard.load_state_dict(checkpoints.restore(self.path / f"checkpoint-{self.start}", policy, optimizer))
        self.saved_step, self.saved_at = self.start, time.monotonic()
        return self.optimizer

    def begin(self, engine: Engine | None = None) -> Loader:
        """Plan the memory, open the log, and make the evaluation that is due before the first step."""
        args, start, policy, rewards = self.args, self.start, self.policy, self.rewards
        rewards.progress = Progress(start, self.total_steps, self.order.steps_per_epoch)
        self.photos = TrainedPhotos()  # only the main process fills and writes it
        self.world.on_main(self._record_photos)
        self.validation = Validation(policy, self.eval_sets, self.photos, rewards, engine)
        self.queue = self.validation.queue
        self.callback(self.queue.close)
        held = self.validation.held_bytes + (engine.held_bytes + rewards.load_models() if engine else 0)
        plan_memory(policy, self.rows, args.num_generations * args.max_completion_length if engine else 0, held)
        loader = Loader(self.rows, self.order, policy, self.steps, rewards if engine else None)
        self.callback(loader.ahead.close)

        self.world.on_main(self._open_log)
        self._collect_scores()
        due = args.eval_on_start if start == 0 else (start % args.eval_steps == 0 or start == self.total_steps)
        if args.eval_data and due and start not in self.scores:  # a stop can come between a checkpoint and its scores
            self.evaluate(start)
        return loader

    def _record_photos(self) -> None:
        self.photos = TrainedPhotos.load(self.args.model)
        if self.total_steps:
            self.photos.add(self.rows)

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
        self.world.on_main(lambda: self.train_log.write(line, meter.groups, self.rewards))
        if self.args.eval_data and not self.stop_requested():  # a requeue ends our sbatch too, and its job goes on
            self._collect_scores()

    def _collect_scores(self) -> None:
        self.scores: dict[int, float] = self.world.on_main(lambda: self.train_log.add_scores(self.queue.collect()))
        if 0 in self.scores and self._ranked()[0] != 0:
            self.start_weights = []

    def evaluate(self, step: int) -> None:
        """Score --eval_data, here or in the background."""
        self.validation.submit(step, last=step == self.total_steps)
        self._collect_scores()
        self._prune(step)

    def _ranked(self) -> list[int]:
        """The scored steps whose weights are to be had, the best first. Of two that are equal, the later wins."""
        at_hand = {0, self.total_steps, *self.world.on_main(lambda: checkpoints.saved_steps(self.path))}
        return sorted(at_hand & self.scores.keys(), key=lambda step: (self.scores[step], step), reverse=True)

    def may_be_best(self, step: int) -> bool:
        """Whether best/ may need this step's weights, once training has gone on: it leads, or its score is pending."""
        leads = step in self.scores and self.scores[step] == max(self.scores.values())
        return step < self.total_steps and (leads or step in self.world.on_main(self.queue.pending))

    def minutes_since_save(self) -> float:
        """By the main process's clock, so that all agree."""
        return self.world.on_main(lambda: (time.monotonic() - self.saved_at) / 60)

    def save(self, step: int) -> None:
        if step != self.saved_step:
            with self._publishing(f"checkpoint-{step}", {"step": step, **self.guard.state_dict()}) as folder:
                checkpoints.save(folder, self.policy, self.optimizer)
            self.saved_step, self.saved_at = step, time.monotonic()
        self._prune(step)

    @contextmanager
    def _publishing(self, name: str, state: dict[str, Any]) -> Iterator[Path]:
        with checkpoints.publishing(self.path / name, self.world, state) as folder:
            yield folder
            for model in (folder, folder / "adapter"):
                self.world.on_main(lambda: self.photos.save(model) if model.is_dir() else None)  # noqa: B023

    def _prune(self, step: int) -> None:
        limit = self.args.save_total_limit if self.args.save_steps or self.args.save_minutes else 1
        best = self._ranked()[:1]
        self.world.on_main(lambda: checkpoints.prune(self.path, step, limit, {*best, *self.queue.pending()}))

    def stop(self, step: int) -> None:
        self.save(step)
        self._say(f"stopped by a signal at step {step} and saved; continue with --resume")

    def finish(self) -> None:
        """Wait for scores from the background, and write best/ and final/. A run that has final/ is finished."""
        while self.world.on_main(self.queue.pending):
            time.sleep(0.2)
            if self.stop_requested():
                self.save(self.total_steps)
                return self._say("stopped by a signal with evaluations pending; --resume collects them")
            self._collect_scores()
        self._prune(self.total_steps)
        with self._publishing("final", {"step": self.total_steps}) as final:
            self._write_model(final, "final", self.total_steps)
            if (step := self._load_best()) is None:
                self.world.on_main(lambda: checkpoints.remove(self.path / "best"))
            else:
                with self._publishing("best", {"step": step}) as best:
                    self._write_model(best, "best", step)
        ending = f"saved {self.path / 'final'}"
        if step is not None:
            which = f"step {step}" if step else "the start, which no later step beat"
            ending += f"; the best model is {self.path / 'best'}: {which}, with {self.scores[step]:.3f}"
        self._say(ending + "; no step has a score, so there is no best/" * (step is None and bool(self.eval_sets)))

    def _load_best(self) -> int | None:
        """Give the policy the weights of the best step, and return that."""
        for step in self._ranked():
            folder = self.path / f"checkpoint-{step}"
            if step == self.total_steps:
                return step
            if step == 0 and any(self.world.gather([bool(self.start_weights)])):
                for parameter, weight in self.start_weights:
                    local_shard(parameter.detach()).copy_(weight)
                return step
            if step and not self.world.on_main(lambda: checkpoints.find_damage(folder)):  # noqa: B023
                checkpoints.restore(folder, self.policy, self.optimizer)
                return step
        return None

    def _write_model(self, folder: Path, name: str, step: int) -> None:
        """For stock transformers and vLLM. With LoRA it is merged, and has the adapter inside."""
        save_model(self.policy, folder, final=True)
        if self.policy.adapters:
            save_model(self.policy, folder / "adapter", merged=False)
        self.world.on_main(lambda: checked_write(folder, lambda: write_card(folder, self.policy, name, step)))

    def _say(self, ending: str) -> None:
        self.world.on_main(lambda: self.train_log.finish(ending))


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
