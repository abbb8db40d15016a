"""The experiment behind the manual's advice: its crops, interval and stopping rule, and what sees the test rows."""

import json
import shlex
import sys
from contextlib import nullcontext
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import utils
from nanoground.data.chats import image_part, text_part
from nanoground.data.rows import Row
from scripts.results import grpo_or_sft
from scripts.results.dense_crops import SIDE, corners_of
from tests.data_helpers import photo, voc_xml, write


def row_on(path, *boxes, **columns):
    answer = json.dumps([{"label": "cell", "bbox": box} for box in boxes])
    question = {"role": "user", "content": [text_part("Find cell"), image_part(str(path))]}
    return Row(str(path), [question, {"role": "assistant", "content": [text_part(answer)]}], "voc", columns)


def test_a_corner_has_the_box_of_the_mark_in_it(tmp_path):
    image = Image.new("RGB", (640, 480))
    image.paste("white", (384, 336, 576, 432))
    image.save(tmp_path / "a.png")
    *others, last = corners_of(row_on(tmp_path / "a.png", [0.6, 0.7, 0.9, 0.9]), tmp_path / "crops")
    assert [row.solution for row in others] == ["[]"] * 3 and last.columns == {"photo": "a.png"}
    mark = Image.open(last.images[0]).convert("L").point(lambda value: 255 * (value > 127)).getbbox()
    assert utils.parse_boxes(last.solution)[0]["bbox"] == pytest.approx(np.array(mark) / SIDE, abs=1 / SIDE)


def test_more_crops_of_the_same_photos_do_not_narrow_the_interval():
    after, before = np.random.default_rng(0).random((2, 3, 20))
    whole = grpo_or_sft.paired([row_on(f"{i}.jpg") for i in range(20)], after, before)
    crops = [row_on(f"{i}-{corner}.jpg", photo=f"{i}.jpg") for i in range(20) for corner in range(4)]
    assert grpo_or_sft.paired(crops, after.repeat(4, 1), before.repeat(4, 1)) == whole
    assert whole.startswith(f"{after.mean() - before.mean():+.3f} (")


def test_rounds_end_with_the_first_that_gains_too_little(tmp_path, monkeypatch):
    val = {"round-1": 0.3, "round-2": 0.4, "round-3": 0.404, "round-4": 0.9}
    monkeypatch.setattr(grpo_or_sft.Run, "train", lambda run, *_: run)
    monkeypatch.setattr(grpo_or_sft.Run, "val", property(lambda run: val[run.path.name]))
    assert [run.val for run in grpo_or_sft.converge(tmp_path, 1, max_rounds=8)] == [0.3, 0.4, 0.404]


def test_every_trial_parses_and_both_arms_have_as_many():
    import grpo
    import sft

    for script in (sft, grpo):
        parser, trials = script.build_parser(), grpo_or_sft.TRIALS[script.__name__]
        settings = {str(parser.parse_args(["--data=a", "--output_dir=b", *trial.split()])) for trial in trials}
        assert len(settings) == 4


@pytest.mark.slow
def test_only_the_start_and_the_chosen_trials_see_the_test_rows(tmp_path, monkeypatch, capsys):
    for number in range(6):
        photo(tmp_path / f"BCCD/JPEGImages/{number}.jpg", number)
        write(tmp_path / f"BCCD/Annotations/{number}.xml", voc_xml(f"{number}.jpg", [("RBC", (10, 5, 40, 20))]))
    for split, names in {"train": "0\n1", "val": "2\n3", "test": "4\n5"}.items():
        write(tmp_path / f"BCCD/ImageSets/Main/{split}.txt", names)
    short = ["--batch_size 2 --learning_rate 1e-4", "--batch_size 2 --learning_rate 1e-3"]
    monkeypatch.setattr(grpo_or_sft, "TRIALS", {"sft": short, "grpo": ["--no-mask_truncated_completions --beta 0"]})
    monkeypatch.setattr(grpo_or_sft, "EVERY_STAGE", grpo_or_sft.EVERY_STAGE + " --max_completion_length 4")
    monkeypatch.setattr(grpo_or_sft, "ThreadPoolExecutor", lambda _: nullcontext(SimpleNamespace(map=map)))
    monkeypatch.setattr(
        grpo_or_sft, "run_stage", lambda script, words, _: import_module(script[:-3]).main(list(map(str, words)))
    )
    flags = shlex.split("--cones . --sets red-cells --seeds 0 --seconds 0.1 --round_steps 1 --max_rounds 1")
    monkeypatch.setattr(sys, "argv", ["grpo_or_sft", str(tmp_path / "out"), "--bccd", str(tmp_path / "BCCD"), *flags])
    grpo_or_sft.main()
    assert capsys.readouterr().out.count("| red-cells |") == 2
    tested = {path.parent.name for path in tmp_path.glob("out/red-cells/*/test")}
    assert tested == {"round-1", "sft-0-seed-0", "grpo-0-seed-0"}
    assert (tmp_path / "out/red-cells/sft-1-seed-0/val/scores.json").exists()
