"""Items on events: which of them an event reaches, and with which fields.

Items with small filters are served first. Those that are not reached within a turn get the event later, in order.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from asyncua import ua

from pipeline.model.access import Identity
from pipeline.opcua.encoding.packing import DataValues
from pipeline.opcua.subscriptions.engine import ItemEngine
from pipeline.opcua.subscriptions.events import Event, EventQuery, server_event
from pipeline.opcua.subscriptions.queues import OVERFLOW
from pipeline.runtime.turns import TURN, Turn

EVENT_FIELDS = 0xFE  # the type code of a queued event
MAX_BACKLOG = 2000  # events that one item may be behind
_AT_ONCE, _BYTES_AT_ONCE = 256, 2**16  # of notifications that are queued together, which costs little more than one


class EventListener(NamedTuple):
    notifier: ua.NodeId
    query: EventQuery
    encoded_filter: bytes


class EventItems:
    def __init__(self, engine: ItemEngine, identity_of: Callable[[int], Identity]) -> None:
        self._engine, self._identity_of = engine, identity_of
        self.listeners: dict[int, EventListener] = {}  # the enabled items, by row
        self._order: list[int] | None = None
        self._backlogs: dict[int, deque[tuple[Event, bool]]] = {}
        self._overrun: set[int] = set()  # those whose backlog has lost events
        self._catching_up: asyncio.Task[None] | None = None
        self._gathered: list[tuple[int, bytes, int]] = []  # row, fields and status, until the loop's next round
        self._gathered_bytes = 0

    def stop(self) -> None:
        if self._catching_up:
            self._catching_up.cancel()

    def put(self, row: int, listener: EventListener) -> None:
        self.listeners[row], self._order = listener, None

    def remove(self, row: int) -> None:
        if self.listeners.pop(row, None):
            self._order = None
            self._backlogs.pop(row, None)
            self._overrun.discard(row)
            self._gathered = [each for each in self._gathered if each[0] != row]

    def deliver(self, event: Event, rows: Iterable[int] | None = None, forced: bool = False) -> None:
        """To these items, or to all. A forced event passes every where clause."""
        entry, turn_end = (event, forced), time.monotonic() + TURN
        by_filter: dict[bytes, bytes] = {}  # the panels of one plant mostly ask alike
        for row in self._cheapest_first() if rows is None else rows:
            if row in self._backlogs or time.monotonic() > turn_end:
                self._defer(row, entry)
            elif fields := self._fields_for(row, event, forced, by_filter):
                self._enqueue(row, fields)

    def flush(self) -> None:
        """Put what was delivered into the items' queues."""
        if self._gathered:
            rows, fields, codes = zip(*self._gathered, strict=True)
            self._gathered, self._gathered_bytes = [], 0
            values, items = DataValues.blank(rows, EVENT_FIELDS), self._engine.items
            values.encoded = np.array(fields, object)
            values.status[:] = codes
            items.last_type[values.keys], items.last_encoded[values.keys] = EVENT_FIELDS, values.encoded
            self._engine.enqueue(values)

    def overflow_fields(self, row: int) -> bytes:
        event = server_event(ua.ObjectIds.EventQueueOverflowEventType, "Events were lost: the queue was full")
        return self.listeners[row].query.select(event)

    def _cheapest_first(self) -> list[int]:
        if self._order is None:
            self._order = sorted(self.listeners, key=lambda row: len(self.listeners[row].encoded_filter))
        return self._order

    def _fields_for(self, row: int, event: Event, forced: bool, by_filter: dict[bytes, bytes]) -> bytes:
        notifier, query, key = self.listeners[row]
        if not (forced or event.reaches(notifier, self._identity_of(row))):
            return b""
        if key not in by_filter:
            by_filter[key] = query.select(event) if forced or query.matches(event) else b""
        return by_filter[key]

    def _enqueue(self, row: int, fields: bytes, status: int = 0) -> None:
        if not self._gathered:
            asyncio.get_running_loop().call_soon(self.flush)
        self._gathered.append((row, fields, status))
        self._gathered_bytes += len(fields)
        if len(self._gathered) == _AT_ONCE or self._gathered_bytes > _BYTES_AT_ONCE:
            self.flush()

    def _defer(self, row: int, entry: tuple[Event, bool]) -> None:
        if (backlog := self._backlogs.get(row)) is None:
            backlog = self._backlogs[row] = deque(maxlen=MAX_BACKLOG)
            if not self._catching_up or self._catching_up.done():
                self._catching_up = asyncio.create_task(self._catch_up())
        if len(backlog) == MAX_BACKLOG:
            self._overrun.add(row)
        backlog.append(entry)

    async def _catch_up(self) -> None:
        turn = Turn()
        while self._backlogs:
            row = next(iter(self._backlogs))
            backlog = self._backlogs.pop(row)
            event, forced = backlog.popleft()
            if backlog:
                self._backlogs[row] = backlog  # behind the others
            if row in self._overrun:
                self._overrun.remove(row)
                self._enqueue(row, b"", OVERFLOW)
            if fields := self._fields_for(row, event, forced, {}):
                self._enqueue(row, fields)
            await turn.give_way()
