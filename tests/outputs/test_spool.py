"""Store-and-forward, in one process: the real spool and cursors, with the test as publisher and far end."""

import asyncio
import errno
import itertools
import json
import os
import random
import subprocess
import time
import zlib
from pathlib import Path

import numpy as np
import pytest

from pipeline.model import status
from pipeline.model.batch import Batch
from pipeline.model.errors import UserError
from pipeline.model.output import Note
from pipeline.model.records import GapCause, TagsChanged, Values
from pipeline.model.types import DataType, to_bits
from pipeline.outputs.forwarder import runner
from pipeline.outputs.spool import segments, spool
from tests.support.gateway import eventually
from tests.support.outputs import NAME, FarEnd, Recorder, Rig

TAGS = {"d.n": "int32", "d.steady": "int32"}
LOST, SHUTDOWN = "BadDataLost", "BadShutdown"


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(runner, "RETRY_FIRST", 0.005)
    monkeypatch.setattr(runner, "RETRY_LONGEST", 0.02)


def rig_for(directory, far, keys=None, tags=TAGS, output=Recorder, **options):
    return Rig(directory, output, far.keys | (keys or {}), tags=tags, **options)


def count(rig, numbers):
    for number in numbers:
        rig.change({"d.n": number})


def block_files(rig):
    return sorted((rig.directory / "spool").glob("*.blocks"))


def rises(times):
    return all(earlier < later for earlier, later in itertools.pairwise(times))


async def come_back(rig, far, name=NAME):
    far.up = True
    await rig.confirmed(name)


def noise(rig, rng):
    size = len(rig.tags)
    values = to_bits((100 + 20 * rng.standard_normal(size)).astype(np.float32))
    types, now = np.full(size, DataType.FLOAT32, np.uint8), np.full(size, time.time_ns())
    rig.emit(Batch(np.arange(size), types, values, np.zeros(size, np.uint32), now))


@pytest.mark.parametrize("up", [True, False])
async def test_the_disk_is_written_only_for_an_output_that_is_behind(tmp_path, up):
    far = FarEnd()
    async with rig_for(tmp_path, far, spool={"flush": "700ms"}) as rig:
        await rig.confirmed()
        await rig.forwarder.spool.save()
        await rig.forwarder.spool.save()

        def files():
            return {path.name: path.stat().st_mtime_ns for path in (tmp_path / "spool").iterdir()}

        before, far.up = files(), up
        for number in range(20):
            count(rig, [number])
            await asyncio.sleep(0.06)
            rig.forwarder.spool.tick()
        if up:
            assert files() == before
        else:
            await eventually(lambda: block_files(rig))


async def test_every_kind_of_record_comes_back_from_the_disk_as_it_went_in(tmp_path):
    tags = {"a.f": "float32", "a.s": "string", "a.v": "int16[3]", "a.w": "string[2]", "a.b": "bool", "a.u": "uint64"}
    live, away = FarEnd(), FarEnd(up=False)
    async with rig_for(tmp_path, away, tags=tags, others={"live": (Recorder, live.keys)}) as rig:
        for step in range(3):
            values = [step + 0.5, f"größe {step}", [step, -1, 2], ["x", str(step)], step % 2, 2**64 - 1 - step]
            rig.change(dict(zip(tags, values, strict=True)), time=time.time_ns())
            rig.alarm("hot", active=not step % 2)
        rig.change({"a.s": None, "a.v": None}, status.BAD_NO_COMMUNICATION)
        rig.change({"a.s": ""})
        await rig.restart()
        await come_back(rig, away)
    assert repr(away.rows) == repr(live.rows)
    assert away.series("a.s") == ["größe 0", "größe 1", "größe 2", "BadNoCommunication", "", SHUTDOWN]
    assert away.alarms == live.alarms
    assert len(away.alarms) == 3
    assert not away.gaps


async def test_a_drained_backlog_leaves_the_disk_and_is_not_sent_again_after_a_kill(tmp_path):
    far = FarEnd(up=False)
    async with rig_for(tmp_path, far) as rig:
        count(rig, range(50))
        await rig.written()
        assert rig.state()["backlog"] == 51  # and the tag list
        await rig.written()  # behind the save that the start set going, which would tidy up during the drain
        await come_back(rig, far)
        assert block_files(rig)
        await rig.restart(clean=False)
        await rig.confirmed()
        await eventually(lambda: not block_files(rig))
    assert far.series("d.n") == [*range(50), LOST, LOST]


async def test_what_was_read_but_not_confirmed_is_read_again(tmp_path):
    class Forgetful(Recorder):
        runs = 0

        async def run(self, cursor):
            self.runs += 1
            if self.runs == 1:
                first = await cursor.read(most_values=3)
                self.far_end.store(first)
                await cursor.read(most_values=3)
                cursor.confirm(first.end)
                raise ZeroDivisionError
            await super().run(cursor)

    far = FarEnd()
    async with rig_for(tmp_path, far, output=Forgetful) as rig:
        count(rig, range(10))
        await rig.confirmed()
    assert far.series("d.n") == list(range(10))
    assert all(isinstance(chunk.records[0], TagsChanged) for chunk in far.chunks[:2])


async def test_a_chunk_ends_where_it_is_asked_to(tmp_path):
    class Splitting(Recorder):
        split_at = None

        async def run(self, cursor):
            while True:
                self.far_end.store(await cursor.read(split_at=Splitting.split_at))

    far = FarEnd()
    async with rig_for(tmp_path, far, output=Splitting) as rig:
        count(rig, range(3))
        Splitting.split_at = rig.present.position
        count(rig, range(3, 5))
        await eventually(lambda: len(far.rows) == 5)
    assert [(chunk.end == Splitting.split_at, chunk.live) for chunk in far.chunks] == [(True, False), (False, True)]


async def test_a_kill_during_an_outage_marks_the_end_of_what_was_written(tmp_path):
    far = FarEnd(up=False)
    async with rig_for(tmp_path, far, spool={"flush": "60s"}) as rig:
        rig.change({"d.steady": 7})
        count(rig, range(5))
        await rig.written()
        await asyncio.sleep(0.01)
        first_lost = time.time_ns()
        count(rig, range(5, 8))
        await rig.restart(clean=False)
        count(rig, [8])
        await come_back(rig, far)
        assert rig.state()["gaps"] == 1
    assert far.series("d.n") == [0, 1, 2, 3, 4, LOST, LOST, 8]
    assert far.series("d.steady") == [7, LOST, LOST]
    assert rises(far.times("d.n"))
    assert far.times("d.n")[5] < first_lost
    assert [gap.cause for gap in far.gaps] == [GapCause.RESTART]


@pytest.mark.parametrize("far_end_knows", [True, False])
async def test_after_a_power_cut_with_nothing_on_disk_the_far_end_dates_the_mark(tmp_path, far_end_knows):
    far = FarEnd()
    async with rig_for(tmp_path, far, spool={"flush": "60s"}) as rig:
        count(rig, range(3))
        await rig.confirmed()
        await rig.forwarder.spool.save()
        await rig.kill()
        far.newest = far.times("d.n")[-1] if far_end_knows else None
        await asyncio.sleep(0.01)
        restarted = time.time_ns()
        await rig.start()
        rig.change({"d.n": 9}, time=restarted - 3600 * 10**9)  # a source whose clock is slow
        await rig.confirmed()
    assert far.series("d.n") == [0, 1, 2, LOST, 9]
    assert rises(times := far.times("d.n"))
    assert times[3] == times[2] + 1000 if far_end_knows else times[3] >= restarted - 10**4


async def test_a_torn_or_damaged_block_costs_only_itself(tmp_path):
    far = FarEnd(up=False)
    async with rig_for(tmp_path, far, spool={"flush": "60s"}) as rig:
        ends = []
        for start in range(0, 8, 2):
            count(rig, [start, start + 1])
            await rig.written()
            ends.append(block_files(rig)[0].stat().st_size)
        await rig.kill()
        [path] = block_files(rig)
        data = bytearray(path.read_bytes())
        data[ends[1] - 20] ^= 1
        path.write_bytes(data[:-9] + bytes(4096))
        await rig.start()
        await come_back(rig, far)
        assert rig.state()["lost"] == 4
    assert [each for each, _ in itertools.groupby(far.series("d.n"))] == [0, 1, LOST, 4, 5, LOST]


@pytest.mark.parametrize("lost", ["ledger", "progress", "[lp]*", "*.tags", "*.blocks"])
async def test_a_spool_that_has_lost_a_file_goes_on_and_hides_no_hole(tmp_path, lost):
    far = FarEnd(up=False)
    async with rig_for(tmp_path, far) as rig:
        count(rig, range(3))
        await rig.stop()
        for path in (tmp_path / "spool").glob(lost):
            path.write_bytes(bytes(100))
        rig.tags.descriptions[0] = "so that the same list is not simply written again"
        await rig.start()
        count(rig, [3])
        await come_back(rig, far)
    series = [each for each in far.series("d.n") if each != SHUTDOWN]
    assert series == {"*.tags": [LOST, 3], "*.blocks": [LOST, 3], "[lp]*": [0, 1, 2, LOST, LOST, 3]}.get(
        lost, [0, 1, 2, 3]
    )


async def test_a_spool_of_a_newer_format_is_left_alone(tmp_path):
    line = json.dumps({"format": 2, "sequence": 1}).encode()
    (tmp_path / "spool").mkdir()
    (tmp_path / "spool/ledger").write_bytes(b"%08x\n%s\n" % (zlib.crc32(line), line))
    (tmp_path / "spool/1.blocks").write_bytes(b"of the future")
    with pytest.raises(UserError, match="format 2, from a newer Ringway"):
        await rig_for(tmp_path, FarEnd()).start()
    assert (tmp_path / "spool/1.blocks").exists()


async def fill(rig, polls):
    rng = random.Random(1)
    for number in range(polls):
        rig.change({"d.n": number, "d.text": rng.randbytes(1500).hex()})
        await rig.written()


def without_repeats(series):
    """A hole has a second mark if the output had read into it."""
    return [each for at, each in enumerate(series) if each != LOST or series[at + 1 : at + 2] != [LOST]]


@pytest.mark.parametrize("killed", [False, True])
async def test_a_hole_is_marked_behind_values_that_arrived_unconfirmed(tmp_path, killed):
    class Unanswered(Recorder):
        async def run(self, cursor):
            if not self.far_end.rows:
                while not self.far_end.rows:
                    self.far_end.store(await cursor.read())
                self.far_end.up = False
            await super().run(cursor)

    far, tags = FarEnd(), {"d.n": "int32", "d.text": "string"}
    async with rig_for(tmp_path, far, tags=tags, output=Unanswered, spool={"max_size": "64KiB"}) as rig:
        await asyncio.sleep(0.01)
        count(rig, [-1])
        await eventually(lambda: far.rows)
        await fill(rig, 60)
        if killed:
            await rig.restart(clean=False)
        await come_back(rig, far)
    by_time = [each for _, each in sorted(zip(far.times("d.n"), far.series("d.n"), strict=True), key=lambda it: it[0])]
    assert by_time[by_time.index(-1) + 1] == LOST


async def test_a_hole_is_marked_behind_each_stretch_that_was_sent_ahead(tmp_path):
    class Flapping(Recorder):
        async def run(self, cursor):
            cursors.append(cursor)
            await super().run(cursor)

    far, cursors, ends = FarEnd(up=False), [], []
    tags = {"d.n": "int32", "d.text": "string"}
    async with rig_for(tmp_path, far, tags=tags, output=Flapping, spool={"max_size": "64KiB"}) as rig:
        await eventually(lambda: cursors)
        for _ in range(2):
            await fill(rig, 2)
            cursors[-1].sent_ahead()
            ends.append(rig.forwarder.spool.head.time // 1000 * 1000 + 1000)
        await fill(rig, 60)
        await come_back(rig, far)
    assert far.series("d.n")[:3] == [LOST] * 3 and far.series("d.n")[3] != LOST
    assert far.times("d.n")[1:3] == ends


def assert_one_counted_hole(rig, far, polls):
    [gap] = far.gaps
    series = without_repeats(far.series("d.n"))
    assert series == [LOST, *range(first := series[1], polls)]
    assert gap.cause is GapCause.NO_ROOM
    assert gap.values == rig.state()["lost"] == 2 * first > 0


async def test_at_max_size_the_oldest_goes_and_a_steady_tag_is_known_again(tmp_path):
    far, live, tags = FarEnd(), FarEnd(), TAGS | {"d.text": "string"}
    options = {"spool": {"max_size": "64KiB"}, "others": {"live": (Recorder, live.keys)}}
    async with rig_for(tmp_path, far, tags=tags, **options) as rig:
        rig.change({"d.steady": 7})
        await rig.confirmed()
        far.up = False
        await fill(rig, 60)
        assert 50_000 < sum(path.stat().st_size for path in block_files(rig)) <= 2**16
        during = rig.state()
        assert during["lost"] + during["backlog"] == 120
        await come_back(rig, far)
        await rig.confirmed("live")
        assert_one_counted_hole(rig, far, 60)
        assert rig.state()["lost"] == during["lost"]
        assert rig.state("live")["lost"] == 0
    assert without_repeats(far.series("d.steady")) == [7, LOST, 7]
    assert rises(far.times("d.steady"))
    assert live.series("d.n") == list(range(60))


async def test_a_mark_follows_the_last_value_of_a_source_whose_clock_is_ahead(tmp_path):
    far = FarEnd()
    async with rig_for(tmp_path, far, spool={"max_age": "1s"}) as rig:
        rig.change({"d.steady": 7}, time=time.time_ns() + 60 * 10**9)
        await rig.confirmed()
        far.up = False
        count(rig, [1])
        event = rig.alarm("hot")
        await rig.written()

        async def too_old():
            await rig.forwarder.spool.save()
            return rig.state()["lost"] == 2

        await eventually(too_old)
        assert not block_files(rig)
        far.up = True
        await eventually(lambda: far.gaps)
    assert without_repeats(far.series("d.steady")) == [7, LOST, 7]
    assert rises(far.times("d.steady"))
    assert without_repeats(far.series("d.n")) == [LOST, 1]
    assert far.alarms == [event]


async def test_a_tag_that_was_removed_within_a_hole_does_not_stay_good(tmp_path):
    far, tags = FarEnd(), {"d.n": "int32", "d.text": "string"}
    async with rig_for(tmp_path, far, spool={"max_size": "64KiB"}) as rig:
        rig.change({"d.steady": 7})
        await rig.confirmed()
        far.up = False
        rig.define(tags)
        await fill(rig, 60)
        await rig.restart()
        await come_back(rig, far)
    assert far.series("d.steady") == [7, LOST]
    assert far.series("d.n")[0] == LOST


async def test_a_clock_that_leaps_by_years_empties_no_spool(tmp_path, monkeypatch):
    far, real = FarEnd(up=False), time.time_ns
    async with rig_for(tmp_path, far) as rig:
        count(rig, range(3))
        await rig.stop()
        monkeypatch.setattr(time, "time_ns", lambda: real() + 10 * 365 * 86400 * 10**9)
        await rig.start()
        await rig.written()
        await come_back(rig, far)
    assert far.series("d.n") == [0, 1, 2, SHUTDOWN]


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 200 KiB, in a mount namespace that lasts as long as its one process."""
    script = 'mount -t tmpfs -o size=200k none "$0" && echo mounted && cat'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", script, tmp_path], **pipes) as holder:
        assert holder.stdout.readline() == b"mounted\n"
        yield Path(f"/proc/{holder.pid}/root{tmp_path}")


def fill_disk(directory):
    with pytest.raises(OSError, match="No space"):
        (directory / "other").write_bytes(bytes(2**20))


async def test_on_a_full_disk_the_oldest_makes_room(small_disk):
    far = FarEnd()
    async with rig_for(small_disk, far, tags=TAGS | {"d.text": "string"}) as rig:
        await rig.confirmed()
        far.up = False
        await fill(rig, 150)
        assert rig.state()["backlog"] > 140  # so most of the disk is still in use
        await come_back(rig, far)
        assert_one_counted_hole(rig, far, 150)


async def test_a_disk_that_others_have_filled_stops_no_output_and_hides_no_kill(small_disk):
    far = FarEnd()
    async with rig_for(small_disk, far) as rig:
        await rig.confirmed()
        await rig.stop()
        fill_disk(small_disk)
        await rig.start()
        count(rig, [1])
        await rig.confirmed()
        await rig.restart(clean=False)
        far.up = False
        count(rig, [2, 3])
        await rig.written()
        assert "No space left" in rig.forwarder.state()["spool"]["error"]
        (small_disk / "other").unlink()
        await rig.restart()
        await come_back(rig, far)
    assert far.series("d.n") == [SHUTDOWN, 1, LOST, 2, 3, SHUTDOWN]


def broken_disk(*_):
    raise OSError(errno.EIO, os.strerror(errno.EIO))


async def test_a_disk_that_fails_leaves_a_bounded_backlog_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "_write", broken_disk)
    monkeypatch.setattr(spool, "MAX_MEMORY", 40_000)
    far = FarEnd()
    async with rig_for(tmp_path, far, tags=TAGS | {"d.text": "string"}) as rig:
        await rig.confirmed()
        far.up = False
        await fill(rig, 30)
        assert "Input/output error" in rig.forwarder.state()["spool"]["error"]
        await come_back(rig, far)
        assert_one_counted_hole(rig, far, 30)


async def test_a_kill_while_the_disk_fails_marks_the_start_of_the_outage(tmp_path, monkeypatch):
    far = FarEnd()
    async with rig_for(tmp_path, far) as rig:
        count(rig, [0])
        await rig.confirmed()
        far.up = False
        await asyncio.sleep(0.01)
        first_lost = time.time_ns()
        count(rig, [1, 2])
        with monkeypatch.context() as patch:
            patch.setattr(segments, "_write", broken_disk)
            await rig.written()
        await rig.kill()
        await rig.start(forwarded_until=time.time_ns())
        await come_back(rig, far)
    assert far.series("d.n") == [0, LOST, LOST]
    assert far.times("d.n")[1] < first_lost


async def test_a_noisy_float_takes_at_most_six_bytes(tmp_path):
    far, rng = FarEnd(up=False), np.random.default_rng(1)
    async with rig_for(tmp_path, far, tags={f"d.t{row}": "float32" for row in range(1000)}) as rig:
        for _ in range(20):
            noise(rig, rng)
            await rig.written()
        assert 2 < sum(path.stat().st_size for path in (tmp_path / "spool").iterdir()) / 20_000 <= 6


async def test_a_drain_leaves_a_live_output_its_turns(tmp_path):
    class Counting(Recorder):
        async def run(self, cursor):
            await eventually(lambda: self.far_end.up)
            while True:
                chunk = await cursor.read(most_values=1)
                self.far_end.store(chunk)
                cursor.confirm(chunk.end)
                if len(self.far_end.chunks) == 10:
                    rig.change({"d.steady": 1})
                delays.append(not live.series("d.steady") and len(self.far_end.chunks) >= 10)

    far, live, delays = FarEnd(up=False), FarEnd(), []
    async with rig_for(tmp_path, far, output=Counting, others={"live": (Recorder, live.keys)}) as rig:
        count(rig, range(300))
        await rig.confirmed("live")
        await come_back(rig, far)
    assert 0 < sum(delays) < 10


async def test_a_backlog_keeps_the_slots_and_names_of_its_time(tmp_path):
    far = FarEnd(up=False)
    async with rig_for(tmp_path, far, {"tags": ["d.n"]}) as rig:
        rig.change({"d.n": 1, "d.steady": 7})
        await rig.stop()
        rig.outputs[NAME] = Recorder, far.keys | {"tags": ["acme/*"]}
        rig.tags = Rig(tmp_path, None, tags={"d.x": "string", "d.n": "float64"}, aliases={"acme/n": "d.n"}).tags
        await rig.start()
        rig.change({"d.n": 2.5, "d.x": "no"})
        await come_back(rig, far)
    assert [row[:2] for row in far.rows] == [("d.n", 1), ("d.n", None), ("acme/n", 2.5)]


async def test_a_reload_gives_a_new_output_the_present_and_takes_tags_away_with_a_mark(tmp_path):
    far, new = FarEnd(), FarEnd()
    async with rig_for(tmp_path, far) as rig:
        rig.change({"d.n": 1, "d.steady": 7})
        rig.alarm("hot")
        await rig.reload(outputs={NAME: (Recorder, far.keys | {"tags": ["d.n"]}), "new": (Recorder, new.keys)})
        rig.change({"d.n": 2})
        await rig.reload(far.keys)
        await rig.confirmed()
        await rig.confirmed("new")
    assert far.series("d.n") == new.series("d.n") == [1, 2]
    assert far.series("d.steady") == [7, "BadOutOfService", 7]
    assert rises(far.times("d.steady"))
    assert new.series("d.steady") == [7]
    assert [(event["alarm"], event["change"]) for event in new.alarms] == [("hot", "refresh")]


async def test_an_output_that_is_pointed_elsewhere_takes_its_backlog_and_the_steady_values_along(tmp_path):
    old, new = FarEnd(), FarEnd()
    async with rig_for(tmp_path, old) as rig:
        rig.change({"d.n": 0, "d.steady": 7})
        await rig.confirmed()
        old.up = False
        count(rig, [1, 2])
        await rig.written()
        await rig.reload(new.keys)
        await rig.confirmed()
    assert (new.series("d.n"), new.series("d.steady")) == ([1, 2], [7])


async def test_a_removed_output_keeps_its_backlog_until_it_is_back(tmp_path):
    far, other = FarEnd(up=False), FarEnd()
    both = {NAME: (Recorder, far.keys), "other": (Recorder, other.keys)}
    async with rig_for(tmp_path, far, others={"other": both["other"]}) as rig:
        count(rig, range(3))
        await eventually(lambda: rig.state()["error"])
        await rig.reload(outputs={"other": both["other"]})
        await rig.restart()
        assert rig.state()["removed"]
        size = rig.forwarder.spool.size
        count(rig, range(3, 6))
        await rig.confirmed("other")
        await rig.written()
        assert rig.forwarder.spool.size == size
        await rig.reload(outputs=both)
        await come_back(rig, far)
    assert far.series("d.n") == [0, 1, 2, "BadOutOfService", 5]
    assert not far.gaps


async def test_notes_see_watched_tags_as_their_record_came_and_wait_on_disk(tmp_path):
    class Watching(Recorder.settings_model):
        def watched(self):
            return ["d.steady"]

    class Noting(Recorder):
        settings_model = Watching

        def notes(self, record):
            present = self.context.present
            if isinstance(record, Values) and present.slot_of("d.n") in record.batch.slots:
                yield Note(present.read(np.array([present.slot_of("d.steady")])).values())

    far, other = FarEnd(up=False), FarEnd()
    async with rig_for(tmp_path, far, {"tags": "d.n"}, output=Noting, others={"other": (Recorder, other.keys)}) as rig:
        rig.change({"d.n": 1, "d.steady": 7})
        rig.change({"d.steady": 8})
        rig.change({"d.n": 2})
        await rig.restart()
        await come_back(rig, far)
    assert far.notes == [[7], [8], [None]]
    assert not far.series("d.steady")
    assert not other.notes


async def test_an_output_that_waits_shows_as_down_until_it_sends(tmp_path):
    class Patient(Recorder):
        async def run(self, cursor):
            cursor.connected()
            cursor.waiting("the host is offline")
            await eventually(lambda: self.far_end.up)
            await super().run(cursor)

    far = FarEnd(up=False)
    async with rig_for(tmp_path, far, output=Patient) as rig:
        await eventually(lambda: rig.state()["error"] == "the host is offline")
        assert not rig.state()["connected"]
        await come_back(rig, far)
        assert (rig.state()["connected"], rig.state()["error"]) == (True, None)


async def test_an_output_that_cannot_be_made_stops_no_other(tmp_path):
    class Unmakeable(Recorder):
        def __init__(self, settings, context):
            raise KeyError("oops")

    far = FarEnd()
    async with rig_for(tmp_path, far, others={"bad": (Unmakeable, far.keys)}) as rig:
        count(rig, [1])
        await rig.confirmed()
        assert "could not be made: KeyError" in rig.state("bad")["error"]
        assert rig.state("bad")["backlog"] == 2
    assert far.series("d.n") == [1]


@pytest.mark.parametrize("seed", range(6))
async def test_through_random_faults_each_change_comes_once_or_is_marked(tmp_path, seed):
    rng, fars = random.Random(seed), {NAME: FarEnd(), "b": FarEnd()}
    options = {"spool": {"max_size": "64KiB", "flush": "60s"}, "others": {"b": (Recorder, fars["b"].keys)}}
    tags = TAGS | {"d.text": "string"}
    async with rig_for(tmp_path, fars[NAME], tags=tags, **options) as rig:
        for number in range(250):
            rig.change({"d.n": number, "d.text": rng.randbytes(3000).hex()})
            await asyncio.sleep(rng.choice([0, 0, 0.002]))
            fault = rng.random()
            if fault < 0.3:
                await rig.written()
            elif fault < 0.36:
                far = rng.choice(list(fars.values()))
                far.up = not far.up
            elif fault < 0.38:
                await rig.restart(clean=rng.random() < 0.3)
            elif fault < 0.4:
                rig.define(dict(rng.sample(list(tags.items()), 3)))
        count(rig, [250])
        for name, far in fars.items():
            await come_back(rig, far, name)
    for far in fars.values():
        series = [-1, *(each for each in far.series("d.n") if each != SHUTDOWN)]
        assert rises([each for each in series if each != LOST])
        assert all(LOST in pair or pair[1] == pair[0] + 1 for pair in itertools.pairwise(series))
        assert series[-1] == 250
