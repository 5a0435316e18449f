"""Forest attention on any device.

The tokens are cut into consecutive blocks. Because they lie depth-first, whatever a block attends to outside
itself is an ancestor of its first token. Each block is one SDPA call over those ancestors and itself. Where an image's
tokens see each other in both directions, a block that ends inside an image also gets the rest of it.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from llmfoundry.data.batch.forest import Forest
from llmfoundry.data.batch.labels import to_device
from llmfoundry.models.activations import recomputed
from llmfoundry.models.attention.products import attend_by_products, suits_products

# Short segments share a call up to this many tokens. That computes some masked scores, and saves calls and gathers.
BLOCK_TOKENS = {"cpu": 128, "mps": 512, "cuda": 1024}
# Under a window every block needs a mask, which this keeps small.
LONGEST_MASKED_BLOCK = 1024
# Past these, what the blocks keep would grow with the square of the length, so they are computed again in backward.
MOST_GATHERED_KEYS = 32768
MOST_KEPT_MASK_COLUMNS = 2048
MOST_KEPT_SCORES = 512  # for each token and head
FEWEST_QUERIES = 128
_SCORES_PER_BLOCK = 2**20


class BlockAttention:
    def __init__(
        self, forest: Forest, window: int | None, chunk: int | None = None, last_seen: Tensor | None = None
    ) -> None:
        """A token sees the last `window` positions, or those of its own `chunk`, or else all its ancestors.

        It also sees the tokens that follow it up to its index in `last_seen`, which must not branch.
        """
        self._forest, self._reach = forest, _Reach(forest, window, chunk, last_seen)
        is_masked = bool(window or chunk) or last_seen is not None
        segments = [each for length in forest.segments for each in _cut(length, is_masked, self._reach.device)]
        self._blocks = _blocks(segments, BLOCK_TOKENS[self._reach.device.type])
        queries, keys = np.array([(len(each.queries), self._reach.most_keys(each)) for each in self._blocks]).T
        keys_per_query = queries @ keys / queries.sum()
        has_large_masks = is_masked and keys_per_query > MOST_KEPT_MASK_COLUMNS
        self._has_many_keys = has_large_masks or keys.sum() > max(MOST_GATHERED_KEYS, 3 * queries.sum())
        self._has_many_scores = keys_per_query > MOST_KEPT_SCORES

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        cap: float | None,
        dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        assert sinks is None or not cap, "a sink's score must not be capped"
        value_size, scale = value.shape[-1], scale or query.shape[-1] ** -0.5
        if sinks is not None:
            query, key = _with_sink_features(query, key, sinks / scale)
        if value_size < query.shape[-1]:
            # With values of another size, SDPA may fall back to the kernel that stores every score.
            value = F.pad(value, (0, query.shape[-1] - value_size))
        kernel = _Kernel(scale, cap, dropout, sinks is not None)
        if self._has_many_scores and kernel.writes_scores(query.device):
            outputs = self._in_turn(self._thin_blocks, kernel, query, key, value)
        elif self._has_many_keys:
            outputs = self._in_turn(self._blocks, kernel, query, key, value)
        else:
            outputs = self._at_once(kernel, query, key, value)
        output = torch.cat([each.transpose(1, 2) for each in outputs], 1) if outputs[1:] else outputs[0].transpose(1, 2)
        return output if output.shape[-1] == value_size else output[..., :value_size]

    def _at_once(self, kernel: _Kernel, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Gathers the keys of all blocks together, and keeps them for backward."""
        key_index, key_counts, masks = self._keys_and_masks
        if key_index is not None:
            key, value = key.index_select(2, key_index), value.index_select(2, key_index)
        keys, values = (kernel.for_heads_of(query, each).split(key_counts, 2) for each in (key, value))
        return [*map(kernel, _split(query, self._blocks), keys, values, masks)]

    def _in_turn(
        self, blocks: list[_Block], kernel: _Kernel, query: Tensor, key: Tensor, value: Tensor
    ) -> list[Tensor]:
        """Makes each block's keys, mask and scores when they are needed, and again in backward."""
        reach = self._reach

        def attend(own: Tensor, key: Tensor, value: Tensor, block: _Block) -> Tensor:
            index = to_device(reach.keys_of(block), reach.device)
            seen = (kernel.for_heads_of(own, each.index_select(2, index).to(own.dtype)) for each in (key, value))
            return kernel(own, next(seen), next(seen), reach.mask_of(block, index))

        # A key adds up the gradients of many blocks, which 16 bits would round away.
        key, value = key.float(), value.float()
        return [
            recomputed(attend, own, key, value, block) for own, block in zip(_split(query, blocks), blocks, strict=True)
        ]

    @cached_property
    def _keys_and_masks(self) -> tuple[Tensor | None, list[int], list[Tensor | None]]:
        keys = [*map(self._reach.keys_of, self._blocks)]
        counts, index = [*map(len, keys)], to_device(torch.cat(keys), self._reach.device)
        masks = [*map(self._reach.mask_of, self._blocks, index.split(counts))]
        return index if len(index) > self._forest.computed_tokens else None, counts, masks

    @cached_property
    def _thin_blocks(self) -> list[_Block]:
        most = max(FEWEST_QUERIES, _SCORES_PER_BLOCK // (int(self._forest.depth.max()) + 1))
        return _blocks([each for length in self._forest.segments for each in _evenly(length, -(-length // most))], most)


class _Block(NamedTuple):
    queries: range
    is_chain: bool
    """It is a part of one segment, so each of its tokens is the parent of the next."""


class _Reach:
    """Which keys the queries of a block see."""

    def __init__(self, forest: Forest, window: int | None, chunk: int | None, last_seen: Tensor | None) -> None:
        self.device, self._limit = forest.input_ids.device, window or chunk
        self._ends, self._depth = forest.subtree_end, forest.depth
        earlier_seen = self._depth % chunk if chunk else (window or len(self._depth)) - 1
        self._first_seen = self._depth - earlier_seen
        self._looks_ahead = last_seen is not None
        self._last_seen = torch.arange(len(self._depth)) if last_seen is None else last_seen

    def most_keys(self, block: _Block) -> int:
        ancestors = int(self._depth[block.queries.start])
        return min(ancestors, self._limit or ancestors) + self._end_of_keys(block) - block.queries.start

    def keys_of(self, block: _Block) -> Tensor:
        start, stop, end = block.queries.start, block.queries.stop, self._end_of_keys(block)
        is_seen = (self._ends[:end] > start) & (self._depth[:end] >= self._first_seen[start:stop].min())
        return is_seen.nonzero().flatten()

    def mask_of(self, block: _Block, keys: Tensor) -> Tensor | None:
        """Returns None where the causal mask will do. `keys` and the result are on the device."""
        start, stop = block.queries.start, block.queries.stop
        looks_ahead = self._looks_ahead and not self._last_seen[start:stop].equal(torch.arange(start, stop))
        if block.is_chain and not (self._limit or looks_ahead):
            return None
        ends, depth, first_seen, last_seen = self._on_device
        queries = torch.arange(start, stop, device=self.device)[:, None]
        mask = (keys <= last_seen[start:stop, None]) & (queries < ends.index_select(0, keys))
        return mask & (depth.index_select(0, keys) >= first_seen[start:stop, None]) if self._limit else mask

    def _end_of_keys(self, block: _Block) -> int:
        return int(self._last_seen[block.queries[-1]]) + 1 if self._looks_ahead else block.queries.stop

    @cached_property
    def _on_device(self) -> Tensor:
        return to_device(torch.stack([self._ends, self._depth, self._first_seen, self._last_seen]), self.device)


@dataclass(frozen=True)
class _Kernel:
    """Attention within one block."""

    scale: float
    cap: float | None
    dropout: float
    has_sink: bool

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        block = _with_sink(query, key, value, mask) if self.has_sink else (query, key, value, mask)
        return (
            _capped(*block, self.scale, self.cap, self.dropout)
            if self.cap
            else _fused(*block, self.scale, self.dropout)
        )

    def writes_scores(self, device: torch.device) -> bool:
        """SDPA has no fused kernel for dropout on a CPU, and none with a backward on Apple's GPU."""
        return bool(self.cap) or device.type == "mps" or (device.type == "cpu" and self.dropout > 0)

    def for_heads_of(self, query: Tensor, keys: Tensor) -> Tensor:
        """Off the CPU, grouped heads with a mask fall back to the kernel that stores every score."""
        groups = query.shape[1] // keys.shape[1]
        return keys.repeat_interleave(groups, 1) if groups > 1 and (self.cap or query.device.type != "cpu") else keys


def _split(query: Tensor, blocks: list[_Block]) -> tuple[Tensor, ...]:
    # One split has one backward; a slice per block would each fill a gradient of the whole length.
    return query.split([len(each.queries) for each in blocks], 2)


def _with_sink_features(query: Tensor, key: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """A sink is a score that each head adds to its softmax. It becomes the queries' last feature, which keys lack."""
    # Eight features, because SDPA's kernels need a multiple of that.
    features = F.pad(sinks[:, None, None], (7, 0)).expand(1, -1, query.shape[2], -1)
    return torch.cat([query, features.to(query.dtype)], dim=-1), F.pad(key, (0, 8))


def _with_sink(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Put a key in front that every query sees. It has only the last feature, and its value is zero."""
    sink = F.pad(key.new_ones(*key.shape[:2], 1, 1), (key.shape[-1] - 1, 0))
    mask = None if mask is None else F.pad(mask, (1, 0), value=True)
    return query, torch.cat([sink, key], dim=2), F.pad(value, (0, 0, 1, 0)), mask


def _fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, drop: float) -> Tensor:
    """A block without a mask is one unbranched chain. Nothing that is made for it grows with queries times keys."""
    if not drop and suits_products(query, key):
        return attend_by_products(query, key, value, mask, scale)
    queries, keys, is_grouped = query.shape[2], key.shape[2], query.shape[1] != key.shape[1]
    attend = partial(F.scaled_dot_product_attention, dropout_p=drop, scale=scale, enable_gqa=is_grouped)
    if mask is not None or queries == keys:
        return attend(query, key, value, mask, is_causal=mask is None)
    if query.is_cuda:
        # Given its sizes at once, this marker would allocate that many values on the host.
        marker = causal_lower_right(0, 0)
        marker.seq_len_q, marker.seq_len_kv = queries, keys
        return attend(query, key, value, marker)
    # With the queries reversed, each row of the mask is the one before it, moved by a key. So they can overlap.
    row = F.pad(query.new_zeros(keys), (0, queries - 1), value=-torch.inf)
    return attend(query.flip(2), key, value, row.as_strided((queries, keys), (1, 1))).flip(2)


def _capped(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, cap: float, drop: float
) -> Tensor:
    """SDPA has no soft-cap, so the scores are written out."""
    if mask is None:
        mask = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(key.shape[2] - query.shape[2])
    scores = (query @ key.mT * (scale / cap)).tanh() * cap
    shares = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype)
    return F.dropout(shares, drop) @ value


def _cut(length: int, is_masked: bool, device: torch.device) -> list[int]:
    count = -(-length // LONGEST_MASKED_BLOCK) if is_masked else 1
    if device.type == "cpu" and length <= LONGEST_MASKED_BLOCK:
        # At this size the CPU's kernel computes the masked half of the scores too. In pieces, most of that is not.
        count = min(4, -(-length // BLOCK_TOKENS["cpu"]))
    return _evenly(length, count)


def _evenly(length: int, count: int) -> list[int]:
    return [(length + piece) // count for piece in range(count)]


def _blocks(segments: list[int], most: int) -> list[_Block]:
    blocks: list[_Block] = []
    for start, stop in pairwise([0, *accumulate(segments)]):
        if blocks and stop - blocks[-1].queries.start <= most:
            blocks[-1] = _Block(range(blocks[-1].queries.start, stop), is_chain=False)
        else:
            blocks.append(_Block(range(start, stop), is_chain=True))
    return blocks
