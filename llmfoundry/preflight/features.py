"""Which images a run needs from a frozen tower, and how many of their features the cache has room for."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from llmfoundry.config.duration import Clock
from llmfoundry.data.indexed.loader import IndexedLoader
from llmfoundry.models.vision.cache import cache_root, file_sizes, held_bytes
from llmfoundry.preflight.outputs import disk_needed
from llmfoundry.preflight.plan import Plan
from llmfoundry.tasks.task import Task


@dataclass(frozen=True)
class NeededFeatures:
    tokens: NDArray[np.int64]
    sizes: NDArray[np.int64]
    capacity: int
    """The bytes that the whole cache may have."""

    fitting: int
    """So many of the first images are kept. The others are computed whenever they are needed."""


def needed_features(
    plan: Plan, task: Task, start: Clock | None, eval_loaders: Iterable[IndexedLoader]
) -> NeededFeatures | None:
    """`task` is the plan's or another on its rows, and `start` is None if nothing is trained.

    Returns None if no cache serves the task: the padded path reads pixels, and a trained tower changes.
    """
    if not (task.has_images and task.capabilities.packs) or task.config.model.train_vision:
        return None
    row_sets = [each.examples for each in eval_loaders]
    if start and isinstance(loader := plan.data.loader, IndexedLoader):
        row_sets.append(loader.examples_between(start, plan.end))
    tokens = np.unique(np.concatenate([np.empty(0, np.int64), *(each.image_tokens() for each in row_sets)]))
    sizes, capacity = file_sizes(task, tokens, plan.optimizations.dtype), 0
    with suppress(OSError):
        room = shutil.disk_usage(cache_root()).free + held_bytes() - (disk_needed(plan) if start else 0)
        capacity = max(0, min(int(plan.config.max_feature_cache_gb * 1e9), room // 2))
    # A teacher or a named reference has features of its own.
    share = capacity // 2 if plan.task.frozen_task else capacity
    return NeededFeatures(tokens, sizes, capacity, int(np.count_nonzero(sizes.cumsum() <= share)))


def feature_figures(plan: Plan, start: Clock) -> dict[str, dict[str, int]]:
    """Returns what the report's `plan` says of the cache."""
    if not (needed := needed_features(plan, plan.task, start, plan.eval_loaders.values())):
        return {}
    images = {"images": len(needed.tokens), "cached_images": needed.fitting}
    return {"features": {**images, "bytes": int(needed.sizes.sum()), "capacity": needed.capacity}}
