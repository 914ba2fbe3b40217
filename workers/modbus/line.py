"""One connection or serial port, shared by the units behind it. They take turns, of one request, run or round."""

import asyncio
from collections.abc import Callable, Sequence
from time import monotonic

from pipeline.model.driver import Closed, LinkError, NoReply
from workers.engine.window import Timed
from workers.modbus import serial_steps
from workers.modbus.carrier import Carrier
from workers.modbus.framing import Framing, TcpFraming
from workers.modbus.ledger import Ledgers
from workers.modbus.requests import Reply, Request
from workers.modbus.run import Run
from workers.modbus.serial_framing import AsciiFraming, RtuFraming
from workers.modbus.settings import ModbusSettings
from workers.modbus.station import Station
from workers.modbus.turns import Turns

_ROLL_CALL_SHARE, _ROLL_CALL_SHORTEST = 0.1, 0.1  # of `timeout`, and in seconds
_ROLL_CALL_MARGIN = 4  # times the unit's slowest recent reply
_LONGEST_DOUBT = 15.0  # seconds; with the wait for a probe, a silent unit is Bad within 30
_TIMEOUTS_IN_DOUBT = 4  # where that is longer


class Line:
    def __init__(self, settings: ModbusSettings, ledgers: Ledgers) -> None:
        self.modifying = asyncio.Lock()  # held from the read to the write of a read-modify-write
        framing = {"rtu": RtuFraming, "ascii": AsciiFraming}.get(settings.wire_framing)
        self._serial_framing = framing(ledgers) if framing else None
        self._framing: Framing = self._serial_framing or TcpFraming()
        self._turns = Turns()
        self._carrier = Carrier(settings, self._framing, self._turns)
        self.set_trace = self._carrier.set_trace

    async def join(self, station: Station) -> None:
        station.dead = station.misses >= max(station.settings.attempts, 2)
        if not self._carrier.is_open:
            await self._turns.take(station, urgent=False)
            try:
                await self._carrier.open(station)
            finally:
                self._turns.release()
        self._carrier.stations.add(station)

    def leave(self, station: Station) -> None:
        self._carrier.stations.discard(station)
        if not self._carrier.stations:
            self._carrier.disconnect(discard=False)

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
        turns, carrier = self._turns, self._carrier
        if turns.busy or station.misses:
            carrier.end_run()
            await self._wait_for_turn(station, urgent=on_send is not None or markers_only)
        turns.busy = True
        try:
            if station not in carrier.stations:
                raise Closed("the connection is closed")
            if framing := self._serial_framing:
                if station.misses and not request.writes:
                    return await serial_steps.read_after_silence(carrier, framing, station, request, on_send)
                await serial_steps.send_markers(carrier, framing, station, request)
            if markers_only:
                return b""
            brief = None if station.wave == turns.wave or request.writes else self._roll_call_timeout(station)
            try:
                if framing:
                    return await serial_steps.exchange(carrier, framing, station, request, on_send, brief)
                return await carrier.exchange(
                    station, request, on_send, brief, run if carrier.may_run(station) else None
                )
            except NoReply:
                if brief is None:
                    raise
        finally:
            carrier.end_turn()
        return await self.ask(station, request, on_send)  # a brief try is no attempt

    async def read_together(self, station: Station, requests: Sequence[Request]) -> list[Timed[Reply] | None]:
        """One round. It sends nothing unless the unit answers, and the connection has outlasted its first reply."""
        turns, framing = self._turns, self._framing
        if station.misses or station.wave != turns.wave or not isinstance(framing, TcpFraming):
            return []
        self._carrier.end_run()
        await turns.take(station, urgent=False)
        try:
            if station not in self._carrier.stations or not self._carrier.goes_well(station):
                return []
            return await self._carrier.exchange_round(framing, station, requests)
        finally:
            turns.release()

    def _roll_call_timeout(self, station: Station) -> float | None:
        """Once a unit has fallen silent, each other gets a brief try, so that those that answer are soon known.

        A Modbus TCP gateway may queue requests behind a timeout of its own, so there it takes a reply just before.
        """
        if not self._turns.is_unasked(station) or not (self._serial_framing or self._carrier.heard_since_miss):
            return None
        timeout = station.settings.timeout
        brief = max(_ROLL_CALL_SHARE * timeout, _ROLL_CALL_SHORTEST, _ROLL_CALL_MARGIN * station.slowest)
        return brief if brief < timeout else None

    async def _wait_for_turn(self, station: Station, urgent: bool) -> None:
        station.dead &= station.misses > 1
        if station.dead and not urgent and self._carrier.has_living():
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
