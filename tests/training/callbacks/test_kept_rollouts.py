"""What a run on rewards shows and keeps: its progress, rollouts.jsonl, and the report."""

import json
import re
from pathlib import Path
from statistics import fmean

import pytest
from support.commands import invoke
from support.configs import changed, write_config
from support.data import read_jsonl, write_jsonl
from support.rl import grpo_config, make_prompts
from support.runs import steps_of

import llmfoundry
from llmfoundry.storage.location import locate

LIMIT = 3500


@pytest.fixture
def grpo(config, tmp_path):
    return grpo_config(config, tmp_path)


def _kept(run):
    return read_jsonl(Path(run) / "rollouts.jsonl")


def test_the_reward_leads_and_every_group_is_kept_and_shown_as_text(grpo, tmp_path):
    rows = [row | {"prompt": f"<img src=x>{row['prompt']}"} for row in make_prompts()]
    write_jsonl(prompts := Path(grpo["train_loader"]["dataset"]["path"]), rows)
    prompts.chmod(0o600)
    shown = invoke("train", write_config(tmp_path / "run.yaml", grpo)).stderr
    run = Path(grpo["save_folder"])
    steps, groups = steps_of(run), _kept(run)

    assert re.search(rf"step 1/6  reward {steps[0]['reward']:.3f}  cut off \d+%  equal rewards \d+%", shown)
    assert f"Reward {steps[0]['reward']:.3f} to {steps[-1]['reward']:.3f}, cut off" in shown
    assert "  loss " not in shown
    assert [(each["group"], each["prompt"]) for each in groups] == [
        (number, rows[each["line"] - 1]["prompt"]) for number, each in enumerate(groups)
    ]
    for step in steps:
        replies = [reply for each in groups if each["step"] == step["step"] for reply in each["replies"]]
        assert len(replies) == 3 * step["examples"]
        assert fmean(each["scores"]["reward"] for each in replies) == pytest.approx(step["reward"])

    page = llmfoundry.report(run)
    body = page.read_text().partition("<body>")[2]
    assert re.findall("<h3>(.*?)</h3>", body)[0] == "Reward"
    assert re.findall(r"Sampled at step (\d)", body) == ["1", "1", "2", "5", "5", "6"]
    assert ("&lt;img src=x&gt;" in body, "<img" in body, "last loss" in body) == (True, False, False)
    assert {each.stat().st_mode & 0o077 for each in (page, run / "rollouts.jsonl")} == {0}


def test_the_limit_holds_and_a_resumed_run_in_a_store_keeps_the_same_groups(grpo, bucket):
    grpo = changed(grpo, {"objective.max_rollouts_mb": LIMIT / 1e6, "max_duration": "12ba", "save_interval": "4ba"})
    unbroken = llmfoundry.train(grpo).folder
    steps = [each["step"] for each in _kept(unbroken)]
    assert LIMIT / 3 < (unbroken / "rollouts.jsonl").stat().st_size <= LIMIT
    assert (steps[0], steps[-1] >= 9) == (1, True)

    def fail_after_a_checkpoint(line):
        assert line["step"] < 7

    stored = grpo | {"save_folder": f"{bucket.root}/run", "autoresume": True}
    with pytest.raises(AssertionError):
        llmfoundry.train(stored, callback=fail_after_a_checkpoint)
    llmfoundry.train(stored)
    lines = (locate(stored["save_folder"]) / "rollouts.jsonl").read_bytes().splitlines()
    assert [*map(json.loads, lines)] == _kept(unbroken)


def test_a_resume_drops_later_groups_and_a_fresh_start_all(grpo):
    grpo |= {"max_duration": "2ba", "save_interval": "1ba"}
    run = llmfoundry.train(grpo).folder
    unbroken = _kept(run)
    llmfoundry.train(grpo | {"load_path": str(run / "checkpoints/step-1"), "save_overwrite": True})
    assert _kept(run) == unbroken
    llmfoundry.train(changed(grpo, {"objective.max_rollouts_mb": 0, "save_overwrite": True}))
    assert not (run / "rollouts.jsonl").exists()
