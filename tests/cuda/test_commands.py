"""`eval`, `generate` and `export` after a run on the device, and the first recipe from a cached model."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from cuda_support import (
    TUNINGS,
    assert_near,
    device_type,
    need,
    need_tuning,
    on_the_cpu,
    plan_of,
    train,
    using_the_device,
)
from support import ROOT
from support.commands import invoke
from support.data import read_jsonl, write_jsonl
from support.runs import evaluations_of
from support.tasks import make_task_rows
from task_configs import need_task

import llmfoundry

ANSWERS = {"red red red red": "the cat sat", "blue": "a dog ran"}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    pairs = [{"prompt": prompt, "response": response} for prompt, response in ANSWERS.items()]
    return write_jsonl(tmp_path_factory.mktemp("data") / "rows.jsonl", pairs)


@pytest.fixture(scope="module", params=TUNINGS)
def memorised(request, causal, rows, tmp_path_factory):
    """It knows ANSWERS so well that no rounding changes its replies. The precision is the device's own choice."""
    need_tuning(request.param)
    data = {"train_loader.dataset.path": rows, "eval_loader.dataset.path": rows, "eval_interval": "1dur"}
    settings = {"max_duration": "30ba", "optimizer.lr": 3e-3, "precision": "auto"}
    if request.param != "full":
        settings["model.peft_config"] = {"r": 16, "lora_alpha": 64}
    return train(causal, tmp_path_factory.mktemp("run"), {**TUNINGS[request.param], **data, **settings})


def test_generate_gives_the_trained_replies(memorised, rows):
    with using_the_device():
        assert invoke("generate", memorised, "--prompt", "blue").stdout == ANSWERS["blue"] + "\n"
    with using_the_device():
        replies = invoke("generate", memorised / "checkpoints/step-30", "--file", rows).stdout.splitlines()
    assert [json.loads(line)["reply"] for line in replies] == list(ANSWERS.values())


def test_eval_has_the_runs_loss(memorised):
    need("rouge_score")
    with using_the_device():
        found = json.loads(invoke("eval", memorised, "--json", "--max-new-tokens", 9).stdout)
    assert (found["base"]["exact_match"], found["tuned"]["exact_match"]) == (0, 100)
    assert found["tuned"]["loss"] == pytest.approx(evaluations_of(memorised)[-1]["loss"], rel=0.05)


def test_stock_transformers_gives_the_trained_reply_from_the_export(memorised, tmp_path):
    invoke("export", memorised, "--out", tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "blue"}], add_generation_prompt=True, return_tensors="pt"
    )
    assert tokenizer.decode(model.generate(**inputs, max_new_tokens=3)[0, -3:]) == ANSWERS["blue"]


def test_samples_are_those_of_the_cpu_and_add_no_wait(causal, card, tmp_path):
    """The host waits for the tokens once in eight steps, and after the last."""
    run = train(causal, tmp_path, {"max_duration": "1ba"})
    options = {"max_new_tokens": 12, "temperature": 1, "top_p": 0.9}
    generate = partial(llmfoundry.generate, run, ["red", "red", "a cat"], **options)
    with on_the_cpu():
        expected = generate()
    with using_the_device(), card.counting() as counts:
        assert generate() == expected
    assert len([place for place in counts.places if "models/generation/" in place]) == 2


@pytest.mark.parametrize("task", ["text-classification", "summarization"])
def test_eval_of_other_tasks_has_the_cpus_figures(task_configs, reference, task):
    need_task(task)
    command = "eval", reference(task_configs[task]), "--json"
    with using_the_device():
        ours = invoke(*command).stdout
    with on_the_cpu():
        theirs = invoke(*command).stdout
    for found, expected in zip(*(map(json.loads, each.splitlines()) for each in (ours, theirs)), strict=True):
        for model in ("base", "tuned"):
            assert found[model] == pytest.approx(expected[model], rel=1e-3)
            chances = [
                [row["details"][model].pop("probability", 0) for row in each["rows"]] for each in (found, expected)
            ]
            assert chances[0] == pytest.approx(chances[1], rel=1e-3)
        assert found["rows"] == expected["rows"]


@pytest.mark.parametrize("task", ["token-classification", "question-answering"])
def test_predict_gives_the_cpus_predictions(task_configs, reference, task):
    predicting = partial(llmfoundry.predict, reference(task_configs[task]), make_task_rows(5))
    with on_the_cpu():
        expected = predicting()
    with using_the_device():
        assert [row["prediction"] for row in predicting()] == [row["prediction"] for row in expected]


@pytest.mark.parametrize("is_quantized", [False, True], ids=["lora", "qlora"])
def test_the_first_recipe_runs_offline_from_the_hubs_cache(llama, is_quantized, tmp_path, monkeypatch):
    """A tiny model stands in the cache under the name of the recipe's."""
    need("rouge_score")
    if is_quantized:
        need("bitsandbytes")
    cached, commit = Path(os.environ["HF_HUB_CACHE"]) / "models--HuggingFaceTB--SmolLM2-135M-Instruct", "0" * 40
    shutil.copytree(llama, cached / "snapshots" / commit, dirs_exist_ok=True)
    (cached / "refs").mkdir(exist_ok=True)
    (cached / "refs/main").write_text(commit)
    monkeypatch.chdir(tmp_path)
    few = write_jsonl("few.jsonl", read_jsonl(ROOT / "examples/tickets.jsonl")[:10])
    command = "train", ROOT / "yamls/ift.yaml", f"train_loader.dataset.path={few}", "global_train_batch_size=5"
    command += (f"model.load_in_4bit={is_quantized}", "max_duration=1ep")
    with using_the_device():
        invoke(*command)
    with on_the_cpu():
        invoke(*command, "save_folder=cpu", "precision=fp32", "fast_path=false")
    plan = plan_of("runs/ift")
    assert (plan["device"], plan["fast_path"]) == (device_type(), True)
    assert_near("runs/ift", "cpu", plan["precision"])

    found = json.loads(invoke("eval", "runs/ift", "--json", "--max-new-tokens", 2).stdout)
    first, *_, last = evaluations_of("runs/ift")
    assert (found["base"]["loss"], found["tuned"]["loss"]) == pytest.approx((first["loss"], last["loss"]), rel=2e-3)
    assert invoke("generate", "runs/ift", "--prompt", "Hello", "--max-new-tokens", 2).stdout
    invoke("export", "runs/ift", "--out", "merged")
    assert Path("merged/model.safetensors").exists()
