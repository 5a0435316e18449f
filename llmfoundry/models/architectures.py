"""Facts about a model that can be read from its transformers config."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from llmfoundry.config.model import ModelSpec
from llmfoundry.models.families import is_dense


def sees_later_tokens(architecture: Any) -> bool:
    """Whether attention is bidirectional.

    transformers has a causal class for most such models. They would learn to copy, with a loss that looks fine.
    """
    text = architecture.get_text_config()
    is_encoder = text.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(text, "is_decoder", False)
    is_bidirectional = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    return is_encoder or is_bidirectional or not getattr(text, "is_causal", True)


def has_own_head(architecture: Any) -> bool:
    """Whether the head is untied although the config says that it is tied, as in the later T5 models."""
    return architecture.model_type in ("mt5", "umt5") or getattr(architecture, "scale_decoder_outputs", None) is False


def layer_drop_settings(architecture: Any) -> list[str]:
    return [name for name, share in vars(architecture).items() if name.endswith("layerdrop") and share]


def wants_router_loss(spec: ModelSpec) -> bool:
    return bool(spec.model.config_overrides.get("output_router_logits"))


def short_context(architecture: Any) -> int | None:
    """Under longrope, one sequence that is longer than this changes the frequencies of its whole micro-batch."""
    rope = getattr(architecture.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def has_attention_dropout(architecture: Any) -> bool:
    return any(getattr(architecture.get_text_config(), name, 0) for name in ("attention_dropout", "attn_pdrop"))


def attention_cap(architecture: Any) -> float | None:
    return getattr(architecture.get_text_config(), "attn_logit_softcapping", None)


def overflows_in_fp16(architecture: Any) -> bool:
    """Whether this type was trained in bf16, and its activations are known to pass the largest fp16 number."""
    return architecture.model_type in ("gemma3", "gemma3_text", "longt5", "mt5", "t5", "umt5")


def head_shape(architecture: Any) -> tuple[int, int, int]:
    """Return the numbers of query heads and of key heads, and their size. Where layers differ, it is the last one's."""
    text = architecture.get_text_config()
    if getattr(text, "is_heterogeneous", False):
        text = text.per_layer_config[-1]
    heads = text.num_attention_heads
    size = getattr(text, "head_dim", None) or text.hidden_size // heads
    return heads, getattr(text, "num_key_value_heads", None) or heads, size


def repeated_layers(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yields the repeated layers of a model, which are the items of its outermost `ModuleList`s."""
    for child in module.children():
        yield from child if isinstance(child, torch.nn.ModuleList) else repeated_layers(child)


def untied_embeddings(model: Any) -> torch.nn.Module | None:
    """Returns a dense model's input embeddings, which only their own forward reads, unless the head shares them."""
    if not is_dense(model.config):
        return None
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    return embeddings if head and set(head.parameters()).isdisjoint(embeddings.parameters()) else None
