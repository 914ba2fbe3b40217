"""`ringway run`: a supervisor with its log, its sockets, its signals and its service manager."""

import asyncio
import base64
import gc
import logging
import multiprocessing
import os
import resource
import signal
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import uvloop

from pipeline.config.plan import Plan
from pipeline.config.sources import Sources
from pipeline.config.state_dirs import moved_state_warnings, note_config
from pipeline.model.errors import UserError
from pipeline.observe.client import ADMIN_SOCKET, CONTROL_SOCKET
from pipeline.observe.logs import GatewayLog
from pipeline.observe.server import Methods, checked, serve
from pipeline.ring.counters import BEAT_EVERY, DeviceState
from pipeline.runtime.heap import release_free_memory
from pipeline.runtime.tasks import Tasks
from pipeline.supervisor import losses, reload
from pipeline.supervisor.apart import run_apart
from pipeline.supervisor.config_keeper import ConfigKeeper, needs_force
from pipeline.supervisor.device_switches import DeviceSwitches
from pipeline.supervisor.instance import claim_name, claim_state_dir
from pipeline.supervisor.notify import notify
from pipeline.supervisor.spares import Spare, fork_spares
from pipeline.supervisor.state_api import StateApi
from pipeline.supervisor.supervisor import Supervisor
from pipeline.supervisor.traces import TraceApi

log = logging.getLogger(__name__)

Outcome = dict[str, Any]

_ASK_STORES_EVERY = 5.0  # seconds, for the status line of a service
_OTLP_VARIABLES = [f"OTEL_EXPORTER_OTLP_{signal}ENDPOINT" for signal in ("", "TRACES_", "METRICS_")]


def run_gateway(config: Path) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    # A socket a device soon passes the usual soft limit of 1024.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    multiprocessing.current_process().name = "supervisor"  # for log records
    keeper = ConfigKeeper(config, is_service="NOTIFY_SOCKET" in os.environ)
    plan, keeper = run_apart("reading the config", lambda: (keeper.first_plan(), keeper))
    running = _run(plan, keeper, fork_spares(_first_children(plan), (each.tags for each in plan.devices.values())))
    del plan  # a reload must be able to free it
    uvloop.run(running)


def _first_children(plan: Plan) -> int:
    """The publisher, the workers and the forwarder."""
    workers = {device.worker for device in plan.devices.values() if device.enabled}
    return 1 + len(workers) + bool(plan.settings.all_outputs())


async def _run(plan: Plan, keeper: ConfigKeeper, spares: list[Spare]) -> None:
    gateway = Gateway(plan, keeper, spares)
    del plan  # a reload must be able to free it
    await gateway.run()


class Gateway:
    def __init__(self, plan: Plan, keeper: ConfigKeeper, spares: list[Spare]) -> None:
        self._keeper = keeper
        self._log = GatewayLog(plan.settings.log)
        logging.basicConfig(handlers=[self._log], format="%(message)s")
        logging.captureWarnings(True)
        logging.getLogger("pipeline").setLevel(logging.INFO)
        self._supervisor = Supervisor(plan)
        self._supervisor.shared.spares = spares
        self._api = StateApi(self._supervisor, self._log, keeper)
        self._reloading = asyncio.Lock()
        self._stopping = False
        self._tasks = Tasks()
        gc.freeze()  # the collector need not walk the plan again

    async def run(self) -> None:
        loop, stopping = asyncio.get_running_loop(), asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stopping.set)
        async with AsyncExitStack() as stack:
            stack.callback(self._log.finish)
            await self._open(stack)
            work = [self._tasks.spawn(self._tick()), self._tasks.spawn(stopping.wait())]
            starting = asyncio.create_task(self._start())
            loop.add_signal_handler(signal.SIGHUP, lambda: self._tasks.spawn(self._reload_on_signal()))
            try:
                await asyncio.wait([starting, *work], return_when=asyncio.FIRST_COMPLETED)
                if starting.done():
                    starting.result()
                    await asyncio.wait(work, return_when=asyncio.FIRST_COMPLETED)
            finally:
                notify(STOPPING=1)
                self._stopping = True
                starting.cancel()
                await self._tasks.cancel()
                await self._supervisor.stop()

    async def _open(self, stack: AsyncExitStack) -> None:
        plan = self._supervisor.plan
        settings = plan.settings
        stack.enter_context(claim_name(settings.name, plan.path, settings.state_dir))
        stack.enter_context(claim_state_dir(settings.state_dir))
        for warning in (*plan.warnings, *moved_state_warnings(plan.path, settings.state_dir)):
            log.warning("%s", warning)
        with suppress(OSError):  # a full disk must not stop the start
            note_config(settings.state_dir, plan.path)
        self._switches = DeviceSwitches(self._supervisor)
        await stack.enter_async_context(serve(settings.state_dir / CONTROL_SOCKET, 0o660, self._api.session))
        methods: Methods = {"reload": self._reload, "halt_job": self._halt_job, "sources": self._sources}
        admin = {**methods, "switch_devices": self._switch_devices, **self._api.admin_methods()}
        traces = TraceApi(self._supervisor, admin)
        await stack.enter_async_context(serve(settings.state_dir / ADMIN_SOCKET, 0o600, traces.session))
        if settings.http:
            from pipeline.supervisor.http_port import serve_http

            stack.enter_context(serve_http(self._supervisor, self._api, self._log, self._state_for_threads()))
        asked_for = settings.telemetry is not None or any(map(os.environ.get, _OTLP_VARIABLES))
        if asked_for and os.environ.get("OTEL_SDK_DISABLED", "").lower() != "true":
            from pipeline.observe.telemetry import Telemetry

            endpoint = settings.telemetry.endpoint if settings.telemetry else None
            telemetry = Telemetry(settings.name, endpoint, self._state_for_threads())
            self._supervisor.shared.export_span = telemetry.export
            stack.callback(telemetry.flush)

    def _state_for_threads(self) -> Callable[[], dict[str, Any]]:
        loop = asyncio.get_running_loop()
        return lambda: asyncio.run_coroutine_threadsafe(self._api.state(), loop).result(10)

    async def _start(self) -> None:
        async with self._reloading:
            if fault := self._keeper.fault:
                log.error("running the last good config: %s", fault, extra={"fields": {"event": "last_good_config"}})
            await self._supervisor.start()
            while spares := self._supervisor.shared.spares:  # those of workers whose devices are all disabled
                spares.pop().let_go()
            if not fault:
                await asyncio.to_thread(self._keeper.accept, self._keeper.sources)
        release_free_memory()
        settings = self._supervisor.plan.settings
        log.info("%s is running on %s", settings.name, settings.opcua.endpoint, extra={"fields": {"event": "start"}})
        notify(READY=1, STATUS=self._status())
        if "NOTIFY_SOCKET" in os.environ:
            self._tasks.spawn(self._watch_stores())

    async def _watch_stores(self) -> None:
        while True:
            await self._api.state()
            await asyncio.sleep(_ASK_STORES_EVERY)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(BEAT_EVERY)
            self._supervisor.tick()
            self._log.count_repeats(time.monotonic())
            if "NOTIFY_SOCKET" in os.environ:
                notify(STATUS=self._status(), **{"WATCHDOG": 1} if self._supervisor.healthy else {})

    def _status(self) -> str:
        """Every user of the box can read it, so it quotes no fault."""
        parts = [self._serving()]
        if self._api.stores_down:
            parts.append(f"down: {', '.join(self._api.stores_down)}")
        if self._keeper.fault:
            parts.append(f"running the last good config, since {self._supervisor.plan.path} is refused")
        return "; ".join(parts)

    def _serving(self) -> str:
        supervisor = self._supervisor
        if not (supervisor.healthy and supervisor.publisher.ready):
            return "The publisher is not serving"
        devices = supervisor.plan.devices.values()
        indexes = [device.index for device in devices if device.enabled]
        up = (supervisor.counters.devices["state"][indexes] == DeviceState.UP).sum()
        line = f"Serving {sum(len(device.tags) for device in devices):,} tags; {up} of {len(indexes)} devices are up"
        return line if len(indexes) == len(devices) else f"{line}; {len(devices) - len(indexes)} disabled"

    async def _reload_on_signal(self) -> None:
        with suppress(UserError):  # it is in the log
            await self._reload()

    def _refuse_while_stopping(self) -> None:
        if self._stopping:
            raise UserError("the gateway is stopping")

    async def _sources(self) -> dict[str, Any]:
        """For commands that cannot go by the config file. Only on the admin socket, since they may hold a password."""
        sources = self._keeper.sources
        packed = {path: base64.b64encode(content).decode() for path, content in sources.packed.items()}
        return {"listings": sources.listings, "packed": packed}

    @checked
    async def _halt_job(self, action: str, job_id: str, user: str, comment: str) -> Any:
        """For `ringway jobs pause`, `stop` and `abort` while Redis is down."""
        try:
            return await self._supervisor.publisher.call("halt_job", action, job_id, user, comment)
        except ConnectionError:
            raise UserError("the publisher does not answer") from None

    @checked
    async def _switch_devices(self, names: list[str], enabled: bool, user: str) -> list[str]:
        async with self._reloading:
            self._refuse_while_stopping()
            return await self._switches.switch(names, enabled, user)

    @checked
    async def _reload(self, config: str | None = None, dry_run: bool = False, force: bool = False) -> Outcome:
        async with self._reloading:
            self._refuse_while_stopping()
            path = Path(config or self._supervisor.plan.path)
            return await (self._preview(path, force) if dry_run else self._apply(path, force))

    async def _preview(self, path: Path, force: bool) -> Outcome:
        plan, held, sources = await self._compile(path)
        reasons = [] if force else await self._losses(plan, sources)
        changes = reload.describe(*self._supervisor.preview(plan))
        return {
            "changes": changes,
            "needs_restart": held,
            "overridden": plan.overridden,
            "refusal": str(needs_force(path, reasons)) if reasons else None,
        }

    async def _apply(self, path: Path, force: bool) -> Outcome:
        notify(RELOADING=1, MONOTONIC_USEC=time.monotonic_ns() // 1000)
        try:
            plan, held, sources = await self._compile(path)
            if not force and (reasons := await self._losses(plan, sources)):
                await asyncio.to_thread(self._keeper.refuse, sources, reasons)
                raise needs_force(path, reasons)
            self._refuse_while_stopping()
            changes = reload.describe(*await self._supervisor.apply(plan))
            await asyncio.to_thread(self._keeper.accept, sources)
        except UserError as error:
            log.error("not reloaded: %s", error, extra={"fields": {"event": "reload"}})
            raise
        finally:
            if not self._stopping:
                notify(READY=1, STATUS=self._status())
        self._log.settings = plan.settings.log
        for warning in plan.warnings:
            log.warning("%s", warning)
        outcome = {"changes": changes, "needs_restart": held, "overridden": plan.overridden}
        asyncio.get_running_loop().call_soon(release_free_memory)  # once this call has let go of its plan
        log.info("reloaded", extra={"fields": {"event": "reload", **outcome}})
        return outcome

    async def _compile(self, path: Path) -> tuple[Plan, list[str], Sources]:
        """Also the keys that wait for a restart."""
        sources = Sources()
        wanted = await asyncio.to_thread(
            self._keeper.next_plan, path, sources, self._supervisor.plan.settings.state_dir
        )
        return *reload.hold_back(self._supervisor.plan, wanted), sources

    async def _losses(self, plan: Plan, sources: Sources) -> list[str]:
        running = self._supervisor.configured
        reasons = losses.cut_files(self._keeper.sources, sources)
        reasons += await asyncio.to_thread(losses.mass_removals, running, plan)
        if running.settings.jobs and (removed := await asyncio.to_thread(losses.removed_names, running, plan)):
            try:
                reasons += losses.of_running_jobs(removed, await self._api.tags_in_use())
            except UserError as error:
                reasons.append(f"it removes tags that a running job may use, and {error}")
        return reasons
