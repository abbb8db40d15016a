import json
import sys
from pathlib import Path

import pytest

from nanoground.data.rows import read_rows
from nanoground.errors import UserError
from nanoground.evaluation.grading import score
from tests.evaluation.test_report import page_data
from tests.rewards.test_rewards import build
from tests.stages.test_evaluate import HALF, in_scratch, record, run, scores_in, write  # noqa: F401
from tests.stages.test_utils import A, B, answer

C = [0.7, 0.0, 0.9, 0.1]


def with_lines(records, lines, *flags, out="out"):
    return run(records, {}, "--predictions", write("lines.jsonl", lines), *flags, out=out)


def cats_and_dogs(**columns):
    return [
        record("p/cat", answer(A, B, label="cat"), ["p.png"], "Find cat", **columns),
        record("q/dog", answer(A, label="dog"), ["q.png"], "Find dog", **columns),
        record("q/cat", "[]", ["q.png"], "Find cat", **columns),
    ]


LINES = [
    {"id": "p/cat", "completion": answer(A, A, B), "scores": [0.9, 0.8, 0.5]},
    {"id": "q/dog", "completion": answer([0.1, 0.2, 0.4, 0.45], label="any"), "scores": [0.6]},  # an IoU of 0.625
    {"id": "q/cat", "completion": answer(C), "scores": [0.7]},
]


def test_precision_recall_and_map_worked_by_hand():
    scores = with_lines(cats_and_dogs(), LINES)
    cat = (51 * 1 + 50 * 0.5) / 101  # right, twice the same, a false alarm, right
    assert (scores["precision"], scores["recall"]) == (3 / 5, 1)
    assert [scores["map@0.5"], scores["map@0.5:0.95"]] == pytest.approx([(cat + 1) / 2, (cat + 0.3) / 2])
    assert list(scores["by_class"]["cat"].values()) == pytest.approx([2, 4, 0.5, 1, cat, cat])
    assert scores["false_alarms"] == {"questions": 1, "with_boxes": 1, "rate": 1}
    assert page_data()["scores"]["test"]["by_class"].keys() == {"cat", "dog"}
    assert run(cats_and_dogs(), {}, "--predictions", "out/predictions.jsonl", out="again") == scores


def test_map_is_null_without_scores_and_a_box_may_hold_its_own(capsys, monkeypatch):
    plain = [{"id": line["id"], "completion": line["completion"]} for line in LINES]
    scores = with_lines(cats_and_dogs(), plain)
    assert scores["map@0.5"] is scores["map@0.5:0.95"] is None and scores["recall"] == 1 and not capsys.readouterr().err
    assert with_lines(cats_and_dogs(), [*LINES[:2], plain[2]], out="some")["map@0.5"] is None
    assert "1 boxes have no score (the first in 'q/cat')" in capsys.readouterr().err
    own = [{"id": "q/dog", "completion": [{"bbox": A, "score": 0.4}]}]
    assert with_lines(cats_and_dogs(), own, out="own")["map@0.5"] == pytest.approx(0.5)
    with pytest.raises(UserError, match='row 1: "scores" must hold a number for each of the 3 boxes'):
        with_lines(cats_and_dogs(), [LINES[0] | {"scores": [0.5]}], out="bad")
    monkeypatch.setitem(sys.modules, "pycocotools.coco", None)
    assert with_lines(cats_and_dogs(), LINES, out="bare")["map@0.5"] is None
    assert "mAP needs pycocotools" in capsys.readouterr().err


def test_a_detection_set_has_a_question_for_every_class_of_every_photo(capsys):
    scores = with_lines(cats_and_dogs(task="voc"), LINES)
    assert scores["absent"]["unasked"] == 1 and "mAP of test are too high" in capsys.readouterr().err
    lines = [*LINES, {"id": "p/dog", "completion": answer(A), "scores": [0.99]}]
    whole = with_lines(cats_and_dogs(task="voc"), lines, out="whole")
    assert whole["by_class"]["dog"]["map@0.5"] == pytest.approx(0.5) and whole["false_alarms"]["with_boxes"] == 2
    assert (whole["n"], whole["iou_f1"]) == (3, scores["iou_f1"]) and not capsys.readouterr().err
    assert len(Path("whole/predictions.jsonl").read_text().splitlines()) == 3
    assert run(cats_and_dogs(task="voc"), {}, "--predictions", "whole/predictions.jsonl", out="again") == whole


def test_where_one_question_asks_for_all_classes_the_labels_count():
    items = [{"label": "cat", "bbox": A}, {"label": "dog", "bbox": B}]
    given = [{"label": " CAT", "bbox": A}, {"label": "cat", "bbox": B}, {"label": "emu", "bbox": B}]
    scores = run([record("p", json.dumps(items), question="Find every object (cat, dog)")], {"p": json.dumps(given)})
    table = {name: (own["precision"], own["recall"]) for name, own in scores["by_class"].items()}
    assert table == {"cat": (0.5, 1), "dog": (None, 0), "(no class)": (0, None)} and scores["precision"] == 1 / 3


@pytest.mark.parametrize("question", ["Find every object (K, k)", "Detect the kings."])
def test_swapped_labels_score_nothing_in_evaluation_or_in_training(question):
    records = [record(name, answer(A, label=name), question=question) for name in "Kk"]
    given = {"K": answer(A, label="k"), "k": answer(A, label="K")}
    swapped = run(records, given)
    assert [swapped[name] for name in ("acc@0.5", "mean_iou", "iou_f1", "ciou_f1", "precision", "recall")] == [0] * 6
    assert swapped["blind"]["iou_f1"] == 0.5
    assert score(read_rows("test.jsonl", check_images=False), list(given.values()), build())["iou_f1"] == 0
    assert run(records, {name: answer(A, label=name) for name in "Kk"}, out="right")["iou_f1"] == 1


def test_an_unreadable_box_for_an_absent_class_is_a_false_alarm():
    given = {"cut": answer(A)[:-9], "bare": json.dumps({"bbox": A}), "prose": "There is none.", "right": "[]"}
    assert run([record(name, "[]") for name in given], given)["false_alarms"] == {
        "questions": 4,
        "with_boxes": 2,
        "rate": 0.5,
    }


def test_a_box_in_the_wrong_image_is_no_hit():
    records = [record("a", answer(A, image_id=1), ["p.png", "q.png"])]
    lines = [{"id": "a", "completion": [{"bbox": A, "image_id": 0}, {"bbox": A, "image_id": 1}], "scores": [0.9, 0.1]}]
    scores = with_lines(records, lines)
    assert (scores["precision"], scores["map@0.5"]) == pytest.approx((0.5, 0.5))


def test_the_blind_baseline_is_the_best_constant_box():
    targets = [[0.1 + 0.01 * i, 0.1, 0.8 + 0.02 * (i % 5), 0.9 - 0.03 * (i % 3)] for i in range(20)]
    records = [record(i, answer(box)) for i, box in enumerate(targets)] + [record("none", "[]")]
    blind = run(records, {0: "[]"})["blind"]
    scores = [
        run(records, dict.fromkeys([*range(20), "none"], answer(box)), "--report_rows", "0", out=f"out{i}")["iou_f1"]
        for i, box in enumerate([blind["bbox"], *targets[6:14]])
    ]
    assert blind["iou_f1"] == scores[0] >= max(scores) > 0.7 and blind["acc@0.5"] == 1
    assert run([record("none", "[]")], {"none": "[]"}, out="empty")["blind"] is None
