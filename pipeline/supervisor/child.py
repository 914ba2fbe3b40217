"""Keeps one process running: starts it, notices when it dies or freezes, and starts it again with back-off."""

import asyncio
import logging
import os
import signal
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.model.errors import UserError
from pipeline.ring.channel import Channel, Handlers
from pipeline.ring.counters import BEAT_EVERY, Counters
from pipeline.ring.records import RecordQueue
from pipeline.ring.ring import RingPair
from pipeline.runtime.tasks import Backoff
from pipeline.runtime.tracing import SpanRecord
from pipeline.supervisor.bootstrap import child_command, supervisor_variables
from pipeline.supervisor.spares import Spare, reducers
from pipeline.supervisor.usage import CpuMeter

log = logging.getLogger(__name__)

Process = asyncio.subprocess.Process | Spare

_TUNING = {"PYTHONNODEBUGRANGES": "1"}  # the column numbers of tracebacks would only take memory
_STEADY_AFTER = 10.0  # seconds of life that reset the back-off
_START_WITHIN = 120  # ticks


class Child:
    def __init__(self, role: str, name: str, stop_within: float) -> None:
        self.role = role
        self.name = name
        self.restarts = 0
        self.cpu = CpuMeter()
        self.process: Process | None = None
        self._stop_within = stop_within
        self._stopping = asyncio.Event()
        self._keeper: asyncio.Task[None] | None = None

    @property
    def pid(self) -> int | None:
        return self.process.pid if self.process and self.process.returncode is None else None

    def start(self) -> None:
        self._keeper = asyncio.create_task(self._keep_running())

    def tick(self) -> None:
        """Once a second."""
        if self.pid:
            self.cpu.read(self.pid)

    async def stop(self) -> None:
        self._stopping.set()
        if self._keeper:
            self._signal(signal.SIGTERM)
            self._signal(signal.SIGCONT)
            if not (await asyncio.wait([self._keeper], timeout=self._stop_within))[0]:
                log.warning("%s did not stop within %g s; killing it", self.name, self._stop_within)
                self._signal(signal.SIGKILL)
                await self._keeper

    async def _live(self) -> None:
        """Start the process, and return when it has ended."""
        raise NotImplementedError

    async def _spawn(self, role: str, arguments: Sequence[object], **options: Any) -> asyncio.subprocess.Process:
        environment = {key: os.environ[key] for key in os.environ.keys() - supervisor_variables()}
        self.process = await asyncio.create_subprocess_exec(
            *child_command(role, *arguments),
            stdin=asyncio.subprocess.DEVNULL,
            env=environment | _TUNING,
            start_new_session=True,  # Ctrl-C reaches only the supervisor, which stops the rest in order
            **options,
        )
        if self._stopping.is_set():
            self._signal(signal.SIGKILL)
        return self.process

    async def _keep_running(self) -> None:
        backoff = Backoff(0.1, 10.0)
        while not self._stopping.is_set():
            born, self.process, self.cpu = time.monotonic(), None, CpuMeter()
            try:
                await self._live()
                ending = _describe_exit(self.process)
            except OSError as error:
                ending = f"could not be started: {error}"
                await self._kill()  # a ring must never have two producers
            if self._stopping.is_set():
                return
            if time.monotonic() - born > _STEADY_AFTER:
                backoff.reset()
            log.error("%s %s; starting it again", self.name, ending)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), backoff.next())
            self.restarts += 1

    async def _kill(self) -> None:
        self._signal(signal.SIGKILL)
        if self.process:
            await self.process.wait()

    def _signal(self, number: int) -> None:
        if self.pid:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _describe_exit(process: Process | None) -> str:
    code = (process and process.returncode) or 0
    return f"was ended by a signal ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"


class Program(Child):
    """Someone else's program, whose output goes to our log."""

    def __init__(
        self,
        role: str,
        command: list[str],
        directory: Path,
        answers: Callable[[], Awaitable[bool]],
        log_level: Callable[[str], int],
    ) -> None:
        super().__init__(role, role, stop_within=10.0)
        self._command = command
        self._directory = directory
        self._answers = answers
        self._log_level = log_level

    async def _live(self) -> None:
        output = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
        process = await self._spawn("program", self._command, cwd=self._directory, **output)
        watching = asyncio.create_task(self._watch())
        try:
            await self._relay(process)
            await process.wait()
        finally:
            watching.cancel()

    async def _relay(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout
        async for line in process.stdout:
            text = line.decode(errors="replace").strip()
            log.log(self._log_level(text), "%s: %s", self.name, text)

    async def _watch(self) -> None:
        misses = 0
        while misses < 4:
            await asyncio.sleep(5)
            misses = 0 if await self._answers() else misses + 1
        log.error("%s is frozen; killing it", self.name)
        self._signal(signal.SIGKILL)


@dataclass
class Shared:
    """What all of our own children have in common."""

    counters: Counters
    export_span: Callable[[str, SpanRecord], None] | None = None
    trace_readers: dict[int, tuple[str, bool]] = field(default_factory=dict)  # the device, and whether its whole line
    spares: list[Spare] = field(default_factory=list)


class Role(Child):
    """One of our own processes. A subclass says what to tell it each time it starts."""

    frozen_after = 6  # ticks without a beat. Counting ticks, a pause of the whole box kills nobody.

    def __init__(self, role: str, name: str, row: int, shared: Shared, stop_within: float) -> None:
        super().__init__(role, name, stop_within)
        self.row = row
        self.heartbeat = shared.counters.heartbeat(row)
        self.handlers: Handlers = {}
        self.ready = False
        self._shared = shared
        self._channel: Channel | None = None
        self._descriptors: socket.socket | None = None
        self._configuring = asyncio.Lock()  # a child takes one plan at a time, so a reload waits for its start
        self._last_beat = self._missed = 0
        self._took_plan_at = float("-inf")

    async def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if self._channel is None:
            raise ConnectionError(f"{self.name} is not running")
        return await self._channel.call(method, *args, **kwargs)

    @property
    def silent(self) -> bool:
        """Taking a plan can hold up the beat for seconds, so the answer to that is a sign of life too."""
        return min(self.heartbeat.age(), time.monotonic() - self._took_plan_at) > 2.5 * BEAT_EVERY

    def tick(self) -> None:
        super().tick()
        beat = self.heartbeat.load()
        self._missed = self._missed + 1 if self.pid and beat == self._last_beat else 0
        self._last_beat = beat
        if self._missed >= (self.frozen_after if self.ready else _START_WITHIN):
            log.error("%s is frozen; killing it", self.name)
            self._signal(signal.SIGKILL)

    async def reconfigure(self) -> None:
        """Hand over the current plan. A process that is not running gets it when it starts."""
        async with self._configuring:
            if self.ready:
                with suppress(ConnectionError):
                    await self._configure()
                    self._took_plan_at = time.monotonic()

    async def _configure(self) -> None:
        raise NotImplementedError

    def _starting(self) -> None:
        """The process is about to be configured for the first time."""

    def _ended(self) -> None:
        """The process is gone."""

    def _failed_to_start(self, error: UserError) -> None:
        log.error("%s: %s", self.name, error)

    def _send_rings(self, rings: RingPair) -> None:
        assert self._descriptors
        socket.send_fds(self._descriptors, [b"r"], rings)

    async def _live(self) -> None:
        channel, their_channel = socket.socketpair()
        self._descriptors, their_descriptors = socket.socketpair(type=socket.SOCK_SEQPACKET)
        records = RecordQueue.create()
        fds = (their_channel.fileno(), their_descriptors.fileno(), self._shared.counters.fd, records.fd)
        try:
            with their_channel, their_descriptors:
                process = await self._launch(fds)
            records.follow(self._receive_record)
            self._channel = await Channel.open(channel, reducers() if isinstance(process, Spare) else None)
            serving = asyncio.create_task(self._channel.serve(self.handlers))
            await self._introduce()
            await process.wait()
            serving.cancel()
        finally:
            self._channel, self.ready, self._missed = None, False, 0
            self.heartbeat.store(0)
            self._took_plan_at = float("-inf")
            self._descriptors.close()
            os.close(records.fd)
            records.close()
            self._ended()
        for _ in range(20):  # its last words, unless it died holding the queue's lock
            await asyncio.sleep(0.01)
            if records.empty:
                break

    async def _launch(self, fds: Sequence[int]) -> Process:
        arguments = [self.name, self.row, int(self._shared.export_span is not None)]
        if not self._shared.spares:
            return await self._spawn(self.role, [*arguments, *fds], pass_fds=fds)
        self.process = spare = self._shared.spares.pop()
        spare.start(self.role, arguments, fds)
        return spare

    def _receive_record(self, kind: str, record: Any) -> None:
        """Called on the queue's reader thread."""
        if kind == "log":
            logging.getLogger().handle(logging.makeLogRecord(record | {"processName": self.name}))
        elif self._shared.export_span:
            self._shared.export_span(self.name, record)

    async def _introduce(self) -> None:
        try:
            async with self._configuring:
                self._starting()
                await self._configure()
                self.ready, self._missed, self._took_plan_at = True, 0, time.monotonic()
        except ConnectionError:
            pass
        except UserError as error:
            self._failed_to_start(error)
            self._signal(signal.SIGKILL)
