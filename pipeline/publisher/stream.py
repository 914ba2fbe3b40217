"""Makes the record stream, whose promises stand in `pipeline/model/records.py`.

Here, and nowhere after, it is decided what is new, what is a replay, and what was lost.
"""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from pipeline.config.plan import Plan
from pipeline.model import status
from pipeline.model.batch import Batch
from pipeline.model.records import AlarmChanged, AlarmEvent, Gap, GapCause, Record, TagList, TagsChanged, Values
from pipeline.model.table import TagTable, grown
from pipeline.model.types import Mask, Slots, same_boxed
from pipeline.publisher.timeline import STEP, Timeline

log = logging.getLogger(__name__)

_IN_FLIGHT = 10**9  # nanoseconds for which a value that has been read may be on its way to an empty ring
_TO_RESTART = 5 * 10**9  # a publisher, while the workers go on


class Consumer(Protocol):
    def wants(self, tags: TagList, plan: Plan) -> Mask:
        """By slot. For a reload it runs on a thread, and must change nothing."""

    def take(self, record: Record) -> None:
        """Must not wait. A consumer that loses records calls `resume` once it can go on."""


class Watermark(Protocol):
    """The newest time in the stream, kept where it outlives the publisher. 0 until one has run."""

    def load(self) -> int: ...
    def store(self, value: int, /) -> None: ...


@dataclass(frozen=True)
class Beginning:
    started: int  # when the gateway did
    watermark: Watermark


class RecordStream:
    def __init__(self, table: TagTable, plan: Plan, beginning: Beginning | None = None) -> None:
        self.listed_alarms: Mapping[str, AlarmEvent] = {}  # those that an operator should see
        self._table, self._plan = table, plan
        self._watermark = beginning.watermark if beginning else None
        self._died_at = self._watermark.load() if self._watermark else 0  # the last publisher, in this run
        self._newest = self._died_at or (beginning.started if beginning else 0)
        self._timeline = Timeline(self._newest)
        if self._died_at > time.time_ns():
            self.clock_left(self._died_at + _TO_RESTART)
        self._wanted: dict[Consumer, Mask] = {}
        self._recorded: Mask | None = None  # what any consumer wants; None if that is nothing
        self._tags: TagList | None = None
        self._flowing = False
        self._in_gap: Mask = np.zeros(0, bool)  # by slot: marked as lost, which the table does not show
        self._outage_since: int | None = None
        # The tags that had a value overtaken by a mark: since the last beat, and in the one before.
        self._overtaken = self._overtaken_before = np.zeros(0, np.intp)

    def subscribe(self, consumer: Consumer) -> None:
        self._wanted[consumer] = consumer.wants(self._tag_list(), self._plan)
        self._join_wants()
        died_at = self._died_at or None
        self._open(consumer, None if self._flowing else Gap(GapCause.RESTART, died_at, time.time_ns(), None))

    def resume(self, consumer: Consumer, gap: Gap) -> None:
        """For a consumer that has lost records itself. It gets all that it needs to go on, as if from nothing.

        With the cause CLOCK, it has seen the gateway's clock set back, and every tag begins anew at the present.
        """
        if gap.cause is GapCause.CLOCK:
            self._timeline.set_back(gap.until)
            self._newest = min(self._newest, gap.until)
            self._tell(gap)
        self._open(consumer, None if gap.cause is GapCause.CLOCK else gap)

    def clock_left(self, at: int) -> None:
        """The gateway's clock was set back from this time. Values that it dated before may still be on their way."""
        self._timeline.leave(at)

    def unsubscribe(self, consumer: Consumer) -> None:
        self._mark(consumer, np.flatnonzero(self._wanted.pop(consumer)), status.BAD_SHUTDOWN, time.time_ns())
        self._join_wants()

    def select(self, *parts: Batch) -> Batch | None:
        """What is news in batches that the table has not taken yet, with its times in order."""
        self._flowing = True
        if self._recorded is None:
            return None
        kept = []
        for part in parts:
            keep = self._recorded[part.where]
            if np.count_nonzero(part.status):  # a tag that waits has had its mark, or has no value yet
                keep = keep & (part.status != status.BAD_WAITING_FOR_INITIAL_DATA)
            if (rows := _rows(part, keep)) and (rows := self._without_replays(rows)):
                kept.append(rows)
        if not kept:
            return None
        if np.count_nonzero(self._timeline.late(news := self._dated(Batch.join(kept)))):
            return self._placed(news)
        self._timeline.advance(news)
        return news

    def select_derived(self, batch: Batch) -> Batch | None:
        """The same for changes that the publisher has worked out, which are never replays."""
        kept = None if self._recorded is None else _rows(batch, self._recorded[batch.slots])
        if kept and np.count_nonzero(waiting := kept.status == status.BAD_WAITING_FOR_INITIAL_DATA):
            kept = replace(kept, time=np.where(waiting, time.time_ns(), kept.time))  # a new input has no time yet
        return kept and self._placed(self._dated(kept))

    @contextmanager
    def outage_since(self, since: int) -> Iterator[None]:
        """Meanwhile a BadNoCommunication is recorded from when the device fell silent, and not from when that showed.

        So no value seems to hold through the wait, and those that a source has kept follow with their own times.
        """
        self._outage_since = since
        try:
            yield
        finally:
            self._outage_since = None

    def record(self, *selected: Batch | None) -> None:
        """As one record, so that a poll is not parted from what is calculated from it."""
        if batches := [batch for batch in selected if batch]:
            batch = Batch.join(batches)
            self._note_time(batch)
            for consumer, wanted in list(self._wanted.items()):
                if part := batch if len(self._wanted) == 1 else _rows(batch, wanted[batch.where]):
                    _give(consumer, Values(part))

    def record_alarm(self, event: AlarmEvent) -> None:
        self._tell(AlarmChanged(event))

    def record_loss(self, slots: Slots, gap: Gap) -> None:
        """Changes of these tags never reached the publisher. Their next values end the gap."""
        if self._recorded is not None and len(slots := slots[self._recorded[slots]]):
            for consumer, wanted in list(self._wanted.items()):
                if wanted[slots].any():
                    _give(consumer, gap)
            slots = slots[self._table.status[slots] != status.BAD_WAITING_FOR_INITIAL_DATA]  # else it has its mark
            self._in_gap[slots] = True
            since = self._newest if gap.since is None else gap.since
            marks = Batch.null(slots, self._table.types[slots], status.BAD_DATA_LOST, since)
            self.record(self._placed(self._dated(marks)))

    def caught_up(self) -> None:
        """Every ring is empty, so a gap that a kill makes now did not begin long ago."""
        self._raise_watermark(time.time_ns() - _IN_FLIGHT)
        if len(self._overtaken) or len(self._overtaken_before):
            self._end_gaps(np.setdiff1d(self._overtaken_before, self._overtaken))
            self._overtaken_before, self._overtaken = self._overtaken, self._overtaken[:0]

    def prepare_reload(self, draft: TagTable, plan: Plan, changed: Slots, fresh: Slots) -> Callable[[], None]:
        """Runs on a thread. Call the result once the table has switched, and before any other value comes."""
        consumers = list(self._wanted)
        tags = tag_list(draft, plan) if consumers else None
        wants = {consumer: consumer.wants(tags, plan) for consumer in consumers if tags is not None}

        def commit() -> None:
            self._plan, self._tags, self._flowing, now = plan, tags, True, time.time_ns()
            self._timeline.grow(len(self._table))
            self._timeline.begin(fresh, now)
            for consumer, before in list(self._wanted.items()):
                wanted = wants[consumer] if consumer in wants else consumer.wants(self._tag_list(), plan)
                before, exists = grown(before, len(wanted)), self._table.defined
                self._wanted[consumer] = wanted
                self._mark(consumer, np.flatnonzero(before & ~exists), status.BAD_NODE_ID_UNKNOWN, now)
                self._mark(consumer, np.flatnonzero(before & exists & ~wanted), status.BAD_OUT_OF_SERVICE, now)
                _give(consumer, TagsChanged(self._tag_list(), changed))
                self._give_current(consumer, np.flatnonzero(wanted & ~before))
            self._join_wants()

        return commit

    def _tag_list(self) -> TagList:
        if self._tags is None:
            self._tags = tag_list(self._table, self._plan)
        return self._tags

    def _open(self, consumer: Consumer, gap: Gap | None) -> None:
        slots = np.flatnonzero(self._wanted[consumer])
        _give(consumer, TagsChanged(self._tag_list(), np.flatnonzero(self._table.defined)))
        if gap:
            _give(consumer, gap)
        if gap and gap.since is not None and len(slots):
            # Others may have recorded later changes meanwhile, so the mark's time is this consumer's own.
            marks = Batch.null(slots, self._table.types[slots], status.BAD_DATA_LOST, gap.since + STEP)
            _give(consumer, Values(marks))
            self._timeline.keep_after(slots, gap.since + STEP)
        self._give_current(consumer, slots)
        for event in list(self.listed_alarms.values()):
            _give(consumer, AlarmChanged(event | {"change": "refresh"}))

    def _give_current(self, consumer: Consumer, slots: Slots) -> None:
        slots = slots[self._table.status[slots] != status.BAD_WAITING_FOR_INITIAL_DATA]
        self._give_own(consumer, self._as_of_now(slots))

    def _as_of_now(self, slots: Slots) -> Batch:
        return replace(self._table.read(slots), time=np.full(len(slots), time.time_ns()))

    def _mark(self, consumer: Consumer, slots: Slots, code: int, when: int) -> None:
        """End the last values of tags, which would otherwise seem to hold for ever."""
        self._give_own(consumer, Batch.null(slots, self._table.types[slots], code, when))

    def _give_own(self, consumer: Consumer, batch: Batch) -> None:
        if len(batch):
            self._note_time(placed := self._timeline.follow(batch))
            _give(consumer, Values(placed))

    def _dated(self, batch: Batch) -> Batch:
        if self._outage_since is not None:
            silent = batch.status == status.BAD_NO_COMMUNICATION
            batch = replace(batch, time=np.where(silent, self._outage_since, batch.time))
        return self._timeline.by_present_clock(batch, time.time_ns()) if self._timeline.left else batch

    def _end_gaps(self, slots: Slots) -> None:
        """No newer value has followed one that a mark overtook, so that one holds now."""
        slots = slots[self._timeline.in_gap(slots) & (self._table.status[slots] < status.BAD)]
        if len(slots):
            self.record(self._timeline.follow(self._as_of_now(slots)))

    def _placed(self, batch: Batch) -> Batch | None:
        if np.count_nonzero(overtaken := self._timeline.overtaken(batch, now := time.time_ns())):
            self._overtaken = np.union1d(self._overtaken, batch.slots[overtaken])
            if not len(batch := batch.take(~overtaken)):
                return None
        placed, set_back = self._timeline.place(batch, now)
        if set_back:
            self._newest = min(self._newest, now)
            self._tell(Gap(GapCause.CLOCK, now, now, 0))
        return placed

    def _without_replays(self, batch: Batch) -> Batch | None:
        """A worker that is asked for everything again sends values that have not changed, with old or new times."""
        table, slots = self._table, batch.where
        same: Mask = batch.bits == table.bits[slots]
        if not np.count_nonzero(same):
            self._in_gap[slots] = False
            return batch
        same &= (batch.status == table.status[slots]) & (batch.types == table.types[slots])
        same &= ~self._in_gap[slots] | (batch.time == table.time[slots])  # a new reading ends a gap
        if batch.boxed:
            for row, slot in zip(np.flatnonzero(same).tolist(), batch.slots[same].tolist(), strict=True):
                if (value := batch.boxed.get(slot)) is not None:
                    same[row] = same_boxed(value, table.boxed.get(slot))
        self._in_gap[batch.slots[~same]] = False
        return _rows(batch, ~same)

    def _note_time(self, batch: Batch) -> None:
        if self._watermark:
            self._raise_watermark(min(int(batch.time.max()), time.time_ns()))

    def _raise_watermark(self, to: int) -> None:
        self._newest = max(self._newest, to)
        if self._watermark:
            self._watermark.store(self._newest)

    def _join_wants(self) -> None:
        masks = [wanted for wanted in self._wanted.values() if wanted.any()]
        self._recorded = np.logical_or.reduce(masks) if masks else None
        if masks:
            self._timeline.grow(len(self._table))
            self._in_gap = grown(self._in_gap, len(self._table))

    def _tell(self, record: Record) -> None:
        for consumer in list(self._wanted):
            _give(consumer, record)


def tag_list(table: TagTable, plan: Plan) -> TagList:
    devices = np.full(len(table), "", object)
    for device in plan.devices.values():
        devices[device.slots] = devices[device.diagnostic_slots] = device.name
    aliases = {alias: table.slot_of[alias] for alias in plan.aliases}
    return TagList(table.names, devices, table.types.copy(), table.specs, table.descriptions, aliases)


def _rows(batch: Batch, keep: Mask) -> Batch | None:
    count = np.count_nonzero(keep)
    return None if not count else batch if count == len(batch) else batch.take(keep)


def _give(consumer: Consumer, record: Record) -> None:
    try:
        consumer.take(record)
    except Exception:
        log.exception("%s could not take a record", type(consumer).__name__)
