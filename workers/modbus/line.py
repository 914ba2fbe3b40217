"""One connection or serial port, shared by the units behind it. They take turns, of one request or one round.

A request costs one future, and no task or timer of its own. The line replaces a connection that is gone by itself,
since no single unit can: the others keep it open.

Reads of a Modbus TCP unit go in runs while all is well and nobody waits: each leaves from the callback that took the
reply before it, and they share one future. To all else a run is one exchange, whose request changes.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

from pipeline.model.driver import Closed, LinkError, NoReply
from workers.engine.reply_timer import ReplyTimer
from workers.engine.window import Round, Timed
from workers.modbus.framing import Checks, Framing, Garbled, TcpFraming
from workers.modbus.ledger import Ledgers
from workers.modbus.requests import MASK_WRITE, Reply, Request
from workers.modbus.run import Run
from workers.modbus.serial_framing import AsciiFraming, RtuFraming
from workers.modbus.settings import ModbusSettings
from workers.modbus.turns import Record, Turns
from workers.modbus.wires import Listener, TcpWire, Wire, open_wire

if TYPE_CHECKING:
    from pipeline.model.trace import Trace
    from workers.modbus.line_trace import LineTrace

_NO_PATH, _NO_TARGET = 0x0A, 0x0B
_MAX_MARKERS = 12  # before one request
_AFTER_MARKER = 0.1  # the reply may have been lost because the unit needs a pause
_AT_ONCE = 0.5  # a close so soon after the first reply belongs to it
_TRUST_AGAIN = 60.0  # then a read finds out whether the device still closes after each reply
_ROLL_CALL_SHARE, _ROLL_CALL_SHORTEST = 0.1, 0.1  # of `timeout`, and in seconds
_ROLL_CALL_MARGIN = 4  # times the unit's slowest recent reply
_LONGEST_DOUBT = 15.0  # seconds; with the wait for a probe, a silent unit is Bad within 30
_TIMEOUTS_IN_DOUBT = 4  # where that is longer


class _Unreachable(Exception):
    """A gateway answered in the unit's place. Its argument is the exception code."""


@dataclass(eq=False)
class Station(Record):
    """One device's place on a line."""

    settings: ModbusSettings
    checks: Checks
    on_closed: Callable[[str], None]
    on_lost: Callable[[str], None]
    dead: bool = False  # it has used up its attempts, joined again, and not answered since
    slowest: float = 0.0  # of its recent replies, in seconds
    device: str = ""  # its name in a trace


class _Round(Round[Reply]):
    def __init__(self, framing: TcpFraming, station: Station, requests: Sequence[Request]) -> None:
        self.framing, self.station, self.requests = framing, station, requests
        self.frames = [framing.send(request, station.checks) for request in requests]
        super().__init__(frame[:2] for frame in self.frames)


class Line:
    def __init__(self, settings: ModbusSettings, ledgers: Ledgers) -> None:
        self.modifying = asyncio.Lock()  # held from the read to the write of a read-modify-write
        framing = {"rtu": RtuFraming, "ascii": AsciiFraming}.get(settings.wire_framing)
        self._serial_framing = framing(ledgers) if framing else None
        self._framing: Framing = self._serial_framing or TcpFraming()
        bits = 1 + settings.data_bits + (settings.parity != "none") + settings.stop_bits
        character_time = bits / settings.baud if settings.serial else 0.0
        self._byte_time = character_time * (2 if framing is AsciiFraming else 1)
        self._frame_gap = max(3.5 * character_time, 0.00175) if settings.serial else 0.0
        self._stations: set[Station] = set()
        self._turns = Turns()
        self._wire: Wire | None = None
        self._asker: Station | None = None
        self._reply: asyncio.Future[Reply] | None = None
        self._timer = ReplyTimer(self._awaits_reply, self._on_late)
        self._quiet_since = self._connected_at = self._missed_at = self._timeout = 0.0
        self._replies = self._timeouts = 0  # on this connection
        self._failed_connects = 0  # in a row
        self._closed_after_reply = 0.0  # when it last did; 0 once a connection has given two replies
        self._plain = False  # nothing needs doing before a request
        self._request: Request  # the last that `_exchange` or its run sent
        self._sent_at = 0.0
        self._run: Run | None = None
        self._round: _Round | None = None
        self._framing_name = settings.wire_framing
        self._trace: LineTrace | None = None  # while any of its devices is traced

    def set_trace(self, device: str, trace: "Trace | None") -> None:
        from workers.modbus.line_trace import LineTrace

        self._end_run()
        line_trace = self._trace or LineTrace(self._framing_name)
        if trace:
            line_trace.traces[device] = trace
        else:
            line_trace.traces.pop(device, None)
        self._trace = line_trace if line_trace.traces else None

    async def join(self, station: Station) -> None:
        station.dead = station.misses >= max(station.settings.attempts, 2)
        if self._wire is None:
            await self._turns.take(station, urgent=False)
            try:
                self._wire = self._wire or await self._connect(station)
            finally:
                self._turns.release()
        self._stations.add(station)

    def leave(self, station: Station) -> None:
        self._stations.discard(station)
        if not self._stations:
            self._disconnect(discard=False)

    def needs_marker(self, station: Station, request: Request) -> bool:
        return self._framing.marker_before(request, station.checks) is not None

    async def ask(
        self,
        station: Station,
        request: Request,
        on_send: Callable[[], None] | None = None,
        markers_only: bool = False,
        run: Run | None = None,
    ) -> Reply:
        """Send a request once. `on_send` is called just before it leaves, and may raise to keep it back.

        A `run` that starts with the request may go on from it. The reply or the error is then that of `run.request`.
        """
        turns = self._turns
        if turns.busy or station.misses:
            self._end_run()
            await self._wait_for_turn(station, urgent=on_send is not None or markers_only)
        turns.busy = True
        try:
            if station not in self._stations:
                raise Closed("the connection is closed")
            if framing := self._serial_framing:
                if station.misses and not request.writes:
                    return await self._read_after_silence(framing, station, request, on_send)
                await self._send_markers(framing, station, request)
            if markers_only:
                return b""
            brief = None if station.wave == turns.wave or request.writes else self._roll_call_timeout(station)
            try:
                if framing:
                    return await self._exchange_serial(framing, station, request, on_send, brief)
                return await self._exchange(station, request, on_send, brief, run if self._may_run(station) else None)
            except NoReply:
                if brief is None:
                    raise
        finally:
            if self._reply is None or self._reply.done():
                turns.release()
            else:  # cancelled, and the reply that may still come must not be talked over
                self._reply.add_done_callback(self._release_after)
        return await self.ask(station, request, on_send)  # a brief try is no attempt

    async def read_together(self, station: Station, requests: Sequence[Request]) -> list[Timed[Reply] | None]:
        """One round. It sends nothing unless the unit answers, and the connection has outlasted its first reply."""
        turns, framing = self._turns, self._framing
        if station.misses or station.wave != turns.wave or not isinstance(framing, TcpFraming):
            return []
        self._end_run()
        await turns.take(station, urgent=False)
        try:
            if station not in self._stations or not self._goes_well(station):
                return []
            return await self._exchange_round(_Round(framing, station, requests))
        finally:
            turns.release()

    def _goes_well(self, station: Station) -> bool:
        return self._plain and self._replies > 1 and station.wave == self._turns.wave and not station.misses

    def _may_run(self, station: Station) -> bool:
        held_up = self._turns.contended or self._trace or self._framing.unread or station.settings.pause
        return not held_up and self._goes_well(station)

    def _end_run(self) -> bool:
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

    async def _exchange_round(self, reads: _Round) -> list[Timed[Reply] | None]:
        station, timeout = reads.station, reads.station.settings.timeout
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
                self._disconnect(discard=True)
        return reads.replies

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
            self._disconnect(discard=True)
            return
        if reads.awaited:
            if isinstance(self._wire, TcpWire):
                self._wire.acknowledge()
        elif future := self._reply:
            self._reply = self._round = None
            if not future.done():
                future.set_result(b"")

    def _roll_call_timeout(self, station: Station) -> float | None:
        """Once a unit has fallen silent, each other gets a brief try, so that those that answer are soon known.

        A Modbus TCP gateway may queue requests behind a timeout of its own, so there it takes a reply just before.
        """
        if not self._turns.is_unasked(station) or not (self._serial_framing or self._quiet_since > self._missed_at):
            return None
        timeout = station.settings.timeout
        brief = max(_ROLL_CALL_SHARE * timeout, _ROLL_CALL_SHORTEST, _ROLL_CALL_MARGIN * station.slowest)
        return brief if brief < timeout else None

    async def _wait_for_turn(self, station: Station, urgent: bool) -> None:
        station.dead &= station.misses > 1
        if station.dead and not urgent and self._has_living():
            await self._turns.rest(station.settings.timeout)
        if station.dead or urgent or not station.misses:
            await self._turns.take(station, urgent)
            return
        since, timeout = monotonic(), station.settings.timeout
        try:
            async with asyncio.timeout(max(_LONGEST_DOUBT, _TIMEOUTS_IN_DOUBT * timeout) - station.in_doubt):
                await self._turns.take(station, urgent)
        except TimeoutError:
            station.misses = max(station.misses, station.settings.attempts, 2)
            cause = "the line is too busy to ask it again in time; a shorter `timeout` would help"
            raise LinkError(f"unit {station.settings.unit_id} did not answer, and {cause}") from None
        station.in_doubt += monotonic() - since

    async def _read_after_silence(
        self, framing: RtuFraming, station: Station, request: Request, on_send: Callable[[], None] | None
    ) -> Reply:
        """Markers are further replies to lose. So a unit that answers one gets a second chance in this attempt."""
        try:
            await self._send_markers(framing, station, request)
            return await self._exchange_serial(framing, station, request, on_send)
        except NoReply:
            if station.misses != 1:  # it has answered nothing meanwhile
                raise
        await self._send_markers(framing, station, request)
        return await self._exchange_serial(framing, station, request, on_send)

    async def _exchange_serial(
        self,
        framing: RtuFraming,
        station: Station,
        request: Request,
        on_send: Callable[[], None] | None,
        timeout: float | None = None,
    ) -> Reply:
        framing.doubted = None
        reply = await self._exchange(station, request, on_send, timeout)
        if framing.doubted:
            await self._rule_out_echo(framing, station, request)
        return reply

    async def _rule_out_echo(self, framing: RtuFraming, station: Station, request: Request) -> None:
        self._note("that reply may have been an echo, which the next read shows", station)
        for _ in range(station.settings.attempts + 1):  # one may meet a converter that closes after each reply
            with suppress(NoReply, Closed):
                await self._exchange(station, framing.echo_check(request, station.checks), None)
                break
        if not framing.echo_ruled_out():
            cure = "if the adapter never echoes, set `echo: off`"
            raise NoReply(f"what looked like unit {request.unit}'s reply to {request} may have been an echo; {cure}")

    async def _send_markers(self, framing: RtuFraming, station: Station, request: Request) -> None:
        timeout = station.settings.timeout
        try:
            for _ in range(_MAX_MARKERS):
                if not (marker := framing.marker_before(request, station.checks)):
                    return
                self._note("the next read only tells a late reply or an echo from a new reply", station)
                await self._exchange(station, marker, None)
                await self._keep_silence(min(_AFTER_MARKER, timeout / 4), timeout)
            raise NoReply(f"unit {request.unit} answers, but {request} cannot be told from earlier requests")
        except NoReply as error:
            cure = framing.marker_cure(request, station.checks)
            raise NoReply(f"{error}; {cure}" if cure else str(error)) from None

    async def _exchange(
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
            self._end_run()
            if request.writes:
                self._disconnect(discard=True)
            elif self._reply is future and future.cancelled() and self._timer.running:
                self._reply = self._loop.create_future()
            raise
        station.misses, station.wave = 0, self._turns.wave
        station.slowest = max(self._quiet_since - self._sent_at, 0.99 * station.slowest)
        return reply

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
            self._disconnect(discard=False)
        self._wire = self._wire or await self._connect(station)
        if (left := self._connected_at + settings.connect_delay - monotonic()) > 0:
            await asyncio.sleep(left)
        if settings.pause or self._frame_gap:
            await self._keep_silence(max(settings.pause, self._frame_gap), settings.timeout)
        self._plain = self._wire is not None and not self._frame_gap and not self._closed_after_reply

    def _unanswered(self, station: Station, request: Request) -> NoReply:
        settings = station.settings
        self._turns.missed(station, self._timeout)
        self._timeouts, self._missed_at = self._timeouts + 1, monotonic()
        self._note(f"timeout: no reply to {request} within {self._timeout:g} s", station)
        reason = f"unit {request.unit} did not answer {request} within {settings.timeout:g} s"
        if fault := self._framing.fault():
            reason += f": {fault}"
        elif request.function == MASK_WRITE:
            reason += "; if it ignores function 22, set `mask_write: false`"
        # Half a TCP frame spoils the next, and so does a late one that has no id.
        spoilt = not self._serial_framing and (self._framing.unread or not station.checks.transaction_id)
        # A write must not be delivered later, and if all stay silent it may be the connection.
        if request.writes or spoilt or (self._timeouts > settings.attempts + 1 and not self._has_living()):
            self._disconnect(discard=True)
        return NoReply(reason)

    def _unreachable(self, station: Station, exception: int) -> NoReply:
        settings = station.settings
        self._turns.missed(station, settings.timeout)
        lost = f"unit {settings.unit_id} is lost"
        if exception == _NO_PATH:  # also from a gateway whose queue is full
            return NoReply(f"{lost}: the gateway has no path to it (exception 0x0A); check unit_id and its routing")
        cure = "check unit_id, its power and the serial settings"
        return NoReply(f"{lost}: it does not answer the gateway (exception 0x0B); {cure}")

    def _has_living(self) -> bool:
        return any(not station.misses for station in self._stations)

    async def _keep_silence(self, seconds: float, patience: float) -> None:
        give_up = max(monotonic(), self._quiet_since) + seconds + patience + 256 * self._byte_time
        while (left := self._quiet_since + seconds - monotonic()) > 0:
            if self._quiet_since > give_up:
                raise LinkError("the line never falls silent; check its wiring, and that it has no other master")
            await asyncio.sleep(max(left, 0.001))

    def _release_after(self, reply: asyncio.Future[Reply]) -> None:
        reply.exception()  # nobody else will look at it
        self._turns.release()

    async def _connect(self, station: Station) -> Wire:
        self._loop = asyncio.get_running_loop()
        self._framing.unread.clear()
        self._replies = self._timeouts = 0
        try:
            wire = await open_wire(station.settings, Listener(self._on_data, self._on_closed, self._on_lost))
        except LinkError as error:
            self._failed_connects += 1
            if self._stations and self._failed_connects < station.settings.attempts:
                raise Closed(str(error)) from None  # a device with one socket needs a moment before it listens again
            self._stations.discard(station)
            self._on_lost(str(error))  # the others need not each wait to find that out
            raise
        self._connected_at, self._failed_connects = monotonic(), 0
        self._write = wire.write
        self._note(f"opened {station.settings.endpoint}")
        return wire

    def _disconnect(self, discard: bool) -> None:
        if self._wire is not None:
            self._note("closed the line")
            self._wire.close(discard)
        self._end_run()
        self._wire, self._plain = None, False
        self._timer.stop()
        self._fail(Closed("the connection is closed"))

    def _on_data(self, data: bytes) -> None:
        if self._run is not None:
            if frame := self._run.next_frame(data):
                self._write(frame)
                return
            self._end_run()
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
            self._disconnect(discard=True)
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

    def _note(self, words: str, station: Station | None = None) -> None:
        if self._trace:
            self._trace.note(words, station.device if station else None)

    def _on_closed(self, reason: str) -> None:
        if self._replies == 1 and monotonic() < self._quiet_since + _AT_ONCE:
            self._closed_after_reply = monotonic()
        self._fail(Closed(reason))
        self._disconnect(discard=True)
        # One station connects again for all. If it cannot, all are told.
        if station := self._asker if self._asker in self._stations else next(iter(self._stations), None):
            station.on_closed(reason)

    def _on_lost(self, reason: str) -> None:
        self._fail(LinkError(reason))
        self._disconnect(discard=True)
        self._framing.forget_adapter()
        stations, self._stations = self._stations, set()
        for station in stations:
            station.on_lost(reason)

    def _on_late(self) -> None:
        if not self._end_run():  # else the timer was that of its first read
            self._fail(TimeoutError())

    def _fail(self, error: Exception) -> None:
        self._end_run()
        if self._reply is not None and not self._reply.done():
            self._reply.set_exception(error)

    def _awaits_reply(self) -> bool:
        return self._reply is not None and not self._reply.done()
