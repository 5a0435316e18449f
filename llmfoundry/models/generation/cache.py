"""The keys and values of the rows that are being decoded, and attention over them.

What several rows start with is stored once, on up to two levels: a system prompt, and the prompt of a group of samples.
A step reads only buffers on the device, which keep their places and shapes until the cache grows or rows leave.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from llmfoundry.data.batch.forest import shared_length
from llmfoundry.data.batch.labels import to_device
from llmfoundry.data.batch.padded import pad, pad_prompts
from llmfoundry.data.batch.steps import Tokens

# Prompts that differ are stored once as far as they agree, if that is at least this many tokens.
_SHORTEST_STORED_ONCE = 128
# A level costs time at each step, so the first has to make the cache this many times smaller, and then the second.
_LEAST_GAINS = 2, 1.1
# Each group of rows is padded to the size of the largest, to at most this many times the rows in all.
_MOST_GROUP_PADDING = 4

Indices = NDArray[np.int64]


class Groups(NamedTuple):
    """Runs of rows that start alike."""

    of_rows: Indices
    first_rows: Indices
    shared: Indices
    """For each row, how many tokens its whole group starts with."""


class Sharing(NamedTuple):
    """How some prompts are stored. Each level divides the groups of the one before it."""

    lengths: Indices
    levels: tuple[Groups, ...] = ()

    @classmethod
    def apart(cls, prompts: Sequence[Tokens]) -> "Sharing":
        return cls(np.array([*map(len, prompts)]))

    @classmethod
    def of(cls, prompts: Sequence[Tokens]) -> "Sharing":
        """Prompts that start alike should be side by side."""
        best = cls.apart(prompts)
        candidates = _groupings(prompts, best.lengths)
        for gain in _LEAST_GAINS:
            levels = (sorted([*best.levels, each], key=lambda level: len(level.first_rows)) for each in candidates)
            choices = (cls(best.lengths, tuple(each)) for each in levels)
            smallest = min(choices, key=lambda each: each.cached_tokens, default=best)
            if gain * smallest.cached_tokens > best.cached_tokens:
                break
            best = smallest
        return best

    @property
    def borders(self) -> list[Indices]:
        """For each row, the position at which each level starts, and then that at which its own tokens do."""
        return [np.zeros_like(self.lengths), *(each.shared for each in self.levels)]

    @property
    def cached_tokens(self) -> int:
        """The size of the cache, with its padding."""
        counts = [*(len(each.first_rows) for each in self.levels), len(self.lengths)]
        widths = [(end - start).max() for start, end in pairwise([*self.borders, self.lengths])]
        return int(np.dot(counts, widths))


def _groupings(prompts: Sequence[Tokens], lengths: Indices) -> list[Groups]:
    """Returns the ways to group the rows. Equal prompts stay together, however short they are."""
    common = np.array([0, *(shared_length(old, new) for old, new in pairwise(prompts))])
    is_repeat = (common == lengths) & (common == np.roll(lengths, 1))
    found = []
    for least in [*np.unique(common[(common >= _SHORTEST_STORED_ONCE) & ~is_repeat]), np.inf]:
        is_first = (common < least) & ~is_repeat
        of_rows, first_rows = is_first.cumsum() - 1, np.flatnonzero(is_first)
        shared = np.minimum.reduceat(np.where(is_first, lengths, common), first_rows)
        if len(first_rows) * np.bincount(of_rows).max() <= _MOST_GROUP_PADDING * len(prompts):
            found.append(Groups(of_rows, first_rows, shared[of_rows]))
    return found


class RecordedLayer(NamedTuple):
    keys: Tensor  # [heads, tokens, head_dim]
    values: Tensor
    window: int | None


class KeyValueCache:
    """The attention plan for one new token in each row. The layers are told apart by the order of their calls."""

    def __init__(
        self, layers: Sequence[RecordedLayer], paths: Sequence[Indices], sharing: Sharing, device: torch.device
    ) -> None:
        """`paths` has the index in `layers` of each token of each prompt."""
        self._device, self._lengths, self._shared = device, sharing.lengths, sharing.borders[-1]
        self._levels = [
            _Level(groups, start, paths, len(layers[0].keys), device)
            for groups, start in zip(sharing.levels if layers else (), sharing.borders, strict=False)
        ]
        # For so few queries, SDPA's kernel for a CPU takes twice as long as the plain products.
        self._writes_scores = bool(self._levels) or device.type == "cpu"
        # The rows are padded on the left, so that all end in one column.
        table = to_device(pad_prompts(paths, is_left=True)[0], device)
        self._layers = [self._stored(each, table) for each in layers]
        self.spare_columns = 0

    def make_room(self, columns: int) -> None:
        """Moves to buffers with room for so many steps, without the columns that no row will read again."""
        for layer in self._layers:
            end = layer.own[0].shape[2] - self.spare_columns
            kept = slice(end - self._own_lengths(layer.window).max(), end)
            layer.own = [F.pad(each[:, :, kept], (0, 0, 0, columns)) for each in layer.own]
        self.spare_columns = columns
        self._place_views()

    def keep_rows(self, order: Indices) -> None:
        """Only the rows whose place changes are copied."""
        self._lengths, self._shared = self._lengths[order], self._shared[order]
        changed = np.flatnonzero(order != np.arange(len(order)))
        gaps, moved = on(self._device, np.stack([changed, order[changed]]))
        for layer in self._layers:
            layer.own = [each.index_copy_(0, gaps, each.index_select(0, moved))[: len(order)] for each in layer.own]
        for level in self._levels:
            level.keep_rows(order)
        self._place_views()

    def count_step(self) -> None:
        """The host's part of a step."""
        self._lengths, self.spare_columns = self._lengths + 1, self.spare_columns - 1

    def begin_step(self) -> None:
        """The device's part of a step."""
        self._calls = 0
        for view in self._views.values():
            view.advance()

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        scale: float | None,
        cap: float | None,
        dropout: float,
    ) -> Tensor:
        assert not any((cap, dropout)), "this plan has neither"
        query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
        return self.attend(query, key, value, scale or query.shape[2] ** -0.5).view(1, *query.shape[:2], -1)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """From [rows, heads, head_dim] to [rows, heads * head_dim]. Keys and values may have fewer heads."""
        layer, self._calls = self._layers[self._calls], self._calls + 1
        view, (keys, values), (rows, heads, size) = self._views[layer.window], layer.own, key.shape
        keys.index_copy_(2, view.column, key.to(keys.dtype).unsqueeze(2))
        values.index_copy_(2, view.column, value.unsqueeze(2))
        # The heads that share their keys pose as the queries of one head, so the keys need not be repeated.
        if not self._writes_scores:
            queries = query.unflatten(1, (heads, -1))
            return F.scaled_dot_product_attention(queries, keys, values, view.mask, scale=scale).reshape(rows, -1)
        with torch.autocast(self._device.type, enabled=False):
            queries = query.float().reshape(rows * heads, -1, size)
            # This order of the product is the faster one.
            scores = [torch.bmm(keys.flatten(0, 1), queries.mT).mT]
            scores += [level.product(queries, shared) for level, shared, _ in layer.shared]
            joined = torch.cat(scores, -1) if layer.shared else scores[0].contiguous()
            masked = torch.add(view.mask, joined.view(rows, heads, -1, joined.shape[2]), alpha=scale)
            own, *others = masked.softmax(-1).to(values.dtype).view_as(joined).split_with_sizes(view.widths, -1)
            output = torch.bmm(own, values.flatten(0, 1))
            for (level, _, shared), shares in zip(layer.shared, others, strict=True):
                output += level.product(shares, shared)
        return output.view(rows, -1)

    def _stored(self, layer: RecordedLayer, table: Tensor) -> "_Layer":
        # A product of 16-bit keys would round the scores.
        keys, values = layer.keys.float() if self._writes_scores else layer.keys, layer.values
        shared = [
            (each, _gathered(keys, each.table).mT.flatten(0, 1), _gathered(values, each.table).flatten(0, 1))
            for each in self._levels_under(layer.window)
        ]
        own = table[:, table.shape[1] - self._own_lengths(layer.window).max() :]
        return _Layer(layer.window, shared, [_gathered(each, own) for each in (keys, values)])

    def _levels_under(self, window: int | None) -> list["_Level"]:
        # Under a window each row sees another part of its prefix, so it has a copy of that.
        return [] if window else self._levels

    def _own_lengths(self, window: int | None) -> Indices:
        return np.minimum(self._lengths, window) if window else self._lengths - self._shared

    def _place_views(self) -> None:
        self._views = {}
        for window, layer in {each.window: each for each in self._layers}.items():
            seen = [level.is_seen for level in self._levels_under(window)]
            self._views[window] = _View(layer.own[0], self.spare_columns, self._own_lengths(window), window, seen)


class _Layer:
    def __init__(self, window: int | None, shared: list[tuple["_Level", Tensor, Tensor]], own: list[Tensor]) -> None:
        self.window = window
        self.shared = shared
        """Each level with its keys, [groups * heads, head_dim, tokens], and its values, which are not transposed."""

        self.own = own
        """The keys and the values that follow them, each [rows, heads, columns, head_dim]."""


class _View:
    """What the rows see in the layers that have one window. A step moves it on by a column."""

    def __init__(
        self, keys: Tensor, spare: int, lengths: Indices, window: int | None, seen: list[NDArray[np.bool_]]
    ) -> None:
        """`lengths` are those of the rows' own columns, and `seen` has what they see of each level."""
        self._window, width = window, keys.shape[2]
        filled, columns = width - spare, np.arange(width)
        own = (filled - lengths[:, None] <= columns) & (columns < filled)
        is_seen = on(keys.device, np.concatenate([own, *seen], 1))[:, None, None]
        self.mask = keys.new_zeros(is_seen.shape).masked_fill_(~is_seen, -torch.inf)
        self.widths = [each.shape[1] for each in (own, *seen)]
        self.column, self._columns = on(keys.device, np.array([filled - 1])), on(keys.device, columns)

    def advance(self) -> None:
        self.mask.index_fill_(3, self.column.add_(1), 0)
        if self._window:
            self.mask.masked_fill_(self._columns <= self.column - self._window, -torch.inf)


class _Level:
    """Tokens that are stored once for each group. The rows of a group read theirs together, in one product."""

    def __init__(
        self, groups: Groups, starts: Indices, paths: Sequence[Indices], heads: int, device: torch.device
    ) -> None:
        self.table = to_device(
            pad([paths[row][starts[row] : groups.shared[row]] for row in groups.first_rows], 0), device
        )
        self.is_seen = np.arange(self.table.shape[1]) < (groups.shared - starts)[:, None]  # [rows, tokens]
        self._of_rows, self._heads = groups.of_rows, heads
        self.keep_rows(np.arange(len(paths)))

    def keep_rows(self, order: Indices) -> None:
        self._of_rows, self.is_seen = self._of_rows[order], self.is_seen[order]
        within = np.tril(self._of_rows[:, None] == self._of_rows, -1).sum(1)
        # Each head of each row has a place in [groups, heads, the largest group's rows]. Spare places read the first.
        largest, heads = within.max() + 1, np.arange(self._heads)
        places = ((self._of_rows[:, None] * self._heads + heads) * largest + within[:, None]).ravel()
        sources = np.zeros(len(self.table) * self._heads * largest, np.int64)
        sources[places] = np.arange(len(places))
        self._places, self._sources = on(self.table.device, places), on(self.table.device, sources)

    def product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiplies [rows * heads, queries, features] by each row's own of [groups * heads, features, outputs]."""
        count, features, outputs = matrices.shape
        by_group = torch.bmm(rows.index_select(0, self._sources).view(count, -1, features), matrices)
        return by_group.view(-1, rows.shape[1], outputs).index_select(0, self._places)


def _gathered(tokens: Tensor, table: Tensor) -> Tensor:
    """From [heads, tokens, head_dim] to [rows, heads, columns, head_dim], by a table of indices."""
    return tokens.index_select(1, table.flatten()).unflatten(1, table.shape).transpose(0, 1).contiguous()


def on(device: torch.device, values: NDArray[Any]) -> Tensor:
    return to_device(torch.from_numpy(values), device)
