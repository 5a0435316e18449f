"""Llama's decoder layer over a forest, with fused operations. It reads the model's own weights, which keep their names.

RMSNorm, the rotary embedding and SwiGLU take fewer passes than under autograd, and keep less for backward.
`compile: true` does not use it, because the compiler then fuses the stock layer by itself.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from peft.utils import ModulesToSaveWrapper
from torch import Tensor

from llmfoundry.models.attention.forest import forest_attention
from llmfoundry.models.families import FAMILIES
from llmfoundry.models.forwards import replace_forward
from llmfoundry.models.fused.lora import project


def fuse_layers(decoder: Any) -> bool:
    """Returns whether it could. If so the decoder takes `kept_tokens`, and returns only their states."""
    if not can_fuse_layers(decoder):
        return False
    fuse_norms(decoder)
    fuse_mlps(decoder)
    for layer in decoder.layers:
        replace_forward(layer, _layer)
    return True


def fuse_norms(model: torch.nn.Module) -> None:
    """T5's LayerNorm is an RMSNorm too."""
    for module in model.modules():
        if type(module).__name__.endswith(("RMSNorm", "T5LayerNorm")):
            replace_forward(module, _norm)


def fuse_mlps(decoder: Any) -> None:
    for module in decoder.modules():
        if is_swiglu(module, decoder.config):
            replace_forward(module, _mlp)


def can_fuse_layers(decoder: Any) -> bool:
    """peft wraps a module that is trained whole."""
    parts = (each for layer in decoder.layers for each in (layer, layer.self_attn))
    return not any(isinstance(each, ModulesToSaveWrapper) for each in parts)


def is_swiglu(module: Any, architecture: Any) -> bool:
    return type(module).__name__.endswith("MLP") and architecture.hidden_act == "silu"


def _norm(norm: Any, states: Tensor) -> Tensor:
    return rms_norm(states, norm.weight, norm.variance_epsilon)


def _mlp(mlp: Any, states: Tensor) -> Tensor:
    gate, up = project(states, mlp.gate_proj, mlp.up_proj)
    return project(swiglu(gate, up, getattr(mlp, "pointwise", None)), mlp.down_proj)[0]


def _layer(layer: Any, states: Tensor, *, kept_tokens: Tensor | None = None, **arguments: Any) -> Tensor:
    if "attention_plan" not in arguments:
        return layer.stock_forward(states, **arguments)
    attention = layer.self_attn
    attended = _attend(attention, layer.input_layernorm(states), **arguments)
    if kept_tokens is not None and attention.layer_idx == attention.config.num_hidden_layers - 1:
        # After the last attention, no token is read by another.
        states, attended = states.index_select(1, kept_tokens), attended.index_select(1, kept_tokens)
    states = states + project(attended, attention.o_proj)[0]
    return states + layer.mlp(layer.post_attention_layernorm(states))


def _attend(
    attention: Any, states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: None, **others: Any
) -> Tensor:
    """Returns the heads' outputs side by side, before the output projection."""
    projections = project(states, attention.q_proj, attention.k_proj, attention.v_proj)
    query, key, value = (each.unflatten(2, (-1, attention.head_dim)) for each in projections)
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    if getattr(attention, "use_rope", True):
        cos, sin = (each[:, :, None].to(value.dtype) for each in position_embeddings)
        query, key = (rotate(each, cos, sin, getattr(attention, "pointwise", None)) for each in (query, key))
    config = attention.config
    holder_of_window = config if FAMILIES[config.model_type].has_window_in_config else attention
    attended, _ = forest_attention(
        attention,
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attention_mask,
        scaling=attention.scaling,
        sliding_window=getattr(holder_of_window, "sliding_window", None),
        dropout=attention.attention_dropout if attention.training else 0.0,
        **others,
    )
    return attended.flatten(2)


def rms_norm(values: Tensor, weight: Tensor, eps: float) -> Tensor:
    weight = weight.to(values.dtype)
    if values.is_cpu:
        return _RMSNorm.apply(values, weight, eps)
    # The fused kernel computes in fp32 by itself. Autocast would write that copy out, and keep it.
    with torch.autocast(values.device.type, enabled=False):
        return F.rms_norm(values, weight.shape, weight, eps)


def rotate(values: Tensor, cos: Tensor, sin: Tensor, pointwise: "Pointwise | None" = None) -> Tensor:
    """Turns each feature in the first half of a head together with its partner in the second."""
    return _Rotation.apply(values, cos, sin, (pointwise or POINTWISE).turned)


def swiglu(gate: Tensor, up: Tensor, pointwise: "Pointwise | None" = None) -> Tensor:
    return _SwiGLU.apply(gate, up, pointwise or POINTWISE)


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
    def forward(ctx: Any, values: Tensor, cos: Tensor, sin: Tensor, turned: Callable[..., Tensor]) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.turned = turned
        return turned(values, cos, sin, False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.turned(gradient, *ctx.saved_tensors, True), None, None, None


def _turned(values: Tensor, cos: Tensor, sin: Tensor, is_backward: bool) -> Tensor:
    direction = -1 if is_backward else 1
    # A gradient may come in another layout, and would then be copied again for the next product.
    turned, half = torch.mul(values, cos, out=values.new_empty(values.shape)), values.shape[-1] // 2
    turned[..., :half].addcmul_(values[..., half:], sin[..., :half], value=-direction)
    turned[..., half:].addcmul_(values[..., :half], sin[..., half:], value=direction)
    return turned


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, pointwise: "Pointwise") -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.pointwise = pointwise
        return pointwise.gated(gate, up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.pointwise.gradients_of_gated(gradient, *ctx.saved_tensors), None


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


def _gradients_of_gated(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    gate_grad = gradient * up
    torch.ops.aten.silu_backward.grad_input(gate_grad, gate, grad_input=gate_grad)
    return gate_grad, F.silu(gate).mul_(gradient)


class Pointwise(NamedTuple):
    """The functions that take several passes as they are, and one once compiled. A module may have its own."""

    turned: Callable[..., Tensor]
    gated: Callable[..., Tensor]
    gradients_of_gated: Callable[..., tuple[Tensor, Tensor]]


POINTWISE = Pointwise(_turned, _gated, _gradients_of_gated)
