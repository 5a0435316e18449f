"""Objectives that raise a chosen reply above a rejected one: DPO, SimPO and ORPO."""

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.config.schema.objective import DPOConfig, ORPOConfig, SimPOConfig
from llmfoundry.data.batch.steps import Example, Step, TokenSequence
from llmfoundry.data.chat.encoding import RowEncoder
from llmfoundry.data.encoder import EncodedRow, Encoder, Shortfall
from llmfoundry.data.rows.preferences import Pair, read_pair
from llmfoundry.objectives.objective import Batch, LabelScores, Policy
from llmfoundry.objectives.preference import (
    PreferenceObjective,
    encode_whole,
    extra,
    label_count,
    weighted_sums,
    wins,
    with_extras,
)
from llmfoundry.objectives.scores import NEARLY_CERTAIN

_PAIRS_SAMPLED = 2000
_FEWEST_PAIRS_TO_JUDGE = 10
_NEARLY_ALWAYS = 0.85


class Replies(NamedTuple):
    """The chosen or the rejected replies of a micro-batch. Each tensor has one value for each pair."""

    log_prob: Tensor
    reference_log_prob: Tensor
    length: Tensor

    @property
    def log_ratio(self) -> Tensor:
        return self.log_prob - self.reference_log_prob

    @property
    def mean_log_prob(self) -> Tensor:
        return self.log_prob / self.length


class PairObjective(PreferenceObjective):
    """A loss on preference pairs. A subclass needs only `pair_losses`, and may turn `uses_reference` off."""

    keeps_examples_whole = uses_reference = True

    @abstractmethod
    def pair_losses(self, chosen: Replies, rejected: Replies) -> Tensor:
        """Return a loss for each pair."""

    def rewards(self, replies: Replies) -> Tensor:
        scale = getattr(self.settings, "beta", 1.0)
        return scale * (replies.log_ratio if self.uses_reference else replies.mean_log_prob)

    def parse(self, row: object, dataset: FormatConfig) -> Any:
        return read_pair(row, dataset)[0]

    def encoder(self, supervised: RowEncoder) -> Encoder:
        return PreferencePairEncoder(supervised)

    def reference_examples(self, step: Step, is_training: bool) -> list[Example]:
        return step.examples if self.uses_reference else []

    def prepare(self, step: Step, policy: Policy) -> list[Example]:
        if self.uses_reference:
            references = policy.reference_log_probs(step.examples)
        else:
            references = [[0.0, 0.0] for _ in step.examples]
        return [
            with_extras(example, [*map(_extras, example.sequences, of_pair)])
            for example, of_pair in zip(step.examples, references, strict=True)
        ]

    def loss(self, scores: LabelScores, batch: Batch) -> dict[str, Tensor]:
        log_probs = scores.log_probs()
        columns = log_probs, extra(batch, "reference", log_probs), extra(batch, "length", log_probs)
        chosen, rejected = (Replies(*(column[side::2] for column in columns)) for side in (0, 1))
        chosen_rewards, rejected_rewards = self.rewards(chosen).detach(), self.rewards(rejected).detach()
        return weighted_sums(
            scores.weights()[::2],
            loss=self.pair_losses(chosen, rejected),
            reward_chosen=chosen_rewards,
            reward_rejected=rejected_rewards,
            reward_margin=chosen_rewards - rejected_rewards,
            reward_accuracy=wins(chosen_rewards - rejected_rewards),
            preference_accuracy=wins(chosen.mean_log_prob - rejected.mean_log_prob),
        )

    def for_dry_run(self, sequences: Sequence[TokenSequence]) -> Sequence[TokenSequence]:
        in_pairs = [*sequences, sequences[-1]] if len(sequences) % 2 else sequences
        return [replace(each, extras=_extras(each, 0.0)) for each in in_pairs]

    def sequence_names(self, sequences: Sequence[TokenSequence]) -> list[str]:
        return ["chosen", "rejected"]

    def wanted_reply(self, example: Any) -> int | None:
        return 0

    def warnings(self, examples: Iterable[Example]) -> Iterator[tuple[str, str]]:
        lengths = [[*map(label_count, each.sequences)] for each in itertools.islice(examples, _PAIRS_SAMPLED)]
        longer = sum(chosen > rejected for chosen, rejected in lengths)
        shorter = sum(chosen < rejected for chosen, rejected in lengths)
        for side, count in {"longer": longer, "shorter": shorter}.items():
            if len(lengths) >= _FEWEST_PAIRS_TO_JUDGE and count >= _NEARLY_ALWAYS * len(lengths):
                found = f"The chosen reply is the {side} one in {count:,} of {len(lengths):,} pairs"
                yield "length_bias", f"{found}, so the model may learn no more than to write {side} replies."


class DPO(PairObjective):
    """Direct preference optimization (Rafailov et al. 2023), and its variant IPO (Azar et al. 2023)."""

    settings: DPOConfig

    def pair_losses(self, chosen: Replies, rejected: Replies) -> Tensor:
        beta, smoothing = self.settings.beta, self.settings.label_smoothing
        if self.settings.loss == "ipo":
            gap = chosen.log_ratio / chosen.length - rejected.log_ratio / rejected.length
            losses = (gap - 1 / (2 * beta)).square()
        else:
            margin = beta * (chosen.log_ratio - rejected.log_ratio)
            losses = -(1 - smoothing) * F.logsigmoid(margin) - smoothing * F.logsigmoid(-margin)
        return losses - self.settings.sft_weight * chosen.mean_log_prob


class SimPO(PairObjective):
    """Simple preference optimization (Meng et al. 2024), which needs no reference."""

    settings: SimPOConfig
    uses_reference = False

    def pair_losses(self, chosen: Replies, rejected: Replies) -> Tensor:
        losses = -F.logsigmoid(self.rewards(chosen) - self.rewards(rejected) - self.settings.gamma)
        return losses - self.settings.sft_weight * chosen.mean_log_prob


class ORPO(PairObjective):
    """Odds ratio preference optimization (Hong et al. 2024): the supervised loss plus a penalty, with no reference."""

    settings: ORPOConfig
    uses_reference = False

    def pair_losses(self, chosen: Replies, rejected: Replies) -> Tensor:
        log_odds_ratio = _log_odds(chosen.mean_log_prob) - _log_odds(rejected.mean_log_prob)
        return -chosen.mean_log_prob - self.settings.beta * F.logsigmoid(log_odds_ratio)


@dataclass(frozen=True)
class PreferencePairEncoder:
    """Encodes a preference pair as two sequences: the chosen one, and then the rejected one."""

    supervised: RowEncoder

    def identity(self) -> list[Any]:
        return ["pairs", *self.supervised.identity()]

    def parse(self, row: object) -> Pair:
        return read_pair(row, self.supervised.config)[0]

    def __call__(self, row: object) -> EncodedRow:
        pair, left_out_keys = read_pair(row, self.supervised.config)
        encoded = encode_whole(self.supervised, pair, [pair.chosen, pair.rejected], left_out_keys)
        if encoded.sequences and np.array_equal(encoded.sequences[0].ids, encoded.sequences[1].ids):
            return EncodedRow([], shortfalls=[Shortfall.SAME_REPLIES])
        return encoded


def _log_odds(log_prob: Tensor) -> Tensor:
    # A reply that is certain, as far as fp32 can tell, would have infinite odds.
    log_prob = log_prob.clamp(max=NEARLY_CERTAIN)
    return log_prob - (-log_prob.expm1()).log()


def _extras(sequence: TokenSequence, reference_log_prob: float) -> dict[str, float]:
    return {"reference": reference_log_prob, "length": label_count(sequence)}
