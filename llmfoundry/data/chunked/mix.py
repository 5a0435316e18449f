"""One rank's examples from all sources, in the proportions of their weights."""

from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter

from llmfoundry.data.chunked.chunks import ChunkedSource
from llmfoundry.data.chunked.position import Position, reassign_unread
from llmfoundry.data.chunked.stream import ReadSettings, SourceStream
from llmfoundry.data.steps import Example, LoaderState
from llmfoundry.utils.seeds import derive_seed

_POSITIONS = TypeAdapter(list[Position])


class Mix:
    def __init__(
        self, sources: Sequence[ChunkedSource], reading: ReadSettings, states: Sequence[LoaderState] = ()
    ) -> None:
        """`states` has the stored state of each rank of the earlier run, which may have had another world size."""
        self._streams = [SourceStream(source, reading, _position(source, reading, states)) for source in sources]
        # Without these random offsets, all ranks would turn to a rare source at the same moment.
        self._head_starts = {source.name: derive_seed(source.name, reading.rank) / 2**63 for source in sources}

    def take(self, most_tokens: float) -> Example | None:
        """Returns the next example, or None if there is none or it has more than `most_tokens` tokens."""
        ready = [(stream, example) for stream in self._streams if (example := stream.peek())]
        if not ready:
            return None
        stream, example = min(ready, key=lambda pair: self._priority(*pair))
        return stream.pop() if example.tokens <= most_tokens else None

    @property
    def is_exhausted(self) -> bool:
        return not any([stream.peek() for stream in self._streams])  # noqa: C419 - each has to look ahead

    def bytes_done(self) -> int:
        return sum(stream.bytes_done() for stream in self._streams)

    def state(self) -> dict[str, Any]:
        return {"sources": {stream.source.name: stream.state() for stream in self._streams}}

    def _priority(self, stream: SourceStream, example: Example) -> tuple[bool, float]:
        """Returns a sort key: a half-read document comes first, then the source that is furthest behind its weight."""
        return not example.is_continuation, (
            stream.turns + self._head_starts[stream.source.name]
        ) / stream.source.weight


def positions_in(states: Sequence[LoaderState], source: ChunkedSource) -> list[Position]:
    return _POSITIONS.validate_python([state["sources"][source.name] for state in states])


def _position(source: ChunkedSource, reading: ReadSettings, states: Sequence[LoaderState]) -> Position:
    if len(states) == reading.ranks:
        return positions_in([states[reading.rank]], source)[0]
    return reassign_unread(source, positions_in(states, source), reading.rank, reading.ranks) if states else Position()
