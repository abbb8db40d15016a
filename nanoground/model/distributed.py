"""Several processes: what they tell each other, and how FSDP2 shards a model over them."""

import os
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from nanoground.errors import UserError
from nanoground.model.devices import prepare_node, refuse_unusable_gpus

GPU_AND_CPU = "cuda:nccl,cpu:gloo"  # the backend for collectives on tensors of both kinds


class World:
    """The processes that `accelerate launch` started, or just this one."""

    def __init__(self, offload: bool = False) -> None:
        """Joins the other processes. With `offload`, tensors in CPU memory can take part in collectives too."""
        for variable in ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED"):
            if os.environ.get(variable, "").lower() == "true":
                raise UserError(
                    "accelerate's FSDP and DeepSpeed plugins are not used: launch as multi-GPU, with --fsdp"
                )
        refuse_unusable_gpus()
        prepare_node()
        # Long enough for the other processes to wait while one writes a 7B checkpoint or drains the evaluations.
        options: dict[str, Any] = {"timeout": timedelta(hours=3)}
        if offload and torch.cuda.is_available() and "LOCAL_RANK" in os.environ:
            options["backend"] = GPU_AND_CPU
        state = PartialState(cpu=not torch.cuda.is_available(), **options)
        self.device: torch.device = state.device
        self.rank: int = state.process_index
        self.size: int = state.num_processes
        self.is_main = self.rank == 0
        # The bytes of the GPU that CUDA itself and other programs leave for this process.
        self.free_memory = 0
        if self.device.type == "cuda":
            free, _total = torch.cuda.mem_get_info(self.device)
            self.free_memory = free + torch.cuda.memory_reserved(self.device)
        # cuDNN's attention plans anew, and keeps the plan, for every shape; trees and decoding rarely repeat one.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def gather(self, items: list[Any]) -> list[Any]:
        """Returns all processes' items as one list, in the order of their ranks. Every process must make this call."""
        return gather_object(items) if self.size > 1 else items

    def on_main(self, work: Callable[[], Any]) -> Any:
        """Runs `work` on the main process alone, and returns its result on every process.

        If it raises a UserError or an OSError, every process raises that, so that none is left waiting.
        """
        result = None
        failure = None
        if self.is_main:
            try:
                result = work()
            except (UserError, OSError) as error:
                failure = error
        result, failure = self.gather([(result, failure)])[0]
        if failure:
            raise failure
        return result

    def on_main_only(self, work: Callable[[], Any]) -> Any:
        """Runs `work` like `on_main`, but returns its result only on the main process, and None on the others.

        The result is never sent, so it need not be picklable.
        """
        results = []
        self.on_main(lambda: results.append(work()))
        return results[0] if self.is_main else None

    def print(self, message: str) -> None:
        """Prints a message once, from the main process."""
        if self.is_main:
            print(message, flush=True)

    def sum_(self, tensors: Iterable[Tensor]) -> None:
        """Replaces each tensor, in place, by its sum over all processes. Every process must make this call."""
        if self.size > 1:
            pending = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
            for reduction in pending:
                reduction.wait()


def shard(root: nn.Module, layers: Iterable[nn.Module], world: World, dtype: torch.dtype, offload: bool) -> None:
    """Shards a model over the processes with FSDP2. Each of `layers` is one FSDP unit, and `root` holds the rest.

    The model computes in `dtype`, and reduces its gradients in fp32. With `offload`, the shards lie in CPU memory.

    The vision tower belongs to the root on purpose. How often it runs depends on a process's images, and a unit of
    its own would make the processes disagree on the number of collectives.
    """
    if not dist.is_initialized():  # a single process, as with offload on one GPU
        backend = "gloo"
        if world.device.type == "cuda":
            backend = GPU_AND_CPU if offload else "nccl"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    options: dict[str, Any] = {
        "mesh": init_device_mesh(world.device.type, (world.size,)),
        "mp_policy": MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(pin_memory=world.device.type == "cuda") if offload else OffloadPolicy(),
        "reshard_after_forward": True,
    }
    for module in [*layers, root]:
        fully_shard(module, **options)


def local_shard(tensor: Tensor) -> Tensor:
    """Returns this process's part of a sharded tensor, or the tensor itself if it is not sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    """Returns the whole of a tensor, detached. If it is sharded, every process must make this call."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    on_mesh_device = tensor.detach().to(tensor.device_mesh.device_type)  # an offloaded shard lies in CPU memory
    return cast(DTensor, on_mesh_device).full_tensor()


def distribute_like(full: Tensor, like: Tensor) -> Tensor:
    """Returns a copy of the whole tensor `full` that is sharded as `like` is, and lies on the same device."""
    if isinstance(like, DTensor):
        full = distribute_tensor(full, like.device_mesh, like.placements, src_data_rank=None)
    return full.to(local_shard(like).device, copy=True)
