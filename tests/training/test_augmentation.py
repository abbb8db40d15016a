"""--image_transforms in the loader and the trainers."""

import json
import random
from dataclasses import replace

import pytest

import sft
from nanoground.data.targets import format_target
from nanoground.data.transforms import View
from nanoground.errors import UserError
from nanoground.model.tree import number_features
from nanoground.parser import check_flags
from nanoground.rewards.weighted import Rewards
from nanoground.training import log
from nanoground.training.loader import DataOrder, Loader
from tests.data.test_transforms import ALL, CAT, mark_in, marked
from tests.train_helpers import LFM2, QWEN, identical, make_policy, row, rows_file, train, weights

REQUIRED = ["--data=rows", "--output_dir=run"]


@pytest.fixture(autouse=True)
def no_plot(monkeypatch):
    monkeypatch.setattr(log, "plot_curves", lambda *_: None)


def pets(folder):
    """Three rows on one photo, of which one names a side; and one on another."""
    (a, (cat, dog)), (b, (owl,)) = (
        marked(folder / f"{labels[0]}.png", random.Random(2), labels) for labels in (["cat", "dog"], ["owl"])
    )
    asked = [(a, "the cat", cat), (a, "the dog", dog), (a, "the left dog", dog), (b, "the owl", owl)]
    return [row(text, path, f"Find {text}", answer=format_target([box])) for path, text, box in asked]


@pytest.mark.parametrize("model", [LFM2, QWEN])
def test_any_number_of_processes_sees_the_same_pixels_with_the_boxes_on_them(tmp_path, model):
    rows, policy = pets(tmp_path), make_policy(model, "--image_transforms", *ALL, "--image_transforms_strength", 1)
    order = DataOrder(rows, 4, 0)
    dataset = Loader(rows, order, policy, range(0), Rewards(policy.args))

    def prompts(step, processes):
        found = {}
        for policy.world.rank in range(processes):
            policy.world.size = processes
            found |= {prompt.row.id: prompt for prompt in dataset[step][0]}
        return found

    plain = {prompt.row.id: prompt for prompt in policy.encoder.encode_all(rows)}
    steps = [prompts(step, 1) for step in (1, 2, 3)]
    for step, alone in enumerate(steps, 1):
        assert len(number_features(list(alone.values()))[0]) == 2  # the tree holds each photo once
        for name, prompt in prompts(step, 4).items():
            (image,), (same,), (box,) = prompt.images, alone[name].images, json.loads(prompt.row.solution)
            assert image.pil.tobytes() == same.pil.tobytes() and prompt.answer == alone[name].answer
            assert mark_in(image.pil, box["label"]) == pytest.approx(box["bbox"], abs=0.03)
            assert prompt.ids == plain[name].ids
            encoded = policy.encoder.encode_all([prompt.row], load=lambda _, pil=image.pil: pil)[0].images[0]
            assert (encoded.inputs["pixel_values"] == image.inputs["pixel_values"]).all()  # what an engine is sent
    assert len(number_features([alone["the owl"] for alone in steps])[0]) == 3  # two views never pass for one


def test_a_missing_photo_drops_its_row_with_the_cause(tmp_path):
    rows = [row("0", str(tmp_path / "gone.png"), "Find the cat", answer=CAT)]
    policy = make_policy(LFM2, "--image_transforms", *ALL)
    prompts, (reason,) = Loader(rows, DataOrder(rows, 1, 0), policy, range(0), None)[1]
    assert not prompts and "is missing" in reason


def test_sft_counts_the_rows_left_alone_resumes_exactly_and_evaluates_unchanged_photos(tmp_path, monkeypatch):
    rows = pets(tmp_path)
    rows.append(row("count", marked(tmp_path / "c.png", random.Random(0), ["cat"])[0], "How many?", answer="1"))
    data, shown, show = rows_file(tmp_path, rows), [], View.show
    common = ["--batch_size", 5, "--lr_scheduler_type", "constant", "--resume"]
    flags = [*common, "--image_transforms", "crop", "flip", "color"]
    monkeypatch.setattr(View, "show", lambda *values: (shown.append(1), show(*values))[1])
    lines = train("sft", data, tmp_path / "whole", *flags, "--max_steps", 2, "--eval_data", data)
    assert len(shown) == 2 * 3 and lines[-1]["eval/rows/n"] == 5
    for steps in (1, 2):
        train("sft", data, tmp_path / "parts", *flags, "--max_steps", steps)
    assert identical(weights(tmp_path / "whole/final"), weights(tmp_path / "parts/final"))
    (plain,) = train("sft", data, tmp_path / "plain", *common, "--max_steps", 1)
    added = {name.removeprefix("transforms/"): lines[0][name] for name in lines[0].keys() - plain.keys()}
    assert added == {"left_alone": 1, "no_colour": 1, "no_crop": 1, "no_flip": 4} and plain["loss"] != lines[0]["loss"]
    with pytest.raises(UserError, match="--image_transforms was"):
        train("sft", data, tmp_path / "parts", *common, "--max_steps", 3, "--image_transforms", "flip")


def test_grpos_rewards_get_the_moved_boxes_unless_a_column_holds_boxes(tmp_path, capsys):
    cat, *_, owl = pets(tmp_path)
    rows, seen = [cat, replace(owl, columns={"box": [1, 2, 3, 4]})], tmp_path / "seen.json"
    (tmp_path / "spy.py").write_text(
        "import json, pathlib\n"
        "def spy(solution, id, images, **_):\n"
        f"    pathlib.Path({str(seen)!r}).write_text(json.dumps(sorted(set(zip(id, solution)))))\n"
        "    return [0.0] * len(id)\n"
    )
    flags = ["--max_steps", 1, "--image_transforms", "crop", "--reward", f"{tmp_path}/spy.py::spy"]
    (line,) = train("grpo", rows_file(tmp_path, rows), tmp_path / "run", *flags)
    (_, moved), (_, unmoved) = json.loads(seen.read_text())  # one for each group
    assert moved != cat.solution and unmoved == owl.solution
    assert line["transforms/left_alone"] == 1 and line["rollout/logprob_gap"] < 1e-3
    assert "spy gets moved boxes, but the unchanged images" in capsys.readouterr().err


def test_a_transform_that_most_rows_rule_out_is_warned_of(tmp_path, capsys):
    train("sft", rows_file(tmp_path), tmp_path / "run", "--max_steps", 0, "--image_transforms", "flip", "colour")
    said = capsys.readouterr().err
    assert "100% of the rows get no colour" in said and "row 1, it names a colour" in said and "no flip" not in said


def test_a_strength_needs_transforms():
    with pytest.raises(UserError, match="needs --image_transforms"):
        check_flags(sft.build_parser().parse_args([*REQUIRED, "--image_transforms_strength=1"]))
