"""Both ends of the forwarder's rings in one process, between a real hub and a real spool."""

import asyncio
import time
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np
import pytest

from pipeline.model import status
from pipeline.model.access import Identity, Role
from pipeline.model.batch import Batch
from pipeline.model.records import AlarmChanged, GapCause
from pipeline.model.types import DataType
from pipeline.outputs.forwarder import frames, publisher_end
from pipeline.outputs.forwarder.forwarder import Forwarder
from pipeline.outputs.forwarder.frames import Joiner, Kind, Setup, create_rings, pieces
from pipeline.outputs.forwarder.link import Link
from pipeline.outputs.forwarder.publisher_end import Forwarding
from pipeline.ring.ring import Frame
from tests.support.gateway import eventually
from tests.support.memory_plant import OPERATOR, device, memory_plant
from tests.support.outputs import FarEnd, Recorder, RecorderSettings

DEVICE = device("d", {"n": {}, "steady": {}}, poll=60)
TEXTS = device("texts", {"t": {"type": DataType.STRING}}, poll=60)


class Ends:
    def __init__(self, plant, directory):
        self.plant, self.hub, self.far, self.rings = plant, plant.hub, FarEnd(), create_rings()
        outputs = {"out": RecorderSettings(type=f"{Recorder.__module__}:Recorder", **self.far.keys)}
        self.hub.plan = replace(self.hub.plan, settings=self.hub.plan.settings.model_copy(update={"outputs": outputs}))
        self.hub.stream._plan = self.hub.plan
        self.setup = Setup("gateway", directory, self.hub.plan.settings.spool, outputs)
        self.heartbeat = plant.counters.heartbeat(0)
        self.heartbeat.store(2**63)  # never stale
        self.link = Link(self.rings, plant.counters, self.hub.pauses)
        self.forwarder = Forwarder(self.setup, self.link.write, time.time_ns())
        self.forwarding = Forwarding(self.hub, self.rings)

    async def start_forwarder(self):
        await self.forwarder.start(self.setup)
        self.link.start(self.forwarder.intake)
        self.forwarder.ready.set()

    def emit(self, name, value):
        slots = np.array([self.hub.table.slot_of[name]])
        batch = Batch.null(slots, self.hub.table.types[slots], status.GOOD)
        if isinstance(value, str):
            batch.boxed[int(slots[0])] = value
        else:
            batch.bits[0] = value
        self.hub.emit(batch)


@asynccontextmanager
async def ends_of(directory):
    async with memory_plant(DEVICE, TEXTS) as plant:
        await eventually(lambda: plant.seen.get("d.n") and plant.seen.get("texts.t"))
        ends = Ends(plant, directory)
        await ends.forwarding.start()
        try:
            yield ends
        finally:
            await ends.forwarding.stop()
            ends.link.stop()
            await ends.forwarder.abandon()


async def test_what_the_ring_cannot_hold_waits_and_arrives_whole(tmp_path):
    async with ends_of(tmp_path) as ends:
        texts = ["a" * 5_000_000, "b", "c" * 300_000]
        for text in texts:
            ends.emit("texts.t", text)
        await ends.start_forwarder()
        await eventually(lambda: ends.far.series("texts.t")[-3:] == texts)
        ends.emit("d.n", 1)
        await eventually(lambda: ends.far.series("d.n") == [0, 1])
        assert not ends.far.gaps


@pytest.mark.parametrize("each_poll", [None, False, True])
async def test_polls_that_share_no_tag_become_one_record_unless_notes_need_each(tmp_path, monkeypatch, each_poll):
    if each_poll is not None:
        monkeypatch.setattr(Recorder, "notes", lambda self, record: ())
        monkeypatch.setattr(Recorder, "notes_each_poll", each_poll)
    async with ends_of(tmp_path) as ends:
        await ends.start_forwarder()
        await eventually(lambda: ends.far.series("d.n"))
        ends.far.chunks.clear()
        for name, value in [("d.n", 1), ("texts.t", "a"), ("d.steady", 2), ("d.n", 3), ("texts.t", "b"), ("d.n", 4)]:
            ends.emit(name, value)
        await eventually(lambda: ends.far.series("d.n")[-1] == 4)
        records = [record.batch.values() for chunk in ends.far.chunks for record in chunk.records]
        assert records == ([[1], ["a"], [2], [3], ["b"], [4]] if each_poll else [[1, "a", 2], [3, "b"], [4]])


async def test_a_flood_of_alarms_keeps_its_place_among_the_values(tmp_path):
    async with ends_of(tmp_path) as ends:
        await ends.start_forwarder()
        await eventually(lambda: ends.far.series("d.n"))
        ends.far.chunks.clear()
        order = [*(f"a{number}" for number in range(300)), 1, "b", 2, "c"]
        for each in order:
            if isinstance(each, str):
                ends.hub.stream.record_alarm({"alarm": each, "retain": True, "change": "raised", "event_id": each})
            else:
                ends.emit("d.n", each)
        await eventually(lambda: len(ends.far.alarms) == 302)
        records = [record for chunk in ends.far.chunks for record in chunk.records]
        assert [r.event["alarm"] if isinstance(r, AlarmChanged) else r.batch.values()[0] for r in records] == order


async def test_a_forwarder_that_takes_nothing_costs_bounded_memory_and_a_counted_gap(tmp_path, monkeypatch):
    monkeypatch.setattr(publisher_end, "MAX_WAITING", 50_000)
    monkeypatch.setattr(frames, "_STREAM_BYTES", 2**12)
    async with ends_of(tmp_path) as ends:
        for number in range(1, 1001):
            ends.emit("d.n", number)
        await ends.start_forwarder()
        await eventually(lambda: ends.far.series("d.n")[-1:] == [1000])
        [gap] = ends.far.gaps
        assert gap.cause is GapCause.OVERFLOW
        assert ends.far.series("d.n") == [*range(1001 - gap.values), "BadDataLost", 1000]
        assert ends.far.series("d.steady") == [0, "BadDataLost", 0]
        assert 800 < gap.values == ends.forwarder.state()["outputs"][0]["lost"]


async def test_a_write_keeps_its_rights_and_its_age(tmp_path):
    async with ends_of(tmp_path) as ends:
        write, memory = ends.link.write, ends.plant.links["d"].memory
        assert await write(OPERATOR, [("d.n", 1)], time.monotonic()) == [status.BAD_NO_COMMUNICATION]
        await ends.start_forwarder()
        results = await write(OPERATOR, [("d.n", 2), ("d.none", 3)], time.monotonic())
        assert results == [status.GOOD, status.BAD_NODE_ID_UNKNOWN]
        assert await write(OPERATOR, [("d.n", 4)], time.monotonic() - 60) == [status.BAD_REQUEST_TIMEOUT]
        reader = Identity("reader", Role.READ, "test")
        assert await write(reader, [("d.n", 5)], time.monotonic()) == [status.BAD_USER_ACCESS_DENIED]
        assert await write(OPERATOR, [("texts.t", "x" * 2**21)], time.monotonic()) == [status.BAD_REQUEST_TOO_LARGE]
        assert memory == {"n": 2}
        await eventually(lambda: ends.far.series("d.n") == [0, 2])


async def test_a_write_that_a_dead_publisher_left_in_the_ring_is_never_sent(tmp_path):
    async with ends_of(tmp_path) as ends:
        await ends.start_forwarder()
        await eventually(lambda: ends.far.series("d.n"))
        asyncio.get_running_loop().remove_reader(ends.rings.wake_publisher)
        ends.hub.stream._wanted.clear()
        writing = asyncio.create_task(ends.link.write(OPERATOR, [("d.n", 1)], time.monotonic()))
        await asyncio.sleep(0)
        ends.heartbeat.store(0)
        ends.link.tick()
        assert await writing == [status.BAD_TIMEOUT]
        ends.heartbeat.store(2**63)
        ends.forwarding = Forwarding(ends.hub, ends.rings)
        await ends.forwarding.start()
        await eventually(lambda: ends.far.series("d.n") == [0, "BadDataLost", 0])
        assert await ends.link.write(OPERATOR, [("d.steady", 2)], time.monotonic()) == [status.GOOD]
        assert ends.plant.links["d"].memory == {"steady": 2}


@pytest.mark.parametrize("kept", [slice(1, None), slice(None, -1)], ids=["new forwarder", "new publisher"])
def test_a_message_that_a_kill_cut_is_dropped(kept):
    def frames_of(payload):
        return [Frame(p.kind, 0, p.values, b"".join(p.parts)) for p in pieces(Kind.VALUES, 0, [payload], 3)]

    whole = bytes(range(256)) * 3000
    joined = filter(None, map(Joiner().join, frames_of(bytes(len(whole)))[kept] + frames_of(whole)))
    assert list(joined) == [Frame(Kind.VALUES, 0, 3, whole)]
