"""What the objectives that learn from preferences share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from llmfoundry.data.steps import BatchSize, Example, TokenSequence
from llmfoundry.objectives.objective import Batch, Objective


class PreferenceObjective(Objective):
    """The base class of the objectives that learn from preferences. Their loss is a mean over rows."""

    def divisor(self, size: BatchSize) -> int:
        return size.examples


def with_extras(example: Example, extras: Sequence[Mapping[str, float]]) -> Example:
    """Return the example with one of `extras` on each of its sequences."""
    sequences = (replace(each, extras=own) for each, own in zip(example.sequences, extras, strict=True))
    return replace(example, sequences=tuple(sequences))


def extra(batch: Batch, name: str, log_probs: Tensor) -> Tensor:
    """Return one of a micro-batch's `extras`. An empty micro-batch, which only keeps ranks in step, has none."""
    return batch.extras[name] if len(log_probs) else log_probs.detach()


def label_count(sequence: TokenSequence) -> int:
    return int(sequence.labelled.sum())


def wins(margins: Tensor) -> Tensor:
    """Count the positive margins. A tie counts as half, so a model that equals its reference scores 50%."""
    return ((margins.detach().sign() + 1) / 2).sum()
