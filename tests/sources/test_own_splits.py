"""A set's own splits, --val_share and --ask all, and what summary.json says of the held-out photos."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from nanoground.data.phrasings import format_hint
from nanoground.errors import UserError
from tests.data_helpers import boxes, by_id, counts, frames, photo, prepare, question, voc_xml, write

CAT, DOG = "1 0.3 0.5 0.4 0.6\n", "0 0.7 0.5 0.4 0.6\n"


def yolo(folder, **splits):
    """Each split is the texts of its label files."""
    for split, labels in splits.items():
        for i, text in enumerate(labels):
            photo(folder / split / "images" / f"{split}{i}.png", f"{split}{i}")
            write(folder / split / "labels" / f"{split}{i}.txt", text)
    return write(folder / "data.yaml", "".join(f"{s}: ../{s}/images\n" for s in splits) + "names: [dog, cat, bird]")


def photos_of(splits):
    return {split: sorted({row.id.partition("/")[0] for row in rows}) for split, rows in splits.items()}


def test_train_is_divided_and_augmented_and_the_rest_stays_as_it_is(tmp_path):
    labels = yolo(tmp_path / "in", train=[CAT] * 8, valid=[CAT + DOG] * 3, test=[DOG, ""])
    splits, summary = prepare(tmp_path / "out", "yolo", "--input", labels, "--negatives", 0, "--augment", "flip")
    found, entries = photos_of(splits), summary["splits"]
    assert sorted(found["sft"] + found["grpo"]) == [f"train{i}" for i in range(8)] and found["grpo"]
    assert len(splits["sft"] + splits["grpo"]) == 16 and found["val"] == ["valid0", "valid1", "valid2"]
    assert {question(row) for row in splits["val"]} == {f"{format_hint(0, False)}\nFind {c}." for c in ("cat", "dog")}
    assert (entries["val"]["empty_photos"], entries["test"]["empty_photos"]) == ([], ["../in/test/images/test1.png"])
    splits, summary = prepare(tmp_path / "pooled", "yolo", "--input", labels, "--no-keep_splits", "--shares", 0, 0, 1)
    assert list(splits) == ["sft", "grpo", "test"] and summary["splits"]["test"]["photos"] == 13
    with pytest.raises(UserError, match="one of them needs a share. --no-keep_splits"):
        prepare(tmp_path / "none", "yolo", "--input", labels, "--shares", 0, 0, 1)


def test_a_copy_of_a_held_out_photo_leaves_the_training_side(tmp_path):
    labels = yolo(tmp_path / "in", train=[CAT] * 5, val=[CAT] * 2, test=[CAT, "", CAT])
    images = {split: tmp_path / "in" / split / "images" for split in ("train", "val", "test")}
    shutil.copy(images["test"] / "test1.png", images["train"] / "train0.png")
    Image.open(images["test"] / "test0.png").resize((200, 100)).save(images["train"] / "train1.png")
    shutil.copy(images["test"] / "test2.png", images["val"] / "val1.png")
    for i, split in enumerate(("train", "val")):
        photo(images[split] / f"x.rf.{i}.jpg", i), write(tmp_path / f"in/{split}/labels/x.rf.{i}.txt", CAT)
    splits, summary = prepare(tmp_path / "out", "yolo", "--input", labels, "--shares", 1, 0, 0)
    assert photos_of(splits) == {
        "sft": ["train2", "train3", "train4", "x.rf.0"],  # a name alone drops nothing
        "grpo": [],
        "val": ["val0", "x.rf.1"],
        "test": ["test0", "test1", "test2"],
    }
    assert counts(summary) == {"photo that is held out too, or a copy of one": 3}


@pytest.mark.parametrize("val", ["", "val: train/images", "val: copy/images", "test: unlabelled/images"])
def test_a_lone_split_or_splits_of_the_same_photos_count_as_none(tmp_path, val):
    labels = yolo(tmp_path / "in", train=[CAT] * 10)
    expected, _ = prepare(tmp_path / "pooled", "yolo", "--input", labels, "--no-keep_splits")
    shutil.copytree(tmp_path / "in/train", tmp_path / "in/copy"), photo(tmp_path / "in/unlabelled/images/u.png", "u")
    write(labels, f"train: train/images\n{val}\nnames: [dog, cat]")
    splits, summary = prepare(tmp_path / "out", "yolo", "--input", labels)
    found = {split: sorted({Path(row.images[0]).stem for row in rows}) for split, rows in splits.items()}
    assert found == photos_of(expected) and all(found.values()) and not summary["own_splits"]
    assert len(by_id(splits)) == (20 if "copy" in val else 10)


def test_a_missing_split_is_announced_and_only_val_is_ever_made(tmp_path):
    def convert(name, *flags, **own):
        flags = ["--input", yolo(tmp_path / name, train=[CAT] * 10, **own), "--shares", 1, 0, 0, *flags]
        splits, summary = prepare(tmp_path / f"{name}-out", "yolo", *flags)
        return {split: {name[:-1] for name in names} for split, names in photos_of(splits).items() if names}, summary

    assert convert("a", test=[CAT])[0] == {"sft": {"train"}, "test": {"test"}}
    assert convert("b", "--val_share", 0.2, test=[CAT])[0] == {"sft": {"train"}, "val": {"train"}, "test": {"test"}}
    found, summary = convert("c", "--val_share", 0.2, val=[CAT])
    assert found == {"sft": {"train"}, "val": {"val"}} and "no test split" in summary["notes"][0]
    found, summary = convert("d", "--val_share", 0.2, "--val_as_test", val=[CAT])
    assert found == {"sft": {"train"}, "val": {"train"}, "test": {"val"}} and summary["splits"]["test"]["own"] == "val"


def test_only_a_sets_own_held_out_split_keeps_photos_that_nobody_labelled(tmp_path):
    labels = yolo(tmp_path / "in", train=[CAT, ""], test=[CAT])
    photo(tmp_path / "in/train/images/a.png", "a"), photo(tmp_path / "in/test/images/b.png", "b")
    splits, summary = prepare(tmp_path / "out", "yolo", "--input", labels, "--shares", 1, 0, 0)
    assert {key: row.solution == "[]" for key, row in by_id(splits).items()} == {
        "train0/cat": False,
        "train1/cat": True,
        "test0/cat": False,
    }
    assert summary["splits"]["test"]["empty_photos"] == ["../in/test/images/b.png"]
    _, summary = prepare(tmp_path / "pooled", "yolo", "--input", labels, "--no-keep_splits", "--shares", 0, 0, 1)
    assert summary["splits"]["test"]["photos"] == 3


def test_neighbouring_frames_that_own_splits_part_are_counted(tmp_path):
    for path in frames([tmp_path / ("train" if i < 4 else "test") / f"a_mp4-{i}.png" for i in range(8)], scene=0):
        write(path.with_suffix(".txt"), CAT)
    write(tmp_path / "classes.txt", "dog\ncat")
    _, summary = prepare(tmp_path / "out", "yolo", "--input", tmp_path)
    assert summary["splits"]["test"]["neighbours_in_training"] == 2 and "2 of the test photos" in str(summary["notes"])


def test_val_share_leaves_test_alone_and_empty_photos_follow_their_copies(tmp_path):
    labels = yolo(tmp_path / "in", train=[CAT] * 20 + [""] * 60)
    images = tmp_path / "in/train/images"
    for i in range(20):
        shutil.copy(images / f"train{i}.png", images / f"train{i + 20}.png")
        shutil.copy(images / f"train{i + 40}.png", images / f"train{i + 60}.png")
    flags = ["--input", labels, "--shares", 60, 10, 30, "--negatives", 0]
    plain, before = prepare(tmp_path / "a", "yolo", *flags)
    splits, summary = prepare(tmp_path / "b", "yolo", *flags, "--val_share", 0.35)
    assert all(splits.values()) and len(by_id(splits)) == 20
    assert [row.messages for row in splits["test"]] == [row.messages for row in plain["test"]]
    assert summary["splits"]["test"] == before["splits"]["test"]
    pixels = {}
    for split, rows in splits.items():
        empty = [tmp_path / "b" / path for path in summary["splits"][split].get("empty_photos", [])]
        assert empty or split in ("sft", "grpo")
        for path in [*empty, *(tmp_path / row.images[0] for row in rows)]:
            assert pixels.setdefault(path.read_bytes(), split) == split


def test_ask_all_gives_a_photo_one_row_and_negatives_only_where_nothing_is(tmp_path):
    labels = yolo(tmp_path / "in", train=[DOG + CAT, CAT, "", "0 0.5 0.5 0 0"])
    flags = ["--input", labels, "--ask", "all", "--negatives", 1, "--shares", 0, 0, 1]
    splits, summary = prepare(tmp_path / "out", "yolo", *flags)
    found = {key: [item["label"] for item in json.loads(row.solution)] for key, row in by_id(splits).items()}
    assert found == {"train0/all": ["cat", "dog"], "train1/all": ["cat"], "train2/all": []}
    assert all(question(row).endswith("Find every object (dog, cat, bird).") for row in splits["test"])
    assert summary["settings"]["ask"] == "all" and len(summary["splits"]["test"]["empty_photos"]) == 1


@pytest.mark.parametrize(
    ("labels", "photos"),
    [("{}/_annotations.coco.json", "{}"), ("annotations/instances_{}2017.json", "{}2017"), ("{}.json", "images/{}")],
)
def test_each_coco_file_finds_its_own_photos_and_keeps_its_crowds(tmp_path, labels, photos):
    categories = [{"id": i, "name": name, "supercategory": "pets"} for i, name in ((10, "ant"), (2, "cat"), (3, "bee"))]
    categories.append({"id": 0, "name": "pets", "supercategory": "none"})
    paths = {}
    for split in ("train", "valid", "test"):
        paths[split] = [photo(tmp_path / "in" / photos.format(split) / f"{i}.jpg", f"{split}{i}") for i in range(2)]
        images = [{"id": i, "file_name": f"{i}.jpg", "width": 100, "height": 50} for i in range(2)]
        annotations = [{"image_id": i, "category_id": 2, "bbox": [10, 10, 40, 30], "iscrowd": i} for i in range(2)]
        write(
            tmp_path / "in" / labels.format(split),
            {"images": images, "annotations": annotations, "categories": categories},
        )
    pooled, _ = prepare(
        tmp_path / "pooled", "coco", "--input", tmp_path / "in", "--no-keep_splits", "--shares", 1, 0, 0
    )
    assert [row.id for row in pooled["sft"]] == ["0/cat", "val/0/cat", "test/0/cat"]
    splits, summary = prepare(tmp_path / "out", "coco", "--input", tmp_path / "in")
    assert [row.images for rows in splits.values() for row in rows] == [[str(own[0])] for own in paths.values()]
    assert summary["classes"] == ["cat", "bee", "ant"]
    crowded = f"../in/{photos.format('valid')}/1.jpg"
    assert summary["splits"]["val"]["empty_photos"] == [crowded]
    trained = [json.loads((tmp_path / f"out/{split}.labels.json").read_text()) for split in ("sft", "grpo")]
    assert sorted(one["iscrowd"] for file in trained for one in file["annotations"]) == [0, 1]
    coco = json.loads((tmp_path / "out/val.labels.json").read_text())
    assert coco["images"][1] == {"id": 2, "file_name": crowded, "width": 100, "height": 50}
    assert [one["name"] for one in coco["categories"]] == summary["classes"]
    assert [(one["image_id"], one["category_id"], one["bbox"], one["iscrowd"]) for one in coco["annotations"]] == [
        (number + 1, 1, [10, 10, 40, 30], number) for number in range(2)
    ]
    paths["valid"][0].unlink()
    with pytest.raises(UserError, match="0.jpg is missing"):
        prepare(tmp_path / "again", "coco", "--input", tmp_path / "in", "--keep_splits")


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({"train": "0", "val": "1", "trainval": "0\n1", "test": "2", "cat_test": "0 -1"}, ("0", "1", "2")),
        ({"trainval": "0\r\n1\r\n\r\n", "Test": "JPEGImages/2.jpg"}, ("01", None, "2")),
        ({"trainval": "0\n1\n2", "val": "1", "test": "1"}, ("02", "1", "")),
    ],
)
def test_voc_follows_its_lists_and_counts_what_is_in_none(tmp_path, lists, expected):
    for i in range(4):
        photo(tmp_path / f"JPEGImages/{i}.jpg", i)
        write(tmp_path / f"Annotations/{i}.xml", voc_xml(f"{i}.jpg", [("cat", (10, 10, 50, 40))]))
    for name, text in lists.items():
        write(tmp_path / f"ImageSets/Main/{name}.txt", text)
    flags = ["--input", tmp_path / "Annotations", "--keep_splits", "--shares", 1, 0, 0]
    splits, summary = prepare(tmp_path / "out", "voc", *flags)
    found = {split: "".join(names) for split, names in photos_of(splits).items()}
    assert (found["sft"], found.get("val"), found["test"]) == expected
    assert counts(summary) == {"photo that is in none of the data set's splits; list it in one": 1}
    write(tmp_path / "ImageSets/Main/train.txt", "0\n9")
    assert "train.txt, line 2: 9" in str(prepare(tmp_path / "again", "voc", *flags)[1])


def test_voc_without_lists_follows_its_folders(tmp_path):
    for split in ("train", "valid", "test"):
        photo(tmp_path / split / "a.jpg", split)
        write(tmp_path / split / "a.xml", voc_xml("a.jpg", [("cat", (10, 10, 50, 40))]))
    splits, _ = prepare(tmp_path / "out", "voc", "--input", tmp_path, "--keep_splits")
    assert photos_of(splits) == {"sft": ["train"], "grpo": [], "val": ["valid"], "test": ["test"]}
    assert boxes(splits["val"][0]) == [[0.1, 0.2, 0.5, 0.8]]


@pytest.mark.realdata
def test_bccd_keeps_its_lists(tmp_path, real_data):
    splits, _ = prepare(tmp_path / "out", "voc", "--input", real_data / "bccd", "--ask", "all")
    assert [len(splits["sft"] + splits["grpo"]), len(splits["val"]), len(splits["test"])] == [205, 87, 72]
