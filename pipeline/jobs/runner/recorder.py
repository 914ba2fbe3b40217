"""Carries the tags that a station names into the records of its active jobs.

A batch only marks stations. One task then sends the newest values in one round trip, so the drain never waits, and
a slow or absent Redis costs no memory.
"""

import asyncio
from collections.abc import Callable
from functools import partial

from pipeline.jobs.rules.orders import Plain
from pipeline.jobs.rules.states import StoreDown
from pipeline.jobs.runner.plant import PlantTags
from pipeline.jobs.service import JobService
from pipeline.jobs.store.job_store import Claim
from pipeline.jobs.store.records import value_fields


class StationRecorder:
    def __init__(self, service: JobService, plant: PlantTags) -> None:
        self.round_trips = 0
        self._service, self._plant = service, plant
        self._claims: dict[str, set[Claim]] = {}  # by station
        self._unwatch: dict[str, Callable[[], None]] = {}
        self._changed: set[str] = set()
        self._due = asyncio.Event()

    def values(self, station: str) -> dict[str, Plain]:
        return {name: self._plant.value(tag) for name, tag in self._tags(station).items()}

    def add(self, station: str, claim: Claim) -> None:
        self._claims.setdefault(station, set()).add(claim)
        self._follow(station)

    def remove(self, station: str, claim: Claim) -> None:
        self._claims[station].remove(claim)
        if not self._claims[station]:
            del self._claims[station]
            self._unwatch.pop(station)()

    def reload(self) -> None:
        for station in self._claims:
            self._follow(station)

    async def run(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            stations, self._changed = self._changed & self._claims.keys(), set()
            fields = {station: value_fields(self.values(station)) for station in stations}
            if not fields:
                continue
            try:
                await self._service.store.feed({claim: fields[at] for at in stations for claim in self._claims[at]})
                self.round_trips += 1
            except StoreDown:
                await asyncio.sleep(0.1)
                await self._service.follower.connected.wait()
                self.reload()

    def _tags(self, station: str) -> dict[str, str]:
        settings = self._service.settings.stations.get(station)
        return settings.record if settings else {}

    def _follow(self, station: str) -> None:
        if station in self._unwatch:
            self._unwatch[station]()
        self._unwatch[station] = self._plant.watch(self._tags(station).values(), partial(self._mark, station))
        if self._tags(station):
            self._mark(station)

    def _mark(self, station: str) -> None:
        self._changed.add(station)
        self._due.set()
