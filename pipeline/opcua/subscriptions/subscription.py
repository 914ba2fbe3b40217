"""Subscriptions, and the Publish requests that they answer (OPC 10000-4, 5.13.1).

Keep-alive and lifetime are kept as times, not counted in cycles, so an idle subscription sleeps until one is due.

A client that asks for the shortest interval wants no delay. Its cycles follow its changes in place of a fixed grid, at
the same average rate.
"""

import asyncio
import math
import struct
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from asyncua import ua

from pipeline.opcua.encoding.packing import DataValues, Packed, no_variants, pack
from pipeline.opcua.encoding.wire import EMPTY, INT32, ticks_now
from pipeline.opcua.sessions import Request, Session
from pipeline.opcua.subscriptions import wire
from pipeline.opcua.subscriptions.coalescer import Coalescer, Timer
from pipeline.opcua.subscriptions.engine import ItemEngine
from pipeline.opcua.subscriptions.event_items import EVENT_FIELDS, EventItems
from pipeline.opcua.subscriptions.memory import MAX_UNACKNOWLEDGED, Queues, Retransmission, SessionMemory
from pipeline.opcua.subscriptions.queues import OVERFLOW, ROW_BYTES
from pipeline.runtime.turns import TURN, next_turn

MIN_INTERVAL, MAX_INTERVAL = 0.01, 3600.0
_PACE = 0.97  # of the shortest interval, so that cycles that fell behind polls of the same rate catch up
MAX_ORPHAN_SECONDS = 300.0  # how long a subscription without a session waits to be transferred
MAX_PUBLISH_REQUESTS = 128  # of one session
_MAX_RESULT_BYTES = 1 << 16  # of the acknowledgements of all those
MAX_MESSAGE_BYTES = 2 << 20
_AT_ONCE = 0.0005  # seconds for one session's messages, after which it stands in line with other long work
_OVERHEAD = 256 + 4 * MAX_UNACKNOWLEDGED  # of a PublishResponse
_Ids, _Codes = ua.ObjectIds, ua.StatusCodes


class Subscription:
    def __init__(
        self,
        number: int,
        key: int,
        session: Session,
        memory: SessionMemory,
        parts: tuple[ItemEngine, Coalescer, EventItems],
        end: Callable[["Subscription", int], None],
    ) -> None:
        self.id, self.key = number, key
        self.publish_queue: PublishQueue | None = None
        self.session = session  # the last one, if it has none
        self.identity = session.identity  # whose rights its items were checked against
        self.edits = 0  # calls in progress; a client must get its results before values for their items
        self._engine, self._coalescer, self._events = parts
        self._expire = end
        self.memory = memory
        self.queues = Queues(self._engine.items, key, memory, self.wake)
        self.sent = Retransmission(memory)
        self.timer = Timer(self._tick)
        self.item_count = 0
        self.notifications = 0  # sent so far
        self.enabled = True
        self.refreshing = False
        self.interval, self.keep_alive_count, self.lifetime_count = 1.0, 1, 3
        self.max_notifications = self.priority = 0
        self.sequence = 1  # of the next message
        self.used = self._began = self.last_sent = time.monotonic()
        self._greeted = False
        self._paced = 0.0  # when the next cycle would be due, had none been early

    def configure(self, milliseconds: float, lifetime: int, keep_alive: int, most: int, priority: int) -> bytes:
        """Returns the revised values."""
        milliseconds = min(milliseconds, 1000 * MAX_INTERVAL) if milliseconds > 0 else 0
        milliseconds = max(milliseconds, 1000 * MIN_INTERVAL)
        self.interval = milliseconds / 1000
        longest = int(MAX_INTERVAL / self.interval)
        self.keep_alive_count = max(1, min(keep_alive or 3, longest))
        self.lifetime_count = max(3 * self.keep_alive_count, min(lifetime, longest))
        self.max_notifications, self.priority = most, priority
        self._began = time.monotonic()
        self.timer.cancel()
        self.timer.no_later_than(self._began + self.interval)
        return struct.pack("<dII", milliseconds, self.lifetime_count, self.keep_alive_count)

    @property
    def has_news(self) -> bool:
        return self.enabled and not self.edits and bool(self.queues.ready)

    def wake(self) -> None:
        """Run the next publishing cycle."""
        if self.has_news and self.publish_queue and self not in self.publish_queue.late:
            # A change that the coalescer held back belongs to the cycle in which it came, unless that has been sent.
            came = max(min(time.monotonic(), self._coalescer.held_since), self.last_sent)
            eager = self.interval == MIN_INTERVAL
            self.timer.no_later_than(max(came, self._paced - self.interval) if eager else self._cycle_after(came))

    def attach(self, publish_queue: "PublishQueue | None") -> None:
        if self.publish_queue:
            self.publish_queue.late.pop(self, None)
            del self.publish_queue.subscriptions[self.id]
        self.publish_queue, self.used, self._greeted = publish_queue, time.monotonic(), False
        if publish_queue:
            publish_queue.subscriptions[self.id] = self
            self.session = publish_queue.session
        self.timer.no_later_than(self._cycle_after(self.used) if publish_queue else self._end())

    def close(self) -> None:
        self.timer.cancel()
        self.queues.close()
        self.sent.close()

    def answer(self, room: int) -> list[Packed]:
        """A PublishResponse up to its results: notifications if there are any, else a keep-alive."""
        self._greeted, self.last_sent = True, time.monotonic()
        if self.has_news:
            room = max(ROW_BYTES, room - _OVERHEAD)
            popped = self.queues.ready.pop(self.max_notifications or room, min(room, MAX_MESSAGE_BYTES))
            self.queues.shrunk()
            parts = message(self.sequence, self._encode(popped, room))
            self.sent.keep(self.sequence, parts)
            self.notifications += sum(map(len, popped))
            self.sequence = self.sequence % 0xFFFFFFFF + 1
        else:
            parts = message(self.sequence, [])
        self.timer.no_later_than(self._keep_alive_time())
        return [publish_head(self.id, list(self.sent.messages), self.has_news), *parts]

    def _tick(self) -> None:
        now = time.monotonic()
        if self.publish_queue:
            self.publish_queue.drop_timed_out(now)
        if now >= self._end():
            self._expire(self, _Codes.BadTimeout)
            return
        if self.publish_queue:
            self._coalescer.flush()
            if self.has_news or not self._greeted or now >= self._keep_alive_time():
                if self.has_news and self not in self.publish_queue.late:
                    self._paced = max(self._paced, now) + _PACE * MIN_INTERVAL
                self.publish_queue.late.setdefault(self, now)
                self.timer.cancel()  # the flush may have asked for a cycle that this one makes needless
                self.publish_queue.serve()
            if self not in self.publish_queue.late:
                self.timer.no_later_than(self._keep_alive_time())
        self.timer.no_later_than(self._end())

    def _cycle_after(self, when: float) -> float:
        return self._began + (math.floor((when - self._began) / self.interval) + 1) * self.interval

    def _keep_alive_time(self) -> float:
        return self._cycle_after(self.last_sent + (self.keep_alive_count - 1) * self.interval)

    def _end(self) -> float:
        lifetime = self.lifetime_count * self.interval
        if not self.publish_queue:
            return self.used + min(lifetime, MAX_ORPHAN_SECONDS)
        return (time.monotonic() if self.publish_queue.requests else max(self.used, self.publish_queue.used)) + lifetime

    def _encode(self, popped: list[DataValues], room: int) -> list[list[Packed]]:
        items, notifications = self._engine.items, []
        events: list[bytes] = []
        changes: list[Packed] = []
        count, has_events = 0, False
        for values in popped:
            if values.encoded is not None:
                if len(values) == 1 and len(values.encoded[0]) > room:
                    lost = OVERFLOW if values.types[0] == EVENT_FIELDS else _Codes.BadEncodingLimitsExceeded
                    values = replace(values, status=np.array([lost], np.uint32), encoded=no_variants(1))
                if np.count_nonzero(of_events := values.types == EVENT_FIELDS):
                    events += self._encode_events(values.take(of_events))
                    values, has_events = values.take(~of_events), True
            changes.append(pack(values, items.timestamps[values.where], items.handle[values.where]))
            count += len(values)
        if has_events:
            body = INT32.pack(len(events)), b"".join(events)
            notifications.append(wire.notification(_Ids.EventNotificationList_Encoding_DefaultBinary, *body))
        if count:
            changes = [INT32.pack(count), *changes, EMPTY]
            notifications.append(wire.notification(_Ids.DataChangeNotification_Encoding_DefaultBinary, *changes))
        return notifications

    def _encode_events(self, values: DataValues) -> list[bytes]:
        assert values.encoded is not None
        items, events = self._engine.items, []
        for row, status, fields in zip(values.keys.tolist(), values.status.tolist(), values.encoded, strict=True):
            lists = [fields]
            if status & OVERFLOW:
                lists.insert(0 if items.discard_oldest[row] else 1, self._events.overflow_fields(row))
            events += [struct.pack("<I", items.handle[row]) + fields for fields in lists if fields]
        return events


class PublishQueue:
    """A session's subscriptions, and the Publish requests that they share."""

    def __init__(self, session: Session, coalescer: Coalescer) -> None:
        self.session, self._coalescer = session, coalescer
        self.subscriptions: dict[int, Subscription] = {}
        self.late: dict[Subscription, float] = {}  # those that wait for a request and since when, longest first
        self.requests: deque[tuple[Request, bytes]] = deque()  # each with the results of its acknowledgements
        self.used = time.monotonic()  # when it last had a request
        self._result_bytes = 0
        self._spent = 0.0  # on messages, since the event loop last looked at its sockets
        self._in_line = False
        self._farewells: deque[list[Packed]] = deque(maxlen=MAX_PUBLISH_REQUESTS)

    def publish(self, request: Request, results: bytes) -> None:
        self.requests.append((request, results))
        self._result_bytes += len(results)
        while len(self.requests) > MAX_PUBLISH_REQUESTS or self._result_bytes > _MAX_RESULT_BYTES:
            self._next_request()[0].fail(_Codes.BadTooManyPublishRequests)
        self.serve()

    def farewell(self, subscription: Subscription, status: int) -> None:
        """Tell the client why a subscription has left the session."""
        change = wire.notification(_Ids.StatusChangeNotification_Encoding_DefaultBinary, struct.pack("<IB", status, 0))
        self._farewells.append([publish_head(subscription.id, [], False), *message(subscription.sequence, [change])])
        self.serve()

    def serve(self, allowed: float = _AT_ONCE) -> None:
        if self._in_line:
            return
        if self.late and self.requests:
            self._coalescer.flush()
            self.drop_timed_out(time.monotonic())
        while self.requests and (self._farewells or self.late) and not self.session.congested:
            if self._spent > allowed:
                self._in_line = True
                next_turn(self._take_turn)
                return
            if not self._spent:
                asyncio.get_running_loop().call_soon(self._rest)
            began = time.thread_time()
            request, results = self._next_request()
            parts = self._farewells.popleft() if self._farewells else self._answer(len(results))
            request.reply(*parts, results)
            self._spent += time.thread_time() - began
        if not self.subscriptions and not self._farewells:
            self.refuse_all(_Codes.BadNoSubscription)

    def _rest(self) -> None:
        self._spent = 0.0

    def _take_turn(self) -> None:
        self._in_line = False
        self.serve(TURN)

    def refuse_all(self, status: int) -> None:
        while self.requests:
            self._next_request()[0].fail(status)

    def cancel(self, handle: int) -> int:
        """Fail the requests that have this handle, and count them."""
        cancelled = [entry for entry in self.requests if entry[0].handle == handle]
        for entry in cancelled:
            self.requests.remove(entry)
            self._result_bytes -= len(entry[1])
            entry[0].fail(_Codes.BadRequestCancelledByClient)
        return len(cancelled)

    def forget_requests(self) -> None:
        while self.requests:
            self._next_request()

    def drop_timed_out(self, now: float) -> None:
        while self.requests and 0 < self.requests[0][0].timeout_hint < now - self.requests[0][0].received:
            self._next_request()[0].fail(_Codes.BadTimeout)

    def _next_request(self) -> tuple[Request, bytes]:
        self.used = time.monotonic()
        self._result_bytes -= len(self.requests[0][1])
        return self.requests.popleft()

    def _answer(self, taken: int) -> list[Packed]:
        subscription = max(self.late, key=lambda late: late.priority)
        del self.late[subscription]
        parts = subscription.answer(self.session.max_response - taken)
        if subscription.has_news:
            self.late[subscription] = subscription.last_sent
        return parts


def publish_head(subscription_id: int, available: list[int], more: bool) -> bytes:
    return struct.pack(f"<Ii{len(available)}I?", subscription_id, len(available), *available, more)


def message(sequence: int, notifications: list[list[Packed]]) -> list[Packed]:
    """A NotificationMessage, in parts."""
    head = struct.pack("<Iqi", sequence, ticks_now(), len(notifications))
    return [head, *(part for notification in notifications for part in notification)]
