"""Selects each part's rows for an epoch, by `max_rows` and `repeat`. Only the seed and the epoch decide."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from llmfoundry.config.data import MOST_REPEATS, SourceConfig
from llmfoundry.utils.exceptions import ConfigError
from llmfoundry.utils.seeds import derive_seed

Positions = NDArray[np.int64]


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
