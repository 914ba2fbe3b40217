"""The cost of a job write as the store and its watchers grow, and its rate beside bare Redis."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from operator import truediv
from statistics import median

import uvloop

from pipeline.jobs.api import JobService, Method, Query
from tests.support.gateway import eventually
from tests.support.jobs import ADMIN, RedisServer, job_service, order
from tools.benchmarks.harness import Bench, Row

_CYCLE = Method.Start, Method.RevokeStart
_CYCLES_IN_A_TURN = 5
_CLIENTS = 16
_ORIGINALS = 100

# KEYS: a job, then its indexes. ARGV: its id, and how many copies to make.
_COPY = """
local job, rev = unpack(redis.call('HMGET', KEYS[1], 'job', 'rev'))
for copy = 1, tonumber(ARGV[2]) do
    local id = ARGV[1] .. '-' .. copy
    local text = string.gsub(job, '"' .. ARGV[1] .. '"', '"' .. id .. '"')
    redis.call('HSET', KEYS[1] .. '-' .. copy, 'job', text, 'rev', rev)
    for i = 2, #KEYS do redis.call('ZADD', KEYS[i], redis.call('ZSCORE', KEYS[i], ARGV[1]) + copy, id) end
end
"""


def run(bench: Bench) -> Iterator[Row]:
    yield from uvloop.run(_measure(bench))


@asynccontextmanager
async def _store(bench: Bench, jobs: int, watchers: int) -> AsyncIterator[JobService]:
    directory = bench.directory()
    with RedisServer(directory, appendonly="no") as server:
        async with job_service(directory, server.settings()) as service:
            for client in range(_CLIENTS):  # before the copies, which take the station past its `max_orders`
                await service.call(ADMIN, Method.Store, order(f"moving{client}", "bake", size=0), "cell1")
            await _fill(service, jobs)
            server.client.config_set("appendonly", "yes")
            rewriting = "aof_rewrite_in_progress", "aof_rewrite_scheduled"
            await eventually(lambda: not any(map(server.client.info("persistence").get, rewriting)))
            live = [service.watch(ADMIN, Query(parameter=("lot", str(n))), lambda _: None) for n in range(watchers)]
            await eventually(lambda: all(query.settled for query in live))
            yield service


async def _fill(service: JobService, count: int) -> None:
    """A hundred jobs are stored in the ordinary way, and Redis itself copies them to make up the rest."""
    store, copies = service.store, count // _ORIGINALS - 1
    orders = [order(f"J{n}", "bake", size=n) for n in range(_ORIGINALS)]
    for job in [await service.call(ADMIN, Method.Store, one, "cell1") for one in orders]:
        indexes = [key for key, _, _ in store._entries(job, 0)]
        await service.connection.redis.eval(_COPY, 1 + len(indexes), store.keys.job(job.id), *indexes, job.id, copies)
    assert await service.connection.redis.zcard(store.keys.unfinished("cell1")) == count + _CLIENTS
    like_the_last = await service.find(ADMIN, Query(parameter=("size", str(_ORIGINALS - 1))))
    assert len({job.id for job in like_the_last}) == copies + 1


async def _cycle(service: JobService, client: int) -> None:
    for method in _CYCLE:
        await service.call(ADMIN, method, f"moving{client}")


async def _bare_cycle(service: JobService, client: int) -> None:
    """What a direct user would do: the record, its index and an event in one transaction."""
    for state in (2, 1):
        transaction = service.connection.redis.pipeline().hset(f"bare:{client}", "state", state)
        transaction.zrem(f"bare:state:{3 - state}", client).zadd(f"bare:state:{state}", {client: 0})
        await transaction.xadd("bare:events", {"job": client, "state": state}).execute()


async def _rate(cycle, service: JobService, clients: int, cycles: int) -> float:
    async def work(client: int) -> None:
        for _ in range(cycles):
            await cycle(service, client)

    began = time.perf_counter()
    await asyncio.gather(*map(work, range(clients)))
    return clients * cycles * len(_CYCLE) / (time.perf_counter() - began)


async def _in_turns(cases: list[tuple], clients: int, rounds: int) -> list[list[float]]:
    """Each case's rate in each round. Turns are short and their order rotates, so a slow disk falls on all alike."""
    rates: list[list[float]] = [[] for _ in cases]
    for first in range(rounds):
        for at in range(first, first + len(cases)):
            rates[at % len(cases)].append(await _rate(*cases[at % len(cases)], clients, _CYCLES_IN_A_TURN))
    return rates


async def _measure(bench: Bench) -> list[Row]:
    many, watchers, rounds = bench.size(100_000, 300), bench.size(1000, 10), bench.size(90, 2)
    async with AsyncExitStack() as stack:
        sizes = (many, 1), (100, 1), (100, watchers)
        services = [await stack.enter_async_context(_store(bench, *size)) for size in sizes]
        large, small, watched = await _in_turns([(_cycle, service) for service in services], 1, rounds)
        rows = [
            Row(f"Job write: time with {measure}", "×", median(map(truediv, small, rates)), target=1.25)
            for measure, rates in (
                (f"{many:,} stored jobs over time with 100", large),
                (f"{watchers:,} unrelated watchers over time with 1", watched),
            )
        ]
        for clients, target in ((1, None), (_CLIENTS, 0.6)):
            cases = [(_cycle, services[1]), (_bare_cycle, services[1])]
            ours, bare = map(median, await _in_turns(cases, clients, max(1, rounds // 3)))
            measure = f"Job transitions, {clients} at a time, fsync always"
            rows.append(Row(measure, "/s", ours, "bare Redis", bare, target, more_is_better=True))
    return rows
