"""Sampling for reinforcement learning on the device: its replies, its waits and its memory."""

import pytest
from cuda_support import TUNINGS, make_causal_model, need_precision, need_tuning, plan_of, train
from support.configs import changed
from support.rl import assert_same_rl_curve, grpo_config

from llmfoundry.training.policy import EnginePolicy

MODEL = "model.pretrained_model_name_or_path"


@pytest.mark.parametrize("tuning", ["full", "lora", pytest.param("qlora", marks=pytest.mark.simulated)])
def test_the_replies_and_the_curve_are_those_of_the_cpu(base_config, reference, tuning, tmp_path):
    """The replies end at different steps, so that finished rows first stay in the batch and then leave it."""
    need_tuning(tuning)
    model = make_causal_model(tmp_path / "model", eos_token_id=list(range(0, 300, 8)))
    config = grpo_config(base_config, tmp_path, num_generations=6, max_completion_length=20)
    config = changed(config, {MODEL: model, "precision": "fp32", "max_duration": "2ba", **TUNINGS[tuning]})
    assert_same_rl_curve(train(config, tmp_path / "run"), reference(config))


@pytest.mark.parametrize(("tuning", "precision"), [("lora", "amp_bf16"), ("full", "amp_bf16"), ("lora", "fp32")])
def test_sampling_waits_seldom_and_takes_what_the_plan_says(
    base_config, tuning, precision, card, tmp_path, monkeypatch
):
    need_precision(precision)
    found, generate = {}, EnginePolicy.generate

    def watched(*arguments):
        card.clear()
        before = card.live()
        with card.counting() as counts:
            replies = generate(*arguments)
        found.update(peak=card.peak() - before, waits=counts.waits)
        return replies

    monkeypatch.setattr(EnginePolicy, "generate", watched)
    model = make_causal_model(tmp_path / "model", num_hidden_layers=8, intermediate_size=64, num_key_value_heads=2)
    config = grpo_config(base_config, tmp_path, num_generations=8, max_completion_length=32)
    changes = {MODEL: model, "precision": precision, "max_duration": "1ba", **TUNINGS[tuning]}
    planned = plan_of(train(config, tmp_path / "run", changes))["sampling"]
    assert planned["cache"] + planned["working"] == pytest.approx(found["peak"], rel=0.15)
    assert found["waits"] <= 32 // 8 + 1
