"""The totals of the state API. They come from shared memory and the kernel, so they need no child to answer."""

import os
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

from pipeline.ring.counters import DEVICE_ROW, STALE_AFTER, DeviceState
from pipeline.supervisor.supervisor import Supervisor
from pipeline.supervisor.usage import CpuMeter, resident_bytes

_COUNTS = ("cycles", "overruns", "requests", "failures", "writes", "values")
_cells = itemgetter(
    *map((DEVICE_ROW.names or ()).index, ("state", "error", "error_time", "cycle_ns", "target_ns", *_COUNTS))
)
_STATES = {int(state): state.name.lower() for state in DeviceState}


def totals(supervisor: Supervisor, bad: Mapping[str, tuple[int, str]] | None) -> dict[str, Any]:
    processes = [_process("supervisor", "supervisor", os.getpid(), 0, supervisor.cpu)]
    processes += [_process(c.role, c.name, c.pid, c.restarts, c.cpu) for c in supervisor.children if c.pid]
    return {
        "name": supervisor.plan.settings.name,
        "healthy": (healthy := supervisor.healthy),
        "ready": healthy and supervisor.publisher.ready,
        "processes": [process for process in processes if process],
        "rings": [
            {"worker": name, "bytes": worker.ring.capacity, "fill": worker.ring.fill(), **worker.ring.tally()._asdict()}
            for name, worker in supervisor.workers.items()
        ],
        "devices": with_bad_tags(devices(supervisor), bad),
        "counters": supervisor.totals(),
    }


def _process(role: str, name: str, pid: int, restarts: int, cpu: CpuMeter) -> dict[str, Any] | None:
    """None if it has just died."""
    try:
        figures = {"cpu_percent": cpu.percent(), "cpu_seconds": cpu.seconds(), "rss": resident_bytes(pid)}
    except OSError:
        return None
    return {"role": role, "name": name, "pid": pid, "restarts": restarts, **figures}


def with_bad_tags(rows: list[dict[str, Any]], bad: Mapping[str, tuple[int, str]] | None) -> list[dict[str, Any]]:
    """`bad` has the publisher's count and cause for each device that has Bad tags. Unknown, it is None and not 0."""
    for row in rows if bad != {} else ():
        row["bad"], row["bad_cause"] = (None, "") if bad is None else bad.get(row["name"], (0, ""))
    return rows


def devices(supervisor: Supervisor) -> list[dict[str, Any]]:
    alive = {name for name, worker in supervisor.workers.items() if worker.heartbeat.age() <= STALE_AFTER}
    rows, found = supervisor.counters.devices, []
    for device in supervisor.plan.devices.values():
        row = rows.item(device.index)
        state, error, error_time, cycle_ns, target_ns, cycles, overruns, requests, failures, writes, values = _cells(
            row
        )
        found.append(
            {
                "name": device.name,
                "driver": device.driver,
                "worker": device.worker,
                "tags": len(device.tags),
                "state": _STATES[state] if device.worker in alive else "no worker" if device.enabled else "disabled",
                "last_error": error.decode(errors="replace"),
                "last_error_time": error_time / 1e9 or None,
                "cycle_ms": (cycle_ns + 50_000) // 100_000 / 10,
                "target_ms": target_ns / 1e6,
                "cycles": cycles,
                "overruns": overruns,
                "requests": requests,
                "failures": failures,
                "writes": writes,
                "values": values,
                "bad": 0,
                "bad_cause": "",
            }
        )
    return found
