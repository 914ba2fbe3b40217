"""Whatever a clock does, a read ends on the newest value, and nothing is deleted."""

import asyncio
import time
from itertools import groupby
from unittest import mock

import numpy as np
import pytest

from pipeline.history import writer
from pipeline.history.chunk import now
from pipeline.history.reader import reading
from pipeline.model.status import BAD_DATA_LOST as LOST
from pipeline.model.status import BAD_SHUTDOWN as STOP
from pipeline.publisher.history_access import Quality
from tests.history.test_store import KEPT
from tests.support.alarms import publisher
from tests.support.history import clock_off_by, stored

HOUR, YEARS = 3600, 20 * 365 * 86400


@pytest.fixture(autouse=True, params=[2, 128], ids=["merged", "unmerged"])
def merge_blocks(request):
    with mock.patch.object(writer, "MERGE_BLOCKS", request.param):
        yield


def held_now(p, name):
    with reading(p.history.path, whole_until=(present := now())) as reader:
        return reader.at(name, np.array([present]), Quality()).batch().value(0)


async def change(p, **values):
    p.set(**values)
    await asyncio.sleep(0)
    await p.history.flush()


async def test_a_clock_that_is_set_back_while_the_gateway_runs(tmp_path):
    async with publisher(tmp_path, "", KEPT) as p:
        await change(p, a=1, b=7)
        with clock_off_by(HOUR):
            await change(p, a=2)
            await change(p, a=3, b=8)
        await change(p, a=4)
        await change(p, a=5)
        assert stored(p.history.path, "d.a") == [1, LOST, LOST, 4, 4, 5]
        assert stored(p.history.path, "d.b") == [7, LOST, LOST, 8]
        assert (held_now(p, "d.a"), held_now(p, "d.b")) == (5, 8)
    assert {2, 3} < set(stored(p.history.path, "d.a", covered_too=True))


async def test_a_start_with_the_clock_behind_ends_on_the_newest(tmp_path, caplog):
    for offset, value in [(HOUR, 1), (0, 2), (0, 3)]:
        with clock_off_by(offset):
            async with publisher(tmp_path, "", KEPT) as p:
                await change(p, a=value)
                await p.history.flush()
                assert stored(p.history.path, "d.a")[-1] == value
    assert stored(p.history.path, "d.a") == [LOST, 2, 2, STOP, 3, STOP]
    assert caplog.text.count("s behind the history") == 1


async def test_a_start_in_a_wrong_year_takes_nothing_away_once_the_clock_is_right(tmp_path):
    async with publisher(tmp_path, "", KEPT) as p:
        await change(p, a=1)
    (wrong := clock_off_by(-YEARS)).start()
    async with publisher(tmp_path, "", KEPT) as p:
        try:
            await change(p, a=2)
        finally:
            wrong.stop()
        await change(p, a=3)
    assert stored(p.history.path, "d.a") == [LOST, 2, 2, LOST, 1, STOP, 3, 3, STOP]


async def test_a_fast_source_that_is_put_right_covers_only_its_own_tags(tmp_path):
    async with publisher(tmp_path, "", KEPT) as p:
        for value in (1, 2):
            p.set(a=value, b=value, at=time.time_ns() + HOUR * 10**9)
        await change(p, a=3)
        await change(p, a=4)
        assert (stored(p.history.path, "d.a"), stored(p.history.path, "d.b")) == ([LOST, 3, 4], [1, 2])


async def test_a_steady_value_of_a_fast_source_ends_the_gap_of_a_restart(tmp_path):
    stamp = time.time_ns() + HOUR * 10**9
    for _ in range(2):
        async with publisher(tmp_path, "", KEPT) as p:
            await change(p, a=1, at=stamp)
    assert stored(p.history.path, "d.a") == [1, STOP, 1, STOP]


async def test_a_mark_parts_the_stretches_also_for_a_source_that_leaps_before_the_gateway(tmp_path):
    def stamp(seconds):
        return true_time() + seconds * 10**9

    true_time = time.time_ns
    async with publisher(tmp_path, "", KEPT) as p:
        await change(p, a=1)
        with clock_off_by(-HOUR):
            await change(p, b=0)
            await change(p, a=2, at=stamp(10))  # it has not followed yet
            await change(p, a=3)
            await change(p, a=4, at=stamp(20))  # it is the first to come back
        await change(p, b=1)
        await p.history.flush()
        found = [value for value, _ in groupby(stored(p.history.path, "d.a"))]
    assert found == [LOST, 1, LOST, 3, LOST, 1, LOST, 2, LOST, 4, LOST, 4]
