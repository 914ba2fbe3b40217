"""One client's connection: calls in, each dated as it arrives, and messages out, all within the client's share.

Calls are read ahead of their turn, so that a write's deadline runs while it waits, and a hang-up is seen at once.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import cast

from pipeline.commands.base import holding
from pipeline.commands.refusal import Refusal
from pipeline.messaging.rpc.framing import Call, Framer, notification
from pipeline.publisher.backlog import PROBE_EVERY, PROBE_LOOPBACK_EVERY, SocketBacklog
from pipeline.publisher.deadline import Origin
from pipeline.publisher.hub import Hub
from pipeline.runtime.sockets import is_loopback
from pipeline.runtime.tasks import Tasks
from pipeline.runtime.turns import next_turn

log = logging.getLogger(__name__)

CALLS_AT_ONCE = 10
_READ_AHEAD = 2**21  # bytes of memory for calls that wait
_SMALL = 2**14  # an answer of this size is covered by its call
_LARGE_CALL = 2**17  # bytes of memory; checking its arguments is long work


class Connection(asyncio.Protocol):
    def __init__(
        self, hub: Hub, max_size: int, admit: Callable[["Connection"], Callable[[Call, Origin], Awaitable[None]] | None]
    ) -> None:
        self.calls: set[asyncio.Task[None]] = set()
        self.tasks = Tasks()
        self.heard = time.monotonic()
        self.refusals = 0
        self.hung_up: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.share = hub.budget.share(lambda: self.end(_over_budget()))
        self._hub, self._admit = hub, admit
        self._framer = Framer(max_size)
        self._input: deque[tuple[bytes, Origin]] = deque()
        self._input_size = 0
        self._output = bytearray()  # small answers of this turn of the loop, which leave in one system call
        self._paused_at: float | None = None
        self._stopping = False
        self._starter: Iterator[bool] | None = None
        self._held = False  # the starter is running, or stands in line
        self._writable = asyncio.Event()
        self._writable.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.address: str = (transport.get_extra_info("peername") or ("127.0.0.1",))[0]
        is_local = is_loopback(self.address)
        probe_every = PROBE_LOOPBACK_EVERY if is_local else PROBE_EVERY
        self._backlog = SocketBacklog(transport.get_extra_info("socket"), probe_every)
        if answer := self._admit(self):
            self._starter = self._start_calls(answer)
            if not is_local:
                self.tasks.spawn(self._watch_link())

    def data_received(self, data: bytes) -> None:
        if self._stopping:
            return
        self.heard = time.monotonic()
        if not self.share.take(2 * len(data)):  # the framer keeps two copies
            self.end(_over_budget())
            return
        self._input.append((data, self._hub.writes.origin(self._backlog.earliest(), hung_up=self.hung_up)))
        self._input_size += len(data) + 200
        self._go_on()
        if self._input_size > _READ_AHEAD and self._paused_at is None:
            self._paused_at = self.heard
            self._transport.pause_reading()

    def eof_received(self) -> None:
        self._hang_up()

    def connection_lost(self, error: Exception | None) -> None:
        self._hang_up()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self.heard = time.monotonic()
        self._writable.set()

    @property
    def stalled(self) -> bool:
        return not self._writable.is_set()

    def write(self, data: bytes, more: bool = False) -> None:
        """With `more`, another message is likely to follow in this turn of the loop."""
        if len(self._output) + len(data) > _SMALL:
            self._flush()
            if not self._transport.is_closing():
                self._transport.write(data)
            return
        first = not self._output
        self._output += data
        if not more and len(self.calls) <= 1:
            self._flush()
        elif first:
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        if self._output:
            data, self._output = self._output, bytearray()
            if not self._transport.is_closing():
                self._transport.write(data)

    async def writable(self) -> None:
        while self.stalled:
            await self._writable.wait()

    async def send(self, data: bytes) -> None:
        """Returns once the client has taken most of it. Raises Refusal if its share cannot hold it until then."""
        if len(data) <= _SMALL:
            self.write(data)
            return await self.writable()
        with holding(self.share, len(data)):
            self.write(data)
            return await self.writable()

    def end(self, refusal: Refusal) -> None:
        if not self.hung_up.done():
            log.warning("rpc: hanging up on %s: %s", self.address, refusal)
            self.refusals += 1
            self.write(notification("error", refusal.code, str(refusal)))
            self._hang_up()

    async def finish(self, patience: float) -> None:
        """Start no more calls, and let those in hand end, since a write that has left is not undone."""
        self._stopping = True
        if self.calls:
            await asyncio.wait(self.calls, timeout=patience)

    async def close(self) -> None:
        await self.tasks.cancel()
        # Their buffers go now, and not when the collector next finds this connection.
        self._framer, self._starter = Framer(0), None
        self._flush()
        self._transport.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(self.hung_up), 1)
        self._hang_up()

    def _hang_up(self) -> None:
        if not self.hung_up.done():
            self.hung_up.set_result(None)
        self._stopping = True
        self._input.clear()
        self._writable.set()
        self.share.close()
        self._flush()
        if self._transport.get_write_buffer_size():
            self._transport.abort()  # a plain close would wait for ever for a client that does not read
        self._transport.close()

    def _go_on(self) -> None:
        """For when bytes have come or a call has ended. A task in its place would cost each call a turn of the loop."""
        if self._held or self._stopping or not self._starter:
            return
        self._held = True
        try:
            stands_in_line = next(self._starter)
        except Refusal as refusal:
            self.end(refusal)
            return
        if stands_in_line:
            next_turn(self._take_turn)
        else:
            self._held = False

    def _take_turn(self) -> None:
        self._held = False
        self._go_on()

    def _start_calls(self, answer: Callable[[Call, Origin], Awaitable[None]]) -> Iterator[bool]:
        """Yields True to stand in line, and False to wait for bytes or for room."""

        async def run(call: Call, origin: Origin) -> None:
            try:
                await answer(call, origin)
            finally:
                self.share.release(call.memory)

        while True:
            while not self._input:
                if self._paused_at is None:
                    yield False
                else:
                    self._backlog.not_read_since(self._paused_at)
                    self._paused_at = None
                    self._transport.resume_reading()
            data, arrival = self._input.popleft()
            self._input_size -= len(data) + 200
            if len(data) > _SMALL:
                yield True
            if not self._framer.buffered:  # a call is as old as its first bytes
                origin = arrival
            unread = self._framer.buffered + len(data)
            for call in self._framer.feed(data):
                # Large calls run fewer at a time.
                while len(self.calls) >= CALLS_AT_ONCE or (self.calls and 2 * call.memory > self.share.room):
                    yield False
                if not self.share.take(call.memory):
                    raise _over_budget()
                if call.memory > _LARGE_CALL:
                    yield True
                self.calls.add(task := self.tasks.spawn(run(call, origin)))
                task.add_done_callback(self._call_ended)
                origin = arrival
            self.share.release(2 * (unread - self._framer.buffered))

    def _call_ended(self, task: asyncio.Task[None]) -> None:
        self.calls.discard(task)
        self._go_on()

    async def _watch_link(self) -> None:
        while not self._transport.is_closing():
            self._backlog.check_link()
            await asyncio.sleep(PROBE_EVERY)


def _over_budget() -> Refusal:
    return Refusal("too_large", "this client holds more of the gateway's memory than is left for it")
