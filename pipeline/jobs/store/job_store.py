"""Jobs in Redis.

- A job, its indexes and its event change in one script, and only if the job is as the caller last read it.
- The reads of one turn of the event loop share a round trip. Its commits share another, and one sync of the disk.
- An active job has one owner. Each claim raises the job's fencing token, and a write under an older one is refused.
- Every method raises StoreDown if Redis does not answer.
"""

import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Literal, NamedTuple, TypeVar

from pydantic_core import to_json

from pipeline.config.recipe import Recipe
from pipeline.config.sections.jobs import JobsSettings
from pipeline.jobs.rules.job import Job, Response
from pipeline.jobs.rules.progress import Progress
from pipeline.jobs.rules.query import Query
from pipeline.jobs.rules.states import State, TooMuch
from pipeline.jobs.store import scripts
from pipeline.jobs.store.age import SharedAgeClock
from pipeline.jobs.store.batching import Batcher
from pipeline.jobs.store.connection import RedisConnection
from pipeline.jobs.store.outage import Outage, OwnerHeartbeat, boot_id, outage_by_server, outage_on_this_box, uptime
from pipeline.jobs.store.records import (
    Listed,
    footprint_of_hash,
    parse_all,
    parse_job,
    parse_listed,
    parse_response,
    record_of,
)

R = TypeVar("R")
Outcome = Literal["done", "stale", "fenced", "full"]
_Entry = tuple[str, str, int]  # of an index: key, member and score
_PAGE = 50  # jobs in one reply, so that reading it holds the event loop only briefly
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


class JobCommit(NamedTuple):
    cause: str
    old: Job | None
    new: Job | None
    fields: Mapping[str, str] = {}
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
        self._commit, self._claim, self._save, self._feed, self._read, self._page = (
            connection.redis.register_script(text)
            for text in (scripts.COMMIT, scripts.CLAIM, scripts.SAVE, scripts.FEED, scripts.READ, scripts.PAGE)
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

        same_order = old and new and old.order is new.order and old.stored_at == new.stored_at
        entries = self._entries_by_state if same_order else self._entries
        before, after = entries(old, age), entries(new, age)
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
        return _Plan(keys, to_json(steps), record_of(new) if new else "")

    async def _commit_all(self, plans: list[_Plan]) -> list[Outcome]:
        keys = [self.keys.events, self.keys.event_count, self.keys.event_sizes, self.keys.event_bytes]
        keys.append(self.keys.receipts)
        arguments: list[object] = [*self._limits, time.time_ns()]
        for plan in plans:
            keys += plan.keys
            arguments += plan.steps, plan.record
        outcomes: list[Outcome] = await self.connection.change(self._commit, keys, arguments)
        return outcomes

    def _entries(self, job: Job | None, age: int) -> set[_Entry]:
        """The job's places in the indexes."""
        if job is None:
            return set()
        indexes = [self.keys.with_work_master(master.id) for master in job.order.work_master]
        indexes += [self.keys.with_parameter(item.id, item.text) for item in job.order.parameters]
        stored = _microseconds(job.stored_at)
        return self._entries_by_state(job, age) | {(key, job.id, stored) for key in indexes}

    def _entries_by_state(self, job: Job | None, age: int) -> set[_Entry]:
        if job is None:
            return set()
        keys, job_id, state, station, stored = self.keys, job.id, job.state, job.station, _microseconds(job.stored_at)
        since = _microseconds(job.ended_at) if job.ended_at else stored
        entries = {(keys.in_state(state, None), job_id, since), (keys.in_state(state, station), job_id, since)}
        if not state.finished:
            entries.add((keys.unfinished(station), job_id, stored))
        if job.active:
            entries |= {(keys.active(station), job_id, stored), (keys.active(_ANY_STATION), job_id, stored)}
        elif job.ended_at:
            entries.add((keys.finished, job_id, age))
        if state is State.AllowedToStart:  # equal scores sort as text: by priority, then by age
            entries.add((keys.queue(station), f"{32767 - (job.order.priority or 0):05}{stored:017}{job_id}", 0))
        return entries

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
        return await self._records(job_ids, parse_response, most)

    async def listed(self, job_ids: list[str], most: float = math.inf) -> list[Listed]:
        return await self._records(job_ids, parse_listed, most)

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
        return await self._records(job_ids, lambda fields: Job.model_validate_json(fields["job"]), most, ["job"])

    async def _records(
        self, job_ids: list[str], parse: Callable[[dict[str, str]], R], most: float, only: Sequence[str] = ()
    ) -> list[R]:
        """From each job's hash, or `only` one field of it. Jobs that are gone are left out."""
        records, largest = [], 0
        for start in range(0, len(job_ids), _PAGE):
            page = await self._hashes(list(map(self.keys.job, job_ids[start : start + _PAGE])), only)
            sizes = list(map(footprint_of_hash, page))
            if (most := most - sum(sizes)) < 0:
                raise TooMuch
            records += page
            largest = max([largest, *sizes])
        return await parse_all(parse, records, largest)

    async def _hashes(self, keys: list[str], only: Sequence[str]) -> list[dict[str, str]]:
        async with self.connection.use() as redis:
            if len(keys) == 1 and not only:  # the script takes longer
                return [fields] if (fields := await redis.hgetall(keys[0])) else []
            return [dict(zip(each[::2], each[1::2], strict=True)) for each in await self._page(keys, only)]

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


def _microseconds(moment: datetime) -> int:
    return round(moment.timestamp() * 1e6)
