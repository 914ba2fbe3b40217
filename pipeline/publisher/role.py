"""The main function of the publisher process."""

import asyncio
import gc
import logging
import sys
from collections import ChainMap
from pkgutil import resolve_name
from typing import Any

from pipeline.config.plan import Plan
from pipeline.config.plan_news import PlanNews
from pipeline.publisher.diagnostics import CycleTimes
from pipeline.publisher.hub import Hub, Surface
from pipeline.publisher.lean_asyncua import import_asyncua
from pipeline.publisher.ring_reader import RingReader
from pipeline.publisher.stream import Beginning
from pipeline.publisher.surfaces import forwarding, surfaces_after_reload, wanted_surfaces
from pipeline.ring.context import Context
from pipeline.runtime.heap import PeakWatch
from pipeline.runtime.tasks import paused_collector
from pipeline.runtime.turns import THREAD_TURN, TURN

log = logging.getLogger(__name__)

STOP_WITHIN = 28.0  # seconds for the surfaces to finish what is in hand
_YOUNG_PASSES = 30  # between two full ones. Python's 10 come often, since it leaves frozen objects out of its count


class Publisher:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._hub: Hub | None = None
        self._paths: list[str] = []  # of the surfaces' classes, in their order
        self._started: list[Surface] = []
        self._readers: dict[int, RingReader] = {}  # by the worker's row in the counters block
        self._cycle_times: CycleTimes | None = None
        self._peaks = PeakWatch()
        self.handlers: ChainMap[str, Any] = ChainMap({"configure": self._configure, "state": self._state})

    async def _configure(self, news: PlanNews, workers: dict[int, str]) -> None:
        """Start, or follow a reload. The rings of workers that are new to us wait in the context, in this order."""
        plan = news.plan(self._hub.plan if self._hub else None)
        with paused_collector():
            if self._hub is None:
                await self._start(plan, workers)
                gc.collect()
                gc.freeze()  # only now, while nothing that should later be freed, such as a session, is alive
            else:
                await self._add_surfaces(self._hub, plan)
                commit = await asyncio.to_thread(self._hub.prepare_reload, plan)
                if self._context.stopping.is_set():  # a surface that has stopped must not be set going again
                    return
                commit()
                self._join_workers(self._hub, workers)
                await asyncio.sleep(TURN)  # freeing the old plan takes a turn of its own

    async def _start(self, plan: Plan, workers: dict[int, str]) -> None:
        import_asyncua()
        counters = self._context.counters
        hub = self._hub = Hub(plan, self._context.pauses, Beginning(counters.started.load(), counters.recorded_until))
        self.handlers.maps.append(hub.queries)
        hub.ask_supervisor = self._context.channel.call
        hub.surfaces.append(forwarding(hub, self._context.receive_rings()))  # first, so that it stops last
        self._paths = wanted_surfaces(plan)
        for surface_class in [resolve_name(path) for path in self._paths]:
            hub.surfaces.append(surface := surface_class(hub))
            await surface.prepare()
        for surface in hub.surfaces:
            await surface.start()
            self._started.append(surface)
        self._join_workers(hub, workers)

    async def _add_surfaces(self, hub: Hub, plan: Plan) -> None:
        """They start under the running plan, which gives them nothing to do, and follow the reload like the rest."""
        for place, path in enumerate(surfaces_after_reload(self._paths, plan)):
            if path not in self._paths:
                surface_class = await asyncio.to_thread(resolve_name, path)
                if self._context.stopping.is_set():
                    return
                surface = surface_class(hub)
                await surface.prepare()
                await surface.start()
                self._paths.insert(place, path)
                for surfaces in (hub.surfaces, self._started):
                    surfaces.insert(place + 1, surface)  # after the forwarding

    def _join_workers(self, hub: Hub, workers: dict[int, str]) -> None:
        context = self._context
        for row, reader in list(self._readers.items()):
            reader.follow()
            if row not in workers:
                self._readers.pop(row).close()
        for row, name in workers.items():
            if row not in self._readers:
                heartbeat = context.counters.heartbeat(row)
                self._readers[row] = RingReader(hub, name, context.receive_rings(), context.counters, heartbeat)
                self._readers[row].start()
        self._cycle_times = CycleTimes(hub.plan, context.counters)

    async def _state(self) -> dict[str, Any]:
        return self._hub.state() if self._hub else {}

    def tick(self) -> None:
        for reader in self._readers.values():
            reader.tick()
        if self._hub and all(reader.caught_up for reader in self._readers.values()):
            self._hub.stream.caught_up()
        if self._hub and self._cycle_times and (changes := self._cycle_times.changes(self._hub.table)):
            self._hub.emit(changes)
        self._peaks.tick()

    async def stop(self) -> None:
        """In reverse order, so that each surface still has those that it builds on."""
        deadline = asyncio.get_running_loop().time() + STOP_WITHIN
        for surface in reversed(self._started):
            try:
                async with asyncio.timeout_at(max(deadline, asyncio.get_running_loop().time() + 0.5)):
                    await surface.stop()
            except Exception:
                log.exception("%s did not stop cleanly", type(surface).__name__)
        if self._hub:
            self._hub.denials.flush()


async def run(context: Context) -> None:
    sys.setswitchinterval(THREAD_TURN)
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_PASSES)
    publisher = Publisher(context)
    await context.serve(publisher.handlers, publisher.tick)
    await publisher.stop()
