"""When something that recurs is due."""

import time

from llmfoundry.config.duration import SECONDS_PER, Clock, Duration


class Every:
    """Due when a step crosses a multiple of the interval. Wall time counts from the last time it was due."""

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
        # The nudge keeps a tenth of 30 steps from being a little over 3.
        return int(clock.read(self._unit) / self._length + 1e-9)
