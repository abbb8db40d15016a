"""What a run tells its user: a line a step, a progress bar, held-out scores, and how it wastes its time."""

import math
import sys
from collections import deque
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nanoground.errors import UserError, require, warn
from nanoground.model.samples import Sample
from nanoground.parser import Args
from nanoground.redact import without_secrets
from nanoground.rewards.weighted import Rewards
from nanoground.training.curves import deciding_key, plot_curves
from nanoground.training.metrics import METRICS, Line, append_metrics, read_metrics, write_metrics
from nanoground.training.rollouts import RolloutsPage, describe, wandb_images

SHOWN = ("loss", "reward", "kl")  # in the progress bar
NAMED_DROPS = 20  # dropped rows that are named on the terminal; metrics.jsonl names them all


class TrainLog(ExitStack):
    """metrics.jsonl, rollouts.html, their copy in wandb, and the terminal. Only the main process has one."""

    def __init__(self, args: Args, record: dict[str, Any], start: int):
        """`record` is run.json. What was logged after `start` is dropped, since those steps are trained anew."""
        super().__init__()
        self.args, self.path = args, Path(args.output_dir) / METRICS
        self.health, self.dead_run = HealthMonitor(), DeadRun(record["rows"], record["total_steps"])
        self.scores: dict[int, float] = {}  # by step, of --metric_for_best_model
        lines = [line for line in read_metrics(self.path) if start > 0 and line["step"] <= start]
        write_metrics(self.path, lines)
        for line in lines:
            self.dead_run.add(line)
            self._remember_score(line["step"], line)
        self.page = RolloutsPage(self.path.with_name("rollouts.html"), start)
        self.wandb = self._start_wandb(record) if args.wandb_project else None
        self.bar = tqdm(desc=record["stage"], initial=start, total=record["total_steps"], mininterval=1)
        self.enter_context(self.bar)

    def _start_wandb(self, record: dict[str, Any]) -> Any:
        wandb, project, folder = require("wandb", "--wandb_project"), self.args.wandb_project, self.path.parent
        sys.argv = without_secrets(sys.argv)  # wandb stores it
        try:
            run = wandb.init(project=project, id=record["id"], resume="allow", dir=folder, config=record["flags"])
        except wandb.Error as error:
            raise UserError(f"wandb: {error}. Log in, or set WANDB_MODE=offline") from None
        self.push(lambda error, *_: run.finish(exit_code=int(error is not None)))
        # wandb drops what is logged at an earlier step than its last, as late scores and repeated steps would be.
        run.define_metric("*", step_metric="step")
        return wandb

    def _send(self, line: Line) -> None:
        if self.wandb:
            values = {name: value for name, value in line.items() if isinstance(value, (int, float))}
            if shown := line.get("completions"):
                values["completions"] = self.wandb.Table(list(shown[0]), [list(row.values()) for row in shown])
            self.wandb.log(values)

    def write(self, line: Line, groups: list[list[Sample]], rewards: Rewards) -> None:
        """It ends a run that cannot learn."""
        append_metrics(self.path, [line])
        if described := [describe(group, rewards) for group in groups]:
            self.page.add(line["step"], described)
            if self.wandb:
                self.wandb.log(dict(wandb_images(self.wandb, groups, described)), commit=False)  # with the line
        self._send(line)
        named = line.get("dropped", [])[: max(0, NAMED_DROPS - self.dead_run.dropped)]
        for message in [f"dropped {reason}" for reason in named] + self.health.check(line, self.args.max_logprob_gap):
            with tqdm.external_write_mode():
                warn(message)
        self.dead_run.add(line)
        self.dead_run.check(line)
        self.bar.set_postfix({name: f"{line[name]:.3f}" for name in SHOWN if line.get(name) is not None}, refresh=False)
        self.bar.update()

    def add_scores(self, results: dict[int, Line]) -> dict[int, float]:
        """Put held-out scores into the line of the step whose weights gave them. Returns `scores`."""
        for step, scores in results.items():
            lines = {line["step"]: line for line in read_metrics(self.path)}
            lines.setdefault(step, {"step": step}).update(scores)
            write_metrics(self.path, (lines[number] for number in sorted(lines)))
            self._send({"step": step, **scores})
            key = self._remember_score(step, scores)
            if scores.get(key) is not None:
                tqdm.write(f"step {step}: {key} {scores[key]:.3f}")
            elif not (scores.get("eval/skipped") or scores.get("eval/failed")):
                warn(f"--metric_for_best_model {key} is none of {', '.join(scores)}")
        return self.scores

    def _remember_score(self, step: int, line: Line) -> str:
        """Returns the key that decides which step is the best."""
        key = deciding_key(vars(self.args), line)
        if line.get(key) is not None:
            self.scores[step] = line[key]
        return key

    def finish(self, message: str) -> None:
        """Draw the curves, and say how the run ended."""
        self.bar.close()
        if not find_spec("matplotlib"):
            warn("curves.png needs matplotlib: pip install matplotlib")
        elif self.path.stat().st_size:
            plot_curves(self.path, self.path.with_name("curves.png"))
        print(message + (f"; {self.dead_run.dropped} rows were dropped" if self.dead_run.dropped else ""), flush=True)


class HealthMonitor:
    WINDOW = 20  # steps that the reward is averaged over
    QUIET = 100  # steps before a warning is repeated
    RUNAWAY_KL = 1.0  # nats a token

    def __init__(self) -> None:
        self.rewards: deque[float] = deque(maxlen=self.WINDOW)
        self.best = -math.inf
        self.said: dict[str, int] = {}

    def check(self, line: Line, max_gap: float) -> list[str]:
        found, gentler = {}, "lower --learning_rate or raise --beta"
        if line.get("tokens") == 0:
            found["tokens"] = (
                "no token was scored, so nothing was learned: every row was dropped, or every completion was "
                "truncated (see --max_completion_length and --no-mask_truncated_completions)"
            )
        if line.get("frac_reward_zero_std") == 1:
            found["signal"] = (
                "no learning signal: in every group all completions got the same reward, so every advantage is 0. "
                "Start from an SFT model, raise --temperature, or give partial credit"
            )
        if (line.get("kl") or 0) > self.RUNAWAY_KL:
            found["kl"] = f"runaway KL, {line['kl']:.2f} a token: {gentler}"
        if (line.get("rollout/logprob_gap") or 0) > max_gap:
            found["gap"] = f"the rollout engine's log-probs are {line['rollout/logprob_gap']:.2f} from the trainer's"
        if line.get("reward") is not None:
            self.rewards.append(line["reward"])
        if len(self.rewards) == self.WINDOW:
            recent = sum(self.rewards) / self.WINDOW
            self.best = max(self.best, recent)
            if self.best - recent > max(abs(self.best) / 2, 0.05):
                found["collapse"] = f"the reward is collapsing, from {self.best:.2f} to {recent:.2f}: {gentler}"
        fresh = [kind for kind in found if line["step"] - self.said.get(kind, -self.QUIET) >= self.QUIET]
        self.said.update(dict.fromkeys(fresh, int(line["step"])))
        return [f"step {line['step']}: {found[kind]}" for kind in fresh]


class DeadRun:
    """Ends a run that cannot learn. Equal rewards and a rate of 0 are not that: their tokens are scored."""

    LIMIT = 20  # steps in a row

    def __init__(self, rows: int, total_steps: int):
        self.rows, self.total_steps = rows, total_steps
        self.unscored = self.dropped = 0
        self.any_row_ran = self.any_scored = False

    def add(self, line: Line) -> None:
        if "loss" in line:
            self.unscored = self.unscored + 1 if line.get("tokens") == 0 else 0
            self.any_row_ran |= line.get("tokens") != 0 or line.get("completions/mean_length") is not None
            self.any_scored |= line.get("tokens") != 0
            self.dropped += line.get("dropped_rows", 0)

    def check(self, line: Line) -> None:
        over = self.unscored >= self.LIMIT
        example = f" For one: {line['dropped'][0]}" if line.get("dropped") else ""
        if not self.any_row_ran and (over or self.dropped >= self.rows or line["step"] == self.total_steps):
            raise UserError(f"step {line['step']}: all {self.dropped} rows so far were dropped.{example}")
        if over or (line["step"] == self.total_steps and not self.any_scored):
            raise UserError(
                f"step {line['step']}: {self.unscored} steps in a row scored no token: their rows were dropped, or "
                f"every completion was cut at --max_completion_length.{example}"
            )
