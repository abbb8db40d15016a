"""Saving and restoring a run's weights: its checkpoints, and at the end final/ and best/."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from nanoground.model.distributed import local_shard
from nanoground.model.saving import save_model
from nanoground.model.trainable import TrainablePolicy
from nanoground.rollout.engine import Engine
from nanoground.training import checkpoints
from nanoground.training.model_card import write_card
from nanoground.training.optimization import NonFiniteGuard
from nanoground.training.run_folder import RunFolder
from nanoground.training.validation import Validation
from nanoground.writing import checked_write


class Checkpoints:
    """Saves, restores and prunes a run's checkpoints when the script says so. Every process makes every call."""

    def __init__(
        self,
        folder: RunFolder,
        policy: TrainablePolicy,
        optimizer: Optimizer,
        guard: NonFiniteGuard,
        validation: Validation,
    ):
        """Copies the starting weights to the CPU if step 0 will be scored, so the policy must still hold them.

        `validation` tells which checkpoint has the best score, and must therefore be kept.
        """
        self.path = folder.path
        self.args = folder.args
        self.plan = folder.plan
        self.world = folder.world
        self.policy = policy
        self.optimizer = optimizer
        self.guard = guard
        self.validation = validation
        self.restored_step = 0
        self.saved_step = folder.start
        self.saved_at = time.monotonic()
        # The start has no checkpoint, yet may remain the best. So its weights wait in CPU memory until it is beaten.
        self.start_weights: list[tuple[nn.Parameter, Tensor]] = []
        writes_weights = self.world.is_main or policy.sharded
        if self.args.eval_data and self.args.eval_on_start and writes_weights:
            for parameter in policy.trainable_parameters().values():
                self.start_weights.append((parameter, local_shard(parameter.detach()).to("cpu", copy=True)))

    def restore(self, step: int, engine: Engine | None = None) -> None:
        """Loads checkpoint-STEP into the policy, the optimizer, the guard and the engine, unless it is loaded."""
        if step == self.restored_step:
            return
        state = checkpoints.restore(self.path / f"checkpoint-{step}", self.policy, self.optimizer)
        self.guard.load_state_dict(state)
        self.restored_step = step
        if engine:
            engine.load_weights(self.policy)

    def is_overdue(self) -> bool:
        """Whether --save_minutes have passed since the last save. All processes go by the main one's clock."""
        if not self.plan.save_minutes:
            return False
        seconds = self.world.on_main(lambda: time.monotonic() - self.saved_at)
        return seconds >= 60 * self.plan.save_minutes

    def save(self, step: int) -> None:
        """Writes checkpoint-STEP, unless it is the last one written, and deletes those that are no longer needed."""
        if step != self.saved_step:
            with self._publishing(f"checkpoint-{step}", {"step": step, **self.guard.state_dict()}) as folder:
                checkpoints.save(folder, self.policy, self.optimizer)
            self.saved_step = step
            self.saved_at = time.monotonic()
        self._prune(step)

    def _prune(self, step: int) -> None:
        """Deletes old checkpoints, except the best one and those whose scores are pending.

        The newest --save_total_limit stay too. In a run that does not save regularly, only the newest one does.
        The copy of the starting weights is freed once another step has beaten their score.
        """
        saves_regularly = self.args.save_steps or self.plan.save_minutes
        limit = self.args.save_total_limit if saves_regularly else 1
        best = self._ranked_steps()[:1]
        keep = {*best, *self.validation.undecided_steps()}
        self.world.on_main(lambda: checkpoints.prune(self.path, step, limit, keep))
        if 0 in self.validation.scores and best != [0]:
            self.start_weights = []

    def _ranked_steps(self) -> list[int]:
        """Returns the scored steps whose weights still exist, the best first. Of two equal ones, the later wins."""
        saved = self.world.on_main(lambda: checkpoints.saved_steps(self.path))
        scores = self.validation.scores
        candidates = scores.keys() & {0, *saved, self.plan.total_steps}
        return sorted(candidates, key=lambda step: (scores[step], step), reverse=True)

    def write_models(self) -> int | None:
        """Writes final/, and best/ if any step has a score. Returns the best step, or None if there is none.

        The policy then holds the best step's weights. Old checkpoints are pruned first. final/ is renamed into place
        last, because a run that has final/ counts as finished.
        """
        last_step = self.plan.total_steps
        self._prune(last_step)
        with self._publishing("final", {"step": last_step}) as final:
            self._write_model(final, "final", last_step)
            best_step = self._load_best()
            if best_step is None:
                self.world.on_main(lambda: checkpoints.remove(self.path / "best"))
            else:
                with self._publishing("best", {"step": best_step}) as best:
                    self._write_model(best, "best", best_step)
        return best_step

    def _load_best(self) -> int | None:
        """Gives the policy the weights of the best step that can still be loaded, and returns that step."""
        for step in self._ranked_steps():
            if step == self.plan.total_steps:
                return step
            if step == 0:
                if any(self.world.gather([bool(self.start_weights)])):
                    for parameter, weight in self.start_weights:
                        local_shard(parameter.detach()).copy_(weight)
                    return step
            elif self._is_complete(step):
                checkpoints.restore(self.path / f"checkpoint-{step}", self.policy, self.optimizer)
                return step
        return None

    def _is_complete(self, step: int) -> bool:
        return not self.world.on_main(lambda: checkpoints.find_damage(self.path / f"checkpoint-{step}"))

    def _write_model(self, folder: Path, name: str, step: int) -> None:
        """Writes the policy with its card, for stock libraries. LoRA is merged, and also kept in adapter/."""
        save_model(self.policy, folder, final=True)
        if self.policy.adapters:
            save_model(self.policy, folder / "adapter", merged=False)
        self.world.on_main(lambda: checked_write(folder, lambda: write_card(folder, self.policy, name, step)))

    @contextmanager
    def _publishing(self, name: str, state: dict[str, Any]) -> Iterator[Path]:
        """Yields a hidden folder to fill with a model. Then adds the trained photos' record, and publishes it."""
        with checkpoints.publishing(self.path / name, self.world, state) as folder:
            yield folder
            self.world.on_main(lambda: self._save_photo_record(folder))

    def _save_photo_record(self, folder: Path) -> None:
        for model_folder in (folder, folder / "adapter"):
            if model_folder.is_dir():
                self.validation.photos.save(model_folder)
