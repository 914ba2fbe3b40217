"""When the values of a message came about, and which of them follow changes that are lost. No I/O.

A server queues each item's values until it may publish. A full queue drops the oldest, and the next gets the overflow
bit (OPC 10000-4, 5.13.1.5). A queue of one never has that bit, and asyncua never sets it. So after a long wait, a
queue that comes out full counts as one that has overflowed.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.model.driver import Reading
from pipeline.model.types import Mask, Slots
from workers.opcua.columns import Undated

_OVERFLOW = 0x480  # status bits


class Wait(NamedTuple):
    """The span in which the values of one message were queued, in nanoseconds since 1970."""

    began: int  # when the server last had nothing more to send
    sent: int
    published: int  # `sent` by the server's clock
    long: bool  # longer than the server waits by itself


def date(reading: Reading, undated: Undated, wait: Wait) -> Slots:
    """Dates values by how long before publishing the server took them. Returns the entries that do not tell."""
    assert reading.time is not None
    stamped = (undated.server_times > 0) & (wait.published > 0)
    ages = np.clip(wait.published - undated.server_times[stamped], 0, wait.sent - wait.began)
    reading.time[undated.entries[stamped]] = wait.sent - ages
    return undated.entries[~stamped]


def overflowed(reading: Reading) -> Mask:
    bits: Mask = reading.status & _OVERFLOW == _OVERFLOW
    return bits


def in_full_queues(rows: Slots, queue_sizes: NDArray[np.uint32]) -> Mask:
    """`queue_sizes` are by row."""
    full: Mask = np.bincount(rows)[rows] >= queue_sizes[rows]
    return full


def datable(rows: Slots, timeless: Slots) -> Slots:
    """The entries to keep after a long wait. With no time, only a row's newest is known to have held when it left."""
    kept = np.ones(len(rows), np.bool_)
    kept[timeless] = firsts(rows[::-1])[::-1][timeless]
    return np.flatnonzero(kept)


def firsts(rows: Slots) -> Mask:
    first = np.zeros(len(rows), np.bool_)
    first[np.unique(rows, return_index=True)[1]] = True
    return first


def by_source_clock(moment: int, wait: Wait) -> int:
    """A gap must begin before the values that end it, also where their clock is behind ours."""
    return moment + min(0, wait.published - wait.sent) if wait.published > 0 else moment
