"""The stations' methods, variables and events."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from operator import attrgetter
from typing import Any

from asyncua import ua

from pipeline.config.recipe import Recipe
from pipeline.jobs.rules.job import Job, JobEvent, Response
from pipeline.jobs.rules.query import Query
from pipeline.jobs.rules.rights import may_use
from pipeline.jobs.rules.states import SUCCESS, JobError, Method, Refusal, State
from pipeline.jobs.store.records import footprint
from pipeline.jobs.surface import Jobs
from pipeline.model.access import Identity, Role
from pipeline.opcua import Call, Event, OpcUaServer, bad_value
from pipeline.opcua.jobs import model
from pipeline.opcua.jobs.convert import Converter
from pipeline.opcua.jobs.listing import Listing, encode_each
from pipeline.opcua.jobs.nodes import Nodes
from pipeline.publisher.hub import Hub, ReloadDiff, Surface
from pipeline.runtime.tasks import Tasks
from pipeline.runtime.turns import aside_if

log = logging.getLogger(__name__)

LISTED_FINISHED = 100  # how many ended jobs, and how many aborted, JobOrderList shows

_MAX_BACKLOG = 32 * 2**20  # bytes of events that wait to be encoded
# Anything smaller is converted on the event loop, which costs less than the hop to a thread.
_LARGE_REQUEST = 2**10  # bytes
_LARGE_RECORD = 2**14  # by its footprint
_READER = Identity("gateway", Role.READ, "opcua")  # a station's nodes are hidden from those who may not see its jobs
_CALL_STATUS = {
    Refusal.DENIED: ua.StatusCodes.BadUserAccessDenied,
    Refusal.UNAVAILABLE: ua.StatusCodes.BadResourceUnavailable,
}

Answer = Callable[[Call], Awaitable[list[ua.Variant]]]


class JobControl(Surface):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        opcua, jobs = hub.find(OpcUaServer), hub.find(Jobs)
        assert opcua and jobs
        self._opcua, self._service = opcua, jobs.service
        jobs.on_stopped.append(self._close)  # clients still hear of the jobs that the stop interrupts
        self._listings: dict[str, list[Listing[Any]]] = {}
        self._adding, self._in_order = asyncio.Lock(), asyncio.Lock()
        self._tasks = Tasks()
        self._backlog = self._left_out = 0

    async def prepare(self) -> None:
        server = self._opcua.nodes
        uris = model.ISA95, model.MACHINERY, model.JOBS, model.STATIONS
        self._nodes = Nodes(server, {uri: await server.register_namespace(uri) for uri in uris})
        await self._nodes.add_types()
        self._convert = Converter(self._nodes.classes)
        self._service.follower.on_event.append(self._announce)
        await self._add_stations()

    def reload(self, diff: ReloadDiff) -> None:
        self._tasks.spawn(self._add_stations())

    async def _add_stations(self) -> None:
        """The nodes of a station that a reload took away stay, but nobody can see them."""
        async with self._adding:
            for station in list(self._service.settings.stations):
                if station not in self._listings:
                    for node_id in await self._nodes.add_station(station):
                        self._opcua.restrict(node_id, partial(self._sees, station))
                    self._bind(station)
                    await asyncio.sleep(0)
        self._opcua.space.forget()

    async def _close(self) -> None:
        await self._tasks.cancel()
        for listings in self._listings.values():
            for listing in listings:
                listing.close()
                await listing.tasks.cancel()

    def _sees(self, station: str, identity: Identity) -> bool:
        return station in self._service.settings.stations and may_use(identity, Role.READ, station)

    def _bind(self, station: str) -> None:
        opcua, service, convert = self._opcua, self._service, self._convert
        node = partial(self._nodes.of_station, station)
        for method in Method:
            opcua.bind_method(node(method), partial(_call, partial(self._command, station, method), []))
        no_response, no_responses = ua.Variant(convert.response(None)), ua.Variant([], ua.VariantType.ExtensionObject)
        opcua.bind_method(node(model.BY_ID), partial(_call, partial(self._by_id, station), [no_response]), Role.READ)
        opcua.bind_method(
            node(model.BY_STATE), partial(_call, partial(self._by_state, station), [no_responses]), Role.READ
        )
        opcua.bind_value(
            node("MaxDownloadableJobOrders"),
            lambda _: ua.Variant(service.settings.stations[station].max_orders, ua.VariantType.UInt16),
        )
        for state in (node("State"), node("State", "Id")):  # each job has a state; the station has none
            opcua.bind_value(state, lambda _: bad_value(ua.StatusCodes.BadStateNotActive))
        query = Query(station, latest=LISTED_FINISHED)
        find, watch = partial(service.find, _READER, query), partial(service.watch, _READER, query)
        recipes = partial(self._recipes, station)
        self._listings[station] = [
            Listing(opcua, node("JobOrderList"), find, attrgetter("rev"), convert.order_and_state, watch, _is_large),
            Listing(opcua, node("WorkMaster"), recipes, attrgetter("version"), convert.work_master),
        ]

    async def _recipes(self, station: str) -> list[Recipe]:
        return [recipe for recipe in await self._service.recipes(_READER) if station in (recipe.stations or [station])]

    async def _command(self, station: str, method: Method, call: Call) -> list[ua.Variant]:
        subject, comments = call.arguments
        comment = next((text.Text for text in comments if text.Text), "")
        async with self._service.in_order(call.session, method):
            if method.takes_order:
                subject = await aside_if(call.request_size > _LARGE_REQUEST, partial(self._convert.read_order, subject))
            await self._service.call(call.identity, method, subject or "", station, comment=comment)
        return []

    async def _by_id(self, station: str, call: Call) -> list[ua.Variant]:
        response = await self._service.response(call.identity, call.arguments[0] or "", station)
        return [ua.Variant(self._convert.response(response))]

    async def _by_state(self, station: str, call: Call) -> list[ua.Variant]:
        # An entry with a path names a sub-state, and our jobs have none.
        numbers = {state.StateNumber for state in call.arguments[0] if not state.BrowsePath.Elements}
        if not numbers or not numbers <= set(State):
            raise JobError(Refusal.WRONG_STATE, "there is no such state")
        responses = await self._service.responses(call.identity, Query(station, frozenset(map(State, numbers))))
        encoded = await encode_each(responses, self._convert.response, _is_large_response)
        return [ua.Variant(encoded, ua.VariantType.ExtensionObject)]

    def _announce(self, event: JobEvent) -> None:
        job = event.job
        is_news = event.cause != "Settle" or (event.prior and event.prior.reason != job.reason)
        if event.removed or not is_news or job.station not in self._listings:
            return
        if not self._opcua.subscriptions.wants_events:
            return
        if self._backlog > _MAX_BACKLOG:
            self._left_out += 1
        else:
            self._backlog += event.size
            self._tasks.spawn(self._raise(event))

    async def _raise(self, event: JobEvent) -> None:
        try:
            async with self._in_order:
                encoded = await aside_if(event.size > _LARGE_RECORD, partial(self._event, event))
                self._opcua.subscriptions.raise_event(encoded)
                await asyncio.sleep(0)  # so that a burst of events does not hold the loop
        finally:
            self._backlog -= event.size
        if self._left_out and not self._backlog:
            log.warning(
                "%d job events were not raised in OPC UA: they came faster than they are encoded", self._left_out
            )
            self._left_out = 0

    def _event(self, event: JobEvent) -> Event:
        job, convert = event.job, self._convert
        node = partial(self._nodes.of_station, job.station)
        message = f"Job {job.id} is {job.state.name}" + (f": {job.reason}" if job.reason else "")
        fields = {
            "SourceName": ua.Variant(job.station),
            "Message": ua.Variant(ua.LocalizedText(message)),
            "Severity": ua.Variant(500 if event.cause in ("Interrupt", "Fail") else 100, ua.VariantType.UInt16),
            "JobOrder": ua.Variant(convert.order(job)),
            "JobResponse": ua.Variant(convert.response(event.response)),
            "JobState": ua.Variant([convert.state(job)]),
        }
        machines = self._nodes.id(model.MACHINERY, model.MACHINES)
        notifiers = node("JobOrderControl"), node("JobManagement"), node(), machines
        event_type = self._nodes.id(model.ISA95, model.EVENT_TYPE)
        return Event(event_type, node("JobOrderResults"), fields, notifiers, partial(self._sees, job.station))


def _is_large(job: Job) -> bool:
    return footprint(job.order.model_dump_json(exclude_unset=True)) > _LARGE_RECORD


def _is_large_response(response: Response) -> bool:
    recorded = sum(footprint(each.model_dump_json(exclude_defaults=True)) for each in response.values.values())
    return recorded > _LARGE_RECORD or _is_large(response.job)


async def _call(answer: Answer, empty: list[ua.Variant], call: Call) -> ua.CallMethodResult:
    """A refusal is Uncertain, since a Bad call has no outputs and ReturnStatus would not reach the client."""
    try:
        code, outputs, mask = ua.StatusCodes.Good, await answer(call), SUCCESS
    except JobError as error:
        if error.refusal in _CALL_STATUS:
            raise ua.UaStatusCodeError(_CALL_STATUS[error.refusal]) from None
        code, outputs, mask = ua.StatusCodes.Uncertain, empty, error.refusal.return_status
    status = ua.Variant(mask, ua.VariantType.UInt64)
    return ua.CallMethodResult(ua.StatusCode(code), OutputArguments=[*outputs, status])
