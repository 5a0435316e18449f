"""`precision: fp8`: the products are those of rounded numbers, the curve stays near bf16's, and the rest is in bf16."""

from unittest import mock

import pytest
import torch
from cuda_support import TUNINGS, make_causal_model, plan_of, train
from support.configs import LORA, changed
from support.data import read_jsonl, write_jsonl
from support.preferences import make_pairs
from support.runs import assert_same_curve, steps_of

import llmfoundry
from llmfoundry.models.fused.fp8 import Fp8Products, has_fp8, rounded
from llmfoundry.utils.exceptions import ConfigError

SHORT = {"max_duration": "2ba", "eval_loader": None, "optimizer.lr": 1e-4}


@pytest.fixture
def fp8(card):
    """The settings of a run in FP8. The simulated device has no compiler."""
    if not has_fp8(card.device):
        pytest.skip("This card has no FP8.")
    return {"precision": "fp8", "compile": False if card.is_simulated else "auto"}


@pytest.mark.parametrize("tokens", [0, 1, 37])
def test_a_product_is_that_of_the_rounded_numbers_whatever_the_size_of_a_row(card, fp8, tokens):
    torch.manual_seed(0)
    rows = torch.randn(tokens, 64) * torch.logspace(-9, 4, tokens)[:, None]
    rows[2:3] = 0
    rows, weight = (each.to(card.device, torch.bfloat16) for each in (rows, torch.randn(64, 48).T))
    found = Fp8Products().add_linear(None, rows, weight).cpu().float()

    def share_off(left, right):
        expected = left.cpu().float() @ right.cpu().float().T
        return (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)

    assert (share_off(*(values.float() * scales for values, scales in map(rounded, (rows, weight)))) < 0.005).all()
    assert (share_off(rows, weight) < 0.07).all()


@pytest.mark.parametrize(("tuning", "model_type"), [("lora", "llama"), ("full", "qwen2")])
def test_it_trains_near_bf16_and_all_else_is_in_bf16(fp8, checked_device, causal, tuning, model_type, tmp_path):
    model = make_causal_model(tmp_path / "model", model_type)
    config = changed(causal, {**TUNINGS[tuning], **SHORT, "model.pretrained_model_name_or_path": model})
    plain = train(config, tmp_path / "plain", {"precision": "amp_bf16"})
    evaluated = {**fp8, "eval_loader": causal["eval_loader"], "device_train_microbatch_size": 64}
    with mock.patch.object(torch, "_scaled_mm", wraps=torch._scaled_mm) as product:
        counts = []
        run = train(config, tmp_path / "run", evaluated, callback=lambda line: counts.append(product.call_count))
        llmfoundry.evaluate(run, max_new_tokens=2)
        llmfoundry.export(run, out=tmp_path / "export")
    # Each layer has seven products in forward and seven in backward, but LoRA's first layer needs only four there.
    assert (counts[1] - counts[0], product.call_count) == (2 * 14 - 3 * (tuning == "lora"), counts[1])
    assert plan_of(run)["precision"] == "fp8"
    for ours, theirs in zip(steps_of(run), steps_of(plain), strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=0.01)
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=0.05)
    assert "eval" in read_jsonl(run / "metrics.jsonl")[-1]


def test_a_resume_with_graphs_has_the_same_curve(fp8, causal, tmp_path):
    changes = {**TUNINGS["lora"], **SHORT, **fp8, "scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"}}
    changes |= {"device_train_microbatch_size": 2, "autoresume": True}
    whole = train(causal, tmp_path / "whole", changes)
    train(causal, tmp_path / "run", {**changes, "max_duration": "1ba"})
    assert_same_curve(train(causal, tmp_path / "run", {**changes, "cuda_graphs": True}), whole, rel=0.02)


def test_a_wrong_kernel_leaves_the_run_in_bf16(fp8, checked_device, causal, tmp_path):
    def without_the_weights_scales(rows, weight, of_rows, of_weight, *others, right=torch._scaled_mm, **options):
        return right(rows, weight, of_rows, of_weight.mean().expand_as(of_weight).contiguous(), *others, **options)

    with mock.patch.object(torch, "_scaled_mm", without_the_weights_scales):
        run = train(causal, tmp_path, {**SHORT, **fp8})
    assert plan_of(run)["precision"] == "amp_bf16"
    assert "slower: products in FP8 (" in (run / "run-info/validation.json").read_text()


def test_what_it_cannot_serve_is_refused_with_a_fix_that_works(card, causal, tmp_path):
    pairs = write_jsonl(tmp_path / "pairs.jsonl", make_pairs(8))
    odd = make_causal_model(tmp_path / "odd", intermediate_size=200)
    refused = {
        "compute capability 8.9": {},
        "fast_path is false": {"fast_path": False},
        "compile: true": {"compile": True},
        "DoRA": {"model.peft_config": {**LORA, "use_dora": True}},
        "multiples of 16": {"model.pretrained_model_name_or_path": odd},
        "dpo would take": {"objective": "dpo", "train_loader.dataset.path": pairs},
    }
    with mock.patch.object(torch.cuda, "get_device_capability", return_value=(8, 0)):
        for reason, changes in refused.items():
            with pytest.raises(ConfigError, match=reason):
                train(causal, tmp_path / "run", {**SHORT, **changes, "precision": "fp8"})
    train(causal, tmp_path / "run", {**SHORT, **changes, "precision": "auto"})
