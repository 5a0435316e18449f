"""The model's layers as a decoding step runs them: on a few tokens, hundreds of times, with weights that do not change.

Such a step takes as long to call its operations as to compute them. So all that does not depend on the tokens is done
in the first step, and Llama's layer is written with the fewest operations.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llmfoundry.models.families import family_of
from llmfoundry.models.fused.layers import can_fuse_layers, is_swiglu, rms_norm
from llmfoundry.models.fused.lora import bases_and_adapted
from llmfoundry.models.fused.matmul import compute_dtype
from llmfoundry.models.generation.cache import KeyValueCache
from llmfoundry.models.generation.footprint import has_room_for_copies
from llmfoundry.models.generation.projections import Packing, Projection, projection
from llmfoundry.models.runner import ModelRunner
from llmfoundry.utils.memory import free_bytes

# Packing the weights and unpacking them takes as long as it saves in about ten steps, and most replies end early.
_FEWEST_STEPS_PACKED = 32


@contextmanager
def decoding_layers(runner: ModelRunner, device: torch.device, rows: int, most_steps: int) -> Iterator[None]:
    """In this block the model can do nothing but decode, on a forest or as an encoder-decoder."""
    head, family = runner.model.get_output_embeddings(), family_of(runner.model.config)
    with ExitStack() as stack:
        if _can_keep_weights(runner, device):
            packs = most_steps >= _FEWEST_STEPS_PACKED
            linears = [*_linears(head)]
            decoder = runner.forest.decoder if runner.forest else None
            if decoder is None:
                linears = [*_linears(runner.model)]
            elif family and family.has_llama_layers and can_fuse_layers(decoder):
                rotation = _Rotation()
                for layer in decoder.layers:
                    # An engine that has a hook on a layer looks after its weights.
                    packing = Packing(rows, stack) if packs and not layer._forward_pre_hooks else None
                    stack.enter_context(_with_forward(layer, partial(_LlamaLayer, layer, rotation, packing)))
            else:
                linears += _linears(decoder)
            # Other code may read these layers' weights, so they are never moved.
            for linear in linears:
                stack.enter_context(
                    _with_forward(linear, partial(_linear, linear, Packing(rows, None) if packs else None))
                )
        yield


def _can_keep_weights(runner: ModelRunner, device: torch.device) -> bool:
    """ZeRO-3 gathers a weight only for a call of its own module."""
    weights = [*runner.parameters()]
    if any(hasattr(each, "ds_id") for each in weights):
        return False
    in_fp32 = sum(each.numel() for each in weights if each.dtype == torch.float32)
    return not torch.is_autocast_enabled(device.type) or has_room_for_copies(in_fp32, free_bytes(device))


def _linears(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    if bases_and_adapted([module]):
        yield module
    else:
        for child in module.children():
            yield from _linears(child)


@contextmanager
def _with_forward(module: Any, build: Callable[[torch.dtype], Callable[..., Tensor]]) -> Iterator[None]:
    """The forward is built in its first call, when an engine has gathered the module's weights."""

    def first(inputs: Tensor, **arguments: Any) -> Tensor:
        module.forward = build(compute_dtype(inputs))
        return module.forward(inputs, **arguments)

    own, module.forward = vars(module).get("forward"), first
    try:
        yield
    finally:
        del module.forward
        if own:
            module.forward = own


def _linear(layer: Any, packing: Packing | None, dtype: torch.dtype) -> Projection:
    project = projection([layer], dtype, packing)
    return lambda inputs: project(inputs.flatten(0, -2)).unflatten(0, inputs.shape[:-1])


class _Rotation:
    """The rotary embedding. Its factors are prepared once for all layers of a step."""

    _embeddings: Tensor | None = None

    def __call__(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """`heads` is [rows, heads, head_dim]."""
        half = heads.shape[2] // 2
        if cos is not self._embeddings:
            self._embeddings, signed = cos, torch.cat([-sin[..., :half], sin[..., half:]], 2)
            self._cos, self._sin = (each[0, :, None].to(heads.dtype) for each in (cos, signed))
        return (heads * self._cos).addcmul_(heads.roll(half, 2), self._sin)


class _LlamaLayer:
    def __init__(self, layer: Any, rotation: _Rotation, packing: Packing | None, dtype: torch.dtype) -> None:
        def together(*layers: Any) -> Projection:
            return projection(layers, dtype, packing)

        attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
        self._first_norm, self._second_norm = _norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)
        self._inputs = together(attention.q_proj, attention.k_proj, attention.v_proj)
        self._output = together(attention.o_proj)
        self._head_norms = (_norm(attention.q_norm), _norm(attention.k_norm)) if hasattr(attention, "q_norm") else None
        self._rotation = rotation if getattr(attention, "use_rope", True) else None
        self._scale, self._head_size = attention.scaling, attention.head_dim
        self._heads = config.num_attention_heads, config.num_key_value_heads
        self._mlp: Projection = lambda rows: mlp(rows[None])[0]
        if is_swiglu(mlp, config):
            self._mlp = partial(_swiglu, together(mlp.gate_proj, mlp.up_proj), together(mlp.down_proj))

    def __call__(
        self, states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_plan: KeyValueCache, **_: Any
    ) -> Tensor:
        rows, (queries, keys) = states.squeeze(0), self._heads
        heads = self._inputs(self._first_norm(rows)).view(-1, queries + 2 * keys, self._head_size)
        both, value = heads.split_with_sizes((queries + keys, keys), 1)
        if self._head_norms:
            parts = zip(self._head_norms, both.split_with_sizes(self._heads, 1), strict=True)
            both = torch.cat([norm(each) for norm, each in parts], 1).to(value.dtype)
        if self._rotation:
            both = self._rotation(both, *position_embeddings)
        query, key = both.split_with_sizes(self._heads, 1)
        rows = rows + self._output(attention_plan.attend(query, key, value, self._scale))
        return rows.add_(self._mlp(self._second_norm(rows))).unsqueeze(0)


def _swiglu(gate_and_up: Projection, down: Projection, rows: Tensor) -> Tensor:
    gate, up = gate_and_up(rows).chunk(2, 1)
    return down(F.silu(gate).mul_(up))


def _norm(norm: Any) -> Callable[[Tensor], Tensor]:
    # peft wraps a norm that is trained.
    if not type(norm).__name__.endswith("RMSNorm"):
        return norm
    weight, eps = norm.weight, norm.variance_epsilon
    if not weight.is_cpu:
        return partial(rms_norm, weight=weight, eps=eps)
    # For so few tokens, one call is faster than few passes.
    return lambda values: torch.rms_norm(values, weight.shape, weight.to(values.dtype), eps)
