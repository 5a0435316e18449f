"""Says what `dataset.keep_together` would save, or that it saves nothing."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from llmfoundry.data.finetuning.loader import IndexedLoader
from llmfoundry.preflight.findings import Notice
from llmfoundry.preflight.plan import Plan
from llmfoundry.preflight.work import simulate_work

_LEAST_SAVING_MENTIONED = 0.2
_EXAMPLES_SAMPLED = 512


def about_keeping_together(plan: Plan) -> Iterator[Notice]:
    loader, shares_prefixes = plan.data.loader, plan.task.capabilities.packs and plan.task.capabilities.shares_prefixes
    if not isinstance(loader, IndexedLoader):
        return
    if loader.groups:
        if loader.groups.is_empty:
            reason = "no rows share a long prefix, apart from one that most rows have"
            yield Notice("no_effect", f"dataset.keep_together has no effect: {reason}.")
        elif not shares_prefixes:
            message = "dataset.keep_together orders the rows, but saves nothing: this run computes each prefix anew."
            yield Notice("no_effect", message)
    elif shares_prefixes and not (groups := loader.examples.prefix_groups(loader.batch_size)).is_empty:
        saving = 1 - _computed_share(plan, replace(loader, groups=groups)) / _computed_share(plan, loader)
        if saving > _LEAST_SAVING_MENTIONED:
            yield Notice(
                "keep_together",
                f"Many rows share a long prefix. train_loader.dataset.keep_together: true would put them in the same "
                f"step, and save about {saving:.0%} of the computed tokens. Steps would then be less mixed.",
            )


def _computed_share(plan: Plan, loader: IndexedLoader) -> float:
    """Returns the share of the tokens in the loader's first steps that would be computed."""
    steps = min(math.ceil(_EXAMPLES_SAMPLED / loader.batch_size), loader.steps_per_epoch)
    data = replace(plan.data, first_batches=list(itertools.islice(loader.global_batches(), steps)))
    return 1 - simulate_work(data, loader.layout, plan.world.data_parallel).skipped_share(plan.ample_limit)
