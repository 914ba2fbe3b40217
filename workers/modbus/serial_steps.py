"""The further reads that a serial request may need within its turn, so that no late reply or echo answers it."""

from collections.abc import Callable
from contextlib import suppress

from pipeline.model.driver import Closed, NoReply
from workers.modbus.carrier import Carrier
from workers.modbus.requests import Reply, Request
from workers.modbus.serial_framing import RtuFraming
from workers.modbus.station import Station

_MAX_MARKERS = 12  # before one request
_AFTER_MARKER = 0.1  # the reply may have been lost because the unit needs a pause


async def read_after_silence(
    carrier: Carrier, framing: RtuFraming, station: Station, request: Request, on_send: Callable[[], None] | None
) -> Reply:
    """Markers are further replies to lose. So a unit that answers one gets a second chance in this attempt."""
    try:
        await send_markers(carrier, framing, station, request)
        return await exchange(carrier, framing, station, request, on_send)
    except NoReply:
        if station.misses != 1:  # it has answered nothing meanwhile
            raise
    await send_markers(carrier, framing, station, request)
    return await exchange(carrier, framing, station, request, on_send)


async def exchange(
    carrier: Carrier,
    framing: RtuFraming,
    station: Station,
    request: Request,
    on_send: Callable[[], None] | None,
    timeout: float | None = None,
) -> Reply:
    framing.doubted = None
    reply = await carrier.exchange(station, request, on_send, timeout)
    if framing.doubted:
        await _rule_out_echo(carrier, framing, station, request)
    return reply


async def _rule_out_echo(carrier: Carrier, framing: RtuFraming, station: Station, request: Request) -> None:
    carrier.note("that reply may have been an echo, which the next read shows", station)
    for _ in range(station.settings.attempts + 1):  # one may meet a converter that closes after each reply
        with suppress(NoReply, Closed):
            await carrier.exchange(station, framing.echo_check(request, station.checks), None)
            break
    if not framing.echo_ruled_out():
        cure = "if the adapter never echoes, set `echo: off`"
        raise NoReply(f"what looked like unit {request.unit}'s reply to {request} may have been an echo; {cure}")


async def send_markers(carrier: Carrier, framing: RtuFraming, station: Station, request: Request) -> None:
    timeout = station.settings.timeout
    try:
        for _ in range(_MAX_MARKERS):
            if not (marker := framing.marker_before(request, station.checks)):
                return
            carrier.note("the next read only tells a late reply or an echo from a new reply", station)
            await carrier.exchange(station, marker, None)
            await carrier.keep_silence(min(_AFTER_MARKER, timeout / 4), timeout)
        raise NoReply(f"unit {request.unit} answers, but {request} cannot be told from earlier requests")
    except NoReply as error:
        cure = framing.marker_cure(request, station.checks)
        raise NoReply(f"{error}; {cure}" if cure else str(error)) from None
