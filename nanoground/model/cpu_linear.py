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
# The operands are swapped for up to so many rows. With AVX-512, swapping pads the rows to a multiple of 16, and on
# aligned weights that costs more than it saves.
MOST_SWAPPED = 0 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 64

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
        if len(rows) <= MOST_SWAPPED:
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

    Its parameters keep their names and values.
    """
    linear_layers = [module for module in model.modules() if type(module) is nn.Linear]
    large_layers = [layer for layer in linear_layers if layer.weight.numel() >= MIN_WEIGHTS]
    if not (AVAILABLE and large_layers):
        return
    for layer in large_layers:
        layer.__class__ = CpuLinear
    # transformers leaves the weights mapped from their file, where they are not aligned and get no huge pages.
    # Decoding reads a copy up to a third faster. The mapping goes only once all of them are copied.
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.clone()
