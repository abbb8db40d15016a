import numpy as np
import pytest
from PIL import Image

from nanoground.data import images
from nanoground.data.images import check_image, image_size, load_image
from nanoground.errors import UserError
from tests.data_helpers import photo


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.png", Image.new("L", (4, 4), 100), (100, 100, 100)),
        ("cmyk.jpg", Image.new("CMYK", (4, 4), (0, 255, 255, 0)), (255, 0, 0)),
        ("opaque.png", Image.new("RGBA", (4, 4), (1, 2, 3, 255)), (1, 2, 3)),
        ("clear.png", Image.new("RGBA", (4, 4), (0, 0, 0, 0)), (255, 255, 255)),
        ("palette.gif", Image.new("RGB", (4, 4), (255, 0, 0)), (255, 0, 0)),
        ("deep.png", Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)), (100, 100, 100)),
        ("deep.tif", Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)), (100, 100, 100)),
        ("twelve-bit.png", Image.fromarray(np.full((4, 4), 1606, np.uint16)), (100, 100, 100)),
        ("float.tif", Image.new("F", (4, 4), 0.2), (51, 51, 51)),
    ],
)
def test_every_mode_becomes_8_bit_rgb(tmp_path, name, image, colour):
    image.save(tmp_path / name)
    assert load_image(tmp_path / name).getpixel((1, 1)) == colour


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_a_sideways_photo_is_upright_in_pixels_and_size(tmp_path, suffix):
    stored, exif = Image.new("RGB", (64, 32)), Image.Exif()
    stored.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 6
    stored.save(path := tmp_path / f"a.{suffix}", exif=exif)
    image = load_image(path)
    assert image.size == image_size(path) == (32, 64)
    assert min(image.getpixel((24, 8))) > 200 and max(image.getpixel((8, 8))) < 50
    assert not image.getexif()


@pytest.mark.parametrize("read", [load_image, check_image])
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_bad_photos_are_named(tmp_path, monkeypatch, read, suffix):
    path = tmp_path / f"a.{suffix}"
    with pytest.raises(UserError, match="is missing"):
        read(path)
    data = photo(path, size=(400, 400)).read_bytes()
    for damaged in (b"", b"<html>", data[: len(data) // 2]):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=f"a.{suffix} is corrupt"):
            read(path)
    path.write_bytes(data)
    monkeypatch.setattr(images, "MAX_IMAGE_PIXELS", 400 * 400 - 1)
    with pytest.raises(UserError, match="over the limit"):
        read(path)


def test_a_pngs_exif_may_stand_after_its_pixels(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 8
    data = photo(tmp_path / "a.png", exif=exif).read_bytes()
    start = data.index(b"eXIf") - 4
    end = start + 12 + int.from_bytes(data[start : start + 4])
    (tmp_path / "b.png").write_bytes(data[:start] + data[end:-12] + data[start:end] + data[-12:])
    assert image_size(tmp_path / "b.png") == load_image(tmp_path / "b.png").size == (50, 100)


@pytest.mark.parametrize(("peak", "white"), [(1.2, 1.2), (7.0, 7.0), (200.0, 255), (255.5, 255.5), (np.inf, 1)])
def test_a_float_photo_just_over_a_usual_range_is_not_black(tmp_path, peak, white):
    Image.fromarray(np.array([[0.4 * white, peak]], np.float32)).save(tmp_path / "a.tif")
    assert load_image(tmp_path / "a.tif").getpixel((0, 0)) == (102, 102, 102)


def test_a_video_is_named_as_one_with_a_command_for_its_frames(tmp_path):
    (tmp_path / "my clip.mov").write_bytes(b"\0\0\0\x18ftypqt  " + bytes(99))
    with pytest.raises(UserError, match="is a video.*ffmpeg -i '.*my clip.mov' -vf fps=2 'frames/my clip_frame_%05d"):
        load_image(tmp_path / "my clip.mov")
