"""Keeps the scan groups of a device that reports changes by itself subscribed."""

import math
import time
from collections.abc import Callable
from functools import partial

from pipeline.device_io.connection import Connection
from pipeline.model.driver import Closed, LinkError, Reading, StreamingLink
from pipeline.model.types import Slots
from pipeline.runtime.tracing import span
from workers.engine.group import Group
from workers.engine.reporter import Reporter

_SOUND_LIFE = 1.0  # seconds; a connection that is closed sooner has failed, unless each group had its values
_BETWEEN_CONNECTS = 0.5


class Streamer:
    proven = True

    def __init__(
        self, connection: Connection, link: StreamingLink, reporter: Reporter, come_up: Callable[[], None]
    ) -> None:
        self._connection, self._link, self._reporter, self._come_up = connection, link, reporter, come_up
        self._groups: list[Group] = []
        self._subscribed: list[Group] = []
        self._subscribed_on: int | None = None  # the number of the connection; None while the device is lost
        self._awaited: set[Group] = set()  # they have had no values on this connection
        self._failures = 0  # connections in a row
        self._cut_short = False  # it was closed while subscribing

    def follow(self, groups: list[Group]) -> None:
        self._groups = groups

    async def start(self) -> None:
        self._subscribed, self._subscribed_on = self._groups, self._connection.number
        self._awaited, self._cut_short = set(self._groups), True
        for group in self._subscribed:
            with span("subscribe", device=self._connection.device, items=len(group.tags), succeeded=0) as outcome:
                await self._link.subscribe(group.tags, group.period, partial(self._take, group))
                outcome["succeeded"] = len(group.tags) - group.tracker.refused()
        self._cut_short = False
        self._come_up()

    def heard_at(self, busy_since: float) -> float:
        return self._link.heard_at() or busy_since

    def stop(self) -> None:
        self._subscribed_on, self._failures = None, 0

    def resend(self) -> None:
        for group in self._groups:
            group.tracker.repeat()
            self._reporter.flush(group)

    async def work(self) -> float:
        """Subscribe again if the connection or the groups have changed. Returns how long there is nothing to do."""
        connection = self._connection
        if connection.why_closed is not None:
            age = time.monotonic() - connection.opened_at
            if age < _BETWEEN_CONNECTS:
                return _BETWEEN_CONNECTS - age
            unsubscribed = self._cut_short or self._subscribed_on != connection.number
            self._failures = self._failures + 1 if unsubscribed or (self._awaited and age < _SOUND_LIFE) else 0
            if self._failures >= connection.settings.attempts:
                raise LinkError(connection.why_closed)
            await connection.reopen()
        elif self._subscribed_on != connection.number:
            try:
                await self.start()
            except Closed as error:
                connection.closed(str(error))
        elif self._subscribed != self._groups:
            with span("unsubscribe", device=connection.device, items=1, succeeded=1):
                await connection.reopen()
        else:
            return math.inf
        return 0.0

    def _take(self, group: Group, rows: Slots, reading: Reading) -> None:
        if self._subscribed_on is not None and not group.retired:
            self._come_up()
            self._connection.uses += 1
            self._awaited.discard(group)
            if reading.missed_since is None:
                group.tracker.update(reading, time.time_ns(), rows)
            else:
                self._take_after_loss(group, rows, reading, reading.missed_since)
            self._reporter.flush(group)
            self._reporter.counters.count("cycles", 1)

    def _take_after_loss(self, group: Group, rows: Slots, reading: Reading, since: int) -> None:
        """A Bad tag is in a gap already. One with the same value and time as before has missed nothing."""
        tracker = group.tracker
        held = tracker.with_values(rows)
        tracker.show_next_change(held.tolist())  # only a value ends the gap
        tracker.update(reading, time.time_ns(), rows)
        self._reporter.tell_missed(group, since, held[tracker.dirty[held]])
