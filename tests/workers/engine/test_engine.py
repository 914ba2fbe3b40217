import asyncio
import os
import time
from contextlib import closing

import numpy as np
import pytest

from pipeline.model.status import BAD_NOT_READABLE, name_of
from pipeline.ring.frames import ValuesLost
from pipeline.ring.ring import Consumer, Producer, RingPair
from pipeline.runtime.tasks import Backoff
from tests.support.drivers import tag
from tests.support.gateway import eventually
from tests.support.memory_plant import OPERATOR, device, memory_plant
from workers.engine.outbox import Outbox
from workers.engine.schedule import next_due
from workers.engine.tracker import Tracker

LOST = "BadNoCommunication"


async def until_last(plant, name, value):
    await eventually(lambda: plant.seen.get(name, [None])[-1] == value, what=f"{name} = {value}")


async def more_cycles(plant, count=3):
    enough = plant.figure("cycles") + count
    await eventually(lambda: plant.figure("cycles") >= enough)


async def hold(link, request):
    link.log.clear()
    link.held = request
    await eventually(lambda: request in link.log)


def test_polls_stay_on_their_grid_and_missed_ticks_are_skipped():
    assert next_due(10.0, 1.0, 10.3) == (11.0, 0)
    assert next_due(10.0, 1.0, 13.5) == (14.0, 3)


def test_back_off_runs_from_half_a_second_to_thirty_with_jitter():
    backoff = Backoff()
    delays = [backoff.next() for _ in range(20)]
    assert 0.5 <= delays[0] <= 0.625
    assert delays[:6] == sorted(delays[:6])
    assert all(24 <= delay <= 30 for delay in delays[6:])
    assert len(set(delays[6:])) > 1


async def test_a_device_that_starts_off_is_bad_until_it_answers_and_delays_no_other():
    def prepare(plant):
        plant.links["off"].on = False
        plant.links["hung"].held = ("open", None)

    devices = [device(name, {"a": {}}) for name in ("live", "off", "hung")]
    async with memory_plant(*devices, prepare=prepare) as plant:
        await more_cycles(plant)
        assert (plant.seen["live.a"], plant.seen["off.a"]) == ([0], [LOST])
        assert plant.seen["off._status.last_error"] == ["switched off"]
        plant.links["off"].on = True
        await until_last(plant, "off.a", 0)
        assert plant.seen["off._status.connected"] == [False, True]


async def test_the_same_value_is_announced_again_when_the_link_returns():
    async with memory_plant(device("d", {"a": {}}, poll=3600)) as plant:
        await until_last(plant, "d.a", 0)
        plant.links["d"].on_lost("hung up")
        await eventually(lambda: plant.seen["d.a"] == [0, LOST, 0])


async def test_a_fast_group_is_read_in_the_middle_of_a_slow_one():
    slow = {f"s{number}": {"poll": 3600} for number in range(3)}
    async with memory_plant(
        device("d", {"fast": {}} | slow), prepare=lambda p: setattr(p.links["d"], "held", ("read", "s0"))
    ) as plant:
        link = plant.links["d"]
        await eventually(lambda: ("read", "s0") in link.log)
        await asyncio.sleep(0.05)
        link.release.set()
        await until_last(plant, "d.s2", 0)
        await more_cycles(plant)
        assert link.log[link.log.index(("read", "s0")) + 1] == ("read", "fast")
        assert link.log.count(("read", "s0")) == 1
        assert plant.figure("overruns") > 0


async def test_a_write_goes_ahead_of_the_rest_of_a_poll_which_cannot_bring_the_old_value_back():
    async with memory_plant(device("d", {"a": {}, "b": {}})) as plant:
        link = plant.links["d"]
        await until_last(plant, "d.a", 0)
        await hold(link, ("read", "a"))
        writing = asyncio.create_task(plant.write("d.a", 7))
        await asyncio.sleep(0.05)
        link.log.clear()
        link.release.set()
        assert await writing == "Good"
        await more_cycles(plant)
        assert link.log[:3] == [("write", "a"), ("read", "a"), ("read", "b")]
        assert plant.seen["d.a"] == [0, 7]


async def test_a_scaled_write_is_inverted_and_read_back_before_it_is_answered():
    async with memory_plant(device("d", {"a": {"scale": 0.1}}, poll=3600)) as plant:
        await until_last(plant, "d.a", 0)
        assert await plant.write("d.a", 21.5) == "Good"
        await until_last(plant, "d.a", 21.5)
        assert await plant.write("d.a", -1.0) == "BadOutOfRange"
        assert plant.links["d"].memory == {"a": 215}


async def test_a_write_never_leaves_after_its_deadline():
    async with memory_plant(device("d", {"a": {}}, write_timeout=0.05, timeout=30)) as plant:
        link = plant.links["d"]
        await until_last(plant, "d.a", 0)
        await hold(link, ("read", "a"))
        writing = asyncio.create_task(plant.write("d.a", 7))
        await asyncio.sleep(0.2)
        link.release.set()
        assert await writing == "BadRequestTimeout"
        assert link.memory == {}


async def test_writes_caught_by_a_loss_are_not_sent_on_the_next_connection():
    async with memory_plant(device("d", {"a": {}, "b": {}})) as plant:
        link = plant.links["d"]
        await until_last(plant, "d.a", 0)
        link.held = ("write", "a")
        writing = asyncio.gather(plant.write("d.a", 1), plant.write("d.b", 2))
        await eventually(lambda: ("write", "a") in link.log)
        link.on = False
        link.release.set()
        assert await writing == ["BadTimeout", LOST]
        assert await plant.write("d.b", 3) == LOST
        link.on = True
        await until_last(plant, "d.a", 1)
        await more_cycles(plant)
        assert [request for request in link.log if request[0] == "write"] == [("write", "a")]


async def test_a_new_worker_does_not_send_its_predecessors_writes_and_sends_every_value_again():
    async with memory_plant(device("d", {"a": {}})) as plant:
        await until_last(plant, "d.a", 0)
        await plant.engine.stop()
        writing = asyncio.create_task(plant.write("d.a", 7))
        await asyncio.sleep(0.01)
        await plant.start_worker()
        assert await writing == "BadTimeout"
        await eventually(lambda: plant.seen["d.a"] == [0, LOST, 0])
        await more_cycles(plant)
        assert plant.links["d"].memory == {}
        assert plant.counters.replay_gaps.load() == 1


async def test_tags_of_a_silent_worker_leave_good_and_come_back():
    async with memory_plant(device("d", {"a": {}}, poll=3600)) as plant:
        await until_last(plant, "d.a", 0)
        for beat in (time.monotonic_ns() - 4 * 10**9, 2**63):
            plant.heartbeat.store(beat)
            plant.reader.tick()
        await eventually(lambda: plant.seen["d.a"] == [0, LOST, 0])


@pytest.mark.parametrize("tags", [20, 2000], ids=["frames that fit", "a poll larger than the ring"])
async def test_a_full_ring_drops_and_counts_then_every_last_value_and_link_state_arrives(tags):
    names = [f"t{number}" for number in range(tags)]
    async with memory_plant(
        device("d", {name: {} for name in names}, 0.002), device("e", {"a": {}}), ring_size=4096
    ) as plant:
        link = plant.links["d"]
        link.tags_a_request = tags
        await until_last(plant, f"d.{names[-1]}", 0)
        plant.stall_publisher()
        dropped, value = plant.ring.tally().dropped, 0
        while plant.ring.tally().dropped < dropped + 3 * tags:
            value += 1
            link.memory = dict.fromkeys(names, value)
            await more_cycles(plant, 2)
        await hold(link, ("read", "t0"))  # no later poll can bring the values
        plant.links["e"].on = False
        await eventually(lambda: plant.figure("failures", 1))
        plant.reader.start()
        await eventually(lambda: all(plant.seen[f"d.{name}"][-1] == value for name in names))
        assert plant.seen["e.a"] == [0, LOST]
        tally = plant.ring.tally()
        assert tally.dispatched == 1 + sum(len(plant.seen[f"d.{name}"]) for name in names)


async def test_a_reload_repeats_nothing_for_the_tags_that_stay():
    async with memory_plant(device("d", {"a": {}, "b": {}, "gone": {}})) as plant:
        await until_last(plant, "d.a", 0)
        await plant.reload(device("d", {"new": {}, "a": {}, "b": {"poll": 0.01}}))
        await until_last(plant, "d.new", 0)
        await more_cycles(plant)
        assert (plant.seen["d.a"], plant.seen["d.b"], plant.seen[""]) == ([0], [0], ["BadNodeIdUnknown"])
        assert plant.links["d"].log.count(("open", None)) == 1


async def test_frames_and_writes_of_an_old_plan_do_not_land_on_the_new_one():
    async with memory_plant(device("d", {"a": {}})) as plant:
        link = plant.links["d"]
        await until_last(plant, "d.a", 0)
        plant.stall_publisher()
        link.memory["a"] = 5
        await more_cycles(plant)
        await hold(link, ("read", "a"))
        writing = asyncio.create_task(plant.write("d.a", 7))
        await asyncio.sleep(0.01)
        await plant.reload(device("d", {"a": {"scale": 10}}))
        link.release.set()
        plant.reader.start()
        assert await writing == "BadNotWritable"
        await eventually(lambda: plant.seen["d.a"] == [0, 50])


async def test_a_driver_that_never_returns_loses_its_device():
    async with memory_plant(device("d", {"a": {}})) as plant:
        await until_last(plant, "d.a", 0)
        await hold(plant.links["d"], ("read", "a"))
        for _ in range(100):
            plant.engine.tick()
        await until_last(plant, "d.a", LOST)


async def test_groups_that_overrun_do_not_starve_a_slower_one():
    def prepare(plant):
        plant.links["d"].delay = 0.02

    tags = {"fast": {"poll": 0.005}, "middle": {"poll": 0.01}, "slow": {"poll": 0.015}}
    async with memory_plant(device("d", tags), prepare=prepare) as plant:
        log = plant.links["d"].log
        await eventually(lambda: len(log) > 40)
        assert log[:40].count(("read", "slow")) >= 5


async def test_a_device_that_connects_and_never_answers_is_tried_ever_more_rarely(monkeypatch):
    delays = []

    class Recorded(Backoff):
        def next(self):
            delays.append(super().next())
            return 0

    async def connect():
        pass

    def prepare(plant):
        plant.links["d"].on, plant.links["d"].open = False, connect

    monkeypatch.setattr("workers.engine.device_task.Backoff", Recorded)
    async with memory_plant(device("d", {"a": {}}), prepare=prepare) as plant:
        await eventually(lambda: len(delays) > 8 and "d.a" in plant.seen)
        assert min(delays[6:]) >= 24
        assert (plant.seen["d.a"], plant.seen["d._status.connected"]) == ([LOST], [False])


async def test_a_batch_that_outlasts_its_time_still_has_a_true_result_for_each_write(monkeypatch):
    monkeypatch.setattr("pipeline.publisher.commands._GRACE", 30)  # the worker must answer first, on a busy machine too
    async with memory_plant(device("d", {"a": {}, "b": {}, "c": {}}, write_timeout=1, timeout=0.01)) as plant:
        await until_last(plant, "d.c", 0)
        plant.links["d"].held = ("write", "b")
        results = await plant.hub.writes.write(OPERATOR, [("d.a", 1), ("d.b", 2), ("d.c", 3)])
        assert list(map(name_of, results)) == ["Good", "BadTimeout", "BadRequestTimeout"]


async def test_a_write_that_expires_behind_a_slow_request_is_reported_as_not_sent():
    async with memory_plant(device("d", {"a": {}}, write_timeout=0.01, timeout=30)) as plant:
        await until_last(plant, "d.a", 0)
        await hold(plant.links["d"], ("read", "a"))
        writing = asyncio.create_task(plant.write("d.a", 7))
        await eventually(lambda: plant.engine.tick() or writing.done())
        assert writing.result() == "BadRequestTimeout"
        plant.links["d"].release.set()
        await more_cycles(plant)
        assert plant.links["d"].memory == {}


@pytest.mark.parametrize("changes", [1, 3])
async def test_changes_that_a_full_ring_lost_for_good_are_told_before_newer_values(changes):
    async with memory_plant(device("d", {"a": {}, "b": {}}, 0.002), ring_size=4096) as plant:
        link, obey, told = plant.links["d"], plant.reader._obey, []

        def note(index, message):
            if isinstance(message, ValuesLost):
                told.append((message.slots.tolist(), message.count, plant.seen["d.a"][-1]))
            else:
                obey(index, message)

        async def change():
            link.memory["a"] = link.memory.get("a", 0) + 1
            await more_cycles(plant, 2)

        plant.reader._obey = note
        await until_last(plant, "d.b", 0)
        plant.stall_publisher()
        while not plant.ring.tally().dropped:
            await change()
        last_taken = link.memory["a"] - 1
        for _ in range(changes - 1):
            await change()
        plant.reader.start()
        await until_last(plant, "d.a", link.memory["a"])
        assert told == [([plant.hub.table.slot_of["d.a"]], changes - 1, last_taken)] * (changes > 1)


async def test_a_reload_refuses_the_waiting_writes_of_a_tag_that_it_takes_away():
    async with memory_plant(device("d", {"a": {}, "b": {}}, timeout=30, write_timeout=30)) as plant:
        link = plant.links["d"]
        await until_last(plant, "d.b", 0)
        await hold(link, ("read", "a"))
        alone = asyncio.create_task(plant.write("d.b", 1))
        mixed = asyncio.create_task(plant.hub.writes.write(OPERATOR, [("d.b", 2), ("d.a", 3)]))
        await eventually(lambda: len(plant.engine._devices[0][0].writer.waiting) == 2)
        await plant.reload(device("d", {"a": {}}, timeout=30, write_timeout=30))
        assert await alone == "BadNotWritable"
        link.release.set()
        assert list(map(name_of, await mixed)) == ["BadNotWritable", "Good"]
        assert link.memory == {"a": 3}


async def test_no_new_device_is_polled_while_others_are_still_being_planned():
    async with memory_plant(old := device("old", {"a": {}})) as plant:
        await more_cycles(plant)
        asked_before, make_link = [], plant.link

        def link(settings):
            asked_before.append(sum(len(each.log) for name, each in plant.links.items() if name != "old"))
            return make_link(settings)

        plant.link = link
        await plant.reload(old, *(device(f"d{at}", {"a": {}}) for at in range(20)))
        await until_last(plant, "d19.a", 0)
        assert asked_before == [0] * 20


@pytest.mark.parametrize(("tags", "at_once"), [(10, 0), (1000, 10)])
async def test_frames_of_one_turn_wake_the_publisher_once_unless_they_crowd_the_ring(tags, at_once):
    def wake_ups():
        try:
            return os.eventfd_read(rings.wake_publisher)
        except BlockingIOError:
            return 0

    with closing(RingPair.create(2**16, 4096)) as rings:
        outbox, consumer = (
            Outbox(Producer(rings.values, rings.wake_publisher)),
            Consumer(rings.values, rings.wake_worker),
        )
        for _ in range(2):
            for index in range(10):
                tracker = Tracker(np.arange(tags), [tag("a", "int16")] * tags)
                tracker.mark_unread(BAD_NOT_READABLE, 1)
                outbox.flush(index, tracker)
                assert len(consumer.pop(2**16)) == 1
            assert wake_ups() == at_once
            await asyncio.sleep(0)
            assert wake_ups() == (not at_once)
