"""Group relative policy optimization (Shao et al. 2024), with the losses of DAPO, Dr. GRPO, CISPO and GSPO."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from llmfoundry.config.schema.objective import GRPOConfig
from llmfoundry.data.batch.steps import BatchSize, Example, Step, TokenSequence, as_tokens
from llmfoundry.objectives.objective import Batch, LabelScores, Policy
from llmfoundry.objectives.preference import with_extras
from llmfoundry.objectives.rl.losses import policy_loss
from llmfoundry.objectives.rl.rewards import OWN_FIGURES, REWARD, Rewards, advantages, are_equal, mean_rewards, spread
from llmfoundry.objectives.rl.rollouts import Rollout, SamplingObjective, as_examples, places_in
from llmfoundry.scoring.scorer import Logged


class _Sample(NamedTuple):
    """What the updates need of a rollout. It is JSON, since a checkpoint between two updates of a batch holds it."""

    ids: list[int]
    labelled: list[bool]
    has_ended: bool
    advantage: float
    log_probs: dict[str, list[float]]
    """Of the labelled tokens, under the names that `policy_loss` has for them."""

    @classmethod
    def of(cls, rollout: Rollout) -> "_Sample":
        sequence, sampler = rollout.sequence, rollout.sampler_log_probs
        log_probs = {} if sampler is None else {"sampler": sampler.tolist()}
        return cls(
            sequence.ids.tolist(), sequence.labelled.tolist(), rollout.has_ended, rollout.advantage or 0, log_probs
        )

    def sequence(self, weight: float) -> TokenSequence:
        return TokenSequence(as_tokens(self.ids), np.array(self.labelled), weight=weight)


class GRPO(SamplingObjective):
    """Each token's share of the loss is worked out over the global batch, before any is computed.

    So the update depends on neither the ranks nor the micro-batches, and a reply without a gradient needs no pass.
    """

    settings: GRPOConfig

    _batch: Mapping[str, list[_Sample]] = {}
    """The groups that are being trained on, by the place of their prompt in the global batch."""

    _figures_of_batch: Mapping[str, float] = {}
    _has_more_updates = False

    @property
    def uses_reference(self) -> bool:  # type: ignore[override]
        return bool(self.settings.beta)

    @cached_property
    def rewards(self) -> Rewards:
        return Rewards(self.settings)

    def prepare(self, step: Step, policy: Policy) -> list[Example]:
        if not policy.is_training:
            # The loss says nothing about a model, so an evaluation needs only the rollouts.
            self.sample(step, policy)
            return [replace(each, is_skipped=True) for each in step.examples]
        places = [*map(str, places_in(step))]
        if step.iteration:
            self.rollouts = ()
            self._figures = {**self._figures_of_batch, "sampling_seconds": 0.0, "reward_seconds": 0.0}
            groups = [self._batch[place] for place in places]
        else:
            groups = [[*map(_Sample.of, group)] for group in self._with_advantages(step, policy)]
        self._batch, self._figures_of_batch = dict(zip(places, groups, strict=True)), self._figures
        self._has_more_updates = step.iteration + 1 < self.settings.num_iterations

        samples = [each for group in groups for each in group]
        examples = [*chain.from_iterable(map(self._examples_of, step.examples, groups))]
        if self.settings.num_iterations > 1:
            self._add_log_probs("old", samples, examples, policy)
        if self.settings.beta:
            self._add_log_probs("reference", samples, examples, policy)
        return [
            with_extras(example, [{"advantage": sample.advantage, "share": share, **sample.log_probs}])
            for example, sample, share in zip(examples, samples, self._shares(samples, examples, policy), strict=True)
        ]

    def loss(self, scores: LabelScores, batch: Batch) -> dict[str, Tensor]:
        log_probs = scores.token_log_probs(self.settings.temperature)
        return policy_loss(log_probs, scores.lengths(), batch.extras, self.settings)

    def divisor(self, size: BatchSize) -> float:
        """The shares have been divided already."""
        return 1.0

    def metrics(self, sums: Mapping[str, float], size: BatchSize) -> dict[str, float]:
        tokens = sums.get("scored_tokens") or 1
        return {
            name: total if name == "loss" else total / tokens for name, total in sums.items() if name != "scored_tokens"
        }

    def checkpoint_state(self) -> Any:
        return {"batch": self._batch, "figures": self._figures_of_batch} if self._has_more_updates else None

    def resume_from(self, states: Sequence[Any]) -> None:
        """A rank takes all groups, because the ranks may now divide the prompts in another way."""
        self._figures_of_batch = states[0]["figures"]
        self._batch = {
            place: [_Sample(*each) for each in group] for state in states for place, group in state["batch"].items()
        }

    def _with_advantages(self, step: Step, policy: Policy) -> list[list[Rollout]]:
        """Samples and scores this rank's groups, and notes the figures of those of all ranks."""
        self.sample(step, policy)
        started, logged, size = time.perf_counter(), Logged(), self.settings.num_generations
        with policy.world.together():
            scored = self.rewards(self.rollouts, policy.progress, logged)
        own = {place: scored[size * number : size * (number + 1)] for number, place in enumerate(places_in(step))}
        scores: dict[int, list[Any]] = {}
        values: defaultdict[str, list[float]] = defaultdict(list)
        own_scores = {place: [each.scores for each in group] for place, group in own.items()}
        for of_rank, metrics in policy.agreed(policy.world.gather((own_scores, dict(logged.metrics)))):
            scores |= of_rank
            for name in sorted(metrics.keys() - {*OWN_FIGURES, *self.rewards.scorers}):
                values[name] += metrics[name]

        by_place = [scores[place] for place in range(len(scores))]
        rewards = [[each[REWARD] for each in group] for group in by_place]
        of_groups = advantages(rewards, self.settings.scale_rewards)
        groups = [
            [replace(each, advantage=advantage) for each, advantage in zip(group, of_groups[place], strict=True)]
            for place, group in own.items()
        ]
        self.rollouts = [each for group in groups for each in group]
        distinct = sum(len({each.sequence.ids.tobytes() for each in group}) for group in groups)
        self._figures = {
            **mean_rewards([each for group in by_place for each in group]),
            "reward_std": spread([each for group in rewards for each in group]),
            "equal_rewards_share": fmean(map(are_equal, rewards)),
            "distinct_replies": policy.world.sum([distinct])[0] / len(rewards),
            **{name: fmean(each) for name, each in values.items()},
            **self._figures,
            "reward_seconds": time.perf_counter() - started,
        }
        return groups

    def _examples_of(self, prompt: Example, group: Sequence[_Sample]) -> list[Example]:
        examples = as_examples(prompt, [each.sequence(prompt.weight) for each in group])
        return [
            replace(example, is_skipped=self._is_masked(sample) or not (sample.advantage or self.settings.beta))
            for example, sample in zip(examples, group, strict=True)
        ]

    def _add_log_probs(
        self, name: str, samples: Sequence[_Sample], examples: Sequence[Example], policy: Policy
    ) -> None:
        """Scores the replies that are trained and have not been scored in an earlier update."""
        pairs = zip(samples, examples, strict=True)
        missing = [
            (sample, example) for sample, example in pairs if not (example.is_skipped or name in sample.log_probs)
        ]
        if policy.world.max([len(missing)])[0]:
            wanted = [example for _, example in missing]
            found = policy.token_log_probs(wanted, self.settings.temperature, of_reference=name == "reference")
            for (sample, _), (log_probs,) in zip(missing, found, strict=True):
                sample.log_probs[name] = log_probs

    def _shares(self, samples: Sequence[_Sample], examples: Sequence[Example], policy: Policy) -> list[float]:
        """Returns what the loss of each token of each reply is multiplied by. The loss types differ in this."""
        settings = self.settings
        unmasked = (example for sample, example in zip(samples, examples, strict=True) if not self._is_masked(sample))
        own = [sum(each.weight for each in examples), sum(each.weight * each.labelled_tokens for each in unmasked)]
        replies, tokens = policy.world.sum(own)
        if settings.loss_type == "grpo":
            return [each.weight / (replies * each.labelled_tokens) for each in examples]
        divisor = replies * settings.max_completion_length if settings.loss_type == "dr_grpo" else tokens
        return [each.weight / (divisor or 1) for each in examples]

    def _is_masked(self, sample: _Sample) -> bool:
        return self.settings.mask_truncated_completions and not sample.has_ended
