"""A job as the text that Redis holds, and back."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from pydantic_core import from_json

from pipeline.jobs.rules.job import Job, Response
from pipeline.jobs.rules.orders import Parameter
from pipeline.jobs.rules.progress import Progress
from pipeline.runtime.tasks import paused_collector
from pipeline.runtime.turns import map_in_turns

T = TypeVar("T")
R = TypeVar("R")

_LARGE = 2**16  # the footprint of a record
_OBJECT = 600  # bytes that a parsed JSON object takes, beside its text
_MOST_RECENT, _LARGEST_RECENT = 128, 2**14  # records, and the footprint of each

# A record that is written comes back three times: in its event, when the next call reads it, and in that call's event.
_recent: dict[str, Job] = {}


class Listed(NamedTuple):
    job: Job  # its order has only its id
    json: dict[str, Any]  # of the whole response


def record_of(job: Job) -> str:
    record = job.model_dump_json(exclude_defaults=True)
    _remember(record, job)
    return record


def parse_job(record: str | None) -> Job | None:
    if not record:
        return None
    return _recent.get(record) or _remember(record, Job.model_validate_json(record))


def _remember(record: str, job: Job) -> Job:
    if footprint(record) <= _LARGEST_RECENT:
        if len(_recent) >= _MOST_RECENT:
            _recent.clear()  # in one step, since threads parse too
        _recent[record] = job
    return job


def parse_response(fields: Mapping[str, str], job: Job | None = None) -> Response:
    values = [Parameter.model_validate_json(fields[name]) for name in sorted(fields) if name.startswith("value:")]
    steps = Progress.model_validate_json(fields["progress"]).steps if "progress" in fields else ()
    return Response(job or Job.model_validate_json(fields["job"]), {item.id: item for item in values}, tuple(steps))


def parse_listed(fields: Mapping[str, str]) -> Listed:
    """An order is stored in its JSON form, so its thousands of parts need not become models on the way to a client."""
    record = from_json(fields["job"], cache_strings="keys")
    order = record["order"]
    job = Job.model_validate(record | {"order": {"id": order["id"]}})
    return Listed(job, parse_response(fields, job).as_json() | {"order": order})


async def parse_all(parse: Callable[[T], R], records: list[T], largest: int) -> list[R]:
    """`largest` is a footprint. One large order alone would hold the event loop for many turns."""
    if largest > _LARGE:
        return await asyncio.to_thread(lambda: list(map(paused_collector()(parse), records)))
    return await map_in_turns(parse, records)


def footprint(record: str) -> int:
    """About the bytes that it takes once it is parsed."""
    return len(record) + _OBJECT * record.count("{")


def footprint_of_hash(fields: Mapping[str, str]) -> int:
    return footprint("".join(fields.values()))


def value_fields(values: Mapping[str, Any]) -> dict[str, str]:
    """Recorded values as fields of the job's hash."""
    parameters = (Parameter.of(name, value) for name, value in values.items())
    return {f"value:{item.id}": item.model_dump_json(exclude_defaults=True) for item in parameters}
