"""The connection to a controller, and its catalog. pycomm3 sets it up on a thread; values never leave the loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from functools import cached_property, partial

from pipeline.model.driver import Closed, DeviceLog, Link, NoReply, Scan
from pipeline.model.tag import Tag
from workers.cip import messages, unlisted
from workers.cip.catalog import Catalog
from workers.cip.connection import Connection
from workers.cip.encapsulation import SEQUENCE
from workers.cip.planner import Packet, Packing
from workers.cip.settings import CipSettings
from workers.cip.spares import Spares
from workers.engine import tcp
from workers.engine.blocking import DeviceThread
from workers.engine.window import Timed, Window

Ask = Callable[[bytes], Awaitable[bytes]]

_LONGEST_UPLOAD = 3600.0
_OVERTAXED = (b"\x01", b"\x02")  # CIP's general status: connection failure, resource unavailable


class Session:
    """It outlives its connections. Each loads the catalog anew."""

    loaded_at: float

    def __init__(self, settings: CipSettings, link: Link) -> None:
        self._settings, self._link = settings, link
        self._catalog: Catalog | None = None
        self._refuses_packing = self._refuses_packed_marker = False
        self.packing = Packing(False, 0)  # for the last catalog
        self._connection: Connection | None = None
        self._spares = Spares(settings, link)
        self._window = Window(link, "connections", 1, self.send, self._read_together, _is_overtaxed)

    @cached_property
    def _thread(self) -> DeviceThread:
        return DeviceThread(self._link.keeper.device or self._settings.host, _LONGEST_UPLOAD)

    @property
    def log(self) -> DeviceLog:
        return self._link.keeper.log

    @property
    def catalog(self) -> Catalog:
        """The last one that was loaded."""
        if self._catalog is None:
            raise Closed("the connection is closed")
        return self._catalog

    @property
    def mirrors(self) -> bool:
        return self._settings.discovers

    def stop_packing(self) -> None:
        self._refuses_packing = True
        self._choose_packing()
        self.log.info("the controller takes one request a packet, so its polls take longer")

    def stop_packing_marker(self) -> None:
        self._refuses_packed_marker = True
        self._choose_packing()
        self.log.info("the controller tells of changes only in a packet of its own, so each poll takes one more")

    async def open(self) -> None:
        settings = self._settings
        self._connection = connection = Connection(settings, self._link, self._thread)
        await tcp.connect(connection.wire, settings.host, settings.port, settings.timeout)
        await self._link.keeper.settle()
        await connection.call(connection.logix.connect)
        await self._load()

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is None:
            return
        silent = connection.wire.is_open and not connection.wire.is_answering
        spares = asyncio.create_task(self._spares.close(politely=not silent))
        try:
            await connection.close()
        finally:
            await spares

    async def reload(self) -> None:
        try:
            await self._load()
        except (NoReply, Closed) as error:
            await self._link.keeper.retry(error, self._load)

    def ahead(self, scan: Scan, reads: Sequence[bytes]) -> Ask:
        """For `read`, in a pass that will make these reads. They are shared out over the connections."""
        if self._settings.connections > 1 and len(reads) > 1 and self._connection:
            self._window.size = 1 + self._spares.count_beside(self._connection, self.catalog)
        return self._window.ahead(scan, reads)

    async def read(self, message: bytes, ask: Ask | None = None) -> bytes:
        """For a request with no effect."""
        try:
            return (await (ask or self.send)(message))[SEQUENCE.stop :]
        except (NoReply, Closed) as error:
            return (await self._link.keeper.retry(error, partial(self.send, message)))[SEQUENCE.stop :]

    async def replies_in(self, raw: bytes, packet: Packet) -> tuple[list[messages.Reply], list[bytes]]:
        """Takes apart what its reads got, and what its marker got. If that is damaged, the packet is sent again."""
        count = len(packet.pieces)

        def parse(raw: bytes) -> tuple[list[messages.Reply], list[bytes]]:
            parts = messages.unpack(raw, count + packet.asks_marker)
            return [messages.parse_reply(part, messages.READ) for part in parts[:count]], parts[count:]

        async def again() -> tuple[list[messages.Reply], list[bytes]]:
            return parse((await self.send(packet.request))[SEQUENCE.stop :])

        try:
            return parse(raw)
        except NoReply as error:
            return await self._link.keeper.retry(error, again)

    async def ask_after(self, catalog: Catalog, tags: Iterable[Tag]) -> AsyncIterator[None]:
        """Find out about tags that the catalog does not list. Yields after each request."""
        for tag in tags:
            while question := unlisted.next_question(catalog, tag):
                catalog.answers[question] = messages.parse_reply(await self.read(question), messages.READ)
                yield

    def send(self, message: bytes, repeatable: bool = True) -> asyncio.Future[bytes]:
        """The message leaves at once, unless this raises. The future gives the whole frame of the reply."""
        if (connection := self._connection) is None or not connection.logix.is_connected:
            raise Closed("the connection is closed")
        return connection.wire.exchange(connection.logix.frame(message), repeatable)

    async def _read_together(self, reads: Sequence[bytes]) -> list[Timed[bytes] | None]:
        if not (self._connection and self._connection.wire.is_answering):
            return []
        first = self.send(reads[0])
        others = self._spares.read(reads[1:])
        try:
            return [(await first, time.time_ns()), *await others]
        except NoReply:
            await others  # they left together, and so time out together
            raise
        finally:
            if others.cancel():
                others.add_done_callback(asyncio.Future.exception)  # nobody else will look at it

    def _choose_packing(self) -> None:
        shared = not (self._refuses_packing or self.catalog.micro800)
        with_marker = shared and self.catalog.marker is not None and not self._refuses_packed_marker
        self.packing = Packing(shared, self._settings.connections if with_marker else 0)

    async def _load(self) -> None:
        if (connection := self._connection) is None:
            raise Closed("the connection is closed")
        before = self._catalog
        known = before.unlisted_programs if before else ()
        self._catalog, self.loaded_at = await connection.call(connection.logix.upload), time.monotonic()
        self._choose_packing()
        connection.wire.set_tags(self._catalog.tags)
        if self.mirrors and before and not self._catalog.is_like(before):
            self._link.on_tags_changed()
        for program in self._catalog.unlisted_programs:
            if program not in known:
                self.log.warning("the controller does not list the tags of Program:%s; they are read by name", program)


def _is_overtaxed(frame: bytes) -> bool:
    return frame[SEQUENCE.stop + 2 : SEQUENCE.stop + 3] in _OVERTAXED
