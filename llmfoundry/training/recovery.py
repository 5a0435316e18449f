"""What the loop does about a step that overflows or runs out of memory: prepare a retry, or raise with advice."""

import math
from collections.abc import Callable

import torch
from accelerate.utils.memory import clear_device_cache

from llmfoundry.checkpoints.state import TrainState
from llmfoundry.data.layout import collate_microbatches, separable_parts
from llmfoundry.data.steps import Step
from llmfoundry.distributed.world import World
from llmfoundry.engines.engine import WEIGHT, Engine
from llmfoundry.preflight.work import microbatch_limit
from llmfoundry.utils.exceptions import NonFiniteLossError, OutOfMemoryError
from llmfoundry.utils.key_names import user_key
from llmfoundry.utils.terminal import log


def halve_microbatches(engine: Engine, state: TrainState, step: Step) -> None:
    """Halve the token budget after the device ran out of memory. Raises if the step cannot be tried again."""
    config, layout, examples = engine.setup.config, engine.setup.task.layout, step.examples
    failure = f"Rank {engine.world.rank} ran out of memory at step {state.clock.steps + 1}."
    limit = microbatch_limit(config, state.microbatch_tokens, engine.world)
    batches = collate_microbatches(examples, layout, limit)
    most_microbatches = len(examples if limit.examples else separable_parts(examples, layout))
    if step.microbatches or len(batches) >= most_microbatches:
        raise OutOfMemoryError(f"{failure} {_way_to_more_room(engine)}, and set autoresume: true.")
    if not engine.can_abandon_a_step or config.device_train_microbatch_size != "auto":
        fewer = max(1, len(examples) // len(batches) // 2)
        key = user_key("device_train_microbatch_size")
        raise OutOfMemoryError(f"{failure} Lower {key} to {fewer}, and set autoresume: true.")
    budget = min(state.microbatch_tokens or math.inf, max(batch.computed_tokens for batch in batches))
    state.microbatch_tokens = max(1, int(budget) // 2)
    log.warning(f"{failure} Repeating it in micro-batches of {state.microbatch_tokens:,} tokens.")
    engine.optimizer.zero_grad()
    clear_device_cache(garbage_collection=True)


def _way_to_more_room(engine: Engine) -> str:
    if engine.module.model.supports_gradient_checkpointing and engine.savings.checkpointed_share < 1:
        return "Set activation_checkpointing: true"
    can_offload = engine.world.device.type == "cuda" and engine.savings.layers > 1 and not engine.savings.is_offloaded
    return "Set activation_offloading: true" if can_offload else "Free some of the device's memory"


def lower_loss_scale(world: World, state: TrainState, step: Step, loss: float, advise: Callable[[], str]) -> None:
    """Lower the fp16 loss scale after a gradient overflowed. Raises if that cannot help."""
    if not (state.loss_scale and math.isfinite(loss) and state.loss_scale.lower()):
        raise _non_finite_error(world, state.clock.steps + 1, step, advise)


def check_weights(engine: Engine, state: TrainState, step: Step, advise: Callable[[], str]) -> None:
    """Raise if a weight is not finite, so that it cannot replace a good checkpoint.

    An update can overflow although its gradient was finite.
    """
    weights = (shard.values for shard in engine.tensor_shards() if shard.kind == WEIGHT)
    # This is one pass without a temporary tensor, and a NaN shows in both ends.
    ends = [end for values in weights if len(values) for end in values.aminmax()]
    is_finite = not ends or bool(torch.stack(ends).isfinite().all())
    if engine.world.max([not is_finite])[0]:
        raise _non_finite_error(engine.world, state.clock.steps, step, advise)


def _non_finite_error(world: World, step_number: int, step: Step, advise: Callable[[], str]) -> NonFiniteLossError:
    places = {place for own in world.gather([each.place for each in step.examples]) for place in own}
    with world.together():
        advice = advise() if world.is_main else ""
    return NonFiniteLossError(step_number, sorted(places), world.from_main(advice))
