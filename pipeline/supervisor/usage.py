"""How much CPU and memory a process uses. The CPU is known already when someone first looks."""

import mmap
import os
import time
from collections import deque
from contextlib import suppress


def cpu_seconds(pid: int) -> float:
    """Of all its threads. It costs one system call, and counts in nanoseconds where /proc counts in hundredths."""
    return time.clock_gettime(~pid << 3 | 2)  # the kernel's id for a process's CPU clock


def resident_bytes(pid: int) -> int:
    file = os.open(f"/proc/{pid}/statm", os.O_RDONLY)  # a file object would take three times as long
    try:
        return int(os.read(file, 200).split()[1]) * mmap.PAGESIZE
    finally:
        os.close(file)


class CpuMeter:
    def __init__(self) -> None:
        self._readings: deque[tuple[float, float]] = deque([(time.monotonic(), 0.0)], maxlen=3)

    def read(self, pid: int) -> None:
        with suppress(OSError):  # it has just died
            self._readings.append((time.monotonic(), cpu_seconds(pid)))

    def seconds(self) -> float:
        return round(self._readings[-1][1], 3)

    def percent(self) -> float:
        """Of one core, between the oldest and the newest reading."""
        (then, before), (now, after) = self._readings[0], self._readings[-1]
        return round(min(100 * (after - before) / max(now - then, 1.0), 9999), 1)
