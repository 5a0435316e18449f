"""Restores 8-bit moments, whose blocks are counted from the start of the shard that held them.

A stored run of codes has a run of scales with the same `start`, and one value for each block.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from llmfoundry.checkpoints.tensor_store import TensorReader
from llmfoundry.engines.engine import TensorShard
from llmfoundry.optim.eight_bit import BLOCK, SCALES, VALUES_AT_A_TIME, dequantize, quantize


class _Blocks(NamedTuple):
    """Consecutive blocks of one stored run. `start` is the first one's offset in the flattened tensor."""

    start: int
    codes: Tensor
    scales: Tensor


def fill_shards(reader: TensorReader, shards: Iterable[TensorShard]) -> None:
    by_kind = {(shard.kind, shard.parameter): shard for shard in shards}
    for (kind, parameter), shard in by_kind.items():
        if scales := by_kind.get((kind + SCALES, parameter)):
            _fill_moment(reader, shard, scales)
        elif not kind.endswith(SCALES):
            reader.fill(shard)


def _fill_moment(reader: TensorReader, codes: TensorShard, scales: TensorShard) -> None:
    """Copies the blocks if the stored ones have the same bounds, and otherwise quantizes their values again."""
    for offset in range(0, len(codes.values), VALUES_AT_A_TIME):
        own, start = codes.values[offset : offset + VALUES_AT_A_TIME], codes.start + offset
        stored = list(_blocks_over(reader, codes, scales, start, start + len(own)))
        found = torch.cat([each.codes for each in stored]), torch.cat([each.scales for each in stored])
        if len(found[0]) != len(own) or any((each.start - start) % BLOCK for each in stored):
            values = torch.cat([dequantize(each.codes, each.scales, codes.kind) for each in stored])
            found = quantize(values[start - stored[0].start :][: len(own)], codes.kind)
        own.copy_(found[0])
        scales.values[offset // BLOCK :][: len(found[1])].copy_(found[1])


def _blocks_over(
    reader: TensorReader, codes: TensorShard, scales: TensorShard, start: int, stop: int
) -> Iterator[_Blocks]:
    """Yields the stored blocks that hold any value from `start` to `stop`, in their order."""
    for run in reader.runs_of(codes):
        if run.start < stop and start < run.stop:
            first, end = max(0, start - run.start) // BLOCK, -(-(min(stop, run.stop) - run.start) // BLOCK)
            values = run[first * BLOCK : end * BLOCK]
            blocks = _Blocks(values.start, torch.empty(len(values), dtype=torch.uint8), torch.empty(end - first))
            reader.fill(replace(codes, start=values.start, values=blocks.codes))
            reader.fill(replace(scales, start=run.start + first, values=blocks.scales))
            yield blocks
