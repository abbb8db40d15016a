import pytest
import torch
from transformers import AutoModelForImageTextToText

from nanoground.errors import UserError
from nanoground.model import memory
from nanoground.model.random_models import config_and_processor
from nanoground.model.trainable import TrainablePolicy
from tests.train_helpers import LFM2, make_policy, mixed_rows, photo, row, rows_file, train


@pytest.fixture
def on_an_h100():
    def policy(*flags):
        policy = make_policy(LFM2, "--precision", "bf16", *flags)
        with torch.device("meta"):
            policy.model = AutoModelForImageTextToText.from_config(config_and_processor("random:lfm2-vl-1.6b")[0])
        policy.world.device, policy.world.free_memory = torch.device("cuda"), 85e9
        return policy

    return policy


def test_on_a_gpu_an_unset_budget_is_what_fits(on_an_h100, tmp_path, capsys):
    def budget(engine, *flags):
        return memory.fit_token_budget(on_an_h100(*flags), mixed_rows(tmp_path), engine, 1024)

    assert 2048 < budget(21e9) < budget(0) and budget(0, "--max_tokens_per_batch", 2048) == 2048
    assert "warning" not in capsys.readouterr().err
    fitting = budget(40e9)
    assert 256 <= fitting < 2048 and "--max_tokens_per_batch" not in capsys.readouterr().err
    assert budget(40e9, "--max_tokens_per_batch", 2048) == 2048
    assert f"Lower --max_tokens_per_batch to {fitting}" in capsys.readouterr().err
    assert budget(60e9) == 256 and "--lora_rank" in capsys.readouterr().err


def test_on_a_cpu_an_unset_budget_shrinks_to_fit_and_never_grows(tmp_path, monkeypatch):
    policy, rows = make_policy(), mixed_rows(tmp_path)
    assert memory.fit_token_budget(policy, rows, 0) == 2048
    room = memory.estimate(policy).peak(1000, 1000) / memory.USABLE
    monkeypatch.setattr(memory, "capacity", lambda _: room)
    assert memory.fit_token_budget(policy, rows, 0) == 768


def test_the_longest_row_is_named_before_the_first_step(on_an_h100, tmp_path, capsys):
    rows = [row(str(i), "Find it") for i in range(100)]
    rows[37] = row("long", *[photo(tmp_path, "a")] * 200, "Find it")
    memory.fit_token_budget(on_an_h100(), rows, 21e9, 1024)
    said = capsys.readouterr().err
    assert "row long: its 4," in said and "--max_prompt_length" in said and "--gradient_checkpointing" in said


@pytest.mark.parametrize(
    "budget, message",
    [
        (1, r"on .*row 2 \(id two\).* alone.\nDrop such rows with --max_prompt_length"),
        (999, "--max_tokens_per_batch from 999"),
    ],
)
def test_running_out_of_memory_names_the_row_and_the_flag(tmp_path, monkeypatch, budget, message):
    real = TrainablePolicy.forward

    def forward(policy, batch):
        if any(sample.prompt.row.id == "two" for sample in batch.samples):
            raise torch.OutOfMemoryError
        return real(policy, batch)

    monkeypatch.setattr(TrainablePolicy, "forward", forward)
    with pytest.raises(UserError, match=message):
        train("sft", rows_file(tmp_path), tmp_path / "run", "--batch_size", 5, "--max_tokens_per_batch", budget)


def test_a_model_that_does_not_fit_at_all_names_the_flags(monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(TrainablePolicy, "to", full)
    with pytest.raises(UserError, match="no room for the model's weights: see --lora_rank"):
        make_policy()
