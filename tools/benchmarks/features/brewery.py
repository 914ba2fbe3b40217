"""A gateway of many like devices from one template, with its own logic, four outputs and three days of history."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pipeline.history.writer import Writer
from pipeline.model.access import Role
from pipeline.model.batch import Batch
from pipeline.model.types import DataType, to_bits
from tests.support.databases import InfluxDB, Postgres
from tests.support.gateway import Gateway, free_port, wait_until
from tests.support.history import kept, write
from tests.support.http_api import Client, add_user
from tests.support.messaging import Mosquitto
from tools.benchmarks.harness import Bench
from workers.modbus.simulator import ModbusSimulator

FULL = 400  # tanks
DAY = 86_400  # seconds
CELLARS, VALVES, VALVE_PARTS = 4, 20, ("Cmd.Open", "Sts.Position", "Sts.Strokes", "Cfg.Travel", "Cfg.Limit")
SETTINGS = 10  # the memory tags of a tank, each with a link to a valve
TRIP = 1000  # the register that raises the alarms, and that every tank counts
FLOW = "yard.flow"  # a tag with a stored value for each second
_RECIPE = "steps: {only: {do: [{record: {flow: yard.flow}}]}}"


@dataclass
class Brewery:
    tanks: list[str]
    cellars: list[ModbusSimulator]  # each is a Modbus gateway, with its tanks as units
    broker: Mosquitto
    far_ends: dict[str, dict]  # the outputs, which the first config does not have
    spare: Path
    http_port: int = field(default_factory=free_port)
    rpc_port: int = field(default_factory=free_port)
    gateway: Gateway = field(init=False)
    config: dict = field(init=False)

    def share(self, full: int) -> int:
        """An input that is as large for this plant as `full` is for the largest."""
        return max(1, full * len(self.tanks) // FULL)

    def valve_tags(self, full: int) -> list[str]:
        """From tank after tank."""
        return [f"{tank}.{name}" for name in _valve_tags() for tank in self.tanks][: self.share(full)]

    def settings(self) -> list[str]:
        return [f"{tank}.Recipe.Limit{number}" for tank in self.tanks for number in range(SETTINGS)]

    def client(self, user: str = "brewer") -> Client:
        return Client(self.http_port, user)

    def reload(self) -> str:
        result = self.gateway.command("reload")
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def settle(self) -> None:
        """Wait until the gateway has finished what it does in the background."""
        processes = self.gateway.processes()
        wait_until(lambda: sum(process.cpu_percent(0.05) for process in processes) < 30, 300)


@contextmanager
def brewery(bench: Bench, tanks: int) -> Iterator[Brewery]:
    with ExitStack() as running:
        cellars = [running.enter_context(ModbusSimulator(record=False)) for _ in range(CELLARS)]
        broker = running.enter_context(Mosquitto(bench.directory()))
        postgres, influx = running.enter_context(Postgres()), running.enter_context(InfluxDB())
        on_broker = {"host": "127.0.0.1", "port": broker.port}
        far_ends = {
            "MQTT": {"type": "mqtt", "tags": ["brewery/*"]} | on_broker,
            "Sparkplug": {"type": "sparkplug", "group": "brewery", "node": "cellars", "writes": ["*"]} | on_broker,
            "PostgreSQL": postgres.keys(postgres.create()) | {"exclude": ["*.Cfg.*"]},
            "InfluxDB": influx.keys(influx.create()) | {"tags": ["*.Sts.Position", "*.Jacket.*"]},
        }
        names = [f"cellar{number % CELLARS}-tank{number}" for number in range(tanks)]
        made = Brewery(names, cellars, broker, far_ends, bench.directory())
        made.config = _config(made)
        made.gateway = gateway = Gateway(bench.directory(), made.config)
        (gateway.directory / "tank.csv").write_text(_tank_tags())
        (gateway.directory / "only.yaml").write_text(_RECIPE)
        add_user(gateway.state_dir, "brewer", Role.WRITE)
        add_user(gateway.state_dir, "visitor", Role.READ, ("cellar1-*",))
        _record(gateway.state_dir / "history.sqlite", made)
        with gateway:
            wait_until(lambda: all(device["values"] for device in gateway.state()["devices"]), 300)
            made.settle()
            yield made


def _valve_tags() -> list[str]:
    return [f"Valve[{valve}].{part}" for part in VALVE_PARTS for valve in range(VALVES)]


def _tank_tags() -> str:
    lines = [f"{name},hr{n},uint16,true,,{name} of the manifold" for n, name in enumerate(_valve_tags())]
    lines += [
        "Jacket.Temp,hr200,float32,,true,",
        "Jacket.Pressure,hr202,float32,,true,",
        "Cmd.Dose,hr204,uint16,true,,",
    ]
    return "\n".join(["name,address,type,writable,history,description", *lines])


def _config(made: Brewery) -> dict:
    link = {"driver": "modbus", "host": "127.0.0.1", "timeout": "30s", "write_timeout": "60s"}
    setting = {"type": "uint16", "writable": True}
    tank = link | {"poll": "1h", "tags_file": "tank.csv", "alias": "brewery/{cellar}/{device}/{tag}"}
    tank["memory"] = {f"Recipe.Limit{n}": setting for n in range(SETTINGS)}
    tank["memory"]["Recipe.Beer"] = {"type": "string", "writable": True}
    tank["links"] = {f"Valve[{n}].Cfg.Limit": f"Recipe.Limit{n}" for n in range(SETTINGS)}
    tank["calculated"] = {
        "Shift.Trips": {"expression": "count(trip.all > 0)", "reset_on_change": "yard.order"},
        "Shift.Stopped": {"expression": "runtime(trip.all > 1) / 1h", "reset": "shift"},
        "Jacket.Fahrenheit": {"expression": "Jacket.Temp * 1.8 + 32"},
    }
    tank["alarms"] = {
        "tripped": {"when": "trip.all > 0 and Jacket.Temp >= 0", "message": "{device} stopped at {Jacket.Temp:.1f}"},
        "warm": {"value": "Jacket.Temp", "high": 30},
        "lost": {"when": "not _status.connected", "on_delay": "1min"},
    }
    trip = {"all": {"address": f"hr{TRIP}", "type": "uint16"}}
    devices = {"trip": link | {"port": made.cellars[0].port, "unit_id": 200, "poll": "50ms", "tags": trip}}
    for number, name in enumerate(made.tanks):
        place = {"port": made.cellars[number % CELLARS].port, "unit_id": 1 + number // CELLARS}
        devices[name] = {"template": "tank", "vars": {"cellar": name.partition("-")[0]}} | place
    return {
        "templates": {"tank": tank},
        "devices": devices,
        "memory": {FLOW: {"type": "float32", "history": True}, "yard.order": setting},
        "schedules": {"shift": {"at": ["06:00", "14:00", "22:00"], "timezone": "Europe/Prague"}},
        "jobs": {"recipes": ["only.yaml"], "stations": {"brewhouse": {}}},
        "http": {"port": made.http_port},
        "rpc": {"port": made.rpc_port, "anonymous": "write"},
    }


def _record(path: Path, made: Brewery) -> None:
    """Random walks over three days, stored ten minutes at a time: the jackets each minute, and the flow each second."""
    jackets = [f"{tank}.Jacket.{name}" for tank in made.tanks for name in ("Temp", "Pressure")]
    slots = np.concatenate([np.zeros(600, np.intp), np.tile(np.arange(1, len(jackets) + 1), 10)])
    seconds = np.concatenate([np.arange(600), np.repeat(np.arange(0, 600, 60), len(jackets))])
    tags, levels, random = kept(FLOW, *jackets), np.full(len(jackets) + 1, 100.0), np.random.default_rng(1)
    now = int(time.time())
    with closing(Writer(path)) as writer:
        for start in range(now - 3 * DAY, now, 600):
            levels += random.normal(size=len(levels))
            batch = Batch.null(slots, np.full(len(slots), DataType.FLOAT32, np.uint8), 0, 0)
            batch.bits[:] = to_bits((levels[slots] + random.normal(size=len(slots))).astype(np.float32))
            batch.time[:] = (start + seconds) * 10**9
            write(writer, tags, [batch])
