import asyncio
import ctypes
import socket
import struct

import pytest

from pipeline.model.driver import load_driver
from tests.support.drivers import connected
from tests.support.gateway import eventually
from tests.support.proxy import HOST, FaultProxy

SO_ATTACH_FILTER = 26


def pull_cable(sock):
    """From now on the kernel drops every packet for this socket, and so acknowledges none."""
    drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
    sock.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(drop_all)))


@pytest.mark.parametrize("driver", ["modbus", "s7"])
async def test_a_device_that_vanishes_between_polls_is_lost(driver, monkeypatch):
    monkeypatch.setattr("workers.engine.tcp.IDLE", 1)
    with load_driver(driver).simulate(HOST, 0) as plant, FaultProxy(int(plant.keys["port"])) as proxy:
        async with connected(driver, host=HOST, port=proxy.port, timeout=2) as session:
            lost = asyncio.get_running_loop().create_future()
            session.link.on_lost = lost.set_result
            await eventually(lambda: proxy.sockets)
            for sock in proxy.sockets:
                pull_cable(sock)
            assert "timed out" in await asyncio.wait_for(lost, 60)
