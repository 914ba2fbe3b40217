"""The worker's end of the value ring: values may be dropped and sent later, and control never is."""

import asyncio
from collections.abc import Hashable

import numpy as np

from pipeline.model import status
from pipeline.model.batch import Batch
from pipeline.model.types import Slots
from pipeline.ring.frames import Control, Kind, LinkState, ValuesLost, encode_control, encode_values
from pipeline.ring.ring import Producer
from workers.engine.tracker import Tracker

_LARGEST_FRAME = 2**20  # keeps one turn of the publisher short
_MOST_LOST_SLOTS = 1024  # in one message


class Outbox:
    def __init__(self, ring: Producer) -> None:
        self.ring = ring
        # Control that even the reserved room could not take. No value may pass it.
        self._backlog: dict[Hashable, tuple[int, Control]] = {}
        self._starved: dict[Tracker, int] = {}  # to their devices, oldest first
        self._unannounced = 0  # bytes

    def control(self, device: int, message: Control) -> None:
        if isinstance(message, LinkState):
            for tracker in [tracker for tracker, owner in self._starved.items() if owner == device]:
                self._tell_losses(device, tracker)
        if not self._backlog and self.ring.push(Kind.CONTROL, device, encode_control(message)):
            return
        # Of a link that keeps coming and going, the last fall and the last rise are enough.
        key = (device, bool(message.token)) if isinstance(message, LinkState) else object()
        self._backlog.pop(key, None)
        self._backlog[key] = device, message
        self.ring.ask_for_room()

    def flush(self, device: int, tracker: Tracker) -> int:
        """Offer the dirty values, and return how many there were. Those that do not fit are counted and stay dirty."""
        offered, refused = self._offer(device, tracker)
        if refused:
            self.ring.dropped.add(refused)
            self._starved[tracker] = device
            self.ring.ask_for_room()
        return offered

    def discard(self, tracker: Tracker) -> None:
        if tracker in self._starved:
            self._tell_losses(self._starved.pop(tracker), tracker)

    def retry(self) -> None:
        """Called when the publisher has made room."""
        for key, (device, message) in list(self._backlog.items()):
            if not self.ring.push(Kind.CONTROL, device, encode_control(message)):
                return
            del self._backlog[key]
        for tracker, device in list(self._starved.items()):
            self._tell_losses(device, tracker)
            if self._offer(device, tracker)[1] or self._backlog:
                return
            del self._starved[tracker]
        self.ring.wants_room.store(0)

    def tell_lost(self, device: int, slots: Slots, since: int, count: int) -> None:
        most = min(_MOST_LOST_SLOTS, self.ring.capacity // 64)
        for at in range(0, len(slots), most):
            self.control(device, ValuesLost(slots[at : at + most].astype(np.uint32), since, 0 if at else count))

    def _tell_losses(self, device: int, tracker: Tracker) -> None:
        if tracker.losses:
            self.tell_lost(device, *tracker.take_losses())

    def _offer(self, device: int, tracker: Tracker) -> tuple[int, int]:
        pending = tracker.pending()
        if pending is None:
            return 0, 0
        rows, batch = pending
        sent = 0 if self._backlog or tracker.losses else self._push(device, batch)  # losses are told in `retry`
        tracker.starved = sent < len(batch)
        done: Slots | slice = slice(sent) if isinstance(rows, slice) else rows[:sent]
        tracker.dirty[done] = False
        return len(batch), len(batch) - sent

    def _push(self, device: int, batch: Batch) -> int:
        """How many of the batch's first values the ring took."""
        kind, parts = encode_values(batch)
        size, count, most = sum(map(len, parts)), len(batch), self.ring.capacity // 2
        if size > min(most, _LARGEST_FRAME) and count > 1:
            half = count // 2
            sent = self._push(device, batch.take(slice(half)))
            return sent if sent < half else sent + self._push(device, batch.take(slice(half, None)))
        if size > most:
            kind, parts = encode_values(Batch.null(batch.slots, np.array(batch.types), status.BAD_OUT_OF_RANGE))
        # The polls that end in one turn of the loop wake the publisher once, and it takes them as one batch.
        quietly = self._unannounced + size < min(_LARGEST_FRAME, self.ring.capacity // 4)
        if not self.ring.push(kind, device, parts, count, quietly):
            return 0
        if quietly and not self._unannounced:
            asyncio.get_running_loop().call_soon(self._announce)
        self._unannounced = self._unannounced + size if quietly else 0
        return count

    def _announce(self) -> None:
        if self._unannounced:
            self._unannounced = 0
            self.ring.announce()
