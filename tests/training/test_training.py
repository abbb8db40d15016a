"""Both trainers, run whole, in this process."""

import errno
import json
import math
import os
import shutil
import signal

import pytest
import torch
import transformers as hf

import grpo
import sft
from nanoground.data.prefetch import prefetch
from nanoground.errors import UserError
from nanoground.model.prompts import PromptEncoder
from nanoground.model.settings import Settings
from nanoground.model.trainable import TrainablePolicy as Policy
from nanoground.training import checkpoints, optimization
from nanoground.training.health import HealthMonitor
from nanoground.training.loader import DataOrder, balance
from tests.train_helpers import (
    CONSTANT,
    FAMILIES,
    LFM2,
    TEXT,
    first_gradient,
    identical,
    make_engine,
    make_policy,
    metrics,
    mixed_rows,
    parse,
    photo,
    relative_error,
    row,
    rows_file,
    train,
    weights,
)

both = pytest.mark.parametrize("script", ["sft", "grpo"])


@pytest.fixture(autouse=True)
def no_plots(monkeypatch, request):
    if "curves" not in request.node.name:  # a plot takes longer than these runs
        monkeypatch.setattr("nanoground.training.log.plot_curves", lambda *_: None)


@pytest.fixture
def data(tmp_path):
    return rows_file(tmp_path)


@pytest.fixture(scope="module")
def untouched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("untouched")
    assert train("sft", rows_file(folder), folder / "run", "--max_steps", 0) == []
    return weights(folder / "run/final")


def at_step(monkeypatch, number, action):
    """Call `action(policy)` between the backward pass and the update of these steps."""
    real, calls = optimization.sum_gradients, []

    def sum_gradients(policy):
        calls.append(1)
        if len(calls) in number:
            action(policy)
        real(policy)

    for script in (sft, grpo):
        monkeypatch.setattr(script, "sum_gradients", sum_gradients)


def without_timing(lines):
    return [{key: value for key, value in line.items() if not key.startswith(("time/", "memory/"))} for line in lines]


def test_a_run_leaves_its_log_record_curves_and_model(tmp_path, data):
    flags = ["--max_steps", 4, "--eval_data", data, "--eval_steps", 3, "--eval_on_start", "--num_iterations", 2]
    lines = train("grpo", data, tmp_path / "run", *flags, "--box_decimals", 2, "--max_image_tokens", 9)
    assert [line["step"] for line in lines] == [0, 1, 2, 3, 4]
    assert [line["step"] for line in lines if "eval/rows/iou_f1" in line] == [0, 3, 4]
    numbers = "loss grad_norm reward reward/checksum kl clip_fraction entropy frac_reward_zero_std rollout/logprob_gap"
    numbers += " completions/mean_length completions/truncated completions/parsed memory/peak_gb time/step time/rollout"
    assert all(math.isfinite(lines[4][key]) for key in numbers.split())
    assert lines[1]["clip_fraction"] > 0 and lines[4]["kl"] > 0 and len(lines[1]["completions"]) == 4
    record = json.loads((tmp_path / "run/run.json").read_text())
    assert record["flags"]["beta"] == 0.01 and record["versions"]["torch"] and record["data_hash"]
    assert (tmp_path / "run/curves.png").stat().st_size
    again = make_policy(tmp_path / "run/final")
    assert (again.settings.box_decimals, again.family.image_processor.max_image_tokens) == (2, 9)


@both
@pytest.mark.parametrize("model", FAMILIES)
def test_every_tensor_moves_and_stock_transformers_loads_the_result(tmp_path, data, script, model):
    train(script, data, tmp_path / "run", "--max_steps", 2, model=model)
    final, report = hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "run/final", output_loading_info=True)
    assert not any(report.values())
    start = make_policy(model)
    assert not [name for name, p in final.named_parameters() if torch.equal(p, start.model.get_parameter(name))]
    tokenizer = hf.AutoProcessor.from_pretrained(tmp_path / "run/final").tokenizer
    assert tokenizer.encode('Find [{"label": "red"') == start.encoder.tokenizer.encode('Find [{"label": "red"')


def test_bf16_arithmetic_does_not_swallow_small_updates(tmp_path, data, untouched):
    flags = [
        "--max_steps",
        10,
        "--learning_rate",
        1e-6,
        "--precision",
        "bf16",
        "--batch_size",
        1,
        "--lr_scheduler_type",
        "constant",
    ]
    train("sft", data, tmp_path / "run", *flags)
    after = weights(tmp_path / "run/final")
    assert torch.cat([(after[name] != untouched[name]).flatten() for name in after]).float().mean() > 0.9


def test_the_vision_tower_trains_at_a_tenth_and_frozen_parts_stay(tmp_path, data, untouched):
    train("sft", data, tmp_path / "run", "--max_steps", 1, "--freeze", "projector", "embeddings")
    moved = {
        name: (tensor - untouched[name]).abs().max().item() for name, tensor in weights(tmp_path / "run/final").items()
    }
    for word, expected in (
        ("vision_tower", 1e-4),
        ("language_model.layers", 1e-3),
        ("projector", 0),
        ("embed_tokens", 0),
    ):
        assert max(value for name, value in moved.items() if word in name) == pytest.approx(expected, rel=0.01)


def test_the_schedule_warms_up_and_follows_a_cosine():
    rates = [optimization.lr_schedule(step, 104, 0.03, "cosine") for step in range(1, 105)]
    assert rates[:5] == [0.25, 0.5, 0.75, 1, 1] and rates[54] == pytest.approx(0.5) and 0 < rates[-1] < 0.001


def test_clipping_scales_the_gradient_and_the_log_shows_the_norm_before(tmp_path, data):
    (line,) = train("sft", data, tmp_path / "run", "--max_steps", 1, "--max_grad_norm", 0.5)
    norm = torch.cat([grad.flatten() for grad in first_gradient(tmp_path / "run").values()]).norm()
    assert line["grad_norm"] > 1 and norm == pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize(
    "flags", [["sft"], ["grpo"], ["grpo", "--loss_type", "grpo", "--beta", 0], ["grpo", "--loss_type", "dr_grpo"]]
)
def test_the_token_budget_and_the_path_change_nothing(tmp_path, data, monkeypatch, flags):
    script, *flags = flags
    if script == "grpo":  # completions of uneven length, some of them masked
        real = PromptEncoder.__init__
        monkeypatch.setattr(
            PromptEncoder, "__init__", lambda self, *a: real(self, *a) or self.stop_ids.extend(range(100, 140))
        )
        flags += ["--mask_truncated_completions", "--temperature", 3]
    grads = []
    for name, more in enumerate(
        (
            ["--max_tokens_per_batch", 4096],
            ["--max_tokens_per_batch", 1],
            ["--logprob_path", "plain", "--max_tokens_per_batch", 130],
        )
    ):
        (line,) = train(script, data, tmp_path / str(name), "--max_steps", 1, "--max_grad_norm", 0, *flags, *more)
        assert script == "sft" or 0 < line["completions/truncated"] < 1
        grads.append(first_gradient(tmp_path / str(name)))
    assert max(relative_error(other, grads[0]) for other in grads[1:]) < 1e-4


def test_a_row_whose_placeholders_and_features_disagree_is_named_and_has_no_weight(tmp_path, monkeypatch, capsys):
    good = mixed_rows(tmp_path)[:2]
    flags = ["--max_steps", 1, "--max_grad_norm", 0]
    train("sft", rows_file(tmp_path, good), tmp_path / "clean", *flags)
    real = hf.Lfm2VlProcessor._compute_tokens_for_image  # miscounts tall images
    monkeypatch.setattr(
        hf.Lfm2VlProcessor,
        "_compute_tokens_for_image",
        lambda self, size, *a: real(self, size, *a) + int(size[0] > size[1]),
    )
    bad = row("tall", photo(tmp_path, "tall", (100, 190)), "Find it")
    (line,) = train("sft", rows_file(tmp_path, [good[0], bad, good[1]]), tmp_path / "run", *flags)
    assert (
        line["dropped_rows"] == 1 and "row 2 (id tall)" in line["dropped"][0] and "placeholders" in line["dropped"][0]
    )
    assert "id tall" in capsys.readouterr().err
    assert relative_error(first_gradient(tmp_path / "run"), first_gradient(tmp_path / "clean")) < 1e-5


@both
def test_a_step_with_no_scored_token_warns_and_goes_on(tmp_path, data, script, capsys):
    one_row = "--batch_size" if script == "sft" else "--prompts_per_step"
    lines = train(script, data, tmp_path / "run", one_row, 1, "--max_prompt_length", 20)  # the row with no image fits
    assert [(line["loss"], line["grad_norm"], line["dropped_rows"]) for line in lines if not line["tokens"]] == [
        (0, 0, 1)
    ] * 4
    assert len(lines) == 5 and (tmp_path / "run/final").exists()
    assert "no token was scored" in capsys.readouterr().err


def test_on_policy_the_loss_is_zero_but_its_gradient_is_not(tmp_path, data):
    (line,) = train("grpo", data, tmp_path / "run", "--max_steps", 1, "--loss_type", "grpo")
    assert abs(line["loss"]) < 1e-5 and line["grad_norm"] > 0.1


def test_under_dapo_the_first_loss_follows_the_lengths():
    lengths, advantages = torch.tensor([1.0, 3.0]), torch.tensor([-1.0, 1.0])
    mask, zeros = torch.arange(3) < lengths[:, None], torch.zeros(2, 3)
    for loss_type, expected in (("dapo", -0.5), ("grpo", 0)):
        weights = torch.tensor([[grpo.token_weight(n, [1, 3], loss_type, 3)] for n in (1, 3)]) * mask
        assert grpo.grpo_loss(zeros, zeros, zeros, zeros + 1, advantages, weights, parse(LFM2))[0] == pytest.approx(
            expected, abs=1e-6
        )


def test_a_constant_reward_is_warned_of_and_without_kl_costs_nothing(tmp_path, data, monkeypatch, capsys):
    from tests import train_helpers

    monkeypatch.setattr(train_helpers, "NOISY", CONSTANT)
    monkeypatch.setattr(Policy, "reference", None)
    real, sizes = Policy.forward, []

    def forward(self, batch):
        if torch.is_grad_enabled():  # not the check of the engine before the first update
            sizes.append(len(batch.samples))
        return real(self, batch)

    monkeypatch.setattr(Policy, "forward", forward)
    (line,) = train("grpo", data, tmp_path / "run", "--max_steps", 1, "--beta", 0)
    assert (line["grad_norm"], line["frac_reward_zero_std"], sizes) == (0, 1, [1])
    assert "no learning signal" in capsys.readouterr().err


def test_groups_with_no_spread_stay_in_the_denominator(tmp_path, data, monkeypatch):
    from tests import train_helpers

    monkeypatch.setattr(train_helpers, "NOISY", CONSTANT.replace("constant", "flat_without_images"))
    for beta in (0, 1e-9):  # with any KL weight, no group is skipped
        (line,) = train(
            "grpo",
            data,
            tmp_path / str(beta),
            "--max_steps",
            1,
            "--beta",
            beta,
            "--prompts_per_step",
            5,
            "--max_grad_norm",
            0,
        )
        assert line["frac_reward_zero_std"] == 0.2
    assert relative_error(first_gradient(tmp_path / "0"), first_gradient(tmp_path / "1e-09")) < 1e-5


def test_an_engine_with_other_weights_stops_the_run_and_blocks_no_retry(tmp_path, data, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UserError, match="log-probs are .* from the trainer's"):
        stale = make_engine(make_policy(LFM2, "--seed", 1))
        patch.setattr(grpo, "start_engine", lambda *_: stale)
        train("grpo", data, tmp_path / "run", "--max_steps", 1)
    assert len(train("grpo", data, tmp_path / "run", "--max_steps", 1)) == 1


@both
@pytest.mark.parametrize(
    "stop, sign, flags",
    [(3, signal.SIGTERM, []), (2, signal.SIGUSR1, ["--lora_rank", 2])],
    ids=["within-an-epoch", "on-its-edge"],
)
def test_a_signal_saves_and_resume_ends_bit_identical(tmp_path, data, script, monkeypatch, stop, sign, flags):
    flags = ["--max_steps", 6, "--resume", "--eval_data", data, "--eval_steps", stop, *flags]
    whole = train(script, data, tmp_path / "whole", *flags)
    with monkeypatch.context() as patch:
        at_step(patch, [stop], lambda _: os.kill(os.getpid(), sign))
        assert len(train(script, data, tmp_path / "run", *flags)) == stop
    assert (tmp_path / f"run/checkpoint-{stop}").is_dir() and not (tmp_path / "run/final").exists()
    assert without_timing(train(script, data, tmp_path / "run", *flags)) == without_timing(whole)
    assert identical(weights(tmp_path / "run/final"), weights(tmp_path / "whole/final"))


def test_resume_passes_over_a_damaged_checkpoint_and_refuses_another_run(tmp_path, data, capsys):
    folder, flags = tmp_path / "run", ["--max_steps", 4, "--save_steps", 1, "--save_total_limit", 2]
    train("sft", data, folder, *flags)
    assert checkpoints.saved_steps(folder) == [3, 4]
    expected = weights(folder / "final")
    with pytest.raises(UserError, match="holds another run"):
        train("sft", data, folder, *flags)
    shutil.rmtree(folder / "final")
    os.truncate(folder / "checkpoint-4/optimizer.safetensors", 100)
    (tmp_path / "other").mkdir()
    for change, message in (
        (["--batch_size", 2], "--batch_size was 3 and is 2"),
        (["--data", rows_file(tmp_path / "other", mixed_rows(tmp_path)[:4])], "the data changed"),
        (["--model", f"{LFM2}@5"], "not the model that it began with"),
        (["--max_steps", 2], "past the 2 asked for"),
    ):
        with pytest.raises(UserError, match=message):
            train("sft", data, folder, *flags, "--resume", *change)
    assert [line["step"] for line in train("sft", data, folder, *flags, "--resume")] == [1, 2, 3, 4]
    assert "passing over" in capsys.readouterr().err
    assert identical(weights(folder / "final"), expected)
    assert len(train("sft", data, folder, *flags, "--resume", "--max_steps", 5)) == 5


@pytest.mark.parametrize("save_steps", [1, 4])
def test_the_best_checkpoint_is_saved_and_outlives_the_limit(tmp_path, data, monkeypatch, save_steps):
    scores = iter([0.1, 0.9, 0.3, 0.2])
    monkeypatch.setattr("nanoground.training.validation.score", lambda *_, **__: {"iou_f1": next(scores)})
    flags = ["--max_steps", 4, "--save_steps", save_steps, "--save_total_limit", 1]
    train("sft", data, tmp_path / "run", *flags, "--eval_data", data, "--eval_steps", 1)
    assert checkpoints.saved_steps(tmp_path / "run") == [2, 4]
    assert identical(weights(tmp_path / "run/best"), weights(tmp_path / "run/checkpoint-2"))
    assert identical(weights(tmp_path / "run/final"), weights(tmp_path / "run/checkpoint-4"))
    assert "2 of 4 steps" in (tmp_path / "run/best/README.md").read_text()


def test_sft_finds_out_before_training_that_its_evaluation_cannot_sample(tmp_path, data):
    with pytest.raises(UserError, match="--vllm_sleep needs vLLM on a GPU"):
        train("sft", data, tmp_path / "run", "--eval_data", data, "--rollout", "auto", "--vllm_sleep")
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_sft_scores_boxes_in_a_tag_of_the_users(tmp_path):
    data = rows_file(tmp_path, [row("0", "Find it", answer="<box>[]</box>")])
    (line,) = train("sft", data, tmp_path / "run", "--eval_data", data, "--answer_tag", "box")
    assert "eval/rows/iou_f1" in line


def test_a_model_on_the_hub_brings_its_settings(tmp_path, monkeypatch):
    import huggingface_hub

    cached = tmp_path / "models--me--model"
    (snapshot := cached / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(snapshot.name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    config = parse("me/model")
    assert Settings.of(config) == Settings()
    Settings(box_format="pixels").save(snapshot)
    assert Settings.of(config).box_format == "pixels"


def test_a_full_disk_is_a_clear_error_that_leaves_the_last_checkpoint_whole(tmp_path, data, monkeypatch):
    import resource

    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    at_step(monkeypatch, [2], lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limit[1])))
    flags = ["--max_steps", 3, "--save_steps", 1, "--save_total_limit", 1, "--resume"]
    try:
        with pytest.raises(UserError, match=f"cannot write .*{os.strerror(errno.EFBIG)}"):
            train("sft", data, tmp_path / "run", *flags)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert checkpoints.latest_complete(tmp_path / "run") == 1 and not list((tmp_path / "run").glob(".partial*"))
    assert [line["step"] for line in train("sft", data, tmp_path / "run", *flags)] == [1, 2, 3]


def test_a_non_finite_gradient_skips_the_step_and_a_run_of_them_stops(tmp_path, data, monkeypatch, untouched):
    at_step(monkeypatch, [1, 3, 4], lambda policy: list(policy.parameters())[-1].grad.fill_(math.nan))
    with pytest.raises(UserError, match="step 4: 2 non-finite gradients in a row"):
        train("sft", data, tmp_path / "run", "--max_steps", 5, "--save_steps", 1, "--max_skipped_steps", 2)
    assert [line["grad_norm"] is None for line in metrics(tmp_path / "run")] == [True, False, True]
    assert identical(weights(tmp_path / "run/checkpoint-1"), untouched)
    assert not identical(weights(tmp_path / "run/checkpoint-2"), untouched)


def test_fp16_scales_the_loss_and_backs_off_on_overflow(tmp_path, monkeypatch):
    data = rows_file(tmp_path, [row("0", "Find it")])
    flags = ["--save_steps", 1, "--max_grad_norm", 0, "--max_steps"]
    train("sft", data, tmp_path / "fp32", *flags, 1, model=TEXT)
    at_step(monkeypatch, [2], lambda policy: list(policy.parameters())[-1].grad.fill_(math.inf))
    train("sft", data, tmp_path / "fp16", *flags, 2, "--precision", "fp16", model=TEXT)
    assert 0 < relative_error(first_gradient(tmp_path / "fp16"), first_gradient(tmp_path / "fp32")) < 0.01
    states = [json.loads((tmp_path / f"fp16/checkpoint-{step}/state.json").read_text()) for step in (1, 2)]
    assert [state["loss_scale"]["scale"] for state in states] == [1024, 512]


def test_wandb_gets_every_step_and_a_resumed_run_keeps_its_id(tmp_path, data, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    for steps in (1, 2):
        train(
            "grpo",
            data,
            tmp_path / "run",
            "--max_steps",
            steps,
            "--resume",
            "--wandb_project",
            "test",
            "--eval_data",
            data,
        )
    wandb.teardown()
    files = sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert {path.stem for path in files} == {"run-" + json.loads((tmp_path / "run/run.json").read_text())["id"]}
    assert all(key in path.read_bytes() for path in files for key in (b"rollout/logprob_gap", b"eval/rows/iou_f1"))
    assert [b"rollouts/group_" in path.read_bytes() for path in files].count(True) == 1
    layers = [json.loads(path.read_text()) for path in (tmp_path / "run/wandb").rglob("*.boxes2D.json")]
    targets = [box["position"] for one in layers if one["class_labels"] == {"0": "target"} for box in one["box_data"]]
    assert targets and all(box == {"minX": 0.1, "minY": 0.2, "maxX": 0.5, "maxY": 0.75} for box in targets)


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--model", "random:nothing"], "unknown model random:nothing"),
        (["--model", "/no/such/folder"], "cannot load the model /no/such/folder"),
        (["--model", TEXT], "row 1: the row has an image"),
        (["--num_generations", 1], "at least 2"),
        (["--load_in_4bit"], "needs --lora_rank"),
        (["--vllm_sleep"], "--vllm_sleep"),
        (["--data", "missing.jsonl"], "missing.jsonl"),
    ],
)
def test_bad_flags_are_refused(tmp_path, data, flags, message):
    with pytest.raises(UserError, match=message):
        train("grpo", data, tmp_path / "run", *flags)


def test_a_corrupt_image_is_named_before_the_model_loads(tmp_path, data, monkeypatch):
    monkeypatch.setattr(Policy, "__init__", None)
    os.truncate(tmp_path / "wide.png", 200)
    with pytest.raises(UserError, match="rows.jsonl, row 2: .*wide.png"):
        train("sft", data, tmp_path / "run")


def test_an_epoch_sees_each_row_once_with_a_photos_questions_side_by_side():
    rows = [row(str(i), f"{i % 10}.png", "Find it") for i in range(80)]
    order = DataOrder(rows, batch_size=16, seed=0, together=4)
    epochs = [[i for step in range(first, first + 5) for i in order[step]] for first in (1, 6)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(80)) and epochs[0] != epochs[1]
    assert all(len({i % 10 for i in epochs[0][at : at + 4]}) == 1 for at in range(0, 80, 4))


def test_processes_are_balanced_by_tokens_not_by_rows(tmp_path):
    heavy = row("heavy", *(photo(tmp_path, name) for name in "abcd"), "Find it")
    rows = [heavy, *(row(str(i), photo(tmp_path, str(i)), "Find it", answer="[]") for i in range(5))]
    assert balance(rows, make_policy().encoder, 2) in ([[0, 1], [2, 3, 4, 5]], [[0], [1, 2, 3, 4, 5]])


def test_a_collapsing_reward_and_a_runaway_kl_are_warned_of():
    watch = HealthMonitor()
    said = [
        m
        for step in range(60)
        for m in watch.check({"step": step, "reward": 0.8 if step < 30 else 0.1, "kl": step / 50}, 0.1)
    ]
    assert len(said) == 2 and "collapsing" in said[0] and "runaway KL" in said[1]


def test_a_loader_worker_has_one_thread_also_where_vllm_has_disabled_the_setting(monkeypatch):
    class Threads:
        def __getitem__(self, _):
            return torch.get_num_threads()

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(torch, "set_num_threads", lambda _: None)
            assert list(prefetch(Threads(), range(2), workers=1)) == [1, 1]
    finally:
        torch.set_num_threads(before)


@both
def test_accelerates_own_settings_do_not_bend_the_gradient(tmp_path, data, script, monkeypatch):
    flags = ["--max_steps", 1, "--max_grad_norm", 0]
    train(script, data, tmp_path / "plain", *flags)
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    train(script, data, tmp_path / "launched", *flags)
    assert identical(first_gradient(tmp_path / "launched"), first_gradient(tmp_path / "plain"))
