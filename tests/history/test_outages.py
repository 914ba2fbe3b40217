"""Where a gap begins when a device or a worker falls silent, on a real gateway."""

import csv
import time
from datetime import UTC, datetime

import pytest
from asyncua import ua
from asyncua.sync import Server

from tests.support.gateway import Gateway, frozen, ringway, wait_until
from tests.support.proxy import HOST, FaultProxy
from workers.modbus.simulator import ModbusSimulator

HISTORY = {"flush": "200ms"}


def history(gateway, name):
    rows = csv.DictReader(ringway("history", gateway.path, name).stdout.splitlines())
    return [(row["value"] or row["status"], datetime.fromisoformat(row["time"]).timestamp()) for row in rows]


def ends_with(gateway, name, last):
    return (rows := history(gateway, name)) and rows[-1][0] == last and rows


@pytest.mark.parametrize("silent", ["device", "worker"])
def test_a_polled_value_does_not_hold_while_the_silence_goes_unnoticed(tmp_path, silent):
    with ModbusSimulator() as plc, FaultProxy(plc.port) as proxy:
        plc.hr[0] = 7
        tags = {"steady": {"address": "hr0", "type": "uint16", "history": True}}
        device = {"driver": "modbus", "host": HOST, "port": proxy.port, "poll": "100ms", "timeout": "1s", "tags": tags}
        with Gateway(tmp_path, {"devices": {"d": device}, "history": HISTORY}) as gateway:
            wait_until(lambda: ends_with(gateway, "d.steady", "7"))
            if silent == "device":
                proxy.hold_replies()
                fell_silent = time.time()
                rows = wait_until(lambda: ends_with(gateway, "d.steady", "BadNoCommunication"))
            else:
                with frozen(gateway.child("modbus")):
                    fell_silent = time.time()
                    rows = wait_until(lambda: (rows := history(gateway, "d.steady"))[1:] and rows[:2])
            assert rows[-1][0] == "BadNoCommunication"
            assert rows[-1][1] < fell_silent + 2  # it is noticed after 3 s at the earliest


def test_what_an_opcua_source_kept_through_an_outage_has_its_own_times(tmp_path):
    server, node = Server(), ua.NodeId("count", 1)
    server.set_endpoint(f"opc.tcp://{HOST}:0")
    server.set_security_policy([ua.SecurityPolicyType.NoSecurity])
    server.nodes.objects.add_variable(node, "1:count", 0)
    server.start()
    try:
        with FaultProxy(server.aio_obj.bserver.port) as proxy:
            tags = {"count": {"address": "ns=1;s=count", "type": "int64", "history": True}}
            device = {"driver": "opcua", "host": HOST, "port": proxy.port, "security": "none", "tags": tags}
            device |= {"poll": "100ms", "timeout": "2s"}
            with Gateway(tmp_path, {"devices": {"ua": device}, "history": HISTORY}) as gateway:
                wait_until(lambda: ends_with(gateway, "ua.count", "0"))
                proxy.hold_replies()
                changed = datetime.now(UTC)
                server.write_attribute_value(node, ua.DataValue(ua.Variant(1), SourceTimestamp=changed))
                wait_until(lambda: ends_with(gateway, "ua.count", "BadNoCommunication"))
                proxy.heal()
                *_, (mark, marked), (_, dated) = wait_until(lambda: ends_with(gateway, "ua.count", "1"))
                assert mark == "BadNoCommunication" and marked < dated == pytest.approx(changed.timestamp(), abs=0.001)
    finally:
        server.stop()
