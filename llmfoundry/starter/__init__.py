"""The starter YAML file and data that `llmfoundry init` writes."""

import json
from importlib.resources import files
from pathlib import Path

from llmfoundry.utils.exceptions import InputFileError

_CHATTY_REPLY = "Thank you for getting in touch! We are sorry for the trouble, and will look into it."


def write_starter(folder: Path, objective: str) -> Path:
    """Write an example for `sft` or `dpo`, and return its YAML file."""
    tickets = _packaged("tickets.jsonl")
    contents = {"run.yaml": _packaged("run.yaml"), "tickets.jsonl": tickets}
    if objective == "dpo":
        contents = {"run.yaml": _packaged("dpo.yaml"), "pairs.jsonl": _as_pairs(tickets)}
    for name in contents:
        if (folder / name).exists():
            raise InputFileError("It exists, and is kept. Name another folder.").at(str(folder / name))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            (folder / name).write_bytes(content)
    except OSError as error:
        raise InputFileError(f"Cannot write in it: {error.strerror}.").at(str(folder)) from None
    return folder / "run.yaml"


def _packaged(name: str) -> bytes:
    return files(__name__).joinpath(name).read_bytes()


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
