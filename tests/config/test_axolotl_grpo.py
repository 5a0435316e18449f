"""axolotl's `rl: grpo`, against the same run written in our own keys."""

from pathlib import Path

import pytest
import yaml
from support.data import read_jsonl, write_jsonl
from support.runs import assert_same_curve

import llmfoundry
from llmfoundry.config import load_config
from llmfoundry.utils.exceptions import ConfigError

CODE = """
def long_enough(completions, answer, source, **others):
    assert "question" not in others
    return [len(reply[0]["content"]) / least for reply, least in zip(completions, answer)]

def as_chat(cfg, *args, **kwargs):
    def transform(row, tokenizer=None):
        question = f"{row['question']} {cfg.sequence_len} {cfg.unset} {tokenizer.eos_token}"[:-1]
        return {"prompt": [{"role": "user", "content": question}], "answer": int(row["answer"])}
    return transform, {"remove_columns": ["question"]}
"""
ROWS = [{"question": f"the cat {n}", "answer": str(n), "source": "-"} for n in range(1, 5)]
SAMPLING = {"num_generations": 3, "max_completion_length": 4, "temperature": 0.9, "reward_weights": [2.0]}


@pytest.fixture
def theirs(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("their_rewards.py").write_text(CODE)
    vllm = {"use_vllm": True, "vllm_server_port": 8000, "log_completions": True}
    return {
        "base_model": llama,
        "rl": "grpo",
        "trl": {**SAMPLING, **vllm, "beta": 0.0, "scale_rewards": False, "reward_funcs": ["their_rewards.long_enough"]},
        "vllm": {"gpu_memory_utilization": 0.85},
        "datasets": [{"path": write_jsonl("rows.jsonl", ROWS), "type": "their_rewards.as_chat"}],
        "sequence_len": 8,
        "micro_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "learning_rate": 3e-3,
        "lr_scheduler": "constant",
        "bf16": False,
    }


def test_it_trains_as_our_own_keys_do_and_its_run_can_be_evaluated(theirs, llama):
    Path("grpo.yml").write_text(yaml.safe_dump(theirs))
    run = llmfoundry.train("grpo.yml").folder
    chats = [[{"role": "user", "content": f"{row['question']} 8 None <eos"}] for row in ROWS]
    rows = [{"prompt": chat, "answer": number, "source": "-"} for number, chat in enumerate(chats, 1)]
    ours = {
        "model": {"pretrained_model_name_or_path": llama},
        "objective": {"name": "grpo", **SAMPLING, "scale_rewards": "none", "reward_funcs": "their_rewards:long_enough"},
        "train_loader": {"dataset": {"path": write_jsonl("ours.jsonl", rows)}},
        "global_train_batch_size": 2,
        "optimizer": {"lr": 3e-3},
        "scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"},
        "precision": "fp32",
        "seed": 42,
    }
    assert_same_curve(run, llmfoundry.train(ours).folder)
    assert {each["prompt"] for each in read_jsonl(run / "rollouts.jsonl")} == {each[0]["content"] for each in chats}
    (found,) = llmfoundry.evaluate(run, data=[{"question": "a dog", "answer": "2", "source": "-"}])
    assert found["rows"][0]["prompt"] == "a dog 8 None <eos"


@pytest.mark.parametrize(("ranks", "prompts"), [(1, 1), (3, 2), (8, 6)])
def test_its_batch_counts_replies(theirs, ranks, prompts, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    config = load_config(theirs | {"gradient_accumulation_steps": 1})
    assert config.global_train_batch_size == prompts
    assert any("trl.use_vllm" in each for each in config.idle_keys)


@pytest.mark.parametrize(
    "change", [{"reward_funcs": None}, {"loss_type": "bnpo"}, {"sync_ref_model": True}, {"num_generations": 1}]
)
def test_a_problem_has_axolotls_key(theirs, change):
    with pytest.raises(ConfigError, match=f"^trl.{next(iter(change))}: ") as problem:
        load_config(theirs | {"trl": theirs["trl"] | change})
    assert not problem.value.others
