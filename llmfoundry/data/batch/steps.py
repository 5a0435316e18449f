"""What a loader hands to the training loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from llmfoundry.config.duration import Clock, Duration
from llmfoundry.utils.secrets import redact

Tokens = NDArray[np.signedinteger[Any]]
"""Ids are int32, or int64 if an image is among them: each of its tokens is its `Image.token`, which is negative."""

LoaderState = Mapping[str, Any]
RowKey = tuple[int | None, str, int | None, int, int]

_NONE = np.empty(0, np.int32)


def as_tokens(ids: Sequence[int]) -> Tokens:
    wide = np.array(ids, np.int64)
    return wide if wide.min(initial=0) < 0 else wide.astype(np.int32)


@dataclass(frozen=True)
class TokenSequence:
    """Token ids, and which of their positions the loss is computed on.

    For a causal model, `labelled[i]` means that `ids[i]` is predicted from the tokens before it. `labelled[0]` is
    therefore false.
    """

    ids: Tokens
    labelled: NDArray[np.bool_]
    targets: Tokens = field(default_factory=lambda: _NONE)
    """What a task's own head should predict, such as class numbers. Empty where the tokens are the targets."""

    token_types: Tokens = field(default_factory=lambda: _NONE)
    extras: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    """Numbers that an objective needs for this sequence, such as a reference model's log-probability or a reward.
    Each is one number, or a list with one for each labelled token."""

    weight: float = field(default=1.0, kw_only=True)
    """How many copies of this sequence it stands for in the loss. All sequences of an example have the same."""


@dataclass(frozen=True)
class Example:
    """One row, or one window of a document. It has several sequences where a chat template rewrites earlier turns."""

    file: str
    line: int | None
    sequences: tuple[TokenSequence, ...]
    offset: int | None = None
    """The line's byte offset. Chunks use it instead of `line`, which is known only by reading all earlier lines."""

    is_continuation: bool = False
    part: int | None = None
    """The index in `dataset.parts`, if there are several parts. Two parts may read the same line of the same file."""

    window: int = 0
    """The index among the windows that `on_too_long: split` cut the row into. Each window is an example of its own."""

    item: int = 0
    """The index among the rows that `preprocessing_fn` has made of the line."""

    is_skipped: bool = False
    """Whether it has no gradient, and so is counted without being computed."""

    @property
    def tokens(self) -> int:
        return sum(len(sequence.ids) for sequence in self.sequences)

    @property
    def labelled_tokens(self) -> int:
        return sum(int(np.count_nonzero(sequence.labelled)) for sequence in self.sequences)

    @property
    def image_tokens(self) -> int:
        return sum(int(np.count_nonzero(sequence.ids < 0)) for sequence in self.sequences)

    @property
    def weight(self) -> float:
        return self.sequences[0].weight

    @property
    def key(self) -> RowKey:
        """Tells apart the examples of an indexed data set."""
        return self.part, self.file, self.line, self.item, self.window

    @property
    def origin(self) -> dict[str, Any]:
        """The example's source, as the ledger and the predictions record it. No two rows have the same origin."""
        position = {"line": self.line} if self.offset is None else {"offset": self.offset}
        part = {} if self.part is None else {"part": self.part}
        within = {name: index for name, index in (("item", self.item), ("window", self.window)) if index}
        return {"file": redact(self.file), **position, **part, **within}

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.offset is None else f"{self.file} at byte {self.offset}"


@dataclass(frozen=True)
class BatchSize:
    """The example and token counts of a batch. They are whole numbers, unless they are `weighted`."""

    examples: float
    tokens: float
    labelled_tokens: float

    @classmethod
    def of(cls, examples: Sequence[Example]) -> BatchSize:
        """Counts the examples and tokens. A document counts as an example only in its first window."""
        started = sum(not each.is_continuation for each in examples)
        return cls(started, sum(each.tokens for each in examples), sum(each.labelled_tokens for each in examples))

    @classmethod
    def weighted(cls, examples: Sequence[Example]) -> BatchSize:
        """Counts each example as often as its weight says. These are the counts that a loss is divided by."""
        return cls(
            sum(each.weight for each in examples if not each.is_continuation),
            sum(each.weight * each.tokens for each in examples),
            sum(each.weight * each.labelled_tokens for each in examples),
        )


@dataclass(frozen=True)
class Step:
    """This rank's share of one global batch, which may be empty, and the loader's state after it."""

    examples: list[Example]
    state: LoaderState
    done: int
    per_epoch: int
    """Summed over the ranks, `done / per_epoch` is the number of epochs trained."""

    is_exhausted: bool = False
    """Whether this rank has run out of data for good."""

    microbatches: list[list[TokenSequence]] | None = None
    """Set by a loader that makes its own micro-batches."""

    global_batch: Sequence[Example] = ()
    """The examples of all ranks in their order, if the loader knows them."""

    row_of: Callable[[Example], Any] | None = None
    """Returns an example's row as it was parsed, before tokenizing. A loader that streams cannot look rows up."""

    source_of: Callable[[Example], Any] | None = None
    """The same as a `SourceRow`, with the row's columns."""

    iteration: int = 0
    """How many steps before this one have had the same batch."""


class Loader(Protocol):
    @property
    def is_counted(self) -> bool:
        """Whether the number of steps in an epoch is known. If not, `clock_after` is an estimate."""

    def steps(self, states: Sequence[LoaderState] = ()) -> Iterator[Step]:
        """Yields steps endlessly, from the start or from the JSON state that each rank had after an earlier step."""

    def clock_after(self, duration: Duration) -> Clock:
        """Returns the counts of steps, examples and tokens at the first step that reaches `duration`."""

    def summary(self, states: Sequence[LoaderState]) -> list[str]:
        """Returns the lines about the data that are printed when the run ends."""
