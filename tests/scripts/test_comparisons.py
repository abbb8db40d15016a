import json
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from examples import counting
from nanoground.errors import UserError
from scripts import compare_runs, finetune, grpo_or_sft
from tests.train_helpers import NOISY, metrics, photo, row, rows_file, train


def stored_run(folder, seed, scores, data_hash="rows", **flags):
    folder.mkdir()
    flags = {"model": "random:x", "data": "rows.jsonl", "eval_data": ["val.jsonl"], "beta": 0} | flags
    flags |= {"seed": seed, "output_dir": str(folder), "metric_for_best_model": None}
    record = {"format_version": 1, "stage": "grpo", "flags": flags, "data_hash": data_hash, "model_hash": str(seed)}
    (folder / "run.json").write_text(json.dumps(record))
    lines = [{"step": step, "loss": 1.0, "eval/val/iou_f1": score} for step, score in enumerate(scores, 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder.name


def test_seeds_become_one_line_in_their_range_and_other_runs_stand_apart(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runs = [stored_run(tmp_path / "a0", 0, [0.2, 0.6, 0.5]), stored_run(tmp_path / "a1", 1, [0.4, 0.8])]
    runs += [stored_run(tmp_path / "b", 0, [0.1], beta=0.01), stored_run(tmp_path / "c", 1, [None], "edited")]
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda figure, *a, **k: (figures.append(figure), save(figure, *a, **k)))
    compare_runs.main(runs)
    assert capsys.readouterr().out.splitlines() == [
        "1. data rows.jsonl, beta 0",
        "   a0, seed 0: best eval/val/iou_f1 0.600, at step 2",
        "   a1, seed 1: best eval/val/iou_f1 0.800, at step 2",
        "   mean of 2: 0.700, from 0.600 to 0.800",
        "2. data rows.jsonl, beta 0.01",
        "   b, seed 0: best eval/val/iou_f1 0.100, at step 1",
        "3. data rows.jsonl (edited), beta 0",
        "   c, seed 1: no held-out score",
        "see compare.png",
    ]
    axes = figures[0].axes[0]
    assert list(axes.lines[0].get_ydata()) == pytest.approx([0.3, 0.7, 0.5]) and Path("compare.png").exists()
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == {0.2, 0.4, 0.5, 0.6, 0.8}
    for words, message in ((["a0", "."], "not a trainer's"), (["a0", "--output", "a0/run.json"], "name a .png")):
        with pytest.raises(UserError, match=message):
            compare_runs.main(words)


def test_grpo_and_more_sft_start_alike_get_equal_time_and_are_paired(tmp_path, monkeypatch, capsys):
    def in_process(script, *words):
        started.append(script)
        sys.modules[script.removesuffix(".py")].main(list(map(str, words)))

    import evaluate  # noqa: F401

    monkeypatch.setattr("nanoground.training.log.plot_curves", lambda *_: None)
    monkeypatch.setattr(finetune, "run", in_process)
    files, started, out = {}, [], tmp_path / "out"
    for name in ("train", "val"):
        (folder := tmp_path / name).mkdir()
        rows = [row(f"{name}{i}", photo(folder, f"{name}{i}"), "Find red circle") for i in range(3)]
        files[name] = rows_file(folder, rows)
    train("sft", files["train"], tmp_path / "first", "--max_steps", 1, "--image_transforms", "flip")
    monkeypatch.setenv("FLAGS", "--max_completion_length 4 --rollout transformers --dataloader_num_workers 0")
    monkeypatch.setenv("GRPO_FLAGS", f"--reward {NOISY} --no-mask_truncated_completions")
    words = ["--model", tmp_path / "first/final", "--data", files["train"], "--eval_data", files["val"]]
    for _ in range(2):
        grpo_or_sft.main([*map(str, words), "--output_dir", str(out), "--steps", "3"])
    assert len(started) == 6  # the second call found everything done

    used = {arm: json.loads((out / arm / "run.json").read_text())["flags"] for arm in ("sft", "grpo")}
    assert [(own["learning_rate"], own["image_transforms"]) for own in used.values()] == [
        (1e-4, ["flip"]),
        (2e-5, ["flip"]),
    ]
    seconds = {arm: [line["time/step"] for line in metrics(out / arm)] for arm in ("grpo", "pace", "sft")}
    assert len(seconds["sft"]) == max(1, round(sum(seconds["grpo"]) * 16 / sum(seconds["pace"][4:])))
    assert "on 3 photos, with one seed, the two cannot be told apart, and neither is" in capsys.readouterr().out


@pytest.mark.parametrize(
    "interval, verdict", [([0.01, 0.2], "GRPO wins."), ([-0.2, -0.01], "SFT wins."), (None, "apart.")]
)
def test_the_verdict_follows_the_interval_with_recall_and_false_alarms_beside_it(interval, verdict):
    change = {"iou_f1": 0.1, "recall": -0.25, "photos": 9, "intervals": {"iou_f1": interval, "recall": [-0.3, -0.2]}}
    own = {"iou_f1": 0.5, "recall": 0.75, "false_alarms": {"with_boxes": 2, "questions": 7}}
    text = grpo_or_sft.report({"a": own, "b": own, "c": own | {"iou_f1": 0.6, "baseline": {"difference": change}}})
    assert text.endswith(verdict) and "-0.300 to -0.200" in text and " 2 of 7" in text


def test_a_count_is_read_apart_from_its_form():
    said = ["3", "3.", "4", "There are three circles.", "3\nThe answer is: 4", "13", "2, 3 or 4", "none"]
    assert counting.lenient(said, ["3"] * 8) == [1, 1, 0, 1, 1, 0, 0, 0]
    assert counting.form(said) == [1, 1, 1, 0, 0, 1, 0, 0]
