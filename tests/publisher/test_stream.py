"""What the record stream makes of new values, replays, restarts, reloads and wrong clocks."""

import time
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.model import status
from pipeline.model.batch import Batch
from pipeline.model.records import Gap, GapCause
from pipeline.publisher.hub import Hub
from pipeline.publisher.stream import Beginning
from tests.support.alarms import publisher
from tests.support.memory_plant import device, plan_of
from tests.support.recorder import Recorder

SECOND = 10**9
TAGS = {"a": {}, "b": {}}


class Watermark(SimpleNamespace):
    value = 0

    def load(self):
        return self.value

    def store(self, value):
        self.value = value


def start(beginning=None, tags=TAGS):
    hub = Hub(plan_of(device("d", tags)), beginning=beginning)
    hub.stream.subscribe(recorder := Recorder())
    return hub, recorder


def emit(hub, name, value, at, code=status.GOOD):
    slots = np.array([hub.table.slot_of[name]])
    batch = Batch.null(slots, hub.table.types[slots], code, at)
    batch.bits[:] = value
    hub.emit(batch)


def test_a_replay_is_dropped_and_a_change_with_the_same_time_is_not():
    hub, recorder = start()
    now = time.time_ns()
    for value in (1, 1, 2):
        emit(hub, "d.a", value, now)
    assert recorder.changes["d.a"] == [(now, 1), (now + 1000, 2)]


def test_of_batches_that_go_to_logic_together_only_the_replays_are_dropped():
    hub, recorder = start()
    hub.calculate, now = lambda parts: None, time.time_ns()
    emit(hub, "d.a", 0, now)
    slots = [np.array([hub.table.slot_of[name]]) for name in ("d.a", "d.b")]
    hub.emit(*[Batch.null(slot, hub.table.types[slot], status.GOOD, now + SECOND) for slot in slots])
    assert (recorder.changes["d.a"], recorder.changes["d.b"]) == ([(now, 0)], [(now + SECOND, 0)])


def test_an_unchanged_value_that_is_read_again_is_recorded_only_to_end_a_gap():
    hub, recorder = start()
    now = time.time_ns()
    emit(hub, "d.a", 1, now - 5 * SECOND)
    emit(hub, "d.a", 1, now - 4 * SECOND)
    assert recorder.changes["d.a"] == [(now - 5 * SECOND, 1)]
    hub.stream.record_loss(np.array([hub.table.slot_of["d.a"]]), Gap(GapCause.OVERFLOW, now - 3 * SECOND, now, 1))
    for age in (4, 2, 1):
        emit(hub, "d.a", 1, now - age * SECOND)
    assert recorder.changes["d.a"][1:] == [(now - 3 * SECOND, "BadDataLost"), (now - 2 * SECOND, 1)]


def test_after_a_kill_the_backlog_keeps_its_times_behind_a_mark():
    now = time.time_ns()
    beginning = Beginning(now - 600 * SECOND, Watermark())
    hub, first = start(beginning)
    emit(hub, "d.b", 7, now - 500 * SECOND)
    emit(hub, "d.a", 36, now - 5 * SECOND)
    hub, second = start(beginning)
    backlog = [(now - age * SECOND, 41 - age) for age in (3, 2, 1)]
    for at, value in [*backlog, backlog[-1]]:
        emit(hub, "d.a", value, at)
    emit(hub, "d.b", 7, now - 500 * SECOND)
    mark = (now - 5 * SECOND + 1000, "BadDataLost")
    assert [(gap.cause, gap.since) for gap in first.gaps + second.gaps] == [
        (GapCause.RESTART, None),
        (GapCause.RESTART, now - 5 * SECOND),
    ]
    assert second.changes["d.a"] == [mark, *backlog]
    assert second.changes["d.b"][0] == mark and second.changes["d.b"][1] >= (now, 7)


def test_a_replay_from_before_the_mark_of_its_outage_is_not_given_a_later_time():
    now = time.time_ns()
    hub, recorder = start(Beginning(now - 600 * SECOND, Watermark()))
    emit(hub, "d.a", 1, now - 100 * SECOND)
    emit(hub, "d.a", 0, mark := now - 75 * SECOND, status.BAD_NO_COMMUNICATION)
    for value, age in (2, 95), (3, 90), (4, 50):
        emit(hub, "d.a", value, now - age * SECOND)
    assert recorder.changes["d.a"][1:] == [(mark, "BadNoCommunication"), (now - 50 * SECOND, 4)]


def test_nor_is_it_if_a_consumer_lost_records_during_the_outage():
    now = time.time_ns()
    hub, recorder = start(Beginning(now - 600 * SECOND, Watermark()))
    hub.stream.subscribe(other := Recorder())
    emit(hub, "d.a", 1, now - 20 * SECOND)
    emit(hub, "d.a", 0, now - 18 * SECOND, status.BAD_NO_COMMUNICATION)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: now - 15 * SECOND)
        hub.stream.resume(other, Gap(GapCause.NO_ROOM, now - 16 * SECOND, now - 15 * SECOND, 5))
    emit(hub, "d.a", 2, now - 19 * SECOND)
    assert recorder.values("d.a") == [1, "BadNoCommunication"]


def test_nor_is_it_if_the_publisher_was_replaced_during_the_outage():
    now = time.time_ns()
    beginning = Beginning(now - 600 * SECOND, Watermark())
    hub, _ = start(beginning)
    emit(hub, "d.a", 1, now - 20 * SECOND)
    emit(hub, "d.a", 0, down := now - 18 * SECOND, status.BAD_NO_COMMUNICATION)
    emit(hub, "d.b", 7, died := now - 16 * SECOND)
    hub, recorder = start(beginning)
    emit(hub, "d.a", 0, down, status.BAD_NO_COMMUNICATION)
    emit(hub, "d.a", 2, now - 19 * SECOND)
    hub.stream.caught_up()
    assert recorder.changes["d.a"][-1] == (died + 2000, "BadNoCommunication")
    hub.stream.caught_up()  # nothing newer has come, so that value holds now
    assert recorder.values("d.a")[-1] == 2 and recorder.changes["d.a"][-1][0] >= now


def test_a_slow_clock_cannot_put_a_new_value_before_a_restart():
    now = time.time_ns()
    hub, recorder = start(Beginning(now, Watermark()))
    for value in (1, 2, 3):
        emit(hub, "d.a", value, now - (1200 - value) * SECOND)
    assert recorder.values("d.a") == [1, 2, 3] and recorder.changes["d.a"][0][0] > now


def test_a_clock_that_is_set_back_begins_anew_and_says_so():
    hub, recorder = start()
    now = time.time_ns()
    emit(hub, "d.a", 1, ahead := now + 40 * 86400 * SECOND)
    emit(hub, "d.a", 0, now, status.BAD_NO_COMMUNICATION)
    emit(hub, "d.a", 2, now)
    assert recorder.changes["d.a"] == [(ahead, 1), (ahead + 1000, "BadNoCommunication"), (now, 2)]
    assert recorder.gaps[-1].cause is GapCause.CLOCK


def test_a_fast_source_is_no_set_back_and_one_that_reboots_to_the_past_ends_on_its_newest():
    hub, recorder = start()
    now = time.time_ns()
    emit(hub, "d.a", 1, now + 1200 * SECOND)
    hub.stream.resume(recorder, Gap(GapCause.NO_ROOM, now, now, 0))
    assert GapCause.CLOCK not in [gap.cause for gap in recorder.gaps]
    emit(hub, "d.a", 2, 946684800 * SECOND)
    assert recorder.changes["d.a"][-1] >= (now, 2)


@given(st.lists(st.tuples(st.integers(-3600, 0), st.booleans()), max_size=30))
def test_times_rise_and_no_change_is_lost_outside_a_gap_whatever_the_source_says(changes):
    hub, recorder = start()
    now = time.time_ns()
    for number, (seconds, bad) in enumerate(changes):
        before = recorder.values("d.a")
        emit(hub, "d.a", number, at := now + seconds * SECOND + number, status.BAD_TIMEOUT * bad)
        if recorder.values("d.a") != [*before, "BadTimeout" if bad else number]:
            marked, last = recorder.changes["d.a"][-1]
            assert not bad and recorder.values("d.a") == before and last == "BadTimeout" and at < marked - 2 * SECOND
    assert all(later[0] - earlier[0] >= 1000 for earlier, later in pairwise(recorder.changes["d.a"]))


def test_a_reload_ends_removed_tags_before_it_tells_of_the_new_list():
    hub, recorder = start()
    for name in ("d.a", "d.b"):
        emit(hub, name, 1, time.time_ns())
    hub.stream.subscribe(late := Recorder("d.b", "d.c"))
    hub.prepare_reload(plan_of(device("d", {"b": {}, "c": {}}), previous=hub.plan))()
    emit(hub, "d.c", 3, time.time_ns())
    hub.stream.unsubscribe(recorder)
    assert {name: recorder.values(name) for name in ("d.a", "d.b", "d.c")} == {
        "d.a": [1, "BadNodeIdUnknown"],
        "d.b": [1, "BadShutdown"],
        "d.c": [3, "BadShutdown"],
    }
    assert ({name: late.values(name) for name in late.changes}, late.gaps) == ({"d.b": [1], "d.c": [3]}, [])


def test_a_consumer_that_lost_records_gets_a_mark_and_the_present():
    hub, recorder = start()
    hub.stream.subscribe(other := Recorder())
    emit(hub, "d.a", 1, since := time.time_ns())
    hub.stream.resume(recorder, Gap(GapCause.NO_ROOM, since, time.time_ns(), 5))
    assert (recorder.values("d.a"), other.values("d.a")) == ([1, "BadDataLost", 1], [1])


@pytest.mark.parametrize("wanted", [(), ("twice",)])
async def test_a_poll_and_what_is_calculated_from_it_are_one_record(tmp_path, wanted):
    async with publisher(tmp_path, "calculated: {twice: {expression: d.a * 2}}") as plant:
        plant.hub.stream.subscribe(recorder := Recorder(*wanted))
        plant.set(a=2)
        assert recorder.batches[-1] == list(wanted or ("d.a", "twice"))


CHAIN = "calculated: {twice: {expression: d.a * 2}, more: {expression: twice + d.b}, other: {expression: d.b}}"


@pytest.mark.asyncio
async def test_a_loss_reaches_what_is_calculated_from_the_tag_and_an_unchanged_result_ends_it(tmp_path):
    async with publisher(tmp_path, CHAIN) as plant:
        plant.hub.stream.subscribe(recorder := Recorder())
        plant.set(a=2, b=1)
        now = time.time_ns()
        plant.hub.record_loss(np.array([plant.hub.table.slot_of["d.a"]]), Gap(GapCause.OVERFLOW, now, now, 1))
        plant.set(a=2)
        plant.set(a=2)
        assert {name: recorder.values(name) for name in ("d.a", "twice", "more", "other")} == {
            "d.a": [2, "BadDataLost", 2],
            "twice": [4, "BadDataLost", 4],
            "more": [5, "BadDataLost", 5],
            "other": [1],
        }


@pytest.mark.asyncio
async def test_a_calculated_tag_has_a_gap_from_the_reload_until_its_new_input_has_a_value(tmp_path):
    async with publisher(tmp_path, CHAIN) as plant:
        plant.hub.stream.subscribe(recorder := Recorder())
        plant.set(a=2, b=1)
        reloaded = time.time_ns()
        await plant.reload(CHAIN, plant.device.replace("hr0,", "hr100,"))
        plant.set(a=2)
        assert recorder.values("more") == [5, "BadWaitingForInitialData", 5]
        assert recorder.changes["more"][1][0] >= reloaded


@pytest.mark.asyncio
async def test_an_outage_is_recorded_from_its_beginning_and_shown_live_from_when_it_was_noticed(tmp_path):
    async with publisher(tmp_path, CHAIN) as plant:
        plant.hub.stream.subscribe(recorder := Recorder())
        began, slot = time.time_ns(), plant.hub.table.slot_of["d.a"]
        plant.set(at=began, a=2)
        with plant.hub.stream.outage_since(began + SECOND):
            plant.hub.invalidate(np.array([slot]), status.BAD_NO_COMMUNICATION, began + 25 * SECOND)
        assert plant.hub.table.time[slot] == began + 25 * SECOND
        plant.set(at=began + 9 * SECOND, a=3)
        for name, value in (("d.a", 3), ("twice", 6)):
            assert recorder.changes[name][-2:] == [(began + SECOND, "BadNoCommunication"), (began + 9 * SECOND, value)]
