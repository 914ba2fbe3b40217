"""Every monitored item of the server, as columns indexed by row.

An item's id is its row and a generation, so the id of a deleted item does not name the next user of the row. The
columns move when they grow: keep the table, and never a column or a slice of one.

A sparse column is for an option that many plants never use. It takes no memory, and cannot be written, until `put`
gives some item a value in it, or `writable` is called.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.model.batch import Batch
from pipeline.model.columns import as_range
from pipeline.model.types import Mask, Slots

DISABLED, SAMPLING, REPORTING = range(3)  # MonitoringMode
ON_STATUS, ON_VALUE, ON_TIMESTAMP = range(3)  # DataChangeTrigger
TAG, NODE, EVENT = range(3)
NO_SLOT = -1
NEVER_SENT = 0xFF  # as a last type, it differs from that of any value
MAX_ROWS = (1 << 24) - 1
_ROWS_A_TURN = 2**15
_SPARSE = ("interval", "due", "deadband", "percent", "index_range", "last_encoded")


class Items:
    def __init__(self) -> None:
        self.count = 0
        self._reset()

    def _reset(self) -> None:
        self.owner = np.zeros(0, np.uint16)  # the subscription's key; 0 for a free row
        self.kind = np.zeros(0, np.uint8)
        self.name = np.zeros(0, object)  # of the tag or alias
        self.aliased = np.zeros(0, np.bool_)
        self.slot = np.zeros(0, np.intp)  # NO_SLOT unless it is a tag that exists and that the user may read
        self.handle = np.zeros(0, np.uint32)
        self.mode = np.zeros(0, np.uint8)
        self.timestamps = np.zeros(0, np.uint8)
        self.interval = np.zeros(0, np.float64)  # seconds
        self.queue_size = np.zeros(0, np.int32)
        self.discard_oldest = np.zeros(0, np.bool_)
        self.trigger = np.zeros(0, np.uint8)
        self.deadband = np.zeros(0, np.float64)  # absolute
        self.percent = np.zeros(0, np.float64)  # what the deadband was made from, if anything
        self.ranged = np.zeros(0, np.bool_)
        self.index_range = np.zeros(0, object)
        self.triggers = np.zeros(0, np.bool_)  # whether other items are linked to it
        self.due = np.zeros(0, np.float64)  # when it may next be sampled
        self.held = np.zeros(0, np.bool_)  # a change waits for that time
        self.owed = np.zeros(0, np.uint8)  # changes that were put off for lack of time, counted up to 2
        self.last_type = np.zeros(0, np.uint8)  # the last value queued
        self.last_bits = np.zeros(0, np.uint64)
        self.last_status = np.zeros(0, np.uint32)
        self.last_time = np.zeros(0, np.int64)
        self.last_encoded = np.zeros(0, object)
        self.ready = np.zeros(0, np.int32)  # values queued to be reported
        self.parked = np.zeros(0, np.int32)  # values queued while only sampling
        self.marked = np.zeros(0, np.bool_)  # scratch, all False between calls
        self.scratch = np.zeros(0, np.int32)  # and all 0
        self.cost = np.zeros(0, np.int32)  # the bytes paid for it
        self.indexed = np.zeros(0, np.bool_)
        self._column_names = [name for name in vars(self) if name != "count" and not name.startswith("_")]
        self._unused = set(_SPARSE)
        self._generation = np.zeros(0, np.uint8)
        self._free = np.zeros(0, np.int32)  # a stack, of which the first `len(self.owner) - self.count` are in use
        self._by_slot = np.zeros(0, np.intp)  # the rows that sample tags, sorted by slot
        self._starts = self._counts = np.zeros(0, np.intp)
        self._only = np.zeros(0, np.int32)  # by slot: its row, or -1
        self._shared = False  # whether any slot has several items
        self._stale = True

    def allocate(self, count: int, owner: int) -> Slots:
        size = len(self.owner)
        if size - self.count < count:
            extra = min(max(count, size // 8, 64), MAX_ROWS - size)
            for name in (*self._column_names, "_generation"):
                column = getattr(self, name)
                if name in self._unused:
                    setattr(self, name, _zeros(column.dtype)[: size + extra])
                else:
                    column.resize(size + extra, refcheck=False)  # in place, since copying would hold the loop
            fresh = np.arange(size + extra - 1, size - 1, -1, dtype=np.int32)
            self._free = np.concatenate([fresh, self._free])
        top = len(self.owner) - self.count
        rows = self._free[top - count : top][::-1].astype(np.intp)
        self.count += count
        self.owner[rows] = owner
        self.slot[rows] = NO_SLOT
        return rows

    def release(self, rows: Slots) -> None:
        top = len(self.owner) - self.count
        self.count -= len(rows)
        if not self.count:
            self._reset()
            return
        rows = np.sort(rows)
        self._free[top : top + len(rows)] = rows[::-1]
        where = as_range(rows)
        for name in self._column_names:
            if name not in self._unused:
                getattr(self, name)[where] = 0
        self._generation[where] += 1
        self._stale = True

    def put(self, name: str, rows: Slots | slice | int, values: Any) -> None:
        """Write to a column that may be sparse."""
        if name not in self._unused or np.count_nonzero(values != 0):
            self.writable(name)[rows] = values

    def writable(self, name: str) -> NDArray[Any]:
        column: NDArray[Any] = getattr(self, name)
        if name in self._unused:
            self._unused.remove(name)
            setattr(self, name, column := np.zeros(len(column), column.dtype))
        return column

    def any_has(self, name: str, rows: Slots | slice) -> bool:
        """Whether any of these items has a value in a column that may be sparse."""
        return name not in self._unused and bool(np.count_nonzero(getattr(self, name)[rows]))

    def ids(self, rows: Slots) -> NDArray[np.uint32]:
        return np.asarray((self._generation[rows].astype(np.intp) << 24) | (rows + 1), np.uint32)

    def find(self, ids: NDArray[Any], owner: int) -> tuple[Slots, Mask]:
        """The rows of those ids that are the owner's items, and which ids these are."""
        rows = (ids & MAX_ROWS).astype(np.intp) - 1
        found = (rows >= 0) & (rows < len(self.owner))
        if len(self.owner):
            found &= self.owner.take(rows, mode="clip") == owner
            found &= self._generation.take(rows, mode="clip") == ids >> 24
        return rows[found], found

    def of(self, owner: int) -> Slots:
        return np.flatnonzero(self.owner == owner)

    def pieces(self) -> Iterator[slice]:
        """All rows, a turn's work at a time. Items may come and go between two pieces."""
        return (slice(start, start + _ROWS_A_TURN) for start in range(0, len(self.owner), _ROWS_A_TURN))

    def with_nothing_to_report(self, owner: int, piece: slice) -> Slots:
        """Of those that report."""
        wanted = (self.owner[piece] == owner) & (self.mode[piece] == REPORTING) & (self.ready[piece] == 0)
        rows: Slots = wanted.nonzero()[0] + piece.start
        return rows

    def reindex(self, rows: Slots | slice) -> None:
        """Call after a change to their slot or mode."""
        self.indexed[rows] = False
        self._stale = True

    def watching(self, batch: Batch, slot_count: int) -> tuple[Slots, Slots | None]:
        """The items that sample a batch's slots, and the position of the slot of each; None if they pair off."""
        if self._stale or len(self._only) != slot_count:
            self._index(slot_count)
        if not self._shared:
            rows = self._only[batch.where].astype(np.intp)
            if np.count_nonzero(watched := rows >= 0) == len(rows):
                return rows, None
            positions = watched.nonzero()[0]
            return rows[positions], positions
        counts = self._counts[batch.where]
        positions = np.repeat(np.arange(len(batch)), counts)
        offsets = self._starts[batch.where] - (counts.cumsum() - counts)
        return self._by_slot[offsets[positions] + np.arange(len(positions))], positions

    def _index(self, slot_count: int) -> None:
        fresh = np.flatnonzero((self.mode != DISABLED) & (self.slot != NO_SLOT) & ~self.indexed)
        rows = np.concatenate([self._by_slot[self.indexed[self._by_slot]], fresh])
        self._by_slot = rows[np.argsort(self.slot[rows], kind="stable")]  # nearly sorted, so nearly linear
        self.indexed[fresh] = True
        slots = self.slot[self._by_slot]
        self._shared = bool((slots[1:] == slots[:-1]).any())
        self._counts = np.bincount(slots, minlength=slot_count) if self._shared else np.zeros(0, np.intp)
        self._starts = self._counts.cumsum() - self._counts
        self._only = np.full(slot_count, -1, np.int32)
        self._only[slots] = self._by_slot
        self._stale = False


@cache
def _zeros(dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.broadcast_to(np.zeros(1, dtype), MAX_ROWS)
