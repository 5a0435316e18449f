"""The fast path of models with a task's head, and of encoder-decoders: their layers run without padding.

The model's own forward embeds the padded batch, so positions and heads stay as transformers has them. Its first layer
packs the tokens end to end, and attention keeps the rows apart. A call without `packing` runs the stock layers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from llmfoundry.models.activations import checkpointable_layers
from llmfoundry.models.attention.packed import PackedAttention, PackedRows
from llmfoundry.models.forwards import replace_forward
from llmfoundry.models.translator import TranslatorConfig, dropout

_ENCODERS = "bert", "camembert", "distilbert", "electra", "modernbert", "roberta", "xlm-roberta"
TYPES_WITH_HEADS = *_ENCODERS, "llama", "mistral", "qwen2", "qwen3"
ENCODER_DECODERS = "bart", "marian", "mbart", "mt5", "pegasus", "t5"

_ATTENTION = "llmfoundry_packed"
_NEEDS_MASKS = ContextVar("needs_masks", default=True)


class Packing:
    """The tokens that one stack of layers reads in a micro-batch."""

    def __init__(self, tokens: PackedRows, context: PackedRows | None = None, kept: PackedRows | None = None) -> None:
        """`context` are those that a decoder attends to. `kept` are those whose last states are read, if not all."""
        self.tokens, self._context, self.kept = tokens, context or tokens, kept or tokens

    @cached_property
    def self_attention(self) -> PackedAttention:
        return PackedAttention(self.tokens, self.tokens)

    @cached_property
    def cross_attention(self) -> PackedAttention:
        """In an encoder, the context is the tokens themselves."""
        return self.self_attention if self._context is self.tokens else PackedAttention(self.tokens, self._context)

    def run(self, model: Callable[..., Any], **inputs: Any) -> Any:
        """Calls a model or a stack of it on the padded batch."""
        with _without_masks():
            return model(**inputs, use_cache=False, packing=self)


def unpad_layers(model: Any) -> None:
    """Lets the model take `packing`. An encoder-decoder's stacks then return packed states, and other models padded."""
    if (kind := model.config.model_type) == TranslatorConfig.model_type:
        # Its layers take packed rows as they are.
        return
    for module in model.modules():
        if type(module) is torch.nn.Dropout:
            replace_forward(module, _dropout)
        elif type(module).__name__.endswith("T5Attention"):
            replace_forward(module, _t5_attention)
        # T5's stacks, and the modules that peft trains whole, have copies of the config.
        if isinstance(config := vars(module).get("config"), transformers.PreTrainedConfig):
            config._attn_implementation = _ATTENTION
    *layers, last = checkpointable_layers(model)
    for layer in layers:
        replace_forward(layer, _layer)
    replace_forward(last, _layer if kind in ENCODER_DECODERS else _last_layer)


def _layer(layer: Any, states: Tensor, *others: Any, **named: Any) -> Any:
    if packing := named.get("packing"):
        states = packing.tokens.pack(states)
        if rotation := named.get("position_embeddings"):
            named["position_embeddings"] = tuple(each.index_select(1, packing.tokens.positions) for each in rotation)
    return layer.stock_forward(states, *others, **named)


def _last_layer(layer: Any, states: Tensor, *others: Any, **named: Any) -> Tensor:
    if not (packing := named.get("packing")):
        return layer.stock_forward(states, *others, **named)
    if packing.kept is not packing.tokens and (on_kept := _ON_KEPT_TOKENS.get(_names_in(layer))):
        return packing.kept.pad(on_kept(layer, packing.tokens.pack(states), packing))
    return packing.tokens.pad(_layer(layer, states, *others, **named))


def _names_in(layer: Any) -> tuple[str, ...]:
    return tuple(name for name, _ in layer.named_children())


def _bert_layer(layer: Any, states: Tensor, packing: Packing) -> Tensor:
    own = layer.attention.self
    kept, attended = _attend_from_kept(own, (own.query, own.key, own.value), states, packing)
    return layer.feed_forward_chunk(layer.attention.output(attended, kept))


def _distilbert_layer(layer: Any, states: Tensor, packing: Packing) -> Tensor:
    own = layer.attention
    kept, attended = _attend_from_kept(own, (own.q_lin, own.k_lin, own.v_lin), states, packing)
    kept = layer.sa_layer_norm(own.out_lin(attended) + kept)
    return layer.output_layer_norm(layer.ffn(kept) + kept)


# No token reads another after the last attention, so those that the head does not read need only keys and values.
_ON_KEPT_TOKENS = {
    ("attention", "intermediate", "output"): _bert_layer,
    ("attention", "sa_layer_norm", "ffn", "output_layer_norm"): _distilbert_layer,
}


def _attend_from_kept(attention: Any, layers: Any, states: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
    """Returns the kept tokens' states, and their heads' outputs. `layers` give the queries, keys and values."""
    kept = states.index_select(1, packing.kept.indices_in(packing.tokens))
    query, key, value = (
        layer(inputs).unflatten(2, (-1, attention.attention_head_size)).transpose(1, 2)
        for layer, inputs in zip(layers, (kept, states, states), strict=True)
    )
    attend = PackedAttention(packing.kept, packing.tokens)
    return kept, attend(query, key, value, attention.dropout.p * attention.training).flatten(2)


def _t5_attention(attention: Any, states: Tensor, *others: Any, **named: Any) -> Any:
    """Left to itself, T5 would make a bias for each pair of the packed tokens. A row needs one by position."""
    if (packing := named.get("packing")) and named["position_bias"] is None:
        width, has_bias = packing.tokens.mask.shape[1], attention.has_relative_attention_bias
        named["position_bias"] = attention.compute_bias(width, width) if has_bias else states.new_zeros(1, 1, 1, 1)
    return attention.stock_forward(states, *others, **named)


def _dropout(module: Any, values: Tensor) -> Tensor:
    return dropout(values, module.p * module.training)


def _attention(module: Any, *tensors: Any, packing: Packing | None = None, **options: Any) -> tuple[Tensor, None]:
    if not packing:
        return sdpa_attention_forward(module, *tensors, **options)
    query, key, value, _ = tensors
    attend = packing.self_attention if module.is_causal else packing.cross_attention
    scale, window, bias = map(options.get, ("scaling", "sliding_window", "position_bias"))
    return attend(query, key, value, options["dropout"], module.is_causal, scale, window, bias), None


def _mask(**arguments: Any) -> Tensor | None:
    return sdpa_mask(**arguments) if _NEEDS_MASKS.get() else None


@contextmanager
def _without_masks() -> Iterator[None]:
    """A model's masks for the padded batch would go unread, and making them waits for the device."""
    token = _NEEDS_MASKS.set(False)
    try:
        yield
    finally:
        _NEEDS_MASKS.reset(token)


transformers.AttentionInterface.register(_ATTENTION, _attention)
transformers.AttentionMaskInterface.register(_ATTENTION, _mask)
