"""A real far end for each kind of output."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tests.support.databases import InfluxDB, Postgres
from tests.support.messaging import Mosquitto, Peer
from tests.support.sparkplug_host import StrictHost

NUMBERED = "cell.sent"  # counts up from 0, so a far end must hold every number once
_TAGS = ["d0.t???", NUMBERED]
_DATABASE, _HOST_ID = "plant", "scada"


class FarEnds:
    def __init__(self, stack: ExitStack, directory: Path) -> None:
        self._broker = stack.enter_context(Mosquitto(directory / "broker"))
        self._subscriber = stack.enter_context(Peer(self._broker.port, NUMBERED))
        self._host = stack.enter_context(StrictHost(self._broker.port, _HOST_ID, _HOST_ID))
        self.databases = {"postgres": stack.enter_context(Postgres()), "influx": stack.enter_context(InfluxDB())}
        for server in self.databases.values():
            server.create(_DATABASE)

    def outputs(self) -> dict[str, Any]:
        broker = {"host": "127.0.0.1", "port": self._broker.port}
        outputs = {name: server.keys(_DATABASE) for name, server in self.databases.items()}
        outputs["mqtt"] = broker | {"type": "mqtt"}
        outputs["sparkplug"] = broker | {"type": "sparkplug", "group": "plant", "primary_host": _HOST_ID}
        return {name: keys | {"tags": _TAGS} for name, keys in outputs.items()}

    def numbers(self) -> dict[str, list[int]]:
        """What each far end has of the numbered tag, past its first value."""
        assert not self._host.broken, self._host.broken[0]
        held = {
            name: [value for _, value, _, _ in server.series(_DATABASE, NUMBERED)]
            for name, server in self.databases.items()
        }
        held["mqtt"] = [heard.data["value"] for heard in list(self._subscriber.heard)]
        held["sparkplug"] = self._host.values(NUMBERED.replace(".", "/"))
        self._forget_the_load()
        return {name: [value for value in values if value] for name, values in held.items()}

    def _forget_the_load(self) -> None:
        """The host notes every value, which would not fit in memory for a day."""
        self._host.messages.clear()
        for metric, samples in list(self._host.rules.samples.items()):
            if metric != NUMBERED.replace(".", "/"):
                samples.clear()
