"""evaluate.py with a model that knows the truth, but only answers the questions that it was taught."""

import json
import resource
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

import evaluate
from nanoground.data.phrasings import OWN_WORDS_TASK, all_objects
from nanoground.data.rows import read_rows, write_rows
from nanoground.data.trained_photos import TrainedPhotos
from nanoground.data.wording import question_of
from nanoground.errors import UserError
from nanoground.evaluation.answers import Completion
from nanoground.evaluation.predictor import Predictor
from nanoground.model.settings import Settings
from tests.data_helpers import camera_view, photo
from tests.evaluation.test_detection import convert, detector_metrics
from tests.evaluation.test_report import page_data
from tests.stages.test_evaluate import in_scratch, record, scores_in, write  # noqa: F401

TRUTH = {"cat": [0.05, 0.05, 0.25, 0.25], "dog": [0.5, 0.05, 0.7, 0.25]}
PHOTO = [{"bbox": [10, 10, 40, 40]}, {"bbox": [100, 10, 40, 40], "category_id": 1}]
BY_CLASS = Settings(format_hint=False, question_first=True, question="", classes=("cat", "dog"), tuned=True)
AT_ONCE = replace(BY_CLASS, ask="all", objects=all_objects(["cat", "dog"]))


class Model(Predictor):
    def __init__(self, settings):
        self.settings, self.asked = settings, 0

    def stream(self, rows, upside_down):
        settings = self.settings
        taught = {settings.objects: [*TRUTH]} if settings.ask == "all" else {name: [name] for name in TRUTH}
        for row in rows:
            self.asked += 1
            own = (
                names
                for query, names in taught.items()
                if settings.wording.row("", row.images, query).prompt == row.prompt
            )
            items = [{"label": name, "bbox": TRUTH[name]} for name in next(own, [])]
            for one in items if upside_down else ():
                one["bbox"] = [one["bbox"][0], 1 - one["bbox"][3], one["bbox"][2], 1 - one["bbox"][1]]
            yield Completion(json.dumps(items), scores=[0.5] * len(items))


@pytest.fixture
def scores_of(monkeypatch):
    def run(model, *flags, out="out", folder="model"):
        def load(args, longest_target):
            Predictor.__init__(model, args, model.settings, False, longest_target)
            return model

        Path(folder).mkdir(exist_ok=True)
        monkeypatch.setattr(evaluate, "load_predictor", load)
        evaluate.main(["--model", folder, "--data", "data/test.parquet", "--output_dir", out, *flags])
        return scores_in(out)["test"]

    return run


def again(predictions="out/predictions.jsonl"):
    evaluate.main(["--predictions", str(predictions), "--data", "data/test.parquet", "--output_dir", "again"])
    return scores_in("again")["test"]


@pytest.mark.parametrize("ask", ["class", "all"])
@pytest.mark.parametrize(
    "settings",
    [BY_CLASS, AT_ONCE, replace(BY_CLASS, question="Where is each {label}?"), replace(AT_ONCE, question="Pets?")],
    ids=["by class", "at once", "own question", "own question for all"],
)
def test_a_model_is_asked_as_it_was_taught(scores_of, capsys, settings, ask):
    rows, model = convert([PHOTO] * 2, [*TRUTH], "--ask", ask), Model(settings)
    capsys.readouterr()
    scores = scores_of(model)
    printed = capsys.readouterr()
    assert [scores["iou_f1"], *detector_metrics(scores)] == pytest.approx([1] * 5) and not printed.err
    first = settings.question.replace("{label}", "cat") or f"Find {settings.objects or 'cat'}"
    assert scores["asked"]["first"] == first and f"test: first prompt: {first!r}\n" in printed.out
    assert scores["asked"]["reworded"] == len(rows)
    assert scores["asked"]["questions"] == model.asked == (2 if settings.ask == "all" else 4)
    assert again() == scores


def test_a_text_in_the_users_own_words_is_the_whole_question(monkeypatch, capsys):
    class Parrot(Predictor):
        def stream(self, rows, upside_down=False):
            for row in rows:
                yield Completion(json.dumps([{"bbox": TRUTH["cat"]}] * (question_of(row) == "close this window")))

    settings = Settings(format_hint=False, question="{label}", own_words=True, tuned=True)
    monkeypatch.setattr(evaluate, "load_predictor", lambda args, longest=0: Parrot(args, settings, False, longest))
    Path("model").mkdir()
    Image.new("RGB", (64, 64)).save("a.png")
    target = json.dumps([{"label": "close this window", "bbox": TRUTH["cat"]}])
    write("test.jsonl", [record("a", target, question="close this window", task=OWN_WORDS_TASK)])
    evaluate.main(["--model", "model", "--data", "test.jsonl", "--output_dir", "out"])
    scores = scores_in("out")["test"]
    assert (scores["iou_f1"], scores["asked"]["reworded"], scores["by_class"]) == (1, 0, {})
    evaluate.main(["--model", "model", "--image", "a.png", "--query", "close this window"])
    assert capsys.readouterr().out.count("first prompt: 'close this window'\n") == 2
    assert "bbox" in Path("answer-1/predictions.jsonl").read_text()


def test_the_scores_say_who_answered(scores_of, capsys):
    class Served(Model):
        answered_by = {"model": "other.gguf", "server_url": "http://127.0.0.1:1", "wording_of": "m", "logprob_gap": 49}

    convert([PHOTO], [*TRUTH])
    assert scores_of(Model(BY_CLASS), out="local")["answered_by"]["model"] == "model"
    assert "the answers are from" not in capsys.readouterr().out
    scores = scores_of(Served(BY_CLASS))
    assert scores["answered_by"] == Served.answered_by and again() == scores
    note = "the answers are from other.gguf at http://127.0.0.1:1, whose log-probs are 49.00 from those of m"
    assert note in capsys.readouterr().out and f"test: {note}" in page_data()["notes"]


def test_no_reword_asks_the_rows_as_they_are(scores_of, capsys):
    convert([PHOTO], [*TRUTH])
    scores = scores_of(Model(BY_CLASS), "--no-reword")
    assert scores["iou_f1"] == scores["asked"]["reworded"] == 0 and "is not reworded" in capsys.readouterr().err


def test_an_answer_has_room_for_the_targets(scores_of):
    (row,) = convert([[{"bbox": [4 * i, 0, 3, 3]} for i in range(40)]])
    assert scores_of(Model(BY_CLASS))["asked"]["max_completion_length"] == len(row.solution) > 1000
    roomy = Model(replace(BY_CLASS, max_completion_length=9000))
    assert scores_of(roomy, out="roomy")["asked"]["max_completion_length"] == 9000
    assert scores_of(roomy, "--max_completion_length", "7", out="typed")["asked"]["max_completion_length"] == 7


def train_on(folder, *photos):
    """On re-saved copies of these."""
    Path(folder).mkdir()
    for number in photos:
        Image.open(f"p{number}x.png").save(f"copy{number}.bmp")
    rows = read_rows(write("train.jsonl", [record(str(i), "[]", [f"copy{i}.bmp"]) for i in photos]))
    TrainedPhotos.load(folder, rows).save(folder)


def test_photos_that_a_model_trained_on_are_left_out(scores_of, capsys):
    convert([PHOTO[:1], PHOTO, PHOTO, PHOTO], [*TRUTH], "--negatives", "0")  # the first lacks its dog
    train_on("model", 0)
    scores = scores_of(Model(BY_CLASS))
    assert (scores["n"], scores["trained"], scores["precision"]) == (6, {"rows": 1, "photos": 1}, 1)
    assert "1 rows are left out" in capsys.readouterr().out and again() == scores
    whole = scores_of(Model(BY_CLASS), "--include_trained", out="whole")
    assert (whole["n"], whole["precision"]) == (7, 7 / 8)
    assert json.loads(Path("whole/label_mistakes.jsonl").read_text())["predicted"]["label"] == "dog"

    train_on("other", 1)
    change = scores_of(Model(BY_CLASS), "--baseline", "out", folder="other", out="paired")["baseline"]["difference"]
    assert (change["n"], change["iou_f1"], change["precision"]) == (4, 0, 0)  # on the photos new to both
    train_on("all", 0, 1, 2, 3)
    with pytest.raises(UserError, match="all rows of data/test.parquet.* --include_trained"):
        scores_of(Model(BY_CLASS), folder="all", out="none")


def test_only_proof_leaves_a_photo_out_and_a_lookalike_is_scored_and_counted(scores_of, capsys):
    trained_views = [camera_view(Path(f"old/IMG_{seed}.png"), 0, seed) for seed in range(2)]
    rows = read_rows(write("train.jsonl", [record(path.stem, "[]", [str(path)]) for path in trained_views]))
    Path("model").mkdir()
    TrainedPhotos.load("model", rows).save("model")

    camera_view(Path("data/renamed.png"), 0, 0)
    camera_view(Path("data/later.png"), 0, 5)  # the same camera, with its object elsewhere
    photo(Path("data/IMG_1.png"))  # another picture, under a trained one's name
    names = ["renamed", "later", "later", "IMG_1"]
    records = [record(i, "[]", [f"{name}.png"], question=f"Find thing {i}") for i, name in enumerate(names)]
    write_rows("data/test.parquet", read_rows(write("data/rows.jsonl", records)))
    scores = scores_of(Model(BY_CLASS))

    assert (scores["n"], scores["trained"]) == (3, {"rows": 1, "photos": 1})
    assert scores["lookalikes"] == {"rows": 2, "photos": 1} and again() == scores
    note = "2 rows are scored although their photos resemble trained ones"
    assert note in capsys.readouterr().out and any(note in text for text in page_data()["notes"])


def test_no_score_is_given_where_copies_of_trained_photos_could_not_be_recognised(scores_of, monkeypatch):
    convert([PHOTO] * 4, [*TRUTH], "--negatives", "0")
    train_on("model", 0)
    monkeypatch.setitem(sys.modules, "imagehash", None)
    with pytest.raises(UserError, match="that the model trained on needs ImageHash: pip install ImageHash"):
        scores_of(Model(BY_CLASS))
    assert scores_of(Model(BY_CLASS), "--include_trained", out="whole")["n"] == 8


def test_a_baseline_with_very_many_background_answers_is_read():
    classes = ["cat", "dog", *(f"a rather long name of class {i}" for i in range(78))]
    convert([PHOTO], classes)
    labels = json.loads(Path("data/test.labels.json").read_text())
    labels["images"] += [{"id": i, "file_name": f"{i}.png", "width": 9, "height": 9} for i in range(2, 252)]
    Path("data/test.labels.json").write_text(json.dumps(labels))
    file = evaluate.DataFile(Path("data/test.parquet"), False)
    file.answers = {row.id: Completion("[]", scores=[]) for row in file.rows + file.absent}
    evaluate.predictions.write_predictions(Path("out/predictions.jsonl"), [file])
    Path("out/scores.json").write_text(json.dumps({"test": {"data_hash": file.data_hash, "format_version": 1}}))
    evaluate.predictions.read_baseline(Path("out"), [file])
    assert len(file.absent) > 20_000 and file.baseline.answers == file.answers


def test_a_mistake_that_was_learnt_by_heart_shows_upside_down(scores_of):
    class ByHeart(Model):
        def stream(self, rows, upside_down):
            for row, answer in zip(rows, super().stream(rows, upside_down)):
                yield (Completion("[]", scores=[]) if row.id == "0/dog" and not upside_down else answer)

    convert([PHOTO[:1], PHOTO, PHOTO, PHOTO], [*TRUTH])  # the first lacks its dog
    scores = scores_of(ByHeart(BY_CLASS), "--include_trained")
    (line,) = map(json.loads, Path("out/label_mistakes.jsonl").read_text().splitlines())
    assert scores["precision"] == 1 and (Path(line["image"]).stem, line["kind"]) == ("p0x", "no_label")
    assert line["predicted"]["bbox"] == pytest.approx(TRUTH["dog"])


def test_a_full_disk_keeps_the_finished_answers(scores_of, capsys):
    convert([PHOTO] * 10, [*TRUTH])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class Filling(Model):
        def stream(self, rows, upside_down):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
            return super().stream(rows, upside_down)

    try:
        with pytest.raises(OSError):
            scores_of(Filling(BY_CLASS))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    scores = again(*Path().glob("out-predictions-*.jsonl"))
    assert 0 < scores["missing"] < 20 and scores["iou_f1"] == pytest.approx(1 - scores["missing"] / 20)


def test_a_photo_that_vanishes_is_counted_and_a_cut_answer_keeps_its_boxes(scores_of):
    class Troubled(Model):
        def stream(self, rows, upside_down):
            first, _, *rest = super().stream(rows, upside_down)
            looping = f"{first[:-1]}, {first[1:-1]}, " + '{"label": "cat", "bbox": [0.0'
            return [Completion(looping, True, None, [0.5, 0.4], looped=True), UserError("gone"), *rest]

    convert([PHOTO] * 2, [*TRUTH])
    scores = scores_of(Troubled(BY_CLASS))
    assert (scores["dropped"], scores["reading"]["looped"], scores["boxes"]["repeats"]) == (1, 1, 1)
    assert (scores["iou_f1"], scores["precision"], scores["recall"]) == (0.5, 1, 0.75)
