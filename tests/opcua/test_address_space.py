"""A node-opcua client browses, reads, writes and calls, over each security policy."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from asyncua import ua

from pipeline.formats.certificates import read_certificate
from pipeline.model.access import Role
from pipeline.model.types import ARRAY, DataType
from pipeline.opcua import limits
from pipeline.opcua.address_space.units import UNIT_IDS
from tests.support.gateway import wait_until
from tests.support.node_client import POLICIES, Node, NodeError, node_id
from tests.support.opcua_server import Served, audited

MANY = 1200
CONFIG = f"""
opcua: {{security: [none, {", ".join(POLICIES)}], anonymous: read, sign_only: true}}
devices:
  oven:
    driver: modbus
    host: 127.0.0.1
    tags:
      zone1.temp:
        {{address: hr0, type: float32, unit: °C, min: 0, max: 300, writable: true, history: true, description: Inside}}
      speed: {{address: hr2, type: int16, unit: widgets, writable: true}}
      word: {{address: hr3, type: uint16}}
      word.ready: {{address: hr3.0, type: bool, writable: true}}
      label: {{address: hr10, type: string, length: 6, writable: true}}
      row: {{address: hr20, type: "int16[4]", writable: true}}
      raw: {{address: hr30, type: "uint8[2]", writable: true}}
      Tür/1: {{address: co0, type: bool}}
  press:
    driver: modbus
    host: 127.0.0.1
    port: 503
    tags: {{{", ".join(f"t{n}: {{address: hr{n}, type: int16, writable: true}}" for n in range(MANY))}}}
  plc:
    driver: cip
    host: 127.0.0.1
    tags: {{learnt: {{address: Learnt, writable: true}}}}
aliases: {{plant/line 1/temp: oven.zone1.temp, plant/force: press.t0}}
calculated: {{oven.double: {{expression: oven.speed * 2, type: float64}}}}
"""


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with Node(tmp_path_factory.mktemp("node")) as node:
        yield node


@pytest.fixture(scope="module")
def served(tmp_path_factory, node):
    with ThreadPoolExecutor() as pool:
        certificate = pool.submit(node.certificate)
        with Served(tmp_path_factory.mktemp("server"), CONFIG) as served:
            served.certificates.put("trusted", read_certificate(certificate.result()))
            served.writer = served.add_user("ann", Role.WRITE)
            served.narrowed = served.add_user("bob", Role.WRITE, "oven.zone*")
            for name, value in {"zone1.temp": 21.5, "speed": -7, "label": "Größe", "row": [1, 2, 3, 4]}.items():
                served.set(f"oven.{name}", value)
            served.do(add_pump, served.server)
            yield served


@pytest.fixture(scope="module", params=["None", *POLICIES])
def client(request, node, served):
    with node.connect(served.url, policy=request.param, **served.writer) as client:
        yield client


@pytest.fixture(scope="module")
def guest(node, served):
    with node.connect(served.url) as client:
        yield client


async def add_pump(server):
    async def run(call):
        if call.arguments[0] < 0:
            raise ua.UaStatusCodeError(ua.StatusCodes.BadOutOfRange)
        if call.arguments[0] > 9:
            return ua.CallMethodResult(ua.StatusCode(ua.StatusCodes.Uncertain), OutputArguments=[ua.Variant("fast")])
        return [ua.Variant(f"{call.identity.name} {1 / call.arguments[0]}")]

    async def fetch():
        fetched.append(True)

    fetched = []
    pump = await server.nodes.nodes.objects.add_object("ns=1;s=pump", "1:pump")
    method = await pump.add_method("ns=1;s=run", "1:run", None, [ua.VariantType.Double], [ua.VariantType.String])
    server.bind_method(method.nodeid, run)
    state = await pump.add_variable("ns=1;s=state", "1:state", "")
    await state.set_writable()
    server.bind_value(state.nodeid, lambda identity: ua.Variant(f"{identity.name} {len(fetched)}"), fetch)
    secret = await pump.add_variable("ns=1;s=secret", "1:secret", 1)
    server.restrict(secret.nodeid, lambda identity: identity.role >= Role.WRITE)


def children(client, name):
    return [reference["nodeId"].removeprefix("ns=2;s=") for reference in client.browse(name)["references"]]


def translate(client, path, start="i=85"):
    result = client.run("return session.translateBrowsePath(opcua.makeBrowsePath(start, path))", start=start, path=path)
    return [target["targetId"] for target in result["targets"]] or result["statusCode"]


def test_names_become_folders(client):
    assert {"oven", "press", "plant", "ns=0;i=2253"} <= set(children(client, "i=85"))
    labels = ["zone1", "_status", "speed", "word", "label", "row", "raw", "Tür/1", "double"]
    assert sorted(children(client, "oven")) == ["ns=1;s=Folder:oven.word", *sorted(f"oven.{n}" for n in labels)]
    assert children(client, "ns=1;s=Folder:oven.word") == ["oven.word.ready"]
    assert children(client, "oven._status") == [f"oven._status.{n}" for n in ("connected", "last_error", "cycle_time")]
    assert children(client, "plant") == ["plant/line 1", "plant/force"]
    assert client.value("plant/line 1/temp") == 21.5
    assert client.browse("oven.nothing")["statusCode"] == "BadNodeIdUnknown"


def test_every_reference_has_its_inverse_and_agrees_with_the_attributes(client):
    faults = client.run("""
        const faults = [], waiting = ["ns=2;s=oven", "ns=2;s=plant"], A = opcua.AttributeIds;
        const browse = async (nodeId, browseDirection, referenceTypeId) => (await session.browse(
            {nodeId, browseDirection, referenceTypeId, includeSubtypes: true, resultMask: 63})).references;
        const ofAll = ["NodeId", "NodeClass", "BrowseName", "DisplayName", "Description", "WriteMask", "UserWriteMask"];
        const ofVariables = [
            "DataType", "ValueRank", "ArrayDimensions", "AccessLevel", "UserAccessLevel", "Historizing"];
        for (const parent of waiting) for (const child of await browse(parent, 0, "i=33")) {
            const id = child.nodeId.toString();
            const names = [...ofAll, ...(child.nodeClass == 1 ? ["EventNotifier"] : ofVariables)];
            waiting.push(id);
            const [back] = await browse(id, 1, "i=33"), [type] = await browse(id, 0, "i=40");
            const values = await session.read(names.map(name => ({nodeId: id, attributeId: A[name]})));
            const said = plain(
                [id, child.nodeClass, child.browseName, child.displayName, parent, child.typeDefinition]);
            const found = plain([...values.slice(0, 4).map(v => v.value.value), back.nodeId, type.nodeId]);
            if (String(said) != String(found) || !values.every(v => v.statusCode.isGood())) faults.push([said, found]);
        }
        return [waiting.length, faults]""")
    assert faults == [26, []]


def test_browse_filters_and_masks(client):
    assert children(client, "oven.zone1") == ["oven.zone1.temp"]
    assert client.browse("oven.zone1", nodeClassMask=1)["references"] == []
    assert client.browse("oven.zone1", includeSubtypes=False)["references"] == []
    assert client.browse("oven", browseDirection=1)["references"][0]["browseName"] == "Objects"
    assert client.browse("oven", referenceTypeId="i=58")["statusCode"] == "BadReferenceTypeIdInvalid"
    (bare,) = client.browse("oven.zone1", resultMask=0)["references"]
    assert (bare["displayName"], bare["nodeClass"], bare["typeDefinition"]) == (None, 0, "ns=0;i=0")


def test_each_of_many_masks_gets_its_own_fields_each_time(client):
    for mask in [*range(0, 64, 3), 0, 63]:
        (reference,) = client.browse("oven.zone1", resultMask=mask)["references"]
        assert (bool(reference["nodeClass"]), bool(reference["displayName"])) == (bool(mask & 4), bool(mask & 16))


def test_continuation_points(client):
    def more(point, release=False):
        script = "return session.browseNext(Buffer.from(point), release)"
        return client.run(script, point=point, release=release)

    def first():
        folder = {"nodeId": "ns=2;s=press", "nodeClassMask": 2}
        return client.request("Browse", nodesToBrowse=[folder], requestedMaxReferencesPerNode=400)["results"][0]

    pages = [first()]
    while pages[-1]["continuationPoint"]:
        pages.append(more(pages[-1]["continuationPoint"]))
    assert [len(page["references"]) for page in pages] == [400] * 3
    assert [r["nodeId"] for page in pages for r in page["references"]] == [f"ns=2;s=press.t{n}" for n in range(MANY)]
    assert more(pages[0]["continuationPoint"])["statusCode"] == "BadContinuationPointInvalid"
    point = first()["continuationPoint"]
    assert more(point, release=True)["statusCode"] == "Good"
    assert more(point)["statusCode"] == "BadContinuationPointInvalid"


def test_paths_and_registered_nodes(client):
    assert translate(client, "/2:oven/2:zone1/2:temp.EURange") == ["ns=1;s=EURange:oven.zone1.temp"]
    assert translate(client, "/2:plant/2:force") == ["ns=2;s=plant/force"]
    assert translate(client, "/2:oven/2:word/2:ready") == ["ns=2;s=oven.word.ready"]
    assert translate(client, "<!Organizes>2:zone1", "ns=2;s=oven.zone1.temp") == ["ns=2;s=oven.zone1"]
    assert translate(client, "/Server.ServerStatus") == ["ns=0;i=2256"]
    assert translate(client, "/2:oven/3:speed") == translate(client, "/2:oven/2:zone1&.temp") == "BadNoMatch"
    (registered,) = client.run("return session.registerNodes(['ns=2;s=oven.speed'])")
    assert client.value(registered) == -7
    client.run("return session.unregisterNodes([id])", id=registered)


def test_attributes_of_an_analog_tag(client):
    name = "oven.zone1.temp"
    expected = {
        "DataType": "ns=0;i=10",
        "ValueRank": -1,
        "AccessLevel": 7,
        "Historizing": True,
        "Description": "Inside",
    }
    assert {attribute: client.value(name, attribute) for attribute in expected} == expected
    assert client.browse(name, referenceTypeId="i=40")["references"][0]["browseName"] == "AnalogItemType"
    assert client.value(f"ns=1;s=EURange:{name}") == {"low": 0, "high": 300}
    assert client.value(f"ns=1;s=EngineeringUnits:{name}")["unitId"] == 4408652
    assert client.value("ns=1;s=EngineeringUnits:oven.speed")["displayName"] == "widgets"
    assert client.read("ns=1;s=EURange:oven.speed")["status"] == "BadNodeIdUnknown"
    assert client.read(name, "Executable")["status"] == client.read("oven")["status"] == "BadAttributeIdInvalid"
    assert client.value("oven.row", "ArrayDimensions") == [4]


def test_a_read_of_mixed_nodes_keeps_their_order(client):
    names = ["oven.speed", "oven.label", "nothing", "i=2259", "oven.word", "oven.row", "oven.speed"]
    nodes = [{"nodeId": node_id(name), "attributeId": 13} for name in names]
    results = client.request("Read", nodesToRead=nodes, timestampsToReturn=0)["results"]
    assert [result["value"] for result in results] == [-7, "Größe", None, 0, None, [1, 2, 3, 4], -7]
    assert [results[2]["status"], results[4]["status"]] == ["BadNodeIdUnknown", "BadWaitingForInitialData"]
    assert (results[0]["source"], results[0]["server"]) == ("2023-11-14T22:13:20.123Z", None)
    result = client.request("Read", nodesToRead=nodes, timestampsToReturn=1)["results"][3]
    assert result["server"] and not result["source"]


def test_a_request_and_a_response_of_many_chunks(client):
    script = """const values = await session.read(Array(12000).fill({nodeId: "ns=2;s=oven.label", attributeId: 13}));
        return values.filter(each => each.value.value === "Größe").length"""
    assert client.run(script) == 12000


def test_index_ranges(client):
    assert client.read("oven.row", index_range="1:2")["value"] == [2, 3]
    assert client.read("oven.row", index_range="3:9")["value"] == [4]
    assert client.read("oven.label", index_range="0:2")["value"] == "Grö"
    assert client.read("i=2255", index_range="2")["value"] == ["urn:ringway:tags"]
    for name, text in ("oven.row", "4"), ("oven.speed", "0"), ("oven.row", "0:1,0:1"):
        assert client.read(name, index_range=text)["status"] == "BadIndexRangeNoData"


def test_writes_reach_the_device_only_when_they_are_right(client, served, caplog):
    served.written.clear()
    refused = {
        ("oven.speed", "Double", 5): "BadTypeMismatch",
        ("oven.speed", "Int32", 5): "BadTypeMismatch",
        ("oven.speed", "LocalizedText", "x"): "BadTypeMismatch",
        ("oven.row", "Int16", 5): "BadTypeMismatch",
        ("oven.zone1.temp", "Float", 301): "BadOutOfRange",
        ("oven.label", "String", "too long"): "BadOutOfRange",
        ("oven.word", "Double", 5): "BadNotWritable",
        ("oven.double", "Double", 5): "BadNotWritable",
        ("ns=1;s=state", "String", "x"): "BadNotWritable",
        ("i=2267", "Byte", 1): "BadNotWritable",
        ("nothing", "Int16", 5): "BadNodeIdUnknown",
    }
    assert {write: client.write(*write) for write in refused} == refused
    assert [record["outcome"] for record in audited(caplog, "write")] == list(refused.values())
    assert audited(caplog, "write")[0]["tags"] == [("oven.speed", "5.0 as Double")]
    assert client.write("oven.row", "Int16", [1, 2]) == "BadOutOfRange"
    assert client.write("oven.row", "Int16", [1, 2], indexRange="0:1") == "BadWriteNotSupported"
    assert client.write("oven.speed", "Int16", 5, attributeId=4) == "BadNotWritable"
    variant = {"dataType": "Int16", "value": 5}
    script = "return session.write({nodeId, attributeId: 13, value: {value, statusCode: opcua.StatusCodes.BadNoData}})"
    assert client.run(script, nodeId="ns=2;s=oven.speed", value=variant) == "BadWriteNotSupported"
    assert served.written == []

    assert client.write("plant/line 1/temp", "Float", 1.5) == "Good"
    assert client.write("oven.row", "Int16", [4, 3, 2, -1], indexRange="0:3") == "Good"
    assert client.write("oven.label", "String", "Tür") == client.write("oven.word.ready", "Boolean", True) == "Good"
    script = """return session.write({nodeId: "ns=2;s=oven.raw", attributeId: 13,
        value: {value: {dataType: "ByteString", value: Buffer.from([7, 255])}, sourceTimestamp: new Date()}})"""
    assert client.run(script) == "Good"
    assert [value for _, value in served.written] == [1.5, [4, 3, 2, -1], "Tür", True, [7, 255]]
    assert client.value("oven.zone1.temp") == 21.5  # only a poll changes it


def test_a_large_write_is_not_overtaken_and_has_a_result_for_each_item(client, served):
    served.written.clear()
    script = """const item = (n, value) => (
            {nodeId: `ns=2;s=press.t${n}`, attributeId: 13, value: {value: {dataType: "Int16", value}}});
        return Promise.all(
            [session.write(Array.from({length: count + 1}, (_, n) => item(n, 1))), session.write(item(0, 2))])"""
    assert client.run(script, count=MANY) == [["Good"] * MANY + ["BadNodeIdUnknown"], "Good"]
    assert served.written == [*((f"press.t{n}", 1) for n in range(MANY)), ("press.t0", 2)]


def test_methods(client, caplog):
    def run(*arguments, on="ns=1;s=pump"):
        result = client.call(on, "ns=1;s=run", *({"dataType": kind, "value": value} for kind, value in arguments))
        return result["statusCode"], [output["value"] for output in result["outputArguments"]]

    assert run(("Double", 2)) == ("Good", ["ann 0.5"])
    assert audited(caplog, "call")[0].items() >= {"user": "ann", "method": "run", "arguments": ["2.0"]}.items()
    assert run(("Double", 10)) == ("Uncertain", ["fast"])
    assert run(("Double", -1))[0] == "BadOutOfRange"
    assert run(("Double", 0))[0] == "BadInternalError"
    assert run(("Int32", 2))[0] == "BadInvalidArgument"
    assert run()[0] == "BadArgumentsMissing"
    assert run(("Double", 2), ("Double", 2))[0] == "BadTooManyArguments"
    assert run(("Double", 2), on="oven")[0] == "BadMethodInvalid"
    assert run(("Double", 2), on="nothing")[0] == "BadNodeIdUnknown"


def test_limits_are_published_and_enforced(client):
    def limit(name):
        return client.value(f"i={getattr(ua.ObjectIds, f'Server_ServerCapabilities_OperationLimits_{name}')}")

    assert limit("MaxNodesPerRead") == limits.MAX_NODES_PER_READ
    with pytest.raises(NodeError, match="BadTooManyOperations"):
        client.request("Call", methodsToCall=[{}] * (limit("MaxNodesPerMethodCall") + 1))
    with pytest.raises(NodeError, match="BadNothingToDo"):
        client.request("Read", nodesToRead=[])
    for service in "AddNodes", "DeleteNodes", "AddReferences", "DeleteReferences":
        with pytest.raises(NodeError, match="BadServiceUnsupported"):
            client.request(service)


def test_a_reader_changes_nothing(guest, served):
    served.written.clear()
    assert guest.write("oven.speed", "Int16", 1) == "BadUserAccessDenied"
    assert (guest.value("oven.speed", "AccessLevel"), guest.value("oven.speed", "UserAccessLevel")) == (3, 1)
    assert guest.call("ns=1;s=pump", "ns=1;s=run")["statusCode"] == "BadUserAccessDenied"
    assert (guest.value("ns=1;s=run", "Executable"), guest.value("ns=1;s=run", "UserExecutable")) == (True, False)
    assert guest.read("ns=1;s=secret")["status"] == "BadUserAccessDenied"
    assert children(guest, "ns=1;s=pump") == ["ns=1;s=run", "ns=1;s=state"]
    assert served.written == []


def test_a_computed_value_is_fetched_for_each_read(guest):
    assert [guest.value("ns=1;s=state") for _ in range(2)] == ["anonymous 1", "anonymous 2"]


def test_a_narrowed_user_sees_only_their_tags(node, served, caplog):
    with node.connect(served.url, policy=POLICIES[0], **served.narrowed) as bob:
        assert "press" not in children(bob, "i=85")
        assert children(bob, "oven") == ["oven.zone1"]
        assert children(bob, "plant") == ["plant/line 1"]
        assert bob.value("plant/line 1/temp") == 21.5
        assert bob.write("plant/line 1/temp", "Float", 1) == "Good"
        for hidden in "oven.speed", "plant/force", "ns=1;s=EngineeringUnits:oven.speed":
            answers = [bob.read(hidden)["status"], bob.read(hidden, "DataType")["status"]]
            answers += bob.browse(hidden)["statusCode"], bob.write(hidden, "Int16", 1)
            assert set(answers) == {"BadUserAccessDenied"}
        assert translate(bob, "/2:oven/2:speed") == "BadNoMatch"
    assert audited(caplog, "read")[0].items() >= {"user": "bob", "tags": ["oven.speed"]}.items()


def test_a_response_keeps_to_the_size_that_the_client_takes(node, served):
    with node.connect(served.url) as small:
        served.server.sessions[-1]._max_response = 10_000
        page, found = small.browse("press", nodeClassMask=2), []
        assert page["continuationPoint"]
        while found.extend(page["references"]) or page["continuationPoint"]:
            page = small.run("return session.browseNext(Buffer.from(point), false)", point=page["continuationPoint"])
        assert len({reference["nodeId"] for reference in found}) == len(found) == MANY
        with pytest.raises(NodeError, match="BadResponseTooLarge"):
            small.request("Read", nodesToRead=[{"nodeId": "ns=2;s=oven.label", "attributeId": 13}] * 1000)


def test_a_signed_channel_where_it_is_offered(node, served):
    with node.connect(served.url, policy=POLICIES[2], mode="Sign", **served.writer) as signed:
        assert signed.value("oven.speed") == -7


def test_a_type_that_the_device_tells(guest, served):
    assert (guest.value("plc.learnt", "DataType"), guest.value("plc.learnt", "ValueRank")) == ("ns=0;i=24", -2)
    served.set("plc.learnt", [1.5, 2], DataType.FLOAT64 | ARRAY)
    assert (guest.value("plc.learnt", "DataType"), guest.value("plc.learnt", "ValueRank")) == ("ns=0;i=11", 1)
    assert guest.value("plc.learnt") == [1.5, 2]


def test_a_data_type_definition_is_true_or_absent(guest):
    for data_type in ua.ObjectIds.Double, ua.ObjectIds.Range, ua.ObjectIds.ServerState:
        assert guest.read(f"i={data_type}", "DataTypeDefinition")["status"] == "BadAttributeIdInvalid"


def test_no_variable_of_the_server_object_is_good_and_null(guest, served):
    def below(parent):
        for reference in served.server.space.store.references(parent):
            if reference.IsForward and reference.NodeClass in (ua.NodeClass.Object, ua.NodeClass.Variable):
                yield reference.NodeId.to_string()
                yield from below(reference.NodeId)

    names = served.do(lambda: sorted(set(below(ua.NodeId(ua.ObjectIds.Server)))))
    results = guest.request("Read", nodesToRead=[{"nodeId": name, "attributeId": 13} for name in names])["results"]
    good = {name: result for name, result in zip(names, results, strict=True) if result["status"] == "Good"}
    assert len(good) > 50
    assert [name for name, result in good.items() if result["type"] == "Null"] == []
    assert guest.read(f"i={ua.ObjectIds.DefaultHAConfiguration}", "BrowseName")["status"] == "BadNodeIdUnknown"


def test_the_service_level_is_degraded_while_devices_are_down(guest, served):
    guest.run("""
        const watching = await session.createSubscription2({requestedPublishingInterval: 20, publishingEnabled: true});
        const item = await watching.monitor({nodeId: "i=2267", attributeId: 13}, {samplingInterval: 0}, 2);
        item.on("changed", ({value}) => session.level = value.value);""")
    steps = [("oven", True, 67), ("press", True, 133), ("plc", True, 255), ("oven", False, 133)]
    assert guest.value("i=2267") == 1
    for device, connected, level in steps:
        served.set(f"{device}._status.connected", connected)
        assert guest.value("i=2267") == level
        wait_until(lambda level=level: guest.run("return session.level") == level, 20)


def test_unit_codes_agree_with_node_opcua(node):
    theirs = node.run("return Object.values(opcua.standardUnits).map(u => [u.displayName, u.unitId])")
    shared = [(UNIT_IDS[name], code) for name, code in theirs if name in UNIT_IDS]
    assert len(shared) > 15
    assert [ours for ours, _ in shared] == [code for _, code in shared]


def test_a_reload_changes_what_is_browsed(guest, served):
    assert "oven.speed" in children(guest, "oven")
    served.reload(CONFIG.replace("speed", "fan.rpm"))
    assert children(guest, "oven.fan") == ["oven.fan.rpm"]
    assert guest.read("oven.speed")["status"] == "BadNodeIdUnknown"
    served.reload(CONFIG)
    served.set("oven.speed", -7)
    assert guest.browse("oven.fan")["statusCode"] == "BadNodeIdUnknown"
