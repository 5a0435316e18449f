"""Checks the number and the size of the GPUs that `validate` is asked to plan for."""

from llmfoundry.config.section import MOST_RANKS
from llmfoundry.utils.exceptions import ConfigError

_MOST_GIGABYTES = 2000


def check_planned_gpus(count: int | None, gigabytes: float | None, count_name: str, size_name: str) -> None:
    if count is not None and not (isinstance(count, int) and 1 <= count <= MOST_RANKS):
        raise ConfigError(count_name, f"it must be a whole number from 1 to {MOST_RANKS:,}.")
    if gigabytes is None and count is not None:
        raise ConfigError(count_name, f"give the GB of each GPU too, in {size_name}.")
    if gigabytes is not None and not (isinstance(gigabytes, int | float) and 1 <= gigabytes <= _MOST_GIGABYTES):
        raise ConfigError(size_name, f"it is the memory of one GPU in GB, from 1 to {_MOST_GIGABYTES:,}.")
