"""Matrix products in FP8, for the fused projections' outputs and the gradients of their inputs.

Each token and each row of a weight has its own scale, so a token's result does not depend on its micro-batch. The
weights are rounded anew for each product and stay as they are, so nothing else in a run has to know about FP8. A
weight's own gradient sums over tokens, which would have to share a scale, and so it stays in bf16.

torchao's float8 layer rounds in this way too. Uncompiled, it also computes the gradient of a frozen weight.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# The kernels need matrices whose sizes are multiples of this. The number of tokens is free.
SIZE_MULTIPLE = 16
_FP8 = torch.float8_e4m3fn
_GREATEST = torch.finfo(_FP8).max
_LEAST_SCALE = 2.0**-60

Rounded = tuple[Tensor, Tensor]
"""A contiguous matrix in FP8, and a column of its rows' scales in fp32."""


def rounded(matrix: Tensor) -> Rounded:
    """The scales are powers of two, so dividing by them rounds nothing."""
    greatest = torch.linalg.vector_norm(matrix, torch.inf, dim=1, keepdim=True).float()
    scales = (greatest / _GREATEST).clamp(min=_LEAST_SCALE).log2().ceil().exp2()
    return (matrix / scales.to(matrix.dtype)).to(_FP8).contiguous(), scales


@dataclass(frozen=True)
class Fp8Products:
    round: Callable[[Tensor], Rounded] = rounded
    """`rounded`, which may be compiled."""

    def linears(self, rows: Tensor, weights: Iterable[Tensor], biases: Iterable[Tensor | None]) -> list[Tensor]:
        """`F.linear` with each weight, in bf16. The rows are rounded once for all."""
        values, scales = self.round(rows.detach())
        return [self._linear(values, scales, weight, bias) for weight, bias in zip(weights, biases, strict=True)]

    def add_linear(self, total: Tensor | None, rows: Tensor, weight: Tensor) -> Tensor:
        (product,) = self.linears(rows, [weight], [None])
        return product if total is None else total.add_(product)

    def _linear(self, rows: Tensor, scales: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        values, of_weight = self.round(weight.detach())
        # Without fast accumulation, the kernel that scales each row is slow.
        return torch._scaled_mm(
            rows, values.T, scales, of_weight.view(1, -1), bias, out_dtype=torch.bfloat16, use_fast_accum=True
        )


def multiply_in_fp8(layers: Any, products: Fp8Products) -> None:
    """The fused projections inside these layers will use `products` in training. Evaluation stays in bf16."""
    for module in layers.modules():
        if type(module) is torch.nn.Linear:
            vars(module)["fp8"] = products


def has_fp8(device: torch.device) -> bool:
    """NVIDIA's GPUs have it from Ada and Hopper on. AMD's have other formats."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 9)
