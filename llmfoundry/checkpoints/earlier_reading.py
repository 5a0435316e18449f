"""Advice for resuming a checkpoint of the first release, which read some folders, rows and labels differently."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from llmfoundry.config import Config
from llmfoundry.data.readers import files
from llmfoundry.utils.exceptions import UserError


def is_from_first_release(stored_settings: Mapping[str, Any]) -> bool:
    """Whether a checkpoint is from the first release. Its settings then lack `split_on`, which was added later."""
    return "train_loader.dataset.split_on" not in stored_settings


def how_to_keep_its_rows(config: Config) -> str:
    """Returns advice for a checkpoint of the first release whose rows now give different tokens."""
    ways = [*_settings_that_read_as_before(config), "finish the run with the release that wrote the checkpoint"]
    return (
        "The checkpoint is from an earlier release, which misread some data. If you have changed nothing and want to "
        f"go on with the rows as it read them, {'; or '.join(ways)}."
    )


def _settings_that_read_as_before(config: Config) -> Iterator[str]:
    for key, dataset in config.train_loader.sources("train_loader").items():
        with suppress(UserError):
            if any(map(files.is_folder, dataset.paths)):
                # The first release trained on all of a folder's files, test data included.
                yield f"set {key}.path: {json.dumps(files.find_files(dataset.paths), ensure_ascii=False)}"
        if dataset.ignore_extra_keys and not dataset.columns:
            yield f"leave out keys that it ignored, such as history, by naming the others in {key}.columns"
    if "labels" in config.task.KEYS[config.task.name]:
        yield "set task.labels to the labels in the run's run-info/validation.json"
