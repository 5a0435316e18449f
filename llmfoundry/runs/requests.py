"""The prompts of a file."""

from pathlib import Path
from typing import Any

from llmfoundry.config import Config
from llmfoundry.data.finetuning.examples import Chat
from llmfoundry.data.finetuning.formats import EXAMPLE_KEYS, parse_request, pick_columns
from llmfoundry.data.jsonl import parsed
from llmfoundry.data.pairs.corpus import read_text_lines
from llmfoundry.data.readers import files
from llmfoundry.data.readers.rows import ReadOptions, Remark, format_suffix
from llmfoundry.tasks.cells import text_in
from llmfoundry.utils.exceptions import UserError, raise_together


def read_requests(file: Path, config: Config) -> list[tuple[int, Chat | str]]:
    """A .txt file has a prompt on each line. Any other has rows like the training data's."""
    name, dataset = str(file), config.first_dataset
    if format_suffix(name) == ".txt":
        return [(line, text) for line, text in enumerate(read_text_lines(name), start=1) if text.strip()]
    requests: list[tuple[int, Chat | str]] = []
    problems: list[Any] = []
    for line, row in files.read_rows(name, ReadOptions([*(dataset.columns or {}).values(), *EXAMPLE_KEYS])):
        try:
            if not isinstance(row, Remark):
                requests.append((line, _request(parsed(row), config)))
        except UserError as error:
            problems.append(error.at(name, line))
    raise_together(problems)
    return requests


def _request(row: object, config: Config) -> Chat | str:
    dataset = config.first_dataset
    for key, column in (dataset.columns or {}).items():
        if key in ("source", "document"):
            return text_in(pick_columns(row, {key: column}), key)
    return parse_request(row, dataset)
