"""An engine for a model that is never trained, such as a teacher. It is sharded if the run's own model is."""

from dataclasses import dataclass
from typing import cast

import torch

from llmfoundry.config.fsdp import FsdpConfig
from llmfoundry.distributed.world import World
from llmfoundry.engines.engine import Engine, Setup
from llmfoundry.engines.precision import COMPUTE_DTYPES
from llmfoundry.engines.replicated import SingleEngine
from llmfoundry.tasks.task import Task


@dataclass(frozen=True)
class _FrozenSetup(Setup):
    @property
    def frozen_dtype(self) -> torch.dtype:
        return COMPUTE_DTYPES[self.precision]


def build_frozen_engine(task: Task, world: World, precision: str, is_run_sharded: bool) -> Engine:
    """Builds an engine without an optimizer, on which only `evaluate` may be called."""
    setup = _FrozenSetup(task.config, task, world, precision, lambda parameters: cast(torch.optim.Optimizer, None))
    if world.size == 1 or not is_run_sharded:
        return SingleEngine(setup)

    from llmfoundry.engines.fsdp import FSDPEngine

    return FSDPEngine(setup, FsdpConfig(), world.size)
