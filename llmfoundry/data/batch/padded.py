"""The standard layout: one row for each sequence, padded on the right to the longest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from llmfoundry.data.batch.labels import Labels, all_to_device, stack_extras, to_device
from llmfoundry.data.batch.layout import Costs
from llmfoundry.data.batch.steps import Example, TokenSequence

UNLABELLED = -100
# Embeddings and a task's head still see the padding that the layers skip, so there must not be too much of it.
_MOST_POSITIONS_PER_TOKEN = 8


@dataclass(frozen=True)
class PaddedBatch:
    input_ids: torch.Tensor  # [sequences, width]
    attention_mask: torch.Tensor
    labels: torch.Tensor  # aligned with input_ids
    sequence_count: int  # 0 if the only row is a placeholder without labels
    extras: dict[str, torch.Tensor]  # each [sequences]
    listed_labels: Labels  # the same labels for a sliced head, which counts the tokens row after row

    @property
    def computed_tokens(self) -> int:
        return self.input_ids.numel()

    def to(self, device: torch.device) -> PaddedBatch:
        ids, mask, labels = (to_device(each, device) for each in (self.input_ids, self.attention_mask, self.labels))
        extras = all_to_device(self.extras, device)
        return PaddedBatch(ids, mask, labels, self.sequence_count, extras, self.listed_labels.to(device))


@dataclass(frozen=True)
class PaddedLayout:
    short_context: int | None = None
    keeps_examples_whole: bool = False

    def arrange(self, examples: Sequence[Example]) -> tuple[list[Example], Costs]:
        ordered = sorted(examples, key=_width)
        return ordered, _PaddedCosts(ordered)

    def collate(self, sequences: Sequence[TokenSequence]) -> PaddedBatch:
        rows = sequences or [TokenSequence(np.zeros(2, np.int32), np.zeros(2, bool))]
        # Padding is masked by its position, so its id does not matter and a real EOS keeps its label.
        labels = pad([np.where(each.labelled, each.ids, UNLABELLED) for each in rows], UNLABELLED)
        ids = [each.ids for each in rows]
        mask = pad([*map(np.ones_like, ids)], 0)
        places = list(np.arange(mask.numel()).reshape(mask.shape))
        listed = Labels.of(sequences, places) if sequences else Labels.none()
        return PaddedBatch(pad(ids, 0), mask, labels, len(sequences), stack_extras(sequences), listed)


@dataclass(frozen=True)
class UnpaddingLayout(PaddedLayout):
    """For the models whose layers can skip the padding of a padded batch."""

    unpads: bool = False

    def arrange(self, examples: Sequence[Example]) -> tuple[list[Example], Costs]:
        ordered, padded = super().arrange(examples)
        return ordered, _UnpaddedCosts(ordered, padded) if self.unpads else padded


def pad(rows: Sequence[NDArray[Any]], filler: int, width: int = 0) -> torch.Tensor:
    """Pads the rows on the right, to the longest row or to `width`, whichever is greater."""
    table = np.full((len(rows), max(width, *map(len, rows))), filler, np.int64)
    for padded, row in zip(table, rows, strict=True):
        padded[: len(row)] = row
    return torch.from_numpy(table)


def pad_prompts(prompts: Sequence[NDArray[Any]], is_left: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns padded ids and their mask. A decoder generates from the last column, so it needs left padding."""
    rows = [each[::-1] if is_left else each for each in prompts]
    ids, mask = pad(rows, 0), pad([*map(np.ones_like, rows)], 0)
    return (ids.flip(1), mask.flip(1)) if is_left else (ids, mask)


class _PaddedCosts:
    def __init__(self, ordered: Sequence[Example]) -> None:
        self._widths = [*map(_width, ordered)]
        self._rows = [0, *accumulate(len(example.sequences) for example in ordered)]

    def of_run(self, start: int, stop: int) -> int:
        return (self._rows[stop] - self._rows[start]) * self._widths[stop - 1]

    def of(self, items: Sequence[int]) -> int:
        return sum(self._rows[item + 1] - self._rows[item] for item in items) * self._widths[items[-1]]


class _UnpaddedCosts:
    def __init__(self, ordered: Sequence[Example], padded: Costs) -> None:
        self._tokens = [0, *accumulate(sum(len(each.ids) for each in example.sequences) for example in ordered)]
        self._padded = padded

    def of_run(self, start: int, stop: int) -> int:
        tokens = self._tokens[stop] - self._tokens[start]
        return max(tokens, self._padded.of_run(start, stop) // _MOST_POSITIONS_PER_TOKEN)

    def of(self, items: Sequence[int]) -> int:
        return sum(self._tokens[item + 1] - self._tokens[item] for item in items)


def _width(example: Example) -> int:
    return max(len(sequence.ids) for sequence in example.sequences)
