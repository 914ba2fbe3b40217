"""Which of a consumer's tags have changed since it last took them.

A tag waits at most once, and its value is read when it is taken. So a slow consumer gets the latest value, and
costs no more memory than a fast one.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from pipeline.model.batch import Batch
from pipeline.model.columns import distinct
from pipeline.model.selection import name_test
from pipeline.model.status import BAD_WAITING_FOR_INITIAL_DATA
from pipeline.model.table import TagTable, grown
from pipeline.model.types import Slots
from pipeline.runtime.turns import stand_in_line

PIECE = 5000  # tags that are handled before the event loop gets a turn


def tag_filter(patterns: Sequence[str], names: Iterable[str] = ()) -> Callable[[str], object]:
    exact = set(names)
    if not patterns:
        return exact.__contains__
    matches = name_test(*patterns)
    return (lambda name: name in exact or matches(name)) if exact else matches


class DirtyTagQueue:
    def __init__(self, table: TagTable, wants: Callable[[str], object]) -> None:
        self.waiting = 0
        self.coalesced = 0
        self._names = table.names  # as before the next reload, which replaces the column
        self._removed: dict[int, str] = {}  # a removed tag is told once more after losing its name
        self._table, self._wants = table, wants
        self.wanted = self._dirty = np.zeros(0, np.bool_)
        self._unjudged: deque[Slots | range] = deque()
        self._untried_aliases: list[str] = []
        self._queue: deque[Slots] = deque()
        self._due = asyncio.Event()
        self.follow(range(len(table)))

    def follow(self, fresh: Slots | range) -> bool:
        """Follow a reload. False if a slot has a new tag before the removal of its old one was taken."""
        size = len(self._table)
        self.wanted, self._dirty = grown(self.wanted, size), grown(self._dirty, size)
        reused = np.intersect1d(list(self._removed), fresh).astype(np.intp) if self._removed else np.zeros(0, np.intp)
        self.wanted[reused] = False
        removed = np.flatnonzero(self.wanted & ~self._table.defined).tolist()
        self._removed = {slot: self.name(slot) for slot in removed}
        self._names = self._table.names
        self._unjudged.append(fresh)
        self._due.set()
        return not self._dirty[reused].any()

    def try_aliases(self, aliases: Iterable[str]) -> None:
        """A tag is also wanted if one of these is. Call it again with those of each reload."""
        self._untried_aliases = list(aliases)

    def names(self, slots: Slots) -> list[str]:
        names: list[str] = self._names[slots].tolist()
        return names if all(names) else list(map(self.name, slots.tolist()))

    def name(self, slot: int) -> str:
        return self._names[slot] or self._removed[slot]

    def notice(self, batch: Batch) -> None:
        """A sink."""
        slots = batch.slots[self.wanted[batch.slots]]
        self.coalesced += len(slots) - self._mark(slots)

    def only(self, slots: Slots) -> None:
        """In place of judging every tag that exists now, want just these."""
        self._unjudged.clear()
        slots = distinct(slots)
        self.wanted[slots] = True
        self.offer(slots)

    async def judge(self) -> None:
        """Find which of the new tags are wanted, and offer their values."""
        while self._unjudged or self._untried_aliases:
            await stand_in_line()  # another task may judge them meanwhile
            slots = self._judge_tags() if self._unjudged else self._judge_aliases()
            self.wanted[slots] = True
            self.offer(slots)

    def _judge_tags(self) -> Slots:
        if len(waiting := self._unjudged.popleft()) > PIECE:
            self._unjudged.appendleft(waiting[PIECE:])
        slots = np.array(waiting[:PIECE], np.intp)
        slots = slots[self._table.names[slots].astype(np.bool_)]
        return slots[np.fromiter(map(bool, map(self._wants, self._table.names[slots].tolist())), np.bool_)]

    def _judge_aliases(self) -> Slots:
        passed = filter(self._wants, self._untried_aliases[-PIECE:])
        del self._untried_aliases[-PIECE:]
        slots = np.fromiter(map(self._table.slot_of.__getitem__, passed), np.intp)
        return distinct(slots[~self.wanted[slots]])

    async def take(self) -> Batch:
        """The current values of the tags that have waited longest."""
        await asyncio.sleep(0)
        await self.judge()
        while not self._queue:
            self._due.clear()
            await self._due.wait()
            await self.judge()
        taken, room = [], PIECE
        while self._queue and room > 0:
            slots = self._queue.popleft()
            if len(slots) > room:
                self._queue.appendleft(slots[room:])
            taken.append(slots[:room])
            room -= len(slots)
        slots = np.concatenate(taken)
        self._dirty[slots] = False
        self.waiting -= len(slots)
        return self._table.read(slots)

    def offer(self, slots: Slots) -> None:
        self._mark(slots[self._table.status[slots] != BAD_WAITING_FOR_INITIAL_DATA])

    def _mark(self, slots: Slots) -> int:
        if len(fresh := slots[~self._dirty[slots]]):
            self._dirty[fresh] = True
            self._queue.append(fresh)
            self.waiting += len(fresh)
            self._due.set()
        return len(fresh)
