"""What only CUDA has: FlashAttention, FlexAttention and compiled layers, each against its plain twin."""

import re

import numpy as np
import pytest
import torch
import transformers
from cuda_support import TUNINGS, assert_near, make_causal_model, need_precision, need_tuning, train
from support.causal import causal_module
from support.configs import LORA, changed

from llmfoundry.data.batch.forest import build_forest
from llmfoundry.data.batch.steps import TokenSequence
from llmfoundry.engines.engine import Engine
from llmfoundry.models.attention import flash
from llmfoundry.models.attention.choice import BLOCKS, FLASH_ATTENTION, FLEX, why_not
from llmfoundry.models.attention.flash import FlashAttention
from llmfoundry.models.attention.flex import FlexAttention
from llmfoundry.models.optimize import configure_compiler

CUDA = torch.device("cuda")
MODEL = "model.pretrained_model_name_or_path"


def _forest_of(rows):
    return build_forest([TokenSequence(ids.astype(np.int32), np.arange(len(ids)) > 0) for ids in rows]).to(CUDA)


def _random_forest(seed, most_shared=300):
    """Between 1,025 and 2,048 tokens, which is one of FlexAttention's buckets."""
    random = np.random.default_rng(seed)
    stem = random.integers(4, 99, most_shared)
    own = (random.integers(4, 99, random.integers(140, 210)) for _ in range(8))
    return _forest_of([np.append(stem[: random.integers(most_shared)], each) for each in own])


def _assert_agrees_with_fp32_blocks(make_plan, forest, dtype, window, cap=None, size=64):
    def outcome(make_plan, dtype):
        leaves = [each.to(dtype).requires_grad_() for each in inputs]
        output = make_plan(forest)(*(each.transpose(1, 2) for each in leaves), window, size**-0.5, cap, 0.0)
        return [each.float() for each in (output, *torch.autograd.grad(output.square().sum(), leaves))]

    inputs = [torch.randn(1, forest.computed_tokens, heads, size, device=CUDA).to(dtype) for heads in (4, 2, 2)]
    for found, expected in zip(outcome(make_plan, dtype), outcome(BLOCKS, torch.float32), strict=True):
        assert (found - expected).norm() < (0.01 if dtype == torch.bfloat16 else 0.002) * expected.norm()


def _need_flash():
    if not flash.has_flash_kernel(4, 2, 64, torch.float16, CUDA):
        pytest.skip("This card has no FlashAttention.")


@pytest.mark.real_gpu
@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 64), (torch.float16, 96), (torch.bfloat16, 256)])
def test_flash_agrees_with_sdpa(window, dtype, size, monkeypatch):
    _need_flash()
    for most_shared, keys_per_call in ((1, 10**5), (300, 10**5), (300, 1)):
        monkeypatch.setattr(flash, "KEYS_PER_CALL", keys_per_call)
        _assert_agrees_with_fp32_blocks(FlashAttention.of, _random_forest(0, most_shared), dtype, window, size=size)


@pytest.mark.real_gpu
@pytest.mark.parametrize(("window", "cap"), [(None, None), (150, 2.0)])
def test_flex_agrees_with_sdpa_and_is_compiled_once(window, cap):
    configure_compiler()
    for seed in range(3):
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            _assert_agrees_with_fp32_blocks(FLEX, _random_forest(seed), torch.float16, window, cap)
    assert not FlexAttention._failed_lengths


@pytest.mark.real_gpu
@pytest.mark.parametrize("make_plan", [BLOCKS, FlashAttention], ids=["blocks", "flash"])
def test_rows_of_128k_tokens_take_memory_in_proportion(make_plan, card):
    if make_plan is FlashAttention:
        _need_flash()
    forest = _forest_of([np.append(np.zeros(2**16), np.full(2**16, own)) for own in (1, 2)])
    query = torch.randn(1, 1, forest.computed_tokens, 64, device=CUDA, dtype=torch.float16, requires_grad=True)
    before = card.live()
    make_plan(forest)(query, query, query, None, None, None, 0.0).sum().backward()
    assert card.peak() - before < 30 * query.nbytes


@pytest.mark.real_gpu
def test_a_compiled_layer_is_one_graph_that_neither_waits_nor_is_compiled_again(llama, card):
    _need_flash()
    torch.compiler.reset()
    configure_compiler()
    model = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float16, use_kernels=False)
    chosen = {"device": CUDA, "attention": (FLASH_ATTENTION,), "compiles": True, "may_compile_layers": True}
    assert why_not(FlashAttention.of, model.config, torch.float16, CUDA) is None
    module = causal_module(model.to(CUDA), **chosen).train()
    torch._dynamo.utils.counters.clear()
    with torch._dynamo.config.patch(suppress_errors=False):
        module(_random_forest(0))["loss"].backward()
        assert not torch._dynamo.utils.counters["graph_break"]
        with card.counting() as counts, torch.compiler.set_stance("fail_on_recompile"):
            for forest in (_random_forest(1), _random_forest(2, most_shared=1)):
                module(forest)["loss"].backward()
    assert counts.places == []


COMPILED = {
    **{tuning: ("llama", tuning, {}) for tuning in TUNINGS},
    "checkpointed": ("llama", "lora", {"activation_checkpointing": True}),
    "fsdp": ("llama", "full", {"fsdp_config": {}}),
    "soft-capped": ("gemma2", "lora", {"activation_checkpointing": True}),
}


@pytest.mark.real_gpu
@pytest.mark.parametrize(("model_type", "tuning", "changes"), COMPILED.values(), ids=COMPILED)
def test_a_compiled_run_has_the_plain_curve(causal, reference, model_type, tuning, changes, tmp_path, capfd):
    need_tuning(tuning)
    need_precision("amp_bf16")
    torch.compiler.reset()
    shape = {"head_dim": 64, "sliding_window": 16} if model_type == "gemma2" else {}
    config = changed(causal, {**TUNINGS[tuning], MODEL: make_causal_model(tmp_path / "model", model_type, **shape)})
    torch._dynamo.utils.counters.clear()
    run = train(config, tmp_path / "run", {**changes, "compile": True, "precision": "amp_bf16"})
    frames = torch._dynamo.utils.counters["frames"]
    assert frames["ok"] == frames["total"] > 0
    assert not re.search("does not (work here|compile)", capfd.readouterr().err)
    assert_near(run, reference(config), "amp_bf16")


# These differ from the others in what FlashAttention is given, and the simulated device has none.
FOR_FLASH = [pytest.param(each, marks=pytest.mark.real_gpu) for each in ("mistral", "qwen3")]


@pytest.mark.parametrize("model_type", [*FOR_FLASH, "gemma3_text", "gpt2", "mixtral"])
def test_other_models_have_the_plain_curve_in_half_precision(causal, reference, model_type, tmp_path, card):
    shape = {} if model_type == "gpt2" else {"head_dim": 64, "sliding_window": 16}
    # Every expert is chosen, or rounding could choose another.
    shape |= {"num_local_experts": 2} if model_type == "mixtral" else {}
    model = make_causal_model(tmp_path / "model", model_type, **shape)
    config = changed(causal, {MODEL: model, "model.peft_config": None if model_type == "mixtral" else LORA})
    assert_near(train(config, tmp_path / "run", {"precision": "amp_fp16"}), reference(config), "amp_fp16")


def test_sdpa_is_kept_from_cudnn_during_a_run_only(causal, tmp_path, monkeypatch):
    seen, backward = set(), Engine.backward

    def watched(*arguments, **options):
        seen.add(torch.backends.cuda.cudnn_sdp_enabled())
        return backward(*arguments, **options)

    monkeypatch.setattr(Engine, "backward", watched)
    train(causal, tmp_path, {"max_duration": "1ba"})
    assert (seen, torch.backends.cuda.cudnn_sdp_enabled()) == ({False}, True)
