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
    def __init__(self, forest: Forest, window: int | None) -> None:
        device, ends, depth = forest.input_ids.device, forest.subtree_end, forest.depth
        segments = [piece for length in forest.segments for piece in _cut(length, window, device)]
        blocks = _blocks(segments, BLOCK_TOKENS[device.type])
        self._masks: list[Tensor | None] = []
        all_keys, ancestors, start = [], torch.empty(0, dtype=torch.long), 0
        for block in blocks:
            queries = torch.arange(start, start + sum(block))
            # A block's ancestors are among those of the block before it, and that block itself.
            keys = ancestors = torch.cat([ancestors[ends[ancestors] > start], queries])
            if window:
                keys = keys[depth[keys] > depth[queries].min() - window]
            if needs_mask := window or len(block) > 1:
                mask = (keys <= queries[:, None]) & (queries[:, None] < ends[keys])
                mask &= depth[keys] > depth[queries, None] - window if window else True
            self._masks.append(to_device(mask, device) if needs_mask else None)
            all_keys.append(keys)
            start += len(queries)
        self._query_counts, self._key_counts = [*map(sum, blocks)], [*map(len, all_keys)]
        self._key_index = to_device(torch.cat(all_keys), device) if sum(self._key_counts) > start else None

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, cap: float | None, dropout: float
    ) -> Tensor:
        if self._key_index is not None:
            key, value = key.index_select(2, self._key_index), value.index_select(2, self._key_index)
        if (groups := query.shape[1] // key.shape[1]) > 1 and (cap or query.device.type != "cpu"):
            # Off the CPU, grouped heads with a mask fall back to the kernel that stores every score.
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        # One split has one backward; a slice per block would each fill a gradient of the whole length.
        blocks = query.split(self._query_counts, 2), key.split(self._key_counts, 2), value.split(self._key_counts, 2)
        outputs = [
            _capped(*block, scale, cap, dropout) if cap else _fused(*block, scale, dropout)
            for block in zip(*blocks, self._masks, strict=True)
        ]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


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


def _cut(length: int, window: int | None, device: torch.device) -> list[int]:
    count = -(-length // LONGEST_MASKED_BLOCK) if window else 1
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
