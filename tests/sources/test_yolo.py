import json
import sys

import pytest
from PIL import Image, ImageOps

from nanoground.errors import UserError
from nanoground.sources.detection import UNLABELLED
from tests.data_helpers import boxes, by_id, counts, photo, prepare, write

LINE = "1 0.3 0.5 0.4 0.6"
BBOX = [0.1, 0.2, 0.5, 0.8]
YAML = "train: images/train\nnames: [dog, cat]\n"


@pytest.fixture
def convert(tmp_path, tmp_path_factory):
    photo(tmp_path / "set/images/train/a.jpg")

    def convert(*flags, labels=LINE, yaml=YAML):
        for name, content in (("labels/train/a.txt", labels), ("data.yaml", yaml)):
            if content is not None:
                write(tmp_path / "set" / name, content)
        splits, summary = prepare(tmp_path_factory.mktemp("out"), "yolo", "--input", tmp_path / "set", *flags)
        return {key: boxes(row) for key, row in by_id(splits).items()}, summary

    return convert


@pytest.mark.parametrize(
    ("labels", "more"),
    [
        (LINE, ""),
        (f"\r\n{LINE}\t\r\n\r\n".encode("utf-16"), ""),
        ("1.0  0,3 0,5 4e-1 .6", ""),
        ("1 0.1 0.8 0.3 0.2 0.5 0.7", ""),
        ("1 0.3 0.2 0.5 0.5 0.3 0.8 0.1 0.5", ""),
        (f"{LINE} 0.9 0.9 0 0", "kpt_shape: [2, 2]"),
        (f"{LINE} 0.9 0.9 2 0 0 0", "kpt_shape: [2, 3]"),
        (f"{LINE} 0", ""),  # From here on, each line ends in a track id.
        (f"{LINE} 1.700000e+01", ""),
        ("1 0.1 0.8 0.3 0.2 0.5 0.7 12", ""),
        ("1 0.1 0.8 0.3 0.2 0.5 0.7 1", "kpt_shape: []"),
        ("1 0.3 0.2 0.5 0.5 0.3 0.8 0.1 0.5 1", ""),
        (f"{LINE} 0.9 0.9 0 0 1", "kpt_shape: [2, 2]"),
        (f"{LINE} 0.9 0.9 2 0 0 0 5", "kpt_shape: [2, 3]"),
    ],
)
def test_boxes_polygons_corners_and_keypoints_give_the_upright_box(convert, labels, more):
    rows, summary = convert(labels=labels, yaml=YAML + more)
    assert rows == {"a/cat": [BBOX]} and summary["classes"] == ["dog", "cat"]


@pytest.mark.parametrize(
    "yaml",
    [
        "train: ../images/train\ntest: ../test/images\nnc: 2\nnames: ['dog', 'cat']",
        "path: ../datasets/set\ntrain: images/train\nval:\ntest: null\nnames:\n  1: cat\n  0: dog",
        "path: images\ntrain: [train]\nnames: [dog, cat]",
        "train: D:\\work\\set\\images\\train\nnames: [dog, cat]",
        "train: &all images/train\nval: *all\nnames: [dog, cat]",
        "train: lists/all.txt\nval: images/train\nnames: [dog, cat]",
    ],
)
def test_the_yaml_file_as_tools_write_it(tmp_path, convert, yaml):
    write(tmp_path / "set/lists/all.txt", "./images/train/a.jpg\n")
    rows, summary = convert(yaml=yaml)
    assert rows == {"a/cat": [BBOX]} and summary["classes"] == ["dog", "cat"]


def test_track_ids_on_some_lines_change_no_box_and_are_counted(convert):
    lines = [LINE, "1 0.7 0.5 0.2 0.2", "0 0.5 0.5 1 1"]
    rows, summary = convert(labels=f"{lines[0]} 3\n{lines[1]}\n{lines[2]} 104")
    assert (
        rows == {"a/cat": [BBOX, [0.6, 0.4, 0.8, 0.6]], "a/dog": [[0, 0, 1, 1]]} == convert(labels="\n".join(lines))[0]
    )
    assert counts(summary, "mended") == {"track id at the end of a line was passed over": 2}


def test_roboflows_way_up_does_not_lead_to_another_set(tmp_path, convert):
    photo(tmp_path / "images/train/b.jpg", 1), write(tmp_path / "labels/train/b.txt", LINE)
    assert convert(yaml="train: ../images/train\nnames: [dog, cat]")[0] == {"a/cat": [BBOX]}


def test_class_names_are_text_and_stay_apart(convert):
    rows, summary = convert(yaml="train: images/train\nnames: [010, no, NO, 1.10]")
    assert list(rows) == ["a/no"] and summary["classes"] == ["010", "no", "NO", "1.10"]
    assert convert("--labels", "cat", "dog")[1]["classes"] == ["dog", "cat"]


def test_a_list_of_classes_does_for_the_yaml_file(tmp_path, convert):
    write(tmp_path / "set/classes.txt", "dog\ncat\n")
    photo(tmp_path / "set/valid/b.dat", 1, format="PNG"), write(tmp_path / "set/valid/b.txt", "0" + LINE[1:])
    rows, summary = convert("--negatives", 0, yaml=None)
    assert rows == {"a/cat": [BBOX], "b/dog": [BBOX]} and summary["splits"]["val"]["rows"] == 1 and not counts(summary)


@pytest.mark.parametrize(
    ("line", "more", "message"),
    [
        ("2 0.3 0.5 0.4 0.6", "", "data.yaml names no class 2"),
        ("cat 0.3 0.5 0.4 0.6", "", "expected a number, found 'cat'"),
        ("1 30 25 40 30", "", "YOLO labels are in 0-1"),
        (f"{LINE} 0.93", "", "confidence must be removed"),
        (f"{LINE} 0.9 0.9 2 0.1 0.1 2", "", "keypoints need kpt_shape"),
        (f"{LINE} 0.93 7", "", "confidence must be removed"),
        (f"{LINE} 0.9 0.9 1 0.1 0.1 0 0.2 0.4 1", "", "Keypoints need kpt_shape"),  # Its last flag is no track id.
        (f"{LINE} 0.9 0.9", "kpt_shape: [2, 3]", "kpt_shape make 10"),
    ],
)
def test_a_bad_line_is_named_and_takes_its_photo_along(tmp_path, convert, line, more, message):
    photo(tmp_path / "set/images/train/b.jpg", 1), write(tmp_path / "set/labels/train/b.txt", f"{LINE}\n{line}")
    with pytest.raises(UserError, match=f"b.txt, line 2: .*{message}"):
        convert(yaml=YAML + more)
    rows, summary = convert("--skip_bad", yaml=YAML + more)
    assert list(rows) == ["a/cat"] and counts(summary) == {"unreadable label file, with its photo": 1}


@pytest.mark.parametrize(
    ("yaml", "message"),
    [
        ("names: [dog", "not valid YAML"),
        ("", "expected YAML with train"),
        ("train: images/train\nnc: 2", "names must list the classes"),
        (YAML + "nc: 3", "nc is 3, but names has 2"),
        (YAML + "val: /gone/val/images", "val: /gone/val/images .* is not found"),
        (YAML + "kpt_shape: 17", "kpt_shape is"),
        (YAML + "names: [cat, dog]", "the key 'names' stands twice"),
        ("train: images/train\nnames: {0: dog, 1: cat, 1: bird}", "the key '1' stands twice"),
        ("train: images/train\nnames: {0: dog, 1: cat, 01: bird}", "two keys of names are one number"),
        ("".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(30)), "over the limit of 20 aliases"),
        (None, "found no data.yaml"),
    ],
)
def test_a_bad_yaml_file_is_named(convert, yaml, message):
    with pytest.raises(UserError, match=message):
        convert(yaml=yaml)


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({"classes.txt": "ant\nbee", "two/labels/classes.txt": "bee\nant"}, ["a/bee", "b/ant"]),
        ({"one/_darknet.labels": "ant\nbee", "two/images/obj.names": "cat\ndog"}, ["a/bee", "b/dog"]),
        ({"data.yaml": "train: [one, two]\nnames: [ant, bee]", "two/classes.txt": "bee\nant"}, ["a/bee", "b/ant"]),
        ({"cfg/obj.names": "ant\nbee", "runs/detect/train/args.yaml": "name: train"}, ["a/bee", "b/bee"]),
        ({"cfg/x.names": "ant\nbee", "cfg/y.names": "bee\nant"}, None),
        ({"data.yaml": "train: [one, two]\nnames: [ant, bee]", "classes.txt": "bee\nant"}, None),
    ],
)
def test_the_nearest_list_names_the_classes(tmp_path, lists, expected):
    for folder, stem in (("one", "a"), ("two", "b")):
        photo(tmp_path / folder / "images" / f"{stem}.jpg", stem), write(tmp_path / folder / f"labels/{stem}.txt", LINE)
    for name, text in lists.items():
        write(tmp_path / name, text)
    flags = ["--input", tmp_path, "--negatives", 0]
    if expected:
        assert sorted(by_id(prepare(tmp_path / "out", "yolo", *flags)[0])) == expected
    else:
        with pytest.raises(UserError, match="could name the classes"):
            prepare(tmp_path / "out", "yolo", *flags)


def test_a_class_that_a_photos_own_list_lacks_is_never_called_absent(tmp_path):
    for folder, names in (("one", "ant\nbee"), ("two", "bee\ncat")):
        photo(tmp_path / folder / f"{folder}.jpg", folder), write(tmp_path / folder / f"{folder}.txt", LINE)
        write(tmp_path / folder / "classes.txt", names)
    photo(tmp_path / "unlabelled/a.jpg")
    rows = by_id(prepare(tmp_path / "out", "yolo", "--input", tmp_path, "--negatives", 1, "--shares", 1, 0, 0)[0])
    assert {key: len(boxes(row)) for key, row in rows.items()} == {"one/bee": 1, "two/cat": 1, "two/bee": 0}


@pytest.mark.parametrize(
    "points", ["0.2 0.4 1 0.4 0.6 1", "0.2 0.4 1 0.4 0.6 1 8", "0.2 0.4 0 0 0 0", "0.2 0.6 0.3 0.7 0 0"]
)
def test_keypoints_without_kpt_shape_are_not_taken_for_a_polygon(convert, points):
    line = f"1 0.3 0.6 0.3 0.38 {points}"
    with pytest.raises(UserError, match="a.txt, line 1: .*kpt_shape"):
        convert(labels=line)
    assert list(convert(labels=line, yaml=YAML + "kpt_shape: []")[0]) == ["a/cat"]


def test_a_missing_yaml_library_is_named(convert, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    with pytest.raises(UserError, match="pip install PyYAML$"):
        convert()


def test_what_has_no_partner_is_counted_and_two_photos_never_share_labels(tmp_path, convert):
    photo(tmp_path / "set/images/train/b.jpg", 1), write(tmp_path / "set/labels/train/c.txt", LINE)
    rows, summary = convert()
    assert rows == {"a/cat": [BBOX]} and counts(summary) == {"label file with no photo": 1, UNLABELLED: 1}
    photo(tmp_path / "set/images/train/a.png", 2)
    with pytest.raises(UserError, match="a.txt: it could be the labels of"):
        convert()


@pytest.mark.parametrize("orientation", range(2, 9))
def test_boxes_are_in_the_upright_photo_unless_the_flag_says_otherwise(tmp_path, convert, orientation):
    image, exif = Image.new("L", (100, 50)), Image.Exif()
    image.paste(255, (10, 5, 40, 20))
    exif[0x0112] = orientation
    image.save(tmp_path / "set/images/train/a.jpg", "PNG", exif=exif)
    upright = ImageOps.exif_transpose(Image.open(tmp_path / "set/images/train/a.jpg"))
    rows, _ = convert("--box_frame", "stated", labels="1 0.25 0.25 0.3 0.3")
    assert rows["a/cat"] == [[value / upright.size[i % 2] for i, value in enumerate(upright.getbbox())]]
    rows, summary = convert()
    assert rows["a/cat"] == [BBOX] and "--box_frame" in json.dumps(summary["assumed"])


@pytest.mark.realdata
def test_cones_keeps_its_splits_and_says_that_they_part_its_videos(tmp_path, real_data):
    splits, summary = prepare(tmp_path / "out", "yolo", "--input", real_data / "cones")
    found = {split: sum(len(boxes(row)) for row in rows) for split, rows in splits.items()}
    assert found == {split: entry["boxes"] for split, entry in summary["splits"].items()}
    assert (found["val"], found["test"]) == (300, 135) and summary["splits"]["test"]["neighbours_in_training"] > 60
    assert sum(entry["photos"] for entry in summary["splits"].values()) + sum(counts(summary).values()) == 1462


def test_cvats_keys_and_roboflows_absent_validation_folder(convert):
    rows, summary = convert(yaml="Train: images/train\nExtra: Extra.txt\nnames: [dog, cat]")
    assert rows == {"a/cat": [BBOX]} and counts(summary) == {"list of photos that is not called train, val or test": 1}
    with pytest.raises(UserError, match="is not found"):
        convert(yaml=YAML + "val: ../valid/images")
    assert counts(convert(yaml=YAML + "val: ../valid/images\nroboflow: {version: 1}")[1]) == {"missing split": 1}
