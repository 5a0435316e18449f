"""Scores replies with a run's reward functions, and turns the rewards into advantages."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any

from llmfoundry.config.schema.objective import GRPOConfig
from llmfoundry.objectives.rl.rollouts import Rollout
from llmfoundry.scoring.built_in import Score
from llmfoundry.scoring.scorer import Logged, Scorer

REWARD = "reward"
OWN_FIGURES = (
    REWARD, "reward_std", "equal_rewards_share", "completion_length", "cut_off_share", "kl", "clip_ratio",
    "sampling_seconds", "reward_seconds", "sampler_gap", "sampler_lag", "distinct_replies", "tool_calls",
    "tool_failure_share", "step", "eval", "loss", "grad_norm", "lr", "cut_off", "examples", "tokens", "labelled_tokens",
    "computed_tokens", "reference_tokens", "seconds",
)  # fmt: skip
"""The names in a line of metrics that neither a reward function nor its `log_metric` can take."""

_ADDED_TO_THE_STD = 1e-4


class Rewards:
    def __init__(self, settings: GRPOConfig) -> None:
        self._weights = settings.reward_weights or [1.0] * len(settings.reward_funcs)
        self.scorers: dict[str, Scorer] = {}
        """By the names that they are logged under. One whose name is taken gets its number in the list too."""

        for number, code in enumerate(settings.reward_funcs, start=1):
            scorer = Scorer(code, is_reward=True)
            is_taken = scorer.name in (*OWN_FIGURES, *self.scorers)
            self.scorers[f"{scorer.name}_{number}" if is_taken else scorer.name] = scorer

    def __call__(self, rollouts: Sequence[Rollout], trainer_state: Any, logged: Logged) -> list[Rollout]:
        """Returns the rollouts with their scores. The async functions run at the same time."""
        arguments = [each.completion for each in rollouts], trainer_state, logged
        with ThreadPoolExecutor(len(self.scorers)) as pool:
            waiting = {each: pool.submit(each, *arguments) for each in self.scorers.values() if each.is_async}
            done = {each: each(*arguments) for each in self.scorers.values() if not each.is_async}
            columns = [done[each] if each in done else waiting[each].result() for each in self.scorers.values()]
        return [
            replace(
                rollout,
                scores={REWARD: self._total(scores), **dict(zip(self.scorers, scores, strict=True))},
                extra=logged.extra_of(number),
            )
            for number, (rollout, *scores) in enumerate(zip(rollouts, *columns, strict=True))
        ]

    def in_percent(self, rollout: Rollout) -> Rollout:
        """An evaluation reports the built-in scorers as metrics, from 0 to 100. The reward stays as it is."""
        built_in = {name: rollout.scores[name] for name, each in self.scorers.items() if each.is_built_in}
        return replace(
            rollout, scores={**rollout.scores, **{name: each and 100 * each for name, each in built_in.items()}}
        )

    def _total(self, scores: Sequence[Score]) -> Score:
        terms = [weight * score for weight, score in zip(self._weights, scores, strict=True) if score is not None]
        return sum(terms) if terms else None


def advantages(groups: Sequence[Sequence[Score]], scaling: str) -> list[list[float]]:
    """Takes the rewards of a whole global batch. A reply without a reward gets 0, and changes no other's advantage."""
    of_batch = spread([each for group in groups for each in group])

    def of_group(group: Sequence[Score]) -> list[float]:
        if are_equal(group):
            # The mean of equal rewards may be rounded, and the advantages must be exactly 0.
            return [0.0] * len(group)
        std = spread(group) if scaling == "group" else of_batch
        mean, divisor = fmean(_known(group)), 1.0 if scaling == "none" else std + _ADDED_TO_THE_STD
        return [0.0 if each is None else (each - mean) / divisor for each in group]

    return [*map(of_group, groups)]


def are_equal(rewards: Sequence[Score]) -> bool:
    return len(set(_known(rewards))) < 2


def spread(rewards: Sequence[Score]) -> float:
    return 0.0 if are_equal(rewards) else stdev(_known(rewards))


def _known(rewards: Sequence[Score]) -> list[float]:
    return [each for each in rewards if each is not None]


def mean_rewards(scores: Sequence[Mapping[str, Score]]) -> dict[str, float]:
    """Returns the mean of the rewards and of each function's scores, unless it has scored no reply."""
    return {name: fmean(known) for name in scores[0] if (known := _known([each[name] for each in scores]))}
