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

GPU_AND_CPU = "cuda:nccl,cpu:gloo"


class World:
    """The processes that `accelerate launch` started, or just this one."""

    def __init__(self, offload: bool = False) -> None:
        """With `offload`, tensors in CPU memory take part in collectives too."""
        if "true" in (os.environ.get(f"ACCELERATE_USE_{plugin}", "").lower() for plugin in ("FSDP", "DEEPSPEED")):
            raise UserError("accelerate's FSDP and DeepSpeed plugins are not used: launch as multi-GPU, with --fsdp")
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
        # What CUDA itself and other programs leave of the GPU for this process.
        self.free_memory = 0
        if self.device.type == "cuda":
            self.free_memory = torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)
        # cuDNN's attention plans anew, and keeps the plan, for every shape; trees and decoding rarely repeat one.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def gather(self, items: list[Any]) -> list[Any]:
        """Every process's items, in the order of the ranks."""
        return gather_object(items) if self.size > 1 else items

    def on_main(self, work: Callable[[], Any]) -> Any:
        """Run `work` on the main process. All get its result, or all fail with its error: none is left waiting."""
        result, failure = None, None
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
        if self.is_main:
            print(message, flush=True)

    def sum_(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for pending in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                pending.wait()


def shard(root: nn.Module, layers: Iterable[nn.Module], world: World, dtype: torch.dtype, offload: bool) -> None:
    """FSDP2: each decoder layer is a unit, and all else is the root's.

    The vision tower belongs to the root on purpose. How often it runs depends on a process's images, and a unit of
    its own would make the processes disagree on the number of collectives.
    """
    if not dist.is_initialized():  # a single process, as with offload on one GPU
        backend = "gloo" if world.device.type != "cuda" else GPU_AND_CPU if offload else "nccl"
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
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    """The full tensor. For a sharded one, every process must make this call."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    return cast(DTensor, tensor.detach().to(tensor.device_mesh.device_type)).full_tensor()


def distribute_like(full: Tensor, like: Tensor) -> Tensor:
    """This process's part of `full`, on the device where `like` lives."""
    if isinstance(like, DTensor):
        full = distribute_tensor(full, like.device_mesh, like.placements, src_data_rank=None)
    return full.to(local_shard(like).device, copy=True)
