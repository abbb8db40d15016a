"""What a run tells its user: a line of metrics a step, a progress bar, held-out scores and warnings."""

import sys
import time
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from tqdm import tqdm

from nanoground.errors import UserError, require, warn
from nanoground.model.samples import Sample
from nanoground.redact import without_secrets
from nanoground.rewards.weighted import Rewards
from nanoground.training.curves import deciding_key, plot_curves
from nanoground.training.health import DeadRun, HealthMonitor
from nanoground.training.metrics import EVAL_HASH, METRICS, Line, Meter, append_metrics, read_metrics, write_metrics
from nanoground.training.resume import Record
from nanoground.training.rollouts import RolloutsPage, describe, wandb_images
from nanoground.training.run_folder import RunFolder

IN_THE_BAR = ("loss", "reward", "kl")
SECONDS_BETWEEN_LINES = 60  # of progress, where there is no bar
NAMED_DROPS = 20  # dropped rows that are named on the terminal; metrics.jsonl names them all


class TrainLog(ExitStack):
    """A run's log. Every process makes every call, and the main one writes."""

    def __init__(self, folder: RunFolder, record: Record, rewards: Rewards):
        """Opens the log on the main process. `record` is the content of run.json."""
        super().__init__()
        self.world = folder.world
        self.writer: _Writer = self.world.on_main_only(lambda: self.enter_context(_Writer(folder, record, rewards)))

    def write(self, step: int, meter: Meter, **values: float) -> None:
        """Logs a step's metrics, joined over all processes, together with `values`. Raises if the run cannot learn."""
        line = {"step": step, **meter.result(self.world), **values}
        self.world.on_main(lambda: self.writer.write(line, meter.groups))

    def add_scores(self, results: dict[int, Line]) -> None:
        """Adds each evaluation's metrics to the line of the step whose weights gave them."""
        if results:
            self.world.on_main(lambda: self.writer.add_scores(results))

    def finish(self, message: str) -> None:
        """Draws curves.png, and prints the message, which says how the run ended."""
        self.world.on_main(lambda: self.writer.finish(message))


class _Writer(ExitStack):
    """Writes metrics.jsonl, rollouts.html, their copy in wandb, and the terminal's output, on the main process."""

    def __init__(self, folder: RunFolder, record: Record, rewards: Rewards):
        """Opens the outputs, and drops what an earlier attempt logged after the checkpoint that this one resumes."""
        super().__init__()
        start = folder.start
        self.args = folder.args
        self.rewards = rewards
        self.path = folder.path / METRICS
        self.health = HealthMonitor()
        self.dead_run = DeadRun(record["rows"], record["total_steps"])
        kept_lines = [line for line in read_metrics(self.path) if start > 0 and line["step"] <= start]
        write_metrics(self.path, kept_lines)
        for line in kept_lines:
            self.dead_run.add(line)
        self.page = RolloutsPage(folder.path / "rollouts.html", start)
        self.wandb = self._start_wandb(record) if self.args.wandb_project else None
        self.bar = tqdm(desc=record["stage"], initial=start, total=record["total_steps"], mininterval=1, disable=None)
        self.enter_context(self.bar)
        self.stage = record["stage"]
        self.total_steps = record["total_steps"]
        self.progress_shown_at = time.monotonic()

    def _start_wandb(self, record: Record) -> Any:
        """Starts or continues the run in Weights & Biases, and returns the wandb module."""
        wandb = require("wandb", "--wandb_project")
        sys.argv = without_secrets(sys.argv)  # wandb stores it
        project = self.args.wandb_project
        try:
            run = wandb.init(
                project=project, id=record["id"], resume="allow", dir=self.path.parent, config=record["flags"]
            )
        except wandb.Error as error:
            raise UserError(f"wandb: {error}. Log in, or set WANDB_MODE=offline") from None
        self.push(lambda error, *_: run.finish(exit_code=int(error is not None)))
        # wandb drops what is logged at an earlier step than its last, as late scores and repeated steps would be.
        run.define_metric("*", step_metric="step")
        return wandb

    def _send_to_wandb(self, line: Line) -> None:
        if not self.wandb:
            return
        values = {name: value for name, value in line.items() if isinstance(value, int | float)}
        if completions := line.get("completions"):
            columns = list(completions[0])
            values["completions"] = self.wandb.Table(columns, [list(row.values()) for row in completions])
        self.wandb.log(values)

    def write(self, line: Line, groups: list[list[Sample]]) -> None:
        """Logs a step's line and its `groups` of rollouts, and warns of problems. Raises if the run cannot learn."""
        append_metrics(self.path, [line])
        if groups:
            described = [describe(group, self.rewards) for group in groups]
            self.page.add(line["step"], described)
            if self.wandb:
                self.wandb.log(dict(wandb_images(self.wandb, groups, described)), commit=False)  # with the line
        self._send_to_wandb(line)

        names_left = max(0, NAMED_DROPS - self.dead_run.dropped_rows)
        warnings = [f"dropped {reason}" for reason in line.get("dropped", [])[:names_left]]
        warnings += self.health.check(line, self.args.max_logprob_gap)
        for warning in warnings:
            with tqdm.external_write_mode():
                warn(warning)
        self.dead_run.add(line)
        self.dead_run.check(line)
        self._show_progress(line)

    def _show_progress(self, line: Line) -> None:
        """Moves the progress bar on. Where the output is no terminal, it prints a plain line now and then instead."""
        metrics = ", ".join(f"{name}={line[name]:.3f}" for name in IN_THE_BAR if line.get(name) is not None)
        is_due = time.monotonic() - self.progress_shown_at >= SECONDS_BETWEEN_LINES
        if not self.bar.disable:
            self.bar.set_postfix_str(metrics, refresh=False)
            self.bar.update()
        elif is_due or line["step"] in (1, self.total_steps):
            print(f"{self.stage}: step {line['step']:,} of {self.total_steps:,}, {metrics}", flush=True)
            self.progress_shown_at = time.monotonic()

    def add_scores(self, results: dict[int, Line]) -> None:
        """Rewrites metrics.jsonl with these evaluations in their steps' lines, and prints their deciding scores."""
        lines = {line["step"]: line for line in read_metrics(self.path)}
        for step, scores in results.items():
            line = lines.get(step, {"step": step})
            if EVAL_HASH in scores:  # they replace any from other rows or flags; a failed evaluation replaces none
                line = {key: value for key, value in line.items() if not key.startswith("eval/")}
            lines[step] = line | scores
        write_metrics(self.path, [lines[step] for step in sorted(lines)])

        for step, scores in results.items():
            self._send_to_wandb({"step": step, **scores})
            key = deciding_key(vars(self.args), scores)
            if scores.get(key) is not None:
                tqdm.write(f"step {step}: {key} {scores[key]:.3f}")

    def finish(self, message: str) -> None:
        """Closes the progress bar, draws curves.png, and prints the message."""
        self.bar.close()
        if not find_spec("matplotlib"):
            warn("curves.png needs matplotlib: pip install matplotlib")
        elif self.path.stat().st_size:
            plot_curves(self.path, self.path.with_name("curves.png"))
        if self.dead_run.dropped_rows:
            message += f"; {self.dead_run.dropped_rows} rows were dropped"
        print(message, flush=True)
