"""The first code of every child. It ties the child's life to the supervisor's, then runs its role or its program."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15


def child_command(role: str, *arguments: object) -> list[str]:
    """Starts a role of ours, or with the role "program" any command, as a child that dies with this process."""
    return [sys.executable, "-P", "-m", "pipeline.supervisor.bootstrap", str(os.getpid()), role, *map(str, arguments)]


def supervisor_variables() -> list[str]:
    """The service manager's, which no child gets."""
    return [key for key in os.environ if key.startswith(("NOTIFY_", "WATCHDOG_"))]


def die_with(supervisor: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != supervisor:  # it died before the line above
        os._exit(1)


def play(role: str, name: str, *numbers: str | int) -> None:
    import uvloop
    from setproctitle import setproctitle

    setproctitle(f"rw-{name}")  # a fork has the supervisor's command line, and `pkill -f` would take it for that
    ctypes.CDLL(None).prctl(_PR_SET_NAME, f"rw-{name}".encode())
    for key in supervisor_variables():
        del os.environ[key]
    for number in (signal.SIGINT, signal.SIGHUP):  # these are the supervisor's to act on
        signal.signal(number, signal.SIG_IGN)
    uvloop.run(_play(role, name, *map(int, numbers)))


def main() -> None:
    supervisor, role, *arguments = sys.argv[1:]
    die_with(int(supervisor))
    if role == "program":
        os.execvp(arguments[0], arguments)
    play(role, *arguments)


async def _play(role: str, name: str, row: int, traced: int, *fds: int) -> None:
    import asyncio
    import logging
    import socket
    from functools import partial
    from importlib.metadata import entry_points

    from pipeline.ring.channel import Channel
    from pipeline.ring.context import Context
    from pipeline.ring.counters import Counters
    from pipeline.ring.records import RecordHandler, RecordQueue
    from pipeline.runtime import tracing
    from pipeline.runtime.heap import tune_heap

    tune_heap()
    channel, descriptors, counters, records = fds
    queue, block = RecordQueue(records), Counters(counters)
    if traced:
        tracing.enable(partial(queue.put, "span"))
    logging.basicConfig(handlers=[RecordHandler(queue)], format="%(message)s", force=True)
    # No line shows where a record was made, and each write and call waits for its audit record.
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging.captureWarnings(True)
    for package in ("pipeline", "workers"):  # libraries stay at WARNING
        logging.getLogger(package).setLevel(logging.INFO)
    link = await Channel.open(socket.socket(fileno=channel))
    context = Context(name, link, socket.socket(fileno=descriptors), block, block.heartbeat(row), queue)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, context.stopping.set)
    await entry_points(group="ringway.roles")[role].load()(context)
    os._exit(0)  # a library's stuck thread must not hold up the stop


if __name__ == "__main__":
    main()
