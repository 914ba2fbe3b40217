"""Reads history, from any process, while it is being written. `publisher.history_access` describes the methods.

Each query ends at once, since an open one would make the writer's log grow for as long as a pager waits.
"""

import heapq
import sqlite3
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline.formats.samples import OpenBlock, Samples
from pipeline.history import aggregates
from pipeline.history.events import MAX_SPAN, decode_events, time_of
from pipeline.history.schema import FORMAT, NARROW, SCHEMA, UPGRADES, WIDE
from pipeline.model.records import AlarmEvent
from pipeline.model.status import BAD_DATA_LOST
from pipeline.model.types import Times
from pipeline.publisher.history_access import EARLIEST, LATEST, Aggregate, HistoryReader, Quality, UnreadableHistory
from pipeline.runtime.database import open_database

_BLOCKS = " UNION ALL ".join(
    f"SELECT first, last, {int(width == WIDE)}, id FROM blocks WHERE width = {width} AND lane = :series / {width}"
    f" AND last >= :low AND first <= :high AND present & (1 << (:series % {NARROW}))"
    for width in (NARROW, WIDE)
)
_FEW_TIMES = 16  # each is looked up alone, and what lies between them is not read
_EVENT_ROWS = 64  # fetched at once
_PIECE_BYTES = 2**21  # of the blocks that make one piece, unless one alone is larger
_KEPT_BYTES = 24 * 2**20  # of open blocks, for the other tags of their lanes


class _Overlap(NamedTuple):
    written: int
    since: int
    until: int


class _Block(NamedTuple):
    content: OpenBlock
    written: int


@contextmanager
def reading(path: Path, whole_until: int | None = None, covered_too: bool = False) -> Iterator["Reader"]:
    """`whole_until` is from a gateway that knows that nothing has changed since its last write."""
    try:
        if path.exists():
            database = open_database(path, FORMAT, upgrades=UPGRADES)
        else:  # nothing has been recorded yet
            database = sqlite3.connect(":memory:")
            database.executescript(f"{SCHEMA}; PRAGMA user_version = {FORMAT}")
        with closing(database):
            yield Reader(database, whole_until, covered_too)
    except (sqlite3.Error, zlib.error) as error:
        raise UnreadableHistory(f"{path} cannot be read: {error}") from error


class Reader(HistoryReader):
    def __init__(self, database: sqlite3.Connection, whole_until: int | None, covered_too: bool) -> None:
        self._database = database
        [(version, wall)] = self._query("SELECT user_version, wall FROM pragma_user_version, recording")
        self._skips_covered = version == FORMAT and not covered_too
        self.whole_until: int = whole_until or wall  # nobody knows whether a value held past this
        self._series_read: set[int] = set()
        self._kept: dict[int, _Block] = {}  # by id, and the last used comes last
        self._kept_bytes = 0

    def names(self) -> list[str]:
        return [name for (name,) in self._query("SELECT name FROM series ORDER BY id")]

    def values(self, name: str, low: int, high: int, reverse: bool = False) -> Iterator[Samples]:
        for (series,) in self._query("SELECT id FROM series WHERE name = ?", [name]):
            rest: tuple[int, int] | None = low, high
            while rest:
                rest = yield from self._values(series, *rest, reverse)

    def _values(
        self, series: int, low: int, high: int, reverse: bool
    ) -> Generator[Samples, None, tuple[int, int] | None]:
        """Returns the range that is left, if the writer has merged or deleted a block meanwhile."""
        if not (found := self._query(_BLOCKS, {"series": series, "low": low, "high": high})):
            return None
        self._series_read.add(series)
        # Times count backwards for a reverse read.
        blocks = sorted(
            (-last, wide, number, -first) if reverse else (first, wide, number, last)
            for first, last, wide, number in found
        )
        overlaps, (floor, ceiling) = self._overlaps(series), (-high, -low) if reverse else (low, high)
        # Blocks may share a span of time, so each is held until no later one can come before its end.
        held: list[tuple[int, int, int, Samples]] = []
        size, next_piece = 0, 1
        for place, (start, wide, number, end) in enumerate(blocks, 1):
            horizon = start
            if block := self._block(number):
                held.append((wide, number, end, _uncovered(block.content.of_series(series), block.written, overlaps)))
                size, horizon = size + block.content.size, blocks[place][0] if place < len(blocks) else LATEST + 1
                if place < min(next_piece, len(blocks)) and size < _PIECE_BYTES:
                    continue
            held.sort(key=itemgetter(0, 1))  # as they were written, which orders equal times
            samples = Samples.join([part for *_, part in held])
            times = -samples.time if reverse else samples.time
            if len(piece := samples[(times >= floor) & (times < min(horizon, ceiling + 1))]):
                yield piece.sorted("time")[:: -1 if reverse else 1]
            if not block:
                low, high = (low, min(high, -start)) if reverse else (max(low, start), high)
                if not wide and not reverse and place > 1:  # it has expired under a slow reader
                    yield Samples.blank([low], BAD_DATA_LOST)
                return low, high
            # Pieces grow: many callers want only the first value, and the others pay for each piece.
            held = [each for each in held if each[2] >= horizon]
            floor, size, next_piece = max(floor, horizon), 0, 8 * place
        return None

    def _block(self, number: int) -> _Block | None:
        """A block never changes, so one that is kept is right also after the writer has merged it."""
        if block := self._kept.pop(number, None):
            self._kept[number] = block
            return block
        for data, count, written in self._query("SELECT data, count, written FROM blocks WHERE id = ?", [number]):
            block = _Block(OpenBlock(data, count), written)
            if len(self._series_read) > 1:
                self._kept[number] = block
                self._kept_bytes += block.content.size
        while self._kept_bytes > _KEPT_BYTES:
            self._kept_bytes -= self._kept.pop(next(iter(self._kept))).content.size
        return block

    def _overlaps(self, series: int) -> list[_Overlap]:
        query = f"SELECT written, since, coalesce(until, {LATEST}) FROM overlaps WHERE series IS NULL OR series = ?"
        return [_Overlap(*row) for row in self._query(query, [series])] if self._skips_covered else []

    def nearest(self, name: str, time: int, before: bool) -> int | None:
        pieces = self.values(name, EARLIEST, time, reverse=True) if before else self.values(name, time, LATEST)
        return next((int(piece.time[0]) for piece in pieces), None)

    def holding(self, name: str, low: int, high: int) -> Iterator[Samples]:
        """The values that held in a range: those in it, and first the one that held at its start."""
        latest = next(self.values(name, EARLIEST, low, reverse=True), None)
        before = [latest[:1]] if latest and latest.time[0] < low else []
        return chain(before, self.values(name, low, high))

    def at(self, name: str, times: Times, quality: Quality) -> Samples:
        if not len(times):
            return Samples.blank()
        if 1 < len(times) <= _FEW_TIMES:
            return Samples.join([self.at(name, time, quality) for time in times.reshape(-1, 1)])
        rising, places = np.unique(times, return_inverse=True)
        pieces = self.holding(name, int(rising[0]), int(rising[-1]))
        return aggregates.held_at(pieces, rising, self._known_until(name, rising), quality)[places]

    def aggregate(self, name: str, kind: Aggregate, edges: Times, width: int, quality: Quality) -> Samples:
        if kind is Aggregate.HELD:
            return self.at(name, edges[:-1], quality)
        reverse = edges[-1] < edges[0]
        rising = edges[::-1] + 1 if reverse else edges
        pieces = self.holding(name, int(rising[0]), int(rising[-1]) - 1)
        results = aggregates.aggregate(kind, pieces, rising, width, self._known_until(name, rising), quality)
        results = results[::-1] if reverse else results
        results.time[:] = edges[:-1]
        return results

    def _known_until(self, name: str, rising: Times) -> int:
        """A source's clock may be ahead of the gateway's."""
        if rising[-1] <= self.whole_until:
            return self.whole_until
        ahead = next(self.values(name, self.whole_until + 1, LATEST, reverse=True), None)
        return int(ahead.time[0]) if ahead else self.whole_until

    def events(self, low: int, high: int, reverse: bool = False) -> Iterator[tuple[int, AlarmEvent]]:
        sign = -1 if reverse else 1
        held: list[tuple[int, int, int, AlarmEvent]] = []
        for first, number, row in self._event_rows(low - MAX_SPAN, high, reverse):
            # A flood of events at one time fills many rows, and a page needs only the first of them.
            while held and held[0][:2] < ((-first - MAX_SPAN,) if reverse else (first, number)):
                time, _, _, event = heapq.heappop(held)
                yield sign * time, event
            for place, event in enumerate(decode_events(row)):
                if low <= (time := time_of(event)) <= high:
                    heapq.heappush(held, (sign * time, sign * number, sign * place, event))
        yield from ((sign * time, event) for time, _, _, event in sorted(held))

    def _event_rows(self, low: int, high: int, reverse: bool) -> Iterator[tuple[int, int, bytes | str]]:
        order, beyond, within = ("DESC", "<", ">=") if reverse else ("ASC", ">", "<=")
        query = (
            f"SELECT time, id, event FROM events WHERE (time, id) {beyond} (?, ?) AND time {within} ?"
            f" ORDER BY time {order}, id {order} LIMIT {_EVENT_ROWS}"
        )
        after, end = ((high + 1, 0), low) if reverse else ((low, 0), high)
        while rows := self._query(query, (*after, end)):
            yield from rows
            after = rows[-1][:2]

    def _query(self, query: str, parameters: Any = ()) -> list[Any]:
        return self._database.execute(query, parameters).fetchall()


def _uncovered(samples: Samples, written: int, overlaps: list[_Overlap]) -> Samples:
    for overlap in overlaps:
        if overlap.written > written:
            samples = samples[(samples.time < overlap.since) | (samples.time > overlap.until)]
    return samples
