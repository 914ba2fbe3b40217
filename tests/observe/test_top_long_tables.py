"""`top` on more tags and alarms than it fetches at once."""

import pytest
from textual.events import Key

from pipeline.observe.client import StateClient
from pipeline.observe.top.app import WINDOW, Top
from tests.observe.test_running_gateway import screen, shows
from tests.support.gateway import Gateway, eventually, wait_until
from workers.modbus.simulator import ModbusSimulator

MANY = 2 * WINDOW + 200


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with ModbusSimulator() as plc:
        plc.holes, plc.hr[0] = {7}, 80
        tags = {f"t{number}": {"address": "hr0", "type": "int16"} for number in range(MANY)}
        tags["door"] = {"address": "hr7", "type": "int16"}
        config = {
            "devices": {"oven": {"driver": "modbus", "host": "127.0.0.1", "port": plc.port, "timeout": "20s"}},
            "alarms": {f"zone{number:04}": {"when": "oven.t0 > 50"} for number in range(MANY)},
        }
        config["devices"]["oven"]["tags"] = tags
        with Gateway(tmp_path_factory.mktemp("long"), config) as gateway:
            gateway.control = gateway.state_dir / "control.sock"
            wait_until(lambda: gateway.state().get("alarms", {}).get("active") == MANY)
            yield gateway


async def test_tags_scroll_to_their_end_and_the_bad_ones_say_why(gateway):
    app = Top(gateway.control, interval=0.2)
    async with app.run_test(size=(80, 24)) as pilot:
        await shows(app, "1 Bad", "BAD TAGS", "exception 2", "q Quit")
        await pilot.press("enter")
        await shows(app, "oven.t0 ", "1 of 1,201")
        await pilot.press("end")
        await shows(app, "oven.t1199", "oven.door", "1,201 of 1,201", "it has no such address")
        await pilot.press("s")
        await shows(app, "Filter them first")
        await pilot.press("slash", *"t77", "enter")
        await shows(app, "oven.t779", "1 of 11")
        await pilot.press("1", "b")
        await shows(app, "oven.door", "BadConfigurationError", "1 of 1 ")
        assert "oven.t0" not in screen(app)


async def test_an_alarm_far_down_is_acknowledged_and_shelved(gateway):
    def last():
        with StateClient(gateway.control) as client:
            return client.call("alarms", pattern="zone1199")["alarms"][0]

    app = Top(gateway.control, interval=0.2)
    async with app.run_test(size=(80, 24)) as pilot:
        await pilot.press("4")
        await shows(app, "1 of 1,200", "a Acknowledge")
        await pilot.press("end")
        await shows(app, "zone1199")
        await pilot.press("a")
        await shows(app, "Acknowledge zone1199?")
        await pilot.press("escape", "h", *"soon", "enter")
        await shows(app, "is not a time")
        assert not last()["acknowledged"]
        await pilot.press("a", *"seen", "enter")
        await shows(app, "zone1199: acknowledged")
        await eventually(lambda: app.query_one("#main").chosen[2].text == "active")
        await pilot.press("h", *"1h", "enter")
        await shows(app, "active, shelved")
    assert [last()[key] for key in ("acknowledged", "comment", "shelving")] == [True, "seen", "timed"]
    assert gateway.state()["alarms"]["unacknowledged"] == MANY - 1


def test_the_plain_form_has_the_causes(gateway):
    printed = gateway.command("top", "--once").stdout
    assert "oven.door  BadConfigurationError  unit 1 refuses hr7 with exception 2" in printed


async def test_keys_that_come_in_one_burst_act_in_their_order(gateway):
    app = Top(gateway.control, interval=0.2)
    async with app.run_test(size=(80, 24)):
        await shows(app, "1 Bad")
        for key in ("4", "slash", *"zone07x", "backspace", "7", "enter", "r"):
            app.post_message(Key(key, key if len(key) == 1 else None))
        await shows(app, "1 of 10 ")
        assert app.query_one("#filter").value == "zone077"
        assert screen(app).index("zone0779") < screen(app).index("zone0770")
