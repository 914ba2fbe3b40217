"""The life of one device in a worker: connect, write and read in turns, and back off when it is lost.

The unit of work is one request. Before each, the writes that wait go first.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

from pipeline.device_io.connection import Connection
from pipeline.model import status
from pipeline.model.device import Device
from pipeline.model.driver import Link, LinkError, StreamingLink
from pipeline.model.tag import Tag
from pipeline.ring.frames import Gap, WriteCommand
from pipeline.runtime.tasks import Backoff
from pipeline.runtime.tracing import span
from workers.engine.device_counters import DeviceCounters
from workers.engine.group import Group, regroup
from workers.engine.outbox import Outbox
from workers.engine.poller import OUT_OF_DATE, Poller
from workers.engine.reporter import Reporter
from workers.engine.schedule import EARLY
from workers.engine.streamer import Streamer
from workers.engine.writer import Writer

Discovered = Callable[[str, list[Tag]], Awaitable[object]]

_BETWEEN_DISCOVERIES = 60.0  # seconds, for a polled device that keeps closing its connection
_NEXT_TICK = 1.5  # seconds, at the latest
_STUCK = "the driver did not return from a request"


class DeviceTask:
    def __init__(
        self, device: Device, link: Link, outbox: Outbox, counters: DeviceCounters, discovered: Discovered
    ) -> None:
        self._connection = connection = Connection(device.name, device.settings, link, self._wake)
        self._reporter = reporter = Reporter(device.index, outbox, counters, connection.log)
        self.writer = Writer(connection, reporter)
        self.set_trace = connection.set_trace
        self._reader = (
            Streamer(connection, link, reporter, self._come_up)
            if isinstance(link, StreamingLink)
            else Poller(connection, reporter, self.writer.waiting, self._come_up)
        )
        self._discovered = discovered
        self._discovered_on, self._next_discovery = 0, 0.0
        self._discovers = device.settings.discovers
        self._groups: list[Group] = []
        self._backoff = Backoff()
        self._idle: asyncio.Future[None] | None = None
        self._watchdog: asyncio.Timeout | None = None
        self._why_interrupted = ""
        self._steps = self._stuck_ticks = 0
        self._busy_since = 0.0  # when the step began that is under way
        self._progress: tuple[int, ...] = ()
        link.on_gap = lambda: reporter.send(Gap(new_worker=False))
        link.on_tags_changed = self._discover_again
        self.follow(device)

    def follow(self, device: Device) -> None:
        """Take the device's tags from a new plan."""
        self.device, self._connection.settings = device, device.settings
        previous, self._groups = self._groups, regroup(device, self._connection.link, self._groups, time.monotonic())
        for group in previous:
            if group not in self._groups:
                self._reporter.retire(group)
        self.writer.follow(self._groups)
        self._reader.follow([group for group in self._groups if group.polled])
        self._show_unpolled()
        self._wake()

    def structure(self) -> list[dict[str, object]]:
        return [
            {
                "poll": group.period,
                "tags": len(group.tags),
                "seconds": group.duration,
                "requests": group.scan.describe(),
            }
            for group in self._groups
            if group.polled
        ]

    def resend(self) -> None:
        """Say everything again."""
        self._reporter.repeat_state()
        if self._reporter.token:
            self._reader.resend()
            self._show_unpolled()
        self._wake()

    def note_stall(self, since: int) -> None:
        """Polls were not made. A device that reports changes by itself has kept them."""
        if self._reporter.token and isinstance(self._reader, Poller):
            for group in self._groups:
                if group.polled and group.period < (time.time_ns() - since) / 1e9:
                    self._reporter.tell_missed(group, since)
                    group.restart(time.monotonic())
            self._wake()

    def submit(self, command: WriteCommand) -> None:
        self.writer.submit(command)
        self._wake()

    def tick(self) -> None:
        """Once a second: answer expired writes, serve what a long pass holds, and lose the device if it is stuck."""
        self.writer.refuse_expired()
        if isinstance(self._reader, Poller):
            self._reader.tick()
            if (left := self._reader.fresh_for()) < _NEXT_TICK:
                asyncio.get_running_loop().call_later(max(left, 0), self._give_up_if_out_of_date, self._reader)
        connection = self._connection
        before, self._progress = self._progress, (self._steps, connection.number, connection.uses, connection.retries)
        stuck = self._watchdog and self._idle is None and not connection.settling and self._progress == before
        self._stuck_ticks = self._stuck_ticks + 1 if stuck else 0
        if self._stuck_ticks > 30 + 50 * self.device.settings.timeout:
            self._stuck_ticks = 0
            self._interrupt(_STUCK)

    def _give_up_if_out_of_date(self, poller: Poller) -> None:
        if poller.fresh_for() <= EARLY:
            poller.relearn_durations()
            self._interrupt(OUT_OF_DATE)

    def _interrupt(self, reason: str) -> None:
        """Lose the device now, in the middle of whatever it is asked."""
        if self._watchdog and not self._watchdog.expired():
            self._why_interrupted = reason
            self._watchdog.reschedule(0)

    async def run(self) -> None:
        connection, delay = self._connection, 0.0
        try:
            while True:
                self._go_down(await self._converse(delay))
                await connection.link.close()
                delay = self._backoff.next()
                # A device that took the connection and said nothing may be deaf at first: wait after the connect.
                if not connection.ignored:
                    await asyncio.sleep(delay)
                    delay = 0.0
        finally:
            for group in self._groups:
                self._reporter.retire(group)
            self.writer.refuse_all()
            await connection.link.close()

    async def _converse(self, delay: float) -> str:
        """Talk to the device until it is lost, and return why."""
        self._why_interrupted = _STUCK
        try:
            async with asyncio.timeout(None) as self._watchdog:
                await self._connect(delay)
                return await self._work()
        except LinkError as error:
            return str(error)
        except TimeoutError:
            return self._why_interrupted
        except Exception as error:
            self._connection.log.exception("the driver failed")
            return f"the driver failed: {error!r}"
        finally:
            self._watchdog = None

    async def _connect(self, delay: float) -> None:
        with span("connect", device=self.device.name, items=1, succeeded=0) as outcome:
            await self._connection.open(delay)
            outcome["succeeded"] = 1
        if self._discovers:
            await self._discover()
        for group in self._groups:
            group.restart(time.monotonic())
        await self._reader.start()

    async def _discover(self) -> None:
        self._discovered_on = self._connection.number  # first, since the tags may change meanwhile
        if isinstance(self._reader, Poller):
            self._next_discovery = time.monotonic() + _BETWEEN_DISCOVERIES
        with span("discover", device=self.device.name) as outcome:
            tags = await self._connection.link.added_tags(self.device.tags)
            outcome["items"] = outcome["succeeded"] = len(tags)
        await self._discovered(self.device.name, tags)

    def _discover_again(self) -> None:
        self._discovers, self._discovered_on, self._next_discovery = True, 0, 0.0
        self._wake()

    def _is_discovery_due(self) -> bool:
        connection = self._connection
        if not self._discovers or self._discovered_on == connection.number:
            return False
        is_open = connection.why_closed is None or isinstance(self._reader, Poller)  # whose reads reopen it
        return is_open and time.monotonic() > self._next_discovery

    async def _work(self) -> str:
        connection, reader, writes = self._connection, self._reader, self.writer.waiting
        proven = False
        while connection.why_lost is None:
            self._steps, self._busy_since = self._steps + 1, time.monotonic()
            if writes:
                await self._write()
            if self._is_discovery_due():
                await self._discover()
            seconds = await reader.work()
            if not proven and (proven := reader.proven):
                self._backoff.reset()
            if seconds and not writes and connection.why_lost is None and not self._is_discovery_due():
                await self._sleep(seconds)
                self._busy_since = time.monotonic()
        return connection.why_lost

    async def _write(self) -> None:
        """Those that come meanwhile wait for one request of a poll, so that polls go on."""
        writer, number = self.writer, self._connection.number
        for _ in range(len(writer.waiting)):
            if not writer.waiting or self._connection.number != number:  # a stream must be subscribed again
                return
            self._steps += 1
            await writer.execute_next(self._groups)

    def _come_up(self) -> None:
        if not self._reporter.token:
            self._reporter.come_up()
            self._show_unpolled()

    def _go_down(self, reason: str) -> None:
        self._connection.note(f"the device is down: {reason}")
        heard_at = self._reader.heard_at(self._busy_since)
        self._reader.stop()
        for group in self._groups:
            group.restart(0.0)
        self.writer.refuse_all()
        self._reporter.go_down(reason, heard_at)

    def _show_unpolled(self) -> None:
        for group in self._groups:
            if self._reporter.token and not group.polled:
                group.tracker.mark_unread(status.BAD_NOT_READABLE, time.time_ns())
                group.tracker.repeat()
                self._reporter.flush(group)

    async def _sleep(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        self._idle = loop.create_future()
        timer = None if seconds == math.inf else loop.call_later(seconds, self._wake)
        try:
            await self._idle
        finally:
            self._idle = None
            if timer:
                timer.cancel()

    def _wake(self) -> None:
        """Something may have to go first: end the sleep, or the run of requests that is under way."""
        for group in self._groups:
            group.scan.run_until = 0.0
        if self._idle is not None and not self._idle.done():
            self._idle.set_result(None)
