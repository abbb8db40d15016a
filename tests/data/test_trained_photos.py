import shutil
from unittest.mock import Mock

import pytest
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError
from PIL import Image, ImageOps

from nanoground.data import trained_photos
from nanoground.data.examples import Example, to_row
from nanoground.data.rows import read_rows, write_rows
from nanoground.data.trained_photos import TrainedPhotos
from nanoground.errors import UserError
from tests.data_helpers import detailed, prepare, voc_xml, write


def rows_of(*paths):
    return [to_row(Example(str(i), "t", [str(path)], [], "cat")) for i, path in enumerate(paths)]


def record_of(rows):
    return TrainedPhotos.load("random:lfm2-vl-tiny", rows)


def test_a_file_with_no_held_out_row_is_refused(tmp_path):
    rows = rows_of(*(detailed(tmp_path / f"{i}.jpg", i) for i in range(3)))
    record = record_of(rows[:1])
    assert record.hold_out(rows[:2], "val", added_rows=rows[2:]) == (rows[1:], rows[:1], [])
    with pytest.raises(UserError, match="all rows of val.* --include_trained"):
        record.hold_out(rows[:1], "val", added_rows=rows[1:])


def test_every_kind_of_copy_is_seen_and_no_other_photo(tmp_path):
    record = record_of(rows_of(detailed(tmp_path / "a.png"), detailed(tmp_path / "000000000309.jpg", 1)))
    image = Image.open(moved := shutil.move(tmp_path / "a.png", tmp_path / "moved.png"))
    copies = {
        "saved.jpg": image,
        "small.jpg": image.resize((120, 90)),
        "mirrored.png": ImageOps.mirror(image),
        "turned.jpg": image.transpose(Image.Transpose.ROTATE_90),
    }
    for name, copy in copies.items():
        copy.save(tmp_path / name)
    same = [moved, *(tmp_path / name for name in copies), tmp_path / "COCO_train2014_000000000309.jpg"]
    ImageOps.invert(image).save(tmp_path / "inverted.png")
    others = [detailed(tmp_path / "a.png", 2), tmp_path / "inverted.png", tmp_path / "missing.png"]
    assert record.seen(rows_of(*same, *others)) == [True] * 6 + [False] * 3


def test_the_record_passes_from_stage_to_stage(tmp_path):
    rows = rows_of(*(detailed(tmp_path / f"{i}.jpg", i) for i in range(3)))
    assert not TrainedPhotos.load(tmp_path).photos.size and not TrainedPhotos.load("random:lfm2-vl-tiny").photos.size
    assert TrainedPhotos().seen(rows) == [False] * 3
    for stage in (rows[:1], rows[:2]):
        record = TrainedPhotos.load(tmp_path)
        record.add(stage)
        record.save(tmp_path)
    assert (record := TrainedPhotos.load(tmp_path)).photos.size == 2 and record.seen(rows) == [True, True, False]
    write(tmp_path / trained_photos.FILE, "cut")
    with pytest.raises(UserError, match="trained_photos.npy: damaged"):
        TrainedPhotos.load(tmp_path)


def test_a_record_that_the_hub_refuses_is_not_taken_for_none(monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", Mock(side_effect=EntryNotFoundError("no such file")))
    assert not TrainedPhotos.load("owner/model").photos.size
    monkeypatch.setattr("huggingface_hub.hf_hub_download", Mock(side_effect=GatedRepoError("log in", response=Mock())))
    with pytest.raises(UserError, match="owner/model: the hub refused its trained_photos.npy. log in"):
        TrainedPhotos.load("owner/model")


def test_stored_fingerprints_spare_the_photos_unless_the_rows_were_edited(tmp_path, monkeypatch):
    for i in range(6):
        detailed(tmp_path / f"in/{i}.jpg", i)
        write(tmp_path / f"in/{i}.xml", voc_xml(f"{i}.jpg", [("cat", (1, 1, 9, 9))], (240, 180)))
    splits, _ = prepare(tmp_path / "out", "voc", "--input", tmp_path / "in", "--augment", "turns")
    with monkeypatch.context() as patch:
        patch.delattr(trained_photos, "fingerprint")
        record = record_of(read_rows(tmp_path / "out/sft.parquet"))
    assert record.photos.size == len(splits["sft"]) / 8 and all(record.seen(splits["sft"]))
    assert not any(record.seen(splits["grpo"] + splits["test"]))
    write_rows(tmp_path / "out/sft.parquet", splits["test"])
    assert all(record_of(read_rows(tmp_path / "out/sft.parquet")).seen(splits["test"]))


def test_photos_that_there_is_no_time_to_read_are_known_by_their_paths(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(trained_photos, "HASHING_SECONDS", -1)
    rows = rows_of(detailed(tmp_path / "a.jpg"), detailed(tmp_path / "b.jpg", 1))
    assert record_of(rows[:1]).seen(rows) == [True, False] and "by path and name only" in capsys.readouterr().err
