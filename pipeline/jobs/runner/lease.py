"""An active job in the hands of this gateway, and all that is written under its lease.

- While Redis is down every method waits, but never so long that a machine is left running unwatched.
- Then the lease goes offline: the job is halted in memory, its safe writes run unrecorded, and no step runs.
- When Redis is back, the store is told. Each method raises LeaseLost once the job is no longer ours.
"""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from pipeline.config.recipe import Recipe
from pipeline.jobs.rules.job import Job, makes_safe
from pipeline.jobs.rules.orders import Plain
from pipeline.jobs.rules.progress import Progress
from pipeline.jobs.rules.states import MOVES, Method, State, StoreDown
from pipeline.jobs.runner.notes import JobNote, JobNotes
from pipeline.jobs.service import JobService
from pipeline.jobs.store.job_store import Claim, JobCommit
from pipeline.jobs.store.outage import RELEASED, SyncToken, uptime
from pipeline.jobs.store.records import value_fields

log = logging.getLogger(__name__)

T = TypeVar("T")

# As parts of the lease's length.
_RENEW_AFTER = 1 / 3
_MAKE_SAFE_AFTER = 2 / 3  # which leaves the safe writes a third
_LEAST_PATIENCE = 1 / 6  # so that a stall of our own is not taken for one of Redis


def safe_writes_due(renewed_at: float, length: float, shared: bool) -> float | None:
    """The uptime at which to give up on Redis. None if the job may be another gateway's by then."""
    due = max(renewed_at + length * _MAKE_SAFE_AFTER, uptime() + length * _LEAST_PATIENCE)
    return None if shared and due >= renewed_at + length else due


class LeaseLost(Exception):
    pass


@dataclass
class _Unreported:
    """What was done offline."""

    stored: Job  # as the store last had it
    cause: str = "Settle"
    by: tuple[str, str] = ("", "")
    revs: set[str] = field(default_factory=set)  # of reports that may have arrived


class Lease:
    def __init__(
        self,
        service: JobService,
        token: SyncToken,
        notes: JobNotes,
        claim: Claim,
        job: Job,
        recipe: Recipe | None,
        progress: Progress,
    ) -> None:
        self.claim, self.job, self.recipe, self.progress = claim, job, recipe, progress
        self.results: dict[str, Plain] = {}
        self.closing = False  # the gateway is stopping
        self.before_save: Callable[[], None] = lambda: None
        self._service, self._store = service, service.store
        self._sync_token, self._token = token, token.get()
        self._renewed_at = uptime()
        self._notes = notes
        self._noted_recipe = recipe.to_json() if recipe and makes_safe(recipe) else ""
        self._kept = False
        self._unreported: _Unreported | None = None
        self._waiting: asyncio.Timeout | None = None
        self._unsaved: dict[str, Plain] = {}
        self._turn = asyncio.Lock()
        self._outdated = asyncio.Event()
        self._sleepers: set[asyncio.Future[None]] = set()

    @property
    def offline(self) -> bool:
        return self._unreported is not None

    @property
    def leaving(self) -> bool:
        """A gateway that stops first finishes the safe writes that no other would know about."""
        return self.closing and not (self.offline and self.job.duties)

    @property
    def halts_offline(self) -> bool:
        """Whether the job can be halted without Redis. Its next owner must then allow for that."""
        return self.recipe is not None and (makes_safe(self.recipe) or not self._service.settings.redis)

    def sleeper(self) -> asyncio.Future[None]:
        """A future that `wake` completes."""
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._sleepers.add(future)
        future.add_done_callback(self._sleepers.discard)
        return future

    def wake(self) -> None:
        """Have everything that waits look again."""
        for future in self._sleepers:
            if not future.done():
                future.set_result(None)

    def mark_outdated(self) -> None:
        self._outdated.set()

    def record(self, values: Mapping[str, Plain]) -> None:
        """They are stored with the next save."""
        self.results |= values
        self._unsaved |= values
        self.wake()

    async def keep(self) -> None:
        """Renew the lease, and follow what others do to the job."""
        self._kept = True
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.claim.seconds * _RENEW_AFTER):
                    await self._outdated.wait()
            self._outdated.clear()
            await self._patiently(self._renew)
            while self._unreported:
                await self._service.follower.connected.wait()
                with suppress(StoreDown):
                    await self._report(self._unreported)
                if self._unreported:
                    await asyncio.sleep(0.1)
                elif self.job.active:
                    await self.save()

    async def save(self, if_unchanged: bool = False) -> bool:
        """Store the progress. False if that was to depend on the job being as we know it, and it is not."""
        self._write_note()

        async def attempt() -> bool:
            values = dict(self._unsaved)
            if not await self._extend(self._fields(values), self.job.rev if if_unchanged else ""):
                await self._read()
                return False
            self._unsaved = {
                name: value for name, value in self._unsaved.items() if (name, value) not in values.items()
            }
            return True

        return await self._patiently(attempt) is not False

    async def change(self, cause: str, change: Callable[[Job], Job | None], values: Mapping[str, Plain]) -> None:
        """Change the job along with its progress. `change` is given the newest job, and may decline."""

        async def attempt() -> bool:
            while new := change(self.job):
                commit = JobCommit(cause, self.job, new, self._fields({**values, **self._unsaved}), self.claim)
                outcome = await self._store.commit(commit)
                if outcome == "fenced":
                    raise LeaseLost
                if self.offline:
                    return False
                if outcome == "done":
                    self.job = new
                    self._write_note()
                    break
                await self._read()
            return True

        if not await self._patiently(attempt) and (new := change(self.job)):
            self._unsaved |= {} if new.active else values
            self.change_offline(cause, new)

    def change_offline(self, cause: str, job: Job, by: tuple[str, str] = ("", "")) -> None:
        """Go on without Redis. The job must not be Running."""
        if self._unreported is None:
            self._unreported, self._token = _Unreported(self.job), ""
            self._sync_token.revoke()
            if self._waiting and not self._waiting.expired():
                self._waiting.reschedule(0)
        if cause != "Settle":
            self._unreported.cause, self._unreported.by = cause, by
        self.job = job
        self._write_note()
        self.mark_outdated()
        self.wake()

    async def release(self) -> None:
        if not self.offline:
            await self._store.save(self.claim._replace(seconds=0), self._store.heartbeat(RELEASED, self.progress.clock))

    def resume_from(self, note: JobNote) -> None:
        self._renewed_at = note.renewed_at
        self.results = dict(note.results)

    def _write_note(self) -> None:
        if not self._noted_recipe:
            return
        self.before_save()
        unreported = self._unreported or _Unreported(self.job)
        self._notes.write(
            JobNote.model_construct(
                claim=self.claim,
                job=self.job,
                recipe=self._noted_recipe,
                progress=self.progress,
                results=self.results,
                written_at=uptime(),
                renewed_at=self._renewed_at,
                cause=unreported.cause,
                by=unreported.by,
            )
        )

    def _heartbeat(self) -> dict[str, str]:
        self.before_save()
        return self._store.heartbeat(self._token, self.progress.clock)

    def _fields(self, values: Mapping[str, Plain]) -> dict[str, str]:
        heartbeat = self._heartbeat()
        return {**heartbeat, "progress": self.progress.model_dump_json(exclude_defaults=True), **value_fields(values)}

    async def _extend(self, fields: Mapping[str, str], rev: str = "") -> bool:
        asked_at = uptime()
        outcome = await self._store.save(self.claim, fields, rev)
        if outcome == "fenced":
            raise LeaseLost
        if outcome == "done":
            self._renewed_at = asked_at
        return outcome == "done"

    async def _renew(self) -> None:
        await self._extend(self._heartbeat())
        await self._read()
        self._write_note()

    async def _read(self) -> None:
        job = await self._store.get(self.job.id)
        if job is None or not job.active:
            raise LeaseLost
        if job.rev != self.job.rev and not self.offline:
            self.job = job
            self.wake()

    async def _patiently(self, attempt: Callable[[], Awaitable[T]]) -> T | None:
        """None once the lease is offline."""
        async with self._turn:
            while not self.offline:
                gives_up, safely = self._patience()
                try:
                    async with asyncio.timeout(None if gives_up == math.inf else gives_up - uptime()) as self._waiting:
                        return await self._until_answered(attempt)
                except TimeoutError:
                    self._waiting = None
                    if self.offline:
                        break
                    if self._unwatched_too_long():
                        self._interrupt("the gateway was cut off from its job store for too long", safely=False)
                    elif safely and uptime() < gives_up + self.claim.seconds * _LEAST_PATIENCE:  # or we were stalled
                        self._interrupt("the job store was lost", safely=True)
                finally:
                    self._waiting = None
        return None

    async def _until_answered(self, attempt: Callable[[], Awaitable[T]]) -> T:
        while not self._unwatched_too_long():
            began = uptime()
            with suppress(StoreDown):
                try:
                    return await attempt()
                except LeaseLost:
                    if self._patience()[1] and not await self._store.get(self.job.id):
                        self._interrupt("the job store has lost it", safely=True)
                        break
                    raise
            await asyncio.sleep(0.1)
            await self._service.follower.connected.wait()
            self._give_back(uptime() - began)
        raise TimeoutError

    def _patience(self) -> tuple[float, bool]:
        """Until which uptime to wait for Redis, and whether safe writes are due then."""
        if not self._kept or self.recipe is None:
            return math.inf, False
        length, running = self.claim.seconds, self.job.state is State.Running
        due = safe_writes_due(self._renewed_at, length, shared=self._service.settings.redis is not None)
        if due and (self.job.halting_duties or (running and self.recipe.hook("on_pause"))):
            return due, True
        return self._renewed_at + self._service.settings.longest_silence if running else math.inf, False

    def _unwatched_too_long(self) -> bool:
        """As when Redis is down for days, or the whole box was suspended."""
        too_long = uptime() - self._renewed_at >= self._service.settings.longest_silence
        return too_long and self.recipe is not None and self.job.state is State.Running

    def _interrupt(self, why: str, safely: bool) -> None:
        log.warning("job %s is halted%s: %s", self.job.id, ", and its safe writes run" if safely else "", why)
        if self.job.state is not State.Running:
            self.change_offline("Settle", self.job.changed())
        else:
            self.change_offline("Interrupt", self.job.interrupted(why, safely))

    async def _report(self, unreported: _Unreported) -> None:
        """One try at telling the store what was done offline."""
        job = self.job
        unreported.revs.add(job.rev)
        fields = self._fields(self._unsaved)
        outcome = await self._store.commit(
            JobCommit(unreported.cause, unreported.stored, job, fields, self.claim, by=unreported.by)
        )
        stored = job if outcome == "done" else await self._store.get(job.id)
        if outcome == "fenced" or stored is None:
            if not self.job.duties and await self._repeat_call(unreported, stored):
                raise LeaseLost
            return
        if stored.rev in unreported.revs and stored.state is self.job.state:
            unreported.cause, unreported.by = "Settle", ("", "")
        unreported.stored = stored
        if stored.state.finished and stored.state is not self.job.state:
            self.job = stored  # someone ended it meanwhile
        if stored.rev == self.job.rev:
            self._unreported, self._token, self._renewed_at = None, self._sync_token.get(), uptime()
            self.wake()

    async def _repeat_call(self, unreported: _Unreported, stored: Job | None) -> bool:
        """A user's call that we acknowledged also binds the job's new owner. False if it must be tried again."""
        if stored is None or not unreported.by[1] or (stored.state, Method(unreported.cause)) not in MOVES:
            return True
        # We have sent the call's safe writes. They are due again only if one failed, or the job runs again.
        failed = any(cursor.problem for cursor in self.progress.duty_actions.values())
        duties = {} if failed or stored.state is State.Running else {"duties": stored.halting_duties}
        halted = stored.moved(self.job.state, self.job.reason, **duties)
        return await self._store.commit(JobCommit(unreported.cause, stored, halted, by=unreported.by)) == "done"

    def _give_back(self, seconds: float) -> None:
        """Time in which the steps could send nothing does not count against their timeouts."""
        if self.progress.clock_read_at is not None:
            self.before_save()  # reads the clock
            for cursor in self.progress.steps.values():
                cursor.entered = min(cursor.entered + seconds, self.progress.clock)
