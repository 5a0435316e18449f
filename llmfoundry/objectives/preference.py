"""What the objectives that learn from preferences share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from llmfoundry.data.batch.steps import BatchSize, Example, TokenSequence
from llmfoundry.data.chat.encoding import RowEncoder
from llmfoundry.data.digests import content_hash
from llmfoundry.data.encoder import EncodedRow, Shortfall
from llmfoundry.data.rows.preferences import Pair, Rated, Reply, context_of
from llmfoundry.objectives.objective import Batch, Objective
from llmfoundry.utils.exceptions import InvalidConversationError


class PreferenceObjective(Objective):
    """The base class of the objectives that learn from preferences. Their loss is a mean over rows."""

    def divisor(self, size: BatchSize) -> float:
        return size.examples


def with_extras(example: Example, extras: Sequence[Mapping[str, float | list[float]]]) -> Example:
    """Return the example with one of `extras` on each of its sequences."""
    sequences = (replace(each, extras=own) for each, own in zip(example.sequences, extras, strict=True))
    return replace(example, sequences=tuple(sequences))


def extra(batch: Batch, name: str, log_probs: Tensor) -> Tensor:
    """Return one of a micro-batch's `extras`. An empty micro-batch, which only keeps ranks in step, has none."""
    return batch.extras[name] if len(log_probs) else log_probs.detach()


def label_count(sequence: TokenSequence) -> int:
    return int(sequence.labelled.sum())


def wins(margins: Tensor) -> Tensor:
    """Return 1 for each positive margin. A tie counts as half, so a model that equals its reference scores 50%."""
    return (margins.detach().sign() + 1) / 2


def weighted_sums(weights: Tensor, **values: Tensor) -> dict[str, Tensor]:
    return {name: (each * weights).sum() for name, each in values.items()}


def encode_whole(
    encoder: RowEncoder, example: Pair | Rated, replies: Sequence[Reply], left_out_keys: list[str]
) -> EncodedRow:
    """Encodes one sequence for each reply, labelled exactly as a supervised one would be.

    If any reply would be cut, the row is dropped rather than scored in part.
    """
    parts = [encoder.encode(reply, list(left_out_keys), replies) for reply in replies]
    for part in parts:
        if Shortfall.CUT in part.shortfalls:
            return EncodedRow([], shortfalls=[Shortfall.TOO_LONG], cut_ids=part.cut_ids, images=part.images)
        if not part.sequences:
            return part
        if len(part.sequences) > 1:
            raise InvalidConversationError(
                "The chat template rewrites the earlier turns of this answer, so the answer cannot be scored as one "
                "sequence. End each answer with its first reply."
            )
    return replace(
        parts[0],
        sequences=[part.sequences[0] for part in parts],
        content_hash=content_hash(example),
        context_hash=content_hash(context_of(replies[0])),
        shortfalls={each for part in parts for each in part.shortfalls},
        images=[each for part in parts for each in part.images],
    )
