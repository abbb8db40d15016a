import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import evaluate
from nanoground.data.rows import read_rows
from nanoground.errors import UserError
from nanoground.evaluation.grading import score
from nanoground.evaluation.predictor import Predictor
from nanoground.model.settings import Settings
from nanoground.training.eval_queue import NOT_METRICS
from tests.rewards.test_rewards import build
from tests.stages.test_utils import A, B, answer

HALF = [0.1, 0.2, 0.4, 0.4]  # the upper half of A


def record(row_id, solution, photos=None, question="Find the cat.", **columns):
    images = [{"type": "image", "image": photo} for photo in ([f"{row_id}.png"] if photos is None else photos)]
    messages = [
        {"role": "user", "content": [*images, {"type": "text", "text": question}]},
        {"role": "assistant", "content": solution},
    ]
    return {"id": row_id, "messages": messages, **columns}


def write(name, records):
    Path(name).write_text("".join(json.dumps(one) + "\n" for one in records))
    return name


def run(records, completions, *flags, out="out"):
    """Scores `completions`, a dict by id, and returns the file's entry of scores.json."""
    write("test.jsonl", records)
    write("given.jsonl", [{"id": row_id, "completion": text} for row_id, text in completions.items()])
    evaluate.main(["--predictions", "given.jsonl", "--data", "test.jsonl", "--output_dir", out, *flags])
    return scores_in(out)["test"]


def scores_in(folder):
    return json.loads(Path(folder, "scores.json").read_text())


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_the_targets_score_100_percent_without_photos_or_torch():
    solutions = {"a": answer(A), "b": answer(A, B), "c": "[]"}
    write("test.jsonl", [record(*pair) for pair in solutions.items()])
    write("given.jsonl", [{"id": row_id, "completion": text} for row_id, text in solutions.items()])
    command = [sys.executable, "-X", "importtime", evaluate.__file__, "--predictions", "given.jsonl"]
    done = subprocess.run([*command, "--data", "test.jsonl", "--output_dir", "out"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "nanoground.utils" in imported and "torch" not in imported
    scores = scores_in("out")["test"]
    assert scores["n"] == 3 and len(scores["data_hash"]) == 16
    assert [scores[name] for name in ("acc@0.5", "acc@0.9", "mean_iou", "iou_f1", "ciou_f1", "parse_rate")] == [1] * 6


def test_what_is_missing_or_unparsable_counts_as_wrong(capsys):
    records = [record(name, answer(A), task="one") for name in "abcde"] + [record("f", "[]", task="none")]
    given = {"a": answer(A, B), "b": answer(B, A), "c": f"<answer>{answer(HALF)}</answer>", "d": "no idea", "z": "[]"}
    scores = run(records, given)
    expected = {"n": 6, "acc@0.5": 2 / 5, "acc@0.75": 1 / 5, "mean_iou": 1.5 / 5, "parse_rate": 3 / 6}
    expected["iou_f1"] = (2 / 3 + 2 / 3 + 0.5) / 6
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert (scores["counts"]["acc@0.5"], scores["counts"]["iou_f1"]) == (5, 6)
    assert scores["missing"] == 2 and scores["by_task"]["none"]["iou_f1"] == 0
    warnings = capsys.readouterr().err
    assert "2 of the 6 rows" in warnings and "1 predictions belong to no row" in warnings
    flat = score(read_rows("test.jsonl", check_images=False), [given.get(name, "") for name in "abcdef"], build())
    assert flat.keys() > expected.keys() and flat.items() <= scores.items()


def test_a_click_is_the_centre_of_the_first_box_and_equals_its_reward():
    dot, wide = [0.24, 0.39, 0.26, 0.41], [0.1, 0.2, 0.8, 0.6]  # the second covers A, but its centre lies beside it
    records = [record(name, answer(A)) for name in "abcde"] + [record("two", answer(A, B)), record("none", "[]")]
    given = {"a": answer(dot, B), "b": answer(dot), "c": answer(wide), "d": answer(B, A), "two": answer(A, B)}
    old = run(records, given, out="old")
    assert (old["click"], old["acc@0.5"], old["counts"]["click"]) == (2 / 5, 0, 5)
    assert old["intervals"]["click"][0] < 2 / 5 < old["intervals"]["click"][1] and old["blind"]["click"] == 1
    new = run(records[:5], given, "--reward", "click", out="rewarded")
    assert new["click"] == new["reward/click"]
    change = run(records, given | {"c": answer(A)}, "--baseline", "old")["baseline"]["difference"]
    assert change["click"] == pytest.approx(1 / 5) and change["intervals"]["click"][0] == 0


def test_migbench_averages_its_tasks_and_ignores_the_image():
    tasks = dict(zip("abcd", ["region"] * 3 + ["diff"]))
    target = answer(A, image_id=1)
    records = [record(name, target, [name, "x"], task=task, benchmark="migbench") for name, task in tasks.items()]
    scores = run(records, {"a": target, "b": answer(B), "c": "", "d": answer(A, image_id=0)})
    assert scores["migbench"] == pytest.approx((1 / 3 + 1) / 2) and scores["acc@0.5"] == 1 / 4
    assert scores["intervals"]["migbench"][0] < scores["migbench"] < scores["intervals"]["migbench"][1]


def test_intervals_are_binomial_and_count_photos_not_rows():
    given = {i: answer(A if i < 200 else B) for i in range(400)}
    apart = run([record(i, answer(A)) for i in given], given, "--report_rows", "0")
    shared = run([record(i, answer(A), [f"{i // 4}.png"]) for i in given], given, "--report_rows", "0", out="shared")
    assert apart["intervals"]["acc@0.5"] == pytest.approx([0.451, 0.549], abs=0.006)  # 1.96 · √(0.25 / 400)
    assert shared["intervals"]["acc@0.5"] == pytest.approx([0.402, 0.598], abs=0.012) and shared["photos"] == 100
    assert run([record(0, answer(A))], {0: "[]"}, out="one")["intervals"]["acc@0.5"] is None


def test_the_baseline_difference_is_paired():
    records = [record(i, answer(A)) for i in range(100)]
    old = run(records, {i: answer(A if i < 50 else B) for i in range(100)}, out="old")
    new = run(records, {i: answer(A if i < 58 else B) for i in range(100)}, "--baseline", "old")
    change = new["baseline"]["difference"]
    assert new["intervals"]["acc@0.5"][0] < old["acc@0.5"]  # unpaired, the gain would not show
    assert change["acc@0.5"] == pytest.approx(0.08) and change["intervals"]["acc@0.5"][0] > 0.02
    with pytest.raises(UserError, match="data hashes differ"):
        run([record(i, answer(B)) for i in range(100)], {0: "[]"}, "--baseline", "old", out="other")
    with pytest.raises(UserError, match="not an output folder"):
        run(records, {0: "[]"}, "--baseline", ".", out="other")


def test_files_with_the_same_ids_can_be_scored_again():
    data = ["--data", write("x.jsonl", [record(0, answer(A))]), write("y.jsonl", [record(0, answer(B))])]
    write("given.jsonl", [{"id": 0, "completion": answer(A)}])
    with pytest.raises(UserError, match="row 1: the id '0' is in both x and y"):
        evaluate.main([*data, "--predictions", "given.jsonl", "--output_dir", "out"])
    written = {"x": [100, 200, 400, 600], "y": [0, 0, 9, 9]}
    write("given.jsonl", [{"id": 0.0, "data": stem, "completion": [{"bbox_2d": box}]} for stem, box in written.items()])
    evaluate.main([*data, "--predictions", "given.jsonl", "--box_format", "bbox_2d", "--output_dir", "out"])
    evaluate.main([*data, "--predictions", "out/predictions.jsonl", "--output_dir", "again"])
    assert scores_in("out") == scores_in("again")
    assert {stem: scores["iou_f1"] for stem, scores in scores_in("out").items()} == {"x": 1, "y": 0}


def test_pixels_are_those_of_the_resized_photo(capsys):
    records, pixels = [record("a", answer([0, 0, 0.5, 1]))], {"a": '[{"bbox_2d": [0, 0, 378, 252]}]'}
    with pytest.raises(UserError, match="image_sizes"):
        run(records, pixels, "--box_format", "pixels")
    write("sized.jsonl", [{"id": "a", "completion": pixels["a"], "image_sizes": [[756, 252]]}])
    assert run(records, {}, "--box_format", "pixels", "--predictions", "sized.jsonl", out="sized")["mean_iou"] == 1
    Image.new("RGB", (1000, 333)).save("a.png")
    assert run(records, pixels, "--box_format", "pixels", "--max_image_tokens", "256")["mean_iou"] == 1
    assert run(records, pixels, out="forgot")["mean_iou"] == 0
    assert "not in --box_format bbox" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "no predictions"),
        ([{"id": "a"}], 'row 1: a prediction needs "id" and "completion"'),
        ([{"id": "a", "completion": "1"}, {"id": "a", "completion": "2"}], "row 2: a second, different"),
        ([{"id": "q", "completion": "[]"}], "first id is 'q'; the first id of test is 'a'"),
        ([{"id": "a", "completion": "[]", "image_sizes": [3, 4]}], "image_sizes"),
    ],
)
def test_bad_predictions_are_named_and_leave_no_folder(lines, message):
    with pytest.raises(UserError, match=message):
        run([record("a", "[]")], {}, "--predictions", write("bad.jsonl", lines))
    assert not Path("out").exists()


def test_nothing_is_overwritten():
    first = run([record("a", "[]")], {"a": "[]"})
    assert first["acc@0.5"] is None
    with pytest.raises(UserError, match="already holds"):
        run([record("a", "[]")], {"a": "?"})
    assert scores_in("out")["test"] == first


def test_text_answers_are_scored_by_rewards():
    records = [record("a", "3", [], hard=True), record("b", "4", [], hard=False)]
    given = {"a": "<think>hm</think><answer>3</answer>", "b": "5"}
    plain = run(records, given)
    assert plain["reward/exact_match"] == 0.5 and "iou_f1" not in plain
    Path("only_hard.py").write_text("def fn(hard): return [4 if one else None for one in hard]")
    scores = run(records, given, "--reward", "tag_format:0.5", "only_hard.py::fn", out="own")
    assert (scores["reward"], scores["reward/tag_format"], scores["reward/fn"]) == (2.25, 0.5, 4)


def test_multiple_choice_is_scored_by_the_options_text():
    records = [record(name, "Co", [], choices=["CO", "Co"]) for name in "abcd"]
    assert run(records, {"a": "Co", "b": "CO", "c": "<answer>Co</answer>"})["accuracy"] == 0.5
    with pytest.raises(UserError, match="row 1: the answer 'B' is none of the choices"):
        run([record("a", "B", [], choices=["red", "blue"])], {"a": "red"}, out="bad")


MODEL = ["--model", "random:lfm2-vl-tiny", "--rollout", "transformers", "--max_completion_length", "4"]


@pytest.mark.slow
def test_a_models_answers_score_the_same_again_and_outlive_a_broken_reward(capsys):
    Image.new("RGB", (64, 64), "red").save("a.png")
    # Under a random model every further token costs log-probability, so the shortest option is the likeliest.
    choice = record("b", "1", ["a.png"], choices=["9 8 7 6 5 4 3 2", "1"])
    data = ["--data", write("boxes.jsonl", [record("a", answer(A))]), write("choice.jsonl", [choice])]
    evaluate.main([*MODEL, *data, "--output_dir", "out"])
    assert scores_in("out")["choice"]["accuracy"] == 1 and scores_in("out")["boxes"]["missing"] == 0

    Path("broken.py").write_text("def fn(**columns): raise KeyError('oops')")
    with pytest.raises(UserError, match="oops"):
        evaluate.main([*MODEL, *data, "--reward", "broken.py::fn", "--output_dir", "again"])
    (kept,) = Path().glob("again-predictions-*.jsonl")
    assert kept.name in capsys.readouterr().err
    evaluate.main(["--predictions", str(kept), *data, "--output_dir", "again"])
    assert scores_in("again") == scores_in("out")


@pytest.mark.slow
def test_one_question_is_answered_and_drawn(capsys):
    Image.new("RGB", (64, 32), "red").save("a.png")
    evaluate.main([*MODEL, "--image", "a.png", "--query", "the cat"])
    assert "first prompt: 'Detect all instances of: the cat." in capsys.readouterr().out  # the native prompt
    assert Image.open("answer-1/answer.png").size == (512, 256)
    assert "Find the cat" in Path("answer-1/report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--image", "a.png"], "--query"),
        (["--image", "a.png", "--query", "cat"], "a.png is missing"),
        (["--data", "x.jsonl"], "--output_dir"),
        (["--data", "x.jsonl", "--output_dir", "out"], "row 1: the image .* is missing"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(flags, message):
    write("x.jsonl", [record("a", "[]")])
    with pytest.raises(UserError, match=message):
        evaluate.main(["--model", "no-such-folder/", *flags])
    assert [path.name for path in Path().iterdir()] == ["x.jsonl"]


@pytest.mark.realdata
@pytest.mark.parametrize(
    ("source", "inputs", "sizes"),
    [
        ("refcoco", "refcoco/full/*.json.gz", [4896, 10758, 10834]),
        ("migbench", "migbench/*.json.gz", [2148]),
    ],
)
def test_the_benchmarks_own_targets_score_100_percent(real_data, source, inputs, sizes):
    prepare = [sys.executable, Path(evaluate.__file__).with_name("prepare_evals.py"), "--source", source]
    subprocess.run([*prepare, "--input", *real_data.glob(inputs), "--skip_image_check", "--output", "rows"], check=True)
    files = sorted(Path("rows").glob("*.jsonl"))
    rows = [(file.stem, row) for file in files for row in read_rows(file, check_images=False)]
    write("given.jsonl", [{"id": row.id, "data": stem, "completion": row.solution} for stem, row in rows])
    evaluate.main(["--predictions", "given.jsonl", "--data", *map(str, files), "--output_dir", "out"])
    assert sorted(scores["n"] for scores in scores_in("out").values()) == sizes
    for scores in scores_in("out").values():
        assert scores["acc@0.9"] == scores["iou_f1"] == 1
        assert scores.get("migbench") == (1 if source == "migbench" else None)


def test_predictions_of_a_file_with_another_name_are_warned_of(capsys):
    write("test.jsonl", [record("0", answer(A))])
    write("given.jsonl", [{"id": "0", "data": "val", "completion": answer(A)}])
    evaluate.main(["--predictions", "given.jsonl", "--data", "test.jsonl", "--output_dir", "out"])
    assert "answers a file called val, and is scored against test" in capsys.readouterr().err


def test_boxes_in_a_tag_of_the_users_are_checked_and_ask_for_its_flag():
    records, given = [record("a", f"<box>{answer(A)}</box>")], {"a": f"<box>{answer(HALF)}</box>"}
    with pytest.raises(UserError, match="row 1: .* give --answer_tag box"):
        run(records, given)
    assert run(records, given, "--answer_tag", "box")["mean_iou"] == pytest.approx(0.5)
    with pytest.raises(UserError, match="lies far outside 0-1"):
        run([record("a", f"<box>{answer([10, 20, 300, 400])}</box>")], given, "--answer_tag", "box", out="bad")


def test_options_are_ranked_in_the_tag_that_the_model_was_trained_with(monkeypatch):
    class Model(Predictor):
        def option_logprobs(self, rows, options):
            return [[-float(option != "<answer>B</answer>") for option in own] for own in options]

    monkeypatch.setattr(evaluate, "load_predictor", lambda args, longest: Model(args, Settings(), False, longest))
    write("test.jsonl", [record("a", "<answer>B</answer>", [], choices=["A", "B"])])
    evaluate.main([*MODEL, "--data", "test.jsonl", "--output_dir", "out"])
    assert scores_in("out")["test"]["accuracy"] == 1


def test_answers_that_hit_the_length_limit_are_counted(capsys):
    flags = ["--model", "random:llama-tiny", "--rollout", "transformers", "--max_completion_length", "2"]
    files = [write(f"{count}.jsonl", [record(str(i), "3", []) for i in range(count)]) for count in (2, 1)]
    evaluate.main([*flags, "--data", *files, "--output_dir", "out"])
    assert "2: 2 answers were cut at --max_completion_length" in capsys.readouterr().err
    assert [scores["reading"]["truncated"] for scores in scores_in("out").values()] == [2, 1]


def test_a_models_cut_answers_are_counted_by_cause_and_score_the_same_again(capsys):
    Image.new("RGB", (64, 64), "red").save("a.png")
    data = ["--data", write("test.jsonl", [record("a", answer(A))]), "--lenient"]
    evaluate.main([*MODEL, *data, "--box_format", "bbox_2d", "--output_dir", "out"])
    assert scores_in("out")["test"]["unreadable"] == {"cut_off": 1}
    assert "cut off before the end. Unless it looped, raise --max_completion_length" in capsys.readouterr().err
    assert json.loads(Path("out/predictions.jsonl").read_text())["box_scales"] == [[1000, 1000]]
    evaluate.main(["--predictions", "out/predictions.jsonl", *data, "--output_dir", "again"])
    assert scores_in("again") == scores_in("out")


@pytest.mark.parametrize("key", ["bbox", "bbox_2d"])
@pytest.mark.parametrize(
    ("scale", "box"), [("unit", A), ("pixels", [30, 100, 120, 300]), ("thousandths", [100, 200, 400, 600])]
)
def test_a_warning_names_the_flag_that_reads_any_scale(capsys, key, scale, box):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (500, 300)).save("phone.jpg", exif=exif)
    records = [record("a", answer(A, image_id=1), ["other.png", "phone.jpg"])]
    Image.new("RGB", (64, 64)).save("other.png")
    given = {"a": json.dumps([{key: box, "image_id": 1}])}
    if (key, scale) != ("bbox", "unit"):
        plain = run(records, given, out="plain")
        assert plain["iou_f1"] == 0 and plain["unreadable"] == {"out_of_range" if key == "bbox" else "bbox_2d_key": 1}
        assert "--boxes_in" in capsys.readouterr().err and "--boxes_in" in Path("plain/report.html").read_text()
    scores = run(records, given, "--boxes_in", scale)
    assert scores["mean_iou"] == pytest.approx(1) and not scores["unreadable"] and not capsys.readouterr().err
    assert run(records, {}, "--predictions", "out/predictions.jsonl", out="again") == scores


@pytest.mark.parametrize("flags", [["--boxes_in", "thousandths"], ["--box_format", "bbox_2d"]])
def test_a_needless_scale_is_named(capsys, flags):
    assert run([record("a", answer(A))], {"a": answer(A)}, *flags)["unreadable"] == {"other_format": 1}
    assert "--boxes_in unit" in capsys.readouterr().err


def test_boxes_in_is_only_for_predictions_and_pixels_need_a_size():
    records, given = [record("a", answer(A))], {"a": answer([10, 20, 40, 60])}
    with pytest.raises(UserError, match="--boxes_in is for --predictions"):
        evaluate.main([*MODEL, "--boxes_in", "pixels"])
    with pytest.raises(UserError, match="give one of them"):
        run(records, given, "--boxes_in", "pixels", "--box_format", "pixels")
    with pytest.raises(UserError, match="image_sizes"):
        run(records, given, "--boxes_in", "pixels")
    write("sized.jsonl", [{"id": "a", "completion": given["a"], "image_sizes": [[100, 100]]}])
    assert run(records, {}, "--boxes_in", "pixels", "--predictions", "sized.jsonl")["mean_iou"] == 1


def test_an_overshoot_is_clipped_for_the_metrics_alone_and_training_logs_the_same_figures(capsys):
    records = [record(name, answer([0, 0.5, 0.5, 1])) for name in "abc"]
    given = {"a": answer([-0.004, 0.5, 0.5, 1.1]), "b": answer([0, 0.5, 0.5, 1.11]), "c": "?"}
    scores = run(records, given, "--reward", "iou_f1")
    assert scores["iou_f1"] == 1 / 3 and scores["reward"] == 0 and scores["reading"]["clipped_boxes"] == 1
    assert scores["unreadable"] == {"out_of_range": 1, "no_boxes": 1} and "are clipped" in capsys.readouterr().out

    rows, rewards = read_rows("test.jsonl", check_images=False), build("--reward", "iou_f1")
    background = {name: value for name, value in scores.items() if isinstance(value, int | float)}
    sync = score(rows, list(given.values()), rewards) | {"dropped": 0}
    assert {name: value for name, value in background.items() if name not in NOT_METRICS} == sync


def test_boxes_that_stand_beside_readable_ones_are_counted(capsys):
    mixed = json.dumps([{"bbox": A}, {"bbox_2d": [100, 200, 400, 600]}])
    scores = run([record("a", answer(A)), record("b", answer(A))], {"a": mixed})
    assert scores["unreadable"] == {} and scores["reading"]["invalid_boxes"] == scores["missing"] == 1
    assert "invalid or in another box format" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "flags"), [("bbox_2d", ["--box_format", "bbox_2d"]), ("bbox", ["--boxes_in", "thousandths"])]
)
def test_lenient_scores_are_recorded_repeatable_and_compared_like_with_like(capsys, key, flags):
    box = [100, 200, 400, 600]
    item = json.dumps({"label": "cat", key: box})
    given = {
        "single_object": item,
        "text_before": f"Sure! Here's the cat:\n[{item}]",
        "text_after": f"[{item}]</s>",
        "invalid_json": str([{"label": "cat", key: box}]),
        "cut_off": f'```json\n[{item}, {{"{key}": [5, 5, 900, 9',
        "text_in_list": [f"<answer>[{item}]</answer>"],
        "bare_numbers": box,
    }
    records = [record(cause, answer(A)) for cause in given]
    strict = run(records, given, *flags, "--reward", "iou_f1", out="strict")
    assert strict["unreadable"] == dict.fromkeys(given, 1) and strict["iou_f1"] == 0
    assert capsys.readouterr().err.count("--lenient") == 7 and strict["reading"]["lenient"] is False

    lenient = run(records, given, *flags, "--reward", "iou_f1", "--lenient")
    assert lenient["iou_f1"] == lenient["parse_rate"] == 1 and lenient["reward"] == 0 and not capsys.readouterr().err
    assert lenient["reading"]["lenient"] is True and lenient["reading"]["repaired"] == strict["unreadable"]

    again = ["--predictions", "out/predictions.jsonl", "--reward", "iou_f1"]
    assert run(records, {}, *again, "--lenient", out="again") == lenient
    assert run(records, {}, *again, out="strict-again") == strict
    baseline = run(records, {}, *again, "--lenient", "--baseline", "strict", out="paired")["baseline"]
    assert baseline["difference"]["iou_f1"] == 0 and baseline["unreadable"] == {}


def test_only_lenient_needs_json_repair_and_says_so_before_the_model_loads(monkeypatch):
    monkeypatch.setitem(sys.modules, "json_repair", None)
    assert run([record("a", "[]", [])], {"a": "[],"})["unreadable"] == {"text_after": 1}
    with pytest.raises(UserError, match="--lenient needs json-repair"):
        evaluate.main(["--model", "no-such-folder/", "--data", "test.jsonl", "--lenient", "--output_dir", "again"])
