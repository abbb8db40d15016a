"""Chooses the rollout engine that can run here, and starts it."""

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
    """Returns why vLLM cannot run on this machine's GPU, or None if it can."""
    if "+" not in metadata.version("vllm") and not str(torch.version.cuda).startswith("13"):
        return f"PyPI's vLLM is built for CUDA 13, and this torch for {torch.version.cuda}"
    has_compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    has_headers = Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").is_file()
    if not (has_compiler and has_headers):
        return "vLLM's Triton needs a C compiler and Python.h, as in Debian's gcc and python3-dev"
    if cache_bytes(policy, memory_share) <= 0:
        return f"--vllm_gpu_memory_utilization {memory_share} leaves vLLM no room beside its weights"
    return None


def _vllm_unsupported_reason(policy: Policy, memory_share: float) -> str | None:
    """Returns why the installed vLLM cannot run this policy on its device, or None if it can."""
    if not find_spec("vllm"):
        return "vLLM is not installed"
    builds = metadata.packages_distributions().get("vllm", ())
    cpu_build = any("cpu" in name + metadata.version(name) for name in builds)
    if cpu_build != (policy.world.device.type == "cpu"):
        return "the installed vLLM is built for a " + ("CPU" if cpu_build else "GPU, and there is none")
    unfit = None if cpu_build else _gpu_unfit_for_vllm(policy, memory_share)
    return unfit or policy.family.vllm_unsupported_reason()


def _choose(policy: Policy, memory_share: float) -> tuple[str, str]:
    """Returns the engine that `--rollout auto` takes, and the reason."""
    if reason := _vllm_unsupported_reason(policy, memory_share):
        return "transformers", reason
    if policy.source.quantized:
        return "transformers", "vLLM would hold a full-size copy of the 4-bit model"
    if not policy.family.on_tree:
        return "transformers", "vLLM has not been checked with this model family"
    architecture = type(policy.model).__name__
    if architecture not in architectures(policy.world.device.type == "cpu"):
        return "transformers", f"the installed vLLM has no {architecture}"
    return "vllm", "it is installed and runs on this device"


def _start(name: str, reason: str, policy: Policy, args: Args, max_completion_length: int) -> Engine:
    """Starts the engine of that name, and prints which one runs and why."""
    if args.vllm_sleep and (name != "vllm" or policy.world.device.type != "cuda"):
        why_not = f" ({reason})" if args.rollout == "auto" and name != "vllm" else ""
        raise UserError(f"--vllm_sleep needs vLLM on a GPU{why_not}")
    policy.world.print(f"rollouts: {name} ({reason})")
    if name == "vllm":
        return VllmEngine(policy, args, max_completion_length)
    if name == "vllm-server":
        return ServerEngine(policy, args)
    return TransformersEngine(policy, args)


def start_engine(policy: Policy, args: Args, max_completion_length: int) -> Engine:
    """Starts the engine that --rollout names. With `auto`, transformers takes over where vLLM fails to start.

    There is no such fallback with --vllm_sleep, or with several processes.
    """
    memory_share = args.vllm_gpu_memory_utilization
    if args.rollout == "vllm" and (unsupported := _vllm_unsupported_reason(policy, memory_share)):
        raise UserError(f"--rollout vllm: {unsupported}. Use --rollout transformers")
    if args.rollout != "auto":
        return _start(args.rollout, "set by --rollout", policy, args, max_completion_length)

    name = "vllm"  # until the choice is made, which imports vLLM and so may fail too
    try:
        name, reason = _choose(policy, memory_share)
        return _start(name, reason, policy, args, max_completion_length)
    except Exception as error:
        # Of several processes, the others may be waiting inside vLLM for this one.
        if name != "vllm" or args.vllm_sleep or policy.world.size > 1:
            raise
        print(f"rollouts: transformers (vLLM cannot start: {type(error).__name__}: {str(error).strip():.300})")
    gc.collect()  # frees whatever vLLM had put on the device
    return TransformersEngine(policy, args)
