"""Adapters on experts, where torch's grouped product would loop over the experts."""

from unittest import mock

import pytest
import torch
from cuda_support import TUNINGS, assert_near, train
from support.configs import changed
from support.families import save_tiny_model

from llmfoundry.models.fused import experts


@pytest.mark.parametrize("counts", [(0, 130, 1, 0, 64, 5, 0), (0, 0, 0, 2), (300, 0), (0, 0)])
def test_blocks_give_each_row_its_own_adapter_without_a_wait(card, counts):
    torch.manual_seed(0)
    counts = torch.tensor(counts)
    owners, ends = (each.to(card.device) for each in (torch.repeat_interleave(counts), counts.cumsum(0).int()))
    shapes = (len(owners), 8), (len(counts), 3, 8), (len(counts), 6, 3)
    rows, down, up = inputs = [torch.randn(each).to(card.device).requires_grad_() for each in shapes]
    with card.counting() as counted:
        found = experts._in_blocks(rows, down, up, 2.0, owners, ends)
        gradients = torch.autograd.grad(found.square().sum(), inputs)
    expected = 2 * (up[owners] @ down[owners] @ rows[..., None])[..., 0]
    assert counted.waits == 0
    for ours, theirs in zip(
        (found, *gradients), (expected, *torch.autograd.grad(expected.square().sum(), inputs)), strict=True
    ):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


def test_only_the_experts_own_weights_take_grouped_products(card, causal, reference, tmp_path):
    model = save_tiny_model(tmp_path / "model", "qwen3_moe")
    changes = {"model.pretrained_model_name_or_path": model, "max_duration": "3ba", "eval_loader": None}
    config = changed(causal, {**TUNINGS["lora"], **changes})
    with mock.patch.object(experts, "_grouped_linear", wraps=experts._grouped_linear) as product:
        run = train(config, tmp_path / "run")
    assert {call.args[1].requires_grad for call in product.call_args_list} == {False}
    assert_near(run, reference(config))
