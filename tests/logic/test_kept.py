"""The store of memory tags and of expressions' memory."""

import sqlite3
from contextlib import closing

import pytest

from pipeline.runtime.kept import KeptValues


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kept.sqlite"


async def test_values_come_back_and_none_forgets(path):
    store = KeptValues(path)
    assert store.load() == {} and not path.exists()
    await store.save({"a": b"1", "Tür": b"", "c": b"3"})
    await store.save({"a": b"2", "c": None})
    assert KeptValues(path).load() == {"a": b"2", "Tür": b""}


async def test_a_changed_byte_is_damage_and_not_a_value(path):
    await KeptValues(path).save({"a": b"setpoint 100"})
    path.write_bytes(path.read_bytes().replace(b"setpoint 100", b"setpoint 900"))
    store = KeptValues(path)
    assert store.load() == {} and store.was_damaged
    assert path.with_name("kept.sqlite.damaged-1").exists()


async def test_damage_while_running_loses_nothing(path):
    store = KeptValues(path)
    await store.save({"a": b"1"})
    path.write_bytes(b"x" * 8192)
    await store.save({"b": b"2"})
    assert KeptValues(path).load() == {"a": b"1", "b": b"2"}


async def test_a_newer_format_is_left_alone(path):
    await KeptValues(path).save({"a": b"1"})
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(OSError, match="format 99"):
        KeptValues(path).load()
    assert not list(path.parent.glob("*damaged*"))


async def test_a_failed_save_that_reached_the_disk_is_taken_back(path, monkeypatch):
    store = KeptValues(path)
    await store.save({"a": b"1"})
    apply = store._file._apply

    def fail_late(changes):
        apply(changes)
        raise sqlite3.OperationalError("disk I/O error")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="I/O error"):
        patch.setattr(store._file, "_apply", fail_late)
        await store.save({"a": b"2"})
    await store.save({})
    assert KeptValues(path).load() == {"a": b"1"} and not store.error
