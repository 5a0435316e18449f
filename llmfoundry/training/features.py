"""Fills the cache of a frozen tower's features before the text model loads. All ranks share the work."""

import os
from collections.abc import Iterable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from llmfoundry.config.duration import Clock
from llmfoundry.data.indexed.loader import IndexedLoader
from llmfoundry.distributed.world import World, ranks_on_this_node
from llmfoundry.models.vision.cache import FeatureCache, cache_root
from llmfoundry.preflight.features import needed_features
from llmfoundry.preflight.plan import Plan
from llmfoundry.tasks.task import Task
from llmfoundry.utils.terminal import counting, log
from llmfoundry.utils.words import counted

# The ranks meet after each has had this many images, so that one's error ends the others soon.
_IMAGES_PER_ROUND = 128
_PROGRESS_LINES = 10
_LABEL = "Computing the features of images"


def filled_cache(
    plan: Plan, task: Task, start: Clock | None, eval_loaders: Iterable[IndexedLoader]
) -> FeatureCache | None:
    """Returns the cache for the task's module, if one serves it. The arguments are those of `needed_features`."""
    world = plan.world
    with world.together():
        needed = needed_features(plan, task, start, eval_loaders)
    if not needed:
        return None
    fitting = min(world.gather(needed.fitting))
    with world.together():
        cache = FeatureCache(task, plan.optimizations.dtype, world.device, needed.tokens[:fitting])
        if fitting and _local_rank(world) == 0:
            cache.make_room(needed.sizes[:fitting], needed.capacity)
    _fill(cache, needed.tokens[:fitting], world)
    if failure := next(filter(None, world.gather(cache.write_error and cache.write_error.strerror)), None):
        advice = "So the tower runs at each step. Set LLMFOUNDRY_CACHE to another folder."
        log.warning(f"Cannot write the images' features in {cache_root()}: {failure}. {advice}")
    with world.together():
        if failure or fitting < len(needed.tokens):
            # The dry run then measures the memory that it leaves.
            cache.tower()
        else:
            cache.release_tower()
    return cache


def _fill(cache: FeatureCache, tokens: NDArray[np.int64], world: World) -> None:
    shares = [slice(world.rank, None, world.size)]
    if (on_this_node := ranks_on_this_node(world)) < world.size:
        # A node that cannot see the others' files computes those images too.
        shares.append(slice(_local_rank(world), None, on_this_node))
    per_round, computed, lines = _IMAGES_PER_ROUND * world.size, 0, 0
    with counting(_LABEL, "images", len(tokens)) as advance:
        for first in range(0, len(tokens), per_round):
            for share in shares:
                show = partial(advance, world.size if share is shares[0] else 0)
                with world.together():
                    own = cache.fill(tokens[first : first + per_round][share], show)
                computed += int(world.sum([own])[0])
            if computed and (done := first + per_round) < len(tokens) and _PROGRESS_LINES * done // len(tokens) > lines:
                lines = _PROGRESS_LINES * done // len(tokens)
                log.info(f"{_LABEL}: {done:,} of {len(tokens):,}.")
    if computed:
        log.info(f"The tower has computed the features of {counted(computed, 'image')}.")


def _local_rank(world: World) -> int:
    return int(os.environ.get("LOCAL_RANK", world.rank)) % ranks_on_this_node(world)
