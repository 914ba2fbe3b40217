"""Ten and twenty times the main job, and its other shapes: many devices and few changes."""

from collections.abc import Iterator
from dataclasses import replace

from tests.support.gateway import wait_until
from tools.benchmarks import servers
from tools.benchmarks.harness import Bench, Row
from tools.benchmarks.load import Load
from tools.benchmarks.subscriber import Result, measure


def run(bench: Bench) -> Iterator[Row]:
    def serve(load: Load) -> tuple[Result, float, dict]:
        load = bench.size(load, replace(load, devices=2, tags=100))
        with servers.plant(bench, load) as ports, servers.ringway(bench, load, ports) as server:
            return measure(bench, server, load), server.start_seconds, server.gateway.state()

    main, _, _ = serve(Load())
    large, start_seconds, state = serve(Load(devices=100))
    yield Row("500,000 tags: delivered", "/s", large.per_second)
    yield Row("500,000 tags: dropped", "", state["counters"]["dropped"], target=0)
    yield Row("500,000 tags: CPU per value, against that at 50,000", "×", large.total_us / main.total_us, target=1.25)
    yield Row("500,000 tags: memory", "MB", large.megabytes, target=600)
    yield Row("500,000 tags: memory (PSS)", "MB", large.pss_megabytes, target=400)
    yield Row("500,000 tags: start to serving", "s", start_seconds, target=15)

    load = bench.size(Load(devices=200), Load(devices=2, tags=100))
    with servers.plant(bench, load) as ports, servers.ringway(bench, load, ports) as server:
        wait_until(lambda: all(device["cycles"] > 1 for device in server.gateway.state()["devices"]), 600)
        at_start = _overruns(server.gateway.state())
        million, state = measure(bench, server, load), server.gateway.state()
    yield Row("1,000,000 tags: delivered", "/s", million.per_second)
    yield Row("1,000,000 tags: dropped", "", state["counters"]["dropped"], target=0)
    yield Row("1,000,000 tags: polls skipped once all devices run", "", _overruns(state) - at_start, target=0)
    yield Row("1,000,000 tags: polls skipped before that", "", at_start)
    yield Row("1,000,000 tags: CPU", "cores", million.cores, target=2)
    yield Row("1,000,000 tags: memory (PSS)", "MB", million.pss_megabytes)

    many, _, _ = serve(Load(devices=500, tags=30))
    yield Row("500 devices of 30 tags: CPU", "cores", many.cores, target=0.2)
    yield Row("500 devices of 30 tags: memory", "MB", many.megabytes, target=200)

    one, _, _ = serve(Load(devices=1, tags=30))
    yield Row("One device of 30 tags: memory (PSS)", "MB", one.pss_megabytes, target=100)

    sparse, _, _ = serve(Load(changing=0.01))
    few, _, _ = serve(Load(tags=50))
    ratio = sparse.publisher_us / few.publisher_us
    yield Row("1% of 50,000 tags changing: publisher CPU, against all of 500 tags", "×", ratio)


def _overruns(state: dict) -> int:
    return sum(device["overruns"] for device in state["devices"])
