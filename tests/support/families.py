"""A tiny random model of each tested type, in the class that it is published in."""

# ruff: noqa: C408 - keywords are easier to read than quoted keys

import dataclasses
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers

from support.models import make_tokenizer
from support.runs import evaluations_of, stock_loss

WINDOW = {"sliding_window": 7}
MIXED = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
DELTA = {"layer_types": ["linear_attention", "full_attention"]}
CONVOLUTION = {"layer_types": ["conv", "full_attention"]}
GEMMA = {**MIXED, "query_pre_attn_scalar": 5, "final_logit_softcapping": 0.7}
GRANITE = {"logits_scaling": 0.6, "embedding_multiplier": 2.0, "residual_multiplier": 0.7, "attention_multiplier": 0.3}
LATENT = {"num_key_value_heads": 2, "head_dim": None}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
QWEN2_VL = {**MIXED, "use_sliding_window": True, "rope_parameters": {**MROPE, "mrope_section": [2, 3, 3]}}
QWEN3_5 = {**DELTA, "head_dim": 16, "rope_parameters": {**MROPE, "partial_rotary_factor": 0.5}}
QWEN4 = {**QWEN3_5, "indexer_n_heads": 16, "indexer_head_dim": 16, "indexer_budget": 8, "hc_lowrank": 8}
# Queries are scaled by their position, from the eighth on.
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 64.0, "original_max_position_embeddings": 8}
SCALED_QUERIES = {"rope_parameters": {**YARN, "llama_4_scaling_beta": 0.5}}
GEMMA4 = {
    **WINDOW,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 16,
    "final_logit_softcapping": 0.7,
    "pad_token_id": 1,
}

# Each config takes those of these keys that it has. An indexer needs many heads, or its scores would tie at zero.
_SMALL = {
    **dict(vocab_size=336, hidden_size=32, intermediate_size=40, num_hidden_layers=2, max_position_embeddings=512),
    **dict(num_attention_heads=2, num_key_value_heads=1, head_dim=8, initializer_range=0.1),
    **dict(bos_token_id=1, eos_token_id=0, pad_token_id=None, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0),
    **dict(num_experts=4, num_local_experts=4, n_routed_experts=4, num_experts_per_tok=2, n_group=1, topk_group=1),
    **dict(moe_intermediate_size=24, shared_expert_intermediate_size=24, shared_intermediate_size=24),
    **dict(moe_shared_expert_intermediate_size=24, intermediate_size_mlp=40, first_k_dense_replace=1),
    **dict(kv_lora_rank=16, q_lora_rank=16, qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=12),
    **dict(index_topk=8, index_head_dim=16, index_n_heads=16, num_dense_layers=1, block_auto_adjust_ff_dim=False),
    **dict(linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=4),
    **dict(mamba_n_heads=4, mamba_num_heads=4, mamba_head_dim=16, mamba_d_state=8, ssm_state_size=8, n_groups=1),
    **dict(mamba_d_ssm=64, mamba_chunk_size=16, chunk_size=16, vocab_size_per_layer_input=336),
    **dict(hidden_size_per_layer_input=8),
}
_SMALL_TOWER = {
    **dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, depth=1, num_attention_heads=2, num_heads=2),
    **dict(num_key_value_heads=2, head_dim=8, image_size=8, patch_size=4, out_hidden_size=32),
    **dict(embed_dim=16, num_position_embeddings=4, position_embedding_size=4, deepstack_visual_indexes=[0]),
    **dict(vision_output_dim=16, projector_input_dim=16, projector_output_dim=16, projection_intermediate_size=16),
    **dict(mm_embed_dim=16, mm_posemb_size=4, output_proj_dims=16, subsampling_conv_channels=[4, 4]),
}

TEXT_MODELS = {
    "deepseek_v3": LATENT,
    "deepseek_v32": LATENT,
    "deepseek_v4": {**WINDOW, "head_dim": 16, "partial_rotary_factor": 0.5, "o_groups": 2, "o_lora_rank": 8},
    "falcon_h1": {"lm_head_multiplier": 0.6},
    "gemma2": {**GEMMA, "attn_logit_softcapping": 0.3},
    "gemma3_text": GEMMA,
    "gemma4_text": {**GEMMA4, "enable_moe_block": True, "top_k_experts": 2},
    "gemma4_unified_text": {**GEMMA4, "attention_k_eq_v": True},
    "glm4": {},
    "glm4_moe": {"head_dim": 16},
    "glm4_moe_lite": {**LATENT, "v_head_dim": 16},
    "glm5_next_text": {
        **LATENT,
        **DELTA,
        **dict(qk_rope_head_dim=0, linear_head_dim=8, linear_num_heads=2, index_kpool=4),
        "mlp_layer_types": ["dense", "sparse"],
    },
    "glm_moe_dsa": LATENT,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "gpt_oss": {**MIXED, "intermediate_size": 32},
    "granite": GRANITE,
    "granite_swa": {**GRANITE, **MIXED},
    "granitemoe": GRANITE,
    "granitemoe_swa": {**GRANITE, **MIXED},
    "granitemoehybrid": {**GRANITE, "layer_types": ["mamba", "attention"]},
    "lfm2": {**CONVOLUTION, "conv_bias": True},
    "lfm2_moe": CONVOLUTION,
    "lfm3": {**WINDOW, "num_hidden_layers": 3, "layer_types": ["conv", "sliding_attention", "full_attention"]},
    "llama": {"attention_bias": True},
    "llama4_text": {"attention_chunk_size": 9, "floor_scale": 6, "attn_scale": 0.5, "no_rope_layer_interval": 2},
    "ministral": MIXED,
    "ministral3": SCALED_QUERIES,
    "mistral": WINDOW,
    "mistral4": {**LATENT, "rope_parameters": {**SCALED_QUERIES["rope_parameters"], "partial_rotary_factor": 0.5}},
    "mistral_large4_text": LATENT,
    "mixtral": WINDOW,
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "moe", "mlp"], "num_hidden_layers": None},
    "olmo2": {},
    "olmo3": MIXED,
    "olmo_hybrid": DELTA,
    "phi3": WINDOW,
    "qwen2": {**MIXED, "use_sliding_window": True},
    "qwen2_5_vl_text": QWEN2_VL,
    "qwen2_vl_text": QWEN2_VL,
    "qwen3": {**MIXED, "use_sliding_window": True},
    "qwen3_5_moe_text": QWEN3_5,
    "qwen3_5_text": QWEN3_5,
    "qwen3_moe": {**WINDOW, "use_sliding_window": True},
    "qwen3_next": DELTA,
    "qwen3_vl_moe_text": {"rope_parameters": MROPE},
    "qwen3_vl_text": {"rope_parameters": MROPE},
    "qwen4_moe_text": {**QWEN4, "ngram_vocab_size_base": 64, "split_ngram_parts": 1},
    "qwen4_text": QWEN4,
    "smollm3": {**MIXED, "use_sliding_window": True, "no_rope_layer_interval": 2},
}
# The type of each one's text model.
WITH_TOWERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "glm5_next": "glm5_next_text",
    "idefics3": "llama",
    "llama4": "llama4_text",
    "mistral3": "ministral3",
    "mistral_large4": "mistral_large4_text",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen2_vl": "qwen2_vl_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "qwen4": "qwen4_text",
    "qwen4_moe": "qwen4_moe_text",
    "smolvlm": "llama",
}
PUBLISHED_TYPES = sorted([*WITH_TOWERS, *(each for each in TEXT_MODELS if not each.endswith("_text"))])
# Whether each is trained with an adapter: towers, delta nets, experts, sinks, Mamba, shared keys, and padded rows.
ONE_OF_EACH_KIND = {
    "qwen3_5_moe": True,
    "gpt_oss": True,
    "granitemoehybrid": False,
    "gemma4": False,
    "glm_moe_dsa": True,
}


def usually_only(usual, model_types):
    """Test cases for `model_types`. Those that are not in `usual` run only with --all-models, to save time."""
    return [pytest.param(each, marks=() if each in usual else pytest.mark.all_models) for each in model_types]


def tiny_config(model_type, **changes):
    """`changes` go to the text model."""
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"This transformers has no {model_type}.")
    kind = transformers.CONFIG_MAPPING[model_type]
    if model_type in TEXT_MODELS:
        return _small(kind, _SMALL, {**TEXT_MODELS[model_type], **changes})
    text = tiny_config(WITH_TOWERS[model_type], **changes)
    towers = {
        name: _small(tower if tower is not transformers.AutoConfig else _usual_tower(kind, name), _SMALL_TOWER, {})
        for name, tower in kind.sub_configs.items()
        if name != "text_config"
    }
    others = {"mm_tokens_per_image": 4, "image_token_index": 335, "tie_word_embeddings": _is_tied(text)}
    return _small(kind, others, {"text_config": text, **towers})


def tiny_model(model_type, **changes):
    """No weight is left at a value that would hide a mistake, as attention sinks or a router's bias at zero would."""
    config = tiny_config(model_type, **changes)
    torch.manual_seed(0)
    # Under SDPA, transformers 5.17 leaves out Gemma 2's soft-cap.
    attention = "eager" if model_type == "gemma2" else None
    model = published_class(config).from_config(config, attn_implementation=attention)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def save_tiny_model(folder, model_type, **changes):
    tiny_model(model_type, **changes).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    if model_type in WITH_TOWERS:
        (Path(folder) / "preprocessor_config.json").write_text(json.dumps({"do_resize": True}))
    return str(folder)


def published_class(config):
    has_towers = config.model_type in WITH_TOWERS or config.model_type == "mistral4"
    return transformers.AutoModelForImageTextToText if has_towers else transformers.AutoModelForCausalLM


@torch.no_grad()
def assert_final_has_last_loss(run, base, chats):
    """In stock libraries and in the published class. The run's last evaluation was on `chats`."""
    final, kind = Path(run) / "final", published_class(transformers.AutoConfig.from_pretrained(base))
    if (final / "adapter_config.json").exists():
        model = peft.PeftModel.from_pretrained(kind.from_pretrained(base), final)
    else:
        model = kind.from_pretrained(final)
    assert stock_loss(model, final, chats).item() == pytest.approx(evaluations_of(run)[-1]["loss"], rel=1e-4)


def _small(kind, sizes, settings):
    known = {field.name for field in dataclasses.fields(kind)} | set(kind.attribute_map)
    chosen = {key: value for key, value in sizes.items() if key in known} | settings
    return kind(**{key: value for key, value in chosen.items() if value is not None or key == "pad_token_id"})


def _usual_tower(kind, name):
    return type(getattr(kind(), name))


def _is_tied(config):
    return getattr(config, "tie_word_embeddings", False)
