"""How many passes drafting leaves, where the model's answers are given and their coordinates are new."""

import numpy as np
import pytest
import torch
import transformers as hf

from nanoground.model.families.lfm2 import random_lfm2_vl
from nanoground.model.samples import Sampling
from nanoground.rollout import transformers_engine
from nanoground.rollout.sampler import Sampler, _draws
from scripts.benchmark.box_model import THIN_VOCABULARY, split_as_lfm
from tests.train_helpers import encode, make_engine, make_policy, row

PROSE = """The picture shows a street on a bright morning. A red car stands at the kerb, and a man in a blue coat walks
past it with a small dog. Behind them is a row of shops, and the door of the first one is open. There are two trees on
the left of the street, and a bicycle leans on the nearer tree. The shadows of the trees fall on the road."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With digits in threes, as LFM2's tokenizer has them."""
    config, processor = random_lfm2_vl((32, 2, 1, 3), (16, 16, 1, 1), 48)
    config.text_config.vocab_size, folder = THIN_VOCABULARY, tmp_path_factory.mktemp("model")
    split_as_lfm(processor.tokenizer)
    for part in (hf.AutoModelForImageTextToText.from_config(config), processor):
        part.save_pretrained(folder)
    return folder


def some_boxes(rng, decimals, count=10):
    corners = rng.uniform(0, 0.499, (count, 4)) + [0, 0, 0.5, 0.5]
    boxes = (", ".join(f"{x:.{decimals}f}" for x in box) for box in corners)
    return "[" + ", ".join(f'{{"label": "red circle", "bbox": [{box}]}}' for box in boxes) + "]"


def passes_to_write(monkeypatch, engine, answer, own_answer="[]", **sampling):
    """The tokens in each pass after the prompt's, and those of the answer."""
    ids = engine.policy.encoder.tokenizer.encode(answer) + engine.policy.encoder.stop_ids[:1]
    sizes, run, padded = [], transformers_engine.run_decoder, ids + [0] * 64
    with monkeypatch.context() as patch:
        patch.setattr(transformers_engine, "run_decoder", lambda *x: sizes.append(len(x[2].tokens)) or run(*x))
        patch.setattr(Sampler, "pick", lambda _, __, at: torch.tensor([[padded[len(s.ids) + k], 0] for s, k in at]))
        prompts = encode(engine.policy, [row("0", "Find red circle", answer=own_answer)])
        assert engine.generate(prompts, Sampling(1000, **sampling))[0].ids == ids
    return sizes[1:], len(ids)


@pytest.mark.parametrize("decimals, most", [(3, 6), (4, 10)])
def test_a_box_takes_a_pass_for_each_token_that_says_something(monkeypatch, model, decimals, most):
    rng, engine = np.random.default_rng(0), make_engine(make_policy(model, "--box_decimals", decimals))
    greedy = [passes_to_write(monkeypatch, engine, some_boxes(rng, decimals)) for _ in range(4)]
    sampled = passes_to_write(
        monkeypatch, engine, some_boxes(rng, decimals), some_boxes(rng, decimals), temperature=1.0
    )
    print([(len(sizes) / 10, tokens / 10) for sizes, tokens in (*greedy, sampled)])
    assert len(greedy[0][0]) < greedy[0][1] / 2  # the first photo, from which it learns the form
    assert all(len(sizes) <= 10 * most and tokens > 280 for sizes, tokens in (*greedy[1:], sampled))


def test_one_sampled_box_takes_few_passes_since_the_rows_own_answer_shows_the_form(monkeypatch, model):
    rng, engine = np.random.default_rng(0), make_engine(make_policy(model, "--box_decimals", 3))
    sizes, tokens = passes_to_write(monkeypatch, engine, some_boxes(rng, 3, 1), some_boxes(rng, 3, 1), temperature=1.0)
    print(sizes)
    assert len(sizes) <= 8 and tokens > 30


def test_a_vote_learns_the_form_from_earlier_photos_and_never_from_the_rows_answer(monkeypatch, model):
    rng, policy = np.random.default_rng(0), make_policy(model, "--box_decimals", 3)
    first, second, vote = some_boxes(rng, 3, 1), some_boxes(rng, 3, 1), {"temperature": 1.0, "inference": True}
    unseen, _ = passes_to_write(monkeypatch, make_engine(policy), first, "[]", **vote)
    engine = make_engine(policy)
    assert passes_to_write(monkeypatch, engine, first, first, **vote)[0] == unseen
    assert len(passes_to_write(monkeypatch, engine, second, **vote)[0]) <= 8 < len(unseen)


def test_a_votes_samples_do_not_depend_on_the_limit_of_their_length(model):
    policy = make_policy(model)
    prompts, engine = encode(policy, [row("0", "Find it")]), make_engine(policy)
    short, long = (engine.generate(prompts, Sampling(limit, 3, 1.0, inference=True)) for limit in (4, 9))
    assert [sample.ids for sample in short] == [sample.ids[:4] for sample in long]
    assert len({tuple(sample.ids) for sample in short}) == 3


def test_a_votes_draws_cover_every_eighth_and_each_sequences_are_uniform():
    draws = _draws(0, Sampling(4000, n=8, inference=True))
    assert (np.sort((draws * 8).astype(int), axis=0) == np.arange(8)[:, None]).all()
    assert np.abs(np.sort(draws, axis=1) - np.linspace(0, 1, 4000)).max() < 0.04


def test_prose_costs_hardly_more_than_without_drafts(monkeypatch, model):
    sizes, tokens = passes_to_write(monkeypatch, make_engine(make_policy(model)), PROSE)
    print(len(sizes), sum(sizes), tokens)
    assert len(sizes) < tokens and sum(sizes) <= 1.05 * tokens
