"""VOC and COCO labels: which photo they mean, in which frame, and for which class."""

import json
import shutil

import pytest
from PIL import Image

from nanoground.data.augment import with_copies
from nanoground.data.examples import Example, Tally
from nanoground.errors import UserError
from nanoground.sources import photo_index
from tests.data_helpers import boxes, by_id, counts, photo, prepare, question, voc_xml, write

CAT = ("cat", (10, 10, 50, 40))
BBOX = [0.1, 0.2, 0.5, 0.8]


def coco(file, *entries, size=(100, 50), **annotation):
    """Each entry is a file name and the classes in it."""
    names = sorted({name for _, *classes in entries for name in classes})
    images = [{"id": i, "file_name": e[0], "width": size[0], "height": size[1]} for i, e in enumerate(entries)]
    annotations = [
        {"image_id": i, "category_id": names.index(name), "bbox": [10, 10, 40, 30]} | annotation
        for i, (_, *classes) in enumerate(entries)
        for name in classes
    ]
    categories = [{"id": i, "name": name} for i, name in enumerate(names)]
    return write(file, {"images": images, "annotations": annotations, "categories": categories})


@pytest.fixture
def convert(tmp_path_factory):
    def convert(labels, *flags):
        source = "coco" if labels.suffix == ".json" else "voc"
        splits, summary = prepare(
            tmp_path_factory.mktemp("out"), source, "--input", labels, "--shares", 1, 0, 0, *flags
        )
        return by_id(splits), summary

    return convert


@pytest.mark.parametrize("source", ["coco", "voc"])
def test_a_mask_of_the_same_stem_is_never_the_photo(tmp_path, convert, source):
    photo(tmp_path / "labels/masks/7.png")
    file = tmp_path / "labels" / ("all.json" if source == "coco" else "7.xml")
    labels = coco(file, ("7.jpg", "cat")) if source == "coco" else write(file, voc_xml("7.jpg", [CAT]))
    with pytest.raises(UserError, match="7.jpg is missing.*--images"):
        convert(labels)
    path = photo(tmp_path / "frames/7.jpg")
    assert [row.images for row in convert(labels)[0].values()] == [[str(path)]]


def test_a_mask_of_the_same_name_is_not_preferred_for_lying_among_the_labels(tmp_path, convert):
    photo(tmp_path / "annotations/masks/7.png"), photo(tmp_path / "images/7.png")
    with pytest.raises(UserError, match="7.png could be .*--images"):
        convert(coco(tmp_path / "annotations/all.json", ("7.png", "cat")))
    (tmp_path / "images/7.png").unlink(), photo(tmp_path / "masks/8.png")
    with pytest.raises(UserError, match="seems to be missing"):
        convert(coco(tmp_path / "all.json", ("images/8.png", "cat")))


def test_a_set_that_moved_next_to_its_old_folder_is_found(tmp_path, convert):
    path = photo(tmp_path / "new/img/1.jpg")
    (tmp_path / "old").mkdir()
    rows, _ = convert(coco(tmp_path / "new/all.json", (f"{tmp_path}/old/img/1.jpg", "cat")))
    assert rows["0/cat"].images == [str(path)]


def test_two_stale_paths_cannot_share_one_photo(tmp_path, convert):
    photo(tmp_path / "1.jpg"), photo(tmp_path / "2.jpg", 2)
    labels = coco(tmp_path / "all.json", ("north/1.jpg", "cat"), ("south/1.jpg", "cat"), ("south/2.jpg", "cat"))
    rows, summary = convert(labels, "--skip_bad")
    assert list(rows) == ["2/cat"] and counts(summary) == {"missing photo with a namesake": 2}
    assert counts(summary, "mended") == {"photo found by the end of its path": 1}


def test_voc_labels_do_not_take_the_photo_of_another_set(tmp_path, convert):
    for year in ("2007", "2012"):
        write(tmp_path / year / "Annotations/1.xml", voc_xml("1.jpg", [CAT]))
    photo(tmp_path / "2012/JPEGImages/1.jpg")
    with pytest.raises(UserError, match="2007/Annotations/1.xml: its image seems to be missing"):
        convert(tmp_path)


def test_a_voc_file_that_could_mean_two_photos_is_refused_unless_the_set_was_renumbered(tmp_path, convert):
    paths = [str(photo(tmp_path / f"{i}.jpg", i)) for i in range(2)]
    write(tmp_path / "0.xml", voc_xml("1.jpg", [CAT]))
    with pytest.raises(UserError, match="it names .*1.jpg, but is itself named like .*0.jpg"):
        convert(tmp_path)
    write(tmp_path / "1.xml", voc_xml("2.jpg", [CAT]))
    rows, summary = convert(tmp_path)
    assert [row.images[0] for row in rows.values()] == paths and list(counts(summary, "mended").values()) == [2]


def test_the_work_of_a_search_does_not_grow_with_the_namesakes(tmp_path, monkeypatch):
    paths = [write(tmp_path / str(i) / "img/frame.jpg", "") for i in range(200)]
    index, calls, real = photo_index.PhotoIndex(tmp_path), [], photo_index.path_parts
    monkeypatch.setattr(photo_index, "path_parts", lambda path: calls.append(path) or real(path))
    for i, path in enumerate(paths):
        assert index.find([f"{i}/img/frame.jpg"], tmp_path) == index.find(["frame.jpg"], tmp_path / str(i)) == str(path)
    assert len(calls) < 10 * len(paths)


@pytest.mark.parametrize("name", ["a.jpe", "a.dat", "a", "cafe\u0301.jpg"])
def test_whatever_pillow_opens_is_a_photo(tmp_path, convert, name):
    path = photo(tmp_path / "pics" / name, format="JPEG")
    rows, _ = convert(coco(tmp_path / "all.json", (name.replace("e\u0301", "é"), "cat")))
    assert rows["0/cat"].images == [str(path)]


def test_what_is_in_a_photo_is_never_called_absent(tmp_path, convert):
    photo(tmp_path / "a.jpg"), photo(tmp_path / "b.jpg", 1), shutil.copy(tmp_path / "b.jpg", tmp_path / "c.jpg")
    entries = [("a.jpg", "pin\u0303a"), ("./a.jpg", "dog"), ("b.jpg", "piña"), ("c.jpg", "dog")]
    rows, _ = convert(coco(tmp_path / "all.json", *entries), "--negatives", 1)
    assert {key: boxes(row) for key, row in rows.items()} == dict.fromkeys(
        ["0/dog", "0/piña", "2/piña", "3/dog"], [BBOX]
    )


def test_a_rotated_box_becomes_the_upright_one_around_it(tmp_path, convert):
    photo(tmp_path / "a.jpg")
    attribute = "<attributes><attribute><name>rotation</name><value>270</value></attribute></attributes></object>"
    rows, summary = convert(write(tmp_path / "a.xml", voc_xml("a.jpg", [CAT]).replace("</object>", attribute)))
    assert boxes(rows["a/cat"]) == [[0.15, 0.1, 0.45, 0.9]] and list(counts(summary, "mended").values()) == [1]
    rows, _ = convert(coco(tmp_path / "a.json", ("a.jpg", "cat"), attributes={"rotation": 45}))
    assert boxes(rows["0/cat"]) == [pytest.approx([0.0525, 0.005, 0.5475, 0.995], abs=1e-4)]  # 70/√2 a side
    with pytest.raises(UserError, match='"rotation" is 0.5, and only CVAT'):
        convert(coco(tmp_path / "a.json", ("a.jpg", "cat"), rotation=0.5))


@pytest.mark.parametrize(
    ("stored", "orientation", "frame", "bbox"),
    [
        ((200, 100), 1, None, BBOX),
        ((94, 47), 1, None, BBOX),
        ((33, 17), 1, None, BBOX),
        ((200, 400), 8, None, BBOX),
        ((100, 100), 1, "stated", BBOX),
        ((200, 100), 1, "upright", [0.05, 0.1, 0.25, 0.4]),
        ((200, 100), 1, "stated", BBOX),
        ((100, 50), 8, "stated", [0.2, 0.5, 0.8, 0.9]),
        ((100, 50), 8, "upright", [0.2, 0.1, 1, 0.4]),
        ((400, 200), 8, "stated", [0.2, 0.5, 0.8, 0.9]),
        ((200, 400), 8, "stated", BBOX),
    ],
)
def test_box_frame_says_what_the_pixels_refer_to(tmp_path, convert, stored, orientation, frame, bbox):
    exif = Image.Exif()
    exif[0x0112] = orientation
    photo(tmp_path / "a.jpg", size=stored, exif=exif)
    rows, _ = convert(write(tmp_path / "a.xml", voc_xml("a.jpg", [CAT])), *(["--box_frame", frame] if frame else []))
    assert boxes(rows["a/cat"]) == [bbox]


@pytest.mark.parametrize(("stored", "orientation"), [((100, 60), 1), ((100, 50), 6), ((50, 100), 1)])
def test_a_photo_of_another_shape_than_its_labels_state_is_refused(tmp_path, convert, stored, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    photo(tmp_path / "a.jpg", size=stored, exif=exif)
    labels = coco(tmp_path / "a.json", ("a.jpg", "cat"))
    with pytest.raises(UserError, match="state 100×50, and the upright photo is .* another shape. --box_frame stated"):
        convert(labels)
    if stored == (50, 100):
        with pytest.raises(UserError, match="no EXIF to say which way"):
            convert(labels, "--box_frame", "stated")


def test_classes_that_a_set_declares_apart_stay_apart(tmp_path, convert):
    photo(tmp_path / "0.jpg"), photo(tmp_path / "1.jpg", 1)
    labels = coco(tmp_path / "a.json", ("0.jpg", "Q"), ("1.jpg", "Q", "q"))
    rows, summary = convert(labels, "--negatives", 0)
    assert list(rows) == ["0/Q", "1/Q", "1/q"] and summary["classes"] == ["Q", "q"] and not summary["assumed"]
    assert list(convert(labels, "--no-keep_case")[0]) == ["0/Q", "1/Q"]
    write(tmp_path / "0.xml", voc_xml("0.jpg", [("K", CAT[1]), ("K", (1, 1, 9, 9)), ("k", (2, 2, 9, 9))]))
    rows, summary = convert(tmp_path)
    assert list(rows) == ["0/K"] and "--keep_case" in str(summary["assumed"])
    write(tmp_path / "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\nK:1,2,3::\nk:4,5,6::\n")
    assert list(convert(tmp_path)[0]) == ["0/K", "0/k"]


def test_negatives_come_by_default_and_never_from_a_photo_that_nobody_labelled(tmp_path, convert):
    for i in range(3):
        photo(tmp_path / f"{i}.jpg", i)
    labels = coco(tmp_path / "a.json", ("0.jpg", "cat"), ("1.jpg", "cat", "dog"), ("2.jpg",))
    rows, summary = convert(labels)
    assert [key for key, row in rows.items() if row.solution == "[]"] == ["0/dog"] and not summary["notes"]
    assert [count for reason, count in counts(summary).items() if "nobody labelled" in reason] == [1]
    rows, _ = convert(labels, "--unlabelled_as_background", "--negatives", 1)
    assert [key for key, row in rows.items() if row.solution == "[]"] == ["0/dog", "2/cat", "2/dog"]
    assert "sft got no negatives" in convert(labels, "--labels", "cat")[1]["notes"][0]


def test_lvis_has_negatives_only_where_it_says_so(tmp_path, convert):
    photo(tmp_path / "0.jpg"), photo(tmp_path / "1.jpg", 1)
    content = json.loads(coco(tmp_path / "a.json", ("0.jpg", "ant"), ("1.jpg", "bee", "cat")).read_text())
    content["images"][0]["neg_category_ids"], content["images"][1]["neg_category_ids"] = [2], []
    rows, _ = convert(write(tmp_path / "a.json", content), "--negatives", 1)
    assert [key for key, row in rows.items() if row.solution == "[]"] == ["0/cat"]


def test_ask_all_never_asks_for_what_is_there_without_a_box(tmp_path, convert):
    photo(tmp_path / "0.jpg"), photo(tmp_path / "1.jpg", 1), photo(tmp_path / "2.jpg", 2)
    entries = ("0.jpg", "car", "person"), ("1.jpg", "person"), ("2.jpg", "person")
    content = json.loads(coco(tmp_path / "a.json", *entries).read_text())
    content["annotations"][1]["iscrowd"] = content["annotations"][2]["iscrowd"] = 1
    rows, _ = convert(write(tmp_path / "a.json", content), "--ask", "all", "--no-format_hint", "--negatives", 1)
    assert {key: question(row) for key, row in rows.items()} == {
        "0/all": "Find every object (car)",
        "2/all": "Find every object (car, person)",
    }


def test_a_difficult_box_is_a_target_and_is_marked_for_the_scores(tmp_path):
    photo(tmp_path / "a.jpg")
    xml = voc_xml("a.jpg", [CAT, ("cat", (60, 10, 90, 40))]).replace("<bndbox>", "<difficult>1</difficult><bndbox>", 1)
    splits, _ = prepare(tmp_path / "out", "voc", "--input", write(tmp_path / "a.xml", xml), "--shares", 0, 0, 1)
    labels = json.loads((tmp_path / "out/test.labels.json").read_text())["annotations"]
    assert len(boxes(splits["test"][0])) == 2 and [one["difficult"] for one in labels] == [1, 0]


@pytest.mark.parametrize(
    ("label", "mirrored"),
    [(label, False) for label in ("keepRight", "LEFTEYE", "noleftturn", "thumbRight", "LEDRight", "arm_left2")]
    + [(label, True) for label in ("bright spot", "Copyright", "upright piano", "cleft")],
)
def test_a_side_is_found_in_any_spelling(tmp_path, label, mirrored):
    example = Example("0", "t", [str(photo(tmp_path / "a.png"))], [], label)
    assert len(list(with_copies([example], "flip", tmp_path, Tally()))) == 1 + mirrored
