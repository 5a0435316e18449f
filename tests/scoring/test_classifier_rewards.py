"""Sequence classifiers as rewards, against plain transformers."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.configs import changed
from support.data import read_jsonl, write_jsonl
from support.rl import grpo_config
from support.tasks import make_pretrained, make_task_rows

import llmfoundry
from llmfoundry.config.user_code import UserCode
from llmfoundry.scoring.classifier import Classifier
from llmfoundry.utils.exceptions import ConfigError

STOCK = transformers.AutoModelForSequenceClassification


@pytest.fixture(scope="module")
def reward_model(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "helpful-v1.5"
    torch.manual_seed(0)
    STOCK.from_pretrained(llama, num_labels=1, pad_token_id=0).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(llama).save_pretrained(folder)
    return str(folder)


def _stock(folder):
    model, tokenizer = STOCK.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer, lambda *texts: model(**tokenizer(*texts, return_tensors="pt")).logits[0]


def test_a_reward_model_scores_the_chat_and_is_planned_without_its_weights(config, reward_model, tmp_path, monkeypatch):
    grpo = grpo_config(config, tmp_path, reward_funcs=[reward_model]) | {"max_duration": "1ba"}
    with monkeypatch.context() as patch:
        patch.delattr(Classifier, "load")
        plans = [llmfoundry.validate(each)["plan"] for each in (grpo, grpo_config(config, tmp_path))]
    size = sum(each.nbytes for each in load_file(f"{reward_model}/model.safetensors").values())
    assert plans[0]["memory_parts"]["weights"] - plans[1]["memory_parts"]["weights"] == size

    result, (tokenizer, logits) = llmfoundry.train(grpo), _stock(reward_model)
    assert result.metrics["helpful-v1.5"] == result.metrics["reward"]
    for group in read_jsonl(result.folder / "rollouts.jsonl"):
        for reply in group["replies"]:
            chat = [{"role": "user", "content": group["prompt"]}, {"role": "assistant", "content": reply["prediction"]}]
            expected = logits(tokenizer.apply_chat_template(chat, tokenize=False)).item()
            assert reply["scores"]["reward"] == pytest.approx(expected, abs=1e-5)


def test_a_resume_warns_of_a_changed_classifier(config, reward_model, tmp_path):
    folder = Path(shutil.copytree(reward_model, tmp_path / "judge"))
    grpo = grpo_config(config, tmp_path, reward_funcs=[str(folder)]) | {"max_duration": "1ba", "autoresume": True}
    llmfoundry.train(grpo)
    weights = load_file(folder / "model.safetensors")
    save_file({name: 2 * each for name, each in weights.items()}, folder / "model.safetensors")
    assert any(
        "The model of objective.reward_funcs.0" in each["message"] for each in llmfoundry.validate(grpo)["warnings"]
    )


def test_a_score_is_the_same_in_any_batch_and_a_long_text_keeps_its_end(reward_model):
    classifier, long = Classifier(UserCode(reward_model)), "the cat " * 400
    together = classifier(["a", long, "dog " + long, long, ""], [" mat", "sat", "sat", "flew", ""])
    assert together[0] == classifier(["a"], [" mat"])[0] == pytest.approx(_stock(reward_model)[1]("a mat").item())
    assert together[1] == together[2] != together[3]


@pytest.mark.parametrize("reads_pairs", [False, True])
def test_one_of_our_runs_gives_the_probability_of_the_named_label(config, tmp_path, reads_pairs):
    pair = {"text_pair": "the mat"} if reads_pairs else {}
    rows = [{"text": row["text"], "label": row["label"], **pair} for row in make_task_rows(6)]
    changes = {
        "task": "text-classification",
        "model.pretrained_model_name_or_path": make_pretrained(tmp_path / "bert"),
        "train_loader.dataset.path": write_jsonl(tmp_path / "pets.jsonl", rows),
        "max_duration": "1ba",
    }
    run = llmfoundry.train(changed(config, changes)).folder
    with pytest.raises(ConfigError, match=f"has the labels .* as in {run}#dog"):
        Classifier(UserCode(run))
    (score,) = Classifier(UserCode(f"{run}#dog"))(["a cat"], ["the red bird"])
    texts = ["a cat"] * reads_pairs + ["the red bird"]
    assert score == pytest.approx(_stock(run / "final")[1](*texts).softmax(0)[2].item())


def test_what_cannot_score_safely_is_refused_by_its_key(config, llama, reward_model, tmp_path):
    pickled = Path(shutil.copytree(reward_model, tmp_path / "pickled"))
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    with_code = Path(shutil.copytree(reward_model, tmp_path / "with-code"))
    (with_code / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    reasons = {
        llama: "no sequence",
        pickled: "a pickle",
        with_code: "no code",
        tmp_path / "gone": "no model",
    }
    report = llmfoundry.validate(grpo_config(config, tmp_path, reward_funcs=[*map(str, reasons)]))
    for number, (error, reason) in enumerate(zip(report["errors"], reasons.values(), strict=True)):
        assert f"objective.reward_funcs.{number}" in error["message"]
        assert reason in error["message"]
