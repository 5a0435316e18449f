"""The record of a run's optimizations, and the converters that carry it out."""

from dataclasses import replace
from unittest import mock

import torch
from support.families import tiny_model

from llmfoundry.models import optimize
from llmfoundry.models.activations import ActivationSavings, checkpointable_layers
from llmfoundry.models.attention import choice
from llmfoundry.models.optimize import CONVERTERS, Optimizations, Stage
from llmfoundry.models.runner import ModelRunner

FAST = Optimizations(torch.device("cpu"), slices_head=True, reads_forests=True, may_fuse_layers=True)


def test_the_list_is_in_the_order_of_its_stages():
    stages = [each.stage.value for each in CONVERTERS]
    assert stages == sorted(stages)


def test_a_converter_waits_for_its_stage_and_runs_again_only_for_another_setting():
    runner = ModelRunner(tiny_model("llama"))
    layers, tiled = checkpointable_layers(runner.model), replace(FAST, savings=ActivationSavings(1, is_tiled=True))
    optimize.optimize(runner, tiled, Stage.BEFORE_SHARDING)
    forest = runner.forest
    assert (forest.has_fused_layers, layers[0].gradient_checkpointing) == (False, False)
    optimize.optimize(runner, tiled, Stage.AFTER_SHARDING)
    in_tiles = layers[0].mlp.forward
    assert (forest.has_fused_layers, [each.gradient_checkpointing for each in layers[:2]]) == (True, [True, False])
    optimize.optimize(runner, replace(tiled, savings=ActivationSavings(2, is_tiled=True)), *Stage)
    assert (runner.forest, layers[0].mlp.forward, layers[1].gradient_checkpointing) == (forest, in_tiles, True)


def test_where_the_compiler_fails_the_layers_are_fused_and_flex_attention_is_not_tried():
    planned = replace(FAST, compiles=True, may_compile_layers=True, attention=(choice.FLEX_ATTENTION, choice.SDPA))
    with mock.patch.object(torch, "compile", side_effect=OSError), mock.patch.object(choice, "why_not") as tried:
        found = optimize.probed(planned, None)
    assert (planned.fuses_layers, found.fuses_layers, found.compiles) == (False, True, False)
    assert (found.attention, tried.called) == ((choice.SDPA,), False)
