import pytest
import torch

import grpo
from nanoground.errors import UserError
from nanoground.model.logprobs import stock_batch
from nanoground.model.samples import Sampling
from nanoground.model.saving import save_model
from nanoground.rollout.engine import check_prompt
from tests.train_helpers import (
    FAMILIES,
    QWEN3,
    TEXT,
    encode,
    engine_gap,
    gap,
    logprobs,
    make_engine,
    make_policy,
    mixed_rows,
    perturb,
    row,
    rows_file,
    train,
)


def ids(samples):
    return [sample.ids for sample in samples]


@pytest.mark.parametrize("model", [*FAMILIES, QWEN3])
@pytest.mark.parametrize("side", ["left", "right"])
def test_batched_greedy_output_equals_stock_generate_on_each_row(tmp_path, model, side):
    policy = make_policy(model)
    perturb(policy.parameters(), 0.2)  # or the tied head repeats the last token
    policy.encoder.tokenizer.padding_side = side
    prompts = encode(policy, mixed_rows(tmp_path))
    samples = make_engine(policy).generate(prompts, Sampling(6))
    assert len({tuple(own) for own in ids(samples)}) > 1
    for prompt, sample in zip(prompts, samples):
        inputs = stock_batch(policy.family, [prompt], [[]], "cpu")
        assert policy.model.generate(**inputs, max_new_tokens=6)[0, len(prompt.ids) :].tolist() == sample.ids


@pytest.mark.parametrize("model", [*FAMILIES, QWEN3])
def test_warped_sampling_leaves_the_correction_at_one(tmp_path, model):
    policy = make_policy(model, "--temperature", 1.5)
    policy.encoder.stop_ids += range(100, 200)  # so that rows leave the batch at different times
    sampling = Sampling(12, n=4, temperature=1.5, top_p=0.8, top_k=200, repetition_penalty=1.3)
    samples = make_engine(policy).generate(encode(policy, mixed_rows(tmp_path)), sampling)
    assert len({len(sample.ids) for sample in samples}) > 2
    assert engine_gap(policy, samples) < 1e-4  # the correction alone is 1 for NaN too
    for sample, raw in zip(samples, logprobs(policy, samples, field="raw_logp")):
        assert gap([grpo.rollout_correction(raw, torch.tensor(sample.logprobs), 3)], [1.0]) < 1e-4


def test_samples_follow_the_tempered_top_k_distribution():
    policy = make_policy(TEXT)
    (prompt,) = encode(policy, [row("0", "Find it")])
    samples = make_engine(policy, "--rollout_batch_size", 4000).generate(
        [prompt], Sampling(1, n=4000, temperature=0.5, top_k=5)
    )
    top = policy.model(torch.tensor([prompt.ids])).logits[0, -1].topk(5)
    counts = torch.tensor(ids(samples))[:, 0].bincount(minlength=1000)[top.indices]
    assert counts.sum() == 4000
    assert gap([counts / 4000], [(top.values.detach() / 0.5).softmax(0)]) < 0.025


def test_a_second_stop_token_is_not_truncation(tmp_path):
    policy = make_policy(TEXT)
    policy.encoder.stop_ids = list(range(10, 200))
    save_model(policy, tmp_path / "model")
    data = rows_file(tmp_path, [row("0", "Find it")])
    flags = ["--mask_truncated_completions", "--max_steps", 1, "--max_completion_length", 40, "--num_generations", 8]
    (line,) = train("grpo", data, tmp_path / "run", *flags, model=tmp_path / "model")
    assert line["completions/truncated"] == 0
    assert line["tokens"] == 8 * line["completions/mean_length"] and line["grad_norm"] > 0


def test_a_model_that_gives_nan_stops_the_run():
    policy = make_policy(TEXT)
    policy.model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(UserError, match="row 0: the model's output is not a number"):
        make_engine(policy).generate(encode(policy, [row("0", "Find it")]), Sampling(2, temperature=1.0))


def test_another_prompt_in_the_engine_stops_the_run():
    (prompt,) = encode(make_policy(TEXT), [row("0", "Find it")])
    with pytest.raises(UserError, match="row 0.*differ from token 3"):
        check_prompt(prompt, prompt.ids[:3] + [99] + prompt.ids[3:])
