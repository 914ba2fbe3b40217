"""The only part that runs in the publisher: it writes the record stream into the ring, and takes the outputs' writes.

It never waits for the forwarder. What does not fit waits in memory, up to a bound. Past that, records are counted and
dropped until the forwarder has caught up, and the stream then goes on with a gap.
"""

import asyncio
import logging
import pickle
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.config.plan import Plan
from pipeline.model.records import AlarmChanged, AlarmEvent, Gap, GapCause, Record, TagList, TagsChanged, Values
from pipeline.model.types import Mask, Objects
from pipeline.outputs.forwarder.frames import LAYOUT_BITS, Caught, Closed, Kind, Opened, Piece, Write, Written, pieces
from pipeline.publisher.hub import Commit, Hub, ReloadDiff, Surface
from pipeline.publisher.stream import tag_list
from pipeline.publisher.timeline import STEP
from pipeline.ring.frames import encode_values
from pipeline.ring.ring import Consumer, Producer, RingPair, silence
from pipeline.runtime.tasks import Tasks

log = logging.getLogger(__name__)

MAX_WAITING = 2**25  # bytes
_PIECE_BYTES = 1000  # that a waiting piece takes beside its payload
_ALARMS_AT_ONCE = 256
_STOP_WITHIN = 2.0  # seconds


class _Prepared(NamedTuple):
    names: Objects
    plan: Plan
    wanted: Mask
    layout: list[bytes]  # in pieces
    layout_bits: int


class Forwarding(Surface):
    def __init__(self, hub: Hub, rings: RingPair) -> None:
        super().__init__(hub)
        self._rings = rings
        self._stream = Producer(rings.values, rings.wake_worker)
        self._writes = Consumer(rings.commands, rings.wake_worker)
        self._subscribed = self._opening = False
        self._prepared: deque[_Prepared] = deque(maxlen=2)  # for this plan, and for the one that a reload prepares
        self._layout_bits = 0
        self._waiting: deque[Piece] = deque()
        self._waiting_bytes = 0
        self._alarms: list[AlarmEvent] = []  # until the loop's next round, or until anything else is sent
        self._lost_since: int | None = None
        self._lost = 0
        self._resends = 0
        self._tasks = Tasks()

    async def start(self) -> None:
        self._writes.pop(self._writes.capacity)  # those that were meant for an earlier publisher are not sent
        asyncio.get_running_loop().add_reader(self._rings.wake_publisher, self._woken)
        self.settle()

    def prepare_reload(self, diff: ReloadDiff) -> Commit:
        if diff.plan.settings.all_outputs():
            self._prepare(tag_list(diff.draft, diff.plan), diff.plan, diff)
        return super().prepare_reload(diff)

    def settle(self) -> None:
        if not self.hub.plan.settings.all_outputs():
            self._close()
        elif not self._subscribed:
            self._subscribed, self._resends = True, self._stream.resends.load()
            self._open(Opened(new_publisher=True, on_request=False), None)

    async def stop(self) -> None:
        await self._tasks.finish(_STOP_WITHIN)
        await self._let_drain()
        self._close()
        await self._let_drain()
        asyncio.get_running_loop().remove_reader(self._rings.wake_publisher)

    def wants(self, tags: TagList, plan: Plan) -> Mask:
        return self._prepare(tags, plan).wanted

    def take(self, record: Record) -> None:
        if not self._opening and (self._lost_since is not None or self._waiting_bytes > MAX_WAITING):
            self._lose(record)
        elif isinstance(record, Values):
            kind, parts = encode_values(record.batch)
            self._send(kind, parts, len(record.batch))
        elif isinstance(record, TagsChanged):
            prepared = self._prepare(record.tags, self.hub.plan)
            self._layout_bits = prepared.layout_bits
            self._send(Kind.LAYOUT, prepared.layout)
        elif isinstance(record, AlarmChanged):
            self._gather(record.event)
        else:
            self._tell(record)

    def _gather(self, event: AlarmEvent) -> None:
        """Alarms come in floods, and a frame costs several times more than an event in it."""
        if not self._alarms:
            asyncio.get_running_loop().call_soon(self._send_alarms)
        self._alarms.append(event)
        if len(self._alarms) == _ALARMS_AT_ONCE:
            self._send_alarms()

    def _send_alarms(self) -> None:
        if events := self._alarms:
            self._alarms = []
            self._tell(events)

    def _prepare(self, tags: TagList, plan: Plan, diff: ReloadDiff | None = None) -> _Prepared:
        """All the work that grows with the tags, so that a reload has it done on its thread, for what it touches."""
        if prepared := self._prepared_for(tags.names, plan):
            return prepared
        from pipeline.outputs.spool.layouts import Layout, Selection, id_of

        def selections(plan: Plan) -> dict[str, Selection]:
            return {name: Selection.of(each) for name, each in plan.settings.all_outputs().items()}

        layout = Layout(tags, selections(plan))
        if diff and (old := self._prepared_for(self.hub.table.names, diff.previous)):
            pieces = layout.pieces(old.layout, diff.touched)
            selects_alike = selections(diff.previous) == layout.selections and diff.previous.aliases == plan.aliases
            wanted = layout.wanted_after(old.wanted, diff.touched) if selects_alike else layout.wanted
        else:
            pieces, wanted = layout.pieces(), layout.wanted
        prepared = _Prepared(tags.names, plan, wanted, pieces, id_of(b"".join(pieces)) & LAYOUT_BITS)
        self._prepared.append(prepared)
        return prepared

    def _prepared_for(self, names: Objects, plan: Plan) -> _Prepared | None:
        return next((each for each in list(self._prepared) if each.names is names and each.plan is plan), None)

    def _open(self, opened: Opened, gap: Gap | None) -> None:
        self._opening, self._lost_since, self._lost = True, None, 0
        try:
            self._tell(opened)
            self.hub.stream.resume(self, gap) if gap else self.hub.stream.subscribe(self)
            self._tell(Caught())
        finally:
            self._opening = False

    def _close(self) -> None:
        if self._subscribed:
            self.hub.stream.unsubscribe(self)
            self._tell(Closed())
            self._subscribed = False
        self._prepared.clear()

    async def _let_drain(self) -> None:
        deadline = time.monotonic() + _STOP_WITHIN
        while self._waiting and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    def _lose(self, record: Record) -> None:
        if self._lost_since is None:
            log.error("the forwarder is not taking records, so the outputs will have a gap")
            first = int(record.batch.time.min()) if isinstance(record, Values) else time.time_ns()
            self._lost_since = min(first, time.time_ns()) - 2 * STEP
        self._lost += len(record.batch) if isinstance(record, Values) else 1

    def _tell(self, message: object) -> None:
        self._send(Kind.MESSAGE, [pickle.dumps(message, pickle.HIGHEST_PROTOCOL)])

    def _send(self, kind: int, parts: Sequence[bytes | memoryview], values: int = 0) -> None:
        self._send_alarms()
        for piece in pieces(kind, self._layout_bits, parts, values):
            if self._waiting or not self._stream.push(*piece):
                if not self._waiting:
                    self._stream.ask_for_room()
                self._waiting.append(piece)
                self._waiting_bytes += _size(piece)

    def _woken(self) -> None:
        silence(self._rings.wake_publisher)
        for frame in self._writes.pop(self._writes.capacity):
            self._tasks.spawn(self._write(pickle.loads(frame.payload)))
        while self._waiting and self._stream.push(*self._waiting[0]):
            self._waiting_bytes -= _size(self._waiting.popleft())
        if self._waiting:
            return
        self._stream.wants_room.store(0)
        asked, self._resends = self._resends, self._stream.resends.load()
        if self._subscribed and (self._lost_since is not None or asked != self._resends):
            gap = Gap(GapCause.OVERFLOW, self._lost_since, time.time_ns(), self._lost)
            self._open(Opened(new_publisher=False, on_request=self._lost_since is None), gap)

    async def _write(self, write: Write) -> None:
        router = self.hub.writes
        self._tell(Written(write.request, await router.write(write.identity, write.writes, router.origin(write.asked))))


def _size(piece: Piece) -> int:
    return _PIECE_BYTES + sum(map(len, piece.parts))
