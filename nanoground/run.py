"""What surrounds a training loop: the data's order, the log, checkpoints, evaluation, and stopping on a signal."""

import math
import shutil
import signal
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from nanoground import checkpoints, run_folder
from nanoground.background_eval import FAILED, SKIPPED
from nanoground.curves import plot_curves
from nanoground.errors import UserError, warn
from nanoground.loader import Schedule, Steps, prefetch
from nanoground.metrics import Line, Log, Meter, memory
from nanoground.optimizer import Optimizer
from nanoground.parallel import World
from nanoground.rollout import check_gap
from nanoground.rows import Row, data_hash
from nanoground.samples import Prompt
from nanoground.settings import read_versioned
from nanoground.validation import Validation
from nanoground.watch import Watch

SHOWN = ("loss", "reward", "kl")  # in the progress bar
NAMED_DROPS = 20  # dropped rows that are named on the terminal; metrics.jsonl names them all


class Run(ExitStack):
    """with Run(...) as run:
    run.restore(optimizer)
    for step, prompts in run.steps(validation):
        ...train...
        run.report(figures)
    """

    def __init__(self, stage: str, args: Namespace, rows: Sequence[Row], batch_size: int, together: int = 1):
        super().__init__()
        self.stage, self.args, self.rows, self.folder = stage, args, rows, Path(args.output_dir)
        self.world = World()
        self.schedule = Schedule(rows, batch_size, args.seed, together)
        by_epochs = math.ceil(args.epochs * self.schedule.steps_per_epoch)
        self.total_steps = by_epochs if args.max_steps is None else args.max_steps
        self.stop_asked = False
        self.times: dict[str, float] = defaultdict(float)
        self.meter = Meter()
        self.line: Line = {}
        self.scores: dict[int, float] = {}  # by step, of --metric_for_best_model
        self.start, self.finished = self.world.on_main(self._open)
        for stop in (signal.SIGTERM, signal.SIGUSR1):
            self.callback(signal.signal, stop, signal.signal(stop, lambda *_: setattr(self, "stop_asked", True)))

    def _open(self) -> tuple[int, bool]:
        self.enter_context(run_folder.lock(self.folder))
        self.data_hash = data_hash(self.rows)
        run_folder.check_continues(self.folder, self.args, self.stage, data_hash=self.data_hash)
        for leftover in self.folder.glob(f"{checkpoints.PARTIAL}*"):
            shutil.rmtree(leftover)
        start = checkpoints.newest_whole(self.folder)
        final = self.folder / "final"
        ended = (
            read_versioned(final / checkpoints.STATE)["step"]
            if final.exists() and not checkpoints.damage(final)
            else -1
        )
        if max(start, ended) > self.total_steps:
            raise UserError(f"{self.folder} is at step {max(start, ended)}, past the {self.total_steps} asked for")
        if start < ended < self.total_steps:
            raise UserError(f"{self.folder} ended at step {ended} with no checkpoint; start a new run from {final}")
        if ended == self.total_steps:
            print(f"{self.folder} is already finished")
        return start, ended == self.total_steps

    def restore(self, optimizer: Optimizer) -> None:
        """Take charge of the optimizer and its policy; with --resume, bring both to the newest checkpoint."""
        self.optimizer, self.policy = optimizer, optimizer.policy
        model_hash = self.policy.fingerprint
        self.world.on_main(
            lambda: run_folder.check_continues(self.folder, self.args, self.stage, model_hash=model_hash)
        )
        if self.start:
            checkpoints.restore(self.folder / f"checkpoint-{self.start}", optimizer)
            self.world.say(f"resuming from checkpoint-{self.start}")

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        if self.world.device.type == "cuda":
            torch.cuda.synchronize()
        self.times[f"time/{phase}"] += time.perf_counter() - began

    def report(self, figures: Line) -> None:
        """Figures for this step's line, beside those of `self.meter`."""
        self.line |= figures

    def steps(self, validation: Validation) -> Iterator[tuple[int, list[Prompt]]]:
        """Each step's number and this process's prompts. Between steps it logs, saves and evaluates."""
        args, world = self.args, self.world
        self.validation, self.watch, self.dropped = self.enter_context(validation), Watch(), 0
        world.on_main(self._begin_log)
        numbers = range(self.start + 1, self.total_steps + 1)
        batches = self.enter_context(
            closing(prefetch(Steps(self.rows, self.schedule, self.policy), numbers, self.policy))
        )
        world.on_main(lambda: validation.resume(self.start))
        self._evaluate(self.start, only_if_unscored=True)
        bar = tqdm(
            initial=self.start, total=self.total_steps, desc=self.stage, disable=not world.is_main, mininterval=1
        )
        self.enter_context(bar)

        for step in numbers:
            self.times.clear()
            self.meter, self.line = Meter(), {}
            with self.timed("step"):
                with self.timed("data"):
                    prompts, dropped = next(batches)
                yield step, prompts
            line = self._end_step(step, dropped)
            bar.set_postfix({name: f"{line[name]:.3f}" for name in SHOWN if line.get(name) is not None}, refresh=False)
            bar.update()
            stopping = any(world.gather([self.stop_asked])) and step < self.total_steps
            if saving := stopping or (args.save_steps and (step % args.save_steps == 0 or step == self.total_steps)):
                checkpoints.save(self.folder, step, self.optimizer)
            if not stopping:
                self._evaluate(step)
            if not saving and args.save_steps and args.eval_data and world.on_main(partial(self._is_best, step)):
                checkpoints.save(self.folder, step, self.optimizer)
                saving = True
            if saving:
                self._prune(step)
            if stopping:
                world.on_main(self._plot)
                world.say(f"\nstopped by a signal at step {step} and saved; continue with --resume")
                return
        bar.close()
        if not self._drain():
            if not args.save_steps and self.total_steps:
                checkpoints.save(self.folder, self.total_steps, self.optimizer)
            world.say("stopped by a signal with evaluations still out; --resume collects them and writes final/")
            return
        self._prune(self.total_steps)
        checkpoints.save_final(self.folder, self.total_steps, self.policy)
        world.on_main(self._plot)
        world.say(f"saved {self.folder / 'final'}" + (f"; {self.dropped} rows were dropped" if self.dropped else ""))

    def _begin_log(self) -> None:
        facts: Line = {"stage": self.stage, "data_hash": self.data_hash, "model_hash": self.policy.fingerprint}
        facts |= {"rows": len(self.rows), "total_steps": self.total_steps, "processes": self.world.size}
        run_id = run_folder.write_record(self.folder, self.args, self.start, **facts)
        self.log = Log(self.folder / run_folder.METRICS, self.args, run_id, self.start)
        self.push(lambda kind, *_: self.log.close(failed=kind is not None))
        for line in self.log.lines():
            self.dropped += line.get("dropped_rows", 0)
            self._remember_score(line["step"], line)

    def _end_step(self, step: int, dropped: list[str]) -> Line:
        line = {
            "step": step,
            **self.meter.result(self.world),
            **self.line,
            "learning_rate": self.optimizer.learning_rate,
        }
        dropped = self.world.gather(dropped)
        line |= {"dropped_rows": len(dropped), **self.times, **memory(self.world.device)}
        if dropped:
            line["dropped"] = dropped
        max_gap = self.args.max_logprob_gap
        if step == self.start + 1:
            check_gap(line.get("rollout/logprob_gap") or 0, max_gap)

        def write() -> None:
            self.log.append(line)
            named = [f"dropped {reason}" for reason in dropped[: max(0, NAMED_DROPS - self.dropped)]]
            for message in named + self.watch.check(line, max_gap):
                with tqdm.external_write_mode():
                    warn(message)
            self.dropped += len(dropped)

        self.world.on_main(write)
        return line

    def _evaluate(self, step: int, only_if_unscored: bool = False) -> None:
        args = self.args
        due = step % args.eval_steps == 0 or step == self.total_steps if step else args.eval_on_start
        if only_if_unscored:  # a stop may have come between a checkpoint and its scores
            due = due and self.world.on_main(lambda: step not in self.scores)
        if args.eval_data:
            if due:
                self.validation.submit(step, last=step == self.total_steps)
            self.world.on_main(lambda: self._record_scores(self.validation.collect()))

    def _drain(self) -> bool:
        """Wait for the evaluations that are still out. False if a signal comes first."""
        while self.world.on_main(self.validation.awaited):
            time.sleep(0.2)
            if any(self.world.gather([self.stop_asked])):
                return False
            self.world.on_main(lambda: self._record_scores(self.validation.collect()))
        return True

    def _record_scores(self, results: dict[int, Line]) -> None:
        for step, scores in results.items():
            self.log.add(step, scores)
            if self._remember_score(step, scores):
                tqdm.write(f"step {step}: {self.validation.best_key(scores)} {self.scores[step]:.3f}")
            elif not (scores.get(SKIPPED) or scores.get(FAILED)):
                warn(f"--metric_for_best_model {self.args.metric_for_best_model} is none of {', '.join(scores)}")

    def _remember_score(self, step: int, line: Line) -> bool:
        if (value := line.get(self.validation.best_key(line))) is not None:
            self.scores[step] = value
        return value is not None

    def _is_best(self, step: int) -> bool:
        return step == max(filter(None, self.scores), key=self.scores.__getitem__, default=None)  # step 0 is --model

    def _prune(self, step: int) -> None:
        limit = self.args.save_total_limit
        self.world.on_main(lambda: checkpoints.prune(self.folder, step, limit, self.scores, self.validation.awaited()))

    def _plot(self) -> None:
        if self.log.path.stat().st_size:
            plot_curves(self.log.path, self.folder / "curves.png")
