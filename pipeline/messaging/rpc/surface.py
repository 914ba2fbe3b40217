"""MessagePack-RPC as a part of the publisher: it listens, and decides who has a place."""

import asyncio
import ssl
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from pipeline.commands.base import find_jobs
from pipeline.commands.refusal import Refusal
from pipeline.messaging.rpc.client import Client, Shared
from pipeline.messaging.rpc.connection import Connection
from pipeline.messaging.rpc.framing import Call
from pipeline.messaging.rpc.wanted import moved_aliases
from pipeline.model.errors import UserError
from pipeline.mqtt.tls import tls_context
from pipeline.publisher.deadline import Origin
from pipeline.publisher.hub import ReloadDiff, Surface
from pipeline.runtime.tasks import Tasks

LOGIN_WITHIN = 30.0  # seconds for which a connection with no rights may be silent
GIVES_WAY_AFTER = 10.0  # seconds of silence, for one that has used its rights
_FINISH_WITHIN = 7.0  # seconds of the publisher's 28, which MQTT and jobs share
_HANDSHAKE_WITHIN = 10.0


class Rpc(Surface):
    async def prepare(self) -> None:
        self._shared = Shared(self.hub)
        self._clients: dict[Client, None] = {}
        self._tasks = Tasks()
        self._stopping: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        if jobs := find_jobs(self.hub):
            from pipeline.jobs.api import Handler
            from pipeline.messaging.waiting import Waiting

            self._shared.waiting = Waiting(0)
            jobs.handlers["rpc.event"] = Handler(self._shared.waiting.wait, repeatable=True)

    async def start(self) -> None:
        settings = self._shared.settings
        host, port, files = settings.host, settings.port, (settings.cert_file, settings.key_file)
        tls = tls_context(ssl.Purpose.CLIENT_AUTH, "rpc", *files) if files[0] else None
        try:
            self._listener = await asyncio.get_running_loop().create_server(
                lambda: Connection(self.hub, self._shared.settings.max_size, self._admit),
                host,
                port,
                ssl=tls,
                ssl_handshake_timeout=_HANDSHAKE_WITHIN if tls else None,
            )
        except OSError as error:
            raise UserError(f"rpc: cannot listen on {host}:{port}: {error.strerror}") from None

    def reload(self, diff: ReloadDiff) -> None:
        if not (subscribers := [client for client in self._clients if client.subscriptions]):
            return
        moved = moved_aliases(diff.previous.aliases, diff.plan.aliases, self.hub.table)
        for client in subscribers:
            for number, (changes, _, _, wanted) in list(client.subscriptions.items()):
                if not changes.follow(diff.fresh) or wanted.is_misled_by(moved):
                    client.end_subscription(number)
                elif wanted.has_patterns:
                    changes.try_aliases(diff.plan.aliases)

    async def stop(self) -> None:
        self._listener.close()
        self._stopping.set_result(None)
        await self._tasks.finish(_FINISH_WITHIN + 2)

    def state(self) -> dict[str, Any]:
        settings, clients, counters = self._shared.settings, [], Counter(self._shared.counters)
        for client in self._clients:
            queues, connection = [each.changes for each in client.subscriptions.values()], client.connection
            counters["coalesced"] += sum(changes.coalesced for changes in queues)
            row = {"address": connection.address, "user": client.login and client.login.name}
            waiting = {"subscriptions": len(queues), "queued": sum(changes.waiting for changes in queues)}
            clients.append(row | {"calls": len(connection.calls)} | waiting)
        return {"rpc": {"address": f"{settings.host}:{settings.port}", **counters, "clients": clients}}

    def _admit(self, connection: Connection) -> Callable[[Call, Origin], Awaitable[None]] | None:
        if self._stopping.done() or not self._make_room():
            connection.end(Refusal("too_many", "the gateway takes no more connections; see rpc.max_connections"))
            return None
        client = Client(self._shared, connection)
        self._clients[client] = None
        self._tasks.spawn(self._see_out(client))
        return client.answer

    def _make_room(self) -> bool:
        """Parked sockets keep nobody out: the longest silent gives way, and first those that never used a right."""
        present = [client for client in self._clients if not client.connection.hung_up.done()]
        if len(present) < self._shared.settings.max_connections:
            return True
        long_ago = time.monotonic() - GIVES_WAY_AFTER
        spare = [each for each in present if not each.proven or (each.idle and each.connection.heard < long_ago)]
        if spare:
            quietest = min(spare, key=lambda client: (client.proven, client.connection.heard))
            quietest.connection.end(Refusal("too_many", "this connection was silent, and another needed its place"))
        return bool(spare)

    async def _see_out(self, client: Client) -> None:
        connection = client.connection
        try:
            while not (connection.hung_up.done() or self._stopping.done()):
                silence = time.monotonic() - connection.heard
                if silence >= LOGIN_WITHIN and not client.has_rights and not connection.calls:
                    connection.end(Refusal("denied", f"there was no login, and no call for {LOGIN_WITHIN:.0f} s"))
                patience = None if client.proven else LOGIN_WITHIN - silence % LOGIN_WITHIN
                ends = connection.hung_up, self._stopping
                await asyncio.wait(ends, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
            client.end_subscriptions()
            await connection.finish(_FINISH_WITHIN)
            client.end_subscriptions()
            await connection.close()
        finally:
            self._shared.counters["refused"] += connection.refusals
            del self._clients[client]
