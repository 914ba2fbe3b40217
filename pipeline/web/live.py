"""Live values for those who watch. Once a second the tags that anyone shows are read and encoded, once for all.

So a change costs nothing here, a watcher costs one message a second, and a slow one gets the latest value.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, compress
from operator import add, ne

import numpy as np
from pydantic_core import to_json

from pipeline.commands.refusal import Refusal
from pipeline.commands.tags import audit_denied
from pipeline.commands.values import TURN_BYTES, reply_pieces
from pipeline.formats.plain import iso_time, json_texts
from pipeline.model import status
from pipeline.model.access import Identity, Role
from pipeline.model.batch import Batch
from pipeline.model.types import Slots
from pipeline.publisher.budget import Share
from pipeline.publisher.hub import Hub
from pipeline.runtime.tasks import Tasks
from pipeline.runtime.turns import Turn
from pipeline.web.overview import Overviews, Sample

MAX_TAGS = 1000  # for one watcher
BEAT = 1.0  # seconds
_OVERVIEW_AGE = 4.5 * BEAT  # so every fifth beat, unless an alarm, a job or a device's link has changed
_OVERVIEW_PATIENCE = 0.3  # seconds. Values do not wait longer for the supervisor.
_NAMES_A_STEP = 2000


@dataclass
class _Frame:
    began: float
    plan: object
    time: bytes
    readings: dict[str, bytes]  # by name, its JSON from the value on
    overview: Sample | None


class Watcher:
    def __init__(self, live: "Live", identity: Identity, share: Share) -> None:
        self.names: list[str] = []
        self.wants_overview = False
        self._live, self._identity, self._share = live, identity, share
        self._shown: list[str] = []  # `names`, once their first message is built
        self._openings: list[bytes] = []  # of each tag's JSON
        self._sent: list[bytes] = []
        self._allowed: list[str] = []  # `names`, with an empty one for each that the user may not read
        self._plan: object = None  # for which that holds
        self._overview: Sample | None = None  # the last that was sent
        self._since, self._held = 0.0, 0
        self._frame: _Frame | None = None
        self._due = asyncio.Event()
        self._asked_anew = False

    def ask(self, names: list[str], overview: bool) -> None:
        """The next message comes at once, and has all of these."""
        self.names, self.wants_overview = list(dict.fromkeys(names)), overview
        self._asked_anew = True
        self._due.set()

    def offer(self, frame: _Frame | None) -> None:
        self._frame = frame
        self._due.set()

    async def next(self) -> bytes | None:
        """None when the gateway stops. Raises Refusal if the client's share cannot hold its values."""
        while True:
            await self._due.wait()
            self._due.clear()
            if self._live.stopping:
                return None
            if self._asked_anew:
                return await self._first()
            if self._frame and self._frame.began >= self._since and self._frame.plan is self._live.hub.plan:
                return await self._message(self._frame)

    async def _first(self) -> bytes:
        self._asked_anew, names = False, self.names
        frame = await self._live.frame(_Selection([names]), self.wants_overview)
        self._openings = [b'{"tag":%b,"value":' % to_json(name) for name in names]
        self._sent, self._plan, self._since = [b""] * len(names), None, frame.began
        self._shown = names
        return await self._message(frame)

    async def _message(self, frame: _Frame) -> bytes:
        hub = self._live.hub
        if self._plan is not hub.plan:  # an alias may have moved to another tag
            self._plan, own_name = hub.plan, hub.table.own_name
            self._allowed = [name if self._identity.may(Role.READ, own_name(name)) else "" for name in self._shown]
            audit_denied(hub, self._identity, "subscribe", compress(self._shown, map(ne, self._shown, self._allowed)))
        readings = [frame.readings.get(name, _UNKNOWN) for name in self._allowed]
        changed = compress(zip(self._openings, readings, strict=True), map(ne, readings, self._sent))
        parts = [b'{"time":"', frame.time, b'","values":[', b",".join(map(b"".join, changed)), b"]"]
        self._sent = readings
        self._hold(3 * len(parts[3]))  # kept, built and on the way
        if self.wants_overview and frame.overview and frame.overview is not self._overview:
            self._overview = frame.overview
            parts += b',"overview":', await self._live.overviews.text(frame.overview, self._identity)
        return b"".join([*parts, b"}"])

    def _hold(self, size: int) -> None:
        if size > self._held:
            if not self._share.take(size - self._held):
                raise Refusal("reply_too_large", "these values take more memory than is left for this client")
            self._held = size


class Live:
    def __init__(self, hub: Hub, overviews: Overviews) -> None:
        self.hub, self.overviews = hub, overviews
        self.stopping = False
        self._watchers: set[Watcher] = set()
        self._tasks = Tasks()

    @contextmanager
    def watching(self, identity: Identity, share: Share) -> Iterator[Watcher]:
        if not self._watchers:
            self._beating = self._tasks.spawn(self._beat())
        self._watchers.add(watcher := Watcher(self, identity, share))
        try:
            yield watcher
        finally:
            self._watchers.remove(watcher)
            if not self._watchers:
                self._beating.cancel()

    async def stop(self) -> None:
        self.stopping = True
        for watcher in self._watchers:
            watcher.offer(None)
        await self._tasks.cancel()

    async def frame(self, selection: "_Selection", with_overview: bool) -> _Frame:
        overview = await self._overview() if with_overview else None
        frame, turn = _Frame(time.monotonic(), self.hub.plan, iso_time(time.time_ns()).encode(), {}, overview), Turn()
        names, slots = selection.found_in(self.hub)
        for start in range(0, len(names), _NAMES_A_STEP):
            if self.hub.plan is not frame.plan:
                break
            some, batch = (
                names[start : start + _NAMES_A_STEP],
                self.hub.table.read(slots[start : start + _NAMES_A_STEP]),
            )
            causes: list[str | None] = self.hub.causes.of(batch.slots) if batch.status.any() else [None] * len(batch)
            for rows in reply_pieces(batch, TURN_BYTES):
                frame.readings.update(zip(some[rows], _encode(batch.take(rows), causes[rows]), strict=True))
                await turn.give_way()
        return frame if self.hub.plan is frame.plan else await self.frame(selection, with_overview)

    async def _beat(self) -> None:
        wanted: list[list[str]] = []
        selection = _Selection(wanted)
        while True:
            await asyncio.sleep(BEAT)
            watchers = list(self._watchers)
            before, wanted = wanted, [watcher.names for watcher in watchers]
            selection = selection if wanted == before else _Selection(wanted)
            frame = await self.frame(selection, any(watcher.wants_overview for watcher in watchers))
            for watcher, asked in zip(watchers, wanted, strict=True):
                if watcher.names is asked:
                    watcher.offer(frame)

    async def _overview(self) -> Sample | None:
        sampling = self.overviews.sample(_OVERVIEW_AGE)
        if not sampling.done():
            await asyncio.wait([sampling], timeout=_OVERVIEW_PATIENCE)
        return sampling.result() if sampling.done() and not sampling.exception() else None


class _Selection:
    """The tags that some lists name, each once. They are looked up again only after a reload."""

    def __init__(self, lists: list[list[str]]) -> None:
        self._lists = lists
        self._plan: object = None

    def found_in(self, hub: Hub) -> tuple[list[str], Slots]:
        if self._plan is not hub.plan:
            self._plan, slot_of = hub.plan, hub.table.slot_of
            names = list(slot_of.keys() & chain.from_iterable(self._lists))
            self._found = names, np.array([slot_of[name] for name in names], np.intp)
        return self._found


def _encode(batch: Batch, causes: list[str | None]) -> list[bytes]:
    """Tags that one poll has read have all but their values in common."""
    states = list(zip(batch.status.tolist(), batch.time.tolist(), causes, strict=True))
    endings = {state: _ending(*state) for state in set(states)}
    return list(map(add, json_texts(batch)[0], map(endings.__getitem__, states)))


def _ending(code: int, when: int, cause: str | None) -> bytes:
    why = {"quality": status.name_of(code), "cause": cause} if code else {}
    return b"," + to_json({"status": code, "time": iso_time(when) if when else None} | why)[1:]


_UNKNOWN = b"null" + _ending(status.BAD_NODE_ID_UNKNOWN, 0, "there is no such tag")
