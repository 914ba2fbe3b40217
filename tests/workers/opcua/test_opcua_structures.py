"""Structures that node-opcua encodes, described by DataTypeDefinition and by a type dictionary."""

import base64
import csv
import io
import os
import re
import struct
import sys
import uuid
from pathlib import Path

import pytest
from asyncua import Client, ua
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.cli.commissioning.reading_values import values_of
from pipeline.model import status
from pipeline.model.driver import Closed, load_driver
from tests.support.drivers import connected, tag
from tests.support.gateway import Gateway, eventually
from tests.support.node_device import NodeDevice, address
from tests.support.proxy import HOST
from workers.opcua import unpacking
from workers.opcua.address import member_step, split_member, steps_of
from workers.opcua.browsing import Target, by_step
from workers.opcua.dictionary import Dictionary
from workers.opcua.structures import BAD_DECODING_ERROR, Field, Layout, Shape, Undefined, UnknownEncoding

HERE = Path(__file__).parent
DICTIONARY = (HERE / "structures.bsd").read_text("utf-8")


def drive(speed, torque=0.5):
    return {"running": True, "speed": speed, "torque": torque}


def cell(name="Tür", drives=2):
    members = {"name": name, "mode": 5, "main": drive(9.5), "drives": [drive(at + 0.25) for at in range(drives)]}
    return members | {"temps": [1.5, 2.5], "wait": 250, "count": 4_000_000_000}


def member(node, path, *type_name):
    return tag(f"member={path};{address(node)}", *type_name)


@pytest.fixture(scope="module")
def shared_device(tmp_path_factory):
    with NodeDevice(tmp_path_factory.mktemp("node"), types=HERE / "structures.xml") as device:
        yield device


@pytest.fixture(params=[None, DICTIONARY], ids=["definition", "dictionary"])
def device(shared_device, request):
    shared_device.describe(request.param)
    shared_device.rename_fields({})
    return shared_device


@pytest.fixture
def folder():
    return uuid.uuid4().hex


def connect(device, **keys):
    return connected("opcua", **{"host": HOST, "port": device.port, "security": "none"} | keys)


async def subscribed(plc, tags):
    """Each push, as the values by row."""
    pushes = []
    await plc.link.subscribe(tags, 0.05, lambda rows, got: pushes.append(dict(zip(rows, values_of(got), strict=True))))
    return pushes


async def test_members_of_every_kind_are_read(device, folder):
    device.put_structure(node := f"{folder}/Cell", "Cell", cell())
    device.put(f"{folder}/Plain", "Int32", 7)
    wanted = {"Name": "Tür", "Mode": 5, "Main.Speed": 9.5, "Drives[1].Speed": 1.25, "Drives[0].Running": True}
    wanted |= {"Temps": [1.5, 2.5], "Temps[1]": 2.5, "Wait": 250, "Count": 4_000_000_000}
    refused = {
        member(node, "Id"): status.BAD_NOT_SUPPORTED,
        member(node, "Main"): status.BAD_NOT_SUPPORTED,
        member(node, "Drives[2].Speed"): status.BAD_NO_DATA,
        member(node, "Temps[2]"): status.BAD_NO_DATA,
        member(node, "Main.Sped"): status.BAD_CONFIGURATION_ERROR,
        member(node, "Count", "int16"): status.BAD_TYPE_MISMATCH,
        member(f"{folder}/Plain", "Speed"): status.BAD_TYPE_MISMATCH,
        member("Absent", "Speed"): status.BAD_NODE_ID_UNKNOWN,
        tag(address(node)): status.BAD_NOT_SUPPORTED,
    }
    async with connect(device) as plc:
        values = await plc.read(*(member(node, path) for path in wanted), tag(address(f"{folder}/Plain")), *refused)
    assert values[: len(wanted) + 1] == [*wanted.values(), 7]
    assert plc.statuses[len(wanted) + 1 :] == list(refused.values())


async def test_optional_members_and_unions_come_and_go(device, folder):
    node = f"{folder}/Order"
    async with connect(device) as plc:
        poll = plc.plan(*(member(node, path) for path in ("Note", "Spare.Speed", "Pick.Number", "Pick.Text", "Any")))
        any_value = {"dataType": "Int16", "value": -2}
        device.put_structure(node, "Order", {"note": "rush", "pick": {"number": 3}, "any": any_value})
        assert await plc.run(poll) == ["rush", None, 3, None, -2]
        assert plc.statuses[1] == plc.statuses[3] == status.BAD_NO_DATA
        device.put_structure(node, "Order", {"spare": drive(1.5), "pick": {"text": "x"}})
        assert await plc.run(poll) == [None, 1.5, None, "x", None]
        assert plc.statuses[::2] == [status.BAD_NO_DATA] * 3


async def test_members_arrive_together_while_their_places_move(device, folder):
    device.put_structure(node := f"{folder}/Cell", "Cell", cell("") | {"count": 0})
    async with connect(device) as plc:
        pushes = await subscribed(plc, [member(node, "Name"), member(node, "Count")])
        await eventually(lambda: pushes)
        for count in range(1, 6):
            device.put_structure(node, "Cell", cell("x" * count, drives=count % 3) | {"count": count})
        await eventually(lambda: pushes[-1][1] == 5)
    assert all(push == {0: "x" * push[1], 1: push[1]} for push in pushes)


def swap_speed_and_torque(device, node):
    """The same encoding id and the same size. The speed is then 2, and its old place holds 666."""
    swapped = {"Speed": "Torque", "Torque": "Speed"}
    device.rename_fields(swapped)
    if device.is_older():
        device.describe(re.sub("Speed|Torque", lambda match: swapped[match[0]], DICTIONARY))
    device.put_structure(node, "Drive", drive(666, 2))


@pytest.mark.parametrize("cut", [False, True], ids=["connected", "while the link is cut"])
async def test_a_changed_definition_gives_no_wrong_value(device, folder, cut):
    device.put_structure(node := f"{folder}/Drive", "Drive", drive(1))
    tags = [member(node, "Speed")]
    async with connect(device) as plc, connect(device) as reader:
        before = await subscribed(plc, tags)
        await eventually(lambda: before == [{0: 1}])
        assert await reader.read(*tags) == [1]
        if cut:
            plc.link._session.fail("cut")
            await plc.link.close()
            plc.losses.clear()
        swap_speed_and_torque(device, node)
        if cut:
            await plc.link.open()
            before = await subscribed(plc, tags)
        await eventually(lambda: plc.losses)
        assert before[-1] == {0: None}
        assert {0: 666} not in before
        await plc.link.close()
        await plc.link.open()
        after = await subscribed(plc, tags)
        await eventually(lambda: after)
        assert after == [{0: 2}]
        with pytest.raises(Closed):
            await reader.read(*tags)


async def test_members_are_told_of_a_loss_like_other_tags(device, folder):
    device.put_structure(node := f"{folder}/Drive", "Drive", drive(1))
    pushes = []
    async with connect(device) as plc:
        tags = [member(node, "Speed"), member(node, "Torque")]
        await plc.link.subscribe(tags, 0.05, lambda rows, got: pushes.append((len(rows), bool(got.missed_since))))
        await eventually(lambda: pushes)
        device.end_subscriptions()
        await eventually(lambda: len(pushes) > 1)
    assert pushes == [(2, False), (2, True)]


async def test_a_change_is_noticed_while_the_value_stands_still(shared_device, folder, monkeypatch):
    monkeypatch.setattr(unpacking, "_IDLE_CHECK", 0.05)
    shared_device.describe(None)
    shared_device.rename_fields({})
    shared_device.put_structure(node := f"{folder}/Drive", "Drive", drive(1))
    async with connect(shared_device) as plc:
        pushes = await subscribed(plc, [member(node, "Speed")])
        await eventually(lambda: pushes)
        assert not plc.losses
        shared_device.rename_fields({"Speed": "Velocity"})
        await eventually(lambda: plc.losses)


async def test_a_member_is_written_through_its_own_node_or_not_at_all(device, folder):
    device.put_structure(open_node := f"{folder}/Open", "Cell", cell(), True)
    device.put_structure(closed := f"{folder}/Closed", "Drive", drive(1))
    device.put_structure(row := f"{folder}/Row", "Drive", [drive(1), drive(2)], True)
    async with connect(device) as plc:
        device.calls()
        assert await plc.write((member(closed, "Speed", "float64"), 3.0)) == [status.BAD_NOT_WRITABLE]
        assert "Write" not in device.calls()
        speeds = member(open_node, "Main.Speed", "float64"), member(row, "[1].Speed", "float64")
        assert await plc.write((speeds[0], 3.0), (speeds[1], 4.0)) == [status.GOOD] * 2
        assert await plc.read(*speeds, member(row, "[0].Speed"), member(open_node, "Main.Torque")) == [3, 4, 1, 0.5]


async def test_a_mirror_lists_each_member_once(device, folder):
    device.put_structure(f"{folder}/Open", "Cell", cell(drives=1), True)
    device.put_structure(f"{folder}/Row", "Drive", [drive(1), drive(2)])
    device.put_structure(f"{folder}/Order", "Order", {"pick": {"number": 3}})
    async with connect(device, mirror=address(folder), mirror_writable=True) as plc:
        tags = await plc.link.discover()
        values = dict(zip((each.name for each in tags), await plc.read(*tags), strict=True))
    assert len(values) == len(tags)
    assert not {"Open", "Open.Main", "Row", "Order"} & set(values)
    wanted = {"Open.Main.Speed": 9.5, "Open.Drives[0].Speed": 0.25, "Row[1].Speed": 2, "Order.Spare.Speed": None}
    wanted["Order.Any"] = None
    assert {name: values[name] for name in wanted} == wanted
    assert [each.name for each in tags if each.name in wanted and each.spec.writable] == ["Open.Main.Speed"]


async def test_a_type_that_the_server_does_not_describe_fails_only_its_members(shared_device, folder, caplog):
    shared_device.describe("<opc:TypeDictionary")
    shared_device.put_structure(node := f"{folder}/Drive", "Drive", drive(1))
    async with connect(shared_device) as plc:
        await plc.read(member(node, "Speed"), tag("i=2259"), tag("member=BuildInfo.ProductName;i=2256"))
    assert plc.statuses == [status.BAD_NOT_SUPPORTED, status.GOOD, status.GOOD]
    assert "the type dictionary cannot be read" in caplog.text


async def test_the_simulator_has_a_structure():
    with load_driver("opcua").simulate(HOST, 0) as simulation:
        async with connected("opcua", **simulation.keys) as plc:
            tags = {each.name: each for each in await plc.link.discover()}
            speed, running = await plc.read(tags["Press.motor.Speed"], tags["Press.motor.Running"])
    assert 1400 < speed < 1500
    assert running is True


async def test_a_gateway_serves_listed_and_mirrored_structures(shared_device, folder, tmp_path):
    device = shared_device
    device.describe(None)
    device.rename_fields({})
    device.put_structure(node := f"{folder}/Drive", "Drive", drive(1))
    device.put_structure(row := f"{folder}/Row", "Drive", [])
    device.put_structure(own := f"{folder}/Open", "Cell", cell(), True)
    keys = {"driver": "opcua", "host": HOST, "port": device.port, "security": "none", "poll": "50ms"}
    tags = {"motor": {"address": address(node)}, "row": {"address": address(row)}}
    tags["main"] = {"address": member(own, "Main").address, "writable": True}
    config = {"devices": {"listed": keys | {"tags": tags}, "all": keys | {"mirror": address(folder)}}}
    with Gateway(tmp_path, config) as gateway:
        async with Client(gateway.url, timeout=60, watchdog_intervall=60) as client:
            namespace = await client.get_namespace_index("urn:ringway:tags")

            async def shows(value, *names):
                async def holds():
                    nodes = [client.get_node(ua.NodeId(name, namespace)) for name in names]
                    read = [await each.read_data_value(False) for each in nodes]
                    assert 666 not in [each.Value.Value for each in read if "Speed" in names[0]]
                    return all(value in (each.Value.Value, each.StatusCode.name) for each in read)

                await eventually(holds, what=f"{names} = {value}")

            await shows(1, "listed.motor.Speed", "all.Drive.Speed")
            await shows(9.5, "listed.main.Speed")
            await client.get_node(ua.NodeId("listed.main.Speed", namespace)).write_value(ua.Variant(8.0))
            await shows(8, "all.Open.Main.Speed")
            for length in (1, 2):
                device.put_structure(row, "Drive", [drive(7)] * length)
                await shows(7, f"listed.row[{length - 1}].Speed", f"all.Row[{length - 1}].Speed")
            swap_speed_and_torque(device, node)
            await shows(2, "listed.motor.Speed", "all.Drive.Speed")
            del tags["motor"]
            gateway.configure(config)
            assert gateway.command("reload", "CONFIG", "--force").returncode == 0
            await shows("BadNodeIdUnknown", "listed.motor.Speed")
            await shows(0.5, "listed.row[0].Speed")
        listing = gateway.command("browse", "--config", "CONFIG", "--device", "all", "--csv").stdout
    assert {row["name"]: row["address"] for row in csv.DictReader(io.StringIO(listing))}["Drive.Speed"] == (
        member(node, "Speed").address
    )


def test_the_dictionaries_of_companion_specifications_are_understood():
    described = 0
    for name in ("Opc.Ua.AutoID.NodeSet2.xml", "Opc.Ua.Di.NodeSet2.xml", "Opc.Ua.CNC.NodeSet.xml"):
        nodeset = Path(os.environ["NODE_PATH"], "node-opcua-nodesets/nodesets", name).read_text("utf-8")
        for encoded in re.findall(r"<(?:\w+:)?ByteString[^>]*>([^<]+)<", nodeset):
            if b"opc:TypeDictionary" in (text := base64.b64decode(encoded)):
                dictionary = Dictionary(text)
                for title in re.findall(r'<opc:StructuredType[^>]* Name="(\w+)"', text.decode()):
                    names = [entry.name for entry in dictionary.describe(title).entries]
                    assert not [each for each in names if re.match(r"NoOf|SwitchField|Reserved|.*Specified", each)]
                    described += 1
    assert described > 20


@pytest.mark.parametrize("change", ['LengthField="Name"', 'Length="2"', 'SwitchField="Mode" SwitchValue="5"'])
def test_a_dictionary_that_departs_from_the_encoding_is_refused(change):
    with pytest.raises(Undefined, match="lays out Cell"):
        Dictionary(DICTIONARY.replace('LengthField="Temps_Size"', change).encode()).describe("Cell")


def test_elements_that_are_not_numbered_from_zero_have_no_own_node():
    def nodes(*names):
        return by_step([Target(ua.NodeId(name, 1), name, True) for name in names])

    assert nodes("1", "0")[1] == ua.NodeId("1", 1)
    assert 1 not in nodes("1", "2")
    assert 0 not in nodes("Row[-1]", "Row[0]")


@pytest.mark.parametrize("name", ["a.b", "a[0]", "50%;", " padded ", "Tür 1"])
def test_any_name_survives_an_address(name):
    path, node = split_member(f"member={member_step('Outer', name)};ns=3;s=member=x;y")
    assert (steps_of(path), node) == (["Outer", name], "ns=3;s=member=x;y")


ENCODING = ua.NodeId(200)


def encoded(body):
    return struct.pack("<BBBBi", 22, 0, 200, 1, len(body)) + body


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.lists(st.sampled_from([bytes(4), b"\1\0\0\0", b"\xff" * 4, b"\7\0\0\0"]) | st.binary(max_size=4)))
def test_any_bytes_give_a_fault_or_members_within_them(parts):
    layout = Layout("source", switch_size=4)
    layout.fields += [Field("Next", layout, 1, 0), Field("Any", 24, 0, 1), Field("Grid", 12, 2, 2), Field("Size", 6)]
    try:
        shape = Shape(variant := encoded(b"".join(parts)), {ENCODING: layout})
    except UnknownEncoding:
        return
    assert shape.fault == BAD_DECODING_ERROR or shape.find("Size").end == len(variant)


def test_a_shape_serves_new_numbers_without_a_walk_but_not_new_lengths():
    layout = Layout("source", [Field("A", 12), Field("B", 12), *(Field(f"N{at}", 6) for at in range(1000))])
    first, same, moved = (
        encoded(b"".join(struct.pack("<i", len(text)) + text for text in texts) + bytes([fill]) * 4000)
        for fill, texts in enumerate([(b"a", b"bb"), (b"c", b"dd"), (b"cc", b"d")])
    )
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        shape = Shape(first, {ENCODING: layout})
        walking = len(calls)
        fits = shape.fits(same)
    finally:
        sys.setprofile(None)
    assert walking > 1000 > 50 > len(calls) - walking
    assert fits
    assert not shape.fits(moved)
