import csv
import json
import shutil
import tarfile
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import evaluate
from examples import counting
from nanoground.errors import UserError
from nanoground.training import pipeline
from nanoground.training.origin import write_origin
from scripts import compare_runs, grpo_or_sft
from tests.train_helpers import NOISY, ROOT, metrics, photo, row, rows_file, train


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


def test_only_held_out_scores_on_the_same_rows_are_compared(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(compare_runs, "draw", lambda *_, **__: None)
    for seed, (name, hashes) in enumerate({"resumed": ["old", "new"], "new": ["new"] * 2, "old": ["old"] * 2}.items()):
        lines = metrics(stored_run(Path(name), seed, [0.9, 0.5]))
        text = "".join(json.dumps(line | {"eval_hash": rows}) + "\n" for line, rows in zip(lines, hashes))
        Path(name, "metrics.jsonl").write_text(text)
    compare_runs.main(["resumed", "new", "old"])
    said = capsys.readouterr()
    assert "resumed, seed 0: best eval/val/iou_f1 0.500" in said.out and "resumed: the held-out scores" in said.err
    assert "mean of 2: 0.700" in said.out and "2. eval_data val.jsonl (old)" in said.out


def stored_evaluation(name, run, iou_f1, *flags, checkpoint="best", data_hash="test rows", **metrics):
    model = Path(run, checkpoint)
    model.mkdir(parents=True, exist_ok=True)
    write_origin(Path(name), evaluate.build_parser().parse_args(["--model", str(model), "--output_dir", name, *flags]))
    metrics["iou_f1"] = iou_f1
    scores = {"n": 9, "data_hash": data_hash, "intervals": dict.fromkeys(metrics), **metrics}
    Path(name, "scores.json").write_text(json.dumps({"test": scores}))
    return name


@pytest.fixture
def three_seeds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [stored_run(tmp_path / f"run{seed}", seed, [0.5]) for seed in range(3)]
    return [stored_evaluation(f"e{seed}", run, score) for seed, (run, score) in enumerate(zip(runs, [0.4, 0.5, 0.9]))]


def csv_table(capsys, *words):
    compare_runs.main([*words, "--format", "csv"])
    said = capsys.readouterr()
    return list(csv.DictReader(said.out.splitlines())), said.err


def test_evaluations_give_the_mean_and_the_sample_deviation_over_their_runs_seeds(three_seeds, capsys):
    other = stored_evaluation("other", stored_run(Path("run-beta"), 0, [0.5], beta=0.01), 0.25)
    for run in Path().glob("run*"):  # an evaluation does not depend on its run's folder
        shutil.rmtree(run)
    compare_runs.main([*three_seeds, other])
    assert capsys.readouterr().out.splitlines() == [
        "| data | setting | seeds | iou_f1 | folders |",
        "|---|---|---|---|---|",
        "| test | beta 0 | 3 | 0.600 ± 0.265 | e0, e1, e2 |",
        "| test | beta 0.01 | 1 | 0.250 | other |",
    ]
    table, warnings = csv_table(capsys, *three_seeds, other)
    assert [(line["iou_f1 mean"], line["iou_f1 std"]) for line in table] == [("0.6", "0.264575"), ("0.25", "")]
    assert not warnings


@pytest.mark.parametrize(
    "difference", ["checkpoint", "reading", "test rows", "training rows", "start", "resumed", "same seed", "no run"]
)
def test_an_evaluation_that_differs_by_more_than_the_seed_is_never_averaged_in(three_seeds, capsys, difference):
    run_flags = {"training rows": {"data_hash": "edited"}, "start": {"model": "runs/sft/best"}}.get(difference, {})
    run = stored_run(Path("run3"), 0 if difference == "same seed" else 3, [0.5], **run_flags)
    record = Path(run, "run.json")
    if difference == "resumed":
        record.write_text(json.dumps(json.loads(record.read_text()) | {"changes": [{"step": 1, "change": "--beta"}]}))
    if difference == "no run":
        record.unlink()
    options = {"checkpoint": {"checkpoint": "final"}, "test rows": {"data_hash": "others"}}.get(difference, {})
    stored_evaluation("e3", run, 0.0, *(["--lenient"] if difference == "reading" else []), **options)
    table, warnings = csv_table(capsys, *three_seeds, "e3")
    assert [(line["folders"], line["iou_f1 mean"]) for line in table] == [("e0, e1, e2", "0.6"), ("e3", "0")]
    assert ("the same rows" in warnings) == (difference == "test rows")


def test_evaluations_without_a_record_stand_alone_until_a_group_joins_them(three_seeds, capsys):
    for folder in three_seeds:
        Path(folder, "origin.json").unlink()
    table, warnings = csv_table(capsys, *three_seeds)
    assert [line["setting"] for line in table] == three_seeds and "--group" in warnings
    compare_runs.main(["e2", "--group", "a|<b>", "e0", "e1"])
    assert capsys.readouterr().out.splitlines()[2:] == [
        r"| test | a\|\<b> | 2 | 0.450 ± 0.071 | e0, e1 |",
        "| test | e2 | 1 | 0.900 | e2 |",
    ]


@pytest.mark.parametrize("archive", sorted(ROOT.glob("tests/stored/*.tar.xz")), ids=lambda path: path.name)
def test_the_evaluations_of_earlier_releases_are_read(archive, tmp_path, capsys):
    with tarfile.open(archive) as files:
        files.extractall(tmp_path, filter="data")
    (line,), _ = csv_table(capsys, str(tmp_path / "eval"))
    assert float(line["iou_f1 mean"]) == json.loads((tmp_path / "eval/scores.json").read_text())["test"]["iou_f1"]


def test_a_metric_that_one_seed_lacks_has_no_mean(three_seeds, capsys):
    stored_evaluation("e0", "run0", 0.4, recall=0.7)
    (line,), warnings = csv_table(capsys, *three_seeds)
    assert "recall mean" not in line and "e1 has no recall" in warnings


@pytest.mark.parametrize(
    "words, message",
    [
        ("e0 run0", "one kind at a time"),
        ("e0 --output table.png", "is printed"),
        ("run0 --format csv", "is for evaluations"),
        ("--group e0 e1 e2", "give a name"),
        ("--group mine e0 e1 ./e0", "twice"),
    ],
)
def test_a_comparison_that_cannot_be_meant_is_refused(three_seeds, words, message):
    with pytest.raises(UserError, match=message):
        compare_runs.main(words.split())


def test_grpo_and_more_sft_start_alike_get_equal_time_and_are_paired(tmp_path, monkeypatch, capsys):
    def in_process(script, words):
        started.append(script)
        script.main(list(map(str, words)))

    monkeypatch.setattr("nanoground.training.log.plot_curves", lambda *_: None)
    monkeypatch.setattr(pipeline, "run_script", in_process)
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
    monkeypatch.setenv("SFT_FLAGS", "--weight_decai 1")
    with pytest.raises(SystemExit):
        grpo_or_sft.main([*map(str, words), "--output_dir", str(out), "--steps", "4"])
    assert len(started) == 6 and not any(out.glob("earlier-*"))

    used = {arm: json.loads((out / arm / "run.json").read_text())["flags"] for arm in ("sft", "grpo")}
    assert [(own["learning_rate"], own["image_transforms"]) for own in used.values()] == [
        (1e-4, ["flip"]),
        (2e-5, ["flip"]),
    ]
    seconds = {arm: [line["time/step"] for line in metrics(out / arm)] for arm in ("grpo", "pace", "sft")}
    assert len(seconds["sft"]) == max(1, round(sum(seconds["grpo"]) * 16 / sum(seconds["pace"][4:])))
    assert "on 3 photos, with one seed, the two cannot be told apart, and neither is" in capsys.readouterr().out

    compare_runs.main([str(out / "val-sft"), str(out / "val-grpo"), "--format", "csv"])
    table = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [(line["data"], line["seeds"], line["iou_f1 mean"]) for line in table] == [("rows", "1", "0")] * 2
    assert "script sft.py" in table[0]["setting"] and "script grpo.py" in table[1]["setting"]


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
