"""The writes of one device: they wait in order, go to the link once, and are read back. Each is answered once."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence

import numpy as np

from pipeline.device_io.connection import Connection
from pipeline.device_io.whole import read_whole
from pipeline.model import status
from pipeline.model.coerce import Refused, unscale
from pipeline.model.driver import Closed, Link, NoReply, Reading, Write
from pipeline.model.tag import Tag
from pipeline.model.types import DataType, Value, element_type, to_bits
from pipeline.ring.frames import WriteCommand, WriteResult
from pipeline.runtime.tracing import span
from workers.engine.group import Group
from workers.engine.reporter import Reporter

MAX_WAITING_WRITES = 1000
# The answer waits for the read-back, so that a client that reads next sees the new value, but no longer than this.
_READ_BACK_PATIENCE = 0.25
# A slow or shared line can hold a link past the deadline and one `timeout`. This much later, what is known is told.
_LINK_PATIENCE = 1.5
_NO_SLOT = -1


class _Execution:
    """The command that is under way."""

    def __init__(self, command: WriteCommand, reporter: Reporter) -> None:
        self.command, self._reporter = command, reporter
        self.outcomes: list[Write | int] = []
        self.withdrawn = self._answered = False

    @property
    def writes(self) -> list[Write]:
        return [outcome for outcome in self.outcomes if isinstance(outcome, Write)]

    def withdraw(self) -> None:
        self.withdrawn = True
        for write in self.writes:
            write.withdrawn = True

    def give_up(self) -> None:
        self.withdraw()
        self.answer()

    def answer(self) -> None:
        if not self._answered:
            self._answered = True
            codes = [outcome.status if isinstance(outcome, Write) else outcome for outcome in self.outcomes]
            unsent = [status.BAD_REQUEST_TIMEOUT] * (len(self.command.items) - len(codes))
            self._reporter.send(WriteResult(self.command.request, codes + unsent))


class Writer:
    def __init__(self, connection: Connection, reporter: Reporter) -> None:
        self._connection, self._reporter = connection, reporter
        self.waiting: deque[WriteCommand] = deque()
        self._execution: _Execution | None = None

    def submit(self, command: WriteCommand) -> None:
        if command.token != self._reporter.token:
            self._refuse(command, status.BAD_NO_COMMUNICATION)
        elif len(self.waiting) >= MAX_WAITING_WRITES:
            self._refuse(command, status.BAD_RESOURCE_UNAVAILABLE)
        else:
            self.waiting.append(command)

    def cancel(self, request: int) -> None:
        if self._execution and self._execution.command.request == request:
            self._execution.withdraw()
        for at, command in enumerate(self.waiting):
            if command.request == request:
                del self.waiting[at]
                return self._refuse(command, status.BAD_REQUEST_TIMEOUT)
        return None

    def follow(self, groups: Sequence[Group]) -> None:
        """A write for a tag that a reload took away must not meet a later tag in the same slot."""

        def gone(slot: int) -> bool:
            return all(group.row_of(slot) is None for group in groups)

        if self._execution and any(gone(slot) for slot, _, _ in self._execution.command.items):
            self._execution.withdraw()
        for _ in range(len(self.waiting)):
            command = self.waiting.popleft()
            items = [(_NO_SLOT if gone(slot) else slot, code, value) for slot, code, value in command.items]
            if all(slot == _NO_SLOT for slot, _, _ in items):
                self._refuse(command, status.BAD_NOT_WRITABLE)
            else:
                self.waiting.append(command._replace(items=items))

    def refuse_expired(self) -> None:
        while self.waiting and self.waiting[0].deadline <= time.monotonic():
            self._refuse(self.waiting.popleft(), status.BAD_REQUEST_TIMEOUT)

    def refuse_all(self) -> None:
        while self.waiting:
            self._refuse(self.waiting.popleft(), status.BAD_NO_COMMUNICATION)

    async def execute_next(self, groups: Sequence[Group]) -> None:
        command, connection, loop = self.waiting.popleft(), self._connection, asyncio.get_running_loop()
        self._reporter.counters.count("writes", len(command.items))
        self._execution = execution = _Execution(command, self._reporter)
        patience = max(command.deadline - time.monotonic(), 0) + connection.settings.timeout + _LINK_PATIENCE
        timer = loop.call_later(patience, execution.answer)
        try:
            if connection.why_closed is not None:
                await self._reopen_for(execution)
            touched = await self._prepare(command, groups, execution)
            if not touched or execution.withdrawn or time.monotonic() >= command.deadline:
                return
            try:
                await self._send(execution.writes, command)
            except (NoReply, Closed) as error:
                execution.answer()
                connection.log.warning("a write of %s was cut off: %s", _names(execution.writes), error)
                connection.drop(str(error))
                await connection.reopen()
            timer.cancel()
            timer = loop.call_later(_READ_BACK_PATIENCE, execution.answer)
            for group, writes in touched.items():
                await self._read_back(group, writes)
        finally:
            timer.cancel()
            execution.answer()
            self._execution = None

    async def _reopen_for(self, execution: _Execution) -> None:
        """Nothing has been sent, so the refusal need not wait beyond the deadline."""
        left = execution.command.deadline - time.monotonic()
        timer = asyncio.get_running_loop().call_later(max(left, 0), execution.give_up)
        try:
            await self._connection.reopen()
        finally:
            timer.cancel()

    async def _prepare(
        self, command: WriteCommand, groups: Sequence[Group], execution: _Execution
    ) -> dict[Group, dict[int, Write]]:
        """Returns the last write of each row."""
        touched: dict[Group, dict[int, Write]] = {}
        for slot, code, value in command.items:
            try:
                group, row = _find(groups, slot)
                tag = group.tags[row]
                write = (
                    await _unscaled(self._connection.link, tag, value) if tag.spec.scaled else Write(tag, code, value)
                )
                execution.outcomes.append(write)
                touched.setdefault(group, {})[row] = write
            except Refused as refusal:
                execution.outcomes.append(refusal.status)
        return touched

    async def _send(self, writes: list[Write], command: WriteCommand) -> None:
        with span("device write", command.trace, items=len(writes)) as outcome:
            try:
                await self._connection.link.write(writes, command.deadline)
            finally:
                outcome["succeeded"] = sum(status.is_good(write.status) for write in writes)

    async def _read_back(self, group: Group, writes: dict[int, Write]) -> None:
        if group.polled:
            reading = await read_whole(self._connection.link, [write.tag for write in writes.values()])
            self._connection.uses += 1
        else:
            reading = _as_written(list(writes.values()))
        group.tracker.show_next_change(list(writes))
        group.take_apart(list(writes), reading, time.time_ns())
        self._reporter.flush(group)

    def _refuse(self, command: WriteCommand, code: int) -> None:
        self._reporter.send(WriteResult(command.request, [code] * len(command.items)))


def _find(groups: Sequence[Group], slot: int) -> tuple[Group, int]:
    for group in groups:
        if (row := group.row_of(slot)) is not None:
            return group, row
    raise Refused(status.BAD_NOT_WRITABLE)  # a reload took the tag away


async def _unscaled(link: Link, tag: Tag, value: Value) -> Write:
    spec, code = tag.spec, tag.spec.raw_code
    if spec.type is DataType.UNKNOWN:  # only the device knows what the Double must become
        reading = await link.plan([tag]).read()
        if status.is_bad(refusal := int(reading.status[0])):
            raise Refused(refusal)
        code = int(reading.types[0])
    return Write(tag, code, unscale(value, code, spec))


def _as_written(writes: Sequence[Write]) -> Reading:
    """For tags that are never read. The device took the value, but may have changed it since, so it is not Good."""
    reading = Reading.blank([write.tag for write in writes])
    for row, write in enumerate(writes):
        if not status.is_good(write.status):
            reading.status[row] = status.BAD_NOT_READABLE
            continue
        reading.status[row] = status.UNCERTAIN_LAST_USABLE_VALUE
        if isinstance(write.value, str | np.ndarray):
            reading.boxed[row] = write.value
        else:
            reading.bits[row] = to_bits(np.array([write.value], element_type(write.code).dtype))[0]
    return reading


def _names(writes: Sequence[Write]) -> str:
    return writes[0].tag.name + f" and {len(writes) - 1} more" * (len(writes) > 1)
