import shutil

import pytest
import torch
import transformers as hf
from peft import PeftModel

from nanoground.errors import UserError
from nanoground.model.samples import Sampling
from nanoground.model.saving import save_model, stock_weights
from tests.train_helpers import (
    FAMILIES,
    LFM2,
    QWEN3,
    branching,
    encode,
    gap,
    identical,
    logprobs,
    make_engine,
    make_policy,
    mixed_rows,
    perturb,
    rows_file,
    train,
    weights,
)


@pytest.mark.parametrize("model", [*FAMILIES, QWEN3])
@pytest.mark.parametrize("flags", [[], ["--load_in_4bit"]], ids=["lora", "qlora"])
def test_final_is_merged_and_the_adapter_beside_it_is_the_same_policy(tmp_path, model, flags):
    train(
        "sft",
        rows_file(tmp_path),
        tmp_path / "run",
        "--max_steps",
        2,
        "--lora_rank",
        4,
        "--lora_vision",
        "--learning_rate",
        0.01,
        *flags,
        model=model,
    )
    policies = [make_policy(name) for name in (tmp_path / "run/final", tmp_path / "run/final/adapter", model)]
    merged, adapter, start = (logprobs(p, branching(encode(p, mixed_rows(tmp_path)[:1]))) for p in policies)
    assert policies[0].adapters is None
    assert gap(merged, adapter) < 1e-3 < 0.1 < gap(merged, start)


def test_grpo_on_an_sft_adapter_is_held_to_that_adapter(tmp_path):
    data = rows_file(tmp_path)
    train("sft", data, tmp_path / "base", "--max_steps", 0)
    train(
        "sft",
        data,
        tmp_path / "sft",
        "--max_steps",
        2,
        "--lora_rank",
        4,
        "--learning_rate",
        0.01,
        model=tmp_path / "base/final",
    )
    adapter = tmp_path / "sft/final/adapter"
    stock = PeftModel.from_pretrained(hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "base/final"), adapter)
    policy = make_policy(adapter)
    merged = dict(stock_weights(policy, stored_names=False))
    assert all(torch.allclose(p, merged[name], atol=1e-6) for name, p in stock.merge_and_unload().named_parameters())

    reference = policy.reference()
    (batch,) = policy.micro_batches(branching(encode(policy, mixed_rows(tmp_path))))
    start = policy(batch).logp.detach()
    perturb(policy.trainable_parameters().values())
    assert gap(reference(batch), start) < 1e-6 < 0.01 < gap(policy(batch).logp.detach(), start)
    lines = train("grpo", data, tmp_path / "grpo", "--max_steps", 2, model=adapter)
    assert lines[0]["kl"] < 1e-9 < lines[1]["kl"]
    with pytest.raises(UserError, match="--lora_rank 8 contradicts"):
        make_policy(adapter, "--lora_rank", 8)
    with pytest.raises(UserError, match="--lora_vision contradicts"):
        make_policy(adapter, "--lora_vision")


def test_an_adapter_finds_its_base_in_a_moved_project_and_refuses_another_model_in_its_place(tmp_path):
    data, old, new = rows_file(tmp_path), tmp_path / "project", tmp_path / "renamed"
    save_model(make_policy(), old / "base")
    train("sft", data, old / "run", "--max_steps", 1, "--lora_rank", 2, model=old / "base")
    old.rename(new)
    save_model(make_policy(LFM2, "--seed", 1), old / "base")
    for adapter in ("final/adapter", "checkpoint-1"):
        assert make_policy(new / "run" / adapter).source.base == str(new / "base")

    (new / "base").rename(tmp_path / "elsewhere")
    with pytest.raises(UserError, match="trained on another model than the one that now lies at .*project/base"):
        make_policy(new / "run/final/adapter")
    (new / "run/checkpoint-1/base.json").unlink()  # as an earlier release wrote it
    assert make_policy(new / "run/checkpoint-1").source.base == str(old / "base")
    shutil.rmtree(old / "base")
    (tmp_path / "elsewhere").rename(old / "base")  # now only the adapter has moved
    assert make_policy(new / "run/final/adapter").source.base == str(old / "base")


def test_a_hundred_weight_updates_in_bf16_leave_the_base_bit_identical(tmp_path):
    policy = make_policy(
        LFM2, "--lora_rank", 4, "--lora_vision", "--freeze", "language", "projector", "--precision", "bf16"
    )
    assert all("vision_tower" in name and p.dtype == torch.float32 for name, p in policy.trainable_parameters().items())
    base = {name: p.clone() for name, p in policy.named_parameters() if not p.requires_grad}
    assert {p.dtype for p in base.values()} == {torch.bfloat16}
    engine, prompts = make_engine(policy), encode(policy, mixed_rows(tmp_path)[:1])
    before = engine.generate(prompts, Sampling(3))[0].logprobs, dict(stock_weights(policy))
    perturb(policy.trainable_parameters().values(), 0.2)
    for _ in range(100):
        sent = dict(stock_weights(policy))
    assert identical(base, {name: p for name, p in policy.named_parameters() if not p.requires_grad})
    assert not identical(sent, before[1]) and engine.generate(prompts, Sampling(3))[0].logprobs != before[0]


@pytest.mark.realdata
@pytest.mark.parametrize("flags", [[], ["--load_in_4bit"]], ids=["lora", "qlora"])
def test_grpo_moves_every_adapter_of_the_real_smolvlm_and_not_its_base(tmp_path, monkeypatch, flags):
    import grpo

    def snapshot(policy):
        return {name: p.detach().clone() for name, p in policy.named_parameters()}

    real, seen = grpo.parameter_groups, []
    monkeypatch.setattr(
        grpo,
        "parameter_groups",
        lambda policy, *a: seen.append((policy, snapshot(policy))) or real(policy, *a),
    )
    flags = [
        "--max_steps",
        2,
        "--lora_rank",
        4,
        "--lora_vision",
        "--max_image_tokens",
        16,
        "--learning_rate",
        1e-4,
        "--max_completion_length",
        4,
        *flags,
    ]
    lines = train(
        "grpo",
        rows_file(tmp_path, mixed_rows(tmp_path)[:1]),
        tmp_path / "run",
        *flags,
        model="HuggingFaceTB/SmolVLM-256M-Instruct",
    )
    ((policy, before),) = seen
    moved = {name for name, p in snapshot(policy).items() if not torch.equal(p, before[name])}
    print(f"{len(moved)} of {len(before)} tensors moved")
    assert moved == {name for name in before if ".lora_" in name} and len(moved) == len(
        weights(tmp_path / "run/final/adapter")
    )
    assert max(line["rollout/logprob_gap"] for line in lines) < 1e-3
