"""Linear layers that read one input, with their LoRA adapters, as a single operation in forward and in backward.

peft's own forward writes the low-rank product out, scales it and adds it, which is three more passes over each output,
and each adapter keeps its own copy of the input. Here the input is cast and kept once, the adapters' first products are
one, and all other products are added where they belong.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor

from llmfoundry.models.forwards import replace_forward
from llmfoundry.models.fused.fp8 import Fp8Products
from llmfoundry.models.fused.matmul import add_linear, compute_dtype, linear, scaled_linear
from llmfoundry.models.quantization import bits_of, dequantized_weight

ADAPTER = "default"


def fuse_adapters(model: torch.nn.Module, for_compiling: bool = False) -> None:
    """Give each LoRA layer a forward with fewer operations than peft's.

    Layers with DoRA, or whose base is not a `Linear`, keep peft's. bitsandbytes' layers count as a `Linear`.
    """
    for layer in model.modules():
        if not isinstance(layer, lora.LoraLayer) or isinstance(layer, lora.ParamWrapper):
            continue
        base = layer.base_layer
        if isinstance(base, torch.nn.Linear) and not layer.lora_variant and layer.lora_B[ADAPTER].bias is None:
            is_plain = type(base) is torch.nn.Linear
            # The compiler fuses dropout by itself, and cannot trace a quantized layer inside a function of ours.
            is_fused = is_plain and not _dropout_of(layer) if for_compiling else is_plain or bits_of(base)
            replace_forward(layer, _fused_forward if is_fused else _lean_forward)


def applies_its_adapter(layer: Any) -> bool:
    """Whether our adapter is active and not merged. If not, as under `disable_adapter()`, peft's own forward runs."""
    return not layer.disable_adapters and not layer.merged and layer.active_adapters == [ADAPTER]


def project(inputs: Tensor, *layers: Any) -> Sequence[Tensor]:
    """Returns each layer's output. Layers of one kind are computed together, and any others are called."""
    # Decoding gives a layer a forward of its own, which keeps its weights ready.
    if "forward" in vars(layers[0]):
        return [each(inputs) for each in layers]
    if not (parts := bases_and_adapted(layers)):
        return [project(inputs, each)[0] if type(each) is torch.nn.Linear else each(inputs) for each in layers]
    return _together(inputs, *parts)


def bases_and_adapted(layers: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]] | None:
    """Returns None unless the layers can be computed together."""
    if all(type(each) is torch.nn.Linear for each in layers):
        return layers, ()
    if all(type(each).forward is _fused_forward and applies_its_adapter(each) for each in layers):
        # Each adapter has a dropout mask of its own.
        has_dropout = any(each.training and _dropout_of(each) for each in layers)
        if not has_dropout and len({(each.r[ADAPTER], each.scaling[ADAPTER]) for each in layers}) == 1:
            return [each.base_layer for each in layers], layers
    return None


def _fused_forward(layer: Any, inputs: Tensor) -> Tensor:
    if not applies_its_adapter(layer):
        return layer.stock_forward(inputs)
    return _together(inputs, [layer.base_layer], [layer])[0]


def _lean_forward(layer: Any, inputs: Tensor) -> Tensor:
    if not applies_its_adapter(layer):
        return layer.stock_forward(inputs)
    rows = inputs.flatten(0, -2)
    narrow = F.linear(layer.lora_dropout[ADAPTER](rows), layer.lora_A[ADAPTER].weight) * layer.scaling[ADAPTER]
    return torch.addmm(layer.base_layer(rows), narrow, layer.lora_B[ADAPTER].weight.T).view(*inputs.shape[:-1], -1)


def _dropout_of(layer: Any) -> float:
    return getattr(layer.lora_dropout[ADAPTER], "p", 0.0)


def _together(inputs: Tensor, bases: Sequence[Any], adapted: Sequence[Any]) -> list[Tensor]:
    dtype = compute_dtype(inputs)
    weights = [each.weight.to(dtype) if type(each) is torch.nn.Linear else None for each in bases]
    biases = [None if each.bias is None else each.bias.to(dtype) for each in bases]
    ups = [each.lora_B[ADAPTER].weight for each in adapted]
    down, scale, dropout = None, 1.0, 0.0
    if adapted:
        downs = [each.lora_A[ADAPTER].weight for each in adapted]
        down = (torch.cat(downs) if downs[1:] else downs[0]).to(dtype)
        scale, dropout = adapted[0].scaling[ADAPTER], _dropout_of(adapted[0]) if adapted[0].training else 0.0
    quantized = tuple(base if weight is None else None for base, weight in zip(bases, weights, strict=True))
    rows = inputs.to(dtype).flatten(0, -2)
    fp8 = getattr(bases[0], "fp8", None) if bases[0].training else None
    outputs = _Projections.apply(quantized, fp8, scale, dropout, rows, down, *weights, *biases, *ups)
    return [each.view(*inputs.shape[:-1], -1) for each in outputs]


class _Projections(torch.autograd.Function):
    """`tensors` are each layer's weight, then its bias, and then its adapter's B. `down` stacks the adapters' A."""

    @staticmethod
    def forward(
        ctx: Any,
        quantized: tuple[Any, ...],
        fp8: Fp8Products | None,
        scale: float,
        dropout: float,
        rows: Tensor,
        down: Any,
        *tensors: Any,
    ) -> tuple[Tensor, ...]:
        weights, biases, ups = _in_thirds(tensors, len(quantized))
        if fp8:
            outputs = fp8.linears(rows, weights, biases)
        else:
            outputs = [
                linear(rows, weight, bias) if layer is None else layer(rows)
                for layer, weight, bias in zip(quantized, weights, biases, strict=True)
            ]
        narrow = mask = None
        ctx.up_dtypes, ups = [each.dtype for each in ups], [each.to(rows.dtype) for each in ups]
        if ups:
            dropped, mask = torch.native_dropout(rows, dropout, True) if dropout else (rows, None)
            narrow = scaled_linear(dropped, down, scale)  # [tokens, layers * rank]
            outputs = [*map(add_linear, outputs, narrow.chunk(len(ups), 1), ups)]
        needs_rows = bool(ups) or any(ctx.needs_input_grad[6 : 6 + len(weights)])
        ctx.save_for_backward(rows if needs_rows else None, down, narrow, mask, *weights, *ups)
        ctx.quantized, ctx.fp8, ctx.scale = quantized, fp8, scale / (1 - dropout)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        rows, down, narrow, mask, *matrices = ctx.saved_tensors
        weights, ups = matrices[: len(gradients)], matrices[len(gradients) :]
        needs_weights, needs_biases, _ = _in_thirds(ctx.needs_input_grad[6:], len(gradients))
        rows_grad, down_grad, up_grads = None, None, []
        if ups:
            parts = [scaled_linear(gradient, up.T, ctx.scale) for gradient, up in zip(gradients, ups, strict=True)]
            narrow_grad = torch.cat(parts, 1) if parts[1:] else parts[0]
            # This order of the product is the faster one. The cast also transposes it.
            up_grads = [
                linear(part.T, gradient.T).T.to(dtype, memory_format=torch.contiguous_format)
                for part, gradient, dtype in zip(narrow.chunk(len(ups), 1), gradients, ctx.up_dtypes, strict=True)
            ]
            down_grad = linear(narrow_grad.T, (rows if mask is None else rows * mask).T)
        if ctx.needs_input_grad[4]:
            add_product = ctx.fp8.add_linear if ctx.fp8 else add_linear
            if mask is not None:
                rows_grad = linear(narrow_grad, down.T).mul_(mask)
            for layer, weight, gradient in zip(ctx.quantized, weights, gradients, strict=True):
                matrix = weight if layer is None else dequantized_weight(layer).to(gradient.dtype)
                rows_grad = add_product(rows_grad, gradient, matrix.T)
            if ups and mask is None:
                rows_grad = add_linear(rows_grad, narrow_grad, down.T)
        weight_grads = [
            linear(each.T, rows.T) if is_needed else None
            for each, is_needed in zip(gradients, needs_weights, strict=True)
        ]
        bias_grads = [
            each.sum(0) if is_needed else None for each, is_needed in zip(gradients, needs_biases, strict=True)
        ]
        return None, None, None, None, rows_grad, down_grad, *weight_grads, *bias_grads, *up_grads


def _in_thirds(items: Sequence[Any], count: int) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
    return items[:count], items[count : 2 * count], items[2 * count :]
