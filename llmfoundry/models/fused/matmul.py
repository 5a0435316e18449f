"""Matrix products, in the library that is fastest on this processor."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llmfoundry.models.forwards import replace_forward

# Of a product in oneDNN. A smaller one is over before oneDNN has found its kernel, let alone compiled it.
FEWEST_MULTIPLICATIONS = 2**18


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` of two matrices, for code that computes its own gradients."""
    if _suits_onednn(rows, weight):
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return F.linear(rows, weight, bias)


def batched_linear(rows: Tensor, weights: Tensor) -> Tensor:
    """`linear` of each of some matrices with its own weight."""
    return torch.stack([*map(linear, rows, weights)]) if _suits_onednn(rows, weights) else rows @ weights.mT


def scaled_linear(rows: Tensor, weight: Tensor, scale: float) -> Tensor:
    if _suits_onednn(rows, weight) or torch.compiler.is_compiling():
        return linear(rows, weight).mul_(scale)
    return torch.addmm(rows.new_empty(()), rows, weight.T, beta=0, alpha=scale)


def add_linear(total: Tensor | None, rows: Tensor, weight: Tensor) -> Tensor:
    """Returns `total` plus the product, without another pass over it. `total` may be overwritten."""
    if total is None:
        return linear(rows, weight)
    if _suits_onednn(rows, weight):
        return torch.ops.mkldnn._linear_pointwise.binary(rows, total, weight, None, "add")
    # Compiled by torch 2.11, a result that was written in place gets a gradient of zero, without an error.
    return total.addmm(rows, weight.T) if torch.compiler.is_compiling() else total.addmm_(rows, weight.T)


def multiply_in_onednn(layers: Iterable[torch.nn.Module]) -> None:
    """Changes the forward of the plain linear layers inside these. An adapter's parts are left to the adapter."""
    for module in layers if prefers_onednn() else ():
        if type(module) is torch.nn.Linear:
            replace_forward(module, _linear_forward)
        elif not hasattr(module, "base_layer"):
            multiply_in_onednn(module.children())


def _linear_forward(layer: Any, inputs: Tensor) -> Tensor:
    return _Linear.apply(inputs.flatten(0, -2), layer.weight, layer.bias).unflatten(0, inputs.shape[:-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), (of_rows, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            linear(gradient, weight.T) if of_rows else None,
            linear(gradient.T, rows.T) if of_weight else None,
            gradient.sum(0) if of_bias else None,
        )


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """Returns the type in which a product with this tensor is computed."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def _suits_onednn(rows: Tensor, weight: Tensor) -> bool:
    can_run = rows.is_cpu and rows.dtype == torch.float32 and not torch.compiler.is_compiling()
    return can_run and prefers_onednn() and rows.shape[-2:].numel() * weight.shape[-2] >= FEWEST_MULTIPLICATIONS


@functools.cache
def prefers_onednn() -> bool:
    """torch multiplies fp32 matrices in MKL, which leaves AMD's AVX-512 unused and so takes twice as long.

    The choice is not made by timing, because a resumed run must round as it did before.
    """
    processor = torch.cpu.get_capabilities()
    is_held_back = "AMD" in processor.get("cpu_name", "") and processor.get("avx512_f", False)
    return is_held_back and torch.backends.mkldnn.is_available()
