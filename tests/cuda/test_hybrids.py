"""On a GPU, a hybrid's recurrences go through transformers' functions, and its levels are joined."""

import pytest
from cuda_support import TUNINGS, assert_near, need_tuning, on_the_cpu, plan_of, train
from support.configs import changed
from support.data import write_jsonl
from support.families import save_tiny_model

import llmfoundry

# They branch at two depths, each of them beyond a chunk's border.
PROMPTS = [
    f"{'the cat sat ' * 8}{first * 8}{second}" for first in ("on it ", "a dog ") for second in ("up", "red bird")
]


@pytest.mark.parametrize(("model_type", "tuning"), [("qwen3_5_text", "qlora"), ("nemotron_h", "full")])
def test_branches_go_on_from_their_parents_states(causal, reference, model_type, tuning, tmp_path):
    need_tuning(tuning)
    rows = [{"prompt": prompt, "response": "yes " * (1 + 9 * number)} for number, prompt in enumerate(PROMPTS)]
    settings = {
        "model.pretrained_model_name_or_path": save_tiny_model(tmp_path / "model", model_type),
        "train_loader.dataset.path": write_jsonl(tmp_path / "rows.jsonl", rows),
        "global_train_batch_size": len(rows),
        "max_duration": "1ba",
    }
    config = changed(causal, {**settings, **TUNINGS[tuning]})
    run = train(config, tmp_path / "run", {"precision": "fp32", "activation_checkpointing": True})
    # The device's check, whose rows are longer and whose states last, has not turned anything off.
    assert plan_of(run)["fast_path"]
    assert plan_of(run)["skipped_share"] > 0.2
    assert_near(run, reference(config))
    replies = llmfoundry.generate(run, PROMPTS, max_new_tokens=4)
    with on_the_cpu():
        assert replies == llmfoundry.generate(reference(config), PROMPTS, max_new_tokens=4)
