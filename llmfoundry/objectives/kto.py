"""Kahneman-Tversky optimization (Ethayarajh et al. 2024), which learns from single replies rated good or bad."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.config.schema.objective import KTOConfig
from llmfoundry.data.batch.steps import BatchSize, Example, Step, TokenSequence
from llmfoundry.data.chat.encoding import RowEncoder
from llmfoundry.data.encoder import EncodedRow, Encoder, Shortfall
from llmfoundry.data.rows.preferences import Rated, read_rated
from llmfoundry.objectives.objective import Batch, LabelScores, Policy
from llmfoundry.objectives.preference import PreferenceObjective, encode_whole, extra, weighted_sums, wins, with_extras


class KTO(PreferenceObjective):
    """A reply's log-ratio is judged against a baseline: the mean log-ratio of each prompt with another row's reply.

    The baseline is taken over the global batch, so that the curve depends on neither the ranks nor the micro-batches.
    An evaluation has no such batch, and its baseline is 0.
    """

    settings: KTOConfig
    pairs_rows_of_a_step = uses_reference = True

    def parse(self, row: object, dataset: FormatConfig) -> Rated:
        return read_rated(row, dataset)[0]

    def encoder(self, supervised: RowEncoder) -> Encoder:
        return RatedEncoder(supervised)

    def reference_examples(self, step: Step, is_training: bool) -> list[Example]:
        return [*step.examples, *self._mismatched(step)] if is_training else step.examples

    def prepare(self, step: Step, policy: Policy) -> list[Example]:
        count, baseline = len(step.examples), 0.0
        scored = self.reference_examples(step, policy.is_training)
        references = [log_prob for (log_prob,) in policy.reference_log_probs(scored)]
        if policy.is_training:
            mismatched = zip(scored[count:], policy.log_probs(scored[count:]), references[count:], strict=True)
            own_total = sum(example.weight * (ours - theirs) for example, (ours,), theirs in mismatched)
            baseline = max(0.0, policy.world.sum([own_total])[0] / BatchSize.weighted(step.global_batch).examples)
        return [
            with_extras(example, [{"reference": reference, "baseline": baseline, "is_good": _is_good(example)}])
            for example, reference in zip(step.examples, references[:count], strict=True)
        ]

    def loss(self, scores: LabelScores, batch: Batch) -> dict[str, Tensor]:
        settings, log_probs = self.settings, scores.log_probs()
        reference, baseline, is_good = (extra(batch, name, log_probs) for name in ("reference", "baseline", "is_good"))
        log_ratios = log_probs - reference
        # A gain is positive where the model has moved in the direction that the rating asks for.
        gains = settings.beta * (log_ratios - baseline) * (2 * is_good - 1)
        weights = torch.where(is_good > 0, settings.desirable_weight, settings.undesirable_weight)
        rewards = settings.beta * log_ratios.detach()
        return weighted_sums(
            scores.weights(),
            loss=weights * (-gains).sigmoid(),
            good_rows=is_good,
            bad_rows=1 - is_good,
            good_rewards=rewards * is_good,
            bad_rewards=rewards * (1 - is_good),
            wins=wins(gains),
        )

    def metrics(self, sums: Mapping[str, float], size: BatchSize) -> dict[str, float]:
        chosen = sums["good_rewards"] / (sums["good_rows"] or 1)
        rejected = sums["bad_rewards"] / (sums["bad_rows"] or 1)
        return {
            "loss": sums["loss"] / size.examples,
            "reward_chosen": chosen,
            "reward_rejected": rejected,
            "reward_margin": chosen - rejected,
            "reward_accuracy": sums["wins"] / size.examples,
        }

    def for_dry_run(self, sequences: Sequence[TokenSequence]) -> Sequence[TokenSequence]:
        return [replace(each, extras={"reference": 0.0, "baseline": 0.0, "is_good": 1.0}) for each in sequences]

    def sequence_names(self, sequences: Sequence[TokenSequence]) -> list[str]:
        return ["rated good" if each.targets[0] else "rated bad" for each in sequences]

    def wanted_reply(self, example: Rated) -> int | None:
        return 0 if example.is_good else None

    def warnings(self, examples: Iterable[Example]) -> Iterator[tuple[str, str]]:
        ratings = map(_is_good, examples)
        first = next(ratings)
        if all(each == first for each in ratings):
            rating = "good" if first else "bad"
            yield "one_rating", f"Every reply is rated {rating}, so there is no contrast to learn. Check the labels."

    def _mismatched(self, step: Step) -> list[Example]:
        """Return each of this rank's prompts with the reply of the row before it in the global batch."""
        own, rows = set(map(id, step.examples)), step.global_batch
        return [self._with_reply_of(row, rows[number - 1]) for number, row in enumerate(rows) if id(row) in own]

    def _with_reply_of(self, row: Example, neighbour: Example) -> Example:
        (prompt,), (reply,) = row.sequences, neighbour.sequences
        stop, start = prompt.labelled.argmax(), reply.labelled.argmax()
        ids = np.concatenate([prompt.ids[:stop], reply.ids[start:]])
        labelled = np.concatenate([prompt.labelled[:stop], reply.labelled[start:]])
        # A later turn of the reply may have an image. That has no label, so an end at a label does not cut it.
        end = np.flatnonzero(labelled[: self.max_seq_len])[-1] + 1 if ids.min() < 0 else self.max_seq_len
        sequence = TokenSequence(ids[:end], labelled[:end], weight=row.weight)
        return replace(row, sequences=(sequence,))


@dataclass(frozen=True)
class RatedEncoder:
    """Encodes a rated row as one sequence, whose only target is 1 for a good reply and 0 for a bad one."""

    supervised: RowEncoder

    def identity(self) -> list[Any]:
        return ["rated", *self.supervised.identity()]

    def parse(self, row: object) -> Rated:
        return read_rated(row, self.supervised.config)[0]

    def __call__(self, row: object) -> EncodedRow:
        rated, left_out_keys = read_rated(row, self.supervised.config)
        encoded = encode_whole(self.supervised, rated, [rated.reply], left_out_keys)
        sequences = [replace(each, targets=np.array([rated.is_good], np.int32)) for each in encoded.sequences]
        shortfalls = [*encoded.shortfalls, Shortfall.RATED_IN_TEXT] if rated.is_rated_in_text else encoded.shortfalls
        return replace(encoded, sequences=sequences, shortfalls=shortfalls)


def _is_good(example: Example) -> float:
    return float(example.sequences[0].targets[0])
