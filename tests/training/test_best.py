"""Which step becomes best/: the metric that decides, and the scores that may be compared."""

import sys
from dataclasses import replace

import pytest

from nanoground.errors import UserError
from nanoground.training import validation
from tests.train_helpers import NOISY, TEXT, identical, metrics, row, rows_file, train, weights


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("nanoground.training.log.plot_curves", lambda *_: None)


@pytest.fixture
def data(tmp_path):
    return rows_file(tmp_path, [row("0", "Find it")])


@pytest.mark.parametrize("name", ["reward/checksum", "rows/reward/checksum", "eval/rows/reward/checksum", "parse_rate"])
def test_the_metric_may_be_named_without_its_prefix(tmp_path, data, name):
    flags = ["--eval_data", data, "--reward", NOISY, "--metric_for_best_model", name, "--max_steps", 1]
    train("sft", data, tmp_path / "run", *flags, model=TEXT)
    assert (tmp_path / "run/best").is_dir()


@pytest.mark.parametrize("name", ["reward/click", "loss", "val/iou_f1", "map@0.5"])
def test_a_metric_that_no_evaluation_will_have_is_refused_before_the_first_step(tmp_path, data, name):
    with pytest.raises(UserError, match=f"--metric_for_best_model {name}: .*eval/rows/iou_f1"):
        train("grpo", data, tmp_path / "run", "--eval_data", data, "--metric_for_best_model", name, model=TEXT)
    assert not (tmp_path / "run/run.json").exists()


@pytest.mark.parametrize("script", ["sft", "grpo"])
@pytest.mark.parametrize("new_name, new_scores, best", [("val", [0, 1, 2, 3, 4], 4), ("other", [2, 3, 0, 0, 1], 1)])
def test_after_a_change_of_the_rows_earlier_candidates_are_scored_again(
    tmp_path, data, monkeypatch, script, new_name, new_scores, best
):
    scores, weights_scored = {"old": [8, 5, 9, 5, 5], "new": new_scores}, {"old": {}, "new": {}}

    def evaluate_here(self):
        step, (rows,) = self.rewards.progress.step, self.sets.values()
        weights_scored[rows[0].id][step] = sum(parameter.sum().item() for parameter in self.policy.parameters())
        return {f"eval/{name}/iou_f1": scores[rows[0].id][step] for name in self.sets}

    def run(steps, name, row_id):
        (tmp_path / "held").mkdir(exist_ok=True)
        val = tmp_path / f"{name}.jsonl"
        (tmp_path / rows_file(tmp_path / "held", [replace(row("", "Find it"), id=row_id)])).replace(val)
        flags = ["--eval_data", val, "--eval_steps", 1, "--eval_on_start", "--save_steps", 1, "--resume"]
        train(script, data, tmp_path / "run", *flags, "--max_steps", steps, "--save_total_limit", 9, model=TEXT)

    monkeypatch.setattr(validation.Validation, "_evaluate_here", evaluate_here)
    run(2, "val", "old")
    run(3, new_name, "new")
    assert weights_scored["old"].items() < weights_scored["new"].items()
    weights_scored["new"].clear()
    run(4, new_name, "new")
    assert list(weights_scored["new"]) == [4]  # on unchanged rows, nothing is scored twice
    assert identical(weights(tmp_path / "run/best"), weights(tmp_path / f"run/checkpoint-{best}"))
    assert [line[f"eval/{new_name}/iou_f1"] for line in metrics(tmp_path / "run")] == new_scores


def test_an_edited_reward_file_makes_the_old_scores_void(tmp_path, data):
    flags = ["--eval_data", data, "--eval_steps", 1, "--resume", "--reward", f"{tmp_path}/mine.py::fn"]
    for steps, value in ((1, 1.0), (2, 0.25)):
        (tmp_path / "mine.py").write_text(f"def fn(completions):\n    return [{value}] * len(completions)\n")
        sys.modules.pop("mine", None)
        lines = train("sft", data, tmp_path / "run", *flags, "--max_steps", steps, model=TEXT)
    assert (
        lines[0]["eval_hash"] == lines[1]["eval_hash"] and lines[0]["eval/rows/reward"] == lines[1]["eval/rows/reward"]
    )


def test_a_pending_evaluation_that_cannot_be_taken_over_is_made_from_its_checkpoint(tmp_path, data):
    flags = ["--eval_data", data, "--eval_steps", 5, "--save_steps", 1, "--resume"]
    train("sft", data, tmp_path / "run", *flags, "--max_steps", 2, model=TEXT)
    (staged := tmp_path / "run/eval/staged/1-left").mkdir(parents=True)
    (staged / "whole").touch()
    lines = train("sft", data, tmp_path / "run", *flags, "--max_steps", 3, model=TEXT)
    assert "eval/rows/iou_f1" in lines[0] and not staged.exists()


def test_a_failed_second_scoring_costs_a_candidate_neither_its_checkpoint_nor_its_next_try(tmp_path, data, monkeypatch):
    flags = ["--eval_data", data, "--eval_steps", 1, "--save_steps", 1, "--save_total_limit", 1, "--resume"]
    (first,) = train("sft", data, tmp_path / "run", *flags, "--max_steps", 1, model=TEXT)
    flags += ["--max_completion_length", 2]  # so the old score is void
    with monkeypatch.context() as patch:
        outcomes = iter([validation.FAILED, {"eval/rows/iou_f1": 0.0}])
        patch.setattr(validation.Validation, "_evaluate_here", lambda _: next(outcomes))
        failed, _ = train("sft", data, tmp_path / "run", *flags, "--max_steps", 2, model=TEXT)
    assert failed == first | validation.FAILED and (tmp_path / "run/checkpoint-1").exists()
    again, *_, last = train("sft", data, tmp_path / "run", *flags, "--max_steps", 3, model=TEXT)
    assert again["eval_hash"] == last["eval_hash"] != first["eval_hash"] and "eval/failed" not in again
