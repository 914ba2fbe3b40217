"""Ringway and its peers, each serving a Load."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tests.support.gateway import Gateway, free_port
from tools.benchmarks.harness import PEERS, Bench, peer_process
from tools.benchmarks.load import Load


@dataclass(frozen=True)
class Server:
    url: str
    pids: list[int]  # all its processes
    publisher: int  # the one that serves clients
    start_seconds: float
    gateway: Gateway | None = None


@contextmanager
def plant(bench: Bench, load: Load) -> Iterator[list[int]]:
    """The ports of the load's Modbus devices, which answer reads only."""
    ports = [free_port() for _ in range(load.devices)]
    with peer_process(bench, [sys.executable, "-m", "tools.benchmarks.peers.plant", load.argument(plant=ports)]):
        yield ports


@contextmanager
def ringway(
    bench: Bench, load: Load, ports: list[int], sections: dict | None = None, **tag_keys: str
) -> Iterator[Server]:
    """`sections` go into the config, their `devices` beside the load's, and `tag_keys` into every tag of the load."""
    directory, sections = bench.directory(), sections or {}
    lines = [",".join([f"t{tag}", f"hr{2 * tag}", "float32", *tag_keys.values()]) for tag in range(load.tags)]
    header = ",".join(["name", "address", "type", *tag_keys, "description"])
    keys = {"driver": "modbus", "host": "127.0.0.1", "poll": f"{load.period}s"}
    devices = {f"d{at}": keys | {"port": port, "tags_file": f"d{at}.csv"} for at, port in enumerate(ports)}
    for name, device in devices.items():  # lists that are alike would be read and held only once, so one tag differs
        rows = [header, f"{lines[0]},the first tag of {name}", *(f"{line}," for line in lines[1:])]
        (directory / device["tags_file"]).write_text("\n".join(rows))
    started = time.monotonic()
    with Gateway(directory, sections | {"devices": devices | sections.get("devices", {})}) as gateway:
        seconds, pids = time.monotonic() - started, [process.pid for process in gateway.processes()]
        yield Server(gateway.url, pids, gateway.child("publisher").pid, seconds, gateway)


def node_opcua(bench: Bench, load: Load, ports: list[int] | None = None, **options: object):
    """With no ports it is the server alone, and makes its own values."""
    return peer_gateway(bench, ["node", "--max-old-space-size=8192", PEERS / "node_gateway.js"], load, ports, **options)


def stock_asyncua(bench: Bench, load: Load, ports: list[int] | None = None):
    return peer_gateway(bench, [sys.executable, "-m", "tools.benchmarks.peers.asyncua_gateway"], load, ports)


@contextmanager
def peer_gateway(
    bench: Bench, command: list[object], load: Load, ports: list[int] | None, **options
) -> Iterator[Server]:
    port, started = free_port(), time.monotonic()
    argument = load.argument(port=port, plant=ports, directory=str(bench.directory()), **options)
    with peer_process(bench, [*command, argument]) as process:
        yield Server(f"opc.tcp://127.0.0.1:{port}", [process.pid], process.pid, time.monotonic() - started)
