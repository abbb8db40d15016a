"""Scores by the size of the targets, and by a column of the user's."""

import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import evaluate
from nanoground.errors import UserError
from nanoground.evaluation.groups import size_of
from tests.evaluation.test_detection import convert, scored
from tests.stages.test_evaluate import in_scratch, record, run, scores_in, write  # noqa: F401
from tests.stages.test_utils import A, B, answer

SMALL, MEDIUM, LARGE = [0.9, 0.9, 0.95, 0.95], [0.6, 0.1, 0.8, 0.3], [0.1, 0.1, 0.5, 0.5]


def test_a_box_on_a_bound_has_the_larger_size_wherever_it_lies():
    assert {size_of([x / 10, 0.3, (x + 1) / 10, 0.4]) for x in range(10)} == {"medium"}
    assert {size_of([x / 10, 0, (x + 1) / 10, 1]) for x in range(10)} == {"large"} == {size_of([0, 0, 1, 1])}
    assert size_of([0, 0, 0.1, 0.0999]) == "small"


def test_a_loss_on_small_targets_shows_though_the_whole_score_stays(capsys):
    targets = {f"s{i}": SMALL for i in range(20)} | {f"l{i}": LARGE for i in range(20)}
    records = [record(name, answer(box)) for name, box in targets.items()] + [record("none", "[]")]
    run(records, {name: answer(SMALL) for name in targets}, out="old")
    capsys.readouterr()
    scores = run(records, {name: answer(LARGE) for name in targets}, "--baseline", "old")

    small, medium, large = scores["by_size"].values()
    assert [small["area"], medium["area"], large["area"]] == [[0, 0.01], [0.01, 0.1], [0.1, 1]]
    assert (small["n"], small["acc@0.5"], small["click"], small["recall"]) == (20, 0, 0, 0)
    assert (large["n"], large["acc@0.5"], large["intervals"]["acc@0.5"]) == (20, 1, [1, 1])
    assert (medium["n"], medium["targets"], medium["intervals"]) == (0, 0, {})
    change = scores["baseline"]["difference"]
    assert change["acc@0.5"] == 0 and change["by_size"]["large"]["recall"] == 1
    assert change["by_size"]["small"]["intervals"]["acc@0.5"] == [-1, -1]
    assert "  recall by size: small 0.000 of 20, large 1.000 of 20\n" in capsys.readouterr().out


def test_a_small_target_among_large_ones_counts_in_the_recall_of_its_own_size():
    other_large = [0.1, 0.55, 0.5, 0.95]
    by_size = run([record("a", answer(LARGE, SMALL, other_large))], {"a": answer(LARGE, other_large)})["by_size"]
    assert (by_size["large"]["n"], by_size["large"]["iou_f1"], by_size["large"]["recall"]) == (1, 0.8, 1)
    assert (by_size["small"]["n"], by_size["small"]["targets"], by_size["small"]["recall"]) == (0, 1, 0)


def test_one_size_prints_no_line_and_text_has_no_sizes(capsys):
    assert run([record("a", answer(MEDIUM))], {"a": answer(MEDIUM)})["by_size"]["medium"]["click"] == 1
    assert "by_size" not in run([record("a", "3", [])], {"a": "3"}, out="text")
    assert "by size" not in capsys.readouterr().out


def test_map_by_size_is_pycocotools_own():
    rng = np.random.default_rng(0)
    places = [[5, 5, 18, 19], [30, 5, 21, 22], [60, 5, 40, 40], [110, 5, 62, 61], [5, 80, 65, 66], [90, 90, 100, 100]]
    rows = convert([[{"bbox": box} for box in places[i % 2 :]] for i in range(6)])
    answers = {
        row.id: [((box + rng.uniform(-3, 3, 4)).tolist(), rng.random()) for box in rng.permutation(places)[:5]]
        for row in rows
    }
    truth = COCO("data/test.labels.json")
    image_ids = {Path(image["file_name"]).name: image["id"] for image in truth.imgs.values()}
    results = [
        {"image_id": image_ids[Path(row.images[0]).name], "category_id": 1, "bbox": box, "score": score}
        for row in rows
        for box, score in answers[row.id]
    ]
    oracle = COCOeval(truth, truth.loadRes(results), "bbox")
    oracle.params.areaRng = [[0, 40_000], [0, 400], [400, 4000], [4000, 40_000]]  # the photos are 200 by 200
    oracle.evaluate(), oracle.accumulate(), oracle.summarize()
    by_size = scored(answers)["by_size"]
    assert [group["map@0.5:0.95"] for group in by_size.values()] == pytest.approx(oracle.stats[3:6])
    assert len(set(oracle.stats[3:6])) == 3 and by_size["medium"]["intervals"]["map@0.5:0.95"]


def test_each_value_of_a_column_gets_its_scores_and_its_paired_change(capsys):
    records = [record(i, answer(A), ui="icon" if i < 30 else " text ", task="gui") for i in range(40)]
    run(records, {i: answer(B) for i in range(40)}, out="old")
    given = {i: answer(A if i % 2 or i >= 30 else B) for i in range(40)}
    scores = run(records, given, "--by", "ui", "task", "--baseline", "old")

    icon, text = scores["by_ui"]["icon"], scores["by_ui"]["text"]
    assert (icon["n"], icon["click"], text["n"], text["click"]) == (30, 0.5, 10, 1)
    assert icon["intervals"]["click"] == pytest.approx([0.32, 0.68], abs=0.03)  # 1.96 · √(0.25 / 30)
    assert scores["baseline"]["difference"]["by_ui"]["text"]["intervals"]["click"] == [1, 1]
    printed = capsys.readouterr().out
    assert "  click by ui: icon 0.500 of 30, text 1.000 of 10\n" in printed and "click by task: gui 0.625" in printed


def test_every_row_is_in_one_group_whatever_its_cell_holds(capsys):
    cells = [7, 7.0, "7", 0, 0.5, True, None, "", float("nan"), ["a", "b"], "é", "x", "y"]
    records = [record(i, "3", [], level=cell) for i, cell in enumerate(cells)] + [record("lacking", "3", [])]
    groups = run(records, {0: "3"}, "--by", "level")["by_level"]
    sizes = {"7": 3, "0": 1, "0.5": 1, "true": 1, "(none)": 4, '["a", "b"]': 1, "é": 1, "x": 1, "y": 1}
    assert {name: group["n"] for name, group in groups.items()} == sizes
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "by level" in line)
    assert line.startswith("  reward by level: (none) 0.000 of 4, 7 0.333 of 3") and "and 4 more" in line


def test_a_column_that_one_of_two_files_lacks_is_no_error():
    files = [write("x.jsonl", [record("a", "[]", ui="icon")]), write("y.jsonl", [record("b", "[]")])]
    given = write("given.jsonl", [{"id": name, "completion": "[]"} for name in "ab"])
    evaluate.main(["--predictions", given, "--data", *files, "--by", "ui", "--output_dir", "out"])
    assert [list(scores["by_ui"]) for scores in scores_in("out").values()] == [["icon"], ["(none)"]]


@pytest.mark.parametrize(
    ("column", "message"),
    [("UI", "no row has that column. The rows have size, task, ui"), ("size", "always has by_size")],
)
def test_a_column_that_cannot_be_used_is_refused_before_the_model_loads(column, message):
    write("test.jsonl", [record("a", "3", [], ui="icon", size="XL")])
    with pytest.raises(UserError, match=message):
        evaluate.main(["--model", "no-such-folder/", "--data", "test.jsonl", "--by", column, "--output_dir", "out"])
    assert not Path("out").exists()


def test_the_blind_answer_is_the_empty_one_where_most_targets_are_absent(capsys):
    records = [record("a", answer(A))] + [record(name, "[]") for name in "bcd"]
    scores = run(records, dict.fromkeys("abcd", json.dumps([])))
    assert scores["blind"]["empty_iou_f1"] == scores["iou_f1"] == 0.75
    assert "always answers [], has iou_f1 0.750" in capsys.readouterr().out
