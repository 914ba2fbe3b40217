"""The main job: 50,000 Float tags that all change each second, and one subscribed client."""

from collections.abc import Iterator

from tools.benchmarks import servers
from tools.benchmarks.harness import Bench, Row
from tools.benchmarks.load import Load
from tools.benchmarks.subscriber import measure


def run(bench: Bench) -> Iterator[Row]:
    load = bench.size(Load(), Load(devices=2, tags=100))
    with servers.plant(bench, load) as ports:
        results = []
        for start in (
            lambda: servers.ringway(bench, load, ports),
            lambda: servers.stock_asyncua(bench, load),
            lambda: servers.node_opcua(bench, load),
            lambda: servers.stock_asyncua(bench, load, ports),
            lambda: servers.node_opcua(bench, load, ports),
        ):
            with start() as server:
                results.append(measure(bench, server, load))
    ours, asyncua, node, python_gateway, node_gateway = results
    for name, peer, target in (("stock asyncua", asyncua, 130), ("node-opcua", node, 32)):
        yield Row("Publisher CPU per notification", "µs", ours.publisher_us, name, peer.publisher_us, target)
    for name, peer, target in (("pymodbus and asyncua", python_gateway, None), ("Node gateway", node_gateway, 40)):
        yield Row("CPU per value, device to client", "µs", ours.total_us, name, peer.total_us, target)
        yield Row("Values delivered", "/s", ours.per_second, name, peer.per_second, more_is_better=True)
    yield Row("Memory, all processes", "MB", ours.megabytes, "Node gateway", node_gateway.megabytes, 2)
    yield Row("Memory (PSS), all processes", "MB", ours.pss_megabytes, target=130)
