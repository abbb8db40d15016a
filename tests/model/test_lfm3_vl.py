"""LFM3-VL, which the pinned transformers lacks: scripts/test_newest.sh runs these."""

import json

import numpy as np
import pytest
import torch
import transformers as hf

import evaluate
from nanoground.data.images import load_image
from nanoground.data.wording import Wording
from nanoground.evaluation.predictor import ROOM_TO_THINK
from nanoground.evaluation.start import load_predictor
from nanoground.model.random_models import config_and_processor
from nanoground.model.samples import Sample, Sampling
from nanoground.model.saving import save_model
from tests.model.test_tree import both_paths
from tests.train_helpers import (
    BOX,
    LFM3,
    branching,
    encode,
    engine_gap,
    gap,
    logprobs,
    make_engine,
    make_policy,
    mixed_rows,
    perturb,
    photo,
    relative_error,
    row,
    rows_file,
    train,
    weights,
)

pytestmark = pytest.mark.newest


@pytest.mark.parametrize("lora", [[], ["--lora_rank", 4, "--lora_vision"]], ids=["full", "lora"])
@pytest.mark.parametrize("checkpointing", [[], ["--gradient_checkpointing"]], ids=["kept", "checkpointed"])
def test_the_tree_equals_the_plain_path_on_rows_of_many_windows(tmp_path, lora, checkpointing):
    policy, rng = make_policy(LFM3, *lora, *checkpointing), np.random.default_rng(0)
    perturb(policy.trainable_parameters().values())
    prompts, stem = encode(policy, mixed_rows(tmp_path)[1:4]), rng.integers(10, 300, 60).tolist()
    samples = [Sample(p, stem[:shared] + rng.integers(10, 300, 40).tolist()) for p in prompts for shared in (3, 60)]
    assert policy.on_tree and policy.family.config.text_config.sliding_window == 16
    tree, tree_grads, plain, plain_grads = both_paths(policy, samples + branching(prompts[:1]))
    print(f"log-probs {gap(tree, plain):.1e}, gradient {relative_error(tree_grads, plain_grads):.1e}")
    assert gap(tree, plain) < 1e-5 and relative_error(tree_grads, plain_grads) < 1e-5
    assert tree_grads.keys() == policy.trainable_parameters().keys()


def test_the_engine_equals_the_trainer_far_beyond_the_window(tmp_path):
    policy = make_policy(LFM3)
    policy.encoder.stop_ids += range(100, 110)
    samples = make_engine(policy).generate(encode(policy, mixed_rows(tmp_path)), Sampling(50, n=3, temperature=3.0))
    assert min(len(sample.ids) for sample in samples) < max(len(sample.ids) for sample in samples) == 50
    assert engine_gap(policy, samples) < 1e-4


def test_after_sft_and_grpo_stock_transformers_agrees_and_the_names_are_the_published_ones(tmp_path):
    data, final = rows_file(tmp_path), tmp_path / "grpo/final"
    train("sft", data, tmp_path / "sft", "--max_steps", 2, model=LFM3)
    lines = train("grpo", data, tmp_path / "grpo", "--max_steps", 2, "--lora_rank", 2, model=tmp_path / "sft/final")
    assert all(line["rollout/logprob_gap"] < 1e-4 < line["grad_norm"] for line in lines)
    assert {
        "model.vision_tower.patchifier.weight",
        "model.vision_tower.layers.2.self_attn.q_layernorm.weight",
        "model.language_model.layers.2.self_attn.q_norm.weight",
        "model.language_model.layers.2.self_attn.gate_proj.weight",
    } < weights(final).keys()

    stock, report = hf.AutoModelForImageTextToText.from_pretrained(final, output_loading_info=True)
    assert not any(report.values())
    policy, processor, asked = make_policy(final), hf.AutoProcessor.from_pretrained(final), mixed_rows(tmp_path)[1]
    text = processor.apply_chat_template(asked.prompt, add_generation_prompt=True)
    inputs = processor(images=[[load_image(path) for path in asked.images]], text=[text], return_tensors="pt")
    expected = stock(**inputs).logits[0, -1].log_softmax(-1)[40]
    assert gap(logprobs(policy, [Sample(*encode(policy, [asked]), [40])]), [expected]) < 1e-4


def test_the_published_configs_partial_rotation_is_read_as_its_makers_mean_it(tmp_path):
    save_model(make_policy(LFM3), tmp_path / "published")
    config = json.loads((tmp_path / "published/config.json").read_text())
    config["text_config"]["rope_parameters"]["full_attention"]["rope_type"] = "default"
    config["auto_map"] = {"AutoConfig": "configuration_lfm3_vl.Lfm3VlConfig"}
    (tmp_path / "published/config.json").write_text(json.dumps(config))
    policies = [make_policy(name) for name in (LFM3, tmp_path / "published")]
    assert gap(*(logprobs(one, branching(encode(one, [row("0", "Find it")]))) for one in policies)) == 0
    save_model(policies[1], tmp_path / "saved")
    saved = (tmp_path / "saved/config.json").read_text()
    assert "proportional" in saved and "auto_map" not in saved


def test_its_native_prompt_and_its_thinking(tmp_path):
    asked = Wording().row("0", [photo(tmp_path, "a")], "red circle", BOX)
    encoder = make_policy(LFM3, "--native_prompt", rows=[asked]).encoder
    (prompt,) = encoder.encode_all([asked])
    text = encoder.tokenizer.decode(prompt.ids)
    assert "an object with:\n- bbox_2d: [xmin" in text and "region\n\nReturn one item" in text
    assert text.endswith("Provide bounding boxes for red circle<|im_end|>\n<|im_start|>assistant\n<think>")
    answer = '</think>[{"bbox_2d": [100, 200, 500, 750], "label": "red circle"}]<|im_end|>'
    assert encoder.tokenizer.decode(prompt.answer) == answer
    assert json.loads(encoder.decode(Sample(prompt, prompt.answer)).partition("</think>")[2]) == json.loads(BOX)

    args = evaluate.build_parser().parse_args(["--model", LFM3, "--data", "unread", "--output_dir", "unwritten"])
    assert load_predictor(args).max_completion_length == ROOM_TO_THINK


def test_the_2b_shape_has_the_published_models_size():
    with torch.device("meta"):
        model = hf.AutoModelForImageTextToText.from_config(config_and_processor("random:lfm3-vl-2b")[0])
    assert model.num_parameters() == pytest.approx(1.918e9, rel=0.001)


def test_a_checkpoint_loads_without_the_hubs_kernels(tmp_path, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS")
    save_model(make_policy(LFM3), tmp_path / "model")
    assert not make_policy(tmp_path / "model").model.use_kernels
