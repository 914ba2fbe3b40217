"""Makes one unit's reads, and tells a unit that is gone from one that ignores some requests."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Protocol
from weakref import WeakKeyDictionary

from pymodbus.constants import ExcCodes

from pipeline.model.driver import Closed, Link, LinkError, NoReply
from workers.engine.window import Window
from workers.modbus.requests import SILENCE, Reply, Request
from workers.modbus.run import Run
from workers.modbus.settings import ModbusSettings

_BUSY_WAIT = 0.1


class Plan(Protocol):
    def scouts(self) -> Iterable[Request]:
        """Reads of single tags."""


class Ask(Protocol):
    def __call__(self, request: Request, *, run: Run | None = None) -> Awaitable[Reply]:
        """One attempt."""


class Reader:
    def __init__(self, link: Link, settings: ModbusSettings, window: Window[Request, Reply], ask: Ask) -> None:
        self.link, self.settings = link, settings
        self.window, self.ask = window, ask
        self.refused: set[str] = set()  # the names of the tags that the device does not have
        self.plans: WeakKeyDictionary[Plan, None] = WeakKeyDictionary()
        self.silence = ""  # why the last read gave SILENCE
        self._witness: Request | None = None  # it was answered when another read was not
        self._scouted = 0

    async def persist(self, read: Callable[[], Awaitable[Reply]]) -> Reply:
        try:
            return await read()
        except (NoReply, Closed) as error:
            return await self.link.keeper.retry(error, read)

    async def read(self, request: Request) -> Reply:
        return await self.persist(partial(self.ask, request))

    async def outwait(self, request: Request) -> Reply:
        """After the device said that it is busy."""
        reply: Reply = ExcCodes.DEVICE_BUSY
        for _ in range(self.settings.attempts - 1):
            await asyncio.sleep(_BUSY_WAIT)
            if (reply := await self.read(request)) != ExcCodes.DEVICE_BUSY:
                break
        return reply

    async def _explain(self, error: LinkError, request: Request) -> Reply:
        """For a read that has had its attempts: SILENCE if the device answers another, and else the error."""
        scouts = [scout for plan in list(self.plans) for scout in plan.scouts() if scout.body != request.body]
        witness, self._witness = self._witness, None
        if witness is None or witness.body == request.body:
            if not scouts:
                raise error
            witness = scouts[self._scouted % len(scouts)]
            self._scouted += 1
        try:
            await self.ask(witness)
        except (NoReply, Closed):
            raise error from None
        self._witness = witness
        return await self.try_once(request)  # the device may have come back just now

    async def try_once(self, request: Request) -> Reply:
        """For a read that may well be ignored. Silence counts only if the device answers another read after it."""
        try:
            return await self.ask(request)
        except (NoReply, Closed) as error:
            if self._witness is None or self._witness.body == request.body:
                return await self.recover(error, request)
            self.silence = str(error)
        await self.read(self._witness)
        return SILENCE

    async def recover(self, error: LinkError, request: Request) -> Reply:
        """After a first attempt failed. The device is lost only if it ignores another read too."""
        try:
            return await self.link.keeper.retry(error, partial(self.ask, request))
        except (NoReply, Closed) as last:
            return await self._explain(last, request)
