"""export.py without llama.cpp: what its converter is given, what is refused, and the README's client."""

import base64
import io
import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from safetensors.torch import load_file

import export
from nanoground import load_detector
from nanoground.errors import UserError
from nanoground.model.saving import save_model
from tests.llama_cpp_helpers import readme_block
from tests.rewards.servers import serve
from tests.train_helpers import LFM2, QWEN, SMOL, make_policy, photo

COPIES = (
    "import shutil, sys; shutil.copy(sys.argv[1] + '/model.safetensors', sys.argv[sys.argv.index('--outfile') + 1])"
)


def run(model, folder, *flags, converter=COPIES):
    (folder / "convert_hf_to_gguf.py").write_text(converter)
    export.main(["--model", str(model), "--llama_cpp", str(folder), "--output_dir", str(folder / "out"), *flags])
    return folder / "out"


def checkpoint(folder, *flags, model=LFM2, **settings):
    policy = make_policy(model, *flags)
    policy.settings = replace(policy.settings, **settings)
    save_model(policy, folder / "model")
    return folder / "model"


def test_an_adapter_is_merged(tmp_path):
    policy = make_policy(LFM2, "--lora_rank", 2, "--lora_vision")
    save_model(policy, tmp_path / "base")
    for name, parameter in policy.model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    save_model(policy, tmp_path / "adapter", merged=False)
    save_model(policy, tmp_path / "merged")
    given = load_file(run(tmp_path / "adapter", tmp_path) / "model.gguf")
    torch.testing.assert_close(given, load_file(tmp_path / "merged/model.safetensors"))
    assert any((given[name] != one).any() for name, one in load_file(tmp_path / "base/model.safetensors").items())


def test_a_checkpoint_keeps_the_keys_that_converters_read(tmp_path):
    base = checkpoint(tmp_path / "base")
    config = json.loads((base / "config.json").read_text())
    keys = {"architectures": ["Lfm2ForCausalLM"], "block_ff_dim": 256, "rope_theta": 5e5, "block_multiple_of": 128}
    config["text_config"] = {k: v for k, v in config["text_config"].items() if k != "rope_parameters"} | keys
    (base / "config.json").write_text(json.dumps(config | {"vision_feature_layer": -1}))
    saved = json.loads((checkpoint(tmp_path, model=base) / "config.json").read_text())
    assert saved["nanoground"] is True  # by which a cached model is known as ours
    assert saved["vision_feature_layer"] == -1 and config["text_config"].items() <= saved["text_config"].items()


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        (SMOL, [], "cuts SmolVLM's photos into tiles"),
        (QWEN, [], "it is a qwen2_5_vl model"),
        (LFM2, ["--image_splitting"], "trained with --image_splitting"),
        (LFM2, ["--max_image_tokens", 600], "--max_image_tokens over 576"),
    ],
)
def test_what_llama_cpp_would_show_otherwise_is_refused(model, flags, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        run(checkpoint(tmp_path, *flags, model=model), tmp_path)
    assert not (tmp_path / "out").exists()


def test_a_missing_or_failing_program_is_named_and_leaves_nothing(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="lacks convert_hf_to_gguf.py"):
        export.main(["--model", LFM2, "--llama_cpp", str(tmp_path), "--output_dir", str(tmp_path / "out")])
    with pytest.raises(UserError, match="(?s)the language model failed.*No module named 'not_installed'"):
        run(LFM2, tmp_path, converter="import not_installed")
    with pytest.raises(UserError, match="does not know the model's tokenizer"):
        run(LFM2, tmp_path, converter="raise NotImplementedError('BPE pre-tokenizer was not recognized')")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="--quantize needs llama-quantize"):
        run(LFM2, tmp_path, "--quantize", "Q8_0")
    assert not (tmp_path / "out").exists()


def ask(out, path, monkeypatch):
    """What the README's client sends."""
    with serve(lambda *_: (200, {"choices": [{"message": {"content": "[]"}}]}), monkeypatch) as server:
        monkeypatch.setenv("SERVER_URL", server.url)
        monkeypatch.setattr(sys, "argv", ["client.py", path])
        exec(readme_block(out, "python"), {})
    return server.calls[0][2]["messages"]


def assert_same_pixels(message, encoder, path, within):
    """Compares the photo in a message with the patches that training makes of it, and returns their grid."""
    sent = Image.open(io.BytesIO(base64.b64decode(message["content"][0]["image_url"]["url"].partition(",")[2])))
    seen = encoder.encode_image(path).inputs
    ((rows, columns),) = seen["spatial_shapes"]
    patches = np.asarray(sent, int).reshape(rows, 16, columns, 16, 3).swapaxes(1, 2).reshape(rows * columns, -1)
    assert np.abs(patches - seen["pixel_values"]).max() <= within, path
    return rows, columns


@pytest.mark.parametrize("limits", [(16, 20), (64, 256)])
def test_the_client_sends_the_words_and_pixels_of_training(limits, tmp_path, monkeypatch):
    name, flags = 'it\'s a "```{cat}"\n', ["--min_image_tokens", limits[0], "--max_image_tokens", limits[1]]
    model = checkpoint(tmp_path, *flags, "--system_prompt", "Be brief", "--box_format", "bbox_2d", classes=[name])
    out, encoder = run(model, tmp_path), load_detector(model).predictor.policy.encoder
    for size in (50, 37), (144, 112), (640, 480), (300, 900), (1500, 1000):
        path = photo(tmp_path, "photo", size)
        system, user = ask(out, path, monkeypatch)
        asked = encoder.as_asked(encoder.settings.wording.row("", [path], name), [size])
        assert system == asked[0] and user["content"][1:] == asked[1]["content"][1:]
        rows, columns = assert_same_pixels(user, encoder, path, within=1)
        assert rows * columns / 4 <= int(readme_block(out, "bash").split("--image-max-tokens")[1].split()[0])


def test_the_client_sends_trainings_pixels_for_deep_transparent_and_turned_photos(tmp_path, monkeypatch):
    model = checkpoint(tmp_path)
    out, encoder = run(model, tmp_path), load_detector(model).predictor.policy.encoder
    colour = Image.open(photo(tmp_path, "colour", (160, 128)))  # it needs no resizing, which rounds
    grey = np.asarray(colour.convert("L"), np.uint16)
    Image.fromarray(grey * 257).save(tmp_path / "16-bit.png")
    Image.fromarray(grey * 16).save(tmp_path / "12-bit.tif")
    Image.fromarray(grey.astype(np.float32) / 255).save(tmp_path / "float.tif")
    Image.merge("RGBA", [*colour.split(), colour.convert("L")]).save(tmp_path / "alpha.png")
    colour.quantize(4).save(tmp_path / "palette.gif", transparency=0)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    colour.save(tmp_path / "turned.jpg", exif=exif)
    for name in ("16-bit.png", "12-bit.tif", "float.tif", "alpha.png", "palette.gif", "turned.jpg"):
        (message,) = ask(out, str(tmp_path / name), monkeypatch)
        assert_same_pixels(message, encoder, str(tmp_path / name), within=0)


def test_the_client_refuses_a_photo_that_the_model_would_see_otherwise(tmp_path, monkeypatch):
    out = run(checkpoint(tmp_path, "--max_image_tokens", 256, tile_size=2000), tmp_path)
    with pytest.raises(AssertionError, match="crops of 2000 pixels"):
        ask(out, photo(tmp_path, "large", (2001, 1500)), monkeypatch)
    with pytest.raises(AssertionError, match="into tiles"):
        ask(out, photo(tmp_path, "panorama", (1800, 300)), monkeypatch)
