"""Checks that a run can split its micro-batches as `context_parallel_size` asks."""

from llmfoundry.config import Config
from llmfoundry.models.context_parallel import why_not_split
from llmfoundry.models.families import family_of
from llmfoundry.tasks.task import Task
from llmfoundry.utils.exceptions import ConfigError


def check_context_parallel(config: Config, task: Task) -> None:
    if config.context_parallel_size > 1 and (reason := why_no_context_parallel(task)):
        raise ConfigError("context_parallel_size", f"{reason}, so the tokens cannot be split. Set it to 1.")


def why_no_context_parallel(task: Task) -> str | None:
    """A teacher or a named reference runs on the same ranks, so it counts too."""
    if not task.capabilities.packs:
        return f"the model does not run on a forest ({task.capabilities.limited_because})"
    family = family_of(task.architecture)
    assert family, "only tested types are given a forest"
    if task.frozen_task and (reason := why_no_context_parallel(task.frozen_task)):
        return f"for {next(iter(task.config.objective.frozen_models))}, {reason}"
    return why_not_split(family)
