"""5,000 tags every 10 ms, in five runs, since one wait for a core decides a run."""

from collections.abc import Iterator

from tools.benchmarks import servers
from tools.benchmarks.harness import Bench, Row
from tools.benchmarks.load import Load
from tools.benchmarks.subscriber import Watch, measure


def run(bench: Bench) -> Iterator[Row]:
    load = Load(devices=1, tags=bench.size(5000, 100), period=0.01)
    for number in range(1, bench.size(5, 1) + 1):
        with servers.plant(bench, load) as ports, servers.ringway(bench, load, ports) as server:
            fast = measure(bench, server, load, Watch(publish=0.01, queue_size=1))
            [device] = server.gateway.state()["devices"]
        yield Row(f"Run {number}: polls skipped, of {device['cycles']:,}", "", device["overruns"], target=0)
        yield Row(f"Run {number}: delivered", "/s", fast.per_second)
        yield Row(f"Run {number}: p99 from reply to client", "ms", fast.p99_ms, target=3)
