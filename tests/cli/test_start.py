"""What may happen to a command before it has begun."""

import os
import subprocess

import pytest

from tests.support.gateway import PATIENCE, RINGWAY, Gateway, ringway, wait_until


@pytest.mark.parametrize("closed", [(0,), (1,), (2,), (0, 1, 2)])
def test_a_gateway_runs_with_closed_standard_streams(tmp_path, closed):
    gateway = Gateway(tmp_path)
    script = 'exec "$@" ' + " ".join(f"{number}>&-" for number in closed)
    gateway.process = subprocess.Popen(["sh", "-c", script, "sh", RINGWAY, "run", gateway.path])
    try:
        wait_until(lambda: gateway.process.poll() is not None or gateway.command("reload").returncode == 0)
        for pid in (gateway.process.pid, gateway.child("publisher").pid):
            assert all(os.path.realpath(f"/proc/{pid}/fd/{number}") == os.devnull for number in closed)
        gateway.process.terminate()
        assert gateway.process.wait(PATIENCE) == 0
    finally:
        gateway.process.kill()


def test_ctrl_c_during_the_imports_prints_nothing(tmp_path):
    (tmp_path / "typer.py").write_text("import signal\nsignal.default_int_handler(signal.SIGINT, None)\n")
    result = ringway("--version", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert (result.returncode, result.stderr) == (130, "")
