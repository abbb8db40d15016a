"""From an export to labelled photos. The model is real; where boxes must be right, its engine's tokens are scripted."""

import contextlib
import io
import json
import re
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import evaluate
import predict
import prepare_data
from nanoground import load_detector
from nanoground.data.chats import text_of
from nanoground.errors import UserError
from nanoground.evaluation import inference
from nanoground.rollout.transformers_engine import TransformersEngine
from nanoground.training.checkpoints import find_damage
from tests.train_helpers import LFM2, QWEN, encode, make_policy, photo, row, rows_file, train

CLASSES = ["dog", "cat"]
RUN = ["--rollout", "transformers", "--dataloader_num_workers", "0"]


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def read(path):
    return json.loads(Path(path).read_text())


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """A COCO export with a label file in each split's folder. Some photos have no object, and one has a crowd."""
    folder, rng = tmp_path_factory.mktemp("export"), np.random.default_rng(0)
    for split, count in (("train", 6), ("test", 24)):
        (folder / split).mkdir()
        images, boxes = [], []
        for number in range(1, count + 1):
            size = 91 + number, 70
            name = Path(photo(folder / split, f"{split}{number}", size)).name
            images.append({"id": number, "file_name": name, "width": size[0], "height": size[1]})
            for _ in range(number % 4):
                bbox = [*rng.uniform(0, 40, 2), *rng.uniform(12, 30, 2)]
                box = {"id": len(boxes) + 1, "image_id": number, "category_id": int(rng.integers(1, 3)), "bbox": bbox}
                boxes.append(box | {"area": bbox[2] * bbox[3], "iscrowd": int(len(boxes) == 12)})
        categories = [{"id": number, "name": name} for number, name in enumerate(CLASSES, 1)]
        labels = {"images": images, "annotations": boxes, "categories": categories}
        (folder / split / "_annotations.coco.json").write_text(json.dumps(labels))
    return folder


@pytest.fixture(scope="module", params=["class", "all"])
def trained(request, export, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    flags = ["--source=coco", f"--input={export}", "--keep_splits", "--question_first", f"--ask={request.param}"]
    prepare_data.main([*flags, f"--output={folder}/data"])
    train(
        "sft",
        folder / "data/sft.parquet",
        folder / "sft",
        "--max_steps",
        1,
        "--eval_data",
        folder / "data/test.parquet",
    )
    return folder


@pytest.fixture
def scripted(export, monkeypatch, tmp_path):
    """An engine that finds most objects roughly, and some that are not there. It notes the prompts that it gets."""
    labels, prompts_seen = read(export / "test/_annotations.coco.json"), []

    def answer(name, question):
        image = next((one for one in labels["images"] if one["file_name"] == name), labels["images"][2])
        items = []
        for number, label in enumerate(CLASSES, 1):
            rng = np.random.default_rng(zlib.crc32(f"{name}{label}".encode()))
            own = [
                a["bbox"] for a in labels["annotations"] if (a["image_id"], a["category_id"]) == (image["id"], number)
            ]
            for x, y, w, h in [*own, [50, 20, 20, 20]] if label in question else ():
                box = (np.array([x, y, x + w, y + h]) + rng.normal(0, 1.5, 4)) / ([image["width"], image["height"]] * 2)
                items += [{"label": label, "bbox": box.clip(0, 1).round(3).tolist()}] * (rng.random() < 0.7)
        return json.dumps(items)

    def generate(self, prompts, sampling):
        samples, encoder = [], self.policy.encoder
        for prompt in prompts:
            prompts_seen.append((Path(prompt.paths[0]).name, tuple(prompt.ids)))
            text = answer(Path(prompt.paths[0]).name, text_of(prompt.row.prompt[-1]))
            ids = (encoder.tokenizer.encode(text, add_special_tokens=False) + encoder.stop_ids[:1])[
                : sampling.max_tokens
            ]
            logprobs = -np.random.default_rng(ids).uniform(0, 0.05, len(ids))
            samples.append(self.sample(prompt, ids, logprobs.tolist()))
        return samples

    monkeypatch.setattr(TransformersEngine, "generate", generate)
    monkeypatch.setattr(inference.Predictor, "_check", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    return prompts_seen


def label(model, *flags, out="out"):
    predict.main(["--model", str(model), *RUN, "--output_dir", out, *map(str, flags)])
    return lines_of(f"{out}/detections.jsonl")


def coco_map(labels, coco):
    """What pycocotools gives for a coco.json, whose images and classes are matched to the labels' by name."""
    with contextlib.redirect_stdout(io.StringIO()):
        truth, coco = COCO(labels), read(coco)
        images = {one["file_name"]: one["id"] for one in truth.dataset["images"]}
        classes = {one["name"]: one["id"] for one in truth.dataset["categories"]}
        image_ids = {one["id"]: images[one["file_name"]] for one in coco["images"]}
        class_ids = {one["id"]: classes[one["name"]] for one in coco["categories"]}
        results = [
            {
                "image_id": image_ids[a["image_id"]],
                "category_id": class_ids[a["category_id"]],
                "bbox": a["bbox"],
                "score": a["score"],
            }
            for a in coco["annotations"]
        ]
        scorer = COCOeval(truth, truth.loadRes(results), "bbox")
        scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    return scorer.stats[1], scorer.stats[0]


def test_predict_asks_what_evaluate_asks_and_pycocotools_gives_our_map(export, trained, scripted, capsys):
    model = trained / "sft/final"
    evaluate.main([f"--model={model}", *RUN, f"--data={trained}/data/test.parquet", "--output_dir=eval"])
    evaluated = sorted(scripted)
    scripted.clear()
    lines = label(model, "--images", export / "test")
    assert sorted(scripted) == evaluated and "otherwise than" not in capsys.readouterr().err
    assert [line["query"] for line in lines] == CLASSES * 24
    assert all(0 < box["score"] <= 1 and box["label"] == line["query"] for line in lines for box in line["boxes"])

    scores = read("eval/scores.json")["test"]
    theirs = coco_map(export / "test/_annotations.coco.json", "out/coco.json")
    assert (scores["map@0.5"], scores["map@0.5:0.95"]) == pytest.approx(theirs, abs=1e-6) and 0.1 < theirs[1] < theirs[
        0
    ] < 0.9
    assert scores["absent"]["asked"] >= 6 and scores["false_alarms"]["with_boxes"] > 0
    evaluate.main(["--predictions=eval/predictions.jsonl", f"--data={trained}/data/test.parquet", "--output_dir=again"])
    assert read("again/scores.json")["test"] == scores


def test_yolo_labels_min_score_and_the_python_interface(export, trained, scripted):
    model, photos = trained / "sft/final", export / "test"
    everything = label(model, "--images", photos, "--query", "CAT", out="all")
    middle = float(np.median([box["score"] for line in everything for box in line["boxes"]]))
    lines = label(model, "--images", photos, "--query", "cat", "--min_score", middle, "--yolo")
    assert [line["boxes"] for line in lines] == [
        [b for b in one["boxes"] if b["score"] >= middle] for one in everything
    ]
    assert read("out/summary.json")["below_min_score"] > 0 and Path("out/classes.txt").read_text() == "dog\ncat\n"
    for line in lines:
        rows = [text.split() for text in Path("out/labels", Path(line["image"]).stem + ".txt").read_text().splitlines()]
        for (number, *numbers), box in zip(rows, line["boxes"], strict=True):
            x, y, w, h = np.array(numbers, dtype=float) * ([line["width"], line["height"]] * 2)
            assert number == "1" and [x - w / 2, y - h / 2, x + w / 2, y + h / 2] == pytest.approx(
                box["bbox"], abs=1e-3
            )
    detector = load_detector(model, rollout="transformers", dataloader_num_workers=0)
    assert list(detector.predict(photos, "cat", min_score=middle)) == lines and detector.counts.photos == 24


def test_a_bad_photo_and_a_cut_answer_are_counted_and_a_phone_photo_is_upright(scripted, capsys):
    Path("photos/deeper").mkdir(parents=True)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (300, 100)).save("photos/deeper/<b>phone.jpg", exif=exif)
    Path("photos/broken.jpg").write_text("not a photo")
    Path("photos/notes.txt").touch()
    (line,) = label(LFM2, "--images", "photos", "photos/broken.jpg", "--query", "dog or cat")
    assert (line["image"], line["width"], line["height"]) == ("photos/deeper/<b>phone.jpg", 100, 300) and line["boxes"]
    summary = read("out/summary.json")
    assert list(summary["bad_photos"]) == ["photos/broken.jpg"] and summary["other_files"] == 1
    assert "corrupt" in capsys.readouterr().err and "<b>phone" not in Path("out/report.html").read_text()
    assert read("out/coco.json")["images"][0]["file_name"] == "deeper/<b>phone.jpg"

    (cut,) = label(LFM2, "--images", "photos", "--query", "dog or cat", "--max_completion_length", 5, out="cut")
    assert cut["truncated"] and cut["unreadable"] == "cut_off" and read("cut/summary.json")["truncated"] == 1
    assert "1 answers were cut at --max_completion_length 5" in capsys.readouterr().err
    with pytest.raises(UserError, match="none of the 1 photos"):
        label(LFM2, "--images", "photos/broken.jpg", "--query", "cat", out="none")
    assert not Path("none").exists()


def test_a_stopped_run_keeps_and_exports_what_it_has(export, scripted, monkeypatch):
    generate, written = TransformersEngine.generate, []

    def interrupted(self, prompts, sampling):
        written.append(len(lines_of("out/detections.jsonl")))
        if len(written) == 3:
            raise KeyboardInterrupt
        return generate(self, prompts, sampling)

    monkeypatch.setattr(TransformersEngine, "generate", interrupted)
    with pytest.raises(KeyboardInterrupt):
        label(LFM2, "--images", export / "test", "--query", "cat", "--rollout_batch_size", 4)
    assert (
        written == [0, 4, 8] and len(read("out/coco.json")["images"]) == 8 and not read("out/summary.json")["complete"]
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--images", "nowhere"], "nowhere: no such photo or folder"),
        (["--images", "empty"], "no photo in empty"),
        (["--images", "a.png"], "remembers no classes; say what to find with --query"),
        (["--images", "a.png", "--query", " "], "a --query is empty"),
        (["--images", ".", "--query", "cat", "--yolo"], "2 photos would share the label file a.txt"),
    ],
)
def test_bad_input_is_refused_before_the_engine_starts(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(inference, "start_engine")
    Path("empty").mkdir(), Path("a.png").touch(), Path("a.jpg").touch()
    with pytest.raises(UserError, match=message):
        label(LFM2, *flags)
    assert not Path("out").exists()


def test_keywords_are_checked_as_flags_are():
    for bad in ({"precision": "bfloat16"}, {"rollout": "hf"}, {"max_completion_length": 0}, {"answer_tag": "think"}):
        with pytest.raises(UserError, match=f"--{min(bad)}"):
            load_detector(LFM2, **bad)
    with pytest.raises(TypeError, match="no option 'colour'"):
        load_detector(LFM2, colour=1)
    detector = load_detector(LFM2, answer_tag="<box>", native_prompt=False, precision="bf16")
    assert detector.reader.read('<box>[{"bbox": [0, 0, 1, 1]}]</box>').items and not detector.settings.native_prompt


@pytest.mark.parametrize(
    ("model", "asked", "answer"),
    [
        (LFM2, "Detect all instances of: red circle. Response must", '[{"label": "red circle", "bbox": [0.1000, 0.2'),
        (
            QWEN,
            "Locate red circle, output its bbox coordinates",
            '[{"bbox_2d": [14, 28, 70, 105], "label": "red circle"}]',
        ),
    ],
)
def test_predict_asks_an_untuned_model_natively_and_a_trainer_only_if_told(scripted, tmp_path, model, asked, answer):
    rows = [row("0", photo(tmp_path, "a", (140, 140)), "Find red circle")]
    label(model, "--images", "a.png", "--query", "red circle")
    policy = make_policy(model, "--native_prompt", rows=rows)
    (native,), (plain,) = encode(policy, rows), encode(make_policy(model, rows=rows), rows)
    decode = policy.encoder.tokenizer.decode
    assert (
        scripted == [("a.png", tuple(native.ids))] and asked in decode(native.ids) and answer in decode(native.answer)
    )
    assert "Find red circle" in decode(plain.ids) and asked not in decode(plain.ids)
    with pytest.raises(UserError, match="asks for --box_format"):
        make_policy(model, "--native_prompt", "--box_format", "bbox_2d", rows=rows)


def test_rows_that_ask_otherwise_are_warned_of_and_stay_as_they_are(trained, tmp_path, capsys):
    rows = [row("0", photo(tmp_path, "a"), "Find red circle")]
    model, data = trained / "sft/final", rows_file(tmp_path, rows)
    evaluate.main(
        [f"--model={model}", *RUN, f"--data={data}", f"--output_dir={tmp_path}/out", "--max_completion_length=1"]
    )
    assert "rows asks otherwise than the model was trained" in capsys.readouterr().err
    policy = make_policy(model, rows=rows)
    assert "the question comes after the image" in capsys.readouterr().err
    assert encode(policy, rows)[0].ids == encode(make_policy(rows=rows), rows)[0].ids


def test_the_model_cards_snippet_gives_our_answer_in_stock_transformers(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.open(photo(tmp_path, "a", (200, 130))).save("photo.jpg")
    card = (trained / "sft/final/README.md").read_text()
    assert all(
        words in card for words in (LFM2, "sft.parquet", "sft.py", "--max_steps=1", "`test/iou_f1`", "`dog`, `cat`")
    )
    snippet = {}
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], snippet)

    samples, generate = [], TransformersEngine.generate
    monkeypatch.setattr(TransformersEngine, "generate", lambda *given: samples.extend(made := generate(*given)) or made)
    label(trained / "sft/final", "--images", "photo.jpg", "--query", "dog", "--max_completion_length", 6)
    assert snippet["output"][0].tolist() == samples[-1].prompt.ids + samples[-1].ids

    (trained / "sft/final/README.md").write_text(card + "My own words.")
    assert find_damage(trained / "sft/final") is None
