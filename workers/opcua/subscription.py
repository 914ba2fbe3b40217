"""A scan group, the subscriptions that carry its tags on the server, and the last value of each tag."""

import asyncio
import math
import struct
import time
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from asyncua import ua

from pipeline.model import status
from pipeline.model.driver import Reading
from pipeline.model.tag import Tag
from pipeline.model.types import Mask, Slots
from pipeline.runtime.sender_clock import STEADY_WITHIN
from workers.opcua import backlog, columns, readings
from workers.opcua.backlog import Wait
from workers.opcua.columns import Undated
from workers.opcua.readings import Loss
from workers.opcua.reads import Push, Reader
from workers.opcua.sequence import Message, following
from workers.opcua.session import Codes, Fault, Session, decoding

_MOST_A_MESSAGE = 20_000  # values
_SLACK = 2.0  # seconds past one interval that a message may be overdue before its wait counts as long
_APART = 0.001  # seconds, so that no value is dated before one of the message before
_FULL = (Codes.BadTooManyMonitoredItems, Codes.BadOutOfMemory)


class WatchedGroup:
    """Each row is in one subscription, or is polled, or is still to be placed."""

    def __init__(self, session: Session, tags: Sequence[Tag], period: float, push: Push) -> None:
        self.tags, self.period, self.push = tags, period, push
        self.reader = Reader(session, tags)
        self.last = self.reader.declared.refusals(np.arange(len(tags)), status.BAD_WAITING_FOR_INITIAL_DATA)
        self.unplaced = list(range(len(tags)))
        self.polled: list[int] = []
        self.polling: asyncio.Task[None] | None = None
        self.item_ids, self.queue_sizes = np.zeros((2, len(tags)), np.uint32)  # by row, as the server has set them
        self.unheard: Mask | None = None  # the rows that have had no value since their subscription was lost
        self.unheard_since = math.inf

    def lose(self, rows: Sequence[int], since: float) -> None:
        if self.unheard is None:
            self.unheard, self.unheard_since = np.zeros(len(self.tags), np.bool_), since
        self.unheard[rows], self.unheard_since = True, min(self.unheard_since, since)

    def hear(self, rows: Slots | list[int]) -> None:
        if self.unheard is not None:
            self.unheard[rows] = False
            if not self.unheard.any():
                self.unheard = None


class Subscription:
    def __init__(self, session: Session, group: WatchedGroup, rows: list[int]) -> None:
        self.group, self.rows = group, rows
        self.id = 0  # until all its items exist
        self.expected = 1  # the next sequence number
        self.quiet_for = group.period  # the longest that the server leaves it without a message
        self.heard_at = time.monotonic()
        self.emptied_at = self.heard_at  # when the server last had nothing more to send
        self.caught_up = False  # the server has sent all that it had
        self.refused: dict[int, int] = {}  # the status of each row that has no item
        self.held: list[tuple[Slots, Reading]] | None = None  # what has come while catching up
        self._session, self._timestamps = session, ua.TimestampsToReturn.Source
        self._losing = self._had_timeless = False
        self._declared, self._last = group.reader.declared, group.last

    async def create(self) -> None:
        period, self.id, self.expected = self.group.period, 0, 1
        if self.held is not None:  # what stood still may have changed unseen
            self._last.status[self.rows] = status.BAD_WAITING_FOR_INITIAL_DATA
        keep_alive = math.ceil(1 / period)
        lifetime = max(3 * keep_alive, math.ceil(self._session.settings.replay_window / period))
        asked = ua.CreateSubscriptionParameters(1000 * period, lifetime, keep_alive, _MOST_A_MESSAGE, True)
        body = await self._session.call(ua.CreateSubscriptionRequest(Parameters=asked))
        with decoding():
            new_id, interval, _, keep_alive = struct.unpack_from("<IdII", body)
        self.quiet_for = interval / 1000 * max(keep_alive, 1)
        self.emptied_at = time.monotonic()
        await self.add_items(new_id, self.rows)
        self.id, self.caught_up = new_id, True

    async def add_items(self, subscription_id: int, rows: Sequence[int]) -> None:
        """Rows that it has no room for go back to the group."""
        news: dict[int, int] = {}
        done, spilled = 0, list[int]()
        while done < len(rows) and not spilled:
            codes = await self._create_items(subscription_id, rows[done : done + self._session.limits.items])
            done += len(codes)
            for row, code in codes.items():
                if code in _FULL:
                    spilled.append(row)
                elif not status.is_bad(code):
                    self.refused.pop(row, None)
                elif self.refused.get(row) != code or not self.id:
                    self.refused[row] = news[row] = code
        if gone := {*spilled, *rows[done:]}:
            self.group.unplaced += sorted(gone)
            self.rows = [row for row in self.rows if row not in gone]
            self.refused = {row: code for row, code in self.refused.items() if row not in gone}
        if news:
            row, code = next(iter(news.items()))
            tag, name = self.group.tags[row], ua.StatusCode(ua.UInt32(code)).name
            self._session.log.warning(
                "the server refuses %d tags, the first %s at %s: %s", len(news), tag.name, tag.address, name
            )
            refused = np.array(list(news), np.intp)
            self.group.hear(refused)
            self._deliver(refused, self._declared.refusals(refused, list(news.values())))

    def wait_of(self, message: Message, asked: float | None = None, more: bool = True) -> Wait:
        """Show it every message, in order. `asked` is when its Publish request left, unless it was sent again."""
        now, wall, began = time.monotonic(), time.time_ns(), self.emptied_at
        began = min(began + _APART, now)
        sent = max(self._session.clock.sent(message.published, now), began, asked or began)
        if now - sent <= STEADY_WITHIN:
            sent = now
        if not more:
            self.emptied_at = sent
        long = sent - began > self.quiet_for + self.group.period + _SLACK
        began_at, sent_at = (wall - int((now - moment) * 1e9) for moment in (began, sent))
        return Wait(began_at, sent_at, int(message.published * 1e9) if 0 < message.published < 9e9 else 0, long)

    def take(self, message: Message, wait: Wait) -> bool:
        """The message with the expected number. Returns whether the server's queues have begun to lose values."""
        group, was_losing, self._losing = self.group, self._losing, False
        for body in message.changes:
            with decoding():
                rows, reading, undated = columns.decode_notification(
                    body, len(group.tags), wait.sent, group.reader.texts
                )
            if trace := self._session.keeper.trace:  # the message itself gives only numbers
                names = ", ".join(group.tags[row].name for row in rows[:8]) + ", ..." * (len(rows) > 8)
                trace.note(f"those values of subscription {self.id} are of {names}")
            for turn in readings.in_turns(*self._judge(rows, self._declared.check(rows, reading), undated, wait)):
                self._deliver(*turn)
        self.expected = following(self.expected)
        return self._losing and not was_losing

    def release(self) -> None:
        """Ends catching up: pushes the values that stood still, then what was missed."""
        held, self.held = self.held or [], None
        still = np.zeros(len(self.group.tags), np.bool_)
        still[self.rows] = self._last.status[self.rows] != status.BAD_WAITING_FOR_INITIAL_DATA
        for rows, _ in held:
            still[rows] = False
        self.group.push(rows := still.nonzero()[0], readings.take(self._last, rows))
        for rows, reading in held:
            self.group.push(rows, reading)

    async def ask_for_server_times(self) -> None:
        """Only once values have come with no time, since they make every message a third longer."""
        self._timestamps, most = ua.TimestampsToReturn.Both, self._session.limits.items
        rows = [row for row in self.rows if row not in self.refused]
        for at in range(0, len(rows), most):
            items = [
                ua.MonitoredItemModifyRequest(int(self.group.item_ids[row]), self._parameters(row))
                for row in rows[at : at + most]
            ]
            asked = ua.ModifyMonitoredItemsParameters(self.id, self._timestamps, items)
            with suppress(Fault):  # its values are then dated by their messages
                await self._session.call(ua.ModifyMonitoredItemsRequest(Parameters=asked))

    @property
    def lacks_times(self) -> bool:
        return self._had_timeless and self._timestamps != ua.TimestampsToReturn.Both

    def _judge(
        self, rows: Slots, reading: Reading, undated: Undated | None, wait: Wait
    ) -> tuple[Slots, Reading, Loss | None]:
        """Dates the values that have no source time, and finds what was lost."""
        group, timeless = self.group, backlog.date(reading, undated, wait) if undated else rows[:0]
        self._had_timeless |= bool(len(timeless) and (reading.status[timeless] < status.BAD).any())
        if not (wait.long or group.unheard is not None or np.count_nonzero(reading.status)):
            return rows, reading, None
        lost, since = backlog.overflowed(reading), wait.began
        self._losing |= bool(lost.any())
        if wait.long:
            full = backlog.in_full_queues(rows, group.queue_sizes)
            full &= self._last.status[rows] != status.BAD_WAITING_FOR_INITIAL_DATA  # making many items takes long
            doubted, kept = full | np.isin(rows, rows[timeless]), backlog.datable(rows, timeless)
            self._losing |= bool(len(kept) < len(rows) or full.any())
            rows, reading = rows[kept], readings.take(reading, kept)
            lost = lost[kept] | (doubted[kept] & backlog.firsts(rows))
        if group.unheard is not None and (unheard := group.unheard[rows]).any():
            lost |= unheard & backlog.firsts(rows)
            since = min(since, time.time_ns() - int((time.monotonic() - group.unheard_since) * 1e9))
            group.hear(rows)
        if not lost.any():
            return rows, reading, None
        if undated is None and self._session.settings.time == "source":
            since = backlog.by_source_clock(since, wait)
        return rows, reading, Loss(lost, since)

    def _deliver(self, rows: Slots, reading: Reading) -> None:
        readings.store(self._last, rows, reading)
        if self.held is None:
            self.group.push(rows, reading)
        else:
            self.held.append((rows, reading))

    async def _create_items(self, subscription_id: int, rows: Sequence[int]) -> dict[int, int]:
        """The result for each of the rows, or for the first of them if the server takes fewer at once."""
        tags = self.group.tags
        codes = dict.fromkeys(rows, status.BAD_NODE_ID_UNKNOWN)
        nodes = {row: node for row in rows if (node := self._session.node_of(tags[row].address)) is not None}
        if not nodes:
            return codes
        items = [
            ua.MonitoredItemCreateRequest(
                ua.ReadValueId(node, ua.AttributeIds.Value), ua.MonitoringMode.Reporting, self._parameters(row)
            )
            for row, node in nodes.items()
        ]
        asked = ua.CreateMonitoredItemsParameters(subscription_id, self._timestamps, items)
        request = ua.CreateMonitoredItemsRequest(Parameters=asked)
        try:
            results = await self._session.results(request, ua.MonitoredItemCreateResult, len(items))
        except Fault as fault:
            if self._session.narrow("items", fault, len(items)) or (fault.code in _FULL and len(items) > 1):
                return await self._create_items(subscription_id, rows[: len(rows) // 2])
            return codes | dict.fromkeys(nodes, fault.code)
        self.group.item_ids[list(nodes)] = [result.MonitoredItemId for result in results]
        self.group.queue_sizes[list(nodes)] = [result.RevisedQueueSize for result in results]
        return codes | {row: result.StatusCode.value for row, result in zip(nodes, results, strict=True)}

    def _parameters(self, row: int) -> ua.MonitoringParameters:
        options = {"SamplingInterval": 1000 * self.group.period, "QueueSize": self._session.settings.queue_size}
        return ua.MonitoringParameters(ClientHandle=columns.FIRST_HANDLE + row, DiscardOldest=True, **options)
