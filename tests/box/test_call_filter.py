"""A running gateway under the unit's own system call filter. tools/box tries the whole unit, under a live systemd."""

import shlex
import sys
from pathlib import Path

from asyncua import Client

from tests.support import gateway as support
from tests.support.gateway import Gateway, eventually, wait_until
from workers.modbus.simulator import ModbusSimulator

UNIT = (Path(__file__).parents[2] / "systemd/ringway@.service").read_text()


def confined_ringway(directory, unit):
    (directory / "unit").write_text(unit)
    command = [sys.executable, Path(__file__).with_name("confined.py"), directory / "unit", support.RINGWAY]
    launcher = directory / "ringway"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    launcher.chmod(0o755)
    return str(launcher)


async def test_values_jobs_history_and_reload_work_under_the_filter(tmp_path, monkeypatch):
    monkeypatch.setattr(support, "RINGWAY", confined_ringway(tmp_path, UNIT))
    (tmp_path / "mark.yaml").write_text("steps: {mark: {do: [write: {oven.mark: 7}]}}")
    with ModbusSimulator() as oven:
        config = f"""
            devices:
              oven:
                driver: modbus
                host: 127.0.0.1
                port: {oven.port}
                tags: {{mark: {{address: hr0, type: int16, writable: true, history: true}}}}
            jobs: {{recipes: [mark.yaml], stations: {{oven: {{}}}}}}
        """
        with Gateway(tmp_path, config) as gateway:
            for process in gateway.processes():
                assert "Seccomp:\t2" in Path(f"/proc/{process.pid}/status").read_text()
            job = gateway.command("jobs", "submit", "CONFIG", "--id", "A1", "--recipe", "mark", "--start", "--wait")
            assert job.returncode == 0, job.stderr
            assert gateway.command("reload").returncode == 0
            async with Client(gateway.url, timeout=support.PATIENCE) as client:

                async def marked():
                    return await client.get_node("ns=2;s=oven.mark").read_value() == 7

                await eventually(marked)
    assert ",7," in gateway.command("history", "oven.mark").stdout
    assert "not permitted" not in gateway.log()


def test_the_filter_stops_every_restart_once_setuid_is_taken_out(tmp_path, monkeypatch):
    monkeypatch.setattr(support, "RINGWAY", confined_ringway(tmp_path, UNIT.replace("SystemCallFilter=setuid\n", "")))
    with Gateway(tmp_path) as gateway:
        gateway.child("publisher").kill()
        wait_until(lambda: "Operation not permitted" in gateway.log())
