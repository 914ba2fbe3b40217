"""Writes history. Each write is one transaction, so a kill or a power cut leaves the file as it was before it."""

import sqlite3
import time
from bisect import bisect_right
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np

from pipeline.config.sections.history import HistorySettings
from pipeline.formats.samples import Samples
from pipeline.history.chunk import Chunk, KeptTags
from pipeline.history.events import encode_events
from pipeline.history.overlaps import A_LITTLE, Overlaps, marks
from pipeline.history.retention import Retention, used
from pipeline.history.schema import EVENT_ROW_BYTES, FORMAT, NARROW, SCHEMA, UPGRADES, WIDE
from pipeline.model.records import GapCause
from pipeline.model.types import Slots
from pipeline.runtime.age_clock import AgeClock
from pipeline.runtime.database import Damaged, is_damage, open_database, set_aside

MERGE_BLOCKS, MERGE_VALUES, MERGE_BYTES = 128, 2**17, 2**20  # a wide lane is merged once it has any of these
_MERGE_SECONDS = 0.5  # in one write; other lanes wait for the next


class _Standing:
    """Each series' newest value. It still holds, so it is written again when its block is deleted."""

    def __init__(self) -> None:
        self._samples = Samples.blank()  # by series
        self._written = np.zeros(0, np.int64)  # of the block that has it, or 0

    def note(self, newest: Samples, written: int) -> None:
        series = newest.rows["series"]
        if (extra := int(series.max(initial=0)) + 1 - len(self._written)) > 0:
            self._samples = Samples.join([self._samples, Samples.blank(np.zeros(extra, np.int64))])
            self._written = np.pad(self._written, (0, extra))
        self._samples.rows[series], self._samples.boxed[series] = newest.rows, newest.boxed
        self._written[series] = written

    def deleted(self, until: int) -> Samples:
        return self._samples[(self._written > 0) & (self._written <= until)]


class Writer:
    """Use it from one thread at a time. A write that raises sqlite3.Error or OSError may be tried again."""

    def __init__(self, path: Path, died_at: int | None = None) -> None:
        """`died_at` is where the record stream ended, if the last publisher of this run was killed."""
        self._path, self._died_at = path, died_at
        self._database: sqlite3.Connection | None = None
        self._tags: KeptTags | None = None  # those that `_series` is for
        self._series = np.zeros(0, np.uint32)  # by slot
        self._clock: AgeClock | None = None
        self._retention = Retention(path)
        self._standing = _Standing()
        self._has_written = False
        self._floor = 0  # see Overlaps
        self._noted: list[tuple[Samples, int]] = []  # for `_standing`, once the transaction has succeeded
        self.reported_damage: tuple[int, str] | None = None  # by a reader: the file's inode, and what is wrong
        self.lacks_held_values: GapCause | None = None  # whoever gives each tag's present value again clears this

    def write(self, settings: HistorySettings, chunk: Chunk) -> int:
        """Returns the size of the file."""
        try:
            try:
                return self._write(settings, chunk)
            except Exception as error:
                if not is_damage(error):
                    raise
                self.close()
                set_aside(self._path, error)
                self._clock, self._retention = None, Retention(self._path)
                return self._write(settings, chunk)
        except BaseException:
            self.close()
            raise

    def _write(self, settings: HistorySettings, chunk: Chunk) -> int:
        if self.reported_damage:
            (inode, cause), self.reported_damage = self.reported_damage, None
            if self._path.exists() and self._path.stat().st_ino == inode:  # and not its successor
                raise Damaged(cause)
        database = self._database = self._database or open_database(self._path, FORMAT, SCHEMA, upgrades=UPGRADES)
        until, last_written, wall = database.execute("SELECT until, clock, wall FROM recording").fetchone()
        if self._has_written and not last_written:  # the file was set aside, or moved away
            self._standing, self._retention = _Standing(), Retention(self._path)
            self.lacks_held_values = GapCause.RESTART
        clock = self._clock = self._clock or AgeClock(last_written, wall)
        written, self._noted = clock.tick(settings.max_age), []
        standing = self._standing.deleted(self._retention.trim(database, settings, written))
        with database:
            database.execute("BEGIN IMMEDIATE")
            if until and not self._has_written:
                self._mark_crash(database, chunk, until, last_written)
            self._insert(database, standing, WIDE, written)
            floor = self._store_values(database, chunk, written)
            rows = [(first, written, row) for first, row in encode_events(chunk.events)]
            database.executemany("INSERT INTO events VALUES (NULL, ?, ?, ?)", rows)
            event_bytes = sum(len(row) + EVENT_ROW_BYTES for _, _, row in rows)
            database.execute(
                "UPDATE recording SET until = ?, clock = ?, wall = ?, event_bytes = event_bytes + ?",
                (None if chunk.final else chunk.ended, written, chunk.ended, event_bytes),
            )
            self._merge(database)
        self._has_written, self._floor = True, floor
        for noted in self._noted:
            self._standing.note(*noted)
        return used(database)

    def close(self) -> None:
        database, self._database, self._tags = self._database, None, None
        if database:
            database.close()

    def _mark_crash(self, database: sqlite3.Connection, chunk: Chunk, until: int, written: int) -> None:
        """Only the file knows where its record ended. The marks belong to its last write."""
        tags = chunk.tags
        wanted = set(tags.names[tags.slots].tolist())
        series = np.array([number for number, name in database.execute("SELECT * FROM series") if name in wanted], int)
        overlaps = Overlaps(database, written)
        until = overlaps.crashed_at(until, self._died_at)
        self._put(database, overlaps, Chunk(tags, began=until, ended=until), marks(np.sort(series), until + 1), written)
        if self._died_at:
            self._floor = until + 1
            chunk.leapt |= self._died_at < until - A_LITTLE  # the last publisher did not live to store that leap

    def _store_values(self, database: sqlite3.Connection, chunk: Chunk, written: int) -> int:
        kept = self._number(database, chunk.tags)
        samples, overlaps = Samples.of_many(chunk.batches, self._series), Overlaps(database, written, self._floor)
        lost_from = chunk.lost_from
        if chunk.leapt or not self._has_written:
            goes_on = chunk.leapt or self._died_at is not None
            if since := overlaps.follow_gateway(chunk, samples, goes_on):
                lost_from, self.lacks_held_values = since, None if chunk.leapt else GapCause.CLOCK
        samples = overlaps.above_floor(samples.sorted("series"))
        if lost_from:
            samples = Samples.join([marks(kept, lost_from), samples]).sorted("series")
        self._put(database, overlaps, chunk, samples, written)
        return overlaps.floor

    def _put(self, database: sqlite3.Connection, overlaps: Overlaps, chunk: Chunk, samples: Samples, at: int) -> None:
        samples = overlaps.follow_sources(chunk, samples)
        if overlaps.endings:
            self._insert(database, Samples.join(overlaps.endings).sorted("series"), WIDE, at - 1)
        overlaps.save(chunk, self._insert(database, samples, WIDE, at))

    def _number(self, database: sqlite3.Connection, tags: KeptTags) -> Slots:
        """Returns the series of the tags."""
        if tags is not self._tags:
            names = tags.names[tags.slots].tolist()
            database.executemany("INSERT OR IGNORE INTO series (name) VALUES (?)", zip(names))
            numbers = dict(database.execute("SELECT name, id FROM series"))
            self._series = np.zeros(len(tags.names), np.uint32)
            self._series[tags.slots] = [numbers[name] for name in names]
            self._tags = tags
        return self._series[tags.slots].astype(np.intp)

    def _insert(self, database: sqlite3.Connection, samples: Samples, width: int, written: int) -> Samples:
        """The samples are in the order of their series. Returns the last of each."""
        series, times = samples.rows["series"], samples.time
        ends = np.flatnonzero(np.diff(series, append=-1))
        self._noted.append((newest := samples[ends], written))
        lanes, firsts = np.unique(series[ends] // width, return_index=True)
        starts = np.append(0, ends + 1)[firsts]
        present = np.bitwise_or.reduceat(1 << series[ends] % NARROW, firsts)
        columns = (lanes, present, np.minimum.reduceat(times, starts), np.maximum.reduceat(times, starts))
        heads = zip(*(column.tolist() for column in columns), strict=True)
        blocks = [samples[start:end] for start, end in pairwise([*starts.tolist(), len(samples)])]
        database.executemany(
            "INSERT INTO blocks VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)",
            [(width, *head, written, len(block), block.encode()) for head, block in zip(heads, blocks, strict=True)],
        )
        return newest

    def _merge(self, database: sqlite3.Connection) -> None:
        deadline = time.monotonic() + _MERGE_SECONDS
        full = database.execute(
            "SELECT lane FROM blocks WHERE width = ? GROUP BY lane"
            " HAVING count(*) >= ? OR sum(count) >= ? OR sum(length(data)) >= ? ORDER BY count(*) DESC",
            (WIDE, MERGE_BLOCKS, MERGE_VALUES, MERGE_BYTES),
        )
        for (lane,) in full.fetchall():
            where = "FROM blocks WHERE width = ? AND lane = ?"
            blocks = database.execute(f"SELECT written, data, count {where} ORDER BY id", (WIDE, lane)).fetchall()
            database.execute(f"DELETE {where}", (WIDE, lane))
            for alike in _between_overlaps(database, lane, blocks):
                samples = Samples.join([Samples.decode(data, count) for _, data, count in alike])
                self._insert(database, samples.sorted("series"), NARROW, alike[-1][0])
            if time.monotonic() > deadline:
                break


def _between_overlaps(
    database: sqlite3.Connection, lane: int, blocks: list[tuple[int, bytes, int]]
) -> list[list[tuple[int, bytes, int]]]:
    """A block is covered by when it was written, so one that is covered must not be merged with one that covers it."""
    query = "SELECT DISTINCT written FROM overlaps WHERE series IS NULL OR series BETWEEN ? AND ? ORDER BY written"
    borders = [written for (written,) in database.execute(query, (lane * WIDE, (lane + 1) * WIDE - 1))]
    return [list(alike) for _, alike in groupby(blocks, lambda block: bisect_right(borders, block[0]))]
