"""Decoding on the token tree: whatever is drafted, the samples are those of decoding one token at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf

from nanoground.model.logprobs import sampled_as_text, stock_batch
from nanoground.model.random_models import config_and_processor
from nanoground.model.random_parts import text_shape
from nanoground.model.samples import Sampling
from nanoground.rollout import sampler, transformers_engine
from nanoground.rollout.drafts import Drafter
from tests.train_helpers import (
    FAMILIES,
    LFM2,
    LFM3_WHERE_KNOWN,
    QWEN3,
    TEXT,
    encode,
    engine_gap,
    gap,
    make_engine,
    make_policy,
    mixed_rows,
    perturb,
    row,
)

GREEDY = Sampling(24, repetition_penalty=1.3)
WARPED = Sampling(24, n=3, temperature=1.5, top_p=0.8, top_k=200, repetition_penalty=1.3)
TEXT_MODELS = {
    "window": lambda shape: hf.Qwen3Config(**shape, use_sliding_window=True, sliding_window=5, max_window_layers=1),
    "qwen2": lambda shape: hf.Qwen2Config(**shape),
    "kernel 7": lambda shape: hf.Lfm2Config(**shape, conv_L_cache=7, full_attn_idxs=[1], conv_bias=True),
}


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens in each pass of the decoder."""
    sizes, run = [], transformers_engine.run_decoder
    monkeypatch.setattr(
        transformers_engine, "run_decoder", lambda *given: sizes.append(len(given[2].tokens)) or run(*given)
    )
    return sizes


def draft_from(monkeypatch, samples, n, wrong):
    """Drafts of uneven lengths, read from `samples`, in which each token is wrong with the chance `wrong`."""
    rng = np.random.default_rng(0)
    known = {(sample.prompt, i % n): sample.ids for i, sample in enumerate(samples)}

    def draft(_, sequence, limit, __):
        ahead = known[sequence.prompt, sequence.number % n][len(sequence.ids) :][: min(limit, rng.integers(12))]
        return [token ^ 1 if rng.random() < wrong else token for token in ahead]

    monkeypatch.setattr(Drafter, "draft", draft)


@torch.no_grad()
def stock_choices(policy, sample, sampling, member):
    """After each beginning of `sample`: the token that the stock model and that position's draw give, its log-prob."""
    prompt = sample.prompt
    inputs = stock_batch(policy.family, [prompt], [sample.ids], "cpu")
    with sampled_as_text(policy.model, lambda: torch.arange(len(prompt.ids + sample.ids)) >= len(prompt.ids)):
        logits = policy.model(**inputs, use_cache=False).logits[0, len(prompt.ids) - 1 : -1]
    draws = np.random.default_rng(prompt.seed).random((sampling.n, sampling.max_tokens))[member]
    warpers = hf.LogitsProcessorList([hf.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)])
    if sampling.temperature:
        warpers.append(hf.TemperatureLogitsWarper(sampling.temperature))
        warpers += [hf.TopKLogitsWarper(sampling.top_k), hf.TopPLogitsWarper(sampling.top_p)]
    tokens = []
    for t, own in enumerate(logits):
        chances = warpers(inputs["input_ids"][:, : len(prompt.ids) + t], own[None])[0].double().softmax(0)
        tokens.append(int((chances.cumsum(0) <= draws[t]).sum() if sampling.temperature else chances.argmax()))
    return tokens, logits.log_softmax(-1)[range(len(tokens)), tokens]


@pytest.mark.parametrize("model", [*FAMILIES, QWEN3, LFM3_WHERE_KNOWN, TEXT, *TEXT_MODELS])
def test_no_draft_changes_a_sample(tmp_path, monkeypatch, passes, model):
    if model in TEXT_MODELS:
        tokenizer = config_and_processor(TEXT)[1]
        torch.manual_seed(0)
        hf.AutoModelForCausalLM.from_config(TEXT_MODELS[model](text_shape(tokenizer))).save_pretrained(tmp_path)
        tokenizer.save_pretrained(model := tmp_path)
    policy = make_policy(model)
    # Or the tied head repeats the last token. At 0.05, two of LFM3's logits tie at the edge of top-p.
    perturb(policy.parameters(), 0.045)
    policy.encoder.stop_ids += range(100, 115)  # so that sequences, and whole groups, end at different times
    rows = mixed_rows(tmp_path) if policy.source.is_multimodal else [row(str(n), "Find it " * n) for n in (9, 1, 4)]
    prompts, engine = encode(policy, rows), make_engine(policy)
    assert policy.on_tree

    for sampling in (GREEDY, WARPED):
        monkeypatch.setattr(Drafter, "draft", lambda *_: [])
        passes.clear()
        plain = engine.generate(prompts, sampling)
        assert len(passes) == max(len(sample.ids) for sample in plain) > 12
        assert sum(passes[1:]) == sum(len(sample.ids) - 1 for sample in plain)
        for i, sample in enumerate(plain):
            tokens, logprobs = stock_choices(policy, sample, sampling, i % sampling.n)
            assert sample.ids == tokens and gap([sample.logprobs], [logprobs]) < 2e-5

        counts = [(len(passes), sum(passes))]
        for wrong in (1, 0.3, 0):
            draft_from(monkeypatch, plain, sampling.n, wrong)
            passes.clear()
            drafted = engine.generate(prompts, sampling)
            assert [(s.ids, s.truncated) for s in drafted] == [(s.ids, s.truncated) for s in plain]
            assert gap([s.logprobs for s in drafted], [s.logprobs for s in plain]) < 1e-5
            counts.append((len(passes), sum(passes)))
        none, always_wrong, _, always_right = counts
        assert always_wrong[0] == none[0] > always_right[0] and always_wrong[1] > none[1] == always_right[1]
    assert len({len(sample.ids) for sample in plain}) > 2


@pytest.mark.parametrize("model", [LFM2, QWEN3])
def test_a_group_runs_as_one_until_its_samples_differ(tmp_path, monkeypatch, passes, model):
    policy, sampling = make_policy(model), Sampling(16, n=3, temperature=1.5, top_p=0.8, top_k=200)
    perturb(policy.parameters(), 0.045)
    prompts, draws = encode(policy, mixed_rows(tmp_path)[:4]), sampler._draws
    forks = dict(zip((prompt.seed for prompt in prompts), (5, 1, 9, 16)))

    def alike_up_to_the_fork(seed, sampling):
        numbers = draws(seed, sampling)
        numbers[:, : forks[seed]] = numbers[0, : forks[seed]]
        return numbers

    monkeypatch.setattr(sampler, "_draws", alike_up_to_the_fork)
    monkeypatch.setattr(Drafter, "draft", lambda *_: [])
    with monkeypatch.context() as patch:
        patch.setattr(transformers_engine, "_choose_leaders", lambda running, _: running)
        apart = make_engine(policy).generate(prompts, sampling)
        policy.encoder.stop_ids += [apart[6].ids[9]]  # this leader ends where its followers go on
        passes.clear()
        apart, tokens_apart = make_engine(policy).generate(prompts, sampling), sum(passes[1:])
    assert len(apart[6].ids) == 10 < len(apart[7].ids)

    for wrong in (None, 0.3, 0):
        if wrong is not None:
            draft_from(monkeypatch, apart, sampling.n, wrong)
        passes.clear()
        shared = make_engine(policy).generate(prompts, sampling)
        assert [sample.ids for sample in shared] == [sample.ids for sample in apart]
        assert gap([s.logprobs for s in shared], [s.logprobs for s in apart]) < 1e-5
        assert wrong is not None or sum(passes[1:]) <= tokens_apart - 2 * (5 + 1 + 9 + 15)


def test_a_prompt_shorter_than_the_convolution_and_answers_longer_than_the_cache(monkeypatch):
    policy, sampling = make_policy(LFM2), Sampling(150, n=2, temperature=2.0)
    policy.encoder.stop_ids = [0]
    long, short = encode(policy, [row("0", "Find it"), row("1", "Find it")])
    prompts, engine = [long, replace(short, ids=short.ids[:1])], make_engine(policy)
    samples = engine.generate(prompts, sampling)
    assert len(samples[0].ids) > 100 and engine_gap(policy, samples) < 1e-4
    draft_from(monkeypatch, samples, sampling.n, 0.1)
    assert gap(*([s.logprobs for s in own] for own in (samples, engine.generate(prompts, sampling)))) < 1e-5


def test_the_prefill_keeps_to_the_token_budget_and_a_group_holds_its_prompt_once(tmp_path, monkeypatch, passes):
    policy, sampling, caches = make_policy(LFM2), Sampling(4, n=8, temperature=3.0), []
    prompts, make = encode(policy, mixed_rows(tmp_path)), transformers_engine.Cache
    monkeypatch.setattr(transformers_engine, "Cache", lambda *given: caches.append(make(*given)) or caches[-1])
    samples = make_engine(policy).generate(prompts, sampling)
    lengths = [len(prompt.ids) for prompt in prompts]
    assert len(passes) == 4 and passes[0] < sum(lengths)  # they share their beginnings too
    for _, rows, _, slots, _ in (held.shape for held in caches[0].keys_and_values.values()):
        assert rows == len(prompts) and slots < max(lengths) + 8 * 4 + 64

    passes.clear()
    policy.token_budget = max(lengths)
    in_parts = make_engine(policy).generate(prompts, sampling)
    assert len(passes) > 5 and max(passes) <= policy.token_budget
    alone = make_engine(policy, "--rollout_batch_size", 1).generate(prompts, sampling)
    assert [s.ids for s in samples] == [s.ids for s in in_parts] == [s.ids for s in alone]


def test_the_head_runs_in_chunks(monkeypatch):
    policy, sizes = make_policy(TEXT), []
    prompts, head = encode(policy, [row("0", "Find it"), row("1", "How many?")]), policy.model.get_output_embeddings()
    whole = make_engine(policy).generate(prompts, WARPED)
    draft_from(monkeypatch, whole, WARPED.n, 0.1)
    monkeypatch.setattr(transformers_engine, "LOGITS_PER_CHUNK", 5 * head.out_features)
    head.register_forward_hook(lambda _, __, logits: sizes.append(len(logits)))
    assert [s.ids for s in make_engine(policy).generate(prompts, WARPED)] == [s.ids for s in whole]
    assert max(sizes) == 5


@pytest.mark.parametrize("flags", [["--precision", "bf16"], ["--precision", "bf16", "--lora_rank", 4]])
def test_drafts_in_half_precision_follow_the_trainer(tmp_path, monkeypatch, flags):
    policy = make_policy(LFM2, *flags)
    prompts, sampling = encode(policy, mixed_rows(tmp_path)[:2]), Sampling(8, n=2, temperature=1.0)
    monkeypatch.setattr(Drafter, "draft", lambda _, sequence, limit, __: sequence.ids[-1:][:limit])
    assert engine_gap(policy, make_engine(policy).generate(prompts, sampling)) < 0.1


def test_drafts_stop_where_they_keep_missing(tmp_path, passes):
    policy = make_policy(LFM2)
    perturb(policy.parameters(), 0.2)
    samples = make_engine(policy).generate(encode(policy, mixed_rows(tmp_path)), Sampling(60, n=4, temperature=1.0))
    assert len(passes) <= 60 and sum(passes[1:]) <= 1.05 * sum(len(sample.ids) - 1 for sample in samples)
