import asyncio
import logging
from contextlib import suppress

import pytest

from pipeline.jobs.api import JobError, Method, Query, Receipt, Refusal, State, parse_order
from pipeline.jobs.rules.orders import Parameter
from pipeline.jobs.store.job_store import JobCommit
from pipeline.model.access import Identity, Role
from tests.support.jobs import ADMIN, job_service, order

# From OPC 10031-4, apart from the table that the code uses. 0 is a job that is not stored.
ALLOWED = {
    0: {"Store": 1, "StoreAndStart": 2},
    1: {"Start": 2, "Update": 1, "Abort": 6, "Cancel": 0},
    2: {"RevokeStart": 1, "Update": 2, "Abort": 6, "Cancel": 0},
    3: {"Pause": 4, "Stop": 5, "Abort": 6},
    4: {"Resume": 3, "Stop": 5, "Abort": 6},
    5: {"Clear": 0},
    6: {"Clear": 0},
}


async def refusal(attempt):
    with pytest.raises(JobError) as refused:
        await attempt
    return refused.value.refusal


@pytest.mark.parametrize("state", ALLOWED)
async def test_every_method_in_every_state(service, state):
    for method in Method:
        before = None
        if state:
            stored = await service.call(ADMIN, Method.Store, order(method, priority=1), "cell1")
            before = stored.moved(State(state))
            await service.store.commit(JobCommit("Test", stored, before))
        _, events = await service.events.last()
        call = service.call(ADMIN, method, order(method, priority=2) if method.takes_order else method.value, "cell1")
        if method in ALLOWED[state]:
            await call
            after = await service.store.get(method)
            assert (after.state if after else 0) == ALLOWED[state][method], method
            assert not after or after.order.priority == (2 if method.takes_order else 1)
        else:
            expected = 2 if not state else 16 if method.startswith("Store") else 8
            assert (await refusal(call)).return_status == expected, method
            assert await service.store.get(method) == before
        assert (await service.events.last())[1] == events + (method in ALLOWED[state])


async def test_of_simultaneous_stores_one_wins(service):
    calls = [service.call(ADMIN, Method.Store, order("A", priority=n), "cell1") for n in range(20)]
    [winner] = [job for job in await asyncio.gather(*calls, return_exceptions=True) if not isinstance(job, JobError)]
    assert await service.store.get("A") == winner


async def test_a_cleared_job_leaves_only_its_events(service, shared_redis, store_at):
    await service.call(ADMIN, Method.StoreAndStart, order("A", "old", 3, size=1), "cell1")
    await service.call(ADMIN, Method.Update, order("A", "new", 4, size=2))
    for method in (Method.Abort, Method.Clear):
        await service.call(ADMIN, method, "A")
    prefix = store_at["prefix"]
    assert set(shared_redis.client.keys(f"{prefix}:*")) == {
        f"{prefix}:v1:{name}" for name in ("events", "event-count", "event-sizes", "event-bytes")
    }


async def test_a_call_with_the_same_once_is_made_once(service):
    first = await service.call(ADMIN, Method.Store, order("A"), "cell1", once=Receipt("mes/1", 600))
    await service.call(ADMIN, Method.Cancel, "A")
    assert await service.call(ADMIN, Method.Store, order("A"), "cell1", once=Receipt("mes/1", 600)) == first
    assert await service.store.get("A") is None


async def test_a_consumer_resumes_after_what_it_acknowledged(service):
    position, _ = await service.events.cursor("mes")
    await service.call(ADMIN, Method.Store, order("A"), "cell1")
    await service.call(ADMIN, Method.Cancel, "A")
    await service.events.acknowledge("mes", (await service.events.after(position))[0])
    [event] = await service.events.after((await service.events.cursor("mes"))[0])
    assert (event.number, event.cause, event.removed, event.user, event.job.id) == (2, "Cancel", True, "ada", "A")


async def test_a_list_in_json_is_that_of_its_responses(service):
    parameters = [{"id": "n", "value": 2**63, "children": {"x": [1.0, 1e-7, "é"]}}, {"id": "none"}]
    whole = {"description": "ü", "start_time": "2030-01-01T00:00:00+02:00", "materials": [{"quantity": 1.5}]}
    await service.call(ADMIN, Method.Store, parse_order({"id": "A", "parameters": parameters} | whole), "cell1")
    for name in "BC":
        await service.call(ADMIN, Method.Store, order(name, "label", 3), "cell2")
        await service.call(ADMIN, Method.Abort, name, comment="no")
    narrowed = Identity("nina", Role.READ, "test", ("cell2.*",))
    for who, station, ids in (ADMIN, None, "AC"), (ADMIN, "cell1", "A"), (narrowed, None, "C"):
        listed = await service.responses_as_json(who, station, frozenset(State), 1)
        assert [job["id"] for job in listed] == list(ids)
        assert repr(listed) == repr([each.as_json() for each in await service.responses(who, Query(station, latest=1))])


async def test_a_full_station_takes_no_more(tmp_path, store_at):
    async with job_service(tmp_path, store_at, stations={"cell1": {"max_orders": 1}}) as service:
        await service.call(ADMIN, Method.Store, order("A"))
        assert await refusal(service.call(ADMIN, Method.Store, order("B"))) is Refusal.NOT_ACCEPTED
        await service.call(ADMIN, Method.Abort, "A")
        await service.call(ADMIN, Method.Store, order("B"))


async def test_rights_and_the_audit_log(service, caplog):
    caplog.set_level(logging.INFO, "ringway.audit")
    reader, narrowed = Identity("rita", Role.READ, "test"), Identity("nina", Role.WRITE, "test", ("cell2.*",))
    await service.call(ADMIN, Method.Store, order("A"), "cell1")
    await service.call(narrowed, Method.Store, order("B"), "cell2")
    assert await refusal(service.call(reader, Method.Start, "A")) is Refusal.DENIED
    assert await refusal(service.call(narrowed, Method.Store, order("C"), "cell1")) is Refusal.DENIED
    assert await refusal(service.call(narrowed, Method.Start, "A")) is Refusal.UNKNOWN_JOB
    assert await refusal(service.response(narrowed, "A")) is Refusal.UNKNOWN_JOB
    assert [job.id for job in await service.find(narrowed, Query())] == ["B"]
    assert [job.id for job in await service.find(reader, Query())] == ["A", "B"]
    outcomes = [(record.fields["user"], record.fields["outcome"]) for record in caplog.records]
    assert outcomes == [
        ("ada", "Good"),
        ("nina", "Good"),
        ("rita", "denied"),
        ("nina", "denied"),
        ("nina", "unknown_job"),
    ]


async def test_a_cancellation_that_the_library_swallows_still_ends_the_task(service):
    async def work():
        async with service.connection.use():
            asyncio.current_task().cancel()
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0)

    task = asyncio.create_task(work())
    await asyncio.wait([task])
    assert task.cancelled()


def nested(depth):
    return [{"id": "p", "children": nested(depth - 1)}] if depth else []


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"id": ""}, "id"),
        ({"id": "a\nb"}, "id"),
        ({"id": "\ud800"}, "id"),
        ({"description": "\ud800"}, "wrong"),
        ({"parameters": {"a": float("nan")}}, "parameters.0.value: needs a finite number"),
        ({"prio": 1}, "prio: is not a key"),
        ({"priority": 40000}, "32,768"),
        ({"start_time": "2030-01-01T00:00:00"}, "timezone"),
        ({"parameters": [{"id": "a"}, {"id": "a"}]}, "twice"),
        ({"parameters": [{"id": "a", "value": "x", "type": "Int16"}]}, "parameters.0"),
        ({"parameters": nested(30)}, "nested"),
        ({"description": "x" * 300_000}, "256 KiB"),
    ],
)
def test_a_wrong_order_is_refused_with_its_cause(keys, cause):
    with pytest.raises(JobError, match=cause):
        parse_order({"id": "A"} | keys)


def test_null_leaves_a_key_out_but_not_a_parameter():
    parsed = parse_order({"id": "A", "description": None, "materials": None, "parameters": {"a": None}})
    assert parsed.as_json() == {"id": "A", "parameters": [{"id": "a"}]}


@pytest.mark.parametrize(
    ("value", "in_json"), [(float("-inf"), "-Infinity"), (2**64 - 1, "18446744073709551615"), ([1.5, 2], [1.5, 2])]
)
def test_values_survive_json(value, in_json):
    parameter = Parameter.model_validate_json(Parameter.of("p", value).model_dump_json())
    assert (parameter.value, parameter.plain) == (in_json, value)


async def test_text_that_is_not_unicode_names_no_job_and_spoils_no_comment(service):
    with pytest.raises(JobError, match="there is no job"):
        await service.call(ADMIN, Method.Start, "\udc80")
    with pytest.raises(JobError, match="there is no job"):
        await service.response(ADMIN, "\udc80")
    await service.call(ADMIN, Method.Store, order("A"), "cell1")
    assert await service.find(ADMIN, Query(station="\udc80")) == []
    job = await service.call(ADMIN, Method.Abort, "A", comment="T\udcfcr", once=Receipt("\ud800", 600))
    assert job.reason == "aborted by ada: T\\udcfcr"


@pytest.mark.parametrize("key", ["materials", "description"])
def test_an_order_has_a_limit_of_parts(key):
    part = {"materials": {}, "description": "x"}[key]
    assert len(getattr(parse_order({"id": "A", key: [part] * 4999}), key)) == 4999
    with pytest.raises(JobError, match="more than 5,000"):
        parse_order({"id": "A", key: [part] * 5000})
