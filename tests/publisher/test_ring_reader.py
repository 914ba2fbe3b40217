"""Frames that the test puts into a ring itself."""

import asyncio
import os

import numpy as np
import pytest

from pipeline.model.batch import Batch
from pipeline.ring.frames import Kind, encode_values
from pipeline.ring.ring import Producer
from tests.support.gateway import eventually
from tests.support.memory_plant import MemoryPlant, device

pytestmark = pytest.mark.asyncio


@pytest.fixture
def unheard():
    """A doorbell that the publisher does not listen to."""
    yield (doorbell := os.eventfd(0))
    os.close(doorbell)


def plant_of(**sizes):
    return MemoryPlant([device(name, {f"t{at}": {} for at in range(size)}) for name, size in sizes.items()], 2**20)


def push(plant, doorbell, name, value, count=None):
    owner = plant.hub.plan.devices[name]
    batch = Batch.null(owner.slots[:count], plant.hub.table.types[owner.slots[:count]], 0)
    batch.bits[:] = value
    kind, parts = encode_values(batch)
    assert Producer(plant.rings.values, doorbell).push(kind, owner.index, parts, len(batch))


@pytest.mark.parametrize("has_logic", [False, True])
async def test_large_frames_stay_apart_but_reach_logic_together_and_a_devices_frames_keep_their_order(
    unheard, has_logic
):
    plant, shown, calculated = plant_of(a=5000, b=3, c=3), [], []
    plant.hub.sinks[:] = [shown.append]
    plant.hub.calculate = calculated.append if has_logic else None
    for value, (name, count) in enumerate([("b", 3), ("a", 2), ("a", 5000), ("c", 3), ("b", 1), ("b", 2)]):
        push(plant, unheard, name, value, count)
    plant.reader.start()
    plant.reader.close()
    assert [np.unique(batch.bits).tolist() for batch in shown] == [[0, 1], [2], [3, 4], [5]]
    assert isinstance(shown[1].where, slice)
    together = [[np.unique(batch.bits).tolist() for batch in parts] for parts in calculated]
    assert together == [[[0, 1]], [[2], [3, 4]], [[5]]] * has_logic
    assert [plant.hub.table.value(plant.hub.table.slot_of[name]) for name in ("a.t0", "b.t0", "b.t2")] == [2, 5, 0]


async def test_a_frame_whose_doorbell_was_never_rung_is_taken_after_the_next_beat(unheard):
    plant = plant_of(a=1)
    plant.reader.start()
    push(plant, unheard, "a", 7)
    await asyncio.sleep(0.05)
    assert not plant.seen
    plant.reader.tick()
    await eventually(lambda: plant.seen == {"a.t0": [7]})
    plant.reader.close()


async def test_after_a_frame_that_makes_no_sense_the_worker_is_asked_again_only_at_the_next_tick(unheard, monkeypatch):
    plant, asked = plant_of(a=3), []
    plant.reader.start()
    monkeypatch.setattr(plant.reader._ring, "ask_for_resend", lambda: asked.append(True))
    assert Producer(plant.rings.values, unheard).push(Kind.CONTROL, 0, [b"nonsense"], 0)
    plant.reader.drain()
    assert not asked
    plant.reader.tick()
    plant.reader.close()
    assert asked == [True]
