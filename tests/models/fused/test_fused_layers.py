"""The fused operations against autograd's. test_families.py compares whole models with their stock forward."""

import threading
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.causal import causal_module
from support.configs import LORA, changed
from support.families import tiny_model
from support.forests import NESTED
from support.runs import assert_same_curve, steps_of
from transformers.models.llama import modeling_llama

import llmfoundry
from llmfoundry.data.batch import layout
from llmfoundry.data.batch.forest import ForestLayout, build_forest
from llmfoundry.data.batch.layout import MicroBatchLimit, collate_microbatches
from llmfoundry.data.batch.steps import Example, TokenSequence
from llmfoundry.models.fused import matmul
from llmfoundry.models.fused.layers import rms_norm, rotate, swiglu

STOCK_ROTATION = partial(modeling_llama.apply_rotary_pos_emb, unsqueeze_dim=0)
OPERATIONS = {
    "norm": (lambda a, b: rms_norm(a, b[0, 0], 0.1), lambda a, b: F.rms_norm(a, [8], b[0, 0], 0.1)),
    "swiglu": (swiglu, lambda a, b: F.silu(a) * b),
    "rotation": (
        lambda a, b: rotate(a, b[0].detach(), b[1].detach()),
        lambda a, b: STOCK_ROTATION(a, a, b[0].detach(), b[1].detach())[0],
    ),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_has_autograds_values_and_gradients(name, dtype, tolerance):
    torch.manual_seed(0)
    first, second, incoming = torch.randn(3, 2, 5, 8)
    if name == "rotation":
        # The two features of a pair turn by the same angle.
        second = second[..., :4].repeat(1, 1, 2)

    def outcome(operation, dtype):
        inputs = [each.to(dtype).requires_grad_() for each in (first, second)]
        output = operation(*inputs)
        assert output.dtype == dtype
        gradients = torch.autograd.grad(output, inputs, incoming.to(dtype), materialize_grads=True)
        return torch.cat([output, *gradients]).float()

    found, expected = outcome(OPERATIONS[name][0], dtype), outcome(OPERATIONS[name][1], torch.float32)
    assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch has no oneDNN.")
@pytest.mark.parametrize("tuning", [None, {**LORA, "lora_dropout": 0.2}], ids=["full", "lora"])
def test_onednn_gives_the_curve_of_torchs_own_products(config, tuning, onednn_at_any_size, tmp_path):
    folders = []
    for is_preferred in (False, True):
        changes = {"model.peft_config": tuning, "save_folder": str(tmp_path / str(is_preferred))}
        with mock.patch.object(matmul, "prefers_onednn", return_value=is_preferred):
            folders.append(llmfoundry.train(changed(config, changes)).folder)
    assert_same_curve(*folders)


def test_the_last_mlp_runs_only_where_there_is_a_label():
    model, forest, sizes = tiny_model("llama"), build_forest(NESTED), []
    module = causal_module(model, may_fuse_layers=True)
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[1]))
    module(forest)
    assert sizes == [forest.computed_tokens, len(forest.labels.sources)]
    assert sizes[1] < sizes[0]


@pytest.mark.parametrize("whole", ["self_attn", "layers.1", "mlp", "norm", "up_proj"])
def test_a_module_that_peft_trains_whole_keeps_the_stock_curve(config, whole, tmp_path):
    targets = ["gate_proj" if whole != "mlp" else "q_proj"]
    config = changed(config, {"model.peft_config": {**LORA, "target_modules": targets, "modules_to_save": [whole]}})
    plain = llmfoundry.train({**config, "fast_path": False, "save_folder": str(tmp_path / "plain")}).folder
    assert_same_curve(llmfoundry.train(config).folder, plain)


@pytest.mark.parametrize(("shared", "count"), [(0, 4), (2, 4), (200, 1)])
def test_micro_batches_stay_small_unless_that_repeats_a_long_prefix(shared, count):
    rows = (np.append(np.zeros(shared), np.full(51, own)).astype(np.int32) for own in range(1, 9))
    examples = [Example("file", 1, (TokenSequence(ids, np.arange(len(ids)) > 0),)) for ids in rows]
    assert len(collate_microbatches(examples, ForestLayout(), MicroBatchLimit(1000, enough_tokens=110))) == count


def test_supervised_steps_are_collated_outside_the_training_thread(config):
    threads, split = [], layout.microbatches_of

    def noting(*arguments):
        threads.append(threading.current_thread())
        return split(*arguments)

    with mock.patch.object(layout, "microbatches_of", noting):
        steps = steps_of(llmfoundry.train(config).folder)
    assert len(threads) >= len(steps)
    assert threading.current_thread() not in threads


def test_compiled_pointwise_functions_have_the_plain_curve_and_serve_every_batch(config, tmp_path):
    config = {**config, "max_duration": "3ba"}
    plain = llmfoundry.train({**config, "fast_path": False, "save_folder": str(tmp_path / "plain")}).folder
    graphs, counts, compile = [], [], torch.compile
    torch.compiler.reset()

    def traced(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    with mock.patch.object(torch, "compile", lambda function, **options: compile(function, backend=traced, **options)):
        run = llmfoundry.train({**config, "compile": "pointwise"}, callback=lambda _: counts.append(len(graphs)))
    torch.compiler.reset()
    assert_same_curve(run.folder, plain)
    assert counts[0] == counts[-1]
    assert all(any(name in code for code in graphs) for name in ("new_empty", "silu(", "silu_backward", "scatter"))
    assert not any("linear" in code for code in graphs)
