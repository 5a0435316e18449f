"""Each tested model type against its stock forward, on sequences that branch and are longer than its window."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from support.causal import causal_module
from support.configs import LORA
from support.families import PUBLISHED_TYPES, TEXT_MODELS, WITH_TOWERS, tiny_model, usually_only

from llmfoundry.config.schema.model import LoraConfig
from llmfoundry.data.batch.forest import ForestLayout
from llmfoundry.data.batch.padded import PaddedLayout
from llmfoundry.data.batch.steps import TokenSequence
from llmfoundry.models import activations
from llmfoundry.models.families import FAMILIES, family_of
from llmfoundry.models.lora.adapter import add_lora
from llmfoundry.models.quantization import import_without_hub_kernel
from llmfoundry.objectives.supervised import Supervised

TYPES = [*PUBLISHED_TYPES, "gemma3_text", "gemma4_text", "qwen3_5_text"]
STEM = [*range(10, 31)]
# They branch at several depths, one is a prefix of another, and one shares nothing.
IDS = [[*STEM, *range(40, 52)], [*STEM, 40, 41, 60, 61, 62], [*STEM[:6], *range(70, 85)], STEM[:12], [*range(90, 101)]]
SEQUENCES = [TokenSequence(np.array(ids, np.int32), np.arange(len(ids)) > 3) for ids in IDS]


class WeightedSequences(Supervised):
    """Weights each sequence differently, so that a label which is counted for the wrong one shows."""

    def loss(self, scores, batch):
        return {"loss": -scores.log_probs() @ torch.arange(1.0, len(IDS) + 1)}


def _stock_loss(model, weights):
    """Each sequence alone, with the model's own logits."""
    total = 0
    for ids, weight in zip(map(torch.tensor, IDS), weights, strict=True):
        logits = model(input_ids=ids[None], use_cache=False).logits[0]
        total += weight * torch.nn.functional.cross_entropy(logits[3:-1], ids[4:], reduction="sum")
    return total


def _gradient(loss, model):
    trained = [each for each in model.parameters() if each.requires_grad]
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained, materialize_grads=True)])


def test_every_listed_type_has_a_case():
    assert {*TEXT_MODELS, *WITH_TOWERS} == set(FAMILIES)


@pytest.mark.parametrize("model_type", TYPES)
def test_the_fast_path_with_an_adapter(model_type, onednn_at_any_size):
    """It also has checkpointing and tiles, and an objective that reads each sequence's log-probability."""
    _compare_with_each_sequence_alone(model_type, "lora")


@pytest.mark.parametrize("model_type", usually_only({"gemma4", "gpt_oss", "lfm2", "nemotron_h", "qwen3_next"}, TYPES))
def test_the_fast_path_with_all_weights_trained(model_type, onednn_at_any_size):
    _compare_with_each_sequence_alone(model_type, "full")


def _compare_with_each_sequence_alone(model_type, tuning):
    stock, objective, weights = tiny_model(model_type).train(), Supervised(), [1] * len(IDS)
    if tuning == "lora":
        import_without_hub_kernel()
        stock = add_lora(stock, LoraConfig(**LORA, task_type="CAUSAL_LM"), None)
        objective, weights = WeightedSequences(), range(1, len(IDS) + 1)
    model = copy.deepcopy(stock)
    family = family_of(model.config)
    reads_forests = not family.no_forest_because
    batch = (ForestLayout() if reads_forests else PaddedLayout()).collate(SEQUENCES)
    assert not reads_forests or batch.computed_tokens < 0.7 * sum(map(len, IDS))
    is_tiled = tuning == "lora" and reads_forests
    module = causal_module(
        model,
        objective,
        reads_forests=reads_forests,
        fuses_lora=True,
        may_fuse_layers=reads_forests and family.has_fused_layers,
        savings=activations.ActivationSavings(99 if tuning == "lora" else 1, is_tiled=is_tiled),
    )
    with mock.patch.object(activations, "FEWEST_TOKENS_PER_TILE", 20):
        loss = module(batch)["loss"]
        gradient = _gradient(loss, model)
    expected = _stock_loss(stock, weights)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    expected_gradient = _gradient(expected, stock)
    assert (gradient - expected_gradient).norm() < 1e-4 * expected_gradient.norm()
