"""What a request asks of many nodes is done together, and comes out as it would one by one."""

import random
from dataclasses import replace
from unittest import mock

import pytest
from asyncua import Client, ua

from pipeline.logic.alarms import Alarms
from pipeline.logic.alarms.journal import Journal
from pipeline.opcua.alarms import NAMESPACE, Conditions
from pipeline.opcua.services import translate
from tests.support.gateway import eventually
from tests.support.opcua_server import Served, audited

COUNT = 250
CONFIG = """
opcua: {security: [none], anonymous: write}
devices:
  d:
    driver: modbus
    host: 127.0.0.1
    tags:
      a: {address: hr0, type: int16, description: Höhe}
      b: {address: hr1, type: int16}
      in.c: {address: hr2, type: int16, description: Level}
alarms:
""" + "".join(f"  a{number}: {{when: d.a > 0}}\n" for number in range(COUNT))
ACKNOWLEDGE = ua.NodeId(ua.ObjectIds.AcknowledgeableConditionType_Acknowledge)


@pytest.fixture
def served(tmp_path):
    with Served(tmp_path, CONFIG) as served:
        served.alarms = Alarms(served.hub)
        surfaces = [served.alarms, Conditions(served.hub)]
        served.hub.surfaces += surfaces
        for surface in surfaces:
            served.do(surface.prepare)
        served.do(served.alarms.start)
        yield served
        served.do(served.alarms.stop)


async def acknowledgements(served, client):
    served.set("d.a", 1)
    await eventually(lambda: len(served.alarms.listed) == COUNT)
    namespace, comment = await client.get_namespace_index(NAMESPACE), ua.Variant(ua.LocalizedText("seen"))
    ids = {name: ua.Variant(bytes.fromhex(event["event_id"])) for name, event in served.alarms.listed.items()}
    return [ua.CallMethodRequest(ua.NodeId(name, namespace), ACKNOWLEDGE, [ids[name], comment]) for name in ids]


async def test_acknowledgements_share_a_write_and_each_has_its_own_result(served, caplog):
    async with Client(served.url, timeout=60) as client:
        first, second, *others = await acknowledgements(served, client)
        odd = [
            (first, "Good"),
            (first, "BadConditionBranchAlreadyAcked"),
            (replace(second, InputArguments=[]), "BadArgumentsMissing"),
            (replace(second, ObjectId=ua.NodeId(85)), "BadNodeIdInvalid"),
            (replace(second, ObjectId=ua.NodeId("none", second.ObjectId.NamespaceIndex)), "BadNodeIdUnknown"),
            (replace(second, InputArguments=[ua.Variant(1), ua.Variant()]), "BadInvalidArgument"),
            (replace(second, InputArguments=[ua.Variant(bytes(16)), ua.Variant()]), "BadEventIdUnknown"),
            (second, "Good"),
        ]
        calls, expected = zip(*odd, *((call, "Good") for call in others), strict=True)
        with mock.patch.object(Journal, "keep", autospec=True, side_effect=Journal.keep) as keep:
            results = await client.uaclient.call(list(calls))
        stored = Journal(served.state_dir / "alarms.sqlite")
        assert tuple(result.StatusCode.name for result in results) == expected
        assert tuple(record["outcome"] for record in audited(caplog, "call")) == expected
        assert keep.call_count < 10
    served.do(served.alarms.stop)
    assert [state["condition"]["acknowledged"] for state in stored.load().values()] == [True] * COUNT


async def test_none_is_acknowledged_if_the_disk_refuses(served):
    async with Client(served.url, timeout=60) as client:
        calls = await acknowledgements(served, client)
        with mock.patch.object(Journal, "_write", side_effect=OSError("full")):
            results = await client.uaclient.call(calls)
    assert {result.StatusCode.name for result in results} == {"BadResourceUnavailable"}
    assert not any(event["acknowledged"] for event in served.alarms.listed.values())


@pytest.mark.parametrize("stamps", list(ua.TimestampsToReturn)[:4])
async def test_descriptions_of_tags_look_like_those_of_other_nodes(served, stamps):
    names = "d.a", "d.b", "d.in", "d.in.c", "d.none"
    asked = [ua.ReadValueId(ua.NodeId(name, 2), ua.AttributeIds.Description) for name in names]
    async with Client(served.url, timeout=60) as client:
        *found, unknown = await client.uaclient.read(ua.ReadParameters(0, stamps, asked))
    assert [value.Value.Value.Text or "" for value in found] == ["Höhe", "", "", "Level"]
    assert unknown.StatusCode.name == "BadNodeIdUnknown"
    tag, folder = found[1:3]
    assert bool(tag.ServerTimestamp) == bool(folder.ServerTimestamp)
    assert replace(tag, ServerTimestamp=None) == replace(folder, ServerTimestamp=None)


def path(start, *names, inverse=False):
    kind = ua.NodeId(ua.ObjectIds.HierarchicalReferences)
    elements = [ua.RelativePathElement(kind, inverse, True, ua.QualifiedName(name, 2)) for name in names]
    return ua.BrowsePath(ua.NodeId(start, 2) if isinstance(start, str) else ua.NodeId(start), ua.RelativePath(elements))


PATHS = [
    (path(85, "d", "a"), "d.a"),
    (path(85, "d", "b"), "d.b"),
    (path(85, "d", "in"), "d.in"),
    (path(85, "d", "in", "c"), "d.in.c"),
    (path("d", "in", "c"), "d.in.c"),
    (path("d.in.c", "in", "d", inverse=True), "d"),
    (path(85, "d"), "d"),
    (path(85, "e", "a"), "BadNoMatch"),
    (path(85, "d", "c"), "BadNoMatch"),
    (path(85, "d", "in.c"), "BadNoMatch"),
    (path(85, "d", "a", "a"), "BadNoMatch"),
    (path(85, "d", ""), "BadBrowseNameInvalid"),
    (path(85, "e", "", "a"), "BadBrowseNameInvalid"),
    (path("e", "in", ""), "BadNodeIdUnknown"),
    (path(85), "BadNothingToDo"),
    (path(85, *"d" * 101), "BadQueryTooComplex"),
]


@pytest.mark.parametrize("remembered", [3, 10_000])
async def test_a_path_leads_where_it_does_whatever_came_before(served, monkeypatch, remembered):
    monkeypatch.setattr(translate, "_REMEMBERED", remembered)
    paths, expected = zip(*random.Random(1).choices(PATHS, k=400), strict=True)
    async with Client(served.url, timeout=60) as client:
        results = await client.uaclient.translate_browsepaths_to_nodeids(list(paths))
    found = [
        ",".join(target.TargetId.Identifier for target in each.Targets) or each.StatusCode.name for each in results
    ]
    assert tuple(found) == expected


async def test_browsed_tags_keep_their_places_among_other_nodes(served):
    parents = {"d.a": ["d"], "d.in": ["d"], "d.in.c": ["d.in"], "d.none": "BadNodeIdUnknown"}
    names = random.Random(1).choices(list(parents), [20, 1, 20, 1], k=1200)
    up = ua.BrowseDirection.Inverse, ua.NodeId(), True, 0, ua.BrowseResultMask.All
    asked = ua.BrowseParameters(NodesToBrowse=[ua.BrowseDescription(ua.NodeId(name, 2), *up) for name in names])
    async with Client(served.url, timeout=60) as client:
        results = await client.uaclient.browse(asked)
    found = [[one.NodeId.Identifier for one in each.References] or each.StatusCode.name for each in results]
    assert found == [parents[name] for name in names]
