"""Gives each recorded change of a tag a later time than the one before. No I/O; times are nanoseconds since 1970.

A change keeps its source time where that is in order. Else it is late, and one of these holds:

| The tag's last time is                 | A value gets                      | A Bad status gets |
|----------------------------------------|-----------------------------------|-------------------|
| a little later, as after a close race  | the last time and a microsecond   | the same          |
| that of a mark, made while it was held | none: it lies within the gap      | the same          |
| much later: a slow or a standing clock | the time of its arrival           | the same as above |
| in the future: a clock was set back    | a new beginning, at the present   | the same as above |
"""

from dataclasses import replace

import numpy as np

from pipeline.model.batch import Batch
from pipeline.model.status import BAD
from pipeline.model.table import grown
from pipeline.model.types import Mask, Slots, Times

STEP = 1000  # the least between two times, since stores keep microseconds
_A_LITTLE = 2 * 10**9
_TO_NOTICE = 30 * 10**9  # that a source has fallen silent
_STEPS_BACK = 8  # of the clock, that a value on its way may have missed


class Timeline:
    def __init__(self, floor: int) -> None:
        """Nothing that was recorded before this timeline began is later than `floor`."""
        self._floor = floor
        self.left: list[int] = []  # the times from which the gateway's clock was set back, until it reaches them again
        self._next: Times = np.zeros(0, np.int64)  # by slot: the earliest time that its next change may have
        self._marked: Times = np.zeros(0, np.int64)  # by slot: when its last Bad status was
        self._unheard: Times = np.zeros(0, np.int64)  # by slot: how early a value can be that this status overtook

    def grow(self, size: int) -> None:
        self._marked, self._unheard = grown(self._marked, size), grown(self._unheard, size)
        self._next = grown(self._next, size, self._floor + STEP)

    def begin(self, slots: Slots, at: int) -> None:
        """For slots that have a new tag, whose name may have been recorded from another slot until then."""
        self._next[slots] = at + STEP

    def keep_after(self, slots: Slots, at: int) -> None:
        """For a mark that only one consumer gets. Like any other, it may overtake values that are on their way."""
        slots = slots[self._next[slots] <= at]
        unseen = slots[self._next[slots] == self._floor + STEP]  # an earlier publisher had their last values
        self._note_marks(slots, np.full(len(slots), at))
        self._unheard[unseen] = at - _TO_NOTICE
        self._next[slots] = at + STEP

    def set_back(self, to: int) -> None:
        self._floor = min(self._floor, to)
        np.minimum(self._next, to + STEP, out=self._next)

    def leave(self, at: int) -> None:
        self.left = [*self.left[-_STEPS_BACK:], at]

    def by_present_clock(self, batch: Batch, now: int) -> Batch:
        """What was dated just before the clock was set back gets the time of its arrival, and not one in the future."""
        self.left = [at for at in self.left if at > now]
        for at in self.left:
            if (early := (batch.time > max(now + _A_LITTLE, at - _TO_NOTICE)) & (batch.time <= at)).any():
                batch = replace(batch, time=np.where(early, now, batch.time))
        return batch

    def late(self, batch: Batch) -> Mask:
        return batch.time < self._next[batch.where]

    def advance(self, batch: Batch) -> None:
        """For a batch of which nothing is late."""
        if np.count_nonzero(batch.status):
            self._note_marks(batch.slots[bad := batch.status >= BAD], batch.time[bad])
        self._next[batch.where] = batch.time + STEP

    def follow(self, batch: Batch) -> Batch:
        """For what the gateway dates itself, such as a mark. It comes after the last time, whatever clock gave that."""
        self.advance(placed := replace(batch, time=np.maximum(batch.time, self._next[batch.slots])))
        return placed

    def in_gap(self, slots: Slots) -> Mask:
        """Whether the last that was recorded of them is a mark."""
        marked: Mask = self._next[slots] == self._marked[slots] + STEP
        return marked

    def overtaken(self, batch: Batch, now: int) -> Mask:
        """The values from well before a mark that was made while they were on their way. No later time is true."""
        slots, marked = batch.slots, self._marked[batch.slots]
        before = (self._unheard[slots] <= batch.time) & (batch.time < marked - _A_LITTLE) & (marked <= now + _A_LITTLE)
        return (batch.status < BAD) & before & self.in_gap(slots)

    def place(self, batch: Batch, now: int) -> tuple[Batch, bool]:
        """The batch with its times in order, and whether any of its tags has had to begin anew."""
        earliest, is_value = self._next[batch.slots], batch.status < BAD
        far_behind = is_value & (batch.time < earliest - _A_LITTLE)
        set_back = far_behind & (earliest > now + _A_LITTLE)
        anew = np.where(batch.time < now - _A_LITTLE, now, batch.time)
        times = np.where(set_back, anew, np.maximum(np.where(far_behind, now, batch.time), earliest))
        self.advance(placed := replace(batch, time=times))
        return placed, bool(set_back.any())

    def _note_marks(self, slots: Slots, times: Times) -> None:
        after_value = np.maximum(self._next[slots], times - _TO_NOTICE)
        self._unheard[slots] = np.where(self.in_gap(slots), self._unheard[slots], after_value)
        self._marked[slots] = times
