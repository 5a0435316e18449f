"""Every key that a message advises works as it is typed there, in the file and as an override."""

import ast
import re

import pytest
import yaml
from support import ROOT

import llmfoundry
from llmfoundry.config import load_config
from llmfoundry.config.errors import _schema_keys
from llmfoundry.config.schema.run import UserConfig
from llmfoundry.utils.exceptions import ConfigError

KEYS = set(_schema_keys(UserConfig))
KEYS |= {key.removeprefix("train_loader.") for key in KEYS if key.startswith("train_loader.dataset")}
NAMES = {name for key in KEYS for name in key.split(".")}
FILE_NAME = re.compile(r"\w+\.(json|jsonl|safetensors|model|yaml|pt|bin|gguf)")
# Text after a verb of advice, or before a value.
ADVISED = re.compile(r"(?:\b(?i:set|raise|lower|use|it in|layers in) )([a-z_\d.]*[a-z\d])|(?<![\w.{])([a-z_\d.]+): \S")
DOTTED = re.compile(r"(?<![\w./{-])[a-z_]+(?:\.[a-z_\d]+)+")


def _messages():
    """What is in config/ is said at its own key, the starter writes YAML, and a model card has Python."""
    for file in ROOT.glob("llmfoundry/**/*.py"):
        if {"config", "starter"}.isdisjoint(file.relative_to(ROOT).parts):
            nodes = list(ast.walk(ast.parse(file.read_text())))
            docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
            values = (node.value for node in nodes if isinstance(node, ast.Constant) and id(node) not in docstrings)
            texts = (each for each in values if isinstance(each, str) and "from transformers import" not in each)
            yield from ((file.name, text) for text in texts if " " in text)


def _is_a_key(key):
    """A mapping that is passed on to a library takes any key."""
    return key in KEYS or (key.rpartition(".")[0] in KEYS and key.split(".")[-2].endswith(("kwargs", "overrides")))


def test_messages_name_keys_in_full():
    wrong = set()
    for file, text in _messages():
        bare = (key for match in ADVISED.findall(text) for key in match if "_" in key)
        dotted = (key for key in DOTTED.findall(text) if not FILE_NAME.fullmatch(key))
        wrong |= {(file, key) for key in (*bare, *dotted) if key.split(".")[0] in NAMES and not _is_a_key(key)}
    assert wrong == set()


@pytest.mark.parametrize(
    "written",
    [
        {"dataset.apply_chat_template": True},
        {"dataset": {"apply_chat_template": True}},
        {"train_loader.dataset.apply_chat_template": True},
    ],
)
def test_a_key_works_in_the_file_as_a_message_writes_it(written, config):
    assert load_config(config | written) == load_config(config, ["train_loader.dataset.apply_chat_template=true"])
    assert (
        load_config(config | written, ["dataset.apply_chat_template=false"]).first_dataset.apply_chat_template is False
    )


def test_a_fault_in_such_a_key_has_its_line(config, tmp_path):
    lines = len((text := yaml.safe_dump(config)).splitlines())
    (file := tmp_path / "run.yaml").write_text(f"{text}dataset.on_too_long: cut\n")
    with pytest.raises(ConfigError, match=f"run.yaml:{lines + 1}: train_loader.dataset.on_too_long: expected"):
        load_config(file)


def test_advice_about_evaluation_data_names_its_own_section(config, tmp_path):
    (file := tmp_path / "eval.csv").write_text("prompt,response\nCafé?,Yes.\n", encoding="cp1252")
    config |= {"eval_loader": [{"dataset": {"path": str(file)}}]}
    key = re.search(r"\S*dataset\.encoding", llmfoundry.validate(config)["errors"][0]["message"])[0]
    assert key == "eval_loader.0.dataset.encoding"
    assert llmfoundry.validate(config | {key: "cp1252"})["status"] == "passed"
