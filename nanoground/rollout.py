"""What a rollout engine is, and which one runs."""

import math
from importlib import metadata
from importlib.util import find_spec

import torch

from nanoground.errors import UserError
from nanoground.policy import Policy
from nanoground.samples import Prompt, Sample, Sampling
from nanoground.tree import common_prefix

VLLM_WORKING_MEMORY = 2e9  # bytes beside its weights, at the least


class Engine:
    """Samples from the policy. It starts with the policy's weights, and `update` must follow every change of them."""

    def __init__(self, policy: Policy):
        self.policy = policy

    def generate(self, prompts: list[Prompt], sampling: Sampling) -> list[Sample]:
        """`sampling.n` completions of each prompt, prompt after prompt."""
        raise NotImplementedError

    def update(self) -> None:
        """Take the policy's current weights. Every process must make this call."""

    def rest(self) -> None:
        """No sampling comes before the next `update`, so memory may be given back."""

    def sample(self, prompt: Prompt, ids: list[int], logprobs: list[float] | None) -> Sample:
        """`logprobs` is None where the engine cannot give raw ones; they then count as not measured."""
        if logprobs is None:
            logprobs = [math.nan] * len(ids)
        elif math.isnan(sum(logprobs)):
            raise UserError(f"{prompt.row.where}: the model's output is not a number; try a wider --precision")
        return Sample(prompt, ids, logprobs, truncated=ids[-1] not in self.policy.encoder.stop_ids)


def check_prompt(prompt: Prompt, engine_ids: list[int]) -> None:
    """An engine expands image tokens by itself. If it does so differently, its samples answer another prompt."""
    if engine_ids != prompt.ids:
        raise UserError(
            f"{prompt.row.where}: vLLM built a prompt of {len(engine_ids)} tokens and the trainer one of "
            f"{len(prompt.ids)}, which differ from token {common_prefix(engine_ids, prompt.ids)} on. Give a server "
            "a model with the trainer's image settings, or use --rollout transformers"
        )


def check_gap(gap: float, limit: float) -> None:
    if gap > limit:
        raise UserError(
            f"the rollout engine's log-probs are {gap:.3f} from the trainer's, over --max_logprob_gap {limit}: "
            "it runs other weights, or sees other pixels. --rollout transformers avoids it"
        )


def _vllm_obstacle(policy: Policy) -> str | None:
    if not find_spec("vllm"):
        return "vLLM is not installed"
    cpu_build = any(
        "cpu" in name + metadata.version(name) for name in metadata.packages_distributions().get("vllm", ())
    )
    if cpu_build != (policy.world.device.type == "cpu"):
        return "the installed vLLM is built for a " + ("CPU" if cpu_build else "GPU, and there is none")
    if not cpu_build:
        share = policy.args.vllm_gpu_memory_utilization
        needed = policy.model.num_parameters() * policy.dtype.itemsize + VLLM_WORKING_MEMORY
        if needed > share * torch.cuda.get_device_properties(policy.world.device).total_memory:
            return f"vLLM needs {needed / 1e9:.0f} GB, more than --vllm_gpu_memory_utilization {share} gives it"
    return policy.family.vllm_obstacle()


def _choose(policy: Policy) -> tuple[str, str]:
    if obstacle := _vllm_obstacle(policy):
        return "transformers", obstacle
    if policy.source.quantized:
        return "transformers", "vLLM would hold a full-size copy of the 4-bit model"
    if not policy.family.on_tree:
        return "transformers", "vLLM has not been checked with this model family"
    return "vllm", "it is installed and runs on this device"


def start_engine(policy: Policy) -> Engine:
    args = policy.args
    name, reason = _choose(policy) if args.rollout == "auto" else (args.rollout, "as asked")
    if name == "vllm" and (obstacle := _vllm_obstacle(policy)):
        raise UserError(f"--rollout vllm: {obstacle}. Use --rollout transformers")
    if args.vllm_sleep and (name != "vllm" or policy.world.device.type != "cuda"):
        raise UserError("--vllm_sleep needs vLLM on a GPU")
    policy.world.say(f"rollouts: {name} ({reason})")
    if name == "vllm":
        from nanoground.vllm_engine import VllmEngine

        return VllmEngine(policy)
    if name == "vllm-server":
        from nanoground.vllm_server import ServerEngine

        return ServerEngine(policy)
    from nanoground.sampler import PagedEngine, TransformersEngine

    return (PagedEngine if name == "paged" else TransformersEngine)(policy)
