"""Evaluation during training: which rows are scored, where that runs, and which step leads."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import torch

from nanoground.data.rows import Row, Rows, data_hashes
from nanoground.data.trained_photos import TrainedPhotos
from nanoground.errors import UserError
from nanoground.evaluation.grading import metric_names, score
from nanoground.evaluation.inference import generate_answers
from nanoground.model.policy import Policy
from nanoground.model.saving import save_model
from nanoground.reading import sha256
from nanoground.rewards.user_files import reward_file
from nanoground.rewards.weighted import Rewards
from nanoground.rollout.engine import Engine
from nanoground.rollout.start import start_engine
from nanoground.training import checkpoints
from nanoground.training.curves import deciding_key
from nanoground.training.eval_jobs import WEIGHTS, Runner, Worker, choose_runner
from nanoground.training.eval_queue import FAILED, SKIPPED, EvalQueue
from nanoground.training.metrics import EVAL_HASH, METRICS, Line, read_metrics
from nanoground.training.run_data import RunData
from nanoground.training.run_folder import RunFolder


class Validation(ExitStack):
    """Scores the policy on --eval_data, and keeps each step's score. Every process makes every call."""

    def __init__(
        self,
        folder: RunFolder,
        policy: Policy,
        data: RunData,
        rewards: Rewards,
        max_completion_length: int,
        engine: Engine | None = None,
    ):
        """Chooses the rows to score, starts the engine or background runner, and reads back a resumed run's scores.

        GRPO passes its rollout `engine`, and loads the policy's weights into that engine itself. Without an `engine`,
        --eval_mode sync starts one of its own.
        """
        super().__init__()
        args, world = folder.args, folder.world
        self.args = args
        self.world = world
        self.plan = folder.plan
        self.policy = policy
        self.rewards = rewards
        self.max_completion_length = max_completion_length

        # Only the main process holds the record of the trained photos, since only it compares and saves them.
        self.photos: TrainedPhotos = world.on_main_only(lambda: self._trained_photos(data.rows))
        self.sets = {Path(path).stem: self._held_out(rows) for path, rows in zip(args.eval_data, data.eval_files)}
        if world.is_main:
            for name, rows in zip(self.sets, data.eval_files):
                policy.settings.warn_of_mismatch(rows, name, args)
        self.metric = self._deciding_metric()
        file_hashes = {name: data_hashes(rows)["data_hash"] for name, rows in zip(self.sets, data.eval_files)}
        self.eval_hash = self._hash_of_the_task(file_hashes)

        # The engine or the runner starts now, so that one which cannot start costs no training.
        self.engine = engine
        self.owns_engine = engine is None and bool(self.sets) and args.eval_mode == "sync"
        self.held_bytes = 0.0  # of this process's device, for evaluation alone
        if self.owns_engine:
            self.engine = start_engine(policy, args, max_completion_length)
            self.engine.sleep()
            self.held_bytes = self.engine.held_bytes + rewards.load_models()
        runner = world.on_main_only(self._choose_runner) if args.eval_mode != "sync" else None
        if runner:
            self.held_bytes = self._bytes_taken_by(runner)
        self.queue = EvalQueue(args, runner, self.eval_hash, file_hashes)
        self.callback(self.queue.close)
        world.on_main(lambda: self.queue.resume(folder.start))

        self.scores: dict[int, float] = {}  # of the deciding metric, by step
        logged = world.on_main(lambda: _logged_evaluations(folder))
        self._keep_scores(logged)
        self.due_at_start: list[int] = world.on_main(lambda: self._unscored_candidates(folder, logged))

    # ---- Setting up

    def _trained_photos(self, rows: Rows) -> TrainedPhotos:
        """Returns the photos that the model has trained on, together with those that it will train on."""
        return TrainedPhotos.load(self.args.model, rows if self.plan.total_steps else ())

    def _held_out(self, rows: Rows) -> Sequence[Row]:
        """Returns the rows whose photos the model does not train on, like evaluate.py; all with --include_trained."""
        if self.args.include_trained:
            return rows
        overlap = self.world.on_main(lambda: self.photos.hold_out(rows, rows.path))
        of_all = f"of {len(rows):,} rows"
        if overlap.trained:
            self.world.print(
                f"{rows.path}: {len(overlap.trained):,} {of_all} are left out, as their photos are trained on"
            )
        if overlap.lookalikes:
            self.world.print(
                f"{rows.path}: {len(overlap.lookalikes):,} {of_all} resemble trained photos, and are scored"
            )
        return overlap.held_out

    def _deciding_metric(self) -> str:
        """Returns the key of metrics.jsonl that chooses best/. Refuses a name that no evaluation will have."""
        keys = [
            f"eval/{name}/{metric}" for name, rows in self.sets.items() for metric in metric_names(rows, self.rewards)
        ]
        metric = deciding_key(vars(self.args), keys)
        if self.args.metric_for_best_model and metric not in keys:
            raise UserError(
                f"--metric_for_best_model {self.args.metric_for_best_model}: no evaluation of this run will have that "
                f"metric. Choose from {', '.join(keys)}; for the first file, the part after its name is enough"
            )
        return metric

    def _hash_of_the_task(self, file_hashes: dict[str, str]) -> str:
        """Hashes the scored rows, and the flags that a score depends on. Only scores of one hash are compared."""
        scored_ids = {name: [row.id for row in rows] for name, rows in self.sets.items()}
        args = self.args
        flags = [args.reward, args.think_tag, args.answer_tag, args.max_prompt_length, self.max_completion_length]
        flags += [args.judge_model, args.judge_criteria]
        flags += [sha256(file) for file in map(reward_file, args.reward or ()) if file and file.is_file()]
        return hashlib.sha256(json.dumps([file_hashes, scored_ids, flags]).encode()).hexdigest()[:16]

    def _choose_runner(self) -> Runner:
        runner = choose_runner(self.args, self.max_completion_length, torch.cuda.device_count())
        print(
            f"evaluation: in {runner.place}, with logs in {Path(self.args.output_dir).resolve() / 'eval'}", flush=True
        )
        return runner

    def _bytes_taken_by(self, runner: Runner) -> float:
        """Estimates the GPU memory of a background evaluation that shares this process's GPU. Otherwise returns 0."""
        our_gpu = (os.environ.get("CUDA_VISIBLE_DEVICES") or "0").split(",")[0].strip()
        if not (torch.cuda.device_count() and isinstance(runner, Worker) and our_gpu in runner.devices.split(",")):
            return 0.0
        weights = self.policy.model.num_parameters() * self.policy.dtype.itemsize
        return weights + self.args.vllm_gpu_memory_utilization * self.world.free_memory

    def _unscored_candidates(self, folder: RunFolder, logged: dict[int, Line]) -> list[int]:
        """Returns the steps to score before training goes on, in order. None of them is scored or pending.

        They are step 0, with --eval_on_start, and a resumed run's checkpoint, if a stop came before its evaluation.
        They also include each earlier step that can still be loaded, if its evaluation failed, was skipped, was lost,
        or was made with other rows or flags. A lost one that cannot be loaded is recorded as skipped.
        """
        if not self.sets:
            return []
        start = folder.start
        steps = set()
        if self.args.eval_on_start and (start == 0 or 0 not in logged):
            steps.add(0)
        if start > 0 and (start % self.plan.eval_steps == 0 or start == self.plan.total_steps):
            steps.add(start)
        outdated = {step for step, line in logged.items() if line.get(EVAL_HASH) != self.eval_hash}
        steps |= {step for step in outdated | self.queue.lost_steps if self._can_be_loaded(folder, step)}
        for step in self.queue.lost_steps - steps:
            self.queue.results[step] = SKIPPED
        return sorted(steps - self.scores.keys() - self.queue.pending())

    def _can_be_loaded(self, folder: RunFolder, step: int) -> bool:
        if step == 0:
            return self.args.eval_on_start
        return checkpoints.find_damage(folder.path / f"checkpoint-{step}") is None

    # ---- During the run

    def evaluate(self, step: int) -> dict[int, Line]:
        """Evaluates the policy as it is now, here or in the background. Returns what `collect` returns."""
        self.rewards.progress = self.plan.progress(step)
        if self.args.eval_mode == "sync":
            self.queue.results[step] = self._evaluate_here()
        else:
            required = step == self.plan.total_steps or step in self.due_at_start
            staging_folder = self.world.on_main(lambda: self.queue.admit(step, required))
            if staging_folder:
                self._stage_weights(staging_folder)
        return self.collect()

    def _evaluate_here(self) -> Line:
        """Answers and scores every --eval_data file in the training processes."""
        assert self.engine
        if self.owns_engine:
            self.engine.load_weights(self.policy)
        line: Line = {}
        for name, rows in self.sets.items():
            for metric, value in self._score_file(self.engine, rows).items():
                line[f"eval/{name}/{metric}"] = value
        if self.owns_engine:
            self.engine.sleep()
        return line

    def _score_file(self, engine: Engine, rows: Sequence[Row]) -> dict[str, float]:
        completions, dropped = generate_answers(engine, rows, self.max_completion_length, self.rewards.tags)
        scores = self.world.on_main(lambda: score(rows, completions, self.rewards))
        return scores | {"dropped": dropped}

    def _stage_weights(self, folder: Path) -> None:
        """Writes the weights for a background evaluation, and queues it. If writing fails, the evaluation fails."""
        on_main = self.world.on_main
        try:
            save_model(self.policy, folder / WEIGHTS, merged=False, dtype=self.policy.dtype)
            on_main(lambda: self.rewards.progress.save(folder / WEIGHTS))
            on_main(lambda: self.photos.save(folder / WEIGHTS))
            on_main(lambda: self.queue.add(folder))
        except (UserError, OSError) as error:  # a full disk costs an evaluation, not the run; every process gets here
            cause = f"its weights could not be staged ({error})"
            on_main(lambda: self.queue.fail(folder, cause))

    def collect(self) -> dict[int, Line]:
        """Returns, by step, the metrics of the evaluations that have ended since the last call. It never waits."""
        if not self.sets:
            return {}
        results = self.world.on_main(self.queue.collect)
        for step, line in results.items():
            if line not in (SKIPPED, FAILED):
                results[step] = line | {EVAL_HASH: self.eval_hash}
        self._keep_scores(results)
        return results

    def _keep_scores(self, lines: dict[int, Line]) -> None:
        """Stores each step's deciding score, unless the score was made with other rows or flags."""
        for step, line in lines.items():
            if line.get(EVAL_HASH) == self.eval_hash and line.get(self.metric) is not None:
                self.scores[step] = line[self.metric]

    def pending(self) -> set[int]:
        """Returns the steps whose evaluation `collect` has yet to report."""
        return self.world.on_main(self.queue.pending)

    def undecided_steps(self) -> set[int]:
        """Returns the candidates for best/ that have no score yet: pending ones, and those due at the start."""
        return self.pending() | (set(self.due_at_start) - self.scores.keys())

    def may_be_best(self, step: int) -> bool:
        """Whether best/ may need this step's weights, because its score leads or is still pending."""
        leads = step in self.scores and self.scores[step] == max(self.scores.values())
        return leads or step in self.pending()


def _logged_evaluations(folder: RunFolder) -> dict[int, Line]:
    """Returns the lines of metrics.jsonl that hold an evaluation and that a resumed run keeps, by step."""
    if folder.start == 0:
        return {}
    kept = [line for line in read_metrics(folder.path / METRICS) if line["step"] <= folder.start]
    return {line["step"]: line for line in kept if any(key.startswith("eval/") for key in line)}
