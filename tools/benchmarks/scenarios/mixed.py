"""A tag list like a real one: several types, strings and arrays, at scattered addresses, all changing each second."""

import asyncio
import json
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import uvloop

from tests.support.gateway import Gateway, eventually, free_port
from tests.support.watcher import watching
from tools.benchmarks.harness import PEERS, Bench, Row, cpu_seconds, peer_process
from workers.engine.serving import moving
from workers.modbus.simulator import ModbusSimulator

# Each type's form in the device, and its share of the tags.
_TYPES = {
    "int16": (">i2", 25),
    "uint32": (">u4", 15),
    "float32": (">f4", 30),
    "float64": (">f8", 5),
    "bool": (">u2", 15),
    "string": ("S12", 5),
    "float32[8]": ("(8,)>f4", 5),
}
_MAX_GAP = 16
_IDENTITIES = 2000  # a value is its tag's number, plus this times a count of seconds


class MixedTag(NamedTuple):
    name: str
    type: str
    start: int
    size: int


def _tags(count: int) -> list[MixedTag]:
    chance, start, tags = random.Random(3), 0, []
    for number, kind in enumerate(chance.choices(list(_TYPES), [share for _, share in _TYPES.values()], k=count)):
        tags.append(MixedTag(f"t{number}", kind, start, np.dtype(_TYPES[kind][0]).itemsize // 2))
        start += tags[-1].size + chance.choices([0, 3, 10, 150], [60, 25, 10, 5])[0]
    return tags


def _value(number: int, kind: str, second: int) -> object:
    count = number + _IDENTITIES * (second % 16)
    return {"bool": second % 2, "string": f"lot {count}", "float32[8]": [count] * 8}.get(kind, count)


def _memory(tags: list[MixedTag], second: int) -> np.ndarray:
    registers = np.zeros(65536, ">u2")
    for number, tag in enumerate(tags):
        form = np.dtype(_TYPES[tag.type][0]).base
        raw = np.array(_value(number, tag.type, second), form).tobytes()
        registers[tag.start : tag.start + tag.size] = np.frombuffer(raw, ">u2")
    return registers


def run(bench: Bench) -> Iterator[Row]:
    tags, directory = _tags(bench.size(2000, 50)), bench.directory()
    memories = [_memory(tags, second) for second in range(16)]
    with ExitStack() as stack:
        plcs = [stack.enter_context(ModbusSimulator(record=False)) for _ in range(bench.size(5, 1))]

        def move(seconds: float) -> None:
            for plc in plcs:
                plc.hr[:] = memories[int(time.time()) % 16]

        stack.enter_context(moving(move))
        listed = {
            tag.name: {"address": f"hr{tag.start}" + ".0" * (tag.type == "bool"), "type": tag.type}
            | ({"length": 12} if tag.type == "string" else {})
            for tag in tags
        }
        device = {"driver": "modbus", "host": "127.0.0.1", "timeout": "10s", "max_gap": _MAX_GAP, "tags": listed}
        config = {"devices": {f"d{at}": device | {"port": plc.port} for at, plc in enumerate(plcs)}}
        with Gateway(directory, config) as gateway:
            ours = uvloop.run(
                _cost(bench, gateway.url, [process.pid for process in gateway.processes()], tags, len(plcs))
            )
        (directory / "tags.json").write_text(json.dumps([tag._asdict() for tag in tags]))
        options = {"port": free_port(), "plant": [plc.port for plc in plcs], "maxGap": _MAX_GAP}
        options |= {"directory": str(bench.directory()), "tags": str(directory / "tags.json")}
        with peer_process(bench, ["node", PEERS / "node_mixed.js", json.dumps(options)]) as node:
            peer = uvloop.run(_cost(bench, f"opc.tcp://127.0.0.1:{options['port']}", [node.pid], tags, len(plcs)))
    yield Row("Mixed types at scattered addresses: CPU per value", "µs", ours, "Node gateway", peer, 12)


async def _cost(bench: Bench, url: str, pids: list[int], tags: list[MixedTag], devices: int) -> float:
    names = {f"d{device}.{tag.name}": (number, tag) for device in range(devices) for number, tag in enumerate(tags)}
    async with watching(url, names, interval=500) as watcher:
        await eventually(lambda: len(watcher.seen) == len(names))
        await asyncio.sleep(3)
        watcher.seen.clear()
        before = cpu_seconds(pids)
        await asyncio.sleep(bench.seconds)
        spent, seen = cpu_seconds(pids) - before, {name: list(values) for name, values in watcher.seen.items()}
    assert seen.keys() == names.keys()
    for name, (number, tag) in names.items():
        possible = [_value(number, tag.type, second) for second in range(16)]
        assert all(value in possible for value in seen[name]), (name, seen[name])
    return 1e6 * spent / sum(map(len, seen.values()))
