"""Which rollout engine runs."""

from importlib import metadata
from importlib.util import find_spec

import torch

from nanoground.errors import UserError
from nanoground.flags import Args
from nanoground.model.policy import Policy
from nanoground.rollout.engine import Engine
from nanoground.rollout.transformers_engine import PagedEngine, TransformersEngine
from nanoground.rollout.vllm_engine import VllmEngine
from nanoground.rollout.vllm_server import ServerEngine

VLLM_WORKING_MEMORY = 2e9  # bytes beside its weights, at the least
ENGINES = {"vllm": VllmEngine, "vllm-server": ServerEngine, "transformers": TransformersEngine, "paged": PagedEngine}


def _vllm_unsupported_reason(policy: Policy, memory_share: float) -> str | None:
    if not find_spec("vllm"):
        return "vLLM is not installed"
    cpu_build = any(
        "cpu" in name + metadata.version(name) for name in metadata.packages_distributions().get("vllm", ())
    )
    if cpu_build != (policy.world.device.type == "cpu"):
        return "the installed vLLM is built for a " + ("CPU" if cpu_build else "GPU, and there is none")
    if not cpu_build:
        needed = policy.model.num_parameters() * policy.dtype.itemsize + VLLM_WORKING_MEMORY
        if needed > memory_share * torch.cuda.get_device_properties(policy.world.device).total_memory:
            return f"vLLM needs {needed / 1e9:.0f} GB, more than --vllm_gpu_memory_utilization {memory_share} gives it"
    return policy.family.vllm_unsupported_reason()


def _choose(policy: Policy, memory_share: float) -> tuple[str, str]:
    if reason := _vllm_unsupported_reason(policy, memory_share):
        return "transformers", reason
    if policy.source.quantized:
        return "transformers", "vLLM would hold a full-size copy of the 4-bit model"
    if not policy.family.on_tree:
        return "transformers", "vLLM has not been checked with this model family"
    return "vllm", "it is installed and runs on this device"


def start_engine(policy: Policy, args: Args) -> Engine:
    share = args.vllm_gpu_memory_utilization
    name, reason = _choose(policy, share) if args.rollout == "auto" else (args.rollout, "as asked")
    if name == "vllm" and (unsupported := _vllm_unsupported_reason(policy, share)):
        raise UserError(f"--rollout vllm: {unsupported}. Use --rollout transformers")
    if args.vllm_sleep and (name != "vllm" or policy.world.device.type != "cuda"):
        raise UserError("--vllm_sleep needs vLLM on a GPU")
    policy.world.print(f"rollouts: {name} ({reason})")
    return ENGINES[name](policy, args)
