"""The loss and its gradient against TRL's GRPOTrainer, on TRL's own rollouts."""

import math

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import grpo
from nanoground.data.images import load_image
from nanoground.model.distributed import World
from nanoground.model.samples import Sample
from nanoground.model.saving import save_model
from nanoground.model.trainable import TrainablePolicy
from nanoground.rollout.transformers_engine import TransformersEngine
from nanoground.training.metrics import Meter
from tests.toy_rewards import checksum
from tests.train_helpers import (
    LFM2,
    encode,
    first_gradient,
    gradient,
    make_policy,
    parse,
    perturb,
    photo,
    relative_error,
    row,
    rows_file,
    train,
)

G, LENGTH = 4, 10


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """A starting model, a reference that differs from it, and three rows."""
    folder = tmp_path_factory.mktemp("oracle")
    # A little training, so that completions end at different lengths.
    train(
        "sft",
        rows_file(folder, [row(str(n), photo(folder, "a"), "Find it", answer="7" * n) for n in range(1, 15)]),
        folder / "sft",
        "--max_steps",
        25,
    )
    policy = make_policy(folder / "sft/final")
    save_model(policy, folder / "policy")
    perturb(policy.parameters())
    save_model(policy, folder / "reference")
    questions = ["Find red circle", "Find the blue square in the picture", "Find it"]
    return folder, [row(str(i), photo(folder, str(i)), question) for i, question in enumerate(questions)]


def oracle(start, tmp_path, **settings):
    """TRL's trainer, and a batch that it sampled and scored, with engine log-probs that need correcting."""
    folder, rows = start
    config = GRPOConfig(
        output_dir=str(tmp_path / "trl"),
        use_cpu=True,
        bf16=False,
        report_to="none",
        gradient_checkpointing=False,
        per_device_train_batch_size=len(rows) * G,
        num_generations=G,
        max_completion_length=LENGTH,
        beta=0.3,
        mask_truncated_completions=True,
        use_bias_correction_kl=False,
        vllm_importance_sampling_mode="token_truncate",
        **settings,
    )
    records = [
        {"prompt": [{"role": "user", "content": r.prompt[0]["content"][1]["text"]}], "image": load_image(r.images[0])}
        for r in rows
    ]

    def reward(completion_ids, **_):
        return checksum([str(list(ids)) for ids in completion_ids])

    trainer = GRPOTrainer(str(folder / "policy"), reward, config, Dataset.from_list(records))
    trainer.ref_model.load_state_dict(make_policy(folder / "reference").model.state_dict())
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    generate, sampled = trainer._generate, []
    trainer._generate = lambda *args: sampled.append(generate(*args)) or sampled[0]
    torch.manual_seed(1)
    batch = trainer._generate_and_score_completions([dict(record) for record in records for _ in range(G)])
    completions = [list(ids) for ids in sampled[0][1]]
    assert len({len(ids) for ids in completions}) > 2 and 0 < sum(ids[-1] != 7 for ids in completions) < 9
    trainer.use_vllm = True
    return trainer, batch, completions, reward(completions)


def trl_logp(trainer, batch):
    ids, mask = (torch.cat([batch[f"prompt_{key}"], batch[f"completion_{key}"]], 1) for key in ("ids", "mask"))
    pixels = {
        key: batch[key] for key in ("pixel_values", "pixel_attention_mask", "spatial_shapes", "num_tiles", "num_images")
    }
    with torch.no_grad():
        return trainer._get_per_token_logps_and_entropies(trainer.model, ids, mask, LENGTH, **pixels)[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "dapo"},
        {"loss_type": "grpo", "scale_rewards": "batch", "temperature": 1.2},
        {"loss_type": "dr_grpo", "scale_rewards": "none", "epsilon_high": 0.28},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.03, "epsilon_high": 0.05},
        {"loss_type": "dapo", "importance_sampling_level": "sequence", "epsilon": 0.03},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_loss_and_gradient_equal_trls_where_all_policies_differ(start, tmp_path, settings):
    trainer, batch, completions, rewards = oracle(start, tmp_path, **settings)
    old = trl_logp(trainer, batch) + 0.3 * torch.randn(len(completions), LENGTH)
    engine = old + torch.randn_like(old)
    expected = trainer._compute_loss(
        trainer.model, batch | {"old_per_token_logps": old, "sampling_per_token_logps": engine}
    )
    expected.backward()

    flags = [text for name, value in settings.items() for text in (f"--{name}", value)]
    policy = make_policy(start[0] / "policy", "--beta", 0.3, *flags)
    args, reference = parse(LFM2, "--beta", 0.3, *flags), make_policy(start[0] / "reference", *flags)
    prompts = encode(policy, start[1])
    samples = [
        Sample(prompts[i // G], ids, truncated=ids[-1] != 7, reward=rewards[i]) for i, ids in enumerate(completions)
    ]
    args = args.replace(num_generations=G)
    grpo.set_advantages(samples, policy.world, Meter(), args)
    grpo.set_weights(samples, LENGTH, policy.world, Meter(), args)
    (ours,) = policy.micro_batches(samples)
    i, correction = ours.index, grpo.rollout_correction(old, engine, 3.0)
    loss, _, clipped = grpo.grpo_loss(
        policy(ours).logp,
        old[i],
        reference(ours).logp.detach(),
        correction[i],
        ours.advantages,
        ours.weights,
        args,
    )
    loss.backward()

    error = relative_error(gradient(policy.model), gradient(trainer.model))
    print(f"loss {abs(loss.item() - expected.item()):.1e}, gradient {error:.1e}")
    assert clipped.any() and (correction == 3).any()
    assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
    assert error < 1e-4


def test_a_whole_step_of_the_script_has_trls_gradient(start, tmp_path, monkeypatch):
    trainer, batch, completions, rewards = oracle(start, tmp_path)
    engine = trl_logp(trainer, batch) + torch.randn(len(completions), LENGTH)
    expected = trainer._compute_loss(trainer.model, batch | {"sampling_per_token_logps": engine})
    expected.backward()

    def replay(self, prompts, sampling):
        order[:] = [int(prompt.row.id) * G + i for prompt in prompts for i in range(G)]
        return [
            self.sample(prompts[n // G], completions[i], engine[i, : len(completions[i])].tolist())
            for n, i in enumerate(order)
        ]

    order, reference = [], make_policy(start[0] / "reference")
    monkeypatch.setattr(TransformersEngine, "generate", replay)
    monkeypatch.setattr(grpo.Rewards, "__call__", lambda *_: ([rewards[i] for i in order], {}))
    monkeypatch.setattr(TrainablePolicy, "reference", lambda _: lambda batch: reference(batch).logp.detach())
    flags = [
        "--beta",
        0.3,
        "--max_steps",
        1,
        "--max_grad_norm",
        0,
        "--mask_truncated_completions",
        "--max_logprob_gap",
        99,
        "--max_tokens_per_batch",
        1,
    ]
    (line,) = train("grpo", rows_file(tmp_path, start[1]), tmp_path / "run", *flags, model=start[0] / "policy")
    assert line["loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert relative_error(first_gradient(tmp_path / "run"), gradient(trainer.model)) < 1e-4


def test_advantages():
    rewards = [0.1, 0.1, 0.1, 0, 1, math.nan, *[math.nan] * 3, 0.5, math.nan, math.nan]
    samples, one = [Sample(None, [7], reward=reward) for reward in rewards], 0.5 / (math.sqrt(0.5) + 1e-4)
    grpo.set_advantages(samples, World(), Meter(), parse(LFM2, "--num_generations", 3))
    assert [sample.advantage for sample in samples] == [0, 0, 0, pytest.approx(-one), pytest.approx(one), *[0] * 7]


def test_the_kl_cannot_overflow():
    logp = torch.tensor([-500.0, -1.0], requires_grad=True)
    kl = grpo.kl_penalty(logp, torch.tensor([0.0, -1.0]))
    kl.sum().backward()
    assert kl.tolist() == pytest.approx([math.exp(20) - 21, 0]) and logp.grad.isfinite().all()


def test_sft_loss_and_gradient_equal_stock_transformers(tmp_path):
    from nanoground.model.logprobs import stock_batch

    rows = [row("0", photo(tmp_path, "a"), "Find it"), row("1", "Find none", answer="[]")]
    (line,) = train(
        "sft",
        rows_file(tmp_path, rows),
        tmp_path / "run",
        "--max_steps",
        1,
        "--max_grad_norm",
        0,
        "--max_tokens_per_batch",
        1,
    )
    policy = make_policy(LFM2)
    prompts = encode(policy, rows)
    inputs = stock_batch(policy.family, prompts, [prompt.answer for prompt in prompts], "cpu")
    labels = torch.full_like(inputs["input_ids"], -100)
    for own, prompt in zip(labels, prompts):
        own[len(prompt.ids) : len(prompt.ids) + len(prompt.answer)] = torch.tensor(prompt.answer)
    loss = policy.model(**inputs, labels=labels).loss
    loss.backward()
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert relative_error(first_gradient(tmp_path / "run"), gradient(policy.model)) < 1e-4
