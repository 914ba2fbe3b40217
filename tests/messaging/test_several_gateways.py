"""Gateways that share a broker and a Redis, and a Redis that fails over."""

import subprocess
from collections import Counter
from contextlib import ExitStack, suppress

import psutil
import redis

from tests.support.gateway import Gateway, free_port, wait_until
from tests.support.jobs import RedisServer
from tests.support.messaging import Mosquitto, Peer, oven, wait_online
from workers.modbus.simulator import ModbusSimulator

EVENTS = "plant/cell1/jobs/events"
COMMANDS = {"accept": ["jobs", "writes", "reads"], "role": "write"}


def test_two_gateways_share_a_thousand_commands_while_one_is_killed(tmp_path):
    with ExitStack() as stack:
        device, broker = stack.enter_context(ModbusSimulator()), stack.enter_context(Mosquitto(tmp_path / "broker"))
        store = stack.enter_context(RedisServer(tmp_path / "redis", appendfsync="no"))
        config = {
            "devices": {"oven": oven(device)},
            "jobs": {"stations": {"cell1": {}}, "redis": store.settings()},
            "mqtt": {"port": broker.port, "prefix": "plant", "group": "line", "commands": COMMANDS},
        }
        peer = stack.enter_context(Peer(broker.port, EVENTS, "plant/oven/data"))
        doomed, survivor = (stack.enter_context(Gateway(tmp_path / name, config)) for name in "ab")
        for gateway in (doomed, survivor):
            wait_online(gateway)
        wait_until(lambda: len({it.attributes["source"] for it in peer.on("plant/oven/data")}) == 2)
        victims, stores, writes = doomed.processes(), [], {}

        def send(numbers):
            for number in numbers:
                stores.append(peer.send("plant/cell1/commands", "ringway.job.store", {"order": {"id": f"J{number}"}}))
                body = {"values": {"oven.setpoint": number}}
                writes[number] = peer.send("plant/oven/commands", "ringway.tags.write", body)
                if number % 2:  # or the broker's turns would give one gateway all the writes
                    peer.send("plant/commands", "ringway.tags.read", {"tags": []})

        send(range(400))
        wait_until(lambda: len(peer.replies) > 100)
        for process in victims:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        send(range(400, 500))

        assert [peer.reply(key)["job"]["id"] for key in stores] == [f"J{number}" for number in range(500)]
        answers = {number: peer.reply(key) for number, key in writes.items()}
        unknown = {number for number, answer in answers.items() if "error" in answer}
        assert len(unknown) <= 1 and all(answers[number]["error"]["code"] == "outcome_unknown" for number in unknown)
        made = Counter(write.values[0] for write in device.writes)
        assert set(made.values()) == {1} and made.keys() | unknown == set(range(500))
        assert len({reply.attributes["source"] for reply in peer.replies.values()}) == 2
        wait_until(lambda: len({heard.attributes["id"] for heard in peer.on(EVENTS)}) == 500)
        assert list(dict.fromkeys(heard.data["number"] for heard in peer.on(EVENTS))) == list(range(1, 501))

        doomed.start()
        wait_online(doomed)
        read = "plant/commands", "ringway.tags.read", {"tags": []}
        wait_until(lambda: peer.ask(*read) and doomed.state()["mqtt"]["bindings"][1]["received"])


def start_sentinel(stack, directory, master):
    port = free_port()
    directory.mkdir()
    lines = [f"port {port}", "bind 127.0.0.1", f"sentinel monitor plant 127.0.0.1 {master.port} 2"]
    lines += ["sentinel down-after-milliseconds plant 1500", "sentinel failover-timeout plant 3000"]
    (directory / "sentinel.conf").write_text("\n".join(lines))
    command = ["redis-server", directory / "sentinel.conf", "--sentinel"]
    stack.callback(stack.enter_context(subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL)).kill)
    return port


def knows_the_set(port):
    with suppress(redis.RedisError), redis.Redis("127.0.0.1", port, protocol=2, retry=None) as sentinel:
        known = sentinel.sentinel_master("plant")
        return known["num-slaves"] == 1 and known["num-other-sentinels"] == 2


def test_a_job_finishes_across_a_sentinel_failover(tmp_path):
    (tmp_path / "bake.yaml").write_text(
        "steps: {a: {do: [write: {oven.setpoint: 1}, wait: oven.temp > 50, write: {oven.setpoint: 2}]}}"
    )
    with ExitStack() as stack:
        device, broker = stack.enter_context(ModbusSimulator()), stack.enter_context(Mosquitto(tmp_path / "broker"))
        master = stack.enter_context(RedisServer(tmp_path / "master", repl_diskless_sync_delay=0))
        replica = stack.enter_context(RedisServer(tmp_path / "replica", repl_diskless_sync_delay=0))
        replica.client.replicaof("127.0.0.1", master.port)
        wait_until(lambda: replica.client.info("replication")["master_link_status"] == "up")
        ports = [start_sentinel(stack, tmp_path / f"sentinel{number}", master) for number in range(3)]
        store = {"sentinels": [f"127.0.0.1:{port}" for port in ports], "master": "plant", "replica_wait": "1s"}
        config = {
            "devices": {"oven": oven(device)},
            "jobs": {"stations": {"cell1": {}}, "recipes": ["bake.yaml"], "redis": store},
            "mqtt": {"port": broker.port, "prefix": "plant", "commands": COMMANDS},
        }
        peer = stack.enter_context(Peer(broker.port, EVENTS, "plant/oven/data"))
        wait_online(stack.enter_context(Gateway(tmp_path, config)))
        wait_until(lambda: all(map(knows_the_set, ports)) and peer.on("plant/oven/data"))
        order = "plant/cell1/commands", "ringway.job.store_and_start", {"order": {"id": "A", "work_master": "bake"}}
        first = peer.ask(*order, "order-1")
        wait_until(lambda: device.writes)

        master.kill()
        wait_until(replica.is_master)
        master.options["replicaof"] = f"127.0.0.1 {replica.port}"
        master.start()
        device.hr[0] = 600
        assert peer.ask(*order, "order-1") == first
        [job] = wait_until(lambda: [it.data["job"] for it in peer.on(EVENTS) if it.data["job"]["state"] == "Ended"][:1])
        assert job["result"] == "successful"
        assert [write.values[0] for write in device.writes] == [1, 2]
        assert replica.is_master()
