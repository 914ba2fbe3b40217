"""What a surface may ask of history, which it does not import.

Times are microseconds since 1970, and ranges include both ends.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from enum import StrEnum
from typing import NamedTuple, Protocol, runtime_checkable

from pipeline.formats.samples import Samples
from pipeline.model.records import AlarmEvent
from pipeline.model.types import Times

EARLIEST, LATEST = -(2**63) // 1000 + 1, 2**63 // 1000  # what nanoseconds in 64 bits can hold


class Aggregate(StrEnum):
    """A value counts for as long as it held."""

    HELD = "held"  # at the start of the interval
    AVERAGE = "average"
    MINIMUM = "minimum"
    MAXIMUM = "maximum"
    COUNT = "count"  # of the values stored in the interval

    @property
    def needs_numbers(self) -> bool:
        return self not in (Aggregate.HELD, Aggregate.COUNT)


class Quality(NamedTuple):
    """An AggregateConfiguration of OPC 10000-13."""

    uncertain_is_bad: bool = True
    percent_bad: int = 100
    percent_good: int = 100


class UnreadableHistory(Exception):
    """Its text names the file and the cause."""


class HistoryReader(Protocol):
    """It holds nothing in the file between two pieces, so its caller may be as slow as it likes."""

    whole_until: int  # nobody knows whether a value held past this

    def names(self) -> list[str]:
        """Of the tags that it has."""

    def values(self, name: str, low: int, high: int, reverse: bool = False) -> Iterator[Samples]:
        """A tag's values in order of time, in pieces. Blocks are decompressed only as far as the caller goes."""

    def holding(self, name: str, low: int, high: int) -> Iterator[Samples]:
        """The values that held in a range: those in it, and first the one that held at its start."""

    def nearest(self, name: str, time: int, before: bool) -> int | None:
        """The time of the nearest value at or before `time`, or at or after it."""

    def at(self, name: str, times: Times, quality: Quality) -> Samples:
        """The value that held at each of the times, which may come in any order."""

    def aggregate(self, name: str, kind: Aggregate, edges: Times, width: int, quality: Quality) -> Samples:
        """One result for each pair of neighbouring `edges`, which may run backwards. An interval has its first edge."""

    def events(self, low: int, high: int, reverse: bool = False) -> Iterator[tuple[int, AlarmEvent]]:
        """Each with its time."""


@runtime_checkable
class HistoryStore(Protocol):
    async def flush(self, events: bool = True) -> None:
        """Returns once all that has happened so far can be read, or at once if the file cannot be written.

        A reader of values need not wait for a flood of `events` to be stored.
        """

    def reading(self) -> AbstractContextManager[HistoryReader]:
        """For any thread but the event loop's. Raises UnreadableHistory."""
