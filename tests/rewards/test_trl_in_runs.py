"""TRL's rewards and reward models on what a model sampled: against TRL's trainer, in a run, and in evaluation."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import evaluate
from nanoground.data.images import load_image
from nanoground.errors import UserError
from nanoground.model import saving
from nanoground.model.samples import Sample
from nanoground.rewards.trl_arguments import OWN_COLUMNS, OWN_METRICS
from nanoground.training.eval_jobs import SCORES, WEIGHTS, Worker
from nanoground.training.metrics import Meter
from tests.rewards.test_reward_model import save_model, trl_trainer
from tests.rewards.test_rewards import build
from tests.rewards.test_trl_rewards import SPY
from tests.train_helpers import LFM2, encode, make_policy, photo, row, rows_file, train

COUNTING = """
async def fn(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **columns):
    lengths = [len(ids) for ids in completion_ids]
    log_metric("tokens_each", sum(lengths) / len(lengths))
    log_metric("step", trainer_state.global_step)
    log_extra("said", [one[0]["content"] for one in completions])
    return [100 * trainer_state.max_steps + 10 * trainer_state.global_step + trainer_state.epoch for _ in lengths]
"""


def plain(value):
    """With each image as its pixels."""
    return json.loads(json.dumps(value, default=lambda image: [image.size, image.tobytes().hex()]))


def test_arguments_and_scores_equal_those_of_trls_trainer(tmp_path, own):
    policy, model = make_policy(LFM2, "--system_prompt", "Answer"), save_model(tmp_path / "scorer")
    saving.save_model(policy, tmp_path / "policy")
    asked = [("a", "Find it", "1"), ("b", "How many red circles are there?", "2")]
    rows = [replace(row(n, photo(tmp_path, n), q, answer=a), columns={"level": [n]}) for n, q, a in asked]
    records = [
        {
            "prompt": [{"role": "system", "content": "Answer"}, {"role": "user", "content": question}],
            "image": load_image(one.images[0]),
            "solution": answer,
            "level": [name],
        }
        for one, (name, question, answer) in zip(rows, asked)
    ]
    theirs = {}

    def spy(**given):
        theirs.update(given)
        return [0.0] * 4

    settings = {"per_device_train_batch_size": 4, "max_completion_length": 8}
    trainer = trl_trainer(tmp_path / "policy", [spy, str(model)], records, tmp_path / "trl", **settings)
    trainer.model.train()
    torch.manual_seed(0)
    trainer._generate_and_score_completions([dict(record) for record in records for _ in range(2)])

    prompts = [prompt for prompt in encode(policy, rows) for _ in range(2)]
    samples = [Sample(p, list(ids), truncated=ids[-1] != 7) for p, ids in zip(prompts, theirs["completion_ids"])]
    rewards = build("--reward", "trl:" + own(SPY), f"model:{model}")
    rewards.progress.total_steps, rewards.progress.steps_per_epoch = 10, 5
    each = rewards([policy.encoder.decode(sample) for sample in samples], [prompt.row for prompt in prompts])[1]
    ours = sys.modules["mine"].seen
    assert theirs.keys() <= ours.keys() and vars(ours["trainer_state"]).keys() <= vars(theirs["trainer_state"]).keys()
    for name in theirs.keys() - {"trainer_state", "log_metric", "log_extra"}:
        assert plain(ours[name]) == plain(theirs[name]), name
    expected = list(trainer._logs["rewards"]["scorer"])
    assert len(set(expected)) > 1 and each["scorer"] == pytest.approx(expected, abs=1e-4)


def test_trls_rewards_read_boxes_as_the_model_wrote_them(tmp_path, own):
    policy = make_policy(LFM2, "--box_format", "bbox_2d")
    (prompt,) = encode(policy, [row("a", photo(tmp_path, "a"), "Find it")])
    text = policy.encoder.decode(Sample(prompt, prompt.answer))
    assert build("--reward", "trl:" + own(SPY), "iou_f1")([text], [prompt.row])[1]["iou_f1"] == [1]
    seen, written = sys.modules["mine"].seen, '[{"label": "red circle", "bbox_2d": [100, 200, 500, 750]}]'
    assert seen["completions"] == [[{"role": "assistant", "content": written}]] and seen["solution"] == [written]
    assert seen["completion_ids"] == [prompt.answer]


@pytest.mark.parametrize(("script", "mode"), [("grpo", "sync"), ("sft", "sidecar")])
def test_a_run_and_its_evaluations(tmp_path, own, monkeypatch, script, mode):
    def work_here(worker, folder, log):
        evaluate.main([*worker.command[2:], f"--model={folder / WEIGHTS}", f"--output_dir={folder / SCORES}"])

    monkeypatch.setattr(Worker, "start", work_here)
    data = rows_file(tmp_path, [row(str(n), photo(tmp_path, "a"), f"Find {n}") for n in range(6)])
    rewards = ["--reward", "trl:" + own(COUNTING), f"model:{save_model(tmp_path / 'scorer')}:0.5"]
    flags = ["--max_steps", 2, "--eval_data", data, "--eval_steps", 1, "--eval_mode", mode, "--no-eval_on_start"]
    first, second = train(script, data, tmp_path / "run", *rewards, *flags)
    assert [line["eval/rows/reward/fn"] for line in (first, second)] == [210.5, 221]
    assert "eval/rows/reward/scorer" in second
    if script == "sft":
        return
    assert [(line["step"], line["logged/step"], line["reward/fn"]) for line in (first, second)] == [
        (1, 0, 200),
        (2, 1, 210.5),
    ]
    assert all(line["tokens_each"] == line["completions/mean_length"] for line in (first, second))
    assert first["reward"] == pytest.approx(200 + first["reward/checksum"] + 0.5 * first["reward/scorer"])
    assert {name.partition("/")[0] for name in first} - OWN_METRICS == {"tokens_each", "logged"}
    assert all(shown.keys() - OWN_COLUMNS == {"said"} for shown in first["completions"])

    (tmp_path / "answers.jsonl").write_text('{"id": 0, "completion": "[]"}')
    given = ["--predictions", str(tmp_path / "answers.jsonl"), "--data", data, "--output_dir", str(tmp_path / "out")]
    with pytest.raises(UserError, match="completion_ids is None"):
        evaluate.main([*given, *rewards])
    evaluate.main([*given, "--reward", rewards[2]])
    assert "reward/scorer" in json.loads((tmp_path / "out/scores.json").read_text())["rows"]


def test_a_metric_is_the_mean_over_the_processes_that_logged_it():
    meters = [Meter(), Meter()]
    for meter, logged in zip(meters, [{"both": [1.0]}, {"both": [2.0, 6.0], "one": [5.0]}]):
        meter.add_rollouts([], SimpleNamespace(logged=SimpleNamespace(metrics=logged)), {}, shown=0)
    sent, cpu = [], torch.device("cpu")  # what the second process gives to each gather
    meters[1].result(SimpleNamespace(gather=lambda mine: sent.append(mine) or mine, device=cpu))
    line = meters[0].result(SimpleNamespace(gather=lambda mine: mine + sent.pop(0), device=cpu))
    assert (line["both"], line["one"]) == (3, 5)
