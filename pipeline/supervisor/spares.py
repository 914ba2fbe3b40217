"""Copies of the supervisor, forked before it opens anything, each of which waits to become one of its first children.

They share the memory of all that it has imported, and need not import it again. A supervisor that is at work cannot be
forked safely, so every later child is a new interpreter.
"""

import asyncio
import copyreg
import gc
import json
import os
import pickle
import socket
import sys
import threading
import traceback
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn
from weakref import WeakValueDictionary

from pipeline.model.driver import load_driver
from pipeline.model.packed_tags import PackedTags
from pipeline.model.tag import Tag
from pipeline.runtime.heap import release_free_memory
from pipeline.supervisor import bootstrap

_LONGEST_ORDER, _MOST_DESCRIPTORS = 2**16, 16

_inherited: WeakValueDictionary[int, PackedTags] = WeakValueDictionary()  # by id: the tag lists that every spare has


def _inherited_tags(key: int) -> PackedTags:
    return _inherited[key]


def _reduce_tags(tags: PackedTags) -> Any:
    return (_inherited_tags, (id(tags),)) if id(tags) in _inherited else tags.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def reducers() -> dict[type, Any]:
    """For pickling to a spare. It is told which of its tag lists is meant, and so shares it with the supervisor."""
    return {**copyreg.dispatch_table, PackedTags: _reduce_tags}


class Spare:
    """The supervisor's end. Once started, it stands in for an `asyncio.subprocess.Process`."""

    def __init__(self, pid: int, orders: socket.socket) -> None:
        self.pid = pid
        self.orders = orders
        self.returncode: int | None = None
        self._ended = asyncio.Event()

    def start(self, role: str, arguments: Sequence[object], fds: Sequence[int]) -> None:
        with suppress(ConnectionError):  # it was killed while it waited, which `wait` reports
            socket.send_fds(self.orders, [json.dumps([role, *map(str, arguments)]).encode()], fds)
        self.let_go()

    def let_go(self) -> None:
        """One that was not started ends."""
        self.orders.close()
        threading.Thread(target=self._watch, args=(asyncio.get_running_loop(),), name="spare", daemon=True).start()

    async def wait(self) -> None:
        await self._ended.wait()

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        # The loop reaps it, so that no other process can have its id while the loop may still signal it.
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        with suppress(RuntimeError):  # the loop has ended
            loop.call_soon_threadsafe(self._reap)

    def _reap(self) -> None:
        self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self._ended.set()


def fork_spares(count: int, tag_lists: Iterable[Sequence[Tag]] = ()) -> list[Spare]:
    """There are none if a copy would lack a thread or share a file, as a library may make one when it is imported."""
    spares: list[Spare] = []
    if not _has_nothing_open():
        return spares
    kept = {id(tags): tags for tags in tag_lists if isinstance(tags, PackedTags)}  # in a spare, for all its life
    _inherited.update(kept)
    gc.freeze()  # a collection writes to every object that it visits, and a page that is written is no longer shared
    release_free_memory()
    sys.stdout.flush()
    supervisor = os.getpid()
    with suppress(OSError):  # the children that are left over say why they cannot be started
        for _ in range(count):
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                if not (pid := os.fork()):
                    _stand_by(supervisor, theirs, [ours, *(spare.orders for spare in spares)])
            spares.append(Spare(pid, ours))
    return spares


def _has_nothing_open() -> bool:
    threads, descriptors = (len(list(Path("/proc/self", part).iterdir())) for part in ("task", "fd"))
    return threads == 1 and descriptors == 4  # the standard three, and the listing's own


def _stand_by(supervisor: int, orders: socket.socket, inherited: list[socket.socket]) -> NoReturn:
    try:
        bootstrap.die_with(supervisor)
        os.setsid()
        for other in inherited:
            other.close()
        with Path(os.devnull).open("rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        load_driver.cache_clear()  # a driver is made once in each process
        with orders:
            order, fds, _, _ = socket.recv_fds(orders, _LONGEST_ORDER, _MOST_DESCRIPTORS)
        if order:
            bootstrap.play(*json.loads(order), *fds)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # never back into the supervisor's code
