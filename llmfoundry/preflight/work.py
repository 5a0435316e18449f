"""How large the micro-batches will be, and how much of the work they skip, from the first steps."""

from dataclasses import dataclass

from llmfoundry.config import Config
from llmfoundry.data.layout import Layout, MicroBatchLimit, deal, runs_within
from llmfoundry.data.steps import Example
from llmfoundry.distributed.world import World
from llmfoundry.preflight.data import TrainingData

# Larger micro-batches than these are no faster per token.
AMPLE_TOKENS = {"cuda": 16384, "mps": 2048, "cpu": 1024}


@dataclass(frozen=True)
class Work:
    shares: list[list[Example]]
    """What each rank gets in each of the first steps."""

    layout: Layout
    longest: Example

    def skipped_share(self, limit: MicroBatchLimit) -> float:
        """Of the tokens. Below zero where padding is computed."""
        tokens = sum(example.tokens for share in self.shares for example in share)
        return 1 - sum(cost for share in self.shares for _, cost in runs_within(share, self.layout, limit)) / tokens

    def largest_microbatch(self, limit: MicroBatchLimit) -> tuple[list[Example], int]:
        """Its examples and its computed tokens. The longest example counts, whichever step it is in."""
        runs = (run for share in (*self.shares, [self.longest]) for run in runs_within(share, self.layout, limit))
        return max(runs, key=lambda run: run[1])


def ample_budget(world: World, longest: int) -> int:
    """Room beside the longest example lets those that share its prefix stay with it."""
    ample = AMPLE_TOKENS[world.device.type]
    return max(ample, longest + ample // 2)


def microbatch_limit(config: Config, budget: int | None) -> MicroBatchLimit:
    cap = config.device_train_microbatch_size
    return MicroBatchLimit(tokens=budget) if cap == "auto" else MicroBatchLimit(examples=cap)


def evaluation_limit(config: Config, budget: int | None) -> MicroBatchLimit:
    cap = config.device_eval_batch_size
    if cap and config.recipe and config.recipe.training.batch_type == "tokens":
        # eole counts the longer side of a pair, and a layout both.
        return MicroBatchLimit(tokens=2 * cap)
    return MicroBatchLimit(examples=cap) if cap else microbatch_limit(config, budget)


def simulate_work(data: TrainingData, layout: Layout, world: World) -> Work:
    return Work(
        [share for batch in data.first_batches for share in deal(batch, layout, world.size)], layout, data.longest
    )
