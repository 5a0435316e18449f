"""Timers for recurring work, such as evaluating and saving."""

import time

from llmfoundry.config.duration import SECONDS_PER, Clock, Duration


class IntervalTimer:
    """A timer that is due when a step crosses a multiple of the interval. Wall time counts from its last restart."""

    def __init__(self, interval: Duration, run_length: Duration) -> None:
        self._unit, self._length = interval.unit, interval.value
        if interval.unit == "dur":
            self._unit, self._length = run_length.unit, interval.value * run_length.value
        self._since = time.monotonic()

    def is_due(self, before: Clock, after: Clock) -> bool:
        if self._unit in SECONDS_PER:
            return time.monotonic() - self._since >= self._length * SECONDS_PER[self._unit]
        return self._multiples(after) > self._multiples(before)

    def restart(self) -> None:
        self._since = time.monotonic()

    def _multiples(self, clock: Clock) -> int:
        # The 1e-9 absorbs rounding: a tenth of 30 steps is a little over 3 in floating point.
        return int(clock.read(self._unit) / self._length + 1e-9)
