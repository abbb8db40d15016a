import io
import random
import shutil
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

import prepare_evals
from nanoground.data.examples import Example, Tally, to_row
from nanoground.data.fingerprints import coco_id
from nanoground.data.rows import write_rows
from nanoground.data.splits import Splitter
from nanoground.errors import UserError
from tests.data_helpers import by_id, counts, detailed, photo, prepare, voc_xml, write
from tests.generated_mgrounding import box, record

SHARES = {"sft": 0.72, "grpo": 0.18, "test": 0.10}


def split(examples, seed=0, check_images=False, shares=SHARES):
    splitter = Splitter(examples, io.BytesIO(), check_images, Tally())
    return {split: list(splitter.load(indices)) for split, indices in splitter.assign(shares, seed).items()}


def assign(photo_lists, seed=0, task="t"):
    return split((Example(str(i), task, [f"/{p}.jpg" for p in own], "a") for i, own in enumerate(photo_lists)), seed)


def split_of(paths):
    splits = split((Example(str(path), "t", [str(path)], "a") for path in paths), check_images=True)
    return {example.id.rpartition("/")[2]: name for name, examples in splits.items() for example in examples}


def copies_and_videos(paths):
    """How many photos are copies of others, and the length of each video."""
    splitter = Splitter((Example("", "t", [str(path)], "a") for path in paths), io.BytesIO(), True, Tally())
    copies = len(paths) - len(set(splitter.original))
    return copies, sorted(len(shot) for shot in splitter.shots.values())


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


def test_a_huge_group_is_for_training(monkeypatch):
    monkeypatch.setattr("nanoground.data.splits.HUGE_GROUP", 20)
    photo_lists = [[i] for i in range(30)] + [["shared", f"{i}x"] for i in range(30)]
    assert all(len(assign(photo_lists, seed)["sft"]) > 30 for seed in range(20))


def test_a_photo_keeps_its_split_as_the_set_grows_shrinks_and_moves(tmp_path):
    stills = [detailed(tmp_path / f"old/{i}.jpg", i) for i in range(60)]
    frames = [detailed(tmp_path / f"old/{v}_mp4-{i}.jpg", f"{v}{i}") for v in "abcdefgh" for i in range(3)]
    before = split_of(stills[:50] + [path for path in frames if "-1" in path.name or "-2" in path.name])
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
def test_a_name_can_say_video(name):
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


def test_roboflows_copies_stay_together_and_are_excluded_together(tmp_path):
    folder = labelled(tmp_path / "in", {f"{i % 10}_jpg.rf.{i:032x}.jpg": i for i in range(30)})
    splits, _ = prepare(tmp_path / "out", "voc", "--input", folder)
    assert sum(len({row.id[0] for row in rows}) for rows in splits.values()) == 10
    write_rows(tmp_path / "eval.jsonl", splits["test"][:1])
    assert (
        len(by_id(prepare(tmp_path / "rest", "voc", "--input", folder, "--exclude", tmp_path / "eval.jsonl")[0])) == 27
    )


def test_exclude_knows_a_photo_by_content_and_by_coco_id(tmp_path, capsys):
    folder = labelled(tmp_path / "in", {"renamed.png": 1, "000000000309.jpg": 2, "000000000310.jpg": 3, "309.jpg": 4})
    Image.open(folder / "renamed.png").resize((80, 40)).save(tmp_path / "e.jpg", quality=90)
    held = [tmp_path / "e.jpg", tmp_path / "COCO_train2014_000000000309.jpg", tmp_path / "lost.jpg"]
    write_rows(tmp_path / "eval.jsonl", [to_row(Example("0", "t", list(map(str, held)), [], "cat"))])
    flags = ["voc", "--input", folder, "--exclude", tmp_path / "eval.jsonl"]
    with pytest.raises(UserError, match="1 of its 3 photos were not read .* copies would stay.*lost.jpg"):
        prepare(tmp_path / "out", *flags)
    assert "000000000309/cat" not in by_id(prepare(tmp_path / "by_name", *flags, "--skip_image_check")[0])
    assert "only their paths are matched" in capsys.readouterr().err
    detailed(tmp_path / "lost.jpg", 9)
    splits, summary = prepare(tmp_path / "out", *flags)
    assert sorted(by_id(splits)) == ["000000000310/cat", "309/cat"]
    assert counts(summary) == {"row whose photo is in an evaluation file": 2}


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
