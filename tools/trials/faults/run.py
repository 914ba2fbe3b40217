"""Runs the faults against a gateway with busy clients, lets it recover, and gathers the evidence."""

import asyncio
import csv
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import uvloop
from asyncua import ua

from tests.support.gateway import Gateway, eventually, ringway
from tools.trials.faults.broker import COMMANDED, Broker
from tools.trials.faults.checker import Evidence, Finding, Row, check
from tools.trials.faults.clients import Clients, new_client
from tools.trials.faults.injector import Injector, schedule, stepped_clock
from tools.trials.faults.plant import Plant
from tools.trials.station import RECIPE, Station


@dataclass
class FaultRun:
    directory: Path
    seed: int
    count: int
    per_second: float
    evidence: Evidence = field(default_factory=Evidence)
    findings: list[Finding] = field(default_factory=list)
    injected: Counter[tuple[str, str]] = field(default_factory=Counter)  # by kind and target
    reads: int = 0
    clock_error: float = 0.0  # shows that the gateway's clock was stepped
    most_dropped: int = 0  # in one life of the supervisor; more than 0 shows that a ring was full

    def run(self) -> None:
        plant, broker = Plant(self.evidence, self.directory), Broker(self.directory)
        (self.directory / "mark.yaml").write_text(RECIPE % "m1.mark")
        with plant.running(), broker.running():
            # An interrupted job waits for an operator and keeps its place, so there are many places.
            jobs = {"recipes": "mark.yaml", "stations": {"cell": {"capacity": 1000, "max_orders": 65535}}}
            config = {
                "ring_size": "64KiB",
                "devices": {name: device.keys for name, device in plant.devices.items()},
                "jobs": jobs | {"keep_finished": 10**6},
                "mqtt": broker.settings(plant.watched),
            }
            gateway = Gateway(self.directory, config, stepped_clock(self.directory))
            injector = Injector(gateway, plant, broker, self.seed)
            try:
                with gateway:
                    uvloop.run(self._exercise(gateway, plant, broker, injector))
            except* Exception as errors:
                self.findings += [Finding("no recovery", repr(error)) for error in errors.exceptions]
                self.evidence.jobs_found = self.evidence.jobs_acknowledged  # nobody could look
            finally:
                injector.forget_clock()
        self.injected, self.evidence.clock_steps = injector.done, injector.clock_steps
        self._read_history(gateway)
        self.findings += check(self.evidence)

    def _read_history(self, gateway: Gateway) -> None:
        """As a user would, with the gateway stopped."""
        export, epoch = ringway("history", gateway.path, "*"), time.time() - time.monotonic()
        if export.returncode:
            self.findings.append(Finding("no history", export.stderr))
        (self.directory / "history.csv").write_text(export.stdout)
        for row in csv.DictReader(export.stdout.splitlines()):
            when, value = datetime.fromisoformat(row["time"]).timestamp() - epoch, row["value"]
            self.evidence.recorded[row["tag"]].append(Row(when, int(value) if value else None, row["status"]))

    async def _exercise(self, gateway: Gateway, plant: Plant, broker: Broker, injector: Injector) -> None:
        async with new_client(gateway.url) as client:
            station = await Station.find(client, "cell")
        setpoints = [f"{name}.setpoint" for name in plant.devices]
        clients = Clients(gateway.url, self.evidence, plant.watched, setpoints, station)
        async with asyncio.TaskGroup() as group:
            helpers = list(
                map(group.create_task, (clients.run(), broker.use(self.evidence), self._audit_counters(gateway)))
            )
            await self._all_works(plant.watched, setpoints)
            await injector.run(schedule(self.seed, self.count, self.per_second))
            await self._all_works(plant.watched, setpoints)
            for helper in helpers:
                helper.cancel()
        self.reads, self.clock_error = clients.reads, clients.clock_error
        async with new_client(gateway.url) as client:
            unasked = list(self.evidence.jobs_acknowledged)

            async def all_asked() -> bool:
                with suppress(ua.uaerrors.BadResourceUnavailable):  # a busy machine can make Redis late
                    while unasked:
                        if await station.state(client, unasked[-1]):
                            self.evidence.jobs_found.add(unasked[-1])
                        unasked.pop()
                return not unasked

            await eventually(all_asked, what="the job store")

    async def _all_works(self, watched: list[str], setpoints: list[str]) -> None:
        """Until each tag has been seen Good in each way, each device written to, and a job and a command have run."""
        evidence, start = self.evidence, time.monotonic()
        sightings = len(evidence.sightings)
        job, command = max(evidence.jobs_sent, default=0), max(evidence.commands_sent, default=0)
        wanted = {(via, tag) for via in ("read", "subscription") for tag in watched} | {("mqtt", watched[0])}

        def written() -> set[str]:
            return {each.tag for each in evidence.attempts if each.sent > start and each.outcome == "Good"}

        def seen() -> set[tuple[str, str]]:
            return {(each.via, each.tag) for each in evidence.sightings[sightings:]}

        await eventually(lambda: written() >= set(setpoints), what="a write to each device")
        try:
            await eventually(lambda: seen() >= wanted)
        except AssertionError:
            raise AssertionError(f"not seen Good: {sorted(wanted - seen())}") from None
        await eventually(lambda: any(mark.value > job for mark in evidence.written["m1.mark"]), what="a job")
        await eventually(lambda: any(mark.value > command for mark in evidence.written[COMMANDED]), what="a command")

    async def _audit_counters(self, gateway: Gateway) -> None:
        while True:
            with suppress(OSError, ValueError):  # the supervisor is away
                counters = (await asyncio.to_thread(gateway.state))["counters"]
                parts = [counters[name] for name in ("dispatched", "dropped", "in_flight")]
                if counters["received"] != sum(parts) or min(parts) < 0:
                    self.findings.append(Finding("counters", str(counters)))
                self.most_dropped = max(self.most_dropped, counters["dropped"])
            await asyncio.sleep(1)
