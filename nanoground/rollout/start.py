"""Which rollout engine runs."""

import gc
import os
import shutil
import sysconfig
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import torch

from nanoground.errors import UserError
from nanoground.model.policy import Policy
from nanoground.parser import Args
from nanoground.rollout.engine import Engine
from nanoground.rollout.transformers_engine import TransformersEngine
from nanoground.rollout.vllm_engine import VllmEngine, architectures, cache_bytes
from nanoground.rollout.vllm_server import ServerEngine


def _gpu_unfit_for_vllm(policy: Policy, memory_share: float) -> str | None:
    if "+" not in metadata.version("vllm") and not str(torch.version.cuda).startswith("13"):
        return f"PyPI's vLLM is built for CUDA 13, and this torch for {torch.version.cuda}"
    has_compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    if not (has_compiler and Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").is_file()):
        return "vLLM's Triton needs a C compiler and Python.h, as in Debian's gcc and python3-dev"
    if cache_bytes(policy, memory_share) <= 0:
        return f"--vllm_gpu_memory_utilization {memory_share} leaves vLLM no room beside its weights"
    return None


def _vllm_unsupported_reason(policy: Policy, memory_share: float) -> str | None:
    if not find_spec("vllm"):
        return "vLLM is not installed"
    builds = metadata.packages_distributions().get("vllm", ())
    cpu_build = any("cpu" in name + metadata.version(name) for name in builds)
    if cpu_build != (policy.world.device.type == "cpu"):
        return "the installed vLLM is built for a " + ("CPU" if cpu_build else "GPU, and there is none")
    unfit = None if cpu_build else _gpu_unfit_for_vllm(policy, memory_share)
    return unfit or policy.family.vllm_unsupported_reason()


def _choose(policy: Policy, memory_share: float) -> tuple[str, str]:
    if reason := _vllm_unsupported_reason(policy, memory_share):
        return "transformers", reason
    if policy.source.quantized:
        return "transformers", "vLLM would hold a full-size copy of the 4-bit model"
    if not policy.family.on_tree:
        return "transformers", "vLLM has not been checked with this model family"
    if (architecture := type(policy.model).__name__) not in architectures(policy.world.device.type == "cpu"):
        return "transformers", f"the installed vLLM has no {architecture}"
    return "vllm", "it is installed and runs on this device"


def start_engine(policy: Policy, args: Args, max_completion_length: int) -> Engine:
    share, auto = args.vllm_gpu_memory_utilization, args.rollout == "auto"
    if args.rollout == "vllm" and (unsupported := _vllm_unsupported_reason(policy, share)):
        raise UserError(f"--rollout vllm: {unsupported}. Use --rollout transformers")
    name, reason = "vllm" if auto else args.rollout, "as asked"
    try:
        name, reason = _choose(policy, share) if auto else (name, reason)  # it imports vLLM, which may fail
        if args.vllm_sleep and (name != "vllm" or policy.world.device.type != "cuda"):
            raise UserError("--vllm_sleep needs vLLM on a GPU" + f" ({reason})" * (auto and name != "vllm"))
        policy.world.print(f"rollouts: {name} ({reason})")
        if name == "vllm":
            return VllmEngine(policy, args, max_completion_length)
        return ServerEngine(policy, args) if name == "vllm-server" else TransformersEngine(policy, args)
    except Exception as error:
        # Of several processes, the others may be waiting inside vLLM for this one.
        if not auto or name != "vllm" or args.vllm_sleep or policy.world.size > 1:
            raise
        print(f"rollouts: transformers (vLLM cannot start: {type(error).__name__}: {str(error).strip():.300})")
    gc.collect()  # whatever vLLM had put on the device
    return TransformersEngine(policy, args)
