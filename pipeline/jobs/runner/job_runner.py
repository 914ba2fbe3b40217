"""Begins the jobs that stations have room for, takes over those that have no owner, and removes old ones."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from pipeline.config.recipe import Recipe
from pipeline.jobs.binding import bind_parameters, recipe_for
from pipeline.jobs.rules.job import Job, JobEvent
from pipeline.jobs.rules.progress import Progress, StepCursor
from pipeline.jobs.rules.rights import beyond
from pipeline.jobs.rules.states import JobError, Refusal, State, StoreDown
from pipeline.jobs.runner.actions import Scope
from pipeline.jobs.runner.execution import Execution
from pipeline.jobs.runner.handlers import Handler
from pipeline.jobs.runner.lease import Lease, LeaseLost, safe_writes_due
from pipeline.jobs.runner.notes import JobNote, JobNotes
from pipeline.jobs.runner.plant import PlantTags
from pipeline.jobs.runner.recorder import StationRecorder
from pipeline.jobs.service import JobService
from pipeline.jobs.store.job_store import Claim, JobCommit
from pipeline.jobs.store.outage import RELEASED, SyncToken, uptime
from pipeline.jobs.store.records import value_fields
from pipeline.jobs.store.retention import remove_old_jobs
from pipeline.runtime.tasks import Tasks

log = logging.getLogger(__name__)

_STOP_WITHIN = 10.0  # seconds for writes that have left to be answered
_RETENTION = ""  # no station has this name


class JobRunner:
    def __init__(
        self, service: JobService, plant: PlantTags, handlers: Mapping[str, Handler], owner: str, state_dir: Path
    ) -> None:
        self.owned: dict[str, Lease] = {}  # by job id
        self.recorder = StationRecorder(service, plant)
        self._service, self._store = service, service.store
        self._plant, self._handlers, self._owner = plant, handlers, owner
        self._token, self._notes = SyncToken(state_dir), JobNotes(state_dir)
        self._chores, self._executions = Tasks(), Tasks()
        self._running: dict[str, asyncio.Task[None]] = {}  # by job id
        self._due: dict[str, asyncio.Event] = {}  # by station
        self._closing = False

    def start(self) -> None:
        self._service.owners = self.owned
        self._service.follower.on_event.append(self._notice)
        self._service.follower.on_unsure.append(self._look_again)
        self._service.follower.on_connect.append(self._find_removed_stations)
        self._chores.spawn(self.recorder.run())
        for note in self._notes.read():
            if note.cause != "Settle" and not self._service.settings.redis:  # it knows more than the store does
                self._take_up(note)
            else:
                self._chores.spawn(self._halt_unless_redis_comes(note))
        self._chores.spawn(self._repeat(self._due.setdefault(_RETENTION, asyncio.Event()), self._expire))
        self.reload()

    def reload(self) -> None:
        self._attend(self._service.settings.stations)
        self._store.age.keep_for = self._service.settings.keep_for
        self.recorder.reload()
        self._look_again()

    async def stop(self) -> None:
        """Jobs stay as they are, for the next start or for another gateway."""
        self._closing = True
        for owned in self.owned.values():
            owned.closing = True
            owned.wake()
        await self._chores.cancel()
        offline = any(lease.offline for lease in self.owned.values())
        if self._running and (offline or self._service.follower.connected.is_set()):
            await asyncio.wait(self._running.values(), timeout=_STOP_WITHIN)
        await self._executions.cancel()

    def _attend(self, stations: Iterable[str]) -> None:
        for station in set(stations) - self._due.keys():
            self._due[station] = asyncio.Event()
            self._chores.spawn(self._repeat(self._due[station], partial(self._serve, station)))

    async def _find_removed_stations(self) -> None:
        """A job that has begun is seen through, or it could be neither made safe nor cleared."""
        stations = await self._store.busy_stations()
        if not self._closing:
            self._attend(stations)

    def _look_again(self) -> None:
        for due in self._due.values():
            due.set()
        for owned in self.owned.values():
            owned.mark_outdated()
            owned.wake()

    def _notice(self, event: JobEvent) -> None:
        job, prior = event.job, event.prior
        if (owned := self.owned.get(job.id)) and (event.removed or job.rev != owned.job.rev):
            owned.mark_outdated()
        if job.state is State.AllowedToStart or job.active != bool(prior and prior.active):
            self._make_due(job.station)
        if job.state.finished and not job.active and not event.removed:
            self._make_due(_RETENTION)

    def _make_due(self, name: str) -> None:
        if name in self._due:
            self._due[name].set()

    async def _repeat(self, due: asyncio.Event, chore: Callable[[], Awaitable[float]]) -> None:
        """A chore returns the seconds until it is due by itself."""
        while True:
            await self._service.follower.connected.wait()
            due.clear()
            try:
                seconds = await chore()
            except StoreDown:
                seconds = 0.5
            except Exception:
                log.exception("the job runner failed, and will try again")
                seconds = 5.0
            with suppress(TimeoutError):
                async with asyncio.timeout(None if seconds == math.inf else seconds):
                    await due.wait()

    async def _serve(self, station: str) -> float:
        while True:
            active, queued = await self._store.station(station)
            again = math.inf
            for job_id in active:
                if job_id not in self._running:
                    again = min(again, await self._claim(job_id, station))
            settings = self._service.settings.stations.get(station)
            if not settings or queued is None or len(active) >= settings.capacity:
                return again
            job = await self._store.get(queued)
            if job and job.state is State.AllowedToStart and job.station == station:
                await self._begin(job, settings.capacity)

    async def _begin(self, job: Job, capacity: int) -> None:
        fields = value_fields(self.recorder.values(job.station))
        running = job.moved(State.Running)
        try:
            if recipe := await recipe_for(self._service.recipe_store, job):
                bind_parameters(recipe, job.order)
                if name := beyond(job.limits, job.write_limits, recipe, self._plant.own_name):
                    raise JobError(Refusal.DENIED, f"the recipe uses {name}, which the job's user has no rights to")
                if missing := recipe.handlers - self._handlers.keys():
                    raise JobError(Refusal.NOT_ACCEPTED, f"this gateway has no handler {min(missing)}")
                if name := self._plant.missing(recipe.tags):
                    raise JobError(Refusal.NOT_ACCEPTED, f"this gateway has no tag {name}")
                running = running.changed(recipe=recipe.id, recipe_version=recipe.version)
                progress = Progress(steps={next(iter(recipe.steps)): StepCursor()})
                fields |= {"recipe": recipe.to_json(), "progress": progress.model_dump_json()}
                fields |= self._store.heartbeat(RELEASED, 0.0)
        except StoreDown:
            raise
        except JobError as error:
            if await self._store.commit(JobCommit("Fail", job, job.moved(State.Aborted, str(error)))) == "done":
                log.warning("job %s is aborted: %s", job.id, error)
            return
        room = self._store.keys.active(job.station), capacity
        # It is ours to run, since another gateway may mean something else by this recipe's id.
        reserve = self._owner, self._service.settings.lease
        await self._store.commit(JobCommit("Begin", job, running, fields, room=room, reserve=reserve))

    async def _claim(self, job_id: str, station: str) -> float:
        settings = self._service.settings
        foreign = settings.redis is not None and station not in settings.stations  # it may be another gateway's
        claim = await self._store.claim(job_id, station, self._owner, settings.lease, only_again=foreign)
        if isinstance(claim, Claim):
            self._running[job_id] = self._executions.spawn(self._own(claim, station))
        return claim + 0.01 if isinstance(claim, float) else math.inf

    async def _halt_unless_redis_comes(self, note: JobNote) -> None:
        """For a job that this gateway ran until it stopped or died."""
        job, settings = note.job, self._service.settings
        running = job.state is State.Running and note.progress.steps and Recipe.from_json(note.recipe).hook("on_pause")
        shared = settings.redis is not None
        # Our own server starts along with us, and may have a long log to read.
        due = safe_writes_due(note.renewed_at if shared else uptime(), note.claim.seconds, shared)
        if not (job.halting_duties or (running and uptime() - note.written_at <= settings.longest_silence)):
            due = None
        try:
            await asyncio.wait_for(self._service.follower.connected.wait(), due and due - uptime())
        except TimeoutError:
            self._take_up(note)
        else:
            if job.id not in self._running:
                self._notes.remove(job.id)

    def _take_up(self, note: JobNote) -> None:
        if note.job.id not in self._running:
            self._running[note.job.id] = self._executions.spawn(self._own(note.claim, note.job.station, note))

    async def _own(self, claim: Claim, station: str, note: JobNote | None = None) -> None:
        self.recorder.add(station, claim)
        try:
            try:
                await (self._execute_offline(note) if note else self._execute(claim))
            except* LeaseLost:
                self._notes.remove(claim.job_id)
            except* StoreDown:
                pass  # if the job is still active, the station claims it again
            except* Exception:
                log.exception("job %s failed in the gateway, and will be taken up again", claim.job_id)
                await asyncio.sleep(5)
        finally:
            self.owned.pop(claim.job_id, None)
            del self._running[claim.job_id]
            self.recorder.remove(station, claim)
            self._make_due(station)

    async def _execute(self, claim: Claim) -> None:
        responses = await self._store.responses([claim.job_id])
        stored = await self._store.execution(claim.job_id)
        if not responses or bool(stored) != bool(responses[0].job.recipe):
            raise LeaseLost
        job, settings = responses[0].job, self._service.settings
        lease = Lease(
            self._service, self._token, self._notes, claim, job, *(stored[:2] if stored else (None, Progress()))
        )
        lease.results = {name: item.plain for name, item in responses[0].values.items()}
        execution = None
        if stored:
            recipe, progress, outage = stored
            execution = self._execution(lease, recipe)
            just_begun = not progress.clock and not job.duties
            vouched = bool(outage.heartbeat and self._token.vouches_for(outage.heartbeat))
            await execution.take_over(
                outage, settings.longest_silence if just_begun else settings.resume_within, vouched
            )
        await self._see_through(lease, execution)

    async def _execute_offline(self, note: JobNote) -> None:
        recipe = Recipe.from_json(note.recipe)
        lease = Lease(self._service, self._token, self._notes, note.claim, note.job, recipe, note.progress)
        lease.resume_from(note)
        execution = self._execution(lease, recipe)
        execution.take_over_offline(note.cause, note.by)
        await self._see_through(lease, execution)

    def _execution(self, lease: Lease, recipe: Recipe) -> Execution:
        scope = Scope(lease, recipe, bind_parameters(recipe, lease.job.order), self._plant, self._handlers)
        return Execution(scope, partial(self.recorder.values, lease.job.station))

    async def _see_through(self, lease: Lease, execution: Execution | None) -> None:
        self.owned[lease.job.id] = lease
        lease.closing = self._closing
        lease.mark_outdated()  # an event may have passed since it was read
        async with asyncio.TaskGroup() as group:
            keeper = group.create_task(lease.keep())
            if execution:
                await execution.run()
            while lease.job.active and not lease.closing:  # with no recipe, we only record its station's tags
                await lease.sleeper()
            keeper.cancel()
        if lease.job.active:
            await lease.release()
        # On a shared server, another gateway may now go on with it.
        if not lease.offline and (not lease.job.active or self._service.settings.redis):
            self._notes.remove(lease.job.id)

    async def _expire(self) -> float:
        return await remove_old_jobs(self._store, self._service.settings)
