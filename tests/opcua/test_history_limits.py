"""HistoryRead within what a client takes, and within its rights."""

import time
from datetime import UTC, datetime
from unittest import mock

import numpy as np
import pytest
from asyncua import ua

from pipeline.history import History
from pipeline.model.access import Role
from pipeline.model.batch import Batch
from pipeline.model.types import to_bits
from pipeline.opcua.history.service import HistoryService
from tests.support.node_client import Node
from tests.support.opcua_server import PASSWORD, Served, audited
from tools.benchmarks.calls.ua_session import ua_session

TAGS, VALUES, LIMIT = 12, 2000, 2**17
CONFIG = f"""
opcua: {{security: [none, basic256sha256], anonymous: read}}
history: {{min_free: 0}}
devices:
  d:
    driver: modbus
    host: 127.0.0.1
    tags: {{{", ".join(f"t{n}: {{address: hr{4 * n}, type: float64, history: true}}" for n in range(TAGS))}}}
"""
ALL_PAGES = """
const historyReadDetails = new opcua.ReadRawModifiedDetails({startTime: new Date(start), endTime: new Date(),
    isReadModified: false, returnBounds: false, numValuesPerNode: 0});
const values = Object.fromEntries(ids.map(id => [id, []]));
let nodesToRead = ids.map(nodeId => ({nodeId})), requests = 0;
for (; nodesToRead.length; requests++) {
  const {results} = await session.historyRead(
      new opcua.HistoryReadRequest({historyReadDetails, timestampsToReturn: 0, nodesToRead}));
  results.forEach((result, at) => values[nodesToRead[at].nodeId].push(
      ...result.historyData.dataValues.map(each => each.value.value)));
  nodesToRead = nodesToRead.map(({nodeId}, at) => ({nodeId, continuationPoint: results[at].continuationPoint}))
      .filter(node => node.continuationPoint?.length);
}
return [requests, Object.values(values)];
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Served(tmp_path_factory.mktemp("history"), CONFIG) as served:
        served.hub.surfaces += [history := History(served.hub), service := HistoryService(served.hub)]
        served.do(history.prepare)
        served.do(service.prepare)
        yield served
        served.do(history.stop)


def test_twelve_tags_come_whole_in_pages_that_keep_to_the_clients_message_size(served, tmp_path):
    start, slots = time.time_ns() // 10**6 - 1, served.hub.plan.devices["d"].slots

    def record():
        for value in range(VALUES):
            batch = Batch.null(slots, served.hub.table.types[slots], 0)
            batch.bits[:] = to_bits(np.full(TAGS, float(value)))
            served.hub.emit(batch)

    served.do(record)
    with Node(tmp_path) as node, node.connect(served.url, transportSettings={"maxMessageSize": LIMIT}) as client:
        requests, values = client.run(ALL_PAGES, start=start, ids=[f"ns=2;s=d.t{n}" for n in range(TAGS)])
    assert values == [list(range(VALUES))] * TAGS
    assert TAGS * VALUES * 18 // LIMIT < requests < 8


async def test_refused_reads_are_audited_without_a_flood(served, caplog):
    served.add_user("bob", Role.READ, "d.t0")
    details = ua.ReadRawModifiedDetails(False, datetime(2020, 1, 1, tzinfo=UTC), datetime.now(UTC), 1)
    nodes = [ua.HistoryReadValueId(ua.NodeId(name, 2)) for name in ("d.t0", "d.t1")]
    async with ua_session(served.url, None, "bob", PASSWORD) as bob:
        for _ in range(3):
            response = await bob.ask(None, "HistoryRead", ua.HistoryReadParameters(details, 0, False, nodes))
            assert [result.StatusCode.is_good() for result in response.Results] == [True, False]
    record, at_the_end = audited(caplog, "history")
    assert (record["count"], at_the_end["count"]) == (1, 2)
    assert (record["user"], record["outcome"], record["tags"]) == ("bob", "BadUserAccessDenied", ["d.t1"])


async def test_many_nodes_share_an_open_file_and_each_has_its_own_result(served):
    start = datetime.now(UTC)
    slots = served.hub.plan.devices["d"].slots
    batch = Batch.null(slots, served.hub.table.types[slots], 0)
    batch.bits[:] = to_bits(-1.0 - np.arange(TAGS))
    served.do(served.hub.emit, batch)
    numbers = list(range(TAGS + 1)) * 20
    nodes = [ua.HistoryReadValueId(ua.NodeId(f"d.t{number}", 2)) for number in numbers]
    asked = ua.HistoryReadParameters(
        ua.ReadRawModifiedDetails(False, start, datetime.now(UTC), 0, False), 0, False, nodes
    )
    async with ua_session(served.url, None) as session:
        with (
            mock.patch.object(History, "reading", autospec=True, side_effect=History.reading) as reading,
            mock.patch("pipeline.opcua.history.service._RUN_SECONDS", 60),
        ):
            results = (await session.ask(None, "HistoryRead", asked)).Results
    found = [each.HistoryData.DataValues[-1].Value.Value if each.StatusCode.is_good() else None for each in results]
    assert found == [-1 - number if number < TAGS else None for number in numbers]
    assert 0 < reading.call_count < 10
