"""The publisher, the workers and the forwarder, as the supervisor sees them."""

import asyncio
from collections.abc import Callable

import numpy as np

from pipeline.config.plan import Plan
from pipeline.config.plan_news import PlanNews
from pipeline.model.device import Device, news
from pipeline.model.errors import UserError
from pipeline.model.packed_tags import packed
from pipeline.model.types import DataType
from pipeline.outputs.forwarder.frames import Setup
from pipeline.publisher.commands import COMMAND_RING_BYTES
from pipeline.ring.frames import BYTES_PER_VALUE
from pipeline.ring.ring import Ring, RingPair, wake
from pipeline.supervisor.child import Role, Shared

_STALL_SECONDS = 3  # how long the publisher may pause before a ring of the default size is full


def default_ring_size(devices: list[Device]) -> int:
    size = 0.0
    for device in devices:
        specs, numbers = packed(device.tags).specs()
        for spec, tags in zip(specs, np.bincount(numbers).tolist(), strict=True):
            element = (spec.length or 80) + 4 if spec.type is DataType.STRING else 8 * bool(spec.count)
            polls = max(2, _STALL_SECONDS / (spec.poll or device.settings.poll))
            size += tags * polls * (BYTES_PER_VALUE + element * max(1, spec.count))
    return int(min(max(size, 2**20), 2**26))


class Worker(Role):
    def __init__(self, name: str, row: int, shared: Shared, devices: list[Device], ring_size: int | None) -> None:
        super().__init__("worker", name, row, shared, stop_within=3.0)
        self.devices = devices
        self.rings = RingPair.create(ring_size or default_ring_size(devices), COMMAND_RING_BYTES)
        self.ring = Ring(self.rings.values)
        self._told: dict[str, Device] = {}
        self._dispatched = 0
        self.stalled_ticks = 0  # for which values have waited in the ring and none was taken

    def tick(self) -> None:
        super().tick()
        tally = self.ring.tally()
        self.stalled_ticks = self.stalled_ticks + 1 if tally.in_flight and tally.dispatched == self._dispatched else 0
        self._dispatched = tally.dispatched

    def _starting(self) -> None:
        self._told = {}
        self._send_rings(self.rings)

    async def tell_traces(self) -> None:
        await self.call("set_traces", self._shared.trace_readers)

    async def _configure(self) -> None:
        if self._shared.trace_readers:  # first, so that they see the connect
            await self.tell_traces()
        told, self._told = self._told, {device.name: device for device in self.devices}
        await self.call("configure", news(told, self._told))

    def _ended(self) -> None:
        wake(self.rings.wake_publisher)  # so that it sees at once that the heartbeat is gone


class Publisher(Role):
    frozen_after = 15

    def __init__(
        self, shared: Shared, current: Callable[[], tuple[Plan, list[Worker]]], to_forwarder: RingPair
    ) -> None:
        super().__init__("publisher", "publisher", 0, shared, stop_within=30.0)
        self._current = current
        self._to_forwarder = to_forwarder
        self._has_rings: set[Worker] = set()
        self._told: Plan | None = None  # the plan that it is sure to have
        self.first_start: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def _starting(self) -> None:
        self._has_rings, self._told = set(), None
        self._send_rings(self._to_forwarder)

    def _ended(self) -> None:
        wake(self._to_forwarder.wake_worker)  # so that the outputs hear of it at once

    async def _configure(self) -> None:
        plan, workers = self._current()
        for worker in workers:
            if worker not in self._has_rings:
                self._send_rings(worker.rings)
        self._has_rings = set(workers)
        told, self._told = self._told, None
        await self.call("configure", PlanNews.of(plan, told), {worker.row: worker.name for worker in workers})
        self._told = plan
        if not self.first_start.done():
            self.first_start.set_result(None)

    def _failed_to_start(self, error: UserError) -> None:
        if self.first_start.done():
            super()._failed_to_start(error)
        else:
            self._stopping.set()
            self.first_start.set_exception(error)


class Forwarder(Role):
    frozen_after = 15

    def __init__(self, row: int, shared: Shared, current: Callable[[], Plan], rings: RingPair) -> None:
        super().__init__("forwarder", "forwarder", row, shared, stop_within=15.0)
        self.fault = ""  # why it could not start
        self._current = current
        self._rings = rings
        self._told: Setup | None = None

    def _starting(self) -> None:
        self._told = None
        self._send_rings(self._rings)

    async def _configure(self) -> None:
        settings = self._current().settings
        setup = Setup(settings.name, settings.state_dir, settings.spool, settings.all_outputs())
        if setup != self._told:  # a new tag list reaches it with the stream, and a reload need not wait for that
            self._told = None
            await self.call("configure", setup)
            self._told = setup
        self.fault = ""

    def _failed_to_start(self, error: UserError) -> None:
        self.fault = str(error)
        super()._failed_to_start(error)
