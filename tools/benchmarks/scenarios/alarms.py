"""What 10,000 alarms and 10,000 calculated tags add to the publisher, while 50,000 subscribed tags change."""

from collections.abc import Iterator

from tests.support.gateway import wait_until
from tools.benchmarks import servers
from tools.benchmarks.harness import Bench, Row
from tools.benchmarks.load import IDENTITIES, TICKS, Load
from tools.benchmarks.subscriber import measure


def sections(load: Load, count: int) -> dict:
    """Spread evenly over the devices. Every one is evaluated at every poll, and one alarm in a hundred stands."""
    step, top = load.total // count, IDENTITIES * TICKS
    calculated, alarms = {}, {}
    for number in range(count):
        one, other = load.name(number * step), load.name(number * step + 1)
        forms = (f"{one} * 1.8 + {number}", f"({one} + {other}) / 2")
        calculated[f"c.t{number}"] = {"expression": forms[number % 2]}
        limit = -1 if number % 100 == 0 else top + number
        causes = ({"when": f"{other} > {limit}"}, {"value": other, "high": limit, "low": -5, "hysteresis": 1})
        alarms[f"a{number}"] = causes[number % 2] | {"on_delay": "100ms"}
    return {"calculated": calculated, "alarms": alarms}


def run(bench: Bench) -> Iterator[Row]:
    load, count = bench.size((Load(), 10_000), (Load(devices=2, tags=500), 200))
    with servers.plant(bench, load) as ports:
        with servers.ringway(bench, load, ports) as server:
            plain = measure(bench, server, load)
        with servers.ringway(bench, load, ports, sections(load, count)) as server:
            wait_until(lambda: server.gateway.state()["alarms"]["active"] == count // 100)
            loaded = measure(bench, server, load)
    yield Row("Publisher CPU per notification, with no alarms or calculated tags", "µs", plain.publisher_us)
    yield Row(f"The same with {count:,} of each", "µs", loaded.publisher_us)
    yield Row("As a multiple", "×", loaded.publisher_us / plain.publisher_us, target=2)
