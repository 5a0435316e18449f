"""The bytes that a run will write."""

import math

from llmfoundry.checkpoints.store import NEWEST_KEPT
from llmfoundry.config.duration import Duration
from llmfoundry.preflight.plan import Plan


def disk_needed(plan: Plan) -> int:
    """The checkpoints that are kept, the one being written, and final/."""
    keep, saves = plan.config.save_num_checkpoints_to_keep, _times(plan, plan.config.save_interval)
    if (keep is None or plan.config.keep_best) and plan.eval_loaders:
        saves += _times(plan, plan.config.eval_interval) - 1
    kept = NEWEST_KEPT + bool(plan.eval_loaders) if keep is None else math.inf if keep == -1 else keep
    kept += plan.config.keep_best and keep is not None
    # A sharded model passes through scratch files on its way to final/.
    is_merged = bool(plan.config.model.peft_config) and not plan.task.saves_adapter
    final = 4 * plan.trained_count * (1 + plan.engine.is_sharded) + 4 * plan.parameter_count * is_merged
    return int(min(saves, plan.end.steps, kept + 1)) * checkpoint_bytes(plan) + final


def _times(plan: Plan, interval: Duration) -> int:
    if interval.is_wall_time:
        return NEWEST_KEPT + 1
    return math.ceil((1 if interval.unit == "dur" else plan.end.read(interval.unit)) / interval.value)


def checkpoint_bytes(plan: Plan) -> int:
    return 4 * plan.trained_count * (1 + plan.config.moments)
