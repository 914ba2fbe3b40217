"""The faults. Each touches only the gateway under test and the trial's own devices and broker."""

import asyncio
import os
import random
import resource
import shlex
import shutil
import signal
import subprocess
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from pipeline.runtime.state_files import replace_file
from tests.support.gateway import Gateway, eventually
from tools.trials.faults.broker import Broker
from tools.trials.faults.checker import Change
from tools.trials.faults.plant import Plant
from workers.engine import habits

WORKERS = ("east", "west", "rtu", "s7", "cip", "focas", "opcua")
_MODBUS_TCP, _UNITS = ("m1", "m2", "m3", "m4"), ("rtu1", "rtu2")
_WITH_HABITS = (*_MODBUS_TCP, "siemens", "logix", "fanuc")
_CONNECTED = (*_WITH_HABITS, "ua")
_DEVICES = (*_CONNECTED, "rtu1")  # its proxy carries the whole serial line
_SPELLS = (1, 3, 9)
_BRIEF, _ANY = (0.1, 0.3, 0.45, 0.55, 0.7, 1.5), (0.2, 0.5, 1, 1, 2, 3, 5, 9)


class Kind(NamedTuple):
    name: str  # of the Injector's method
    targets: tuple[str, ...]
    weight: float
    seconds: tuple[float, ...] = (0,)


# The costly faults are rare, so that there is a gateway to check for most of the time.
KINDS = (
    Kind("hang_up", _DEVICES, 16),
    Kind("unplug", _DEVICES, 10, _BRIEF),
    Kind("delay", _DEVICES, 20, _BRIEF),
    Kind("delay", _DEVICES, 2, (9,)),
    Kind("truncate", _CONNECTED, 12, (0.3,)),
    Kind("truncate_and_hang_up", _DEVICES, 12, (0.3,)),
    Kind("close_idle", _WITH_HABITS, 4, _SPELLS),
    Kind("close_after_reply", (*_MODBUS_TCP, "siemens", "logix"), 4, _SPELLS),
    Kind("deaf_after_connect", _WITH_HABITS, 4, _SPELLS),
    Kind("lose_replies", (*_WITH_HABITS, *_UNITS), 8, _SPELLS),
    Kind("cut_replies", (*_WITH_HABITS, *_UNITS), 6, _BRIEF),
    Kind("reply_late", _UNITS, 4, _BRIEF),
    Kind("freeze", WORKERS, 6, _ANY),
    Kind("freeze", ("publisher",), 2.5, _ANY),
    Kind("freeze", ("redis",), 1.5, _ANY),
    Kind("freeze", ("supervisor",), 1, _ANY),
    Kind("freeze", ("broker",), 1.5, _ANY),
    Kind("kill", ("broker",), 1.5),
    Kind("kill", WORKERS, 3),
    Kind("kill", ("publisher",), 1),
    Kind("kill", ("redis",), 1.5),
    Kind("kill", ("supervisor",), 0.4),
    Kind("terminate", (*WORKERS, "publisher", "redis", "supervisor", "broker"), 2),
    Kind("fill_disk", ("supervisor",), 1.5, (0.5, 1, 3)),
    Kind("step_clock", ("clock",), 3, (1.5,)),
)


class Fault(NamedTuple):
    kind: str
    target: str
    seconds: float
    wait: float  # before the next one begins


def schedule(seed: int, count: int, per_second: float) -> Iterator[Fault]:
    """Every kind once and briefly, and then by weight."""
    chance = random.Random(seed)
    kinds = [kind._replace(seconds=(min(max(kind.seconds), 1.5),)) for kind in chance.sample(KINDS, len(KINDS))]
    kinds += chance.choices(KINDS, [kind.weight for kind in KINDS], k=count)
    for kind in kinds[:count]:
        yield Fault(kind.name, chance.choice(kind.targets), chance.choice(kind.seconds), chance.expovariate(per_second))


def stepped_clock(directory: Path) -> dict[str, str]:
    """The environment of a gateway whose wall clock, and no other, is ahead by the seconds in a file."""
    offset, redis = directory / "clock", directory / "redis-server"
    offset.write_text("+0")
    # Redis keeps the true time, because its allocator hangs under libfaketime.
    redis.write_text(f'#!/bin/sh\nexec env -u LD_PRELOAD {shlex.quote(shutil.which("redis-server"))} "$@"\n')
    redis.chmod(0o700)
    [library] = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    waits = directory / "true_waits.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", waits, Path(__file__).with_name("true_waits.c")], check=True)
    return {
        "PATH": f"{directory}:{os.environ['PATH']}",
        "LD_PRELOAD": f"{waits}:{library}",
        "FAKETIME_TIMESTAMP_FILE": str(offset),
        "FAKETIME_NO_CACHE": "1",  # or each process would see a step at a moment of its own
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "NO_FAKE_STAT": "1",
    }


class Injector:
    def __init__(self, gateway: Gateway, plant: Plant, broker: Broker, seed: int) -> None:
        self._gateway, self._plant, self._broker = gateway, plant, broker
        self._chance = random.Random(seed)
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.clock_steps: list[Change] = []
        self.done: Counter[tuple[str, str]] = Counter()

    async def run(self, faults: Iterator[Fault]) -> None:
        """Faults overlap, except those of one target."""
        with (self._gateway.directory / "faults.log").open("w", buffering=1) as self._log:
            async with asyncio.TaskGroup() as group:
                for fault in faults:
                    group.create_task(self._inject(fault))
                    await asyncio.sleep(fault.wait)

    async def _inject(self, fault: Fault) -> None:
        async with self._turns[fault.target]:
            print(f"{time.monotonic():.2f} {time.strftime('%X')}", *fault[:3], file=self._log)
            await getattr(self, fault.kind)(fault.target, fault.seconds)
            self.done[fault.kind, fault.target] += 1

    async def hang_up(self, device: str, _: float) -> None:
        self._plant.devices[device].proxy.hang_up()

    async def unplug(self, device: str, seconds: float) -> None:
        proxy = self._plant.devices[device].proxy
        await asyncio.to_thread(proxy.stop)
        proxy.sent.clear()
        await asyncio.sleep(seconds)
        proxy.start()

    async def delay(self, device: str, seconds: float) -> None:
        proxy = self._plant.devices[device].proxy
        proxy.hold_replies()
        await asyncio.sleep(seconds)
        proxy.heal()

    async def truncate(self, device: str, seconds: float, hang_up: bool = False) -> None:
        """The next reply, whenever it comes."""
        self._plant.devices[device].proxy.cut_next_reply(hang_up)
        await asyncio.sleep(seconds)

    async def truncate_and_hang_up(self, device: str, seconds: float) -> None:
        await self.truncate(device, seconds, hang_up=True)

    async def close_idle(self, device: str, seconds: float) -> None:
        await self._have_habit(device, seconds, habits.CLOSE_IDLE, 0.1)

    async def close_after_reply(self, device: str, seconds: float) -> None:
        await self._have_habit(device, seconds, habits.CLOSE_AFTER_REPLY, 1)

    async def deaf_after_connect(self, device: str, seconds: float) -> None:
        asyncio.get_running_loop().call_soon(self._plant.devices[device].proxy.hang_up)
        await self._have_habit(device, seconds, habits.DEAF_AFTER_CONNECT, 0.3)

    async def lose_replies(self, device: str, seconds: float) -> None:
        await self._have_habit(device, seconds, habits.LOSE_REPLIES, 0.2)

    async def cut_replies(self, device: str, seconds: float) -> None:
        await self._have_habit(device, seconds, habits.CUT_REPLIES, 1)

    async def reply_late(self, device: str, seconds: float) -> None:
        """Just after the timeout, when the line has gone on to another request."""
        await self._have_habit(device, seconds, habits.SLOW, 0.6)

    async def _have_habit(self, device: str, seconds: float, habit: str, amount: float) -> None:
        self._plant.devices[device].set_habit(habit, amount)
        await asyncio.sleep(seconds)
        self._plant.devices[device].set_habit(habit, 0)

    async def freeze(self, name: str, seconds: float) -> None:
        """A frozen publisher lets the rings fill. A long freeze ends with the supervisor killing the process."""
        process = await self._signal(name, signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds)
        finally:
            with suppress(psutil.NoSuchProcess):
                process.resume()

    async def kill(self, name: str, _: float, number: int = signal.SIGKILL) -> None:
        await self._signal(name, number)
        if name == "supervisor":  # as a service manager would
            await asyncio.to_thread(self._gateway.process.wait)
            self.forget_clock()
            await asyncio.to_thread(self._gateway.start)
        elif name == "broker":
            await asyncio.to_thread(self._broker.process.wait)
            self._broker.start()

    async def terminate(self, name: str, seconds: float) -> None:
        await self.kill(name, seconds, signal.SIGTERM)

    async def fill_disk(self, _: str, seconds: float) -> None:
        """No process of the gateway can write to a file, or make a segment of shared memory."""
        self._limit_files(0)
        try:
            await asyncio.sleep(seconds)
        finally:
            self._limit_files(resource.RLIM_INFINITY)

    async def step_clock(self, _: str, seconds: float) -> None:
        offset = self._chance.choice((-1, 1)) * self._chance.choice((0, 2, 60, 3600, 2 * 86400))
        self.clock_steps.append(Change(time.monotonic(), offset))
        await asyncio.to_thread(replace_file, Path(self._gateway.env["FAKETIME_TIMESTAMP_FILE"]), b"%+d" % offset)
        await asyncio.sleep(seconds)

    def forget_clock(self) -> None:
        """libfaketime leaves these behind when its first process is killed."""
        for name in ("faketime_shm", "sem.faketime_sem"):
            Path(f"/dev/shm/{name}_{self._gateway.process.pid}").unlink(missing_ok=True)

    def _limit_files(self, size: int) -> None:
        for _ in range(2):  # a child that was born during the first pass has the old limit
            for process in self._gateway.processes():
                with suppress(psutil.NoSuchProcess):
                    process.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def _find(self, name: str) -> list[psutil.Process]:
        """A child is found by its name, since the supervisor may be too frozen to ask."""
        if started := {"supervisor": self._gateway, "broker": self._broker}.get(name):
            return [psutil.Process(started.process.pid)]
        return [child for child in self._gateway.processes() if child.name() in (f"rw-{name}", f"{name}-server")]

    async def _signal(self, name: str, number: int) -> psutil.Process:
        """Waits for the process to exist."""

        def signalled() -> psutil.Process | None:
            with suppress(psutil.NoSuchProcess):
                for process in self._find(name):
                    if process.status() != psutil.STATUS_ZOMBIE:
                        process.send_signal(number)
                        return process
            return None

        return await eventually(signalled, what=f"{name} to run")
