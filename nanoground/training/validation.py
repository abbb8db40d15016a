"""Evaluation during training: in the training processes themselves, or beside them on staged weights. That leaves

    OUTPUT_DIR/eval/step-N.log      the job's output, kept whatever becomes of it
    OUTPUT_DIR/eval/step-N/         scores.json, predictions.jsonl and report.html
    OUTPUT_DIR/eval/staged/N-TOKEN  a pending evaluation, with its weights

Every try has a token of its own. A job that outlives its trainer thus cannot read a later try's weights, or write its
scores.
"""

import json
import os
import secrets
import shutil
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from nanoground.data.rows import Row, Rows
from nanoground.data.trained_photos import TrainedPhotos
from nanoground.errors import UserError, warn
from nanoground.evaluation.grading import score
from nanoground.evaluation.inference import generate_answers
from nanoground.evaluation.scores import DETECTION_METRICS
from nanoground.model.policy import Policy
from nanoground.model.saving import save_model
from nanoground.parser import Args
from nanoground.rewards.weighted import Rewards
from nanoground.rollout.engine import Engine
from nanoground.rollout.start import start_engine
from nanoground.training.eval_jobs import SCORES, WEIGHTS, Runner, Worker, cancel_job, choose_runner
from nanoground.training.metrics import Line

SKIPPED, FAILED = "eval/skipped", "eval/failed"  # 0 or 1, in the line of each step that was due
WHOLE = "whole"  # an empty file that only the trainer writes, once the weights are staged
# Of scores.json. A detector's metrics need the questions about absent classes, which a trainer does not ask.
NOT_METRICS = ("photos", "missing", "format_version", *DETECTION_METRICS)


class Validation:
    """Every process makes every call."""

    def __init__(
        self, policy: Policy, sets: dict[str, Rows], photos: TrainedPhotos, rewards: Rewards, engine: Engine | None
    ):
        args, world = policy.args, policy.world
        self.policy, self.photos, self.rewards, self.engine = policy, photos, rewards, engine
        self.sets = {stem: self._held_out(rows) for stem, rows in sets.items()}
        self.owns_engine = engine is None  # GRPO lends its own, which it keeps up to date
        self.held_bytes = 0.0  # of this process's device, for evaluation alone
        self.queue = EvalQueue(args, None)
        for stem, rows in sets.items() if world.is_main else ():
            policy.settings.warn_of_mismatch(rows, stem, args)
        if args.eval_mode != "sync":
            world.on_main(self._choose_runner)
        elif sets and self.owns_engine:  # now, so that an engine which cannot start costs no training
            self.engine = start_engine(policy, args, args.max_completion_length)
            self.engine.sleep()
            self.held_bytes = self.engine.held_bytes + rewards.load_models()

    def _held_out(self, rows: Rows) -> Sequence[Row]:
        """Those whose photos the model has not trained on, and will not. evaluate.py leaves out the same."""
        world = self.policy.world
        if self.policy.args.include_trained or not any(seen := world.on_main(lambda: self.photos.seen(rows))):
            return rows
        if all(seen):
            raise UserError(f"{rows.path}: the model trains on all its photos. --include_trained scores them anyway")
        world.print(f"{rows.path}: {sum(seen):,} of {len(rows):,} rows are left out, as their photos are trained on")
        return [row for row, trained in zip(rows, seen) if not trained]

    def _choose_runner(self) -> None:
        policy, gpus = self.policy, torch.cuda.device_count()
        rewards = [f"{one.name}:{one.weight}" for one in self.rewards.rewards]
        self.queue.runner = runner = choose_runner(policy.args, rewards, gpus)
        own = (os.environ.get("CUDA_VISIBLE_DEVICES") or "0").split(",")[0].strip()
        if gpus and isinstance(runner, Worker) and own in runner.devices.split(","):
            weights = policy.model.num_parameters() * policy.dtype.itemsize
            self.held_bytes = weights + policy.args.vllm_gpu_memory_utilization * policy.world.free_memory
        print(f"evaluation: in {runner.place}, with logs in {self.queue.root}", flush=True)

    def submit(self, step: int, last: bool) -> None:
        """Evaluate the policy as it is now. The queue's `collect` gives the scores."""
        if self.policy.args.eval_mode == "sync":
            self._evaluate_here(step)
        elif folder := self.policy.world.on_main(lambda: self.queue.admit(step, last)):
            self._stage(folder)

    def _stage(self, folder: Path) -> None:
        on_main = self.policy.world.on_main
        try:
            save_model(self.policy, folder / WEIGHTS, merged=False, dtype=self.policy.dtype)
            on_main(lambda: self.rewards.progress.save(folder / WEIGHTS))
            on_main(lambda: self.photos.save(folder / WEIGHTS))
            on_main(lambda: self.queue.add(folder))
        except (UserError, OSError) as error:  # a full disk costs an evaluation, not the run; every process gets here
            cause = f"its weights could not be staged ({error})"
            on_main(lambda: self.queue.fail(folder, cause))

    def _evaluate_here(self, step: int) -> None:
        assert self.engine
        if self.owns_engine:
            self.engine.load_weights(self.policy)
        line: Line = {}
        for stem, rows in self.sets.items():
            completions, dropped = generate_answers(
                self.engine, rows, self.policy.args.max_completion_length, self.rewards.tags
            )
            scores = self.policy.world.on_main(lambda: score(rows, completions, self.rewards))  # noqa: B023
            line |= {f"eval/{stem}/{name}": value for name, value in (scores | {"dropped": dropped}).items()}
        self.queue.results[step] = line
        if self.owns_engine:
            self.engine.sleep()


class EvalQueue:
    """The main process's line of evaluations. It moves on whenever it is asked for scores, and never waits.

    With no runner, it only settles what an earlier attempt left.
    """

    def __init__(self, args: Args, runner: Runner | None):
        self.args, self.runner = args, runner
        self.root = Path(args.output_dir).resolve() / "eval"
        self.waiting: deque[Path] = deque()
        self.current: Path | None = None
        self.deadline = 0.0
        self.failures = 0  # in a row
        self.last: int | None = None  # the run's last step, once it has come
        self.results: dict[int, dict[str, Any]] = {}

    def resume(self, start: int) -> None:
        """Take over an earlier attempt's evaluations. Steps after `start` will be trained anew, so theirs are void."""
        for report in self.root.glob("step-*/"):
            if (step := report.name.removeprefix("step-")).isdecimal() and (start == 0 or int(step) > start):
                shutil.rmtree(report, ignore_errors=True)
        for folder in sorted(self.root.glob("staged/[0-9]*-*"), key=_step):
            cancel_job(folder)
            valid = start > 0 and _step(folder) <= start and (folder / WHOLE).exists()
            if valid and self._take_scores(folder):
                continue
            if valid and self.runner and (folder / WEIGHTS).exists():
                folder = folder.rename(self._new_folder(_step(folder)))
                shutil.rmtree(folder / SCORES, ignore_errors=True)
                self.waiting.append(folder)
                continue
            if valid:
                self.results[_step(folder)] = {SKIPPED: 1, FAILED: 0}
            _discard(folder)

    def admit(self, step: int, last: bool) -> Path | None:
        """The folder to stage this step's weights in, or None if it is not to be evaluated."""
        self.last = step if last else None
        self._advance()
        if step in self.pending():
            return None
        busy = self.args.eval_overlap == "skip" and self.current
        if not last and (busy or self._off()):
            self.results[step] = {SKIPPED: 1, FAILED: 0}
            if self.current:
                warn(f"step {step} is not evaluated: step {_step(self.current)} still is (see --eval_overlap)")
            return None
        return self._new_folder(step)

    def add(self, folder: Path) -> None:
        """The weights are staged."""
        (folder / WHOLE).touch()
        self.waiting.append(folder)
        self._advance()

    def fail(self, folder: Path, cause: str) -> None:
        self.results[_step(folder)] = {SKIPPED: 0, FAILED: 1}
        _discard(folder)
        self.failures += 1
        warn(f"the evaluation of step {_step(folder)} failed: {cause}")
        if self.failures == self.args.eval_max_failures:
            warn(f"{self.failures} evaluations in a row failed, so evaluation is off until the last step")

    def collect(self) -> dict[int, dict[str, Any]]:
        self._advance()
        results, self.results = self.results, {}
        return results

    def pending(self) -> set[int]:
        """The steps of which `collect` has yet to tell."""
        return {_step(folder) for folder in (self.current, *self.waiting) if folder} | set(self.results)

    def close(self) -> None:
        """What is pending stays staged, for a resumed run."""
        if self.runner:
            self.runner.close()

    def _off(self) -> bool:
        return self.failures >= self.args.eval_max_failures

    def _advance(self) -> None:
        if not self.runner:
            return
        if self.current and self._settle(self.current, self.runner):
            self.current = None
        while self.waiting and not self.current:
            folder = self.waiting.popleft()
            if self._off() and _step(folder) != self.last:
                self.results[_step(folder)] = {SKIPPED: 1, FAILED: 0}
                _discard(folder)
                continue
            try:
                self.runner.start(folder, self._log(folder))
                self.current, self.deadline = folder, time.monotonic() + self.args.eval_timeout
            except OSError as error:
                self.runner.close()
                self.fail(folder, f"it did not start ({error})")

    def _settle(self, folder: Path, runner: Runner) -> bool:
        """Whether the evaluation is over, for better or worse."""
        running = runner.running()  # asked first: a job may write its scores and end between the two questions
        if self._take_scores(folder):
            runner.release()
            self.failures = 0
        elif running and time.monotonic() < self.deadline:
            return False
        else:
            runner.abort(folder)
            cause = f"no scores within --eval_timeout {self.args.eval_timeout:g}" if running else "it left no scores"
            self.fail(folder, f"{cause}; see {self._log(folder)}")
        return True

    def _take_scores(self, folder: Path) -> bool:
        try:
            # Listing a folder makes NFS look again; it remembers for a minute that a name was not there.
            if SCORES not in os.listdir(folder) or "scores.json" not in os.listdir(folder / SCORES):
                return False
            scores = json.loads((folder / SCORES / "scores.json").read_text(encoding="utf-8"))
        except (OSError, ValueError):
            return False
        self.results[_step(folder)] = {SKIPPED: 0, FAILED: 0} | {
            f"eval/{stem}/{name}": value
            for stem, metrics in scores.items()
            for name, value in metrics.items()
            if isinstance(value, int | float) and name not in NOT_METRICS
        }
        report = self.root / f"step-{_step(folder)}"
        shutil.rmtree(report, ignore_errors=True)
        (folder / SCORES).rename(report)
        _discard(folder)
        return True

    def _new_folder(self, step: int) -> Path:
        return self.root / "staged" / f"{step}-{secrets.token_hex(6)}"

    def _log(self, folder: Path) -> Path:
        return self.root / f"step-{_step(folder)}.log"


def _step(folder: Path) -> int:
    return int(folder.name.partition("-")[0])


def _discard(folder: Path) -> None:
    if (folder / WHOLE).exists():  # first, so that a kill cannot leave a part of the weights marked as complete
        (folder / WHOLE).unlink()
    shutil.rmtree(folder, ignore_errors=True)
