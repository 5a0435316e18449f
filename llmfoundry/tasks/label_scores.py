"""The two ways to score a causal model's labels for an objective: through the sliced head, or from full logits."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from llmfoundry.data.labels import Labels
from llmfoundry.data.padded import UNLABELLED, PaddedBatch
from llmfoundry.models.head import SlicedHead
from llmfoundry.objectives.objective import LabelLogits


@dataclass(frozen=True)
class SlicedScores:
    head: SlicedHead
    projection: torch.nn.Module
    """The model's own output layer."""

    hidden: Tensor  # [labels, width], the state that predicts each label
    labels: Labels
    add_up: Callable[[Tensor], Tensor]
    """Completes a sum over `labels`, where other ranks have the rest of the micro-batch's labels."""

    def cross_entropy(self) -> dict[str, Tensor]:
        loss, correct = self.head(self.projection, self.hidden, self.labels.targets, self.labels.weights)
        sums = {"loss": loss} if self.projection.training else {"loss": loss, "correct": correct}
        return {name: self.add_up(total) for name, total in sums.items()}

    def cross_entropy_by_sequence(self) -> dict[str, Tensor]:
        of_labels = self.head.losses_and_hits(self.projection, self.hidden, self.labels.targets)
        loss, correct = (self.add_up(self.labels.sum_by_sequence(each)) for each in of_labels)
        return {"loss": loss, "correct": correct}

    def log_probs(self) -> Tensor:
        of_labels = self.head.log_probs(self.projection, self.hidden, self.labels.targets)
        return self.add_up(self.labels.sum_by_sequence(of_labels))

    def logits(self) -> LabelLogits:
        labels_per_slice = self.head.slice_size(self.hidden.device, self.projection.training)
        to_logits = partial(self.head.logits, self.projection)
        labels = self.labels
        return LabelLogits(self.hidden, to_logits, labels.targets, labels.weights, labels_per_slice, self.add_up)


class FullScores:
    """Scores labels from the full logits. It is the reference for `SlicedScores`, and shares no code with it."""

    def __init__(self, logits: Tensor, batch: PaddedBatch, is_training: bool) -> None:
        """The logits are [sequences, width, vocabulary]."""
        self._sequence_count = batch.sequence_count
        self._logits, self._is_training = logits.flatten(0, 1), is_training
        self._targets = F.pad(batch.labels[:, 1:], (0, 1), value=UNLABELLED)

    def cross_entropy(self) -> dict[str, Tensor]:
        targets = self._targets.flatten()
        loss = F.cross_entropy(self._logits, targets, ignore_index=UNLABELLED, reduction="sum")
        if self._is_training:
            return {"loss": loss}
        return {"loss": loss, "correct": (self._logits.argmax(-1) == targets).sum()}

    def cross_entropy_by_sequence(self) -> dict[str, Tensor]:
        is_correct = self._logits.argmax(-1).view_as(self._targets) == self._targets
        return {"loss": -self.log_probs(), "correct": is_correct.sum(1)[: self._sequence_count]}

    def log_probs(self) -> Tensor:
        losses = F.cross_entropy(self._logits, self._targets.flatten(), ignore_index=UNLABELLED, reduction="none")
        return -losses.view_as(self._targets).sum(1)[: self._sequence_count]

    def logits(self) -> LabelLogits:
        targets = self._targets.flatten()
        # A micro-batch without labels gets one of weight zero, as on the fast path.
        places = (targets != UNLABELLED).nonzero()[:, 0] if self._sequence_count else targets.new_zeros(1)
        targets = targets[places]
        weights = (targets != UNLABELLED).float()
        return LabelLogits(self._logits[places], Tensor.float, targets.clamp(min=0), weights, sys.maxsize)
