"""The commands, as users type them: --help, the quick start, the check before a long run, the wheel."""

import json
import os
import re
import shlex
import shutil
import site
import statistics
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import evaluate
import grpo
import prepare_data
from nanoground.__main__ import STAGE_COMMANDS, TOOL_COMMANDS
from nanoground.data.rows import read_rows
from nanoground.data.trained_photos import TrainedPhotos
from nanoground.errors import UserError
from scripts import summary
from tests.data_helpers import write
from tests.train_helpers import LFM2, ROOT, metrics, mixed_rows, rows_file, train


def run(*command, cwd=None, **environment):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"} | environment
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("stage", ["prepare_data", "prepare_evals", "evaluate"])
def test_help_does_not_wait_for_torch(stage):
    command = [sys.executable, "-X", "importtime", "-m", "nanoground", stage, "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "--output" in done.stdout and not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


def test_a_mistake_is_one_line_without_a_traceback(tmp_path):
    (tmp_path / "rows.jsonl").touch()
    command = [sys.executable, ROOT / "grpo.py", "--data", "rows.jsonl", "--output_dir", "run"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "error: rows.jsonl: the file is empty: it holds no rows\n")
    assert not (tmp_path / "run").exists()


def test_the_quick_starts_table_and_picture_tell_an_empty_answer_from_an_unreadable_one(tmp_path, capsys):
    scenes = "--source synthetic --num_scenes 4 --tasks refer --negatives 1 --no-format_hint --shares 0 0 1"
    prepare_data.main([*scenes.split(), "--output", str(tmp_path / "data")])
    shutil.copy(tmp_path / "data/test.parquet", tmp_path / "data/val.parquet")
    rows = list(read_rows(tmp_path / "data/test.parquet"))
    worst = [row for row in rows if row.solution != "[]"][-1]
    corner = '[{"label": "a", "bbox": [0, 0, 0.01, 0.01]}]'
    models = {
        "start": lambda row: "noise",
        "sft": lambda row: corner if row is worst or row.solution == "[]" else row.solution,
        "vote": lambda row: "[]",
        "grpo": lambda row: row.solution,
    }
    for stage, model in models.items():
        lines = [{"data": data, "id": row.id, "completion": model(row)} for data in ("val", "test") for row in rows]
        answers = write(tmp_path / f"{stage}.jsonl", "\n".join(map(json.dumps, lines)))
        flags = ["--predictions", answers, "--data", *tmp_path.glob("data/[tv]*.parquet")]
        flags += ["--baseline", tmp_path / "eval-sft"] * (stage in ("vote", "grpo"))
        evaluate.main([*map(str, flags), "--output_dir", str(tmp_path / f"eval-{stage}")])
    capsys.readouterr()

    summary.main(tmp_path)
    said = capsys.readouterr().out
    assert re.findall(r"(\d) of 4\n", said) == ["0", "0", "4", "4"]
    assert f"GRPO      IoU-F1 +{5 / len(rows):.3f} (+" in said and "the vote  IoU-F1 -" in said
    shown = summary.rows_to_show(rows, summary.read_answers(tmp_path, "sft"))
    assert len({row.id for row in shown}) == 6 and shown[0] is worst and shown[-1].solution == "[]"
    captions = [summary.caption_of(shown[-1], model(shown[-1])) for model in models.values()]
    assert captions == ["no readable answer", "wrong: not there", "right: [ ]", "right: [ ]"]
    assert summary.caption_of(worst, '[{"label": "a", "bbox": [0.5, 0, 0.1, 1]}]') == "no valid box"
    assert (tmp_path / "boxes.png").exists()


@pytest.mark.slow
def test_the_quick_start_runs_through(tmp_path):
    out = tmp_path / "my run"
    short = {"SFT_FLAGS": "--max_steps 100", "GRPO_FLAGS": "--max_steps 3"}
    said = run(ROOT / "scripts/quickstart.sh", out, "--num_scenes", 200, cwd=tmp_path, **short)
    assert "SFT with the vote" in said and "after GRPO" in said and len(said.splitlines()) <= 60
    start, sft, vote, grpo = (
        json.loads((out / f"eval-{stage}/scores.json").read_text())["test"]
        for stage in ("start", "sft", "vote", "grpo")
    )
    assert start["parse_rate"] == 0 and min(sft["parse_rate"], vote["parse_rate"], grpo["parse_rate"]) > 0.9
    assert grpo["false_alarms"]["questions"] > 0
    logs = [log.read_bytes() for log in out.glob("logs/*.log")]
    assert len(logs) == 7 and not any(b"\r" in log or b"\x1b" in log for log in logs)  # no bars, no escape codes
    assert (out / "boxes.png").exists()


@pytest.mark.slow
@pytest.mark.realdata
def test_the_quick_start_augments_real_photos_and_without_a_test_split_scores_val(real_data, tmp_path):
    for folder in ("Annotations", "JPEGImages"):
        (tmp_path / "cells" / folder).mkdir(parents=True)
        for file in sorted((real_data / "bccd/BCCD" / folder).iterdir())[:20]:
            shutil.copy(file, tmp_path / "cells" / folder)
    names = sorted(path.stem for path in tmp_path.glob("cells/Annotations/*"))
    for split, own in {"train": names[:16], "val": names[16:]}.items():
        write(tmp_path / f"cells/ImageSets/Main/{split}.txt", "\n".join(own))
    short = {"SFT_FLAGS": "--max_steps 2"}
    short["GRPO_FLAGS"] = "--max_steps 1 --prompts_per_step 2 --max_completion_length 8 --no-mask_truncated_completions"
    cells = ["--source", "voc", "--input", "cells", "--labels", "WBC"]
    said = run(ROOT / "scripts/quickstart.sh", "out", *cells, cwd=tmp_path, **short)
    assert "these are its validation photos" in said and said.endswith("The model is out/grpo/best\n")
    chose, reported = (
        {Path(row.images[0]).stem for row in read_rows(tmp_path / f"out/data/{split}.parquet")}
        for split in ("val", "test")
    )
    assert chose <= set(names[:16]) and reported <= set(names[16:])
    for stage in ("sft", "grpo"):
        flags = json.loads((tmp_path / "out" / stage / "run.json").read_text())["flags"]
        assert flags["image_transforms"] == ["crop", "flip"] and flags["eval_data"] == ["out/data/val.parquet"]


@pytest.mark.slow
def test_grpo_teaches_counting_with_the_tag_and_exact_match_rewards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scenes = "--source synthetic --tasks count --shapes square --num_scenes 1500 --answer_tag answer"
    prepare_data.main(shlex.split(f"{scenes} --output data"))
    common = "--max_completion_length 12 --save_steps 0"
    flags = f"{common} --max_steps 60 --batch_size 16 --learning_rate 2e-3 --adam_beta2 0.95"
    train("sft", "data/sft.parquet", "sft", *flags.split())
    rewards = "--reward tag_format exact_match --think_tag '' --rollout transformers"
    flags = f"{common} {rewards} --max_steps 80 --prompts_per_step 8 --num_generations 8 --learning_rate 2e-4"
    grpo.main(shlex.split(f"--model sft/final --data data/grpo.parquet --output_dir grpo {flags}"))
    lines = metrics(tmp_path / "grpo")
    first, last = (
        {
            key: statistics.mean(line[key] for line in part)
            for key in ("reward", "reward/exact_match", "reward/tag_format")
        }
        for part in (lines[:10], lines[-10:])
    )
    print(first, last)
    assert last["reward"] > first["reward"] + 0.1
    evaluate.main(shlex.split(f"--model grpo/final --data data/test.parquet --output_dir eval {rewards}"))
    assert json.loads((tmp_path / "eval/scores.json").read_text())["test"]["reward/exact_match"] > 0.3  # chance is 0.2


@pytest.mark.slow
def test_the_check_before_a_long_run_passes_on_a_cpu(tmp_path):
    flags = ["--model", LFM2, "--data", rows_file(tmp_path), "--max_completion_length", 6, "--rollout", "transformers"]
    flags += ["--eval_data", "rows.jsonl", "--eval_mode", "sidecar"]  # the long run's own flags
    output = run(ROOT / "scripts/gpu_check.sh", *flags, "--no-mask_truncated_completions", cwd=tmp_path)
    assert output.count("\nok  ") == 5 and "s a step" in output and "hours" in output


@pytest.mark.vllm
def test_the_check_of_a_machine_passes_on_a_cpu(tmp_path):
    run(ROOT / "scripts/gpu_check.sh", cwd=tmp_path)
    report = json.loads((tmp_path / "runs/gpu-check/gpu_check.json").read_text())
    assert report["ok"] and report["speed_against_trl"] > 0 and len(report["ours"]["time/step"]) == 2
    assert [len(report[engine]["checks"]) for engine in ("transformers", "vllm")] == [4 * 5 + 1, 5]
    assert "aten::" in (tmp_path / "runs/gpu-check/profile.txt").read_text()


def test_the_check_of_a_machine_says_what_is_missing_and_fails_with_a_check(tmp_path, monkeypatch, capsys):
    from scripts import gpu_report

    failed = {"checks": [{"check": "tree against plain", "value": 1.0, "ok": False}]}
    monkeypatch.setattr(gpu_report, "find_spec", lambda name: name not in ("vllm", "trl"))
    monkeypatch.setattr(gpu_report, "run_process", lambda *_: failed)
    monkeypatch.setattr(gpu_report, "run_side", lambda *_: {"folder": "", "time/step": [1.0], "peak_gb": 1.0})
    with pytest.raises(UserError, match="a check failed"):
        gpu_report.main(tmp_path)
    said, report = capsys.readouterr().out, json.loads((tmp_path / "gpu_check.json").read_text())
    assert "vLLM is not installed" in said and "TRL is not installed" in said and "ours: 1.00 s a step" in said
    assert not report["ok"] and report["speed_against_trl"] is None


def test_the_rows_of_the_machines_check_train_without_imagehash(tmp_path, monkeypatch):
    from scripts.benchmark.data import mixed_data

    monkeypatch.setitem(sys.modules, "imagehash", None)
    assert len(TrainedPhotos.load(LFM2, read_rows(mixed_data(tmp_path, 2))).photos) == 5


@pytest.mark.slow
def test_the_wheel_runs_from_another_folder(tmp_path):
    def unwanted(folder, names):  # at the top only: nanoground/data is code
        return [name for name in names if Path(folder) == ROOT and name.startswith((".", "runs", "data", "build"))]

    source = shutil.copytree(ROOT, tmp_path / "source", ignore=unwanted)
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    names = [name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name]
    code = [path for path in (ROOT / "nanoground").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert {name for name in names if "/stages/" not in name} == {path.relative_to(ROOT).as_posix() for path in code}
    scripts = {*STAGE_COMMANDS, "utils", *(f"scripts/{name}" for name in TOOL_COMMANDS)}
    assert {name for name in names if "/stages/" in name} == {f"nanoground/stages/{name}.py" for name in scripts}

    # A new environment, which borrows the heavy dependencies.
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/nanoground"
    run(sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", wheel)
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(site.getsitepackages()[0])
    shutil.rmtree(source)
    assert "--output" in run(command, "prepare_data", "--help", cwd=tmp_path)
    flags = ["--model", LFM2, "--data", rows_file(tmp_path, mixed_rows(tmp_path)[:1]), "--output_dir", "run"]
    flags += ["--rollout", "transformers", "--max_completion_length", 4, "--no-mask_truncated_completions"]
    flags += ["--max_steps", 1, "--prompts_per_step", 1]
    watch = ["--eval_data", "rows.jsonl", "--eval_mode", "sidecar", "--include_trained"]
    run(python, "-m", "accelerate.commands.launch", "-m", "nanoground", "grpo", *flags, *watch, cwd=tmp_path)
    assert metrics(tmp_path / "run")[-1]["eval/rows/n"] == 1
    for name in ("utils", "evaluate", "sft", "scripts"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('the user has a file of this name')")

    assert "see compare.png" in run(command, "compare_runs", "run", cwd=tmp_path)
    assert "--steps" in run(python, "-m", "nanoground", "grpo_or_sft", "--help", cwd=tmp_path)
    # finetune checks every script's flags, and starts the installed prepare_data.py, which finds no export.
    words = [command, "finetune", "round", "small.png", "--source", "yolo", "--input", "no-export"]
    done = subprocess.run(words, cwd=tmp_path, env=os.environ | {"MODEL": LFM2}, capture_output=True, text=True)
    assert done.stdout.endswith("== prepare_data.py\n") and "no-export: no such file" in done.stderr

    source = (ROOT / "grpo.py").read_text().replace("log.write(step, meter,", "log.write(step, meter, mine=7,")
    (tmp_path / "my_grpo.py").write_text(source)
    run(python, "my_grpo.py", *flags, "--output_dir", "copy", cwd=tmp_path)
    assert metrics(tmp_path / "copy")[0]["mine"] == 7
    assert json.loads((tmp_path / "copy/run.json").read_text())["script"]["path"] == str(tmp_path / "my_grpo.py")
    program = "from nanoground import load_detector\n"
    program += "detector = load_detector('run/final', rollout='transformers', max_completion_length=4)\n"
    assert "'query': 'red circle'" in run(python, "-c", program + "print(*detector.predict('small.png'))", cwd=tmp_path)
