"""The labelled tokens of a micro-batch, and the extra numbers of its sequences, as tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llmfoundry.data.batch.steps import TokenSequence


@dataclass(frozen=True)
class Labels:
    """The labels of a micro-batch. A label that several sequences have in a shared prefix is stored and scored once."""

    sources: Tensor  # [labels], the index of the token that predicts each label
    targets: Tensor  # [labels]
    weights: Tensor  # [labels], the summed weights of the sequences that have that label

    members: NDArray[np.int64]
    """The labels of the first sequence, then those of the second, and so on, as indices into the tensors above."""

    counts: NDArray[np.int64]
    """How many labels each sequence has."""

    sequence_weights: NDArray[np.float32]

    host_sources: NDArray[np.int64]
    """`sources` again, where they can be read without waiting for the device."""

    is_member: NDArray[np.bool_] | None = None
    """Which of all the sequences' labelled tokens `members` has, if other ranks have the rest."""

    @classmethod
    def of(cls, sequences: Sequence[TokenSequence], token_indices: Sequence[NDArray[np.int64]]) -> Labels:
        """Collects the labels. `token_indices` gives the micro-batch index of each token of each sequence."""
        keys = []
        for sequence, indices in zip(sequences, token_indices, strict=True):
            positions = np.flatnonzero(sequence.labelled)
            keys.append(indices[positions - 1] << 32 | sequence.ids[positions])
        distinct, members = np.unique(np.concatenate(keys), return_inverse=True)
        sources, targets = torch.from_numpy(distinct >> 32), torch.from_numpy(distinct & 0xFFFFFFFF)
        counts, of_sequences = np.array([*map(len, keys)]), stack_weights(sequences).numpy()
        weights = torch.from_numpy(np.bincount(members, of_sequences.repeat(counts))).float()
        return cls(sources, targets, weights, members, counts, of_sequences, sources.numpy())

    @classmethod
    def none(cls) -> Labels:
        """Returns one placeholder label of weight zero, because engines need every parameter to get a gradient."""
        zero, nothing = torch.zeros(1, dtype=torch.long), np.empty(0, np.int64)
        return cls(zero, zero, torch.zeros(1), nothing, nothing, np.empty(0, np.float32), zero.numpy())

    def to(self, device: torch.device) -> Labels:
        sources, targets, weights = (to_device(each, device) for each in (self.sources, self.targets, self.weights))
        return replace(self, sources=sources, targets=targets, weights=weights)

    def of_every_nth_token(self, first: int, step: int) -> Labels:
        """Returns the labels that the tokens `first::step` predict, with sources that count those tokens alone."""
        is_own, device = self.host_sources % step == first, self.sources.device
        if not is_own.any():
            counts = np.zeros_like(self.counts)
            return replace(
                Labels.none().to(device),
                counts=counts,
                sequence_weights=self.sequence_weights,
                is_member=is_own[self.members],
            )
        own, is_kept = to_device(torch.from_numpy(np.flatnonzero(is_own)), device), is_own[self.members]
        sources, targets, weights = (each.index_select(0, own) for each in (self.sources, self.targets, self.weights))
        members = (np.cumsum(is_own) - 1)[self.members[is_kept]]
        counts = np.bincount(self._owners[is_kept], minlength=len(self.counts))
        host_sources = self.host_sources[is_own] // step
        return Labels(sources // step, targets, weights, members, counts, self.sequence_weights, host_sources, is_kept)

    def sum_by_sequence(self, values: Tensor) -> Tensor:
        """Add up a value for each label into a value for each sequence."""
        members, owners = to_device(torch.from_numpy(np.stack([self.members, self._owners])), values.device)
        return values.new_zeros(len(self.counts)).index_add(0, owners, values.index_select(0, members))

    def by_token(self, values: Tensor) -> Tensor:
        """Spreads a value for each label over the sequences' labelled tokens. Those of other ranks get 0."""
        own = values.index_select(0, to_device(torch.from_numpy(self.members), values.device))
        if self.is_member is None:
            return own
        places = to_device(torch.from_numpy(np.flatnonzero(self.is_member)), values.device)
        return values.new_zeros(len(self.is_member)).index_copy(0, places, own)

    @property
    def _owners(self) -> NDArray[np.int64]:
        """The sequence that each of `members` belongs to."""
        return np.repeat(np.arange(len(self.counts)), self.counts)


def stack_extras(sequences: Sequence[TokenSequence]) -> dict[str, Tensor]:
    """Returns one flat tensor for each name in the sequences' `extras`."""
    names = sequences[0].extras if sequences else ()
    return {
        name: torch.tensor(np.hstack([each.extras[name] for each in sequences]), dtype=torch.float32) for name in names
    }


def stack_weights(sequences: Sequence[TokenSequence]) -> Tensor:
    return torch.tensor([each.weight for each in sequences], dtype=torch.float32)


def all_to_device(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    return {name: to_device(tensor, device) for name, tensor in tensors.items()}


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device without waiting for the work that is already queued there."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
