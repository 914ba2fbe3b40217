"""Reads shared out over several connections."""

import itertools
import random
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from pipeline.model.status import GOOD
from tests.support.drivers import tag
from tests.support.gateway import eventually
from tests.support.proxy import HOST
from tests.support.round_proxy import round_proxy
from tests.support.traces import traced
from workers.cip import messages
from workers.cip.simulator.project import Project
from workers.cip.simulator.server import LogixSimulator

NAMES = [f"Row{at}" for at in range(12)]  # a packet each
SIZE = 100


@asynccontextmanager
async def plant(room=100, **keys):
    controller = LogixSimulator(Project(dict.fromkeys(NAMES, f"DINT[{SIZE}]")))
    controller.large_connections = False
    with controller:
        async with round_proxy("cip", controller.port) as proxy:
            proxy.room = room
            async with traced("cip", host=HOST, port=proxy.port, **{"connections": 4} | keys) as plc:
                plc.controller, plc.proxy, plc.passes = controller, proxy, 0
                plc.scan = plc.plan(*(tag(f"{name}[0]", "int32", count=SIZE) for name in NAMES))
                yield plc
            await eventually(lambda: proxy.connections == 0)


async def read_and_check(plc):
    plc.passes += 1
    values = [[100 * plc.passes + at] * SIZE for at in range(len(NAMES))]
    for name, value in zip(NAMES, values, strict=True):
        plc.controller.project.put(f"{name}[0]", value)
    assert await plc.run(plc.scan) == values


async def until_overlap_is(plc, count):
    async def reached():
        plc.events.clear()
        plc.proxy.requests.clear()
        await read_and_check(plc)
        # Equal shares, since the handshake of a connection that is still opening overlaps with reads too.
        shares = Counter(event.key for event in plc.events if event.kind == "sent")
        return plc.proxy.most_outstanding == count and list(shares.values()) == [len(NAMES) // count] * count

    await eventually(reached)


@pytest.mark.parametrize("connections", [1, 4])
async def test_reads_overlap_with_the_change_marker_in_the_last_round_and_writes_go_alone(connections):
    async with plant(connections=connections) as plc:
        await until_overlap_is(plc, connections)
        assert plc.proxy.connections == connections
        marked = [request.endswith(messages.ASK_MARKER) for request, _ in plc.proxy.requests]
        assert marked == [False] * (len(NAMES) - connections) + [True] * connections
        await anext(plc.scan.requests())
        assert await plc.write((tag("Row3[0]", "int32", writable=True), 7)) == [GOOD]
        assert (plc.proxy.requests[-1][1], plc.controller.writes_applied) == (1, 1)


async def test_a_controller_with_too_few_connections_is_read_on_those_that_it_has(caplog):
    async with plant(room=2) as plc:
        await until_overlap_is(plc, 2)
        await eventually(lambda: "takes only 2 of 4 connections" in caplog.text)
        assert "lower `connections`" in caplog.text
        await read_and_check(plc)
        assert plc.connection.number == 1


@pytest.mark.parametrize("seed", range(2))
async def test_lost_replies_give_no_wrong_value_and_lost_connections_come_back(seed, monkeypatch):
    monkeypatch.setattr("workers.cip.spares._BETWEEN_OPENINGS", 0)
    monkeypatch.setattr("workers.cip.spares._AFTER_REFUSAL", 0)
    monkeypatch.setattr("workers.engine.window._FIRST_REST", 0)
    chance, lost = random.Random(seed), []

    def mistreat(replies):
        if len(replies[0]) > 4 * SIZE and len(lost) < 5 and chance.random() < 0.2:
            lost.append(replies)
            return []
        return replies

    async with plant(timeout=0.25, attempts=10) as plc:
        await until_overlap_is(plc, 4)
        plc.proxy.mistreat = mistreat
        while len(lost) < 5:
            await read_and_check(plc)
        await until_overlap_is(plc, 4)


@pytest.mark.parametrize("served", [1, 8, 9, 10, 11])
async def test_a_download_between_any_two_packets_of_a_pass_shows_no_value_of_another_tag(served):
    async with plant() as plc:
        await until_overlap_is(plc, 4)
        project = Project(dict.fromkeys(reversed(NAMES), f"DINT[{SIZE}]"))
        for at, name in enumerate(NAMES):
            project.put(f"{name}[0]", [-at] * SIZE)
        packets = itertools.count()

        def download(_):
            if next(packets) == served:
                plc.controller.project = project

        plc.controller.on_request = download
        await plc.run(plc.scan)
        assert [plc.scan.reading().boxed[at][0] for at in range(len(NAMES))] == [-at for at in range(len(NAMES))]
