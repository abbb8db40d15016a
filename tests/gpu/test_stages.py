"""The GPU's branches of every stage, on the simulated GPU."""

import json
import math
from functools import partial

import pytest
import torch

import evaluate
import grpo
import predict
from nanoground.errors import UserError, run_main
from nanoground.model import logprobs, tree
from nanoground.model.samples import Sampling
from nanoground.model.saving import save_model
from nanoground.rollout import transformers_engine
from nanoground.training.metrics import Meter
from tests.train_helpers import (
    FAMILIES,
    LFM2,
    LFM3_WHERE_KNOWN,
    QWEN3,
    branching,
    encode,
    identical,
    make_engine,
    make_policy,
    mixed_rows,
    parse,
    rows_file,
    train,
    weights,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("card")]
LORA = ["--lora_rank", 2, "--lora_vision"]


def answer(script, folder, model):
    inputs = ["--images", folder / "small.png", "--query", "red circle"]
    if script is evaluate:
        inputs = ["--data", folder / "rows.jsonl", "--include_trained"]
    flags = ["--model", model, *inputs, "--output_dir", folder / script.__name__, "--max_completion_length", 4]
    script.main([*map(str, flags), "--rollout", "transformers"])


def test_sft_then_grpo_with_lora_then_evaluate_and_predict(tmp_path, card):
    data, final = rows_file(tmp_path), tmp_path / "grpo/final"
    workers = ["--dataloader_num_workers", 1]  # a forked one must not touch the GPU
    lines = train("sft", data, tmp_path / "sft", "--max_steps", 2, "--eval_data", data, "--eval_mode", "sync", *workers)
    lines += train("grpo", data, tmp_path / "grpo", "--max_steps", 2, *LORA, model=tmp_path / "sft/final")
    steps = [line for line in lines if "loss" in line]
    assert len(steps) == 4 and all(0 < line["grad_norm"] < math.inf and line["memory/peak_gb"] < 1 for line in steps)
    assert 0 < steps[-1]["rollout/logprob_gap"] < 0.05  # in bf16
    answer(evaluate, tmp_path, final)
    answer(predict, tmp_path, final / "adapter")
    assert json.loads((tmp_path / "evaluate/scores.json").read_text())["rows"]["n"] == 5
    assert json.loads((tmp_path / "predict/detections.jsonl").read_text())["query"] == "red circle"
    assert card.attention["efficient"] and not card.attention["math"]


@pytest.mark.parametrize("script, capability, flags", [("sft", (8, 0), ["--fsdp"]), ("grpo", (7, 5), LORA)])
def test_a_resumed_run_ends_on_the_same_weights_sharded_or_in_fp16(tmp_path, card, script, capability, flags):
    card.capability, data = capability, rows_file(tmp_path, mixed_rows(tmp_path)[:1])
    flags = [*flags, "--resume", "--lr_scheduler_type", "constant", "--warmup_ratio", 0, "--save_steps", 1]
    for name, steps in (("whole", 2), ("parts", 1), ("parts", 2)):
        train(script, data, tmp_path / name, "--max_steps", steps, *flags)
    assert identical(weights(tmp_path / "whole/final"), weights(tmp_path / "parts/final"))
    assert not identical(weights(tmp_path / "whole/checkpoint-1"), weights(tmp_path / "whole/checkpoint-2"))


@pytest.mark.parametrize("model", [*FAMILIES, QWEN3, LFM3_WHERE_KNOWN])
def test_a_micro_batch_never_waits_for_the_gpu_and_a_decoding_pass_once(tmp_path, monkeypatch, card, model):
    policy, meter, args = make_policy(model, "--max_tokens_per_batch", 100), Meter(), parse(model)
    reference, prompts = policy.reference(), encode(policy, mixed_rows(tmp_path)[:2])
    card.waits.clear()
    for batch in policy.micro_batches(branching(prompts)):
        scores = policy(batch)
        correction = grpo.rollout_correction(scores.raw_logp, batch.engine_logp, 3)
        fixed = scores.logp.detach(), reference(batch), correction
        loss, kl, _ = grpo.grpo_loss(scores.logp, *fixed, batch.advantages, batch.weights, args)
        loss.backward()
        meter.add_loss(loss), meter.add("kl", kl, batch.mask)
    assert not card.waits and all(parameter.grad.is_cuda for parameter in policy.parameters())

    passes, run = [], transformers_engine.run_decoder
    monkeypatch.setattr(transformers_engine, "run_decoder", lambda *values: passes.append(1) or run(*values))
    make_engine(policy).generate(prompts[:1], Sampling(4, n=2, temperature=1.0))
    assert card.waits.total() == len(passes) > 1 and not card.attention["math"]


@pytest.mark.parametrize("module", [tree, logprobs])
def test_a_tensor_that_is_left_on_the_host_is_caught(tmp_path, monkeypatch, module):
    monkeypatch.setattr(module, "upload", lambda array, device: torch.from_numpy(array))
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        train("sft", rows_file(tmp_path), tmp_path / "run", "--max_steps", 1)


def test_a_copy_that_blocks_is_counted(tmp_path, monkeypatch, card):
    policy = make_policy()
    monkeypatch.setattr(tree, "upload", lambda array, device: torch.from_numpy(array).to(device))
    card.waits.clear()
    policy(next(policy.micro_batches(branching(encode(policy, mixed_rows(tmp_path)[:1])))))
    assert card.waits.total() > 3


@pytest.mark.parametrize("script", [evaluate, predict])
def test_running_out_of_memory_while_answering_names_the_flags(tmp_path, card, script):
    rows_file(tmp_path)
    save_model(policy := make_policy(LFM2), tmp_path / "model")
    card.size = card.held + 2 * policy.model.num_parameters() + 1e5  # the weights, and little more
    with pytest.raises(SystemExit, match="out of GPU memory. Lower --rollout_batch_size"):
        run_main(partial(answer, script, tmp_path, tmp_path / "model"))


def test_a_gpu_that_torch_has_no_kernels_for_is_refused(card):
    card.capability = (7, 0)
    with pytest.raises(UserError, match="this GPU is sm_70, and torch starts at sm_75"):
        make_policy()
