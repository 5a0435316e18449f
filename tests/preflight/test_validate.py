"""`validate` and `preview`: all problems in one pass, a plan that the run keeps, and what is trained made visible."""

import json

import pytest
from support.commands import invoke, previewed
from support.configs import LORA, changed, write_config
from support.data import make_chats, write_jsonl
from support.models import CHATML, make_model, make_tokenizer
from support.runs import ledger_of, steps_of
from typer.testing import CliRunner

import llmfoundry
from llmfoundry.cli.main import app
from llmfoundry.data import census
from llmfoundry.data.indexed import store
from llmfoundry.preflight.memory import estimate, remedies
from llmfoundry.tasks import task

PATH = "train_loader.dataset.path"
PAIR = {"prompt": "the cat", "response": "sat"}


def _run(command, config, tmp_path, *arguments):
    return CliRunner().invoke(app, [command, write_config(tmp_path / "run.yaml", config), *map(str, arguments)])


def _warnings(config):
    report = llmfoundry.validate(config)
    assert report["status"] == "passed", report["errors"]
    return {each["type"]: each for each in report["warnings"]}


@pytest.mark.parametrize("has_model", [True, False])
def test_six_faults_among_200_rows_come_in_one_run(config, has_model, tmp_path):
    lines = [json.dumps(row) for row in make_chats(200)]
    user, reply = json.loads(lines[3])["messages"][:2]
    faults = {
        7: lines[6][:30],
        40: json.dumps({"question": "a", "answer": "b"}),
        41: json.dumps({"messages": [reply, user]}),
        99: json.dumps({"prompt": "a", "response": 7}),
        150: json.dumps({"messages": [{**user, "role": "narrator"}, reply]}),
        200: json.dumps({"prompt": "a", "chosen": "b", "rejected": "c"}),
    }
    (tmp_path / "rows.jsonl").write_text("\n".join(faults.get(line, text) for line, text in enumerate(lines, start=1)))
    config = changed(
        config,
        {PATH: tmp_path / "rows.jsonl"} | ({} if has_model else {"model.pretrained_model_name_or_path": tmp_path}),
    )
    result = _run("validate", config, tmp_path, "--validation-info", tmp_path / "out/report.json")
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert (result.exit_code, report["status"]) == (2, "failed")
    assert [each["line"] for each in report["errors"] if "line" in each] == list(faults)
    assert len({each["type"] for each in report["errors"]}) == 6 + (not has_model)
    assert all(f"rows.jsonl:{line}: " in result.stderr for line in faults)


def test_a_rare_fault_is_not_hidden_by_many_of_another_kind(config, tmp_path, monkeypatch):
    monkeypatch.setattr(census, "MOST_LISTED_PER_KIND", 20)
    rows = write_jsonl(tmp_path / "rows.jsonl", [*({"q": str(n)} for n in range(50)), {**PAIR, "prompt": 1}])
    result = _run("validate", changed(config, {PATH: rows}), tmp_path)
    assert all(
        words in result.stderr
        for words in ("51 problems", "same on 49 more lines: 2, 3", "rows.jsonl:51: The row's 'prompt'")
    )


def test_a_config_error_gets_a_report_too(config, tmp_path):
    assert _run("validate", {**config, "sede": 1}, tmp_path, "--validation-info", tmp_path / "r.json").exit_code == 2
    assert "nearest valid key is seed" in json.loads((tmp_path / "r.json").read_text())["errors"][0]["message"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_duration": "7ba"},
        {"max_duration": "600tok", "train_loader.drop_last": True},
        {"train_loader.dataset.holdout": 0.3},
    ],
)
def test_the_plan_is_what_the_run_does(config, settings, monkeypatch, tmp_path):
    config = changed(config, settings)
    with monkeypatch.context() as patch:
        patch.delattr(task, "load_model")
        plan = llmfoundry.validate(config)["plan"]
    assert not (tmp_path / "run").exists()
    # Training tokenizes nothing again.
    monkeypatch.delattr(store, "_encode_batch")
    run = llmfoundry.train(config).folder
    steps = steps_of(run)
    assert plan["steps"] == len(steps)
    assert (
        plan["examples"]
        == len({each["line"] for each in ledger_of(run)})
        == sum(b["count"] for b in plan["length_histogram"])
    )
    for key in ("tokens", "labelled_tokens"):
        assert plan[key] == sum(step[key] for step in steps)
    computed = sum(step["computed_tokens"] for step in steps)
    assert plan["skipped_share"] == pytest.approx(1 - computed / plan["tokens"], abs=0.05)
    assert plan["disk_bytes"] >= sum(file.stat().st_size for file in run.rglob("*.safetensors"))


def test_sharding_over_more_ranks_lowers_the_memory_of_each(config, tmp_path):
    def parts(*arguments):
        _run("validate", config, tmp_path, "--validation-info", tmp_path / "r.json", *arguments)
        return json.loads((tmp_path / "r.json").read_text())["plan"]["memory_parts"]

    alone, zero2, fsdp = (
        parts(),
        parts("--ranks=4", "deepspeed_config.zero_optimization.stage=2"),
        parts("--ranks=4", "fsdp_config={}"),
    )
    assert alone["weights"] == zero2["weights"] == 4 * fsdp["weights"]
    assert alone["optimizer"] == 4 * fsdp["optimizer"] == 2 * alone["weights"]
    # It keeps a copy of its share of the weights beside the two moments.
    assert 4 * zero2["optimizer"] == 3 * alone["weights"]


def test_a_model_too_large_for_this_machine_stops_train_and_warns_in_validate(config, monkeypatch):
    for module in (estimate, remedies):
        monkeypatch.setattr(module, "device_capacity", lambda world: 450_000)
    assert "devices with fsdp_config: {}" in _warnings(config)["would_not_start"]["message"]
    with pytest.raises(remedies.OutOfMemoryError):
        llmfoundry.train(config)


def test_warnings_name_the_first_row_that_they_are_about(config, tmp_path):
    rows = [
        PAIR,
        {**PAIR, "response": "on"},
        PAIR,
        make_chats(1)[0],
        {"prompt": "a " * 99, "response": "b"},
        {"prompt": "a", "response": "b " * 99},
    ]
    dataset = {"path": write_jsonl(tmp_path / "rows.jsonl", rows), "max_seq_len": 90}
    evaluation = {"path": write_jsonl(tmp_path / "eval.jsonl", [{**PAIR, "prompt": "new"}, PAIR])}
    loaders = {
        key: {"name": "finetuning", "dataset": each}
        for key, each in (("train_loader", dataset), ("eval_loader", evaluation))
    }
    found = _warnings({**config, **loaders})
    expected = {"duplicates": 3, "earlier_replies": 4, "too_long": 5, "cut": 6, "evaluation_overlap": 2}
    assert {kind: found[kind]["line"] for kind in expected} == expected
    assert "4 rows are trained without its chat template" in found["untemplated_prompts"]["message"]
    assert _warnings(config).keys() == {"few_steps"}
    assert "eval_first" in _warnings({**config, "eval_first": True})["no_effect"]["message"]


def test_a_warm_up_that_outlasts_the_run(config):
    def warning(warm_up):
        found = _warnings({**config, "max_duration": "20ba", "scheduler": {"name": "cosine", "t_warmup": warm_up}})
        return found.get("long_warm_up", {}).get("message")

    assert "The warm-up has 100 steps and the run 20" in warning("100ba")
    assert "The warm-up has 40 steps" in warning("2dur")
    assert [warning(each) for each in ("10ba", "20ba", "1dur", 0)] == [None] * 4


def test_special_tokens_that_lora_is_told_to_leave_untrained(config, tmp_path):
    base = make_model(tmp_path / "base", tokenizer=make_tokenizer(chat_template=None))
    config = changed(config, {"model.pretrained_model_name_or_path": base, "tokenizer.chat_template": CHATML})
    assert "untrained_special_tokens" not in _warnings(config)
    config = changed(config, {"model.peft_config": LORA})
    assert "<|im_start|>, <|im_end|>" in _warnings(config)["untrained_special_tokens"]["message"]
    assert "untrained_special_tokens" not in _warnings(changed(config, {"model.peft_config": {}}))
    tuned = make_model(tmp_path / "tuned", eos_token_id=3)
    assert "untrained_special_tokens" not in _warnings(changed(config, {"model.pretrained_model_name_or_path": tuned}))


def test_several_data_sets_in_one_loader_each_have_their_own_settings(config, chats, tmp_path):
    (tmp_path / "more.csv").write_text("q,a\nthe cat,sat\na dog,ran\n")
    parts = [
        {"path": chats},
        {"path": tmp_path / "more.csv", "columns": {"prompt": "q", "response": "a"}, "system_prompt": "blue"},
    ]
    config = changed(config, {"train_loader.dataset": {"parts": parts, "system_prompt": "red"}, "max_duration": "1ep"})
    run = llmfoundry.train(config).folder
    expected = [(chats, line) for line in range(1, 12)] + [(str(tmp_path / "more.csv"), line) for line in (2, 3)]
    assert sorted((each["file"], each["line"]) for each in ledger_of(run)) == sorted(expected)
    texts = [make_tokenizer().decode(line["input_ids"]) for line in previewed(config, tmp_path)]
    assert ("system\nred<" in texts[3], "system\nblue<" in texts[-1]) == (True, True)
    assert llmfoundry.validate(run / "config.yaml")["plan"]["examples"] == 13


@pytest.mark.parametrize(
    "set_aside",
    [{"holdout": 0.3}, {"holdout": 1e-9}, {"holdout": 0.2, "carve": {"validation": 0.3}}],
    ids=["holdout", "the least holdout is one row", "carve"],
)
def test_the_json_preview_is_what_is_trained(config, set_aside, tmp_path):
    config = changed(
        config, {"max_duration": "1ep", "train_loader.dataset": config["train_loader"]["dataset"] | set_aside}
    )
    lines, run = previewed(config, tmp_path), llmfoundry.train(config).folder
    assert [line["line"] for line in lines] == sorted(each["line"] for each in ledger_of(run))
    labels = [(token, label) for line in lines for token, label in zip(line["input_ids"], line["labels"], strict=True)]
    assert len(labels) == sum(step["tokens"] for step in steps_of(run))
    assert sum(token == label for token, label in labels) == sum(step["labelled_tokens"] for step in steps_of(run))


def test_the_plain_preview_marks_trained_and_cut_text_and_keeps_escapes_off_the_terminal(config, tmp_path, monkeypatch):
    rows = [
        {"prompt": "\x1b[2J\u202e[red]", "response": "sat"},
        {"prompt": "a", "response": "the cat sat on the mat " * 9},
        PAIR,
    ]
    config = changed(
        config,
        {
            PATH: write_jsonl(tmp_path / "rows.jsonl", rows),
            "max_seq_len": 30,
            "train_loader.dataset.on_too_long": "truncate",
        },
    )
    shown = _run("preview", config, tmp_path, "--rows", 2).stdout
    assert "<|im_start|>user\n\\x1b[2J\\u202e[red]<|im_end|>\n<|im_start|>assistant\n[[sat<|im_end|>]]" in shown
    assert ("-- cut from here: " in shown, "rows.jsonl:3" in shown, "\x1b" in shown) == (True, False, False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[32msat" in _run("preview", config, tmp_path).stdout


@pytest.mark.parametrize(
    ("model_type", "settings"), [("bert", {}), ("gemma3_text", {"use_bidirectional_attention": True, "head_dim": 8})]
)
def test_a_model_that_sees_later_tokens_is_refused(config, model_type, settings, tmp_path):
    model = make_model(tmp_path / "model", model_type, **settings)
    (error,) = llmfoundry.validate(changed(config, {"model.pretrained_model_name_or_path": model}))["errors"]
    assert "sees no later tokens" in error["message"]


def test_activation_checkpointing_on_a_model_without_it_is_refused(config, tmp_path):
    settings = {"model.pretrained_model_name_or_path": make_model(tmp_path / "model", "openai-gpt")}
    (error,) = llmfoundry.validate(changed(config, {**settings, "activation_checkpointing": True}))["errors"]
    assert "does not support it" in error["message"]


def test_a_model_that_overflows_in_fp16_is_named_in_the_plan(config, tmp_path):
    model = make_model(tmp_path / "model", "gemma3_text", head_dim=14)
    gemma = changed(config, {"model.pretrained_model_name_or_path": model})
    assert "overflows in fp16" in _warnings({**gemma, "precision": "fp16"})["fp16"]["message"]
    assert "fp16" not in _warnings(gemma) | _warnings({**config, "precision": "fp16"})


def test_one_of_a_kind_is_in_the_singular(config, tmp_path):
    rows = write_jsonl(tmp_path / "one.jsonl", [{"prompt": "the cat", "response": "sat"}])
    settings = {"train_loader.dataset.path": rows, "global_train_batch_size": 1, "max_duration": "1ep"}
    said = invoke("train", write_config(tmp_path / "run.yaml", changed(config, settings))).stderr
    for text in ("1 example\n", "1 of 1 example: 1 epoch,", "only 1 step.", "Trained 1 step on 1 example in"):
        assert text in said
