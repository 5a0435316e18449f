"""Whole runs on the fast path against the stock forward. test_families.py compares one step for every type."""

import numpy as np
import pytest
import torch
import transformers
from support import LORA, assert_same_curve, assert_stock_libraries_agree, changed, make_model, make_tokenizer, steps_of
from tiny_models import usually_only

import llmfoundry
from llmfoundry.data.forest import ForestLayout
from llmfoundry.data.steps import TokenSequence
from llmfoundry.models import attention_blocks, head
from llmfoundry.objectives.supervised import Supervised
from llmfoundry.tasks.causal_modules import ForestCausalLM

MODEL = "model.pretrained_model_name_or_path"
WIDTH = {"hidden_size": 32, "intermediate_size": 40}
WINDOW = {"sliding_window": 7}
MIXED = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = {**MIXED, "head_dim": 8, "query_pre_attn_scalar": 5, "final_logit_softcapping": 0.7}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
# The chats lie on both sides of this length.
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8, "rope_theta": 100.0}
CASES = {
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 0.3}),
    "gemma3_text": ("gemma3_text", GEMMA),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": ("gpt_neox", {}),
    "llama": ("llama", {"attention_bias": True}),
    "mistral": ("mistral", WINDOW),
    "mixtral": ("mixtral", WINDOW),
    "phi3": ("phi3", WINDOW),
    "phi3 with longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 41}),
    "qwen2": ("qwen2", {**MIXED, "use_sliding_window": True}),
    "qwen3": ("qwen3", {**MIXED, "use_sliding_window": True, "head_dim": 8}),
    "qwen3_moe": ("qwen3_moe", {**WINDOW, **EXPERTS, "use_sliding_window": True}),
    "smollm3": ("smollm3", {**MIXED, "use_sliding_window": True, "no_rope_layer_interval": 2}),
    "gemma3": ("gemma3", {}),
}


def _make(folder, case):
    model_type, settings = CASES[case]
    if model_type != "gemma3":
        return make_model(folder, model_type, **{**({} if model_type == "gpt2" else WIDTH), **settings})
    text = transformers.AutoConfig.from_pretrained(_make(folder / "text", "gemma3_text"))
    vision = {**WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("tuning", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("case", usually_only({"gemma2", "gemma3", "mixtral", "phi3 with longrope"}, CASES))
def test_the_fast_path_has_the_curve_of_each_sequence_alone(config, chats, case, tuning, tmp_path):
    settings = {MODEL: _make(tmp_path / "model", case), "model.peft_config": tuning, "max_duration": "1ep"}
    config = changed(config, {**settings, "eval_loader.dataset.path": chats})
    fast = llmfoundry.train(config).folder
    assert steps_of(fast)[0]["computed_tokens"] < steps_of(fast)[0]["tokens"]
    for size in (1, 5) if "longrope" in case else (1,):
        plain = {"fast_path": False, "device_train_microbatch_size": size, "save_folder": str(tmp_path / str(size))}
        assert_same_curve(fast, llmfoundry.train({**config, **plain}).folder)


def test_longrope_counts_the_tokens_that_are_not_computed(tmp_path):
    folder = _make(tmp_path, "phi3 with longrope")
    stock, fast = (transformers.AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    ids, labelled = np.arange(4, 46, dtype=np.int32), np.arange(42) == 30
    expected = stock(torch.tensor(ids[None]).long(), labels=torch.tensor(np.where(labelled, ids, -100)[None]).long())
    loss = ForestCausalLM(fast, Supervised())(ForestLayout(41).collate([TokenSequence(ids, labelled)]))["loss"]
    assert loss.item() == pytest.approx(expected.loss.item(), rel=1e-5)


def test_an_untested_hybrid_takes_the_stock_path_and_says_so(config, chats, tmp_path, capsys):
    hybrid = make_model(tmp_path / "model", "bamba", attn_layer_indices=[1], **MAMBA, **WIDTH)
    run = llmfoundry.train(changed(config, {MODEL: hybrid, "eval_loader.dataset.path": chats})).folder
    assert "stock path with a sliced head (bamba is not among the tested types)" in capsys.readouterr().err
    assert_stock_libraries_agree(run, chats)


def test_the_routers_loss_is_added_when_it_is_asked_for(config, tmp_path, capsys):
    config = changed(config, {MODEL: _make(tmp_path / "model", "mixtral"), "max_duration": "1ba"})
    without = llmfoundry.train({**config, "save_folder": str(tmp_path / "without")}).metrics["loss"]
    asked = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    loss = llmfoundry.train(changed(config, {"model.config_overrides": asked})).metrics["loss"]
    # An even router's loss is the number of experts for each token.
    assert loss - without == pytest.approx(0.5 * 2, rel=0.3)
    assert "The router's loss is per micro-batch" in capsys.readouterr().err


def test_the_fast_path_never_waits_for_the_device(llama):
    """A meta tensor has no values, so whatever reads one back raises."""
    module = ForestCausalLM(transformers.AutoModelForCausalLM.from_pretrained(llama), Supervised()).train().to("meta")
    sequences = [TokenSequence(np.array([4, 5, 6, 7, 8, last, 9], np.int32), np.arange(7) > 3) for last in (1, 2)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(head.LABELS_PER_SLICE, "meta", 2)
        patch.setitem(attention_blocks.BLOCK_TOKENS, "meta", 9)
        patch.setattr(torch, "is_autocast_enabled", lambda *device: False)
        module(ForestLayout().collate(sequences).to(torch.device("meta")))["loss"].backward()
    assert all(parameter.grad is not None for parameter in module.parameters())
