"""Finetune language models from one YAML file. Training is exact, fails early, and is fast by skipping work."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llmfoundry.utils.version import __version__ as __version__

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping

    from llmfoundry.config import Config, ConfigSource
    from llmfoundry.training.result import TrainResult
    from llmfoundry.utils.reports import Report

__all__ = ["train", "validate"]


def train(
    config: ConfigSource,
    *,
    data: Iterable[Mapping[str, Any]] | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
) -> TrainResult:
    """Train the run that `config` describes. `config` is the path of a YAML file, or a mapping.

    `data`, a list of rows or a `datasets.Dataset`, takes the place of `train_loader.dataset.path`. `callback` is called
    on the main rank with each line of metrics.jsonl, as a dict.

    Returns the run's `folder` and its last `metrics`. Whatever the user can fix is raised as a
    `llmfoundry.utils.exceptions.UserError`. Under a launcher, every rank makes this call.
    """
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be one function, not a {type(callback).__name__}.")
    checked = _load(config, data)

    from llmfoundry.training.job import run_job

    return run_job(checked, callback)


def validate(config: ConfigSource, *, data: Iterable[Mapping[str, Any]] | None = None) -> Report:
    """Run the checks that `train` starts with, without loading any weights.

    Returns the report as a dict of `status` ("passed" or "failed"), `errors`, `warnings` and `plan`.
    """
    from llmfoundry.utils.exceptions import UserError
    from llmfoundry.utils.reports import make_report

    try:
        checked = _load(config, data)
    except UserError as error:
        return make_report(error)

    from llmfoundry.preflight import checks

    return checks.validate(checked)[0]


def _load(config: ConfigSource, data: Iterable[Mapping[str, Any]] | None) -> Config:
    from llmfoundry.config import load_config

    if data is None:
        return load_config(config)

    from llmfoundry.data.given import as_overrides

    return load_config(config, as_overrides(data))
