"""The C library's heap, which keeps what a process has freed unless it is told otherwise."""

import ctypes
import resource

_STEP = 1024  # KiB
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def tune_heap() -> None:
    """Before the first thread. Only glibc has the call."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        # Left alone, it hands a batch's arrays back to the kernel and faults them in again for the next.
        set_option(_M_MMAP_THRESHOLD, 4 * 2**20)
        set_option(_M_TRIM_THRESHOLD, 16 * 2**20)
        set_option(_M_ARENA_MAX, 1)  # or each thread keeps what it has freed to itself


def release_free_memory() -> None:
    """For after work that needed much memory once, such as taking a plan. Only glibc has the call."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class PeakWatch:
    """Releases what a new peak left behind. A steady load sets none, and so keeps the memory that it uses again."""

    def __init__(self) -> None:
        self._peak = 0

    def tick(self) -> None:
        if (peak := resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) >= self._peak + _STEP:
            self._peak = peak
            release_free_memory()
