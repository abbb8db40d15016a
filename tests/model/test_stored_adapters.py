"""Adapters that other trainers wrote."""

import json
import shutil

import pytest
import torch
import transformers as hf
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from nanoground.errors import UserError
from nanoground.model import saving
from nanoground.model.logprobs import stock_batch
from nanoground.model.samples import Sample
from tests.model.other_models import llava, save_model
from tests.train_helpers import LFM2, QWEN, encode, gap, logprobs, make_policy, mixed_rows, perturb, rows_file, train

ATTENTION = ["q_proj", "v_proj"]
load = hf.AutoModelForImageTextToText.from_pretrained


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    saving.save_model(make_policy(LFM2), folder / "lfm2")
    saving.save_model(make_policy(QWEN), folder / "qwen")
    save_model(folder / "llava", *llava())
    return folder


def write_adapter(base, folder, config=None, **options):
    """Returns the model with the adapter, as its trainer held it."""
    model = get_peft_model(load(base), config or LoraConfig(**{"r": 4, "target_modules": ATTENTION} | options))
    perturb((p for p in model.parameters() if p.requires_grad), 0.1)
    model.save_pretrained(folder)
    return model.eval()


def rewrite(folder, tensors=lambda stored: stored, **config):
    save_file(tensors(load_file(folder / "adapter_model.safetensors")), folder / "adapter_model.safetensors")
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))


def check_against(theirs, base, folder, tmp_path):
    """As loaded, as the reference, and as saved by a run at rate 0: merged, and as an adapter for PEFT and for us."""
    policy = make_policy(folder)
    (prompt,) = encode(policy, mixed_rows(tmp_path)[:1])
    inputs, samples = stock_batch(policy.family, [prompt], [prompt.answer], "cpu"), [Sample(prompt, prompt.answer)]
    train("sft", rows_file(tmp_path), tmp_path / "run", "--max_steps", 1, "--learning_rate", 0, model=folder)
    final = tmp_path / "run/final"
    with torch.no_grad():
        logits = theirs(**inputs).logits
        assert gap(load(base)(**inputs).logits, logits) > 0.01
        for model in (policy.model, load(final), PeftModel.from_pretrained(load(base), final / "adapter")):
            assert gap(model(**inputs).logits, logits) < 2e-4
    expected = [logits[0, len(prompt.ids) - 1 : -1].log_softmax(-1)[range(len(prompt.answer)), prompt.answer]]
    assert gap(policy.reference()(next(policy.micro_batches(samples))), expected) < 2e-4
    assert gap(logprobs(make_policy(final / "adapter"), samples), expected) < 2e-4


@pytest.mark.parametrize(
    ("base", "options"),
    [
        ("lfm2", {"use_rslora": True, "lora_dropout": 0.5, "rank_pattern": {"v_proj": 2}, "task_type": "CAUSAL_LM"}),
        ("lfm2", {"init_lora_weights": "pissa"}),
        ("lfm2", {"init_lora_weights": "olora"}),
        ("qwen", {"target_modules": ["lm_head", "qkv"], "init_lora_weights": "gaussian"}),
    ],
    ids=["rslora", "pissa", "olora", "untied head"],
)
def test_the_logits_are_pefts_own_before_and_after_a_run(bases, tmp_path, base, options):
    write_adapter(bases / base, tmp_path / "adapter", **options)
    theirs = PeftModel.from_pretrained(load(bases / base), tmp_path / "adapter")
    check_against(theirs, bases / base, tmp_path / "adapter", tmp_path)


@pytest.mark.parametrize(
    ("base", "old_names"),
    [
        ("lfm2", {"vision_tower.": "vision_tower.vision_model."}),
        ("qwen", {"model.language_model.": "model.", "model.visual.": "visual."}),
        (
            "llava",
            {"model.language_model.": "language_model.model.", "model.vision_tower.": "vision_tower.vision_model."},
        ),
    ],
    ids=["lfm2", "qwen", "llava"],
)
def test_older_key_names_load_as_the_model_that_was_trained(bases, tmp_path, base, old_names):
    def old(name):
        for now, then in old_names.items():
            name = name.replace(now, then)
        return name

    folder, special = tmp_path / "adapter", "model.language_model.layers.1.self_attn.q_proj"
    theirs = write_adapter(bases / base, folder, target_modules=[*ATTENTION, "qkv"], alpha_pattern={special: 32})
    prefix, before = "base_model.model.", set(load_file(folder / "adapter_model.safetensors"))
    rewrite(
        folder,
        lambda stored: {prefix + old(key.removeprefix(prefix)): tensor for key, tensor in stored.items()},
        alpha_pattern={old(special): 32},
    )
    assert set(load_file(folder / "adapter_model.safetensors")) != before
    check_against(theirs, bases / base, folder, tmp_path)


def test_a_folder_with_a_tokenizer_and_no_processor_takes_the_rest_from_its_base(bases, tmp_path):
    folder = tmp_path / "adapter"
    theirs = write_adapter(bases / "qwen", folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(bases / "qwen")
    tokenizer.chat_template = "Hello. " + tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    check_against(theirs, bases / "qwen", folder, tmp_path)
    assert hf.AutoProcessor.from_pretrained(tmp_path / "run/final").chat_template.startswith("Hello. ")
    (folder / "chat_template.jinja").unlink()
    hf.Qwen2VLImageProcessor(size={"shortest_edge": 28 * 28, "longest_edge": 4 * 28 * 28}).save_pretrained(folder)
    assert len(encode(make_policy(folder), mixed_rows(tmp_path)[:1])[0].slots) == 4


@pytest.mark.parametrize(
    ("base", "options", "cause"),
    [
        ("lfm2", {"target_modules": ["lm_head"]}, "lm_head, whose weight is tied"),
        ("lfm2", {"target_modules": ["embed_tokens"]}, "embed_tokens, whose weight is tied"),
        ("qwen", {"target_modules": ["embed_tokens"]}, "embed_tokens, which is no linear layer"),
        ("qwen", {"use_dora": True}, "sets use_dora"),
        ("qwen", {"lora_bias": True}, "sets lora_bias"),
        ("qwen", {"modules_to_save": ["lm_head"]}, "sets modules_to_save"),
        ("qwen", {"trainable_token_indices": [5]}, "sets trainable_token_indices"),
        ("qwen", {"init_lora_weights": "pissa_niter_2"}, "sets init_lora_weights=pissa_niter_2"),
        ("qwen", {"config": IA3Config(target_modules=ATTENTION, feedforward_modules=[])}, "not IA3"),
    ],
)
def test_what_would_not_save_as_the_same_model_is_refused(bases, tmp_path, base, options, cause):
    write_adapter(bases / base, tmp_path, **options)
    with pytest.raises(UserError, match=cause):
        make_policy(tmp_path)


def test_a_folder_that_does_not_fit_its_base_is_refused(bases, tmp_path):
    write_adapter(bases / "qwen", tmp_path / "whole", target_modules=[*ATTENTION, "lm_head"])
    folder = tmp_path / "changed"

    def refused(cause, *tensors, **config):
        shutil.copytree(tmp_path / "whole", folder, dirs_exist_ok=True)
        rewrite(folder, *tensors, **config)
        with pytest.raises(UserError, match=cause):
            make_policy(folder)

    refused("layers.9.*its base model lacks", lambda s: {k.replace("layers.1", "layers.9"): t for k, t in s.items()})
    refused("its weights lack .*layers.1", lambda s: {k: t for k, t in s.items() if "layers.1" not in k})
    refused("a lm_head of its own", lambda s: {k: t + ("base_layer" in k) for k, t in s.items()})
    refused("does not target .*v_proj", target_modules=["q_proj", "lm_head"])
    refused(r"is \[4, 128\], but its base needs \[8, 128\]", r=8)
    refused("base_model_name_or_path", base_model_name_or_path=None)
    refused("gone/base.*base_model_name_or_path", base_model_name_or_path=str(tmp_path / "gone/base"))
    (tmp_path / "whole/adapter_model.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match="damaged"):
        make_policy(tmp_path / "whole")
