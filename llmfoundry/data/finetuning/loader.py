"""The indexed loader. The global batch is a pure function of seed and step, so its state is one number."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from llmfoundry.config.duration import Clock, Duration
from llmfoundry.data.finetuning.cache import TokenizedRows
from llmfoundry.data.layout import Layout, deal
from llmfoundry.data.steps import Example, Step
from llmfoundry.distributed.world import World

_CONTENT_HASHES = 2**56


@dataclass(frozen=True)
class ExampleSet:
    """Some of a source's tokenized rows."""

    rows: TokenizedRows
    indices: NDArray[np.int64]

    @classmethod
    def of_all(cls, rows: TokenizedRows) -> ExampleSet:
        return cls(rows, np.arange(len(rows.table)))

    def __len__(self) -> int:
        return len(self.indices)

    def column(self, name: str) -> NDArray[np.int64]:
        return self.rows.table[name][self.indices]

    def take(self, positions: NDArray[Any] | slice) -> ExampleSet:
        return ExampleSet(self.rows, self.indices[positions])

    def examples(self) -> list[Example]:
        return [self.rows.example(index) for index in self.indices]

    def split_holdout(self, share: float) -> tuple[ExampleSet, ExampleSet]:
        """(kept, held out). A row's side follows its content, so duplicates stay together as the data grows."""
        hashes = self.column("content_hash")
        is_held = hashes <= max(int(share * _CONTENT_HASHES), int(hashes.min()))
        return self.take(~is_held), self.take(is_held)


@dataclass(frozen=True)
class IndexedLoader:
    examples: ExampleSet
    batch_size: int
    layout: Layout
    world: World
    shuffle_seed: int | None = None
    drop_last: bool = False
    most_steps_per_epoch: int | None = None

    @property
    def steps_per_epoch(self) -> int:
        steps = (math.floor if self.drop_last else math.ceil)(len(self.examples) / self.batch_size)
        return min(steps, self.most_steps_per_epoch or steps)

    def steps(self, state: Mapping[str, Any] | None = None) -> Iterator[Step]:
        done = state["steps"] if state else 0
        first_epoch, skipped = divmod(done, self.steps_per_epoch)
        for epoch in itertools.count(first_epoch):
            order = self._order(epoch)
            for start in range(skipped * self.batch_size, len(order), self.batch_size):
                batch = order.take(slice(start, start + self.batch_size)).examples()
                done += 1
                share = deal(batch, self.layout, self.world.size)[self.world.rank]
                yield Step(share, done / self.steps_per_epoch, {"steps": done})
            skipped = 0

    def one_epoch(self) -> Iterator[Step]:
        return itertools.islice(self.steps(), self.steps_per_epoch)

    def clock_after(self, duration: Duration) -> Clock:
        clock = Clock()
        while not clock.has_reached(duration):
            tokens = self._order(int(clock.epochs)).column("tokens")
            steps = np.arange(1, self.steps_per_epoch + 1)
            examples = np.minimum(steps * self.batch_size, len(tokens))
            readings = {
                "ba": clock.steps + steps,
                "ep": clock.epochs + steps / self.steps_per_epoch,
                "sp": clock.examples + examples,
                "tok": clock.tokens + np.cumsum(tokens)[examples - 1],
            }
            step = min(int(np.searchsorted(readings[duration.unit], duration.value)), len(steps) - 1)
            clock = Clock(*(column[step].item() for column in readings.values()))
        return clock

    def _order(self, epoch: int) -> ExampleSet:
        """The rows of an epoch. The permutation is torch's DistributedSampler's, as in llm-foundry."""
        order = self.examples
        if self.shuffle_seed is not None:
            generator = torch.Generator().manual_seed(self.shuffle_seed + epoch)
            order = order.take(torch.randperm(len(order), generator=generator).numpy())
        return order.take(slice(self.steps_per_epoch * self.batch_size))
