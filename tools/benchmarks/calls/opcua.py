"""The OPC UA services. Each large call is at its stated limit in the largest site."""

from datetime import UTC, datetime, timedelta

import pytest
from asyncua import ua

from pipeline.opcua.jobs.model import STATIONS
from tests.support.gateway import wait_until
from tools.benchmarks.calls.site import TRIP, Site
from tools.benchmarks.calls.stopwatch import Stopwatch
from tools.benchmarks.calls.ua_session import UaSession, check, monitoring, targets, ua_session

_Ids, _Attributes, _Type = ua.ObjectIds, ua.AttributeIds, ua.VariantType
_BOTH, _SERVER = ua.TimestampsToReturn.Both, ua.NodeId(_Ids.Server)
_DOWN = ua.BrowseDirection.Forward, ua.NodeId(_Ids.HierarchicalReferences), True, 0, ua.BrowseResultMask.All


async def run(site: Site, watch: Stopwatch) -> None:
    async with ua_session(site.gateway.url, watch) as session:
        for part in (_mistake, _attributes, _views, _items, _other_items, _alarms, _history, _jobs):
            await part(site, session)
    await _narrowed_user(site, watch)


async def _read(session: UaSession, name: str, asked: list[ua.ReadValueId]) -> list:
    results = (await session.ask(name, "Read", ua.ReadParameters(0, _BOTH, asked))).Results
    check(result.StatusCode for result in results)
    return [result.Value.Value for result in results]


async def _mistake(site: Site, session: UaSession) -> None:
    """It comes first, since a name that is no tag makes the server work out its folders."""
    number = await session.subscribe()
    with pytest.raises(ua.uaerrors.BadNodeIdUnknown):
        await session.monitor("CreateMonitoredItems of a mistyped name, at first", number, targets(["big.t"]))
    await _delete(session, "DeleteSubscriptions", number)


async def _attributes(site: Site, session: UaSession) -> None:
    await session.ask("GetEndpoints", "GetEndpoints", ua.GetEndpointsParameters())
    assert await _read(session, "Read of one tag", targets(["big.t1"])) == [1]
    names = site.names(site.share(100_000))
    assert None not in await _read(session, "Read of 100,000 tags", targets(names))
    await _read(session, "Read of 100,000 descriptions", targets(names, _Attributes.Description))
    for name, count in (("one tag", 1), ("10,000 tags", site.share(10_000))):
        values = [
            ua.WriteValue(ua.NodeId(tag, 2), _Attributes.Value, Value=ua.DataValue(ua.Variant(number, _Type.UInt16)))
            for number, tag in enumerate(site.big(count))
        ]
        check((await session.ask(f"Write of {name}", "Write", ua.WriteParameters(values))).Results)


async def _browse(session: UaSession, name: str, nodes: list[ua.NodeId], most: int = 0) -> list[ua.BrowseResult]:
    asked = [ua.BrowseDescription(node, *_DOWN) for node in nodes]
    parameters = ua.BrowseParameters(RequestedMaxReferencesPerNode=most, NodesToBrowse=asked)
    results = (await session.ask(name, "Browse", parameters)).Results
    check(result.StatusCode for result in results)
    return results


async def _browse_whole(session: UaSession, name: str, folder: ua.NodeId) -> list[ua.ReferenceDescription]:
    """The pages count as one call, without the client's work between them."""
    timings = session.watch.timings
    [page] = await _browse(session, name, [folder])
    references, (_, whole) = page.References, timings.popitem()
    while page.ContinuationPoint:
        parameters = ua.BrowseNextParameters(False, [page.ContinuationPoint])
        [page] = (await session.ask(name, "BrowseNext", parameters)).Parameters.Results
        references += page.References
        _, part = timings.popitem()
        whole.end += part.end - part.start
        whole.longest_wait = max(whole.longest_wait, part.longest_wait)
    timings[f"OPC UA {name}"] = whole
    return references


async def _views(site: Site, session: UaSession) -> None:
    await _browse(session, "Browse of the root", [ua.NodeId(_Ids.ObjectsFolder)])
    [page] = await _browse(session, "Browse of one page", [ua.NodeId("big", 2)], 10)
    await session.ask("BrowseNext", "BrowseNext", ua.BrowseNextParameters(False, [page.ContinuationPoint]))
    references = await _browse_whole(session, "Browse of a folder of 50,000", ua.NodeId("big", 2))
    assert len(references) == site.share(50_000) + 1
    names = site.names(site.share(100_000))
    nodes = [ua.NodeId(name, 2) for name in names]
    await _browse(session, "Browse of 100,000 nodes", nodes)
    paths = [
        ua.BrowsePath(
            ua.NodeId(_Ids.ObjectsFolder),
            ua.RelativePath([ua.RelativePathElement(_DOWN[1], False, True, ua.QualifiedName(n, 2)) for n in parts]),
        )
        for parts in (name.split(".") for name in names[: site.share(50_000)])
    ]
    parameters = ua.TranslateBrowsePathsToNodeIdsParameters(paths)
    results = (await session.ask("Translate of 50,000 paths", "TranslateBrowsePathsToNodeIds", parameters)).Results
    assert [result.Targets[0].TargetId.Identifier for result in results] == names[: len(paths)]
    await session.ask("RegisterNodes of 100,000", "RegisterNodes", ua.RegisterNodesParameters(nodes))


async def _items(site: Site, session: UaSession) -> None:
    count, number = site.share(50_000), await session.subscribe("CreateSubscription")
    await session.monitor("CreateMonitoredItems of one", number, targets(["big.t1"]))
    ids = await session.monitor("CreateMonitoredItems of 50,000", number, targets(site.names(count)))
    message = (await session.publish("Publish of their first values")).NotificationMessage
    assert message.NotificationData[0].MonitoredItems[0].Value.Value.Value == 1
    await session.ask("Republish", "Republish", ua.RepublishParameters(number, message.SequenceNumber))
    bands = [ua.DataChangeFilter(ua.DataChangeTrigger.StatusValue, 1, 1 + n / 7) for n in range(count)]
    await session.monitor(
        "CreateMonitoredItems of 50,000, no two deadbands alike", number, targets(site.big(count)), bands
    )
    changes = [ua.MonitoredItemModifyRequest(item, monitoring(item, queue=5)) for item in ids]
    parameters = ua.ModifyMonitoredItemsParameters(number, _BOTH, changes)
    results = (await session.ask("ModifyMonitoredItems of 50,000", "ModifyMonitoredItems", parameters)).Results
    check(result.StatusCode for result in results)
    for mode in (ua.MonitoringMode.Disabled, ua.MonitoringMode.Sampling):
        parameters = ua.SetMonitoringModeParameters(number, mode, ids)
        await session.ask(f"SetMonitoringMode of 50,000 to {mode.name}", "SetMonitoringMode", parameters)
    await session.ask("SetTriggering of 50,000", "SetTriggering", ua.SetTriggeringParameters(number, ids[0], ids))
    await session.ask("ModifySubscription", "ModifySubscription", ua.ModifySubscriptionParameters(number, 60, 60_000))
    await session.ask("SetPublishingMode", "SetPublishingMode", ua.SetPublishingModeParameters(True, [number]))
    parameters = ua.DeleteMonitoredItemsParameters(number, ids)
    check((await session.ask("DeleteMonitoredItems of 50,000", "DeleteMonitoredItems", parameters)).Results)

    names = site.names(9 * count)
    for start in range(0, len(names), count):
        await session.monitor(None, number, targets(names[start : start + count]))
    await session.monitor("CreateMonitoredItems of one, beside 500,000", number, targets(["big.t1"]))
    subscription = ua.Variant(number, _Type.UInt32)
    await session.call(
        "GetMonitoredItems of 500,000", (_SERVER, ua.NodeId(_Ids.Server_GetMonitoredItems), subscription)
    )
    for _ in range(len(names) // 40_000):
        await session.publish()
    await session.call("ResendData of 500,000", (_SERVER, ua.NodeId(_Ids.Server_ResendData), subscription))
    parameters = ua.TransferSubscriptionsParameters([number], True)
    await session.ask("TransferSubscriptions of 500,000 items", "TransferSubscriptions", parameters)
    await _delete(session, "DeleteSubscriptions of 500,000 items", number)


async def _delete(session: UaSession, name: str | None, number: int) -> None:
    check((await session.ask(name, "DeleteSubscriptions", ua.DeleteSubscriptionsParameters([number]))).Results)


async def _other_items(site: Site, session: UaSession) -> None:
    number, asked = await session.subscribe(), targets(site.names(site.share(50_000)), _Attributes.DisplayName)
    await session.monitor("CreateMonitoredItems of 50,000 attributes", number, asked)
    await _delete(session, "DeleteSubscriptions of 50,000 attributes", number)


def _event_filter() -> ua.EventFilter:
    fields = [[ua.QualifiedName(name)] for name in ("EventId", "ConditionName", "Message", "Severity", "Time")]
    return ua.EventFilter([ua.SimpleAttributeOperand(ua.NodeId(), path, _Attributes.Value) for path in fields])


async def _alarms(site: Site, session: UaSession) -> None:
    count, number, events = site.share(10_000), await session.subscribe(), []
    await session.monitor(None, number, [ua.ReadValueId(_SERVER, _Attributes.EventNotifier)], [_event_filter()])
    with session.watch("10,000 alarms rise at once"):
        site.device.hr[TRIP] = 1
        wait_until(lambda: site.gateway.state().get("alarms", {}).get("active") == count)
    while len(events) < count:
        for notification in (await session.publish()).NotificationMessage.NotificationData or ():
            events += [event.EventFields for event in notification.Events]
    refresh = ua.NodeId(_Ids.ConditionType), ua.NodeId(_Ids.ConditionType_ConditionRefresh)
    await session.call("ConditionRefresh of 10,000", (*refresh, ua.Variant(number, _Type.UInt32)))
    space = await session.client.get_namespace_index("urn:ringway:alarms")
    method, comment = ua.NodeId(_Ids.AcknowledgeableConditionType_Acknowledge), ua.Variant(ua.LocalizedText("seen"))
    first, *others = [(ua.NodeId(name.Value, space), method, event_id, comment) for event_id, name, *_ in events]
    await session.call("Acknowledge of one", first)
    await session.call("Acknowledge of 1,000", *others[: site.share(1000)])
    await _delete(session, None, number)


async def _history(site: Site, session: UaSession) -> None:
    async def read(name: str, details: object, nodes: list[ua.NodeId]) -> None:
        parameters = ua.HistoryReadParameters(details, _BOTH, False, [ua.HistoryReadValueId(node) for node in nodes])
        check(result.StatusCode for result in (await session.ask(name, "HistoryRead", parameters)).Results)

    end, nodes = datetime.now(UTC), [ua.NodeId(name, 2) for name in site.big(site.share(1000))]
    span = end - timedelta(hours=1), end
    raw, averages = ua.ReadRawModifiedDetails(False, *span), [ua.NodeId(_Ids.AggregateFunction_Average)] * len(nodes)
    await read("HistoryRead of one tag", raw, nodes[:1])
    await read("HistoryRead of 1,000 tags", raw, nodes)
    await read("HistoryRead of 200 averages of 1,000 tags", ua.ReadProcessedDetails(*span, 18_000, averages), nodes)
    await read("HistoryRead of 1,000 events", ua.ReadEventDetails(site.share(1000), *span, _event_filter()), [_SERVER])


async def _jobs(site: Site, session: UaSession) -> None:
    await session.client.load_data_type_definitions()
    space, no_comment = await session.client.get_namespace_index(STATIONS), ua.Variant([], _Type.LocalizedText)

    def node(name: str) -> ua.NodeId:
        return ua.NodeId(f"cell0/{name}", space)

    def store(job_id: str, parts: int) -> tuple:
        lots = [ua.ISA95MaterialDataType(MaterialLotID=f"lot{n}") for n in range(parts)]
        order = ua.ISA95JobOrderDataType(JobOrderID=job_id, MaterialRequirements=lots)
        return node("JobOrderControl"), node("Store"), ua.Variant(order), no_comment

    await session.call("Store of one job", store("one", 1))
    await session.call("Store of 1,000 jobs", *[store(f"many{n}", 10) for n in range(site.share(1000))])
    await session.call("Store of a job of 5,000 parts", store("large", site.share(4990)))
    [listed] = await _read(session, "Read of their JobOrderList", [ua.ReadValueId(node("JobOrderList"), 13)])
    assert len(listed) == site.share(1000) + 2
    results, state = node("JobOrderResults"), ua.Variant([ua.ISA95StateDataType(StateNumber=1)])
    await session.call("RequestJobResponse by id", (results, node("RequestJobResponseByJobOrderID"), ua.Variant("one")))
    await session.call("RequestJobResponse by state", (results, node("RequestJobResponseByJobOrderState"), state))
    await session.call("Cancel of one job", (node("JobOrderControl"), node("Cancel"), ua.Variant("one"), no_comment))


async def _narrowed_user(site: Site, watch: Stopwatch) -> None:
    patterns = [word for n in range(10) for word in ("--tags", f"m{n}*.Zone*")]
    added = site.gateway.command("user", "add", "CONFIG", "narrow", *patterns, input="a long password\n")
    assert added.returncode == 0, added.stderr
    with watch("OPC UA connect, log in and leave"):
        async with ua_session(site.gateway.url, watch, "narrow", "a long password"):
            pass
    async with ua_session(site.gateway.url, watch, "narrow", "a long password") as session:
        await _browse(session, "Browse, the first of a user with ten patterns", [ua.NodeId(_Ids.ObjectsFolder)])
        await _read(session, "Read of 100,000 tags by that user", targets(site.names(site.share(100_000))))
