"""One client: its login, its calls and its subscriptions."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import ConfigDict

from pipeline.auth.accounts import ANONYMOUS
from pipeline.commands.base import TYPE_PREFIX, Arguments, Command, Request, audit_refused_change, need, parse_arguments
from pipeline.commands.refusal import Refusal, malformed
from pipeline.commands.tags import Tags, Writes, build_in_turns, read_tags, visible_slots
from pipeline.commands.values import TURN_BYTES, is_small, native_values, reply_pieces
from pipeline.config.sections.messaging import RpcSettings
from pipeline.messaging.deduplicator import Deduplicator
from pipeline.messaging.dirty_tags import DirtyTagQueue
from pipeline.messaging.event_origins import EventOrigins
from pipeline.messaging.events import Event
from pipeline.messaging.rpc.connection import Connection
from pipeline.messaging.rpc.framing import Call, PackedArray, failure, notification, packed_items, response
from pipeline.messaging.rpc.wanted import Wanted
from pipeline.model.access import Identity, Role
from pipeline.model.batch import Batch
from pipeline.model.selection import is_wild
from pipeline.publisher.deadline import Origin
from pipeline.publisher.hub import Hub
from pipeline.runtime.sender_clock import SenderClock
from pipeline.runtime.turns import Turn, stand_in_line

if TYPE_CHECKING:
    from pipeline.messaging.waiting import Waiting

log = logging.getLogger(__name__)

MAX_SUBSCRIPTIONS = 20
MAX_PATTERNS = 20  # with wildcards; each is tried on every tag
_SUBSCRIPTION_BYTES = 2**19  # besides its columns; it also stands for the work that each does on every batch
_MANY_TAGS = 2000  # take about a turn
_STORE_PATIENCE = 5.0
_KINDS = ("jobs", "writes", "reads", "alarms")
_EARLIEST_TIME = 10**17  # 1973 in nanoseconds, and far above today in any longer unit


class _Own(Arguments):
    """Built when the server starts, since that takes longer than a call does."""

    model_config = ConfigDict(defer_build=False)


class _Heartbeat(_Own):
    timestamp: Any = None


class _Login(_Own):
    user: str
    password: str


class _Publish(_Own):
    event: dict[str, Any]


class _Write(Writes, _Own):
    time: float | None = None


class _Unsubscribe(_Own):
    subscription: int


@cache
def _anonymous(role: str) -> Identity:
    return Identity(ANONYMOUS, Role[role.upper()], "rpc")


def _entries(names: list[str], batch: Batch) -> Iterator[dict[str, Any]]:
    columns = zip(names, native_values(batch), batch.status.tolist(), batch.time.tolist(), strict=True)
    return ({"tag": tag, "value": value, "status": code, "time": when} for tag, value, code, when in columns)


class Shared:
    """What all clients of the server have in common."""

    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self.deduplicator = Deduplicator(hub, "rpc")
        self.origins = EventOrigins()
        self.counters: Counter[str] = Counter(dict.fromkeys(("calls", "refused", "values", "coalesced"), 0))
        self.waiting: Waiting | None = None

    @property
    def settings(self) -> RpcSettings:
        assert self.hub.plan.settings.rpc
        return self.hub.plan.settings.rpc


class Subscription(NamedTuple):
    changes: DirtyTagQueue
    sender: asyncio.Task[None]
    size: int  # of the client's share
    wanted: Wanted


class Client:
    def __init__(self, server: Shared, connection: Connection) -> None:
        self.connection = connection
        self.subscriptions: dict[int, Subscription] = {}
        self.login: Identity | None = None
        self.proven = False  # whether it has ever logged in or used a right
        self._server, self._hub = server, server.hub
        self._numbers = count(1)
        self._clock = SenderClock(introduced=False)
        self._building = asyncio.Lock()
        self._methods: dict[str, tuple[type[Arguments], Callable[[Any, Origin], Awaitable[object]]]] = {
            "heartbeat": (_Heartbeat, self._heartbeat),
            "login": (_Login, self._log_in),
            "publish": (_Publish, self._publish),
            "read": (Tags, self._read),
            "subscribe": (Tags, self._subscribe),
            "unsubscribe": (_Unsubscribe, self._unsubscribe),
            "write": (_Write, self._write),
        }
        for name, command in server.deduplicator.commands.items():
            if command.kind not in ("reads", "writes"):
                self._methods[name] = command.arguments, partial(self._command, command)

    @property
    def has_rights(self) -> bool:
        return self.login is not None or self._server.settings.anonymous != "none"

    @property
    def idle(self) -> bool:
        """Whether it waits for nothing, or takes nothing of what it asked for."""
        return self.connection.stalled or not (self.connection.calls or self.subscriptions)

    async def answer(self, call: Call, origin: Origin) -> None:
        counters = self._server.counters
        counters["calls"] += 1
        try:
            answer = response(call.id or 0, await self._run(call, origin))
            if call.id is not None:
                await self.connection.send(answer)
            return
        except Refusal as refusal:
            counters["refused"] += 1
            self._audit_refusal(call.method, refusal)
            answer = failure(call.id or 0, refusal)
        except Exception:
            log.exception("rpc: %.100s failed", call.method)
            answer = failure(call.id or 0, Refusal("internal", "the gateway failed; its log says why"))
        if call.id is not None:
            await self.connection.send(answer)

    def _audit_refusal(self, method: str, refusal: Refusal) -> None:
        """The write router and the services audit only what reaches them."""
        command = self._server.deduplicator.commands.get("tags.write" if method == "write" else method)
        if command and command.changes and (refusal.code == "malformed" or not self.has_rights):
            audit_refused_change(self.login.name if self.login else ANONYMOUS, "rpc", refusal, method=method)

    async def _run(self, call: Call, origin: Origin) -> object:
        if call.fault:
            raise call.fault
        if call.method not in self._methods:
            raise Refusal("unknown_method", f"{call.method[:100]!r} is not one of: {', '.join(self._methods)}")
        model, run = self._methods[call.method]
        names = model.__pydantic_fields__
        if len(call.parameters) > len(names):
            raise malformed(f"{call.method} takes: {', '.join(names)}")
        given = {name: value for name, value in zip(names, call.parameters, strict=False) if value is not None}
        return await run(parse_arguments(model, given), origin)

    def _identity(self) -> Identity:
        """As it is now: an account can be changed or removed while its user is connected."""
        if self.login is None:
            identity = _anonymous(self._server.settings.anonymous)
        else:
            identity = self._hub.accounts.current(self.login) or Identity("", Role.NONE, "rpc")
        if not identity.role:
            raise Refusal("denied", "call login(user, password) first; `ringway user add` makes an account")
        self.proven = True
        return identity

    async def _heartbeat(self, given: _Heartbeat, _: Origin) -> object:
        return {"timestamp": given.timestamp, "time": time.time_ns(), "gateway": self._hub.plan.settings.name}

    async def _log_in(self, given: _Login, _: Origin) -> object:
        self.login = None
        self.end_subscriptions()
        connection = self.connection
        login = self._hub.accounts.login(given.user, given.password, "rpc", connection.address)
        attempt = connection.tasks.spawn(login)
        await asyncio.wait((attempt, connection.hung_up), return_when=asyncio.FIRST_COMPLETED)
        if not attempt.cancel():  # else its client has gone, and it gives up its place
            self.login = attempt.result()
        if self.login is None:
            raise Refusal("denied", "wrong user or password")
        self.proven = True
        return {"user": self.login.name, "role": self.login.role.name.lower()}

    async def _command(self, command: Command, given: Arguments, origin: Origin) -> object:
        request = Request(self._identity(), origin, self.connection.share, caller=self)
        return next(iter((await command.run(request, given)).values()))

    async def _write(self, given: _Write, origin: Origin) -> object:
        """A tunnel or a proxy answers our probes itself, so only the client's own time shows a stall beyond it."""
        if given.time is not None:
            if not _EARLIEST_TIME <= given.time < 2**63:
                raise malformed("time: must be nanoseconds since 1970")
            origin = replace(origin, asked=min(origin.asked, self._clock.sent(given.time / 1e9, time.monotonic())))
        return await self._command(self._server.deduplicator.commands["tags.write"], given, origin)

    async def _publish(self, given: _Publish, origin: Origin) -> object:
        identity, event = self._identity(), Event.structured(given.event)
        if event.type.startswith(TYPE_PREFIX):
            origin = self._server.origins.of(event, time.monotonic(), origin)
            request = Request(identity, origin, self.connection.share, event.subject or None)
            try:
                return await self._server.deduplicator.run(event, request, _KINDS, _STORE_PATIENCE)
            except Refusal as refusal:
                audit_refused_change(identity.name, "rpc", refusal, type=event.type)
                raise
        need(identity, Role.WRITE)
        if not identity.may(Role.WRITE, "rpc.event"):
            raise Refusal("denied", f"{identity.name} has no rights to rpc.event")
        waiting = self._server.waiting
        return {"waits_ended": 0 if waiting is None else waiting.tell(event)}

    async def _read(self, given: Tags, _: Origin) -> object:
        def packed(rows: slice) -> list[bytes]:
            """At once, since thousands of dictionaries that stay would set off the collector."""
            return [packed_items(_entries(given.tags[rows], batch.take(rows)))]

        async with self._building:  # one at a time, and only for a client that reads
            if self.connection.stalled:
                await self.connection.writable()
            if self.connection.hung_up.done():
                return None
            if len(given.tags) > _MANY_TAGS:
                await stand_in_line()
            batch = read_tags(self._hub, self._identity(), given.tags)
            if is_small(batch):
                return list(_entries(given.tags, batch))
            return PackedArray(len(batch), await build_in_turns(self.connection.share, batch, packed))

    async def _subscribe(self, given: Tags, _: Origin) -> object:
        identity, table = self._identity(), self._hub.table
        globs = [name for name in given.tags if name not in table.slot_of and is_wild(name)]
        if len(self.subscriptions) >= MAX_SUBSCRIPTIONS or len(globs) > MAX_PATTERNS:
            raise Refusal("too_many", f"at most {MAX_SUBSCRIPTIONS} subscriptions of {MAX_PATTERNS} patterns each")
        names = [name for name in given.tags if name not in globs]
        slots = visible_slots(self._hub, identity, "subscribe", names)
        if len(unknown := (slots < 0).nonzero()[0]):
            raise Refusal("unknown_tag", f"there is no tag {names[unknown[0]][:200]!r}")
        size = _SUBSCRIPTION_BYTES + 2 * len(table) + (8 * len(table) if globs else 200 * len(names))
        if not self.connection.share.take(size):
            raise Refusal("too_many", "this client has no memory left for one more subscription; end another")
        wanted = Wanted(table, identity, globs, names, table.names[slots].tolist())
        changes = DirtyTagQueue(table, wanted.test)
        if globs:
            changes.try_aliases(self._hub.plan.aliases)
        else:
            changes.only(slots)
        number = next(self._numbers)
        self._hub.sinks.append(changes.notice)
        sender = self.connection.tasks.spawn(self._notify(number, changes, identity))
        self.subscriptions[number] = Subscription(changes, sender, size, wanted)
        return number

    async def _notify(self, number: int, changes: DirtyTagQueue, identity: Identity) -> None:
        with suppress(Refusal):
            while (batch := await changes.take()) and self._identity() == identity:
                if len(batch) > _MANY_TAGS:
                    await stand_in_line()
                turn = Turn()
                for rows in reply_pieces(batch, 4 * TURN_BYTES):
                    await turn.give_way()
                    await self.connection.writable()
                    part = batch.take(rows)
                    columns = changes.names(part.slots), native_values(part), part.status.tolist(), part.time.tolist()
                    message = notification("values", number, *columns)
                    del columns
                    self._server.counters["values"] += len(part)
                    await self.connection.send(message)
        self.end_subscription(number)

    async def _unsubscribe(self, given: _Unsubscribe, _: Origin) -> object:
        known = given.subscription in self.subscriptions
        if known:
            self.end_subscription(given.subscription)
        return known

    def end_subscriptions(self) -> None:
        for number in list(self.subscriptions):
            self.end_subscription(number)

    def end_subscription(self, number: int) -> None:
        changes, sender, size, _ = self.subscriptions.pop(number)
        self.connection.share.release(size)
        self._hub.sinks.remove(changes.notice)
        self._server.counters["coalesced"] += changes.coalesced
        self.connection.write(notification("ended", number), more=True)
        sender.cancel()
