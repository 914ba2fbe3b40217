"""The first children are forks of the supervisor. They share its memory, and nothing else."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.gateway import Gateway, free_port, wait_until

_QUIT = 1 << signal.SIGQUIT - 1  # a shell ignores it in a background job, and only a fork inherits that


def device(worker):
    tags = {"level": {"address": "hr0", "type": "int16"}}
    return {"driver": "modbus", "host": "127.0.0.1", "port": free_port(), "worker": worker, "tags": tags}


def shared_megabytes(process):
    rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    whole, share = (int(rollup.partition(key)[2].split()[0]) for key in ("\nAnonymous:", "\nPss_Anon:"))
    return (whole - share) / 1000


def traits(gateway, name):
    """What a child has from its start, once it is at work."""
    wait_until(lambda: all(each["last_error"] for each in gateway.state()["devices"]))
    process = gateway.child(name)
    status = dict(line.split(":\t") for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    opened = [os.path.realpath(path) for path in Path(f"/proc/{process.pid}/fd").iterdir()]
    return {
        "names": (process.name(), process.cmdline()[0]),
        "parent": process.ppid(),
        "leads a session": os.getsid(process.pid) == process.pid,
        "signals": [int(status[key], 16) & ~_QUIT for key in ("SigBlk", "SigIgn")],
        "input": str(Path(f"/proc/{process.pid}/fd/0").readlink()),
        "files": sorted({Path(path).name for path in opened if "memfd:" in path or str(gateway.directory) in path}),
        "local sockets": len(process.net_connections("unix")),
    }


def test_a_first_child_differs_from_a_restarted_one_only_in_sharing_memory(tmp_path):
    with Gateway(tmp_path, {"devices": {"press": device("left"), "oven": device("right")}}) as gateway:
        forked, first = traits(gateway, "left"), gateway.child("left")
        assert forked["names"] == ("rw-left", "rw-left")
        assert all(shared_megabytes(process) > 5 for process in gateway.processes())

        first.send_signal(signal.SIGKILL)
        wait_until(lambda: "left was ended by a signal (Killed)" in gateway.log())
        assert not first.is_running()
        wait_until(lambda: gateway.log().count("press") > 1 and gateway.child("left").name() == "rw-left")
        wait_until(lambda: traits(gateway, "left") == forked)
        assert shared_megabytes(gateway.child("left")) == 0


def test_no_fork_is_left_over_for_a_disabled_device(tmp_path):
    gateway = Gateway(tmp_path, {"devices": {"press": device("left")}})
    with gateway:
        assert gateway.command("device", "disable", "CONFIG", "press").returncode == 0
    with gateway:
        wait_until(lambda: len(psutil.Process(gateway.process.pid).children()) == 1)
        assert gateway.command("device", "enable", "CONFIG", "press").returncode == 0
        wait_until(lambda: gateway.child("left").name() == "rw-left")


@pytest.mark.parametrize(
    ("on_import", "forks"),
    [("", 2), ("kept = open(sys.executable)", 0), ("threading.Timer(60, print).start()", 0)],
)
def test_a_supervisor_with_a_thread_or_an_open_file_is_not_forked(on_import, forks):
    script = f"""
import os, sys, threading
from pipeline.supervisor.spares import fork_spares
{on_import}
print(len(fork_spares(2)), flush=True)
os._exit(0)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) == forks


def test_a_spare_is_told_of_its_own_tag_lists_by_name_and_of_others_in_full():
    script = """
import io, pickle
from pipeline.supervisor.spares import fork_spares, reducers  # first, or NumPy starts threads
from pipeline.model.packed_tags import PackedTags
from pipeline.model.tag import Tag, TagSpec
first, later = (PackedTags([Tag("level", "hr0", TagSpec())]) for _ in range(2))
fork_spares(0, [first])
pickler = pickle.Pickler(file := io.BytesIO())
pickler.dispatch_table = reducers()
pickler.dump([first, later])
copies = pickle.loads(file.getvalue())
assert copies[0] is first and copies[1] is not later and copies[1] == later
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_reload_leaves_the_memory_shared(tmp_path):
    with Gateway(tmp_path, {"devices": {"press": device("left")}}) as gateway:
        traits(gateway, "left")
        before = shared_megabytes(gateway.child("left"))
        gateway.configure({"devices": {"press": device("left")}})
        assert gateway.command("reload").returncode == 0
        assert shared_megabytes(gateway.child("left")) > 0.75 * before
