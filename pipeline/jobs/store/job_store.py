"""Jobs in Redis.

- A job, its indexes and its event change in one script, and only if the job is as the caller last read it.
- The reads of one turn of the event loop share a round trip. Its commits share another, and one sync of the disk.
- An active job has one owner. Each claim raises the job's fencing token, and a write under an older one is refused.
- Every method raises StoreDown if Redis does not answer.
"""

import asyncio
import json
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic_core import from_json, to_json

from pipeline.config.recipe import Recipe
from pipeline.config.sections.jobs import JobsSettings
from pipeline.jobs.rules.job import Job, Response
from pipeline.jobs.rules.orders import Order, Parameter
from pipeline.jobs.rules.progress import Progress
from pipeline.jobs.rules.query import Query
from pipeline.jobs.rules.states import State, TooMuch
from pipeline.jobs.store import scripts
from pipeline.jobs.store.age import SharedAgeClock
from pipeline.jobs.store.batching import MOST, Batcher
from pipeline.jobs.store.connection import RedisConnection
from pipeline.jobs.store.outage import Outage, OwnerHeartbeat, boot_id, outage_by_server, outage_on_this_box, uptime
from pipeline.runtime.turns import map_in_turns

T = TypeVar("T")
R = TypeVar("R")
Outcome = Literal["done", "stale", "fenced", "full"]
_PAGE = 50  # jobs in one reply, so that reading it holds the event loop only briefly
_LARGE = 2**16  # the footprint of a record
_REMEMBERED = 2**14  # the footprint of the largest record that is kept parsed
_OBJECT = 600  # bytes that a parsed JSON object takes, beside its text
_RECEIPTS_PART = 4  # receipts get a quarter of `keep_bytes`, and events the rest
_RANK_WIDTH = 22
_ANY_STATION = ""  # no station has this name


class Claim(NamedTuple):
    job_id: str
    fence: str
    owner: str
    seconds: float


class Receipt(NamedTuple):
    """Remembered with a change, so that it is made only once."""

    name: str
    seconds: int  # must cover every repeat that can still come


@dataclass(frozen=True)
class JobCommit:
    cause: str
    old: Job | None
    new: Job | None
    fields: Mapping[str, str] = field(default_factory=dict)
    claim: Claim | None = None
    room: tuple[str, int] | None = None  # an index that must hold fewer than this many
    receipt: Receipt | None = None
    by: tuple[str, str] = ("", "")  # the user and the surface; empty for the gateway itself
    reserve: tuple[str, float] | None = None  # the only owner who may claim the job, and for how many seconds


class Found(NamedTuple):
    """What a call needs to know of the store, as of one moment."""

    job: Job | None
    first: Job | None  # what the change that left the call's receipt made of the job
    has_recipes: bool


class Listed(NamedTuple):
    job: Job  # its order has only its id
    json: dict[str, Any]  # of the whole response


class _Plan(NamedTuple):
    """A commit as its script takes it."""

    keys: list[str]
    steps: bytes
    record: str


class JobStore:
    def __init__(self, connection: RedisConnection, settings: JobsSettings) -> None:
        self.connection = connection
        self.keys = connection.keys
        self.age = SharedAgeClock(connection, settings.keep_for)
        self.receipt_bytes = settings.keep_bytes // _RECEIPTS_PART
        self._limits = settings.keep_events, settings.keep_bytes - self.receipt_bytes, self.receipt_bytes
        self._commit, self._claim, self._save, self._feed, self._read = (
            connection.redis.register_script(text)
            for text in (scripts.COMMIT, scripts.CLAIM, scripts.SAVE, scripts.FEED, scripts.READ)
        )
        self._commits, self._reads = Batcher(self._commit_all), Batcher(self._read_all)

    async def commit(self, commit: JobCommit) -> Outcome:
        job = commit.new or commit.old
        assert job
        plan = self._plan(commit, job.id, await self.age.now() if job.state.finished else 0)
        if commit.claim:  # alone, so that it is never sent after its owner has given up and gone on without Redis
            return (await self._commit_all([plan]))[0]
        return await self._commits.ask(plan)

    def _plan(self, commit: JobCommit, job_id: str, age: int) -> _Plan:
        old, new = commit.old, commit.new
        keys = [self.keys.job(job_id), self.keys.lease(job_id)]

        def number(key: str) -> int:
            keys.append(key)
            return len(keys)

        by_order = not (old and new and old.order is new.order and old.stored_at == new.stored_at)
        before, after = self._entries(old, age, by_order), self._entries(new, age, by_order)
        steps: dict[str, object] = {
            "cause": commit.cause,
            "by": commit.by,
            "old_rev": old.rev if old else False,
            "remove": [(number(key), member) for key, member, _ in before - after],
            "add": [(number(key), member, str(score)) for key, member, score in after - before],
        }
        if new:
            steps["new_rev"] = new.rev
            if not new.active and (commit.fields or (old and old.active)):
                steps["released"] = True
        if commit.fields:
            steps["fields"] = commit.fields
        if commit.claim:
            steps["fence"] = commit.claim.fence
        if commit.room:
            steps["room"] = number(commit.room[0]), commit.room[1]
        if commit.receipt:
            steps["receipt"] = number(self.keys.receipt(commit.receipt.name)), str(commit.receipt.seconds)
        if commit.reserve:
            steps["reserve"] = commit.reserve[0], str(int(commit.reserve[1] * 1000))
        steps["keys"] = len(keys)
        return _Plan(keys, to_json(steps), new.model_dump_json(exclude_defaults=True) if new else "")

    async def _commit_all(self, plans: list[_Plan]) -> list[Outcome]:
        keys = [self.keys.events, self.keys.event_count, self.keys.event_sizes, self.keys.event_bytes]
        keys.append(self.keys.receipts)
        arguments: list[object] = [*self._limits, time.time_ns()]
        for plan in plans:
            keys += plan.keys
            arguments += plan.steps, plan.record
        outcomes: list[Outcome] = await self.connection.change(self._commit, keys, arguments)
        return outcomes

    def _entries(self, job: Job | None, age: int, by_order: bool = True) -> set[tuple[str, str, int]]:
        """The job's places in the indexes, as key, member and score. Only `by_order`, those that its order gives it."""
        if job is None:
            return set()
        keys, job_id, stored = self.keys, job.id, _microseconds(job.stored_at)
        since = _microseconds(job.ended_at) if job.ended_at else stored
        entries = {(keys.in_state(job.state, station), job_id, since) for station in (None, job.station)}
        if by_order:
            entries.update((key, job_id, stored) for key in self._indexes_of(job.order))
        if not job.state.finished:
            entries.add((keys.unfinished(job.station), job_id, stored))
        if job.active:
            entries.update((keys.active(station), job_id, stored) for station in (job.station, _ANY_STATION))
        elif job.ended_at:
            entries.add((keys.finished, job_id, age))
        if job.state is State.AllowedToStart:  # equal scores sort as text: by priority, then by age
            entries.add((keys.queue(job.station), f"{32767 - (job.order.priority or 0):05}{stored:017}{job_id}", 0))
        return entries

    def _indexes_of(self, order: Order) -> list[str]:
        indexes = [self.keys.with_work_master(master.id) for master in order.work_master]
        return indexes + [self.keys.with_parameter(item.id, item.text) for item in order.parameters]

    async def get(self, job_id: str) -> Job | None:
        return (await self.read(job_id)).job

    async def read(self, job_id: str, receipt: Receipt | None = None) -> Found:
        receipt_key = self.keys.receipt(receipt.name) if receipt else ""
        job, first, has_recipes = await self._reads.ask((self.keys.job(job_id), receipt_key))
        return Found(parse_job(job), parse_job(first), has_recipes)

    async def _read_all(self, wanted: list[tuple[str, str]]) -> list[tuple[str | None, str | None, bool]]:
        jobs, receipts = zip(*wanted, strict=True)
        async with self.connection.use():
            has_recipes, *records = await self._read([self.keys.receipts, self.keys.recipes, *jobs], receipts)
        return [(job, first, bool(has_recipes)) for job, first in records]

    async def responses(self, job_ids: list[str], most: float = math.inf) -> list[Response]:
        """Raises TooMuch if they would take more than `most` bytes, as does `find`."""
        return await self._records(job_ids, ("HGETALL",), _response, footprint_of_hash, most)

    async def listed(self, job_ids: list[str], most: float = math.inf) -> list[Listed]:
        return await self._records(job_ids, ("HGETALL",), _listed, footprint_of_hash, most)

    async def find(self, query: Query, most: float = math.inf) -> list[Job]:
        return query.select(await self._jobs(await self.candidates(query), most))

    async def candidates(self, query: Query) -> list[str]:
        """The ids of all that match, and maybe of more."""
        keys = self.keys
        if query.parameter:
            ranges = [(keys.with_parameter(*query.parameter), 0)]
        elif query.work_master is not None:
            ranges = [(keys.with_work_master(query.work_master), 0)]
        else:
            newest = -(query.latest or 0)
            ranges = [(keys.in_state(state, query.station), newest if state.finished else 0) for state in query.states]
        async with self.connection.use() as redis:
            transaction = redis.pipeline()  # or a job that moves between two indexes could be missed in both
            for key, start in ranges:
                transaction.zrange(key, start, -1)
            return [job_id for members in await transaction.execute() for job_id in members]

    async def _jobs(self, job_ids: list[str], most: float = math.inf) -> list[Job]:
        return await self._records(job_ids, ("HGET", "job"), Job.model_validate_json, footprint, most)

    async def _records(
        self,
        job_ids: list[str],
        command: tuple[str, ...],
        parse: Callable[[T], R],
        size: Callable[[T], int],
        most: float,
    ) -> list[R]:
        """The replies to a command on each job's hash, without those of jobs that are gone."""
        records: list[T] = []
        for start in range(0, len(job_ids), _PAGE):
            async with self.connection.use() as redis:
                pipeline = redis.pipeline(transaction=False)
                for job_id in job_ids[start : start + _PAGE]:
                    pipeline.execute_command(command[0], self.keys.job(job_id), *command[1:])
                page = list(filter(None, await pipeline.execute()))
            if (most := most - sum(map(size, page))) < 0:
                raise TooMuch
            records += page
        return await parse_all(parse, records, size)

    async def busy_stations(self) -> set[str]:
        """Those with an active job, whether or not a config names them."""
        async with self.connection.use() as redis:
            job_ids = await redis.zrange(self.keys.active(_ANY_STATION), 0, -1)
        return {job.station for job in await self._jobs(job_ids)}

    async def station(self, station: str) -> tuple[list[str], str | None]:
        """The active jobs, and the one that is next to run."""
        async with self.connection.use() as redis:
            pipeline = redis.pipeline().zrange(self.keys.active(station), 0, -1).zrange(self.keys.queue(station), 0, 0)
            active, queued = await pipeline.execute()
        return active, queued[0][_RANK_WIDTH:] if queued else None

    async def oldest_finished(self) -> tuple[str, int, int] | None:
        """Its id, when it ended by the age clock, and how many jobs are finished."""
        async with self.connection.use() as redis:
            finished = self.keys.finished
            oldest, count = await redis.pipeline().zrange(finished, 0, 0, withscores=True).zcard(finished).execute()
        return (oldest[0][0], int(oldest[0][1]), count) if oldest else None

    async def claim(
        self, job_id: str, station: str, owner: str, seconds: float, only_again: bool = False
    ) -> Claim | float | None:
        """A lease; or the seconds that another owner has left; or None if the job is not active.

        With `only_again`, None also unless this owner was its last.
        """
        keys = [self.keys.job(job_id), self.keys.lease(job_id), self.keys.fence_count, self.keys.active(station)]
        answer = await self.connection.change(self._claim, keys, [job_id, owner, int(seconds * 1000), int(only_again)])
        if isinstance(answer, str):
            return Claim(job_id, answer, owner, seconds)
        return None if answer is None else float(answer) / 1000

    async def save(self, claim: Claim, fields: Mapping[str, str], rev: str = "") -> Outcome:
        """Renew the lease and set fields. With `rev`, only if the job has not changed."""
        keys = [self.keys.job(claim.job_id), self.keys.lease(claim.job_id)]
        arguments = [claim.fence, claim.owner, max(1, int(claim.seconds * 1000)), rev]
        arguments += [text for pair in fields.items() for text in pair]
        outcome: Outcome = await self.connection.change(self._save, keys, arguments)
        return outcome

    def heartbeat(self, token: str, clock: float) -> dict[str, str]:
        """As a field of a job's hash."""
        return {"heartbeat": json.dumps(OwnerHeartbeat(boot_id(), uptime(), self.connection.run_id, token, clock))}

    async def feed(self, updates: Mapping[Claim, Mapping[str, str]]) -> None:
        arguments = [text for claim, fields in updates.items() for text in (claim.fence, json.dumps(fields))]
        async with self.connection.use():
            await self._feed([self.keys.job(claim.job_id) for claim in updates], arguments)

    async def execution(self, job_id: str) -> tuple[Recipe, Progress, Outage] | None:
        """The recipe that an active job began with, how far it has come, and how long ago its owner was heard."""
        async with self.connection.use() as redis:
            fields = "recipe", "progress", "heartbeat", "heartbeat_at"
            recipe, progress, beat, then = await redis.hmget(self.keys.job(job_id), *fields)
            if not recipe:
                return None
            heartbeat = OwnerHeartbeat(*json.loads(beat)) if beat else None
            outage = outage_on_this_box(heartbeat)
            if heartbeat and outage.seconds is None:
                now, _ = await redis.time()
                outage = outage_by_server(heartbeat, await self.connection.ask_run_id(), now - int(then))
        return Recipe.from_json(recipe), Progress.model_validate_json(progress), outage


async def parse_all(parse: Callable[[T], R], records: list[T], size: Callable[[T], int]) -> list[R]:
    """One large order alone would hold the event loop for many turns."""
    if max(map(size, records), default=0) > _LARGE:
        return await asyncio.to_thread(lambda: list(map(parse, records)))
    return await map_in_turns(parse, records)


def footprint(record: str) -> int:
    """About the bytes that it takes once it is parsed."""
    return len(record) + _OBJECT * record.count("{")


def footprint_of_hash(fields: Mapping[str, str]) -> int:
    return footprint("".join(fields.values()))


def parse_job(text: str | None) -> Job | None:
    """A record comes three times in a row: in its event, when the next call reads it, and in that call's event."""
    if not text:
        return None
    return _remembered(text) if footprint(text) <= _REMEMBERED else Job.model_validate_json(text)


@lru_cache(2 * MOST)
def _remembered(text: str) -> Job:
    return Job.model_validate_json(text)


def value_fields(values: Mapping[str, Any]) -> dict[str, str]:
    """Recorded values as fields of the job's hash."""
    parameters = (Parameter.of(name, value) for name, value in values.items())
    return {f"value:{item.id}": item.model_dump_json(exclude_defaults=True) for item in parameters}


def _listed(fields: dict[str, str]) -> Listed:
    """An order is stored in its JSON form, so its thousands of parts need not become models on the way to a client."""
    record = from_json(fields["job"], cache_strings="keys")
    order = record["order"]
    job = Job.model_validate(record | {"order": {"id": order["id"]}})
    return Listed(job, _response(fields, job).as_json() | {"order": order})


def _response(fields: dict[str, str], job: Job | None = None) -> Response:
    values = [Parameter.model_validate_json(fields[name]) for name in sorted(fields) if name.startswith("value:")]
    steps = Progress.model_validate_json(fields["progress"]).steps if "progress" in fields else ()
    return Response(job or Job.model_validate_json(fields["job"]), {item.id: item for item in values}, tuple(steps))


def _microseconds(moment: datetime) -> int:
    return round(moment.timestamp() * 1e6)
