"""How large the micro-batches will be, and how much of the work they skip, from the first steps."""

from dataclasses import dataclass

import numpy as np

from llmfoundry.config import Config
from llmfoundry.data.layout import Layout, MicroBatchLimit, deal, runs_within
from llmfoundry.distributed.world import World
from llmfoundry.preflight.data import TrainingData

# Larger micro-batches than these are no faster per token.
AMPLE_TOKENS = {"cuda": 16384, "mps": 2048, "cpu": 1024}


@dataclass(frozen=True)
class Work:
    skipped_share: float
    """Of the tokens. Below zero where padding is computed."""

    microbatch_tokens: int
    microbatch_labels: int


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


def simulate_work(config: Config, data: TrainingData, layout: Layout, world: World) -> Work:
    longest = max(data.lengths)
    limit = microbatch_limit(config, ample_budget(world, max(len(each.ids) for each in data.longest.sequences)))
    shares = (share for batch in data.first_batches for share in deal(batch, layout, world.size))
    runs = [run for share in shares for run in runs_within(share, layout, limit)]
    tokens = sum(example.tokens for batch in data.first_batches for example in batch)
    return Work(
        skipped_share=1 - sum(cost for _, cost in runs) / tokens,
        microbatch_tokens=max(longest, *(cost for _, cost in runs)),
        microbatch_labels=int(np.max([sum(example.labelled_tokens for example in run) for run, _ in runs])),
    )
