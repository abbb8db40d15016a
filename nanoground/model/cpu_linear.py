"""Faster fp32 linear layers on an x86 CPU, through oneDNN. A GPU run never uses them.

torch's own product repacks the weight at every call, which is most of the cost of decoding's few rows. With the
operands swapped, it is the rows that are packed. On AMD with AVX-512, large products are also twice as fast.
"""

import os
from typing import Any

import torch
from torch import Tensor, nn

AVAILABLE = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
MIN_WEIGHTS = 2**18  # in a smaller layer, the call costs more than it saves
# With AVX-512, oneDNN reads the weight once for up to 8 rows as they are, and swapping them is a third slower.
FEW_ROWS = range(9 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 1, 65)
# Two caches keep 1,024 kernels, one for each shape. Ours differ at every step, and so many split the heap by gigabytes.
for cache in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
    os.environ.setdefault(cache, "64")


def _product(a: Tensor, b: Tensor) -> Tensor:
    """[M, K], [N, K] → [M, N]."""
    return torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "") if a.numel() else a @ b.T


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(rows if weight.requires_grad else None, weight)
        return _product(weight, rows).T.contiguous() if len(rows) in FEW_ROWS else _product(rows, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = context.saved_tensors
        for_rows = _product(gradient, weight.T) if context.needs_input_grad[0] else None
        return for_rows, None if rows is None else _product(gradient.T, rows.contiguous().T)


class CpuLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        y = _Linear.apply(x.reshape(-1, self.in_features), self.weight).view(*x.shape[:-1], self.out_features)
        return y if self.bias is None else y + self.bias


def speed_up(model: nn.Module) -> None:
    """For a model that computes in fp32 on the CPU. Its parameters and their names stay as they are."""
    for module in model.modules():
        if AVAILABLE and type(module) is nn.Linear and module.weight.numel() >= MIN_WEIGHTS:
            module.__class__ = CpuLinear
