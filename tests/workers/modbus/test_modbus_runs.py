"""Reads that follow each other from the receive callback, and all that must end such a run."""

import math
import time

import numpy as np
import pytest

from pipeline.device_io.connection import Connection
from pipeline.model.device import Device
from pipeline.model.driver import NoReply, load_driver
from pipeline.model.status import BAD_CONFIGURATION_ERROR
from tests.support.drivers import tag
from tests.support.gateway import eventually
from tests.support.memory_plant import memory_plant
from tests.support.modbus import libmodbus, reach
from workers.modbus.settings import ModbusSettings
from workers.modbus.simulated_unit import SimulatedUnit
from workers.modbus.simulator import ModbusSimulator

SPREAD = [tag(f"hr{100 * at}", "int16", writable=True) for at in range(20)]  # a read each, and their replies look alike
NUMBERS = list(range(1, 21))


@pytest.fixture
def device(device):
    device.hr[:2000:100] = NUMBERS
    return device


@pytest.fixture
def endless_runs(monkeypatch):
    monkeypatch.setattr("workers.engine.poller._LONGEST_RUN", math.inf)


def at_address(device, address, act):
    """Calls `act` once, just before the device answers the next read of this address."""

    def answer(pdu):
        if int.from_bytes(pdu[1:3]) == address:
            del device.answer
            act()
        return SimulatedUnit.answer(device, pdu)

    device.answer = answer


def plant_of(device, *tag_lists, **keys):
    keys = device.device_keys | {"poll": 0.005, "timeout": 20.0} | keys
    devices = [
        Device(f"u{unit}", "modbus", "memory", ModbusSettings(**keys, unit_id=unit), tags)
        for unit, tags in enumerate(tag_lists, 1)
    ]
    return memory_plant(*devices, prepare=lambda plant: setattr(plant, "link", load_driver("modbus").link))


@pytest.mark.parametrize(("until", "yields"), [(math.inf, 1), (0.0, 20)])
async def test_a_scan_yields_once_for_a_run_and_each_reply_has_its_own_time(device, until, yields):
    async with reach(device) as session:
        await session.run(scan := session.plan(*SPREAD))
        scan.run_until, asked_at = until, []
        device.refresh = lambda: asked_at.append(time.time_ns())
        told = [[*scan.earlier, (rows, time.time_ns())] async for rows in scan.requests()]
    replies = [reply for run in told for reply in run]
    assert len(told) == yields
    assert [rows for rows, _ in replies] == [slice(at, at + 1) for at in range(20)]
    in_turn = [at for asked, (_, came) in zip(asked_at, replies, strict=True) for at in (asked, came)]
    assert in_turn == sorted(in_turn)


async def test_a_run_reads_every_table_of_libmodbus():
    tags = [tag(f"{table}{300 * at}", kind) for table, kind in (("co", "bool"), ("hr", "uint16")) for at in range(9)]
    tags += [tag("ir5", "uint16", count=300), tag("di7", "bool", count=3)]
    with libmodbus() as plc:
        plc.device_keys = {"host": "127.0.0.1", "port": plc.port, "max_gap": 0}
        async with reach(plc) as session:
            scan, chance = session.plan(*tags), np.random.default_rng(0)
            for _ in range(3):
                for table in (plc.co, plc.di, plc.hr, plc.ir):
                    table[:] = chance.integers(0, 2 if table.itemsize == 1 else 65536, len(table))
                expected = [*plc.co[:2700:300], *plc.hr[:2700:300], plc.ir[5:305].tolist(), plc.di[7:10].tolist()]
                assert await session.run(scan) == expected


@pytest.mark.parametrize("udp", [False, True])
@pytest.mark.parametrize("fault", [{"lose_next": 1}, {"late_next": 0.4}, {"damage_next": 1}, {"busy_next": 1}], ids=str)
async def test_only_the_read_that_fails_in_a_run_is_made_again(udp, fault):
    with ModbusSimulator(udp=udp) as device:
        async with reach(device, timeout=0.3, attempts=10) as session:
            keeper = Connection("plc", session.settings, session.link, lambda: None)
            await session.run(scan := session.plan(*SPREAD))
            keeper.uses, device.hr[:2000:100] = 20, NUMBERS
            device.requests.clear()
            at_address(device, 700, lambda: vars(device).update(fault))
            assert await session.run(scan) == NUMBERS
    addresses = [request.address for request in device.requests]
    assert addresses.count(700) > 1
    assert addresses == sorted(addresses)


async def test_the_timeout_is_that_of_each_read_and_its_error_names_that_read(device):
    async with reach(device, timeout=1.0) as session:
        await session.run(scan := session.plan(*SPREAD))
        device.delay = 0.08
        assert await session.run(scan) == NUMBERS
        device.delay = 0.0
        at_address(device, 700, lambda: setattr(device, "silent", True))
        with pytest.raises(NoReply, match="the read of hr700 within 1 s"):
            await session.run(scan)


async def test_a_refusal_in_a_run_fails_its_own_tag_until_it_is_answered(device):
    async with reach(device) as session:
        await session.run(scan := session.plan(*SPREAD))
        device.holes = {700}
        for _ in range(2):
            device.hr[:2000:100] += 1
            assert await session.run(scan) == [*device.hr[:700:100], None, *device.hr[800:2000:100]]
            assert session.statuses[7] == BAD_CONFIGURATION_ERROR
        device.holes = set()

        async def is_whole():
            return await session.run(scan) == device.hr[:2000:100].tolist()

        await eventually(is_whole)


async def test_the_transaction_id_comes_round_within_a_run(device):
    async with reach(device) as session:
        await session.run(scan := session.plan(*SPREAD))
        session.link._line._framing._transaction = 0xFFFF - 5
        device.hr[:2000:100] = NUMBERS[::-1]
        assert await session.run(scan) == NUMBERS[::-1]
        assert session.link._line._framing._transaction == 15


async def test_a_write_goes_between_two_reads_of_a_run(device, endless_runs):
    async with plant_of(device, SPREAD) as plant:
        await eventually(lambda: plant.figure("cycles") > 1)
        at_address(device, 300, lambda: setattr(device, "delay", 0.2))
        await eventually(lambda: device.delay)
        assert await plant.write("u1.hr0", 77) == "Good"
        device.delay, cycles = 0.0, plant.figure("cycles")
        await eventually(lambda: plant.figure("cycles") > cycles + 1)
        assert plant.seen["u1.hr0"] == [1, 77]
    [at] = [at for at, request in enumerate(device.requests) if request.function != 3]
    before, _, read_back, after = (request.address for request in device.requests[at - 1 : at + 3])
    assert (read_back, after) == (0, before + 100)


@pytest.mark.parametrize("rival", ["a faster group", "another unit"])
async def test_a_run_makes_way(device, endless_runs, rival):
    fast = tag("hr5000", "int16", poll=0.03)
    async with plant_of(device, *([SPREAD, [fast]] if rival == "another unit" else [[*SPREAD, fast]]), poll=0.1):
        await eventually(lambda: len(device.requests) > 50)
        device.delay = 0.02
        at_address(device, 0, device.requests.clear)
        await eventually(lambda: "answer" not in vars(device) and any(each.address == 1900 for each in device.requests))
        addresses = [request.address for request in device.requests]
    assert addresses[: addresses.index(1900)].count(5000) > 3


@pytest.mark.parametrize("timeout", [60.0, 1.0], ids=["within its timeout", "between its attempts"])
async def test_what_was_read_is_served_while_the_next_read_gets_no_reply(device, endless_runs, monkeypatch, timeout):
    def change_and_fall_silent():
        device.hr[:2000:100] += 100
        at_address(device, 700, lambda: setattr(device, "silent", True))

    monkeypatch.setattr("workers.engine.poller._HELD_AT_MOST", 50_000_000 if timeout > 1 else 1_500_000_000)
    async with plant_of(device, SPREAD, timeout=timeout, attempts=10) as plant:
        await eventually(lambda: plant.figure("cycles") > 1)
        at_address(device, 0, change_and_fall_silent)
        await eventually(lambda: plant.engine.tick() or plant.seen["u1.hr600"] == [7, 107])
        assert [plant.seen[f"u1.hr{at}"] for at in (0, 700, 1900)] == [[1, 101], [8], [20]]
        if timeout == 1:
            device.silent = False
            await eventually(lambda: plant.seen["u1.hr1900"] == [20, 120])
            assert [plant.seen[f"u1.{each.name}"] for each in SPREAD] == [[at, at + 100] for at in NUMBERS]


async def test_every_request_of_a_run_is_counted(device):
    async with plant_of(device, SPREAD, poll=3600) as plant:
        await eventually(lambda: plant.figure("cycles"))
        assert plant.figure("requests") == len(device.requests) == 20
