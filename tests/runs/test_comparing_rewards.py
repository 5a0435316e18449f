"""The commands on a run that has learned from rewards."""

import json
from statistics import fmean

import pytest
from scipy import stats
from support.commands import invoke
from support.configs import LORA, changed
from support.data import write_jsonl
from support.rl import grpo_config, make_prompts
from support.runs import evaluations_of
from support.tool_use import tool_config

import llmfoundry
from llmfoundry.runs.evaluate import tables
from llmfoundry.runs.evaluate.comparison import Comparison
from llmfoundry.runs.evaluate.models import Result

ROWS = make_prompts(12)


@pytest.fixture(scope="module")
def grpo(base_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rewarded")
    changes = {
        "model.peft_config": LORA,
        "eval_loader.dataset.path": write_jsonl(folder / "held-out.jsonl", ROWS[5:]),
        "optimizer.lr": 0.05,
        "max_duration": "2ba",
        "eval_first": True,
        "save_folder": str(folder / "run"),
    }
    return changed(grpo_config(base_config, folder, reward_funcs=["support.rl:even_ids"], beta=0.01), changes)


@pytest.fixture(scope="module")
def run(grpo):
    return llmfoundry.train(grpo).folder


def test_base_and_tuned_have_the_rewards_of_training_and_a_paired_interval(run):
    (found,) = llmfoundry.evaluate(run)
    first, *_, last = evaluations_of(run)
    assert [found[name]["reward"] for name in ("base", "tuned")] == pytest.approx([first["reward"], last["reward"]])
    assert "loss" not in found["tuned"]
    before, after = ([row["details"][name]["scores"]["reward"] for row in found["rows"]] for name in ("base", "tuned"))
    interval = stats.ttest_rel(after, before).confidence_interval()
    assert [*found["difference"]["reward"].values()] == pytest.approx([fmean(after) - fmean(before), *interval])
    assert found["winner"]["may_be_noise"] == (interval.low < 0 < interval.high)


def test_a_file_of_prompts_is_scored_without_those_that_were_trained(run, tmp_path):
    result = invoke("eval", run, "--data", write_jsonl(tmp_path / "all.jsonl", ROWS), "--max-new-tokens", 1)
    assert "all.jsonl, 7 rows" in result.stdout
    assert "lowest rewards" in result.stdout
    assert "Nothing is generated" not in result.stderr
    # The reward of one token is 0 or 1.
    assert "(reward 0." not in result.stdout


def test_all_models_get_the_rewards_of_the_first_run_that_has_any(run, base_config, tmp_path):
    rows = [{"prompt": row["prompt"], "response": "sat"} for row in ROWS[5:7]]
    changes = {"train_loader.dataset.path": write_jsonl(tmp_path / "sft.jsonl", rows), "max_duration": "1ba"}
    supervised = str(llmfoundry.train(changed(base_config, changes | {"save_folder": str(tmp_path / "sft")})).folder)
    export = str(llmfoundry.export(run, out=tmp_path / "model", format="merged"))

    found = json.loads(invoke("eval", supervised, run, export, "--json").stdout)
    rewards = {name: each["figures"]["reward"] for name, each in found["models"].items()}
    assert (found["winner"]["figure"], len(found["rows"])) == ("reward", 5)
    assert rewards[export] == rewards[str(run)] != rewards[supervised]
    card = (tmp_path / "model/README.md").read_text()
    assert ("reward of the last step" in card, "[even_ids]" in card) == (True, True)
    assert not any(text in card for text in ("loss of", "support.rl"))


def test_a_run_that_goes_on_from_it_is_compared_with_it(run, grpo, tmp_path):
    changes = {"load_path": str(run), "load_weights_only": True, "save_folder": str(tmp_path / "next")}
    (found,) = llmfoundry.evaluate(llmfoundry.train(grpo | changes | {"max_duration": "1ba", "eval_first": False}))
    assert found["base"]["reward"] == pytest.approx(evaluations_of(run)[-1]["reward"])
    assert llmfoundry.generate(run, ROWS[5]["prompt"], max_new_tokens=5) == [found["rows"][0]["base"]]


def test_a_run_has_its_tools_beside_a_model_that_can_have_none(base_config, llama, tmp_path):
    changes = {"max_duration": "1ba", "save_folder": str(tmp_path / "run")}
    run = llmfoundry.train(tool_config(base_config, tmp_path) | changes).folder
    result = invoke("eval", run, llama, "--data", write_jsonl(tmp_path / "new.jsonl", ROWS[5:7]), "--json")
    details = json.loads(result.stdout)["rows"][0]["details"]
    assert ["earlier" in each for each in details.values()] == [True, False]
    assert all("reward" in each["scores"] for each in details.values())
    assert "gets no tools" in result.stderr


def test_no_winner_is_named_by_means_over_different_rows():
    def result(*rewards):
        rows = [{"prediction": "", "reference": "", "scores": {"reward": each}} for each in rewards]
        return Result({"examples": len(rows), "reward": fmean(each for each in rewards if each is not None)}, rows, [])

    found = Comparison("test", "text-generation", {"a": result(1, 0, 1), "b": result(1, None, None)}, "reward", ())
    assert found.winner is None
    assert "different rows" in [*tables.scores(found)][-1]
