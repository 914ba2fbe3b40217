"""Controllers as they really behave. The habits that all devices share are in tests/workers/test_plc_habits.py."""

from contextlib import asynccontextmanager

import pytest

from pipeline.model import status
from pipeline.model.status import BAD_CONFIGURATION_ERROR, BAD_TYPE_MISMATCH, GOOD
from tests.support.drivers import connected, tag
from tests.support.proxy import FaultProxy
from workers.cip import habits, messages
from workers.cip.simulator.project import Project
from workers.cip.simulator.server import LogixSimulator

TYPES = {"Drive": {"Running": "BOOL", "Speed": "REAL", "Status": "INT"}, "Essay": {"LEN": "DINT", "DATA": "SINT[1200]"}}
IN_PROGRAM = {"Level": "REAL", "Text": "STRING", "Motors": "Drive[3]", "Bits": "BOOL[96]", "Grid": "INT[3,4]"}
TAGS = {"Count": "DINT", "Row": "DINT[3000]", "Motor": "Drive", "Long": "Essay"}


@asynccontextmanager
async def controller(*switched, project=None, **attributes):
    project = project or Project(TAGS | {f"Program:Fill.{name}": kind for name, kind in IN_PROGRAM.items()}, TYPES)
    with LogixSimulator(project) as device:
        device.habits.update(dict.fromkeys(switched, 1))
        vars(device).update(attributes)
        async with connected("cip", host=device.host, port=device.port) as plc:
            device.requests = []
            device.on_request = device.requests.append
            yield device, plc


async def test_the_tags_of_a_program_that_refuses_its_listing_are_read_and_written_by_name(caplog):
    pairs = [
        (tag("Program:Fill.Level", "float32"), 2.5),
        (tag("Program:Fill.Text", "string"), "Lid"),
        (tag("Program:Fill.Motors[2].Running", "bool"), True),
        (tag("Program:Fill.Motors[1].Status.9", "bool"), True),
        (tag("Program:Fill.Bits[70]", "bool"), True),
        (tag("Program:Fill.Bits[30]", "bool", count=3), [True, False, True]),
        (tag("Program:Fill.Grid[2,1]", "int16"), -3),
        (tag("Count", "int32"), 7),
    ]
    values = [value for _, value in pairs]
    async with controller(habits.UNLISTED_PROGRAMS) as (device, plc):
        assert await plc.write(*pairs) == [GOOD] * len(pairs)
        assert [device.project.get(each.address, each.spec.count) for each, _ in pairs] == values
    async with controller(habits.UNLISTED_PROGRAMS, project=device.project) as (device, plc):
        scan = plc.plan(*(tag(each.address, count=each.spec.count) for each, _ in pairs))
        assert await plc.run(scan) == values
        device.requests.clear()
        assert await plc.run(scan) == values
        assert len(device.requests) == 1
    assert "Program:Fill; they are read by name" in caplog.text


@pytest.mark.parametrize(
    ("bad", "code", "reason"),
    [
        (tag("Program:Fill.Absent"), BAD_CONFIGURATION_ERROR, "no tag Program:Fill.Absent"),
        (tag("Program:Fill.Level", "int32"), BAD_TYPE_MISMATCH, "the controller has float32"),
        (tag("Program:Fill.Bits"), BAD_TYPE_MISMATCH, "give its length"),
        (tag("Program:Fill.Motors[0]"), BAD_TYPE_MISMATCH, "a structure"),
        (tag("Program:Fill.Grid[0,3]", count=2), status.BAD_NOT_SUPPORTED, "name its elements"),
        (tag("Program:Fill.Bits[96]"), BAD_CONFIGURATION_ERROR, ""),
    ],
)
async def test_an_unlisted_tag_that_is_wrong_is_bad_alone(caplog, bad, code, reason):
    async with controller(habits.UNLISTED_PROGRAMS) as (_, plc):
        assert await plc.read(bad, tag("Program:Fill.Level")) == [None, 0]
        assert plc.statuses[0] == code
    assert reason in caplog.text


async def test_what_a_micro800_leaves_out_of_its_list_is_read_by_name():
    project = Project(
        {"Alias": "INT", "Name": "STRING", "Lamps": "BOOL[40]", "__SYSVA_CYCLECNT": "DINT"}, micro800=True
    )
    for address, value in {"Alias": -4, "Name": "Lid", "Lamps[35]": True, "__SYSVA_CYCLECNT": 9}.items():
        project.put(address, value)
    async with controller(habits.UNLISTED_ARRAYS, project=project, unlisted={"Alias", "Name"}) as (_, plc):
        assert await plc.link.discover() == []
        tags = [*map(tag, ["Alias", "Name", "Lamps[35]", "__SYSVA_CYCLECNT"]), tag("Lamps", count=40), tag("Lamps")]
        assert await plc.read(*tags) == [-4, "Lid", True, 9, [at == 35 for at in range(40)], None]
        assert await plc.write((tag("Lamps[2]", "bool"), True), (tag("Alias", "int16"), 5)) == [GOOD, GOOD]
    assert [project.get("Lamps[2]"), project.get("Alias")] == [True, 5]


async def test_a_member_that_its_template_leaves_out_is_read_by_name():
    project = Project(TAGS, TYPES)
    for instance, (kind, raw) in project.templates.items():
        project.templates[instance] = kind, raw.replace(b"Speed", b"__eed")
    project.put("Motor.Speed", 1.5)
    async with controller(project=project) as (_, plc):
        assert "Motor.Speed" not in [each.address for each in await plc.link.discover()]
        assert await plc.read(tag("Motor.Speed"), tag("Motor.Status")) == [1.5, 0]


@pytest.mark.parametrize("refuses", ["the packet", "the marker"])
async def test_the_change_marker_goes_alone_once_the_controller_has_refused_it_among_reads(refuses):
    async with controller(*[habits.MARKER_ALONE] * (refuses == "the packet")) as (device, plc):
        answer = device.answer

        def refuse_embedded(request, room):
            embedded = request == messages.ASK_MARKER != device.requests[-1]
            return b"\x83\0\x0f\0" if embedded else answer(request, room)

        device.answer = refuse_embedded
        device.project.put("Count", 7)
        for _ in range(2):
            device.requests.clear()
            assert await plc.read(tag("Count"), tag("Motor.Speed")) == [7, 0]
        assert [request[0] for request in device.requests[:-1]] == [messages.MULTIPLE]
        assert device.requests[-1] == messages.ASK_MARKER


@pytest.mark.parametrize("addresses", [["Count", "Row"], ["Row"], ["Count", "Motor.Speed"]])
@pytest.mark.parametrize("hidden", [set(), {"Speed"}])
async def test_nothing_is_read_after_the_last_change_marker(addresses, hidden):
    async with controller(hidden=hidden) as (device, plc):
        await plc.read(*map(tag, addresses))
        assert device.requests[-1].endswith(messages.ASK_MARKER)


@pytest.mark.parametrize("habit", [habits.NO_PACKING, habits.OVERSIZE_REPLIES, habits.SEALED_STRUCTURES])
async def test_a_controller_that_refuses_or_stretches_packets_is_read_and_written(habit):
    tags = tag("Count", "int32"), tag("Program:Fill.Level", "float32"), tag("Motor.Status", "int16"), tag("Row")
    async with controller(habit) as (device, plc):
        device.project.put("Row", list(range(3000)))
        scan = plc.plan(*tags)
        assert await plc.run(scan) == [0, 0, 0, list(range(3000))]
        assert await plc.write(*zip(tags, (1, 2.5, 3), strict=False)) == [GOOD] * 3
        assert (await plc.run(scan))[:3] == [1, 2.5, 3]


async def test_two_connections_are_never_taken_for_duplicates():
    async with controller() as (device, _):
        sent = []
        with FaultProxy(device.port) as proxy:
            for _ in range(2):
                async with connected("cip", host=device.host, port=proxy.port):
                    sent += [frame[56:64] for frame in proxy.sent if frame[40:41] == b"\x5b"]
                proxy.sent.clear()
    assert len(set(sent)) == 2  # the serial number of the connection, the vendor, and the client's serial number


async def test_a_string_that_took_several_requests_is_named_for_the_engine_to_check():
    async with controller(large_connections=False) as (device, plc):
        device.project.put("Long", "x" * 1100)
        scan = plc.plan(tag("Count"), tag("Long"), tag("Row"), tag("Program:Fill.Text"))
        assert (await plc.run(scan))[1] == "x" * 1100
        assert list(scan.pieced_rows()) == [1]


async def test_a_write_that_is_refused_half_way_has_an_unknown_outcome_and_goes_no_further():
    async with controller() as (device, plc):
        device.on_request = lambda request: device.writes_applied and device.read_only.add("Row")
        assert await plc.write((tag("Row", "int32", count=3000), [1] * 3000)) == [status.BAD_TIMEOUT]
        assert device.writes_applied == 1
        assert await plc.write((tag("Row", "int32", count=3000), [2] * 3000)) == [status.BAD_NOT_WRITABLE]
