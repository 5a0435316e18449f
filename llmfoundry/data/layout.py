"""Cuts a batch into runs of even cost: first one per rank, then each of those into micro-batches."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Protocol, Self

import torch

from llmfoundry.data.steps import Example, TokenSequence

RunCost = Callable[[int, int], int]


class MicroBatch(Protocol):
    @property
    def computed_tokens(self) -> int: ...

    def to(self, device: torch.device) -> Self: ...


class Layout(Protocol):
    """How sequences become tensors, and what that costs."""

    def arrange(self, examples: Sequence[Example]) -> tuple[list[Example], RunCost]:
        """The examples with cheap neighbours side by side, and the computed tokens of any `[start:stop]` of them."""

    def collate(self, sequences: Sequence[TokenSequence]) -> MicroBatch:
        """No sequences give a micro-batch without labels, whose loss and gradient are zero."""


@dataclass(frozen=True)
class MicroBatchLimit:
    tokens: int | None = None
    examples: int | None = None


def deal(examples: Sequence[Example], layout: Layout, ranks: int) -> list[list[Example]]:
    """A share for each rank, such that the costliest is as cheap as it can be."""
    if ranks == 1:
        return [list(examples)]
    ordered, cost = layout.arrange(examples)
    shares = [ordered[start:stop] for start, stop in _even_runs(cost, len(ordered), ranks, len(ordered))]
    return shares + [[] for _ in range(ranks - len(shares))]


def cut(examples: Sequence[Example], layout: Layout, limit: MicroBatchLimit) -> list[MicroBatch]:
    runs = runs_within(examples, layout, limit)
    return [layout.collate([sequence for example in run for sequence in example.sequences]) for run, _ in runs]


def runs_within(examples: Sequence[Example], layout: Layout, limit: MicroBatchLimit) -> list[tuple[list[Example], int]]:
    """The fewest micro-batches within `limit`, each with its cost. A sequence that is over it alone gets its own."""
    if not examples:
        return []
    ordered, cost = layout.arrange(examples if limit.examples else one_per_sequence(examples))
    count, most = len(ordered), limit.examples or len(ordered)
    budget = limit.tokens or cost(0, count)
    runs = _even_runs(cost, count, len(_fill(cost, count, budget, most)), most)
    return [(ordered[start:stop], cost(start, stop)) for start, stop in runs]


def one_per_sequence(examples: Sequence[Example]) -> list[Example]:
    return [replace(example, sequences=(sequence,)) for example in examples for sequence in example.sequences]


def _fill(cost: RunCost, count: int, budget: int, most: int, at_least: int = 0) -> list[tuple[int, int]]:
    """Fill each run as far as `budget` and `most` allow, leaving enough items to make `at_least` runs."""
    starts = [0]
    for item in range(1, count):
        is_full = item - starts[-1] == most or cost(starts[-1], item + 1) > budget
        if is_full or count - item <= at_least - len(starts):
            starts.append(item)
    return list(pairwise([*starts, count]))


def _even_runs(cost: RunCost, count: int, runs: int, most: int) -> list[tuple[int, int]]:
    if count == 0:
        return []
    budgets = range(cost(0, count) + 1)
    lowest = bisect_left(budgets, True, key=lambda budget: len(_fill(cost, count, budget, most)) <= runs)
    return _fill(cost, count, lowest, most, at_least=runs)
