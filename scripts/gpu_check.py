"""The parts of scripts/gpu_check.sh, each of which runs in a process of its own."""

import json
import math
import os
import statistics
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

import grpo
from nanoground.errors import UserError, run_main
from nanoground.model.families.registry import SHAPES, TOO_NEW
from nanoground.model.samples import Prompt, Sample, Sampling
from nanoground.model.trainable import TrainablePolicy
from nanoground.parser import Args
from nanoground.rollout.start import start_engine
from nanoground.training.metrics import METRICS, read_metrics
from nanoground.training.run import Run
from scripts.benchmark import sides

TIMED_STEPS = 4
Check = dict[str, Any]


def check(name: str, value: float, limit: float) -> Check:
    print(f"{'ok  ' if value <= limit else 'FAIL'} {name}: {value:.1e} (at most {limit:.0e})", flush=True)
    return {"check": name, "value": value if math.isfinite(value) else None, "limit": limit, "ok": value <= limit}


def logprobs(policy: TrainablePolicy, samples: list[Sample], backward: bool = False) -> Tensor:
    """All the samples' raw log-probs, end to end."""
    found: dict[int, Tensor] = {}
    for batch in policy.micro_batches(samples):
        with torch.set_grad_enabled(backward):
            scores = policy(batch)
        if backward:
            (scores.logp * batch.mask).sum().backward()
        found |= {i: row[mask].cpu() for i, row, mask in zip(batch.index.tolist(), scores.raw_logp, batch.mask)}
    return torch.cat([found[i] for i in sorted(found)])


def tree_against_plain(policy: TrainablePolicy, samples: list[Sample], exact: bool) -> list[Check]:
    results = []
    for policy.on_tree in (False, True):
        values = logprobs(policy, samples, backward=True)
        results.append((values, [p.grad.cpu() for p in policy.trainable_parameters().values() if p.grad is not None]))
        policy.zero_grad()
    (plain, plain_grads), (tree, tree_grads) = results
    norm = torch.nn.utils.get_total_norm
    error = norm(a - b for a, b in zip(tree_grads, plain_grads, strict=True)) / norm(plain_grads)
    return [
        check("tree against plain, mean log-prob gap", (tree - plain).abs().mean().item(), 1e-4 if exact else 0.05),
        check("tree against plain, relative gradient error", error.item(), 1e-3 if exact else 0.2),
    ]


def agreements(args: Args) -> list[Check]:
    run = Run("grpo", grpo.__file__, args, grpo.DEFAULT_REWARDS)  # checks the flags and the data, and writes nothing
    rows, policy = run.rows, TrainablePolicy(args, run.world, run.rows, args.temperature)
    prompts = [prompt for prompt in policy.encoder.encode_all(rows[:4]) if isinstance(prompt, Prompt)]
    if not prompts:
        raise UserError(policy.encoder.encode_all(rows[:1])[0])
    on_gpu = policy.world.device.type == "cuda"
    if on_gpu and find_spec("vllm") and args.rollout in ("auto", "vllm") and not policy.source.quantized:
        args.rollout, args.vllm_sleep = "vllm", True
    engine, exact = start_engine(policy, args, args.max_completion_length), policy.dtype == torch.float32
    limit = 1e-3 if exact else args.max_logprob_gap
    sampling = Sampling(min(32, args.max_completion_length), n=2, temperature=1.0)

    def gap(samples: list[Sample]) -> float:
        theirs = torch.tensor([value for sample in samples for value in sample.logprobs])
        return (logprobs(policy, samples) - theirs).abs().mean().item()

    samples = engine.generate(prompts, sampling)
    checks = [check("engine against trainer at the start", gap(samples), limit)]
    engine.sleep()
    if policy.family.on_tree:
        checks += tree_against_plain(policy, samples[:4], exact)

    # Shake the weights until stale ones could not pass: first the vision tower's alone, for the same photos.
    for part in ("vision", "language"):
        weights = [p for name, p in policy.trainable_parameters().items() if policy.family.part_of(name) == part]
        if not weights or (part == "vision" and not any(prompt.images for prompt in prompts)):
            continue
        for size in (1e-3 * 2**n for n in range(10)):
            for weight in weights:
                weight.data.add_(torch.randn_like(weight), alpha=size)
            if (stale := gap(samples)) > 2 * limit:
                break
        engine.load_weights(policy)
        samples = engine.generate(prompts, sampling)
        engine.sleep()
        after = "sleep, wake and " * args.vllm_sleep + f"an update of the {part} weights"
        name = f"engine against trainer after {after} (stale: {stale:.1e})"
        checks.append(check(name, gap(samples), min(limit, stale / 2)))
    if not args.vllm_sleep:
        print("skip sleep and wake: they need vLLM on a GPU")
    return checks


def resume(flags: list[str], folder: Path) -> Check:
    """Four steps against two and two. A GPU's sums are not in a fixed order, so the two may differ by rounding."""
    flags = [*flags, "--resume", "--lr_scheduler_type=constant", "--warmup_ratio=0", "--learning_rate=1e-4"]
    for name, steps in (("whole", 4), ("parts", 2), ("parts", 4), ("start", 0)):
        grpo.main([*flags, f"--output_dir={folder / name}", f"--max_steps={steps}"])
    whole, parts, start = (
        torch.cat([tensor.flatten() for tensor in load_file(folder / name / "final/model.safetensors").values()])
        for name in ("whole", "parts", "start")
    )
    error = (parts - whole).norm() / (whole - start).norm()
    return check("a resumed run against an unbroken one, over the way moved", error.item(), 0.05)


def tiny_models(data: str, folder: Path, vllm: bool) -> None:
    """With vLLM one family, in the device's own precision. Without, every family in fp32, and then resume."""
    flags = [f"--data={data}", "--prompts_per_step=2", "--max_completion_length=16", "--max_prompt_length=512"]
    flags += ["--no-mask_truncated_completions", f"--reward={sides.__file__}::checksum", "--dataloader_num_workers=0"]
    flags += ["--rollout=vllm"] if vllm else ["--rollout=transformers", "--precision=fp32"]
    torch.backends.cudnn.allow_tf32 = False  # or a convolution's fp32 is not fp32
    names = [name for name in SHAPES if name.endswith("-tiny") and "vl" in name and not name.startswith(TOO_NEW)]
    models = [f"random:{name}" for name in names[: 1 if vllm else None]]
    checks = []
    for model in models:
        args = grpo.build_parser().parse_args([*flags, f"--model={model}", f"--output_dir={folder}/none"])
        checks += [one | {"model": model} for one in agreements(args)]
    if not vllm:
        checks.append(resume([*flags, f"--model={models[0]}"], folder))
    (folder / "result.json").write_text(json.dumps({"checks": checks}))


def speed(args: Args) -> None:
    asked, args.max_steps = args.max_steps, 1 + TIMED_STEPS
    args.save_steps, default = 0, args.parser.get_default
    for name in vars(args):
        if name.startswith(("eval_", "metric_", "wandb_")):
            setattr(args, name, default(name))
    grpo.train(args)
    folder, processes = Path(args.output_dir), int(os.environ.get("PROCESSES", "1"))
    lines = list(read_metrics(folder / METRICS))
    seconds = statistics.median(line["time/step"] for line in lines[1:])
    rows = json.loads((folder / "run.json").read_text())["rows"]
    steps = asked or math.ceil(args.epochs * math.ceil(rows / (args.prompts_per_step * processes)))
    print(f"{seconds:.2f} s a step, {lines[-1]['memory/peak_gb']:.1f} GB at the peak")
    print(f"{steps:,} steps on {processes} process(es): {steps * seconds / 3600:.1f} hours, before their communication")


def main(part: str, *words: str) -> None:
    if part == "tiny":
        tiny_models(words[0], Path(words[1]), vllm=words[2] == "vllm")
    elif part == "speed":
        speed(grpo.build_parser().parse_args(words))
    elif not all(one["ok"] for one in agreements(grpo.build_parser().parse_args(words))):
        raise UserError("a check failed; do not start the long run")


if __name__ == "__main__":
    run_main(lambda: main(*sys.argv[1:]))
