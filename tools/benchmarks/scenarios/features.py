"""The HTTP API, outputs, links, history and their commands, in two sizes of a plant made from a template."""

from collections.abc import Iterator

from pipeline.runtime.tasks import paused_collector
from tools.benchmarks.calls.stopwatch import Stopwatch, Timing
from tools.benchmarks.features import commands, http_api, logic, outputs
from tools.benchmarks.features.brewery import FULL, brewery
from tools.benchmarks.harness import Bench
from tools.benchmarks.scenarios.calls import Timings

SIZES = (FULL // 10, FULL)
COLUMNS = ("Call", *(f"{size:,} devices, ms" for size in SIZES), "Longest wait of another client, ms")


def run(bench: Bench) -> Iterator[Timings]:
    timings = [time_all(bench, size) for size in bench.size(SIZES, (FULL // 100,))]
    for name in timings[0]:
        yield Timings(name, [of_size[name] for of_size in timings])


def time_all(bench: Bench, tanks: int) -> dict[str, Timing]:
    with brewery(bench, tanks) as plant, Stopwatch(plant.gateway.url) as watch, paused_collector():
        for part in (http_api, logic, outputs, commands):
            part.run(plant, watch)
    return watch.timings
