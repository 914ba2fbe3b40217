"""Floods of alarms, small disks, locks and slow readers."""

import json
import shutil
import sqlite3
import subprocess
from contextlib import closing
from itertools import islice
from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.config.sections.history import HistorySettings
from pipeline.history import reader as reader_module
from pipeline.history import writer
from pipeline.history.chunk import Chunk, now
from pipeline.history.events import decode_events
from pipeline.history.reader import reading
from pipeline.history.writer import Writer
from pipeline.model.status import BAD_SHUTDOWN
from pipeline.publisher.history_access import EARLIEST, LATEST
from tests.history.test_store import KEPT, MANY, TAG
from tests.stored.test_stored_formats import unpack
from tests.support.alarms import publisher, write_config
from tests.support.gateway import RINGWAY, eventually
from tests.support.history import integers, stored, write


def events_in(path, low=EARLIEST, high=LATEST, reverse=False):
    with reading(path) as reader:
        return [event for _, event in reader.events(low, high, reverse)]


def noise(random, value):
    batch = integers(range(2000), random.integers(0, 2**62, 2000), now())
    batch.bits[0] = value
    return [batch]


async def test_200_chattering_alarms_are_compact_and_push_out_no_values(tmp_path, caplog):
    alarms = {f"area{n}.too_hot": {"when": "d.a > 0", "message": f"Zone {n} is at {{d.a:.1f}}"} for n in range(200)}
    async with publisher(tmp_path, f"history: {{max_size: 256KiB}}\nalarms: {json.dumps(alarms)}", KEPT) as p:
        for turn in range(80):
            p.set(a=turn * (1 - turn % 2) + 1 - turn % 2, n=turn)
            await eventually(lambda turn=turn: len(p.events) == 200 * (turn + 1))
            await p.history.flush()
            if turn == 9:
                assert events_in(p.history.path) == p.events
                assert p.history.state()["history"]["bytes"] < 2**16 + 2000 * 40 < len(json.dumps(p.events)) / 7
    assert stored(p.history.path, "d.n") == [*range(80), BAD_SHUTDOWN]
    left = events_in(p.history.path)
    assert 2000 < len(left) < len(p.events)
    assert left == p.events[-len(left) :]
    assert caplog.text.count("history.max_size is reached, so alarm events are deleted after") == 1
    assert "values are deleted" not in caplog.text


def test_a_flood_of_values_pushes_out_no_events(tmp_path, caplog):
    path, random, small = tmp_path / "file", np.random.default_rng(1), HistorySettings(max_size=2**18, min_free=0)
    with closing(Writer(path)) as output:
        for turn in range(30):
            write(output, MANY, noise(random, turn), [{"time": turn * 1000}], small)
    assert (len(events_in(path)), stored(path, "t0")[0] > 10) == (30, True)
    assert caplog.text.count("history.max_size is reached, so values are deleted after 0.0 hours") == 1


@settings(max_examples=30)
@given(st.lists(st.lists(st.integers(0, 9), max_size=5), max_size=6), st.integers(0, 9), st.integers(0, 9))
def test_events_come_in_order_of_time_however_they_were_written(tmp_path_factory, writes, low, high):
    path, events, step = tmp_path_factory.mktemp("events") / "file", [], 25 * 10**6
    with closing(Writer(path)) as output:
        for times in writes:
            events += (new := [{"time": when * step * 1000, "n": len(events) + n} for n, when in enumerate(times)])
            write(output, TAG, [], new)
    expected = sorted((e for e in events if low <= e["time"] // step // 1000 <= high), key=lambda event: event["time"])
    with mock.patch.object(reader_module, "_EVENT_ROWS", 2):
        assert events_in(path, low * step, high * step) == expected
        assert events_in(path, low * step, high * step, reverse=True) == expected[::-1]


def test_on_a_small_disk_old_data_makes_room_for_new(tmp_path, caplog):
    path, random, total = tmp_path / "file", np.random.default_rng(1), 16 * 2**20
    others = total - total // 10 - 2**21  # so history has 2 MiB before a tenth of the disk is left

    with closing(Writer(path)) as output, mock.patch.object(shutil, "disk_usage") as usage:
        size = 0
        for turn in range(250):
            others += 2**20 * (turn == 200)  # another program takes more
            usage.return_value = total, 0, total - others - size
            size = write(output, MANY, noise(random, turn), settings=HistorySettings())
            assert size < 1.05 * 2**21
    left = stored(path, "t0")
    assert 30 < len(left) < 140
    assert left == list(range(250 - len(left), 250))
    assert "less than history.min_free, so values are deleted after" in caplog.text


async def test_a_locked_file_loses_nothing(tmp_path):
    async with publisher(tmp_path, "history: {flush: 50ms}", KEPT) as p:
        p.set(n=0)
        await p.history.flush()
        with closing(sqlite3.connect(p.history.path)) as other:
            other.execute("BEGIN IMMEDIATE")
            p.set(n=1)
            await eventually(lambda: "locked" in p.history.state()["history"]["error"])
            p.set(n=2)
            await p.history.flush()
            assert stored(p.history.path, "d.n") == [0]
        await eventually(lambda: not p.history.state()["history"]["error"])
        assert p.history.state()["history"]["lost"] == 0
    assert stored(p.history.path, "d.n") == [0, 1, 2, BAD_SHUTDOWN]


def test_a_pager_holds_nothing_and_gets_every_value_once(tmp_path):
    config, path, start = write_config(tmp_path, ""), tmp_path / "state/history.sqlite", now() - 10**6
    with closing(Writer(path)) as output:
        for first in range(0, 10_000, 500):
            write(output, TAG, [integers([0], value, start + value) for value in range(first, first + 500)])
        with subprocess.Popen([RINGWAY, "history", config, "t"], stdout=subprocess.PIPE, text=True) as command:
            head = [command.stdout.readline(), command.stdout.readline()]  # it soon waits, with its pipe full
            with mock.patch.object(writer, "MERGE_BLOCKS", 2):
                write(output, TAG, [integers([0], 10_000, now())])
            with closing(sqlite3.connect(path, timeout=30)) as database:
                assert database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone() == (0, 0, 0)
            assert command.poll() is None
            lines = [*head, *command.stdout]
    assert [int(line.split(",")[1]) for line in lines[1:]] == list(range(10_001))


def test_a_file_of_format_1_is_read_as_it_is_and_upgraded_by_the_first_write(tmp_path):
    unpack(tmp_path)
    path = tmp_path / "state/history.sqlite"

    def content():
        with reading(path) as reader:
            names = set(reader.names()) - {"t"}
        with closing(sqlite3.connect(path)) as database:
            [version] = database.execute("PRAGMA user_version").fetchone()
        return version, {name: repr(stored(path, name)) for name in names}, events_in(path)

    version, values, events = content()
    assert (version, bool(values), len(events)) == (1, True, 7)
    with closing(Writer(path)) as output:
        write(output, TAG, [], [event := {"time": events[-1]["time"] + 1000}])
    assert content() == (2, values, [*events, event])


def test_a_page_of_a_flood_of_events_decodes_few_of_them_and_keeps_their_order(tmp_path):
    path, start = tmp_path / "history.sqlite", now()
    flood = [{"time": (start + number // 4000) * 1000, "number": number} for number in range(6000)]
    with closing(Writer(path)) as writer:
        writer.write(HistorySettings(), Chunk(TAG, events=flood, ended=start))
    with reading(path) as reader, mock.patch.object(reader_module, "decode_events", wraps=decode_events) as decode:
        events = (event["number"] for _, event in reader.events(EARLIEST, LATEST))
        assert list(islice(events, 1000)) == list(range(1000)) and decode.call_count == 1
        assert list(events) == list(range(1000, 6000)) and decode.call_count == 6
        assert [event["number"] for _, event in reader.events(EARLIEST, LATEST, True)] == list(range(6000))[::-1]
