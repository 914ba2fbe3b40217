"""A lock-free ring of frames with one producer and one consumer.

- A frame becomes visible by one release store after its bytes, so a killed producer leaves no half frame.
- All state is in the segment: either side may die at any instruction and be replaced.
- A frame is taken before it is acted on, so nothing is handed out twice.
- The producer never waits. A frame that does not fit is refused, and room is kept back for control frames.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from pipeline.ring import layout
from pipeline.ring.layout import FRAME_HEADER, HALF
from pipeline.ring.memory import Word, create_segment, map_segment


class Frame(NamedTuple):
    kind: int
    device: int
    values: int
    payload: bytes


class Tally(NamedTuple):
    """Values, not frames. `received` is the sum of the others."""

    received: int
    dispatched: int
    dropped: int
    in_flight: int


class RingPair(NamedTuple):
    """The file descriptors that join one worker and the publisher."""

    values: int
    commands: int
    wake_publisher: int
    wake_worker: int
    notes: int  # the worker's `Notebook`, which outlives it as the rings do

    @classmethod
    def create(cls, value_bytes: int, command_bytes: int) -> "RingPair":
        bells = [os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC) for _ in range(2)]
        values, commands = create_ring("values", value_bytes), create_ring("commands", command_bytes)
        return cls(values, commands, bells[0], bells[1], os.memfd_create("ringway-notes"))

    def close(self) -> None:
        for fd in self:
            os.close(fd)


def create_ring(name: str, at_least: int) -> int:
    return create_segment(name, layout.DATA + (1 << (at_least - 1).bit_length()))


def wake(eventfd: int) -> None:
    os.eventfd_write(eventfd, 1)


def silence(eventfd: int) -> None:
    with suppress(BlockingIOError):
        os.eventfd_read(eventfd)


class Ring:
    """What anyone may see of a ring."""

    def __init__(self, fd: int) -> None:
        memory = map_segment(fd)
        self.capacity = len(memory) - layout.DATA
        self._data = memoryview(memory)[layout.DATA :]
        self._tail, self._tail_total = Word(memory, layout.TAIL), Word(memory, layout.TAIL_TOTAL)
        self._head, self._head_total = Word(memory, layout.HEAD), Word(memory, layout.HEAD_TOTAL)
        self.dropped = Word(memory, layout.DROPPED)
        self.wants_room = Word(memory, layout.WANTS_ROOM)  # while set, the consumer wakes the producer after a drain
        self.resends = Word(memory, layout.RESENDS)  # the consumer raises it to be sent everything again

    def fill(self) -> float:
        head = self._head.load()
        return min(1.0, (self._tail.load() - head & HALF) / self.capacity)

    def tally(self) -> Tally:
        # The consumer's side first, so that it can never seem ahead.
        dispatched = layout.full_count(self._head_total.load(), self._head.load())
        queued = layout.full_count(self._tail_total.load(), self._tail.load())
        dropped = self.dropped.load()
        return Tally(queued + dropped, dispatched, dropped, queued - dispatched)


class Producer(Ring):
    def __init__(self, fd: int, wake_consumer: int) -> None:
        super().__init__(fd)
        self._wake_consumer = wake_consumer
        self._cursor = self._tail.load()
        self._total = layout.full_count(self._tail_total.load(), self._cursor)
        self._known_head = self._head.load()
        self._value_room = self.capacity - self.capacity // layout.CONTROL_SHARE

    @property
    def unused(self) -> bool:
        return self._cursor == 0 and self._total == 0

    def push(
        self, kind: int, device: int, parts: Sequence[bytes | memoryview], values: int = 0, quietly: bool = False
    ) -> bool:
        """Append one frame made of byte strings, if it fits. A frame with no values may use the reserved room.

        Whoever pushes `quietly` calls `announce` soon after.
        """
        payload = sum(map(len, parts))
        size = layout.frame_size(payload)
        room = self._value_room if values else self.capacity
        if (self._cursor - self._known_head & HALF) + size > room:
            self._known_head = self._head.load()
            if (self._cursor - self._known_head & HALF) + size > room:
                return False
        data, capacity = self._data, self.capacity
        at = self._cursor & capacity - 1
        FRAME_HEADER.pack_into(data, at, payload, values, kind, device)
        at += FRAME_HEADER.size
        for part in parts:
            end = at + len(part)
            if end <= capacity:
                data[at:end] = part
            else:
                end -= capacity
                data[at:], data[:end] = part[: capacity - at], part[capacity - at :]
            at = end
        self._cursor = layout.advance(self._cursor, size, values)
        self._total += values
        self._tail.store(self._cursor)
        self._tail_total.store(self._total)
        if not quietly:
            wake(self._wake_consumer)
        return True

    def announce(self) -> None:
        wake(self._wake_consumer)

    def ask_for_room(self) -> None:
        self.wants_room.store(1)
        wake(self._wake_consumer)  # it may have drained just before the flag was set


class Consumer(Ring):
    def __init__(self, fd: int, wake_producer: int) -> None:
        super().__init__(fd)
        self._wake_producer = wake_producer
        self._cursor = self._head.load()
        self._total = layout.full_count(self._head_total.load(), self._cursor)

    @property
    def empty(self) -> bool:
        return self._cursor == self._tail.load()

    def pop(self, max_bytes: int) -> list[Frame]:
        """Take frames until there are no more, or `max_bytes` is passed."""
        data, capacity, cursor, tail = self._data, self.capacity, self._cursor, self._tail.load()
        frames = []
        while cursor != tail and max_bytes > 0:
            at = cursor & capacity - 1
            payload, values, kind, device = FRAME_HEADER.unpack_from(data, at)
            start = at + FRAME_HEADER.size
            end = start + payload
            body = data[start:end].tobytes() if end <= capacity else b"".join((data[start:], data[: end - capacity]))
            frames.append(Frame(kind, device, values, body))
            size = layout.frame_size(payload)
            cursor = layout.advance(cursor, size, values)
            self._total += values
            max_bytes -= size
        self._cursor = cursor
        self._head.store(cursor)
        self._head_total.store(self._total)
        if self.wants_room.load():
            wake(self._wake_producer)
        return frames

    def ask_for_resend(self) -> None:
        self.resends.add(1)
        wake(self._wake_producer)
