"""The queues of all the items of a subscription, as one queue in order of arrival (OPC 10000-4, 5.12.1.5).

Values are only appended. Queue sizes are enforced by `settle`, which gives the same result as enforcing them on each
arrival. Dropping values costs time in proportion to those dropped, not to those kept.
"""

from bisect import bisect_left
from collections import deque
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pipeline.model.batch import boxed_rows
from pipeline.model.types import Slots
from pipeline.opcua.encoding.packing import DataValues
from pipeline.opcua.subscriptions.items import Items

OVERFLOW = 0x480  # InfoType DataValue, and its Overflow bit
ROW_BYTES = 40  # about what a row takes, in memory or encoded, without its string or array
_PART_BYTES = 1024  # the empty columns of a part
_SPARE_PARTS = 32
_LONG_PART = 4096  # rows. Such a part is packed sooner as it is than joined to others
_JOINED_ROWS = 16384  # shorter parts are joined up to this
_CEILINGS = [int(2 ** (step / 8)) for step in range(320, -1, -1)]  # bytes of one item's queue


class NotificationQueue:
    def __init__(self, items: Items, counter: str) -> None:
        self.nbytes = 0
        self._items = items
        self._counter = counter  # the column of `items` that counts each one's values here
        self._parts: deque[DataValues] = deque()
        self._most_parts = _SPARE_PARTS
        self._overfull: list[Slots] = []

    def __bool__(self) -> bool:
        return bool(self._parts)

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    @property
    def _counts(self) -> NDArray[np.int32]:
        counts: NDArray[np.int32] = getattr(self._items, self._counter)
        return counts

    def add(self, values: DataValues) -> None:
        if not len(values):
            return
        self._parts.append(values)
        self.nbytes += _bytes_of(values)
        self._count(values, 1)
        if np.count_nonzero(over := self._counts[values.where] > self._items.queue_size[values.where]):
            self._overfull.append(values.keys[over])
        if len(self._parts) > self._most_parts:
            self._join_small_parts()

    def resized(self, rows: Slots) -> None:
        self._overfull.append(rows[self._counts[rows] > self._items.queue_size[rows]])
        self.settle()

    def remove(self, rows: Slots) -> list[DataValues]:
        """Take out all that these items have queued."""
        if not self._counts[rows].any():
            return []
        self.settle()
        marked, removed = self._items.marked, []
        marked[rows] = True
        for _ in range(len(self._parts)):
            part = self._parts.popleft()
            if not (count := np.count_nonzero(theirs := marked[part.where])):
                self._parts.append(part)
                continue
            self.nbytes -= _bytes_of(part)
            if count < len(part):
                self._put(part.take(~theirs), last=True)
                part = part.take(theirs)
            removed.append(part)
        marked[rows] = False
        self._counts[rows] = 0
        return removed

    def pop(self, count: int, size: int) -> list[DataValues]:
        """The oldest values, in parts: at least one, and otherwise at most `count` and `size` encoded bytes."""
        self.settle()
        parts: list[DataValues] = []
        while self._parts:
            part = self._take(last=False)
            fitting = max(min(count, _rows_within(part, size)), 0 if parts else 1)
            if fitting < len(part):
                self._put(_from_row(part, fitting), last=False)
                parts += [part.take(slice(fitting))] if fitting else []
                break
            parts.append(part)
            count, size = count - len(part), size - ROW_BYTES * len(part) - part.encoded_bytes
        parts = _joined(parts)
        for part in parts:
            self._count(part, -1)
        if not self._parts:
            self._most_parts = _SPARE_PARTS
        return parts

    def settle(self) -> None:
        """Enforce the items' queue sizes."""
        if not self._overfull:
            return
        rows, self._overfull = np.concatenate(self._overfull), []
        places, scratch = np.arange(len(rows), dtype=np.int32), self._items.scratch
        scratch[rows] = places
        rows = rows[scratch[rows] == places]  # each once, without sorting
        scratch[rows] = 0
        self._shorten(rows, self._items.queue_size[rows])

    def shed(self, rows: Slots) -> None:
        """Drop about an eighth, from those of the items that hold the most bytes. Each keeps one value at least."""
        self.settle()
        items, rows = self._items, rows[self._counts[rows] > 1]
        counts, sizes = self._counts[rows], np.full(len(rows), ROW_BYTES)
        boxed = boxed_rows(items.last_type[rows])
        sizes[boxed] += np.array([len(last or b"") for last in items.last_encoded[rows[boxed]]], np.intp)

        def lengths(ceiling: int) -> NDArray[np.int32]:
            return np.asarray(np.clip(ceiling // sizes, 1, counts), np.int32)

        enough = counts @ sizes * 7 // 8
        step = bisect_left(_CEILINGS, True, hi=len(_CEILINGS) - 1, key=lambda top: bool(lengths(top) @ sizes <= enough))
        self._shorten(rows, lengths(_CEILINGS[step]))

    def _shorten(self, rows: Slots, lengths: NDArray[np.int32]) -> None:
        excess, oldest_go = self._counts[rows] - lengths, self._items.discard_oldest[rows]
        for chosen, from_end in ((excess > 0) & oldest_go, False), ((excess > 0) & ~oldest_go, True):
            if chosen.any():
                self._drop(rows[chosen], excess[chosen], from_end)

    def _drop(self, rows: Slots, excess: NDArray[np.int32], from_end: bool) -> None:
        """Walk in from one end, until each item has lost its excess and has the value beside the gap marked.

        From the front, that value comes after those that go. From the end it is the newest, and comes before them.
        """
        items = self._items
        to_visit, unvisited = items.scratch, items.marked
        to_visit[rows], unvisited[rows] = excess + 1, True
        self._counts[rows] -= excess
        left, passed = int(excess.sum()) + len(rows), []
        while left:
            part = self._take(from_end)
            if len(places := np.flatnonzero(to_visit[part.where])[:: -1 if from_end else 1]):
                keys = part.keys[places]
                ranks = np.zeros(len(keys), np.intp) if isinstance(part.where, slice) else _ranks(keys)
                visited = ranks < to_visit[keys]
                beside_gap = (ranks == 0) & unvisited[keys] if from_end else ranks == to_visit[keys] - 1
                np.subtract.at(to_visit, keys[visited], np.int32(1))
                unvisited[keys] = False
                left -= int(np.count_nonzero(visited))
                status = part.status.copy()  # the batch's own, which other sinks have too
                status[places[beside_gap & (items.queue_size[keys] > 1)]] |= OVERFLOW
                kept = np.ones(len(part), np.bool_)
                kept[places[visited & ~beside_gap]] = False
                part = replace(part, status=status)
                part = part if kept.all() else part.take(kept)
            passed.append(part)
        for part in reversed(passed):
            self._put(part, from_end)

    def _join_small_parts(self) -> None:
        for part in _joined([self._take(last=False) for _ in range(len(self._parts))]):
            self._put(part, last=True)
        self._most_parts = len(self._parts) + _SPARE_PARTS

    def _take(self, last: bool) -> DataValues:
        part = self._parts.pop() if last else self._parts.popleft()
        self.nbytes -= _bytes_of(part)
        return part

    def _put(self, part: DataValues, last: bool) -> None:
        if len(part):
            (self._parts.append if last else self._parts.appendleft)(part)
            self.nbytes += _bytes_of(part)

    def _count(self, values: DataValues, step: int) -> None:
        if isinstance(values.where, slice):
            self._counts[values.where] += step
        else:
            np.add.at(self._counts, values.keys, np.int32(step))


def _joined(parts: list[DataValues]) -> list[DataValues]:
    runs: list[list[DataValues]] = []
    room = 0
    for part in parts:
        rows = _JOINED_ROWS if len(part) >= _LONG_PART else len(part)
        if rows > room:
            runs.append([])
            room = _JOINED_ROWS
        runs[-1].append(part)
        room -= rows
    return list(map(DataValues.join, runs))


def _rows_within(part: DataValues, size: int) -> int:
    """How many of its first rows fit into so many encoded bytes, or more if all do."""
    rows = (size - part.encoded_bytes) // ROW_BYTES
    if rows >= len(part) or part.encoded is None:
        return rows
    ends = (part.take(slice(max(size, 0) // ROW_BYTES)).encoded_sizes() + ROW_BYTES).cumsum()
    return int(np.searchsorted(ends, size, "right"))


def _from_row(part: DataValues, first: int) -> DataValues:
    if not first:
        return part
    rest = part.take(slice(first, None))
    if rest.encoded is not None:
        rest.encoded = rest.encoded.copy()  # a view would keep the strings and arrays that have left
    return rest


def _bytes_of(part: DataValues) -> int:
    return _PART_BYTES + ROW_BYTES * len(part.keys) + (0 if part.encoded is None else part.encoded_bytes)


def _ranks(keys: Slots) -> Slots:
    """How many equal keys come before each."""
    order, places = np.argsort(keys, kind="stable"), np.arange(len(keys))
    firsts = np.maximum.accumulate(np.where(np.diff(keys[order], prepend=-1) != 0, places, 0))
    ranks = np.empty(len(keys), np.intp)
    ranks[order] = places - firsts
    return ranks
