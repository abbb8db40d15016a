import math

import pytest
import torch

import grpo
from nanoground.errors import UserError
from nanoground.model.samples import Sample, Sampling
from nanoground.rollout.engine import check_engine, logprob_gap
from tests.train_helpers import TEXT, encode, gap, logprobs, make_engine, make_policy, row, rows_file, train


def test_boilerplate_does_not_hide_stale_weights(tmp_path):
    """Two models that write the same array, and differ only in the odds of one digit."""
    for name, digits in (("stale", "1112"), ("fresh", "1222")):
        answers = [f'[{{"label": "the red circle in the picture", "bbox": [0.{d}, 0.5, 0.75, 0.875]}}]' for d in digits]
        data = rows_file(tmp_path, [row(str(i), "Find it", answer=answer) for i, answer in enumerate(answers)])
        flags = ["--max_steps", 80, "--batch_size", 4, "--learning_rate", 3e-3, "--save_steps", 0]
        train("sft", data, tmp_path / name, *flags, model=TEXT)
    stale, fresh = (make_policy(tmp_path / name / "final") for name in ("stale", "fresh"))
    samples = make_engine(stale).generate(encode(stale, [row("0", "Find it")]), Sampling(60, n=8, temperature=1.0))

    theirs = torch.tensor([value for sample in samples for value in sample.logprobs])
    assert (torch.cat(logprobs(fresh, samples)) - theirs).abs().mean() < 0.1  # over all tokens, it would pass
    check_engine(stale, samples, 1e-4)
    with pytest.raises(UserError, match="other weights"):
        check_engine(fresh, samples, 0.1)


def test_nan_passes_no_comparison():
    policy = make_policy(TEXT)
    samples = make_engine(policy).generate(encode(policy, [row("0", "Find it")]), Sampling(3))
    policy.model.model.norm.weight.data[0] = math.nan
    with pytest.raises(UserError, match="are nan from"):
        check_engine(policy, samples, 0.1)
    with pytest.raises(AssertionError, match="not finite"):
        gap([[0.0], [math.nan]], [[0.0], [0.0]])


def test_a_sample_that_no_engine_drew_has_a_correction_of_1_and_stays_out_of_the_gap():
    policy = make_policy(TEXT)
    (prompt,) = encode(policy, [row("0", "Find it")])
    drawn = make_engine(policy).generate([prompt], Sampling(9, n=2, temperature=1.0))
    for sample in drawn:
        sample.logprobs = [logprob - 0.05 for logprob in sample.logprobs]
    samples = [*drawn, Sample(prompt, prompt.answer), Sample(prompt, [40, 41])]  # longer and shorter than those
    assert logprob_gap(policy, samples) == pytest.approx(0.05, abs=1e-4)

    (batch,) = policy.micro_batches(samples)
    correction = grpo.rollout_correction(policy(batch).raw_logp, batch.engine_logp, 3)
    for sample, values, mask in zip(batch.samples, correction, batch.mask, strict=True):
        expected = pytest.approx(math.exp(0.05), abs=1e-4) if sample in drawn else 1.0
        assert values[mask].tolist() == [expected] * len(sample.ids)
