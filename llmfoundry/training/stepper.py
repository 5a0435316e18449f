"""One optimizer step over a global batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from accelerate.utils.memory import clear_device_cache

from llmfoundry.checkpoints.state import TrainState
from llmfoundry.data.layout import MicroBatchLimit, as_many_on_all_ranks, cut, group
from llmfoundry.data.steps import Example, Step
from llmfoundry.engines.engine import Engine
from llmfoundry.preflight.work import microbatch_limit
from llmfoundry.training.out_of_memory import is_out_of_memory
from llmfoundry.utils.exceptions import NonFiniteLossError, OutOfMemoryError
from llmfoundry.utils.key_names import user_key
from llmfoundry.utils.seeds import derive_seed
from llmfoundry.utils.terminal import log


@dataclass(frozen=True)
class BatchSize:
    """Of a global batch."""

    examples: int
    tokens: int
    labelled_tokens: int


@dataclass(frozen=True)
class Outcome:
    loss: float
    grad_norm: float
    computed_tokens: int


class Stepper:
    def __init__(self, engine: Engine, state: TrainState) -> None:
        self._engine, self._state = engine, state
        self._config, self._task, self._world = engine.setup.config, engine.setup.task, engine.world

    def measure(self, examples: Sequence[Example]) -> BatchSize:
        started = sum(not each.is_continuation for each in examples)
        own = [started, sum(each.tokens for each in examples), sum(each.labelled_tokens for each in examples)]
        return BatchSize(*map(int, self._world.sum(own)))

    def train(self, step: Step, size: BatchSize) -> Outcome:
        """Update the weights. An attempt that overflows or runs out of memory is made again, so no example is lost."""
        self._engine.module.begin_step(self._state.clock.steps + 1)
        while True:
            try:
                outcome = self._attempt(step, size)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                outcome = None
            # Outside the handler, whose traceback would keep the failed attempt's tensors alive.
            if outcome is None:
                self._halve_budget(step)
            elif math.isfinite(outcome.loss) and math.isfinite(outcome.grad_norm):
                break
            elif not (self._state.loss_scale and math.isfinite(outcome.loss) and self._state.loss_scale.lower()):
                raise self.non_finite_error(self._state.clock.steps + 1, step.examples)
        if self._state.loss_scale:
            self._state.loss_scale.count_good_step()
        return outcome

    def non_finite_error(self, step: int, examples: Sequence[Example]) -> NonFiniteLossError:
        places = [place for own in self._world.gather([each.place for each in examples]) for place in own]
        advice = (
            f"Use {user_key('precision: amp_bf16')} or fp32, or lower {user_key('optimizer.lr')}."
            if self._state.loss_scale
            else f"Lower {user_key('optimizer.lr')}."
        )
        return NonFiniteLossError(step, sorted(set(places)), f"{advice} Earlier checkpoints are kept.")

    def _attempt(self, step: Step, size: BatchSize) -> Outcome:
        loss_scale = self._state.loss_scale.value if self._state.loss_scale else 1.0
        # Engines average over ranks, and the loss is the mean over all of the global batch's labels.
        scale = loss_scale * self._world.size / self._task.loss_divisor(size.examples, size.labelled_tokens)
        groups = step.microbatches or group(step.examples, self._task.layout, self._limit())
        batches, losses = [*map(self._task.layout.collate, as_many_on_all_ranks(groups, self._world))], []
        self._engine.set_training(True)
        for number, batch in enumerate(batches):
            torch.manual_seed(derive_seed(self._config.seed, self._state.clock.steps + 1, self._world.rank, number))
            losses.append(self._engine.backward(batch, scale, is_last=batch is batches[-1]))
        # Read before the update, so that the device runs the optimizer while the host gets the next step ready.
        own = [sum(torch.stack(losses).tolist()), sum(batch.computed_tokens for batch in batches)]
        grad_norm = self._engine.update(loss_scale)
        loss, computed_tokens = self._world.sum(own)
        return Outcome(loss / size.labelled_tokens, grad_norm, int(computed_tokens))

    def _limit(self) -> MicroBatchLimit:
        return microbatch_limit(self._config, self._state.microbatch_tokens)

    def _halve_budget(self, step: Step) -> None:
        place = f"Rank {self._world.rank} ran out of memory at step {self._state.clock.steps + 1}."
        examples = step.examples
        batches = cut(examples, self._task.layout, self._limit())
        is_smallest = len(batches) >= sum(1 if self._limit().examples else len(each.sequences) for each in examples)
        if step.microbatches or is_smallest:
            model = self._engine.module.model
            can_checkpoint = model.supports_gradient_checkpointing and not model.is_gradient_checkpointing
            advice = "Set activation_checkpointing: true" if can_checkpoint else "Free some of the device's memory"
            raise OutOfMemoryError(f"{place} {advice}, and set autoresume: true.")
        if not self._engine.can_abandon_a_step or self._config.device_train_microbatch_size != "auto":
            fewer = max(1, len(examples) // len(batches) // 2)
            raise OutOfMemoryError(
                f"{place} Lower {user_key('device_train_microbatch_size')} to {fewer}, and set autoresume: true."
            )
        budget = min(self._state.microbatch_tokens or math.inf, max(batch.computed_tokens for batch in batches))
        self._state.microbatch_tokens = max(1, int(budget) // 2)
        log.warning(f"{place} Repeating it in micro-batches of {self._state.microbatch_tokens:,} tokens.")
        self._engine.optimizer.zero_grad()
        clear_device_cache(garbage_collection=True)
