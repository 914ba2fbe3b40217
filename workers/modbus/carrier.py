"""Carries a line's requests over its wire, one exchange at a time, for whichever unit has the turn.

An exchange costs one future, and no task or timer of its own. A run is one exchange, whose request changes.
A connection that is gone is replaced here, since no single unit can do that: the others keep it open.
"""

import asyncio
from collections.abc import Callable, Sequence
from time import monotonic
from typing import TYPE_CHECKING

from pipeline.model.driver import Closed, LinkError, NoReply
from workers.engine.reply_timer import ReplyTimer
from workers.engine.window import Round, Timed
from workers.modbus.framing import Framing, Garbled, TcpFraming
from workers.modbus.requests import MASK_WRITE, Reply, Request
from workers.modbus.run import Run
from workers.modbus.settings import ModbusSettings
from workers.modbus.station import Station
from workers.modbus.turns import Turns
from workers.modbus.wires import Listener, TcpWire, Wire, open_wire

if TYPE_CHECKING:
    from pipeline.model.trace import Trace
    from workers.modbus.line_trace import LineTrace

_NO_PATH, _NO_TARGET = 0x0A, 0x0B
_AT_ONCE = 0.5  # a close so soon after the first reply belongs to it
_TRUST_AGAIN = 60.0  # then a read finds out whether the device still closes after each reply


class _Unreachable(Exception):
    """A gateway answered in the unit's place. Its argument is the exception code."""


class _Round(Round[Reply]):
    def __init__(self, framing: TcpFraming, station: Station, requests: Sequence[Request]) -> None:
        self.framing, self.requests = framing, requests
        self.frames = [framing.send(request, station.checks) for request in requests]
        super().__init__(frame[:2] for frame in self.frames)


class Carrier:
    def __init__(self, settings: ModbusSettings, framing: Framing, turns: Turns) -> None:
        self._framing, self._turns = framing, turns
        bits = 1 + settings.data_bits + (settings.parity != "none") + settings.stop_bits
        character_time = bits / settings.baud if settings.serial else 0.0
        self._byte_time = character_time * (2 if settings.wire_framing == "ascii" else 1)
        self._frame_gap = max(3.5 * character_time, 0.00175) if settings.serial else 0.0
        self.stations: set[Station] = set()
        self._wire: Wire | None = None
        self._asker: Station | None = None
        self._reply: asyncio.Future[Reply] | None = None
        self._timer = ReplyTimer(self._awaits_reply, self._on_late)
        self._quiet_since = self._connected_at = self._missed_at = self._timeout = 0.0
        self._replies = self._timeouts = 0  # on this connection
        self._failed_connects = 0  # in a row
        self._closed_after_reply = 0.0  # when it last did; 0 once a connection has given two replies
        self._plain = False  # nothing needs doing before a request
        self._request: Request  # the last that `exchange` or its run sent
        self._sent_at = 0.0
        self._run: Run | None = None
        self._round: _Round | None = None
        self._framing_name = settings.wire_framing
        self._trace: LineTrace | None = None  # while any of its devices is traced

    @property
    def is_open(self) -> bool:
        return self._wire is not None

    @property
    def heard_since_miss(self) -> bool:
        """Whether anything has come since the last timeout."""
        return self._quiet_since > self._missed_at

    async def open(self, station: Station) -> None:
        self._wire = self._wire or await self._connect(station)

    def end_turn(self) -> None:
        if self._reply is None or self._reply.done():
            self._turns.release()
        else:  # cancelled, and the reply that may still come must not be talked over
            self._reply.add_done_callback(self._release_after)

    def set_trace(self, device: str, trace: "Trace | None") -> None:
        from workers.modbus.line_trace import LineTrace

        self.end_run()
        line_trace = self._trace or LineTrace(self._framing_name)
        if trace:
            line_trace.traces[device] = trace
        else:
            line_trace.traces.pop(device, None)
        self._trace = line_trace if line_trace.traces else None

    def goes_well(self, station: Station) -> bool:
        return self._plain and self._replies > 1 and station.wave == self._turns.wave and not station.misses

    def may_run(self, station: Station) -> bool:
        held_up = self._turns.contended or self._trace or self._framing.unread or station.settings.pause
        return not held_up and self.goes_well(station)

    def has_living(self) -> bool:
        return any(not station.misses for station in self.stations)

    async def exchange(
        self,
        station: Station,
        request: Request,
        on_send: Callable[[], None] | None,
        timeout: float | None = None,
        run: Run | None = None,
    ) -> Reply:
        settings = station.settings
        if not self._plain or settings.pause:
            await self._prepare(station, request)
        if self._wire is None:
            raise Closed("the device closed the connection")
        if on_send:
            on_send()
        frame = self._framing.send(request, station.checks)
        self._asker, self._request, self._timeout = station, request, timeout or settings.timeout
        self._reply = future = self._loop.create_future()
        self._timer.expect(self._timeout + self._byte_time * (len(frame) + request.data_size + 8))
        if run:
            run.begin(int.from_bytes(frame[:2]))
        self._sent_at, self._run = monotonic(), run
        self._write(frame)
        if self._trace and self._wire:
            self._trace.sent(station.device, request, station.checks, frame, self._sent_at)
        try:
            reply: Reply = await future
        except (TimeoutError, Garbled, _Unreachable) as error:
            raise self._explained(error, station, self._request) from None
        except asyncio.CancelledError:
            self.end_run()
            if request.writes:
                self.disconnect(discard=True)
            elif self._reply is future and future.cancelled() and self._timer.running:
                self._reply = self._loop.create_future()
            raise
        station.misses, station.wave = 0, self._turns.wave
        station.slowest = max(self._quiet_since - self._sent_at, 0.99 * station.slowest)
        return reply

    def end_run(self) -> bool:
        """Its read that is under way becomes an ordinary one. Returns whether that is another than its first."""
        run, self._run = self._run, None
        if run is None or not run.replies:
            return False
        assert isinstance(self._framing, TcpFraming)
        self._request, self._sent_at, self._quiet_since = run.request, run.sent_at, run.sent_at
        self._replies += len(run.replies)
        self._framing.expect(self._request, run.transaction)
        self._timer.expect(run.sent_at + self._timeout - monotonic())
        return True

    async def exchange_round(
        self, framing: TcpFraming, station: Station, requests: Sequence[Request]
    ) -> list[Timed[Reply] | None]:
        reads, timeout = _Round(framing, station, requests), station.settings.timeout
        self._asker, self._timeout, self._round = station, timeout, reads
        self._reply = future = self._loop.create_future()
        self._timer.expect(timeout)
        for place, (request, frame) in enumerate(zip(reads.requests, reads.frames, strict=True)):
            if self._wire:
                self._write(frame)
                if self._trace:
                    self._trace.sent(station.device, request, station.checks, frame, monotonic(), place)
        try:
            await future
        except (TimeoutError, Garbled, _Unreachable) as error:
            if self._trace and self._wire and reads.framing.unread:
                self._trace.refused(bytes(reads.framing.unread), "a frame that was cut short")
            reads.framing.unread.clear()
            first = reads.requests[min(reads.awaited.values(), default=0)]
            raise self._explained(error, station, first) from None
        finally:
            self._round = None
            if reads.awaited:  # a device that has lost track of its requests may put any id on the next reply
                self.disconnect(discard=True)
        return reads.replies

    async def keep_silence(self, seconds: float, patience: float) -> None:
        give_up = max(monotonic(), self._quiet_since) + seconds + patience + 256 * self._byte_time
        while (left := self._quiet_since + seconds - monotonic()) > 0:
            if self._quiet_since > give_up:
                raise LinkError("the line never falls silent; check its wiring, and that it has no other master")
            await asyncio.sleep(max(left, 0.001))

    def note(self, words: str, station: Station | None = None) -> None:
        if self._trace:
            self._trace.note(words, station.device if station else None)

    def disconnect(self, discard: bool) -> None:
        if self._wire is not None:
            self.note("closed the line")
            self._wire.close(discard)
        self.end_run()
        self._wire, self._plain = None, False
        self._timer.stop()
        self._fail(Closed("the connection is closed"))

    def _on_round_data(self, reads: _Round, data: bytes) -> None:
        framing, frame = reads.framing, b""
        try:
            for frame in framing.whole_frames(data):
                if (at := reads.awaited.get(frame[:2])) is not None:
                    reads.take(frame[:2], reply := framing.reply_in(frame, reads.requests[at]))
                    self._replies += 1
                    self._timer.expect(self._timeout)  # most devices work through them in turn
                    if self._trace:
                        self._trace.took_frame(frame, at)
                    if reply in (_NO_PATH, _NO_TARGET):  # each of the others would take the gateway as long
                        self._fail(_Unreachable(reply))
                elif self._trace:
                    self._trace.heard(frame, awaited=False)
                frame = b""
            if not reads.awaited and 0 < len(framing.unread) < 6:
                raise Garbled("pad bytes follow the replies")
        except Garbled as error:
            if self._trace:
                self._trace.refused(frame + framing.unread, str(error))
            self._fail(error)
            self.disconnect(discard=True)
            return
        if reads.awaited:
            if isinstance(self._wire, TcpWire):
                self._wire.acknowledge()
        elif future := self._reply:
            self._reply = self._round = None
            if not future.done():
                future.set_result(b"")

    def _explained(self, error: Exception, station: Station, request: Request) -> Exception:
        if isinstance(error, TimeoutError):
            return self._unanswered(station, request)
        if isinstance(error, Garbled):
            return NoReply(f"unit {request.unit} gave a wrong reply to {request}: {error}")
        return self._unreachable(station, error.args[0]) if isinstance(error, _Unreachable) else error

    async def _prepare(self, station: Station, request: Request) -> None:
        settings = station.settings
        if self._replies > 1:
            self._closed_after_reply = 0.0
        closing = self._replies and self._closed_after_reply
        if closing and (request.writes or monotonic() < self._closed_after_reply + _TRUST_AGAIN):
            self.disconnect(discard=False)
        await self.open(station)
        if (left := self._connected_at + settings.connect_delay - monotonic()) > 0:
            await asyncio.sleep(left)
        if settings.pause or self._frame_gap:
            await self.keep_silence(max(settings.pause, self._frame_gap), settings.timeout)
        self._plain = self._wire is not None and not self._frame_gap and not self._closed_after_reply

    def _unanswered(self, station: Station, request: Request) -> NoReply:
        settings = station.settings
        self._turns.missed(station, self._timeout)
        self._timeouts, self._missed_at = self._timeouts + 1, monotonic()
        self.note(f"timeout: no reply to {request} within {self._timeout:g} s", station)
        reason = f"unit {request.unit} did not answer {request} within {settings.timeout:g} s"
        if fault := self._framing.fault():
            reason += f": {fault}"
        elif request.function == MASK_WRITE:
            reason += "; if it ignores function 22, set `mask_write: false`"
        # Half a TCP frame spoils the next, and so does a late one that has no id.
        spoilt = self._framing_name == "tcp" and (self._framing.unread or not station.checks.transaction_id)
        # A write must not be delivered later, and if all stay silent it may be the connection.
        if request.writes or spoilt or (self._timeouts > settings.attempts + 1 and not self.has_living()):
            self.disconnect(discard=True)
        return NoReply(reason)

    def _unreachable(self, station: Station, exception: int) -> NoReply:
        settings = station.settings
        self._turns.missed(station, settings.timeout)
        lost = f"unit {settings.unit_id} is lost"
        if exception == _NO_PATH:  # also from a gateway whose queue is full
            return NoReply(f"{lost}: the gateway has no path to it (exception 0x0A); check unit_id and its routing")
        cure = "check unit_id, its power and the serial settings"
        return NoReply(f"{lost}: it does not answer the gateway (exception 0x0B); {cure}")

    async def _connect(self, station: Station) -> Wire:
        self._loop = asyncio.get_running_loop()
        self._framing.unread.clear()
        self._replies = self._timeouts = 0
        try:
            wire = await open_wire(station.settings, Listener(self._on_data, self._on_closed, self._on_lost))
        except LinkError as error:
            self._failed_connects += 1
            if self.stations and self._failed_connects < station.settings.attempts:
                raise Closed(str(error)) from None  # a device with one socket needs a moment before it listens again
            self.stations.discard(station)
            self._on_lost(str(error))  # the others need not each wait to find that out
            raise
        self._connected_at, self._failed_connects = monotonic(), 0
        self._write = wire.write
        self.note(f"opened {station.settings.endpoint}")
        return wire

    def _on_data(self, data: bytes) -> None:
        if self._run is not None:
            if frame := self._run.next_frame(data):
                self._write(frame)
                return
            self.end_run()
        self._quiet_since = monotonic()
        if self._round:
            self._on_round_data(self._round, data)
            return
        try:
            reply = self._framing.receive(data)
        except Garbled as error:
            if self._trace:
                self._trace.refused(data, str(error))
            self._fail(error)
            self.disconnect(discard=True)
            return
        if self._trace:
            self._trace_data(self._trace, data, reply)
        if reply is None or (future := self._reply) is None:
            return
        self._replies += 1
        if reply.__class__ is int and reply in (_NO_PATH, _NO_TARGET):
            self._fail(_Unreachable(reply))
        elif not future.done():
            future.set_result(reply)
        self._reply = None

    def _trace_data(self, trace: "LineTrace", data: bytes, reply: Reply | None) -> None:
        if (awaited := self._awaits_reply()) and reply is not None:
            trace.took(data, reply, self._framing.after_echo)
        else:
            trace.heard(data, awaited)

    def _on_closed(self, reason: str) -> None:
        if self._replies == 1 and monotonic() < self._quiet_since + _AT_ONCE:
            self._closed_after_reply = monotonic()
        self._fail(Closed(reason))
        self.disconnect(discard=True)
        # One station connects again for all. If it cannot, all are told.
        if station := self._asker if self._asker in self.stations else next(iter(self.stations), None):
            station.on_closed(reason)

    def _on_lost(self, reason: str) -> None:
        self._fail(LinkError(reason))
        self.disconnect(discard=True)
        self._framing.forget_adapter()
        stations, self.stations = self.stations, set()
        for station in stations:
            station.on_lost(reason)

    def _on_late(self) -> None:
        if not self.end_run():  # else the timer was that of its first read
            self._fail(TimeoutError())

    def _fail(self, error: Exception) -> None:
        self.end_run()
        if self._reply is not None and not self._reply.done():
            self._reply.set_exception(error)

    def _awaits_reply(self) -> bool:
        return self._reply is not None and not self._reply.done()

    def _release_after(self, reply: asyncio.Future[Reply]) -> None:
        reply.exception()  # nobody else will look at it
        self._turns.release()
