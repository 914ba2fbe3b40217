"""From batches to queued notifications: sampling, filters, modes and triggering. It does no I/O.

A sampling interval is the least time between two samples. A change that comes too early is held, and the tag is
read again when the time is up, so the last value always arrives.

If one batch makes more work than the event loop can spare, the items of the greediest sessions are put off, and read
in turns. One whose tag changes again before its turn has lost a value, which the overflow bit tells.
"""

import heapq
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from asyncua import ua
from numpy.typing import NDArray

from pipeline.model.batch import Batch
from pipeline.model.columns import all_are, as_range, condensed, distinct
from pipeline.model.status import BAD
from pipeline.model.table import TagTable
from pipeline.model.types import Slots
from pipeline.opcua.encoding.packing import DataValues, encode_boxed, no_variants
from pipeline.opcua.subscriptions import crowds
from pipeline.opcua.subscriptions.filters import keep_changes
from pipeline.opcua.subscriptions.items import DISABLED, NEVER_SENT, NO_SLOT, REPORTING, SAMPLING, Items
from pipeline.opcua.subscriptions.memory import Queues
from pipeline.opcua.subscriptions.queues import OVERFLOW, NotificationQueue

AT_ONCE = 0.02  # seconds of CPU time for one batch
_TICK = 0.01  # held changes are released on this grid, so that many share one wake-up
_PACE = 0.97  # of the interval, so that a tag that is polled at the same rate is not held for its jitter


class ItemEngine:
    def __init__(self, table: TagTable) -> None:
        self.table = table
        self.items = Items()
        self.queues: dict[int, Queues] = {}  # by owner
        self._links: dict[int, NDArray[np.uint32]] = {}  # triggering row to the ids of the items that it reports
        self._held: dict[int, list[Slots]] = {}  # by tick
        self._ticks: list[int] = []
        self.put_off: deque[Slots] = deque()

    def offer(self, batch: Batch, now: float | NDArray[np.float64]) -> None:
        """`now` is when the batch came, or when each of its values did."""
        items = self.items
        rows, positions = items.watching(batch, len(self.table))
        if not len(rows):
            return
        where = as_range(rows)
        if items.any_has("interval", where):
            now = now[positions] if isinstance(now, np.ndarray) and positions is not None else now
            due, intervals = items.due[where], items.interval[where]
            next_due = now + _PACE * intervals
            if np.count_nonzero(early := (now < due) & (intervals > 0)):
                items.put("due", where, np.where(early, due, next_due))
                self._hold(rows[early & ~items.held[where]])
                positions = np.flatnonzero(~early) if positions is None else positions[~early]
                where = rows = rows[~early]
            else:
                items.put("due", where, next_due)
            items.held[where] = False
        if self.put_off and (owed := items.owed[rows] > 0).any():
            items.owed[rows[owed]] = 2
            positions = np.flatnonzero(~owed) if positions is None else positions[~owed]
            where = rows = rows[~owed]
        crowded = batch.boxed or len(self.queues) > crowds.FEW_SUBSCRIPTIONS
        if crowded and (pieces := crowds.pieces(items, rows, self.queues)):
            for piece in self._while_there_is_time(rows, pieces):
                self.sample(self._values(batch, rows[piece], piece if positions is None else positions[piece]))
        else:
            self.sample(self._values(batch, rows, positions, where))

    def catch_up(self) -> None:
        """Sample one piece of what was put off. Every batch in the table must have been offered."""
        items, rows = self.items, self.put_off.popleft()
        rows = rows[rows < len(items.owed)]
        self.read(rows[items.owed[rows] > 0])

    def _while_there_is_time(self, rows: Slots, pieces: list[Slots]) -> Iterator[Slots]:
        end = time.thread_time() + AT_ONCE
        for number, piece in enumerate(pieces):
            if number and time.thread_time() > end:
                later = [rows[each] for each in pieces[number:]]
                self.items.owed[np.concatenate(later)] = 1
                self.put_off += later
                return
            yield piece

    @property
    def next_release(self) -> float | None:
        return self._ticks[0] * _TICK if self._ticks else None

    def release(self, now: float) -> None:
        """Sample the items whose held changes are due. Every batch in the table must have been offered."""
        items, due = self.items, []
        while self._ticks and self._ticks[0] * _TICK <= now:
            rows = distinct(np.concatenate(self._held.pop(heapq.heappop(self._ticks))))
            rows = rows[rows < len(items.held)]
            rows = rows[items.held[rows] & (items.due[rows] <= now + _TICK / 100)]
            items.put("due", rows, np.maximum(items.due[rows], now - 2 * _TICK) + _PACE * items.interval[rows])
            items.held[rows] = False
            due.append(rows[items.owed[rows] == 0])
        if not due:
            return
        rows = np.concatenate(due)
        if pieces := crowds.pieces(items, rows, self.queues):
            for piece in self._while_there_is_time(rows, pieces):
                self.read(rows[piece])
        else:
            self.read(rows)

    def restart(self, rows: Slots | slice) -> None:
        """Make the next sample of each pass its filter."""
        self.items.last_type[rows] = NEVER_SENT
        self.items.put("due", rows, 0)

    def read(self, rows: Slots) -> None:
        """Sample the current values of enabled tag items."""
        if not len(rows):
            return
        items, where = self.items, as_range(rows)
        enabled = (items.slot[where] != NO_SLOT) & (items.mode[where] != DISABLED)
        lost = rows[enabled & (items.owed[where] > 1) & (items.queue_size[where] > 1)]
        items.held[where], items.owed[where] = False, 0
        if not len(rows := rows[enabled]):
            return
        items.last_type[lost] = NEVER_SENT  # the loss is told even if the tag is back at its old value
        values = keep_changes(items, self._values(self.table.read(items.slot[rows]), rows, None))
        if len(lost):
            values.status = np.where(np.isin(values.keys, lost), values.status | np.uint32(OVERFLOW), values.status)
        self.enqueue(values)

    def refuse(self, rows: Slots, status: int) -> None:
        """Tell items why they have no value."""
        rows = rows[self.items.mode[rows] != DISABLED]
        self.sample(DataValues.of(Batch.null(rows, np.zeros(len(rows), np.uint8), status)))

    def sample(self, values: DataValues) -> None:
        if len(values):
            self.enqueue(keep_changes(self.items, values))

    def enqueue(self, values: DataValues) -> None:
        if not len(values):
            return
        items = self.items
        for owner, part in _split(values, items.owner[values.where]):
            queues, rows = self.queues[owner], part.where
            if all_are(modes := items.mode[rows], REPORTING):
                queues.ready.add(part)
            else:
                reporting = modes == REPORTING
                queues.ready.add(part.take(reporting))
                queues.parked.add(part.take(~reporting))
            if self._links and (firing := part.keys[items.triggers[rows]].tolist()):
                linked = np.concatenate([self._links[row] for row in set(firing)])
                _move(queues.parked, queues.ready, items.find(linked, owner)[0])
            queues.grown()
            if queues.ready:
                queues.wake()

    def set_mode(self, owner: int, rows: Slots, mode: int) -> Slots:
        """Returns the rows that were disabled until now. They want a first sample."""
        items, queues = self.items, self.queues[owner]
        rows = distinct(rows[items.mode[rows] != mode])
        where = as_range(rows)
        enabled: Slots = rows[items.mode[where] == DISABLED]
        items.mode[where] = mode
        items.reindex(where if mode == DISABLED else enabled)
        if mode == DISABLED:
            self.discard(owner, rows)
        elif mode == SAMPLING:
            _move(queues.ready, queues.parked, rows)
        else:
            _move(queues.parked, queues.ready, rows)
            if queues.ready:
                queues.wake()
        return enabled

    def discard(self, owner: int, rows: Slots) -> None:
        self.queues[owner].ready.remove(rows)
        self.queues[owner].parked.remove(rows)
        self.queues[owner].shrunk()

    def charge(self, row: int, cost: int) -> bool:
        """Raise what has been paid for an item to this much, if the budget allows."""
        items = self.items
        if (more := cost - int(items.cost[row])) > 0:
            if not self.queues[int(items.owner[row])].pay(more):
                return False
            items.cost[row] = cost
        return True

    def delete(self, owner: int, rows: Slots) -> None:
        self.discard(owner, rows)
        for row in rows[self.items.triggers[rows]].tolist():
            del self._links[row]
        self.queues[owner].pay(-int(self.items.cost[rows].sum()))
        self.items.release(rows)

    def links_of(self, row: int) -> NDArray[np.uint32]:
        """The ids of the items that this one triggers, without those that have been deleted."""
        if (ids := self._links.get(row)) is None:
            return np.zeros(0, np.uint32)
        return ids[self.items.find(ids, int(self.items.owner[row]))[1]]

    def set_links(self, row: int, ids: NDArray[np.uint32]) -> None:
        self.items.triggers[row], self._links[row] = True, ids

    def _hold(self, rows: Slots) -> None:
        if not len(rows):
            return
        self.items.held[rows] = True
        ticks = np.ceil(self.items.due[rows] / _TICK).astype(np.int64)
        for tick, positions in _groups(ticks):
            if tick not in self._held:
                heapq.heappush(self._ticks, tick)
            self._held.setdefault(tick, []).append(rows[positions])

    def _values(
        self, batch: Batch, rows: Slots, positions: Slots | None, where: Slots | slice | None = None
    ) -> DataValues:
        if positions is not None and len(positions) < len(batch):  # so that unwatched strings are not encoded
            batch, positions = batch.take(positions), None
        values = DataValues.of(batch) if positions is None else DataValues.of(batch).take(positions)
        slots = values.keys
        values.rekey(rows, where)
        if not np.count_nonzero(ranged := self.items.ranged[values.where]):
            return values
        encoded = no_variants(len(rows)) if values.encoded is None else values.encoded
        values = replace(values, status=values.status.copy(), encoded=encoded)
        values.bits = np.where(ranged, np.uint64(0), values.bits)
        for at in np.flatnonzero(ranged & (values.status < BAD)).tolist():
            part = batch.boxed.get(int(slots[at]), "")[self.items.index_range[rows[at]]]
            encoded[at] = encode_boxed(int(values.types[at]), part) if len(part) else b""
            if not len(part):
                values.status[at] = ua.StatusCodes.BadIndexRangeNoData
        return values


def _move(source: NotificationQueue, target: NotificationQueue, rows: Slots) -> None:
    for values in source.remove(rows):
        target.add(values)


def _groups(keys: NDArray[Any]) -> Iterator[tuple[int, Slots | slice]]:
    if isinstance(sole := condensed(keys), int):
        yield sole, slice(None)
        return
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    starts = [0, *(np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist()]
    for start, end in zip(starts, [*starts[1:], len(keys)], strict=True):
        yield int(keys[start]), order[start:end]


def _split(values: DataValues, owners: NDArray[np.uint16]) -> Iterator[tuple[int, DataValues]]:
    for owner, positions in _groups(owners):
        yield owner, values if isinstance(positions, slice) else values.take(positions)
