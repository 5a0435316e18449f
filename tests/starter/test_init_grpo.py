"""What `llmfoundry init --objective grpo` writes."""

import re
import runpy
from pathlib import Path

import pytest
from support.commands import invoke
from support.data import read_jsonl, write_jsonl

import llmfoundry
from llmfoundry.config import load_config


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_example_passes_the_checks_and_holds_out_both_orders_of_a_sum(llama):
    invoke("init", "sums", "--objective", "grpo")
    invoke("validate", "sums/run.yaml", f"model.pretrained_model_name_or_path={llama}")
    trained, held_out = (
        [sorted(re.findall(r"\d+", row["prompt"])) for row in read_jsonl(f"sums/{name}.jsonl")]
        for name in ("sums", "held-out-sums")
    )
    assert len(held_out) >= 100
    assert not any(each in trained for each in held_out)
    reward = runpy.run_path("sums/rewards.py")["right_and_brief"]
    replies = ["3 + 4 = 7.", "7 + 1", "", "7"]
    assert reward(replies, [[0] * 14, [0], [0], [0] * 15], total=[7] * 4) == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("answer", "rewards"),
    [
        (lambda n: n, ["number_match"]),
        (lambda n: f"There are {n} more.\n#### {n + 2}", ["number_match"]),
        (lambda n: f'{{"count": {n}}}', ["json_match", "f1"]),
        (lambda n: ("ferry", "train")[n % 2], ["exact_match", "f1"]),
        (lambda n: f"The boat {n} leaves when the tide has turned and the wind is fair.", ["rougeL"]),
    ],
)
def test_the_reward_fits_the_answers(answer, rewards, llama):
    rows = [{"question": f"When does the boat {n} leave?", "answer": answer(n)} for n in range(20)]
    invoke("init", write_jsonl("boats.jsonl", rows), "--objective", "grpo", "--model", llama)
    assert load_config("run.yaml").objective.reward_funcs == rewards
    assert llmfoundry.validate("run.yaml")["errors"] == []


def test_prompts_without_answers_are_told_to_bring_a_function():
    file = write_jsonl("boats.jsonl", [{"prompt": f"When does the boat {n} leave?"} for n in range(20)])
    assert "write a reward function" in invoke("init", file, "--objective", "grpo", status=2).stderr
    assert not Path("run.yaml").exists()
