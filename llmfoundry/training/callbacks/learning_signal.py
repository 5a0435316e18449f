"""Warns when few of a run's groups of replies teach it anything, and stops a run that none has taught at all."""

from typing import Any

from llmfoundry.config.callback import Callback, RunView
from llmfoundry.config.schema.objective import GRPOConfig
from llmfoundry.utils.exceptions import NoLearningSignalError
from llmfoundry.utils.key_names import user_key
from llmfoundry.utils.terminal import log

_STEPS_TO_FIND_A_SIGNAL = 20
_STEPS_AVERAGED = 10
_HIGH_SHARES = {"equal_rewards_share": 0.8, "cut_off_share": 0.5}


class LearningSignal(Callback):
    """All ranks have the same figures, so they stop together."""

    def __init__(self, settings: GRPOConfig) -> None:
        self._settings = settings
        self._steps_without_signal: int | None = 0
        """None once a step has had one."""

        self._recent: list[dict[str, float]] = []
        self._warned: set[str] = set()

    def on_step_end(self, run: RunView) -> None:
        line = run.line
        self._recent = [*self._recent[1 - _STEPS_AVERAGED :], line]
        is_all_masked = self._settings.mask_truncated_completions and line["cut_off_share"] == 1
        if self._steps_without_signal is not None:
            has_none = line["equal_rewards_share"] == 1 or is_all_masked
            self._steps_without_signal = self._steps_without_signal + 1 if has_none else None
        if (steps := self._steps_without_signal or 0) >= _STEPS_TO_FIND_A_SIGNAL:
            raise NoLearningSignalError(
                f"In {steps} steps, no prompt has had replies with unequal rewards to train on, so the model has "
                f"learned nothing. {self._likely_cause()}"
            )
        if len(self._recent) == _STEPS_AVERAGED or run.is_over:
            self._warn()

    def state_dict(self) -> dict[str, Any]:
        return {"steps_without_signal": self._steps_without_signal}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps_without_signal = state["steps_without_signal"]

    def _warn(self) -> None:
        """Equal rewards come first, since that warning may name the replies that are cut off as their cause."""
        for name, high in _HIGH_SHARES.items():
            if name not in self._warned and (share := self._mean(name)) > high:
                self._warned.add(name)
                if name == "cut_off_share":
                    log.warning(self._about_cut_off(share))
                else:
                    equal = f"{share:.0%} of the recent prompts had equal rewards for all replies, which teach nothing."
                    log.warning(f"{equal} {self._likely_cause()}")

    def _likely_cause(self) -> str:
        rewards = {line["reward"] for line in self._recent if "reward" in line}
        if not rewards:
            return "The reward functions have returned None for every reply. Check the columns that they read."
        if (share := self._mean("cut_off_share")) > _HIGH_SHARES["cut_off_share"]:
            self._warned.add("cut_off_share")
            return self._about_cut_off(share)
        if self._mean("distinct_replies") < 2:
            return f"The replies to a prompt hardly differ. Raise {user_key('objective.temperature')}."
        return (
            f"The mean reward is {sum(rewards) / len(rewards):.3g}. The prompts may be too hard or too easy for the "
            "model, or the reward may not read the reply as it is written. Give partial credit, use other prompts, or "
            f"raise {user_key('objective.num_generations')}."
        )

    def _about_cut_off(self, share: float) -> str:
        key, limit = user_key("objective.max_completion_length"), self._settings.max_completion_length
        return f"{share:.0%} of the recent replies were cut off before their end. Raise {key}, which is {limit:,}."

    def _mean(self, name: str) -> float:
        return sum(line[name] for line in self._recent) / len(self._recent)
