"""Forest attention on any device.

The tokens are cut into consecutive blocks. Because they lie depth-first, whatever a block attends to outside
itself is an ancestor of its first token. Each block is one SDPA call over those ancestors and itself.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from llmfoundry.data.forest import Forest
from llmfoundry.data.labels import to_device

# Short segments share a call up to this many tokens. That computes some masked scores, and saves calls and gathers.
BLOCK_TOKENS = {"cpu": 128, "mps": 512, "cuda": 1024}
# Under a window every block needs a mask, which this keeps small.
LONGEST_MASKED_BLOCK = 1024


class BlockAttention:
    def __init__(self, forest: Forest, window: int | None, chunk: int | None = None) -> None:
        """A token sees the last `window` positions, or those of its own `chunk`, or else all its ancestors."""
        device, ends, depth = forest.input_ids.device, forest.subtree_end, forest.depth
        is_limited = bool(window or chunk)
        first_seen = depth - depth % chunk if chunk else depth - (window or 0) + 1
        segments = [piece for length in forest.segments for piece in _cut(length, is_limited, device)]
        blocks = _blocks(segments, BLOCK_TOKENS[device.type])
        self._masks: list[Tensor | None] = []
        all_keys, ancestors, start = [], torch.empty(0, dtype=torch.long), 0
        for block in blocks:
            queries = torch.arange(start, start + sum(block))
            # A block's ancestors are among those of the block before it, and that block itself.
            keys = ancestors = torch.cat([ancestors[ends[ancestors] > start], queries])
            if is_limited:
                keys = keys[depth[keys] >= first_seen[queries].min()]
            if needs_mask := is_limited or len(block) > 1:
                mask = (keys <= queries[:, None]) & (queries[:, None] < ends[keys])
                mask &= depth[keys] >= first_seen[queries, None] if is_limited else True
            self._masks.append(to_device(mask, device) if needs_mask else None)
            all_keys.append(keys)
            start += len(queries)
        self._query_counts, self._key_counts = [*map(sum, blocks)], [*map(len, all_keys)]
        self._key_index = to_device(torch.cat(all_keys), device) if sum(self._key_counts) > start else None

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
        if self._key_index is not None:
            key, value = key.index_select(2, self._key_index), value.index_select(2, self._key_index)
        if (groups := query.shape[1] // key.shape[1]) > 1 and (cap or query.device.type != "cpu"):
            # Off the CPU, grouped heads with a mask fall back to the kernel that stores every score.
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        # One split has one backward; a slice per block would each fill a gradient of the whole length.
        queries = query.split(self._query_counts, 2)
        keys, values = key.split(self._key_counts, 2), value.split(self._key_counts, 2)
        blocks = list(zip(queries, keys, values, self._masks, strict=True))
        if sinks is not None:
            blocks = [_with_sink(*block) for block in blocks]
        outputs = [_capped(*block, scale, cap, dropout) if cap else _fused(*block, scale, dropout) for block in blocks]
        output = torch.cat([output.transpose(1, 2) for output in outputs], dim=1)
        return output if output.shape[-1] == value_size else output[..., :value_size]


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


def _fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, drop: float) -> Tensor:
    """A block without a mask is one unbranched chain. Nothing that is made for it grows with queries times keys."""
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
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, cap: float, drop: float
) -> Tensor:
    """SDPA has no soft-cap, so the scores are written out."""
    if mask is None:
        mask = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(key.shape[2] - query.shape[2])
    scores = (query @ key.mT * ((scale or query.shape[-1] ** -0.5) / cap)).tanh() * cap
    shares = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype)
    return F.dropout(shares, drop) @ value


def _cut(length: int, is_masked: bool, device: torch.device) -> list[int]:
    count = -(-length // LONGEST_MASKED_BLOCK) if is_masked else 1
    if device.type == "cpu" and length <= LONGEST_MASKED_BLOCK:
        # At this size the CPU's kernel computes the masked half of the scores too. In pieces, most of that is not.
        count = min(4, -(-length // BLOCK_TOKENS["cpu"]))
    return [(length + piece) // count for piece in range(count)]


def _blocks(segments: list[int], most: int) -> list[list[int]]:
    blocks: list[list[int]] = []
    size = most
    for length in segments:
        if size + length > most:
            blocks.append([])
            size = 0
        blocks[-1].append(length)
        size += length
    return blocks
