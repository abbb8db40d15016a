"""What a GPU's speed depends on, counted on a CPU: operator calls, waits for the device, bytes and graphs."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import grpo
from nanoground.model import attention, tree
from nanoground.model.samples import Sample
from nanoground.training.metrics import Meter
from tests.train_helpers import (
    FAMILIES,
    LFM2,
    QWEN,
    QWEN3,
    SMOL,
    branching,
    encode,
    gap,
    gradient,
    logprobs,
    make_policy,
    mixed_rows,
    parse,
    photo,
    relative_error,
    row,
    rows_file,
    train,
)

SHAPES = [(128, 128), (160, 128), (128, 160), (192, 96), (96, 192), (288, 64), (64, 288), (256, 64)]


class OperatorCalls(TorchDispatchMode):
    """Counts the calls that reach torch's dispatcher, views included, by name."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls[function.overloadpacket.__name__] += 1
        return function(*args, **kwargs or {})


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    for table in (attention.PAIRS_PER_CALL, tree.QUERIES_PER_BLOCK):
        monkeypatch.setitem(table, "cpu", table["cuda"])


def one_each(policy, folder, sizes):
    rows = [row(str(i), photo(folder, f"{i}-{size}", size), "Find it") for i, size in enumerate(sizes)]
    return [Sample(prompt, prompt.answer) for prompt in encode(policy, rows)]


@pytest.mark.parametrize("model", [*FAMILIES, QWEN3])
def test_eight_shapes_cost_the_calls_of_one(tmp_path, model, as_on_a_gpu):
    policy, counts = make_policy(model), []
    for sizes in (SHAPES, SHAPES[:1] * 8):
        samples = one_each(policy, tmp_path, sizes)
        assert model == SMOL or len({sample.prompt.images[0].size for sample in samples}) == len(set(sizes))
        with OperatorCalls() as counter:
            logprobs(policy, samples, backward=True)
        products = sum(counter.calls[name] for name in ("mm", "addmm", "bmm", "baddbmm"))
        counts.append((products, sum(n for name, n in counter.calls.items() if "attention" in name)))
    print(counts)
    assert 0 < counts[0][0] <= 1.1 * counts[1][0] and 0 < counts[0][1] == counts[1][1]


@pytest.mark.parametrize("model", [LFM2, QWEN, QWEN3])
def test_padded_buckets_give_the_plain_paths_values(tmp_path, model, as_on_a_gpu):
    policy = make_policy(model, "--max_tokens_per_batch", 9999)
    samples = one_each(policy, tmp_path, SHAPES)
    samples += [Sample(one.prompt, list(range(20, 120 + 9 * i))) for i, one in enumerate(samples)]
    (batch,) = policy.micro_batches(samples)
    assert len(batch.tree.buckets().shapes) < len(batch.tree.attention_blocks())
    results = []
    for policy.on_tree in (True, False):
        results += [logprobs(policy, samples, backward=True), gradient(policy.model)]
    assert gap(results[0], results[2]) < 1e-4 and relative_error(results[1], results[3]) < 1e-4


def test_buckets_keep_their_padding_within_the_allowance():
    shapes = [tuple(pair) for pair in np.random.default_rng(0).integers(1, 100, (50, 2))]
    groups = attention.group_by_shape(shapes, 5000)
    assert sorted(sum(groups, [])) == list(range(50)) and 1 < len(groups) < 25
    for own in (np.array([shapes[i] for i in group]) for group in groups):
        assert len(own) * own.max(0).prod() - own.prod(1).sum() <= 5000


@pytest.mark.parametrize("model", [*FAMILIES, QWEN3])
def test_the_micro_batch_loop_reads_nothing_back(tmp_path, model):
    """A tensor on the meta device has no values, so whatever would wait for a GPU raises here."""
    policy, meter, args = make_policy(model, "--max_tokens_per_batch", 100), Meter(), parse(model)
    samples = branching(encode(policy, mixed_rows(tmp_path)))
    policy.world.device = torch.device("meta")
    reference = policy.to("meta").reference()
    for batch in policy.micro_batches(samples):
        scores = policy(batch)
        correction = grpo.rollout_correction(scores.raw_logp, batch.engine_logp, 3)
        fixed = scores.logp.detach(), reference(batch), correction
        loss, kl, _ = grpo.grpo_loss(scores.logp, *fixed, batch.advantages, batch.weights, args)
        loss.backward()
        meter.add_loss(loss), meter.add("kl", kl, batch.mask)
    assert all(parameter.grad.is_meta for parameter in policy.parameters())
    with pytest.raises(RuntimeError, match="meta"):
        meter.result(policy.world)


@pytest.mark.parametrize("model", [*FAMILIES, QWEN3])
def test_pixels_travel_as_bytes_and_arrive_as_the_processors(tmp_path, model):
    policy, rows = make_policy(model), mixed_rows(tmp_path)[1:2]
    policy.family.image_processor.image_mean, policy.family.image_processor.image_std = [0.2, 0.4, 0.6], [0.3, 0.2, 0.5]
    (prompt,) = encode(policy, rows)
    assert prompt.images[0].inputs["pixel_values"].dtype == np.uint8
    stock = policy.family.image_processor([[image.pil for image in prompt.images]], return_tensors="np")["pixel_values"]
    ours = policy.family.stock_inputs(prompt)["pixel_values"]
    if model == LFM2:  # its processor pads to the most patches that a tile may have
        mask = policy.family.stock_inputs(prompt)["pixel_attention_mask"] > 0
        ours, stock = ours[mask], stock[:, : mask.shape[1]][mask]
    assert np.array_equal(ours, stock)


@pytest.mark.parametrize("model", [*FAMILIES, QWEN3])
def test_a_reference_in_the_compute_precision_equals_the_policy_to_the_bit(tmp_path, model):
    policy = make_policy(model, "--precision", "bf16")
    (batch,) = policy.micro_batches(branching(encode(policy, mixed_rows(tmp_path)[:2])))
    held, run = Counter(), policy.run

    def weigh(model, batch):
        for parameter in model.parameters():
            held[parameter.dtype] += parameter.numel()
        return run(model, batch)

    policy.run = weigh
    reference = policy.reference()(batch)
    assert held[torch.bfloat16] > held[torch.float32]
    assert gap(reference, policy(batch).logp.detach()) == 0


@pytest.mark.slow
def test_compiled_layers_give_the_same_gradient_from_a_few_graphs(tmp_path, monkeypatch):
    from torch._dynamo.utils import counters

    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend="eager")
    )  # the same graphs, without a compiler
    eager, compiled = make_policy(LFM2), make_policy(LFM2, "--compile", "--gradient_checkpointing")
    graphs = []
    for count in (2, 3, 5, 8, 7):
        samples = one_each(eager, tmp_path, SHAPES[:count])
        assert gap(*(logprobs(policy, samples, backward=True) for policy in (eager, compiled))) < 1e-4
        assert relative_error(gradient(compiled.model), gradient(eager.model)) < 1e-4
        graphs.append(counters["stats"]["unique_graphs"])
    print(graphs)
    assert 0 < graphs[1] == graphs[-1] < 20
    lines = train("grpo", rows_file(tmp_path), tmp_path / "run", "--max_steps", 2, "--compile")
    assert lines[0]["kl"] < 1e-9 < lines[1]["kl"]
