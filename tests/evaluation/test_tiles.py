import json

import numpy as np
import pytest

from nanoground.data.transforms import TILE_OVERLAP, View
from nanoground.evaluation.answers import AnswerReader, Completion
from nanoground.evaluation.tiles import cover, join
from nanoground.rewards.text import Tags
from tests.mosaics import write_split
from utils import iou

READER = AnswerReader(Tags(), False)
SIZE, SIDE = (1000, 700), 300


def seen(objects, tile, noise=lambda: 0, size=SIZE):
    """What a model would answer that has learnt its training tiles."""
    tile_size = tile[2] - tile[0], tile[3] - tile[1]
    view, items = View(tuple(np.divide(tile, size * 2)), tile=tile_size), []
    for label, box in objects:
        if moved := view.move(np.divide(box, size * 2).tolist()):
            items.append({"label": label, "bbox": (moved + noise() / np.array(tile_size * 2)).clip(0, 1).tolist()})
    return Completion(json.dumps(items), scores=[0.5] * len(items))


def in_pixels(answer):
    return [(item["label"], np.multiply(item["bbox"], SIZE * 2)) for item in json.loads(answer)]


@pytest.mark.parametrize("size", [(1, 1), (300, 300), (301, 120), (540, 541), (8660, 5773)])
def test_tiles_overlap_and_reach_every_edge(size):
    tiles = np.array(cover(size, SIDE))
    assert (tiles[:, 2:] - tiles[:, :2] == np.minimum(size, SIDE)).all() and len(np.unique(tiles, axis=0)) == len(tiles)
    assert not tiles[0, :2].any() and tuple(tiles[-1, 2:]) == size
    assert all((np.diff(np.unique(tiles[:, axis])) <= SIDE * (1 - TILE_OVERLAP)).all() for axis in (0, 1))


SCENES = {
    "touching": [("a", (x, y, x + 70, y + 70)) for x in range(0, 900, 70) for y in range(0, 600, 70)],
    "overlapping": [("a", (x, 190, x + 100, 290)) for x in range(10, 900, 40)],
    "larger than the overlap": [("a", (x, 130, x + 220, 350)) for x in range(30, 750, 220)],
    "larger than a tile": [("a", (50, 40, 900, 650)), ("a", (230, 210, 290, 280))],
    "two classes in one place": [("K", (200, 100, 400, 200)), ("k", (200, 100, 400, 200))],
}


@pytest.mark.parametrize("name", SCENES)
def test_each_object_comes_out_once_and_whole(name):
    rng = np.random.default_rng(0)
    answers = {tile: seen(SCENES[name], tile, lambda: rng.uniform(-2, 2, 4)) for tile in cover(SIZE, SIDE)}
    found = in_pixels(join(answers, READER))
    assert len(found) == len(SCENES[name])
    assert all(any(a == b and abs(box - true).max() < 3 for a, box in found) for b, true in SCENES[name])


def test_perfect_answers_give_back_an_object_of_any_shape():
    rng = np.random.default_rng(0)
    cases = [((4000, 3000), 640, [1950, 100, 2050, 2900]), ((4000, 3000), 640, [30, 1170, 3990, 1180])]
    for _ in range(300):
        size = tuple(rng.integers(100, 1500, 2).tolist())
        extent = np.exp(rng.uniform(np.log(4), np.log(size)))
        corner = rng.uniform(0, size - extent)
        cases.append((size, SIDE, [*corner, *(corner + extent)]))
    for size, side, box in cases:
        (item,) = json.loads(join({tile: seen([("a", box)], tile, size=size) for tile in cover(size, side)}, READER))
        assert np.multiply(item["bbox"], size * 2) == pytest.approx(box, abs=1)


def test_what_is_wrong_in_a_tile_shows_in_the_photos_answer():
    tiles, box = cover(SIZE, SIDE), '{"label": "a", "bbox": [0.1, 0.1, 0.2, 0.2]}'
    empty = dict.fromkeys(tiles, Completion("[]", scores=[]))
    assert join(empty, READER) == "[]"
    assert READER.read(join(empty | {tiles[1]: Completion("Hm", scores=[])}, READER)).unreadable
    joined = join(empty | {tiles[0]: Completion(f"[{box}, {box}, {{", True, None, [0.2, 0.4], looped=True)}, READER)
    assert (joined.truncated, joined.looped, joined.repeats, READER.read(joined).scores) == (True, True, 1, [0.4])
    unclosed = Completion(f'[{box}, {{"bbox": [0.5', scores=[0.2])
    assert join(empty | {tiles[0]: unclosed}, AnswerReader(Tags(), lenient=True)).truncated


@pytest.mark.realdata
def test_perfect_answers_for_each_tile_of_real_mosaics_join_to_the_labels(real_data, tmp_path):
    write_split(real_data / "bccd/BCCD", "test", tmp_path / "test")
    labels = json.loads((tmp_path / "test/_annotations.coco.json").read_text())
    size, side, right, given = (1920, 1440), 640, 0, 0
    for image in labels["images"]:
        boxes = [one["bbox"] for one in labels["annotations"] if one["image_id"] == image["id"]]
        cells = [("WBC", (x, y, x + width, y + height)) for x, y, width, height in boxes]
        found = json.loads(join({tile: seen(cells, tile, size=size) for tile in cover(size, side)}, READER))
        right += sum(any(iou(np.multiply(one["bbox"], size * 2), box) > 0.7 for one in found) for _, box in cells)
        given += len(found)
    assert right >= 0.97 * max(given, len(labels["annotations"])) > 60
