"""What has to be known of each model type: the table of tested causal types, and facts from transformers' configs.

Forest attention gets no mask, and some models mix tokens outside attention, so a type that nobody has looked at could
be silently wrong on a forest. A line of the table therefore needs a case in `tests/support/families.py`, which is
compared with the type's stock forward.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from llmfoundry.config.schema.model import ModelSpec


@dataclass(frozen=True)
class ImageTokens:
    """How a text model treats the tokens of an image. By default they differ from text only in their embeddings."""

    has_mrope: bool = False
    """Each has three rotary positions, two of which follow its row and column."""

    two_way_layers: Literal["all", "sliding"] | None = None
    """In these layers they also see the image's later tokens."""

    is_two_way_in_config: bool = False
    """They do so only if the config's `use_bidirectional_attention` is `vision`."""

    reads_padding: bool = False
    """It looks up the padding's id in place of that of any image, video or audio token."""


@dataclass(frozen=True)
class Family:
    title: str

    is_dense: bool = False
    """It has no experts, towers or recurrent layers, so all its parameters are used and its layers can be compiled."""

    has_llama_layers: bool = False
    """Its layers are Llama's, but for a window, norms of queries and keys, layers without rotation, or experts."""

    has_qwen3_next_layers: bool = False
    """Its layers are Qwen3-Next's, with gated delta nets or gated attention, and with or without experts."""

    has_window_in_config: bool = False
    """Such a layer reads its window from the config. The others have it as an attribute, or have none."""

    recurrent_layer: str | None = None
    """The end of the class name of a layer whose output depends on all earlier tokens, without being attention."""

    convolution_layer: str | None = None
    """The end of the class name of a layer that sees earlier tokens only through its short convolution."""

    special_attention: str | None = None
    """What its attention has that the FlashAttention and FlexAttention plans do not compute."""

    has_chunked_attention: bool = False

    ignores_logit_cap: bool = False
    """Its text config may name a soft-cap for the logits, which this class does not apply."""

    no_forest_because: str | None = None

    unadapted_layers: str | None = None
    """A part of the names of layers whose adapters peft would save and could not load again."""

    images: ImageTokens | None = None
    """For a type with a tower, if its images are tested on a forest. Otherwise they take the padded path."""

    @property
    def has_fused_layers(self) -> bool:
        return self.has_llama_layers or self.has_qwen3_next_layers


_DELTA, _CONVOLUTION = "GatedDeltaNet", "ShortConv"
_LATENT, _SINKS, _TWO_SIZES = "latent attention", "attention sinks", "two head sizes"
_INDEXER = "its attention picks keys with an indexer, which does not support a forest"
# transformers' renaming of the published weights also hits the names in an adapter.
_MISTRAL_LARGE_4 = Family("Mistral Large 4", no_forest_because=_INDEXER, unadapted_layers="experts.")
_LLAMA_4 = Family("Llama 4", special_attention="chunked attention", has_chunked_attention=True)
_PLAIN, _MROPE = ImageTokens(), ImageTokens(has_mrope=True)
_GEMMA_4_IMAGES = ImageTokens(two_way_layers="sliding", is_two_way_in_config=True, reads_padding=True)

# A model with a vision or audio tower has two types, and both must be listed: its own, and that of its text model.
FAMILIES = {
    "deepseek_v3": Family("DeepSeek-V3", special_attention=_LATENT),
    "deepseek_v32": Family("DeepSeek-V3.2", no_forest_because=_INDEXER),
    "deepseek_v4": Family("DeepSeek-V4", no_forest_because=_INDEXER),
    "falcon_h1": Family("Falcon-H1", recurrent_layer="FalconH1Mixer"),
    "gemma2": Family("Gemma 2", is_dense=True),
    "gemma3": Family("Gemma 3", ignores_logit_cap=True, images=ImageTokens(two_way_layers="all")),
    "gemma3_text": Family("Gemma 3", is_dense=True),
    "gemma4": Family("Gemma 4", special_attention=_TWO_SIZES, images=_GEMMA_4_IMAGES),
    "gemma4_text": Family("Gemma 4", special_attention=_TWO_SIZES),
    "gemma4_unified": Family("Gemma 4", special_attention=_TWO_SIZES),
    "gemma4_unified_text": Family("Gemma 4", special_attention=_TWO_SIZES),
    "glm4": Family("GLM-4", is_dense=True),
    "glm4_moe": Family("GLM-4 MoE"),
    "glm4_moe_lite": Family("GLM-4 MoE Lite", special_attention=_LATENT),
    "glm5_next": Family("GLM-5 Next", no_forest_because=_INDEXER),
    "glm5_next_text": Family("GLM-5 Next", no_forest_because=_INDEXER),
    "glm_moe_dsa": Family("GLM-5", no_forest_because=_INDEXER),
    "gpt2": Family("GPT-2", is_dense=True),
    "gpt_neox": Family("GPT-NeoX", is_dense=True),
    "gpt_oss": Family("gpt-oss", special_attention=_SINKS),
    "granite": Family("Granite", is_dense=True),
    "granite_swa": Family("Granite SWA", special_attention=_SINKS),
    "granitemoe": Family("Granite MoE"),
    "granitemoe_swa": Family("Granite SWA", special_attention=_SINKS),
    "granitemoehybrid": Family("Granite 4", recurrent_layer="MambaLayer"),
    "idefics3": Family("Idefics3", images=_PLAIN),
    "lfm2": Family("LFM2", convolution_layer=_CONVOLUTION),
    "lfm2_moe": Family("LFM2", convolution_layer=_CONVOLUTION),
    "lfm3": Family("LFM3", convolution_layer=_CONVOLUTION),
    "llama": Family("Llama", is_dense=True, has_llama_layers=True),
    "llama4": _LLAMA_4,
    "llama4_text": _LLAMA_4,
    "ministral": Family("Ministral", is_dense=True, has_llama_layers=True),
    "ministral3": Family("Ministral 3", is_dense=True),
    "mistral": Family("Mistral", is_dense=True, has_llama_layers=True, has_window_in_config=True),
    "mistral3": Family("Mistral 3", images=_PLAIN),
    "mistral4": Family("Mistral 4", special_attention=_LATENT),
    "mistral_large4": _MISTRAL_LARGE_4,
    "mistral_large4_text": _MISTRAL_LARGE_4,
    "mixtral": Family("Mixtral", has_llama_layers=True, has_window_in_config=True),
    "nemotron_h": Family("Nemotron-H", recurrent_layer="Mamba2Mixer"),
    "olmo2": Family("OLMo 2", is_dense=True),
    "olmo3": Family("OLMo 3", is_dense=True),
    "olmo_hybrid": Family("OLMo Hybrid", recurrent_layer=_DELTA),
    "phi3": Family("Phi-3", is_dense=True),
    "qwen2": Family("Qwen2", is_dense=True, has_llama_layers=True),
    "qwen2_5_vl": Family("Qwen2.5-VL", images=_MROPE),
    "qwen2_5_vl_text": Family("Qwen2.5-VL", has_llama_layers=True),
    "qwen2_vl": Family("Qwen2-VL", images=_MROPE),
    "qwen2_vl_text": Family("Qwen2-VL", has_llama_layers=True),
    "qwen3": Family("Qwen3", is_dense=True, has_llama_layers=True),
    "qwen3_5": Family("Qwen3.5", recurrent_layer=_DELTA, has_qwen3_next_layers=True, images=_MROPE),
    "qwen3_5_moe": Family("Qwen3.5 MoE", recurrent_layer=_DELTA, has_qwen3_next_layers=True, images=_MROPE),
    "qwen3_5_moe_text": Family("Qwen3.5 MoE", recurrent_layer=_DELTA, has_qwen3_next_layers=True),
    "qwen3_5_text": Family("Qwen3.5", recurrent_layer=_DELTA, has_qwen3_next_layers=True),
    "qwen3_moe": Family("Qwen3 MoE", has_llama_layers=True),
    "qwen3_next": Family("Qwen3-Next", recurrent_layer=_DELTA, has_qwen3_next_layers=True),
    "qwen3_vl": Family("Qwen3-VL", images=_MROPE),
    "qwen3_vl_moe": Family("Qwen3-VL MoE", images=_MROPE),
    "qwen3_vl_moe_text": Family("Qwen3-VL MoE", has_llama_layers=True),
    "qwen3_vl_text": Family("Qwen3-VL", has_llama_layers=True),
    "qwen4": Family("Qwen4", no_forest_because=_INDEXER),
    "qwen4_moe": Family("Qwen4 MoE", no_forest_because=_INDEXER),
    "qwen4_moe_text": Family("Qwen4 MoE", no_forest_because=_INDEXER),
    "qwen4_text": Family("Qwen4", no_forest_because=_INDEXER),
    "smollm3": Family("SmolLM3", is_dense=True, has_llama_layers=True),
    "smolvlm": Family("SmolVLM", images=_PLAIN),
}


def is_dense(architecture: Any) -> bool:
    return architecture.model_type in FAMILIES and FAMILIES[architecture.model_type].is_dense


def family_of(architecture: Any) -> Family | None:
    """Return the family of a config's text model, or None if that or the model around it has not been tested."""
    return FAMILIES.get(architecture.get_text_config().model_type) if architecture.model_type in FAMILIES else None


def image_tokens_of(architecture: Any) -> ImageTokens | None:
    """Returns None if this model's images cannot be read on a forest."""
    images = FAMILIES[architecture.model_type].images if family_of(architecture) else None
    if images and images.is_two_way_in_config and architecture.text_config.use_bidirectional_attention != "vision":
        return replace(images, two_way_layers=None)
    return images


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


def has_changing_rope(architecture: Any) -> bool:
    """Whether each forward reads the greatest position, to choose the rotary frequencies. Layers may differ in that."""
    rope = getattr(architecture.get_text_config(), "rope_parameters", None) or {}
    kinds = (each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict))
    return any(kind in ("dynamic", "longrope") for kind in kinds)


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
