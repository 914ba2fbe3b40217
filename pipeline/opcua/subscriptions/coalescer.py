"""Feeds the engine from the hub. Small batches that come close together are offered as one."""

import asyncio
import math
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pipeline.model.batch import Batch
from pipeline.opcua.subscriptions.engine import ItemEngine
from pipeline.runtime.turns import next_turn

_ENOUGH = 4096  # values; beyond this, joining batches saves nothing
_LARGE = 1024  # values of a batch that gains nothing by waiting for others


class Timer:
    """One timer that can be brought forward."""

    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring = ring
        self._loop = asyncio.get_running_loop()
        self._handle: asyncio.Handle | None = None
        self._when = math.inf

    def no_later_than(self, when: float) -> None:
        if when < self._when:
            self.cancel()
            self._when = when
            if (delay := when - time.monotonic()) > 0:
                # The event loop rounds to milliseconds, and must not ring early.
                self._handle = self._loop.call_later(delay + 0.001, self._fire)
            else:
                self._handle = self._loop.call_soon(self._fire)

    def cancel(self) -> None:
        if self._handle:
            self._handle.cancel()
        self._handle, self._when = None, math.inf

    def _fire(self) -> None:
        self._handle, self._when = None, math.inf
        self._ring()


class Coalescer:
    def __init__(self, engine: ItemEngine) -> None:
        self._engine = engine
        self.patience = 0.0  # seconds that a batch may wait for others
        self._batches: list[Batch] = []
        self._arrivals: list[float] = []
        self._size = 0
        self._waiting = np.zeros(0, np.bool_)  # by slot
        self._flushed = 0.0
        self.held_since = math.inf  # during a flush: when the first of its batches came
        self._in_line = False
        self.timer = Timer(self._ring)

    def take(self, batch: Batch) -> None:
        if not self._engine.items.count or not len(batch):
            return
        now = time.monotonic()
        if len(batch) >= _LARGE:
            self.flush()
            self._offer(batch, now)
            return
        if len(self._waiting) != len(self._engine.table):
            self.flush()
            self._waiting = np.zeros(len(self._engine.table), np.bool_)
        if self._batches and np.count_nonzero(self._waiting[batch.slots]):
            self.flush()
        self._batches.append(batch)
        self._arrivals.append(now)
        self._size += len(batch)
        if self._size >= _ENOUGH or now >= self._flushed + self.patience:
            self.flush()
        else:
            self._waiting[batch.slots] = True
            self.timer.no_later_than(self._flushed + self.patience)

    def flush(self) -> None:
        """Call before anything reads the queues or changes an item."""
        if not self._batches:
            return
        batches, arrivals = self._batches, self._arrivals
        self._batches, self._arrivals, self._size, self._flushed = [], [], 0, time.monotonic()
        batch = Batch.join(batches)
        self._waiting[batch.slots] = False
        self.held_since = arrivals[0]
        try:
            self._offer(batch, arrivals[0] if len(batches) == 1 else np.repeat(arrivals, list(map(len, batches))))
        finally:
            self.held_since = math.inf

    def _offer(self, batch: Batch, arrived: float | NDArray[np.float64]) -> None:
        self._engine.offer(batch, arrived)
        self._await_release()

    def _ring(self) -> None:
        self.flush()
        self._engine.release(time.monotonic())
        self._await_release()

    def _await_release(self) -> None:
        if (when := self._engine.next_release) is not None:
            self.timer.no_later_than(when)
        if self._engine.put_off and not self._in_line:
            self._in_line = True
            next_turn(self._catch_up)

    def _catch_up(self) -> None:
        try:
            self.flush()
            self._engine.catch_up()
        finally:
            self._in_line = False
            self._await_release()
