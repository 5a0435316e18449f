"""How often the host stands still in a step until the device has caught up."""

from itertools import pairwise

import pytest
from cuda_support import TUNINGS, need_precision, need_tuning, train
from support import ROOT
from support.data import make_chats
from support.losses import focal, weighted_and_copied
from task_configs import MODELS

WAITS_IN_A_STEP = 1

ONLY_STEPS = {"eval_loader": None, "test_loader": None, "max_duration": "3ba", "save_interval": "1dur"}


def _waits_of_each_step(card, config, folder, changes):
    """The places in each step but the first, which cannot be told from the start of the run."""
    ends = []
    with card.counting() as counts:
        train(config, folder, changes, callback=lambda line: "eval" in line or ends.append(counts.waits))
    assert len(ends) == 3
    return [counts.places[start:end] for start, end in pairwise(ends)]


@pytest.mark.parametrize(
    ("tuning", "precision", "is_checkpointed"),
    [("full", "fp32", False), ("full", "amp_bf16", True), ("lora", "amp_bf16", False), ("qlora", "amp_bf16", False)],
)
def test_the_fast_path_waits_in_no_micro_batch(card, causal, tuning, precision, is_checkpointed, tmp_path):
    need_tuning(tuning)
    need_precision(precision)
    changes = {"precision": precision, "activation_checkpointing": is_checkpointed, "device_train_microbatch_size": 2}
    for places in _waits_of_each_step(card, causal, tmp_path, {**ONLY_STEPS, **TUNINGS[tuning], **changes}):
        assert len(places) == WAITS_IN_A_STEP, places


def test_a_token_loss_and_weights_add_no_wait(card, causal, tmp_path):
    changes = {"objective.token_loss": focal, "train_loader.dataset": weighted_and_copied(tmp_path, make_chats(7))[0]}
    for places in _waits_of_each_step(card, causal, tmp_path / "run", {**ONLY_STEPS, **changes}):
        assert len(places) == WAITS_IN_A_STEP, places


@pytest.mark.parametrize("task", MODELS)
def test_no_task_adds_a_wait_of_its_own(card, task_configs, task, tmp_path):
    """transformers' own waits, such as its look at the padding mask, differ between its versions."""
    changes = {**ONLY_STEPS, "device_train_microbatch_size": 4, "fast_path": False}
    for places in _waits_of_each_step(card, task_configs[task], tmp_path, changes):
        ours = [place for place in places if place.startswith(str(ROOT / "llmfoundry"))]
        assert len(ours) == WAITS_IN_A_STEP, places


@pytest.mark.parametrize("task", ["token-classification", "translation"])
def test_layers_without_padding_wait_in_no_micro_batch(card, task_configs, task, tmp_path):
    changes = {**ONLY_STEPS, "device_train_microbatch_size": 4}
    for places in _waits_of_each_step(card, task_configs[task], tmp_path, changes):
        assert len(places) == WAITS_IN_A_STEP, places


def test_a_translator_waits_in_no_micro_batch(card, recipe, tmp_path):
    for places in _waits_of_each_step(card, recipe, tmp_path, {"training.train_steps": 3}):
        assert len(places) == WAITS_IN_A_STEP, places
