"""What clients can make the OPC UA services hold or build."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import numpy as np
import pytest
import pytest_asyncio
from asyncua import ua

from pipeline.model.access import Role
from pipeline.model.batch import Batch
from pipeline.opcua import Event, limits
from pipeline.opcua.services import read
from pipeline.opcua.subscriptions import engine, event_items, memory, registry, subscription
from tests.support import bent_client
from tests.support.gateway import eventually
from tests.support.opcua_server import PASSWORD, Served, audited
from tools.benchmarks.calls.ua_session import monitoring, targets, ua_session

pytestmark = pytest.mark.asyncio(loop_scope="module")

WIDE, ELEMENTS, SHARE = 10_500, 8000, 2**21
CONFIG = """
opcua: {security: [none, basic256sha256], anonymous: read}
devices:
  d:
    driver: modbus
    host: 127.0.0.1
    tags: {row: {address: hr0, type: "float64[8000]"}, one: {address: hr40000, type: int16}}
  wide: {driver: modbus, host: 127.0.0.1, port: 503, tags_file: wide.csv}
"""
OVERFLOW = 0x480


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    directory = tmp_path_factory.mktemp("budget")
    (directory / "wide.csv").write_text("name,address,type\n" + "".join(f"t{n},hr{n},int16\n" for n in range(WIDE)))
    with Served(directory, CONFIG) as served:
        served.set("d.row", np.zeros(ELEMENTS))
        served.set("d.one", 1)
        yield served


@pytest.fixture
def budget(served):
    """A small one."""
    served.hub.budget.fit(0, 5 * SHARE)
    yield served.hub.budget
    served.hub.budget.fit(0)


@pytest_asyncio.fixture(loop_scope="module")
async def connect(served):
    async with AsyncExitStack() as stack:
        yield lambda *login: stack.enter_async_context(ua_session(served.url, None, *login))
    await eventually(lambda: served.hub.budget.held == 0, 20, what="all to be given back")


async def watch(session, number, wanted, queue=1, chosen=None):
    """The name of each item's status."""
    items = [ua.MonitoredItemCreateRequest(each, 2, monitoring(0, chosen, queue)) for each in wanted]
    response = await session.ask(None, "CreateMonitoredItems", ua.CreateMonitoredItemsParameters(number, 2, items))
    return [result.StatusCode.name for result in response.Results]


async def drain(session):
    entries = []
    while True:
        result = await session.publish()
        for data in result.NotificationMessage.NotificationData:
            entries += data.Events if hasattr(data, "Events") else [each.Value for each in data.MonitoredItems]
        if entries and not result.MoreNotifications:
            return entries


def ramp(served, count):
    slots = np.array([served.hub.table.slot_of["d.row"]])
    peak = 0
    for value in range(1, count + 1):
        batch = Batch.null(slots, served.hub.table.types[slots], 0)
        batch.boxed[int(slots[0])] = np.full(ELEMENTS, float(value))
        served.hub.emit(batch)
        peak = max(peak, served.hub.budget.held)
    return peak


def browsing(names, most=0):
    nodes = [
        ua.BrowseDescription(ua.NodeId(name, 2), 0, ua.NodeId(ua.ObjectIds.Organizes), False, 0, 0) for name in names
    ]
    return ua.BrowseParameters(RequestedMaxReferencesPerNode=most, NodesToBrowse=nodes)


async def browse_next(session, point):
    (result,) = (await session.ask(None, "BrowseNext", ua.BrowseNextParameters(False, [point]))).Parameters.Results
    return result


async def test_a_stalled_session_with_deep_queues_of_arrays_keeps_to_its_share(served, budget, connect):
    stalled = await connect()
    for _ in range(4):
        assert await watch(stalled, await stalled.subscribe(), targets(["d.row"]), queue=10_000) == ["Good"]
    paid = budget.held
    assert SHARE / 2 < served.do(ramp, served, 300) - paid <= SHARE
    first, *later = await drain(stalled)
    assert first.StatusCode.value == OVERFLOW
    assert [each.Value.Value[0] for each in later] == list(range(301 - len(later), 301))
    assert later and not any(each.StatusCode.value for each in later)


async def test_stalled_sessions_keep_to_the_total_and_give_way_to_a_modest_one(served, budget, connect):
    for _ in range(8):
        stalled = await connect()
        await watch(stalled, await stalled.subscribe(), targets(["d.row"]), queue=10_000)
    assert 4 * SHARE < served.do(ramp, served, 100) <= budget.total
    good = await connect()
    await watch(good, await good.subscribe(), targets(["d.row"]), queue=10_000)
    assert served.do(ramp, served, 8) <= budget.total
    values = await drain(good)
    assert [(each.Value.Value[0], each.StatusCode.value) for each in values] == [(n, 0) for n in (100, *range(1, 9))]
    response = await good.ask(None, "Read", ua.ReadParameters(NodesToRead=targets(["d.row"] * 8)))
    assert len(response.Results) == 8


async def test_messages_that_are_never_acknowledged_are_forgotten_oldest_first(served, budget, connect):
    session = await connect()
    number = await session.subscribe()
    await watch(session, number, targets(["d.row"]), queue=100)
    for _ in range(6):
        served.do(ramp, served, 10)
        result = await session.publish()
    assert result.AvailableSequenceNumbers == [4, 5, 6]
    await session.ask(None, "Republish", ua.RepublishParameters(number, 4))
    with pytest.raises(ua.uaerrors.BadMessageNotAvailable):
        await session.ask(None, "Republish", ua.RepublishParameters(number, 3))


async def test_refusals_that_no_line_has_counted_are_audited_when_the_session_ends(served, budget, connect, caplog):
    greedy = await connect()
    number = await greedy.subscribe()
    answers = [await watch(greedy, number, targets(["d.row"] * 100)) for _ in range(3)]
    first, *later = (each.count("BadTooManyMonitoredItems") for each in answers)
    assert all(later) and [each["count"] for each in audited(caplog, "monitor")] == [first]
    await greedy.client.close_session()
    assert [each["count"] for each in audited(caplog, "monitor")] == [first, sum(later)]


async def test_greedy_items_are_refused_and_leave_room_for_a_modest_client(served, budget, connect, caplog):
    counts = []
    for _ in range(8):
        greedy = await connect()
        results = await watch(greedy, await greedy.subscribe(), targets(["d.row"] * 100))
        assert set(results) <= {"Good", "BadTooManyMonitoredItems"}
        counts.append(results.count("Good"))
    assert counts[0] == 25 and counts[-1] == 0
    assert audited(caplog, "monitor")[0]["count"] == 75
    modest = await connect()
    assert await watch(modest, await modest.subscribe(), targets(["d.one"] * 100)) == ["Good"] * 100
    assert len(await drain(modest)) == 100


async def test_a_stalled_subscription_ends_when_its_room_is_needed(served, budget, connect, monkeypatch):
    stalled = [await connect() for _ in range(4)]
    for session in stalled:
        await watch(session, await session.subscribe(), targets(["d.row"] * 24))
    newcomer = await connect()
    number = await newcomer.subscribe()
    monkeypatch.setattr(registry, "STALLED_AFTER", 3600)
    assert "Good" not in await watch(newcomer, number, targets(["d.row"] * 20))
    monkeypatch.setattr(registry, "STALLED_AFTER", 0)
    await eventually(lambda: all(queue.late for queue in served.server.subscriptions._registry.publish_queues.values()))
    assert await watch(newcomer, number, targets(["d.row"] * 20)) == ["Good"] * 20
    told = [(await session.publish()).NotificationMessage.NotificationData[0] for session in stalled]
    assert [each.Status.name for each in told if isinstance(each, ua.StatusChangeNotification)] == ["BadOutOfMemory"]


async def test_subscriptions_and_triggering_links_are_paid_for(served, budget, connect):
    session = await connect()
    number = await session.subscribe()
    ids = await session.monitor(None, number, targets(["d.one"] * 1000))
    outcomes = set()
    for trigger in ids[:20]:
        response = await session.ask(None, "SetTriggering", ua.SetTriggeringParameters(number, trigger, ids))
        outcomes.add(response.Parameters.AddResults[0].name)
    assert outcomes == {"Good", "BadTooManyOperations"}
    with pytest.raises(ua.uaerrors.BadTooManySubscriptions):
        for _ in range(4):
            await session.subscribe()


async def test_an_item_is_priced_at_what_its_columns_take(served):
    items = served.server.subscriptions._items
    columns = sum(getattr(items, name).itemsize for name in (*items._column_names, "_generation", "_free", "_by_slot"))
    assert columns + 40 <= memory.ITEM_BYTES


@asynccontextmanager
async def listening(served, session):
    """Gives a function that raises events, each with a number and a long message."""
    clauses = [
        ua.SimpleAttributeOperand(ua.NodeId(ua.ObjectIds.BaseEventType), [ua.QualifiedName(name)], 13)
        for name in ("EventType", "Severity", "Message")
    ]
    server = [ua.ReadValueId(ua.NodeId(ua.ObjectIds.Server), ua.AttributeIds.EventNotifier)]
    assert await watch(session, await session.subscribe(), server, 100_000, ua.EventFilter(clauses)) == ["Good"]

    def flood(count):
        for number in range(count):
            fields = {"Severity": ua.Variant(number), "Message": ua.Variant("x" * 10_000)}
            served.server.subscriptions.raise_event(Event(ua.NodeId(ua.ObjectIds.BaseEventType), ua.NodeId(85), fields))

    yield lambda count: served.do(flood, count)


async def numbers_until(session, last):
    """Of the events, with None for each overflow."""
    numbers = []
    while last not in numbers:
        for kind, severity, _ in (event.EventFields for event in await drain(session)):
            numbers.append(
                None if kind.Value.Identifier == ua.ObjectIds.EventQueueOverflowEventType else severity.Value
            )
    return numbers


async def test_an_event_queue_keeps_to_the_share_and_says_where_it_overflowed(served, budget, connect, monkeypatch):
    monkeypatch.setattr(event_items, "TURN", 3600)
    session = await connect()
    async with listening(served, session) as flood:
        flood(1000)
        overflow, *numbers = await numbers_until(session, 999)
    assert overflow is None
    assert 100 < len(numbers) < 220 and numbers == list(range(1000 - len(numbers), 1000))


async def test_events_that_are_put_off_keep_their_order_and_a_loss_is_told(served, connect, monkeypatch):
    monkeypatch.setattr(event_items, "TURN", -1)
    monkeypatch.setattr(event_items, "MAX_BACKLOG", 20)
    session = await connect()
    async with listening(served, session) as flood:
        flood(20)
        assert await numbers_until(session, 19) == list(range(20))
        flood(50)
        assert await numbers_until(session, 49) == [None, *range(30, 50)]


async def test_a_read_that_names_a_large_array_10000_times_stops_at_the_limit(served, connect, monkeypatch):
    built, pack = [], read.pack_values
    monkeypatch.setattr(read, "pack_values", lambda *given: built.append(len(packed := pack(*given))) or packed)
    session = await connect()
    with pytest.raises(ua.uaerrors.BadResponseTooLarge):
        await session.ask(None, "Read", ua.ReadParameters(NodesToRead=targets(["d.row"] * 10_000)))
    assert 0 < sum(built) < limits.MAX_RESPONSE_SIZE + 2**20


async def test_a_reply_that_outgrows_the_share_is_refused_and_the_session_goes_on(served, budget, connect):
    session = await connect()
    with pytest.raises(ua.uaerrors.BadResourceUnavailable):
        await session.ask(None, "Read", ua.ReadParameters(NodesToRead=targets(["d.row"] * 50)))
    assert await session.client.get_node("ns=2;s=d.one").read_value() == 1


async def test_outputs_that_do_not_fit_fail_alone(served, budget, connect):
    session = await connect()
    number = await session.subscribe()
    await watch(session, number, targets(["d.one"] * 5000))
    listing = ua.CallMethodRequest(ua.NodeId(2253), ua.NodeId(11492), [ua.Variant(number, ua.VariantType.UInt32)])
    results = (await session.ask(None, "Call", ua.CallParameters([listing] * 60))).Results
    assert len(results) == 60
    assert [results[0].StatusCode.name, results[-1].StatusCode.name] == ["Good", "BadResourceUnavailable"]


async def test_browse_gives_pages_of_10000_at_most(connect):
    session = await connect()
    for most in 0, 50_000:
        (first,) = (await session.ask(None, "Browse", browsing(["wide"], most))).Results
        second = await browse_next(session, first.ContinuationPoint)
        assert (len(first.References), second.ContinuationPoint) == (10_000, None)
        assert len({each.NodeId for each in first.References + second.References}) == WIDE + 1


async def test_continuation_points_keep_to_the_share(budget, connect):
    session = await connect()
    results = (await session.ask(None, "Browse", browsing(["wide"] * 600, 1))).Results
    assert [each.StatusCode.name for each in results] == ["Good"] * 512 + ["BadNoContinuationPoints"] * 88
    (newer,) = (await session.ask(None, "Browse", browsing(["wide"], 1))).Results
    outcomes = [await browse_next(session, each.ContinuationPoint) for each in (results[0], results[1], newer)]
    assert [each.StatusCode.name for each in outcomes] == ["BadContinuationPointInvalid", "Good", "Good"]


async def test_registered_nodes_hold_nothing(served, connect):
    session, ids = await connect(), [ua.NodeId(f"wide.t{n}", 2) for n in range(WIDE)]
    assert await session.client.uaclient.register_nodes(ids) == ids
    await eventually(lambda: served.hub.budget.held == 0)


async def test_refused_items_are_audited_without_a_flood(served, connect, caplog):
    await asyncio.to_thread(served.add_user, "bob", Role.READ, "d.one")
    bob = await connect("bob", PASSWORD)
    number = await bob.subscribe()
    for _ in range(5):
        results = await watch(bob, number, targets(["d.one", "d.row", "wide.t1"]))
        assert results == ["Good", "BadUserAccessDenied", "BadUserAccessDenied"]
    (record,) = audited(caplog, "subscribe")
    assert (record["user"], record["outcome"], record["tags"]) == ("bob", "BadUserAccessDenied", ["d.row", "wide.t1"])


async def test_what_is_put_off_for_lack_of_time_still_reaches_the_client(served, connect, monkeypatch):
    monkeypatch.setattr(engine, "AT_ONCE", -1)
    session = await connect()
    served.set("d.row", np.zeros(ELEMENTS))
    first_elements = [ua.ReadValueId(ua.NodeId("d.row", 2), 13, "0")] * 400
    await watch(session, await session.subscribe(), first_elements)
    await drain(session)
    served.do(ramp, served, 1)
    values = []
    while len(values) < 400:
        values += await drain(session)
    assert [each.Value.Value for each in values] == [[1.0]] * 400


async def test_a_session_with_many_messages_due_sends_them_in_turns(served, connect, monkeypatch):
    turns, next_turn = [], subscription.next_turn
    monkeypatch.setattr(subscription, "next_turn", lambda resume: turns.append(1) or next_turn(resume))
    monkeypatch.setattr(subscription, "TURN", 0)
    session = await connect()
    numbers = [await session.subscribe() for _ in range(40)]
    for number in numbers:
        await watch(session, number, targets(["d.row"]))
    queue = next(iter(served.server.subscriptions._registry.publish_queues.values()))
    await eventually(lambda: len(queue.late) == 40)
    queue._in_line = True  # until all the requests have come
    results = asyncio.gather(*(session.publish() for _ in numbers))
    await eventually(lambda: len(queue.requests) == 40)
    served.do(queue._take_turn)
    assert {result.SubscriptionId for result in await results} == set(numbers) and len(turns) == 39


async def test_a_request_that_the_share_cannot_hold_is_refused_by_its_size(served, budget, caplog):
    async with bent_client.channel(served) as client:
        assert (await client.create_session()).MaxRequestMessageSize == SHARE // 2
        await client.activate_session()
        await bent_client.send_edited(client, bent_client.read_request(), lambda data: data + bytes(SHARE // 2 - 200))
        with pytest.raises((ua.UaError, ConnectionError)):
            await bent_client.send_edited(client, bent_client.read_request(), lambda data: data + bytes(2 * SHARE))
    (record,) = audited(caplog, "connect")
    assert (record["outcome"], record["reason"]) == ("BadRequestTooLarge", "its request is larger than 1,048,576 bytes")
    assert "a tenth of `client_memory`" in caplog.text
