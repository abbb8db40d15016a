import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image, ImageOps

import prepare_data
import prepare_evals
from nanoground.data.images import load_image
from nanoground.data.phrasings import format_hint
from nanoground.data.rows import data_hashes, read_rows
from nanoground.errors import UserError
from nanoground.parser import Parser
from nanoground.sources.detection import UNLABELLED
from tests.data_helpers import boxes, by_id, counts, photo, prepare, question, voc_xml, write

CAT = ("cat", (10, 10, 50, 40))
XML = voc_xml("a.jpg", [CAT])


def voc(folder, photos):
    for i, objects in enumerate(photos):
        photo(folder / "JPEGImages" / f"{i}.jpg", seed=i)
        write(folder / "Annotations" / f"{i}.xml", voc_xml(f"{i}.jpg", objects))
    return folder


def white_part(path):
    image = load_image(path)
    bbox = image.convert("L").point(lambda value: 255 * (value > 128)).getbbox()
    return [value / image.size[i % 2] for i, value in enumerate(bbox)]


def test_scenes_follow_the_seed_and_hold_every_task(tmp_path):
    runs = [prepare(tmp_path / str(i), "synthetic", "--num_scenes", 40, "--seed", i // 2)[0] for i in range(3)]
    assert data_hashes(runs[0]["sft"]) == data_hashes(runs[1]["sft"]) != data_hashes(runs[2]["sft"])
    assert {row.task for row in runs[0]["sft"]} == {"refer", "multi", "absent", "multi_image"}
    for row in by_id(runs[0]).values():
        assert all(("image_id" in item) == (len(row.images) > 1) for item in json.loads(row.solution))
        assert (row.solution == "[]") == (row.task == "absent")


def test_training_wording_varies_and_test_wording_is_pinned(tmp_path):
    splits, _ = prepare(tmp_path / "out", "voc", "--input", voc(tmp_path, [[CAT]] * 100))
    assert {question(row) for row in splits["test"]} == {f"{format_hint(0, False)}\nFind cat."}
    hints, questions = zip(*(question(row).split("\n") for row in splits["sft"]))
    assert len(set(hints)) == 8 and len(set(questions)) > 12


def test_the_short_form_puts_a_bare_question_first(tmp_path):
    splits, _ = prepare(
        tmp_path / "o", "voc", "--input", voc(tmp_path, [[CAT]]), "--no-format_hint", "--question_first"
    )
    assert splits["sft"][0].prompt[0]["content"][0] == {"type": "text", "text": "Find cat"}
    assert splits["sft"][0].solution == '[{"label": "cat", "bbox": [0.1, 0.2, 0.5, 0.8]}]'


def test_negatives_ask_only_for_what_is_absent(tmp_path):
    photos = [[CAT]] * 19 + [[("dog", (0, 0, 9, 9)), ("cat", (5, 5, 5, 5))]]
    splits, summary = prepare(tmp_path / "out", "voc", "--input", voc(tmp_path, photos), "--negatives", 1)
    assert {key for key, row in by_id(splits).items() if row.solution == "[]"} == {f"{i}/dog" for i in range(19)}
    assert counts(summary) == {"box of zero area": 1}
    splits, _ = prepare(tmp_path / "some", "voc", "--input", tmp_path, "--negatives", 0.25, "--shares", 1, 0, 0)
    assert sum(row.solution == "[]" for row in by_id(splits).values()) == 5


def test_flips_mirror_photo_and_box_in_training_splits_only(tmp_path):
    voc(tmp_path, [[CAT, ("left_ear", (0, 0, 9, 9))]] * 10)
    for i in range(10):
        image = Image.new("RGB", (100, 50), (0, 0, 9 * i))
        image.paste("white", CAT[1])
        image.save(tmp_path / "JPEGImages" / f"{i}.jpg")
    splits, summary = prepare(tmp_path / "out", "voc", "--input", tmp_path, "--augment", "flip")
    tested = len(splits["test"]) // 2
    assert len(by_id(splits)) == 30 - tested and not any(row.id.endswith("/flip") for row in splits["test"])
    flips = [row for row in splits["sft"] if row.id.endswith("/flip")]
    assert {row.id.removesuffix("/flip") for row in flips} <= {row.id for row in splits["sft"]}
    assert all(boxes(row) == [white_part(row.images[0])] == [[0.5, 0.2, 0.9, 0.8]] for row in flips)
    assert counts(summary) == {"mirrored copy of a class that names left or right": 10 - tested}


def test_turns_give_eight_different_photos_with_the_box_on_the_object(tmp_path):
    image = Image.new("RGB", (100, 50))
    image.paste("white", (10, 5, 40, 15))
    image.save(tmp_path / "a.png")
    write(tmp_path / "a.xml", voc_xml("a.png", [("cat", (10, 5, 40, 15))]))
    rows = prepare(tmp_path / "out", "voc", "--input", tmp_path, "--augment", "turns")[0]["sft"]
    assert len(rows) == len({row.id for row in rows}) == len({row.solution for row in rows}) == 8
    assert all(boxes(row) == [pytest.approx(white_part(row.images[0]))] for row in rows)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("tool_turns_photos", [True, False])
def test_a_sideways_photo_keeps_its_box_on_the_object(tmp_path, orientation, tool_turns_photos):
    image, exif = Image.new("RGB", (100, 50)), Image.Exif()
    image.paste("white", (10, 5, 40, 20))
    exif[0x0112] = orientation
    image.save(tmp_path / "a.jpg", exif=exif, quality=95)
    seen = ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")) if tool_turns_photos else image
    corners = seen.convert("L").point(lambda value: 255 * (value > 128)).getbbox()
    write(tmp_path / "a.xml", voc_xml("a.jpg", [("cat", corners)], seen.size))
    flags = [] if tool_turns_photos else ["--box_frame", "stated"]
    splits, _ = prepare(tmp_path / "out", "voc", "--input", tmp_path, "--augment", "flip", *flags)
    assert len(splits["sft"]) == 2
    for row in splits["sft"]:
        assert boxes(row) == [pytest.approx(white_part(row.images[0]))]


@pytest.mark.parametrize(
    ("xml", "photo_name"),
    [
        (XML.encode("utf-8-sig"), "JPEGImages/a.jpg"),
        (('<?xml version="1.0" encoding="utf-8"?>' + XML).encode("utf-16"), "JPEGImages/a.jpg"),
        (('<?xml version="1.0" encoding="gbk"?><!--猫-->' + XML).encode("gbk"), "JPEGImages/a.jpg"),
        ('\r\n<?xml version="1.0"?>' + XML.replace("\n", "\r\n\r\n"), "JPEGImages/a.jpg"),
        (XML.replace("<annotation>", '<annotation xmlns="urn:voc">'), "JPEGImages/a.jpg"),
        (voc_xml("a.jpg", [(" cat\n", ("10.0", "10,0", " 50 ", "4e1"))]), "JPEGImages/a.jpg"),
        (voc_xml("a.jpg", [CAT], size=(0, 0)), "JPEGImages/a.jpg"),
        (voc_xml("a.jpg", [("cat", (20, 20, 100, 80))], size=(200, 100)), "JPEGImages/a.jpg"),
        (voc_xml("a.jpg", [("cat", (50, 40, 10, 10)), CAT, ("cat", (3, 3, 3, 9))]), "JPEGImages/a.jpg"),
        (voc_xml("old name.png", [CAT]), "JPEGImages/a.jpg"),
        (voc_xml("C:\\Users\\me\\b.jpg", [CAT]), "JPEGImages/b.jpg"),
        (XML, "JPEGImages/a.JPG"),
        (XML, "Annotations/a.jpeg"),
    ],
    ids=range(13),
)
def test_voc_as_users_save_it_gives_the_clean_result(tmp_path, xml, photo_name):
    write(tmp_path / "Annotations" / "a.xml", xml)
    write(tmp_path / "Annotations" / "._a.xml", b"\0\5")
    photo(tmp_path / "SegmentationClass" / "a.png")
    path = photo(tmp_path / photo_name)
    (row,) = prepare(tmp_path / "out", "voc", "--input", tmp_path / "Annotations")[0]["sft"]
    assert (row.id, row.images, boxes(row)) == ("a/cat", [str(path)], [[0.1, 0.2, 0.5, 0.8]])


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        (XML[:-20], "not valid XML"),
        ('<!DOCTYPE annotation [<!ENTITY c "cat">]>' + XML.replace("cat", "&c;"), "declares entities"),
        (XML + " " * 10_000_000, "over the limit"),
        (XML.replace("<xmin>10", "<xmin>ten"), "object 1: <xmin>: expected a number"),
        (XML.replace("<xmax>50", "<xmax>1,050"), "expected a number, found '1,050'"),
        (XML.replace("<xmax>50", "<xmax>500"), "far outside the photo of 100×50"),
        (voc_xml("a.jpg", [("cat", (0.1, 0.2, 0.5, 0.8))]), "is in 0-1"),
        (voc_xml("gone.jpg", [CAT]), "is missing"),
        (voc_xml("cut.jpg", [CAT]), "cut.jpg is corrupt"),
    ],
    ids=range(9),
)
def test_bad_voc_stops_or_is_counted_and_blocks_nothing(tmp_path, xml, message):
    voc(tmp_path / "in", [[CAT]])
    photo(tmp_path / "in" / "a.jpg", seed=9)
    write(tmp_path / "in" / "cut.jpg", photo(tmp_path / "in" / "cut.jpg").read_bytes()[:-100])
    write(tmp_path / "in" / "bad.xml", xml)
    with pytest.raises(UserError, match=f"bad.xml: .*{message}"):
        prepare(tmp_path / "out", "voc", "--input", tmp_path / "in")
    splits, summary = prepare(tmp_path / "out", "voc", "--input", tmp_path / "in", "--skip_bad")
    assert list(by_id(splits)) == ["0/cat"] and sum(counts(summary).values()) == 1


def coco(folder, *annotations):
    for i in (1, 2):
        photo(folder / "val" / f"{i}.jpg", seed=i)
    content = {
        "images": [{"id": i, "file_name": f"D:\\old\\{i}.jpg", "width": "100", "height": 50} for i in (1, 2)],
        "categories": [{"id": 5, "name": " cat "}, {"id": 6, "name": "dog"}],
        "annotations": [{"image_id": 1, "category_id": 5, "bbox": [10, 10, 40, 30]} | a for a in annotations],
    }
    return write(folder / "annotations" / "instances.json", json.dumps(content).encode("utf-16"))


def test_coco_boxes_are_corners_and_crowds_are_neither_targets_nor_absent(tmp_path):
    file = coco(
        tmp_path,
        {"image_id": "1", "category_id": 5.0, "bbox": ["60", "-1", "42.5", "26"], "iscrowd": "0"},
        {},
        {"category_id": 6, "iscrowd": 1},
    )
    splits, summary = prepare(tmp_path / "out", "coco", "--input", file, "--negatives", 1, "--labels", "CAT", "dog")
    rows = by_id(splits)
    assert boxes(rows.pop("1/cat")) == [[0.1, 0.2, 0.5, 0.8], [0.6, 0, 1, 0.5]]
    assert not rows and counts(summary) == {"crowd box": 1, UNLABELLED: 1}
    assert counts(summary, "mended") == {"box clipped to the photo": 1, "photo found by the end of its path": 2}


@pytest.mark.parametrize(
    ("annotation", "message"),
    [({"image_id": 9}, "no image has"), ({"category_id": 9}, "no category has"), ({"bbox": [1, 2]}, "a box is four")],
)
def test_a_bad_coco_annotation_is_named(tmp_path, annotation, message):
    with pytest.raises(UserError, match=f"instances.json, annotations row 2: {message}"):
        prepare(tmp_path / "out", "coco", "--input", coco(tmp_path, {}, annotation))


def test_rows_find_their_photos_after_moving_without_them(tmp_path):
    prepare(tmp_path / "out", "voc", "--input", voc(tmp_path / "in", [[CAT]]))
    moved = Path(shutil.move(tmp_path / "out", tmp_path / "far" / "away" / "out"))
    assert read_rows(moved / "sft.parquet")[0].images == [str(tmp_path / "in" / "JPEGImages" / "0.jpg")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--labels", "bird"], "no such class. There are: cat"),
        (["--num_scenes", 5], "--num_scenes does not apply to --source voc"),
        (["--shares", 0, 0, 0], "not all 0"),
        (["--val_share", 0.95], "--val_share is a share from 0 to under 0.9"),
        (["--boxes_in", "pixels"], "--boxes_in does not apply to --source voc"),
        (["--exclude", "nothing.jsonl"], "nothing.jsonl: no such file"),
    ],
)
def test_bad_flags_are_refused(tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        prepare(tmp_path / "out", "voc", "--input", voc(tmp_path, [[CAT]]), *flags)


@pytest.mark.parametrize(("script", "source"), [("prepare_data.py", "voc"), ("prepare_evals.py", "refcoco")])
def test_a_script_fails_briefly_and_imports_nothing_heavy(tmp_path, script, source):
    flags = ["--source", source, "--input", tmp_path / "none", "--output", tmp_path / "out"]
    command = [sys.executable, "-X", "importtime", Path(__file__).parents[2] / script, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    lines = done.stderr.splitlines()
    assert done.returncode == 1 and lines[-1].startswith("error: ") and "Traceback" not in done.stderr
    assert not {"torch", "datasets", "pyarrow"} & {line.rpartition("|")[2].strip() for line in lines}


def test_synthetic_scenes_and_reading_rows_need_no_optional_library(tmp_path):
    code = """
import sys
sys.modules.update(dict.fromkeys(["ijson", "defusedxml", "datasets", "yaml"]))
import prepare_data, prepare_evals
from nanoground.data.rows import read_rows, write_rows
prepare_data.main(["--source", "synthetic", "--num_scenes", "4", "--output", sys.argv[1]])
write_rows(sys.argv[1] + "/rows.jsonl", read_rows(sys.argv[1] + "/sft.parquet"))
from nanoground.data.trained_photos import TrainedPhotos
rows, test_rows = read_rows(sys.argv[1] + "/rows.jsonl"), read_rows(sys.argv[1] + "/test.parquet")
assert TrainedPhotos.load("random:", rows).hold_out(test_rows, "test", rows).trained == list(rows)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "out"], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize(
    ("library", "source", "name", "content"),
    [("datasets", "qa", "a.parquet", "PAR1"), ("defusedxml", "voc", "a.xml", XML)],
)
def test_a_missing_library_is_named(tmp_path, monkeypatch, library, source, name, content):
    monkeypatch.setitem(sys.modules, "defusedxml.ElementTree" if source == "voc" else library, None)
    with pytest.raises(UserError, match=f"pip install {library}$"):
        prepare(tmp_path / "out", source, "--input", write(tmp_path / name, content), "--skip_bad")


def test_the_output_follows_the_umask_and_holds_no_stray_file(tmp_path):
    before = os.umask(0o027)
    try:
        prepare(tmp_path / "out", "synthetic", "--num_scenes", 4, "--augment", "flip")
    finally:
        os.umask(before)
    assert {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")} == {
        (True, 0o750),
        (False, 0o640),
    }
    names = {"flipped", "images", "summary.json", "sft.parquet", "grpo.parquet", "test.parquet"}
    names |= {"sft.photos.npz", "grpo.photos.npz"}
    assert set(os.listdir(tmp_path / "out")) == names and os.listdir(tmp_path) == ["out"]


@pytest.mark.realdata
def test_bccd_keeps_every_box_but_the_two_of_zero_area(tmp_path, real_data):
    splits, summary = prepare(tmp_path / "out", "voc", "--input", real_data / "bccd" / "BCCD")
    assert counts(summary)["box of zero area"] == 2
    assert sum(len(boxes(row)) for row in by_id(splits).values()) + sum(counts(summary).values()) == 4888


@pytest.mark.realdata
def test_coco_keeps_every_box_but_the_crowds(tmp_path, real_data):
    splits, summary = prepare(tmp_path / "out", "coco", "--input", real_data / "coco")
    assert counts(summary) == {"crowd box": 17, UNLABELLED: 3}
    assert sum(len(boxes(row)) for row in by_id(splits).values()) == 1389 - 17


def test_a_missing_photo_is_not_replaced_by_its_namesake(tmp_path):
    photo(tmp_path / "in/cam1/1.jpg")
    images = [{"id": i, "file_name": f"cam{i}/1.jpg", "width": 100, "height": 50} for i in (2, 1)]
    labels = [{"image_id": i, "category_id": 1, "bbox": [10 * i, 10, 20, 20]} for i in (2, 1)]
    write(tmp_path / "in/all.json", {"images": images, "annotations": labels, "categories": [{"id": 1, "name": "a"}]})
    for camera in (1, 2):
        write(tmp_path / f"in/cam{camera}/1.xml", voc_xml("1.jpg", [("a", (10 * camera, 10, 30, 30))]))
    for source in ("coco", "voc"):
        with pytest.raises(UserError, match="its image seems to be missing"):
            prepare(tmp_path / source, source, "--input", tmp_path / "in")
        splits, summary = prepare(tmp_path / source, source, "--input", tmp_path / "in", "--skip_bad")
        assert [boxes(row) for row in by_id(splits).values()] == [[[0.1, 0.2, 0.3, 0.6]]]
        assert list(counts(summary).values()) == [1] and "seems to be missing" in str(summary["skipped"])


@pytest.mark.parametrize("flag", ["--download_dir", "--images"])
@pytest.mark.parametrize(("script", "source"), [("prepare_data", "mgrounding"), ("prepare_evals", "refcoco")])
def test_downloads_may_not_lie_in_the_folder_that_a_failure_empties(tmp_path, script, source, flag):
    flags = ["--source", source, "--input", tmp_path, "--output", tmp_path / "out", flag, tmp_path / "out/photos"]
    with pytest.raises(UserError, match="Keep downloads outside"):
        __import__(script).main(list(map(str, flags)))


def test_a_single_scene_holds_its_target_and_nothing_else(tmp_path):
    splits, _ = prepare(tmp_path / "out", "synthetic", "--tasks", "single", "--shapes", "square", "--num_scenes", 6)
    for row in by_id(splits).values():
        image = load_image(row.images[0])
        drawn = image.convert("L").point(lambda value: 255 * (value < 230)).getbbox()
        assert boxes(row) == [pytest.approx([value / image.width for value in drawn], abs=1e-4)]


def test_asking_for_none_of_what_a_source_lacks_is_no_mistake():
    flags = ["--source", "chats", "--input", "rows.jsonl", "--output", "out", "--negatives"]
    assert prepare_data.parse_args([*flags, "0"]).negatives == 0
    with pytest.raises(UserError, match="--negatives does not apply to --source chats"):
        prepare_data.parse_args([*flags, "0.5"])


@pytest.mark.parametrize(
    ("script", "flag", "value", "reads_it", "does_not"),
    [
        (prepare_data, "augment", "flip", "voc", "chats"),
        (prepare_data, "num_scenes", 50, "synthetic", "voc"),
        (prepare_evals, "expressions", "raw", "refcoco", "migbench"),
    ],
)
def test_an_edited_default_counts_as_typed(monkeypatch, script, flag, value, reads_it, does_not):
    class Edited(Parser):
        def parse_args(self, argv):
            self.set_defaults(**{flag: value})
            return super().parse_args(argv)

    def parse(source):
        return script.parse_args(["--source", source, "--output", "out", *["--input", "in"] * (source != "synthetic")])

    parse(does_not)
    monkeypatch.setattr(script, "Parser", Edited)
    assert vars(parse(reads_it))[flag] == value
    with pytest.raises(UserError, match=f"--{flag} does not apply to --source {does_not}"):
        parse(does_not)
