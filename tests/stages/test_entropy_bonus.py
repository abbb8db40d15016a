"""The change that a reader is likeliest to make to a copy of grpo.py."""

import hashlib
import json
import runpy
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nanoground.model import logprobs
from nanoground.training.curves import PANELS, choose_panels, read_curves
from tests.train_helpers import ROOT, arguments, first_gradient, relative_error, rows_file, train


def test_one_line_in_a_copy_of_the_script_changes_the_gradient(tmp_path):
    backward = "accelerator.backward(loss)"
    bonus = "accelerator.backward(loss - 0.5 * (scores.entropy * batch.weights).sum()); meter.set(bonus=0.5)"
    (tmp_path / "mine.py").write_text((ROOT / "grpo.py").read_text().replace(backward, bonus))
    data, flags = rows_file(tmp_path), ["--max_steps", 1, "--max_grad_norm", 0]
    train("grpo", data, tmp_path / "plain", *flags)
    runpy.run_path(str(tmp_path / "mine.py"))["main"](arguments("grpo", data, tmp_path / "bonus", *flags))
    assert relative_error(first_gradient(tmp_path / "bonus"), first_gradient(tmp_path / "plain")) > 0.1
    sha256 = hashlib.sha256((tmp_path / "mine.py").read_bytes()).hexdigest()
    record, card = (tmp_path / "bonus" / name for name in ("run.json", "final/README.md"))
    assert json.loads(record.read_text())["script"] == {"path": str(tmp_path / "mine.py"), "sha256": sha256}
    assert sha256 in card.read_text() and "launch mine.py" in card.read_text() and "grpo.py" not in card.read_text()
    for folder, more in (("plain", set()), ("bonus", {"bonus"})):
        assert choose_panels(list(read_curves(tmp_path / folder / "metrics.jsonl"))).keys() - PANELS.keys() == more


@pytest.fixture
def head(monkeypatch):
    monkeypatch.setattr(logprobs, "LOGITS_PER_CHUNK", 5 * 50)
    torch.manual_seed(0)
    return torch.nn.Linear(8, 50), torch.randn(20, 8), torch.randint(50, (20,))


@pytest.mark.parametrize("share", [0, 1], ids=["entropy-alone", "with-log-probs"])
def test_the_entropy_has_autograds_gradient(head, share):
    layer, hidden, targets = head
    chosen, _, entropy = logprobs.chunked_head(layer, hidden, targets, 0.7)
    policy, weights = torch.distributions.Categorical(logits=layer(hidden) / 0.7), torch.randn(20)
    ours, expected = (
        torch.autograd.grad(((h + logp if share else h) * weights).sum(), layer.weight)[0]
        for h, logp in ((entropy, chosen), (policy.entropy(), policy.log_prob(targets)))
    )
    assert torch.allclose(ours, expected, atol=1e-5)


def test_an_unused_entropy_costs_the_backward_pass_nothing(head):
    layer, hidden, targets = head

    def backward(loss):
        """How many [chunk, vocabulary] results it makes, and how many outlive it."""
        made = []

        class Spy(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                out = function(*args, **kwargs or {})
                if isinstance(out, torch.Tensor) and out.shape == (5, 50) and not function.is_view:
                    made.append(weakref.ref(out.untyped_storage()))
                return out

        with Spy():
            loss.backward()
        return len(made), sum(storage() is not None for storage in made)

    def without_entropy(hidden, targets):
        return layer(hidden).log_softmax(-1).gather(1, targets[:, None])

    chunks = zip(hidden.split(5), targets.split(5))
    bare = sum(logprobs.checkpoint(without_entropy, *chunk, use_reentrant=False).sum() for chunk in chunks)
    chosen, _, entropy = logprobs.chunked_head(layer, hidden, targets, 1.0)
    (made, kept), (least, _) = backward(chosen.sum()), backward(bare)
    assert entropy.requires_grad and kept == 0 and 0 < made <= least
