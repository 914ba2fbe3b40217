"""What a soak records, and what fails it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

MOST_GROWTH = 50.0  # megabytes a day
_DAY = 86400
_LONGEST_WARM_UP = 3600  # seconds; a shorter run takes its first third
_LEAST_JUDGED = 900  # seconds after the warm-up. Any less, and a few pages look like a trend.


class Row(NamedTuple):
    seconds: float
    received: int
    dispatched: int
    dropped: int
    in_flight: int
    megabytes: float  # resident and private, of all the gateway's processes
    # Resident too: program files, and rings. A ring has a fixed size, but takes each page only on first use.
    shared_megabytes: float
    open_files: int
    restarts: int
    lost: int  # the values, gaps and records set aside that the outputs count
    offered: int  # values of the load that the worker sent since the subscriber was ready
    checked: int  # those that the subscriber got
    visits: int
    writes: int
    jobs: int
    reloads: int
    links: int  # values that went through a memory tag and a link
    outputs: int  # changes that were followed to every far end
    looks: int  # at the open pages


def row_failures(row: Row, before: Row | None) -> Iterator[str]:
    if row.dropped:
        yield f"{row.dropped} values were dropped"
    if row.received != row.dispatched + row.dropped + row.in_flight or row.in_flight < 0:
        yield "the counters do not add up"
    if row.lost:
        yield "an output lost values"
    if row.restarts:
        yield "a process was restarted"
    if before and row.dispatched <= before.dispatched:
        yield "nothing was dispatched"
    if before and row.checked < before.offered:
        yield f"{before.offered - row.checked} values had not reached the subscriber a row later"


def warm(rows: Sequence[Row]) -> list[Row]:
    """The rows after the warm-up, or none if they are too few to show a trend."""
    end = rows[-1].seconds
    start = min(end / 3, _LONGEST_WARM_UP)
    later = [row for row in rows if row.seconds >= start]
    return later if end - start >= _LEAST_JUDGED and len(later) >= 10 else []


def growth(rows: Sequence[Row]) -> float:
    """Megabytes a day, as the median slope between all pairs of rows, which a passing peak does not move."""
    seconds, megabytes = np.array([(row.seconds, row.megabytes) for row in rows]).T
    first, second = np.triu_indices(len(rows), 1)
    return _DAY * float(np.median((megabytes[second] - megabytes[first]) / (seconds[second] - seconds[first])))


def halves(rows: Sequence[Row]) -> tuple[Sequence[Row], Sequence[Row]]:
    return rows[: len(rows) // 2], rows[len(rows) // 2 :]


def trend_failures(rows: Sequence[Row]) -> Iterator[str]:
    """A leak shows in both halves of the warm rows. One step does not, such as an arena or a pooled connection."""
    if not (rows := warm(rows)):
        return
    early, late = halves(rows)
    if min(growth(early), growth(late)) > MOST_GROWTH:
        yield f"memory grows by {growth(rows):.0f} MB a day"
    if _files_grow(early) and _files_grow(late):
        yield "the number of open files grows"


def _files_grow(rows: Sequence[Row]) -> bool:
    files, third = [row.open_files for row in rows], len(rows) // 3
    return min(files[-third:]) > max(files[:third])
