"""The attention kernels against the ancestor relation, and compiled layers against plain ones."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support.causal import causal_module
from support.configs import LORA, changed
from support.forests import LABELS_IN_THE_SHARED_PREFIX, NESTED, forests
from support.models import make_model
from support.runs import assert_same_curve
from torch.nn.attention.flex_attention import create_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import llmfoundry
from llmfoundry.data.batch.forest import build_forest
from llmfoundry.data.batch.steps import TokenSequence
from llmfoundry.models.activations import replaying_dropout
from llmfoundry.models.attention import blocks, flash, flex, products
from llmfoundry.models.attention.choice import BLOCKS, FLEX, why_not
from llmfoundry.models.fused.head import SlicedHead
from llmfoundry.models.fused.lora import fuse_adapters
from llmfoundry.utils.exceptions import ConfigError

CPU = torch.device("cpu")
WINDOWS = st.sampled_from([None, 1, 3, 10])


def _ancestors(forest, window):
    """[query, key], by walking up from each token: its parent is the last token before it that is one less deep."""
    depths = forest.depth.tolist()
    sees, path = torch.zeros(len(depths), len(depths), dtype=torch.bool), []
    for token, depth in enumerate(depths):
        path[depth:] = [token]
        sees[token, path[-window:] if window else path] = True
    return sees


def _small_tiles():
    return mock.patch.multiple(flex, TILE=4, SHORTEST_BUCKET=8)


def _tiles(counts, indices):
    table = torch.zeros(indices.shape[2:], dtype=torch.bool)
    for row, count in enumerate(counts[0, 0]):
        table[row, indices[0, 0, row, :count]] = True
    return table.repeat_interleave(4, 0).repeat_interleave(4, 1)


@given(forests(), WINDOWS)
def test_the_block_mask_is_the_ancestor_relation(sequences, window):
    forest = build_forest(sequences)
    with _small_tiles():
        mask = flex.block_mask(forest, window)
    count, length = forest.computed_tokens, mask.seq_lengths[0]
    assert (length.bit_count(), length < max(9, 2 * count)) == (1, True)
    partial, full = _tiles(mask.kv_num_blocks, mask.kv_indices), _tiles(mask.full_kv_num_blocks, mask.full_kv_indices)
    # The kernel asks the function in partial tiles only.
    sees = full | partial & create_mask(mask.mask_mod, 1, 1, length, length, "cpu")[0, 0]
    assert torch.equal(sees, torch.block_diag(_ancestors(forest, window), torch.eye(length - count, dtype=torch.bool)))
    assert not (full & partial).any()
    assert torch.equal(_tiles(mask.q_num_blocks, mask.q_indices), partial.T)
    assert torch.equal(_tiles(mask.full_q_num_blocks, mask.full_q_indices), full.T)
    if not window:
        assert torch.equal(F.max_pool2d(sees[None].float(), 4), F.max_pool2d((full | partial)[None].float(), 4))


def _inputs_and_expected(forest, window, cap):
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, heads, forest.computed_tokens, 16) for heads in (4, 2, 2))
    scores = query @ key.repeat_interleave(2, 1).mT * 0.3
    shares = (cap * (scores / cap).tanh() if cap else scores).where(_ancestors(forest, window), -torch.inf).softmax(-1)
    return (query, key, value, 0.3, cap, 0.0), (shares @ value.repeat_interleave(2, 1)).transpose(1, 2)


@given(forests(), WINDOWS, st.sampled_from([None, 0.5]), st.sampled_from([1, 9, 128]))
def test_blocks_attend_to_ancestors(sequences, window, cap, block):
    forest = build_forest(sequences)
    inputs, expected = _inputs_and_expected(forest, window, cap)
    with mock.patch.multiple(blocks, BLOCK_TOKENS={"cpu": block}, LONGEST_MASKED_BLOCK=5):
        torch.testing.assert_close(blocks.BlockAttention(forest, window)(*inputs), expected)


@given(forests(), WINDOWS, st.sampled_from([None, 0.5]), st.booleans())
def test_blocks_that_are_computed_again_in_backward_have_the_same_gradient(sequences, window, cap, has_sinks):
    forest, outcomes = build_forest(sequences), []
    inputs = [*_inputs_and_expected(forest, window, cap)[0], *([torch.randn(4)] if has_sinks and not cap else [])]
    tensors = [each.requires_grad_() for each in inputs if torch.is_tensor(each)]
    small = {"BLOCK_TOKENS": {"cpu": 9}, "LONGEST_MASKED_BLOCK": 5, "FEWEST_QUERIES": 4, "_SCORES_PER_BLOCK": 1}
    for is_long in (False, True):
        with mock.patch.multiple(blocks, **small):
            attention = blocks.BlockAttention(forest, window)
            attention._has_many_keys = attention._has_many_scores = is_long
            output = attention(*inputs)
        outcomes.append([output, *torch.autograd.grad(output.square().sum(), tensors)])
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)


@given(forests(), WINDOWS, st.sampled_from([1, 9, 128]))
def test_plain_products_in_bf16_give_sdpas_output_and_gradients(sequences, window, block):
    forest, outcomes = build_forest(sequences), []
    inputs = _inputs_and_expected(forest, window, None)[0]
    for dtype in (torch.float32, torch.bfloat16):
        tensors = [each.bfloat16().to(dtype).requires_grad_() for each in inputs[:3]]
        with (
            mock.patch.object(blocks, "BLOCK_TOKENS", {"cpu": block}),
            mock.patch.object(products, "FEWEST_MULTIPLICATIONS", 0),
            mock.patch.multiple(products.matmul, prefers_onednn=lambda: True, FEWEST_MULTIPLICATIONS=0),
            mock.patch.object(blocks, "attend_by_products", wraps=products.attend_by_products) as by_products,
        ):
            output = blocks.BlockAttention(forest, window)(*tensors, *inputs[3:]).float()
        assert by_products.called == (dtype == torch.bfloat16)
        outcomes.append([output, *torch.autograd.grad(output.square().sum(), tensors)])
    for plain, fast in zip(*outcomes, strict=True):
        assert (fast - plain).norm() <= 0.02 * plain.norm() + 1e-4


@pytest.mark.parametrize("cap", [None, 2.0])
def test_the_head_gives_the_same_in_pieces_as_whole(cap):
    torch.manual_seed(0)
    layer, hidden, head = torch.nn.Linear(8, 50), torch.randn(11, 8, requires_grad=True), SlicedHead(cap, smoothing=0.1)
    targets, weights, outcomes = torch.randint(50, (11,)), torch.rand(11), []
    for logits in (150, 10_000):
        with mock.patch("llmfoundry.models.fused.head.LOGITS_PER_PIECE", logits):
            loss = head(layer, hidden, targets, weights)[0]
            with torch.no_grad():
                scores = head.losses_and_hits(layer, hidden, targets), head.log_probs(layer, hidden, targets)
        outcomes.append([loss, *scores, *torch.autograd.grad(loss, [hidden, *layer.parameters()])])
    torch.testing.assert_close(*outcomes)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(("window", "cap"), [(None, None), (3, 0.5)])
def test_flex_attends_to_ancestors(window, cap):
    """Uncompiled and forward only, which is what a CPU can run."""
    forest = build_forest([*NESTED, *LABELS_IN_THE_SHARED_PREFIX])
    inputs, expected = _inputs_and_expected(forest, window, cap)
    with _small_tiles(), mock.patch.object(flex, "_compiled", return_value=flex_attention):
        torch.testing.assert_close(flex.FlexAttention(forest, window)(*inputs), expected)


def _plain_flash(query, key, value, starts, key_starts, most, most_keys, dropout, is_causal, *_, scale, **window):
    """What FlashAttention documents for sequences of many lengths: mask and window are aligned to the last key."""
    assert (most, most_keys, is_causal) == (max(2, *starts.diff()), max(2, *key_starts.diff()), True)
    masks = []
    for queries, keys in zip(starts.diff().tolist(), key_starts.diff().tolist(), strict=True):
        earliest = keys - queries - window.get("window_size_left", keys)
        masks.append(torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries).triu(earliest))
    by_head = (each.transpose(0, 1) for each in (query, key, value))
    output = F.scaled_dot_product_attention(*by_head, torch.block_diag(*masks), scale=scale, enable_gqa=True)
    return output.transpose(0, 1), torch.zeros(query.shape[1], len(query))


def _plain_flash_backward(gradient, query, key, value, output, totals, *others, **options):
    # Autograd is off inside an operator, and another thread does not know that.
    def differentiate():
        return torch.func.vjp(lambda *each: _plain_flash(*each, *others, **options)[0], query, key, value)[1](gradient)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(differentiate).result()


@given(forests(), WINDOWS, st.sampled_from([1, 1000]))
def test_flash_is_given_each_segment_with_its_ancestors(sequences, window, keys_per_call):
    """The kernel itself exists only on CUDA, where tests/cuda/test_cuda_kernels.py checks it."""
    forest = build_forest(sequences)
    (*tensors, scale, cap, dropout), expected = _inputs_and_expected(forest, window, None)
    tensors = [each.requires_grad_() for each in tensors]
    kernels = {"_flash_attention_forward": _plain_flash, "_flash_attention_backward": _plain_flash_backward}
    with (
        mock.patch.multiple(torch.ops.aten, **kernels),
        mock.patch.object(flash, "KEYS_PER_CALL", keys_per_call),
    ):
        plans = flash.FlashAttention.of(forest), BLOCKS(forest)
        outputs = [plan(*tensors, window, scale, cap, dropout) for plan in plans]
        found, plain = (torch.autograd.grad(each.square().sum(), tensors) for each in outputs)
    torch.testing.assert_close(outputs[0], expected)
    torch.testing.assert_close(found, plain, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shared", [0, 1000])
def test_blocks_allocate_nothing_that_grows_with_queries_times_keys(shared):
    rows = [np.append(np.zeros(shared), np.full(4000, own)).astype(np.int32) for own in (1, 2)]
    forest = build_forest([TokenSequence(ids, np.arange(len(ids)) > 0) for ids in rows])
    query = torch.randn(1, 1, forest.computed_tokens, 8, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        BLOCKS(forest)(query, query, query, None, None, None, 0.0).sum().backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 4000 * 4000 / 4


def test_dropout_is_replayed_where_checkpointing_does_not_do_so():
    """As on Apple's GPU, with the CPU's generator in its place."""

    def gradient(layer):
        torch.manual_seed(0)
        values = torch.randn(100, requires_grad=True)
        layer(values).sum().backward()
        return torch.cat([values.grad, torch.rand(1)])

    checkpointed = partial(checkpoint, F.dropout, use_reentrant=False, preserve_rng_state=False)
    assert not torch.equal(gradient(checkpointed), gradient(F.dropout))
    assert torch.equal(
        gradient(partial(checkpointed, context_fn=lambda: replaying_dropout(torch))), gradient(F.dropout)
    )


def test_a_device_that_cannot_run_flex_gets_the_reason():
    with mock.patch.object(flex, "_compiled", return_value=flex_attention):
        assert "backward on CPU" in why_not(
            FLEX, transformers.LlamaConfig(hidden_size=64, num_attention_heads=4), torch.float32, CPU
        )


def test_a_length_for_which_flex_does_not_compile_goes_to_sdpa(monkeypatch):
    forest = build_forest(NESTED)
    inputs, expected = _inputs_and_expected(forest, None, None)
    monkeypatch.setattr(flex, "TILE", 4)
    failing = mock.Mock(side_effect=torch._dynamo.exc.TorchDynamoException)
    monkeypatch.setattr(flex, "_compiled", lambda: failing)
    monkeypatch.setattr(flex.FlexAttention, "_failed_lengths", set())
    for _ in range(2):
        torch.testing.assert_close(flex.FlexAttention(forest, None)(*inputs), expected)
    assert failing.call_count == 1


def test_the_heads_gradient_does_not_overflow_in_fp16():
    head, hidden = torch.nn.Linear(4, 8, bias=False), torch.full((400, 4), 300.0)
    torch.nn.init.zeros_(head.weight)
    with torch.autocast("cpu", torch.float16):
        SlicedHead()(head, hidden, torch.zeros(400, dtype=torch.long), torch.ones(400))[0].backward()
    assert head.weight.grad[0].tolist() == pytest.approx([-400 * 300 * 7 / 8] * 4, rel=1e-2)


@pytest.mark.parametrize("checkpointing", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_compiled_layers_have_the_plain_curve_and_are_not_compiled_for_each_batch(config, checkpointing, tmp_path):
    config = changed(config, {"model.peft_config": LORA, "global_train_batch_size": 3})
    config["activation_checkpointing"] = checkpointing
    plain = llmfoundry.train({**config, "fast_path": False, "save_folder": str(tmp_path / "plain")}).folder
    graphs, compile = [], torch.compile
    torch.compiler.reset()

    def traced(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    # Generating C++ would take a minute, and is not what can go wrong here.
    with mock.patch.object(torch, "compile", lambda function, **options: compile(function, backend=traced, **options)):
        assert_same_curve(llmfoundry.train({**config, "compile": True}).folder, plain)
        count = len(graphs)
        llmfoundry.train({**config, "compile": True, "seed": 5, "save_overwrite": True})
    assert count == len(graphs)
    assert any("silu" in graph.code for graph in graphs)


def test_a_layer_that_fails_to_compile_runs_as_it_is(config, tmp_path):
    plain = llmfoundry.train({**config, "fast_path": False, "save_folder": str(tmp_path / "plain")}).folder
    failures, compile = [], torch.compile
    torch.compiler.reset()

    def failing(graph, inputs):
        if "silu" not in graph.code:
            return graph.forward
        failures.append(graph)
        raise RuntimeError("out of shared memory")

    with mock.patch.object(torch, "compile", lambda function, **options: compile(function, backend=failing, **options)):
        assert_same_curve(llmfoundry.train({**config, "compile": True}).folder, plain)
    torch.compiler.reset()
    assert failures


@pytest.mark.parametrize(
    "lora",
    [
        {"lora_dropout": 0.3},
        {"bias": "lora_only"},
        {"target_modules": ["q_proj", "v_proj"]},
        {"alpha_pattern": {"k_proj": 3}},
    ],
)
def test_fused_lora_has_pefts_curve(config, lora, tmp_path):
    model = make_model(tmp_path / "model", attention_bias=True)
    config = changed(config, {"model": {"pretrained_model_name_or_path": model, "peft_config": {**LORA, **lora}}})
    with mock.patch("llmfoundry.models.optimize.fuse_adapters"):
        plain = llmfoundry.train({**config, "save_folder": str(tmp_path / "plain")}).folder
    with mock.patch.object(peft.tuners.lora.Linear, "forward", side_effect=AssertionError):
        assert_same_curve(llmfoundry.train(config).folder, plain)


@pytest.mark.parametrize("dropout", [0.0, 0.3], ids=["fused", "lean"])
def test_fused_lora_follows_pefts_switches(llama, dropout):
    def logits():
        return model(torch.arange(9)[None]).logits

    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    of_base = logits()
    settings = peft.LoraConfig(**LORA | {"trainable_token_indices": None}, lora_dropout=dropout)
    model = peft.get_peft_model(model, settings).eval()
    adapted = logits()
    fuse_adapters(model, for_compiling=True)
    with model.disable_adapter():
        torch.testing.assert_close(logits(), of_base)
    torch.testing.assert_close(logits(), adapted)
    model.merge_adapter()
    torch.testing.assert_close(logits(), adapted)
    assert not torch.allclose(adapted, of_base, atol=1e-2)


def test_attention_refuses_an_argument_that_it_does_not_compute(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(make_model(tmp_path))
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, arguments, named: (arguments, {**named, "position_bias": torch.ones(1)}), with_kwargs=True
    )
    with pytest.raises(ConfigError, match="`position_bias`"):
        causal_module(model)(build_forest(NESTED))
