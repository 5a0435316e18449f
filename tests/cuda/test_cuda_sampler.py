"""A run on the device that samples from a server, whose adapters and log-probabilities are on the CPU."""

import pytest
from cuda_support import TUNINGS, need_tuning, train
from support.configs import changed
from support.rl import grpo_config
from support.runs import steps_of
from support.vllm_server import Front, StandIn


@pytest.mark.parametrize(("tuning", "precision"), [("lora", "fp32"), ("qlora", "amp_fp16")])
def test_a_server_samples_a_step_ahead(causal, tuning, precision, tmp_path):
    need_tuning(tuning)
    with Front(StandIn(causal["model"]["pretrained_model_name_or_path"])) as server:
        config = grpo_config(causal, tmp_path, reward_funcs="support.rl:even_ids", top_p=0.8, sampler=server.url)
        config = changed(config, {**TUNINGS[tuning], "max_duration": "3ba", "eval_loader": None})
        steps = steps_of(train(config, tmp_path / "run", {"precision": precision}))
    assert [line["sampler_lag"] for line in steps] == [0, 1, 1]
    assert tuning == "qlora" or steps[0]["sampler_gap"] < 1e-3
