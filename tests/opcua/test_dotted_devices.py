"""A device whose name holds a dot, as the import from KEPServerEX makes them, is a device like any other."""

import pytest
from asyncua import Client, ua

from pipeline.logic.alarms import Alarms
from pipeline.opcua.alarms import Conditions
from tests.support.opcua_server import Served
from tools.benchmarks.calls.ua_session import ua_session

CONFIG = """
opcua: {security: [none], anonymous: read}
devices:
  Hall.Oven: {driver: modbus, host: 127.0.0.1, tags: {m3/h: {address: hr0, type: int16}}}
  Hall.Pump: {driver: modbus, host: 127.0.0.1, port: 503, tags: {bar: {address: hr0, type: int16}}}
alarms:
  flow: {when: 'tag("Hall.Oven.m3/h") > 0'}
  pressure: {when: Hall.Pump.bar > 0}
"""


@pytest.fixture
def served(tmp_path):
    with Served(tmp_path, CONFIG) as served:
        served.hub.surfaces += [alarms := Alarms(served.hub), conditions := Conditions(served.hub)]
        for step in (alarms.prepare, conditions.prepare, alarms.start):
            served.do(step)
        yield served
        served.do(alarms.stop)


async def test_a_slash_in_a_tags_name_makes_no_folder(served):
    async with Client(served.url, timeout=60) as client:
        children = await client.get_node("ns=2;s=Hall.Oven").get_children_descriptions()
    assert ("m3/h", "Hall.Oven.m3/h") in [(child.BrowseName.Name, child.NodeId.Identifier) for child in children]


async def test_its_folder_tells_of_its_own_alarms(served):
    name = ua.SimpleAttributeOperand(ua.NodeId(), [ua.QualifiedName("ConditionName")], ua.AttributeIds.Value)
    folder = ua.ReadValueId(ua.NodeId("Hall.Oven", 2), ua.AttributeIds.EventNotifier)
    async with ua_session(served.url, None) as session:
        await session.monitor(None, await session.subscribe(), [folder], [ua.EventFilter([name])])
        served.set("Hall.Pump.bar", 1)
        served.set("Hall.Oven.m3/h", 1)
        for _ in range(3):
            if data := (await session.publish()).NotificationMessage.NotificationData:
                break
    assert [event.EventFields[0].Value for event in data[0].Events] == ["flow"]
