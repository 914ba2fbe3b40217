"""Finds tags: those that a user may see, by a search, or by folder. All of it is worked out in turns, when first asked
for, and kept for the next page and the next user until the tags change.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from functools import partial
from itertools import accumulate, compress
from typing import Any, TypeVar

import numpy as np

from pipeline.commands.refusal import Refusal
from pipeline.model.access import Identity, matcher
from pipeline.model.types import Mask, Objects
from pipeline.publisher.hub import Hub
from pipeline.publisher.tag_tree import ROOT, Folder, Tree
from pipeline.runtime.turns import Turn, run_steps

T = TypeVar("T")

_STEP = 4000  # names
_KEPT = 32  # results


class Catalog:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._kept: dict[tuple[object, ...], asyncio.Task[Any]] = {}  # the last used comes last

    def forget(self) -> None:
        self._kept = {}

    async def steady(self, work: Callable[[], Awaitable[T]]) -> T:
        """The result of work that no reload came between. Its slots hold until the caller next waits."""
        while True:
            plan = self._hub.plan
            try:
                result = await work()
            except (ValueError, LookupError):  # parts of two plans have met
                if plan is self._hub.plan:
                    raise
            if plan is self._hub.plan:
                return result

    async def visible(self, identity: Identity) -> Mask:
        if not identity.patterns:
            return self._hub.table.defined
        scan = partial(_scan, self._hub.table.names, _matching(*identity.patterns))
        return self._hub.table.defined & await self._keep(("visible", identity.patterns), scan)

    async def matching(self, pattern: str) -> Mask:
        return await self._keep(("match", pattern), partial(self._find, _matching(pattern), descriptions=False))

    async def containing(self, word: str) -> Mask:
        word = word.lower()

        def test(texts: list[str]) -> list[Any]:
            if word not in "\n".join(texts).lower():
                return [False] * len(texts)
            return [word in text.lower() for text in texts]

        return await self._keep(("word", word), partial(self._find, test, descriptions=True))

    async def recorded(self) -> Mask:
        scan = partial(_scan, self._hub.table.specs, lambda specs: [spec.history for spec in specs])
        return await self._keep(("history",), scan)

    async def devices(self, identity: Identity) -> dict[str, int]:
        """Those that the user sees, with how many of their tags."""
        devices = self._hub.plan.devices
        if not identity.patterns:
            return {name: len(device.slots) for name, device in devices.items()}

        async def count() -> dict[str, int]:
            visible = await self.visible(identity)
            return {
                name: tags
                for name, device in devices.items()
                if (tags := int(visible[device.slots].sum())) or visible[device.diagnostic_slots].any()
            }

        return await self._keep(("devices", identity.patterns), count)

    async def folder(self, identity: Identity, path: str) -> Folder:
        """The root needs no look at any device's tags, and a device's folders none at another's. Raises Refusal."""
        devices = await self.devices(identity)
        others = await self._keep(("tree", identity.patterns), partial(self._tree, identity, None))
        found = [others.get(path)]
        if device := next((head for head in accumulate(path.split("."), "{}.{}".format) if head in devices), None):
            tree = await self._keep(("tree", identity.patterns, device), partial(self._tree, identity, device))
            found.insert(0, tree.get(path))
        elif (towards := _towards(path, devices)) or path == ROOT:
            found.insert(0, Folder(towards, ()))
        if not (parts := [part for part in found if part]):
            raise Refusal("not_found", f"there is no folder {path[:200]!r}")
        folders = dict.fromkeys(name for part in parts for name in part.folders)
        return Folder(list(folders), sum((tuple(part.tags) for part in parts), ()))

    async def _tree(self, identity: Identity, device: str | None) -> Tree:
        """Of one device's own tags, or else of all the other tags and the aliases."""
        plan, table = self._hub.plan, self._hub.table
        names, slot_of, visible = table.names, table.slot_of, await self.visible(identity)
        if device:
            slots = np.concatenate([plan.devices[device].slots, plan.devices[device].diagnostic_slots])
            listed = names[slots[visible[slots]]].tolist()
        else:
            rest = visible.copy()
            for each in plan.devices.values():
                rest[each.slots] = rest[each.diagnostic_slots] = False
            aliases = np.array(list(plan.aliases), object)
            shown = await _scan(aliases, lambda some: [visible[slot_of[alias]] for alias in some])
            listed = [*names[rest], *aliases[shown]]
        await run_steps((tree := Tree(listed, None, plan.devices)).built())
        return tree

    async def _find(self, test: Callable[[list[str]], list[Any]], descriptions: bool) -> Mask:
        """A tag is also found by an alias."""
        table = self._hub.table
        slot_of, described, aliases = table.slot_of, table.descriptions, np.array(list(self._hub.plan.aliases), object)
        found, turn = await _scan(table.names, test), Turn()
        for start in range(0, len(aliases), _STEP):
            some = aliases[start : start + _STEP].tolist()
            found[[slot_of[alias] for alias in compress(some, test(some))]] = True
            await turn.give_way()
        if descriptions:
            slots = np.fromiter(described, np.intp, len(described))
            found[slots[await _scan(np.fromiter(described.values(), object, len(slots)), test)]] = True
        return found

    async def _keep(self, key: tuple[object, ...], work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        task = self._kept[key] = self._kept.pop(key) if key in self._kept else asyncio.create_task(work())
        if len(self._kept) > _KEPT:
            del self._kept[next(iter(self._kept))]
        result: T = await asyncio.shield(task)
        return result


def _towards(path: str, devices: Iterable[str]) -> list[str]:
    """The folders in this one that are devices or lead to some, since a device's name may hold dots."""
    start = "" if path == ROOT else f"{path}."
    return [start + name.removeprefix(start).partition(".")[0] for name in devices if name.startswith(start)]


def _matching(*patterns: str) -> Callable[[list[str]], list[Any]]:
    matches = matcher(*patterns)
    return lambda names: list(map(bool, map(matches, names)))


async def _scan(column: Objects, test: Callable[[list[Any]], list[Any]]) -> Mask:
    found, turn = np.zeros(len(column), np.bool_), Turn()
    for start in range(0, len(column), _STEP):
        if any(passed := test(column[start : start + _STEP].tolist())):
            found[start : start + _STEP] = passed
        await turn.give_way()
    return found
