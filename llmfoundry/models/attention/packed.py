"""Attention for the rows of a padded batch, once their tokens are packed end to end.

Rows of like length form a group, which is padded to its own longest for attention alone.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from llmfoundry.data.batch.labels import to_device
from llmfoundry.models.translator import dropout

# One more group takes as long as this many scores of a query for a key.
_SCORES_PER_GROUP = {"cpu": 2**11, "mps": 2**16, "cuda": 2**19}

Lengths = NDArray[np.int64]


class PackedRows:
    """Some tokens of a padded batch, row after row. All that is known of them is on the host, so nothing waits."""

    def __init__(self, mask: NDArray[np.bool_], device: torch.device) -> None:
        self.mask, self.device, self.lengths = mask, device, mask.sum(1)
        self._places = _on(device, np.flatnonzero(mask))

    @cached_property
    def positions(self) -> Tensor:
        return self._places % self.mask.shape[1]

    def pack(self, values: Tensor) -> Tensor:
        """From [rows, width, size] to [1, tokens, size]. Values that are packed already stay as they are."""
        return values if len(values) == 1 else values.flatten(0, 1).index_select(0, self._places)[None]

    def pad(self, values: Tensor) -> Tensor:
        """The reverse of `pack`, with zeros for the other tokens."""
        # FSDP2 warns of a layer that returns a view.
        padded = values.new_zeros(*self.mask.shape, values.shape[-1])
        return padded.index_put_((self._places // self.mask.shape[1], self.positions), values[0])

    def indices_in(self, whole: "PackedRows") -> Tensor:
        return _on(self.device, np.flatnonzero(self.mask[whole.mask]))


class _Group(NamedTuple):
    rows: slice
    queries: int
    keys: int


class PackedAttention:
    """Each row's queries attend to that row's keys. It is planned once for a micro-batch, for all layers."""

    def __init__(self, queries: PackedRows, keys: PackedRows) -> None:
        self._device, self._key_lengths = queries.device, keys.lengths
        price = _SCORES_PER_GROUP[self._device.type]
        self._groups = [*_groups(queries.lengths, keys.lengths, slice(0, len(keys.lengths)), price)]
        self._queries = _Slots(queries, [(each.rows, each.queries) for each in self._groups])
        self._keys = _Slots(keys, [(each.rows, each.keys) for each in self._groups])
        self._masks: dict[tuple[object, ...], list[Tensor]] = {}

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        probability: float,
        is_causal: bool = False,
        scale: float | None = None,
        window: int | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """From [1, heads, tokens, head_dim] to [1, tokens, heads, head_dim]. `probability` is that of dropout.

        `bias` is added to the scores, and has a value for each head and each pair of positions.
        """
        if (repeats := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        if (kind := (is_causal, window, value.dtype)) not in self._masks:
            self._masks[kind] = [self._mask(each, *kind) for each in self._groups]
        # Under autocast a rotary embedding leaves queries and keys wider than the values.
        inputs = self._queries.split(query.to(value.dtype)), *map(self._keys.split, (key.to(value.dtype), value))
        outputs = []
        for group, mask, *tensors in zip(self._groups, self._masks[kind], *inputs, strict=True):
            added = mask if bias is None else mask + bias[..., : group.queries, : group.keys].to(mask.dtype)
            outputs.append(_attend(*tensors, added=added, probability=probability, scale=scale))
        return self._queries.join(outputs)

    def _mask(self, group: _Group, is_causal: bool, window: int | None, dtype: torch.dtype) -> Tensor:
        keys = torch.arange(group.keys, device=self._device)
        is_hidden = keys >= _on(self._device, self._key_lengths[group.rows])[:, None, None, None]
        if is_causal or window:
            distances = torch.arange(group.queries, device=self._device)[:, None] - keys
            is_hidden = is_hidden | (distances < 0) if is_causal else is_hidden
            is_hidden = is_hidden | (distances.abs() >= window) if window else is_hidden
        # It stays finite, because the window of a query that is only padding may hold no key.
        return is_hidden.to(dtype) * (torch.finfo(dtype).min / 2)


class _Slots:
    """The place of each packed token among the padded groups, which lie end to end."""

    def __init__(self, tokens: PackedRows, groups: list[tuple[slice, int]]) -> None:
        masks = [np.arange(width) < tokens.lengths[rows, None] for rows, width in groups]
        self._shapes, self._sizes = [each.shape for each in masks], [each.size for each in masks]
        self._places = _on(tokens.device, np.flatnonzero(np.concatenate(masks, axis=None)))

    def split(self, values: Tensor) -> list[Tensor]:
        """From [1, heads, tokens, head_dim] to each group's [rows, heads, width, head_dim]."""
        tokens = values.squeeze(0).transpose(0, 1)
        slots = tokens.new_zeros(sum(self._sizes), *tokens.shape[1:]).index_copy_(0, self._places, tokens)
        parts = slots.split(self._sizes)
        return [each.unflatten(0, shape).transpose(1, 2) for each, shape in zip(parts, self._shapes, strict=True)]

    def join(self, parts: list[Tensor]) -> Tensor:
        return torch.cat([each.transpose(1, 2).flatten(0, 1) for each in parts]).index_select(0, self._places)[None]


def _groups(queries: Lengths, keys: Lengths, rows: slice, price: int) -> Iterator[_Group]:
    """Splits neighbouring rows recursively, wherever that saves more than `price` scores."""

    def scores_of_first_rows(step: int) -> Lengths:
        longest_query, longest_key = (np.maximum.accumulate(each[rows][::step]) for each in (queries, keys))
        return np.arange(1, len(longest_key) + 1) * longest_query * longest_key

    first, last = scores_of_first_rows(1), scores_of_first_rows(-1)[::-1]
    savings = first[-1] - first[:-1] - last[1:]
    if savings.max(initial=0) <= price:
        yield _Group(rows, int(queries[rows].max()), int(keys[rows].max()))
        return
    cut = rows.start + 1 + int(savings.argmax())
    for part in (slice(rows.start, cut), slice(cut, rows.stop)):
        yield from _groups(queries, keys, part, price)


def _attend(*tensors: Tensor, added: Tensor, probability: float, scale: float | None) -> Tensor:
    query, key, value = tensors
    if not (probability and query.is_cpu):
        return F.scaled_dot_product_attention(query, key, value, added, probability, scale=scale)
    # With dropout, torch's attention on a CPU is this same formula in fp32, with slower random numbers.
    with torch.autocast("cpu", enabled=False):
        query, key, value = (each.to(torch.float32, memory_format=torch.contiguous_format) for each in tensors)
        scores = torch.add(added, query @ key.mT, alpha=scale or query.shape[-1] ** -0.5)
        return (dropout(scores.softmax(-1), probability) @ value).to(tensors[0].dtype)


def _on(device: torch.device, values: NDArray[np.int64]) -> Tensor:
    return to_device(torch.from_numpy(values), device)
