"""Gathers the record stream on the event loop, and hands it in chunks to one thread that writes them.

A chunk stays in memory until it is written, so a file that cannot be written for a while loses nothing.
"""

import asyncio
import logging
import sqlite3
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.config.plan import Plan
from pipeline.history.chunk import Chunk, KeptTags, now, with_history
from pipeline.history.overlaps import A_LITTLE
from pipeline.history.schema import history_path
from pipeline.model import status
from pipeline.model.records import AlarmChanged, Gap, GapCause, Record, TagList, TagsChanged, Values
from pipeline.model.types import Mask
from pipeline.publisher.history_access import HistoryReader, HistoryStore, UnreadableHistory
from pipeline.publisher.hub import Hub, Surface
from pipeline.runtime.database import is_damage
from pipeline.runtime.tasks import Tasks

if TYPE_CHECKING:
    from pipeline.history.writer import Writer

log = logging.getLogger(__name__)

WRITE_AT = 1_000_000  # waiting values that are written without waiting for `flush`
MAX_WAITING = 3_000_000  # values, while the file cannot be written
_EVENT_WEIGHT = 50  # an event takes about the memory of so many values
_BATCH_WEIGHT = 30  # and a batch, beside its values
_FLOOD = 2000  # events; fewer take less time than a second write would
_IDLE = 60.0  # seconds between writes while nothing changes: they note that the values held, and let old ones expire


class History(Surface, HistoryStore):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self.path = history_path(hub.plan.settings.state_dir)
        self._chunk = Chunk(KeptTags(np.zeros(0, object), np.zeros(0, object)))  # the one that takes records
        self._closed: deque[Chunk] = deque()  # those that wait to be written
        self._waiting = self._stored = self._lost = self._bytes = 0
        self._dropping = self._stopped = False
        self._error = ""
        self._died_at: int | None = None
        self._whole_until: int | None = None
        self._reached, self._clock_offset = _read_clock()  # the first is its latest reading since it last leapt
        self._set_back = False  # the record stream has yet to hear of it
        self._writer: Writer | None = None
        self._thread = ThreadPoolExecutor(1, "history")  # it starts with its first job
        self._lock = asyncio.Lock()
        self._tasks = Tasks()
        self._timer: asyncio.TimerHandle | None = None
        self._due = 0.0

    async def prepare(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.hub.stream.subscribe(self)
        self.hub.queries["flush_history"] = self.flush
        if len(self._chunk.tags.slots):  # or the first write and read would hold the loop while they load
            for part in ("writer", "reader"):
                import_module(f"{__package__}.{part}")

    async def stop(self) -> None:
        self._notice_leap()
        if self._set_back:
            self._resume(GapCause.CLOCK)
        self.hub.stream.unsubscribe(self)
        self._stopped = True
        if self._writer or self._waiting:
            self._chunk.final = True
            self._close_chunk(always=True)
            await self._write()
        if unwritten := sum(map(len, self._closed)):
            log.error("%d values and events are lost, since %s cannot be written", unwritten, self.path)
        await self._tasks.cancel()
        if self._timer:
            self._timer.cancel()
        if self._writer:
            self._thread.submit(self._writer.close)
        self._thread.shutdown(wait=False)

    def state(self) -> dict[str, Any]:
        if not (tags := len(self._chunk.tags.slots)) and not self._writer:
            return {}
        figures = {"stored": self._stored, "lost": self._lost, "bytes": self._bytes, "error": self._error}
        return {"history": {"tags": tags, **figures}}

    def wants(self, tags: TagList, plan: Plan) -> Mask:
        return with_history(tags.specs) & tags.names.astype(np.bool_)

    def take(self, record: Record) -> None:
        self._notice_leap()
        match record:
            case Values(batch):
                if self._admit(_BATCH_WEIGHT + len(batch) + sum(map(len, batch.boxed.values())) // 4, len(batch)):
                    self._chunk.batches.append(batch)
            case AlarmChanged(event):
                if event["change"] != "refresh" and self._admit(_EVENT_WEIGHT, 1):
                    self._chunk.events.append(event)
            case TagsChanged(tags):
                self._mark_removed(tags)
                self._close_chunk()
                self._chunk.tags = KeptTags(tags.names, tags.specs)
            case Gap(GapCause.CLOCK):
                self._close_chunk()
            case Gap(GapCause.RESTART, since) if since:
                self._died_at = since // 1000
            case Gap(values=values):
                self._lost += values or 0

    async def flush(self, events: bool = True) -> None:
        self._notice_leap()
        events = events or len(self._chunk.events) < _FLOOD
        asked, may_wait = now(), 0 if events else _EVENT_WEIGHT * len(self._chunk.events)
        if not self._error and (self._waiting > may_wait or self._lock.locked()):
            await asyncio.shield(self._tasks.spawn(self._write(events=events)))
        self._whole_until = None if self._error else asked

    @contextmanager
    def reading(self) -> Iterator[HistoryReader]:
        """A file in which the reader meets damage is set aside."""
        from pipeline.history.reader import reading

        inode = self.path.stat().st_ino if self.path.exists() else 0
        try:
            with reading(self.path, self._whole_until) as reader:
                yield reader
        except UnreadableHistory as error:
            if error.__cause__ and is_damage(error.__cause__):
                self._loop.call_soon_threadsafe(self._report_damage, inode, str(error.__cause__))
            raise

    def _report_damage(self, inode: int, cause: str) -> None:
        self._open_writer().reported_damage = inode, cause
        self._write_in(0)

    def _open_writer(self) -> "Writer":
        from pipeline.history.writer import Writer

        self._writer = self._writer or Writer(self.path, self._died_at)
        return self._writer

    def _mark_removed(self, tags: TagList) -> None:
        """The file has BadOutOfService for a tag that a reload removed. The stream's marks are its last two batches."""
        batches = self._chunk.batches
        for at in range(max(len(batches) - 2, 0), len(batches)):
            batch = batches[at]
            removed = (batch.status == status.BAD_NODE_ID_UNKNOWN) & (tags.names[batch.slots] == "")
            batches[at] = replace(batch, status=np.where(removed, np.uint32(status.BAD_OUT_OF_SERVICE), batch.status))

    def _notice_leap(self) -> None:
        """No value held through the time that a clock leaps over, or back through. Small steps back add up."""
        present, offset = _read_clock()
        leap, self._clock_offset = offset - self._clock_offset, offset
        if abs(leap) <= A_LITTLE and self._reached - present <= A_LITTLE:
            self._reached = max(self._reached, present)
            return
        left_at, self._reached = max(self._reached, present - leap), present
        if self._writer or self._waiting:
            if present < left_at:
                self._set_back = True
                self.hub.stream.clock_left(left_at * 1000)
            self._close_chunk(ended=left_at)
            if not self._dropping:
                self._chunk.lost_from, self._chunk.began = self._chunk.lost_from or left_at, left_at
                self._close_chunk(ended=left_at)
                self._loop.call_soon(self._resume, GapCause.RESTART)
            self._chunk.leapt = True

    def _resume(self, cause: GapCause) -> None:
        """Each tag's present value ends the gap."""
        if not self._stopped and not self._dropping:
            self._notice_leap()
            cause, self._set_back = GapCause.CLOCK if self._set_back else cause, False
            self.hub.stream.resume(self, Gap(cause, None, self._reached * 1000, 0))

    def _admit(self, weight: int, count: int) -> bool:
        if not self._dropping and self._waiting > MAX_WAITING:
            self._drop_from_now("the disk does not keep up")
        if self._dropping:
            self._lost += count
            return False
        if self._chunk.weight >= WRITE_AT:
            self._close_chunk()
        chunk = self._chunk
        if not chunk.weight:
            chunk.began = self._reached
            if not self._error:
                self._write_in(self.hub.plan.settings.history.flush if self._waiting < WRITE_AT else 0)
        chunk.weight += weight
        self._waiting += weight
        return True

    def _drop_from_now(self, cause: str) -> None:
        self._close_chunk()
        self._chunk.lost_from = self._chunk.began = self._reached
        self._close_chunk()
        self._dropping, self._error = True, self._error or cause
        log.error("history loses values, since it has no more memory for them and %s cannot take them", self.path)

    def _close_chunk(self, always: bool = False, ended: int | None = None) -> None:
        chunk = self._chunk
        if always or chunk.weight or chunk.lost_from:
            chunk.ended = ended or self._reached
            chunk.began = chunk.began if chunk.weight else chunk.ended
            self._closed.append(chunk)
            self._chunk = Chunk(chunk.tags)

    def _close_without_events(self) -> None:
        chunk, weight = self._chunk, _EVENT_WEIGHT * len(self._chunk.events)
        if chunk.weight > weight or chunk.lost_from:
            self._close_chunk()
            self._chunk = Chunk(chunk.tags, events=chunk.events, began=self._reached, weight=weight)
            chunk.events, chunk.weight = [], chunk.weight - weight

    def _write_in(self, seconds: float) -> None:
        """A write that is due sooner stays so."""
        if self._timer:
            if self._due <= self._loop.time() + seconds:
                return
            self._timer.cancel()
        self._due = self._loop.time() + seconds
        self._timer = self._loop.call_later(seconds, self._write_due)

    def _write_due(self) -> None:
        self._timer = None
        self._notice_leap()
        self._tasks.spawn(self._write(even_nothing=True))

    async def _write(self, even_nothing: bool = False, events: bool = True) -> None:
        async with self._lock:
            if not await self._write_closed():
                return
            self._notice_leap()
            if self._chunk.events and not events:
                self._close_without_events()  # the timer stays, for them
            else:
                self._close_chunk(always=even_nothing and not self._stopped)
                if self._timer and self._closed:
                    self._timer.cancel()
                    self._timer = None
            if not await self._write_closed():
                return
            self._write_in(_IDLE)
            if self._error:
                log.info("history is recorded again")
            writer = self._open_writer()
            cause = writer.lacks_held_values or (GapCause.NO_ROOM if self._dropping else None)
            self._error, self._dropping, writer.lacks_held_values = "", False, None
            if cause:
                self._resume(cause)
            if self._waiting:
                self._write_in(self.hub.plan.settings.history.flush)

    async def _write_closed(self) -> bool:
        while self._closed:
            chunk, settings = self._closed[0], self.hub.plan.settings.history
            try:
                self._bytes = await asyncio.wrap_future(self._thread.submit(self._open_writer().write, settings, chunk))
            except (sqlite3.Error, OSError) as error:
                if not self._error:
                    log.error("history has stopped, and resumes once %s can be written: %s", self.path, error)
                self._error = str(error)
                self._write_in(settings.flush)
                return False
            except Exception:
                log.exception("history could not store %d values and events", len(chunk))
                self._lost += len(chunk)
                self._chunk.lost_from, self._dropping = chunk.began, True
            else:
                self._stored += len(chunk)
            self._waiting -= self._closed.popleft().weight
        return True


def _read_clock() -> tuple[int, int]:
    """The time, and how far it is from a clock that nobody can set. A step cannot fall between the two."""
    return (present := now()), present - time.monotonic_ns() // 1000
