"""The queue of evaluations that run beside training, on staged copies of the weights. It leaves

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
from pathlib import Path

from nanoground.errors import warn
from nanoground.evaluation.scores import DETECTION_METRICS
from nanoground.parser import Args
from nanoground.training.eval_jobs import SCORES, WEIGHTS, Runner, cancel_job
from nanoground.training.metrics import Line

# The line of each step that was due for evaluation says what became of it.
SCORED = {"eval/skipped": 0, "eval/failed": 0}
SKIPPED = {"eval/skipped": 1, "eval/failed": 0}
FAILED = {"eval/skipped": 0, "eval/failed": 1}
WHOLE = "whole"  # a file that the trainer writes once the weights are staged. It holds the run's `eval_hash`
# The numbers in scores.json that are not logged. A detector's metrics need questions that a trainer does not ask.
NOT_METRICS = ("photos", "missing", "format_version", *DETECTION_METRICS)


class EvalQueue:
    """Starts background evaluations one after the other, and gathers their scores. Only the main process uses it.

    The queue has no thread: it advances when it is called, and never waits. With no runner, it only deals with what
    an earlier attempt at the run has left.
    """

    def __init__(
        self, args: Args, runner: Runner | None, eval_hash: str = "", file_hashes: dict[str, str] | None = None
    ):
        """Makes an empty queue.

        `eval_hash` identifies the rows and flags that this attempt scores with. `file_hashes` holds the data hash of
        each --eval_data file, by name.
        """
        self.args = args
        self.runner = runner
        self.eval_hash = eval_hash
        self.file_hashes = file_hashes or {}
        self.root = Path(args.output_dir).resolve() / "eval"
        self.waiting: deque[Path] = deque()  # staged folders
        self.current: Path | None = None  # the one that is being evaluated
        self.finished: list[Path] = []  # an earlier attempt's, whose scores stay on the disk until they are collected
        self.lost_steps: set[int] = set()  # of an earlier attempt's evaluations that cannot be finished
        self.deadline = 0.0  # of the current one
        self.failures_in_a_row = 0
        self.required_steps: set[int] = set()  # those that are never skipped
        self.results: dict[int, Line] = {}  # by step, until they are collected

    def resume(self, start: int) -> None:
        """Takes over an earlier attempt's evaluations, and cancels their SLURM jobs.

        Steps after `start` will be trained anew, so their evaluations are deleted. With a `start` of 0, all are.
        """
        for report in self.root.glob("step-*/"):
            step = report.name.removeprefix("step-")
            if step.isdecimal() and (start == 0 or int(step) > start):
                shutil.rmtree(report, ignore_errors=True)
        for folder in sorted(self.root.glob("staged/[0-9]*-*"), key=_step_of):
            cancel_job(folder)
            if start > 0 and _step_of(folder) <= start and (folder / WHOLE).exists():
                self._take_over(folder)
            else:
                _discard(folder)

    def _take_over(self, folder: Path) -> None:
        """Keeps a staged evaluation for `collect`, if it has scores and its `eval_hash` is this attempt's.

        Otherwise it is queued again. Without its weights or without a runner, its step goes into `lost_steps`.
        """
        if (folder / WHOLE).read_text() == self.eval_hash and _read_scores(folder) is not None:
            self.finished.append(folder)
        elif self.runner and (folder / WEIGHTS).exists():
            folder = folder.rename(self._new_folder(_step_of(folder)))
            shutil.rmtree(folder / SCORES, ignore_errors=True)
            (folder / WHOLE).write_text(self.eval_hash)
            self.waiting.append(folder)
        else:
            self.lost_steps.add(_step_of(folder))
            _discard(folder)

    def admit(self, step: int, required: bool) -> Path | None:
        """Returns the folder in which to stage a step's weights, or None if the step is already pending or is skipped.

        A step that is not `required` is skipped after --eval_max_failures failures in a row, and with --eval_overlap
        skip while another evaluation runs.
        """
        if required:
            self.required_steps.add(step)
        self._advance()
        if step in self.pending():
            return None
        busy = self.current and self.args.eval_overlap == "skip"
        if not required and (busy or self._is_off()):
            self.results[step] = SKIPPED
            if self.current:
                warn(f"step {step} is not evaluated: step {_step_of(self.current)} still is (see --eval_overlap)")
            return None
        return self._new_folder(step)

    def add(self, folder: Path) -> None:
        """Queues an evaluation whose weights are staged in this folder."""
        (folder / WHOLE).write_text(self.eval_hash)
        self.waiting.append(folder)
        self._advance()

    def fail(self, folder: Path, cause: str) -> None:
        """Records an evaluation as failed, deletes its weights, and warns."""
        self.results[_step_of(folder)] = FAILED
        _discard(folder)
        self.failures_in_a_row += 1
        warn(f"the evaluation of step {_step_of(folder)} failed: {cause}")
        if self.failures_in_a_row == self.args.eval_max_failures:
            warn(f"{self.failures_in_a_row} evaluations in a row failed, so evaluation is off until the last step")

    def collect(self) -> dict[int, Line]:
        """Returns, by step, the metrics of the evaluations that have ended since the last call."""
        while self.finished:
            self._take_scores(self.finished.pop())
        self._advance()
        results = self.results
        self.results = {}
        return results

    def pending(self) -> set[int]:
        """Returns the steps that are waiting, running, or ended and not yet collected."""
        steps = set(self.results) | set(map(_step_of, [*self.waiting, *self.finished]))
        if self.current:
            steps.add(_step_of(self.current))
        return steps

    def close(self) -> None:
        """Ends the runner's process. Pending evaluations stay staged, for a resumed run."""
        if self.runner:
            self.runner.close()

    def _is_off(self) -> bool:
        return self.failures_in_a_row >= self.args.eval_max_failures

    def _skip(self, folder: Path) -> None:
        self.results[_step_of(folder)] = SKIPPED
        _discard(folder)

    def _advance(self) -> None:
        """Records the current evaluation if it has ended, and starts the next one if none is running."""
        if not self.runner:
            return
        if self.current and self._has_ended(self.current, self.runner):
            self.current = None
        while self.waiting and not self.current:
            folder = self.waiting.popleft()
            if self._is_off() and _step_of(folder) not in self.required_steps:
                self._skip(folder)
                continue
            try:
                self.runner.start(folder, self._log_file(folder))
                self.current = folder
                self.deadline = time.monotonic() + self.args.eval_timeout
            except OSError as error:
                self.runner.close()
                self.fail(folder, f"it did not start ({error})")

    def _has_ended(self, folder: Path, runner: Runner) -> bool:
        """Returns whether the current evaluation is over, and if so records its scores or its failure.

        An evaluation that has passed --eval_timeout is aborted, and counts as failed.
        """
        running = runner.running()  # asked first: a job may write its scores and end between the two questions
        if self._take_scores(folder):
            runner.release()
            return True
        if running and time.monotonic() < self.deadline:
            return False
        runner.abort(folder)
        cause = f"no scores within --eval_timeout {self.args.eval_timeout:g}" if running else "it left no scores"
        self.fail(folder, f"{cause}; see {self._log_file(folder)}")
        return True

    def _take_scores(self, folder: Path) -> bool:
        """Moves an evaluation's scores into the results, and its report to step-N/. Returns False if it has no scores.

        Scores on an --eval_data file that changed during the run are recorded as a failure, and the result is True.
        """
        scores_by_file = _read_scores(folder)
        if scores_by_file is None:
            return False
        line: Line = dict(SCORED)
        for name, scores in scores_by_file.items():
            if name in self.file_hashes and scores["data_hash"] != self.file_hashes[name]:
                self.fail(folder, f"the --eval_data file {name} was changed during the run")
                return True
            for metric, value in scores.items():
                if isinstance(value, int | float) and metric not in NOT_METRICS:
                    line[f"eval/{name}/{metric}"] = value
        self.results[_step_of(folder)] = line
        self.failures_in_a_row = 0
        report = self.root / f"step-{_step_of(folder)}"
        shutil.rmtree(report, ignore_errors=True)
        (folder / SCORES).rename(report)
        _discard(folder)
        return True

    def _new_folder(self, step: int) -> Path:
        return self.root / "staged" / f"{step}-{secrets.token_hex(6)}"

    def _log_file(self, folder: Path) -> Path:
        return self.root / f"step-{_step_of(folder)}.log"


def _read_scores(folder: Path) -> dict[str, dict] | None:
    """Reads a staged evaluation's scores.json. Returns None if it is not there yet."""
    try:
        # Listing a folder makes NFS look again; it remembers for a minute that a name was not there.
        if SCORES not in os.listdir(folder) or "scores.json" not in os.listdir(folder / SCORES):
            return None
        return json.loads((folder / SCORES / "scores.json").read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None


def _step_of(staged_folder: Path) -> int:
    return int(staged_folder.name.partition("-")[0])


def _discard(folder: Path) -> None:
    """Deletes a staged folder. The WHOLE file goes first, so that a kill cannot leave it beside partial weights."""
    if (folder / WHOLE).exists():
        (folder / WHOLE).unlink()
    shutil.rmtree(folder, ignore_errors=True)
