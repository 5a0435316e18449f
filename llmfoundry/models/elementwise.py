"""RMSNorm, the rotary embedding and SwiGLU, in fewer passes than autograd takes, and keeping less for backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(values: Tensor, weight: Tensor, eps: float) -> Tensor:
    weight = weight.to(values.dtype)
    if values.is_cpu:
        return _RMSNorm.apply(values, weight, eps)
    # The fused kernel computes in fp32 by itself. Autocast would write that copy out, and keep it.
    with torch.autocast(values.device.type, enabled=False):
        return F.rms_norm(values, weight.shape, weight, eps)


def rotate(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns each feature in the first half of a head together with its partner in the second."""
    return _Rotation.apply(values, cos, sin)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate, up)


class _RMSNorm(torch.autograd.Function):
    """torch has no fused kernel for a CPU."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, eps: float) -> Tensor:
        lengths = torch.linalg.vector_norm(values, dim=-1, keepdim=True, dtype=torch.float32)
        factors = lengths.square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(values, weight, factors)
        return (values * factors).to(values.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        values, weight, factors = ctx.saved_tensors
        along, weight = gradient.float() * values, weight.float()
        weight_grad = factors.flatten() @ along.flatten(0, -2) if ctx.needs_input_grad[1] else None
        shares = (along @ weight)[..., None].mul_(factors.square()).div_(-len(weight))
        return torch.mul(gradient, weight, out=along).addcmul_(values, shares).mul_(factors), weight_grad, None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(values, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turned(gradient, cos, sin, -1), None, None


def _turned(values: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    # A gradient may come in another layout, and would then be copied again for the next product.
    turned, half = torch.mul(values, cos, out=values.new_empty(values.shape)), values.shape[-1] // 2
    turned[..., :half].addcmul_(values[..., half:], sin[..., :half], value=-direction)
    turned[..., half:].addcmul_(values[..., :half], sin[..., half:], value=direction)
    return turned


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        gate_grad = gradient * up
        torch.ops.aten.silu_backward(gate_grad, gate, grad_input=gate_grad)
        return gate_grad, F.silu(gate).mul_(gradient)
