"""Qwen3-Next's and Qwen3.5's decoder layer over a forest, with the fused operations of Llama's.

Their attention has a gate, and keeps its own forward.
"""

from typing import Any

from peft.utils import ModulesToSaveWrapper
from torch import Tensor

from llmfoundry.models.forwards import replace_forward
from llmfoundry.models.fused.layers import fuse_mlps, rms_norm, swiglu
from llmfoundry.models.fused.lora import project


def fuse_hybrid_layers(decoder: Any) -> bool:
    """Returns whether it could. If so the decoder takes `kept_tokens`, and returns only their states."""
    # peft wraps a module that is trained whole.
    if any(isinstance(each, ModulesToSaveWrapper) for layer in decoder.layers for each in (layer, _mixer_of(layer))):
        return False
    for module in decoder.modules():
        kind = type(module).__name__
        if kind.endswith("RMSNorm"):
            replace_forward(module, _zero_centred_norm)
        elif kind.endswith("RMSNormGated"):
            replace_forward(module, _gated_norm)
        elif kind.endswith("GatedDeltaNet"):
            module.project = project
    fuse_mlps(decoder)
    for layer in decoder.layers:
        replace_forward(layer, _layer)
    return True


def _mixer_of(layer: Any) -> Any:
    return layer.linear_attn if hasattr(layer, "linear_attn") else layer.self_attn


def _zero_centred_norm(norm: Any, states: Tensor) -> Tensor:
    return rms_norm(states, 1 + norm.weight.float(), norm.eps)


def _gated_norm(norm: Any, states: Tensor, gate: Tensor) -> Tensor:
    return swiglu(gate.to(states.dtype), rms_norm(states, norm.weight, norm.variance_epsilon))


def _layer(layer: Any, states: Tensor, *, kept_tokens: Tensor | None = None, **arguments: Any) -> Tensor:
    if "attention_plan" not in arguments:
        return layer.stock_forward(states, **arguments)
    mixer = _mixer_of(layer)
    mixed = mixer(layer.input_layernorm(states), **arguments)
    states = states + (mixed[0] if isinstance(mixed, tuple) else mixed)
    if kept_tokens is not None and mixer.layer_idx == mixer.config.num_hidden_layers - 1:
        # After the last mixer, no token is read by another.
        states = states.index_select(1, kept_tokens)
    return states + layer.mlp(layer.post_attention_layernorm(states))
