import sqlite3
import threading
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.config.sections.history import HistorySettings
from pipeline.formats.samples import OpenBlock, Samples
from pipeline.history import surface, writer
from pipeline.history.chunk import now
from pipeline.history.reader import reading
from pipeline.history.writer import Writer
from pipeline.model import status
from pipeline.model.status import BAD_DATA_LOST
from pipeline.opcua.history.paging import BAD_BOUND_NOT_FOUND, raw_page, time_domain, with_bounds
from pipeline.publisher.history_access import EARLIEST, LATEST
from tests.support.alarms import DEVICE, publisher
from tests.support.gateway import eventually
from tests.support.history import clock_off_by, integers, kept, stored, write

KEPT = DEVICE.replace("{address", "{history: true, address")
TAG = kept("t")
MANY = kept(*(f"t{slot}" for slot in range(2000)))


def days_later(days):
    return clock_off_by(days * 86400)


def pages(reader, start, end, size, bounds=False):
    cursor, found = time_domain(start, end, size), []
    cursor = with_bounds(reader, "t", cursor) if bounds else cursor
    while cursor:
        page, cursor = raw_page(reader, "t", cursor, size)
        assert len(page) == size or not cursor
        found.append(page)
    return Samples.join(found)


@pytest.fixture(scope="module")
def five_values(tmp_path_factory):
    path = tmp_path_factory.mktemp("history") / "file"
    with closing(Writer(path)) as output:
        for when in (10, 12, 13, 15, 16):
            write(output, TAG, [integers([0], when, when)])
    return path


@pytest.mark.parametrize(
    ("start", "end", "plain", "bounded"),
    [
        (10, 15, [10, 12, 13], [10, 12, 13, 15]),
        (11, 14, [12, 13], [10, 12, 13, 15]),
        (15, 10, [15, 13, 12], [15, 13, 12, 10]),
        (14, 11, [13, 12], [15, 13, 12, 10]),
        (9, 15, [10, 12, 13], [-9, 10, 12, 13, 15]),
        (11, 17, [12, 13, 15, 16], [10, 12, 13, 15, 16, -17]),
        (17, 9, [16, 15, 13, 12, 10], [-17, 16, 15, 13, 12, 10, -9]),
        (7, 8, [], [-7, 10]),
        (18, 19, [], [16, -19]),
        (15, 15, [15], [15, 16]),
        (14, 14, [], [13, 15]),
    ],
)
@pytest.mark.parametrize("size", [1, 2, 100])
def test_time_domains_and_bounds(five_values, start, end, plain, bounded, size):
    """A negative time is a bound that was not found."""
    with reading(five_values) as reader:
        assert pages(reader, start, end, size).time.tolist() == plain
        found = pages(reader, start, end, size, bounds=True)
        assert np.where(found.rows["status"] == BAD_BOUND_NOT_FOUND, -found.time, found.time).tolist() == bounded


def test_a_count_ends_a_read_that_has_one_time(five_values):
    with reading(five_values) as reader:
        assert pages(reader, 11, None, 2).time.tolist() == [12, 13]
        assert pages(reader, None, 15, 2).time.tolist() == [15, 13]
        assert pages(reader, 14, None, 9, bounds=True).time.tolist() == [13, 15, 16, 1_000_016]


@settings(max_examples=40)
@given(st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=4), max_size=8), st.integers(1, 5))
def test_pages_give_each_value_once_whatever_the_clock_did(tmp_path_factory, writes, size):
    path, expected = tmp_path_factory.mktemp("history") / "file", []
    with closing(Writer(path)) as output, mock.patch.object(writer, "MERGE_BLOCKS", 3):
        for times in writes:
            batches = [integers([0, 1], [len(expected) + n, 99], when) for n, when in enumerate(times)]
            expected += [(when, len(expected) + n) for n, when in enumerate(times)]
            write(output, kept("t", "other"), batches)
    with reading(path) as reader:
        assert pages(reader, 1, 10, size).rows[["time", "bits"]].tolist() == sorted(expected)
        assert pages(reader, 9, 0, size).rows[["time", "bits"]].tolist() == sorted(expected, reverse=True)


def test_reading_one_tag_decompresses_little(tmp_path):
    with closing(Writer(tmp_path / "file")) as output, mock.patch.object(writer, "MERGE_BLOCKS", 4):
        for when in range(1, 13):
            write(output, MANY, [integers(range(2000), when, when)])
    with mock.patch("pipeline.history.reader.OpenBlock", wraps=OpenBlock) as decode:
        assert stored(tmp_path / "file", "t700") == list(range(1, 13))
    assert 12 <= sum(call.args[1] for call in decode.call_args_list) < 2000 * 12 / 10


def test_retention_by_size_and_by_age(tmp_path):
    path, random = tmp_path / "file", np.random.default_rng(1)
    with closing(Writer(path)) as output:
        for when in range(1, 61):
            batch = integers(range(2000), random.integers(0, 2**62, 2000), when)
            batch.bits[0] = when
            size = write(output, MANY, [batch], settings=HistorySettings(max_size=2**19, min_free=0))
        left = stored(path, "t0")
        assert 2**18 < size < 1.2 * 2**19
        assert 5 < len(left) < 40
        assert left == list(range(61 - len(left), 61))
        for days in range(1, 32):
            with days_later(days):
                write(output, MANY, [integers([0], 99, 99)] if days == 31 else [])
    assert stored(path, "t0") == [60, 99]  # 60 held until then
    assert path.stat().st_size < 2**18


async def test_every_type_comes_back_and_a_stop_is_marked(tmp_path):
    async with publisher(tmp_path, "calculated: {c: {expression: d.a * 2, history: true}}", KEPT) as p:
        p.set(a=0.1, n=-(2**63), u=2**64 - 1, run=True, label="Tür", row=np.array([1, -2, 3], np.int16))
        p.set(status.BAD_TIMEOUT, label=None)
        p.set(label="")
    path = p.history.path
    firsts = [stored(path, name)[0] for name in ("d.a", "d.n", "d.u", "d.run", "c")]
    assert firsts == [0.1, -(2**63), 2**64 - 1, True, 0.2]
    assert stored(path, "d.row")[0].tolist() == [1, -2, 3]
    async with publisher(tmp_path, "", KEPT) as p:
        p.set(label="again")
        await p.history.flush()
        assert stored(path, "d.label") == ["Tür", status.BAD_TIMEOUT, "", status.BAD_SHUTDOWN, "again"]
        with closing(sqlite3.connect(path)) as live, closing(sqlite3.connect(tmp_path / "copy")) as copy:
            live.backup(copy)
        assert stored(tmp_path / "copy", "d.label")[-1] == "again"


async def test_a_value_with_an_old_source_time_still_ends_a_gap(tmp_path):
    for _ in range(2):
        async with publisher(tmp_path, "", KEPT) as p:
            p.set(a=1, at=10**18)
            p.set(status.BAD_NO_COMMUNICATION, a=None)
            p.set(a=1, at=10**18)
    assert stored(p.history.path, "d.a") == [1, status.BAD_NO_COMMUNICATION, 1, status.BAD_SHUTDOWN] * 2


async def test_it_costs_nothing_until_a_reload_asks_for_it(tmp_path):
    threads = set(threading.enumerate())
    async with publisher(tmp_path) as p:
        p.set(a=1)
        await p.history.flush()
        assert not (p.hub.sinks or set(threading.enumerate()) - threads or (tmp_path / "state").exists())
        await p.reload("history: {flush: 50ms}", KEPT)
        p.set(a=2)
        await eventually(lambda: p.history.state()["history"]["stored"] == 2)
        assert set(threading.enumerate()) - threads
        await p.reload("", DEVICE)
        p.set(a=3)
    assert stored(p.history.path, "d.a") == [1, 2, status.BAD_OUT_OF_SERVICE]


@pytest.mark.parametrize("then", ["flush", "timer", "stop"])
async def test_a_reader_of_values_does_not_wait_for_events_and_they_are_stored_all_the_same(
    tmp_path, then, monkeypatch
):
    monkeypatch.setattr(surface, "_FLOOD", 1)

    def events():
        with reading(p.history.path) as reader:
            return [event["active"] for _, event in reader.events(EARLIEST, LATEST)]

    text = f"alarms: {{hot: {{when: d.a > 1}}}}\nhistory: {{flush: {'1s' if then == 'timer' else '1min'}}}"
    async with publisher(tmp_path, text, KEPT) as p:
        for value in (2, 0):
            p.set(a=value)
            await p.history.flush(events=False)
        assert stored(p.history.path, "d.a") == [2, 0]
        assert then == "timer" or not events()
        if then == "flush":
            await p.history.flush()
        while then == "timer" and len(events()) < 2:  # reads that never end must not put them off
            p.set(b=now())
            await p.history.flush(events=False)
        assert then == "stop" or events() == [True, False]
    assert events() == [True, False] and not p.history._waiting


async def test_values_wait_in_memory_while_the_disk_has_no_room_for_a_file(tmp_path, caplog):
    async with publisher(tmp_path, "", KEPT) as p:
        p.set(a=1)
        await p.history.flush()
        await p.reload("history: {min_free: 999999GB, flush: 50ms}")
        p.set(a=2)
        await p.history.flush()
        p.set(a=3)
        assert "history has stopped" in caplog.text
        await p.reload("")
        await eventually(lambda: not p.history.state()["history"]["error"])
        assert p.history.state()["history"]["lost"] == 0
    assert stored(p.history.path, "d.a") == [1, 2, 3, status.BAD_SHUTDOWN]


async def test_a_disk_that_hangs_takes_bounded_memory(tmp_path):
    async with publisher(tmp_path, "history: {flush: 50ms}", KEPT) as p:
        with mock.patch.object(surface, "MAX_WAITING", 70):
            for value in range(10):
                p.set(a=value)
        await eventually(lambda: not p.history.state()["history"]["error"])
        assert p.history.state()["history"]["lost"] == 7
    assert stored(p.history.path, "d.a") == [0, 1, 2, BAD_DATA_LOST, 9, status.BAD_SHUTDOWN]


def test_a_file_of_another_format_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "file")) as database:
        database.execute("PRAGMA user_version = 99")
    before = (tmp_path / "file").read_bytes()
    with pytest.raises(sqlite3.DatabaseError, match="format 99"):
        write(Writer(tmp_path / "file"), TAG, [])
    assert (tmp_path / "file").read_bytes() == before


def test_a_clock_that_is_set_years_ahead_deletes_nothing(tmp_path):
    for value, days in enumerate([0, 4000, 0], 1):
        with closing(Writer(tmp_path / "file")) as output, days_later(days):
            write(output, TAG, [integers([0], value, now())], [{"time": value * 1000}], final=True)
    assert stored(tmp_path / "file", "t", covered_too=True) == [1, BAD_DATA_LOST, 3, 2]
    with reading(tmp_path / "file") as reader:
        assert [when for when, _ in reader.events(EARLIEST, LATEST)] == [1, 2, 3]


def test_a_full_file_keeps_the_newest_after_the_clock_is_set_back(tmp_path):
    random = np.random.default_rng(1)
    with closing(Writer(tmp_path / "file")) as output:
        for when in range(1, 31):
            batch = integers(range(2000), random.integers(0, 2**62, 2000), when)
            batch.bits[0] = when
            with days_later(5 if when < 25 else 0):
                write(output, MANY, [batch], settings=HistorySettings(max_size=2**18, min_free=0))
    assert stored(tmp_path / "file", "t0")[-5:] == [26, 27, 28, 29, 30]


async def test_long_text_counts_toward_the_memory_that_a_hung_disk_may_take(tmp_path):
    async with publisher(tmp_path, "", KEPT) as p:
        with mock.patch.object(surface, "MAX_WAITING", 1000):
            for letter in "abc":
                p.set(label=letter * 60_000)
        assert p.history.state()["history"]["lost"] == 2


async def test_a_changed_expression_goes_on_after_the_mark_of_the_reload(tmp_path):
    async with publisher(tmp_path, "calculated: {c: {expression: d.a * 2, history: true}}") as p:
        p.set(a=1)
        await p.reload("calculated: {c: {expression: d.a * 3, history: true}}")
    assert stored(p.history.path, "c") == [2, status.BAD_OUT_OF_SERVICE, 3, status.BAD_SHUTDOWN]


@pytest.mark.parametrize("merge_at", [2, 1000])
def test_a_steady_value_outlives_its_block(tmp_path, merge_at):
    path, names = tmp_path / "file", kept("steady", "busy")
    with closing(Writer(path)) as output, mock.patch.object(writer, "MERGE_BLOCKS", merge_at):
        for day in range(1, 13):
            batch = integers([0, 1] if day < 3 else [1], day, day)
            with days_later(day):
                write(output, names, [batch], settings=HistorySettings(max_age=2.5 * 86400, min_free=0))
            assert stored(path, "steady") in ([1], [1, 2], [2])
    assert stored(path, "steady") == [2]
    assert stored(path, "busy")[0] >= 9
