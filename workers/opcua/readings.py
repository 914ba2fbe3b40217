"""Checks, splits and stores decoded values, as columns. No I/O."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipeline.model import status
from pipeline.model.driver import Reading
from pipeline.model.tag import Tag
from pipeline.model.types import ARRAY, Mask, Slots


class Loss(NamedTuple):
    before: Mask  # by entry: changes of its row were lost just before it
    since: int


class Declared:
    """What the config says of some tags' types, as columns."""

    def __init__(self, tags: Sequence[Tag]) -> None:
        self._types = np.array([tag.spec.raw_code for tag in tags], np.uint8)
        self._lengths = np.array([tag.spec.count for tag in tags], np.intp)

    def check(self, rows: Slots, reading: Reading) -> Reading:
        """Makes Bad each value that is not of its tag's declared type or length, and gives Bad values that type."""
        types, lengths = self._types[rows], self._lengths[rows]
        wrong = (types & ~np.uint8(ARRAY) != 0) & (reading.types != types)
        wrong |= (lengths != 0) & (reading.types < ARRAY)
        for row, value in reading.boxed.items():
            wrong[row] |= lengths[row] not in (0, len(value))
        if wrong.any():
            refuse(reading, np.flatnonzero(wrong), status.BAD_TYPE_MISMATCH)
        bad = reading.status >= status.BAD
        reading.types[bad] = np.where(types[bad] == ARRAY, 0, types[bad])
        return reading

    def refusals(self, rows: Slots, codes: Sequence[int] | int) -> Reading:
        count = len(rows)
        blank = np.zeros(count, np.uint8), np.zeros(count, np.uint64), np.full(count, codes, np.uint32)
        return self.check(rows, Reading(*blank, time=np.full(count, time.time_ns())))


def refuse(reading: Reading, rows: Slots | int, code: int) -> None:
    """The gateway cannot serve these values. A Bad status from the server stays as it is."""
    reading.status[rows] = np.where(reading.status[rows] >= status.BAD, reading.status[rows], np.uint32(code))
    reading.types[rows] = 0


def take(reading: Reading, entries: Slots) -> Reading:
    boxed = {}
    if reading.boxed:
        boxed = {at: reading.boxed[entry] for at, entry in enumerate(entries.tolist()) if entry in reading.boxed}
    times = None if reading.time is None else reading.time[entries]
    return Reading(reading.types[entries], reading.bits[entries], reading.status[entries], boxed, times)


def store(target: Reading, rows: Slots, source: Reading) -> None:
    target.types[rows], target.bits[rows], target.status[rows] = source.types, source.bits, source.status
    if target.time is not None and source.time is not None:
        target.time[rows] = source.time
    for entry, value in source.boxed.items():
        target.boxed[int(rows[entry])] = value


def in_turns(rows: Slots, reading: Reading, loss: Loss | None = None) -> Iterator[tuple[Slots, Reading]]:
    """Splits values so that no part has a row twice, and the values of each row keep their order."""
    order = rows.argsort(kind="stable")
    ordered = rows[order]
    repeats = ordered[1:] == ordered[:-1]
    if not loss and not repeats.any():
        yield rows, reading
        return
    places = np.arange(len(rows))
    turns = places - np.maximum.accumulate(np.where(np.append(False, repeats), 0, places))
    for entries in np.split(order[turns.argsort(kind="stable")], np.bincount(turns).cumsum()[:-1]):
        if loss and len(after := entries[loss.before[entries]]):
            yield rows[after], replace(take(reading, after), missed_since=loss.since)
            entries = entries[~loss.before[entries]]
        if len(entries):
            yield rows[entries], take(reading, entries)
