"""Around `optimizer.step()`: parameter groups, the schedule, the gradient's sum, and non-finite gradients."""

import math
from collections import defaultdict
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import GradientAccumulationPlugin
from torch.amp import GradScaler

from nanoground.errors import UserError, warn
from nanoground.model.distributed import World, local_shard
from nanoground.model.loading import compute_dtype
from nanoground.model.trainable import TrainablePolicy

MIXED_PRECISION = {torch.float32: "no", torch.bfloat16: "bf16", torch.float16: "fp16"}


def accelerator_options(precision: str, world: World) -> dict[str, Any]:
    """Returns the arguments of an `Accelerator` that ignores `accelerate config`.

    It also resets accelerate's global state, which an earlier run in this process may have set.
    """
    AcceleratorState._reset_state()  # a singleton, which would refuse another precision than its first
    return {
        "mixed_precision": MIXED_PRECISION[compute_dtype(precision, world.device)],
        # Else the environment can make `backward` divide the loss. Ours is already its part of the step's loss.
        "gradient_accumulation_plugin": GradientAccumulationPlugin(num_steps=1),
        "dynamo_backend": "no",  # else the environment can turn fp32 into TF32
        "cpu": world.device.type == "cpu",
    }


def parameter_groups(policy: TrainablePolicy, vision_lr_scale: float, weight_decay: float) -> list[dict[str, Any]]:
    """Groups the trained parameters for the optimizer, by their learning rate and their weight decay.

    A group's "scale" multiplies the learning rate: `vision_lr_scale` for the vision tower, and 1 for the rest.
    Parameters of one dimension, such as a norm's gains and biases, have no weight decay.
    """
    groups = defaultdict(list)
    for name, parameter in policy.trainable_parameters().items():
        scale = vision_lr_scale if policy.family.part_of(name) == "vision" else 1.0
        decay = weight_decay if parameter.ndim > 1 else 0.0
        groups[scale, decay].append(parameter)
    return [{"params": params, "scale": scale, "weight_decay": decay} for (scale, decay), params in groups.items()]


def lr_schedule(step: int, total: int, warmup_ratio: float, kind: str) -> float:
    """Returns the share of the peak learning rate at `step`, counted from 1. No step has a rate of 0."""
    warmup = math.ceil(warmup_ratio * total)
    if step <= warmup:
        return step / warmup
    if kind == "linear":
        return (total - step + 1) / (total - warmup)
    if kind == "cosine":
        return (1 + math.cos(math.pi * (step - 1 - warmup) / (total - warmup))) / 2
    return 1.0


def sum_gradients(policy: TrainablePolicy) -> None:
    """Sums the gradients over the processes. It is no average, since each process's loss is a part of the step's.

    A parameter without a gradient gets zeros. DDP reduces inside every backward pass, and would hang here: processes
    run different numbers of micro-batches, and a process with no image never uses the vision tower.
    """
    grads = []
    for parameter in policy.trainable_parameters().values():
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        grads.append(local_shard(parameter.grad))
    if policy.sharded:
        torch._foreach_mul_(grads, policy.world.size)  # FSDP2 has averaged them
    else:
        policy.world.sum_(grads)


class NonFiniteGuard:
    """Counts the updates that are skipped for a NaN or infinite gradient, and ends a run that skips too many."""

    def __init__(self, accelerator: Accelerator, max_skipped: int, world: World):
        """Makes fp16's loss scaler and gives it to the accelerator, which has none on a CPU. Call before `prepare`."""
        self.max_skipped = max_skipped
        self.world = world
        self.skipped_in_a_row = 0
        self.scaler = GradScaler(world.device.type, init_scale=2.0**10, enabled=accelerator.mixed_precision == "fp16")
        self.scaler.scale(torch.zeros((), device=world.device))  # makes the scale, which an idle process would lack
        if self.scaler.is_enabled():
            accelerator.scaler = self.scaler
            accelerator.native_amp = True

    def is_finite(self, grad_norm: float, step: int) -> bool:
        """Returns False for a NaN or infinite gradient norm, and then warns and lowers fp16's loss scale.

        Raises after `max_skipped` of those in a row.
        """
        if math.isfinite(grad_norm):
            self.skipped_in_a_row = 0
            return True
        self.scaler.update()  # in fp16, the loss scale backs off
        self.skipped_in_a_row += 1
        if self.world.is_main:
            warn(f"step {step}: the gradient is not finite, so the step is skipped")
        if self.skipped_in_a_row >= self.max_skipped:
            raise UserError(
                f"step {step}: {self.skipped_in_a_row} non-finite gradients in a row. The checkpoints are untouched; "
                "check the rewards, and try a lower --learning_rate or a wider --precision"
            )
        return False

    def state_dict(self) -> dict[str, Any]:
        return {"loss_scale": self.scaler.state_dict(), "skipped_in_a_row": self.skipped_in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["loss_scale"]:
            self.scaler.load_state_dict(state["loss_scale"])
        self.skipped_in_a_row = state["skipped_in_a_row"]
