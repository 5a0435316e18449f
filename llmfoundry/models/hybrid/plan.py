"""Lays a forest out for convolutions and recurrences, which take a token's neighbours in memory for its predecessors.

A convolution reads a single row, in which each segment follows its last few ancestors. For a recurrence, the forest is
cut into levels at multiples of a chunk's length. Each path through a level is a row, and starts from the state that its
parent in the level before has left. So a branch repeats only those of its ancestors that are in its own level.

    the cat sat on it         level 0     level 1     level 2
    the cat sat up      ->    the cat  +  sat on   -  it
    a dog                              +  sat up
                              a   dog
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from llmfoundry.data.batch.forest import CHUNK_TOKENS, Forest
from llmfoundry.data.batch.labels import to_device
from llmfoundry.models.hybrid.recurrences import Recurrence

# On a GPU, few long calls are faster than many short ones. Levels are joined while that adds at most this much work.
_MOST_GROWTH = 1.25

Indices = NDArray[np.int64]
Convolution = Callable[[Tensor], Tensor]
"""From [rows, reach + length, channels] to [rows, length, channels]."""


class MixerPlan(Protocol):
    """Says which tokens come before which. Every tensor has the tokens in its first dimension."""

    def convolve(self, convolution: Convolution, reach: int, values: Tensor) -> Tensor: ...

    def scan(self, recurrence: Recurrence, values: Sequence[Tensor], gates: Sequence[Tensor]) -> Tensor:
        """A token whose `gates` are zero leaves the state as it is."""


class _Level(NamedTuple):
    table: Indices  # [rows, length], the token at each place. A short row is padded with its last token.
    is_padding: NDArray[np.bool_]
    parents: Indices  # [rows], the row in the level before that each goes on from


class ForestPlan:
    """The plan of one forest, which all layers share. Nothing is worked out until a layer asks for it."""

    def __init__(self, forest: Forest, ends: ArrayLike = ()) -> None:
        """Some row ends at each leaf, and at each of the tokens `ends`."""
        self._forest, self._ends, self._depth = forest, np.array(ends, np.int64), forest.depth.numpy()
        self._rows_by_reach: dict[int, tuple[Tensor, ...]] = {}

    def convolve(self, convolution: Convolution, reach: int, values: Tensor) -> Tensor:
        if reach not in self._rows_by_reach:
            self._rows_by_reach[reach] = self._single_row(reach)
        tokens, blanks, homes = self._rows_by_reach[reach]
        row = values.index_select(0, tokens).index_fill_(0, blanks, 0)
        return convolution(row[None]).squeeze(0).index_select(0, homes)

    def scan(self, recurrence: Recurrence, values: Sequence[Tensor], gates: Sequence[Tensor]) -> Tensor:
        tokens, padding, homes, *parents = self._indices
        placed = [each.index_select(0, tokens) for each in values]
        placed += [each.index_select(0, tokens).index_fill_(0, padding, 0) for each in gates]
        # One split has one backward. A slice for each level would each fill a gradient of the whole length.
        by_level = zip(*(each.split([level.table.size for level in self._levels]) for each in placed), strict=True)
        outputs, state = [], None
        for level, rows, inputs in zip(self._levels, parents, by_level, strict=True):
            state = None if state is None else state.index_select(0, rows)
            output, state = recurrence.scan(state, *(each.unflatten(0, level.table.shape) for each in inputs))
            outputs.append(output.flatten(0, 1))
            self._after_level(level.table[:, -1], state)
        return torch.cat(outputs).index_select(0, homes)

    def _after_level(self, last_tokens: Indices, states: Tensor) -> None:
        """Is told the state after the last token of each row."""

    def _single_row(self, reach: int) -> tuple[Tensor, ...]:
        """Returns the token at each place, the places before a root, and each token's place in the output."""
        lengths, tokens = np.array(self._forest.segments), np.arange(len(self._depth))
        starts = lengths.cumsum() - lengths
        before = self._ancestors(starts, self._depth[starts, None] + np.arange(-reach, 0))
        row = np.insert(tokens, starts.repeat(reach), before.flatten())
        homes = tokens + reach * np.arange(len(lengths)).repeat(lengths)
        return self._on_device(row.clip(0), np.flatnonzero(row < 0), homes)

    @cached_property
    def _indices(self) -> tuple[Tensor, ...]:
        """The token at each place of the levels, the padded places, each token's place, and each level's parents."""
        tokens = np.concatenate([each.table.flatten() for each in self._levels])
        is_padding = np.concatenate([each.is_padding.flatten() for each in self._levels])
        homes = np.empty_like(self._depth)
        homes[tokens[~is_padding]] = np.flatnonzero(~is_padding)
        return self._on_device(tokens, np.flatnonzero(is_padding), homes, *(each.parents for each in self._levels))

    @cached_property
    def _levels(self) -> list[_Level]:
        levels, previous = [], np.empty(0, np.int64)
        for start, stop in pairwise(self._borders()):
            lasts, depths = self._last_tokens(start, stop), np.arange(start - 1, stop)
            table = self._ancestors(lasts, np.minimum(depths, self._depth[lasts, None]))
            levels.append(
                _Level(table[:, 1:], depths[1:] > self._depth[lasts, None], previous.searchsorted(table[:, 0]))
            )
            previous = lasts
        return levels

    def _borders(self) -> list[int]:
        """Returns the depth at which each level starts, and the one after the last."""
        longest = int(self._depth.max()) + 1
        chunks = [*range(0, longest, CHUNK_TOKENS), longest]
        if self._forest.input_ids.is_cpu:
            return chunks

        def places(start: int, stop: int) -> int:
            return len(self._last_tokens(start, stop)) * (stop - start)

        borders, apart = [0], 0
        for start, stop in pairwise(chunks):
            apart += places(start, stop)
            if places(borders[-1], stop) > _MOST_GROWTH * apart:
                borders, apart = [*borders, start], places(start, stop)
        return [*borders, longest]

    def _last_tokens(self, start: int, stop: int) -> Indices:
        """Returns, in order, the last token of each row of the level between these depths."""
        ends, keys, count = self._leaves_and_ends, self._keys, len(self._depth)
        deepest = keys[slice(*keys.searchsorted([(stop - 1) * count, stop * count]))] % count
        return np.union1d(deepest, ends[(start <= self._depth[ends]) & (self._depth[ends] < stop)])

    def _ancestors(self, tokens: Indices, depths: Indices) -> Indices:
        """Returns each token's ancestors at a row of depths, and -1 for a negative depth.

        The forest is laid out depth-first, so an ancestor is the last token of its depth up to the token itself.
        """
        count = len(self._depth)
        found = self._keys[self._keys.searchsorted(depths * count + tokens[:, None], "right") - 1] % count
        return np.where(depths < 0, -1, found)

    @cached_property
    def _keys(self) -> Indices:
        """One number for each token, which sorts them by their depth and then by their index."""
        return np.sort(self._depth * len(self._depth) + np.arange(len(self._depth)))

    @cached_property
    def _leaves_and_ends(self) -> Indices:
        return np.union1d(np.flatnonzero(np.diff(self._depth, append=0) <= 0), self._ends)

    def _on_device(self, *arrays: NDArray[Any]) -> tuple[Tensor, ...]:
        joined = to_device(torch.from_numpy(np.concatenate(arrays)), self._forest.input_ids.device)
        return joined.split([*map(len, arrays)])
