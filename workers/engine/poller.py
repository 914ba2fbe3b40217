"""Reads a device's scan groups at their rates, a request at a time, and probes it between slow polls."""

import asyncio
import math
from collections.abc import Callable, Sized
from time import monotonic, time_ns

from pipeline.device_io.connection import Connection
from pipeline.device_io.whole import make_whole, read_whole
from pipeline.model.driver import LinkError
from workers.engine import schedule
from workers.engine.freshness import REQUESTS_A_LOSS
from workers.engine.group import Group
from workers.engine.reporter import Reporter
from workers.engine.schedule import EARLY

_HELD_AT_MOST = 1_000_000_000  # nanoseconds that a value waits for the rest of its pass, to share a frame with it
_LONGEST_RUN = 0.05  # seconds in which a scan makes requests and tells of none
_BETWEEN_DOUBTS = 1.0  # seconds between the probes that closed connections cause
_BETWEEN_OVERLOAD_LINES = 3600.0
OUT_OF_DATE = "it leaves so many requests unanswered that its values are out of date; check the device and its link"


class Poller:
    def __init__(self, connection: Connection, reporter: Reporter, writes: Sized, come_up: Callable[[], None]) -> None:
        self._connection, self._reporter, self._writes, self._come_up = connection, reporter, writes, come_up
        self._groups: list[Group] = []  # fastest first
        self._unproven: set[Group] = set()  # not yet read since the device was lost
        self._asking: Group | None = None  # its pass is not at a yield
        self._last_used = 0.0  # by a poll or a probe, from which the next probe is timed
        self._lost_replies = 0  # the connection's count, as last seen. Writes between a pass's requests add to it
        self._next_overload_line = 0.0

    @property
    def proven(self) -> bool:
        """A device that always fails on one request is not, and so must still back off."""
        return not self._unproven

    def follow(self, groups: list[Group]) -> None:
        self._groups = groups
        self._unproven.intersection_update(groups)

    async def start(self) -> None:
        self._unproven, self._last_used = set(self._groups), monotonic()
        if not self._groups:
            self._come_up()

    def heard_at(self, busy_since: float) -> float:
        """A value holds until the request that goes unanswered."""
        return max([busy_since, *(group.served_at for group in self._groups)])

    def stop(self) -> None:
        for group in self._groups:
            group.busy_times.clear()  # whatever was slow may be what failed
            group.freshness.end()

    def fresh_for(self) -> float:
        """Seconds until the device's troubles have kept some values unread for too long."""
        settings, setbacks = self._connection.settings, self._connection.setbacks
        deadlines = (each.freshness.deadline(settings, max(each.size, each.made), setbacks) for each in self._groups)
        return min(deadlines, default=math.inf) - monotonic()

    def relearn_durations(self) -> None:
        for group in self._groups:
            group.freshness.relearn()

    def resend(self) -> None:
        """Values are read afresh, so that none is older than the request."""
        for group in self._groups:
            group.restart(monotonic())

    def tick(self) -> None:
        """Once a second. What a long pass has read is served by a timer, since the pass may be waiting for anything."""
        for group in self._groups:
            if group.requests is not None and group.scan.readable_early and self._reporter.token:
                self._catch_up(group)
                if group.replies:
                    left = min(group.replies[0][1] + _HELD_AT_MOST - time_ns(), _HELD_AT_MOST)
                    asyncio.get_running_loop().call_later(max(left, 0) / 1e9, self._serve_early, group, group.requests)

    def _serve_early(self, group: Group, requests: object) -> None:
        if group.requests is not requests:
            return
        if group is self._asking and not group.scan.readable_waiting:
            group.replies_overdue = True
        else:
            self._serve(group)

    def _serve(self, group: Group) -> None:
        self._catch_up(group)
        group.take_replies()
        self._reporter.flush(group)

    def _catch_up(self, group: Group) -> None:
        group.scan.catch_up()
        self._take_earlier(group)

    async def work(self) -> float:
        """Do the next thing that is due. Returns how long there is nothing to do."""
        connection, groups, now = self._connection, self._groups, monotonic()
        group = schedule.choose(groups, now)
        probe, closed = connection.settings.probe, connection.why_closed is not None
        if group is not None:
            if closed:
                await connection.reopen()
            await self._poll(group, now)
            return 0.0
        if closed and connection.uses:  # a device that has gone for good shows it at once
            await connection.reopen()
            return 0.0
        # A device that closes an unused connection may be one that accepts connections and does nothing else.
        probe_at = math.inf if probe is None else self._last_used + (min(probe, _BETWEEN_DOUBTS) if closed else probe)
        if probe_at - now <= EARLY:
            await self._probe()
            return 0.0
        due = groups[0].due if len(groups) == 1 else min((each.due for each in groups), default=math.inf)
        return min(probe_at, due) - now

    async def _poll(self, group: Group, now: float) -> None:
        """Make requests of one group until it is read, or something else must go first."""
        if group.requests is None:
            group.requests, group.started = group.scan.requests(), now
            self._lost_replies, group.setbacks_at_start = self._connection.lost_replies, self._connection.setbacks
        connection, writes, requests, replies = self._connection, self._writes, group.requests, group.replies
        scan, made = group.scan, 0
        try:
            self._asking = group
            self._allow_run(group, now)
            async for rows in requests:
                made += 1
                connection.uses += 1
                if group.requests is not requests:
                    return
                if scan.earlier:
                    self._take_earlier(group)
                if lost := connection.lost_replies - self._lost_replies:
                    self._lost_replies += lost
                    self._count_losses(group, lost, group.made + made)
                if rows is not None:
                    replies.append((rows, scan.replied_at or time_ns()))
                if group.replies_overdue:
                    self._serve(group)
                group.served_at = monotonic()
                if writes or schedule.choose(self._groups, group.served_at) is not group:
                    return
                self._allow_run(group, group.served_at)
        finally:
            self._asking = None
            self._reporter.counters.count("requests", made)
            ended = monotonic()
            group.made += made
            group.busy += ended - now
            if made:
                self._last_used = ended
        if group.requests is not requests:
            return
        reading = group.scan.reading()
        if pieced := group.scan.pieced_rows():
            reading = await make_whole(connection.link, group.tags, group.scan, reading, group.whole_strings)
            if group.requests is not requests:
                return
            replies += [(slice(row, row + 1), time_ns()) for row in pieced]
        if not self._reporter.token:
            self._come_up()
        group.take_pass(reading, time_ns())
        self._reporter.flush(group)
        self._finish(group)

    def _take_earlier(self, group: Group) -> None:
        earlier, group.scan.earlier = group.scan.earlier, ()
        group.replies += earlier
        group.made += len(earlier)
        self._connection.uses += len(earlier)
        self._reporter.counters.count("requests", len(earlier))

    def _allow_run(self, group: Group, now: float) -> None:
        until = 0.0 if self._writes else now + _LONGEST_RUN
        if len(self._groups) > 1:
            until = min(until, schedule.chosen_until(self._groups, group))
        group.scan.run_until = until

    def _count_losses(self, group: Group, count: int, made: int) -> None:
        """Each read may succeed in the end, while the timeouts between them leave the other tags long unread."""
        group.lost += count
        lost = group.lost + group.lost_before
        if lost > 2 * self._connection.settings.attempts + max(group.size, made) // REQUESTS_A_LOSS:
            raise LinkError(OUT_OF_DATE)

    def _finish(self, group: Group) -> None:
        now = monotonic()
        group.duration, group.size = now - group.started, group.made or 1
        group.busy_times.append(group.busy)
        group.freshness.note_pass(group.started, group.duration, group.setbacks_at_start)
        group.lost_before = group.lost
        group.end_pass()
        group.due, missed = schedule.next_due(group.due, group.period, now + EARLY)
        tightest = group if len(self._groups) == 1 else max(self._groups, key=lambda each: each.duration / each.period)
        self._reporter.counters.cycle(tightest.duration, tightest.period, missed)
        self._unproven.discard(group)
        judged = missed and now > self._next_overload_line and len(group.busy_times) == group.busy_times.maxlen
        if judged and (overload := schedule.overload(self._groups)):
            self._next_overload_line = now + _BETWEEN_OVERLOAD_LINES
            self._connection.log.warning("%s", overload)

    async def _probe(self) -> None:
        connection = self._connection
        if connection.why_closed is not None:
            await connection.reopen()
        if await connection.link.send_probe():
            connection.uses += 1
            self._reporter.counters.count("requests", 1)
        elif self._groups:
            # Reading can have an effect, such as clearing a counter, so the value is served as that of any poll.
            group, row = next(
                ((group, row) for group in self._groups if (row := group.tracker.simplest_good_row()) is not None),
                (self._groups[0], 0),
            )
            reading = await read_whole(connection.link, [group.tags[row]])
            connection.uses += 1
            self._reporter.counters.count("requests", 1)
            group.take_apart([row], reading, time_ns())
            self._reporter.flush(group)
        self._last_used = monotonic()
