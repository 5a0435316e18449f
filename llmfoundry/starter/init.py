"""What `llmfoundry init` writes: an example with its data, or a YAML file for the user's own."""

import json
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, get_args

from llmfoundry.config.json_schema import json_schema_text
from llmfoundry.config.schema.data import ExampleKey
from llmfoundry.config.schema.task import TaskConfig, task_named
from llmfoundry.utils.exceptions import ConfigError, InputFileError, listed
from llmfoundry.utils.words import plain_name

_SCHEMA_FILE = "llmfoundry.schema.json"
_SCHEMA_LINE = f"# yaml-language-server: $schema={_SCHEMA_FILE}\n".encode()
_CHATTY_REPLY = "Thank you for getting in touch! We are sorry for the trouble, and will look into it."


def is_data(path: Path) -> bool:
    """Whether `path` names a data file. One that is missing is told from a new folder by its suffix."""
    if path.exists():
        return not path.is_dir()

    from llmfoundry.data.readers.files import READERS
    from llmfoundry.data.readers.reader import format_suffix

    return format_suffix(str(path)) in READERS


def write_starter(folder: Path, objective: str) -> Path:
    """Write an example for `sft`, `dpo` or `grpo`, and return its YAML file."""
    tickets = _packaged("tickets.jsonl")
    contents = {"run.yaml": _packaged("run.yaml"), "tickets.jsonl": tickets}
    if objective == "dpo":
        contents = {"run.yaml": _packaged("dpo.yaml"), "pairs.jsonl": _as_pairs(tickets)}
    elif objective == "grpo":
        from llmfoundry.starter.rl import sums

        contents = {"run.yaml": _packaged("grpo.yaml"), "rewards.py": _packaged("rewards.py.txt")}
        contents |= zip(("sums.jsonl", "held-out-sums.jsonl"), sums(), strict=True)
    return _write(folder, contents)


def write_for_data(
    data: Path, column: Sequence[str] | None = None, labels: str | None = None, **flags: Any
) -> tuple[Path, str]:
    """Write a YAML file for the user's data into the working directory, and return it with its text."""
    from llmfoundry.starter.guess import the_reading
    from llmfoundry.starter.proposal import config_text
    from llmfoundry.starter.reading import Wishes
    from llmfoundry.starter.table import Table

    flags["task"] = task_named(flags.get("task"))
    if flags["task"] not in (None, *TaskConfig.KEYS):
        raise ConfigError("--task", f"expected one of {', '.join(TaskConfig.KEYS)}, not {flags['task']!r}.")
    table = Table.read(str(data), flags.get("encoding"))
    picks = _picks(column or (), [each.name for each in table.columns])
    wishes = Wishes(columns=picks, labels=[each.strip() for each in labels.split(",")] if labels else (), **flags)
    text = config_text(table, the_reading(table, wishes), wishes)
    return _write(Path(), {"run.yaml": text.encode()}), text


def _picks(written: Sequence[str], names: Sequence[str]) -> dict[str, str | list[str]]:
    """Reads the values of `--column`. A key that is given again gets a list of columns."""
    picks: dict[str, list[str]] = {}
    for each in written:
        key, _, name = each.partition("=")
        if key not in get_args(ExampleKey):
            raise ConfigError(
                "--column", f"write KEY=NAME, with a key of dataset.columns, as in label=topic. Found {each!r}."
            )
        found = name if name in names else {plain_name(known): known for known in names}.get(plain_name(name))
        if not found:
            raise ConfigError("--column", f"the data has no column {name!r}. It has {listed(names)}.")
        picks.setdefault(key, []).append(found)
    return {key: found[0] if len(found) == 1 else found for key, found in picks.items()}


def _write(folder: Path, contents: dict[str, bytes]) -> Path:
    for name in contents:
        if (folder / name).exists():
            raise InputFileError("It exists, and is kept. Move it, or use another folder.").at(str(folder / name))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            (folder / name).write_bytes(_SCHEMA_LINE + content if name == "run.yaml" else content)
        (folder / _SCHEMA_FILE).write_text(json_schema_text())
    except OSError as error:
        raise InputFileError(f"Cannot write in it: {error.strerror}.").at(str(folder)) from None
    return folder / "run.yaml"


def _packaged(name: str) -> bytes:
    return files("llmfoundry.starter").joinpath(name).read_bytes()


def _as_pairs(tickets: bytes) -> bytes:
    """Each ticket is preferred to a chatty reply, or to a ticket that has the wrong topic."""
    rows = [json.loads(line) for line in tickets.splitlines()]
    topics = sorted({json.loads(row["response"])["topic"] for row in rows})
    pairs = []
    for number, row in enumerate(rows):
        ticket = json.loads(row["response"])
        wrong_topics = [topic for topic in topics if topic != ticket["topic"]]
        wrong_ticket = json.dumps({**ticket, "topic": wrong_topics[number // 4 % len(wrong_topics)]})
        rejected = wrong_ticket if number % 4 else _CHATTY_REPLY
        pairs.append({"prompt": row["prompt"], "chosen": row["response"], "rejected": rejected})
    return "".join(json.dumps(pair) + "\n" for pair in pairs).encode()
