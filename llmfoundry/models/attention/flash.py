"""Forest attention in torch's own FlashAttention kernel, for 16-bit types on CUDA. Nothing has to be compiled.

Each segment is one of the kernel's variable-length sequences. Its keys are its ancestors followed by itself, and the
kernel aligns the causal mask and the window to the last key, so no mask exists. The ancestors' keys are gathered for a
few segments at a time, and again in backward, which keeps memory linear in the tokens.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llmfoundry.data.batch.forest import Forest
from llmfoundry.data.batch.labels import to_device

# One call of the kernel gathers up to this many keys, or as many as the forest has tokens.
KEYS_PER_CALL = 32768
# A CUDA graph has a single call, which gathers up to this many keys more than the forest has tokens.
REPEATED_KEYS_IN_A_GRAPH = 131072
_FEWEST_SEGMENTS = 16

Indices = NDArray[np.int64]


class FlashAttention:
    """The attention plan. It is three tensors, so that a compiled layer takes any forest without a graph break."""

    def __init__(self, calls: list[list[int]], starts: Indices, key_index: Indices, device: torch.device) -> None:
        self._calls = torch.tensor(calls).flatten()
        self._starts = to_device(torch.from_numpy(starts).int(), device)
        self._key_index = to_device(torch.from_numpy(key_index), device)

    @classmethod
    def of(cls, forest: Forest) -> Self:
        counts, key_index = _segments(forest)
        calls, starts = [], []
        for first, last in _calls(counts[1], max(KEYS_PER_CALL, forest.computed_tokens)):
            own = counts[:, first:last]
            # Told that no segment has more than one query, the kernel takes a path that is meant for decoding.
            calls.append([last - first + 1, *own.sum(1), *own.max(1).clip(2)])
            starts.append(_starts(own))
        return cls(calls, np.concatenate(starts, 1), key_index, forest.input_ids.device)

    @classmethod
    def in_few_shapes(cls, forest: Forest, least_length: int) -> Self | None:
        """For a CUDA graph: one call, whose sizes are rounded up. It is None if that would gather too many keys.

        The spare keys are in segments without queries, for which the kernel writes gradients of zero.
        """
        (counts, key_index), tokens = _segments(forest), forest.computed_tokens
        repeated, longest = len(key_index) - tokens, _power_of_two(max(counts.max(), least_length))
        if repeated > REPEATED_KEYS_IN_A_GRAPH:
            return None
        spare = -repeated % max(longest, _power_of_two(repeated) // 4)
        segments = _power_of_two(max(_FEWEST_SEGMENTS, counts.shape[1] - (-spare // longest)))
        spare_counts = (spare - longest * np.arange(segments - counts.shape[1])).clip(0, longest)
        starts = _starts(np.concatenate([counts, [np.zeros_like(spare_counts), spare_counts]], 1))
        key_index = np.append(key_index, np.arange(spare) % tokens)
        return cls(
            [[segments + 1, tokens, len(key_index), longest, longest]], starts, key_index, forest.input_ids.device
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """All that the host reads of the plan. The offsets of the segments are only on the device."""
        return tuple(self._calls.tolist())

    @property
    def buffers(self) -> list[Tensor]:
        return [self._starts, self._key_index]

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
        assert not any((cap, dropout)), "this kernel has neither"
        by_token = (each[0].transpose(0, 1) for each in (query, key, value))
        return _attend(*by_token, self._calls, self._starts, self._key_index, window, scale)[0][None]


def has_flash_kernel(heads: int, key_heads: int, size: int, dtype: torch.dtype, device: torch.device) -> bool:
    shapes = ((1, each, 8, size) for each in (heads, key_heads, key_heads))
    query, key, value = (torch.empty(each, dtype=dtype, device=device, requires_grad=True) for each in shapes)
    parameters = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, True, heads != key_heads)
    return size % 8 == 0 and torch.backends.cuda.can_use_flash_attention(parameters)


def _segments(forest: Forest) -> tuple[Indices, Indices]:
    """Returns the counts, as [queries or keys, segment], and the indices of one segment's keys after the other's."""
    ends, lengths = forest.subtree_end.numpy(), np.array(forest.segments)
    keys, path = [], np.empty(0, np.int64)
    for start, stop in pairwise([0, *lengths.cumsum()]):
        keys.append(path := np.concatenate([path[ends[path] > start], np.arange(start, stop)]))
    return np.stack([lengths, [*map(len, keys)]]), np.concatenate(keys)


def _starts(counts: Indices) -> Indices:
    return np.pad(counts.cumsum(1), ((0, 0), (1, 0)))


def _power_of_two(least: int) -> int:
    return 1 << int(least - 1).bit_length()


def _calls(key_counts: Indices, most: int) -> Iterator[tuple[int, int]]:
    """Yields the ranges of segments for each kernel call, such that none has more than `most` keys."""
    first, total = 0, 0
    for segment, count in enumerate(key_counts):
        if total + count > most:
            yield first, segment
            first, total = segment, 0
        total += count
    yield first, len(key_counts)


class _Call(NamedTuple):
    queries: slice
    key_index: Tensor | None
    """The indices of the keys to gather, or None if no segment of the forest has an ancestor outside itself."""

    sequences: tuple[Tensor, Tensor, int, int]
    """The kernel's `cu_seqlens` for the queries and the keys, and then its `max_seqlen` for each."""

    def gather(self, values: Tensor) -> Tensor:
        return values if self.key_index is None else values.index_select(0, self.key_index)


def _each_call(calls: Tensor, starts: Tensor, key_index: Tensor, tokens: int) -> Iterator[_Call]:
    bound = query = key = 0
    for bounds, queries, keys, most_queries, most_keys in calls.view(-1, 5).tolist():
        sequences = starts[0, bound : bound + bounds], starts[1, bound : bound + bounds], most_queries, most_keys
        index = key_index[key : key + keys] if len(key_index) > tokens else None
        yield _Call(slice(query, query + queries), index, sequences)
        bound, query, key = bound + bounds, query + queries, key + keys


def _options(window: int | None, scale: float | None) -> dict[str, Any]:
    return {"scale": scale} | ({"window_size_left": window - 1, "window_size_right": 0} if window else {})


def _joined(parts: list[Tensor], dim: int = 0) -> Tensor:
    return torch.cat(parts, dim) if parts[1:] else parts[0].contiguous()


@torch.library.custom_op("llmfoundry::forest_attention", mutates_args=())
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    calls: Tensor,
    starts: Tensor,
    key_index: Tensor,
    window: int | None,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """Returns the output, [tokens, heads, head_dim] like the inputs, and the log-sum-exp, [heads, tokens]."""
    outputs, totals = [], []
    for call in _each_call(calls, starts, key_index, len(query)):
        inputs = query[call.queries], call.gather(key), call.gather(value)
        output, total, *_ = torch.ops.aten._flash_attention_forward(
            *inputs, *call.sequences, 0.0, True, False, **_options(window, scale)
        )
        outputs.append(output)
        totals.append(total)
    return _joined(outputs), _joined(totals, 1)


@torch.library.custom_op("llmfoundry::forest_attention_backward", mutates_args=())
def _attend_backward(
    gradient: Tensor,
    output: Tensor,
    totals: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    calls: Tensor,
    starts: Tensor,
    key_index: Tensor,
    window: int | None,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    query_grads, no_dropout = [], query.new_empty(2, dtype=torch.uint64)
    # A shared key adds up the gradients of many segments, which 16 bits would round away.
    sums = [torch.zeros(each.shape, device=each.device) for each in (key, value) if len(key_index) > len(query)]
    for call in _each_call(calls, starts, key_index, len(query)):
        own = call.queries
        inputs = gradient[own].contiguous(), query[own], call.gather(key), call.gather(value), output[own]
        query_grad, *gathered_grads = torch.ops.aten._flash_attention_backward(
            *inputs, totals[:, own].contiguous(), *call.sequences, 0.0, True, no_dropout, no_dropout,
            **_options(window, scale),
        )  # fmt: skip
        query_grads.append(query_grad)
        if call.key_index is not None:
            for total, part in zip(sums, gathered_grads, strict=True):
                total.index_add_(0, call.key_index, part.float())
    key_grad, value_grad = (each.to(key.dtype).contiguous() for each in sums or gathered_grads)
    return _joined(query_grads), key_grad, value_grad


@_attend.register_fake
def _(query: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty((query.shape[1], query.shape[0]), dtype=torch.float32)


@_attend_backward.register_fake
def _(gradient: Tensor, output: Tensor, totals: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(each.new_empty(each.shape) for each in inputs[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:-2])
    ctx.options = inputs[-2:]


def _backward(ctx: Any, gradient: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
    return *_attend_backward(gradient, *ctx.saved_tensors, *ctx.options), *[None] * 5


_attend.register_autograd(_backward, setup_context=_save)
