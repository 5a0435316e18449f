"""The two ways in which a model's labels are scored for an objective: through the sliced head, or from full logits."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from llmfoundry.data.batch.labels import Labels, to_device
from llmfoundry.data.batch.padded import UNLABELLED, PaddedBatch
from llmfoundry.models.fused.head import SlicedHead, TokenLoss
from llmfoundry.objectives.objective import LabelLogits

NEARLY_CERTAIN = -1e-7


@dataclass(frozen=True)
class SlicedScores:
    """Scores labels through the sliced head."""

    head: SlicedHead
    projection: torch.nn.Module
    """The model's own output layer."""

    hidden: Tensor  # [labels, width], the state that predicts each label
    labels: Labels
    add_up: Callable[[Tensor], Tensor]
    """Completes a sum over `labels`, where other ranks have the rest of the micro-batch's labels."""

    @property
    def is_training(self) -> bool:
        return self.projection.training

    def cross_entropy(self) -> dict[str, Tensor]:
        if self.is_training and (self.labels.sequence_weights != 1).any():
            # That path applies the weights in fp32, where any of them is in range.
            return {"loss": self.token_losses(torch.neg)["loss"]}
        loss, correct = self.head(self.projection, self.hidden, self.labels.targets, self.labels.weights)
        sums = {"loss": loss} if self.is_training else {"loss": loss, "correct": correct}
        return {name: self.add_up(total) for name, total in sums.items()}

    def cross_entropy_by_sequence(self) -> dict[str, Tensor]:
        of_labels = self.head.losses_and_hits(self.projection, self.hidden, self.labels.targets)
        loss, correct = (self.add_up(self.labels.sum_by_sequence(each)) for each in of_labels)
        return {"loss": loss, "correct": correct}

    def log_probs(self) -> Tensor:
        of_labels = self.head.log_probs(self.projection, self.hidden, self.labels.targets)
        return self.add_up(self.labels.sum_by_sequence(of_labels))

    def token_log_probs(self, temperature: float = 1.0) -> Tensor:
        head, projection, hidden, targets = self.head, self.projection, self.hidden, self.labels.targets
        if temperature != 1 and any(name.endswith("bias") for name, _ in projection.named_parameters()):
            size = head.slice_size(hidden.device, self.is_training)

            def of_slice(states: Tensor, wanted: Tensor) -> Tensor:
                return -F.cross_entropy(head.logits(projection, states) / temperature, wanted, reduction="none")

            slices = zip(hidden.split(size), targets.split(size), strict=True)
            of_labels = torch.cat([checkpoint(of_slice, *each, use_reentrant=False) for each in slices])
        else:
            # Without a bias, dividing the head's input and its soft-cap divides the logits.
            tempered = replace(head, cap=head.cap and head.cap / temperature)
            of_labels = tempered.log_probs(projection, hidden / temperature, targets)
        return self.add_up(self.labels.by_token(of_labels))

    def token_losses(self, token_loss: TokenLoss) -> dict[str, Tensor]:
        labels, of_slices = self.labels, []

        def noting(log_probs: Tensor) -> Tensor:
            of_slices.append(log_probs.detach())
            return token_loss(_uncertain(log_probs))

        loss = self.head.token_losses(self.projection, self.hidden, labels.targets, labels.weights, noting)
        cross_entropy = -(torch.cat(of_slices) * labels.weights).sum()
        return {"loss": self.add_up(loss), "cross_entropy": self.add_up(cross_entropy)}

    def lengths(self) -> Tensor:
        return self.add_up(to_device(torch.from_numpy(self.labels.counts).float(), self.hidden.device))

    def weights(self) -> Tensor:
        return to_device(torch.from_numpy(self.labels.sequence_weights), self.hidden.device)

    def logits(self) -> LabelLogits:
        labels_per_slice = self.head.slice_size(self.hidden.device, self.is_training)
        to_logits = partial(self.head.logits, self.projection)
        labels = self.labels
        return LabelLogits(
            self.hidden, to_logits, labels.targets, labels.weights, labels_per_slice, self.add_up, labels.by_token
        )


class FullScores:
    """Scores labels from the full logits. It is the reference for `SlicedScores`, and shares no code with it."""

    def __init__(self, logits: Tensor, batch: PaddedBatch, is_training: bool) -> None:
        """The logits are [sequences, width, vocabulary]."""
        self._sequence_count = batch.sequence_count
        self._logits, self.is_training = logits.flatten(0, 1), is_training
        self._targets = F.pad(batch.labels[:, 1:], (0, 1), value=UNLABELLED)
        weights = batch.listed_labels.sequence_weights
        # The placeholder row of an empty micro-batch has a weight of zero.
        self._weights = to_device(torch.from_numpy(weights) if len(weights) else torch.zeros(1), logits.device)

    def cross_entropy(self) -> dict[str, Tensor]:
        loss = -(self.log_probs() * self.weights()).sum()
        return {"loss": loss} if self.is_training else {"loss": loss, "correct": self._hits().sum()}

    def cross_entropy_by_sequence(self) -> dict[str, Tensor]:
        return {"loss": -self.log_probs(), "correct": self._hits()}

    def log_probs(self) -> Tensor:
        return -self._losses().view_as(self._targets).sum(1)[: self._sequence_count]

    def token_log_probs(self, temperature: float = 1.0) -> Tensor:
        targets = self._targets.flatten()
        places = (targets != UNLABELLED).nonzero()[:, 0]
        return -F.cross_entropy(self._logits[places].float() / temperature, targets[places], reduction="none")

    def token_losses(self, token_loss: TokenLoss) -> dict[str, Tensor]:
        places, weights = self._labels()
        log_probs = -self._losses()[places]
        loss = (token_loss(_uncertain(log_probs)) * weights).sum()
        return {"loss": loss, "cross_entropy": -(log_probs.detach() * weights).sum()}

    def lengths(self) -> Tensor:
        return (self._targets != UNLABELLED).sum(1)[: self._sequence_count].float()

    def weights(self) -> Tensor:
        return self._weights[: self._sequence_count]

    def logits(self) -> LabelLogits:
        places, weights = self._labels()
        targets = self._targets.flatten()[places].clamp(min=0)
        return LabelLogits(self._logits[places], Tensor.float, targets, weights, sys.maxsize)

    def _losses(self) -> Tensor:
        return F.cross_entropy(self._logits, self._targets.flatten(), ignore_index=UNLABELLED, reduction="none")

    def _hits(self) -> Tensor:
        return (self._logits.argmax(-1).view_as(self._targets) == self._targets).sum(1)[: self._sequence_count]

    def _labels(self) -> tuple[Tensor, Tensor]:
        """Returns each label's place and weight. An empty micro-batch gets one of weight zero, as on the fast path."""
        targets = self._targets.flatten()
        places = (targets != UNLABELLED).nonzero()[:, 0] if self._sequence_count else targets.new_zeros(1)
        return places, self._weights[places // self._targets.shape[1]]


def _uncertain(log_probs: Tensor) -> Tensor:
    """Keeps the gradient. At a probability that has been rounded to 1, a loss such as (1 - p)^0.5 would have none."""
    return log_probs - (log_probs.detach() - NEARLY_CERTAIN).relu()
