"""Notices a server whose source times are wrong, or leaves them out. No I/O."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pipeline.model.driver import Reading
from pipeline.model.types import Slots

_TOLERANCE = 10.0  # seconds
_LASTS = 2.0  # seconds for which changes must be off, since a replay brings old ones all at once
_TELL_EVERY = 3600.0


class SourceClock:
    def __init__(self, ignored: bool, warn: Callable[[str], None]) -> None:
        self._ignored, self._warn = ignored, warn
        self._told_at = -math.inf

    def dating(self, size: int, period: float) -> Callable[[Slots, Reading], Reading]:
        """For the readings of one subscription to a scan group."""
        if self._ignored:
            return _on_arrival
        odd_times, odd_since = np.zeros(size, np.int64), math.inf

        def check(rows: Slots, reading: Reading) -> Reading:
            nonlocal odd_since
            if reading.time is None or not len(rows):
                return reading
            skew = (int(reading.time.max()) - time.time_ns()) / 1e9
            if abs(skew) > _TOLERANCE + 2 * period:
                # A first value proves nothing: it may have stood for weeks.
                earlier, odd_times[rows] = odd_times[rows], reading.time
                if ((earlier != 0) & (earlier != reading.time)).any():
                    odd_since = min(odd_since, now := time.monotonic())
                    if now - odd_since >= _LASTS:
                        self._tell(skew, now)
            return reading

        return check

    def _tell(self, skew: float, now: float) -> None:
        if now - self._told_at >= _TELL_EVERY:
            self._told_at, side = now, "ahead of" if skew > 0 else "behind"
            self._warn(
                f"source times are {abs(skew):.0f} s {side} the gateway's clock. "
                "Set the clock that is wrong, or give this device `time: arrival`"
            )


def _on_arrival(rows: Slots, reading: Reading) -> Reading:
    """After a loss, a new time makes news even of the value that the tag had before."""
    return replace(reading, time=None if reading.missed_since is None else np.full(len(rows), time.time_ns()))
