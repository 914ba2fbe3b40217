"""OPC UA HistoryRead (OPC 10000-11). Files are read, and results encoded, off the event loop."""

import asyncio
import logging
import struct
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import groupby, islice
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
from asyncua import ua
from asyncua.ua.ua_binary import Primitives, struct_to_binary

from pipeline.formats.samples import Samples
from pipeline.model.access import Identity, Role
from pipeline.model.types import DataType, Times
from pipeline.opcua.alarms import Conditions
from pipeline.opcua.encoding.packing import pack_values
from pipeline.opcua.encoding.wire import EMPTY, INT32, Node, as_node, pack_node
from pipeline.opcua.history.paging import Cursor, raw_page, time_domain, with_bounds
from pipeline.opcua.limits import MAX_CONTINUATION_POINTS, MAX_NODES_PER_HISTORY_READ, check_count
from pipeline.opcua.server import OpcUaServer
from pipeline.opcua.services.continuations import ContinuationPoints
from pipeline.opcua.services.reply import DECODED, Reply
from pipeline.opcua.sessions import Request, Session
from pipeline.opcua.subscriptions.events import EventQuery
from pipeline.opcua.subscriptions.wire import NO_OBJECT
from pipeline.publisher.history_access import (
    EARLIEST,
    LATEST,
    Aggregate,
    HistoryReader,
    HistoryStore,
    Quality,
    UnreadableHistory,
)
from pipeline.publisher.hub import Surface
from pipeline.runtime.turns import Turn, run_steps

log = logging.getLogger(__name__)

MAX_VALUES, MAX_EVENTS = 10_000, 1_000  # in a page
MAX_VALUES_A_CALL = 200_000  # shared among its nodes
MAX_PAGE_BYTES = 2**20  # only strings and arrays reach it
_RESULT_BYTES = 48  # a result with a continuation point and no values
_NUMBER_BYTES = 22  # the longest that a number is, encoded
_JOB_BYTES = 1024
# Opening the file costs more than reading a short history, so a thread takes several nodes in one go, up to these.
_RUN_NODES, _RUN_BYTES, _RUN_SECONDS = 64, 2**17, 0.02
_EVENT_HISTORY = 4  # a bit of EventNotifier
_MAX_EVENTS_SCANNED = 20_000  # for one page, however few of them pass the filter

_Ids, _Codes = ua.ObjectIds, ua.StatusCodes
# Only changes are stored. So the standard's plain aggregates, which take no notice of how long a value held, are given
# the meaning of their second forms, which do.
_AGGREGATES = {
    ua.NodeId(getattr(_Ids, f"AggregateFunction_{name}")): kind
    for kind, names in {
        Aggregate.HELD: ["Interpolative"],
        Aggregate.AVERAGE: ["Average", "TimeAverage", "TimeAverage2"],
        Aggregate.MINIMUM: ["Minimum", "Minimum2"],
        Aggregate.MAXIMUM: ["Maximum", "Maximum2"],
        Aggregate.COUNT: ["Count"],
    }.items()
    for name in names
}
_EPOCH, _UNSPECIFIED = datetime(1970, 1, 1, tzinfo=UTC), datetime(1601, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class _Page:
    count: int
    data: ua.ExtensionObject
    next: "_Job | None"


class _Room(NamedTuple):
    """One node's part of a response. A page has one entry at least, even if that is too large."""

    values: int
    size: int


_Job = Callable[[HistoryReader, _Room, Identity], _Page]


class _Task(NamedTuple):
    job: _Job
    size: int  # the bytes that a continuation point for it holds


_Points = ContinuationPoints[tuple[ua.NodeId, _Task]]


class _Answers:
    """The nodes share the client's message size evenly. What does not fit gets a continuation point."""

    def __init__(self, session: Session, reply: Reply, points: _Points, nodes: list[ua.HistoryReadValueId]) -> None:
        self._session, self._reply, self._points, self._nodes = session, reply, points, nodes
        self.left = len(nodes)
        self.denied: list[Node] = []
        self._sent = self._new_points = 0

    def room(self) -> _Room:
        """For each of the nodes that are left."""
        values, size = MAX_VALUES_A_CALL // len(self._nodes), min(self._spare() // self.left, MAX_PAGE_BYTES)
        return _Room(max(values, 1), max(size, 1))

    def add(self, task: _Task | int, outcome: _Page | int) -> None:
        """The result of the next node."""
        node_id = self._nodes[-self.left].NodeId
        if isinstance(outcome, int):
            self.denied += [as_node(node_id)] * (outcome == _Codes.BadUserAccessDenied)
            self._reply.add(_result(outcome))
        else:
            assert isinstance(task, _Task)
            self._reply.add(self._result(node_id, task, outcome))
        self.left -= 1

    def _spare(self) -> int:
        return self._reply.room - len(EMPTY) - self.left * _RESULT_BYTES

    def _result(self, node_id: ua.NodeId, task: _Task, page: _Page) -> bytes:
        if page.count and len(page.data.Body or b"") > self._spare():
            if not self._sent:  # or else it may fit in the next response
                return _result(_Codes.BadResponseTooLarge)
            page = _Page(0, _encoded(page.data.TypeId.Identifier, EMPTY), task.job)
        point = None
        if page.next:
            point = self._points.add(self._session, (node_id, _Task(page.next, task.size)), task.size, self._new_points)
            if not point:
                return _result(_Codes.BadNoContinuationPoints)
            self._new_points += 1
        self._sent += page.count
        return _result(_Codes.Good if page.count or point else _Codes.GoodNoData, page.data, point)


class HistoryService(Surface):
    async def prepare(self) -> None:
        opcua = self.hub.find(OpcUaServer)
        assert opcua
        self._history = next(surface for surface in self.hub.surfaces if isinstance(surface, HistoryStore))
        self._opcua, self._table = opcua, self.hub.table
        self._points: _Points = ContinuationPoints(self.hub.budget)
        self._threads = ThreadPoolExecutor(2, "history-read")
        opcua.services[_Ids.HistoryReadRequest_Encoding_DefaultBinary] = self._serve
        opcua.on_session_closed.append(self._points.release)
        for node, value in {
            _Ids.HistoryServerCapabilities_AccessHistoryDataCapability: ua.Variant(True),
            _Ids.HistoryServerCapabilities_AccessHistoryEventsCapability: ua.Variant(True),
            _Ids.HistoryServerCapabilities_MaxReturnDataValues: ua.Variant(MAX_VALUES, ua.VariantType.UInt32),
            _Ids.HistoryServerCapabilities_MaxReturnEventValues: ua.Variant(MAX_EVENTS, ua.VariantType.UInt32),
            _Ids.Server_ServerCapabilities_MaxHistoryContinuationPoints: ua.Variant(
                MAX_CONTINUATION_POINTS, ua.VariantType.UInt16
            ),
        }.items():
            await opcua.nodes.get_node(node).write_value(value)
        await opcua.nodes.nodes.server.set_event_notifier(
            [ua.EventNotifier.SubscribeToEvents, ua.EventNotifier.HistoryRead]
        )
        for folder in (
            _Ids.HistoryServerCapabilities_AggregateFunctions,
            _Ids.Server_ServerCapabilities_AggregateFunctions,
        ):
            for function in _AGGREGATES:
                await opcua.nodes.get_node(folder).add_reference(function, _Ids.Organizes)

    async def _serve(self, request: Request) -> None:
        session = request.session
        with Reply(request) as reply:
            params = await reply.decode(partial(request.decode, ua.HistoryReadParameters))
            nodes = params.NodesToRead or []
            check_count(len(nodes), MAX_NODES_PER_HISTORY_READ)
            reply.add(INT32.pack(len(nodes)))
            if params.ReleaseContinuationPoints:
                for node in nodes:
                    known = not node.ContinuationPoint or self._points.pop(session, node.ContinuationPoint)
                    reply.add(_result(_Codes.Good if known else _Codes.BadContinuationPointInvalid))
            else:
                await run_steps(self._opcua.space.ready_to_find(session.identity, (as_node(n.NodeId) for n in nodes)))
                await self._read(session, params, len(request.data), reply)
            reply.send(EMPTY)

    async def _read(self, session: Session, params: ua.HistoryReadParameters, size: int, reply: Reply) -> None:
        nodes, details = params.NodesToRead, params.HistoryReadDetails
        job_bytes = _JOB_BYTES
        times = None
        if isinstance(details, ua.ReadAtTimeDetails):
            times = await asyncio.to_thread(_asked_times, details.ReqTimes or [])
            job_bytes += times.nbytes
        if isinstance(details, ua.ReadEventDetails):
            # The filter is most of a request for one node.
            job_bytes += DECODED * (
                size if len(nodes) == 1 else len(await asyncio.to_thread(struct_to_binary, details))
            )
        else:
            _require(params.TimestampsToReturn != ua.TimestampsToReturn.Server, _Codes.BadTimestampNotSupported)
            _require(params.TimestampsToReturn < ua.TimestampsToReturn.Neither, _Codes.BadTimestampsToReturnInvalid)
        await self._history.flush(events=isinstance(details, ua.ReadEventDetails))

        def task_for(place: int) -> _Task:
            node = nodes[place]
            name = self._allowed(session.identity, node.NodeId, details)
            if node.ContinuationPoint:
                owner, task = self._points.pop(session, node.ContinuationPoint) or (None, None)
                if task is None or owner != node.NodeId:
                    raise ua.UaStatusCodeError(_Codes.BadContinuationPointInvalid)
                return task
            _require(not node.IndexRange, _Codes.BadIndexRangeNoData)
            if times is not None:
                return _Task(partial(_at_times, name, times), job_bytes)
            return _Task(self._plan(name, node.NodeId, details, place, len(nodes)), job_bytes)

        answers, turn = _Answers(session, reply, self._points, nodes), Turn()
        tasks: deque[_Task | int] = deque()  # of the next nodes, or the status that refuses one
        while answers.left:
            while len(tasks) < min(answers.left, 1 if job_bytes > _RUN_BYTES // _RUN_NODES else _RUN_NODES):
                await turn.give_way()
                try:
                    tasks.append(task_for(len(nodes) - answers.left + len(tasks)))
                except ua.UaStatusCodeError as error:
                    tasks.append(error.code)
            run = self._threads.submit(self._run, list(tasks), answers.room(), session.identity)
            for outcome in await asyncio.wrap_future(run):
                answers.add(tasks.popleft(), outcome)
        session.audit_denied("history", answers.denied)

    def _allowed(self, identity: Identity, node_id: ua.NodeId, details: object) -> str:
        """The tag's own name, or nothing for events. It is checked for every page, since rights change."""
        slot = self._opcua.space.slot_of(node_id)
        if slot is None:
            notifier = self._opcua.space.read(identity, node_id, ua.AttributeIds.EventNotifier).Value
            if isinstance(details, ua.ReadEventDetails) and notifier and (notifier.Value or 0) & _EVENT_HISTORY:
                return ""
            found = self._opcua.space.read(identity, node_id, ua.AttributeIds.NodeClass).StatusCode
            raise ua.UaStatusCodeError((found and found.value) or _Codes.BadHistoryOperationUnsupported)
        _require(identity.may(Role.READ, self._table.names[slot]), _Codes.BadUserAccessDenied)
        kept = self._table.specs[slot].history and not isinstance(details, ua.ReadEventDetails)
        _require(kept, _Codes.BadHistoryOperationUnsupported)
        return str(self._table.names[slot])

    def _plan(self, name: str, node_id: ua.NodeId, details: Any, place: int, nodes: int) -> _Job:
        served = ua.ReadRawModifiedDetails | ua.ReadProcessedDetails | ua.ReadEventDetails
        _require(isinstance(details, served), _Codes.BadHistoryOperationUnsupported)
        start, end = _microseconds(details.StartTime), _microseconds(details.EndTime)
        if isinstance(details, ua.ReadProcessedDetails):
            _require(len(details.AggregateType or ()) == nodes, _Codes.BadAggregateListMismatch)
            return self._plan_aggregate(name, details, details.AggregateType[place], start, end)
        cursor, size = time_domain(start, end, details.NumValuesPerNode), details.NumValuesPerNode or MAX_VALUES
        if isinstance(details, ua.ReadEventDetails):
            query = EventQuery(details.Filter, is_subtype=self._opcua.space.is_subtype)
            _require(query.status == _Codes.Good, query.status)
            return partial(self._events, node_id, query, cursor, min(size, MAX_EVENTS))
        _require(not details.IsReadModified, _Codes.BadHistoryOperationUnsupported)
        return partial(_raw, name, cursor, min(size, MAX_VALUES), details.ReturnBounds)

    def _plan_aggregate(
        self, name: str, details: ua.ReadProcessedDetails, function: ua.NodeId, start: int | None, end: int | None
    ) -> _Job:
        if start is None or end is None or start == end or not 0 <= details.ProcessingInterval < 1e15:
            raise ua.UaStatusCodeError(_Codes.BadInvalidArgument)
        _require(function in _AGGREGATES, _Codes.BadAggregateNotSupported)
        numeric = self._table.types[self._table.slot_of[name]] <= DataType.FLOAT64
        _require(numeric or not _AGGREGATES[function].needs_numbers, _Codes.BadAggregateInvalidInputs)
        given, quality = details.AggregateConfiguration, Quality()
        if not given.UseServerCapabilitiesDefaults:
            quality = Quality(given.TreatUncertainAsBad, given.PercentDataBad, given.PercentDataGood)
            valid = max(quality[1:]) <= 100 <= sum(quality[1:])
            _require(valid, _Codes.BadAggregateConfigurationRejected)
        width = min(round(details.ProcessingInterval * 1000) or abs(end - start), abs(end - start))
        return partial(_processed, name, _AGGREGATES[function], quality, start, end, width)

    def _run(self, tasks: list[_Task | int], room: _Room, identity: Identity) -> list[_Page | int]:
        """The outcomes of the first few, and of one at least."""
        outcomes: list[_Page | int] = []
        reader, size, end = None, 0, monotonic() + _RUN_SECONDS
        try:
            with ExitStack() as stack:
                for task in tasks:
                    if isinstance(task, int):
                        outcomes.append(task)
                        continue
                    reader = reader or stack.enter_context(self._history.reading())
                    outcomes.append(page := task.job(reader, room, identity))
                    size += len(page.data.Body or b"")
                    if size > _RUN_BYTES or monotonic() > end:
                        break
        except UnreadableHistory as error:
            log.error("%s", error)
            outcomes.append(_Codes.BadDataUnavailable)
        return outcomes[: len(tasks)]

    def _events(
        self,
        notifier: ua.NodeId,
        query: EventQuery,
        cursor: Cursor,
        size: int,
        reader: HistoryReader,
        room: _Room,
        who: Identity,
    ) -> _Page:
        conditions = self.hub.find(Conditions)
        assert conditions
        most, spare, more = min(size, room.values, cursor.wanted or size), room.size, False
        found: list[bytes] = []
        passed: list[int] = []
        for time, alike in groupby(reader.events(*cursor.range), key=lambda entry: entry[0]):
            for _, alarm in islice(alike, cursor.skip if time == cursor.start else 0, None):
                event = conditions.event(alarm)
                wanted = event.reaches(notifier, who) and query.matches(event)
                fields = query.select(event) if wanted else b""
                full = len(found) == most or (len(fields) > spare and bool(found))
                if more := (wanted and full) or len(passed) == _MAX_EVENTS_SCANNED:
                    break
                passed.append(time)
                if wanted:
                    found.append(fields)
                    spare -= len(fields)
            if more:
                break
        rest = replace(cursor.after(np.array(passed)), wanted=cursor.wanted and cursor.wanted - len(found))
        data = _encoded(_Ids.HistoryEvent_Encoding_DefaultBinary, INT32.pack(len(found)) + b"".join(found))
        next_page = partial(self._events, notifier, query, rest, size)
        return _Page(len(found), data, next_page if more and rest.wanted != 0 else None)


def _raw(name: str, cursor: Cursor, size: int, bounds: bool, reader: HistoryReader, room: _Room, _: Identity) -> _Page:
    cursor = with_bounds(reader, name, cursor) if bounds else cursor

    def page_of(count: int) -> _Page:
        values, rest = raw_page(reader, name, cursor, min(count, size))
        return _values(values, partial(_raw, name, rest, size, False) if rest else None)

    return _fitted(page_of, room)


def _at_times(name: str, times: Times, reader: HistoryReader, room: _Room, _: Identity) -> _Page:
    def page_of(count: int) -> _Page:
        values = reader.at(name, times[:count], Quality(uncertain_is_bad=False))
        return _values(values, partial(_at_times, name, times[count:]) if len(times) > count else None)

    return _fitted(page_of, room)


def _processed(
    name: str,
    kind: Aggregate,
    quality: Quality,
    start: int,
    end: int,
    width: int,
    reader: HistoryReader,
    room: _Room,
    _: Identity,
) -> _Page:
    step, span = 1 if end > start else -1, abs(end - start)

    def page_of(count: int) -> _Page:
        edges = start + step * np.minimum(np.arange(min(-(-span // width), count) + 1) * width, span)
        reached = int(edges[-1])
        rest = partial(_processed, name, kind, quality, reached, end, width) if reached != end else None
        return _values(reader.aggregate(name, kind, edges, width, quality), rest)

    return _fitted(page_of, room)


def _fitted(page_of: Callable[[int], _Page], room: _Room) -> _Page:
    """As many values as there is room for numbers, and fewer if they turn out to be strings or arrays."""
    count = max(min(room.values, (room.size - INT32.size) // _NUMBER_BYTES, MAX_VALUES), 1)
    while True:
        page = page_of(count)
        excess = len(page.data.Body or b"") / room.size
        if excess <= 1 or page.count <= 1:
            return page
        count = max(int(page.count / excess / 2), 1)


def _values(samples: Samples, rest: _Job | None) -> _Page:
    body = struct.pack("<i", len(samples)) + pack_values(samples.batch(), ua.TimestampsToReturn.Source)
    return _Page(len(samples), _encoded(_Ids.HistoryData_Encoding_DefaultBinary, body), rest)


def _encoded(encoding: int, body: bytes) -> ua.ExtensionObject:
    return ua.ExtensionObject(TypeId=ua.NodeId(encoding), Body=body)


def _result(code: int, data: ua.ExtensionObject | None = None, point: bytes | None = None) -> bytes:
    """A HistoryReadResult."""
    body = NO_OBJECT if data is None else pack_node(data.TypeId) + b"\x01" + Primitives.Bytes.pack(data.Body)
    return bytes(Primitives.UInt32.pack(code) + Primitives.Bytes.pack(point) + body)


def _microseconds(time: datetime | None) -> int | None:
    if time is None or time <= _UNSPECIFIED:
        return None
    return min(max((time - _EPOCH) // timedelta(microseconds=1), EARLIEST + 2), LATEST - 2)


def _asked_times(times: list[datetime]) -> Times:
    return np.array([EARLIEST if (moment := _microseconds(time)) is None else moment for time in times], np.int64)


def _require(holds: object, code: int) -> None:
    if not holds:
        raise ua.UaStatusCodeError(code)
