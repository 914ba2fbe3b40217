"""The limit on how long a device's troubles may keep its values unread."""

import asyncio
import math

import pytest

from pipeline.model.settings import DeviceSettings
from tests.support.gateway import eventually
from tests.support.memory_plant import device
from tests.support.moody_link import moody_plant
from tests.workers.engine.test_connection import LOST, next_replies, until
from workers.engine import freshness
from workers.engine.freshness import Freshness

DEFAULTS = DeviceSettings()


def after_passes(*durations, period=1.0):
    """The last one began at 100 s."""
    fresh = Freshness(period)
    for duration in durations:
        fresh.note_pass(100.0, duration, 0)
    return fresh


@pytest.mark.parametrize(
    ("keys", "requests", "patience"),
    [({}, 1, 9), ({}, 25, 11), ({"timeout": 0.5}, 1, 4.5), ({"timeout": 0.05}, 1, 4), ({"connect_delay": 2}, 1, 15)],
)
def test_the_limit_is_that_of_the_manual(keys, requests, patience):
    deadline = after_passes(0.1).deadline(DeviceSettings(**keys), requests, 1)
    assert deadline == pytest.approx(100 + 1 + 0.1 + 2 * 0.1 + patience)


def test_there_is_none_without_a_setback_or_without_good_values():
    fresh = after_passes(0.1)
    assert fresh.deadline(DEFAULTS, 1, 0) == math.inf
    fresh.end()
    fresh.count_from(200.0)
    assert fresh.deadline(DEFAULTS, 1, 1) == math.inf


def test_a_few_slow_passes_do_not_stretch_it_but_a_slow_line_does():
    assert after_passes(0.01, 5, 5, 5).deadline(DEFAULTS, 1, 1) < 110.5
    assert after_passes(0.01, *[60] * 20).deadline(DEFAULTS, 1, 1) == 290
    fresh = after_passes(0.01)
    fresh.relearn()
    fresh.note_pass(100.0, 60, 0)
    assert fresh.deadline(DEFAULTS, 1, 1) == 290


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(freshness, "_LEAST_PATIENCE", 0.0)
    return device("d", {"a": {}}, timeout=0.02)


@pytest.mark.parametrize(("lost", "seen"), [(0, [0, 1]), (1, [0, LOST, 1])])
async def test_a_repeated_read_that_drags_on_loses_the_device_and_a_slow_one_does_not(impatient, lost, seen):
    async with moody_plant(impatient) as (plant, link):
        await until(plant, "d.a", 0)
        answer, ask, loses = asyncio.Event(), link.ask, next_replies(lost)

        async def slowly(request):
            link.loses = loses
            if link.keeper.retries == lost:
                await answer.wait()
            await ask(request)

        link.ask = slowly
        await asyncio.sleep(0.5)  # well past the limit
        await eventually(lambda: plant.engine.tick() or plant.seen["d.a"] == seen[:-1])
        await asyncio.sleep(0.05)
        link.memory["a"] = 1
        answer.set()
        await until(plant, "d.a", 1)
        assert plant.seen["d.a"] == seen


async def test_so_does_a_reconnect_after_an_unanswered_write_which_is_not_repeated(impatient):
    async with moody_plant(impatient, loses=lambda request: request[0] == "write") as (plant, link):
        await until(plant, "d.a", 0)
        working = link.open

        async def hang_once():
            link.open = working
            await asyncio.Event().wait()

        link.open = hang_once
        assert await plant.write("d.a", 7) == "BadTimeout"
        await eventually(lambda: plant.engine.tick() or LOST in plant.seen["d.a"])
        await until(plant, "d.a", 0, LOST, 7)
        assert link.count("write") == 1
