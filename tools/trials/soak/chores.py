"""What the users of a gateway do all day. Each chore checks its own outcome."""

import asyncio
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
from asyncua import Client, ua

from tests.support.gateway import PATIENCE, eventually
from tools.benchmarks.load import Load
from tools.benchmarks.servers import Server
from tools.benchmarks.subscriber import Checker, Watch, subscribe
from tools.trials.soak.far_ends import NUMBERED, FarEnds
from tools.trials.soak.screens import Screens
from tools.trials.station import ENDED, Station
from workers.modbus.simulator import ModbusSimulator

_VISITED_TAGS = 100
_OUTAGE_EVERY, _OUTAGE_SECONDS = 60, 5  # of the values that are followed to the outputs
CELL_TAGS = {
    "setpoint": {"address": "hr0", "type": "uint32", "writable": True},
    "mark": {"address": "hr2", "type": "uint32", "writable": True},
    "linked": {"address": "hr4", "type": "uint32", "writable": True},
    "sent": {"address": "hr6", "type": "uint32", "writable": True},
}
LINKED = {
    "memory": {"order": {"type": "uint32", "writable": True}},
    "links": {"cell.linked": {"expression": "order", "min_interval": "10ms"}},
}


def client_of(server: Server, session_seconds: int) -> Client:
    client = Client(server.url, timeout=PATIENCE, watchdog_intervall=PATIENCE)
    client.session_timeout = 1000 * session_seconds
    return client


class Chores:
    def __init__(
        self,
        server: Server,
        load: Load,
        config: dict[str, Any],
        cell: ModbusSimulator,
        client: Client,
        station: Station,
        far_ends: FarEnds,
        screens: Screens,
    ) -> None:
        self._server, self._load, self._config = server, load, config
        self._cell, self._client, self._station = cell, client, station
        self._far_ends, self._screens = far_ends, screens
        self._random = random.Random(0)
        self.done: Counter[str] = Counter()

    async def run(self, compress: float) -> None:
        periods = {self.visits: 120, self.writes: 10, self.links: 10, self.jobs: 120, self.reloads: 3600}  # seconds
        periods |= {self.outputs: 10, self.looks: 120}
        async with asyncio.TaskGroup() as group:
            for chore, period in periods.items():
                group.create_task(self._repeat(chore, period / compress))

    async def _repeat(self, chore: Callable[[int], Awaitable[None]], period: float) -> None:
        while True:
            await asyncio.gather(chore(self.done[chore.__name__] + 1), asyncio.sleep(period))

    async def visits(self, number: int) -> None:
        """A client subscribes and leaves. Every fourth goes without a word, and its session must time out."""
        client = client_of(self._server, session_seconds=20)
        await client.connect()
        checker = Checker(self._load, np.array(self._random.sample(range(self._load.total), _VISITED_TAGS)))
        await subscribe(client, self._server, self._load, Watch(), checker)
        await eventually(lambda: checker.seen.all() or checker.faults, what="a visitor's values")
        assert not checker.faults, checker.faults[0]
        if number % 4 == 0:
            client.disconnect_socket()
        await client.disconnect()
        self.done["visits"] += 1

    async def writes(self, number: int) -> None:
        await self._node("cell.setpoint").write_value(ua.DataValue(ua.Variant(number, ua.VariantType.UInt32)))
        self._was_written_once(0, number)
        self.done["writes"] += 1

    async def links(self, number: int) -> None:
        """A client writes a memory tag, and a link takes it to the device."""

        async def has_arrived(value: int) -> bool:
            return bool(self._cell.get(4, ">u4") == value and await self._node("_links.cell.linked.ok").read_value())

        if number == 1:
            await eventually(lambda: has_arrived(0), what="the link's first write")
            self._was_written_once(4, 0)
        await self._node("order").write_value(ua.DataValue(ua.Variant(number, ua.VariantType.UInt32)))
        await eventually(lambda: has_arrived(number), what=f"the link to write {number}")
        self._was_written_once(4, number)
        self.done["links"] += 1

    async def outputs(self, number: int) -> None:
        """A change reaches every far end once. Now and then a database is away, and the change waits in the spool."""
        outage, phase = divmod(number - 2, _OUTAGE_EVERY)
        databases = list(self._far_ends.databases.values())
        away = None if phase else databases[outage % len(databases)]
        if number == 1:
            await eventually(self._are_connected, what="the outputs")
        if away:
            await asyncio.to_thread(away.stop)
        await self._node(NUMBERED).write_value(ua.DataValue(ua.Variant(number, ua.VariantType.UInt32)))
        self._was_written_once(6, number)
        if away:
            await asyncio.sleep(_OUTAGE_SECONDS)
            await asyncio.to_thread(away.start)

        async def has_arrived() -> dict[str, list[int]] | None:
            held = await asyncio.to_thread(self._far_ends.numbers)
            return held if all(number in numbers for numbers in held.values()) else None

        await asyncio.sleep(0.5)  # each look costs the databases a connection
        for name, numbers in (await eventually(has_arrived, what=f"the outputs to send {number}")).items():
            assert numbers == list(range(1, number + 1)), f"{name} holds ... {numbers[-10:]} after {number} changes"
        self.done["outputs"] += 1

    async def looks(self, _number: int) -> None:
        """The open pages are still live."""
        await asyncio.wrap_future(self._screens.thread.submit(self._screens.look))
        self.done["looks"] += 1

    async def jobs(self, number: int) -> None:
        assert await self._station.submit(self._client, number), f"job {number} was refused"
        async with asyncio.timeout(PATIENCE):
            while await self._station.state(self._client, number) != ENDED:
                await asyncio.sleep(0.2)
        self._was_written_once(2, number)
        assert await self._station.clear(self._client, number), f"job {number} could not be cleared"
        self.done["jobs"] += 1

    async def reloads(self, number: int) -> None:
        """A device comes under a new name, and the one from the last reload goes."""
        gateway, devices = self._server.gateway, self._config["devices"]
        tags = {f"t{at}": {"address": f"hr{100 + at}", "type": "uint16"} for at in range(100)}
        spare = {f"spare{number}": devices["cell"] | {"tags": tags, "poll": "1s"}}
        self._cell.hr[100] = number % 2**16
        gateway.configure(self._config | {"devices": devices | spare})
        reloaded = await asyncio.to_thread(gateway.command, "reload")
        assert reloaded.returncode == 0, reloaded.stderr

        async def is_served() -> bool:
            read = await self._node(f"spare{number}.t0").read_data_value(raise_on_bad_status=False)
            return read.Value.Value == number % 2**16

        await eventually(is_served, what="the reloaded device")
        self.done["reloads"] += 1

    def _are_connected(self) -> bool:
        outputs = self._server.gateway.state().get("outputs")
        return bool(outputs) and all(output["connected"] for output in outputs)

    def _was_written_once(self, address: int, number: int) -> None:
        written = [write for write in self._cell.writes if write.address == address]
        assert [write.values for write in written] == [list(divmod(number, 2**16))], f"{number} became {written}"
        self._cell.writes.remove(written[0])
        self._cell.requests.clear()

    def _node(self, name: str) -> Any:
        return self._client.get_node(ua.NodeId(name, 2))
