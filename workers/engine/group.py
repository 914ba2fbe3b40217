"""The tags of one device that are read at one rate, and the pass over them that is under way."""

from collections import deque
from collections.abc import AsyncIterator, Sequence

import numpy as np

from pipeline.model.device import Device
from pipeline.model.driver import Link, Reading, Rows, Scan
from pipeline.model.packed_tags import PackedTags, packed
from pipeline.model.tag import NEVER, Tag
from pipeline.model.types import Boxed, Slots, Times
from workers.engine.freshness import Freshness
from workers.engine.tracker import Tracker

_ONE_TIME = 50_000_000  # nanoseconds; the replies of so short a pass share one time, which makes its frame smaller


class Group:
    def __init__(self, period: float, slots: Slots, tags: Sequence[Tag], scan: Scan) -> None:
        self.period = period
        self.polled = period != NEVER
        self.slots = slots
        self.tags = tags
        self.scan = scan
        self.tracker = Tracker(slots, tags)
        self.retired = False
        self.whole_strings: dict[int, Boxed] = {}
        self._row_of: dict[int, int] | None = None
        # Its schedule, in seconds of `time.monotonic`.
        self.due = self.started = self.served_at = 0.0
        self.duration = 0.0  # of the last pass, with what went between its requests
        self.busy_times: deque[float] = deque(maxlen=3)  # of the last passes, in their own requests
        self.size = 1  # requests in a pass
        self.lost_before = 0  # replies, in the last pass
        self.setbacks_at_start = 0  # the connection's count
        self.freshness = Freshness(period)
        self.end_pass()

    def end_pass(self) -> None:
        self.requests: AsyncIterator[Rows | None] | None = None
        self.made, self.lost, self.busy = 0, 0, 0.0
        self.scan.run_until = 0.0
        self.replies: list[tuple[Rows | None, int]] = []  # with their times, until the tracker has had them
        self.replies_overdue = False
        self.read_apart: list[int] = []  # rows that were read outside the pass, which may hold older values

    def restart(self, now: float) -> None:
        """Read everything afresh, at once."""
        self.tracker.forget()
        self.due, self.lost_before = now, 0
        self.freshness.count_from(now)
        self.end_pass()

    def take_pass(self, reading: Reading, now: int) -> None:
        replies, skip = self.replies, np.array(self.read_apart, np.intp) if self.read_apart else None
        self.tracker.update(
            reading, self._times(now) if replies and now - replies[0][1] > _ONE_TIME else now, skip=skip
        )

    def take_replies(self) -> None:
        """Take what a pass has read so far."""
        times = self._times(0)
        times[[*self.read_apart, *self.scan.pieced_rows()]] = 0
        self.tracker.update(self.scan.reading(), times, skip=np.flatnonzero(times == 0))
        self.replies.clear()
        self.replies_overdue = False

    def take_apart(self, rows: list[int], reading: Reading, now: int) -> None:
        """Take a reading of some rows that is no part of a pass."""
        self.tracker.update(reading, now, np.array(rows, np.intp))
        if self.requests is not None:
            self.read_apart += rows

    def row_of(self, slot: int) -> int | None:
        """Only writable tags are found."""
        if self._row_of is None:
            specs, spec_of = packed(self.tags).specs()
            rows = np.flatnonzero(np.array([spec.writable for spec in specs], np.bool_)[spec_of])
            self._row_of = dict(zip(self.slots[rows].tolist(), rows.tolist(), strict=True))
        return self._row_of.get(slot)

    def _times(self, otherwise: int) -> Times:
        times = np.full(len(self.slots), otherwise, np.int64)
        for rows, time in self.replies:
            if rows is not None:
                times[rows] = time
        return times


def regroup(device: Device, link: Link, previous: Sequence[Group], now: float) -> list[Group]:
    """The groups of a new plan, fastest first. Tags that stay are not sent again."""
    old, groups = {group.period: group for group in previous}, []
    for period, rows in device.rows_by_period().items():
        tags, slots = device.tags, device.slots
        if len(rows) < len(tags):
            tags, slots = PackedTags(device.tags[row] for row in rows), slots[rows]
        if (same := old.get(period)) and np.array_equal(slots, same.slots) and tags == same.tags:
            groups.append(same)
            continue
        groups.append(group := Group(period, slots, tags, link.plan(tags)))
        group.due = now
        for other in previous:
            if group.polled == other.polled:  # a value that nobody reads any more must not stay Good
                group.tracker.inherit(other.tracker)
    return groups
