"""Rows, checkpoints, runs and evaluations as each release wrote them: the archives are named by its commit.

In each, a very small LFM2-VL took two steps of SFT and two of GRPO with LoRA, and was evaluated.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

import evaluate
import sft
from nanoground.data.rows import read_rows
from tests.train_helpers import metrics, relative_error, weights


@pytest.fixture(autouse=True, params=sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda path: path.name)
def project(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nanoground.training.log.plot_curves", lambda *_: None)


def losses(lines):
    return [line["loss"] for line in lines if line["step"] > 0]


def test_rows_open_whole():
    rows = [row for split in ("sft", "grpo", "test") for row in read_rows(f"data/{split}.parquet")]
    assert sorted(int(Path(row.images[0]).stem) for row in rows) == list(range(12))
    assert all(
        json.loads(row.solution)[0]["label"] == ("dog", "cat")[int(Path(row.images[0]).stem) % 2] for row in rows
    )


@pytest.mark.parametrize("stage", ["sft", "grpo"])
def test_a_run_resumes_with_its_stored_flags_and_ends_on_the_weights_that_it_had_reached(stage):
    expected, first, lines = weights(f"{stage}/final"), weights(f"{stage}/checkpoint-1"), metrics(stage)
    assert relative_error(first, weights(f"{stage}/checkpoint-2")) > 1e-3
    for name in ("final", "checkpoint-2"):
        shutil.rmtree(f"{stage}/{name}")
    __import__(stage).main(f"--data data/{stage}.parquet --output_dir {stage} --resume".split())
    assert relative_error(weights(f"{stage}/final"), expected) < 1e-5
    assert losses(metrics(stage)) == pytest.approx(losses(lines), abs=1e-5)


def test_a_stored_run_keeps_its_values_where_the_scripts_defaults_have_been_edited(monkeypatch, capsys):
    expected, parser = weights("sft/final"), sft.build_parser()
    for name in ("final", "checkpoint-2"):
        shutil.rmtree(f"sft/{name}")
    parser.set_defaults(learning_rate=0.5, weight_decay=0.5, batch_size=64)
    monkeypatch.setattr(sft, "build_parser", lambda: parser)
    sft.main(["--data=data/sft.parquet", "--output_dir=sft", "--resume"])
    assert relative_error(weights("sft/final"), expected) < 1e-5
    assert "--learning_rate 0.01, --weight_decay 0.0" in capsys.readouterr().out


def test_a_model_gives_its_stored_answers_and_they_serve_as_a_baseline():
    flags = "--model grpo/final --data data/test.parquet --max_completion_length 6 --rollout transformers"
    evaluate.main(f"{flags} --baseline eval --output_dir again".split())
    then, now = (
        [json.loads(line)["completion"] for line in Path(folder, "predictions.jsonl").read_text().splitlines()]
        for folder in ("eval", "again")
    )
    assert now == then and all(now)
    assert json.loads(Path("again/scores.json").read_text())["test"]["baseline"]["difference"]["iou_f1"] == 0
