"""A run that cannot learn stops, and stored work is neither lost nor trusted blindly."""

import os
import shutil
import stat
import subprocess
import sys

import pytest

from nanoground.errors import UserError
from nanoground.training import checkpoints
from tests import train_helpers
from tests.train_helpers import CONSTANT, ROOT, TEXT, arguments, identical, metrics, row, rows_file, train, weights


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("nanoground.training.log.plot_curves", lambda *_: None)


@pytest.fixture
def data(tmp_path):
    return rows_file(tmp_path, [row(str(i), "Find it") for i in range(4)])


@pytest.mark.parametrize("script", ["sft", "grpo"])
@pytest.mark.parametrize("steps, taken", [(1, 1), (50, 2)])
def test_a_run_whose_rows_are_all_dropped_fails_and_blocks_no_retry(tmp_path, data, script, steps, taken):
    with pytest.raises(UserError, match="all . rows so far were dropped.*over --max_prompt_length 3"):
        train(script, data, tmp_path / "run", "--max_steps", steps, "--max_prompt_length", 3, model=TEXT)
    assert len(metrics(tmp_path / "run")) == taken and not (tmp_path / "run/final").exists()
    assert len(train(script, data, tmp_path / "run", "--max_steps", 1, model=TEXT)) == 1


def test_twenty_steps_without_a_token_end_the_run_also_across_a_resume(tmp_path, data):
    flags = ["--mask_truncated_completions", "--max_completion_length", 1, "--top_k", 1, "--resume", "--beta", 0]
    with pytest.raises(UserError, match="step 12: 12 steps in a row scored no token"):  # which is the whole run
        train("grpo", data, tmp_path / "run", *flags, "--max_steps", 12, "--save_steps", 5, model=TEXT)
    assert not (tmp_path / "run/final").exists()
    with pytest.raises(UserError, match="step 20: 20 steps in a row scored no token"):
        train("grpo", data, tmp_path / "run", *flags, "--max_steps", 99, model=TEXT)


def test_equal_rewards_and_a_rate_of_zero_stop_nothing(tmp_path, data, monkeypatch):
    monkeypatch.setattr(train_helpers, "NOISY", CONSTANT)
    flags = ["--max_steps", 21, "--learning_rate", 0, "--max_completion_length", 1, "--beta", 0]
    assert {line["grad_norm"] for line in train("grpo", data, tmp_path / "run", *flags, model=TEXT)} == {0}
    assert (tmp_path / "run/final").exists()


def test_answers_that_cannot_be_written_are_counted_with_the_length_that_fits(tmp_path, capsys):
    data = rows_file(tmp_path, [row(str(n), "Count", answer="7" * n) for n in (5, 9, 6)])
    train("grpo", data, tmp_path / "run", "--max_steps", 0, model=TEXT)
    said = capsys.readouterr().err
    assert "2 of 3 answers are longer than --max_completion_length 6" in said and "10 would fit" in said
    train("grpo", data, tmp_path / "more", "--max_steps", 0, "--max_completion_length", 10, model=TEXT)
    assert "longer" not in capsys.readouterr().err


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


def test_damage_that_keeps_the_size_is_seen_and_an_only_checkpoint_is_not_given_up(tmp_path, data, capsys):
    run, flags = tmp_path / "run", ["--max_steps", 2, "--save_steps", 1, "--resume"]
    train("sft", data, run, *flags, model=TEXT)
    expected = weights(run / "final")
    shutil.rmtree(run / "final")
    flip_a_bit(run / "checkpoint-2/model.safetensors")
    train("sft", data, run, *flags, model=TEXT)
    assert "does not match its checksum" in capsys.readouterr().err and identical(weights(run / "final"), expected)

    def refused(message):
        before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
        with pytest.raises(UserError, match=f"(?s){message}.*Nothing was deleted"):
            train("sft", data, run, *flags, model=TEXT)
        assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}

    flip_a_bit(run / "final/model.safetensors")
    flip_a_bit(run / "checkpoint-2/optimizer.safetensors")
    (run / "checkpoint-1/state.json").write_text('{"format_version": 1}')
    refused("no checkpoint is complete")
    for step in (1, 2):
        shutil.rmtree(run / f"checkpoint-{step}")
    refused("final: model.safetensors does not match")


def test_every_file_follows_the_umask(tmp_path, data):
    before = os.umask(0o027)
    try:
        train("sft", data, tmp_path / "run", "--max_steps", 1, "--lora_rank", 2, model=TEXT)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "run").rglob("*")} == {0o640, 0o750}


@pytest.mark.parametrize("script", ["sft", "grpo"])
def test_save_minutes_counts_from_the_last_save(tmp_path, data, monkeypatch, script):
    class Clock:
        @staticmethod
        def monotonic():  # a minute a step
            log = tmp_path / "run/metrics.jsonl"
            return 60 * len(metrics(log.parent)) if log.exists() else 0

    monkeypatch.setattr("nanoground.training.checkpointing.time", Clock)
    train(script, data, tmp_path / "run", "--max_steps", 7, "--save_steps", 0, "--save_minutes", 2.5, model=TEXT)
    assert checkpoints.saved_steps(tmp_path / "run") == [3, 6]


def test_training_needs_no_library_of_one_source_or_flag(tmp_path, data):
    absent = "vllm datasets wandb trl ijson defusedxml peft matplotlib json_repair openai"
    code = f"""
import sys
sys.modules.update(dict.fromkeys("{absent}".split()))
import grpo, prepare_data, sft
from nanoground.errors import UserError
prepare_data.main(["--source=synthetic", "--num_scenes=9", "--output={tmp_path}/data"])
sys.modules["imagehash"] = None  # the rows come with their photos' fingerprints
grpo.main({arguments("grpo", tmp_path / "data/grpo.parquet", tmp_path / "grpo", "--max_steps=1", "--rollout=auto")})
for flag in ("--wandb_project=a", "--lora_rank=2"):
    try:
        sft.main({arguments("sft", data, tmp_path / "sft", model=TEXT)} + [flag])
    except UserError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and (tmp_path / "grpo/final").is_dir(), done.stderr
    assert "--wandb_project needs wandb" in done.stdout and "LoRA needs peft" in done.stdout
    assert "needs matplotlib" in done.stderr


def test_a_log_file_gets_plain_lines_of_progress_and_no_bar(tmp_path, data, monkeypatch, capfd):
    monkeypatch.setattr("nanoground.training.log.SECONDS_BETWEEN_LINES", 0)
    train("sft", data, tmp_path / "run", "--max_steps", 2, model=TEXT)
    output = "".join(capfd.readouterr())
    assert "sft: step 2 of 2, loss=" in output and "\r" not in output and "\x1b" not in output
