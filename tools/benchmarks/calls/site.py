"""A gateway unlike that of the main load: uneven devices, deep names, mixed types, and every surface."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tests.support.gateway import Gateway, free_port, wait_until
from tests.support.messaging import Mosquitto, wait_online
from tools.benchmarks.harness import Bench
from workers.modbus.simulator import ModbusSimulator

FULL = 500_000  # tags
TRIP = 60_000  # the register that raises every alarm
RECIPE = "steps: {only: {do: [{record: {level: big.t1}}]}}"
_SMALL_DEVICES = 90
_TYPES = {0: "string,16", 50: "float32[12],", 75: "float64,"}  # with the length, by the last two digits of the number


@dataclass
class Site:
    """A tenth of the tags lie side by side in the device `big`. Each of them holds the number that its name ends in."""

    tags: int
    device: ModbusSimulator
    broker: Mosquitto
    rpc_port: int = field(default_factory=free_port)
    gateway: Gateway = field(init=False)
    config: dict = field(init=False)

    def share(self, full: int) -> int:
        """An input that is as large for this site as `full` is for the largest."""
        return max(1, full * self.tags // FULL)

    @property
    def each(self) -> int:
        return max(1, self.tags // 100)

    def big(self, count: int) -> list[str]:
        return [f"big.t{number}" for number in range(count)]

    def names(self, count: int) -> list[str]:
        """Of all types, from device after device."""
        return [f"m{n % _SMALL_DEVICES}.{_deep_name(n // _SMALL_DEVICES % self.each)}" for n in range(count)]

    def write_big(self, count: int) -> None:
        lines = [f"t{n},hr{n},uint16,true,{str(n < self.share(1000)).lower()}" for n in range(count)]
        (self.gateway.directory / "big.csv").write_text("\n".join(["name,address,type,writable,history", *lines]))

    def settle(self) -> None:
        """Wait until the publisher and the forwarder have finished what they do in the background."""
        processes = [self.gateway.child(role) for role in ("publisher", "forwarder")]
        wait_until(lambda: all(process.cpu_percent(0.05) < 40 for process in processes), 300)

    def changed(self, *keys: str, to: object) -> None:
        """Edit the config file."""
        self.config = place = copy.deepcopy(self.config)
        for key in keys[:-1]:
            place = place[key]
        place[keys[-1]] = to
        self.gateway.configure(self.config)


@contextmanager
def site(bench: Bench, tags: int) -> Iterator[Site]:
    with ModbusSimulator(record=False) as device, Mosquitto(bench.directory()) as broker:
        made = Site(tags, device, broker)
        device.hr[: made.share(50_000) + 1] = range(made.share(50_000) + 1)
        device.hr[TRIP + 1 :] = 0x4141
        made.config = _config(made)
        made.gateway = gateway = Gateway(bench.directory(), made.config)
        made.write_big(made.share(50_000))
        (gateway.directory / "only.yaml").write_text(RECIPE)
        (gateway.directory / "machine.csv").write_text(_machine(made.each))
        with gateway:
            wait_online(gateway)
            wait_until(lambda: gateway.state()["counters"]["dispatched"] >= tags and not mqtt_backlog(gateway), 300)
            made.settle()
            yield made


def mqtt_backlog(gateway: Gateway) -> int:
    return gateway.state()["outputs"][0]["backlog"]


def _deep_name(number: int) -> str:
    return f"Zone{number // 500}.Drive_{number // 20 % 25}.Messwert_{number % 20}"


def _machine(count: int) -> str:
    lines = [
        f"{_deep_name(n)},hr{TRIP + 1 + n},{_TYPES.get(n % 100, 'int16,')},{'°C' * (n % 2)},Value {n} of the machine"
        for n in range(count)
    ]
    return "\n".join(["name,address,type,length,unit,description", *lines])


def _config(made: Site) -> dict:
    link = {"driver": "modbus", "host": "127.0.0.1", "port": made.device.port, "poll": "1h", "timeout": "30s"}
    link["write_timeout"] = "60s"
    devices = {"big": link | {"tags_file": "big.csv"}}
    devices["trip"] = link | {"poll": "200ms", "tags": {"all": {"address": f"hr{TRIP}", "type": "uint16"}}}
    devices |= {f"m{n}": link | {"tags_file": "machine.csv"} for n in range(_SMALL_DEVICES)}
    rules, commands = range(made.share(10_000)), {"accept": ["jobs", "writes", "reads"], "role": "write"}
    return {
        "devices": devices,
        "aliases": {f"hall/line{n // 100}/signal{n}": f"big.t{n}" for n in rules},
        "calculated": {f"sum.c{n}": {"expression": f"big.t{n} * 2 + {n}"} for n in rules},
        "alarms": {f"a{n}": {"when": f"trip.all > 0 and big.t{n} >= 0", "message": f"At {{big.t{n}}}"} for n in rules},
        "jobs": {"recipes": ["only.yaml"], "stations": {f"cell{n}": {"max_orders": 10_000} for n in range(5)}},
        "mqtt": {"port": made.broker.port, "prefix": "plant", "commands": commands},
        "rpc": {"port": made.rpc_port, "anonymous": "write"},
    }
