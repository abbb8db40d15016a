import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, Qwen3Config

from nanoground.data.images import load_image
from nanoground.model import logprobs as head
from nanoground.model.logprobs import split, stock_batch
from nanoground.model.random_models import config_and_processor
from nanoground.model.random_parts import text_shape
from nanoground.model.samples import Sample
from nanoground.model.saving import save_model
from tests.train_helpers import (
    FAMILIES,
    LFM2,
    QWEN,
    QWEN3,
    SMOL,
    TEXT,
    branching,
    encode,
    gap,
    gradient,
    logprobs,
    make_policy,
    mixed_rows,
    perturb,
    photo,
    relative_error,
    row,
)


def tiled(model):
    return ["--image_splitting"] if model in (LFM2, SMOL) else []


def both_paths(policy, samples):
    results = []
    for policy.on_tree in (True, False):
        results += [logprobs(policy, samples, backward=True), gradient(policy.model)]
    return results


@pytest.mark.parametrize("model", [*FAMILIES, QWEN3, TEXT])
@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--gradient_checkpointing", "--temperature", 0.7],
        ["--lora_rank", 4, "--lora_vision", "--gradient_checkpointing"],
    ],
    ids=["full", "checkpointed", "lora"],
)
def test_the_tree_equals_the_plain_path(tmp_path, model, flags):
    policy = make_policy(model, *tiled(model), *flags)
    perturb(policy.trainable_parameters().values())
    prompts = encode(policy, [r for r in mixed_rows(tmp_path) if model != TEXT or not r.images])
    if tiled(model):
        assert prompts[2].images[0].features > 3 * 20
    tree, tree_grads, plain, plain_grads = both_paths(policy, branching(prompts))
    print(f"log-probs {gap(tree, plain):.1e}, gradient {relative_error(tree_grads, plain_grads):.1e}")
    assert gap(tree, plain) < 1e-4
    assert relative_error(tree_grads, plain_grads) < 1e-4
    assert tree_grads.keys() == policy.trainable_parameters().keys()


@pytest.mark.parametrize("tokens", [1, 4, 9, 64])
def test_smolvlm_at_another_tile_size_scores_as_the_stock_model_does_also_once_saved(tmp_path, tokens):
    save_model(make_policy(SMOL), tmp_path / "stock")
    policy = make_policy(tmp_path / "stock", "--max_image_tokens", tokens)
    save_model(policy, tmp_path / "saved")
    (prompt,) = encode(policy, [row("0", photo(tmp_path, "a"), "Find it")])
    inputs = stock_batch(policy.family, [prompt], [[40]], "cpu")
    for name in ("stock", "saved"):
        model = AutoModelForImageTextToText.from_pretrained(tmp_path / name)
        expected = model(**inputs).logits[0, -2].log_softmax(-1)[40]
        assert gap(logprobs(policy, [Sample(prompt, [40])]), [expected]) < 1e-5
    its_own = model.config.vision_config.image_size == inputs["pixel_values"].shape[-1]
    assert its_own == (policy.family.vllm_unsupported_reason() is None) == (tokens != 9)


@pytest.mark.realdata
def test_the_tree_equals_the_plain_path_on_the_real_smolvlm(real_data):
    policy = make_policy("HuggingFaceTB/SmolVLM-256M-Instruct", "--max_image_tokens", 16)
    asked = row("0", "x.png", "Find the WBC")
    asked.messages[0]["content"][0]["image"] = str(real_data / "bccd/BCCD/JPEGImages/BloodImage_00000.jpg")
    (prompt,) = encode(policy, [asked])
    assert policy.encoder.tokenizer.decode(prompt.answer).endswith("]}]<end_of_utterance>")
    tree, tree_grads, plain, plain_grads = both_paths(
        policy, [Sample(prompt, prompt.answer), Sample(prompt, prompt.answer[:9] + [40])]
    )
    assert gap(tree, plain) < 1e-4
    assert relative_error(tree_grads, plain_grads) < 1e-4


@pytest.mark.parametrize("model", [*FAMILIES, QWEN3])
def test_log_probs_are_those_of_stock_transformers_on_each_row_alone_at_any_budget(tmp_path, model):
    policy = make_policy(model, *tiled(model))
    rows, processor = mixed_rows(tmp_path), policy.family.processor
    samples = [Sample(prompt, [40, 41, 7]) for prompt in encode(policy, rows)]
    expected = []
    for one, sample in zip(rows, samples):
        text = processor.apply_chat_template(one.prompt, add_generation_prompt=True)
        images = [[load_image(path) for path in one.images]] if one.images else None
        prompt_ids = processor(images=images, text=[text])["input_ids"][0]
        assert list(prompt_ids) == sample.prompt.ids
        inputs = processor(images=images, text=[text + processor.tokenizer.decode(sample.ids)], return_tensors="pt")
        with torch.no_grad():
            expected.append(policy.model(**inputs).logits[0, -4:-1].log_softmax(-1)[range(3), sample.ids])
    for policy.on_tree in (True, False):
        for policy.token_budget in (1, 150, 4096):
            assert gap(logprobs(policy, samples), expected) < 1e-4


@pytest.mark.parametrize("model", FAMILIES)
def test_a_sampled_image_token_is_just_a_token(tmp_path, model):
    policy = make_policy(model)
    first, second = encode(policy, mixed_rows(tmp_path)[:2])
    clean = [Sample(first, [40, 41]), Sample(second, [40, 7])]
    odd = [Sample(first, [40, policy.encoder.image_id, 41, 7]), clean[1]]
    tree, _, plain, _ = both_paths(policy, odd)
    expected = logprobs(policy, clean)
    assert gap(tree, plain) < 1e-4
    assert gap([tree[0][:1], tree[1]], [expected[0][:1], expected[1]]) < 1e-4


@pytest.mark.parametrize("model", FAMILIES)
def test_the_photo_matters(tmp_path, model):
    policy = make_policy(model)
    prompts = encode(policy, [row(name, photo(tmp_path, name), "Find it") for name in "ab"])
    a, b = logprobs(policy, [Sample(prompt, prompt.answer) for prompt in prompts])
    assert gap([a], [b]) > 1e-3


@pytest.mark.parametrize("path", ["tree", "plain"])
def test_convolutions_do_not_leak_between_rows(path):
    policy = make_policy(LFM2, "--logprob_path", path)
    first, second = encode(policy, [row("0", "a"), row("1", "b")])
    second.ids = second.ids[-1:]  # its scored tokens come within the convolution's reach of its start
    results = [logprobs(policy, [Sample(first, [40, end, end, 7]), Sample(second, [50, 51])])[1] for end in (60, 90)]
    assert gap(results, logprobs(policy, [Sample(second, [50, 51])]) * 2) < 1e-5


def test_shared_prefixes_and_photos_are_computed_once(tmp_path):
    policy = make_policy()
    image = photo(tmp_path, "a")
    prompts = encode(policy, [row("0", image, "Find red"), row("1", image, "Find blue"), row("2", "Find it in", image)])
    samples = branching(prompts)
    (batch,) = policy.micro_batches(samples)
    sequences = [sample.prompt.ids + sample.ids for sample in samples]
    assert len(batch.tree.tokens) == len({tuple(ids[:n]) for ids in sequences for n in range(1, len(ids))})
    patches = []
    policy.model.model.vision_tower.embeddings.patch_embedding.register_forward_pre_hook(
        lambda _, x: patches.append(x[0].shape[:2])
    )
    policy(batch)
    assert patches == [(64, 768)]  # the processor pads to 80


def test_micro_batches_keep_to_the_budget_and_groups_stay_whole(tmp_path):
    policy = make_policy(LFM2, "--max_tokens_per_batch", 120)
    samples = branching(encode(policy, [row(str(i), photo(tmp_path, str(i)), "Find it") for i in range(9)]))
    batches = list(policy.micro_batches(samples))
    assert sorted(i for batch in batches for i in batch.index.tolist()) == list(range(len(samples)))
    assert all(len(batch.tree.tokens) <= 120 and len(batch.samples) % 5 == 0 for batch in batches)
    assert len(batches) == 3
    assert len(split(samples, 1, on_tree=True)) == 9


def test_attention_grows_in_step_with_the_tokens():
    policy = make_policy(TEXT, "--max_tokens_per_batch", 10**6)
    (prompt,) = encode(policy, [row("0", "Find it")])
    rng = np.random.default_rng(0)

    def pairs(count):
        (batch,) = policy.micro_batches([Sample(prompt, rng.integers(10, 300, 200).tolist()) for _ in range(count)])
        return sum(mask.numel() for mask in batch.tree.buckets().masks)

    assert pairs(100) < 11 * pairs(10)


def test_long_branches_that_span_attention_blocks(tmp_path):
    policy = make_policy(QWEN)
    rng = np.random.default_rng(0)
    stem = rng.integers(10, 300, 150).tolist()
    prompts = encode(policy, mixed_rows(tmp_path)[:2])
    samples = [
        Sample(p, stem[:shared] + rng.integers(10, 300, 140).tolist()) for p in prompts for shared in (0, 70, 150)
    ]
    tree, tree_grads, plain, plain_grads = both_paths(policy, samples)
    assert gap(tree, plain) < 1e-4
    assert relative_error(tree_grads, plain_grads) < 1e-4


@pytest.mark.parametrize("window", [2, 40, 200])
def test_a_sliding_window_holds_a_tokens_nearest_ancestors(tmp_path, window):
    tokenizer = config_and_processor(TEXT)[1]
    sliding = {"use_sliding_window": True, "sliding_window": window, "max_window_layers": 1, "initializer_range": 0.1}
    AutoModelForCausalLM.from_config(Qwen3Config(**text_shape(tokenizer), **sliding)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    policy, rng = make_policy(tmp_path), np.random.default_rng(0)
    assert policy.on_tree
    stem = rng.integers(10, 300, 300).tolist()
    prompts = encode(policy, [row("0", "Find it"), row("1", "How many?")])
    samples = [Sample(p, stem[:n] + rng.integers(10, 300, 90).tolist()) for p in prompts for n in (0, 70, 290, 300)]
    tree, tree_grads, plain, plain_grads = both_paths(policy, samples)
    assert gap(tree, plain) < 1e-4 and relative_error(tree_grads, plain_grads) < 1e-4
    (batch,) = policy.micro_batches(samples[3:4])
    assert max(len(keys) for _, keys in batch.tree.attention_blocks(window)) == 128 + window - 1


def test_what_the_backward_pass_keeps_grows_in_step_with_a_rows_length():
    policy = make_policy(TEXT)
    (prompt,) = encode(policy, [row("0", "Find it")])

    def kept(length):
        (batch,) = policy.micro_batches([Sample(prompt, [40] * length)])
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            policy(batch)
        return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in saved}.values())

    assert kept(1536) - kept(1024) == pytest.approx(kept(1024) - kept(512), rel=0.01)


def test_the_head_never_holds_all_logits(monkeypatch):
    policy = make_policy(TEXT)
    vocabulary = policy.model.config.vocab_size
    (prompt,) = encode(policy, [row("0", "Find it")])
    samples = [Sample(prompt, list(range(10, 310)))]
    expected = logprobs(policy, samples, backward=True), gradient(policy.model)
    monkeypatch.setattr(head, "LOGITS_PER_CHUNK", 20 * vocabulary)
    made, saved = [], []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            if isinstance(out, torch.Tensor) and out.ndim == 2 and out.shape[1] == vocabulary and out.shape[0] != 128:
                made.append(len(out))
            return out

    with Spy(), torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        chunked = logprobs(policy, samples, backward=True)
    assert max(made) == 20
    assert not [shape for shape in saved if shape and shape[-1] == vocabulary]
    assert gap(chunked, expected[0]) < 1e-5
    assert relative_error(gradient(policy.model), expected[1]) < 1e-5


def test_a_frozen_tower_serves_policy_and_reference_in_one_pass(tmp_path):
    policy = make_policy(LFM2, "--freeze", "vision")
    reference = policy.reference()
    (batch,) = policy.micro_batches(branching(encode(policy, mixed_rows(tmp_path)[:1])))
    start = policy(batch).logp.detach()
    perturb(policy.trainable_parameters().values())
    calls = []
    policy.model.model.vision_tower.encoder.register_forward_hook(lambda *_: calls.append(1))
    (batch,) = policy.micro_batches(batch.samples)
    # Frozen weights take another matmul, which on some CPUs rounds a log-prob of -11 two ulps away.
    assert gap(reference(batch), start) < 4e-6 < 0.01 < gap(policy(batch).logp.detach(), start)
    assert len(calls) == 1
