"""Lost replies, closed connections and silence."""

import asyncio
import random
import time

import pytest

from pipeline.model import status
from pipeline.model.driver import NoReply, Write
from pipeline.ring.frames import CancelWrites, Kind, encode_control
from pipeline.ring.ring import Producer
from tests.support.gateway import eventually
from tests.support.memory_plant import OPERATOR, device
from tests.support.moody_link import moody_plant

LOST = "BadNoCommunication"


async def until(plant, name, *values):
    await eventually(lambda: plant.seen.get(name, [])[-len(values) :] == list(values), what=f"{name}: {values}")


def next_replies(count):
    left = iter(range(count))
    return lambda request: next(left, None) is not None


@pytest.mark.parametrize(("attempts", "lost", "seen"), [(3, 2, [0, 1]), (3, 3, [0, LOST, 1]), (1, 1, [0, LOST, 1])])
async def test_a_read_has_its_attempts(attempts, lost, seen):
    async with moody_plant(device("d", {"a": {}}, attempts=attempts)) as (plant, link):
        await until(plant, "d.a", 0)
        link.loses, link.memory["a"] = next_replies(lost), 1
        await until(plant, "d.a", 1)
        assert plant.seen["d.a"] == seen


async def test_with_one_reply_in_fifty_lost_tags_are_good_nearly_all_the_time():
    """In the time of a plant that is polled each second, with a timeout of a second and 10 requests a poll."""
    chance, polls = random.Random(1), 3000
    tags = {f"t{number}": {} for number in range(10)}
    async with moody_plant(device("d", tags, poll=0.001), loses=lambda _: chance.random() < 0.02) as (plant, link):
        await eventually(lambda: plant.figure("cycles") >= polls)
        assert link.count("read") > 1.015 * 10 * polls
        bad_seconds = 2.0 * plant.seen["d.t0"].count(LOST)  # the first back-off, a connect and a poll
        print(f"Good for {1 - bad_seconds / polls:.4%} of {polls} polls")
        assert bad_seconds / polls <= 0.001


@pytest.mark.parametrize(("lost", "seen"), [(7, [0]), (8, [0, LOST, 0])])
async def test_a_device_whose_lost_replies_keep_its_tags_unread_is_lost(lost, seen):
    tags = {f"t{number}": {} for number in range(10)}
    async with moody_plant(device("d", tags, poll=0.001)) as (plant, link):
        await until(plant, "d.t0", 0)
        every_other = iter([True, False] * lost)
        link.loses, enough = lambda _: next(every_other, False), plant.figure("cycles") + 20
        await eventually(lambda: plant.figure("cycles") > enough and plant.seen["d.t0"][-1] == 0)
        assert plant.seen["d.t0"] == seen


@pytest.mark.parametrize("answered", [True, False])
async def test_so_is_one_whose_unanswered_writes_keep_a_poll_from_ending(answered):
    tags = {f"t{number}": {} for number in range(10)}
    async with moody_plant(device("d", tags, poll=0.001)) as (plant, link):
        await until(plant, "d.t0", 0)
        link.loses, link.delay = lambda request: request[0] == "write" and not answered, 0.002

        async def keep_writing():
            for _ in range(20):
                await plant.write("d.t9", 0)

        await asyncio.gather(keep_writing(), keep_writing())
        assert (LOST in plant.seen["d.t0"]) != answered


async def test_an_unanswered_write_is_not_repeated_and_the_device_stays_good():
    async with moody_plant(device("d", {"a": {}}), loses=lambda request: request[0] == "write") as (plant, link):
        await until(plant, "d.a", 0)
        assert await plant.write("d.a", 7) == "BadTimeout"
        await until(plant, "d.a", 0, 7)
        assert (link.count("write"), link.count("open")) == (1, 2)


async def test_a_closed_connection_is_replaced_quietly_and_bad_only_if_that_fails():
    async with moody_plant(device("d", {"a": {}}, poll=3600)) as (plant, link):
        await until(plant, "d.a", 0)
        link.hang_up()
        await eventually(lambda: link.count("open") == 2)
        assert await plant.write("d.a", 7) == "Good"
        link.on = False
        link.hang_up()
        await until(plant, "d.a", 0, 7, LOST)


async def test_a_device_that_takes_connections_only_to_close_them_is_lost():
    async with moody_plant(device("d", {"a": {}}, poll=3600, probe=3600)) as (plant, link):
        await until(plant, "d.a", 0)
        link.closes_at_once = True
        link.hang_up()
        await until(plant, "d.a", 0, LOST)
        assert link.count("open") < 10


@pytest.mark.parametrize("attempts", [1, 3])
async def test_a_device_that_closes_after_each_reply_is_read_and_written(attempts):
    each = device("d", {"a": {}, "b": {}}, attempts=attempts)
    async with moody_plant(each, closes_after_reply=True) as (plant, link):
        await until(plant, "d.b", 0)
        assert await plant.hub.writes.write(OPERATOR, [("d.a", 1), ("d.b", 2)]) == [status.GOOD] * 2
        await until(plant, "d.b", 2)
        assert (plant.seen["d.a"], plant.seen["d.b"], link.count("write")) == ([0, 1], [0, 2], 2)


async def test_a_write_whose_deadline_passes_during_a_reconnect_is_not_sent():
    each = device("d", {"a": {}, "b": {}}, poll=3600, write_timeout=0.1, timeout=30)
    async with moody_plant(each, closes_after_reply=True) as (plant, link):
        await until(plant, "d.b", 0)
        link.held = ("open", None)
        writing = asyncio.create_task(plant.write("d.a", 7))
        await asyncio.sleep(0.3)
        link.release.set()
        assert await writing == "BadRequestTimeout"
        assert link.memory == {}


async def test_a_device_that_is_deaf_for_longer_than_all_attempts_is_still_read():
    async with moody_plant(device("d", {"a": {}}), deaf_for=0.4, timeout=0.01) as (plant, _):
        await until(plant, "d.a", 0)


async def test_a_device_that_never_answers_its_handshake_is_not_hammered():
    opened = []

    async def open_():
        opened.append(time.monotonic())
        raise NoReply("no answer")

    async with moody_plant(device("d", {"a": {}}, attempts=1), open=open_):
        await eventually(lambda: len(opened) >= 2)
        assert opened[1] - opened[0] >= 0.45


async def test_connect_delay_saves_the_attempts():
    async with moody_plant(device("d", {"a": {}}, attempts=1, connect_delay=0.2), deaf_for=0.15) as (plant, _):
        await until(plant, "d.a", 0)
        assert plant.seen["d.a"] == [0]


async def test_a_write_on_a_new_connection_waits_for_as_long_as_reads_were_ignored():
    async with moody_plant(device("d", {"a": {}}, poll=3600, timeout=30), deaf_for=0.2, timeout=0.25) as (plant, link):
        await until(plant, "d.a", 0)
        link.hang_up()
        assert await plant.write("d.a", 7) == "Good"


@pytest.mark.parametrize(("has_probe", "request_"), [(True, ("probe", None)), (False, ("read", "a"))])
async def test_a_silent_device_is_lost_between_slow_polls(has_probe, request_):
    each = device("d", {"a": {}, "b": {}}, poll=3600, probe=0.1)
    async with moody_plant(each, has_probe=has_probe) as (plant, link):
        await eventually(lambda: len(link.log) >= 5)
        assert link.log[3:5] == [request_] * 2
        link.loses = lambda request: True
        await until(plant, "d.b", 0, LOST)


async def test_by_default_silence_shows_within_thirty_seconds_and_probe_off_asks_nothing():
    settings = device("d", {}).settings
    assert settings.probe + settings.attempts * 2 * settings.timeout < 30
    async with moody_plant(device("d", {"a": {}}, poll=3600, probe="off")) as (plant, link):
        await until(plant, "d.a", 0)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("workers.engine.poller.monotonic", lambda: time.monotonic() + 1800)
            link.keeper.closed("idle")
            await asyncio.sleep(0.2)
            assert link.count("read") == 1
            link.keeper.settings = settings
            link.keeper.closed("idle")
            await eventually(lambda: link.count("read") == 2)


@pytest.mark.parametrize(
    ("answers", "outcome"),
    [
        ([status.GOOD, status.GOOD], status.GOOD),
        ([status.BAD_OUT_OF_RANGE], status.BAD_OUT_OF_RANGE),
        ([status.GOOD, status.BAD_OUT_OF_RANGE], status.BAD_TIMEOUT),
        ([status.GOOD], status.BAD_TIMEOUT),
    ],
)
def test_a_write_of_two_requests_that_is_taken_in_part_has_an_unknown_outcome(answers, outcome):
    write = Write(None, 0, 0)
    for at, code in enumerate(answers):
        write.answered(code, last=at == 1)
    assert write.status == outcome


async def test_cancelled_writes_are_answered_and_what_was_unsent_never_leaves():
    async with moody_plant(device("d", {name: {} for name in "abcd"}, timeout=30, write_timeout=30)) as (plant, link):
        await until(plant, "d.d", 0)
        link.held = ("write", "a")
        batch = asyncio.create_task(plant.hub.writes.write(OPERATOR, [("d.a", 1), ("d.b", 2)]))
        await eventually(lambda: link.count("write"))
        cancelled, kept = asyncio.create_task(plant.write("d.c", 3)), asyncio.create_task(plant.write("d.d", 4))
        writer = plant.engine._devices[0][0].writer
        await eventually(lambda: len(writer.waiting) == 2)
        ring = Producer(plant.rings.commands, plant.rings.wake_worker)
        for request in (writer._execution.command.request, writer.waiting[0].request, -1):
            ring.push(Kind.CONTROL, 0, encode_control(CancelWrites(request)))
        assert await cancelled == "BadRequestTimeout"
        link.release.set()
        assert await batch == [status.GOOD, status.BAD_REQUEST_TIMEOUT]
        await eventually(lambda: "d" in link.memory or kept.done())
        assert link.memory == {"a": 1, "d": 4}


async def test_log_lines_name_the_device(caplog):
    async with moody_plant(device("100%d", {"a": {}}), on=False) as (plant, link):
        await until(plant, "100%d.a", LOST)
        link.keeper.log.warning("tag %s is odd", "a")
    lines = [record for record in caplog.records if record.name == "workers.device"]
    assert [record.getMessage() for record in lines] == ["100%d: switched off", "100%d: tag a is odd"]
    assert all(record.fields == {"device": "100%d"} for record in lines)


async def test_a_write_that_waits_for_a_reconnect_is_refused_at_its_deadline_and_never_sent():
    each = device("d", {"a": {}}, poll=3600, probe=3600, timeout=3600, write_timeout=0.5)
    async with moody_plant(each) as (plant, link):
        await until(plant, "d.a", 0)
        connects, working = asyncio.Event(), link.open

        async def slowly():
            await connects.wait()
            await working()

        link.open, link.connected = slowly, False
        link.keeper.why_closed = "the device closed the connection"  # unheard of by the device's task, which sleeps
        assert await asyncio.wait_for(plant.write("d.a", 7), 60) == "BadRequestTimeout"
        connects.set()
        await eventually(lambda: link.connected)
        await asyncio.sleep(0.1)
        assert link.count("write") == 0
