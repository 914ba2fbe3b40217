"""When values are read, and what time and status they are given."""

import asyncio
import re
from itertools import count
from types import SimpleNamespace

import pytest

from pipeline.config.load import build_device
from pipeline.config.report import ConfigError
from pipeline.config.summary import request_lines
from pipeline.device_io.whole import read_whole
from pipeline.model import status
from pipeline.model.driver import Reading, Scan
from pipeline.model.tag import NEVER
from pipeline.model.types import DataType
from tests.support.drivers import tag
from tests.support.gateway import eventually
from tests.support.memory_plant import MemoryLink, device, memory_plant
from tests.support.moody_link import moody_plant
from workers.engine.schedule import choose, overload


async def until(plant, name, value):
    await eventually(lambda: plant.seen.get(name, [None])[-1] == value, what=f"{name} = {value}")


async def test_each_value_has_the_time_of_its_own_reply():
    async with moody_plant(device("d", {name: {} for name in "abc"}, poll=3600), delay=0.05) as (plant, link):
        await until(plant, "d.c", 0)
        a, b, c = (plant.hub.table.time[plant.hub.table.slot_of[f"d.{name}"]] for name in "abc")
        assert link.read_at["a"] <= a < link.read_at["b"] <= b < link.read_at["c"] <= c


@pytest.mark.parametrize("readable_waiting", [True, False])
async def test_a_long_pass_is_served_as_it_goes_and_what_it_has_not_read_is_not(monkeypatch, readable_waiting):
    monkeypatch.setattr(Scan, "readable_waiting", readable_waiting)
    monkeypatch.setattr("workers.engine.poller._HELD_AT_MOST", 100_000_000)
    async with moody_plant(device("d", {name: {} for name in "abcd"}), delay=0.11) as (plant, link):
        await until(plant, "d.d", 0)
        link.log.clear()
        await eventually(lambda: ("read", "d") in link.log)
        link.held = ("read", "a")
        await eventually(lambda: link.log[-1] == ("read", "a"))
        link.memory |= dict.fromkeys("abcd", 1)
        link.held = ("read", "b")
        link.release.set()
        link.release.clear()
        await eventually(lambda: link.log[-1] == ("read", "b"))
        plant.engine.tick()
        if not readable_waiting:
            await asyncio.sleep(0.3)
            assert plant.seen["d.a"] == [0]
            link.held = ("read", "d")
            link.release.set()
            link.release.clear()
        await until(plant, "d.a", 1)
        assert plant.seen["d.d"] == [0]


def group(period, size, busy=()):
    return SimpleNamespace(period=period, size=size, made=0, due=0.0, served_at=0.0, busy_times=busy)


def test_no_group_starves_beside_one_that_is_always_due():
    groups, served = [group(0.1, 1), group(5, 50), group(3600, 1)], []
    for step in range(100):
        chosen = choose(groups, step / 10)
        chosen.served_at = (step + 1) / 10
        served.append(chosen.period)
    assert served.count(0.1) >= 40
    assert served.count(5) >= 25
    assert served.count(3600) >= 5


def test_the_fastest_group_goes_first_while_the_others_have_time():
    fast, slow = group(0.1, 1), group(5, 5)
    assert choose([fast, slow], 0.05) is fast


def test_an_overload_names_rates_that_fit():
    assert overload([group(0.1, 1, [0.05, 3.0]), group(5, 1, [2.0])]) == ""
    assert overload([group(0.1, 1, [0.1]), group(5, 1, [4.0])]).endswith("200ms in place of 100ms, 9.9s in place of 5s")


async def test_an_overload_is_logged_once(caplog):
    async with moody_plant(device("d", {"a": {}}, poll=0.005), delay=0.02) as (plant, _):
        await eventually(lambda: plant.figure("cycles") > 8)
    [line] = [message for message in caplog.messages if "would fit" in message]
    assert re.fullmatch(r"d: its polls need \d+% .* in place of 5ms", line)


async def test_a_write_shows_through_the_deadband_which_then_holds_again():
    async with memory_plant(device("d", {"a": {"deadband": 5}})) as plant:
        await until(plant, "d.a", 0)
        assert await plant.write("d.a", 3) == "Good"
        plant.links["d"].memory["a"], enough = 7, plant.figure("cycles") + 3
        await eventually(lambda: plant.figure("cycles") > enough)
        plant.links["d"].memory["a"] = 8
        await eventually(lambda: plant.seen["d.a"] == [0, 3, 8])


@pytest.mark.parametrize("others", [{}, {"a": {}}], ids=["alone", "beside a polled tag"])
async def test_a_tag_that_is_never_polled_is_written_and_never_good(others):
    async with memory_plant(device("d", {"reset": {"poll": NEVER}} | others, probe=0.1)) as plant:
        await until(plant, "d.reset", "BadNotReadable")
        assert await plant.write("d.reset", 7) == "Good"
        await until(plant, "d.reset", "UncertainLastUsableValue")
        assert plant.hub.table.bits[plant.hub.table.slot_of["d.reset"]] == 7
        await asyncio.sleep(0.25)
        assert [request for request in plant.links["d"].log if request[1] == "reset"] == [("write", "reset")]


async def test_a_tag_that_a_reload_stops_polling_does_not_stay_good():
    async with memory_plant(device("d", {"a": {}})) as plant:
        await until(plant, "d.a", 0)
        await plant.reload(device("d", {"a": {"poll": NEVER}}))
        await until(plant, "d.a", "BadNotReadable")


def test_poll_never_in_a_config():
    def built(driver="modbus", **keys):
        return build_device(driver, {"host": "127.0.0.1"}, {"t": {"address": "hr0", "poll": "Never"} | keys}, "d")

    assert list(request_lines(built(type="int16", writable="true")))[1:] == ["  never read, 1 tag"]
    with pytest.raises(ConfigError, match="writable: true"):
        built(type="int16")
    with pytest.raises(ConfigError, match="needs its `type`"):
        built("cip", writable="true")


class HalvesLink(MemoryLink):
    """Its one string takes two requests, and `texts` gives what it holds at each."""

    def __init__(self, texts):
        super().__init__()
        self.texts = texts

    def plan(self, tags):
        return HalvesScan(self, tags)


class HalvesScan(Scan):
    def __init__(self, link, tags):
        self.link, self.result = link, Reading.blank(tags)

    async def requests(self):
        first = next(self.link.texts)[:2]
        yield
        await asyncio.sleep(0)
        self.result.boxed[0] = first + next(self.link.texts)[2:]
        yield

    def reading(self):
        return self.result

    def describe(self):
        return []

    def pieced_rows(self):
        return [0]


async def test_a_string_that_changes_between_its_requests_is_served_whole():
    link = HalvesLink(letter * 4 for letter in ("ABCD"[min(at // 9, 3)] for at in count()))
    text = device("d", {"s": {"type": DataType.STRING}})
    async with memory_plant(text, prepare=lambda plant: plant.links.update(d=link)) as plant:
        await until(plant, "d.s", "DDDD")
        assert set(plant.seen["d.s"]) <= {"AAAA", "BBBB", "CCCC", "DDDD"}


async def test_a_string_that_changes_with_every_request_is_bad():
    reading = await read_whole(HalvesLink("AB"[at % 2] * 4 for at in count()), [tag("s", "string")])
    assert reading.status[0] == status.BAD_RESOURCE_UNAVAILABLE
