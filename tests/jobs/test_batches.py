"""Calls of one turn of the event loop share their round trips, and each keeps its own outcome."""

import asyncio

import pytest
from redis.exceptions import ConnectionError

from pipeline.jobs.api import JobError, Method, Query, Receipt, State
from pipeline.jobs.rules.states import StoreDown
from pipeline.jobs.store.batching import MOST, Batcher
from tests.support.jobs import ADMIN, RedisServer, job_service, order


def store_all(service, names, **options):
    calls = (service.call(ADMIN, Method.Store, order(name, "label", lot=name), "cell1", **options) for name in names)
    return asyncio.gather(*calls, return_exceptions=True)


async def test_calls_at_once_take_two_round_trips_for_each_batch(service, monkeypatch):
    await store_all(service, "A")  # loads the scripts
    sent, execute = [], service.connection.redis.execute_command
    monkeypatch.setattr(
        service.connection.redis,
        "execute_command",
        lambda *words, **rest: sent.append(words[0]) or execute(*words, **rest),
    )
    names = [f"J{n}" for n in range(MOST + 1)]
    stored = await store_all(service, names)
    assert [job.id for job in stored] == names
    assert [command for command in sent if command != "XREAD"] == ["EVALSHA"] * 4
    for job in stored:
        assert await service.find(ADMIN, Query(parameter=("lot", job.id))) == [job]
    assert [event.number for event in await service.events.after("0-0")] == list(range(1, MOST + 3))


async def test_each_commit_of_a_batch_sees_those_before_it(tmp_path, store_at):
    async with job_service(tmp_path, store_at, stations={"cell1": {"max_orders": 2}}) as service:
        first, again, second, third = await store_all(service, "AABC")
        assert (first.id, second.id) == ("A", "B")
        assert "already a job" in str(again) and "max_orders" in str(third)
        starts = [service.call(ADMIN, Method.Start, name, once=Receipt(name, 60)) for name in "AAB"]
        started, repeated, other = await asyncio.gather(*starts)
        assert started == repeated and other.id == "B"
        assert (await service.events.last())[1] == 4


async def test_a_batch_whose_reply_is_lost_is_not_sent_again(service, monkeypatch):
    await store_all(service, "AB")
    commit = service.store._commit

    async def unanswered(*arguments):
        await commit(*arguments)
        raise ConnectionError("the reply was lost")

    monkeypatch.setattr(service.store, "_commit", unanswered)
    starts = [service.call(ADMIN, Method.Start, name) for name in "AB"]
    assert [type(error) for error in await asyncio.gather(*starts, return_exceptions=True)] == [StoreDown] * 2
    assert [job.state for job in await service.find(ADMIN, Query())] == [State.AllowedToStart] * 2
    assert (await service.events.last())[1] == 4


async def test_a_recipe_that_was_put_meanwhile_ends_the_use_of_labels(service):
    await service.call(ADMIN, Method.Store, order("A", "label"), "cell1")
    await service.connection.redis.hset(service.store.keys.recipes, "bake", "{}")
    with pytest.raises(JobError, match="there is no recipe 'label'"):
        await service.call(ADMIN, Method.Start, "A")


async def test_a_caller_who_gives_up_takes_only_its_own_request_along():
    sent, arrived, dropped = [], asyncio.Event(), asyncio.Event()

    async def send(requests):
        sent.append(requests)
        arrived.set()
        try:
            await answered.wait()
        except asyncio.CancelledError:
            dropped.set()
            raise
        return requests

    batcher, answered = Batcher(send), asyncio.Event()
    early, late, patient = (asyncio.create_task(batcher.ask(name)) for name in ("early", "late", "patient"))
    await asyncio.sleep(0)
    early.cancel()
    await arrived.wait()
    late.cancel()
    answered.set()
    assert await patient == "patient" and sent == [["late", "patient"]] and not dropped.is_set()

    answered.clear()
    arrived.clear()
    alone = asyncio.create_task(batcher.ask("alone"))
    await arrived.wait()
    alone.cancel()
    await asyncio.wait_for(dropped.wait(), 30)


@pytest.mark.parametrize("unfit", [("maxmemory", 1), ("min-replicas-to-write", 1)])
async def test_the_scripts_that_read_work_on_a_server_that_takes_no_change(tmp_path, unfit):
    with RedisServer(tmp_path / "redis") as server:
        async with job_service(tmp_path, server.settings()) as service:
            [job] = await store_all(service, "A")
            server.client.config_set(*unfit)
            server.client.script_flush()
            assert [type(error) for error in await store_all(service, "BC")] == [StoreDown] * 2
            assert await service.store.get("A") == job
            assert (await service.response(ADMIN, "A")).job == job
