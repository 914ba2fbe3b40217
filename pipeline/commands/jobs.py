"""The commands that reach the job service. Imported only where the config has jobs."""

from asyncio import to_thread
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from pydantic import Field
from pydantic.alias_generators import to_snake

from pipeline.auth.audit import audit
from pipeline.commands.base import Answer, Arguments, Command, Request
from pipeline.commands.refusal import Refusal, malformed
from pipeline.jobs.api import JobError, JobService, Method, Order, Receipt, Response, State, parse_order
from pipeline.model.access import Identity

_SMALL_ORDER = 200  # values, which are read in less time than a turn of the event loop


class _Order(Arguments):
    order: dict[str, Any]
    station: str | None = None


class _Id(Arguments):
    id: str


class _Move(_Id):
    comment: str = ""
    resend: bool = False


class _Search(Arguments):
    station: str | None = None
    states: list[str] | None = None
    latest: int = Field(100, ge=1, le=1000)


def job_commands(service: JobService) -> dict[str, Command]:
    commands = {
        "job.response": Command("jobs", _Id, partial(_response, service)),
        "job.list": Command("jobs", _Search, partial(_search, service)),
    }
    for method in Method:
        arguments: type[Arguments] = _Order if method.takes_order else _Move
        run = partial(_put, service, method) if method.takes_order else partial(_move, service, method)
        commands[f"job.{to_snake(method)}"] = Command("jobs", arguments, run, changes=True, halts=method.halts)
    return commands


async def _put(service: JobService, method: Method, request: Request, given: _Order) -> Answer:
    with _refusing():
        async with service.in_order(request.caller, method):
            order = await _parse(request.identity, method, given.order)
            station = _station_of(request, given.station)
            job = await service.call(request.identity, method, order, station, once=_receipt(request))
    return {"job": Response(job, {}).as_json()}


async def _parse(identity: Identity, method: Method, order: dict[str, Any]) -> Order:
    try:
        return parse_order(order) if _is_small(order) else await to_thread(parse_order, order)
    except JobError as error:
        audit(f"job {method}", identity.name, identity.via, error.refusal.value, why=str(error))
        raise


async def _move(service: JobService, method: Method, request: Request, given: _Move) -> Answer:
    with _refusing():
        call = partial(service.call, comment=given.comment, resend=given.resend, once=_receipt(request))
        async with service.in_order(request.caller, method):
            job = await call(request.identity, method, given.id, request.subject)
    return {"job": Response(job, {}).as_json()}


async def _response(service: JobService, request: Request, given: _Id) -> Answer:
    with _refusing():
        return {"job": (await service.response(request.identity, given.id, request.subject)).as_json()}


async def _search(service: JobService, request: Request, given: _Search) -> Answer:
    if set(given.states or ()) - State.__members__.keys():
        raise malformed(f"states: choose from {', '.join(State.__members__)}")
    states = frozenset(State[name] for name in given.states or State.__members__)
    with _refusing():
        station = _station_of(request, given.station)
        return {"jobs": await service.responses_as_json(request.identity, station, states, given.latest)}


def _is_small(order: object) -> bool:
    parts = [order]
    for part in parts:  # it grows meanwhile
        if isinstance(part, dict | list):
            if len(parts) + len(part) > _SMALL_ORDER:
                return False
            parts += part.values() if isinstance(part, dict) else part
        elif isinstance(part, str | bytes) and len(part) > 10 * _SMALL_ORDER:
            return False
    return True


def _receipt(request: Request) -> Receipt | None:
    return Receipt(*request.once) if request.once else None


def _station_of(request: Request, named: str | None) -> str | None:
    if named and request.subject and named != request.subject:
        raise malformed(f"the subject is {request.subject!r}, but the body names another station")
    return named or request.subject


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except JobError as error:
        raise Refusal(error.refusal.value, str(error)) from error
