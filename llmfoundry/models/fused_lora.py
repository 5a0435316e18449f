"""A LoRA layer that adds its low-rank product straight onto the base layer's, in forward and in backward.

peft's own forward writes that product out, scales it and adds it, which is three more passes over each output, and it
keeps a copy of the input in the adapter's type.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor

ADAPTER = "default"


def fuse_adapters(model: torch.nn.Module) -> None:
    """Give each LoRA layer a forward with fewer operations than peft's.

    Layers with DoRA, or whose base is not a `Linear`, keep peft's. bitsandbytes' 4-bit layer counts as a `Linear`.
    """
    for layer in model.modules():
        if isinstance(layer, lora.ParamWrapper):
            continue
        if isinstance(layer, lora.LoraLayer) and isinstance(layer.base_layer, torch.nn.Linear):
            if type(layer) is lora.Linear and _is_plain(layer):
                layer.__class__ = FusedLoraLinear
            elif not layer.lora_variant:
                layer.__class__ = _with_lean_forward(layer.__class__)


def _is_plain(layer: Any) -> bool:
    is_frozen = not any(parameter.requires_grad for parameter in layer.base_layer.parameters())
    has_dropout = not isinstance(layer.lora_dropout[ADAPTER], torch.nn.Identity)
    return type(layer.base_layer) is torch.nn.Linear and is_frozen and not has_dropout and not layer.lora_variant


def applies_its_adapter(layer: Any) -> bool:
    """Whether our adapter is active and not merged. If not, as under `disable_adapter()`, peft's own forward runs."""
    return not layer.disable_adapters and not layer.merged and layer.active_adapters == [ADAPTER]


@functools.cache
def _with_lean_forward(kind: Any) -> type:
    """Return a subclass that calls its base layer, for use with dropout or a base that is trained or quantized."""

    def forward(self: Any, inputs: Tensor) -> Tensor:
        if not applies_its_adapter(self):
            return kind.forward(self, inputs)
        rows = inputs.flatten(0, -2)
        narrow = F.linear(self.lora_dropout[ADAPTER](rows), self.lora_A[ADAPTER].weight) * self.scaling[ADAPTER]
        return torch.addmm(self.base_layer(rows), narrow, self.lora_B[ADAPTER].weight.T).view(*inputs.shape[:-1], -1)

    return type(f"Lean{kind.__name__}", (kind,), {"forward": forward})


class FusedLoraLinear(lora.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        if not applies_its_adapter(self):
            return super().forward(inputs)
        base, dtype = self.base_layer, self.base_layer.weight.dtype
        down, up = (each[ADAPTER].weight.to(dtype) for each in (self.lora_A, self.lora_B))
        rows = inputs.to(dtype).flatten(0, -2)
        outputs = _LoraProduct.apply(rows, base.weight, base.bias, down, up, self.scaling[ADAPTER])
        return outputs.view(*inputs.shape[:-1], -1)


class _LoraProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        narrow = (rows @ down.T).mul_(scale)  # [tokens, rank]
        ctx.save_for_backward(rows, weight, down, up, narrow)
        ctx.scale = scale
        outputs = F.linear(rows, weight, bias)
        # Compiled by torch 2.11, a result that was written in place gets a gradient of zero, without an error.
        return outputs.addmm(narrow, up.T) if torch.compiler.is_compiling() else outputs.addmm_(narrow, up.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, down, up, narrow = ctx.saved_tensors
        narrow_grad = (gradient @ up).mul_(ctx.scale)
        rows_grad = (gradient @ weight).addmm_(narrow_grad, down) if ctx.needs_input_grad[0] else None
        return rows_grad, None, None, narrow_grad.T @ rows, (narrow.T @ gradient).T, None
