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
from nanoground.data.rows import read_rows
from nanoground.errors import UserError, run_main
from nanoground.model.distributed import World
from nanoground.model.families.registry import SHAPES, TOO_NEW
from nanoground.model.samples import Prompt, Sample, Sampling
from nanoground.model.trainable import TrainablePolicy
from nanoground.parser import Args, check_flags
from nanoground.reading import read_json
from nanoground.rewards.weighted import Rewards
from nanoground.rollout.start import start_engine
from nanoground.training.metrics import METRICS, read_metrics
from nanoground.training.plan import make_plan
from scripts.benchmark import sides

TIMED_STEPS = 4
CHECKED_TOKENS = 32  # of each completion that the engine and the trainer are compared on
Check = dict[str, Any]


def check(name: str, value: float, limit: float) -> Check:
    """Prints whether a measured value is within its limit, and returns that as an entry of gpu_check.json."""
    ok = value <= limit
    print(f"{'ok  ' if ok else 'FAIL'} {name}: {value:.1e} (at most {limit:.0e})", flush=True)
    return {"check": name, "value": value if math.isfinite(value) else None, "limit": limit, "ok": ok}


def logprobs(policy: TrainablePolicy, samples: list[Sample], backward: bool = False) -> Tensor:
    """Returns the raw log-probs of all the samples' tokens, end to end. With `backward`, their sum's gradient stays."""
    by_sample: dict[int, Tensor] = {}
    for batch in policy.micro_batches(samples):
        with torch.set_grad_enabled(backward):
            scores = policy(batch)
        if backward:
            (scores.logp * batch.mask).sum().backward()
        for index, logp, mask in zip(batch.index.tolist(), scores.raw_logp, batch.mask):
            by_sample[index] = logp[mask].cpu()
    return torch.cat([by_sample[index] for index in sorted(by_sample)])


def logprobs_and_gradient(policy: TrainablePolicy, samples: list[Sample], on_tree: bool) -> tuple[Tensor, list[Tensor]]:
    """Runs the samples forward and backward, on the token tree or on the plain path."""
    policy.on_tree = on_tree
    logp = logprobs(policy, samples, backward=True)
    parameters = policy.trainable_parameters().values()
    gradient = [parameter.grad.cpu() for parameter in parameters if parameter.grad is not None]
    policy.zero_grad()
    return logp, gradient


def tree_against_plain(policy: TrainablePolicy, samples: list[Sample], exact: bool) -> list[Check]:
    """Checks that the token tree gives the plain path's log-probs and gradient. `exact` takes the limits for fp32."""
    plain_logp, plain_gradient = logprobs_and_gradient(policy, samples, on_tree=False)
    tree_logp, tree_gradient = logprobs_and_gradient(policy, samples, on_tree=True)
    gap = (tree_logp - plain_logp).abs().mean()
    differences = [tree - plain for tree, plain in zip(tree_gradient, plain_gradient, strict=True)]
    error = torch.nn.utils.get_total_norm(differences) / torch.nn.utils.get_total_norm(plain_gradient)
    return [
        check("tree against plain, mean log-prob gap", gap.item(), 1e-4 if exact else 0.05),
        check("tree against plain, relative gradient error", error.item(), 1e-3 if exact else 0.2),
    ]


def engine_gap(policy: TrainablePolicy, samples: list[Sample]) -> float:
    """Returns the mean distance between the log-probs that the engine gave its samples and the policy's."""
    engine_logp = torch.tensor([value for sample in samples for value in sample.logprobs])
    return (logprobs(policy, samples) - engine_logp).abs().mean().item()


def perturb(policy: TrainablePolicy, weights: list[Tensor], samples: list[Sample], least_gap: float) -> float:
    """Adds ever more noise to the weights, until the samples' old log-probs are `least_gap` off. Returns that gap."""
    for doublings in range(10):
        for weight in weights:
            weight.data.add_(torch.randn_like(weight), alpha=1e-3 * 2**doublings)
        gap = engine_gap(policy, samples)
        if gap > least_gap:
            break
    return gap


def agreements(args: Args) -> list[Check]:
    """Checks the tree against the plain path, and the engine against the trainer, also after a weight update."""
    check_flags(args)
    rows = read_rows(args.data, check_images=not args.skip_image_check)
    Rewards(args).check(rows)
    policy = TrainablePolicy(args, World(args.fsdp_offload), rows, args.temperature)
    encoded = policy.encoder.encode_all(rows[:4])
    prompts = [prompt for prompt in encoded if isinstance(prompt, Prompt)]
    if not prompts:
        raise UserError(encoded[0])
    on_gpu = policy.world.device.type == "cuda"
    if on_gpu and find_spec("vllm") and args.rollout in ("auto", "vllm") and not policy.source.quantized:
        args = args.replace(rollout="vllm", vllm_sleep=True)
    max_length = args.max_completion_length or grpo.MIN_COMPLETION_LENGTH
    engine = start_engine(policy, args, max_length)
    exact = policy.dtype == torch.float32
    limit = 1e-3 if exact else args.max_logprob_gap
    sampling = Sampling(min(CHECKED_TOKENS, max_length), n=2, temperature=1.0)

    samples = engine.generate(prompts, sampling)
    checks = [check("engine against trainer at the start", engine_gap(policy, samples), limit)]
    engine.sleep()
    if policy.family.on_tree:
        checks += tree_against_plain(policy, samples[:4], exact)

    # The vision tower's weights change first, alone: an engine that kept the photos' old features would fail there.
    has_images = any(prompt.images for prompt in prompts)
    for part in ("vision", "language") if has_images else ("language",):
        trained = policy.trainable_parameters().items()
        weights: list[Tensor] = [weight for name, weight in trained if policy.family.part_of(name) == part]
        if not weights:
            continue
        stale_gap = perturb(policy, weights, samples, 2 * limit)
        engine.load_weights(policy)
        samples = engine.generate(prompts, sampling)
        engine.sleep()
        sleep = "sleep, wake and " if args.vllm_sleep else ""
        name = f"engine against trainer after {sleep}an update of the {part} weights (stale: {stale_gap:.1e})"
        checks.append(check(name, engine_gap(policy, samples), min(limit, stale_gap / 2)))
    if not args.vllm_sleep:
        print("skip sleep and wake: they need vLLM on a GPU")
    return checks


def final_weights(run: Path) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in load_file(run / "final/model.safetensors").values()])


def resume(flags: list[str], folder: Path) -> Check:
    """Checks that two steps and two resumed ones end where four do, but for the rounding of a GPU's unordered sums."""
    flags = [*flags, "--resume", "--lr_scheduler_type=constant", "--warmup_ratio=0", "--learning_rate=1e-4"]
    for name, steps in (("whole", 4), ("parts", 2), ("parts", 4), ("start", 0)):
        grpo.main([*flags, f"--output_dir={folder / name}", f"--max_steps={steps}"])
    whole = final_weights(folder / "whole")
    error = (final_weights(folder / "parts") - whole).norm() / (whole - final_weights(folder / "start")).norm()
    return check("a resumed run against an unbroken one, over the way moved", error.item(), 0.05)


def tiny_models(data: str, folder: Path, vllm: bool) -> None:
    """Runs the checks on tiny random models, and writes result.json.

    With vLLM it checks one family, in the device's own precision. Without, every family in fp32, and then resume.
    """
    flags = [f"--data={data}", "--prompts_per_step=2", "--max_completion_length=16", "--max_prompt_length=512"]
    flags += ["--no-mask_truncated_completions", f"--reward={sides.__file__}::checksum", "--dataloader_num_workers=0"]
    flags += ["--rollout=vllm"] if vllm else ["--rollout=transformers", "--precision=fp32"]
    torch.backends.cudnn.allow_tf32 = False  # or a convolution's fp32 is not fp32
    names = [name for name in SHAPES if name.endswith("-tiny") and "vl" in name and not name.startswith(TOO_NEW)]
    models = [f"random:{name}" for name in (names[:1] if vllm else names)]
    checks = []
    for model in models:
        args = grpo.build_parser().parse_args([*flags, f"--model={model}", f"--output_dir={folder}/none"])
        checks += [result | {"model": model} for result in agreements(args)]
    if not vllm:
        checks.append(resume([*flags, f"--model={models[0]}"], folder))
    (folder / "result.json").write_text(json.dumps({"checks": checks}))


def speed(words: list[str]) -> None:
    """Times a few steps of grpo.py with these flags, and prints how long the whole run would take."""
    args = grpo.build_parser().parse_args(words)
    unused = {name for name in vars(args) if name.startswith(("eval_", "metric_", "wandb_"))}
    defaults = args.parser.defaults()
    grpo.run(args.replace(**{name: defaults[name] for name in unused}, max_steps=1 + TIMED_STEPS, save_steps=0))

    folder = Path(args.output_dir)
    lines = list(read_metrics(folder / METRICS))
    seconds = statistics.median(line["time/step"] for line in lines[1:])
    record = read_json(folder / "run.json")
    processes = int(os.environ.get("PROCESSES", "1"))
    whole_run = args.replace(prompts_per_step=record["flags"]["prompts_per_step"] * processes)
    bounds = (grpo.MAX_PROMPTS_PER_STEP, grpo.MIN_EPOCHS, grpo.MAX_EVAL_STEPS)
    steps = make_plan(whole_run, record["rows"], "prompts_per_step", *bounds).total_steps
    print(f"{seconds:.2f} s a step, {lines[-1]['memory/peak_gb']:.1f} GB at the peak")
    print(f"{steps:,} steps on {processes} process(es): {steps * seconds / 3600:.1f} hours, before their communication")


def main(part: str, *words: str) -> None:
    if part == "tiny":
        tiny_models(words[0], Path(words[1]), vllm=words[2] == "vllm")
    elif part == "speed":
        speed(list(words))
    else:
        checks = agreements(grpo.build_parser().parse_args(words))
        if not all(result["ok"] for result in checks):
            raise UserError("a check failed; do not start the long run")


if __name__ == "__main__":
    run_main(lambda: main(*sys.argv[1:]))
