"""Puts the record stream into the spool, and adds what only the forwarder can know: its own gaps, and the first values
of an output that has just been given a tag."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgpack
import numpy as np

from pipeline.model import status
from pipeline.model.batch import Batch
from pipeline.model.output import Note, Output
from pipeline.model.records import AlarmChanged, AlarmEvent, Gap, GapCause, Record, TagsChanged, Values
from pipeline.model.selection import named
from pipeline.model.types import Mask, Slots
from pipeline.outputs.forwarder.present import Plant, not_before
from pipeline.outputs.spool.entries import Content, Interrupted, LayoutId, Noted
from pipeline.outputs.spool.layouts import EMPTY, EMPTY_ID, Layout
from pipeline.outputs.spool.spool import Spool
from pipeline.publisher.timeline import STEP

log = logging.getLogger(__name__)

_MERGED = 4096  # values in one record, past which copying it costs more than another record would
_UNKNOWN = (status.BAD_DATA_LOST, status.BAD_WAITING_FOR_INITIAL_DATA)


class Intake:
    def __init__(self, spool: Spool, started: int, forwarded_until: int) -> None:
        """`started` is when the gateway was. `forwarded_until` is 0, or how far its last forwarder came."""
        self.wake: dict[str, Callable[[], None]] = {}  # by output
        self.noters: dict[str, Output[Any]] = {}
        self.ended = True  # every tag has had a last Bad value
        self._spool = spool
        ledger = spool.ledger
        layout = spool.layouts.get(ledger.layout)
        if layout is None:
            ledger.layout, layout = EMPTY_ID, EMPTY
        spool.serve(layout.selections)
        died = self._interruptions(started, forwarded_until) if ledger.running else {}
        floor = max([ledger.time, *(each.until + STEP for each in died.values())])
        set_back = floor > (now := time.time_ns()) + 10**9
        self.present = Plant(layout, spool.head.position, 0 if set_back else floor // STEP * STEP)
        for name, interrupted in died.items():
            spool.account(name).gaps += 1
            spool.account(name).given_time = interrupted.until
            self._append(interrupted, {name: 1})
        if died:
            self._apply(self._null(layout.wanted, status.BAD_DATA_LOST, floor // STEP * STEP), now, next_entry=False)
        if set_back:
            self.take_gap(Gap(GapCause.CLOCK, now, now, 0))
        ledger.running = True

    @property
    def layout_id(self) -> LayoutId:
        return self._spool.ledger.layout

    def take_layout(self, encoded: bytes) -> None:
        spool, old = self._spool, self.present.layout
        key, layout = spool.layouts.add(encoded)
        spool.save_soon()
        if layout is old:
            return
        old_slots = layout.slots_in(old)
        stays = np.flatnonzero(old_slots >= 0)
        had = {name: _sent_alike(name, layout, stays, old, old_slots[stays]) for name in layout.selections}
        for name in old.selections:
            keeps = _sent_alike(name, old, old_slots[stays], layout, stays)
            self._take_away(name, old.mask(name) & ~keeps)
        self.present.follow(layout, old_slots)
        spool.ledger.layout = key
        spool.serve(layout.selections)
        self._append(None, dict.fromkeys(layout.selections, 1))
        for name in self.noters:
            self._note(name, TagsChanged(layout.tags, layout.changed_from(old, name)))
        for name in layout.selections:
            self.give_current(name, layout.mask(name) & ~had[name], with_alarms=name not in old.selections)

    def take_values(self, batches: Sequence[Batch], only_unknown: bool = False) -> None:
        now = time.time_ns()
        # A note may read other tags as they were when its record came, so then no later poll may be taken with it.
        apart = len(batches) < 2 or any(output.notes_each_poll for output in self.noters.values())
        for batch in batches if apart else _merged(batches, len(self.present.layout.tags)):
            if only_unknown:
                batch = batch.take(self.present.has(*_UNKNOWN)[batch.slots])
            if np.count_nonzero(batch.status) and (marks := batch.status == status.BAD_DATA_LOST).any():
                batch = batch.take(~marks | (self.present.read(batch.slots).status != status.BAD_DATA_LOST))
            if len(batch):
                self.ended = False
                self._record_values(batch, now)

    def take_alarm(self, event: AlarmEvent) -> None:
        if self.present.apply_alarm(event, self._spool.head.position + 1):
            self._record(AlarmChanged(event), dict.fromkeys(self._spool.head.totals, 1))

    def take_gap(self, gap: Gap) -> None:
        if self.ended and gap.cause is GapCause.RESTART:
            return  # `interrupt` has told of it
        if gap.cause is not GapCause.CLOCK:
            for name in self._spool.head.totals:
                account = self._spool.account(name)
                account.lost, account.gaps = account.lost + (gap.values or 0), account.gaps + 1
        self._record(gap, dict.fromkeys(self._spool.head.totals, 1))

    def interrupt(self, since: int) -> None:
        """The publisher has died or is frozen, so no value is known to hold."""
        unmarked = self.present.layout.wanted & ~self.present.has(*_UNKNOWN)
        if unmarked.any() and not self.ended:
            self.take_gap(Gap(GapCause.RESTART, since, now := time.time_ns(), None))
            self._record_values(self._null(unmarked, status.BAD_DATA_LOST, since + STEP), now)
        self.ended = True

    def close(self) -> None:
        """The publisher has stopped. Its last marks have come, unless its ring had overflowed."""
        if not self.present.is_bad().all():
            self.interrupt(self._spool.head.time)
        self.ended = True

    def give_current(self, name: str, wanted: Mask, with_alarms: bool = False) -> None:
        slots = np.flatnonzero(wanted & ~self.present.has(status.BAD_WAITING_FOR_INITIAL_DATA))
        self.give(name, self.present.read(slots))
        for event in self.present.alarms.values() if with_alarms else ():
            self._append(AlarmChanged(event | {"change": "refresh"}), {name: 1})

    def give(self, name: str, batch: Batch) -> None:
        """Values for one output alone."""
        if len(batch):
            self._append(Values(not_before(batch, self._spool.account(name).marked_time + STEP)), {name: len(batch)})

    def _take_away(self, name: str, dropped: Mask) -> None:
        """An output's last value of a tag must not seem to hold for ever."""
        slots = np.flatnonzero(dropped & ~self.present.is_bad())
        if len(slots):
            current, now = self.present.read(slots), time.time_ns() // STEP * STEP
            marks = not_before(Batch.null(slots, current.types, status.BAD_OUT_OF_SERVICE, now), current.time + STEP)
            self._spool.account(name).marked_time = now
            self._append(Values(marks), {name: len(slots)})

    def _interruptions(self, started: int, forwarded_until: int) -> dict[str, Interrupted]:
        ledger, found = self._spool.ledger, {}
        for name in self._spool.head.totals:
            account = ledger.accounts[name]
            since = max(ledger.time, account.time) if ledger.writing else forwarded_until
            found[name] = Interrupted(since or None, max(since, forwarded_until or started - 2 * STEP))
        return found

    def _null(self, which: Mask, code: int, when: int) -> Batch:
        slots = np.flatnonzero(which & named(self.present.layout.tags.names))
        return Batch.null(slots, self.present.read(slots).types, code, when)

    def _apply(self, batch: Batch, now: int, next_entry: bool = True) -> None:
        self.present.apply(batch, self._spool.head.position + next_entry, now)

    def _record_values(self, batch: Batch, now: int) -> None:
        layout, batch = self.present.layout, self.present.in_order(batch, now)
        self._apply(batch, now)
        counts = {name: int(np.count_nonzero(layout.mask(name)[batch.where])) for name in layout.selections}
        self._record(Values(batch), {name: count for name, count in counts.items() if count})

    def _record(self, record: Values | AlarmChanged | Gap, counts: Mapping[str, int]) -> None:
        self._append(record, counts)
        for name in self.noters:
            self._note(name, record)

    def _note(self, name: str, record: Record) -> None:
        output = self.noters[name]
        try:
            for note in output.notes(record) if name in self._spool.head.totals else ():
                # As the disk would give it back, so that a replay is the same and a note that cannot be kept fails now.
                data = msgpack.unpackb(msgpack.packb(note.data, unicode_errors="replace"), strict_map_key=False)
                self._append(Noted(output.settings.kind, Note(data)), {name: 1})
        except Exception:
            log.exception("output %s could not take note of a record", name)

    def _append(self, content: Content, counts: Mapping[str, int]) -> None:
        if counts:
            self._spool.append(content, counts, time.time_ns())
            self.present.position = self._spool.head.position
            for name in counts.keys() & self.wake.keys():
                self.wake[name]()


def _sent_alike(output: str, one: Layout, slots: Slots, other: Layout, other_slots: Slots) -> Mask:
    """By slot of `one`. A far end knows only names, so a tag under another alias ends one record and begins another."""
    alike = np.zeros(len(one.tags), np.bool_)
    if output in other.selections:
        alike[slots] = one.names(output)[slots] == other.names(output)[other_slots]
    return alike


def _merged(batches: Iterable[Batch], size: int) -> Iterator[Batch]:
    """Polls that share no tag become one record, since most of the work after this is for each record."""
    seen, count = np.zeros(size, np.bool_), 0
    group: list[Batch] = []
    for batch in batches:
        if group and (count >= _MERGED or np.count_nonzero(seen[batch.where])):
            yield (joined := Batch.join(group))
            seen[joined.where], group, count = False, [], 0
        seen[batch.where] = True
        group.append(batch)
        count += len(batch)
    yield Batch.join(group)
