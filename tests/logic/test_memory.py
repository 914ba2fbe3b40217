import asyncio
import sqlite3
import threading
import time

import pytest

from pipeline.config.load import load_plan
from pipeline.model import status
from pipeline.model.errors import UserError
from pipeline.publisher.deadline import Origin
from tests.support.alarms import OPERATOR, write_config
from tests.support.gateway import eventually
from tests.support.links import linked

NUMBER = "memory: {m: {type: int32, initial: 5, writable: true, max: 100}}"
TYPES = {  # what the config says, the value that this means, and one to write
    "bool": ("TRUE", True, False),
    "int8": ("-010", -10, -128),
    "uint16": ("0xFF", 255, 65535),
    "int64": ("9007199254740993", 2**53 + 1, -(2**63)),
    "uint64": ("1e3", 1000, 2**64 - 1),
    "float32": ("'1,5'", 1.5, 0.25),
    "float64": ("", 0.0, 0.1),
    "string": ("007", "007", "Tür \U0001f6aa"),
    "datetime": ("1970-01-01T01:00:01+01:00", 10**9, 1_800_000_000_123_456_789),
    "int16[3]": ("7", [7, 7, 7], [1, -2, 3]),
    "string[2]": ("[a, b]", ["a", "b"], ["", "c"]),
}


async def test_every_type_starts_at_its_initial_value_and_is_kept(tmp_path):
    names = {f"m{row}": kind for row, kind in enumerate(TYPES)}
    config = "memory:\n" + "".join(
        f"  {name}:\n    type: {kind}\n    writable: true\n    initial: {TYPES[kind][0]}\n"
        for name, kind in names.items()
    )

    def values(p):
        return [value.tolist() if hasattr(value, "tolist") else value for value in map(p.get, names)]

    async with linked(tmp_path, config) as p:
        assert values(p) == [initial for _, initial, _ in TYPES.values()]
        assert {await p.write(name, TYPES[kind][2]) for name, kind in names.items()} == {"Good"}
        assert values(p) == [written for *_, written in TYPES.values()]
    async with linked(tmp_path, config) as p:
        assert values(p) == [written for *_, written in TYPES.values()]


async def test_reloads_keep_what_was_written_and_follow_the_config_otherwise(tmp_path):
    async with linked(tmp_path) as p:
        await p.reload(NUMBER + "\ncalculated: {twice: {expression: m * 2}}")
        assert p.get("twice") == 10
        await p.reload(NUMBER.replace("5", "6"))
        assert p.get("m") == 6
        assert [await p.write("m", value) for value in (101, 1.5, 70)] == ["BadOutOfRange", "BadTypeMismatch", "Good"]
        await p.reload("")
        await p.reload(NUMBER.replace("int32", "float64").replace("100", "50"))
        assert p.get("m") == 70
        await p.reload("memory: {m: {type: string, writable: true}}")
        assert p.get("m") == "UncertainInitialValue"
        await p.reload("memory: {m: {type: int32, initial: 1}}")
        assert (p.get("m"), await p.write("m", 2)) == (1, "BadNotWritable")


async def test_a_pulse_in_one_call_shows_both_edges(tmp_path):
    async with linked(tmp_path, NUMBER) as p:
        seen = []
        p.hub.sinks.append(lambda batch: seen.append(batch.value(0)))
        await p.hub.writes.write(OPERATOR, [("m", 1), ("m", 0), ("m", 0)])
        assert seen == [1, 0]


async def test_a_write_that_the_disk_refuses_is_refused(tmp_path, monkeypatch):
    def full(changes):
        raise sqlite3.OperationalError("database or disk is full")

    async with linked(tmp_path, NUMBER) as p:
        with monkeypatch.context() as patch:
            patch.setattr(p.memory._store._file, "_apply", full)
            assert (await p.write("m", 9), p.get("m")) == ("BadResourceUnavailable", 5)
            assert "disk is full" in p.hub.state()["memory"]["error"]
        assert (await p.write("m", 9), p.hub.state()["memory"]["error"]) == ("Good", None)


async def test_a_stuck_disk_holds_nothing_and_lets_no_write_in_late(tmp_path, monkeypatch):
    async with linked(tmp_path, NUMBER) as p:
        entered, free, apply = threading.Event(), threading.Event(), p.memory._store._file._apply
        monkeypatch.setattr(p.memory._store._file, "_apply", lambda it: (entered.set(), free.wait(60), apply(it)))
        first = asyncio.create_task(p.write("m", 1))
        await eventually(entered.is_set)
        late = await p.hub.writes.write(OPERATOR, [("m", 2)], Origin(now := time.monotonic(), now + 0.1))
        assert (late, first.done(), p.get("m")) == ([status.BAD_REQUEST_TIMEOUT], False, 5)
        free.set()
        assert await first == "Good"
    async with linked(tmp_path, NUMBER) as p:
        assert p.get("m") == 1


async def test_a_value_lost_to_damage_is_not_good_until_it_is_written(tmp_path):
    async with linked(tmp_path, NUMBER) as p:
        await p.write("m", 9)
    (tmp_path / "state/memory.sqlite").write_bytes(b"x" * 8192)
    async with linked(tmp_path, NUMBER) as p:
        assert p.get("m") == "UncertainInitialValue"
        await eventually(lambda: not p.memory._unsaved)
    async with linked(tmp_path, NUMBER) as p:
        assert p.get("m") == "UncertainInitialValue"
        assert (await p.write("m", 5), p.get("m")) == ("Good", 5)


async def test_a_store_that_cannot_be_read_gives_no_value(tmp_path):
    (tmp_path / "state/memory.sqlite").mkdir(parents=True)
    async with linked(tmp_path, NUMBER) as p:
        assert [p.get("m"), await p.write("m", 1)] == ["BadResourceUnavailable"] * 2


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("m: {type: real}", "did you mean 'float32'"),
        ("m: {initial: 1}", "'type' is missing"),
        ("m: {type: int8, initial: 200}", "'200' does not fit"),
        ("m: {type: int8, initial: 1.5}", "not a whole number"),
        ("m: {type: float64, initial: '1,500'}", "ambiguous"),
        ("m: {type: int8, min: 1}", "add an `initial`"),
        ("m: {type: 'int8[2]', initial: [1]}", "needs 2 values"),
        ("m: {type: datetime, initial: 2026-03-01}", "with its zone"),
        ("m: {type: bool, max: 1}", "max is for numbers"),
        ("d.a: {type: bool}", "duplicate name"),
    ],
)
def test_mistakes(tmp_path, entry, message):
    with pytest.raises(UserError, match=message):
        load_plan(write_config(tmp_path, f"memory:\n  {entry}"))
