"""Qwen3-VL, beyond the tests that it shares with the other families."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

from nanoground.data.images import load_image
from nanoground.data.wording import Wording
from nanoground.errors import UserError
from nanoground.model.random_models import config_and_processor
from nanoground.model.samples import Sample
from nanoground.model.saving import save_model
from nanoground.model.settings import Settings
from nanoground.training import log
from tests.train_helpers import (
    BOX,
    QWEN3,
    encode,
    finish,
    first_gradient,
    gap,
    launch,
    logprobs,
    make_policy,
    mixed_rows,
    photo,
    relative_error,
    row,
    rows_file,
    train,
)


def test_after_sft_and_grpo_every_tensor_has_moved_and_stock_transformers_agrees(tmp_path):
    data = rows_file(tmp_path)
    train("sft", data, tmp_path / "sft", "--max_steps", 2, "--max_image_tokens", 20, model=QWEN3)
    lines = train("grpo", data, tmp_path / "grpo", "--max_steps", 2, model=tmp_path / "sft/final")
    assert all(line["rollout/logprob_gap"] < 1e-4 < line["grad_norm"] for line in lines)
    final = tmp_path / "grpo/final"
    stock, report = hf.AutoModelForImageTextToText.from_pretrained(final, output_loading_info=True)
    start = make_policy(QWEN3).model
    assert not any(report.values())
    assert not [name for name, p in stock.named_parameters() if torch.equal(p, start.get_parameter(name))]

    policy, processor, asked = make_policy(final), hf.AutoProcessor.from_pretrained(final), mixed_rows(tmp_path)[1]
    (prompt,) = encode(policy, [asked])
    text = processor.apply_chat_template(asked.prompt, add_generation_prompt=True)
    inputs = processor(images=[[load_image(path) for path in asked.images]], text=[text], return_tensors="pt")
    expected = stock(**inputs).logits[0, -1].log_softmax(-1)[40]
    assert gap(logprobs(policy, [Sample(prompt, [40])]), [expected]) < 1e-4


def test_the_image_flags_work_and_a_sliver_is_dropped(tmp_path):
    rows = [row(name, photo(tmp_path, name, size)) for name, size in (("big", (640, 640)), ("small", (40, 40)))]
    policy = make_policy(QWEN3, "--min_image_tokens", 36, "--max_image_tokens", 100)
    assert [len(prompt.slots) for prompt in encode(policy, rows)] == [100, 36]
    (dropped,) = policy.encoder.encode_all([row("thin", photo(tmp_path, "thin", (3000, 10)))])
    assert "row thin" in dropped and "aspect ratio" in dropped
    with pytest.raises(UserError, match="--image_splitting does not apply to qwen3_vl"):
        make_policy(QWEN3, "--image_splitting")


def test_the_native_prompt_asks_for_thousandths_and_only_by_flag(tmp_path):
    asked = Wording().row("0", [photo(tmp_path, "a")], "red circle", BOX)
    encoder = make_policy(QWEN3, "--native_prompt", rows=[asked]).encoder
    (prompt,) = encoder.encode_all([asked])
    assert 'categories: "red circle". Report bbox coordinates in JSON format.' in encoder.tokenizer.decode(prompt.ids)
    assert encoder.tokenizer.decode(prompt.answer[:-1]) == '[{"bbox_2d": [100, 200, 500, 750], "label": "red circle"}]'
    assert json.loads(encoder.decode(Sample(prompt, prompt.answer))) == json.loads(BOX)
    assert make_policy(QWEN3, rows=[asked]).settings.box_format == "bbox"


def test_the_2b_shape_has_the_published_models_size():
    with torch.device("meta"):
        model = hf.AutoModelForImageTextToText.from_config(config_and_processor("random:qwen3-vl-2b")[0])
    assert model.num_parameters() == pytest.approx(2.13e9, rel=0.002)


def one_step_each(folder, name, *flags):
    """Of two processes, one gets the row with two images and the other the row with none."""
    common = ["--max_steps", 1, "--max_grad_norm", 0, *flags]
    for kind, own in (("full", ["--gradient_checkpointing"]), ("lora", ["--lora_rank", 2, "--lora_vision"])):
        train("grpo", folder / "rows.jsonl", folder / name / kind, *common, *own, model=QWEN3)


@pytest.mark.slow
def test_two_sharded_processes_give_one_process_its_gradient(tmp_path):
    rows_file(tmp_path, mixed_rows(tmp_path)[1::2])
    one_step_each(tmp_path, "alone")
    finish(launch(__file__, [tmp_path], processes=2))
    for kind in ("full", "lora"):
        assert json.loads((tmp_path / "sharded" / kind / "run.json").read_text())["processes"] == 2
        error = relative_error(*(first_gradient(tmp_path / name / kind) for name in ("sharded", "alone")))
        print(kind, f"{error:.1e}")
        assert error < 1e-4


if __name__ == "__main__":
    log.plot_curves = lambda *_: None
    one_step_each(Path(sys.argv[1]), "sharded", "--fsdp")


def test_a_checkpoint_of_the_plain_path_keeps_the_photos_own_pixels_and_its_idle_flag(tmp_path):
    save_model(make_policy(QWEN3), tmp_path / "model")
    Settings(box_format="pixels", image_splitting=True).save(tmp_path / "model")
    policy = make_policy(tmp_path / "model")
    (prompt,) = encode(policy, [row("0", photo(tmp_path, "a", (500, 300)), "Find it")])
    assert "[50, 60, 250, 225]" in policy.encoder.tokenizer.decode(prompt.answer)
