"""Any sequence of clock steps leaves history in order, with no hole unmarked and no value at a wrong time."""

import asyncio
import random
import time
from collections import defaultdict
from contextlib import asynccontextmanager
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from pipeline.formats.samples import Samples
from pipeline.history import writer
from pipeline.history.reader import reading
from pipeline.model.status import BAD, BAD_DATA_LOST
from pipeline.publisher.history_access import EARLIEST, LATEST, Quality
from pipeline.publisher.stream import Beginning
from tests.history.test_store import KEPT
from tests.support import alarms
from tests.support.history import stored

SECOND = 10**9
TRUE_OFFSET = 1_800_000_000 * SECOND
STEPS = (0.3, 1.5, 1.9, 2, 2.1, 5, 30, 60, 3600, 2 * 86400)
SLACK = 4.5  # seconds: a step that is no leap moves a time by up to 2, and so does a value's way


class Rig:
    """A publisher whose time passes only when it is told to. Each value is the next number of its tag.

    Tag `a` changes all the time, `b` seldom, and `n` comes from a source whose own clock is never set.
    """

    def __init__(self, directory):
        self.directory, self.p = directory, None
        self.passed, self.offset, self.watermark = 0, TRUE_OFFSET, 0
        self.flying = []
        self.outlived = set()  # values that were on their way while no publisher could see a step
        self.count = defaultdict(int)
        self.held = defaultdict(list)  # by tag and value: the readings of the clock while it held or was on its way

    def monotonic(self):
        self.passed += 2000
        return self.passed

    def wall(self):
        return self.monotonic() + self.offset

    def note(self):
        for key in [*self.count.items(), *((tag, value - late) for tag, value, _ in self.flying for late in (0, 1))]:
            self.held[key].append(self.wall())

    async def start(self, same_run=False):
        self.watermark *= same_run
        watermark = SimpleNamespace(load=lambda: self.watermark, store=lambda to: setattr(self, "watermark", to))
        with mock.patch.object(alarms, "Beginning", lambda started, _: Beginning(started, watermark)):
            self.p = alarms.Publisher(self.directory, "", KEPT)
        await self.p.history.prepare()
        await self.deliver()
        for tag, value in self.count.items():
            self.p.set(**{tag: value})

    async def stop(self):
        await self.deliver()
        await self.p.history.stop()

    async def kill(self):
        self.outlived |= {(tag, value) for tag, value, _ in self.flying}
        history = self.p.history
        async with history._lock:
            await history._tasks.cancel()
            if history._timer:
                history._timer.cancel()
            history._stopped = True
            if history._writer:
                history._thread.submit(history._writer.close)
            history._thread.shutdown()

    def step(self, seconds):
        self.note()
        self.offset += int(seconds * SECOND)
        self.note()

    def wait(self, seconds):
        self.passed += int(seconds * SECOND)
        self.note()

    def read(self, tag):
        self.count[tag] += 1
        self.flying.append((tag, self.count[tag], self.monotonic() + TRUE_OFFSET if tag == "n" else self.wall()))
        self.note()

    async def deliver(self):
        self.note()
        for tag, value, at in self.flying:
            self.p.set(at=at, **{tag: value})
        self.flying.clear()
        await asyncio.sleep(0)

    async def run(self, seconds):
        for _ in range(round(seconds / 0.5)):
            self.wait(0.5)
            self.read("a")
            self.read("n")
            await self.deliver()

    async def check(self):
        await self.run(3)
        for _ in range(2):
            await self.p.history.flush()
        now = self.wall() // 1000
        with reading(self.p.history.path, whole_until=now + 3 * 10**6) as reader:
            for tag, newest in self.count.items():
                batch = Samples.join(list(reader.values(f"d.{tag}", EARLIEST, LATEST))).batch()
                values = [None if code >= BAD else batch.value(row) for row, code in enumerate(batch.status)]
                rows = list(zip(batch.time.tolist(), values, strict=True))
                for (_, earlier), (at, value) in pairwise(rows):
                    assert None in (earlier, value) or value - earlier in (0, 1), (tag, at, earlier, value)
                if tag == "n":
                    assert newest in values
                    continue
                for (at, value), (until, _) in pairwise(rows):
                    for moment in (at, until)[: 2 - ((tag, value) in self.outlived)] if value else ():
                        off_by = min(abs(moment - each) for each in self.held[tag, value])
                        assert off_by < SLACK * SECOND, (tag, at, until, value)
                assert values[-1] == newest
                assert reader.at(f"d.{tag}", np.array([now + 2 * 10**6]), Quality()).batch().value(0) == newest


@asynccontextmanager
async def running(directory):
    rig = Rig(directory)
    with mock.patch.object(time, "time_ns", rig.wall), mock.patch.object(time, "monotonic_ns", rig.monotonic):
        await rig.start()
        try:
            rig.read("b")
            await rig.run(10)
            yield rig
            await rig.check()
        finally:
            await rig.stop()


async def test_a_small_step_back_and_then_a_leap_out_of_an_hour_that_happens_twice(tmp_path):
    async with running(tmp_path) as rig:
        for step, seconds in [(-8, 4), (-1.9, 0.5), (3600, 1)]:
            rig.step(step)
            await rig.run(seconds)


async def test_small_steps_back_add_up(tmp_path):
    async with running(tmp_path) as rig:
        for _ in range(6):
            rig.read("b")
            await rig.run(0.5)
            await rig.p.history.flush()
            rig.step(-1.9)
        await rig.p.history.flush()
        assert BAD_DATA_LOST in stored(rig.p.history.path, "d.b")


async def test_a_value_that_is_on_its_way_when_the_clock_is_set_back_holds_from_the_present(tmp_path):
    async with running(tmp_path) as rig:
        rig.read("b")
        rig.step(-3600)
        await rig.p.history.flush()
        await asyncio.sleep(0)


@pytest.mark.parametrize("seed", range(40))
async def test_any_sequence_of_steps(tmp_path, seed):
    chance = random.Random(seed)
    with mock.patch.object(writer, "MERGE_BLOCKS", chance.choice((2, 128))):
        async with running(tmp_path) as rig:
            for _ in range(12):
                for tag in chance.choices("ab", k=chance.randrange(3)):
                    rig.wait(0.01)
                    rig.read(tag)
                if (pause := chance.choice([None] * 6 + ["freeze", "kill", "stop"])) in ("kill", "stop"):
                    await (rig.kill() if pause == "kill" else rig.stop())
                for _ in range(chance.choice((1, 1, 1, 2))):
                    size = chance.choice((-1, 1)) * chance.choice(STEPS)
                    rig.step(size + chance.choice((0, (TRUE_OFFSET - rig.offset) / SECOND)))
                if pause:
                    rig.wait(1.5)
                if pause in ("kill", "stop"):
                    await rig.start(same_run=pause == "kill")
                if chance.random() < 0.4:
                    await rig.p.history.flush()
                    await asyncio.sleep(0)
                await rig.deliver()
                await rig.run(seconds := chance.choice((0, 0.5, 1.5, 4)))
                if chance.random() < 0.4 or not seconds:  # else a value could have a time that the publisher never saw
                    await rig.p.history.flush()
