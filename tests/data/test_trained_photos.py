import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from nanoground.data import trained_photos
from nanoground.data.examples import Example, to_row
from nanoground.data.rows import read_rows, write_rows
from nanoground.data.trained_photos import TrainedPhotos
from nanoground.errors import UserError
from tests.data_helpers import camera_view, detailed, form, prepare, voc_xml, write


def rows_of(*paths):
    return [to_row(Example(str(i), "t", [str(path)], [], "cat")) for i, path in enumerate(paths)]


def record_of(rows):
    return TrainedPhotos.load("random:lfm2-vl-tiny", rows)


def verdicts(record, rows):
    overlap = record.hold_out([to_row(Example("text", "t", [], "a", question="?"))], "rows", added_rows=rows)
    return ["trained" if row in overlap.trained else "alike" if row in overlap.lookalikes else "new" for row in rows]


def test_a_file_with_no_held_out_row_is_refused(tmp_path):
    rows = rows_of(*(detailed(tmp_path / f"{i}.jpg", i) for i in range(3)))
    record = record_of(rows[:1])
    assert record.hold_out(rows[:2], "val", added_rows=rows[2:]) == (rows[1:], rows[:1], [])
    with pytest.raises(UserError, match="all rows of val.* --include_trained"):
        record.hold_out(rows[:1], "val", added_rows=rows[1:])


def test_every_kind_of_copy_is_seen_and_no_other_photo(tmp_path):
    trained = [detailed(tmp_path / "a.png"), detailed(tmp_path / "COCO_val2014_000000000309.jpg", 1)]
    record = record_of(rows_of(*trained))
    image = Image.open(moved := shutil.move(tmp_path / "a.png", tmp_path / "moved.png"))
    copies = {
        "saved.jpg": image,
        "small.jpg": image.resize((120, 90)),
        "mirrored.png": ImageOps.mirror(image),
        "turned.jpg": image.transpose(Image.Transpose.ROTATE_90),
        "saved alike.jpg": Image.open(trained[1]),
    }
    for name, copy in copies.items():
        copy.save(tmp_path / name, **{"quality": 90} if name == "small.jpg" else {})
    same = [moved, *(tmp_path / name for name in copies), tmp_path / "COCO_train2014_000000000309.jpg"]
    ImageOps.invert(image).save(tmp_path / "inverted.png")
    others = [detailed(tmp_path / "a.png", 2), tmp_path / "inverted.png", tmp_path / "missing.png"]
    assert verdicts(record, rows_of(*same, *others)) == ["trained"] * 7 + ["new"] * 3


@pytest.mark.parametrize("name", ["DSC{:04}_jpg.rf.{}.jpg", "{:012}.jpg", "image_jpg.rf.{}{}.jpg"])
def test_a_name_alone_leaves_no_photo_out(tmp_path, name):
    old, new = ([detailed(tmp_path / day / name.format(i, day), f"{day}{i}") for i in range(3)] for day in "ab")
    assert verdicts(record_of(rows_of(*old)), rows_of(*new)) == ["new"] * 3


@pytest.mark.parametrize("views_trained", [1, 4])
def test_a_fixed_cameras_new_photos_are_scored_and_its_copies_are_not(tmp_path, views_trained):
    def export(day):  # the camera counts from 0 again each day
        names = [(camera, f"{camera}{i}_jpg.rf.{day}.jpg") for camera in "abc" for i in range(views_trained)]
        return [camera_view(tmp_path / name, camera, name, quality=90) for camera, name in names]

    record = record_of(rows_of(*export("monday")))
    assert set(verdicts(record, rows_of(*export("tuesday")))) == {"alike"}
    Image.open(tmp_path / "a0_jpg.rf.monday.jpg").save(tmp_path / "copy.jpg", quality=70)
    assert verdicts(record, rows_of(tmp_path / "copy.jpg")) == ["trained"]


def test_a_fingerprint_that_fits_several_trained_photos_proves_nothing(tmp_path):
    record = record_of(rows_of(*(form(tmp_path / f"{i}.png", f"10.{i}") for i in (0, 3, 5, 6, 9))))
    rows = rows_of(form(tmp_path / "new.jpg", "10.8", quality=95), form(tmp_path / "new.png", "10.8"))
    assert verdicts(record, rows) == ["alike", "alike"]


def test_an_original_name_proves_a_coarse_copy_and_counts_an_augmented_one(tmp_path):
    image = Image.open(detailed(tmp_path / "a_jpg.rf.1.jpg"))
    record = record_of(rows_of(tmp_path / "a_jpg.rf.1.jpg"))
    for name in ("a_jpg.rf.2.jpg", "b.jpg"):
        image.resize((200, 150)).resize(image.size).save(tmp_path / name)
    ImageEnhance.Brightness(image).enhance(0.8).save(tmp_path / "a_jpg.rf.3.jpg")
    rows = rows_of(*(tmp_path / name for name in ("a_jpg.rf.2.jpg", "b.jpg", "a_jpg.rf.3.jpg")))
    assert verdicts(record, rows) == ["trained", "alike", "alike"]


def test_the_record_passes_from_stage_to_stage(tmp_path):
    rows = rows_of(*(detailed(tmp_path / f"{i}.jpg", i) for i in range(3)))
    assert verdicts(TrainedPhotos.load(tmp_path), rows) == verdicts(record_of([]), rows) == ["new"] * 3
    for stage in (rows[:1], rows[:2], rows[1:2]):
        TrainedPhotos.load(tmp_path, stage).save(tmp_path)
    record = TrainedPhotos.load(tmp_path)
    assert record.photos.size == 2 and verdicts(record, rows) == ["trained", "trained", "new"]


@pytest.mark.parametrize("damage", [lambda file: write(file, "cut"), lambda file: np.save(file, np.zeros(3))])
def test_a_damaged_record_is_refused(tmp_path, damage):
    damage(tmp_path / trained_photos.FILE)
    with pytest.raises(UserError, match="trained_photos.npy: damaged"):
        TrainedPhotos.load(tmp_path)


def test_stored_fingerprints_spare_the_photos_unless_the_rows_were_edited(tmp_path, monkeypatch):
    for i in range(6):
        detailed(tmp_path / f"in/{i}.jpg", i)
        write(tmp_path / f"in/{i}.xml", voc_xml(f"{i}.jpg", [("cat", (1, 1, 9, 9))], (240, 180)))
    splits, _ = prepare(tmp_path / "out", "voc", "--input", tmp_path / "in", "--augment", "turns")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "imagehash", None)
        record = record_of(read_rows(tmp_path / "out/sft.parquet"))
        with pytest.raises(UserError, match="pip install ImageHash"):
            record_of(read_rows(tmp_path / "out/test.parquet"))
    assert record.photos.size == len(splits["sft"]) / 8 and set(verdicts(record, splits["sft"])) == {"trained"}
    assert set(verdicts(record, splits["grpo"] + splits["test"])) == {"new"}
    write_rows(tmp_path / "out/sft.parquet", splits["test"])
    assert set(verdicts(record_of(read_rows(tmp_path / "out/sft.parquet")), splits["test"])) == {"trained"}


def test_photos_that_there_is_no_time_to_read_are_known_by_their_paths(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(trained_photos, "HASHING_SECONDS", -1)
    rows = rows_of(detailed(tmp_path / "a.jpg"), detailed(tmp_path / "b.jpg", 1))
    assert verdicts(record_of(rows[:1]), rows) == ["trained", "new"]
    assert "by path and name only" in capsys.readouterr().err


@pytest.mark.parametrize("stored_with", ["checkpoint", "rows"])
def test_fingerprints_without_a_sketch_still_prove_copies_and_no_longer_guess(tmp_path, stored_with):
    """The archive holds photos, and the rows and the record that the release c07f8b7 wrote for them."""
    with tarfile.open(Path(__file__).with_name("c07f8b7_photos.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    rows = read_rows(tmp_path / "data/sft.parquet")
    record = TrainedPhotos.load(tmp_path / "model") if stored_with == "checkpoint" else record_of(rows)
    assert record.photos.size == len(rows) == 6 and not record.photos["sketch"].any()

    new = tmp_path / "new"
    new.mkdir()
    smaller = Image.open(tmp_path / "photos/a_jpg.rf.1.jpg").resize((120, 90))
    smaller.save(new / "a_jpg.rf.2.jpg")
    smaller.save(new / "smaller.jpg")
    ImageOps.mirror(Image.open(tmp_path / "photos/b.png")).save(new / "mirrored.png")
    expected = {
        shutil.copy(tmp_path / "photos/000000000001.jpg", new / "renamed.jpg"): "trained",
        new / "mirrored.png": "trained",
        new / "a_jpg.rf.2.jpg": "trained",
        new / "smaller.jpg": "alike",
        detailed(new / "a_jpg.rf.3.jpg", "another"): "new",
        detailed(new / "000000000001.jpg", "a third"): "new",
        camera_view(new / "camera0_jpg.rf.2.jpg", 0, "later"): "alike",
    }
    assert verdicts(record, rows_of(*expected)) == list(expected.values())
