"""Assigns the bytes of the chunks to the ranks, as a pure function of the chunks' sizes and the number of ranks."""

from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

# A rank whose bytes exceed an even share by no more than this fraction keeps its chunks whole.
TOLERANCE = 0.02


class Part(NamedTuple):
    chunk: int
    start: int
    stop: int


@lru_cache(maxsize=256)
def assign_chunks(sizes: tuple[int, ...], ranks: int) -> tuple[tuple[Part, ...], ...]:
    """Returns each rank's ranges of bytes, which together cover every chunk once.

    With C chunks and W ranks, turn t gives chunk `t mod C` to rank `t mod W`, and the ranks on one chunk split it. A
    rank with too much then passes its tail to those with the least.
    """
    shares: list[list[Part]] = [[] for _ in range(ranks)]
    turns = max(len(sizes), ranks) if sizes else 0
    for turn in range(turns):
        place, chunk = divmod(turn, len(sizes))
        size, readers = sizes[chunk], len(range(chunk, turns, len(sizes)))
        shares[turn % ranks].append(Part(chunk, size * place // readers, size * (place + 1) // readers))

    even, surplus = -(-sum(sizes) // ranks), []
    for share in shares:
        if _size(share) > even * (1 + TOLERANCE):
            surplus += _take_tail(share, _size(share) - even)
    held, spare = [_size(share) for share in shares], _size(surplus)
    level = bisect_left(range(even + 1), spare, key=lambda level: sum(max(0, level - size) for size in held))
    for share, size in zip(shares, held, strict=True):
        share += _take_tail(surplus, level - size)
    return tuple(tuple(part for part in share if part.start < part.stop) for share in shares)


def _size(parts: list[Part]) -> int:
    return sum(part.stop - part.start for part in parts)


def _take_tail(parts: list[Part], wanted: int) -> list[Part]:
    """Removes the last `wanted` bytes from `parts`, and returns them."""
    tail = []
    while parts and wanted > 0:
        part = parts.pop()
        cut = max(part.start, part.stop - wanted)
        if cut > part.start:
            parts.append(part._replace(stop=cut))
        tail.append(part._replace(start=cut))
        wanted -= part.stop - cut
    return tail[::-1]
