"""Whose turn it is on a shared line.

Writes go first, and the rest in the order that they came. But after a timeout, the units that are known to answer get
their due polls before the line is risked on one that may be silent. Those that have not been asked since then are in
doubt, and come next.
"""

import asyncio
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

_BETWEEN_REQUESTS = 0.003  # within this, a unit that has just been answered asks again, if it has more to ask
_REST_PER_TRY = 4  # timeouts left to the living for each one spent on a dead unit
_LONGEST_REST = 20.0


@dataclass(eq=False, kw_only=True)
class Record:
    """How a unit has answered."""

    misses: int = 0  # unanswered requests in a row
    wave: int = -1  # in which it last answered
    in_doubt: float = 0.0  # seconds lost to timeouts and to waiting, since it may have fallen silent


class _Waiter(NamedTuple):
    turn: asyncio.Future[None]
    record: Record
    urgent: bool
    since: float


class Turns:
    def __init__(self) -> None:
        self.busy = False
        self.wave = 0  # a new one begins when a unit that answered falls silent, since others may have with it
        self._waiting: list[_Waiter] = []
        self._favoured_until = self._next_try = 0.0
        self._timed_out = 0.0  # seconds in this wave
        self._from_the_back = False
        self._pause: asyncio.TimerHandle | None = None

    @property
    def contended(self) -> bool:
        return bool(self._waiting)

    async def take(self, record: Record, urgent: bool) -> None:
        if not self.busy and not (self._waiting and not urgent and self._doubt(record)):
            self.busy = True
            return
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Waiter(turn, record, urgent, monotonic()))
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.release()
            raise

    def release(self) -> None:
        self.busy = False
        if self._waiting:
            self._hand_on(patient=True)

    def missed(self, record: Record, timeout: float) -> None:
        if record.wave == self.wave:
            self.wave, self._timed_out = self.wave + 1, 0.0
        self._timed_out += timeout
        record.in_doubt = record.in_doubt + timeout if record.misses else self._timed_out
        record.misses += 1
        self._favoured_until = monotonic() + timeout
        self._from_the_back ^= True  # neighbours often fall silent together

    def is_unasked(self, record: Record) -> bool:
        """Whether it used to answer, and has not been asked since another fell silent."""
        return record.wave >= 0 and self._doubt(record) == 1

    async def rest(self, timeout: float) -> None:
        """Before a dead unit is tried. However many there are, they take only a small share of the line's time."""
        now = monotonic()
        start = min(max(now, self._next_try) + _REST_PER_TRY * timeout, now + _LONGEST_REST)
        self._next_try = start + timeout
        await asyncio.sleep(start - now)

    def _hand_on(self, patient: bool) -> None:
        if self._pause:
            self._pause.cancel()
            self._pause = None
        waiting = self._waiting
        while waiting and not self.busy:
            waiter = self._next()
            if patient and not waiter.urgent and self._doubt(waiter.record) and monotonic() < self._favoured_until:
                self._pause = asyncio.get_running_loop().call_later(_BETWEEN_REQUESTS, self._hand_on, False)
                return
            waiting.remove(waiter)
            if not waiter.turn.done():
                self.busy = True
                waiter.turn.set_result(None)

    def _next(self) -> _Waiter:
        waiting = self._waiting
        for waiter in waiting:
            if waiter.urgent:
                return waiter
        return waiting[0] if waiting[0].since > self._favoured_until else min(waiting, key=self._place)

    def _place(self, waiter: _Waiter) -> tuple[float, int, float]:
        doubt = self._doubt(waiter.record)
        order = -waiter.since if doubt == 1 and self._from_the_back else waiter.since
        return max(waiter.since, self._favoured_until if doubt else 0.0), doubt, order

    def _doubt(self, record: Record) -> int:
        """0 for a unit that has answered in this wave, 1 for one that has not been asked, 2 for one that was silent."""
        return 2 if record.misses else int(record.wave != self.wave)
