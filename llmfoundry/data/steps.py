"""What a loader hands to the training loop."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from llmfoundry.config.duration import Clock, Duration

Tokens = NDArray[np.int32]


@dataclass(frozen=True)
class TokenSequence:
    """`labelled[i]` asks for `ids[i]` to be predicted from the tokens before it, so `labelled[0]` is false."""

    ids: Tokens
    labelled: NDArray[np.bool_]


@dataclass(frozen=True)
class Example:
    """One row. It has several sequences where a chat template rewrites earlier turns."""

    file: str
    line: int
    sequences: tuple[TokenSequence, ...]

    @property
    def tokens(self) -> int:
        return sum(len(sequence.ids) for sequence in self.sequences)

    @property
    def labelled_tokens(self) -> int:
        return sum(int(sequence.labelled.sum()) for sequence in self.sequences)


@dataclass(frozen=True)
class Step:
    """This rank's share of one global batch, which may be empty, and where the loader stands after it."""

    examples: list[Example]
    epochs: float
    state: Mapping[str, Any]


class Loader(Protocol):
    def steps(self, state: Mapping[str, Any] | None = None) -> Iterator[Step]:
        """Steps without end, from the start or from an earlier step's JSON state."""

    def clock_after(self, duration: Duration) -> Clock:
        """The clock at the first step that reaches `duration`."""
