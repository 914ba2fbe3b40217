"""A gateway holds no library that its config does not ask for, and no memory that it needed only once."""

import asyncio
import re
import socket
import subprocess
import sys
import tracemalloc

import pytest
from asyncua import Client, ua

from pipeline.ring.channel import Channel
from tests.support.gateway import PATIENCE, Gateway, eventually, free_port, wait_until

OPTIONAL = (
    *("aiohttp", "opentelemetry", "prometheus_client", "psycopg", "redis", "rich", "textual", "python_calamine"),
    *("pycomm3", "snap7", "serial", "workers.cip", "workers.focas", "workers.opcua", "workers.s7"),
    *("pipeline.web", "pipeline.messaging", "pipeline.mqtt.connection", "pipeline.jobs"),
    *("pipeline.history.writer", "pipeline.logic.stateful", "pipeline.opcua.jobs", "pipeline.outputs.spool"),
    *("pipeline.logic.links", "pipeline.logic.own_tags", "pipeline.importers", "asyncua.server.standard_address_space"),
    *("asyncua.client", "asyncua.pubsub.writer", "anyio"),
)


def imported(gateway):
    """By any of its processes, each of which lists its imports in the log."""
    modules = re.findall(r"^import time:.*\| +([\w.]+)$", gateway.log(), re.MULTILINE)
    return {name for name in OPTIONAL for module in modules if f"{module}.".startswith(f"{name}.")}


@pytest.mark.parametrize(("asked_for", "expected"), [(False, set()), (True, {"pipeline.messaging"})])
def test_only_what_is_configured_is_imported(tmp_path, asked_for, expected):
    tags = {"level": {"address": "hr0", "type": "int16"}}
    device = {"driver": "modbus", "host": "127.0.0.1", "port": free_port(), "tags": tags}
    config = {"devices": {"plc": device}} | ({"rpc": {}} if asked_for else {})
    with Gateway(tmp_path, config, env={"PYTHONPROFILEIMPORTTIME": "1"}) as gateway:
        wait_until(lambda: "workers.modbus.link" in gateway.log())
        gateway.state()
        assert imported(gateway) == expected
        assert len(re.findall(r" pipeline\.publisher\.hub$", gateway.log(), re.MULTILINE)) == 1  # the publisher's own


async def test_a_reload_brings_the_first_memory_tags_and_links(tmp_path):
    memory = {name: {"type": "int32", "writable": True} for name in ("asked", "copied")}
    with Gateway(tmp_path, {}, env={"PYTHONPROFILEIMPORTTIME": "1"}) as gateway:
        assert imported(gateway) == set()
        gateway.configure({"memory": memory, "links": {"copied": "asked + 1"}})
        assert gateway.command("reload").returncode == 0
        assert "pipeline.logic.links" in imported(gateway)
        async with Client(gateway.url, timeout=PATIENCE) as client:
            namespace = await client.get_namespace_index("urn:ringway:tags")
            asked, copied = (client.get_node(ua.NodeId(name, namespace)) for name in memory)
            await asked.write_value(41, ua.VariantType.Int32)

            async def follows():
                return await copied.read_value() == 42

            await eventually(follows)


async def test_a_channel_does_not_keep_its_last_message():
    async def take(plan):
        return tracemalloc.get_traced_memory()[0]

    size = 8 * 2**20
    ours, theirs = [await Channel.open(end) for end in socket.socketpair()]
    serving = [asyncio.create_task(end.serve({"take": take})) for end in (ours, theirs)]
    tracemalloc.start()
    try:
        assert await ours.call("take", bytes(size)) > size
        await eventually(lambda: tracemalloc.get_traced_memory()[0] < size / 2, timeout=20)
    finally:
        tracemalloc.stop()
        for task in serving:
            task.cancel()
        await asyncio.wait(serving)


def test_freed_memory_goes_back_to_the_kernel_after_a_new_peak_only():
    script = """
import psutil
from pipeline.runtime.heap import PeakWatch
watch, kept = PeakWatch(), []
for count in (2000, 1000):
    kept += [bytearray(b"x") * 50_000 for _ in range(count)][::-100]
    before = psutil.Process().memory_info().rss
    watch.tick()
    print(before - psutil.Process().memory_info().rss)
"""
    after_the_peak, below_it = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert after_the_peak > 60e6
    assert below_it < 1e6
