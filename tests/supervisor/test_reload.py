import asyncio
import signal

import pytest
from asyncua import ua

from tests.support.gateway import Gateway, eventually, free_port
from tests.support.watcher import watching
from workers.modbus.simulator import ModbusSimulator


@pytest.fixture
def plc():
    with ModbusSimulator() as simulator:
        simulator.hr[:4] = 10, 11, 12, 13
        yield simulator


def device(plc, worker="modbus", **addresses):
    tags = {name: {"address": address, "type": "int16", "writable": True} for name, address in addresses.items()}
    keys = {"driver": "modbus", "host": "127.0.0.1", "port": plc.port, "poll": "50ms", "timeout": "20s"}
    return keys | {"worker": worker, "tags": tags}


async def reload(gateway, config):
    gateway.configure(config)
    return await asyncio.to_thread(gateway.command, "reload")


async def test_a_reload_applies_only_the_difference(tmp_path, plc):
    with Gateway(tmp_path, {"devices": {"d": device(plc, kept="hr0", moved="hr1", gone="hr2")}}) as gateway:
        await eventually(lambda: gateway.state()["counters"]["dispatched"] == 3)
        async with watching(gateway.url, ["d.kept", "d.moved", "d.gone"]) as watcher:
            await watcher.until("d.gone", 12)
            pids = [process.pid for process in gateway.processes()]
            config = {"devices": {"d": device(plc, new="hr2", kept="hr0", moved="hr3")}, "aliases": {"a/b": "d.kept"}}
            result = await reload(gateway, config | {"ring_size": "8MiB", "http": {"port": free_port()}})
            assert result.stdout.splitlines() == [
                "d: tag added: new",
                "d: tag removed: gone",
                "d: tag changed: moved",
                "alias added: a/b",
                "not applied until a restart: ring_size, http",
            ]
            await watcher.until("d.gone", "BadNodeIdUnknown")
            await watcher.until("d.moved", 13)
            assert [await watcher.node(name).read_value() for name in ("d.new", "a/b")] == [12, 10]
            await watcher.node("d.moved").write_value(ua.Variant(99, ua.VariantType.Int16))
            await watcher.until("d.moved", 99)
            assert plc.hr[:4].tolist() == [10, 11, 12, 99]
            assert watcher.seen["d.kept"] == [10]
        assert [process.pid for process in gateway.processes()] == pids
        assert plc.connections == 1


async def test_a_wrong_file_changes_nothing(tmp_path, plc):
    with Gateway(tmp_path, {"devices": {"d": device(plc, a="hr0")}}) as gateway:
        result = await reload(gateway, {"devices": {"d": device(plc, b="hr1", c="nonsense")}})
        assert result.returncode == 1
        assert "gateway.yaml:" in result.stderr
        assert "nonsense" in result.stderr
        gateway.process.send_signal(signal.SIGHUP)
        await eventually(lambda: gateway.log().count("not reloaded") == 2)
        async with watching(gateway.url, ["d.a"]) as watcher:
            await watcher.until("d.a", 10)


async def test_workers_come_and_go_and_a_restarted_child_gets_the_new_plan(tmp_path, plc):
    with Gateway(tmp_path, {"devices": {"d": device(plc, a="hr0")}}) as gateway:
        await eventually(lambda: gateway.state()["counters"]["dispatched"] == 1)
        old_worker = gateway.child("modbus")
        async with watching(gateway.url, ["d.a"]) as watcher:
            await watcher.until("d.a", 10)
            gateway.configure({"devices": {"d": device(plc, "own", a="hr1")}})
            gateway.process.send_signal(signal.SIGHUP)
            await watcher.until("d.a", 11)
        assert not old_worker.is_running()
        assert gateway.state()["counters"]["received"] == 2
        publisher = gateway.child("publisher")
        publisher.kill()
        await eventually(lambda: not publisher.is_running() and gateway.state()["ready"])
        async with watching(gateway.url, ["d.a"]) as watcher:
            await watcher.until("d.a", 11)


async def test_a_gateway_that_is_renamed_keeps_its_state_and_its_opc_ua_devices(tmp_path):
    upstream = {"driver": "opcua", "endpoint": f"opc.tcp://127.0.0.1:{free_port()}", "security": "none"}
    config = {"state_dir": "", "devices": {"d": upstream | {"tags": {"a": {"address": "ns=2;s=a", "type": "int16"}}}}}
    with Gateway(tmp_path, config) as gateway:
        result = await reload(gateway, config | {"name": f"{gateway.name}-new"})
    assert result.stdout.splitlines() == ["nothing changed", "not applied until a restart: name, state_dir"]
    assert len(list((tmp_path / "state").iterdir())) == 1


def test_a_reload_says_what_the_environment_of_the_gateway_decides(tmp_path):
    with Gateway(tmp_path, "log: {level: info}", env={"RINGWAY_LOG__LEVEL": "info"}) as gateway:
        del gateway.env["RINGWAY_LOG__LEVEL"]
        assert gateway.command("reload").stdout == "nothing changed\n"
        gateway.configure("log: {level: debug}")
        line = gateway.path.read_text().splitlines().index("  level: debug") + 1
        for flags in ((), ("--dry-run",)):
            told = gateway.command("reload", *flags).stdout.splitlines()[1]
            assert told == f"{gateway.path}:{line}: overridden by RINGWAY_LOG__LEVEL in the gateway's environment"
        gateway.configure("mqtt: {username: gateway, password: {env: MQP}}")
        gateway.env["MQP"] = "abc"
        refusal = gateway.command("reload").stderr
        assert "MQP is not set" in refusal
        assert "the environment that the running gateway was started with" in refusal
