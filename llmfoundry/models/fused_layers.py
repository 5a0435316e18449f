"""Llama's decoder layer over a forest, with fused operations. It reads the model's own weights, which keep their names.

A compiled run does not use it, because the compiler fuses the stock layer by itself.
"""

from typing import Any

from peft.utils import ModulesToSaveWrapper
from torch import Tensor

from llmfoundry.models.attention import forest_attention
from llmfoundry.models.elementwise import rms_norm, rotate, swiglu
from llmfoundry.models.families import FAMILIES
from llmfoundry.models.forwards import replace_forward
from llmfoundry.models.fused_lora import project


def fuse_layers(decoder: Any) -> bool:
    """Returns whether the decoder has such layers. If so it takes `kept_tokens`, and returns only their states."""
    if not FAMILIES[decoder.config.model_type].has_llama_layers:
        return False
    layers = list(decoder.layers)
    # peft wraps a module that is trained whole.
    if any(isinstance(each, ModulesToSaveWrapper) for layer in layers for each in (layer, layer.self_attn)):
        return False
    for module in decoder.modules():
        kind = type(module).__name__
        if kind.endswith("RMSNorm"):
            replace_forward(module, _norm)
        elif kind.endswith("MLP") and decoder.config.hidden_act == "silu":
            replace_forward(module, _mlp)
    for layer in layers:
        replace_forward(layer, _layer)
    return True


def _norm(norm: Any, states: Tensor) -> Tensor:
    return rms_norm(states, norm.weight, norm.variance_epsilon)


def _mlp(mlp: Any, states: Tensor) -> Tensor:
    return project(swiglu(*project(states, mlp.gate_proj, mlp.up_proj)), mlp.down_proj)[0]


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
        query, key = rotate(query, cos, sin), rotate(key, cos, sin)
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
