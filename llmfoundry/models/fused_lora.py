"""A LoRA layer that adds its low-rank product straight onto the base layer's, in forward and in backward.

peft's own forward writes that product out, scales it and adds it, which is three more passes over each output, and it
keeps a copy of the input in the adapter's type.
"""

from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor

_ADAPTER = "default"


def fuse_adapters(model: torch.nn.Module) -> None:
    """Layers with dropout, DoRA, or a base that is trained or quantized keep peft's forward."""
    for layer in model.modules():
        if type(layer) is lora.Linear and _is_plain(layer):
            layer.__class__ = FusedLoraLinear


def _is_plain(layer: Any) -> bool:
    is_frozen = not any(parameter.requires_grad for parameter in layer.base_layer.parameters())
    has_dropout = not isinstance(layer.lora_dropout[_ADAPTER], torch.nn.Identity)
    return type(layer.base_layer) is torch.nn.Linear and is_frozen and not has_dropout and not layer.lora_variant


class FusedLoraLinear(lora.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        base, dtype = self.base_layer, self.base_layer.weight.dtype
        down, up = (each[_ADAPTER].weight.to(dtype) for each in (self.lora_A, self.lora_B))
        rows = inputs.to(dtype).flatten(0, -2)
        outputs = _LoraProduct.apply(rows, base.weight, base.bias, down, up, self.scaling[_ADAPTER])
        return outputs.view(*inputs.shape[:-1], -1)


class _LoraProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        narrow = (rows @ down.T).mul_(scale)  # [tokens, rank]
        ctx.save_for_backward(rows, weight, down, up, narrow)
        ctx.scale = scale
        return F.linear(rows, weight, bias).addmm_(narrow, up.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, down, up, narrow = ctx.saved_tensors
        narrow_grad = (gradient @ up).mul_(ctx.scale)
        rows_grad = (gradient @ weight).addmm_(narrow_grad, down) if ctx.needs_input_grad[0] else None
        return rows_grad, None, None, narrow_grad.T @ rows, (narrow.T @ gradient).T, None
