"""The losses and advantages of reinforcement learning, against values that were worked out by hand."""

import math

import numpy as np
import pytest
import torch

from llmfoundry.config.schema.objective import read_objective
from llmfoundry.data.batch.forest import build_forest
from llmfoundry.data.batch.steps import TokenSequence
from llmfoundry.models.fused.head import SlicedHead
from llmfoundry.objectives.rl.losses import policy_loss
from llmfoundry.objectives.rl.rewards import advantages
from llmfoundry.objectives.scores import SlicedScores

REWARDS, LENGTHS = [1, 0, 0.5, 0], torch.tensor([2.0, 1, 3, 2])
LOG_PROBS = [-0.7, -1, -1.3, -0.9, -1.1, -0.6, -1, -0.8]


def _loss_and_gradient(keys, divisors=8.0, **of_tokens):
    settings = read_objective({"name": "grpo", "reward_funcs": "f1", **keys})
    log_probs = torch.tensor(LOG_PROBS, requires_grad=True)
    extras = {
        "advantage": torch.tensor(advantages([REWARDS], settings.scale_rewards)[0]),
        "share": torch.ones(4) / divisors,
        **{name: torch.full([8], value) for name, value in of_tokens.items()},
    }
    loss = policy_loss(log_probs, LENGTHS, extras, settings)["loss"]
    return loss.item(), torch.autograd.grad(loss, log_probs)[0]


@pytest.mark.parametrize(
    ("keys", "divisors", "old", "expected"),
    [
        ({}, 8, {}, (-0.130531, 0.291876)),
        ({}, 8, {"old": -1.0}, (-0.167922, 0.229514)),
        ({"beta": 0.1}, 8, {"old": -1.0}, (-0.149309, 0.233025)),
        ({"loss_type": "grpo"}, 4 * LENGTHS, {"old": -1.0}, (-0.054686, 0.226870)),
        ({"loss_type": "dr_grpo", "scale_rewards": False}, 16, {"old": -1.0}, (-0.040202, 0.054947)),
        ({"importance_sampling_level": "sequence"}, 4 * LENGTHS, {"old": -1.0}, (-0.080687, 0.311671)),
        ({"loss_type": "cispo"}, 8, {"old": -1.0}, (0.123646, 0.329872)),
    ],
)
def test_the_check_values(keys, divisors, old, expected):
    loss, gradient = _loss_and_gradient(keys, divisors, reference=-1.5, **old)
    assert (loss, gradient.norm().item()) == pytest.approx(expected, abs=2e-6)


def test_no_ratio_overflows():
    loss, gradient = _loss_and_gradient({"beta": 0.1}, old=-200.0, reference=200.0)
    assert math.isfinite(loss)
    assert gradient.isfinite().all()


def test_each_token_is_weighted_by_its_capped_ratio_to_the_sampler():
    plain = _loss_and_gradient({})[1]
    weighted = _loss_and_gradient({"sampler": {"url": "http://127.0.0.1:1"}}, sampler=-2.0)[1]
    torch.testing.assert_close(weighted, plain * (torch.tensor(LOG_PROBS) + 2).exp().clamp(max=3))


def test_advantages():
    assert advantages([REWARDS], "group")[0] == pytest.approx([1.305310, -0.783186, 0.261062, -0.783186], abs=1e-6)
    groups = [[3.0, None, 1.0], [0.1, 0.1, 0.1], [None, 5.0, None]]
    assert advantages(groups, "none") == [[1, 0, -1], [0, 0, 0], [0, 0, 0]]
    std = np.std([3, 1, 0.1, 0.1, 0.1, 5], ddof=1) + 1e-4
    assert advantages(groups, "batch")[0] == pytest.approx([1 / std, 0, -1 / std])


@pytest.mark.parametrize(("has_bias", "cap"), [(False, None), (False, 2.0), (True, 2.0)])
@pytest.mark.parametrize("is_trained", [False, True])
def test_the_sliced_head_gives_each_reply_its_tempered_log_probs(has_bias, cap, is_trained):
    torch.manual_seed(0)
    rows = [0, 1, 2, 3, 4, 5, 6], [0, 1, 2, 3, 4, 5, 7]
    labels = build_forest([TokenSequence(np.array(ids, np.int32), np.arange(7) > 4) for ids in rows]).labels
    layer, hidden = torch.nn.Linear(4, 9, has_bias).requires_grad_(is_trained), torch.randn(3, 4, requires_grad=True)
    ours = SlicedScores(SlicedHead(cap, labels_per_slice=2), layer, hidden, labels, lambda each: each).token_log_probs(
        0.6
    )
    logits = (layer(hidden) / cap).tanh() * cap if cap else layer(hidden)
    plain = (logits / 0.6).log_softmax(1)[[0, 1, 0, 2], [5, 6, 5, 7]]
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(each, hidden, torch.arange(4.0)) for each in (ours, plain)))
