"""The indexed loader. The global batch is a pure function of seed and step, so its state is one number."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmfoundry.config.duration import Clock, Duration
from llmfoundry.data.batch.layout import Layout, assign_to_ranks
from llmfoundry.data.batch.steps import BatchSize, Example, LoaderState, RowKey, Step
from llmfoundry.data.digests import CONTENT_HASHES
from llmfoundry.data.indexed.order import Mix, PrefixGroups, permutation
from llmfoundry.data.indexed.store import SourceRow, TokenizedRows
from llmfoundry.distributed.world import World
from llmfoundry.utils.seeds import derive_seed

# If each epoch leaves out other rows, only this many epochs are counted. Later ones are assumed to equal the last.
_MOST_EPOCHS_COUNTED = 1000
# An image that goes with more sets of other images than both of these is a standing example.
_MOST_COMPANIES, _LARGEST_SHARE_OF_COMPANIES = 8, 0.1


@dataclass(frozen=True)
class ExampleSet:
    """A selection of the tokenized rows of one or more data sets."""

    parts: Sequence[TokenizedRows]
    indices: NDArray[np.int64]

    @classmethod
    def of_all(cls, parts: Sequence[TokenizedRows]) -> ExampleSet:
        return cls(parts, np.arange(sum(len(part.table) for part in parts)))

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Example]:
        """Yields the examples singly. Those with images have their ids in memory, and not in a mapped file."""
        return self._examples(are_weighted=False)

    def column(self, name: str) -> NDArray[np.int64]:
        return np.concatenate([part.table[name] for part in self.parts])[self.indices]

    def take(self, positions: NDArray[np.integer | np.bool_] | slice) -> ExampleSet:
        return ExampleSet(self.parts, self.indices[positions])

    def examples(self, are_weighted: bool = False) -> list[Example]:
        return list(self._examples(are_weighted))

    def _examples(self, are_weighted: bool) -> Iterator[Example]:
        has_parts, rows = len(self.parts) > 1, self._rows_in_parts()
        return (self.parts[part].example(row, part if has_parts else None, are_weighted) for part, row in rows)

    def parsed(self) -> Iterator[Any]:
        """Returns each row as it was before tokenizing. The files are read now, for rows not asked for before."""
        return (each().example for each in self._source_rows())

    def _source_rows(self) -> list[Callable[[], SourceRow]]:
        rows = self._rows_in_parts()
        by_part = [
            iter(part.source_rows([row for owner, row in rows if owner == number]))
            for number, part in enumerate(self.parts)
        ]
        return [next(by_part[owner]) for owner, _ in rows]

    def row_of(self, example: Example) -> Any:
        """Returns an example's row as it was before tokenizing. The first call reads all rows, and keeps them."""
        return self.source_of(example).example

    def source_of(self, example: Example) -> SourceRow:
        """The same, with the settings of its data set and its columns. One that only other rows have is None."""
        row = self._rows_by_key[example.key]()
        return row._replace(columns={**self._blank_columns, **row.columns})

    @cached_property
    def _rows_by_key(self) -> dict[RowKey, Callable[[], SourceRow]]:
        return dict(zip((each.key for each in self), self._source_rows(), strict=True))

    @cached_property
    def _blank_columns(self) -> dict[str, None]:
        return dict.fromkeys(name for row in self._rows_by_key.values() for name in row().columns)

    def column_names(self) -> list[str]:
        return list(self._blank_columns)

    def digest(self) -> str:
        """Returns a digest that changes whenever the tokens of these rows do. Checkpoints store it."""
        of_parts = " ".join(part.digest for part in self.parts).encode()
        return hashlib.sha256(of_parts + self.indices.astype("<i8").tobytes()).hexdigest()

    def _rows_in_parts(self) -> list[tuple[int, int]]:
        """Returns, for each row, the index of its part and its index within that part."""
        owners, rows = self.locate()
        return list(zip(owners.tolist(), rows.tolist(), strict=True))

    def locate(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Returns the index of each row's part, and each row's index within its part."""
        starts = np.cumsum([0, *(len(part.table) for part in self.parts)])
        owners = np.searchsorted(starts, self.indices, side="right") - 1
        return owners, self.indices - starts[owners]

    def of_part(self, part: int) -> ExampleSet:
        return self.take(self.locate()[0] == part)

    @property
    def size(self) -> BatchSize:
        return BatchSize(len(self), int(self.column("tokens").sum()), int(self.column("labelled_tokens").sum()))

    @property
    def row_count(self) -> int:
        """The number of rows of the files in this set. All windows of a document count as one row."""
        return int(np.count_nonzero(self.column("window") == 0))

    def limited(self, most_rows: Sequence[int | None], seed: int) -> ExampleSet:
        """Returns a random subset with at most `most_rows[i]` rows from part i."""
        if not any(most_rows):
            return self
        kept = []
        for number, most in enumerate(most_rows):
            part = self.of_part(number)
            kept.append(part.split_off([most], derive_seed(seed, "max_rows", number))[0] if most else part)
        return ExampleSet(self.parts, np.concatenate([part.indices for part in kept]))

    def images(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Returns the distinct images of each row in their order: the position of each one's row, and its token."""
        counts = np.concatenate([part.table["images"] for part in self.parts])
        ends, own = np.cumsum(counts)[self.indices], counts[self.indices]
        positions = np.repeat(np.arange(len(self)), own)
        places = np.arange(len(positions)) + (ends - np.cumsum(own))[positions]
        return positions, np.concatenate([part.row_images for part in self.parts])[places]

    def image_tokens(self) -> NDArray[np.int64]:
        """Returns the token of each distinct image, sorted."""
        return np.unique(self.images()[1])

    def subjects(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Returns those of `images` that their rows are about.

        A logo or a few-shot example is not: it is in most rows, or in the company of many different images.
        """
        positions, tokens = self.images()
        _, numbers, rows = np.unique(tokens, return_inverse=True, return_counts=True)
        companies = self.sum_by_row(positions, tokens)[positions]
        in_companies = np.bincount(np.unique(np.stack([numbers, companies]), axis=1)[0])
        most = max(_MOST_COMPANIES, _LARGEST_SHARE_OF_COMPANIES * len(np.unique(companies)))
        is_subject = ((rows <= len(self) / 2) & (in_companies <= most))[numbers]
        return positions[is_subject], tokens[is_subject]

    def sum_by_row(self, positions: NDArray[np.int64], tokens: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns a hash of each row's set of images, in the range of `content_hash`."""
        sums = np.zeros(len(self), np.int64)
        np.add.at(sums, positions, tokens)
        return sums % CONTENT_HASHES

    def prefix_groups(self, step_size: int) -> PrefixGroups:
        """Finds the rows that share a long prefix. All sequences of a row start alike, so its first one decides."""
        owners, rows = self.locate()

        def read_tokens(positions: NDArray[np.int64], start: int, stop: int) -> NDArray[np.int64]:
            tokens = np.empty((len(positions), stop - start), np.int64)
            for number, part in enumerate(self.parts):
                is_own = owners[positions] == number
                tokens[is_own] = part.first_tokens(rows[positions[is_own]], start, stop)
            return tokens

        lengths = np.concatenate([part.first_lengths() for part in self.parts])[self.indices]
        return PrefixGroups.find(lengths, read_tokens, step_size)

    def split_off(self, counts: Sequence[int], seed: int, groups: NDArray[np.int64] | None = None) -> list[ExampleSet]:
        """Returns random subsets of these sizes, and then the remaining rows. Each keeps the order of the files.

        Rows that have the same value in `groups` stay together, and so do the windows of a document.
        """
        starts_row = self.column("window") == 0
        _, firsts, numbers = np.unique(
            np.cumsum(starts_row) if groups is None else groups, return_index=True, return_inverse=True
        )
        sizes = np.bincount(numbers[starts_row])
        left, subsets = np.argsort(firsts)[permutation(len(firsts), seed)], []
        for count in counts:
            is_taken = _filling(sizes[left], count)
            subsets.append(left[is_taken])
            left = left[~is_taken]
        return [self.take(np.isin(numbers, subset)) for subset in (*subsets, left)]

    def split_holdout(self, share: float, hashes: NDArray[np.int64]) -> tuple[ExampleSet, ExampleSet]:
        """Returns the kept and the held-out rows. A row's hash decides, so it stays on its side as the data grows."""
        is_held = hashes <= max(int(share * CONTENT_HASHES), int(hashes.min()))
        return self.take(~is_held), self.take(is_held)


def _filling(sizes: NDArray[np.int64], room: int) -> NDArray[np.bool_]:
    """Selects each group in turn that still fits in `room`, or the smallest one if none does."""
    is_taken = np.cumsum(sizes) <= room
    room -= int(sizes[is_taken].sum())
    for number in np.flatnonzero(~is_taken & (sizes <= room)):
        if sizes[number] <= room:
            is_taken[number], room = True, room - sizes[number]
    if len(sizes) and not is_taken.any():
        is_taken[sizes.argmin()] = True
    return is_taken


@dataclass(frozen=True)
class IndexedLoader:
    examples: ExampleSet
    batch_size: int
    layout: Layout
    world: World
    shuffle_seed: int | None = None
    drop_last: bool = False
    most_steps_per_epoch: int | None = None

    mix: Mix | None = None
    """How often each part repeats. Without a mix, an epoch holds each example once."""

    groups: PrefixGroups | None = None
    """The examples that are kept together."""

    is_weighted: bool = False
    """Whether the examples have their rows' weights. In an evaluation, each counts once."""

    is_counted = True

    @property
    def examples_per_epoch(self) -> int:
        """The examples of an epoch, counting each repeat and those that a limit on the steps leaves out."""
        return sum(self.mix.counts) if self.mix else len(self.examples)

    @property
    def steps_per_epoch(self) -> int:
        steps = (math.floor if self.drop_last else math.ceil)(self.examples_per_epoch / self.batch_size)
        return min(steps, self.most_steps_per_epoch or steps)

    def steps(self, states: Sequence[LoaderState] = ()) -> Iterator[Step]:
        first = states[0]["steps"] if states else 0
        for done, batch in enumerate(self.global_batches(first), start=first + 1):
            share = assign_to_ranks(batch, self.layout, self.world.size)[self.world.rank]
            step = Step(share, {"steps": done}, done, self.steps_per_epoch, global_batch=batch)
            yield replace(step, row_of=self.examples.row_of, source_of=self.examples.source_of)

    def global_batches(self, first_step: int = 0) -> Iterator[list[Example]]:
        first_epoch, skipped = divmod(first_step, self.steps_per_epoch)
        for epoch in itertools.count(first_epoch):
            order = self._order(epoch)
            for start in range(skipped * self.batch_size, len(order), self.batch_size):
                yield order.take(slice(start, start + self.batch_size)).examples(self.is_weighted)
            skipped = 0

    def one_epoch(self) -> Iterator[Step]:
        return itertools.islice(self.steps(), self.steps_per_epoch)

    def examples_between(self, start: Clock, end: Clock) -> ExampleSet:
        """Returns the examples of the steps between these readings, each once."""
        per_epoch, is_used = self.steps_per_epoch, np.zeros(self.examples.indices.max() + 1, np.bool_)
        first, last = math.floor(round(start.epochs * per_epoch, 3)), math.ceil(round(end.epochs * per_epoch, 3))
        for number, epoch in enumerate(range(first // per_epoch, math.ceil(last / per_epoch))):
            if number == _MOST_EPOCHS_COUNTED or is_used[self.examples.indices].all():
                return self.examples
            begin, stop = (max(0, each - epoch * per_epoch) * self.batch_size for each in (first, last))
            is_used[self._order(epoch).indices[begin:stop]] = True
        return self.examples.take(is_used[self.examples.indices])

    def clock_after(self, duration: Duration) -> Clock:
        trains_all = self.steps_per_epoch * self.batch_size >= self.examples_per_epoch
        clock, are_epochs_alike = Clock(), trains_all and not (self.mix and self.mix.rotates)
        while not clock.has_reached(duration):
            within = self._clocks_within(int(clock.epochs))
            readings = clock.read(duration.unit) + np.asarray(within.read(duration.unit))
            step = min(int(np.searchsorted(readings, duration.value)), self.steps_per_epoch - 1)
            gained, times = Clock(*(column[step].item() for column in astuple(within))), 1
            if are_epochs_alike or clock.epochs >= _MOST_EPOCHS_COUNTED:
                times = max(1, int((duration.value - clock.read(duration.unit)) // gained.read(duration.unit)))
            clock = Clock(*(old + times * new for old, new in zip(astuple(clock), astuple(gained), strict=True)))
        return clock

    def summary(self, states: Sequence[LoaderState]) -> list[str]:
        return []

    def _clocks_within(self, epoch: int) -> Clock:
        """Returns a clock whose fields are arrays, with the running totals of this epoch after each of its steps."""
        order, steps = self._order(epoch), np.arange(1, self.steps_per_epoch + 1)
        examples = np.minimum(steps * min(self.batch_size, len(order)), len(order))
        sums = (np.cumsum(order.column(name))[examples - 1] for name in ("tokens", "labelled_tokens"))
        return Clock(steps, steps / self.steps_per_epoch, examples, *sums)  # type: ignore[arg-type]

    def _order(self, epoch: int) -> ExampleSet:
        """Returns the rows of an epoch. Without groups, they are shuffled as by llm-foundry's DistributedSampler."""
        positions, copies = np.arange(len(self.examples)), np.zeros(len(self.examples), np.int64)
        if self.mix:
            positions, copies = self.mix.epoch(epoch)
        seed = None if self.shuffle_seed is None else self.shuffle_seed + epoch
        if self.groups:
            positions = self.groups.order(positions, copies, self.batch_size, seed)
        elif seed is not None:
            positions = positions[permutation(len(positions), seed)]
        return self.examples.take(positions[: self.steps_per_epoch * self.batch_size])
