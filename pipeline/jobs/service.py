"""The one way to jobs for every surface and command: rights, the state machine, and the audit log.

A call that returns is durable, except that a job's owner takes Pause, Stop and Abort while Redis is down.
One that raises JobError changed nothing, unless the error is StoreDown.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

from pipeline.auth.audit import audit
from pipeline.config.recipe import Recipe
from pipeline.config.sections.gateway import GatewaySettings
from pipeline.config.sections.jobs import StationSettings
from pipeline.jobs.binding import bind_parameters, recipe_for
from pipeline.jobs.rules.job import Job, Response, new_rev, now
from pipeline.jobs.rules.orders import Order, storable
from pipeline.jobs.rules.query import Query
from pipeline.jobs.rules.rights import beyond, may_use
from pipeline.jobs.rules.states import JobError, Method, Refusal, State, StoreDown, state_after, unknown_job
from pipeline.jobs.store.command_ledger import CommandLedger
from pipeline.jobs.store.connection import RedisConnection
from pipeline.jobs.store.events import Events, Follower
from pipeline.jobs.store.job_store import JobCommit, JobStore, Receipt
from pipeline.jobs.store.live import Listener, LiveQueries, LiveQuery
from pipeline.jobs.store.recipe_store import RecipeClash, RecipeStore
from pipeline.jobs.store.records import Listed
from pipeline.model.access import Identity, Role
from pipeline.runtime.tracing import span

L = TypeVar("L", Response, Listed)

COMMAND_LINE = "cli"  # the `via` of `ringway jobs`
MAX_LISTED = 64 * 2**20  # bytes of memory for one list of jobs, except on the command line

_LISTS_AT_ONCE = 2
_SETTLE_WAIT = 5.0  # seconds that Clear waits for a job's safe writes
_SETS_GOING = (Method.Store, Method.StoreAndStart, Method.Update, Method.Start, Method.Resume)
_REASONS = {Method.Pause: "paused", Method.Stop: "stopped", Method.Abort: "aborted"}


class JobOwner(Protocol):
    """What this process knows of a job that it runs."""

    job: Job
    recipe: Recipe | None

    @property
    def halts_offline(self) -> bool: ...

    def change_offline(self, cause: str, job: Job, by: tuple[str, str]) -> None: ...


class JobService:
    def __init__(self, settings: GatewaySettings, own_name: Callable[[str], str] = str) -> None:
        """`own_name` turns an alias into its tag's full name."""
        assert settings.jobs
        self.settings = settings.jobs
        self.own_name = own_name
        self.connection = RedisConnection(settings)
        self.store = JobStore(self.connection, settings.jobs)
        self.commands = CommandLedger(self.connection, self.store.receipt_bytes)
        self.recipe_store = RecipeStore(self.connection, settings.name)
        self.events = Events(self.connection)
        self.follower = Follower(self.connection)  # whoever needs live queries runs it
        self.owners: Mapping[str, JobOwner] = {}  # by job id
        self._lists = asyncio.Semaphore(_LISTS_AT_ONCE)
        self._live = LiveQueries()
        self._turns: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()
        self.follower.on_event.append(self._live.notice)
        self.follower.on_unsure.append(self._live.invalidate_all)

    async def close(self) -> None:
        await self._live.tasks.cancel()
        await self.connection.close()

    @asynccontextmanager
    async def in_order(self, caller: object, method: Method) -> AsyncIterator[None]:
        """For reading a call and making it, so that one connection's Start cannot overtake its Update."""
        async with self._turns.setdefault(caller, asyncio.Lock()):
            if method is not Method.Clear:
                yield
                return
        yield  # Clear may wait for a machine, and an Abort must not wait behind it

    async def call(
        self,
        identity: Identity,
        method: Method,
        subject: Order | str,
        station: str | None = None,
        *,
        comment: str = "",
        resend: bool = False,
        once: Receipt | None = None,
    ) -> Job:
        """Returns the job as it is now, or as it last was.

        `subject` is an order for Store, StoreAndStart and Update, and otherwise a job's id. With `station`, jobs of
        other stations are unknown. A second call with the same `once`, while that lasts, gets the first's result.
        """
        job_id, comment = subject if isinstance(subject, str) else subject.id, storable(comment[:500])
        details: dict[str, Any] = {"job": storable(job_id[:200]), "comment": comment}
        outcome = "Unknown"
        try:
            with span("job call", method=method.value):
                try:
                    job = await self._call(identity, method, subject, station, comment, resend, once)
                except StoreDown:
                    owner = self.owners.get(job_id)
                    if not (method.halts and owner and owner.halts_offline):
                        raise
                    job = self._halt_offline(identity, method, owner, station, comment)
            outcome, details["station"] = "Good", job.station
        except JobError as error:
            outcome, details["why"] = error.refusal.value, str(error)
            raise
        finally:
            audit(f"job {method}", identity.name, identity.via, outcome, **details)
        return job

    async def _call(
        self,
        identity: Identity,
        method: Method,
        subject: Order | str,
        station: str | None,
        comment: str,
        resend: bool,
        once: Receipt | None,
    ) -> Job:
        _need(identity, Role.WRITE)
        if method.takes_order != isinstance(subject, Order):
            raise JobError(Refusal.NOT_ACCEPTED, f"{method} takes {'an order' if method.takes_order else 'an id'}")
        job_id = subject if isinstance(subject, str) else subject.id
        storing = method in (Method.Store, Method.StoreAndStart)
        receipt = once and once._replace(name=f"{identity.name!r}:{once.name}")
        while True:
            old, first, has_recipes = await self.store.read(job_id, receipt)
            if first:
                await self.connection.await_replica()
                return first
            if old and not storing and not _sees(identity, old, station):
                old = None
            if old and storing:
                await self.connection.await_replica()  # the caller may take this refusal to mean that it is stored
            state = state_after(old.state if old else None, method, job_id)
            room = None
            if old is None:
                assert isinstance(subject, Order) and state
                name, limits = self._station(identity, station)
                job = Job(order=subject, station=name, state=state, rev=new_rev(), stored_at=now())
                room = self.store.keys.unfinished(name), limits.max_orders
            elif state is None and old.active:
                await self._settled(job_id)
                continue
            elif state is None:
                job = old
            elif isinstance(subject, Order):
                job = old.changed(order=subject, needs_recipe=False)
            else:
                job = old.moved(state, _reason(identity, method, comment), resend=resend)
            job = await self._vetted(identity, method, job, has_recipes)
            commit = JobCommit(
                method, old, job if state else None, room=room, receipt=receipt, by=(identity.name, identity.via)
            )
            outcome = await self.store.commit(commit)
            if outcome == "done":
                return job
            if outcome == "full":
                raise JobError(
                    Refusal.NOT_ACCEPTED, f"{job.station} holds as many unfinished jobs as max_orders allows"
                )

    def _halt_offline(
        self, identity: Identity, method: Method, owner: JobOwner, station: str | None, comment: str
    ) -> Job:
        """A machine can be made safe without Redis."""
        if not _sees(identity, owner.job, station):
            raise unknown_job(owner.job.id)
        self._check_reach(identity, owner.recipe)
        state = state_after(owner.job.state, method, owner.job.id)
        assert state
        job = owner.job.moved(state, _reason(identity, method, comment), resend=False)
        owner.change_offline(method, job, (identity.name, identity.via))
        return job

    def _check_reach(self, identity: Identity, recipe: Recipe | None) -> None:
        if recipe and beyond([identity.patterns], [identity.write_patterns], recipe, self.own_name):
            raise JobError(Refusal.DENIED, f"the recipe {recipe.id} uses tags that {identity.name} has no rights to")

    def _station(self, identity: Identity, name: str | None) -> tuple[str, StationSettings]:
        stations = self.settings.stations
        if name is None and len(stations) == 1:
            [name] = stations
        if name is not None and not may_use(identity, Role.WRITE, name):
            raise JobError(Refusal.DENIED, f"{identity.name} has no rights to {name[:64]}.jobs")
        if name is None or name not in stations:
            known = ", ".join(known for known in stations if may_use(identity, Role.READ, known)) or "none"
            problem = "the order needs a station" if name is None else f"there is no station {name[:64]!r}"
            raise JobError(Refusal.NOT_ACCEPTED, f"{problem}; the stations are: {known}")
        return name, stations[name]

    async def _vetted(self, identity: Identity, method: Method, job: Job, store_has_recipes: bool) -> Job:
        """Checks the order against its recipe, and the recipe against the caller's rights."""
        recipe = None
        if job.started_at is None and method in _SETS_GOING:
            only_labels = not (store_has_recipes or self.recipe_store.own or job.needs_recipe)
            if not only_labels and (recipe := await recipe_for(self.recipe_store, job)):
                bind_parameters(recipe, job.order)
        elif identity.write_limits and job.active and (execution := await self.store.execution(job.id)):
            recipe = execution[0]
        self._check_reach(identity, recipe)
        if method not in _SETS_GOING:
            return job
        rights = {
            "limits": _with(job.limits, identity.patterns),
            "write_limits": _with(job.write_limits, identity.write_patterns),
        }
        needs_recipe = job.needs_recipe or recipe is not None
        return job.model_copy(update={"user": identity.name, "needs_recipe": needs_recipe, **rights})

    async def _settled(self, job_id: str) -> None:
        position, _ = await self.events.last()
        with suppress(TimeoutError):
            async with asyncio.timeout(_SETTLE_WAIT):
                while (job := await self.store.get(job_id)) and job.active:
                    for event in await self.events.after(position):
                        position = event.id
                return
        raise JobError(Refusal.NOT_ACCEPTED, f"job {job_id!r} has not yet made its machine safe")

    async def response(self, identity: Identity, job_id: str, station: str | None = None) -> Response:
        _need(identity, Role.READ)
        for response in await self.store.responses([job_id]):
            if _sees(identity, response.job, station):
                return response
        raise unknown_job(job_id)

    async def find(self, identity: Identity, query: Query) -> list[Job]:
        _need(identity, Role.READ)
        async with self._lists:
            return [job for job in await self.store.find(query, _most_listed(identity)) if _sees(identity, job, None)]

    async def responses(self, identity: Identity, query: Query) -> list[Response]:
        return await self._list(identity, query, self.store.responses)

    async def responses_as_json(
        self, identity: Identity, station: str | None, states: frozenset[State], latest: int
    ) -> list[dict[str, Any]]:
        listed = await self._list(identity, Query(station, states, latest=latest), self.store.listed)
        return [each.json for each in listed]

    async def _list(
        self, identity: Identity, query: Query, read: Callable[[list[str], float], Awaitable[list[L]]]
    ) -> list[L]:
        _need(identity, Role.READ)
        async with self._lists:
            entries = await read(await self.store.candidates(query), _most_listed(identity))
        found = {each.job.id: each for each in entries}
        jobs = query.select(each.job for each in found.values())
        return [found[job.id] for job in jobs if _sees(identity, job, None)]

    def watch(self, identity: Identity, query: Query, listener: Listener) -> LiveQuery:
        """Tell the listener the result now and whenever it differs, until `close()`."""
        _need(identity, Role.READ)
        return self._live.add(query, partial(self.find, identity, query), listener, filtered=bool(identity.patterns))

    async def recipes(self, identity: Identity) -> list[Recipe]:
        _need(identity, Role.READ)
        recipes = []
        for recipe_id in await self.recipe_store.ids():
            with suppress(RecipeClash):  # no order can name it here
                recipes.append(await self.recipe_store.get(recipe_id))
        return [recipe for recipe in recipes if recipe and not beyond([identity.patterns], [], recipe, self.own_name)]

    async def put_recipe(self, identity: Identity, recipe: Recipe) -> None:
        self._may_change_recipe(identity, recipe.id)
        await self.recipe_store.put(recipe)
        audit("recipe put", identity.name, identity.via, "Good", recipe=recipe.id, version=recipe.version)

    async def delete_recipe(self, identity: Identity, recipe_id: str) -> None:
        self._may_change_recipe(identity, recipe_id)
        if not await self.recipe_store.delete(recipe_id):
            raise JobError(Refusal.NOT_ACCEPTED, f"there is no recipe {recipe_id!r}")
        audit("recipe delete", identity.name, identity.via, "Good", recipe=recipe_id)

    def _may_change_recipe(self, identity: Identity, recipe_id: str) -> None:
        _need(identity, Role.ADMIN)
        if identity.write_limits:
            raise JobError(Refusal.DENIED, f"{identity.name} is narrowed to some tags, and may not change recipes")
        for file in self.settings.recipe_files:
            if file.recipe and file.recipe.id == recipe_id:
                raise JobError(Refusal.NOT_ACCEPTED, f"{recipe_id} comes from {file.path}: edit that file and reload")


def _with(limits: tuple[tuple[str, ...], ...], patterns: tuple[str, ...]) -> tuple[tuple[str, ...], ...]:
    return (*limits, patterns) if patterns and patterns not in limits else limits


def _most_listed(identity: Identity) -> float:
    return math.inf if identity.via == COMMAND_LINE else MAX_LISTED


def _reason(identity: Identity, method: Method, comment: str) -> str:
    reason = f"{_REASONS[method]} by {identity.name}" if method.halts else ""
    return f"{reason}: {comment}" if reason and comment else reason


def _need(identity: Identity, role: Role) -> None:
    if identity.role < role:
        raise JobError(Refusal.DENIED, f"{identity.name} needs {role.name.lower()} rights")


def _sees(identity: Identity, job: Job, station: str | None) -> bool:
    return station in (None, job.station) and may_use(identity, Role.READ, job.station)
