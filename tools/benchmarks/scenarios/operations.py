"""What looking at a gateway and changing it cost."""

import statistics
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import yaml

from pipeline.observe.client import CONTROL_SOCKET, StateClient
from pipeline.observe.top.app import HOTTEST
from pipeline.observe.top.stream import INTERVAL, Stream
from tests.support.gateway import Gateway
from tools.benchmarks import servers
from tools.benchmarks.harness import Bench, Row, cpu_seconds
from tools.benchmarks.load import Load
from tools.benchmarks.subscriber import measure


def run(bench: Bench) -> Iterator[Row]:
    with Gateway(bench.directory(), {"jobs": {}}) as idle:
        pids = [process.pid for process in idle.processes()]
        time.sleep(2)
        before = cpu_seconds(pids)
        time.sleep(bench.seconds)
        yield Row(
            "An idle gateway, with Redis", "% of a core", 100 * (cpu_seconds(pids) - before) / bench.seconds, target=1
        )
    load = bench.size(Load(), Load(devices=2, tags=100))
    with servers.plant(bench, load) as ports, servers.ringway(bench, load, ports) as server:
        gateway = server.gateway
        seconds = statistics.median(_timed(gateway, "top", "--once")[0] for _ in range(5))
        yield Row("`top --once`", "s", seconds, target=0.5)
        yield from _ten_sessions(bench, server, load, gateway.state_dir / CONTROL_SOCKET)
        with StateClient(gateway.state_dir / CONTROL_SOCKET) as api:
            started = time.perf_counter()
            assert sum(1 for _ in api.entries(snapshot=True, limit=10_000)) > load.total
            yield Row("State API: a snapshot of every tag", "s", time.perf_counter() - started)
        yield from _reload(bench, server, load)


def _timed(gateway: Gateway, *words: str) -> tuple[float, subprocess.CompletedProcess]:
    started = time.perf_counter()
    result = gateway.command(*words)
    assert result.returncode == 0, result.stderr
    return time.perf_counter() - started, result


def _ten_sessions(bench: Bench, server: servers.Server, load: Load, control: Path) -> Iterator[Row]:
    """Each session is the stream that `top` draws from. The cases take turns, so that drift cancels.

    Only the supervisor and the publisher serve `top`. What they add is set against the whole gateway's CPU, since the
    worker's own noise is as large as the effect.
    """
    whole = measure(bench, server, load).cores
    serving = replace(server, pids=[server.gateway.process.pid, server.publisher])
    cores: dict[int | None, list[float]] = {None: [], 0: [], HOTTEST: []}
    for _ in range(bench.size(2, 1)):
        for hottest, figures in cores.items():
            samples: list[dict] = []
            with ExitStack() as stack:
                for _ in range(0 if hottest is None else 10):
                    stack.callback(Stream(control, samples.append, interval=INTERVAL, limit=hottest).stop)
                figures.append(measure(bench, serving, load).cores)
            assert hottest is None or (samples[-1]["devices"] and bool(samples[-1].get("hottest")) == bool(hottest))
    alone, plain, hot = map(statistics.mean, cores.values())
    yield Row("Gateway CPU under the main load", "ms/s", 1000 * whole)
    yield Row("More gateway CPU with ten `top` sessions", "%", 100 * (plain - alone) / whole, target=5)
    yield Row("The same, all on the page of hottest tags", "%", 100 * (hot - alone) / whole)


def _reload(bench: Bench, server: servers.Server, load: Load) -> Iterator[Row]:
    gateway, outcome = server.gateway, []
    config = yaml.safe_load(gateway.path.read_text())
    config["devices"]["d0"]["tags"] = {"added": {"address": "hr0", "type": "float32"}}

    def reload_under_load() -> None:
        while not gateway.state()["clients"]:
            time.sleep(0.2)
        time.sleep(bench.size(9, 1.5))
        gateway.configure(config)
        outcome.append(_timed(gateway, "reload"))

    dropped, reloading = gateway.state()["counters"]["dropped"], threading.Thread(target=reload_under_load)
    reloading.start()
    result = measure(bench, server, load)  # fails if any value stops being Good
    reloading.join()
    assert outcome[0][1].stdout == "d0: tag added: added\n"
    yield Row("A reload that adds one tag", "s", outcome[0][0], target=2)
    yield Row("Values dropped by it", "", gateway.state()["counters"]["dropped"] - dropped, target=0)
    yield Row("Values delivered across it", "/s", result.per_second)
