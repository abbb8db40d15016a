"""A process's device and node: copying arrays to a GPU without waiting, and checking the machine before a run."""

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
CACHES = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")  # variables that place compile caches


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Returns an array as a tensor on the device, without waiting for a GPU.

    A copy from ordinary memory would wait for all that the GPU still has to do. One from pinned memory does not.
    """
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def _sign_of_gpus() -> str | None:
    """Returns the variable or the device file that shows that this job was given GPUs, or None if nothing does."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return None if visible.strip() in ("", "-1", "NoDevFiles") else f"CUDA_VISIBLE_DEVICES={visible}"
    if "SLURM_JOB_ID" in os.environ:  # the node may have GPUs that are not this job's
        signs = [variable for variable in ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS") if os.environ.get(variable)]
    else:
        signs = [str(path) for path in GPU_FILES.glob("nvidia[0-9]*")]
    return signs[0] if signs else None


def refuse_unusable_gpus() -> None:
    """Raises a UserError if this job has a GPU that the installed torch cannot use.

    With a driver that is too old, torch only warns, and the job would train on the CPU for days.
    """
    if torch.cuda.is_available():  # which is true even of a GPU for which torch has no kernels
        built_for = re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))
        oldest = min(map(int, built_for), default=0)
        major, minor = torch.cuda.get_device_capability()
        capability = int(f"{major}{minor}")
        if capability < oldest:
            raise UserError(
                f"this GPU is sm_{capability}, and torch starts at sm_{oldest}. Install its build for CUDA 12.6"
            )
    elif sign := _sign_of_gpus():
        raise UserError(
            f"this job has a GPU ({sign}), but torch {torch.__version__} (CUDA: {torch.version.cuda}) cannot use it. "
            "Install a torch that is built for the CUDA that nvidia-smi names, or update the driver.\n"
            "To run on the CPU on purpose, set CUDA_VISIBLE_DEVICES=''."
        )


def interface_toward(host: str) -> str | None:
    """Returns the name of the network interface through which this node reaches `host`, or None if none is found."""
    address_family, _, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(address_family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # for UDP this only chooses a route, and sends nothing
        local_address = probe.getsockname()[0]
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == local_address for entry in entries):
            return interface
    return None


def prepare_node() -> None:
    """Sets the environment variables that a run on several nodes needs, unless the user has set them.

    They are gloo's network interface, and folders for compile caches that no other node shares.
    """
    processes = int(os.environ.get("WORLD_SIZE", 1))
    processes_on_this_node = int(os.environ.get("LOCAL_WORLD_SIZE", processes))
    if processes <= processes_on_this_node:
        return
    for variable in CACHES:  # in a shared home folder, the nodes would race to write the same files
        os.environ.setdefault(variable, f"{tempfile.gettempdir()}/nanoground-{os.getuid()}/{variable.lower()}")

    main_host = os.environ.get("MASTER_ADDR")
    if main_host and "GLOO_SOCKET_IFNAME" not in os.environ:
        # Left to itself gloo takes the address of the host's name, which on many systems is a loopback one.
        interface = interface_toward(main_host)
        if interface and interface != "lo":
            os.environ["GLOO_SOCKET_IFNAME"] = interface
        else:
            warn(
                f"MASTER_ADDR {main_host} is a loopback address on this node. If the nodes hang, set GLOO_SOCKET_IFNAME"
            )
