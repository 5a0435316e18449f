"""`generate` and `eval`."""

import json
import shutil

import openpyxl
import peft
import pytest
import torch
import transformers
from support.commands import invoke
from support.configs import LORA, changed
from support.data import make_chats, write_jsonl
from support.models import make_model, make_tokenizer
from support.runs import evaluations_of, stock_loss
from support.tasks import make_pretrained, make_task_rows

import llmfoundry
from llmfoundry.runs.generate import TextGenerator
from llmfoundry.tasks.metrics import rouge

ANSWERS = {"red": "the cat sat", "blue": "a dog ran under the log", "world": "Hello \u00e9"}
ROWS = [{"prompt": prompt, "response": response} for prompt, response in ANSWERS.items()]
SYSTEM = "the bird flew"


def _memorising(model, folder, **dataset):
    rows = {"path": write_jsonl(folder / "rows.jsonl", ROWS), **dataset}
    return {
        "model": {"pretrained_model_name_or_path": model},
        "train_loader": {"dataset": rows},
        "max_duration": "80ba",
        "optimizer": {"lr": 1e-2},
        "precision": "fp32",
        "save_folder": str(folder / "run"),
    }


@pytest.fixture(scope="module")
def chatty(llama, tmp_path_factory):
    return llmfoundry.train(_memorising(llama, tmp_path_factory.mktemp("chatty"), system_prompt=SYSTEM)).folder


@pytest.fixture
def seen(monkeypatch):
    """The ids of the first prompt of each batch."""
    calls, generate = [], TextGenerator._generate

    def noting(self, requests, *others):
        calls.append(requests[0].prompt.tolist())
        return generate(self, requests, *others)

    monkeypatch.setattr(TextGenerator, "_generate", noting)
    return calls


@pytest.mark.parametrize("part", ["", "final", "checkpoints/step-80"])
def test_a_prompt_gets_the_trained_reply_and_stops(chatty, part):
    assert invoke("generate", chatty / part, "--prompt", "world").stdout == ANSWERS["world"] + "\n"


def test_a_chat_remembers_until_an_empty_line(chatty, llama, seen):
    replies = invoke("generate", chatty, input="red\nblue\n\nblue\n").stdout.splitlines()
    assert (replies[0], replies[-1]) == (ANSWERS["red"], ANSWERS["blue"])
    turns = [("system", SYSTEM), ("user", "red"), ("assistant", ANSWERS["red"]), ("user", "blue")]
    messages = [{"role": role, "content": text} for role, text in turns]
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    assert seen[1] == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("asked.txt", "red\r\n\r\nblue\r\n", [1, 3]),
        ("asked.csv", "Prompt;note\nred;x\nblue;y\n", [2, 3]),
        (
            "asked.jsonl",
            '{"prompt": "red", "response": "x"}\n{"messages": [{"role": "user", "content": "blue"}]}',
            [1, 2],
        ),
    ],
)
def test_a_file_is_answered_in_order(chatty, tmp_path, name, content, lines):
    (tmp_path / name).write_text(content)
    replies = [*map(json.loads, invoke("generate", chatty, "--file", tmp_path / name).stdout.splitlines())]
    assert replies == [{"line": line, "reply": ANSWERS[key]} for line, key in zip(lines, ("red", "blue"), strict=True)]


@pytest.mark.parametrize("content", ["", " \n\n"])
def test_a_file_without_prompts_is_refused(chatty, tmp_path, content):
    (tmp_path / "asked.txt").write_text(content)
    assert "holds no prompt" in invoke("generate", chatty, "--file", tmp_path / "asked.txt", status=2).stderr


def test_a_file_of_prompts_gets_no_advice_about_a_config(chatty, tmp_path):
    (tmp_path / "asked.csv").write_text("prompt,count\nred,1\nblue,2\nTotal,3\n")
    said = " ".join(invoke("generate", chatty, "--file", tmp_path / "asked.csv").stderr.split())
    assert "is left out." in said
    assert "dataset." not in said


def test_a_run_without_a_template_is_prompted_without_one(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = _memorising(llama, tmp_path, apply_chat_template=False, system_prompt=SYSTEM, path="rows.jsonl")
    run = llmfoundry.train(config).folder
    monkeypatch.chdir(run)
    assert invoke("generate", ".", "--prompt", "blue").stdout == ANSWERS["blue"] + "\n"
    shutil.rmtree(run / "run-info")
    monkeypatch.chdir(tmp_path)
    assert invoke("generate", run, "--prompt", "blue").stdout == ANSWERS["blue"] + "\n"
    assert "exact match" in invoke("eval", run, "--data", "rows.jsonl", "--max-new-tokens", 9).stdout


def as_question(row):
    return {"prompt": f"{row['prompt']} cat", "response": row["response"]}


def test_files_are_preprocessed_as_in_training_and_trained_prompts_are_still_answered(tmp_path):
    base = make_model(tmp_path / "base")
    transformers.GenerationConfig(repetition_penalty=50.0, eos_token_id=0).save_pretrained(base)
    config = _memorising(base, tmp_path, preprocessing_fn="test_using:as_question", target_prompts="all")
    run, rows = llmfoundry.train(config | {"max_duration": "120ba"}).folder, tmp_path / "rows.jsonl"
    replies = [json.loads(line)["reply"] for line in invoke("generate", run, "--file", rows).stdout.splitlines()]
    assert replies == list(ANSWERS.values())
    assert (
        json.loads(invoke("eval", run, "--data", rows, "--json", "--max-new-tokens", 9).stdout)["tuned"]["exact_match"]
        == 100
    )
    assert "these prompts do not" in invoke("generate", run, "--prompt", "red").stderr


def test_an_encoder_decoder_answers_too(tmp_path):
    config = _memorising(make_pretrained(tmp_path / "t5", "t5"), tmp_path, decoder_only_format=False)
    run = llmfoundry.train(changed(config, {"model.name": "hf_t5"})).folder
    assert invoke("generate", run, "--prompt", "blue").stdout == ANSWERS["blue"] + "\n"


def test_what_is_no_run_is_named(tmp_path, chatty):
    assert "not a run's save_folder" in invoke("generate", tmp_path, "--prompt", "a", status=2).stderr
    assert "held no rows out" in invoke("eval", chatty, status=2).stderr
    (tmp_path / "bad.jsonl").write_text('{"prompt": "red"}\n{"question": "blue"}\n{"messages": []}\n{"prompt": ""}')
    said = invoke("generate", chatty, "--file", tmp_path / "bad.jsonl", status=2).stderr
    assert all(f"bad.jsonl:{line}" in said for line in (2, 3, 4))


def test_eval_scores_generated_replies_and_warns_of_trained_rows(chatty, tmp_path):
    rows = write_jsonl(tmp_path / "new.jsonl", [*ROWS[:1], {"prompt": "blue", "response": "a dog ran"}])
    done = invoke("eval", chatty, "--data", rows, "--json", "--max-new-tokens", 12)
    found = json.loads(done.stdout)
    assert (found["base"]["exact_match"], found["tuned"]["exact_match"]) == (0, 50)
    assert found["tuned"]["rougeL"] == pytest.approx(100 * (1 + 2 / 3) / 2)
    assert {key: found["rows"][1][key] for key in ("prompt", "tuned")} == {"prompt": "blue", "tuned": ANSWERS["blue"]}
    assert "was trained, so the scores show only what was memorized" in done.stderr


def test_eval_has_the_losses_of_the_base_and_of_the_adapter(config, llama, chats):
    config = changed(config, {"model.peft_config": LORA, "eval_loader.dataset.path": chats})
    run = llmfoundry.train(config).folder
    model = peft.AutoPeftModelForCausalLM.from_pretrained(run / "final")
    with torch.no_grad(), model.disable_adapter():
        base_loss = stock_loss(model, llama, chats).item()
    for path in (run, run / "checkpoints/step-6"):
        found = json.loads(invoke("eval", path, "--json", "--max-new-tokens", 2).stdout)
        assert found["base"]["loss"] == pytest.approx(base_loss, rel=1e-4)
        assert found["tuned"]["loss"] == pytest.approx(evaluations_of(run)[-1]["loss"], rel=1e-4)


def test_a_classifier_is_evaluated_and_exported_but_writes_nothing(config, tmp_path):
    dataset = {"path": write_jsonl(tmp_path / "rows.jsonl", make_task_rows(30)), "holdout": 0.3}
    model = {"pretrained_model_name_or_path": make_pretrained(tmp_path / "bert"), "peft_config": {}}
    result = llmfoundry.train(
        config | {"task": "text-classification", "model": model, "train_loader": {"dataset": dataset}}
    )
    found = json.loads(invoke("eval", result.folder, "--json").stdout)
    assert found["tuned"]["loss"] == pytest.approx(result.metrics["holdout/loss"], rel=1e-4)
    invoke("export", next((result.folder / "checkpoints").glob("step-*")), "--out", tmp_path / "out")
    assert set(transformers.AutoConfig.from_pretrained(tmp_path / "out").label2id) == {"cat", "dog", "bird"}
    assert "writes no text" in invoke("generate", result.folder, "--prompt", "a", status=2).stderr


def test_eval_refuses_carved_rows_once_the_data_has_changed(config, tmp_path):
    dataset = {"path": write_jsonl(tmp_path / "rows.jsonl", make_chats(12)), "carve": {"validation": 0.25}}
    run = llmfoundry.train(config | {"train_loader": {"dataset": dataset}}).folder
    assert len(json.loads(invoke("eval", run, "--json", "--max-new-tokens", 1).stdout)["rows"]) == 3
    write_jsonl(tmp_path / "rows.jsonl", make_chats(13))
    assert "the training data has changed" in invoke("eval", run, status=2).stderr

    moved = (tmp_path / "rows.jsonl").rename(tmp_path / "moved.jsonl")
    shown = invoke("eval", run, "--data", moved, "--json", "--max-new-tokens", 1)
    assert "cannot be read, so it may have trained some of these rows. " in shown.stderr
    assert len(json.loads(shown.stdout)["rows"]) == 13


def test_an_adapter_is_refused_once_its_base_has_changed(config, tmp_path):
    model = {"pretrained_model_name_or_path": make_model(tmp_path / "base"), "peft_config": LORA}
    run = llmfoundry.train(config | {"model": model}).folder
    make_model(tmp_path / "base", initializer_range=0.2)
    for part in (run, run / "checkpoints/step-6"):
        assert "no longer the weights" in invoke("export", part, "--out", tmp_path / "out", status=2).stderr


def test_replies_stop_at_the_models_own_end_tokens_and_final_needs_no_base_model_and_no_report(tmp_path):
    (word,) = make_tokenizer()(" under")["input_ids"]
    base = make_model(tmp_path / "base", eos_token_id=[0, word])
    run = llmfoundry.train(_memorising(base, tmp_path)).folder
    found = json.loads(invoke("eval", run, "--data", tmp_path / "rows.jsonl", "--json", "--max-new-tokens", 9).stdout)
    shutil.rmtree(base)
    shutil.rmtree(run / "run-info")
    assert invoke("generate", run, "--prompt", "blue").stdout == found["rows"][1]["tuned"] + "\n" == "a dog ran\n"


def test_a_sheet_can_be_chosen(chatty, tmp_path):
    book = openpyxl.Workbook()
    for title in ("red", "blue"):
        sheet = book.create_sheet(title)
        for row in (["prompt"], [title]):
            sheet.append(row)
    book.save(file := tmp_path / "asked.xlsx")
    assert json.loads(invoke("generate", chatty, "--file", file, "--sheet", "blue").stdout)["reply"] == ANSWERS["blue"]
    assert "is no encoding" in invoke("generate", chatty, "--file", file, "--encoding", "x", status=2).stderr


def test_a_chat_outlives_a_line_that_is_no_text(chatty):
    done = invoke("generate", chatty, "--temperature", "1e-45", input=b"caf\xe9\nred\n")
    assert (done.stdout, "not UTF-8" in done.stderr) == (ANSWERS["red"] + "\n", True)


def test_rouge_keeps_words_with_vowel_signs_whole():
    assert rouge(["\u0915\u093f\u0924\u093e\u092c"], ["\u0915\u0941\u0924\u094d\u0924\u093e"])["rouge1"] == 0
