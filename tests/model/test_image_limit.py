"""An untuned Qwen or LFM3-VL gets 1,024 image tokens at most, unless a flag or a checkpoint says otherwise."""

import json
import shutil

import pytest
import transformers as hf
from PIL import Image

from nanoground.model.saving import save_model
from tests.train_helpers import (
    LFM3_WHERE_KNOWN,
    QWEN,
    QWEN3,
    encode,
    identical,
    make_policy,
    photo,
    row,
    rows_file,
    train,
    weights,
)

LARGE = (1344, 896)  # 1,536 tokens of 28 × 28 pixels, or 1,176 of 32 × 32


def published(folder, model):
    """A tiny model saved as Qwen publishes one: without our settings, and with a limit of 16,384 tokens."""
    policy, folder = make_policy(model, "--max_image_tokens", 16384), folder / "published"
    save_model(policy, folder)
    (folder / "nanoground.json").unlink()
    config = json.loads((folder / "processor_config.json").read_text())
    images = config["image_processor"]
    if model == QWEN:
        areas = images.pop("size")
        images |= {"min_pixels": areas["shortest_edge"], "max_pixels": areas["longest_edge"]}
    (folder / "processor_config.json").write_text(json.dumps(config))
    return folder


def image_tokens(policy, folder, size=LARGE):
    (prompt,) = encode(policy, [row("0", photo(folder, "photo", size))])
    return len(prompt.slots)


def stock_image_tokens(model):
    grid = hf.AutoProcessor.from_pretrained(model).image_processor([Image.new("RGB", LARGE)])["image_grid_thw"]
    return int(grid[0].prod()) // 4


@pytest.mark.parametrize("model", [QWEN, QWEN3, LFM3_WHERE_KNOWN])
def test_an_untuned_model_gets_the_limit_and_is_saved_with_it(tmp_path, model):
    untuned = published(tmp_path, model)
    policy = make_policy(untuned)
    tokens = image_tokens(policy, tmp_path)
    assert 950 < tokens <= 1024 < stock_image_tokens(untuned)
    assert 950 < image_tokens(policy, tmp_path, (3024, 4032)) <= 1024
    assert image_tokens(policy, tmp_path, (672, 448)) == stock_image_tokens(untuned) // 4  # a small one is left alone
    save_model(policy, tmp_path / "saved")
    assert stock_image_tokens(tmp_path / "saved") == tokens


def test_a_flag_sets_another_limit_and_a_lower_one_of_the_processor_stays(tmp_path):
    untuned = published(tmp_path, QWEN)
    for flags in (["--max_image_tokens", 2000], ["--max_image_tokens", 0]):
        assert image_tokens(make_policy(untuned, *flags), tmp_path) == 1536
    assert image_tokens(make_policy(untuned, "--min_image_tokens", 1536), tmp_path) == 1536
    assert image_tokens(make_policy(QWEN), tmp_path) <= 30


@pytest.mark.parametrize("flags", [[], ["--lora_rank", 2]], ids=["whole", "adapter"])
def test_a_checkpoint_keeps_the_limit_that_it_was_trained_at(tmp_path, flags):
    policy = make_policy(published(tmp_path, QWEN), "--max_image_tokens", 0, *flags)
    save_model(policy, tmp_path / "saved", merged=False)
    assert image_tokens(make_policy(tmp_path / "saved"), tmp_path) == 1536


def test_a_run_from_before_the_limit_resumes_without_it(tmp_path):
    untuned, run = published(tmp_path, QWEN3), tmp_path / "run"
    data = rows_file(tmp_path, [row("0", photo(tmp_path, "photo", LARGE), "Find it")])
    flags = ["--max_steps", 2, "--save_steps", 1, "--batch_size", 1, "--tile_size", 0]
    train("sft", data, run, *flags, "--max_image_tokens", 0, model=untuned)
    expected = weights(run / "final")

    record = json.loads((run / "run.json").read_text())  # as version 0.2 wrote it
    del record["defaults"], record["typed"]
    record["flags"]["max_image_tokens"] = None
    (run / "run.json").write_text(json.dumps(record))
    for name in ("final", "checkpoint-2"):
        shutil.rmtree(run / name)
    train("sft", data, run, *flags, "--resume", model=untuned)
    assert identical(weights(run / "final"), expected) and stock_image_tokens(run / "final") == 1176
