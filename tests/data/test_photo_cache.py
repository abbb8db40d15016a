"""Tiles come from photos that are decoded once, with the pixels that decoding them anew would give."""

import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import ExifTags, Image
from torchvision.transforms.v2.functional import resized_crop

from nanoground.data import photo_cache
from nanoground.data.images import load_image
from nanoground.data.photo_cache import PhotoCache
from nanoground.data.transforms import View
from nanoground.rewards.weighted import Rewards
from nanoground.training.loader import DataOrder, Loader
from nanoground.training.metrics import Meter
from tests.train_helpers import LFM2, make_policy, row

CIRCLE = '[{"label": "circle", "bbox": [0.1, 0.2, 0.3, 0.5]}]'
PHOTO_BYTES = 8 + 301 * 200 * 3


@pytest.fixture
def photos(tmp_path):
    """A JPEG, one that lies on its side, a transparent PNG and a 16-bit TIFF."""
    rng, sideways = np.random.default_rng(0), Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    pixels = rng.integers(0, 256, (200, 301, 4), dtype=np.uint8)
    Image.fromarray(pixels[..., :3]).save(tmp_path / "a.jpg")
    Image.fromarray(pixels[..., 1:]).save(tmp_path / "b.jpg", exif=sideways)
    Image.fromarray(pixels).save(tmp_path / "c.png")
    Image.fromarray(rng.integers(0, 2**16, (200, 301), dtype=np.uint16)).save(tmp_path / "d.tif")
    return [str(tmp_path / name) for name in ("a.jpg", "b.jpg", "c.png", "d.tif")]


@pytest.fixture
def decoded(tmp_path, monkeypatch):
    """Returns the photos that were decoded so far, by any process."""
    log = tmp_path / "decoded.txt"

    def load(path):
        with log.open("a") as file:
            print(path, file=file)
        return load_image(path)

    monkeypatch.setattr(photo_cache, "load_image", load)
    return lambda: log.read_text().splitlines()


def tiles(photos, *flags, steps=6):
    """The pixels and the answer of each prompt of some steps."""
    rows = [replace(row(path, "a.png", "Find circle", answer=CIRCLE), task="yolo") for path in photos]
    for one_row, path in zip(rows, photos):
        one_row.messages[0]["content"][0]["image"] = path
    policy = make_policy(LFM2, "--tile_size", 96, *flags, rows=rows)
    with Loader(rows, DataOrder(rows, 4, 0), policy, range(1, 1 + steps), Rewards(policy.args)) as loader:
        prompts = [prompt for _ in range(steps) for prompt in loader.next(Meter())]
    return [(prompt.images[0].pil.tobytes(), prompt.answer) for prompt in prompts]


@pytest.mark.parametrize("transforms", [[], ["--image_transforms", "crop", "flip", "colour"]])
def test_each_photo_is_decoded_once_and_gives_the_same_tiles(photos, decoded, monkeypatch, transforms):
    cached = tiles(photos, "--dataloader_num_workers", 0, *transforms)
    assert sorted(decoded()) == photos and len({pixels for pixels, _ in cached}) > 20
    assert tiles(photos, "--dataloader_num_workers", 2, *transforms) == cached

    before = len(decoded())
    monkeypatch.setattr(photo_cache, "MAX_BYTES", 0)
    assert tiles(photos, "--dataloader_num_workers", 0, *transforms) == cached
    assert len(decoded()) - before == 6 * 4


def test_a_view_is_torchvisions_resized_crop(photos):
    photo, view = load_image(photos[0]), View((10 / 301, 20 / 200, 106 / 301, 100 / 200))
    assert view.show(photo, (128, 64)) == resized_crop(photo, 20, 10, 80, 96, [64, 128])


def test_what_a_forked_worker_stores_is_there_for_the_others(photos):
    cache = PhotoCache(photos, 96)
    if not (child := os.fork()):
        cache.decode(photos[1])
        os._exit(0)
    os.waitpid(child, 0)
    assert [cache.size_if_stored(path) for path in photos] == [None, (200, 301), None, None]
    assert cache.crop(photos[1], (200, 301), (150, 250, 200, 301)) == load_image(photos[1]).crop((150, 250, 200, 301))


@pytest.mark.parametrize(
    "most, free, processes, stored", [(10, 100, 1, 4), (2.5, 100, 1, 2), (10, 13, 1, 3), (3, 100, 2, 1), (10, 3, 1, 0)]
)
def test_the_file_keeps_within_its_bounds(photos, monkeypatch, most, free, processes, stored):
    monkeypatch.setattr(photo_cache, "MAX_BYTES", most * PHOTO_BYTES)
    monkeypatch.setattr(photo_cache.shutil, "disk_usage", lambda _: SimpleNamespace(free=free * PHOTO_BYTES))
    cache = PhotoCache(["missing.jpg", photos[0], *photos], 96, processes)
    assert [cache.decode(path) for path in photos] == [load_image(path) for path in photos]
    assert sum(cache.size_if_stored(path) is not None for path in photos) == stored
    assert os.fstat(cache.file.fileno()).st_size == stored * PHOTO_BYTES


@pytest.mark.parametrize("trouble", ["no space", "short write", "larger photo", "fits a tile"])
def test_a_photo_that_cannot_be_stored_is_still_read(photos, monkeypatch, trouble):
    cache, write = PhotoCache(photos, 301 if trouble == "fits a tile" else 96), os.pwrite

    def pwrite(file, data, start):
        if trouble == "no space":
            raise OSError("No space left on device")
        return write(file, data[:100] if trouble == "short write" else data, start)

    monkeypatch.setattr(os, "pwrite", pwrite)
    if trouble == "larger photo":
        Image.new("RGB", (400, 400), "red").save(photos[0])
    assert cache.decode(photos[0]) == load_image(photos[0])
    assert [cache.size_if_stored(path) for path in photos] == [None] * 4
