"""Finds what changed in a scan group, and remembers it until the ring has taken it. No I/O.

Values are compared bit by bit, so a steady NaN is no change. A deadband is measured from the last value accepted, and
holds back neither a change of status nor the first change after a write.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from operator import is_not
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.device_io.invalid_values import InvalidValues
from pipeline.device_io.scaling import Scaling
from pipeline.model.batch import Batch, boxed_rows
from pipeline.model.driver import Reading
from pipeline.model.status import BAD
from pipeline.model.tag import Tag
from pipeline.model.types import Boxed, DataType, Mask, Slots, Times, Types, same_boxed, to_floats

ALL = slice(None)
_UNREAD = 0xFFFF_FFFF  # no real status, so any reading differs from it
_ROUNDING32, _ROUNDING64 = 2.0**-23, 2.0**-50


@dataclass
class Losses:
    """Changes that were replaced or forgotten while they waited for the ring."""

    rows: Mask
    since: int
    count: int = 0


class Tracker:
    def __init__(self, slots: Slots, tags: Sequence[Tag]) -> None:
        specs = [tag.spec for tag in tags]
        distinct = {id(spec): spec for spec in specs}  # like tags share theirs
        codes = {key: spec.served_code for key, spec in distinct.items()}
        self._last = Batch.null(slots, np.array([codes[id(spec)] for spec in specs], np.uint8), _UNREAD)
        self._scaling = Scaling(specs) if any(spec.scaled for spec in distinct.values()) else None
        self._invalid = InvalidValues(specs) if any(spec.invalid for spec in distinct.values()) else None
        deadbands = np.array([spec.deadband for spec in specs])
        self._deadband = deadbands if deadbands.any() else None
        self._lifted: dict[int, float] = {}  # the deadbands of rows that were written, until they change
        self.starved = False  # the ring has refused what is dirty
        self.losses: Losses | None = None
        self.dirty: Mask = np.zeros(len(slots), np.bool_)

    def update(self, reading: Reading, now: int | Times, rows: Slots | slice = ALL, skip: Slots | None = None) -> None:
        """Take a reading of the tags at `rows`, apart from its entries at `skip`."""
        raw_types = reading.types
        if self._invalid:
            reading = self._invalid.apply(reading, rows)
        if self._scaling:
            reading = self._scaling.apply(reading, rows)
        last, types, bits, codes = self._last, reading.types, reading.bits, reading.status
        if np.maximum.reduce(codes, initial=0) >= BAD:
            bad = codes >= BAD
            bits = np.where(bad, np.uint64(0), bits)
            types = np.where(bad & (types == 0), last.types[rows], types)
        changed = bits != last.bits[rows]
        if reading.time is not None:
            changed |= reading.time != last.time[rows]
        if self._deadband is not None:
            changed &= ~self._within_deadband(self._deadband[rows], reading, rows, raw_types)
        changed |= codes != last.status[rows]
        changed |= types != last.types[rows]
        if skip is not None:
            changed[skip] = False
        if reading.boxed:
            self._update_boxed(reading, rows, changed, skip)
        count = np.count_nonzero(changed)
        if not count:
            return
        source = ALL if count == len(changed) else changed.nonzero()[0]
        target = source if isinstance(rows, slice) else rows[source]
        if self.starved:
            self._lose(target)
        last.types[target] = types[source]
        last.bits[target] = bits[source]
        last.status[target] = codes[source]
        times = now if reading.time is None else reading.time
        last.time[target] = times if isinstance(times, int) else times[source]
        self.dirty[target] = True
        if self._lifted and self._deadband is not None:
            for row in self._lifted.keys() & set(np.arange(len(self.dirty))[target].tolist()):
                self._deadband[row] = self._lifted.pop(row)

    def show_next_change(self, rows: list[int]) -> None:
        """However small it is. A device may take a while to show what was written."""
        if self._deadband is not None:
            self._lifted |= {row: self._deadband[row] for row in rows if self._deadband[row]}
            self._deadband[rows] = 0

    def mark_unread(self, code: int, now: int) -> None:
        """Give a Bad status to the rows that have had no reading."""
        unread = self._last.status == _UNREAD
        self._last.status[unread], self._last.bits[unread], self._last.time[unread] = code, 0, now
        self.dirty |= unread

    def with_values(self, rows: Slots) -> Slots:
        """Those of the rows whose last reading was not Bad."""
        return rows[self._last.status[rows] < BAD]

    def simplest_good_row(self) -> int | None:
        """One that the device answers, and a number or a bool if there is one."""
        good = self._last.status < BAD
        plain = good & ~boxed_rows(self._last.types)
        return int((plain if plain.any() else good).argmax()) if good.any() else None

    def pending(self) -> tuple[Slots | slice, Batch] | None:
        """The dirty rows and their values, valid until the next update."""
        count = np.count_nonzero(self.dirty)
        if not count:
            return None
        if count == len(self.dirty):
            return ALL, self._last
        rows = self.dirty.nonzero()[0]
        return rows, self._last.take(rows)

    def refused(self) -> int:
        """How many tags were last read as Bad."""
        return int(np.count_nonzero((self._last.status >= BAD) & (self._last.status != _UNREAD)))

    def forget(self) -> None:
        """Make every value of the next reading a change."""
        if self.starved:
            self._lose(ALL)
        self._last.status[:] = _UNREAD
        self.dirty[:] = False

    def repeat(self) -> None:
        """Make every value already read dirty again."""
        self.dirty = self._last.status != _UNREAD

    def inherit(self, other: "Tracker") -> None:
        """Carry on from another tracker for the slots that both hold."""
        new, old = self._last, other._last
        _, mine, theirs = np.intersect1d(new.slots, old.slots, assume_unique=True, return_indices=True)
        for column in ("types", "bits", "status", "time"):
            getattr(new, column)[mine] = getattr(old, column)[theirs]
        new.boxed.update(old.take(theirs).boxed)
        self.dirty[mine] = other.dirty[theirs]
        self.starved |= other.starved

    def take_losses(self) -> tuple[Slots, int, int]:
        """Their slots, the time of the earliest, and how many changes they were."""
        losses, self.losses = self.losses, None
        assert losses is not None
        return self._last.slots[losses.rows], losses.since, losses.count

    def _lose(self, rows: Slots | slice) -> None:
        lost = np.arange(len(self.dirty))[rows][self.dirty[rows]]
        if len(lost):
            since = int(self._last.time[lost].min())
            self.losses = losses = self.losses or Losses(np.zeros_like(self.dirty), since)
            losses.rows[lost], losses.since, losses.count = True, min(losses.since, since), losses.count + len(lost)

    def _within_deadband(
        self, deadband: NDArray[np.float64], reading: Reading, rows: Slots | slice, raw_types: Types
    ) -> Mask:
        last, types = self._last, reading.types
        rounding = np.where(raw_types == DataType.FLOAT32.value, _ROUNDING32, _ROUNDING64)
        with np.errstate(all="ignore"):
            new, old = to_floats(reading.bits, types), to_floats(last.bits[rows], last.types[rows])
        numbers = (types >= DataType.INT8.value) & (types <= DataType.FLOAT64.value)
        within: Mask = _closer(new, old, deadband, rounding) & numbers
        return within

    def _update_boxed(self, reading: Reading, rows: Slots | slice, changed: Mask, skip: Slots | None) -> None:
        live = boxed_rows(reading.types) & (reading.status < BAD)
        if skip is not None:
            live[skip] = False
        entries, known = live.nonzero()[0], self._last.boxed
        slots, values = self._last.slots[rows][entries].tolist(), list(map(reading.boxed.get, entries.tolist()))
        olds = list(map(known.get, slots))
        fresh = list(map(is_not, values, olds))  # the same object again is no change
        if not any(fresh):
            return
        entries = entries[np.array(fresh)]
        deadbands = [0.0] * len(entries) if self._deadband is None else self._deadband[rows][entries].tolist()
        candidates = compress(zip(slots, values, olds, strict=True), fresh)
        flags = changed[entries].tolist()
        for at, (slot, value, old) in enumerate(candidates):
            if flags[at] or not (same_boxed(value, old) or (deadbands[at] and _close(value, old, deadbands[at]))):
                flags[at] = True
                if value is None:
                    del known[slot]
                else:
                    known[slot] = value
        changed[entries] = flags


def _close(new: Boxed | None, old: Boxed | None, deadband: float) -> bool:
    if not isinstance(new, np.ndarray) or not isinstance(old, np.ndarray):
        return False
    if new.shape != old.shape or new.dtype != old.dtype or new.dtype.kind in "bO":
        return False
    rounding = _ROUNDING32 if new.dtype == np.float32 else _ROUNDING64
    new, old = new.astype(np.float64), old.astype(np.float64)
    return bool((_closer(new, old, deadband, rounding) | (new == old) | (np.isnan(new) & np.isnan(old))).all())


def _closer(new: NDArray[Any], old: NDArray[Any], deadband: Any, rounding: Any) -> Mask:
    """A step that equals the deadband in decimal, as from 0.2 to 0.3, is not closer, however it was rounded."""
    with np.errstate(all="ignore"):
        slack = np.minimum(rounding * np.maximum(np.abs(new), np.abs(old)), deadband / 2)
        closer: Mask = np.abs(new - old) < deadband - slack
    return closer
