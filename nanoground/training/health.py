"""Watching a run's metrics: warnings where it goes badly, and an error where it cannot learn at all."""

import math
from collections import deque

from nanoground.errors import UserError
from nanoground.training.metrics import Line


class HealthMonitor:
    """Warns of steps that teach nothing, of a runaway KL, a collapsing reward, and an engine that has drifted."""

    WINDOW = 20  # steps that the reward is averaged over
    QUIET = 100  # steps before a warning is repeated
    RUNAWAY_KL = 1.0  # nats a token

    def __init__(self) -> None:
        self.recent_rewards: deque[float] = deque(maxlen=self.WINDOW)
        self.best_reward = -math.inf  # the highest mean of a window so far
        self.warned_at: dict[str, int] = {}  # the step of each kind's last warning

    def check(self, line: Line, max_gap: float) -> list[str]:
        """Returns the warnings for a step's metrics. A kind of warning is given at most once in QUIET steps.

        `max_gap` is the largest log-prob gap between the engine and the trainer that needs no warning.
        """
        step = line["step"]
        warnings = []
        for kind, text in self._problems(line, max_gap).items():
            if kind not in self.warned_at or step - self.warned_at[kind] >= self.QUIET:
                self.warned_at[kind] = step
                warnings.append(f"step {step}: {text}")
        return warnings

    def _problems(self, line: Line, max_gap: float) -> dict[str, str]:
        """Describes what is wrong at this step, by kind, and adds its reward to the window."""
        problems = {}
        remedy = "lower --learning_rate or raise --beta"
        if line.get("tokens") == 0:
            cause = "every row was dropped"
            if line.get("completions/truncated"):
                cause = "every completion hit --max_completion_length (see also --no-mask_truncated_completions)"
            problems["tokens"] = f"no token was scored, so nothing was learned: {cause}"
        if line.get("frac_reward_zero_std") == 1:
            problems["signal"] = (
                "no learning signal: in every group all completions got the same reward, so every advantage is 0. "
                "If no completion parses, start from an SFT model. Else raise --temperature, or give partial credit"
            )
        if (line.get("kl") or 0) > self.RUNAWAY_KL:
            problems["kl"] = f"runaway KL, {line['kl']:.2f} a token: {remedy}"
        if (line.get("rollout/logprob_gap") or 0) > max_gap:
            problems["gap"] = f"the rollout engine's log-probs are {line['rollout/logprob_gap']:.2f} from the trainer's"

        if line.get("reward") is not None:
            self.recent_rewards.append(line["reward"])
        if len(self.recent_rewards) == self.WINDOW:
            recent = sum(self.recent_rewards) / self.WINDOW
            self.best_reward = max(self.best_reward, recent)
            if self.best_reward - recent > max(abs(self.best_reward) / 2, 0.05):
                problems["collapse"] = (
                    f"the reward is collapsing, from {self.best_reward:.2f} to {recent:.2f}: {remedy}"
                )
        return problems


class DeadRun:
    """Ends a run in which no token reaches the loss, because its rows are dropped or its completions are truncated.

    Equal rewards or a learning rate of 0 do not end a run, since its tokens still reach the loss.
    """

    LIMIT = 20  # steps in a row that score no token

    def __init__(self, row_count: int, total_steps: int):
        self.row_count = row_count
        self.total_steps = total_steps
        self.unscored_in_a_row = 0
        self.dropped_rows = 0
        self.any_row_ran = False
        self.any_token_scored = False

    def add(self, line: Line) -> None:
        """Counts a step's scored tokens and dropped rows. A line that only holds an evaluation is passed over."""
        if "loss" not in line:
            return
        scored = line.get("tokens") != 0
        sampled = line.get("completions/mean_length") is not None
        self.unscored_in_a_row = 0 if scored else self.unscored_in_a_row + 1
        self.any_row_ran |= scored or sampled
        self.any_token_scored |= scored
        self.dropped_rows += line.get("dropped_rows", 0)

    def check(self, line: Line) -> None:
        """Raises after LIMIT steps in a row without a scored token, or at the last step if no step had one.

        If every row so far was dropped, it raises after one epoch at the latest.
        """
        step = line["step"]
        too_many = self.unscored_in_a_row >= self.LIMIT
        last = step == self.total_steps
        example = f" For one: {line['dropped'][0]}" if line.get("dropped") else ""
        if not self.any_row_ran and (too_many or last or self.dropped_rows >= self.row_count):
            raise UserError(f"step {step}: all {self.dropped_rows} rows so far were dropped.{example}")
        if too_many or (last and not self.any_token_scored):
            raise UserError(
                f"step {step}: {self.unscored_in_a_row} steps in a row scored no token: their rows were dropped, or "
                f"every completion was cut at --max_completion_length.{example}"
            )
