"""Evaluation rows are formatted as the training rows are, unless their own loader says otherwise."""

import itertools
from collections.abc import Iterator
from typing import Any

from llmfoundry.config import Config
from llmfoundry.config.schema.data import DatasetConfig, EvalLoaderConfig, FormatConfig, SourceConfig
from llmfoundry.data.readers.sources import good_rows
from llmfoundry.preflight.data.loaders import open_data
from llmfoundry.preflight.findings import Findings
from llmfoundry.preflight.task import with_objective
from llmfoundry.tasks import TASKS

_SHAPE = {"columns", "preprocessing_fn", "preprocessing_setup", "message_keys", "roles"}
# Evaluation data may come in another form, such as chats, so each of these groups is taken only where it fits.
_GROUPS = {"split_on"}, _SHAPE
# Other rows' images may have the names of the trained ones.
_KEYS = {*FormatConfig.model_fields, *itertools.chain(*_GROUPS), "cells"} - {"image_folder"}
# llm-foundry has these keys too, and gives each loader its own.
_LLM_FOUNDRYS = {"columns", "preprocessing_fn", "max_seq_len", "on_too_long", "target_prompts", "target_responses"}
_ROWS_TRIED = 10


def with_inherited_formats(config: Config) -> Config:
    """Gives each evaluation data set the training data's format keys that it does not set."""
    for loader_key, loader in config.eval_loaders.items():
        for key, dataset in loader.sources(loader_key).items() if loader.inherit else ():
            choices = [*_choices(config, key, _inherited(config, loader, dataset))]
            readable = (each for each in choices if len(choices) == 1 or _can_read(each, key))
            config = next(readable, choices[0])
    return config


def without_unfitting_columns(config: Config, key: str) -> Config:
    """Removes `columns` from the data set with this key, if its rows can be read only without them."""
    if not config.datasets[key].columns or _can_read(config, key):
        return config
    bare = config.with_changes({f"{key}.columns": None})
    return bare if _can_read(bare, key) else config


def _inherited(config: Config, loader: EvalLoaderConfig, dataset: SourceConfig) -> dict[str, Any]:
    own = dataset.model_fields_set | loader.dataset.model_fields_set
    if own & {"columns", "preprocessing_fn"}:
        own |= {"columns", "preprocessing_fn", "preprocessing_setup"}
    if loader.name == "finetuning":
        own |= _LLM_FOUNDRYS
    values = {name: _of_training(config.train_loader.dataset, name) for name in _KEYS - own}
    return {name: value for name, value in values.items() if value != getattr(dataset, name)}


def _of_training(dataset: DatasetConfig, name: str) -> Any:
    """Returns the value that all parts have, or else that of the data set around them."""
    first, *others = (getattr(part, name) for part in dataset.parts or [dataset])
    return first if all(each == first for each in others) else getattr(dataset, name)


def _choices(config: Config, key: str, inherited: dict[str, Any]) -> Iterator[Config]:
    """Yields the config with all the inherited keys, and then without more and more of the groups."""
    groups = [group for group in _GROUPS if group & inherited.keys()]
    for count in range(len(groups) + 1):
        for left_out in itertools.combinations(groups, count):
            names = inherited.keys() - set().union(*left_out)
            yield config.with_changes({f"{key}.{name}": inherited[name] for name in names})


def _can_read(config: Config, key: str) -> bool:
    """Whether any of the first rows of a data set is an example."""
    sources = open_data(config, Findings()).indexed
    parser = TASKS[config.task.name].PARSER(with_objective(config, sources, Findings()))
    return any(True for _ in good_rows(sources.get(key), parser.parse, config.datasets[key], _ROWS_TRIED))
