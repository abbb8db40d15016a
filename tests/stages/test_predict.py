"""From an export to labelled photos. The model is real; where boxes must be right, its engine's tokens are scripted."""

import contextlib
import io
import json
import re
import resource
import shutil
import zlib
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy import ndimage

import evaluate
import predict
import prepare_data
import sft
from nanoground import load_detector
from nanoground.data.chats import text_of
from nanoground.data.rows import read_rows
from nanoground.errors import UserError
from nanoground.evaluation import inference, parts
from nanoground.rewards.text import Tags
from nanoground.rollout.drafts import Drafter
from nanoground.rollout.transformers_engine import TransformersEngine
from nanoground.training.checkpoints import find_damage
from tests.train_helpers import LFM2, QWEN, QWEN3, encode, make_engine, make_policy, photo, row, rows_file, train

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

    def answer(name, question, member):
        image = next((one for one in labels["images"] if one["file_name"] == name), labels["images"][2])
        items = []
        for number, label in enumerate(CLASSES, 1):
            rng = np.random.default_rng(zlib.crc32(f"{name}{label}{member or ''}".encode()))
            own = [
                a["bbox"] for a in labels["annotations"] if (a["image_id"], a["category_id"]) == (image["id"], number)
            ]
            for x, y, w, h in [*own, [50, 20, 20, 20]] if label in question else ():
                box = (np.array([x, y, x + w, y + h]) + rng.normal(0, 1.5, 4)) / ([image["width"], image["height"]] * 2)
                items += [{"label": label, "bbox": box.clip(0, 1).round(3).tolist()}] * (rng.random() < 0.7)
        return json.dumps(items)

    def generate(self, prompts, sampling):
        samples, encoder = [], self.policy.encoder
        for prompt, member in product(prompts, range(sampling.n)):
            prompts_seen.append((Path(prompt.images[0].path).name, tuple(prompt.ids)))
            text = answer(Path(prompt.images[0].path).name, text_of(prompt.row.prompt[-1]), member)
            ids = (encoder.tokenizer.encode(text, add_special_tokens=False) + encoder.stop_ids[:1])[
                : sampling.max_tokens
            ]
            logprobs = -np.random.default_rng(ids).uniform(0, 0.05, len(ids))
            samples.append(self.sample(prompt, ids, logprobs.tolist()))
        return samples

    monkeypatch.setattr(TransformersEngine, "generate", generate)
    monkeypatch.setattr(inference.LocalPredictor, "_check", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    return prompts_seen


@pytest.fixture
def answering(monkeypatch, tmp_path):
    """Gives the engine a function from a prompt to its answer's text."""

    def use(answer):
        def generate(self, prompts, sampling):
            samples, encoder = [], self.policy.encoder
            for prompt, _ in product(prompts, range(sampling.n)):
                ids = encoder.tokenizer.encode(answer(prompt), add_special_tokens=False) + encoder.stop_ids[:1]
                ids = ids[: next((n for n in range(len(ids)) if sampling.loops(ids[:n])), None)][: sampling.max_tokens]
                samples.append(self.sample(prompt, ids, [-0.01] * len(ids)))
            return samples

        monkeypatch.setattr(TransformersEngine, "generate", generate)

    monkeypatch.setattr(inference.LocalPredictor, "_check", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    return use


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
    assert "otherwise than" not in capsys.readouterr().err
    lines = label(model, "--images", export / "test")
    printed = capsys.readouterr()
    assert sorted(scripted) == evaluated and "otherwise than" not in printed.err
    questions = [text_of(row.prompt[-1]) for row in read_rows(trained / "data/test.parquet")]
    assert f"first prompt: {next(text for text in questions if 'dog' in text)!r}" in printed.out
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


def test_pil_images_give_the_boxes_of_their_files(answering, tmp_path):
    """The engine boxes what is dark in the pixels that it is sent."""

    def dark(prompt):
        image = prompt.images[0].pil.convert("L").point(lambda value: 255 * (value < 128))
        return json.dumps([{"label": "cat", "bbox": (np.array(image.getbbox()) / (image.size * 2)).tolist()}])

    answering(dark)
    exif = Image.Exif()
    exif[0x0112] = 6
    drawing = Image.new("RGBA", (160, 128))
    drawing.paste("black", (16, 32, 64, 96))
    drawing.save("phone.png", exif=exif)
    opened = Image.open("phone.png")
    detector = load_detector(LFM2, rollout="transformers", dataloader_num_workers=0)
    made, from_file, from_opened = detector.predict([drawing, "phone.png", opened], "cat")
    assert (made["image"], made["boxes"][0]["bbox"]) == (0, [16, 32, 64, 96])
    assert from_opened == from_file | {"image": 2} and from_file["boxes"][0]["bbox"] == [32, 16, 96, 64]
    assert list(detector.predict(drawing, "cat")) == [made] and opened.size == (160, 128)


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


def test_a_full_disk_keeps_the_finished_photos(export, scripted):
    whole = label(LFM2, "--images", export / "test", "--query", "cat", out="whole")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (Path("whole/detections.jsonl").stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(UserError, match="too large.* of 24 photos are kept in out/detections.jsonl") as error:
            label(LFM2, "--images", export / "test", "--query", "cat")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    kept = lines_of("out/detections.jsonl")
    assert len(kept) > 5 and kept == whole[: len(kept)] and f"boxes of {len(kept)} of" in str(error.value)


def test_a_photo_that_goes_in_mid_run_is_counted_and_passed_over(answering, tmp_path):
    photos = [photo(tmp_path, name) for name in "abc"]
    answering(lambda _: Path(photos[1]).unlink(missing_ok=True) or "[]")
    assert [line["image"] for line in label(LFM2, "--images", *photos, "--query", "cat")] == photos[::2]
    summary = read("out/summary.json")
    assert summary["photos"] == 2 and summary["complete"] and "is missing" in summary["bad_photos"][photos[1]]


def test_cut_and_looped_answers_keep_their_boxes_and_only_whole_ones_are_exported(answering):
    crowd = [{"label": "cat", "bbox": [i / 50, 0.25, (i + 1) / 50, 0.75]} for i in range(50)]
    answers = {"crowd": crowd, "loop": crowd[:2] + crowd[2:3] * 40, "none": [], "late": [{"label": "cat " * 4000}]}
    answers["pair"] = crowd[:2]
    Path("set/images").mkdir(parents=True)
    for name in answers:
        photo(Path("set/images"), name, (100, 100))
    answering(lambda prompt: json.dumps(answers[Path(prompt.images[0].path).stem]))
    flags = "--images", "set", "--query", "cat", "--yolo", "--max_completion_length", 400
    cut, late, loop, none, _ = label(LFM2, *flags)
    assert cut["truncated"] and "looped" not in cut and 5 < len(cut["boxes"]) < 50
    assert [box["bbox"] for box in cut["boxes"]] == [[2 * i, 25, 2 * i + 2, 75] for i in range(len(cut["boxes"]))]
    assert loop["looped"] and [box["bbox"][0] for box in loop["boxes"]] == [0, 2, 4] and late["unreadable"]
    summary = read("out/summary.json")
    assert (summary["truncated"], summary["looped"]) == (1, 2) and summary["repeated_boxes"] >= 2
    assert summary["incomplete_photos"] == [line["image"] for line in (cut, late, loop)] and "truncated" not in none

    wanted = {"none": 0, "pair": 2}
    assert [Path(image["file_name"]).stem for image in read("out/coco.json")["images"]] == list(wanted)
    assert Path("out/data.yaml").read_text().startswith("train: images\nval: images\n")
    copies = {path.stem: "/labels/".join(str(path).rsplit("/images/", 1)) for path in Path("out").rglob("*.png")}
    assert {name: Path(path).with_suffix(".txt").read_text().count("\n") for name, path in copies.items()} == wanted
    assert len(list(Path("set").rglob("*"))) == 6
    shutil.rmtree("set")
    prepare_data.main(["--source=yolo", "--input=out", "--shares", "100", "0", "0", "--negatives=1", "--output=data"])
    assert {Path(one.images[0]).stem: len(json.loads(one.solution)) for one in read_rows("data/sft.parquet")} == wanted


def test_a_fault_in_one_classes_answer_keeps_the_photo_out_of_the_exports_and_in_the_report(answering, tmp_path):
    box = {"label": "cat", "bbox": [0.1, 0.1, 0.5, 0.5]}
    about_dogs = {"a": "[]", "b": "[]", "c": "[]", "junk": json.dumps([box, {"bbox": [1]}]), "prose": "Two dogs."}
    about_dogs["unclosed"] = f'[{json.dumps(box)}, {{"label": "dog", "bbox": [0.6'
    photos = [photo(tmp_path, name) for name in about_dogs]

    def answer(prompt):
        is_about_dogs = "dog" in text_of(prompt.row.prompt[-1])
        return about_dogs[Path(prompt.images[0].path).stem] if is_about_dogs else json.dumps([box])

    answering(answer)
    lines = label(LFM2, "--images", *photos, "--query", "cat", "dog", "--yolo", "--lenient", "--report_photos", 4)
    assert all(line["boxes"] for line in lines if line["query"] == "cat")
    assert [image["file_name"] for image in read("out/coco.json")["images"]] == ["a.png", "b.png", "c.png"]
    assert sorted(path.name for path in Path("out/labels").iterdir()) == ["a.txt", "b.txt", "c.txt"]
    assert read("out/summary.json")["incomplete_photos"] == photos[3:]
    page = Path("out/report.html").read_text()
    assert [path for path in photos if path in page] == [photos[0], *photos[3:]]
    assert "not exported (dog: unreadable) Two dogs." in page


def test_a_box_of_no_known_class_keeps_the_photo_out_of_the_exports(trained, answering, tmp_path):
    answering(lambda _: json.dumps([{"label": name, "bbox": [0.1, 0.1, 0.5, 0.5]} for name in ("Cat", "cta")]))
    lines = label(trained / "sft/final", "--images", photo(tmp_path, "a"))
    labels_count = trained.name.startswith("all")  # a model that is asked for one class need not spell it
    assert all(("unknown_labels" in line) == labels_count for line in lines)
    assert len(read("out/coco.json")["images"]) == (0 if labels_count else 1)


def test_yolo_gets_only_files_that_ultralytics_reads_and_further_frames_are_counted(answering, capsys):
    Path("photos").mkdir()
    red, blue = Image.new("RGB", (64, 48), "red"), Image.new("RGB", (64, 48), "blue")
    for name, kind in {"plain.JPG": "JPEG", "web.jfif": "JPEG", "misnamed.jpg": "GIF", "old.ppm": "PPM"}.items():
        red.save(f"photos/{name}", kind)
    red.save("photos/moving.gif", save_all=True, append_images=[blue, red])
    red.save("photos/scan.tif", save_all=True, append_images=[blue])
    red.save("photos/phone.jpg", "MPO", save_all=True, append_images=[blue])  # a second picture, such as a depth map
    answering(lambda _: "[]")
    label(LFM2, "--images", "photos", "--query", "cat", "--yolo")

    formats = {path.name: Image.open(path).format for path in Path("out/images").iterdir()}
    converted = dict.fromkeys(["misnamed.png", "old.png", "moving.png"], "PNG")
    assert formats == converted | {"plain.JPG": "JPEG", "web.jpeg": "JPEG", "scan.tif": "TIFF", "phone.jpg": "MPO"}
    assert Path("out/images/web.jpeg").read_bytes() == Path("photos/web.jfif").read_bytes()
    assert Image.open("out/images/moving.png").tobytes() == red.tobytes()
    assert read("out/summary.json")["unread_frames"] == {"photos/moving.gif": 2, "photos/scan.tif": 1}
    assert "2 files have several frames" in capsys.readouterr().err


def test_only_an_answer_of_boxes_is_ended_where_it_loops(answering):
    zeros = [0] * 48
    texts = [json.dumps(value) for value in ({"errors": [], "counts": zeros}, {"bbox": "none", "counts": zeros}, zeros)]
    rows = [row(str(number), "Count them", answer=text) for number, text in enumerate([*texts, "[]"])]
    answering(lambda prompt: texts[int(prompt.row.id) % 3])
    *answers, boxes = inference.generate_answers(make_engine(make_policy()), rows, 999, Tags())[0]
    assert answers == texts and boxes.looped


def test_large_photos_are_scaled_to_fit_and_come_in_smaller_chunks(answering, monkeypatch, tmp_path):
    photos = [photo(tmp_path, name, (640, 640)) for name in "abc"] + [photo(tmp_path, name) for name in "defg"]
    answering(lambda _: "[]")
    chunks, generate = [], TransformersEngine.generate
    monkeypatch.setattr(TransformersEngine, "generate", lambda *given: chunks.append(given[1]) or generate(*given))
    monkeypatch.setattr("nanoground.evaluation.chunks.CHUNK_PIXELS", 600_000)
    flags = "--query", "cat", "dog", "--max_image_tokens", 400, "--max_prompt_length", 300
    assert len(label(QWEN3, "--images", *photos, *flags)) == 14
    assert [len({prompt.images[0].path for prompt in chunk}) for chunk in chunks] == [2, 2, 5]
    assert 200 < max(len(prompt.ids) for chunk in chunks for prompt in chunk) <= 300


@pytest.mark.slow
def test_a_model_that_has_learnt_40_boxes_gives_them_all_with_no_length_flag(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    boxes = [[x / 10, y / 10, (x + 1) / 10, (y + 1) / 10] for x in range(8) for y in range(5)]
    target = json.dumps([{"label": "cat", "bbox": box} for box in boxes])
    data = rows_file(tmp_path, [replace(row("0", photo(tmp_path, "a", (100, 100)), "cat", answer=target), task="coco")])
    flags = "--max_steps=80 --batch_size=1 --learning_rate=3e-3 --adam_beta2=0.95 --box_decimals=1 --freeze vision"
    sft.main([f"--model={LFM2}", f"--data={data}", "--output_dir=sft", *RUN, *flags.split()])
    assert len(encode(make_policy("sft/final"), read_rows(data))[0].answer) > 2 * 256

    (line,) = label("sft/final", "--images", "a.png")
    assert np.array([box["bbox"] for box in line["boxes"]]) == pytest.approx(100 * np.array(boxes))
    evaluate.main(["--model=sft/final", *RUN, f"--data={data}", "--output_dir=eval", "--include_trained"])
    assert [read("eval/scores.json")["rows"][name] for name in ("iou_f1", "precision", "recall")] == [1, 1, 1]


def test_tiles_give_the_whole_photos_boxes_on_every_path(answering, monkeypatch):
    """The engine boxes what is white in the pixels that it is sent."""
    boxes = [[8, 8, 40, 24], [80, 72, 120, 112], [124, 72, 164, 112], [40, 140, 280, 180]]
    for name, size, own in (("large", (300, 200), boxes), ("small", (64, 64), boxes[:1])):
        image = Image.new("RGB", size)
        for box in own:
            image.paste("white", box)
        image.save(f"{name}.png")

    def white(prompt):
        mask = np.asarray(prompt.images[0].pil.convert("L")) > 127
        found = [[x.start, y.start, x.stop, y.stop] for y, x in ndimage.find_objects(ndimage.label(mask)[0])]
        return json.dumps([{"label": "cat", "bbox": (box / np.tile(mask.shape[::-1], 2)).tolist()} for box in found])

    def same(found, wanted):
        return np.array(sorted(found)) == pytest.approx(np.array(sorted(wanted)), abs=1.1)

    answering(white)
    decoded, load = [], parts.load_image
    monkeypatch.setattr(parts, "load_image", lambda path: decoded.append(path) or load(path))
    flags = "--tile_size", 128, "--max_completion_length", 999, "--rollout_batch_size", 5
    lines = label(LFM2, "--images", "large.png", "small.png", "--query", "cat", "dog", *flags)
    for line, wanted in zip(lines, [boxes, boxes, boxes[:1], boxes[:1]], strict=True):
        assert same([box["bbox"] for box in line["boxes"]], wanted)
    assert decoded == ["large.png", "small.png"]
    (voted,) = label(LFM2, "--images", "large.png", "--query", "cat", "--samples", 2, *flags, out="vote")
    assert same([box["bbox"] for box in voted["boxes"]], boxes) and {box["score"] for box in voted["boxes"]} == {1}

    target = json.dumps([{"label": "cat", "bbox": (box / np.array([300, 200] * 2)).tolist()} for box in boxes])
    rows = [replace(row("0", str(Path("large.png").resolve()), "Find cat", answer=target), task="coco")]
    data = rows_file(Path.cwd(), rows)
    evaluate.main([f"--model={LFM2}", *RUN, f"--data={data}", "--output_dir=eval", *map(str, flags)])
    assert [read("eval/scores.json")["rows"][name] for name in ("precision", "recall", "map@0.5")] == [1, 1, 1]
    evaluate.main(
        [f"--model={LFM2}", *RUN, f"--data={data}", "--output_dir=check", "--include_trained", *map(str, flags)]
    )
    assert not lines_of("check/label_mistakes.jsonl")  # upside down too, every box comes back to its label

    policy = make_policy(LFM2, *flags, rows=rows)
    other = row("1", rows[0].images[0], "What is this?", answer="A flag")
    answering(lambda prompt: white(prompt) if prompt.row.task else prompt.images[0].path)
    (tiled, whole), _ = inference.generate_answers(make_engine(policy), [*rows, other], 256, Tags.of(policy.args))
    assert same([list(np.array([300, 200] * 2) * item["bbox"]) for item in json.loads(tiled)], boxes)
    assert whole == other.images[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--images", "nowhere"], "nowhere: no such photo or folder"),
        (["--images", "empty"], "no photo in empty"),
        (["--images", "videos/clip.MP4"], "clip.MP4 is a video.*ffmpeg"),
        (["--images", "videos"], "clip.MP4 is a video.*ffmpeg"),
        (["--images", "a.png"], "remembers no classes; say what to find with --query"),
        (["--images", "a.png", "--query", " "], "a --query is empty"),
        (["--images", ".", "--query", "cat", "--yolo"], "2 photos would share the label file a.txt"),
    ],
)
def test_bad_input_is_refused_before_the_engine_starts(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(inference, "start_engine")
    Path("empty").mkdir(), Path("a.png").touch(), Path("a.jpg").touch()
    Path("videos").mkdir(), Path("videos/clip.MP4").touch()
    with pytest.raises(UserError, match=message):
        label(LFM2, *flags)
    assert not Path("out").exists()


def test_keywords_are_checked_as_flags_are():
    bad = {"precision": "bfloat16", "rollout": "hf", "max_completion_length": 0, "answer_tag": "think", "lenient": "no"}
    for name, value in [*bad.items(), ("tile_size", False)]:
        with pytest.raises(UserError, match=name):
            load_detector(LFM2, **{name: value})
    with pytest.raises(TypeError, match="no option 'colour'"):
        load_detector(LFM2, colour=1)
    options = {"native_prompt": False, "lenient": False, "tile_size": None, "system_prompt": "--see http://a.b/?c"}
    detector = load_detector(LFM2, answer_tag="<box>", precision="bf16", **options)
    assert detector.predictor.reader.read('<box>[{"bbox": [0, 0, 1, 1]}]</box>').items
    assert not detector.settings.native_prompt and detector.settings.system_prompt == options["system_prompt"]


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
        + ["--no-reword"]
    )
    assert "asks otherwise than the model was trained" in capsys.readouterr().err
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
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1].replace("tokens=256", "tokens=6"), snippet)

    samples, generate = [], TransformersEngine.generate
    monkeypatch.setattr(TransformersEngine, "generate", lambda *given: samples.extend(made := generate(*given)) or made)
    label(trained / "sft/final", "--images", "photo.jpg", "--query", "dog", "--max_completion_length", 6)
    assert snippet["output"][0].tolist() == samples[-1].prompt.ids + samples[-1].ids

    (trained / "sft/final/README.md").write_text(card + "My own words.")
    assert find_damage(trained / "sft/final") is None


# ---- The vote


def evaluated(*flags, out):
    evaluate.main([*map(str, flags), "--output_dir", out])
    (scores,) = read(f"{out}/scores.json").values()
    return scores


def test_a_vote_exports_its_answer_and_only_map_sees_the_weaker_boxes(export, trained, scripted, capsys):
    model, data = trained / "sft/final", f"--data={trained}/data/test.parquet"
    greedy = evaluated("--model", model, *RUN, data, out="greedy")
    voted = evaluated("--model", model, *RUN, data, "--samples", 5, "--baseline", "greedy", out="vote")
    assert "5 samples voted on each answer" in capsys.readouterr().out
    assert voted["baseline"]["difference"]["map@0.5:0.95"] == pytest.approx(
        voted["map@0.5:0.95"] - greedy["map@0.5:0.95"]
    )

    again = evaluated("--predictions", "vote/predictions.jsonl", data, "--baseline", "greedy", out="again")
    assert again == voted and lines_of("again/predictions.jsonl") == lines_of("vote/predictions.jsonl")
    itself = evaluated("--predictions", "vote/predictions.jsonl", data, "--baseline", "vote", out="itself")
    assert itself["baseline"]["difference"]["intervals"]["map@0.5:0.95"] == [0, 0]

    Path("answers.jsonl").write_text(Path("vote/predictions.jsonl").read_text().replace('"weaker"', '"ignored"'))
    answers = evaluated("--predictions", "answers.jsonl", data, out="answers")
    for name in ("iou_f1", "precision", "recall", "false_alarms", "best_f1"):
        assert answers[name] == voted[name]
    assert answers["map@0.5"] < voted["map@0.5"] and answers["curve"][-1]["recall"] < voted["curve"][-1]["recall"]

    labels = export / "test/_annotations.coco.json"
    label(model, "--images", export / "test", "--samples", 5)
    assert read("out/summary.json")["samples"] == 5
    assert coco_map(labels, "out/coco.json") == pytest.approx((answers["map@0.5"], answers["map@0.5:0.95"]), abs=2e-3)


@pytest.fixture
def drawn(monkeypatch, tmp_path):
    """The token ids that the real engine samples, for each photo's name."""
    groups, generate = {}, TransformersEngine.generate

    def spy(self, prompts, sampling):
        samples = generate(self, prompts, sampling)
        for sample in samples if sampling.temperature else ():
            groups.setdefault(Path(sample.prompt.images[0].path).stem, []).append(sample.ids[:6])
        return samples

    monkeypatch.setattr(TransformersEngine, "generate", spy)
    monkeypatch.setattr(inference, "TEMPERATURE", 10.0)  # at 1, a random model only repeats its last token
    monkeypatch.chdir(tmp_path)
    return groups


def test_a_seed_gives_the_same_samples_whatever_the_batch_the_order_and_the_script(drawn, tmp_path):
    photos = [photo(tmp_path, name) for name in "abc"]
    shutil.copy(photos[0], "copy.png")

    def samples_of(run):
        drawn.clear()
        run()
        return dict(drawn)

    def predicted(images, **options):
        options = {"rollout": "transformers", "samples": 3, "max_completion_length": 6} | options
        detector = load_detector(LFM2, dataloader_num_workers=0, **options)
        return samples_of(lambda: list(detector.predict(images, "dog")))

    together = predicted([*photos, "copy.png"])
    assert together.pop("copy") == together["a"] != together["b"] and len(set(map(tuple, together["a"]))) == 3
    assert predicted(photos[::-1], rollout_batch_size=1) == together
    assert predicted(photos, seed=1)["a"] != together["a"]

    data = rows_file(tmp_path, [row(path, path, "Find dog", answer="[]") for path in photos])
    flags = ["--model", LFM2, *RUN, "--data", data, "--samples", 3, "--max_completion_length", 9]
    assert samples_of(lambda: evaluated(*flags, out="eval")) == together


def test_speculative_decoding_never_reads_a_rows_answer_and_text_is_answered_greedily(drawn, monkeypatch, tmp_path):
    texts_read, read_tokens = [], Drafter.read
    monkeypatch.setattr(Drafter, "read", lambda self, *args: texts_read.append(args[1]) or read_tokens(self, *args))

    def read_with(answer, out):
        texts_read.clear()
        boxes = row("boxes", photo(tmp_path, "a"), "Where?", answer=answer)
        data = rows_file(tmp_path, [boxes, row("text", photo(tmp_path, "b"), "How many?", answer="3")])
        evaluated("--model", LFM2, *RUN, "--data", data, "--samples", 2, "--max_completion_length", 6, out=out)
        return list(texts_read)

    with_box = read_with('[{"label": "cat", "bbox": [0.1, 0.2, 0.3, 0.4]}]', "box")
    assert with_box and with_box == read_with("[]", "none")
    assert list(drawn) == ["a"]


def test_a_vote_on_a_label_that_holds_a_box_is_scored_the_same_again(answering, tmp_path):
    answer = json.dumps([{"label": "left of [0.5, 0.5, 0.9, 0.9]", "bbox": [0.1, 0.2, 0.3, 0.4]}])
    answering(lambda _: answer)
    data = rows_file(tmp_path, [row("0", photo(tmp_path, "a"), "What is to the left?", answer=answer)])
    voted = evaluated("--model", LFM2, *RUN, "--data", data, "--samples", 2, out="vote")
    assert voted["iou_f1"] == 1 and evaluated("--predictions=vote/predictions.jsonl", "--data", data, out="b") == voted
