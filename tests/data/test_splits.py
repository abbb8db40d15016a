import io
import random
import shutil
import sys
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

import prepare_evals
from nanoground.data.examples import Example, Tally, to_row
from nanoground.data.fingerprints import coco_id
from nanoground.data.rows import write_rows
from nanoground.data.splits import Splitter
from nanoground.data.spool import Spool
from nanoground.errors import UserError
from tests.data_helpers import by_id, camera_view, counts, detailed, form, frames, photo, prepare, voc_xml, write
from tests.generated_mgrounding import box, record

SHARES = {"sft": 0.72, "grpo": 0.18, "test": 0.10}


def splitter_of(examples, check_images=True):
    return Splitter(Spool(examples, io.BytesIO(), check_images, Tally()), Tally())


def split(examples, seed=0, check_images=False, shares=SHARES):
    splitter = splitter_of(examples, check_images)
    return {split: list(splitter.spool.load(indices)) for split, indices in splitter.assign(shares, seed).items()}


def assign(photo_lists, seed=0, task="t"):
    return split((Example(str(i), task, [f"/{p}.jpg" for p in own], "a") for i, own in enumerate(photo_lists)), seed)


def split_of(paths):
    splits = split((Example(str(path), "t", [str(path)], "a") for path in paths), check_images=True)
    return {example.id.rpartition("/")[2]: name for name, examples in splits.items() for example in examples}


def copies_and_videos(paths):
    """How many photos are copies of others, and the length of each video."""
    splitter = splitter_of(Example("", "t", [str(path)], "a") for path in paths)
    copies = len(paths) - len(set(splitter.original))
    return copies, sorted(len(video) for video in splitter.videos.values())


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.integers(0, 60), min_size=1, max_size=3), max_size=40), st.integers(0, 9))
def test_splits_share_no_photo_and_lose_no_row(photo_lists, seed):
    splits = assign(photo_lists, seed)
    assert sorted(int(e.id) for examples in splits.values() for e in examples) == list(range(len(photo_lists)))
    photos = [{path for e in examples for path in e.images} for examples in splits.values()]
    assert all(not first & second for first, second in combinations(photos, 2))


def test_the_seed_decides_the_shares_are_near_and_no_split_is_empty():
    photo_lists = [[i] for i in range(2000)]
    assert assign(photo_lists) == assign(photo_lists) != assign(photo_lists, seed=1)
    assert [len(examples) / 2000 for examples in assign(photo_lists).values()] == pytest.approx(
        [0.72, 0.18, 0.1], abs=0.03
    )
    for seed in range(20):
        sizes = [[len(examples) for examples in assign(photo_lists[:count], seed).values()] for count in (1, 2, 3)]
        assert sizes == [[1, 0, 0], [1, 0, 1], [1, 1, 1]]


def test_a_huge_group_is_for_training():
    photo_lists = [[i] for i in range(30)] + [["shared", f"{i}x"] for i in range(30)]
    assert all(len(assign(photo_lists, seed)["sft"]) > 30 for seed in range(20))


@pytest.mark.parametrize("lengths", [(18, 6, 36, 9, 64, 15), (30, 30, 30, 12, 12, 12, 12, 12, 1, 1, 1), (90, 11, 11)])
def test_a_few_large_videos_are_dealt_to_fit_the_shares(lengths):
    paths = [f"/{video}_mp4-{frame}.jpg" for video, length in enumerate(lengths) for frame in range(length)]
    for seed in range(30):
        examples = (Example(path.partition("_")[0], "t", [path], "a") for path in paths)
        splits = split(examples, seed, shares={"sft": 0.8, "val": 0.1, "test": 0.1})
        assert len(splits["sft"]) >= 0.7 * len(paths) and splits["val"] and splits["test"]
        assert sum(len({example.id for example in examples}) for examples in splits.values()) == len(lengths)


def test_a_photo_keeps_its_split_as_the_set_grows_shrinks_and_moves(tmp_path):
    stills = [detailed(tmp_path / f"old/{i}.jpg", i) for i in range(60)]
    videos = [frames([tmp_path / f"old/{v}_mp4-{i}.jpg" for i in range(3)], v) for v in "abcdefgh"]
    before = split_of(stills[:50] + [path for video in videos for path in video[1:]])
    for path in stills[:10]:
        Image.open(path).resize((120, 90)).save(path.with_name(f"a copy of {path.name}"))
    after = split_of(sorted((tmp_path / "old").rename(tmp_path / "new").iterdir(), reverse=True)[1:])
    assert all(after.get(name, split) == split for name, split in before.items()) and len(set(before.values())) == 3
    assert all(after[f"a copy of {i}.jpg"] == after[f"{i}.jpg"] for i in range(10))
    assert all(len({split for name, split in after.items() if name.startswith(f"{v}_")}) == 1 for v in "abcdefgh")


@pytest.mark.parametrize("make", [detailed, photo])
def test_resized_and_recompressed_copies_are_one_photo(tmp_path, make):
    paths = [make(tmp_path / f"{i}.png", i) for i in range(20)]
    for path in paths[:]:
        image = Image.open(path)
        image.save(resaved := path.with_name(f"{path.stem}a.jpg"), quality=80)
        image.resize((image.width * 3 // 4, image.height * 3 // 4)).save(smaller := path.with_name(f"{path.stem}b.png"))
        paths += [resaved, smaller]
    assert copies_and_videos(paths) == (40, [])


@pytest.mark.parametrize("kind", ["page.jpg", "form.jpg", "shape.png", "colour.jpg"])
def test_photos_that_merely_look_alike_are_neither_copies_nor_a_video(tmp_path, kind):
    paths = []
    for i in range(24):
        rng = random.Random(i)
        image = Image.open(detailed(tmp_path / "form.png")) if "form" in kind else Image.new("RGB", (240, 180), "white")
        x, y = (100 + i % 2, 80 + i // 2) if "shape" in kind else (rng.randrange(230), rng.randrange(170))
        box = (20, 20, 150, 150) if "colour" in kind else (x, y, x + 5, y + 5)
        ImageDraw.Draw(image).rectangle(
            box, (i % 3 * 90, i // 3 % 3 * 90, i // 9 * 90) if "colour" in kind else "black"
        )
        image.save(path := tmp_path / f"{rng.random() if 'shape' in kind else i}{kind}", quality=90)
        paths.append(path)
    assert copies_and_videos(paths) == (0, [])


@pytest.mark.parametrize("filter_name", ["BILINEAR", "LANCZOS", "NEAREST"])
def test_a_copy_is_found_among_many_lookalikes(tmp_path, filter_name):
    paths = [camera_view(tmp_path / f"{random.Random(i).random()}.jpg", 0, i, quality=90) for i in range(30)]
    Image.open(paths[0]).resize((240, 180), Image.Resampling[filter_name]).save(tmp_path / "smaller.jpg")
    Image.open(paths[1]).save(tmp_path / "same settings.jpg", quality=90)
    Image.open(paths[2]).save(tmp_path / "other format.webp")
    copies = [tmp_path / name for name in ("smaller.jpg", "same settings.jpg", "other format.webp")]
    original = splitter_of(Example("", "t", [str(path)], "a") for path in paths + copies).original
    assert len(set(original)) == 30 and list(original[30:]) == list(original[:3])


def empty_view(path, seed):
    """Two of these differ only by the noise of the camera's sensor."""
    pixels = np.asarray(Image.open(detailed(path.parent.parent / "view.png")))
    noisy = pixels + np.random.default_rng(seed).normal(0, 2, pixels.shape)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(path, quality=90)


LOOKALIKES = {
    "cameras.jpg": lambda path, i: camera_view(path, i % 3, i, quality=90),
    "cameras of changing quality.jpg": lambda path, i: camera_view(path, i % 3, i, quality=80 + i),
    "empty views.jpg": empty_view,
    "forms.jpg": lambda path, i: form(path, 1000 + i, quality=80 + i),
    "screenshots.png": lambda path, i: form(path, 1000 + i),
}


@pytest.mark.parametrize("kind", LOOKALIKES)
def test_lookalikes_with_equal_labels_are_all_kept_and_counted(tmp_path, kind):
    for i in range(12):
        path = tmp_path / "in" / ("train" if i < 9 else "test") / f"{'abcdefghijkl'[i]} {kind}"
        LOOKALIKES[kind](path, i)
        write(path.with_suffix(".txt"), "0 0.5 0.5 0.2 0.2")
    write(tmp_path / "in/data.yaml", "train: train\ntest: test\nnames: [cat]")
    splits, summary = prepare(tmp_path / "out", "yolo", "--input", tmp_path / "in")
    assert len(by_id(splits)) == 12 and summary["splits"]["test"]["lookalikes_in_training"] == 3
    assert "3 of the test photos look like a training photo" in str(summary["notes"])
    flags = ["--input", tmp_path / "in", "--exclude", tmp_path / "out/test.parquet"]
    splits, summary = prepare(tmp_path / "rest", "yolo", *flags)
    assert (len(by_id(splits)), len(summary["excluded_photos"]), len(summary["lookalikes_of_excluded"])) == (9, 3, 9)


def test_a_few_lookalikes_stay_together_but_one_cameras_many_views_do_not(tmp_path):
    bursts = split_of([camera_view(tmp_path / f"{a}{b}.jpg", a, b) for a in "abcdefghijklmnop" for b in "xyz"])
    assert len({(name[0], split) for name, split in bursts.items()}) == 16
    views = split_of([camera_view(tmp_path / f"one/frame_{i}.jpg", 0, i) for i in range(40)])
    assert 20 <= list(views.values()).count("sft") <= 35


@pytest.mark.parametrize(
    "name", ["window_frame_{:03}.jpg", "video_games/{}.jpg", "image_jpg.rf.{:x}.jpg", "{:012}.jpg", "clip_{}.png"]
)
def test_no_name_ties_unrelated_photos_together(tmp_path, name):
    paths = [photo(tmp_path / name.format(i), i) for i in range(40)] + [photo(tmp_path / "other.jpg", "other")]
    assert copies_and_videos(paths) == (0, [])
    assert 22 <= list(split_of(paths).values()).count("sft") <= 36


def test_counters_of_twelve_digits_do_not_tie_videos_together(tmp_path):
    videos = [frames([tmp_path / f"{v}.mp4/{i:012}.png" for i in range(1, 4)], v) for v in range(12)]
    splits = split((Example(str(v), "t", [str(path)], "a") for v in range(12) for path in videos[v]), check_images=True)
    assert all(splits.values()) and sum(len({e.id for e in examples}) for examples in splits.values()) == 12


def test_reading_photos_needs_imagehash(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "imagehash", None)
    with pytest.raises(UserError, match="pip install ImageHash"):
        split_of([photo(tmp_path / "a.png")])


def test_frames_are_known_by_their_look_where_no_name_says_video(tmp_path):
    def pans(folder, length, count):
        paths = []
        for i in range(count):
            scene = Image.open(detailed(tmp_path / "scene.png", i // length))
            (tmp_path / folder).mkdir(exist_ok=True)
            scene.crop((3 * (i % length), 0, 3 * (i % length) + 180, 180)).save(tmp_path / folder / f"{i:04d}.png")
            paths.append(tmp_path / folder / f"{i:04d}.png")
        return paths

    assert copies_and_videos(pans("two videos", 15, 30)) == (0, [15, 15])
    assert copies_and_videos(pans("bursts", 3, 24)) == (0, [3] * 8)
    assert copies_and_videos(pans("stills", 1, 30)) == (0, [])


@pytest.mark.parametrize(
    "name",
    ["{}/frame_{:06d}", "{}.MOV-{}_jpg.rf.a1", "{}_frame{}_cam1", "{}/myvideo {} (left)", "{}.mp4/{}", "Clip_{}/{}"],
)
def test_a_name_says_video_where_the_photos_are_not_read(name):
    splits = assign([[name.format(video, 30 * frame)] for video in "abcdefghij" for frame in range(10)])
    assert sum(len({int(e.id) // 10 for e in examples}) for examples in splits.values()) == 10


def test_a_video_keeps_its_split_when_the_set_gains_a_second_folder():
    old = [[f"monday/{video}_mp4-{frame}"] for video in range(30) for frame in range(3)]
    before, after = assign(old), assign([*old, ["tuesday/new_mp4-1"]])
    assert all(example in after[split] for split, examples in before.items() for example in examples)


def test_the_frames_of_a_tracking_video_stay_together_though_no_row_shares_one():
    rows = [
        [f"got/{video}/{frame:08d}" for frame in (start, start + 10)] for video in range(30) for start in (1, 21, 41)
    ]
    for task, together in (("Object_Tracking", True), ("Free-Form", False)):
        videos = [{int(e.id) // 3 for e in examples} for examples in assign(rows, task=task).values()]
        assert (sum(map(len, videos)) == 30) == together


def test_a_chain_of_reused_photos_bends_the_shares_and_says_so(tmp_path, capsys):
    pairs = [(i, i + 1) for i in range(18)] + [(100, 101), (200, 201)]
    records = [record("Referring_Grounding", [f"{i}.jpg" for i in pair], "Where?", box(1, 2, 3, 4)) for pair in pairs]
    flags = ["--input", write(tmp_path / "m.json", records), "--skip_image_check"]
    _, summary = prepare(tmp_path / "out", "mgrounding", *flags, check_images=False)
    assert "and not 72/18/10%" in summary["notes"][-1] and summary["notes"][-1] in capsys.readouterr().err


def labelled(folder, seeds):
    for name, seed in seeds.items():
        photo(folder / name, seed)
        write((folder / name).with_suffix(".xml"), voc_xml(name, [("cat", (1, 1, 9, 9))]))
    return folder


def test_roboflows_copies_stay_together_but_their_name_excludes_none(tmp_path):
    folder = labelled(tmp_path / "in", {f"{i % 10}_jpg.rf.{i:032x}.jpg": i for i in range(30)})
    splits, _ = prepare(tmp_path / "out", "voc", "--input", folder)
    assert sum(len({row.id[0] for row in rows}) for rows in splits.values()) == 10
    write_rows(tmp_path / "eval.jsonl", splits["test"][:1])
    splits, _ = prepare(tmp_path / "rest", "voc", "--input", folder, "--exclude", tmp_path / "eval.jsonl")
    assert len(by_id(splits)) == 29


def evaluation_file(path, *photos):
    write_rows(path, [to_row(Example("0", "t", list(map(str, photos)), [], "cat"))])
    return path


def test_exclude_knows_a_photo_by_content_and_by_coco_id(tmp_path, capsys):
    names = ["renamed.png", "mirrored.png", "COCO_val2014_000000000309.jpg", "000000000310.jpg", "309.jpg"]
    folder = labelled(tmp_path / "in", {name: seed for seed, name in enumerate(names)})
    Image.open(folder / "renamed.png").resize((80, 40)).save(tmp_path / "e.jpg", quality=90)
    Image.open(folder / "mirrored.png").transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(tmp_path / "m.jpg")
    held = ["e.jpg", "m.jpg", "COCO_train2014_000000000309.jpg", "COCO_train2014_000000000310.jpg", "lost.jpg"]
    file = evaluation_file(tmp_path / "eval.jsonl", *(tmp_path / name for name in held))
    flags = ["voc", "--input", folder, "--exclude", file]
    with pytest.raises(UserError, match="1 of its 5 photos were not read .* copies would stay.*lost.jpg"):
        prepare(tmp_path / "out", *flags)
    splits, _ = prepare(tmp_path / "by_name", *flags, "--skip_image_check")
    assert sorted(by_id(splits)) == ["000000000310/cat", "309/cat", "mirrored/cat", "renamed/cat"]
    assert "only their paths are matched" in capsys.readouterr().err
    detailed(tmp_path / "lost.jpg", 9)
    splits, summary = prepare(tmp_path / "out", *flags)
    assert sorted(by_id(splits)) == ["000000000310/cat", "309/cat"]
    assert counts(summary) == {"row whose photo is in an evaluation file": 3}
    assert list(summary["lookalikes_of_excluded"]) == [str(folder / "000000000310.jpg")]
    assert "1 photos resemble a photo of --exclude" in capsys.readouterr().err


@pytest.mark.parametrize(("url", "excluded"), [("http://images.cocodataset.org/val2017/", 1), ("./", 0)])
def test_an_id_excludes_only_where_both_sides_are_known_to_be_coco(tmp_path, url, excluded):
    names = ["000000000007.jpg", "000000000008.jpg"]
    images = [
        {"id": i, "file_name": photo(tmp_path / "in" / n, i).name, "coco_url": url + n} for i, n in enumerate(names)
    ]
    labels = [{"image_id": i, "category_id": 1, "bbox": [10, 10, 20, 20]} for i in range(2)]
    write(tmp_path / "in/all.json", {"images": images, "annotations": labels, "categories": [{"id": 1, "name": "a"}]})
    referent = {"img_id": "000000000007_1", "sents": "a", "bbox": [1, 1, 9, 9], "width": 100, "height": 50}
    flags = ["--input", write(tmp_path / "val.json", [referent]), "--images", tmp_path / "none", "--skip_image_check"]
    prepare_evals.main(["--source", "refcoco", "--output", str(tmp_path / "evals"), *map(str, flags)])
    _, summary = prepare(
        tmp_path / "out", "coco", "--input", tmp_path / "in", "--exclude", tmp_path / "evals/val.jsonl"
    )
    assert (len(summary["excluded_photos"]), len(summary["lookalikes_of_excluded"])) == (excluded, 1 - excluded)


def test_only_coco_names_carry_a_coco_id():
    assert [coco_id(f"/a/{n}.jpg") for n in ("COCO_val2014_000000000042", "000000000042_1")] == [42, 42]
    assert [coco_id(f"/a/{n}.jpg") for n in ("00000042", "202401010042", "frame_000000000042")] == [None] * 3


@pytest.mark.realdata
@pytest.mark.parametrize("by", ["content", "id"])
def test_exclude_finds_the_three_refcoco_photos_in_coco(tmp_path, real_data, by):
    if by == "content":  # under names that give no COCO id away
        names = [shutil.copy(p, tmp_path / f"{i}.jpg") for i, p in enumerate(real_data.glob("refcoco/train2014/*"))]
        write_rows(tmp_path / "evals" / "e.jsonl", [to_row(Example("0", "t", list(map(str, names)), [], "cat"))])
    else:
        flags = ["--input", real_data / "refcoco" / "with_images", "--images", tmp_path / "none", "--skip_image_check"]
        prepare_evals.main(["--source", "refcoco", "--output", str(tmp_path / "evals"), *map(str, flags)])
    files = sorted(tmp_path.glob("evals/*.jsonl"))
    splits, summary = prepare(tmp_path / "out", "coco", "--input", real_data / "coco", "--exclude", *files)
    assert sorted(map(coco_id, summary["excluded_photos"])) == [309, 180239, 212679]
    assert not {path for row in by_id(splits).values() for path in row.images} & summary["excluded_photos"].keys()


@pytest.mark.realdata
def test_cones_pooled_trains_on_most_of_its_videos(tmp_path, real_data):
    flags = ["--input", real_data / "cones", "--no-keep_splits", "--val_share", 0.1, "--shares", 90, 0, 10]
    splits, summary = prepare(tmp_path / "out", "yolo", *flags, check_images=False)
    videos = [{row.id.partition("_mp4")[0] for row in splits[split]} for split in ("sft", "val", "test")]
    assert all(videos) and sum(map(len, videos)) == 6 and summary["splits"]["sft"]["share"] > 0.7
