"""Evaluation during training, in the training processes themselves."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from nanoground.inference import answer
from nanoground.metrics import Line
from nanoground.policy import Policy
from nanoground.rollout import Engine, start_engine
from nanoground.rows import Row

Score = Callable[[Sequence[Row], list[str]], dict[str, float]]  # evaluate.score


class Validation(ExitStack):
    """Every process calls `submit`; only the main one calls `collect`, `drain` and `awaited`."""

    def __init__(self, policy: Policy, sets: dict[str, Sequence[Row]], score: Score, engine: Engine | None = None):
        super().__init__()
        self.policy, self.sets, self.score, self.engine = policy, sets, score, engine
        self.args: Namespace = policy.args
        self.owns_engine = engine is None  # GRPO lends its own, which it keeps up to date
        self.results: dict[int, Line] = {}

    def submit(self, step: int, last: bool) -> None:
        """Evaluate the policy as it is now."""
        if self.engine is None:
            self.engine = start_engine(self.policy)
        elif self.owns_engine:
            self.engine.update()
        self.results[step] = {}
        for stem, rows in self.sets.items():
            completions, dropped = answer(self.engine, rows)
            scores = self.policy.world.on_main(lambda: self.score(rows, completions))  # noqa: B023
            self.results[step] |= {
                f"eval/{stem}/{name}": value for name, value in (scores | {"dropped": dropped}).items()
            }
        if self.owns_engine:
            self.engine.rest()

    def collect(self) -> dict[int, Line]:
        """The scores that have arrived since the last call, by the step that they came from. Never waits."""
        results, self.results = self.results, {}
        return results

    def drain(self) -> dict[int, Line]:
        """Wait for all that is still out."""
        return self.collect()

    def awaited(self) -> set[int]:
        """The steps whose scores are still out."""
        return set()

    def best_key(self, line: Line) -> str:
        """The figure that decides which checkpoint is the best."""
        stem = Path(self.args.eval_data[0]).stem if self.args.eval_data else ""
        keys = [f"eval/{stem}/{name}" for name in ("iou_f1", "reward", "exact_match")]
        return self.args.metric_for_best_model or next((key for key in keys if key in line), keys[0])
