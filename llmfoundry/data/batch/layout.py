"""Splits a global batch into parts of even cost: first one for each rank, then each of those into micro-batches.

An example's cost depends on which others are with it, since they may share a prefix or be padded to the same width.
"""

import copy
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any, Protocol, Self

import numpy as np
import torch

from llmfoundry.data.batch.labels import stack_extras
from llmfoundry.data.batch.steps import Example, Step, TokenSequence
from llmfoundry.distributed.world import World

# The fixed cost of one more forward and backward pass, as a fraction of a micro-batch's token budget.
_PASS_OVERHEAD = 0.08
# Smaller micro-batches repeat shared prefixes. They are preferred while that adds less than this share of the tokens.
_TOLERATED_REPEATS = 0.04
# A rank whose load is within this fraction of the mean is not worth rebalancing.
_TOLERATED_IMBALANCE = 0.02
_PARTNERS_TRIED = 8
_ITEMS_TRIED = 16
_EXCHANGES_PER_SHARE = 4

_ShareCost = Callable[[Sequence[int]], int]


class MicroBatch(Protocol):
    @property
    def computed_tokens(self) -> int: ...

    def to(self, device: torch.device) -> Self: ...


class Costs(Protocol):
    """Counts the tokens that are computed when some of the arranged examples are batched together.

    A "run" is a range of consecutive examples.
    """

    def of_run(self, start: int, stop: int) -> int: ...

    def of(self, items: Sequence[int]) -> int:
        """Returns the cost of the examples at `items`, which holds one or more indices in ascending order."""


class Layout(Protocol):
    """Decides how sequences are collated into tensors, and how many computed tokens that costs."""

    @property
    def short_context(self) -> int | None:
        """Sequences that are longer than this never share a micro-batch with those that are not."""

    @property
    def keeps_examples_whole(self) -> bool:
        """Whether all sequences of an example must be in the same micro-batch, side by side and in their order."""

    def arrange(self, examples: Sequence[Example]) -> tuple[list[Example], Costs]:
        """Sorts the examples so that neighbours are cheap to batch together, and returns them with their costs."""

    def collate(self, sequences: Sequence[TokenSequence]) -> MicroBatch:
        """Builds a micro-batch. An empty list gives one without labels, whose loss and gradient are zero."""


@dataclass(frozen=True)
class MicroBatchLimit:
    tokens: int | None = None
    examples: int | None = None
    enough_tokens: int | None = None
    """Beyond this size a micro-batch takes more memory and is hardly faster, unless it keeps a prefix shared."""


class CollatedStep:
    """A step with its micro-batches. The same tokens are collated only once, however many passes read them."""

    def __init__(self, step: Step, layout: Layout) -> None:
        self.step, self._layout = step, layout
        self._by_limit: dict[MicroBatchLimit, list[MicroBatch]] = {}
        # The keys hold the ids of arrays, which the sequences in the values keep alive.
        self._by_arrays: dict[tuple[object, ...], tuple[Sequence[TokenSequence], Any]] = {}

    @classmethod
    def of(cls, step: Step, layout: Layout, limit: MicroBatchLimit) -> Self:
        """Collates at once, so that a thread can do it while the device is busy with the step before."""
        collated = cls(step, layout)
        collated.batches(limit)
        return collated

    def with_examples(self, examples: list[Example]) -> Self:
        if examples is self.step.examples:
            return self
        changed = copy.copy(self)
        changed.step, changed._by_limit = replace(self.step, examples=examples, microbatches=None), {}
        return changed

    def batches(self, limit: MicroBatchLimit) -> list[MicroBatch]:
        if limit not in self._by_limit:
            self._by_limit[limit] = [*map(self.collate, microbatches_of(self.step, self._layout, limit))]
        return self._by_limit[limit]

    def collate(self, sequences: Sequence[TokenSequence]) -> MicroBatch:
        key = tuple((id(each.ids), id(each.labelled), id(each.targets), each.weight) for each in sequences)
        if key not in self._by_arrays:
            self._by_arrays[key] = sequences, self._layout.collate(sequences)
        first, batch = self._by_arrays[key]
        if all(new.extras is old.extras for new, old in zip(sequences, first, strict=True)):
            return batch
        return replace(batch, extras=stack_extras(sequences))


def assign_to_ranks(examples: Sequence[Example], layout: Layout, ranks: int) -> list[list[Example]]:
    """Returns each rank's examples: a run of neighbours, which share the most, then balanced by a few swaps."""
    if ranks == 1:
        return [list(examples)]
    ordered, costs = layout.arrange(examples)
    bundles, costs = _bundled_by_image(ordered, costs, costs.of_run(0, len(ordered)) // ranks if ordered else 0)
    runs = [list(range(*run)) for run in _even_runs(costs, len(bundles), ranks, len(bundles))]
    shares = [[each for item in items for each in bundles[item]] for items in _even_out(runs, costs.of)]
    return shares + [[] for _ in range(ranks - len(shares))]


def microbatches_of(step: Step, layout: Layout, limit: MicroBatchLimit) -> list[list[TokenSequence]]:
    return step.microbatches or split_into_microbatches(step.examples, layout, limit)


def collate_microbatches(examples: Sequence[Example], layout: Layout, limit: MicroBatchLimit) -> list[MicroBatch]:
    return [layout.collate(each) for each in split_into_microbatches(examples, layout, limit)]


def split_into_microbatches(
    examples: Sequence[Example], layout: Layout, limit: MicroBatchLimit
) -> list[list[TokenSequence]]:
    """Return the sequences of each micro-batch."""
    microbatches: list[list[TokenSequence]] = []
    for run, _ in runs_within(examples, layout, limit):
        short_and_long: dict[bool, list[TokenSequence]] = {}
        for part in separable_parts(run, layout):
            is_long = any(len(each.ids) > (layout.short_context or 0) for each in part.sequences)
            short_and_long.setdefault(is_long, []).extend(part.sequences)
        microbatches += short_and_long.values()
    return microbatches


def pad_to_same_count(
    microbatches: list[Any], world: World, empty: Callable[[], Any] = list, least: int = 0
) -> list[Any]:
    """Add empty micro-batches until every rank has the same number, which the engines' collectives need."""
    (count,) = world.max([max(len(microbatches), least)])
    return microbatches + [empty() for _ in range(int(count) - len(microbatches))]


def runs_within(examples: Sequence[Example], layout: Layout, limit: MicroBatchLimit) -> list[tuple[list[Example], int]]:
    """Returns the examples and cost of each micro-batch within `limit`. A sequence over the limit gets its own."""
    if not (examples := [each for each in examples if not each.is_skipped]):
        return []
    ordered, costs = layout.arrange(examples if limit.examples else separable_parts(examples, layout))
    budget = limit.tokens or costs.of_run(0, len(ordered))
    bundles, costs = _bundled_by_image(ordered, costs, 0 if limit.examples else budget)
    count, most = len(bundles), limit.examples or len(bundles)

    def within(tokens: int) -> list[tuple[list[Example], int]]:
        runs = _even_runs(costs, count, len(_fill(costs, count, tokens, most)), most)
        if limit.tokens:
            runs = [part for run in runs for part in _split_to_save_padding(costs, *run, _PASS_OVERHEAD * tokens)]
        return [([*chain(*bundles[start:stop])], costs.of_run(start, stop)) for start, stop in runs]

    largest = within(budget)
    tolerated = (1 + _TOLERATED_REPEATS) * sum(cost for _, cost in largest)
    smaller = map(within, range(limit.enough_tokens, budget, limit.enough_tokens // 2) if limit.enough_tokens else ())
    return next((runs for runs in smaller if sum(cost for _, cost in runs) <= tolerated), largest)


def most_in_a_microbatch(examples: Sequence[Example], layout: Layout, limit: MicroBatchLimit) -> int:
    """Return the size of the fullest micro-batch as `limit.examples` counts it, in which a pair is one example."""
    return max((len(run) for run, _ in runs_within(examples, layout, limit)), default=0)


def separable_parts(examples: Sequence[Example], layout: Layout) -> list[Example]:
    """Split examples into the smallest parts that may go into different micro-batches."""
    if layout.keeps_examples_whole:
        return list(examples)
    return [replace(example, sequences=(sequence,)) for example in examples for sequence in example.sequences]


@dataclass(frozen=True)
class _BundleCosts:
    of_examples: Costs
    starts: list[int]

    def of_run(self, start: int, stop: int) -> int:
        return self.of_examples.of_run(self.starts[start], self.starts[stop])

    def of(self, items: Sequence[int]) -> int:
        return self.of_examples.of([each for item in items for each in range(*self.starts[item : item + 2])])


def _bundled_by_image(ordered: list[Example], costs: Costs, budget: int) -> tuple[list[list[Example]], Costs]:
    """Bundles the neighbours that share their images' tokens, where all of them together fit in `budget`.

    An image is the longest part of most rows, so a cut between its questions would cost more than it evens out.
    """
    ends = [np.flatnonzero(each.sequences[0].ids < 0).max(initial=0) for each in ordered]

    def shares_images(item: int) -> bool:
        apart = costs.of_run(item - 1, item) + costs.of_run(item, item + 1)
        return apart - costs.of_run(item - 1, item + 1) > ends[item]

    if not any(ends):
        return [[each] for each in ordered], costs
    cuts = [item for item, end in enumerate(ends) if not (item and end and shares_images(item))]
    starts: list[int] = []
    for start, stop in pairwise([*cuts, len(ordered)]):
        starts += [start] if costs.of_run(start, stop) <= budget else range(start, stop)
    starts.append(len(ordered))
    return [ordered[start:stop] for start, stop in pairwise(starts)], _BundleCosts(costs, starts)


def _split_to_save_padding(costs: Costs, start: int, stop: int, price: float) -> list[tuple[int, int]]:
    """Split a run of examples recursively, wherever a split saves more than `price` tokens of padding."""
    whole = costs.of_run(start, stop)
    savings = {cut: whole - costs.of_run(start, cut) - costs.of_run(cut, stop) for cut in range(start + 1, stop)}
    if max(savings.values(), default=0) <= price:
        return [(start, stop)]
    best = max(savings, key=savings.__getitem__)
    return _split_to_save_padding(costs, start, best, price) + _split_to_save_padding(costs, best, stop, price)


def _fill(costs: Costs, count: int, budget: int, most: int, at_least: int = 0) -> list[tuple[int, int]]:
    """Fill each run as far as `budget` and `most` allow, leaving enough items to make `at_least` runs."""
    starts = [0]
    for item in range(1, count):
        is_full = item - starts[-1] == most or costs.of_run(starts[-1], item + 1) > budget
        if is_full or count - item <= at_least - len(starts):
            starts.append(item)
    return list(pairwise([*starts, count]))


def _even_runs(costs: Costs, count: int, runs: int, most: int) -> list[tuple[int, int]]:
    if count == 0:
        return []
    budgets = range(costs.of_run(0, count) + 1)
    lowest = bisect_left(budgets, True, key=lambda budget: len(_fill(costs, count, budget, most)) <= runs)
    return _fill(costs, count, lowest, most, at_least=runs)


def _even_out(shares: list[list[int]], cost: _ShareCost) -> list[list[int]]:
    """Repeatedly swaps or moves one item between the busiest rank and a less busy one, while that lowers the load."""
    loads = np.array([cost(share) for share in shares])
    for _ in range(_EXCHANGES_PER_SHARE * len(shares)):
        *others, busiest = loads.argsort(kind="stable").tolist()
        if loads[busiest] <= (1 + _TOLERATED_IMBALANCE) * loads.mean() or len(shares[busiest]) == 1:
            break
        for partner in others[:_PARTNERS_TRIED]:
            traded = _best_trade(shares[busiest], shares[partner], cost)
            if max(new_loads := [*map(cost, traded)]) < loads[busiest]:
                (shares[busiest], shares[partner]), loads[[busiest, partner]] = traded, new_loads
                break
        else:
            break
    return shares


def _best_trade(heavy: list[int], light: list[int], cost: _ShareCost) -> tuple[list[int], list[int]]:
    """Returns both shares after their best swap, estimated from what each item would change if it moved alone."""
    given, taken = ([[item] for item in share[:: -(-len(share) // _ITEMS_TRIED)]] for share in (heavy, light))
    taken.append([])

    def after_each_trade(share: list[int], leaving: list[list[int]], coming: list[list[int]]) -> np.ndarray:
        without = [cost(rest) if (rest := _traded(share, each, [])) else 0 for each in leaving]
        return np.add.outer(without, [cost(_traded(share, [], each)) for each in coming]) - cost(share)

    worst = np.maximum(after_each_trade(heavy, given, taken), after_each_trade(light, taken, given).T)
    row, column = np.unravel_index(worst.argmin(), worst.shape)
    return _traded(heavy, given[row], taken[column]), _traded(light, taken[column], given[row])


def _traded(share: list[int], leaving: list[int], coming: list[int]) -> list[int]:
    return sorted({*share, *coming}.difference(leaving))
