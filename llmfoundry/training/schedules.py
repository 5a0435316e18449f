"""The share of the peak learning rate that each step gets."""

import math

from llmfoundry.config.duration import Clock, Duration
from llmfoundry.config.optimization import SchedulerConfig
from llmfoundry.data.steps import Loader
from llmfoundry.utils.exceptions import ConfigError

_SAMPLES = 1000


class Schedule:
    """All times are held in one unit: that of `max_duration`, or steps where that counts epochs."""

    def __init__(self, config: SchedulerConfig, max_duration: Duration, loader: Loader) -> None:
        self._name = config.name
        self._settings = config.model_dump()
        self._unit = "ba" if max_duration.unit == "ep" else max_duration.unit
        # llm-foundry moves its schedule before its clock, so a step has the rate of the one before.
        self._lags = config.name != "cosine"

        def convert(duration: Duration | None) -> float:
            if duration is None:
                return 0
            if duration.unit == "dur":
                return (math.floor if self._lags else math.ceil)(duration.value * self._length)
            return duration.value if duration.unit == self._unit else loader.clock_after(duration).read(self._unit)

        self._length: float = convert(max_duration)
        self._warmup, self._end = convert(config.t_warmup), convert(config.t_max)
        self._scale, self._cooldown = max(convert(config.t_scale), 1), convert(config.t_cooldown)
        if self._end < self._length:
            raise ConfigError("scheduler.t_max", f"{config.t_max} ends before max_duration ({max_duration}) does.")

    def factor(self, two_steps_back: Clock, after_step: Clock) -> float:
        """For the step that ends at `after_step`."""
        return self._at((two_steps_back if self._lags else after_step).read(self._unit))

    def samples(self, steps: int) -> list[float]:
        """The factors of a run of `steps`, or of evenly spaced ones of them."""
        count, lag = min(steps, _SAMPLES), 2 * self._lags
        return [self._at(max(0, sample * steps / count - lag) / steps * self._length) for sample in range(1, count + 1)]

    def _at(self, time: float) -> float:
        alpha = self._settings
        if time < self._warmup:
            return time / self._warmup
        progress = min(1.0, (time - self._warmup) / max(self._end - self._warmup, 1))
        match self._name:
            case "constant_with_warmup":
                return alpha["alpha"]
            case "linear_decay_with_warmup":
                return alpha["alpha_i"] + (alpha["alpha_f"] - alpha["alpha_i"]) * progress
            case "inv_sqrt_with_warmup":
                return self._inverse_square_root(time, alpha["alpha_f_decay"], alpha["alpha_f_cooldown"])
        return alpha["alpha_f"] + (1 - alpha["alpha_f"]) * (1 + math.cos(math.pi * progress)) / 2

    def _inverse_square_root(self, time: float, floor: float, final: float) -> float:
        cooldown_start = max(self._end - self._cooldown, self._warmup)
        decayed = floor + (1 - floor) / math.sqrt((min(time, cooldown_start) - self._warmup) / self._scale + 1)
        if time <= cooldown_start or not self._cooldown:
            return decayed
        return decayed + (final - decayed) * min(1.0, (time - cooldown_start) / self._cooldown)
