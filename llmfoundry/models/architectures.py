"""Which models the fast path covers, and what it has to know of each."""

from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from llmfoundry.config.model import ModelSpec
from llmfoundry.models.capabilities import FAST_PATH, Capabilities

# Types whose tokens meet only in attention, and that hand their window and soft-cap to the attention function. That
# function gets no mask, so on another type it could be silently wrong. Each is tested against its stock forward.
DENSE_TYPES = frozenset(
    {"gemma2", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "phi3", "qwen2", "qwen3", "smollm3"}
)
# A micro-batch reaches only some of the parameters of these: some experts, or not the vision tower.
SPARSE_TYPES = frozenset({"gemma3", "mixtral", "qwen3_moe"})
FAST_TYPES = DENSE_TYPES | SPARSE_TYPES

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


def capabilities_of(spec: ModelSpec, architecture: Any) -> Capabilities:
    """Return what can be skipped for a causal model under these settings."""
    reason = _obstacle_to_fast_path(spec, architecture)
    return Capabilities(limited_because=reason) if reason else FAST_PATH


def _obstacle_to_fast_path(spec: ModelSpec, architecture: Any) -> str | None:
    text = architecture.get_text_config()
    if not spec.fast_path:
        return "fast_path is false"
    if spec.ort:
        return "ONNX Runtime runs the stock forward"
    if wants_router_loss(spec):
        return "the router's auxiliary loss counts every token"
    if others := sorted(set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS):
        return f"{architecture.model_type} also mixes tokens in {others[0]} layers"
    if architecture.model_type not in FAST_TYPES:
        return f"the fast path does not cover {architecture.model_type}"
    if spec.model.trust_remote_code and getattr(architecture, "auto_map", None):
        return "the model brings its own code"
    return None


def sees_later_tokens(architecture: Any) -> bool:
    """transformers has a causal class for most such models. They would learn to copy, with a loss that looks fine."""
    text = architecture.get_text_config()
    is_encoder = text.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(text, "is_decoder", False)
    is_bidirectional = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    return is_encoder or is_bidirectional or not getattr(text, "is_causal", True)


def has_own_head(architecture: Any) -> bool:
    """The later T5s. Their config always says that the head is tied, and loading finds that it is not."""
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
    """These were trained in bf16, and their activations are known to pass the largest fp16 number."""
    return architecture.model_type in ("gemma3", "gemma3_text", "longt5", "mt5", "t5", "umt5")


def head_shape(architecture: Any) -> tuple[int, int, int]:
    """The heads of the queries, those of the keys, and the size of each."""
    text = architecture.get_text_config()
    heads = text.num_attention_heads
    size = getattr(text, "head_dim", None) or text.hidden_size // heads
    return heads, getattr(text, "num_key_value_heads", None) or heads, size
