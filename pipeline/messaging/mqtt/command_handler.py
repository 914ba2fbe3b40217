"""Takes job calls, tag writes and reads from the broker."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from pipeline.commands.base import Request, audit_refused_change
from pipeline.commands.refusal import Refusal, malformed
from pipeline.messaging.deduplicator import REMEMBER, Deduplicator
from pipeline.messaging.event_origins import EventOrigins
from pipeline.messaging.events import Event, parse_json
from pipeline.messaging.mqtt.binding import Binding
from pipeline.model.access import Identity, Role
from pipeline.mqtt.backlog import BROKER_WINDOW, PING_EVERY, BrokerBacklog
from pipeline.mqtt.connection import Connection
from pipeline.mqtt.events import new_attributes
from pipeline.mqtt.message import Lost, Message
from pipeline.publisher.deadline import Origin

log = logging.getLogger(__name__)

_QUIET = 5.0  # seconds without a message after which a dead gateway's session counts as empty


@dataclass(frozen=True, kw_only=True)
class _Dated(Message):
    origin: Origin
    arrived: float
    meant_for: str  # the dead gateway from whose session it was taken


class CommandHandler(Binding):
    takes = ("commands",)

    async def prepare(self) -> None:
        settings = self.broker.settings
        assert settings.commands
        self._accept = settings.commands.accept
        role = Role[settings.commands.role.upper()]
        self._identity = Identity(settings.commands.user, role, "mqtt", tuple(settings.commands.tags))
        # The broker may bring a message again for as long as it keeps the session.
        self._deduplicator = Deduplicator(self.hub, "mqtt", max(REMEMBER, 2 * settings.session_expiry))
        self._adoptions: dict[str, asyncio.Task[None]] = {}  # by the dead gateway's name
        self._origins = EventOrigins()
        self._backlog = BrokerBacklog()
        self._marker_topic = self.topics.replies(f"{self.broker.client_id}-{self.name}")
        self._marker_name = secrets.token_hex(16).encode()  # so that an earlier run's marker proves nothing
        self._hears_markers = False

    def closed(self) -> None:
        self._backlog.disconnected()

    def filters(self) -> list[str]:
        group = self.broker.settings.group
        return [f"$share/{group}/{name}" for name in super().filters()] if group else super().filters()

    def state(self) -> dict[str, object]:
        return super().state() | {"repeats": self._deduplicator.repeats}

    async def opened(self, connection: Connection, began: float) -> None:
        self._backlog.connected(began, session_present=connection.session_present)
        if "writes" in self._accept:
            self._hears_markers = not await connection.refuses_subscription([self._marker_topic], retained=False)
            await self._check_backlog(connection)

    async def serve(self) -> None:
        """Drops the subscriptions that an earlier config left in the session, and watches the group and the link."""
        connection = self.connection
        assert connection
        if self.broker.settings.group:
            await connection.unsubscribe(super().filters())
            await connection.subscribe([f"{self.topics.filters('status')[1]}/metadata"], retained=True)
        while "writes" in self._accept:
            await asyncio.sleep(PING_EVERY)
            await self._check_backlog(connection)

    async def _check_backlog(self, connection: Connection) -> None:
        backlog = self._backlog
        if backlog.ping(time.monotonic()):
            connection.ping(lambda: backlog.ping_answered(time.monotonic(), connection.owes))
        if backlog.queued and self._hears_markers:
            correlation = self._marker_name + repr(time.monotonic()).encode()
            marker = Message(self._marker_topic, b"{}", new_attributes("ringway.marker", self.source))
            await connection.send(replace(marker, correlation=correlation))

    def _note_marker(self, correlation: bytes) -> None:
        if self.connection and correlation.startswith(self._marker_name):
            self._backlog.marker_returned(float(correlation.removeprefix(self._marker_name)), self.connection.owes)

    def receive(self, message: Message, acknowledge: Callable[[], None], gone: str = "") -> None:
        address = self.topics.parse(message.topic)
        if address and address.intent == "commands":
            expires = min(message.expires, time.time() + self.broker.settings.session_expiry)
            now, owed = time.monotonic(), self.connection.owes if self.connection else BROKER_WINDOW
            origin = self.hub.writes.origin(-math.inf if gone else self._backlog.published(now, owed))
            dated = _Dated(**vars(replace(message, expires=expires)), origin=origin, arrived=now, meant_for=gone)
            super().receive(dated, acknowledge)
            return
        if message.topic == self._marker_topic and not gone:
            self._note_marker(message.correlation or b"")
        if address and address.discriminator == "status" and not gone:
            with suppress(Refusal):
                self._follow_group(parse_json(message.body))
        acknowledge()

    async def handle(self, event: Event, message: Message) -> Mapping[str, object]:
        address = self.topics.parse(message.topic)
        assert address and isinstance(message, _Dated)
        # The broker's rules see only the spelling, so `%6Fven` must not reach `oven`, nor an empty level everything.
        if message.topic != (proper := self.topics.of(address.intent, address.subject, address.discriminator)):
            raise malformed(f"the topic has an empty level or a wrong % escape; its proper form is {proper[:200]}")
        origin = self._origins.of(event, message.arrived, message.origin)
        request = Request(self._identity, origin, self.share, event.subject or None)
        patience = self.broker.settings.session_expiry
        return await self._deduplicator.run(event, request, self._accept, patience, message.meant_for)

    def refused(self, message: Message, refusal: Refusal) -> None:
        audit_refused_change(self._identity.name, "mqtt", refusal, topic=message.topic[:200])

    def _follow_group(self, status: object) -> None:
        match status:
            case {"gateway": str(name), "online": bool(online), "group": str(group), "client_id": str(client_id)}:
                if group != self.broker.settings.group or name == self.hub.plan.settings.name:
                    return
                if adoption := self._adoptions.pop(name, None):
                    adoption.cancel()
                if not online and not self._closing:
                    self._adoptions[name] = self.tasks.spawn(self._adopt(name, client_id))

    async def _adopt(self, name: str, client_id: str) -> None:
        """A broker goes on giving a dead gateway its share. Take its session, end its share, and handle what waits."""
        heard = asyncio.Event()

        def take(message: Message, acknowledge: Callable[[], None]) -> None:
            heard.set()
            self.receive(message, acknowledge, name)

        session = replace(self.session(), client_id=f"{client_id}-{self.name}")
        connection = Connection(self.broker.addresses, session, take)
        try:
            await connection.open()
            await connection.unsubscribe(self.filters())
            log.info("mqtt commands: taking over what waits for %s", name)
            heard.set()
            while (heard.is_set() or connection.owes) and not connection.ended.done():
                heard.clear()
                await asyncio.sleep(_QUIET)
            await connection.close()
        except Lost as error:
            log.warning("mqtt commands: cannot take over what waits for %s: %s", name, error)
        finally:
            connection.end("closed")
            if self._adoptions.get(name) is asyncio.current_task():
                del self._adoptions[name]
