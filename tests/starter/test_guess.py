"""What `init` takes a table for. No model is opened."""

import csv
import json
import shlex
from pathlib import Path

import pytest
from support.commands import invoke
from support.data import write_jsonl
from support.headers import ASK, CHAT, FOUR, PASSAGE, PUBLISHED, SAID, rows_like

from llmfoundry.config import load_config

CLASSES, LABELS = "text-classification", "multi-label-classification"
QUESTION, ANSWER = {"prompt": "question"}, {"response": "answer"}
WITH_CONTEXT = {"instruction": "question", "input": "context", "output": "answer"}
NOON, WORKED = "At noon on day {n}.", "The timetable of pier {n} has one line. At noon on day {n}."


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def _written(file, flags=""):
    """Returns the task or objective, and the columns. No row may be skipped."""
    invoke("init", file, *shlex.split(flags))
    config = load_config("run.yaml")
    Path("run.yaml").unlink()
    assert config.first_dataset.on_bad_rows == "stop"
    columns = {key: name for key, name in (config.first_dataset.columns or {}).items() if name != "text_pair"}
    return config.objective.name if config.task.is_causal else config.task.name, columns


def _write_csv(rows):
    with Path("rows.csv").open("w", newline="") as file:
        cells = ([json.dumps(each) if isinstance(each, list | dict) else each for each in row.values()] for row in rows)
        csv.writer(file).writerows([rows[0], *cells])
    return "rows.csv"


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_columns_of_published_data_sets(name):
    row, flags, kind, columns = PUBLISHED[name]
    assert _written(write_jsonl("rows.jsonl", rows_like(row)), flags) == (kind, columns)
    # A table holds everything as text, so there no cell needs to be turned into that.
    as_text = {key: each[0] if isinstance(each, list) and len(each) == 1 else each for key, each in columns.items()}
    assert _written(_write_csv(rows_like(row)), flags) in [(kind, columns), (kind, as_text)]


@pytest.mark.parametrize(
    ("row", "kind", "columns"),
    [
        ({"prompt": ASK, "response": NOON, "id": range}, "sft", {}),
        ({"prompt": ASK, "chosen": NOON, "rejected": SAID}, "dpo", {}),
        ({"prompt": ASK, "completion": NOON, "label": (True, False)}, "kto", {}),
        ({"dialog": CHAT, "mood": SAID}, "sft", {"messages": "dialog"}),
        ({"id": range, "url": "https://example.org/{n}", "title": "Soup {n}", "body": SAID}, "sft", {"text": "body"}),
        ({"text": SAID, "source": ("web", "books")}, "sft", {"text": "text"}),
        ({"id": "1", "Kunde: ${x}": ASK, "yes": NOON}, "sft", {"prompt": "Kunde: ${x}", "response": "yes"}),
        ({"a": "q{n}", "b": "r{n}"}, "sft", {"prompt": "a", "response": "b"}),
        ({"question": ASK, "answer_type": ("time", "place"), "answer": NOON}, "sft", QUESTION | ANSWER),
        ({"question": ASK, "answer": range}, "sft", QUESTION | {"response": ["answer"]}),
        ({"question": ASK, "answers": [NOON, "noon"]}, "sft", QUESTION | {"response": "answers.0"}),
        ({"context": PASSAGE, "question": ASK, "answer": "noon"}, "sft", WITH_CONTEXT),
        ({"question": ASK, "context": PASSAGE, "answer": NOON, "text": f"{ASK} {NOON}"}, "sft", WITH_CONTEXT),
        ({"question": ASK, "hint": WORKED, "answer": NOON}, "sft", QUESTION | ANSWER),
        ({"question": ASK, "Long_CoT": WORKED, "answer": NOON}, "sft", QUESTION | ANSWER | {"reasoning": "Long_CoT"}),
        (
            {"Class Index": (1, 2), "user_zone": "Pier {n}", "Description": SAID},
            CLASSES,
            {"text": "Description", "label": "Class Index"},
        ),
        (
            {"question": ASK, "options": FOUR, "answer": (0.0, 3.0)},
            "sft",
            QUESTION | {"choices": "options", "choice_index": "answer"},
        ),
        ({"question": ASK, "answer_sentence": SAID, "answer": NOON}, "sft", QUESTION | ANSWER),
        ({"question": ASK, "solution": WORKED, "answer": NOON}, "sft", QUESTION | ANSWER | {"reasoning": "solution"}),
        (
            {"prompt": ASK, "reasoning": WORKED, "response": NOON},
            "sft",
            {key: key for key in ("prompt", "reasoning", "response")},
        ),
        (
            {"sql_prompt": ASK, "sql_context": PASSAGE, "sql": "SELECT {n};"},
            "sft",
            {"instruction": "sql_prompt", "input": "sql_context", "output": "sql"},
        ),
        (
            {
                "data_source": "sea",
                "prompt": [{"role": "user", "content": ASK}],
                "ability": "time",
                "reward_model": {"ground_truth": "{n}", "style": "rule"},
            },
            "sft",
            {"prompt": "prompt", "response": "reward_model.ground_truth"},
        ),
        (
            {"question": ASK, **dict(zip("ABCD", FOUR, strict=True)), "answer": tuple("ABCD")},
            "sft",
            QUESTION | ANSWER | {"choices": [*"ABCD"]},
        ),
        (
            {"question": ASK, "option1": NOON, "option2": SAID, "answer": (1, 2)},
            "sft",
            QUESTION | {"choices": ["option1", "option2"], "choice_number": "answer"},
        ),
        (
            {"ask": ASK, "good answer": NOON, "bad answer": SAID},
            "dpo",
            {"prompt": "ask", "chosen": "good answer", "rejected": "bad answer"},
        ),
        ({"question": ASK, "answer": NOON, "correct": (True, False)}, "kto", QUESTION | ANSWER | {"label": "correct"}),
        (
            {"id": range, "review": SAID, "category": ("food", "staff")},
            CLASSES,
            {"text": "review", "label": "category"},
        ),
        (
            {"text": SAID, "label": (0, 1), "label_text": ("sad", "glad")},
            CLASSES,
            {"text": "text", "label": "label_text"},
        ),
        ({"v1": ("ham", "spam"), "v2": SAID}, CLASSES, {"text": "v2", "label": "v1"}),
        (
            {"label": (0, 1), "title": "Soup {n}", "content": SAID},
            CLASSES,
            {"text": "title", "text_pair": "content", "label": "label"},
        ),
        ({"text": SAID, "tags": (["food"], ["food", "staff"], [])}, LABELS, {"text": "text", "labels": "tags"}),
        ({"text": SAID, "topics": ("food", "food; staff", "staff")}, LABELS, {"text": "text", "labels": ["topics"]}),
        (
            {"context": PASSAGE, "question": ASK, "answer_text": "noon", "answer_start": 33},
            "question-answering",
            {"question": "question", "context": "context", "answers": ["answer_text", "answer_start"]},
        ),
        ({"English": SAID, "French": "La soupe {n}."}, "translation", {"source": "English", "target": "French"}),
        ({"en": SAID, "ja": "スープ{n}は冷たい。"}, "sft", {"prompt": "en", "response": "ja"}),
    ],
)
def test_names_and_values_decide_together(row, kind, columns):
    assert _written(write_jsonl("rows.jsonl", rows_like(row))) == (kind, columns)


@pytest.mark.parametrize(
    ("row", "key", "choices"),
    [
        (
            {"text": SAID, "sentiment": ("sad", "glad"), "topic": ("food", "staff", "price")},
            "label",
            ["sentiment", "topic"],
        ),
        ({"question": ASK, "answer_a": NOON, "answer_b": SAID}, "response", ["answer_a", "answer_b"]),
        ({"sentence1": SAID, "sentence2": PASSAGE}, "response", ["sentence2", "sentence1"]),
        ({"text": SAID, "language": ("en", "cy")}, "label", ["language", None]),
        ({"question": ASK, "answer": NOON, "label": (0, 1)}, "response", ["answer", None]),
        ({"question": ASK, "answer": NOON, "rating": (1, 3, 5)}, "label", ["rating", None]),
        ({"question": ASK, "options": FOUR, "answer": (1, 2)}, "choice_index", ["answer", None]),
        ({"translation": {"de": "Zug {n}.", "en": "Train {n}."}}, "source", ["translation.de", "translation.en"]),
    ],
)
def test_of_two_likely_readings_neither_is_written_and_the_flags_choose_each(row, key, choices):
    lines = invoke("init", write_jsonl("rows.jsonl", rows_like(row)), status=2).stderr.splitlines()
    assert not Path("run.yaml").exists()
    assert [_written("rows.jsonl", line)[1].get(key) for line in lines if line.startswith("  --")] == choices


@pytest.mark.parametrize(
    ("row", "flags", "kind", "columns"),
    [
        (
            {"text": SAID, "label": ("sad", "glad")},
            "--task text-generation",
            "sft",
            {"prompt": "text", "response": "label"},
        ),
        ({"text": SAID, "label": (0, 1)}, "--task text-generation --column text=text", "sft", {"text": "text"}),
        (
            {"question": ASK, "answer": ("noon", "six")},
            f"--task {CLASSES}",
            CLASSES,
            {"text": "question", "label": "answer"},
        ),
        (
            {"prompt": ASK, "chosen": NOON, "rejected": SAID},
            "--objective sft",
            "sft",
            {"prompt": "prompt", "response": "chosen"},
        ),
        (
            {"context": PASSAGE, "question": ASK, "answer": "noon"},
            "--task question-answering",
            "question-answering",
            {"question": "question", "context": "context", "answers": "answer"},
        ),
        (
            {"source": SAID, "target": NOON},
            "--task translation",
            "translation",
            {"source": "source", "target": "target"},
        ),
        (
            {"body": SAID, "title": "Soup {n}"},
            "--task summarization",
            "summarization",
            {"document": "body", "summary": "title"},
        ),
        (
            {"question": ASK, "answer": NOON},
            "--column prompt=Answer --column response=question",
            "sft",
            {"prompt": "answer", "response": "question"},
        ),
        ({"question": ASK, "answer": NOON, "tip": SAID}, "--column input=tip", "sft", WITH_CONTEXT | {"input": "tip"}),
    ],
)
def test_flags_overrule_the_guess(row, flags, kind, columns):
    assert _written(write_jsonl("rows.jsonl", rows_like(row)), flags) == (kind, columns)


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"a": 1.5, "b": 2.5}, "", "'a', 'b'"),
        ({"text": SAID, "rude": (0, 1), "late": (0, 0, 1)}, "--task text-generation", "are for multi-label"),
        ({"question": ASK, "ability": "time"}, "", "hold no replies"),
        ({"sentence1": SAID, "sentence2": PASSAGE, "score": (0.5, 3.2)}, "", "regression is not offered"),
        ({"prompt": ASK, "response_a": NOON, "response_b": SAID, "winner": ("a", "b")}, "", "'winner' seems to say"),
        ({"question": ASK, "answer": NOON, "image": "{n}.png"}, "", "is missing"),
        (PUBLISHED["conll2003"][0], "", "--labels"),
        ({"prompt": ASK, "response": NOON}, "--objective dpo", "are for sft"),
        ({"prompt": ASK, "response": NOON}, "--column label=mood", "no column 'mood'"),
        ({"prompt": ASK, "response": NOON}, "--column mood", "KEY=NAME"),
        ({"prompt": ASK, "response": NOON}, "--task poems", "expected one of"),
    ],
)
def test_what_cannot_be_trained_writes_nothing(row, flags, message):
    assert message in invoke("init", write_jsonl("rows.jsonl", rows_like(row)), *flags.split(), status=2).stderr
    assert not Path("run.yaml").exists()
