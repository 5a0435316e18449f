"""One rank's position in one source, and how unread data is reassigned when the number of ranks changes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from llmfoundry.data.chunked.assignment import assign_chunks
from llmfoundry.data.chunked.chunks import ChunkedSource

MOST_PLACES_KEPT = 10


@dataclass(frozen=True)
class Span:
    """Part of a range of a chunk that was assigned to one rank.

    The range is `first:last` in the file. Each pass permutes its blocks, and `start:stop` counts bytes in that order.
    """

    epoch: int
    chunk: int
    first: int
    last: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class OpenBlock:
    """A block of which some examples have been trained."""

    span: Span
    examples_taken: int
    bytes_left: int


@dataclass
class Position:
    next_epoch: int = 0
    """Earlier passes have been assigned to the ranks. What this rank has left of them is in `open` and `unread`."""

    open: list[OpenBlock] = field(default_factory=list)
    unread: list[Span] = field(default_factory=list)
    turns: int = 0
    """The documents started since the number of ranks last changed. The sources' weights apply to this count."""

    documents: int = 0
    tokens: int = 0
    not_as_written: dict[str, int] = field(default_factory=dict)
    """How many rows were skipped, dropped or cut, by reason."""

    first_bad_rows: list[str] = field(default_factory=list)


def whole_share(source: ChunkedSource, epoch: int, rank: int, ranks: int) -> list[Span]:
    return [
        Span(epoch, chunk, first, last, 0, last - first)
        for chunk, first, last in assign_chunks(source.sizes, ranks)[rank]
    ]


def reassign_unread(source: ChunkedSource, old: Sequence[Position], rank: int, ranks: int) -> Position:
    """Returns the position of `rank`, such that the new ranks together have exactly the old ranks' unread data."""
    position = Position(next_epoch=max(each.next_epoch for each in old))
    position.open = sorted((block for each in old for block in each.open), key=lambda block: block.span.epoch)[
        rank::ranks
    ]
    by_epoch: dict[int, list[Span]] = {}
    for old_rank, each in enumerate(old):
        behind = range(each.next_epoch, position.next_epoch)
        for span in (*each.unread, *(s for epoch in behind for s in whole_share(source, epoch, old_rank, len(old)))):
            by_epoch.setdefault(span.epoch, []).append(span)
    for _, spans in sorted(by_epoch.items()):
        for index, start, stop in assign_chunks(tuple(span.size for span in spans), ranks)[rank]:
            span = spans[index]
            position.unread.append(replace(span, start=span.start + start, stop=span.start + stop))
    if rank == 0:
        totals = add_up(old)
        position.documents, position.tokens = totals.documents, totals.tokens
        position.not_as_written, position.first_bad_rows = totals.not_as_written, totals.first_bad_rows
    return position


def add_up(positions: Sequence[Position]) -> Position:
    """Returns a position that holds only the summed counts of all ranks."""
    return Position(
        documents=sum(each.documents for each in positions),
        tokens=sum(each.tokens for each in positions),
        not_as_written=dict(sum((Counter(each.not_as_written) for each in positions), Counter())),
        first_bad_rows=[place for each in positions for place in each.first_bad_rows][:MOST_PLACES_KEPT],
    )
