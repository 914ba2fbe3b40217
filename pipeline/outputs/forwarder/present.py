"""The plant as of the newest record."""

from dataclasses import replace

import numpy as np

from pipeline.model import status
from pipeline.model.batch import Batch
from pipeline.model.output import Position
from pipeline.model.records import AlarmEvent, TagList
from pipeline.model.table import TagTable
from pipeline.model.types import Mask, Objects, Slots, Times
from pipeline.outputs.spool.layouts import Layout
from pipeline.publisher.timeline import STEP, Timeline

_LATENCY = 10**8  # nanoseconds by which the way of two values to the forwarder may differ


class Plant:
    def __init__(self, layout: Layout, position: Position, floor: int) -> None:
        """`floor` is the time of the last record that an earlier run gave to any output."""
        self.position = position
        self.alarms: dict[str, AlarmEvent] = {}  # those that an operator should see
        self.last_events: dict[str, tuple[Position, AlarmEvent]] = {}
        self._floor = floor
        self._slot_of: dict[str, int] | None = None
        self._begin(layout)

    def follow(self, layout: Layout, old_slots: Slots) -> None:
        """Tags keep their values by name. One that nobody wants is no longer told of, so it has none."""
        old, changed_at, arrived = self._table, self._changed_at, self._arrived
        self._begin(layout)
        slots = np.flatnonzero(old_slots >= 0)
        were, table = old_slots[slots], self._table
        table.time[slots], self._changed_at[slots], self._arrived[slots] = (
            old.time[were],
            changed_at[were],
            arrived[were],
        )
        self._timeline.advance(table.read(slots))
        kept = slots[layout.wanted[slots]]
        table.apply(moved(old.read(old_slots[kept]), kept))
        retyped = (table.status >= status.BAD) & (layout.tags.types != 0)
        table.types[retyped] = layout.tags.types[retyped]

    def in_order(self, batch: Batch, now: int) -> Batch:
        """With whole microseconds, which is what the disk keeps, and after every mark that was made here."""
        batch = Batch(batch.slots, batch.types, batch.bits, batch.status, _in_steps(batch.time), batch.boxed)
        if np.count_nonzero(self._timeline.late(batch)):
            return self._timeline.place(batch, now // STEP * STEP)[0]
        self._timeline.advance(batch)
        return batch

    def apply(self, batch: Batch, position: Position, now: int) -> None:
        self._table.apply(batch)
        self._changed_at[batch.where], self._arrived[batch.where] = position, now

    def apply_alarm(self, event: AlarmEvent, position: Position) -> bool:
        """Whether it is news."""
        name = event["alarm"]
        if event["retain"]:
            self.alarms[name] = event
        else:
            self.alarms.pop(name, None)
        last = self.last_events.get(name)
        if last and event["change"] == "refresh" and last[1]["event_id"] == event["event_id"]:
            return False
        self.last_events[name] = position, event
        return True

    def read(self, slots: Slots) -> Batch:
        return self._table.read(slots)

    def has(self, *codes: int) -> Mask:
        return np.isin(self._table.status, codes)

    def is_bad(self) -> Mask:
        return self._table.status >= status.BAD

    def slot_of(self, name: str) -> int | None:
        if self._slot_of is None:
            tags = self.layout.tags
            self._slot_of = {name: slot for slot, name in enumerate(tags.names.tolist()) if name} | dict(tags.aliases)
        return self._slot_of.get(name)

    def held_at(self, position: Position, slots: Slots, here: Slots) -> Batch:
        """Those values of an earlier layout's slots that have not changed since. `here` has their slots now, or -1."""
        slots, here = slots[here >= 0], here[here >= 0]
        held = (self._changed_at[here] <= position) & (self._table.status[here] != status.BAD_WAITING_FOR_INITIAL_DATA)
        return moved(self.read(here[held]), slots[held])

    def clock_lead(self, here: Slots) -> Times:
        """How far the sources' clocks may be ahead of the gateway's."""
        lead, known = np.zeros(len(here), np.int64), here >= 0
        arrived = self._arrived[here[known]]
        ahead = self._table.time[here[known]] - arrived
        lead[known] = np.where((arrived > 0) & (ahead > _LATENCY // 100), (ahead + _LATENCY) // STEP * STEP, 0)
        return lead

    def _begin(self, layout: Layout) -> None:
        size = len(layout.tags)
        self.layout = layout
        self._table = table = TagTable()  # its columns of values alone
        table.types, table.bits = layout.tags.types.copy(), np.zeros(size, np.uint64)
        table.status = np.full(size, status.BAD_WAITING_FOR_INITIAL_DATA, np.uint32)
        table.time = np.full(size, self._floor, np.int64)
        self._timeline = Timeline(self._floor)
        self._timeline.grow(size)
        self._changed_at, self._arrived = np.zeros(size, np.int64), np.zeros(size, np.int64)
        self._slot_of = None


class PresentFor:
    """The `Present` of one output."""

    def __init__(self, plant: Plant, output: str) -> None:
        self._plant, self._output = plant, output
        self.read, self.slot_of, self.alarms = plant.read, plant.slot_of, plant.alarms

    @property
    def tags(self) -> TagList:
        return self._plant.layout.tags

    @property
    def names(self) -> Objects:
        return self._plant.layout.names(self._output)

    @property
    def position(self) -> Position:
        return self._plant.position


def _in_steps(times: Times) -> Times:
    """The values of one poll often share one time, which is then held once."""
    if times.strides == (0,):
        return np.ndarray(len(times), np.int64, times[:1] // STEP * STEP, strides=(0,))
    return times // STEP * STEP


def moved(batch: Batch, slots: Slots) -> Batch:
    """The same values in other slots."""
    new_slot = dict(zip(batch.slots.tolist(), slots.tolist(), strict=True)) if batch.boxed else {}
    return replace(batch, slots=slots, boxed={new_slot[slot]: value for slot, value in batch.boxed.items()})


def not_before(batch: Batch, earliest: int | Times) -> Batch:
    return replace(batch, time=np.maximum(batch.time, earliest))
