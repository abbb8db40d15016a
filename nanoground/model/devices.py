"""The device under a process: that it is the one the job was given, and getting arrays onto it without waiting."""

import os
import re
import socket
import tempfile
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from nanoground.errors import UserError, warn

GPU_FILES = Path("/dev")
CACHES = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for all that the GPU still has to do; one from pinned memory does not."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _gpus_given() -> str | None:
    """What shows that this job has GPUs, if anything does."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return None if visible.strip() in ("", "-1", "NoDevFiles") else f"CUDA_VISIBLE_DEVICES={visible}"
    if "SLURM_JOB_ID" in os.environ:  # the node's other GPUs are not this job's
        return next((name for name in ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS") if os.environ.get(name)), None)
    return next(map(str, GPU_FILES.glob("nvidia[0-9]*")), None)


def refuse_unusable_gpus() -> None:
    """With a driver that is too old, torch only warns, and the job would train on the CPU for days."""
    if torch.cuda.is_available():  # as it is on a GPU for which torch has no kernels
        oldest = min(map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))), default=0)
        if (own := int("".join(map(str, torch.cuda.get_device_capability())))) < oldest:
            raise UserError(f"this GPU is sm_{own}, and torch starts at sm_{oldest}. Install its build for CUDA 12.6")
    elif sign := _gpus_given():
        raise UserError(
            f"this job has a GPU ({sign}), but torch {torch.__version__} (CUDA: {torch.version.cuda}) cannot use it. "
            "Install a torch that is built for the CUDA that nvidia-smi names, or update the driver.\n"
            "To run on the CPU on purpose, set CUDA_VISIBLE_DEVICES=''."
        )


def interface_toward(host: str) -> str | None:
    """The network interface through which this node reaches `host`. Connecting a UDP socket sends nothing."""
    family, _, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        own = probe.getsockname()[0]
    return next((name for name, found in psutil.net_if_addrs().items() if own in (one.address for one in found)), None)


def prepare_node() -> None:
    """On several nodes, set what the user has not: gloo's interface, and compile caches that no other node shares."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size <= int(os.environ.get("LOCAL_WORLD_SIZE", size)):
        return
    for name in CACHES:  # in a shared home, the nodes would race to write the same files
        os.environ.setdefault(name, f"{tempfile.gettempdir()}/nanoground-{os.getuid()}/{name.lower()}")
    if "GLOO_SOCKET_IFNAME" not in os.environ and (main := os.environ.get("MASTER_ADDR")):
        # Left to itself gloo takes the address of the host's name, which on many systems is a loopback one.
        if (interface := interface_toward(main)) not in (None, "lo"):
            os.environ["GLOO_SOCKET_IFNAME"] = str(interface)
        else:
            warn(f"MASTER_ADDR {main} is a loopback address on this node. If the nodes hang, set GLOO_SOCKET_IFNAME")
