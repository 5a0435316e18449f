"""Finetune language models from one YAML file: exactly, failing early, and fast by skipping work."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llmfoundry.config import ConfigSource
    from llmfoundry.training.result import TrainResult
    from llmfoundry.utils.reports import Report

__all__ = ["train", "validate"]
__version__ = "0.1.0"


def train(config: ConfigSource) -> TrainResult:
    """Train as `config`, a YAML file's path or a mapping, describes.

    Returns the run's `folder` and its last `metrics`. Whatever the user can fix is raised as a
    `llmfoundry.utils.exceptions.UserError`. Under a launcher, every rank makes this call.
    """
    from llmfoundry.config import load_config

    checked = load_config(config)

    from llmfoundry.training.job import run_job

    return run_job(checked)


def validate(config: ConfigSource) -> Report:
    """Make the checks that `train` starts with, and open no weights.

    Returns the report as a dict of `status` ("passed" or "failed"), `errors`, `warnings` and `plan`.
    """
    from llmfoundry.config import load_config
    from llmfoundry.utils.exceptions import UserError
    from llmfoundry.utils.reports import make_report

    try:
        checked = load_config(config)
    except UserError as error:
        return make_report(error)

    from llmfoundry.training import checks

    return checks.validate(checked)[0]
