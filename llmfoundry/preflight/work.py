"""Simulates the first steps, to tell how large the micro-batches will be and how much work they skip."""

from dataclasses import dataclass, field

from llmfoundry.config import Config
from llmfoundry.data.layout import Layout, MicroBatchLimit, assign_to_ranks, runs_within
from llmfoundry.data.steps import Example
from llmfoundry.distributed.world import World
from llmfoundry.preflight.data import TrainingData

# Larger micro-batches than these are no faster per token.
AMPLE_TOKENS = {"cuda": 16384, "mps": 2048, "cpu": 1024}
# A causal model is nearly as fast with fewer. On the other devices that has not been measured.
ENOUGH_TOKENS = {"cpu": 512}

Run = tuple[list[Example], int]
"""A micro-batch's examples, and the tokens that it computes."""


@dataclass(frozen=True)
class Work:
    shares: list[list[Example]]
    """The examples that each rank gets in each of the first steps."""

    layout: Layout
    longest: Example
    _runs: dict[MicroBatchLimit, list[Run]] = field(default_factory=dict)

    def skipped_share(self, limit: MicroBatchLimit) -> float:
        """Returns the share of the tokens that are not computed. It is negative where padding is computed."""
        tokens = sum(example.tokens for share in self.shares for example in share)
        return 1 - sum(cost for _, cost in self._microbatches(limit)) / tokens

    def largest_microbatch(self, limit: MicroBatchLimit) -> Run:
        """Returns the largest micro-batch of the first steps, or that of the longest example if it is larger."""
        return max(*self._microbatches(limit), *runs_within([self.longest], self.layout, limit), key=lambda run: run[1])

    def _microbatches(self, limit: MicroBatchLimit) -> list[Run]:
        if limit not in self._runs:
            self._runs[limit] = [run for share in self.shares for run in runs_within(share, self.layout, limit)]
        return self._runs[limit]


def ample_budget(world: World, longest: int) -> int:
    """Returns the token budget if memory is plentiful. It has room for the longest example plus half a budget.

    That lets the examples which share its prefix stay in its micro-batch.
    """
    ample = AMPLE_TOKENS[world.device.type] * world.context.size
    return max(ample, longest + ample // 2)


def microbatch_limit(config: Config, budget: int | None, world: World | None = None) -> MicroBatchLimit:
    """With a `world`, micro-batches stay below the budget where that is as fast on its device."""
    if (cap := config.device_train_microbatch_size) != "auto":
        return MicroBatchLimit(examples=cap)
    enough = world and config.task.is_causal and ENOUGH_TOKENS.get(world.device.type, 0) * world.context.size
    return MicroBatchLimit(tokens=budget, enough_tokens=enough or None)


def evaluation_limit(config: Config, budget: int | None) -> MicroBatchLimit:
    cap = config.device_eval_batch_size
    if cap and config.translator and config.translator.batching.unit == "tokens":
        # A translator's batch size counts the longer side of each pair, and a layout counts both sides.
        return MicroBatchLimit(tokens=2 * cap)
    return MicroBatchLimit(examples=cap) if cap else microbatch_limit(config, budget)


def simulate_work(data: TrainingData, layout: Layout, world: World) -> Work:
    return Work(
        [share for batch in data.first_batches for share in assign_to_ranks(batch, layout, world.size)],
        layout,
        data.longest,
    )
