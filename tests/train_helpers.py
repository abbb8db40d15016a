"""What the tests of the trainers share: small photos, rows, policies and runs."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import grpo
from nanoground.data.rows import Row, write_rows
from nanoground.model.distributed import World
from nanoground.model.samples import Prompt, Sample
from nanoground.model.trainable import TrainablePolicy
from nanoground.rollout.start import start_engine

ROOT = Path(__file__).parent.parent
LFM2, SMOL, QWEN, TEXT = "random:lfm2-vl-tiny", "random:smolvlm-tiny", "random:qwen2.5-vl-tiny", "random:llama-tiny"
FAMILIES = [LFM2, SMOL, QWEN]
QWEN3 = "random:qwen3-vl-tiny"  # it inherits much from QWEN, and runs only in the tests of what it does not
LFM3 = "random:lfm3-vl-tiny"  # only for tests that are marked `newest`
LFM3_WHERE_KNOWN = pytest.param(LFM3, marks=pytest.mark.newest)
BOX = '[{"label": "red circle", "bbox": [0.1, 0.2, 0.5, 0.75]}]'
# A reward with a spread even for a random model's gibberish.
NOISY = f"{Path(__file__).with_name('toy_rewards.py')}::checksum"
CONSTANT = f"{Path(__file__).with_name('toy_rewards.py')}::constant"


def photo(folder, name, size=(128, 128)):
    pixels = np.random.default_rng(list(name.encode())).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize(size, Image.BILINEAR).save(folder / f"{name}.png")
    return str(folder / f"{name}.png")


def turn(role, *parts):
    content = [{"type": "image", "image": p} if p.endswith(".png") else {"type": "text", "text": p} for p in parts]
    return {"role": role, "content": content}


def row(name, *parts, answer=BOX):
    return Row(name, [turn("user", *parts), turn("assistant", answer)], where=f"row {name}")


def mixed_rows(folder):
    """One small image, two images, an image large enough for tiles, no image, and a second question on the first."""
    small, wide, large = photo(folder, "small"), photo(folder, "wide", (190, 100)), photo(folder, "large", (400, 300))
    second = '[{"label": "red circle", "bbox": [0.1, 0.2, 0.5, 0.75], "image_id": 1}]'
    return [
        row("small", small, "Find red circle"),
        row("two", "Is the", wide, "in", small, "?", answer=second),
        row("large", large, "Find the blue square in the picture"),
        row("none", "How many shapes?", answer="[]"),
        row("again", small, "Find green triangle", answer="[]"),
    ]


def rows_file(folder, rows=None):
    write_rows(folder / "rows.jsonl", rows or mixed_rows(folder))
    return str(folder / "rows.jsonl")


def parse(model, *flags):
    argv = ["--model", str(model), "--data", "-", "--output_dir", "-", "--rollout", "transformers", *map(str, flags)]
    parser = grpo.build_parser()
    parser.set_defaults(reward=None)
    return parser.parse_args(argv)


def make_policy(model=LFM2, *flags, rows=None):
    args, rows = parse(model, *flags), rows or [row("0", "Find it")]
    return TrainablePolicy(args, World(), rows, args.temperature, args.beta > 0)


def make_engine(policy, *flags):
    args = parse(policy.args.model, *flags)
    return start_engine(policy, args, args.max_completion_length or 256)


def encode(policy, rows):
    prompts = policy.encoder.encode_all(rows)
    assert all(isinstance(prompt, Prompt) for prompt in prompts), prompts
    for seed, prompt in enumerate(prompts):
        prompt.seed = 100 * seed
    return prompts


def branching(prompts):
    """Completions that share all, some and none of their tokens, one of them a prefix of another."""
    tails = [[40, 41, 42, 43, 7], [40, 41, 50, 51, 52, 53, 7], [40, 41], [60], [40, 41, 42, 43, 7]]
    return [Sample(prompt, tail) for prompt in prompts for tail in tails]


def logprobs(policy, samples, backward=False, field="logp"):
    """Each sample's log-probs. With `backward`, of a loss that weighs each token differently."""
    result = [None] * len(samples)
    for batch in policy.micro_batches(samples):
        with torch.set_grad_enabled(backward):
            values = getattr(policy(batch), field)
        if backward:
            (values * batch.mask * torch.cos(batch.index[:, None] + torch.arange(values.shape[1]))).sum().backward()
        for i, own, mask in zip(batch.index.tolist(), values.detach(), batch.mask):
            result[i] = own[mask]
    return result


def gradient(model):
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return grads


def gap(a, b):
    """The largest difference. A NaN fails, where Python's `max` and either side of a comparison could pass it."""
    gaps = torch.stack([(torch.as_tensor(x) - torch.as_tensor(y)).abs().max() for x, y in zip(a, b, strict=True)])
    assert gaps.isfinite().all(), "a value is not finite"
    return gaps.max().item()


def engine_gap(policy, samples):
    return gap(logprobs(policy, samples, field="raw_logp"), [sample.logprobs for sample in samples])


def relative_error(a, b):
    assert a.keys() == b.keys()
    x, y = (torch.cat([tensors[name].flatten() for name in a]) for tensors in (a, b))
    assert y.norm() > 0 and x.isfinite().all() and y.isfinite().all()
    return ((x - y).norm() / y.norm()).item()


def perturb(parameters, by=0.02, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in parameters:
            parameter += by * torch.randn(parameter.shape, generator=generator)


def arguments(script, data, folder, *flags, model=LFM2):
    own = ["--batch_size", 3]
    if script == "grpo":
        own = ["--prompts_per_step", 3, "--reward", NOISY, "--no-mask_truncated_completions"]
    common = ["--model", model, "--data", data, "--output_dir", folder, "--rollout", "transformers"]
    common += ["--max_completion_length", 6, "--dataloader_num_workers", 0, "--learning_rate", 1e-3]
    common += ["--min_steps", 0, "--include_trained", "--no-eval_on_start"]  # short runs, scored on their own rows
    return [str(argument) for argument in (*common, *own, *flags)]


def train(script, data, folder, *flags, model=LFM2):
    """Run a trainer in this process, and return its log."""
    __import__(script).main(arguments(script, data, folder, *flags, model=model))
    return metrics(folder)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(script, argv, processes=1, **options):
    """Start a script as users do. On a CPU, `accelerate launch` starts one process whatever it is told."""
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node", str(processes), "--master_port", str(free_port())]
    command = [sys.executable, *(torchrun if processes > 1 else ()), str(ROOT / script), *map(str, argv)]
    environment = os.environ | {"ACCELERATE_USE_CPU": "1", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = str(ROOT)
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def finish(process, code=0):
    try:
        output = process.communicate(timeout=900)[0]
    finally:
        process.terminate()
    assert process.returncode == code, output[-6000:]
    return output


def metrics(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def weights(folder, pattern="*model*.safetensors"):
    tensors = {name: tensor for path in Path(folder).glob(pattern) for name, tensor in load_file(path).items()}
    assert tensors
    return tensors


def first_gradient(folder):
    """After one unclipped step, Adam's first moment is a tenth of the gradient."""
    moments = weights(Path(folder) / "checkpoint-1", "optimizer.safetensors")
    return {name.partition("/")[2]: 10 * tensor for name, tensor in moments.items() if name.startswith("exp_avg/")}


def identical(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)
