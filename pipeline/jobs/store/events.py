"""The stream of job events: every change by every process, in the order in which Redis made them."""

import asyncio
import json
import logging
from bisect import bisect
from collections.abc import Awaitable, Callable
from itertools import accumulate

from pydantic_core import from_json

from pipeline.jobs.rules.job import JobEvent, Response
from pipeline.jobs.rules.orders import Parameter
from pipeline.jobs.rules.states import StoreDown
from pipeline.jobs.store.connection import RedisConnection, redis_errors
from pipeline.jobs.store.records import footprint_of_hash, parse_all, parse_job
from pipeline.runtime.tasks import Backoff
from pipeline.runtime.turns import map_in_turns

log = logging.getLogger(__name__)

_MAX_BATCH = 16 * 2**20  # bytes of parsed events; the rest are read again
_BLOCK_MS = 3000  # under the socket's timeout, so a server that has gone silent is noticed


class Events:
    def __init__(self, connection: RedisConnection) -> None:
        self._connection = connection
        self._keys = connection.keys

    async def last(self) -> tuple[str, int]:
        """The id and number of the newest event. Asks even during an outage, and so finds its end."""
        with redis_errors():
            newest = await self._connection.redis.xrevrange(self._keys.events, count=1)
        return (newest[0][0], int(newest[0][1]["number"])) if newest else ("0-0", 0)

    async def after(self, event_id: str) -> list[JobEvent]:
        """The next events. Waits a few seconds for one, and may return none."""
        with redis_errors():
            streams = await self._connection.redis.xread({self._keys.events: event_id}, count=50, block=_BLOCK_MS)
        entries = [(at, fields, footprint_of_hash(fields)) for _, some in streams or () for at, fields in some]
        sizes = [size for *_, size in entries]
        fitting = max(1, bisect(list(accumulate(sizes)), _MAX_BATCH))
        return await parse_all(_event, entries[:fitting], max(sizes[:fitting], default=0))

    async def cursor(self, consumer: str) -> tuple[str, int]:
        """The id and number of the last event that a consumer acknowledged. A new one begins at the present."""
        newest = json.dumps(await self.last())
        key = self._keys.cursor(consumer)
        async with self._connection.use() as redis:
            _, text = await redis.pipeline().set(key, newest, nx=True).get(key).execute()
        event_id, number = json.loads(text)
        return event_id, number

    async def acknowledge(self, consumer: str, event: JobEvent) -> None:
        async with self._connection.use() as redis:
            await redis.set(self._keys.cursor(consumer), json.dumps([event.id, event.number]))


class Follower:
    """Hands each event to the listeners of this process, and knows whether Redis is up."""

    def __init__(self, connection: RedisConnection) -> None:
        self.on_event: list[Callable[[JobEvent], None]] = []
        self.on_connect: list[Callable[[], Awaitable[None]]] = []
        self.on_unsure: list[Callable[[], None]] = []  # Redis went or came, or events were missed
        self.connected = asyncio.Event()
        self._connection = connection
        self._events = Events(connection)
        self._position: tuple[str, int] | None = None
        self._for_changes = False

    async def run(self, for_changes: bool = False) -> None:
        """With `for_changes`, a server that answers reads but takes no change counts as down."""
        self._for_changes = for_changes
        backoff = Backoff(0.05, 0.5)
        while True:
            try:
                await self._connect()
                backoff.reset()
                while True:
                    await self._read()
                    if for_changes and self._connection.check_is_due:
                        await self._connection.check()
            except StoreDown as error:
                self._lose(error)
                await asyncio.sleep(backoff.next())

    async def _connect(self) -> None:
        newest = await self._events.last()
        if self._for_changes:
            await self._connection.check()
        # A replica that took over may be behind what we have seen.
        if self._position is None or newest[1] <= self._position[1]:
            self._position = newest
        if self._connection.outage:
            log.info("the job store is available")
        self._connection.outage = None
        for prepare in self.on_connect:
            await prepare()
        self.connected.set()
        self._doubt()

    async def _read(self) -> None:
        assert self._position
        await map_in_turns(self._hand_out, await self._events.after(self._position[0]))

    def _hand_out(self, event: JobEvent) -> None:
        assert self._position
        missed = event.number != self._position[1] + 1
        self._position = event.id, event.number
        if missed:
            self._doubt()
        for listener in list(self.on_event):
            try:
                listener(event)
            except Exception:
                log.exception("a job event could not be handled")

    def _lose(self, error: StoreDown) -> None:
        # Our own server is started beside us, so it is no news that it is not there at first.
        if self.connected.is_set() or (self._connection.external and not self._connection.outage):
            log.warning("%s", error)
        self._connection.outage = error.cause
        if self.connected.is_set():
            self.connected.clear()
            self._doubt()

    def _doubt(self) -> None:
        for listener in self.on_unsure:
            listener()


def _event(entry: tuple[str, dict[str, str], int]) -> JobEvent:
    event_id, fields, size = entry
    prior, new = parse_job(fields["prior"]), parse_job(fields["job"])
    job = new or prior
    assert job
    values = sorted(map(Parameter.model_validate, from_json(fields["values"])), key=lambda item: item.id)
    response = Response(job, {item.id: item for item in values})
    time_ns = int(fields.get("time") or int(event_id.partition("-")[0]) * 10**6)
    by = fields["user"], fields["via"]
    return JobEvent(event_id, int(fields["number"]), fields["cause"], prior, response, new is None, *by, time_ns, size)
