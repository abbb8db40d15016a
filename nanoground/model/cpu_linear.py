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
# The numbers of rows for which the operands are swapped. With AVX-512, oneDNN reads the weight only once for up to 8
# rows as they are, and swapping them is a third slower.
FEWEST_SWAPPED = 9 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 1
MOST_SWAPPED = 64

# oneDNN and torch each cache 1,024 kernels, one for each shape. Our shapes differ at every step, and so many kernels
# fragment the heap by gigabytes.
for variable in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
    os.environ.setdefault(variable, "64")


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Returns a @ b.T by oneDNN: [M, N] from [M, K] and [N, K]."""
    if not a.numel():  # oneDNN refuses an empty tensor
        return a @ b.T
    return torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")


class _Linear(torch.autograd.Function):
    """Computes rows @ weight.T, and its gradients, by oneDNN: [M, out] from [M, in] and [out, in]."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(rows if weight.requires_grad else None, weight)
        if FEWEST_SWAPPED <= len(rows) <= MOST_SWAPPED:
            return _product(weight, rows).T.contiguous()
        return _product(rows, weight)

    @staticmethod
    def backward(context: Any, output_grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = context.saved_tensors
        rows_grad = _product(output_grad, weight.T) if context.needs_input_grad[0] else None  # [M, in]
        weight_grad = None if rows is None else _product(output_grad.T, rows.contiguous().T)  # [out, in]
        return rows_grad, weight_grad


class CpuLinear(nn.Linear):
    """A linear layer whose products run through oneDNN."""

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features)
        output = _Linear.apply(rows, self.weight).view(*x.shape[:-1], self.out_features)
        return output if self.bias is None else output + self.bias


def speed_up(model: nn.Module) -> None:
    """Turns the large linear layers of a model that computes in fp32 on the CPU into `CpuLinear`, in place.

    Its parameters and their names stay as they are.
    """
    if not AVAILABLE:
        return
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= MIN_WEIGHTS:
            module.__class__ = CpuLinear
