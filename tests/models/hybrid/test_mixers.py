"""Hybrids on a forest, against the stock forward and the stock decoder of each sequence alone."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from support.causal import causal_module
from support.configs import LORA, changed
from support.families import save_tiny_model, tiny_model
from support.runs import assert_same_curve

import llmfoundry
from llmfoundry.data.batch.forest import CHUNK_TOKENS, MOST_CHUNK_EXPANSION, ForestLayout, build_forest
from llmfoundry.data.batch.steps import Example, TokenSequence
from llmfoundry.models.families import family_of
from llmfoundry.models.generation.generator import Decoding, Generator, Reply, Request
from llmfoundry.models.generation.recurrent import state_bytes
from llmfoundry.models.hybrid.plan import ForestPlan

TYPES = ["falcon_h1", "granitemoehybrid", "lfm2", "nemotron_h", "olmo_hybrid", "qwen3_5_text", "qwen3_next"]
STEM = [*range(10, 80)]
IDS = [
    [*STEM, *range(100, 140)],
    # Branches of a branch, each shorter than a convolution's window.
    [*STEM, 200, 201],
    [*STEM, 200, 202, 203],
    [*STEM, 200, 202, 204, 205, 206],
    # They leave the stem at a chunk's border, just before one, and near the root.
    [*STEM[:CHUNK_TOKENS], *range(210, 250)],
    [*STEM[: CHUNK_TOKENS - 1], 250, 251, 252],
    [*STEM[:4], 260, 261],
    STEM[:50],
    [270, 271],
]


def _sequences(rows):
    return [TokenSequence(np.array(ids, np.int32), np.arange(len(ids)) > 0) for ids in rows]


def _with_long_memory(model_type):
    """At its usual rates a random model forgets within a few tokens, and a wrong state would not show."""
    model = tiny_model(model_type, **({"n_groups": 2} if model_type == "nemotron_h" else {}))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data = torch.linspace(-6, 2, len(parameter))
    return model


def _gradients(loss, model):
    return torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)


@pytest.mark.parametrize("model_type", TYPES)
def test_the_loss_and_every_gradient_are_those_of_each_sequence_alone(model_type):
    stock = _with_long_memory(model_type).train()
    model = copy.deepcopy(stock)
    loss = causal_module(model, may_fuse_layers=family_of(model.config).has_fused_layers)(build_forest(_sequences(IDS)))
    expected = sum(
        torch.nn.functional.cross_entropy(stock(ids[None], use_cache=False).logits[0, :-1], ids[1:], reduction="sum")
        for ids in map(torch.tensor, IDS)
    )
    assert loss["loss"].item() == pytest.approx(expected.item(), rel=1e-5)
    pairs = zip(_gradients(loss["loss"], model), _gradients(expected, stock), strict=True)
    for (name, _), (ours, theirs) in zip(model.named_parameters(), pairs, strict=True):
        assert (ours - theirs).norm() <= 2e-4 * theirs.norm() + 1e-5, name


@pytest.mark.parametrize("model_type", TYPES)
def test_replies_are_the_stock_decoders_also_from_prompts_that_other_forests_have_read(model_type):
    model, prompts = _with_long_memory(model_type).eval(), [*IDS, IDS[1], [7]]
    settings = transformers.GenerationConfig(max_new_tokens=8, eos_token_id=335)
    whole = [model.generate(torch.tensor([ids]), settings)[0, len(ids) :].tolist() for ids in prompts]
    # Rows end at different steps, so others move into their places.
    ends = [335, whole[0][1], whole[3][4]]
    expected = [reply[: next((n + 1 for n, token in enumerate(reply) if token in ends), None)] for reply in whole]
    module = causal_module(model, may_fuse_layers=family_of(model.config).has_fused_layers).eval()
    generator = Generator(module, Decoding({"eos_token_id": ends, "pad_token_id": 0}), torch.device("cpu"))
    requests, read = [Request(np.array(ids), 8) for ids in prompts], []
    for part in (requests[:3], requests[3:]):
        # As in an evaluation, each prompt ends in the middle of its sequence.
        forest = build_forest(_sequences([*each.prompt, 5, 6, 7] for each in part))
        with torch.no_grad():
            read += [each for (each,) in generator.read_along(forest, [[each] for each in part])[1]]
    assert {each.read.recording.mixers.bytes_per_row for each in read} == {state_bytes(model)}
    with mock.patch.object(transformers.GenerationMixin, "generate", None):
        for given in (requests, read):
            assert generator.generate(given) == [Reply(ids, has_ended=ids[-1] in ends) for ids in expected]


def test_a_batch_is_halved_until_its_rows_states_fit():
    model, sizes = tiny_model("qwen3_next", linear_key_head_dim=64, linear_value_head_dim=64), []
    generator = Generator(causal_module(model).eval(), Decoding({"eos_token_id": []}), torch.device("cpu"))
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))
    with mock.patch("llmfoundry.models.generation.generator.free_bytes", return_value=3 * 2 * 3 * state_bytes(model)):
        generator.generate([Request(np.array([7]), 2)] * 8)
    assert sizes == [1, 2] * 4


def _rows_of_each_level(forest):
    shapes = []

    def scan(state, values):
        shapes.append(values.shape)
        return values, values

    ForestPlan(forest).scan(mock.Mock(scan=scan), [forest.input_ids], [])
    return shapes


def test_a_recurrence_reads_a_shared_prefix_once_and_short_branches_count_against_a_micro_batch():
    sequences = _sequences([*range(4 * CHUNK_TOKENS), last, 1] for last in range(40))
    assert _rows_of_each_level(build_forest(sequences)) == [(1, CHUNK_TOKENS)] * 4 + [(40, 1)]
    examples = [Example("file", line, (each,)) for line, each in enumerate(sequences)]
    costs = ForestLayout(is_recurrent=True).arrange(examples)[1]
    assert costs.of_run(0, 40) == costs.of(range(40)) == 44 * CHUNK_TOKENS // MOST_CHUNK_EXPANSION
    assert costs.of_run(0, 2) == 4 * CHUNK_TOKENS + 2


@pytest.mark.parametrize("whole", ["linear_attn", "norm"])
def test_a_part_of_a_mixer_that_peft_trains_whole_keeps_the_stock_curve(config, whole, tmp_path):
    adapter = {**LORA, "target_modules": ["gate_proj"], "modules_to_save": [whole]}
    model = {
        "pretrained_model_name_or_path": save_tiny_model(tmp_path / "model", "qwen3_5_text"),
        "peft_config": adapter,
    }
    config = changed(config, {"model": model, "max_duration": "2ba"})
    plain = llmfoundry.train({**config, "fast_path": False, "save_folder": str(tmp_path / "plain")}).folder
    assert_same_curve(llmfoundry.train(config).folder, plain)


def test_a_forward_from_the_hub_does_not_read_the_forest_as_one_sequence():
    model, forest = tiny_model("qwen3_5_text"), build_forest(_sequences(IDS))
    module, mixer = causal_module(model), model.model.layers[0].linear_attn
    expected = module(forest)["loss"]
    mixer.forward = mixer.stock_forward
    assert module(forest)["loss"] == expected
