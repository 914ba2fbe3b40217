"""The driver against our simulator. What every driver must do is in the contract suite."""

import asyncio
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycomm3 import LogixDriver

from pipeline.model import status
from pipeline.model.driver import LinkError, Write, load_driver
from pipeline.model.types import ARRAY, DataType
from tests.support.drivers import connected, tag
from tests.support.gateway import eventually
from workers.cip import messages, scan
from workers.cip.simulator.project import Project
from workers.cip.simulator.server import LogixSimulator

TYPES = {
    "Drive": {"Running": "BOOL", "Faulted": "BOOL", "Speed": "REAL", "Torque": "REAL", "Status": "INT"},
    "Cell": {"Name": "STRING", "Drives": "Drive[3]", "Log": "DINT[2000]", "Zones": "BOOL[64]"},
}
TAGS = {
    "Count": "DINT",
    "Other": "DINT",
    "Motor": "Drive",
    "Motors": "Drive[200]",
    "Line": "Cell[2]",
    "Row": "DINT[3000]",
    "Grid": "INT[3,4,5]",
    "Bits": "BOOL[96]",
    "Text": "STRING",
    "Program:Fill.Level": "REAL",
}


def project(tags=TAGS, types=TYPES, values=None, **options):
    made = Project(tags, types, **options)
    for address, value in (values or {}).items():
        made.put(address, value)
    return made


@pytest.fixture
def device():
    with LogixSimulator(project()) as device:
        device.requests = []
        device.on_request = device.requests.append
        yield device


def connect(device, **keys):
    return connected("cip", host=device.host, port=device.port, **keys)


@pytest.fixture
async def plc(device):
    async with connect(device) as plc:
        device.requests.clear()
        yield plc


def test_stock_pycomm3_reads_and_writes_the_simulator(device):
    values = {
        "Count": -7,
        "Motor.Faulted": True,
        "Line[1].Drives[2].Speed": 2.5,
        "Line[1].Name": "Capper",
        "Grid[2,3,4]": 99,
        "Bits[70]": True,
        "Program:Fill.Level": 0.5,
    }
    device.project = project(values=values | {"Row": list(range(3000))})
    with LogixDriver(f"{device.host}:{device.port}") as peer:
        assert [result.value for result in peer.read(*values)] == list(values.values())
        assert peer.read("Row{3000}").value == list(range(3000))
        assert peer.read("Motor").value == {"Running": False, "Faulted": True, "Speed": 0, "Torque": 0, "Status": 0}
        assert all(peer.write(("Text", "Lid"), ("Motors[7].Running", True)))
    assert [device.project.get("Text"), device.project.get("Motors[7].Running")] == ["Lid", True]


async def test_the_controller_tells_the_type_and_names_take_any_case(device, plc):
    device.project.put("Grid[2,3,4]", 5)
    tags = [tag(address) for address in ("COUNT", "motor.speed", "Text", "Grid", "program:fill.level", "Count.31")]
    values = await plc.run(found := plc.plan(*tags))
    assert values == [0, 0.0, "", [0] * 59 + [5], 0.0, False]
    kinds = [DataType.INT32, DataType.FLOAT32, DataType.STRING, DataType.INT16 | ARRAY, DataType.FLOAT32, DataType.BOOL]
    assert found.reading().types.tolist() == kinds


@pytest.mark.parametrize(
    ("bad", "code", "reason"),
    [
        (tag("Count", "int16"), status.BAD_TYPE_MISMATCH, "declared as int16, but the controller has int32"),
        (tag("Row", "int32"), status.BAD_TYPE_MISMATCH, "the controller has int32[]"),
        (tag("Motor"), status.BAD_TYPE_MISMATCH, "name one of its members"),
        (tag("Motor.Sped"), status.BAD_CONFIGURATION_ERROR, "Motor has no member Sped"),
        (tag("Motors.Speed"), status.BAD_CONFIGURATION_ERROR, "needs an index"),
        (tag("Row[3000]"), status.BAD_CONFIGURATION_ERROR, "no element [3000]"),
        (tag("Grid[1]"), status.BAD_CONFIGURATION_ERROR, "dimensions [3, 4, 5]"),
        (tag("Bits[90]", count=7), status.BAD_CONFIGURATION_ERROR, "only 96 elements"),
        (tag("Motor.Status.16"), status.BAD_CONFIGURATION_ERROR, "no bit 16"),
        (tag("Motor.Speed.0"), status.BAD_CONFIGURATION_ERROR, "is a REAL"),
    ],
)
async def test_a_wrong_tag_is_bad_alone_and_the_log_says_why(plc, caplog, bad, code, reason):
    assert await plc.read(bad, tag("Other")) == [None, 0]
    assert plc.statuses[0] == code
    assert reason in caplog.text


async def test_arrays_and_structures_are_read_whole(device, plc):
    device.project.put("Row", list(range(3000)))
    assert await plc.read(*(tag(f"Row[{at}]") for at in range(3000))) == list(range(3000))
    assert len(device.requests) == 4  # 12,000 bytes
    device.requests.clear()
    for at in range(200):
        device.project.put(f"Motors[{at}].Status", at)
    tags = [tag(f"Motors[{at}].{member}") for at in range(200) for member in ("Running", "Status")]
    assert await plc.read(*tags) == [value for at in range(200) for value in (False, at)]
    assert len(device.requests) == 1


async def test_a_big_structure_is_not_read_for_one_member(plc):
    await plc.run(found := plc.plan(tag("Line[1].Log[7]")))
    assert found.describe() == ["read Line[1].Log[7], the change marker"]


async def test_scattered_scalars_share_packets_and_ids_may_be_wide(device):
    names = [f"Tag{at}" for at in range(700)]
    device.project = project(
        dict.fromkeys(names, "DINT"), values={n: at for at, n in enumerate(names)}, first_id=65_300
    )
    async with connect(device) as plc:
        device.requests.clear()
        assert await plc.read(*map(tag, names)) == list(range(700))
    assert len(device.requests) == 3


ADDRESSES = st.one_of(
    st.builds("Row[{}]".format, st.integers(0, 2999)),
    st.builds("Row[{}].{}".format, st.integers(0, 40), st.integers(0, 31)),
    st.builds("Bits[{}]".format, st.integers(0, 95)),
    st.builds("Grid[{},{},{}]".format, st.integers(0, 2), st.integers(0, 3), st.integers(0, 4)),
    st.builds(
        "Motors[{}].{}".format, st.integers(0, 199), st.sampled_from(["Running", "Faulted", "Status", "Status.9"])
    ),
    st.builds("Line[{}].Drives[{}].Status".format, st.integers(0, 1), st.integers(0, 2)),
    st.builds("Line[{}].Log[{}]".format, st.integers(0, 1), st.integers(0, 1999)),
    st.builds("Line[{}].Zones[{}]".format, st.integers(0, 1), st.integers(0, 63)),
)
SLICES = st.one_of(
    st.tuples(st.builds("Bits[{}]".format, st.integers(0, 40)), st.integers(1, 56)),
    st.tuples(st.builds("Row[{}]".format, st.integers(0, 1500)), st.integers(1, 1500)),
)


@pytest.mark.parametrize("large", [True, False])
def test_any_mix_of_tags_reads_what_the_controller_holds(device, large):
    device.large_connections = large
    for memory in device.project.memory.values():
        memory[:] = bytes(at * at % 251 for at in range(7, len(memory) + 7))

    @settings(derandomize=True, deadline=None, max_examples=40, database=None)
    @given(st.lists(st.tuples(ADDRESSES, st.just(0)) | SLICES, min_size=1, max_size=40))
    def check(wanted):
        async def read():
            async with connect(device) as plc:
                return await plc.read(*(tag(address, count=count) for address, count in wanted))

        assert asyncio.run(read()) == [device.project.get(*each) for each in wanted]

    check()


SWAPPED = {"Drive": {"Running": "BOOL", "Faulted": "BOOL", "Torque": "REAL", "Speed": "REAL", "Status": "INT"}}
BEFORE = {"Count": 1, "Other": 2, "Motor.Speed": 3.0, "Motor.Torque": 4.0}
AFTER = {"Count": 10, "Other": 20, "Motor.Speed": 30.0, "Motor.Torque": 40.0}


def downloaded():
    """Ids and members have changed places, and no reply looks any different."""
    return project({"Other": "DINT", "Count": "DINT", "Motor": "Drive", "New": "INT"}, SWAPPED, AFTER)


@pytest.mark.parametrize("has_marker", [True, False])
async def test_a_download_is_noticed_with_no_reconnect(device, has_marker):
    device.project, device.has_marker = project(values=BEFORE), has_marker
    async with connect(device) as plc:
        found = plc.plan(*map(tag, BEFORE))
        assert await plc.run(found) == list(BEFORE.values())
        device.project = downloaded()
        assert await plc.run(found) == list(AFTER.values())


async def test_without_the_marker_check_that_download_would_give_wrong_values(device):
    device.project = project(values=BEFORE)
    async with connect(device) as plc:
        disguised = downloaded()
        disguised.version, device.project = device.project.version, disguised
        assert await plc.read(*map(tag, BEFORE)) == [20, 10, 40.0, 30.0]


async def test_a_download_in_the_middle_of_a_pass_repeats_the_pass(device, plc):
    found = plc.plan(tag("Count"), tag("Row"), tag("New"))
    requests = found.requests()
    await anext(requests)
    device.project = downloaded()
    async for _ in requests:
        pass
    assert found.reading().status.tolist() == [status.GOOD, status.BAD_CONFIGURATION_ERROR, status.GOOD]
    assert found.reading().bits[0] == 10


async def test_no_value_is_good_while_a_download_is_under_way(device, plc):
    device.downloading = True
    with pytest.raises(LinkError, match="download"):
        await plc.read(tag("Count"))
    await plc.link.close()
    with pytest.raises(LinkError, match="download"):
        await plc.link.open()


async def test_a_controller_with_no_marker_is_asked_again_for_changed_and_missing_tags(device, monkeypatch):
    device.project, device.has_marker = project({"Count": "DINT"}, {}, micro800=True), False
    device.route = b""
    async with connect(device) as plc:
        count, new = plc.plan(tag("Count")), plc.plan(tag("New"))
        assert await plc.run(count) + await plc.run(new) == [0, None]
        device.project = project({"Count": "REAL"}, {}, {"Count": 1.5}, micro800=True)
        assert await plc.run(count) == [1.5]
        device.project = project({"New": "INT"}, {}, {"New": 3}, micro800=True)
        monkeypatch.setattr(scan, "_LOOK_AGAIN", 0)
        assert await plc.run(new) == [3]


async def test_writes_after_a_download_go_to_the_named_tag(device, plc):
    device.project = downloaded()
    assert await plc.write((tag("Count", "int32"), 5), (tag("Motor.Speed", "float32"), 6.0)) == [status.GOOD] * 2
    assert [device.project.get(address) for address in AFTER] == [5, 20, 6.0, 40.0]


async def test_a_write_with_the_old_type_or_layout_is_refused(device, plc):
    device.project = project({"Count": "REAL", "Bits": "DINT[3]"})
    assert await plc.write((tag("Count", "int32"), 5)) == [status.BAD_TYPE_MISMATCH]
    assert await plc.write((tag("Bits[1]", "bool"), True)) == [status.BAD_TYPE_MISMATCH]
    assert device.writes_applied == 0


async def test_a_lone_write_appears_once_in_its_packet(device, plc):
    await plc.write((tag("Count", "int32"), 0x11223344))
    assert device.requests == [bytes.fromhex("4d04 9105") + b"Count\0" + bytes.fromhex("c400 0100 44332211")]


async def test_a_bit_is_written_by_read_modify_write(device, plc):
    device.project.put("Motor.Status", 0x7FFF)
    await plc.write((tag("Motor.Status.9", "bool"), False))
    assert device.requests[-1][0] == messages.MODIFY
    assert device.requests[-1].endswith(bytes.fromhex("0200 0000 fffd"))
    assert device.project.get("Motor.Status") == 0x7DFF


async def test_bit_writes_keep_their_place_among_the_others(device, plc):
    bit, word = tag("Count.0", "bool"), tag("Count", "int32")
    await plc.write((bit, True), (word, 8), (tag("Count.1", "bool"), True))
    assert device.project.get("Count") == 10


async def test_a_batch_is_one_request_with_a_result_for_each_item(device, plc):
    device.read_only = {"Other"}
    pairs = [(tag(f"Row[{at}]", "int32"), at) for at in range(100)]
    statuses = await plc.write((tag("Other", "int32"), 1), (tag("Text", "string"), "x" * 83), *pairs)
    assert statuses == [status.BAD_NOT_WRITABLE, status.BAD_OUT_OF_RANGE] + [status.GOOD] * 100
    assert len(device.requests) == 1


async def test_the_deadline_is_checked_before_each_packet(device, plc):
    deadline = time.monotonic() + 2
    device.on_request = lambda request: time.sleep(max(0, deadline - time.monotonic()))
    writes = [Write(tag(f"Row[{at}]", "int32"), DataType.INT32, 1) for at in range(400)]
    await plc.link.write(writes, deadline)
    statuses, sent = [write.status for write in writes], device.writes_applied
    assert sent < 400
    assert statuses == [status.GOOD] * sent + [status.BAD_REQUEST_TIMEOUT] * (400 - sent)


async def test_a_member_without_external_access_fails_only_itself(device, plc):
    device.hidden = {"Torque"}
    device.project.put("Motor.Speed", 2.0)
    found = plc.plan(tag("Motor.Speed"), tag("Motor.Torque"), tag("Motor.Running"))
    for _ in range(2):
        assert await plc.run(found) == [2.0, None, False]
        assert plc.statuses[1] == status.BAD_NOT_READABLE


async def test_a_string_with_an_impossible_length_is_bad(device, plc):
    device.project.put("Text.LEN", 83)
    assert await plc.read(tag("Text")) == [None]


async def test_a_tag_list_that_never_advances_is_given_up(device):
    device._list_symbols = lambda *_: (messages.PARTIAL, b"")
    with pytest.raises(LinkError, match="tag list cannot be read"):
        async with asyncio.timeout(20), connect(device):
            pass


async def test_time_types_are_read_as_their_integers(device):
    values = {"A": -(2**40), "B": 2**41, "C": -5}
    device.project = project({"A": "LTIME", "B": "LDT", "C": "TIME32"}, {}, values)
    assert device.project.tags["a"].kind.header == b"\xdf\0"
    async with connect(device) as plc:
        assert await plc.read(*map(tag, values)) == list(values.values())


async def test_slot_and_route(device):
    device.route = b"\x01\x03"
    async with connect(device, slot=3) as plc:
        assert await plc.read(tag("Count")) == [0]
    with pytest.raises(LinkError, match="check `slot` or `route`"):
        async with connect(device):
            pass
    device.route = b"\x01\x03\x12\x09127.0.0.9\x00\x01\x00"
    async with connect(device, route="Backplane/3/enet/127.0.0.9/1/0") as plc:
        assert await plc.read(tag("Count")) == [0]


async def test_the_probe_asks_only_who_is_there(device, plc):
    assert await plc.link.send_probe()
    assert device.requests == [messages.ASK_IDENTITY]


async def test_every_discovered_tag_can_be_read(plc):
    tags = await plc.link.discover()
    by_name = {each.name: each for each in tags}
    assert len(by_name) == len(tags)
    assert by_name["Line[1].Drives[2].Speed"].address == "Line[1].Drives[2].Speed"
    assert by_name["Bits"].spec.count == 96
    assert by_name["Program:Fill.Level"].spec.type is DataType.FLOAT32
    assert not [name for name in by_name if "ZZZ" in name]
    await plc.read(*tags)
    assert set(plc.statuses) == {status.GOOD}


async def test_the_demo_plant_moves():
    with load_driver("cip").simulate("127.0.0.1", 0) as simulation:
        async with connected("cip", **simulation.keys) as plc:
            found = plc.plan(*(tag(keys["address"], keys.get("type", "unknown")) for keys in simulation.tags.values()))
            first = await plc.run(found)
            assert None not in first

            async def moved():
                return await plc.run(found) != first

            await eventually(moved)
