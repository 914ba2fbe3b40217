"""Writes on their way to one worker, and the answers that they wait for."""

import asyncio
import itertools
import time
from typing import NamedTuple

from pipeline.model import status
from pipeline.model.device import Device
from pipeline.publisher.deadline import Origin
from pipeline.publisher.writes import Item
from pipeline.ring.frames import CancelWrites, Kind, WriteCommand, WriteResult, encode_control
from pipeline.ring.ring import Producer
from pipeline.runtime import tracing

COMMAND_RING_BYTES = 4 * 2**20
_GRACE = 3.0  # seconds. A worker that is alive has answered by then, with what it knows of each write.


class _Pending(NamedTuple):
    answer: asyncio.Future[list[int]]
    writes: int
    device: int


class Commands:
    def __init__(self, ring: Producer) -> None:
        self._ring = ring
        self._requests = itertools.count(time.monotonic_ns())  # an earlier publisher's answers must match nothing
        self._waiting: dict[int, _Pending] = {}
        # One callback for each sender, since removing one from a future takes a pass over all that it has.
        self._by_sender: dict[asyncio.Future[None], set[int]] = {}

    def send(
        self, device: Device, token: int, items: list[Item], deadline: float, origin: Origin
    ) -> asyncio.Future[list[int]]:
        """What is unsent dies when its sender hangs up, or when the answer is no longer awaited."""
        loop, request = asyncio.get_running_loop(), next(self._requests)
        answer: asyncio.Future[list[int]] = loop.create_future()
        frame = encode_control(WriteCommand(request, token, deadline, items, tracing.current()))
        if not self._ring.push(Kind.CONTROL, device.index, frame):
            never_fits = len(frame[0]) > self._ring.capacity // 2
            code = status.BAD_REQUEST_TOO_LARGE if never_fits else status.BAD_RESOURCE_UNAVAILABLE
            answer.set_result([code] * len(items))
            return answer

        def forget(_: object) -> None:
            self._withdraw(request)
            self._waiting.pop(request, None)
            timer.cancel()
            if origin.hung_up:
                self._part_from(origin.hung_up, request)

        # A request that leaves just before the deadline still gets its time to be answered.
        patience = deadline - time.monotonic() + device.settings.timeout + _GRACE
        timer = loop.call_later(patience, self._leave_unknown, request)
        self._waiting[request] = _Pending(answer, len(items), device.index)
        answer.add_done_callback(forget)
        if origin.hung_up:
            if origin.hung_up not in self._by_sender:
                origin.hung_up.add_done_callback(self._withdraw_all)
            self._by_sender.setdefault(origin.hung_up, set()).add(request)
        return answer

    def resolve(self, result: WriteResult) -> None:
        if (pending := self._waiting.pop(result.request, None)) and not pending.answer.done():
            pending.answer.set_result(result.statuses)

    def give_up(self) -> None:
        for request in list(self._waiting):
            self._leave_unknown(request)

    def _withdraw(self, request: int) -> None:
        if pending := self._waiting.get(request):
            self._ring.push(Kind.CONTROL, pending.device, encode_control(CancelWrites(request)))

    def _withdraw_all(self, hung_up: asyncio.Future[None]) -> None:
        for request in self._by_sender.get(hung_up, ()):
            self._withdraw(request)

    def _part_from(self, hung_up: asyncio.Future[None], request: int) -> None:
        self._by_sender[hung_up].remove(request)
        if not self._by_sender[hung_up]:
            del self._by_sender[hung_up]
            hung_up.remove_done_callback(self._withdraw_all)

    def _leave_unknown(self, request: int) -> None:
        if pending := self._waiting.get(request):
            self.resolve(WriteResult(request, [status.BAD_TIMEOUT] * pending.writes))
