"""The order of an epoch, which only the seed and the epoch's number decide.

`Mix` selects each part's rows, by `repeat`, `choose` and `proportion`.

`PrefixGroups` is `dataset.keep_together`: it finds the examples that share a long prefix, and batches them. A *cluster*
is a set of examples that share a long prefix and fit in one step, such as the pairs of one prompt. A *family* is a set
that shares one and is larger than a step, such as a hundred questions about one document. In each epoch a family's
clusters are shuffled and joined into groups of at most a step. Any other cluster is a group by itself. The groups are
shuffled, and steps are filled with whole groups where their sizes allow it. A prefix that most examples have, such as a
system prompt, does not count, because any step shares it anyway. The questions about one image are a family too.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from llmfoundry.config.schema.data import MOST_REPEATS, SourceConfig
from llmfoundry.utils.exceptions import ConfigError
from llmfoundry.utils.seeds import derive_seed

T = TypeVar("T")
Positions = NDArray[np.int64]
ReadTokens = Callable[[Positions, int, int], NDArray[np.int64]]
"""Returns [examples, stop - start] tokens, given the examples' positions, `start` and `stop`."""


# A cluster shares at least this many tokens more than the larger set that it is a part of.
_LEAST_SHARED_TOKENS = 12
# A family makes steps less mixed, so its prefix must be at least this share of its examples' tokens.
_LEAST_FAMILY_SHARE = 0.2
# Prefixes are compared a block at a time, and the blocks grow with the prefix.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 4, 32
_STEPS_LOOKED_AHEAD = 4
_NO_FAMILY = -1


@dataclass(frozen=True)
class Mix:
    """Repeats the parts of a data set. The examples are numbered consecutively, one part after another."""

    sizes: Sequence[int]
    """How many examples each part has."""

    repeats: Sequence[float]
    seed: int

    @property
    def counts(self) -> list[int]:
        """How many examples each part gives to an epoch. It is the same in all epochs."""
        pairs = zip(self.sizes, self.repeats, strict=True)
        return [max(1, int(size * repeat + 0.5)) if size else 0 for size, repeat in pairs]

    @property
    def rotates(self) -> bool:
        """Whether the epochs hold different examples."""
        return any(count % size for size, count in zip(self.sizes, self.counts, strict=True) if size)

    def epoch(self, epoch: int) -> tuple[Positions, Positions]:
        """Returns the positions of an epoch's examples, and for each, how many copies of it come earlier.

        The fractional part of `repeat` takes examples from a seeded cycle through the part, continuing where the last
        epoch stopped. So after any number of epochs, the counts of any two examples of a part differ by at most one.
        """
        positions, copies, start = [], [], 0
        for part, (size, count) in enumerate(zip(self.sizes, self.counts, strict=True)):
            if not size:
                continue
            whole, extra = divmod(count, size)
            cycle = permutation(size, derive_seed(self.seed, "repeat", part))
            added = np.sort(cycle[(epoch * extra + np.arange(extra)) % size])
            positions.append(start + np.concatenate([np.tile(np.arange(size), whole), added]))
            copies.append(np.arange(count) // size)
            start += size
        return np.concatenate(positions), np.concatenate(copies)


@dataclass(frozen=True)
class PrefixGroups:
    """Each example's cluster and family. Both are named by the position of their first example."""

    clusters: Positions
    families: Positions

    @classmethod
    def find(cls, lengths: NDArray[np.integer], read_tokens: ReadTokens, step_size: int) -> PrefixGroups:
        """Walks down the tree of all prefixes. It reads an example only for as long as another has the same tokens."""
        count = len(lengths)
        clusters, families = np.arange(count), np.full(count, _NO_FAMILY)
        # For each example, the length of its longest prefix that most examples share, and of its longest prefix that
        # more examples share than fit in a step.
        common_depth, crowded_depth = np.zeros(count, np.int64), np.zeros(count, np.int64)
        active, nodes, depth = np.arange(count), np.zeros(count, np.int64), 0
        while len(active):
            start, depth = depth, depth + min(max(depth // 32, _SMALLEST_BLOCK), _LARGEST_BLOCK)
            is_long_enough = lengths[active] >= depth
            active, nodes = active[is_long_enough], nodes[is_long_enough]
            first, nodes, sizes = _distinct_rows(np.column_stack([nodes, read_tokens(active, start, depth)]))
            names, size = active[first][nodes], sizes[nodes]
            mean_length = (np.bincount(nodes, lengths[active]) / sizes)[nodes]

            is_common = size > max(count / 2, step_size)
            is_crowded = size > step_size
            common_depth[active[is_common]] = depth
            crowded_depth[active[is_crowded]] = depth
            least = np.maximum(_LEAST_SHARED_TOKENS, _LEAST_FAMILY_SHARE * (mean_length - common_depth[active]))
            is_family = is_crowded & (depth - common_depth[active] >= least) & (families[active] == _NO_FAMILY)
            families[active[is_family]] = names[is_family]
            is_cluster = (size > 1) & (depth - crowded_depth[active] >= _LEAST_SHARED_TOKENS)
            clusters[active[is_cluster]] = names[is_cluster]

            goes_on = (size > 1) & ~is_cluster
            active, nodes = active[goes_on], nodes[goes_on]
        return cls(clusters, families)

    @classmethod
    def by_image(cls, count: int, positions: Positions, images: NDArray[np.int64]) -> PrefixGroups | None:
        """Makes a family of the examples that have the same first image. It is None if no two have.

        `images` has the images of all examples in their order, and `positions` the example of each.
        """
        members, firsts = np.unique(positions, return_index=True)
        distinct, numbers = np.unique(images[firsts], return_inverse=True)
        families = np.full(count, _NO_FAMILY)
        families[members] = numbers
        return cls(np.arange(count), families) if len(distinct) < len(members) else None

    @property
    def is_empty(self) -> bool:
        """Whether no examples share a long prefix."""
        return bool((self.families == _NO_FAMILY).all() and (self.clusters == np.arange(len(self.clusters))).all())

    def order(self, positions: Positions, copies: Positions, step_size: int, seed: int | None) -> Positions:
        """Returns `positions` with their groups side by side: shuffled, or with no `seed` as they first appear.

        The copies of an example that `repeat` makes go into different groups.
        """
        offsets, families = copies * len(self.clusters), self.families[positions]
        families = np.where(families == _NO_FAMILY, _NO_FAMILY, families + offsets)
        clusters: dict[tuple[int, int], list[int]] = {}
        keys = zip(families.tolist(), (self.clusters[positions] + offsets).tolist(), strict=True)
        for key, position in zip(keys, positions.tolist(), strict=True):
            clusters.setdefault(key, []).append(position)

        groups: list[list[int]] = []
        unfilled: dict[int, list[int]] = {}
        for (family, _), members in _shuffled([*clusters.items()], seed, "clusters"):
            if family in unfilled and len(unfilled[family]) + len(members) <= step_size:
                unfilled[family] += members
                continue
            groups.append(members)
            if family != _NO_FAMILY:
                unfilled[family] = members
        return np.fromiter(_fill_steps(_shuffled(groups, seed, "groups"), step_size), np.int64)


def permutation(count: int, seed: int) -> Positions:
    """Returns a seeded permutation. It uses torch, whose numbers stay the same across releases, as a resume needs."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed)).numpy()


def repeats_of(parts: Sequence[SourceConfig], sizes: Sequence[int]) -> list[float]:
    """Returns how often an epoch holds each part. `proportion` shares out as many examples as all parts have."""
    for part, size in zip(parts, sizes, strict=True):
        if size and (part.choose or 0) > MOST_REPEATS * size:
            reason = f"it would repeat each example more than {MOST_REPEATS:,} times. Lower it."
            raise ConfigError("dataset.choose", reason)
    proportions = sum(part.proportion or 0 for part in parts)
    counts = [part.choose or (part.proportion and sum(sizes) * part.proportion / proportions) for part in parts]
    return [
        count / size if count and size else part.repeat or 1
        for part, count, size in zip(parts, counts, sizes, strict=True)
    ]


def _distinct_rows(table: NDArray[np.integer]) -> tuple[Positions, Positions, Positions]:
    """Returns the first index of each distinct row, the inverse mapping, and the counts, as `np.unique` does."""
    as_bytes = np.ascontiguousarray(table, np.int64).view(f"V{8 * table.shape[1]}")[:, 0]
    return np.unique(as_bytes, return_index=True, return_inverse=True, return_counts=True)[1:]


def _shuffled(items: list[T], seed: int | None, purpose: str) -> list[T]:
    if seed is None:
        return items
    return [items[index] for index in permutation(len(items), derive_seed(seed, purpose))]


def _fill_steps(groups: Iterable[list[int]], step_size: int) -> Iterator[int]:
    """Yields the members of all groups. A group is cut only if none of the next few groups fill its step exactly."""
    waiting = deque(groups)
    # The sums below take a bit for each example of a step.
    step_size = min(step_size, sum(map(len, waiting)))
    while waiting:
        near, examples = [], 0
        while waiting and examples < _STEPS_LOOKED_AHEAD * step_size:
            near.append(waiting.popleft())
            examples += len(near[-1])
        # Bit n of `sums[i]` says that some of the groups from i on have n examples together.
        sums = [1] * (len(near) + 1)
        for index in reversed(range(len(near))):
            sums[index] = (sums[index + 1] | sums[index + 1] << len(near[index])) & (2 << step_size) - 1
        can_be_exact = sums[1] >> (step_size - len(near[0])) & 1
        room, left = step_size, []
        for index, group in enumerate(near):
            fits = len(group) <= room and sums[index + 1] >> (room - len(group)) & 1
            taken = min(room, len(group)) if fits or not can_be_exact else 0
            yield from group[:taken]
            room -= taken
            if taken < len(group):
                left.append(group[taken:])
        waiting.extendleft(reversed(left))
