"""The stream between the oldest cursor and the newest entry.

- An entry is written only once some output has left one unconfirmed for `flush`. Then all that waits is written.
- Nothing here waits for the disk on the event loop, and a disk that fails stops no output that keeps up.
- What has to make room is simply gone. A cursor finds the hole by the totals, as it finds one left by damage.
"""

import asyncio
import errno
import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

from pipeline.config.sections.spool import SpoolSettings
from pipeline.model.output import Position
from pipeline.outputs.spool import blocks
from pipeline.outputs.spool.entries import Content, Entry, LayoutId, Stamp
from pipeline.outputs.spool.layouts import LayoutFiles
from pipeline.outputs.spool.ledger import Account, Ledger, LedgerFiles
from pipeline.outputs.spool.room import Room
from pipeline.outputs.spool.segments import Bookmark, Segment, Segments
from pipeline.runtime.age_clock import AgeClock
from pipeline.runtime.tasks import Tasks

log = logging.getLogger(__name__)

MAX_MEMORY = 2**26  # bytes of entries, which only a disk that fails or hangs lets gather
_BLOCK_MEMORY = 2**21
_SEGMENT_BYTES, _SEGMENT_SECONDS, _SEGMENTS = 2**24, 3600, 16  # a limit takes away a sixteenth at most
_PAGE = 4096  # bytes that a file takes at least
_POSITIONS_OF_A_RUN = 2**38
_READ_ENTRIES = 1000
_LOOK_EVERY = 60.0  # seconds, for what has grown too old while nothing is written


class Spool:
    def __init__(self, directory: Path, settings: SpoolSettings) -> None:
        """Reads the directory, and raises UserError if a newer version wrote it."""
        self.settings = settings
        self.error = ""  # why the disk cannot be written
        self.layouts = LayoutFiles(directory)
        self._directory = directory
        self._files = LedgerFiles(directory)
        saved = self._files.load()
        self._segments = Segments(directory)
        self.ledger = ledger = saved or _ledger_for(self._segments.all)
        self._written = self._segments.all[-1].last.after if self._segments.all else Stamp(0, 0, {})
        for name, total in self._written.totals.items():
            if account := ledger.accounts.get(name):
                account.written_total = max(account.written_total, total)
        start = max(ledger.next_start, self._written.position + 1, time.time_ns() // 1000)
        ledger.next_start, ledger.time = start + _POSITIONS_OF_A_RUN, max(ledger.time, self._written.time)
        self._offered = {name: max(a.total, a.written_total, a.dropped_total) for name, a in ledger.accounts.items()}
        self.head = Stamp(start, ledger.time, {})
        self._clock = AgeClock(
            max([ledger.age, *(each.last.age for each in self._segments.all)]),
            ledger.age_wall or time.time_ns() // 1000,
        )
        self._room = Room(directory)
        self._limit = settings.max_size
        self._memory: deque[tuple[Entry, int, float]] = deque()  # with its bytes, and when it came
        self._memory_bytes = 0
        self._timer: asyncio.TimerHandle | None = None
        self._due = asyncio.Event()
        self._saving = asyncio.Lock()
        self._unsaved = True  # the ledger, by more than its cursors
        self._moved = False  # a cursor has, since the ledger was last synced
        self._looked = 0.0
        self._tasks = Tasks()

    def start(self) -> None:
        self._tasks.spawn(self._keep_saving())

    async def stop(self) -> None:
        """Write all that waits."""
        await self.save(everything=True)
        await self.abandon()

    async def abandon(self) -> None:
        if self._timer:
            self._timer.cancel()
        async with self._saving:
            await self._tasks.cancel()

    def serve(self, outputs: Collection[str]) -> None:
        """From now on entries are for these. Any other keeps the backlog that it has."""
        self._offered |= self.head.totals
        position, now = self.head.position, time.time_ns()
        for name in outputs:
            self.account(name).removed_at = None
        for name, account in list(self.ledger.accounts.items()):
            if name not in outputs and account.removed_at is None:
                account.removed_at = position
            elif name not in outputs and not self.backlog(name) and now - account.time > self.settings.max_age * 1e9:
                del self.ledger.accounts[name], self._offered[name]
        self.head = self.head._replace(totals={name: self.offered(name) for name in outputs})
        self.save_soon()

    def account(self, name: str) -> Account:
        if name not in self.ledger.accounts:
            self.ledger.accounts[name], self._offered[name] = Account(self.head.position, time.time_ns()), 0
        return self.ledger.accounts[name]

    def append(self, content: Content, counts: Mapping[str, int], now: int) -> None:
        before, totals = self.head, dict(self.head.totals)
        for name, count in counts.items():
            account = self.ledger.accounts[name]
            if totals[name] == account.total:
                account.position, account.time = before.position, max(account.time, before.time)
                account.waiting_since = now
            totals[name] += count
        self.head = Stamp(before.position + 1, now, totals)
        size = blocks.memory_of(content)
        self._memory.append((Entry(before, self.head, self.ledger.layout, content), size, time.monotonic()))
        self._memory_bytes += size
        self._room.came(size)
        if self._memory_bytes > MAX_MEMORY // 4 and not self.error:
            self._due.set()
        while self._memory_bytes > MAX_MEMORY and len(self._memory) > 1:
            if (oldest := self._forget_oldest()).after.position > self._written.position:
                self._write_off(oldest.after, "the spool cannot be written")
        if not self._timer:
            self._watch_oldest()

    async def read(self, position: Position, bookmark: Bookmark | None) -> tuple[list[Entry], Bookmark | None]:
        """Some of the first entries that are still there after a position."""
        while position < min(self._written.position, self._memory_start):
            written = self._written
            entries, bookmark = await asyncio.to_thread(self._segments.read, position, bookmark)
            if entries:
                return entries, bookmark
            if written is self._written:
                break
        skipped = max(position - self._memory_start, 0)
        return [entry for entry, _, _ in islice(self._memory, skipped, skipped + _READ_ENTRIES)], bookmark

    def confirm(self, name: str, stamp: Stamp, total: int, layout: LayoutId) -> None:
        account = self.account(name)
        was_written = account.position < self._written.position
        account.position, account.time, account.total, account.layout = stamp.position, stamp.time, total, layout
        self._forget_through(self._needed_from())
        if was_written or self.ledger.writing:
            self._moved = True
            with suppress(OSError):  # the next save tells of it
                self._files.note(self.ledger.encode())

    def offered(self, name: str) -> int:
        return self.head.totals.get(name, self._offered.get(name, 0))

    def backlog(self, name: str) -> int:
        account = self.ledger.accounts[name]
        return self.offered(name) - max(account.total, account.dropped_total)

    def save_soon(self) -> None:
        self._unsaved = True
        self._due.set()

    def tick(self) -> None:
        """Once a second."""
        self._room.tick()
        every = min(_LOOK_EVERY, self.settings.max_age / _SEGMENTS)
        if self.ledger.writing or self.error:
            every = min(every, self.settings.flush)
        elif not self._segments.all:
            return
        if time.monotonic() - self._looked > every:
            self._due.set()

    @property
    def size(self) -> int:
        return self._segments.size

    @property
    def limit(self) -> int:
        return self._limit

    def seconds_of_room(self) -> float:
        """Until the size limit is reached, at the present rate of changes."""
        return self._room.seconds_for(self._limit - self.size)

    @property
    def _memory_start(self) -> Position:
        return self._memory[0][0].before.position if self._memory else self.head.position

    def _forget_oldest(self) -> Entry:
        entry, size, _ = self._memory.popleft()
        self._memory_bytes -= size
        return entry

    def _forget_through(self, position: Position) -> None:
        while self._memory and self._memory[0][0].after.position <= position:
            self._forget_oldest()

    def _backlogs(self) -> list[tuple[Position, Position]]:
        """The stretches of the stream that somebody still needs."""
        waiting = (account for name, account in self.ledger.accounts.items() if self.backlog(name))
        return [(account.position, account.removed_at or self.head.position) for account in waiting]

    def _needed_from(self) -> Position:
        """What is in memory up to there can be forgotten."""
        starts = (start for start, end in self._backlogs() if end > self._written.position)
        return min(starts, default=self.head.position)

    def _unwritten(self) -> list[tuple[Entry, int, float]]:
        after = max(self._written.position, self._needed_from())
        return list(islice(self._memory, max(after - self._memory_start, 0), None))

    def _watch_oldest(self) -> None:
        self._timer = None
        if unwritten := self._unwritten():
            left = unwritten[0][2] + self.settings.flush - time.monotonic()
            if left <= 0:
                self._due.set()
            self._timer = asyncio.get_running_loop().call_later(
                left + 0.001 if left > 0 else self.settings.flush, self._watch_oldest
            )

    async def _keep_saving(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            try:
                await self.save()
            except Exception:
                log.exception("the spool could not be saved")

    async def save(self, everything: bool = False) -> None:
        async with self._saving:
            self._looked = time.monotonic()
            try:
                await self._save(everything)
            except OSError as error:
                if not self.error:
                    log.error("the spool in %s cannot be written: %s", self._directory, error.strerror)
                self.error = f"the spool cannot be written: {error.strerror}"
            else:
                self.error = ""

    async def _save(self, everything: bool) -> None:
        ledger, settings = self.ledger, self.settings
        unwritten = self._unwritten()
        overdue = unwritten and time.monotonic() - unwritten[0][2] >= settings.flush
        entries = [e for e, _, _ in unwritten] if everything or overdue or self._memory_bytes > MAX_MEMORY // 4 else []
        was_writing = ledger.writing
        behind = any(each.removed_at is None and each.total < each.written_total for each in ledger.accounts.values())
        ledger.writing = bool(entries) or behind
        ledger.age, ledger.age_wall = self._clock.tick(settings.max_age), self._clock.wall
        self._limit = await asyncio.to_thread(self._room.limit, self.size, settings.max_size)
        try:
            if entries and not was_writing:
                with suppress(OSError):
                    self._files.note(self.ledger.encode())
            await self._write(entries)
            if self._unsaved or everything:
                await self._with_room(self.layouts.save)
                await self._save_ledger(last=everything)
        finally:
            await self._tidy(sync=self._moved or was_writing != ledger.writing)

    async def _write(self, entries: Sequence[Entry]) -> None:
        if not entries:
            return
        await self._with_room(self.layouts.save)
        age, most_age = self.ledger.age, int(min(_SEGMENT_SECONDS, self.settings.max_age / _SEGMENTS) * 1e6)
        most_bytes, earlier = min(_SEGMENT_BYTES, max(self._limit // _SEGMENTS, _PAGE)), self._written.position
        full = "the spool is full" if self._limit >= self.settings.max_size else "the disk is full"
        for run in blocks.runs_of(entries, min(_BLOCK_MEMORY, 4 * most_bytes)):
            block = await asyncio.to_thread(blocks.encode_block, run, age)
            while self._segments.all and self.size + len(block) > self._limit:
                await self._drop_oldest(full)
            await self._with_room(partial(self._segments.append, run, block, age, most_bytes, most_age))
            self._room.written(sum(blocks.memory_of(entry.content) for entry in run), len(block))
            self._written = run[-1].after
            for name, total in self._written.totals.items():
                self.ledger.accounts[name].written_total = total
        # The newest stay for one more round, so that an output that is only a moment behind reads no disk.
        self._forget_through(earlier)

    async def _with_room(self, write: Callable[[], None]) -> None:
        while True:
            try:
                return await asyncio.to_thread(write)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._segments.all:
                    self._segments.end_file()
                    raise
            await self._drop_oldest("the disk is full")

    async def _drop_oldest(self, why: str) -> None:
        oldest = self._segments.all[0]
        self._write_off(oldest.last.after, why)
        await asyncio.to_thread(self._segments.delete, lambda segment: segment is oldest)

    def _write_off(self, stamp: Stamp, why: str) -> None:
        for name, total in stamp.totals.items():
            account = self.ledger.accounts.get(name)
            if account and total > max(account.total, account.dropped_total):
                if account.dropped_total <= account.total:
                    fields = {"event": "spool_loss", "output": name}
                    log.error("output %s is losing its oldest records: %s", name, why, extra={"fields": fields})
                account.dropped_total, account.dropped_time = total, stamp.time

    async def _save_ledger(self, last: bool) -> None:
        self._unsaved = False
        self.ledger.time = self.head.time
        if last:
            self.ledger.writing = self.ledger.running
        try:
            await self._with_room(partial(self._files.save, self.ledger.encode()))
        except OSError:
            self._unsaved = True
            with suppress(OSError):
                self._files.note(self.ledger.encode())
            raise

    async def _tidy(self, sync: bool) -> None:
        """Delete what is too old, and what nobody needs."""
        too_old = self.ledger.age - self.settings.max_age * 1e6
        while self._segments.all and self._segments.all[0].last.age < too_old:
            self._forget_through(self._segments.all[0].last.after.position)
            await self._drop_oldest("they have waited longer than spool.max_age")
            sync = True
        backlogs = self._backlogs()

        def unneeded(segment: Segment) -> bool:
            first, last = segment.first.before.position, segment.last.after.position
            return not any(start < last and first < end for start, end in backlogs)

        if sync or any(map(unneeded, self._segments.all)):  # the cursors first, or a power cut would fake a loss
            self._moved = False
            with suppress(FileNotFoundError):
                self._files.note(self.ledger.encode())
            await asyncio.to_thread(self._files.sync)
            await asyncio.to_thread(self._segments.delete, unneeded)
        in_use = {
            self.ledger.layout,
            *(e.layout for e, _, _ in self._memory),
            *(s.last.layout for s in self._segments.all),
        }
        in_use.update(account.layout for account in self.ledger.accounts.values())
        await asyncio.to_thread(self.layouts.keep_only, in_use)


def _ledger_for(segments: Sequence[Segment]) -> Ledger:
    """For a new spool, or one that has lost its ledger. Every output then starts at the oldest block."""
    if not segments:
        return Ledger()
    last = segments[-1].last
    accounts: dict[str, Account] = {}
    for segment in segments:
        for name, total in segment.first.before.totals.items():
            accounts.setdefault(name, Account(0, segment.first.before.time, total))
    return Ledger(running=True, writing=True, layout=last.layout, age=last.age, accounts=accounts)
