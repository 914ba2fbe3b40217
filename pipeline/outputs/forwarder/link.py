"""The forwarder's end of the rings: it hands what comes to the intake, watches the publisher, and sends writes."""

import asyncio
import itertools
import logging
import math
import pickle
import time
from collections.abc import Sequence

from pipeline.model import status
from pipeline.model.access import Identity
from pipeline.model.batch import Batch
from pipeline.model.records import Gap
from pipeline.outputs.forwarder.frames import LAYOUT_BITS, Caught, Closed, Joiner, Kind, Opened, Write, Written
from pipeline.outputs.forwarder.intake import Intake
from pipeline.ring.counters import BEAT_EVERY, Counters
from pipeline.ring.frames import decode_values
from pipeline.ring.pause import PauseDetector
from pipeline.ring.ring import Consumer, Frame, Producer, RingPair, silence

log = logging.getLogger(__name__)

GATHER = 0.02  # seconds between two looks at a busy ring. The first record after a quiet time is taken at once.
FROZEN_AFTER = 4.5 * BEAT_EVERY
_PUBLISHER = 0  # its row in the counters block
_IN_FLIGHT = 10**9  # nanoseconds for which a value may be on its way to an empty ring
_ANSWER_WITHIN = 600.0  # seconds; a write is answered long before, unless the publisher fails in an unforeseen way


class Link:
    def __init__(self, rings: RingPair, counters: Counters, pauses: PauseDetector) -> None:
        self.opened = asyncio.Event()  # the current values have come
        self._rings, self._counters, self._pauses = rings, counters, pauses
        self._stream = Consumer(rings.values, rings.wake_publisher)
        self._writes = Producer(rings.commands, rings.wake_publisher)
        self._heartbeat = counters.heartbeat(_PUBLISHER)
        self._joiner = Joiner()
        self._intake: Intake | None = None
        self._publishing = self._opening = self._on_request = self._was_silent = False
        self._heard = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._requests = itertools.count(time.monotonic_ns())  # an earlier forwarder's may still be answered
        self._asked: dict[int, asyncio.Future[list[int] | None]] = {}

    def start(self, intake: Intake) -> None:
        self._intake = intake
        self._stream.ask_for_resend()
        self._look()

    def stop(self) -> None:
        self.catch_up()
        if self._timer:
            self._timer.cancel()
        asyncio.get_running_loop().remove_reader(self._rings.wake_worker)
        self._end_publishing()

    def catch_up(self) -> None:
        self._drain()
        self._notice_silence()

    def tick(self) -> None:
        if self._intake:
            self.catch_up()
            until = self._counters.forwarded_until
            until.store(max(until.load(), time.time_ns() - _IN_FLIGHT))

    async def write(self, identity: Identity, writes: Sequence[tuple[str, object]], asked: float) -> list[int]:
        if not self._publishing:
            return [status.BAD_NO_COMMUNICATION] * len(writes)
        request = next(self._requests)
        message = pickle.dumps(Write(request, identity, list(writes), self._pauses.earliest(asked)))
        if not self._writes.push(Kind.MESSAGE, 0, [message]):
            too_large = len(message) > self._writes.capacity // 2
            return [status.BAD_REQUEST_TOO_LARGE if too_large else status.BAD_RESOURCE_UNAVAILABLE] * len(writes)
        answer = self._asked[request] = asyncio.get_running_loop().create_future()
        try:
            await asyncio.wait([answer], timeout=_ANSWER_WITHIN)
        finally:
            del self._asked[request]
        return (answer.result() if answer.done() else None) or [status.BAD_TIMEOUT] * len(writes)

    def _woken(self) -> None:
        asyncio.get_running_loop().remove_reader(self._rings.wake_worker)
        self._look()

    def _look(self) -> None:
        loop = asyncio.get_running_loop()
        silence(self._rings.wake_worker)
        if self._stream.empty:
            loop.add_reader(self._rings.wake_worker, self._woken)
        else:
            self._timer = loop.call_later(0 if self._stream.wants_room.load() else GATHER, self._look)
        self.catch_up()

    def _notice_silence(self) -> None:
        now, age = time.monotonic(), self._heartbeat.age()
        if self._was_silent and age < FROZEN_AFTER:  # it beats only once it has caught up with the workers
            self._was_silent = False
            self._stream.ask_for_resend()
        # If we stood still ourselves, the whole box may have.
        is_frozen = min(age, now - self._heard) > FROZEN_AFTER and self._pauses.earliest(now) == now
        if self._publishing and self._intake and (is_frozen or age == math.inf):
            self._drain()
            self._end_publishing()
            self._was_silent = True
            self._intake.interrupt(self._counters.recorded_until.load())

    def _end_publishing(self) -> None:
        self._publishing = False
        for answer in self._asked.values():
            if not answer.done():
                answer.set_result(None)

    def _drain(self) -> None:
        intake = self._intake
        if intake is None or self._stream.empty:
            return
        frames, since = self._stream.pop(self._stream.capacity), self._counters.forwarded_until.load()
        self._counters.forwarded_until.store(time.time_ns())
        self._heard = time.monotonic()
        try:
            self._take(intake, frames)
        except Exception:
            log.exception("the forwarder could not take some records, so the outputs will have a gap")
            self._was_silent = True
            intake.interrupt(since)

    def _take(self, intake: Intake, frames: list[Frame]) -> None:
        batches: list[Batch] = []
        for frame in filter(None, map(self._joiner.join, frames)):
            self._publishing = True
            if frame.kind > Kind.TIMED_VALUES:
                intake.take_values(batches, self._on_request)
                batches = []
                self._take_other(intake, frame)
            elif frame.device == intake.layout_id & LAYOUT_BITS:
                batches.append(decode_values(frame.kind, frame.values, frame.payload))
        intake.take_values(batches, self._on_request)

    def _take_other(self, intake: Intake, frame: Frame) -> None:
        if frame.kind == Kind.LAYOUT:
            intake.take_layout(frame.payload)
            return
        match pickle.loads(frame.payload):
            case list(events):
                for event in events:
                    intake.take_alarm(event)
            case Gap(since=None) if self._opening:
                pass  # the answer to our request, or the gateway's start, of which the ledger knows more
            case Gap() as gap:
                intake.take_gap(gap)
            case Written(request, statuses) if (answer := self._asked.get(request)) and not answer.done():
                answer.set_result(statuses)
            case Opened(new_publisher, on_request):
                if new_publisher:
                    self._end_publishing()
                self._opening, self._on_request, self._was_silent = True, on_request, False
                intake.present.alarms.clear()
            case Caught():
                self._opening = self._on_request = False
                self.opened.set()
            case Closed():
                self._end_publishing()
                intake.close()
