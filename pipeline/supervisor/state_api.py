"""The methods of the control socket, which only read, and those of the admin socket for alarms.

docs/state-api.md is their manual.
"""

import asyncio
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from pipeline.model.errors import UserError
from pipeline.observe.delta import Edit
from pipeline.observe.logs import GatewayLog
from pipeline.observe.parts import stores_down
from pipeline.observe.sampling import Samplers, Source, Subscription
from pipeline.observe.server import Methods, checked
from pipeline.runtime.tasks import Tasks
from pipeline.supervisor import snapshot
from pipeline.supervisor.child import Role
from pipeline.supervisor.config_keeper import ConfigKeeper
from pipeline.supervisor.members import Forwarder
from pipeline.supervisor.supervisor import Supervisor

SATURATED = 0.5  # of a ring
_MAX_FAULT = 2000  # characters; a config can have a thousand mistakes
_BRIEFLY, _PATIENTLY = 1.0, 8.0  # seconds that a child may take over a sample, and over a query
_FOR_THE_DISK = 50.0

Limit = Annotated[int, Field(ge=1, le=10_000)]
Offset = Annotated[int, Field(ge=0)]
Pattern = Annotated[str, Field(max_length=1000)]


class StateApi:
    def __init__(self, supervisor: Supervisor, log: GatewayLog, keeper: ConfigKeeper) -> None:
        self.stores_down: list[str] = []  # when the publisher last told
        self._keeper = keeper
        self._supervisor = supervisor
        self._log = log
        self._samplers = Samplers()
        self._sampler_ids = itertools.count()
        self._tasks = Tasks()

    @contextmanager
    def session(self, user: int) -> Iterator[Methods]:
        """One connection, which has at most one subscription."""
        held: list[Subscription] = []

        @checked
        async def subscribe(
            view: Literal["state", "tags", "alarms"] = "state",
            interval: Annotated[float, Field(ge=0.1, le=5)] = 1.0,
            pattern: Pattern = "*",
            device: str | None = None,
            limit: Annotated[int, Field(ge=0, le=1000)] = 20,
            offset: Offset | None = None,
            bad: bool = False,
            search: Pattern = "",
        ) -> None:
            queries: dict[str, tuple[Any, ...]] = {
                "state": (limit,),
                "tags": ("entries", pattern, limit, None, False, device, bad, offset),
                "alarms": ("alarms", pattern, search, offset or 0, limit, False),
            }
            query = queries[view]
            make = partial(self._state_source if view == "state" else self._detail_source, interval, *query)
            held.append(self._samplers.subscribe((interval, *query), user, make))
            if len(held) > 1:
                held.pop(0).close()

        async def next_edits() -> list[Edit]:
            if not held:
                raise UserError("subscribe first")
            return await held[0].next()

        names = "state", "devices", "stations", "structure", "entries", "alarms"
        queries = {name: getattr(self, name) for name in names}
        try:
            yield queries | {"subscribe": subscribe, "next": next_edits}
        finally:
            for subscription in held:
                subscription.close()

    async def state(self) -> dict[str, Any]:
        return await self._state("state")

    async def devices(self) -> list[dict[str, Any]]:
        asked = self._tasks.spawn(self._detail("bad_tags"))
        await asyncio.sleep(0)  # so that the publisher counts while the rows are made
        rows = snapshot.devices(self._supervisor)
        return snapshot.with_bad_tags(rows, _bad_by_device(await asked))

    async def stations(self) -> list[str]:
        jobs = self._supervisor.plan.settings.jobs
        return list(jobs.stations) if jobs else []

    @checked
    async def structure(self, device: str) -> Any:
        planned = self._supervisor.plan.devices.get(device)
        if planned is None:
            raise UserError(f"no device named {device!r}")
        if not planned.enabled:
            raise UserError(f"{device} is disabled, so nothing is planned for it")
        return await _ask(self._supervisor.workers[planned.worker], _PATIENTLY, "structure", planned.index)

    @checked
    async def entries(
        self,
        pattern: Pattern = "*",
        limit: Limit = 1000,
        cursor: Annotated[str, Field(max_length=50)] | None = None,
        snapshot: bool = False,
        device: str | None = None,
        bad: bool = False,
        offset: Offset | None = None,
    ) -> Any:
        query = pattern, limit, cursor, snapshot, device, bad, offset
        return await _ask(self._supervisor.publisher, _PATIENTLY, "entries", *query)

    @checked
    async def alarms(
        self, pattern: Pattern = "*", search: Pattern = "", offset: Offset = 0, limit: Limit = 1000, all: bool = False
    ) -> Any:
        return await _ask(self._supervisor.publisher, _PATIENTLY, "alarms", pattern, search, offset, limit, all)

    def admin_methods(self) -> Methods:
        publisher = partial(_ask, self._supervisor.publisher, _FOR_THE_DISK)

        @checked
        async def act_on_alarms(
            action: Literal["acknowledge", "confirm", "shelve", "unshelve"],
            seen: dict[str, str | None],
            user: str,
            comment: str = "",
            seconds: float | None = None,
        ) -> Any:
            return await publisher("act_on_alarms", action, seen, user, comment, seconds)

        return {"act_on_alarms": act_on_alarms, "flush_history": partial(publisher, "flush_history")}

    async def tags_in_use(self) -> Any:
        return await _ask(self._supervisor.publisher, _PATIENTLY, "tags_in_use")

    def _state_source(self, interval: float, hottest: int) -> Source:
        if not hottest:  # then the publisher need not count changes
            return Source(self.state, interval)
        sampler = next(self._sampler_ids)

        async def release() -> None:
            with suppress(ConnectionError, UserError):
                await self._supervisor.publisher.call("end_sampling", sampler)

        async def sample() -> dict[str, Any]:
            if self._saturated():  # counting changes is work for the drain
                self._tasks.spawn(release())
            return await self._state("sample", sampler, hottest)

        return Source(sample, interval, lambda: self._tasks.spawn(release()))

    def _detail_source(self, interval: float, *query: Any) -> Source:
        return Source(partial(self._detail, *query), interval)

    async def _state(self, *query: Any) -> dict[str, Any]:
        if forwarder := self._supervisor.forwarder:
            detail, outputs = await asyncio.gather(self._detail(*query), self._outputs(forwarder))
        else:
            detail, outputs = await self._detail(*query), {"outputs": []}
        totals = snapshot.totals(self._supervisor, _bad_by_device(detail))
        state = detail | outputs | totals
        _join_implied_outputs(state)
        if not state["paused"]:
            self.stores_down = stores_down(state)
        return state | {
            "ready": state["ready"] and not self.stores_down,
            "stores_down": self.stores_down,
            "config": {"last_good": bool(self._keeper.fault), "error": self._keeper.fault[:_MAX_FAULT]},
            "samplers": len(self._samplers),
            "log": self._log.recent(),
        }

    async def _outputs(self, forwarder: Forwarder) -> dict[str, Any]:
        """While the forwarder does not answer, each output has its name and an error, and no figures."""
        try:
            return {"outputs": []} | dict(await _ask(forwarder, _BRIEFLY, "state"))
        except UserError as error:
            outputs = self._supervisor.plan.settings.all_outputs()
            away = {"removed": False, "connected": False, "error": forwarder.fault or str(error)}
            return {"outputs": [{"name": name, "type": each.kind, **away} for name, each in outputs.items()]}

    async def _detail(self, *query: Any, **options: Any) -> dict[str, Any]:
        """What only the publisher knows, or under `paused` why it is missing."""
        if self._saturated():
            return {"paused": "the pipeline is saturated, so detail waits"}
        try:
            return dict(await _ask(self._supervisor.publisher, _BRIEFLY, *query, **options)) | {"paused": None}
        except UserError as error:
            return {"paused": str(error)}

    def _saturated(self) -> bool:
        return any(worker.ring.fill() > SATURATED for worker in self._supervisor.workers.values())


def _bad_by_device(detail: dict[str, Any]) -> Any:
    """Takes the publisher's counts out of its detail."""
    return detail.pop("bad_by_device", None if detail["paused"] else {})


def _join_implied_outputs(state: dict[str, Any]) -> None:
    """A section's `connected` and `error` also speak for the output that it implies."""
    for output in state["outputs"]:
        key, _, implied = output["name"].partition(" ")
        if implied and not output["removed"] and (section := state.get(key)):
            section["connected"] = section["connected"] and output["connected"]
            section["error"] = section["error"] or output["error"]


async def _ask(child: Role, patience: float, method: str, *args: Any, **options: Any) -> Any:
    """A sample does without a child that has missed its beat. A query waits, since the child may only be busy."""
    if child.ready and (patience > _BRIEFLY or not child.silent):
        with suppress(ConnectionError, TimeoutError):
            async with asyncio.timeout(patience):
                return await child.call(method, *args, **options)
    raise UserError(f"the {child.role} does not answer")
