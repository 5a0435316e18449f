"""The causal model types that are tested, and what has to be known of each.

Forest attention gets no mask, and some models mix tokens outside attention, so a type that nobody has looked at could
be silently wrong on a forest. A line here therefore needs a case in `tests/tiny_models.py`, which is compared with the
type's stock forward.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    title: str

    is_dense: bool = False
    """It has no experts, towers or recurrent layers, so all its parameters are used and its layers can be compiled."""

    has_llama_layers: bool = False
    """Its layers are Llama's, but for a window, norms of queries and keys, layers without rotation, or experts."""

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


_DELTA, _CONVOLUTION = "GatedDeltaNet", "ShortConv"
_LATENT, _SINKS, _TWO_SIZES = "latent attention", "attention sinks", "two head sizes"
_INDEXER = "its attention picks keys with an indexer, which does not support a forest"
# transformers' renaming of the published weights also hits the names in an adapter.
_MISTRAL_LARGE_4 = Family("Mistral Large 4", no_forest_because=_INDEXER, unadapted_layers="experts.")
_LLAMA_4 = Family("Llama 4", special_attention="chunked attention", has_chunked_attention=True)

# A model with a vision or audio tower has two types, and both must be listed: its own, and that of its text model.
FAMILIES = {
    "deepseek_v3": Family("DeepSeek-V3", special_attention=_LATENT),
    "deepseek_v32": Family("DeepSeek-V3.2", no_forest_because=_INDEXER),
    "deepseek_v4": Family("DeepSeek-V4", no_forest_because=_INDEXER),
    "falcon_h1": Family("Falcon-H1", recurrent_layer="FalconH1Mixer"),
    "gemma2": Family("Gemma 2", is_dense=True),
    "gemma3": Family("Gemma 3", ignores_logit_cap=True),
    "gemma3_text": Family("Gemma 3", is_dense=True),
    "gemma4": Family("Gemma 4", special_attention=_TWO_SIZES),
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
    "lfm2": Family("LFM2", convolution_layer=_CONVOLUTION),
    "lfm2_moe": Family("LFM2", convolution_layer=_CONVOLUTION),
    "lfm3": Family("LFM3", convolution_layer=_CONVOLUTION),
    "llama": Family("Llama", is_dense=True, has_llama_layers=True),
    "llama4": _LLAMA_4,
    "llama4_text": _LLAMA_4,
    "ministral": Family("Ministral", is_dense=True, has_llama_layers=True),
    "ministral3": Family("Ministral 3", is_dense=True),
    "mistral": Family("Mistral", is_dense=True, has_llama_layers=True, has_window_in_config=True),
    "mistral3": Family("Mistral 3"),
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
    "qwen3": Family("Qwen3", is_dense=True, has_llama_layers=True),
    "qwen3_5": Family("Qwen3.5", recurrent_layer=_DELTA),
    "qwen3_5_moe": Family("Qwen3.5 MoE", recurrent_layer=_DELTA),
    "qwen3_5_moe_text": Family("Qwen3.5 MoE", recurrent_layer=_DELTA),
    "qwen3_5_text": Family("Qwen3.5", recurrent_layer=_DELTA),
    "qwen3_moe": Family("Qwen3 MoE", has_llama_layers=True),
    "qwen3_next": Family("Qwen3-Next", recurrent_layer=_DELTA),
    "qwen3_vl": Family("Qwen3-VL"),
    "qwen3_vl_text": Family("Qwen3-VL"),
    "qwen4": Family("Qwen4", no_forest_because=_INDEXER),
    "qwen4_moe": Family("Qwen4 MoE", no_forest_because=_INDEXER),
    "qwen4_moe_text": Family("Qwen4 MoE", no_forest_because=_INDEXER),
    "qwen4_text": Family("Qwen4", no_forest_because=_INDEXER),
    "smollm3": Family("SmolLM3", is_dense=True, has_llama_layers=True),
}


def is_dense(architecture: Any) -> bool:
    return architecture.model_type in FAMILIES and FAMILIES[architecture.model_type].is_dense


def family_of(architecture: Any) -> Family | None:
    """Return the family of a config's text model, or None if that or the model around it has not been tested."""
    return FAMILIES.get(architecture.get_text_config().model_type) if architecture.model_type in FAMILIES else None
