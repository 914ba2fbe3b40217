"""One unit on a line: its scans and its writes.

A write is put in another form only after exception 1, with which the device says that it lacks the function. After any
other refusal the device may have applied a part, so nothing is sent again.
"""

from collections.abc import Sequence
from functools import partial

from pipeline.model import status
from pipeline.model.driver import Link, LinkError, Scan, Write
from pipeline.model.tag import Tag
from workers.engine.window import Window
from workers.modbus import bcd, requests
from workers.modbus.address import Table
from workers.modbus.framing import Checks
from workers.modbus.line import Line
from workers.modbus.packing import WHOLE, Step, pack
from workers.modbus.reader import Reader
from workers.modbus.requests import UNSUPPORTED, Reply, Request
from workers.modbus.scan import ModbusScan
from workers.modbus.settings import ModbusSettings
from workers.modbus.station import Station


class _TooLate(Exception):
    """The deadline passed, or the client left, before a request could leave."""


class ModbusLink(Link):
    def __init__(self, settings: ModbusSettings, line: Line) -> None:
        self._settings, self._line = settings, line
        self._unit = settings.unit_id
        checks = Checks(
            settings.check_transaction_id,
            settings.check_length,
            settings.check_late_replies,
            settings.reply_unit_id,
            {"on": True, "off": False}.get(settings.echo),
        )
        self._station = Station(settings, checks, lambda why: self.keeper.closed(why), lambda why: self.on_lost(why))
        self._ask = partial(line.ask, self._station)
        together = partial(line.read_together, self._station)
        window = Window[Request, Reply](self, "in_flight", settings.in_flight, self._ask, together, _is_exception)
        self._reader = Reader(self, settings, window, self._ask)
        self._refused: set[str] = set()  # written alone until accepted, so that each gets its own result
        self._singles = dict.fromkeys((Table.CO, Table.HR), settings.single_write)

    async def open(self) -> None:
        self._station.device = self.keeper.device
        await self._line.join(self._station)

    async def close(self) -> None:
        self._line.leave(self._station)

    def trace_switched(self) -> None:
        self._line.set_trace(self.keeper.device, self.keeper.trace)

    def plan(self, tags: Sequence[Tag]) -> Scan:
        return ModbusScan(tags, self._reader)

    async def discover(self) -> list[Tag]:
        raise LinkError("a Modbus device cannot list its tags; take them from its manual and try them with `read`")

    async def write(self, writes: Sequence[Write], deadline: float) -> None:
        fitting = []
        for write in writes:
            if bcd.fits(write.tag.spec, write.value):
                fitting.append(write)
            else:
                write.status = status.BAD_OUT_OF_RANGE
                self.keeper.log.warning(
                    "%s was not written: too many digits for %s", write.tag.name, write.tag.spec.form
                )
        try:
            await self._write_all(fitting, deadline)
        except _TooLate:
            return

    async def _write_all(self, writes: Sequence[Write], deadline: float) -> None:
        failed: Write | None = None
        for step in pack(writes, self._settings, self._reader.refused | self._refused):
            if step.writes[0] is failed:  # the rest of a long value
                continue
            reply = await (self._write_whole if step.mask == WHOLE else self._write_part)(step, deadline)
            if isinstance(reply, bytes):
                for write in step.writes:
                    write.answered(status.GOOD, step.finishes)
                if step.finishes:
                    self._refused.difference_update(write.tag.name for write in step.writes)
                continue
            self._refused.update(write.tag.name for write in step.writes)
            if reply == UNSUPPORTED and len(step.writes) > 1:
                await self._write_all(step.writes, deadline)
                continue
            for write in step.writes:
                write.answered(requests.status_of(reply))
            failed = step.writes[0]

    async def _write_whole(self, step: Step, deadline: float) -> Reply:
        build = partial(requests.write, self._unit, step.table, step.start, step.values)
        if len(step.values) > 1 or not self._singles[step.table]:
            return await self._send(build(single=False), step, deadline)
        reply = await self._send(build(single=True), step, deadline)
        if reply == UNSUPPORTED:
            reply = await self._send(build(single=False), step, deadline)
            self._singles[step.table] = reply == UNSUPPORTED  # a device that is locked refuses both
        return reply

    async def _write_part(self, step: Step, deadline: float) -> Reply:
        if not self._settings.mask_write:
            return await self._read_and_write_back(step, deadline)
        reply = await self._send(requests.mask_write(self._unit, step.start, step.values[0], step.mask), step, deadline)
        if reply == UNSUPPORTED and len(step.writes) == 1:
            self.keeper.log.warning(
                "%s was not written: it is part of a register, and the device lacks function 22. With `mask_write: "
                "false` the register is read and written back, which undoes any change that the device makes meanwhile",
                step.writes[0].tag.name,
            )
        return reply

    async def _read_and_write_back(self, step: Step, deadline: float) -> Reply:
        read = requests.read(self._unit, Table.HR, step.start, 1)
        async with self._line.modifying:  # neither closing nor opening takes it, so the keeper may do both
            old = await self._reader.persist(partial(self._ask, read, partial(_check_time, step, deadline)))
            if isinstance(old, int):
                return old
            value = int.from_bytes(old) & ~step.mask | step.values[0]
            return await self._write_whole(Step(Table.HR, step.start, [value], WHOLE, step.writes), deadline)

    async def _send(self, request: Request, step: Step, deadline: float) -> Reply:
        before = step.writes[0].status

        def on_send() -> None:
            _check_time(step, deadline)
            _set_status(step, status.BAD_TIMEOUT)

        if self._line.needs_marker(self._station, request):  # those are reads, so they get their attempts
            await self._reader.persist(partial(self._ask, request, markers_only=True))
        await self.keeper.before_write()
        reply = await self._ask(request, on_send)
        if reply == UNSUPPORTED:
            _set_status(step, before)
        return reply


def _is_exception(reply: Reply) -> bool:
    return isinstance(reply, int)


def _check_time(step: Step, deadline: float) -> None:
    if not step.writes[0].may_leave(deadline):
        raise _TooLate


def _set_status(step: Step, code: int) -> None:
    for write in step.writes:
        write.status = code
