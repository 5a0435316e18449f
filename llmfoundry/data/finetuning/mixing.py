"""Which rows of each part an epoch holds: `max_rows` and `repeat`. Both follow from the seed and the epoch alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from llmfoundry.utils.seeds import derive_seed

Positions = NDArray[np.int64]


def permutation(count: int, seed: int) -> Positions:
    """torch keeps its generator's numbers the same between releases, which a resumed run depends on."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed)).numpy()


@dataclass(frozen=True)
class Mix:
    """Repeats the parts of a data set, whose examples stand one part after another."""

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

        What a fraction adds is taken from a seeded cycle through the part, going on where the last epoch stopped. So
        after any number of epochs, no example of a part has come more than once more than another.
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
