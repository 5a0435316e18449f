"""Files of prompts, or of rows to evaluate on."""

from pathlib import Path
from typing import Any

from llmfoundry.config import Config
from llmfoundry.config.data import DatasetConfig, FormatConfig
from llmfoundry.data.finetuning.examples import Chat
from llmfoundry.data.finetuning.formats import parse_request, pick_columns
from llmfoundry.data.finetuning.preprocessing import dataset_constructor, open_examples, run_code_file
from llmfoundry.data.jsonl import parsed
from llmfoundry.data.readers.lines import read_text_lines
from llmfoundry.data.readers.rows import Remark, format_suffix
from llmfoundry.tasks.cells import text_in
from llmfoundry.utils.exceptions import UserError, raise_together


def read_requests(file: Path, config: Config) -> list[tuple[int, Chat | str]]:
    """A .txt file has a prompt on each line. Any other has rows like the training data's."""
    name = str(file)
    if format_suffix(name) == ".txt":
        return [(line, text) for line, text in enumerate(read_text_lines(name), start=1) if text.strip()]
    requests: list[tuple[int, Chat | str]] = []
    problems: list[Any] = []
    for _, line, row in open_examples(like_training(config, file)).rows():
        try:
            if not isinstance(row, Remark):
                requests.append((line, _request(parsed(row), config)))
        except UserError as error:
            problems.append(error.at(name, line))
    raise_together(problems)
    return requests


def like_training(config: Config, file: Path) -> DatasetConfig:
    """A data set of `file` that is read as the training data was."""
    for path in config.code_paths:
        run_code_file(path)
    trained = config.first_dataset
    settings = trained.model_dump(include={*FormatConfig.model_fields, "preprocessing_fn"})
    if trained.hf_name in dataset_constructor.registered and not trained.columns:
        settings["preprocessing_fn"] = trained.preprocessing_fn or trained.hf_name
    return DatasetConfig.model_validate({**settings, "path": str(file)})


def _request(row: object, config: Config) -> Chat | str:
    dataset = config.first_dataset
    for key, column in (dataset.columns or {}).items():
        if key in ("source", "document"):
            return text_in(pick_columns(row, {key: column}), key)
    return parse_request(row, dataset)
