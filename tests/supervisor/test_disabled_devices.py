"""`enabled: false`, and `ringway device`."""

import json

import pytest
from asyncua import ua
from asyncua.sync import Client

from pipeline.config.disabled import COPY_FILE, DISABLED_FILE, DisabledDevices
from pipeline.config.load import load_plan
from pipeline.model import status
from pipeline.observe.client import StateClient
from pipeline.observe.metrics import METRICS
from tests.support.gateway import Gateway, wait_until
from workers.cip.simulator.project import Project
from workers.cip.simulator.server import LogixSimulator
from workers.modbus.simulator import ModbusSimulator


def press(plc, **keys):
    tags = {"speed": {"address": "hr0", "type": "int16", "writable": True, "invalid": [-32768]}}
    return {
        "driver": "modbus",
        "host": "127.0.0.1",
        "port": plc.port,
        "poll": "20ms",
        "timeout": "20s",
        "tags": tags,
    } | keys


def statuses(gateway):
    with StateClient(gateway.state_dir / "control.sock") as client:
        return {entry["tag"]: entry["status"] for entry in client.entries()}


def await_status(gateway, tag, code):
    wait_until(lambda: statuses(gateway)[tag] == code)


def switch(gateway, verb, name):
    return gateway.command("device", verb, "CONFIG", name)


def stays_quiet(quiet, busy):
    """Over as long as the other takes for ten polls."""
    before, polls = (quiet.connections, len(quiet.requests)), len(busy.requests)
    wait_until(lambda: len(busy.requests) > polls + 10)
    return before == (quiet.connections, len(quiet.requests))


@pytest.fixture
def plcs():
    with ModbusSimulator() as one, ModbusSimulator() as other:
        yield one, other


def test_a_disabled_device_gets_no_traffic_is_not_down_and_stays_so_across_restarts(tmp_path, plcs):
    one, other = plcs
    logic = {
        "calculated": {"twice": {"expression": "speed * 2"}},
        "alarms": {"lost": {"when": "not _status.connected"}},
    }
    gateway = Gateway(tmp_path, {"devices": {"one": press(one, **logic), "other": press(other)}})
    with gateway:
        await_status(gateway, "one.twice", status.GOOD)
        assert not stays_quiet(one, other)
        assert switch(gateway, "disable", "one").stdout == "one is now disabled\n"
        assert statuses(gateway)["one.speed"] == statuses(gateway)["one.twice"] == status.BAD_OUT_OF_SERVICE
        wait_until(lambda: not one.clients)
        with Client(gateway.url) as client:
            assert client.get_node(ua.ObjectIds.Server_ServiceLevel).read_value() == 255
            with pytest.raises(ua.uaerrors.BadOutOfService):
                client.get_node("ns=2;s=one.speed").write_value(ua.DataValue(ua.Variant(5, ua.VariantType.Int16)))
        assert (
            "out of service" in gateway.command("write", "--config", "CONFIG", "--device", "one", "speed", "5").stderr
        )
        assert gateway.command("reload").stdout == "nothing changed\n"
        gateway.child("publisher").kill()
        wait_until(lambda: gateway.state()["ready"] and gateway.state()["processes"][1]["restarts"])
        await_status(gateway, "one.speed", status.BAD_OUT_OF_SERVICE)
        assert stays_quiet(one, other) and other.connections == 1
    connections = one.connections
    with gateway:
        await_status(gateway, "other.speed", status.GOOD)
        assert stays_quiet(one, other) and one.connections == connections
        state = gateway.state()
        assert [(it["state"], it["bad"]) for it in state["devices"]] == [("disabled", 0), ("up", 0)] and state["ready"]
        samples = {metric.name: list(metric.samples(state)) for metric in METRICS}
        assert samples["bad_tags"] == [({}, 0)]
        assert "did you mean 'one'" in switch(gateway, "enable", "onr").stderr
        assert switch(gateway, "enable", "one").returncode == 0
        await_status(gateway, "one.twice", status.GOOD)
        one.hr[0] = 0x8000
        await_status(gateway, "one.speed", status.BAD_NO_DATA)
    assert not one.writes
    assert gateway.log().count("disable device") == 1 and gateway.log().count("enable device") == 2


def test_the_config_disables_and_so_does_a_command_while_the_gateway_is_stopped(tmp_path, plcs):
    one, other = plcs
    gateway = Gateway(tmp_path, {"devices": {"one": press(one, enabled=False), "other": press(other)}})
    assert "`enabled: false`" in switch(gateway, "enable", "one").stderr
    assert "not running" in switch(gateway, "disable", "other").stdout
    assert "other is out of service" in gateway.command("check").stdout
    with gateway:
        assert set(statuses(gateway).values()) == {status.BAD_OUT_OF_SERVICE}
        assert "worker" not in [process["role"] for process in gateway.state()["processes"]]
        gateway.configure({"devices": {"one": press(one), "other": press(other)}})
        assert gateway.command("reload").stdout == "device enabled: one\n"
        await_status(gateway, "one.speed", status.GOOD)
        assert other.connections == 0
    assert gateway.log().count("disable device") == 1
    assert json.loads((gateway.state_dir / DISABLED_FILE).read_text())["unaudited"] == []


def test_several_devices_are_switched_together_or_not_at_all(tmp_path, plcs):
    one, other = plcs
    with Gateway(tmp_path, {"devices": {"one": press(one), "other": press(other)}}) as gateway:
        assert "nothing has changed" in gateway.command("device", "disable", "CONFIG", "one", "othr").stderr
        assert not stays_quiet(one, other)
        result = gateway.command("device", "disable", "CONFIG", "one", "other", "one")
        assert result.stdout == "one is now disabled\nother is now disabled\n"
        assert set(statuses(gateway).values()) == {status.BAD_OUT_OF_SERVICE}
    assert DisabledDevices(gateway.state_dir).names() == {"one", "other"}


@pytest.mark.parametrize("file", [DISABLED_FILE, COPY_FILE])
@pytest.mark.parametrize("damage", [None, lambda it: b"", lambda it: it[:30], lambda it: it.replace(b"one", b"onf")])
def test_either_copy_of_the_list_restores_the_other(tmp_path, plcs, file, damage):
    (tmp_path / "line.yaml").write_text(json.dumps({"devices": {"one": press(plcs[0]), "other": press(plcs[1])}}))
    plan = load_plan(tmp_path / "line.yaml")
    DisabledDevices.mended(plan).switch(plan, ["one"], False, "fitter", audited=True)
    whole = (path := plan.settings.state_dir / file).read_bytes()
    path.write_bytes(damage(whole)) if damage else path.unlink()
    assert DisabledDevices(plan.settings.state_dir).names() == DisabledDevices.mended(plan).names() == {"one"}
    assert path.read_bytes() == whole


def test_a_newer_list_is_refused_and_with_no_whole_copy_no_link_writes(tmp_path, plcs):
    one, other = plcs
    devices = {"one": press(one, links={"speed": "7"}), "other": press(other), "spare": press(one, enabled=False)}
    gateway = Gateway(tmp_path, {"devices": devices})
    gateway.state_dir.mkdir()
    (gateway.state_dir / DISABLED_FILE).write_text('{"format": 2}')
    assert "newer Ringway" in gateway.command("run").stderr
    for file in (DISABLED_FILE, COPY_FILE):
        (gateway.state_dir / file).write_text('{"format": 1, "disa')
    with gateway:
        assert "every device is out of service" in gateway.log()
        assert switch(gateway, "enable", "other").returncode == 0
        assert stays_quiet(one, other) and not one.connections
        assert "no device matches" in switch(gateway, "enable", "x*").stderr
        assert switch(gateway, "enable", "*").stdout == "one is now enabled\nother was already enabled\n"
        wait_until(lambda: one.hr[0] == 7)
    assert f"{DISABLED_FILE}.damaged-1 was damaged" in gateway.command("doctor").stdout


def test_doctor_leaves_a_disabled_device_alone_while_the_gateway_is_stopped(tmp_path, plcs):
    one, other = plcs
    gateway = Gateway(tmp_path, {"devices": {"one": press(one), "other": press(other)}})
    switch(gateway, "disable", "one")
    gateway.command("doctor")
    assert other.connections and not one.connections


def test_mirrored_tags_are_amended_and_stay_while_their_device_is_disabled(tmp_path):
    with LogixSimulator(Project({"Count": "DINT", "Level": "DINT", "Run": "BOOL"}, {})) as plc:
        keys = {"driver": "cip", "host": plc.host, "port": plc.port, "poll": "50ms", "timeout": "30s", "mirror": "*"}
        keys |= {"defaults": {"invalid": [0]}, "tags": {"Level": {"invalid": []}, "Gone": {"unit": "m"}}}
        with Gateway(tmp_path, {"devices": {"plc": keys}}) as gateway:

            def are(*codes):
                return tuple(map(statuses(gateway).get, ("plc.Count", "plc.Level", "plc.Run"))) == codes

            wait_until(lambda: are(status.BAD_NO_DATA, status.GOOD, status.GOOD))
            switch(gateway, "disable", "plc")
            assert gateway.command("reload").stdout == "nothing changed\n"
            assert are(*[status.BAD_OUT_OF_SERVICE] * 3)
            switch(gateway, "enable", "plc")
            wait_until(lambda: are(status.BAD_NO_DATA, status.GOOD, status.GOOD))
    assert "no tag that 'Gone' could amend" in gateway.log()


def test_a_subscriber_and_an_alarm_go_straight_to_out_of_service(tmp_path, plcs):
    class Heard(list):
        def datachange_notification(self, _node, _value, data):
            self.append(data.monitored_item.Value.StatusCode.value)

    device, heard = press(plcs[0], alarms={"still": {"when": "speed == 0"}}), Heard()
    with Gateway(tmp_path, {"devices": {"one": device}}) as gateway, Client(gateway.url) as client:
        wait_until(lambda: gateway.state()["alarms"]["active"])
        subscription = client.create_subscription(50, heard)
        subscription.subscribe_data_change(client.get_node("ns=2;s=one.speed"), queuesize=10, sampling_interval=0)
        wait_until(lambda: heard)
        switch(gateway, "disable", "one")
        wait_until(lambda: status.BAD_OUT_OF_SERVICE in heard and not gateway.state()["alarms"]["active"])
        assert heard == [status.GOOD, status.BAD_OUT_OF_SERVICE]
    assert gateway.log().count("alarm one.still") == 2, gateway.log()
