"""finetune.sh through two rounds of the tiny model. But for the run that is killed, its stages run in this process."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import pytest
from PIL import Image

from nanoground.data.rows import read_rows
from nanoground.errors import UserError
from nanoground.parser import check_flags
from scripts import finetune
from tests.data_helpers import write
from tests.train_helpers import LFM2, ROOT, metrics

EXPORT = ["--source", "yolo", "--input", "export", "--shares", "70", "0", "30"]
TRAINING, SCORING = ["sft", "val-sft", "grpo", "val-grpo"], ["test", "labelled"]


def add_photos(folder, numbers):
    for number in numbers:
        name = f"{number * 7919 % 1000}-photo"
        Path(folder, "images").mkdir(parents=True, exist_ok=True)
        Image.effect_noise((8, 8), 80).resize((64, 64)).save(Path(folder, "images", f"{name}.png"))
        write(Path(folder, "labels", f"{name}.txt"), f"{number % 2} 0.5 0.5 0.4 0.4\n")


def photos(rows):
    return {Path(image) for row in read_rows(rows) for image in row.images}


def fix_label(photo):
    write(photo.parents[1] / f"labels/{photo.stem}.txt", "0 0.3 0.3 0.2 0.2\n")


def flags_of(run):
    return json.loads(Path(run, "run.json").read_text())["flags"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add_photos("export", range(20))
    add_photos("new", range(50, 52))
    write(Path("export/classes.txt"), "cone\ncube\n")
    monkeypatch.setenv("MODEL", LFM2)
    monkeypatch.setenv("FLAGS", "--max_completion_length 4 --rollout transformers --dataloader_num_workers 0")
    monkeypatch.setenv("TRAIN_FLAGS", "--max_steps 1")
    monkeypatch.setenv("GRPO_FLAGS", "--prompts_per_step 2 --num_generations 2 --no-mask_truncated_completions")


@pytest.fixture
def stubbed(project, monkeypatch):
    """A round in which the model's stages only parse their flags and leave their files. It returns those that ran."""
    ran = {}

    def run(script, *words):
        stage, words = import_module(script.removesuffix(".py")), list(map(str, words))
        if script == "prepare_data.py":
            return stage.main(words)
        check_flags(args := stage.build_parser().parse_args(words))
        folder = Path(args.output_dir)
        ran[folder.name] = args
        write(folder / "best/nanoground.json", str(time.time_ns()))
        if "STOPPED" not in os.environ:
            write(folder / finetune.LAST_FILE[script], {"complete": True, "val": {"best_f1": {"min_score": 0.25}}})

    def one_round(out="run"):
        ran.clear()
        finetune.main(Path(out), Path("new/images"), EXPORT)
        return dict(ran)

    monkeypatch.setattr(finetune, "run", run)
    return one_round


def test_a_change_redoes_what_depends_on_it_and_deletes_nothing(stubbed, monkeypatch):
    first = stubbed()
    assert list(first) == TRAINING + SCORING and not stubbed()
    assert first["sft"].data == first["grpo"].data and first["grpo"].eval_data == ["run/data/val.parquet"]
    assert (first["labelled"].model, first["labelled"].min_score) == ("run/grpo/best", 0.25)
    assert first["sft"].image_transforms == ["crop"]

    write(Path("run/labelled/labels/mine.txt"), "corrected by the user")
    add_photos("new", [50])  # other pixels under the same name
    assert list(stubbed()) == ["labelled"] and len(list(Path("run").glob("earlier-*/labelled/labels/mine.txt"))) == 1
    fix_label(min(photos("run/data/test.parquet")))
    assert list(stubbed()) == ["test"]
    write(Path("mine.py"), "one version")
    monkeypatch.setenv("GRPO_FLAGS", "--reward mine.py::reward:0.5")
    assert list(stubbed()) == ["grpo", "val-grpo", *SCORING] and not stubbed()
    write(Path("mine.py"), "another")
    assert list(stubbed()) == ["grpo", "val-grpo", *SCORING]
    fix_label(min(photos("run/data/sft.parquet")))
    assert list(stubbed()) == TRAINING + SCORING


def test_a_stopped_trainer_is_resumed_in_place(stubbed, monkeypatch):
    monkeypatch.setenv("STOPPED", "1")
    with pytest.raises(UserError, match="sft.py was stopped"):
        stubbed()
    monkeypatch.delenv("STOPPED")
    assert stubbed()["sft"].resume and not any(Path("run").glob("earlier-*"))


def test_without_grpo_and_without_lora(stubbed, monkeypatch):
    monkeypatch.setenv("SKIP_GRPO", "1")
    monkeypatch.setenv("LORA_RANK", "0")
    ran = stubbed()
    assert list(ran) == ["sft", "val-sft", *SCORING]
    assert ran["sft"].lora_rank == 0 and ran["labelled"].model == "run/sft/best"


def test_it_moves_neither_its_own_inputs_nor_a_strangers_files(stubbed, monkeypatch):
    write(Path("theirs/data/notes.txt"), "kept")
    with pytest.raises(UserError, match="theirs is not empty"):
        stubbed("theirs")
    with pytest.raises(UserError, match="would be labelled too"):
        stubbed("new/images/run")
    stubbed()
    monkeypatch.setenv("MODEL", "run/grpo/best")
    with pytest.raises(UserError, match="Give each round its own folder"):
        stubbed()


@pytest.mark.slow
def test_two_rounds_after_a_kill_in_the_first_stage(project, monkeypatch):
    first, second = Path("round 1"), Path("round 2")
    command = [ROOT / "scripts/finetune.sh", first, "new/images", *EXPORT]
    variables = os.environ | {"PYTHON": sys.executable, "OWN_VENV": ""}
    with subprocess.Popen(command, env=variables, start_new_session=True) as killed:
        while not (first / "data.partial/.lock").exists():
            assert killed.poll() is None
            time.sleep(0.001)
        os.killpg(killed.pid, signal.SIGKILL)
    write(first / "data.partial/sft.parquet", "half of it")

    monkeypatch.setattr(finetune, "run", lambda script, *words: import_module(script[:-3]).main(list(map(str, words))))
    finetune.main(first, Path("new/images"), EXPORT)
    assert flags_of(first / "grpo")["model"] == str(first / "sft/best")
    assert [line["step"] for line in metrics(first / "grpo") if "eval/val/iou_f1" in line] == [0, 1]
    assert json.loads((first / "labelled/summary.json").read_text())["photos"] == 2

    trained = photos(first / "data/sft.parquet")
    fix_label(min(trained))
    shutil.copytree("new", "export", dirs_exist_ok=True)
    add_photos("export", range(20, 30))
    monkeypatch.setenv("MODEL", str(first / "grpo/best"))
    finetune.main(second, Path("new/images"), EXPORT)
    assert flags_of(second / "sft")["model"] == str(first / "grpo/best")
    answers = [json.loads(row.solution) for row in read_rows(second / "data/sft.parquet")]
    assert [{"label": "cone", "bbox": [0.2, 0.2, 0.4, 0.4]}] in answers
    assert trained < photos(second / "data/sft.parquet") and not trained & photos(second / "data/test.parquet")
    scores = json.loads((second / "test/scores.json").read_text())["test"]
    assert scores["n"] == len(read_rows(second / "data/test.parquet"))
