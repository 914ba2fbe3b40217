"""All the devices of one worker, joined to its pair of rings."""

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING

from pipeline.model import status
from pipeline.model.device import Device
from pipeline.model.driver import load_driver
from pipeline.ring.counters import Counters
from pipeline.ring.frames import CancelWrites, Gap, WriteCommand, WriteResult, decode_control
from pipeline.ring.ring import Consumer, Producer, RingPair, silence
from pipeline.runtime.tasks import Tasks
from workers.engine.device_counters import DeviceCounters
from workers.engine.device_task import DeviceTask, Discovered
from workers.engine.outbox import Outbox
from workers.engine.stalls import StallWatch

if TYPE_CHECKING:
    from pipeline.model.trace import TraceEvent
    from workers.engine.traces import Traces


class Engine:
    def __init__(self, rings: RingPair, counters: Counters, discovered: Discovered) -> None:
        self._counters = counters
        self._discovered = discovered
        self._doorbell = rings.wake_worker
        self._outbox = Outbox(Producer(rings.values, rings.wake_publisher))
        self._commands = Consumer(rings.commands, rings.wake_publisher)
        self._devices: dict[int, tuple[DeviceTask, asyncio.Task[None]]] = {}
        self._tasks = Tasks()
        self._traces: Traces | None = None
        self._stalls = StallWatch(self._note_stall)
        # Polling starts when the publisher answers the gap marker, so that a slow start drops nothing.
        self._heard = asyncio.Event()
        self._resends = self._outbox.ring.resends.load()
        self._outbox.control(0, Gap(new_worker=True, counted=not self._outbox.ring.unused))
        asyncio.get_running_loop().add_reader(self._doorbell, self._on_doorbell)

    async def configure(self, devices: list[Device]) -> None:
        """Start, stop and change the devices' tasks to match a plan."""
        wanted = {device.index for device in devices}
        gone = [self._devices.pop(index) for index in list(self._devices) if index not in wanted]
        for _, task in gone:
            task.cancel()
        await asyncio.gather(*[task for _, task in gone], return_exceptions=True)  # frees serial lines for others
        for device_task, _ in gone:
            device_task.set_trace(None)
        # New devices start together, so that their polls share wake-ups, and none crawls while others are planned.
        planned = asyncio.Event()
        try:
            for device in devices:
                if device.index not in self._devices:
                    self._add(device, planned)
                elif self._devices[device.index][0].device is not device:
                    self._devices[device.index][0].follow(device)
                else:
                    continue
                await asyncio.sleep(0)  # planning a large plant must not look like a hang
        finally:
            planned.set()

    async def structure(self, device: int) -> list[dict[str, object]]:
        return self._devices[device][0].structure()

    async def set_traces(self, readers: Mapping[int, tuple[str, bool]]) -> None:
        from workers.engine.traces import Traces

        self._traces = traces = self._traces or Traces()
        traces.follow(readers)
        for device_task, _ in self._devices.values():
            device_task.set_trace(traces.by_device.get(device_task.device.name))

    async def take_trace(self, reader: int) -> "tuple[list[TraceEvent], int]":
        return self._traces.take(reader) if self._traces else ([], 0)

    def tick(self) -> None:
        for device_task, task in self._devices.values():
            if task.done() and not task.cancelled():
                raise RuntimeError("a device's task has ended")  # no more beats, so the worker is replaced
            device_task.tick()

    async def stop(self) -> None:
        asyncio.get_running_loop().remove_reader(self._doorbell)
        self._stalls.stop()
        self._devices.clear()
        await self._tasks.cancel()

    def _add(self, device: Device, planned: asyncio.Event) -> None:
        link = load_driver(device.driver).link(device.settings)
        counters = DeviceCounters(self._counters, device.index)
        device_task = DeviceTask(device, link, self._outbox, counters, self._discovered)
        if self._traces:
            device_task.set_trace(self._traces.by_device.get(device.name))
        self._devices[device.index] = device_task, self._tasks.spawn(self._run(device_task, planned))

    async def _run(self, device_task: DeviceTask, planned: asyncio.Event) -> None:
        await planned.wait()
        await self._heard.wait()
        await device_task.run()

    def _note_stall(self, since: int) -> None:
        for device_task, _ in self._devices.values():
            device_task.note_stall(since)

    def _on_doorbell(self) -> None:
        silence(self._doorbell)
        ring = self._outbox.ring
        if (resends := ring.resends.load()) != self._resends:
            self._resends = resends
            self._heard.set()
            for device_task, _ in self._devices.values():
                device_task.resend()
        if ring.wants_room.load():
            self._outbox.retry()
        for frame in self._commands.pop(self._commands.capacity):
            command = decode_control(frame.payload)
            if isinstance(command, CancelWrites):
                if frame.device in self._devices:
                    self._devices[frame.device][0].writer.cancel(command.request)
                continue
            assert isinstance(command, WriteCommand)
            if frame.device in self._devices:
                self._devices[frame.device][0].submit(command)
            else:
                refusals = [status.BAD_NO_COMMUNICATION] * len(command.items)
                self._outbox.control(frame.device, WriteResult(command.request, refusals))
