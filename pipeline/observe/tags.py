"""The publisher's part of the state API: tag values in pages, and which tags change most."""

import asyncio
import itertools
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.formats.plain import iso_time, plain_value
from pipeline.model import status
from pipeline.model.access import matcher
from pipeline.model.batch import Batch
from pipeline.model.errors import UserError
from pipeline.model.selection import is_wild
from pipeline.model.table import grown
from pipeline.model.types import Mask, Objects, Slots, type_name
from pipeline.publisher.diagnostics import why_lost
from pipeline.publisher.hub import Hub, ReloadDiff, Surface
from pipeline.runtime.turns import Turn

SNAPSHOT_SECONDS = 60.0  # since its last page
MAX_SNAPSHOTS = 8
_NAMES_A_TURN = 10_000  # then the drain gets its turn
_ENTRIES_A_STEP = 200
_KEPT_MATCHES = 4
_MOST_EXPLAINED = 500  # devices in one state


@dataclass
class _Snapshot:
    names: Objects
    values: Batch  # of every slot, so a row is a slot
    expiry: asyncio.TimerHandle | None = None


class TagQueries(Surface):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._snapshots: dict[str, _Snapshot] = {}
        self._snapshot_ids = itertools.count(time.monotonic_ns())  # a cursor from before a restart must not match
        self._matches: dict[str, Mask] = {}  # by pattern
        self._changes = np.zeros(0, np.uint32)  # by slot, counted only while someone looks
        self._baselines: dict[int, tuple[float, NDArray[np.uint32]]] = {}  # by sampler

    async def prepare(self) -> None:
        self.hub.queries |= {name: getattr(self, name) for name in ("entries", "bad_tags", "sample", "end_sampling")}

    async def bad_tags(self) -> dict[str, Any]:
        return self.state()

    def state(self) -> dict[str, Any]:
        """The supervisor joins `bad_by_device` to its devices."""
        causes, slots = self.hub.causes, self.hub.causes.bad_slots()
        if not len(slots):
            return {"bad_tags": 0, "bad_by_device": {}}
        found = causes.by_device(slots)
        # Those that answer go first, since a lost device has its last error to speak for it.
        explained = sorted(found, key=lambda name: bool(why_lost(self.hub.table, self.hub.plan.devices[name])))
        firsts = np.array([found[name][1] for name in explained[:_MOST_EXPLAINED]], np.intp)
        words = dict(zip(explained, causes.of(firsts), strict=False))
        by_device = {name: (count, words.get(name, "")) for name, (count, _) in found.items()}
        return {"bad_tags": len(slots), "bad_by_device": by_device}

    async def entries(
        self,
        pattern: str,
        limit: int,
        cursor: str | None = None,
        snapshot: bool = False,
        device: str | None = None,
        bad: bool = False,
        offset: int | None = None,
    ) -> dict[str, Any]:
        """A cursor is `snapshot:slot`, where a live one names no snapshot."""
        table = self.hub.table
        if offset is not None:
            if cursor or snapshot:
                raise UserError("`offset` goes with neither `cursor` nor `snapshot`")
            matching = await self._matching(pattern)
            found = self._candidates(device, 0, len(matching), bad)
            found = np.flatnonzero(matching) if isinstance(found, range) else found[matching[found]]
            entries = await self._in_turns(table.names, table.read(found[offset : offset + limit]))
            return {"entries": entries, "offset": offset, "total": len(found)}
        key, _, start = cursor.partition(":") if cursor else (self._take_snapshot() if snapshot else "", "", "0")
        if not start.isdecimal() or (key and key not in self._snapshots):
            raise UserError("the cursor is unknown or has expired; start again without one")
        frozen = self._use_snapshot(key) if key else None
        names = frozen.names if frozen else table.names
        first, end = min(int(start), len(names)), len(names)
        if not (frozen or is_wild(pattern)):
            slot = table.slot_of.get(pattern, -1)
            first, end = max(first, slot), slot + 1
        slots = await _search(names, self._candidates(device, first, end, bad), pattern, limit + 1)
        more = len(slots) > limit
        wanted = np.array(slots[:limit], np.intp)
        page = frozen.values.take(wanted) if frozen else table.read(wanted)
        if key and not more:
            self._snapshots.pop(key, None)
        return {"entries": await self._in_turns(names, page), "cursor": f"{key}:{slots[limit]}" if more else None}

    async def _in_turns(self, names: Objects, page: Batch) -> list[dict[str, Any]]:
        entries, turn = [], Turn()
        for first in range(0, len(page), _ENTRIES_A_STEP):
            entries += _entries(self.hub, names, page.take(slice(first, first + _ENTRIES_A_STEP)))
            await turn.give_way()
        return entries

    async def _matching(self, pattern: str) -> Mask:
        """By slot. The last few are kept, since a screen asks the same again and again."""
        table = self.hub.table
        if not pattern.strip("*") and pattern:
            return table.defined
        while pattern not in self._matches:
            names, matching = table.names, np.zeros(len(table), np.bool_)
            matching[await _search(names, range(len(names)), pattern, len(names))] = True
            if names is table.names:  # no reload came between
                self._matches = dict([*self._matches.items(), (pattern, matching)][-_KEPT_MATCHES:])
        return self._matches[pattern]

    def reload(self, diff: ReloadDiff) -> None:
        self._matches = {}

    def _candidates(self, device: str | None, start: int, end: int, bad: bool) -> Slots | range:
        if device is not None:
            if device not in self.hub.plan.devices:
                raise UserError(f"no device named {device!r}")
            owners, index = self.hub.table.device, self.hub.plan.devices[device].index
            if bad:
                slots = self.hub.causes.bad_slots()
                slots = slots[owners[slots] == index]
            else:
                slots = np.flatnonzero(owners == index)
        elif bad:
            slots = self.hub.causes.bad_slots()
        else:
            return range(start, end)
        return slots[slots.searchsorted(start) : slots.searchsorted(end)]

    def _take_snapshot(self) -> str:
        if len(self._snapshots) >= MAX_SNAPSHOTS:
            raise UserError(f"{MAX_SNAPSHOTS} snapshots are open; read one to its end, or let it expire")
        table, key = self.hub.table, str(next(self._snapshot_ids))
        self._snapshots[key] = _Snapshot(table.names, table.read(np.arange(len(table))))
        return key

    def _use_snapshot(self, key: str) -> _Snapshot:
        snapshot = self._snapshots[key]
        if snapshot.expiry:
            snapshot.expiry.cancel()
        snapshot.expiry = asyncio.get_running_loop().call_later(SNAPSHOT_SECONDS, self._snapshots.pop, key, None)
        return snapshot

    async def sample(self, sampler: int, hottest: int) -> dict[str, Any]:
        """The surfaces' state, and from one pass over the changes since this sampler's last, their sum and the top."""
        if not self._baselines:
            self.hub.sinks.append(self._count)
        counts, now = self._fitted_changes().copy(), time.monotonic()
        since, before = self._baselines.get(sampler, (now - 1, counts))
        self._baselines[sampler] = now, counts
        changes = counts.copy()
        changes[: len(before)] -= before
        top = _largest(changes, hottest)
        table, values, seconds = self.hub.table, self.hub.table.read(top), now - since
        rows = [
            entry | {"changes_per_second": round(count / seconds, 1)}
            for entry, count in zip(_entries(self.hub, table.names, values), changes[top].tolist(), strict=True)
            if entry["tag"]
        ]
        totals = {"tags": int(np.count_nonzero(changes)), "per_second": round(int(changes.sum()) / seconds, 1)}
        return self.hub.state() | {"hottest": rows, "changes": totals}

    async def end_sampling(self, sampler: int) -> None:
        if self._baselines.pop(sampler, None) and not self._baselines:
            self.hub.sinks.remove(self._count)
            self._changes = np.zeros(0, np.uint32)

    def _count(self, batch: Batch) -> None:
        self._fitted_changes()[batch.where] += 1

    def _fitted_changes(self) -> NDArray[np.uint32]:
        self._changes = grown(self._changes, len(self.hub.table))
        return self._changes


def _largest(changes: NDArray[np.uint32], count: int) -> NDArray[np.intp]:
    """The slots that changed most. Peeling off the top is quicker than a partial sort, since most counts tie."""
    top: list[int] = []
    ceiling = int(changes.max(initial=0))
    while ceiling and len(top) < count:
        top += (changes == ceiling).nonzero()[0][: count - len(top)].tolist()
        ceiling = int((changes * (changes < ceiling)).max()) if len(top) < count else 0
    return np.array(top, np.intp)


async def _search(names: Objects, slots: Slots | range, pattern: str, most: int) -> list[int]:
    """It looks first at no more names than a page holds, since often all of them match."""
    match, size = matcher(pattern), min(most, _NAMES_A_TURN)
    found: list[int] = []
    while True:
        piece, slots, size = slots[:size], slots[size:], _NAMES_A_TURN
        some = np.arange(piece.start, piece.stop) if isinstance(piece, range) else piece
        some = some[names[some].astype(np.bool_)]
        hits = some.tolist() if pattern == "*" else itertools.compress(some.tolist(), map(match, names[some].tolist()))
        found += itertools.islice(hits, most - len(found))
        if len(found) == most or not len(slots):
            return found
        await asyncio.sleep(0)


def _entries(hub: Hub, names: Objects, batch: Batch) -> list[dict[str, Any]]:
    times, types, codes = batch.time.tolist(), batch.types.tolist(), batch.status.tolist()
    time_texts = {when: iso_time(when) if when else None for when in set(times)}
    type_names = {code: type_name(code) for code in set(types)}
    qualities = {code: status.name_of(code) for code in set(codes)}
    described = names[batch.slots].tolist(), hub.table.specs[batch.slots].tolist(), hub.causes.of(batch.slots)
    columns = *described, batch.values(), types, codes, times
    return [
        {
            "tag": name,
            "value": plain_value(value, kind),
            "unit": spec.unit,
            "type": type_names[kind],
            "status": code,
            "quality": qualities[code],
            "cause": cause if cause and status.is_bad(code) else None,  # a snapshot may be from before the tag went Bad
            "time": time_texts[when],
        }
        for name, spec, cause, value, kind, code, when in zip(*columns, strict=True)
    ]
