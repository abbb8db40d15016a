"""AdamW over a policy: its learning rates, the gradient's sum over processes, clipping, and fp16's loss scale."""

import math
from argparse import Namespace
from collections import defaultdict

import torch
from torch import Tensor

from nanoground.errors import UserError, warn
from nanoground.parallel import local
from nanoground.policy import Policy


def schedule(step: int, total: int, warmup_ratio: float, kind: str) -> float:
    """The share of the peak learning rate at `step`, counted from 1. No step has a rate of 0."""
    warmup = math.ceil(warmup_ratio * total)
    if step <= warmup:
        return step / warmup
    return 1.0 if kind == "constant" else (1 + math.cos(math.pi * (step - 1 - warmup) / (total - warmup))) / 2


class Optimizer:
    def __init__(self, policy: Policy, args: Namespace, total_steps: int):
        self.policy, self.args, self.total_steps = policy, args, total_steps
        self.parameters = policy.trained()
        groups = defaultdict(list)
        for name, parameter in self.parameters.items():
            scale = args.vision_lr_scale if policy.family.part_of(name) == "vision" else 1.0
            groups[scale, args.weight_decay if parameter.ndim > 1 else 0.0].append(parameter)
        self.adamw = torch.optim.AdamW(
            [{"params": params, "scale": scale, "weight_decay": decay} for (scale, decay), params in groups.items()],
            betas=(args.adam_beta1, args.adam_beta2),
            fused=True,
        )
        self.scaler = torch.amp.GradScaler(policy.world.device.type, 2.0**10, enabled=policy.dtype == torch.float16)
        self.scale = self.scaler.scale  # loss → the loss to call backward on
        self.learning_rate = 0.0
        self.grad_norm = 0.0
        self.skipped_in_a_row = 0

    def clip(self) -> float:
        """Finish the step's gradient, and return its norm before clipping, which is the same on every process.

        Each process's loss is its part of the step's loss, so gradients are summed, not averaged. That happens
        once, here, and not inside backward: so processes may differ in their micro-batches and in the weights they use.
        """
        world, sharded = self.policy.world, self.policy.sharded
        for parameter in self.parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        grads = [local(parameter.grad) for parameter in self.parameters.values()]  # type: ignore[arg-type]
        if sharded:
            torch._foreach_mul_(grads, world.size)  # FSDP2 has averaged them
        else:
            world.sum_(grads)
        self.scale(torch.zeros((), device=world.device))  # makes the scale, on a process that had no micro-batch
        self.scaler.unscale_(self.adamw)
        squared: Tensor = torch.nn.utils.get_total_norm(grads).to(world.device).square()
        if sharded:
            world.sum_([squared])
        self.grad_norm = math.sqrt(squared.item())
        if 0 < self.args.max_grad_norm < self.grad_norm < math.inf:
            torch._foreach_mul_(grads, self.args.max_grad_norm / (self.grad_norm + 1e-6))
        return self.grad_norm

    def step(self, step: int) -> None:
        """Update the weights, unless the gradient is not finite; then clear it."""
        args = self.args
        self.learning_rate = args.learning_rate * schedule(
            step, self.total_steps, args.warmup_ratio, args.lr_scheduler_type
        )
        for group in self.adamw.param_groups:
            group["lr"] = self.learning_rate * group["scale"]
        if math.isfinite(self.grad_norm):
            self.adamw.step()
            self.skipped_in_a_row = 0
        else:
            self.skipped_in_a_row += 1
            if self.policy.world.is_main:
                warn(f"step {step}: the gradient is not finite, so the step is skipped")
        self.scaler.update()
        self.adamw.zero_grad()
        if self.skipped_in_a_row >= args.max_skipped_steps:
            raise UserError(
                f"step {step}: {self.skipped_in_a_row} non-finite gradients in a row. The checkpoints are untouched; "
                "check the rewards, and try a lower --learning_rate or a wider --precision"
            )
