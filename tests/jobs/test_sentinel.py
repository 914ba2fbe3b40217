"""A master, a replica and a real Sentinel. A failover must lose nothing that was acknowledged or acted on."""

import asyncio
import signal
import subprocess
from types import SimpleNamespace

import pytest
import redis

from pipeline.jobs.api import JobError, Receipt, StoreDown
from tests.support.gateway import eventually, free_port, wait_until
from tests.support.jobs import Cell, RedisServer, order

RECIPE = {"r": "steps: {a: {do: [write: {oven.fan: 1}, wait: oven.temp > 1, write: {oven.fan: 2}]}}"}


def follow(replica, master):
    replica.client.replicaof("127.0.0.1", master.port)
    wait_until(lambda: replica.client.info("replication")["master_link_status"] == "up")


@pytest.fixture
def servers(tmp_path):
    port, config, quick = free_port(), tmp_path / "sentinel.conf", {"repl_diskless_sync_delay": 0}
    with RedisServer(tmp_path / "master", **quick) as master, RedisServer(tmp_path / "replica", **quick) as replica:
        follow(replica, master)
        lines = f"port {port}", "bind 127.0.0.1", f"sentinel monitor plant 127.0.0.1 {master.port} 1"
        config.write_text("\n".join((*lines, "sentinel down-after-milliseconds plant 2000")))
        command = ["redis-server", config, "--sentinel"]
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as sentinel:
            try:
                wait_until(lambda: knows_a_replica(port))
                settings = {"sentinels": [f"127.0.0.1:{port}"], "master": "plant"}
                yield SimpleNamespace(master=master, replica=replica, settings=settings, port=port)
            finally:
                sentinel.kill()


def knows_a_replica(port, count=1):
    try:
        with redis.Redis("127.0.0.1", port, protocol=2, retry=None) as sentinel:
            return sum(each.get("master-link-status") == "ok" for each in sentinel.sentinel_slaves("plant")) >= count
    except redis.RedisError:
        return False


async def test_no_write_leaves_and_no_order_is_acknowledged_until_a_replica_has_it(tmp_path, servers):
    master, replica = servers.master, servers.replica
    async with Cell(tmp_path, servers.settings, RECIPE, resume_within="10min") as cell:
        await cell.submit("A", "r")
        await cell.waits_on("oven.temp")
        replica.process.send_signal(signal.SIGSTOP)
        master.client.client_kill_filter(_type="replica")  # from here on, changes are the master's alone
        cell.set("oven.temp", 2)
        with pytest.raises(StoreDown, match="no replica"):
            await cell.submit("B", station="cell2")
        await eventually(lambda: "no replica" in (cell.jobs.state()["jobs"]["error"] or ""))
        assert cell.writes == [("oven.fan", 1)]

        master.kill()
        replica.process.send_signal(signal.SIGCONT)
        await eventually(replica.is_master)
        await asyncio.sleep(0.3)
        assert cell.writes == [("oven.fan", 1)]  # the new master has no replica yet
        master.options["replicaof"] = f"127.0.0.1 {replica.port}"
        master.start()
        await eventually(cell.service.follower.connected.is_set)
        await cell.reaches("A", "Ended")
    assert cell.writes == [("oven.fan", 1), ("oven.fan", 2)]


async def test_a_repeat_does_not_acknowledge_what_only_the_master_has(tmp_path, servers):
    cell = Cell(tmp_path, servers.settings | {"replica_wait": "50ms"})
    servers.replica.process.send_signal(signal.SIGSTOP)
    for once in (Receipt("1", 60), Receipt("1", 60), None):
        with pytest.raises(StoreDown, match="no replica"):
            await cell.call("Store", order("A"), station="cell1", once=once)
    assert servers.master.client.exists("ringway:v1:job:A")
    await cell.service.close()

    cell = Cell(tmp_path, servers.settings | {"replica_wait": 0})
    with pytest.raises(JobError, match="already a job"):
        await cell.call("Store", order("A"), station="cell1")
    await cell.call("Store", order("B"), station="cell1")
    await cell.service.close()


async def test_a_change_waits_for_every_replica_that_sentinel_might_promote(tmp_path, servers):
    with RedisServer(tmp_path / "favourite", replica_priority=1) as favourite:
        follow(favourite, servers.master)
        with redis.Redis("127.0.0.1", servers.port, protocol=2) as sentinel:
            sentinel.sentinel_reset("plant")  # so that it looks for replicas now
        wait_until(lambda: knows_a_replica(servers.port, 2))
        async with Cell(tmp_path, servers.settings) as cell:
            await cell.submit("A")
            favourite.process.send_signal(signal.SIGSTOP)
            with pytest.raises(StoreDown, match="only 1 of 2 replicas"):
                await cell.submit("B", station="cell2")
            await eventually(lambda: cell.service.connection._replicas == 1)  # once Sentinel has it down
            await eventually(cell.service.follower.connected.is_set)
            await cell.call("Store", order("C"), station="cell2")
