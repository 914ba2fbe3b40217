"""Keeps reads true when a clock is set back, and so passes through times that the file already has.

What is written later covers what was written earlier for the same times: a read gives the later values, and ends on
the newest. Nothing is deleted, and only times that the clock really passes again stay covered. So a gateway that
starts in the year 2000, and is put right a minute later, has all its history again.

The record stream keeps order within one run of the publisher. Only the file knows of the runs before.
"""

import logging
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import repeat

import numpy as np

from pipeline.formats.samples import Samples
from pipeline.history.chunk import Chunk
from pipeline.model.status import BAD, BAD_DATA_LOST
from pipeline.model.types import Slots, Times
from pipeline.publisher.history_access import LATEST

log = logging.getLogger(__name__)

A_LITTLE = 2 * 10**6  # a clock that is set by less than this has not leapt
_BRIEFLY = 60 * 10**6  # a restart that takes no longer stays within its overlap


def marks(series: Slots, times: Times | int) -> Samples:
    """They end the last values of tags, which would otherwise seem to hold on."""
    samples = Samples.blank(np.broadcast_to(times, len(series)), BAD_DATA_LOST)
    samples.rows["series"] = series
    return samples


class Overlaps:
    """For one write, within its transaction."""

    def __init__(self, database: sqlite3.Connection, written: int, floor: int = 0) -> None:
        self._database, self._written = database, written
        self.floor = floor  # the earliest time of this pass, if an earlier pass has the times before it
        self._wall, self._furthest, ahead = database.execute("SELECT wall, furthest, ahead FROM recording").fetchone()
        # The series whose last time was in the future at the last write, and those times.
        self._series, self._ahead = np.frombuffer(ahead and zlib.decompress(ahead), "<i8").reshape(2, -1)
        # Marks that end earlier stretches of time. Store them as written just before this write, which may cover them.
        self.endings: list[Samples] = []

    def crashed_at(self, until: int, died_at: int | None) -> int:
        """The record stream may have ended before the last write. If it seems to by much, the clock was set back."""
        if not died_at or not until - _BRIEFLY < died_at < until:
            return until
        query = (
            "SELECT data, count FROM blocks WHERE id IN (SELECT id FROM blocks WHERE last > ? AND first <= ?)"
            " AND written >= (SELECT coalesce(max(written), 0) FROM overlaps WHERE series IS NULL)"
        )
        stored = (Samples.decode(*block).time for block in self._database.execute(query, (died_at, until)))
        return max((int(times.max(initial=died_at, where=times <= until)) for times in stored), default=died_at)

    def follow_gateway(self, chunk: Chunk, samples: Samples, goes_on: bool) -> int | None:
        """After a start or a leap. Returns the time from which all tags are covered, if the clock is behind.

        `goes_on` says that the gateway ran on, so that samples from before the last write are no sign of a wrong clock.
        """
        earliest = chunk.began - (A_LITTLE if chunk.leapt else _BRIEFLY)
        since = int(samples.time.min(initial=chunk.began, where=samples.time > earliest)) - 1
        began = chunk.began if goes_on else since + 1
        if not chunk.leapt and 0 <= began - self._wall <= _BRIEFLY:
            return None
        hidden = self._close(began)
        if self._furthest <= began:
            if chunk.leapt or self._furthest > self._wall or hidden:
                self.floor = since + 1
            self._cover([(series, self._written, since, None, 0) for series in hidden])
            self.endings.append(marks(np.array(hidden, np.intp), since - 1))
            kept = ~np.isin(self._series, hidden)
            self._series, self._ahead = self._series[kept], self._ahead[kept]
            return None
        self._cover([(None, self._written, since, None, 0)])
        self._series = self._ahead = np.zeros(0, np.int64)
        self.floor = since + 1
        behind = (self._furthest - began) / 1e6
        log.warning("the clock is %.0f s behind the history. New values cover the old ones of the same times", behind)
        return since

    def _close(self, began: int) -> list[int]:
        """Ends the open overlaps where the clock left them. Returns the series with covered values after `began`."""
        end = self._wall + 1
        opened = self._database.execute("SELECT series, written, lead FROM overlaps WHERE until IS NULL").fetchall()
        if not opened:
            return []
        self._database.execute("UPDATE overlaps SET until = ? + lead WHERE until IS NULL", [end])
        # Old values show from here on, and the marks of these series stand further ahead.
        self.endings.append(marks(self._series, end))
        borders: dict[int | None, list[int]] = defaultdict(list)
        for series, written, lead in opened:
            borders[series].append(written)
            if lead:
                self.endings.append(marks(np.array([series]), end + lead))
        # What was stored ahead of the clock covers the older values of its times too, or the two would mingle.
        stretches: dict[tuple[int, int], tuple[int, int]] = {}
        hidden, ahead = set(), dict(zip(self._series.tolist(), self._ahead.tolist(), strict=True))
        oldest = min(written for _, written, _ in opened)
        for series, written, first, last in self._spans(end, oldest, began):
            own = borders[None] + borders[series]
            if last > max(began, ahead.get(series, 0) + 1) and written < max(own, default=0):
                hidden.add(series)
            if border := max((each for each in own if each <= written), default=0):
                low, high = stretches.get((series, border), (first, last))
                stretches[series, border] = min(low, first), max(high, last)
        if rows := [(*key, first - 1, last + 1, 0) for key, (first, last) in stretches.items()]:
            self._cover(rows)
            numbers, _, firsts, lasts, _ = np.array(rows).T
            self.endings += [marks(numbers, firsts), marks(numbers, lasts)]
        return sorted(hidden)

    def _spans(self, after: int, oldest: int, began: int) -> Iterator[tuple[int, int, int, int]]:
        """For each series in each block: its number, when it was written, and its first and last time after a time."""
        query = (
            "SELECT written, data, count FROM blocks WHERE id IN"
            " (SELECT id FROM blocks WHERE last > ?1 AND (written >= ?2 OR last > ?3))"
        )
        for written, data, count in self._database.execute(
            query, (after, oldest, LATEST if self._furthest > began else began)
        ):
            samples = Samples.decode(data, count)
            rows = samples.rows[samples.time > after]
            numbers, starts = np.unique(rows["series"], return_index=True)
            firsts, lasts = (ends.reduceat(rows["time"], starts).tolist() for ends in (np.minimum, np.maximum))
            yield from zip(numbers.tolist(), repeat(written), firsts, lasts)

    def _cover(self, rows: Iterable[tuple[int | None, int, int, int | None, int]]) -> None:
        self._database.executemany("INSERT INTO overlaps VALUES (?, ?, ?, ?, ?)", rows)

    def above_floor(self, samples: Samples) -> Samples:
        """Values that were on their way during a leap must not land among those of an earlier pass."""
        if self.floor and len(low := np.flatnonzero(samples.time < self.floor)):
            self.floor = int(_move_up(samples, low, self.floor).max()) + 1
        return samples

    def follow_sources(self, chunk: Chunk, samples: Samples) -> Samples:
        """Puts the times of tags whose source is, or was, ahead of the gateway in order. Samples are by series."""
        if not len(self._series):
            return samples
        series, times = samples.rows["series"], samples.time
        place = np.minimum(self._series.searchsorted(series), len(self._series) - 1)
        last = self._ahead[place]
        late = (self._series[place] == series) & (times <= last)
        far = np.flatnonzero(late & (times < last - A_LITTLE) & (samples.rows["status"] < BAD))
        set_back, firsts = np.unique(series[far], return_index=True)
        nudged = np.flatnonzero(late & ~np.isin(series, set_back))
        _move_up(samples, nudged, last[nudged] + 1)
        if not len(set_back):
            return samples
        self.endings.append(marks(set_back, last[far[firsts]] + 1))
        since = np.maximum(times[far[firsts]], chunk.began - _BRIEFLY) - 1
        leads = np.maximum(since - chunk.began, 0)
        self._cover(zip(set_back.tolist(), repeat(self._written), since.tolist(), repeat(None), leads.tolist()))
        return Samples.join([marks(set_back, since), samples]).sorted("series")

    def save(self, chunk: Chunk, newest: Samples) -> None:
        """`newest` has the last sample of each series in the chunk."""
        ahead = newest.rows[newest.time > chunk.ended]
        still = self._ahead > chunk.ended
        if still.any():
            still &= ~np.isin(self._series, newest.rows["series"])
        pairs = np.hstack([(self._series[still], self._ahead[still]), (ahead["series"], ahead["time"])]).astype("<i8")
        packed = zlib.compress(pairs[:, pairs[0].argsort()].tobytes(), 1) if pairs.size else b""
        self._database.execute("UPDATE recording SET furthest = max(furthest, ?), ahead = ?", (chunk.ended, packed))


def _move_up(samples: Samples, rows: Slots, to: Times | int) -> Times:
    """Gives some rows times from `to` on, and keeps the order of each series. Returns those times."""
    series, times = samples.rows["series"], samples.time
    times[rows] = to + np.arange(len(rows)) - series[rows].searchsorted(series[rows])
    return times[rows]
