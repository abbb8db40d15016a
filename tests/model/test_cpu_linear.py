import subprocess
import sys
from copy import deepcopy

import pytest
import torch
from torch import nn

from nanoground.model import cpu_linear
from tests.train_helpers import (
    FAMILIES,
    branching,
    encode,
    gap,
    gradient,
    logprobs,
    make_policy,
    mixed_rows,
    relative_error,
)

pytestmark = pytest.mark.skipif(not cpu_linear.AVAILABLE, reason="oneDNN serves only x86")


@pytest.mark.parametrize("shape", [(0,), (1,), (4, 1), (2, 70)])
@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("most_swapped", [0, 64])
def test_a_layer_gives_the_stock_values_and_gradients(monkeypatch, shape, trains, most_swapped):
    monkeypatch.setattr(cpu_linear, "MOST_SWAPPED", most_swapped)
    stock = nn.Linear(512, 600).requires_grad_(trains)
    cpu_linear.speed_up(ours := deepcopy(stock))
    assert type(ours) is cpu_linear.CpuLinear
    x, results = torch.randn(*shape, 1024), []
    for layer in (stock, ours):
        own = x.clone().requires_grad_()
        (y := layer(own[..., ::2])).sin().sum().backward()
        results.append([y, own.grad, *gradient(layer).values()])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model", FAMILIES)
@pytest.mark.parametrize("flags", [["--gradient_checkpointing"], ["--lora_rank", 4, "--lora_vision"]])
def test_a_model_gives_the_stock_log_probs_and_gradient(tmp_path, monkeypatch, model, flags):
    results = []
    for limit in (10**9, 0):
        monkeypatch.setattr(cpu_linear, "MIN_WEIGHTS", limit)
        policy = make_policy(model, *flags)
        assert any(type(layer) is cpu_linear.CpuLinear for layer in policy.modules()) == (limit == 0)
        values = logprobs(policy, branching(encode(policy, mixed_rows(tmp_path))), backward=True)
        results.append((values, gradient(policy.model)))
    (stock, stock_gradient), (ours, our_gradient) = results
    assert gap(ours, stock) < 1e-4 and relative_error(our_gradient, stock_gradient) < 1e-4


def test_weights_that_are_mapped_from_a_file_are_aligned_and_stay_tied():
    model = nn.Sequential(nn.Embedding(600, 512), nn.Linear(512, 600, bias=False))
    unaligned = torch.randn(1 + 600 * 512)[1:].view(600, 512)
    model[0].weight = model[1].weight = nn.Parameter(unaligned)
    cpu_linear.speed_up(model)
    assert model[0].weight is model[1].weight and torch.equal(model[1].weight, unaligned)
    assert model[1].weight.data_ptr() % 64 == 0 != unaligned.data_ptr() % 64


MANY_SHAPES = """
import psutil, torch
from nanoground.model import cpu_linear

cpu_linear.speed_up(layer := torch.nn.Linear(512, 1024))
for rows in range(400, 100, -1):
    layer.zero_grad()
    layer(torch.randn(rows, 512, requires_grad=True)).sum().backward()
    print(psutil.Process().memory_info().rss / 1e6)
"""


def test_memory_stops_growing_though_every_step_has_a_new_shape():
    output = subprocess.run([sys.executable, "-c", MANY_SHAPES], capture_output=True, text=True, check=True).stdout
    megabytes = list(map(float, output.split()))
    assert megabytes[-1] - megabytes[60] < 100
