"""The one way to a device for every surface: rights, checks, the command ring, and the device's answer.

A write has one of three outcomes. Good: the device confirmed it. BAD_TIMEOUT: it may have been sent, and what the
device did is unknown. Any other status: the device did not take it, and it will not be sent later.

A write's deadline is fixed here, for every surface: its device's `write_timeout` after its origin, or the sender's own
limit if that is sooner. It travels with the write, and the worker sends nothing after it.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from itertools import repeat
from typing import Any, TypeVar

import numpy as np

from pipeline.auth.audit import audit
from pipeline.model import status
from pipeline.model.access import Identity, Role
from pipeline.model.coerce import Refused, coerce
from pipeline.model.device import Device
from pipeline.model.table import NO_DEVICE, TagTable
from pipeline.model.types import Slots, Value
from pipeline.publisher.deadline import Origin
from pipeline.ring.pause import PauseDetector
from pipeline.runtime.tracing import span

MAX_WRITES = 10_000  # in one call
MEMORY_WRITE_TIMEOUT = 5.0  # seconds
_PIECE = 1000

T = TypeVar("T")
Item = tuple[int, int, Value]  # slot, type code, value
Sender = Callable[[list[Item], float, Origin], Awaitable[list[int]]]  # the float is the deadline


class WriteRouter:
    def __init__(self, table: TagTable, pauses: PauseDetector) -> None:
        self._table = table
        self._pauses = pauses
        self._write_timeouts: dict[int, float] = {}  # of the devices in service
        self.senders: dict[int, Sender] = {}  # by device index, for the devices that are up. NO_DEVICE: memory tags

    def follow(self, devices: Iterable[Device]) -> None:
        self._write_timeouts = {device.index: device.settings.write_timeout for device in devices if device.enabled}
        self._write_timeouts[NO_DEVICE] = MEMORY_WRITE_TIMEOUT

    def origin(self, arrived: float, expires: float = math.inf, hung_up: asyncio.Future[None] | None = None) -> Origin:
        """For a request that was read, or is known to have been sent, at that time of the monotonic clock."""
        return Origin(self._pauses.earliest(arrived), expires, hung_up)

    async def write(
        self,
        identity: Identity,
        writes: Sequence[tuple[str, object]],
        origin: Origin | None = None,
        *,
        audited: bool = True,
    ) -> list[int]:
        """Write plain Python values to tags, by full name or alias, and return a status for each.

        A value is taken if the tag's type holds it: 5.0 fits an integer, while 5.5, "5" and True do not. A datetime
        is nanoseconds since 1970. Writes are queued before this first waits, so calls keep their order. Only the
        gateway's own writes, which are asked for now, leave out the origin. A writer that is not `audited` here must
        keep its own record.
        """
        with span("write", via=identity.via, items=len(writes)) as outcome:
            results = await self._route(identity, writes, origin or Origin(time.monotonic()), audited)
            outcome["succeeded"] = results.count(status.GOOD)
        return results

    async def in_pieces(
        self,
        turn: asyncio.Lock,
        writes: Sequence[T],
        name_of: Callable[[T], Any],
        send: Callable[[Sequence[T]], Coroutine[Any, Any, list[int]]],
    ) -> list[int]:
        """A long list goes on a piece in each turn of the loop. The next list with this lock waits for that.

        Each device's writes keep their order and go side by side, or every piece would make a command for every device.
        """
        if len(writes) <= _PIECE:
            await turn.acquire()
            turn.release()
            return await send(writes)  # queued before the next holder of the turn can run
        sent = []
        async with turn:
            rows = self._rows_by_device(map(name_of, writes))
            grouped = [writes[row] for row in rows.tolist()]
            *earlier, last = (grouped[start : start + _PIECE] for start in range(0, len(grouped), _PIECE))
            for piece in earlier:
                sent.append(asyncio.create_task(send(piece)))
                await asyncio.sleep(0)
        ending = await send(last)
        codes = np.empty(len(rows), np.int64)
        codes[rows] = [code for task in sent for code in await task] + ending
        results: list[int] = codes.tolist()
        return results

    def _rows_by_device(self, names: Iterable[Any]) -> Slots:
        """The devices come in the order in which they are first named."""
        slots = np.fromiter(map(self._table.slot_of.get, names, repeat(-1)), np.intp)
        devices = np.full(len(slots), NO_DEVICE, np.intp)
        devices[slots >= 0] = self._table.device[slots[slots >= 0]]
        _, firsts, numbers = np.unique(devices, return_index=True, return_inverse=True)
        return firsts[numbers].argsort(kind="stable")

    async def _route(
        self, identity: Identity, writes: Sequence[tuple[str, object]], origin: Origin, audited: bool
    ) -> list[int]:
        if len(writes) > MAX_WRITES:
            audit("write", identity.name, identity.via, "BadTooManyOperations", count=len(writes))
            return [status.BAD_TOO_MANY_OPERATIONS] * len(writes)
        results = [status.BAD_TIMEOUT] * len(writes)
        by_device: dict[int, tuple[list[int], list[Item]]] = defaultdict(lambda: ([], []))
        for row, (name, value) in enumerate(writes):
            try:
                device, item = self._check(identity, name, value)
            except Refused as refusal:
                results[row] = refusal.status
            else:
                rows, items = by_device[device]
                rows.append(row)
                items.append(item)
        try:
            sent = [self._send(device, items, origin) for device, (_, items) in by_device.items()]
            # Gathering costs a turn of the loop. A sender that is no future still becomes a task, to keep its place.
            answers = [await asyncio.ensure_future(sent[0])] if len(sent) == 1 else await asyncio.gather(*sent)
            for (rows, _), codes in zip(by_device.values(), answers, strict=True):
                for row, code in zip(rows, codes, strict=True):
                    results[row] = code
        finally:
            if audited:
                audit_writes(identity, writes, results)
        return results

    def _send(self, device: int, items: list[Item], origin: Origin) -> Awaitable[list[int]]:
        if device not in self._write_timeouts:
            return _refuse(items, status.BAD_OUT_OF_SERVICE)
        deadline = origin.deadline(self._write_timeouts[device])
        if time.monotonic() >= deadline:
            return _refuse(items, status.BAD_REQUEST_TIMEOUT)
        if device not in self.senders:
            return _refuse(items, status.BAD_NO_COMMUNICATION)
        return self.senders[device](items, deadline, origin)

    def _check(self, identity: Identity, name: str, value: object) -> tuple[int, Item]:
        table = self._table
        slot = table.slot_of.get(name)
        if slot is None:
            raise Refused(status.BAD_NODE_ID_UNKNOWN)
        if not identity.may(Role.WRITE, table.names[slot]):
            raise Refused(status.BAD_USER_ACCESS_DENIED)
        spec = table.specs[slot]
        if not spec.writable:
            raise Refused(status.BAD_NOT_WRITABLE)
        code = table.types.item(slot)
        return table.device.item(slot), (slot, code, coerce(value, code, spec))


async def _refuse(items: list[Item], code: int) -> list[int]:
    return [code] * len(items)


def audit_writes(identity: Identity, writes: Sequence[tuple[str, object]], results: Sequence[int]) -> None:
    """One record for each outcome in a call, in pieces that a log line can hold."""
    by_outcome: dict[int, list[tuple[str, str]]] = defaultdict(list)
    for (name, value), code in zip(writes, results, strict=True):
        by_outcome[code].append((name[:300], repr(value)[:300]))
    for code, entries in by_outcome.items():
        for start in range(0, len(entries), 100):
            audit("write", identity.name, identity.via, status.name_of(code), tags=entries[start : start + 100])
