"""The commands, each from its start to its end."""

import json
import subprocess

from tests.support.gateway import RINGWAY, Gateway, ringway
from tools.benchmarks.calls.stopwatch import Stopwatch
from tools.benchmarks.features.brewery import DAY, FLOW, Brewery


def run(plant: Brewery, watch: Stopwatch) -> None:
    gateway, tank, some = plant.gateway, plant.tanks[-1], " ".join(plant.tanks[: plant.share(10)])

    def timed(name: str, words: str, on: Gateway = gateway) -> str:
        with watch(name):
            result = ringway(*(on.path if word == "CONFIG" else word for word in words.split()))
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    assert timed("`check`", "check CONFIG") and timed("`top --once`", "top --once CONFIG")
    assert timed("`alarms list` of 1,200", "alarms list CONFIG --all").count("\n") > 3 * len(plant.tanks)
    assert tank in timed("`alarms ack` of 400", "alarms ack CONFIG *")
    assert tank in timed("`alarms shelve` of 400", "alarms shelve CONFIG *.warm --for 1h")
    assert tank in timed("`alarms log`", "alarms log CONFIG --since 1h")

    days, rows = plant.share(3 * DAY), 1000 * len(plant.tanks)
    assert timed("`history` of 3 days of a 1 s tag", f"history CONFIG {FLOW} --since {days}s").count("\n") > days / 2
    assert timed("`history` of a day of 400 tags", "history CONFIG *.Jacket.Temp --since 1d").count("\n") > rows
    for name, options in (("`--every 1m`", "1m"), ("`--every 1h`, averages", "1h --aggregate average")):
        assert tank in timed(f"The same with {name}", f"history CONFIG *.Jacket.Temp --since 1d --every {options}")

    for action in ("disable", "enable"):
        assert f"now {action}d" in timed(f"`device {action}`", f"device {action} CONFIG {tank}")
    for action in ("disable", "enable"):
        assert f"now {action}d" in timed(f"`device {action}` of 10", f"device {action} CONFIG {some}")
    with watch("`trace`, until its first frame"):
        _trace(gateway)

    assert "nothing" in timed("`reload --dry-run`", "reload CONFIG --dry-run")
    plant.config["templates"]["tank"]["alarms"]["warm"]["high"] = 35
    gateway.configure(plant.config)
    assert "warm" in timed("`reload` of a template's alarm", "reload CONFIG")
    plant.config["templates"]["tank"]["tags"] = {"Jacket.Level": {"address": "hr206", "type": "uint16"}}
    gateway.configure(plant.config)
    assert "added" in timed("`reload` of one more tag in a template", "reload CONFIG")
    plant.settle()

    timed("`backup`", f"backup CONFIG {plant.spare}/saved.tar.gz")
    fresh = Gateway(plant.spare / "restored")
    fresh.path.unlink()
    assert "restored" in timed("`restore`", f"restore CONFIG {plant.spare}/saved.tar.gz", fresh)
    _exports(plant)
    assert tank in timed("`import` of a KEPServerEX project of 40,000 tags", f"import {plant.spare}/project.json")
    assert timed("`import` of an `.sdf` table of 40,000", f"import {plant.spare}/symbols.sdf").count("\n") > 100


def _trace(gateway: Gateway) -> None:
    with subprocess.Popen([RINGWAY, "trace", gateway.path, "trip", "--json"], stdout=subprocess.PIPE) as tracing:
        try:
            assert any(json.loads(line).get("hex") for line in tracing.stdout)
        finally:
            tracing.terminate()


def _exports(plant: Brewery) -> None:
    tags = [{"ALLTYPES_NAME": f"T{n}", "TAG_ADDRESS": str(400001 + n), "TAG_DATA_TYPE": 5} for n in range(100)]
    devices = [
        {"ALLTYPES_NAME": tank, "DEVICE_ID_STRING": f"<{tank}.example.com>.1", "tags": tags} for tank in plant.tanks
    ]
    channel = {"ALLTYPES_NAME": "Cellars", "MULTIPLE_TYPES_DEVICE_DRIVER": "Modbus TCP/IP Ethernet", "devices": devices}
    (plant.spare / "project.json").write_text(json.dumps({"project": {"channels": [channel]}}))
    line = '"S{0}","%M{1}.{2}","Bool","True","True","False","Switch {0}","","True"\n'
    (plant.spare / "symbols.sdf").write_text("".join(line.format(n, *divmod(n, 8)) for n in range(plant.share(40_000))))
