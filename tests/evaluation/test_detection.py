import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import evaluate
import prepare_data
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
    cat = (51 * 1 + 50 * 2 / 3) / 101  # right, a repeat that is dropped, a false alarm, right
    assert (scores["precision"], scores["recall"], scores["boxes"]["repeats"]) == (3 / 4, 1, 1)
    assert [scores["map@0.5"], scores["map@0.5:0.95"]] == pytest.approx([(cat + 1) / 2, (cat + 0.3) / 2])
    assert list(scores["by_class"]["cat"].values()) == pytest.approx([2, 3, cat, cat, 2 / 3, 1])
    assert scores["by_task"] == {} and scores["iou_f1"] == pytest.approx((0.8 + 0.625) / 3)  # with the repeat
    assert scores["false_alarms"] == {"questions": 1, "with_boxes": 1, "rate": 1}
    assert page_data()["scores"]["test"]["by_class"].keys() == {"cat", "dog"}
    assert run(cats_and_dogs(), {}, "--predictions", "out/predictions.jsonl", out="again") == scores


def test_map_is_null_without_scores_and_a_box_may_hold_its_own(capsys):
    plain = [{"id": line["id"], "completion": line["completion"]} for line in LINES]
    scores = with_lines(cats_and_dogs(), plain)
    assert scores["map@0.5"] is scores["map@0.5:0.95"] is None and scores["recall"] == 1 and not capsys.readouterr().err
    assert with_lines(cats_and_dogs(), [*LINES[:2], plain[2]], out="some")["map@0.5"] is None
    assert "1 boxes have no score" in capsys.readouterr().err
    own = [{"id": "q/dog", "completion": [{"bbox": A, "score": 0.4}]}]
    assert with_lines(cats_and_dogs(), own, out="own")["map@0.5"] == pytest.approx(0.5)
    with pytest.raises(UserError, match='row 1: "scores" must hold a number for each of the 3 boxes'):
        with_lines(cats_and_dogs(), [LINES[0] | {"scores": [0.5]}], out="bad")


def test_a_detection_set_has_a_question_for_every_class_of_every_photo(capsys):
    scores = with_lines(cats_and_dogs(task="voc"), LINES)
    assert scores["absent"]["unasked"] == 1 and "mAP flatter" in capsys.readouterr().err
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


@pytest.mark.parametrize("task", ["", "voc"])
def test_without_an_absent_question_the_report_says_that_false_alarms_were_not_tested(capsys, task):
    with_lines(cats_and_dogs(task=task)[:2], LINES[:2])
    assert "false alarms were not tested" in capsys.readouterr().out
    assert "false alarms were not tested" in page_data()["notes"][-1]
    with_lines(cats_and_dogs(task=task), LINES, out="tested")
    run([record("sum", "3", [])], {"sum": "3"}, out="text")
    assert "not tested" not in capsys.readouterr().out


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


def grid(count):
    """Boxes of 8 pixels in a photo of 200, as COCO's x, y, w, h."""
    return [[i % 20 * 10, i // 20 * 10, 8, 8] for i in range(count)]


def convert(photos, classes=("cat",), *flags):
    """`photos` are lists of annotations. Returns the test rows."""
    images, annotations = [], []
    for number, own in enumerate(photos):
        Image.fromarray(np.random.default_rng(number).integers(256, size=(200, 200), dtype="u1")).save(
            f"p{number}x.png"
        )
        images.append({"id": number, "file_name": f"p{number}x.png", "width": 200, "height": 200})
        annotations += [{"image_id": number, "category_id": 0, "iscrowd": 0} | one for one in own]
    coco = {"images": images, "annotations": [one | {"id": i} for i, one in enumerate(annotations, 1)]}
    Path("coco.json").write_text(
        json.dumps(coco | {"categories": [{"id": i, "name": c} for i, c in enumerate(classes)]})
    )
    prepare_data.main(
        ["--source", "coco", "--input", "coco.json", "--shares", "0", "0", "1", *flags, "--output", "data"]
    )
    return read_rows("data/test.parquet")


def scored(answers, *flags, out="out"):
    """`answers`: by id, a list of (x, y, w, h in a photo of 200, score)."""
    lines = [
        {"id": name, "completion": [{"bbox": [x, y, x + w, y + h], "score": score} for (x, y, w, h), score in own]}
        for name, own in answers.items()
    ]
    given = write("given.jsonl", [line | {"image_sizes": [[200, 200]]} for line in lines])
    data = ["--data", "data/test.parquet", "--boxes_in", "pixels"]
    evaluate.main(["--predictions", given, *data, *flags, "--output_dir", out])
    return scores_in(out)["test"]


def detector_metrics(scores):
    return [scores[name] for name in ("map@0.5", "map@0.5:0.95", "precision", "recall")]


@pytest.mark.parametrize("count", [150, 300])
def test_a_crowded_photos_targets_score_1(count):
    (row,) = convert([[{"bbox": box} for box in grid(count)]])
    assert detector_metrics(scored({row.id: [(box, 0.9) for box in grid(count)]})) == pytest.approx([1] * 4)


def test_boxes_inside_a_crowd_count_for_nothing():
    (row,) = convert([[{"bbox": [0, 150, 20, 20]}, {"bbox": [0, 0, 200, 100], "iscrowd": 1}]])
    boxes = [([0, 150, 20, 20], 0.5), *((box, 0.9) for box in grid(3))]
    assert detector_metrics(scored({row.id: boxes})) == pytest.approx([1] * 4)
    assert scored({row.id: [*boxes, ([100, 150, 20, 20], 0.1)]}, out="outside")["precision"] == 0.5


@pytest.mark.parametrize("found", [1, 2])
def test_a_difficult_box_is_neither_missed_nor_false(found):
    Path("voc").mkdir()
    Image.new("RGB", (200, 200)).save("voc/a.png")
    one = "<object><name>cat</name><difficult>{}</difficult><bndbox><xmin>{}</xmin><ymin>0</ymin><xmax>{}</xmax>"
    objects = "".join(one.format(i, 100 * i, 100 * i + 90) + "<ymax>90</ymax></bndbox></object>" for i in range(2))
    Path("voc/a.xml").write_text(f"<annotation><filename>a.png</filename>{objects}</annotation>")
    prepare_data.main(["--source", "voc", "--input", "voc", "--shares", "0", "0", "1", "--output", "data"])
    boxes = [([100 * i, 0, 90, 90], 0.5 + i / 4) for i in range(found)]
    assert detector_metrics(scored({read_rows("data/test.parquet")[0].id: boxes})) == pytest.approx([1] * 4)


def test_map_is_pycocotools_own():
    rng = np.random.default_rng(0)
    places = [[x, y, 40, 40] for x in range(5, 160, 50) for y in range(5, 160, 50)]
    kinds = [(0, 0), (1, 0), (0, 0), (1, 0), (0, 0), (1, 1)]
    photos = [[{"bbox": box, "category_id": c, "iscrowd": crowd} for box, (c, crowd) in zip(places, kinds)]] * 6
    rows, classes = convert(photos, ("cat", "dog")), json.loads(Path("data/summary.json").read_text())["classes"]
    answers = {
        row.id: [
            ((box + rng.uniform(-5, 5, 4)).tolist(), round(rng.random(), 1)) for box in rng.permutation(places[:8])[:6]
        ]
        for row in rows
    }
    truth = COCO("data/test.labels.json")
    number = {Path(image["file_name"]).name: image["id"] for image in truth.imgs.values()}
    results = [
        {
            "image_id": number[Path(row.images[0]).name],
            "category_id": 1 + classes.index(row.id[-3:]),
            "bbox": box,
            "score": score,
        }
        for row in rows
        for box, score in answers[row.id]
    ]
    theirs = COCOeval(truth, truth.loadRes(results), "bbox")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    assert 0.1 < theirs.stats[1] < 0.9 and detector_metrics(scored(answers))[:2] == pytest.approx(theirs.stats[1::-1])


def test_map_leads_with_its_interval_and_its_paired_change(capsys):
    (box,) = grid(1)
    rows = convert([[{"bbox": box}]] * 100)
    old = scored({row.id: [(box, 0.9)] * (i < 50) for i, row in enumerate(rows)}, "--report_rows", "0", out="old")
    assert old["intervals"]["map@0.5"] == pytest.approx([0.402, 0.598], abs=0.025)  # 1.96 · √(0.25 / 100)
    capsys.readouterr()
    new = scored(
        {row.id: [(box, 0.9)] * (i < 58) for i, row in enumerate(rows)}, "--report_rows", "0", "--baseline", "old"
    )
    change = new["baseline"]["difference"]
    assert new["intervals"]["map@0.5"][0] < old["map@0.5"] and change["intervals"]["map@0.5"][0] > 0.02
    assert change["map@0.5"] == pytest.approx(8 / 101) and change["precision"] == 0
    first = capsys.readouterr().out.splitlines()[1].split()
    assert first[:2] == ["map@0.5", "0.584"] and "+0.079" in first


def test_the_last_line_gives_the_threshold_with_the_best_f1(capsys):
    boxes = grid(8)
    (row,) = convert([[{"bbox": box} for box in boxes[:4]]])
    ranked = [(0, 0.9), (4, 0.8), (1, 0.7), (2, 0.6), (5, 0.4), (6, 0.3), (3, 0.3), (7, 0.3)]
    scores = scored({row.id: [(boxes[i], score) for i, score in ranked]})
    assert scores["best_f1"] == {"min_score": 0.5, "f1": 0.75, "precision": 0.75, "recall": 0.75}
    assert [point["precision"] for point in scores["curve"]] == [1, 1 / 2, 2 / 3, 3 / 4, 3 / 5, 4 / 8]
    assert capsys.readouterr().out.endswith("--min_score 0.5\n") and not Path("out/label_mistakes.jsonl").exists()
    assert scored({row.id: [(boxes[7], 0.9)]}, out="wrong")["best_f1"] is None


def test_a_box_with_a_score_of_0_gets_a_threshold_that_predict_takes():
    boxes = grid(2)
    (row,) = convert([[{"bbox": box} for box in boxes]])
    for out, scores in {"one": [0.9, 0], "both": [0, 0]}.items():
        best = scored({row.id: list(zip(boxes, scores))}, out=out)["best_f1"]
        assert (best["min_score"], best["f1"]) == (0, 1)


def test_only_map_and_its_curve_see_the_weaker_boxes_of_a_vote():
    lines = [
        {"id": "p/cat", "completion": answer(A), "scores": [0.9], "weaker": [{"bbox": B, "score": 0.2}]},
        {"id": "q/dog", "completion": answer(A), "scores": [0.8]},
        {"id": "q/cat", "completion": "[]", "scores": [], "weaker": [{"bbox": C, "score": 0.3}]},
    ]
    scores = with_lines(cats_and_dogs(), lines)
    assert scores["by_class"]["cat"]["map@0.5"] == pytest.approx((51 + 50 * 2 / 3) / 101)
    assert (scores["precision"], scores["recall"], scores["false_alarms"]["with_boxes"]) == (1, 2 / 3, 0)
    assert scores["iou_f1"] == pytest.approx((2 / 3 + 1 + 1) / 3)
    assert scores["curve"][-1]["recall"] == 1 and scores["best_f1"]["recall"] == 2 / 3

    lines[2]["weaker"] = [{"bbox": C}]
    with pytest.raises(UserError, match='row 3: "weaker" is a list of items'):
        with_lines(cats_and_dogs(), lines, out="refused")


def test_label_mistakes_are_listed_by_suspicion():
    cat, dog, spare = [10, 10, 40, 40], [100, 10, 40, 40], [10, 100, 40, 40]
    photos = [[{"bbox": cat}, {"bbox": dog, "category_id": 1}] for _ in range(12)]
    photos[0] += [{"bbox": spare}]  # nothing is there
    photos[1] = photos[1][1:]  # the cat was forgotten
    photos[2] = [{"bbox": cat}, {"bbox": dog}]  # the dog is labelled as a cat
    names = [row.id[:-4] for row in convert(photos, ("cat", "dog"), "--negatives", "0")]
    names = sorted(set(names), key=lambda name: int("".join(filter(str.isdigit, name))))
    answers = {f"{name}/{label}": [(box, 0.8)] for name in names for label, box in (("cat", cat), ("dog", dog))}
    answers[f"{names[3]}/cat"] += [(spare, 0.1)]  # the model's own doubt
    answers[f"{names[4]}/cat"] = [([30, 10, 40, 40], 0.8)]  # a loose box
    del answers[f"{names[5]}/cat"]  # says nothing about the label
    scored(answers, "--include_trained")
    lines = [json.loads(line) for line in Path("out/label_mistakes.jsonl").read_text().splitlines()]
    found = [(Path(line["image"]).stem, line["kind"]) for line in lines]
    assert found[0] == ("p2x", "swapped_class") and set(found[1:3]) == {("p0x", "not_found"), ("p1x", "no_label")}
    assert set(found[3:]) == {("p3x", "no_label"), ("p4x", "no_label"), ("p4x", "not_found")}
    assert (lines[0]["labelled"]["label"], lines[0]["predicted"]["label"]) == ("cat", "dog")
    assert [one["kind"] for one in page_data()["mistakes"]] == [kind for _, kind in found]


def test_neighbouring_frames_in_training_are_counted_in_the_report():
    (row,) = convert([[{"bbox": box} for box in grid(1)]])
    summary = json.loads(Path("data/summary.json").read_text())
    summary["splits"]["test"]["neighbours_in_training"] = 1
    Path("data/summary.json").write_text(json.dumps(summary))
    assert scored({row.id: []})["neighbours"] == {"photos": 1, "of": 1}
    assert "1 of 1 photos have a nearby frame" in page_data()["notes"][0]
