"""Until when the values of a scan group may stay Good while its device gives trouble. No I/O.

Each read, write and connect has a limit of its own. But any number of them can lie between two passes, so the sum needs
one too. A pass that is merely slow, with every request answered, has none.
"""

import math

from pipeline.model.settings import DeviceSettings

REQUESTS_A_LOSS = 10  # of a pass, for each further reply that two passes may lose
_LEAST_PATIENCE = 4.0  # seconds; a busy box must not lose devices that have a short `timeout`
_USUAL_PASSES = 3  # the last one, the one under way, and one to spare
_GROWTH, _LEAST_GROWTH = 1.5, 0.01  # of the usual duration, in a pass: a few bad passes must not become the measure


class Freshness:
    """Times are seconds of `time.monotonic`. `setbacks` is a count of the connection that only grows."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._read_at = math.inf  # the start of the last whole pass
        self._setbacks = 0  # at that time
        self._usual = math.inf

    def note_pass(self, started: float, duration: float, setbacks_at_start: int) -> None:
        self._read_at, self._setbacks = started, setbacks_at_start
        self._usual = min(duration, _GROWTH * self._usual + _LEAST_GROWTH)

    def count_from(self, now: float) -> None:
        """After a pause that was no fault of the device."""
        self._read_at = max(self._read_at, now)

    def end(self) -> None:
        """No value is Good any more."""
        self._read_at = math.inf

    def relearn(self) -> None:
        """Its line may have become slower for good."""
        self._usual = math.inf

    def deadline(self, settings: DeviceSettings, requests: int, setbacks: int) -> float:
        if setbacks == self._setbacks:
            return math.inf
        one_read = settings.attempts * (3 * settings.timeout + settings.connect_delay)  # at its worst
        patience = max(one_read, _LEAST_PATIENCE) + requests // REQUESTS_A_LOSS * settings.timeout
        return self._read_at + self._period + _USUAL_PASSES * self._usual + patience
