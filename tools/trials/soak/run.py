"""Starts the plant and the gateway, keeps them busy, and writes a row at a time."""

import asyncio
import csv
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import uvloop
import yaml
from asyncua import ua

from tests.support.gateway import eventually, free_port
from tools.benchmarks.harness import Bench
from tools.benchmarks.load import Load
from tools.benchmarks.servers import Server, plant, ringway
from tools.benchmarks.subscriber import DATA_CHANGE, Checker, Watch, subscribe
from tools.trials.soak.chores import CELL_TAGS, LINKED, Chores, client_of
from tools.trials.soak.far_ends import FarEnds
from tools.trials.soak.plot import plot
from tools.trials.soak.screens import Screens
from tools.trials.soak.verdict import Row, row_failures, trend_failures
from tools.trials.station import RECIPE, Station
from workers.modbus.simulator import ModbusSimulator

_CHORES = Row._fields[Row._fields.index("visits") :]


@dataclass
class Soak:
    directory: Path
    load: Load
    seconds: float
    compress: float = 1.0  # how many times more often the chores are done
    row_seconds: float = 60.0
    rows: list[Row] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def run(self) -> None:
        """It ends early at the first failure."""
        bench, recipe = Bench(self.directory, smoke=False), self.directory / "mark.yaml"
        recipe.write_text(RECIPE % "cell.mark")
        with (
            plant(bench, self.load) as ports,
            ModbusSimulator() as cell,
            ExitStack() as stack,
            mock.patch.dict(ua.extension_objects_by_typeid),
        ):
            del ua.extension_objects_by_typeid[DATA_CHANGE]  # the checker decodes these, at a fraction of the cost
            # A simulator on a busy machine may be slow, which is no fault of the gateway.
            keys = {"driver": "modbus", "host": "127.0.0.1", "timeout": "10s"}
            devices = {f"d{at}": keys | {"port": port, "tags_file": f"d{at}.csv"} for at, port in enumerate(ports)}
            devices["cell"] = keys | {"port": cell.port, "tags": CELL_TAGS}
            # The event stream is bounded, and a low bound has it full before the warm-up ends.
            jobs = {"stations": {"cell": {}}, "recipes": str(recipe.resolve()), "keep_events": 100}
            far_ends, port = FarEnds(stack, self.directory), free_port()
            sections = {"devices": devices, "jobs": jobs, "outputs": far_ends.outputs(), "http": {"port": port}}
            with (
                ringway(bench, self.load, ports, sections | LINKED) as server,
                Screens().opened(server.gateway.state_dir, port) as screens,
            ):
                try:
                    uvloop.run(self._serve(server, cell, far_ends, screens))
                except* Exception as errors:
                    self.failures += map(repr, errors.exceptions)
        if self.rows:
            self.failures += trend_failures(self.rows)

    async def _serve(self, server: Server, cell: ModbusSimulator, far_ends: FarEnds, screens: Screens) -> None:
        gateway, checker = server.gateway, Checker(self.load, np.arange(self.load.total))
        await eventually(lambda: gateway.state().get("jobs", {}).get("connected"), what="the job store")
        async with client_of(server, 600) as subscriber, client_of(server, 600) as user:
            config = yaml.safe_load(gateway.path.read_text())
            station = await Station.find(user, "cell")
            chores = Chores(server, self.load, config, cell, user, station, far_ends, screens)
            await subscribe(subscriber, server, self.load, Watch(queue_size=10), checker)
            await eventually(lambda: checker.seen.all() or checker.faults, what="the first values")
            busy = asyncio.create_task(chores.run(self.compress))
            try:
                await self._record(server, checker, chores, busy)
            finally:
                busy.cancel()
                await asyncio.wait([busy])

    async def _record(self, server: Server, checker: Checker, chores: Chores, busy: asyncio.Task[None]) -> None:
        started, checked = time.monotonic(), checker.received
        offered = self._offered(await asyncio.to_thread(server.gateway.state))
        with (self.directory / "soak.csv").open("w", newline="", buffering=1) as file:
            table = csv.writer(file)
            table.writerow(Row._fields)
            while not self.failures and len(self.rows) * self.row_seconds < self.seconds:
                due = started + (len(self.rows) + 1) * self.row_seconds
                await asyncio.wait([busy], timeout=max(due - time.monotonic(), self.row_seconds / 2))
                if busy.done():
                    busy.result()
                state, processes = await asyncio.to_thread(server.gateway.state), server.gateway.processes()
                memory = [process.memory_info() for process in processes]
                row = Row(
                    round(time.monotonic() - started, 1),
                    *(state["counters"][name] for name in ("received", "dispatched", "dropped", "in_flight")),
                    round(sum(each.rss - each.shared for each in memory) / 1e6, 3),
                    round(sum(each.shared for each in memory) / 1e6, 3),
                    sum(process.num_fds() for process in processes),
                    sum(process["restarts"] for process in state["processes"]),
                    sum(output[name] for output in state["outputs"] for name in ("lost", "gaps", "set_aside")),
                    self._offered(state) - offered,
                    checker.received - checked,
                    *(chores.done[name] for name in _CHORES),
                )
                self.failures += [*checker.faults[:3], *row_failures(row, self.rows[-1] if self.rows else None)]
                checker.delays.clear()
                self.rows.append(row)
                table.writerow(row)
                if len(self.rows) > 1:
                    (self.directory / "soak.svg").write_text(plot(self.rows))

    def _offered(self, state: dict[str, Any]) -> int:
        names = {f"d{at}" for at in range(self.load.devices)}
        return sum(device["values"] for device in state["devices"] if device["name"] in names)
