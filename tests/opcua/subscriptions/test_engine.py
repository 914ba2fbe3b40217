"""The column engine against a plain model that keeps one object for each item."""

import math
import sys
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.model.batch import Batch
from pipeline.model.status import BAD
from pipeline.model.table import TagTable
from pipeline.model.types import ARRAY, DataType, to_bits
from pipeline.opcua.encoding.packing import DataValues, encode_boxed
from pipeline.opcua.subscriptions import engine
from pipeline.opcua.subscriptions.engine import ItemEngine
from pipeline.opcua.subscriptions.items import DISABLED, ON_STATUS, ON_TIMESTAMP, REPORTING, SAMPLING
from pipeline.opcua.subscriptions.memory import Queues, SessionMemory
from pipeline.opcua.subscriptions.queues import ROW_BYTES
from pipeline.publisher.budget import Budget

TAGS = [
    (DataType.FLOAT64, [0.0, 1.0, 1.5, 2.0, 4.0, math.inf, math.nan]),
    (DataType.INT64, [-(2**63), -1, 0, 1, 2**62, 2**62 + 1, 2**62 + 3]),
    (DataType.UINT64, [0, 1, 2, 2**64 - 1, 2**64 - 2, 2**64 - 4]),
    (DataType.STRING, ["", "a", "b"]),
    (DataType.INT16 | ARRAY, [(0, 0), (1, 0), (0, 2), (0, 0, 0)]),
]


class Rig:
    def __init__(self, size=None, budget=None):
        self.table = TagTable()
        self.table.grow(size or len(TAGS))
        self.engine = ItemEngine(self.table)
        self.items = self.engine.items
        self.budget = budget or Budget()
        self.engine.queues = {
            owner: Queues(self.items, owner, SessionMemory(self.budget), lambda: None) for owner in (1, 2)
        }

    def add(self, owner, slots, **columns):
        rows = self.items.allocate(len(slots), owner)
        for name, value in ({"slot": slots, "mode": REPORTING, "queue_size": 1, "trigger": 1} | columns).items():
            self.items.put(name, rows, value)
        self.items.reindex(rows)
        self.engine.restart(rows)
        self.engine.read(rows)
        return rows

    def emit(self, batch, now=0.0):
        self.table.apply(batch)
        self.engine.offer(batch, now)

    def pop(self, owner, count=10**6):
        log = self.engine.queues[owner].ready
        return DataValues.join(log.pop(count, 2**30)) if log else None


def batch_of(samples):
    """From (value, status, time) by slot."""
    batch = Batch.null(np.array(list(samples)), np.array([TAGS[slot][0] for slot in samples], np.uint8), 0)
    for at, (slot, (value, status, when)) in enumerate(samples.items()):
        batch.status[at], batch.time[at] = status, when
        if isinstance(value, str | tuple):
            batch.boxed[slot] = value if isinstance(value, str) else np.array(value, np.int16)
        elif value is not None:
            batch.bits[at] = to_bits(np.array([value], TAGS[slot][0].dtype))[0]
    return batch


def differs(new, old, band):
    if isinstance(new, tuple) and isinstance(old, tuple) and len(new) == len(old):
        return any(differs(a, b, band) for a, b in zip(new, old, strict=True))
    if repr(new) == repr(old):
        return False
    return not (isinstance(new, int | float) and old is not None and abs(new - old) <= band)


@dataclass
class Item:
    owner: int
    slot: int
    mode: int
    queue_size: int
    discard_oldest: bool
    trigger: int
    deadband: float
    last: tuple | None = None
    queue: list = field(default_factory=list)

    def sample(self, value, status, when):
        if self.mode == DISABLED:
            return
        if self.last and status == self.last[1]:
            newer = self.trigger == ON_TIMESTAMP and not self.deadband and when != self.last[2]
            if self.trigger == ON_STATUS or not (newer or differs(value, self.last[0], self.deadband)):
                return
        self.last = value, status, when
        self.queue.append([value, status, when])
        if len(self.queue) > self.queue_size:
            del self.queue[0 if self.discard_oldest else -2]
            if self.queue_size > 1:
                self.queue[0 if self.discard_oldest else -1][1] |= 0x480


@st.composite
def samples(draw):
    drawn = {}
    for slot in draw(st.lists(st.integers(0, len(TAGS) - 1), min_size=1, unique=True)):
        status = draw(st.sampled_from([0, 0, 0, 0, 0x40000000, 0x80310000]))
        drawn[slot] = None if status >= BAD else draw(st.sampled_from(TAGS[slot][1])), status, draw(st.integers(1, 3))
    return drawn


MODES = st.sampled_from([REPORTING, REPORTING, SAMPLING, DISABLED])
ITEMS = st.builds(
    Item,
    st.integers(1, 2),
    st.integers(0, len(TAGS) - 1),
    MODES,
    st.integers(1, 4),
    st.booleans(),
    st.sampled_from([1, 1, 0, 2]),
    st.sampled_from([0.0, 1.0, 2.5]),
    st.none(),
    st.builds(list),
)
STEPS = st.one_of(
    st.tuples(st.just("emit"), st.lists(samples(), min_size=1, max_size=6)),
    st.tuples(st.just("add"), ITEMS),
    st.tuples(st.just("delete"), st.integers(0, 20)),
    st.tuples(st.just("mode"), st.integers(0, 20), MODES),
    st.tuples(st.just("publish"), st.integers(1, 2), st.integers(1, 12)),
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(ITEMS, min_size=1, max_size=8), st.lists(STEPS, min_size=5, max_size=25))
def test_the_engine_agrees_with_the_model(first, steps):
    rig, model = Rig(), {}
    current = {slot: (values[0], 0, 1) for slot, (_, values) in enumerate(TAGS)}
    rig.emit(batch_of(current))

    def publish(owner, count):
        waiting = sum(len(item.queue) for item in model.values() if (item.owner, item.mode) == (owner, REPORTING))
        values = rig.pop(owner, count) or ()
        assert len(values) == min(waiting, count)
        for at in range(len(values)):
            item = model[values.keys[at]]
            assert (item.owner, item.mode) == (owner, REPORTING)
            wanted = batch_of({item.slot: item.queue.pop(0)})
            for column in ("types", "bits", "status", "time"):
                assert getattr(values, column)[at] == getattr(wanted, column)[0], column
            if wanted.boxed:
                assert values.encoded[at] == encode_boxed(wanted.types[0], wanted.boxed[item.slot])

    for action, *arguments in [("add", item) for item in first] + steps:
        if action == "emit":
            for changes in arguments[0]:
                current |= changes
                rig.emit(batch_of(changes))
                for item in model.values():
                    if item.slot in changes:
                        item.sample(*changes[item.slot])
        elif action == "add":
            (item,) = arguments
            names = "mode", "queue_size", "discard_oldest", "trigger", "deadband"
            model[rig.add(item.owner, [item.slot], **{name: getattr(item, name) for name in names})[0]] = item
            item.sample(*current[item.slot])
        elif action == "publish":
            publish(*arguments)
        elif model:
            row = list(model)[arguments[0] % len(model)]
            item = model[row]
            if action == "delete":
                rig.engine.delete(model.pop(row).owner, np.array([row]))
                continue
            enabled = rig.engine.set_mode(item.owner, np.array([row]), arguments[1])
            rig.engine.restart(enabled)
            rig.engine.read(enabled)
            before, item.mode = item.mode, arguments[1]
            if DISABLED in (before, item.mode):
                item.queue, item.last = [], None
                item.sample(*current[item.slot])
    for owner in (1, 2):
        publish(owner, 1000)


def floats(slots, value):
    batch = Batch.null(np.asarray(slots), np.full(len(slots), DataType.FLOAT32, np.uint8), 0)
    batch.bits[:] = to_bits(np.array([float(value)]))
    return batch


def test_changes_within_the_sampling_interval_are_skipped_but_the_last_arrives():
    rig = Rig()
    rig.emit(floats([0], 0))
    rig.add(1, [0], interval=1.0, queue_size=10)
    for value, now in enumerate([10.0, 10.2, 10.4], 1):
        rig.emit(floats([0], value), now)
    rig.engine.release(10.9)
    assert rig.pop(1).bits.view(float).tolist() == [0, 1]
    rig.engine.release(rig.engine.next_release)
    assert rig.pop(1).bits.view(float).tolist() == [3]
    assert rig.engine.next_release is None


def test_a_tag_polled_at_the_sampling_interval_is_not_held_for_its_jitter():
    rig = Rig()
    rig.add(1, [0], interval=1.0, queue_size=10)
    for value, now in enumerate([10.0, 11.01, 11.99, 13.0]):
        rig.emit(floats([0], value), now)
        assert rig.engine.next_release is None


def test_queues_that_nobody_reads_stay_bounded():
    rig = Rig(1000, Budget(each=300_000))
    rig.add(1, np.arange(1000), queue_size=3)
    rig.add(2, [3], queue_size=10_000, discard_oldest=True)
    for value in range(300):
        rig.emit(floats(np.arange(4, 1000), value))
        rig.emit(batch_of({3: (f"{value:10000}", 0, 1)}))
        assert len(rig.engine.queues[1].ready) < 12_000
        assert len(rig.engine.queues[2].ready) < 40
    texts = rig.pop(2)
    assert texts.status[0] & 0x480
    assert texts.encoded[-1].endswith(b" 299")


@pytest.mark.parametrize("discard_oldest", [True, False])
def test_the_queue_that_holds_most_bytes_gives_way_and_marks_its_gap(discard_oldest):
    rig = Rig(budget=Budget(each=1_000_000))
    numbers, texts = rig.add(1, [0, 3], queue_size=10_000, discard_oldest=discard_oldest)
    rig.pop(1)
    for value in range(500):
        rig.emit(floats([0], value))
        rig.emit(batch_of({3: (f"{value:20000}", 0, 1)}))
        assert rig.engine.queues[1].ready.nbytes <= rig.budget.held <= 1_000_000
    values = rig.pop(1)
    assert values.bits[values.keys == numbers].view(float).tolist() == list(range(500))
    kept, marked = values.encoded[values.keys == texts], values.status[values.keys == texts] == 0x480
    order = [-1, *(int(text[5:]) for text in kept)]
    assert len(kept) > 30 and order[-1] == 499
    assert marked.tolist() == (np.diff(order) > 1).tolist()


def test_python_calls_do_not_grow_with_the_values():
    def calls(size, work):
        rig, events = Rig(size), []
        for owner in (1, 2):
            rig.add(owner, np.arange(size), deadband=0.5, queue_size=10)
        sys.setprofile(lambda *_: events.append(1))
        try:
            work(rig, size)
        finally:
            sys.setprofile(None)
        return len(events)

    def in_bulk(rig, size):
        rig.emit(floats(np.arange(size), 1))
        assert len(rig.pop(1)) == 2 * size

    def singly(rig, size):
        for slot in range(size):
            rig.emit(floats([slot], 1))

    assert calls(40_000, in_bulk) == calls(5000, in_bulk)
    assert calls(20, singly) > calls(10, singly)


def test_consecutive_items_give_what_scattered_ones_do():
    def outcome(order):
        rig, random = Rig(600), np.random.default_rng(1)
        rig.emit(floats(np.arange(600), 0))
        rig.add(1, order, deadband=order % 2 * 1.0, queue_size=order % 3 + 1, interval=order % 5 // 4 * 2.0)
        for now in range(1, 9):
            batch = floats(np.arange(600), 0)
            batch.bits[:] = to_bits(random.integers(0, 4, 600) + 10.0 * (now // 4))
            rig.emit(batch, now)
            rig.engine.release(now + 0.5)
        values = rig.pop(1)
        assert not rig.items.ready.any()
        by_slot = np.argsort(order[values.keys], kind="stable")
        return [column[by_slot].tolist() for column in (order[values.keys], values.bits, values.status)]

    assert outcome(np.arange(600)) == outcome(np.arange(600)[::-1])


def crowd(monkeypatch, **columns):
    """A greedy session with many items on the array, and a modest one. There is time for one piece of the work."""
    monkeypatch.setattr(engine, "AT_ONCE", -1)
    rig = Rig()
    rig.emit(batch_of({4: ((0, 0), 0, 1)}))
    rig.add(1, np.full(2000, 4), queue_size=5, **columns)
    rig.add(2, np.array([4]), queue_size=5, **columns)
    rig.pop(1), rig.pop(2)
    return rig


def catch_up(rig):
    while rig.engine.put_off:
        rig.engine.catch_up()
    return rig.pop(1)


@pytest.mark.parametrize("columns", [{"deadband": 0.5}, {"ranged": True, "index_range": slice(0, 1)}])
def test_a_crowd_of_items_on_an_array_is_sampled_in_turns_after_a_modest_session(monkeypatch, columns):
    rig = crowd(monkeypatch, **columns)
    rig.emit(batch_of({4: ((7, 0), 0, 2)}))
    modest = rig.pop(2)
    assert len(modest) == 1 and len(rig.engine.queues[1].ready) <= 500
    values = catch_up(rig)
    assert len(set(values.keys)) == len(values) == 2000
    assert set(values.encoded) == set(modest.encoded) and set(values.time) == {2} and not values.status.any()


def test_an_item_that_misses_a_change_while_it_is_put_off_has_the_overflow_bit(monkeypatch):
    rig = crowd(monkeypatch, deadband=0.5)
    rig.emit(batch_of({4: ((7, 0), 0, 2)}))
    rig.emit(batch_of({4: ((0, 0), 0, 3)}))
    assert rig.pop(2).time.tolist() == [2, 3]
    values, told = catch_up(rig), {}
    for row, when, status in zip(values.keys.tolist(), values.time.tolist(), values.status.tolist(), strict=True):
        told[row] = (*told.get(row, ()), (when, status))
    assert len(told) == 2000 and set(told.values()) == {((2, 0), (3, 0)), ((3, 0x480),)}


def test_held_changes_of_a_crowd_are_released_in_turns(monkeypatch):
    rig = crowd(monkeypatch, deadband=0.5, interval=1.0)
    rig.items.put("due", slice(None), 1.0)
    rig.emit(batch_of({4: ((7, 0), 0, 2)}))
    rig.engine.release(2.0)
    assert len(rig.pop(2)) == 1 and len(rig.engine.queues[1].ready) <= 500
    assert len(catch_up(rig)) == 2000


def test_many_subscriptions_on_one_tag_are_served_in_turns_and_may_end_meanwhile(monkeypatch):
    monkeypatch.setattr(engine, "AT_ONCE", -1)
    rig = Rig()
    rig.emit(batch_of({0: (0.0, 0, 1)}))
    greedy, queues = SessionMemory(rig.budget), rig.engine.queues
    for owner in range(3, 304):
        queues[owner] = Queues(rig.items, owner, greedy if owner < 303 else SessionMemory(rig.budget), lambda: None)
        rig.add(owner, np.array([0]))
        rig.pop(owner)
    rig.emit(batch_of({0: (1.0, 0, 2)}))
    assert queues[303].ready and sum(bool(each.ready) for each in queues.values()) == 50
    rig.engine.delete(302, rig.items.of(302))
    catch_up(rig)
    assert [owner for owner, each in queues.items() if not each.ready] == [1, 2, 302]


def test_a_message_keeps_to_its_limits_and_its_order_across_long_and_short_parts():
    rig, sizes = Rig(6000), [5000, 10, 20, 6000, 1]
    rig.emit(floats(np.arange(6000), 0))
    rig.add(1, np.arange(6000), queue_size=10)
    rig.pop(1)
    for value, size in enumerate(sizes, 1):
        rig.emit(floats(np.arange(size), value))
    queue = rig.engine.queues[1].ready
    messages = [
        queue.pop(5030, 2**30),
        queue.pop(10**6, 4500 * ROW_BYTES),
        queue.pop(10**6, 1),
        queue.pop(10**6, 2**30),
    ]
    assert [list(map(len, parts)) for parts in messages] == [[5000, 30], [4500], [1], [1500]]
    values = DataValues.join([part for parts in messages for part in parts])
    assert values.bits.view(float).tolist() == np.repeat([1, 2, 3, 4, 5], sizes).tolist()
    assert not queue and not queue.nbytes and not rig.items.ready.any()


def test_options_take_no_memory_until_an_item_uses_them():
    rig = Rig(1000)
    rig.add(1, np.arange(1000), deadband=0.0, interval=0.0)
    rig.emit(floats(np.arange(1000), 1))
    rig.engine.delete(1, np.arange(10))
    columns = "deadband", "interval", "due", "last_encoded", "index_range", "percent"
    assert {getattr(rig.items, name).strides for name in columns} == {(0,)}
    (row,) = rig.add(2, [5], deadband=0.5)
    rig.add(2, np.arange(1000))
    assert np.flatnonzero(rig.items.deadband).tolist() == [row] and len(rig.items.deadband) == len(rig.items.owner)


def test_a_variable_that_stays_bad_is_reported_once():
    rig = Rig()
    rows = rig.items.allocate(1, 1)
    rig.items.mode[rows], rig.items.queue_size[rows], rig.items.trigger[rows] = REPORTING, 10, 1
    for _ in range(3):
        values = DataValues.blank(rows, ARRAY)
        values.status[:] = BAD
        rig.engine.sample(values)
    assert len(rig.pop(1)) == 1
