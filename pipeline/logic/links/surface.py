"""Runs the links: watches their tags, and sends what is due through the write router.

A device has one call under way, and values are worked out just before it. So a slow device gets fewer writes, not late
ones. Nothing is written while the publisher is behind a worker that a value comes from.
"""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from pipeline.auth.audit import audit
from pipeline.config.sections.links import status_tags
from pipeline.expressions import Plain
from pipeline.formats.decimals import as_meant
from pipeline.logic.links.link import Fitted, Link, State, fit, refusal_text
from pipeline.logic.links.wiring import Wiring, wire
from pipeline.logic.own_tags import Shown, changes_of
from pipeline.model import status
from pipeline.model.access import Identity, Role
from pipeline.model.batch import Batch
from pipeline.model.coerce import Refused
from pipeline.model.table import TagTable
from pipeline.model.types import DataType, Value
from pipeline.publisher.hub import Commit, Hub, ReloadDiff, Surface
from pipeline.runtime.tasks import Tasks
from pipeline.runtime.turns import stand_in_line

AUDIT_EVERY = 3600.0  # seconds between two records of one link with one outcome
_IDENTITY = Identity("gateway", Role.WRITE, "link")
_AT_ONCE = 50  # links in one call, which is about one turn's work
_LOOK_AGAIN = 0.1  # seconds, while the publisher is behind
_LISTED = 200
_AWAY = {
    status.BAD_NO_COMMUNICATION,
    status.BAD_NOT_CONNECTED,
    status.BAD_COMMUNICATION_ERROR,
    status.BAD_WAITING_FOR_INITIAL_DATA,
    status.BAD_OUT_OF_SERVICE,
    status.BAD_NODE_ID_UNKNOWN,
}


@dataclass(eq=False)
class _Running:
    target: str
    wiring: Wiring
    link: Link
    unwatch: Callable[[], None] | None = None
    timer: asyncio.TimerHandle | None = None
    withdrawal: asyncio.Future[None] | None = None  # of the call that it is in
    shown: tuple[State, str] = (State.WAITING, "")
    audited: dict[int, tuple[float, int]] = field(default_factory=dict)  # by outcome: when, and the writes since

    def withdraw(self) -> None:
        if self.withdrawal and not self.withdrawal.done():
            self.withdrawal.set_result(None)

    def detach(self) -> None:
        self.withdraw()
        if self.unwatch:
            self.unwatch()
        if self.timer:
            self.timer.cancel()


class Links(Surface):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._links: dict[str, _Running] = {}  # by the target's own name
        self._due: dict[int, dict[_Running, None]] = {}  # in order, for each device that is being served
        self._failing: dict[str, _Running] = {}
        self._first_status: Batch | None = None  # of the links that a reload adds
        self._writes = 0
        self._tasks = Tasks()

    async def prepare(self) -> None:
        table = self.hub.table
        for target, wiring in wire(self.hub.plan, table).items():
            self._links[target] = _Running(target, wiring, Link(wiring.settings))
        table.apply(_first_status(table, list(self._links)))  # nobody listens yet

    async def start(self) -> None:
        for running in self._links.values():
            self._attach(running)

    def prepare_reload(self, diff: ReloadDiff) -> Commit:
        wirings, links = wire(diff.plan, diff.draft), self._links
        changed = {name: new for name, new in wirings.items() if name not in links or links[name].wiring != new}
        removed = links.keys() - wirings.keys()
        first_status = _first_status(diff.draft, [name for name in wirings if name not in links])

        def commit() -> None:
            self._first_status = first_status
            for target in removed:
                links.pop(target).detach()
                self._failing.pop(target, None)
            for target, wiring in changed.items():
                running = links.setdefault(target, _Running(target, wiring, Link(wiring.settings)))
                running.detach()
                if wiring.target != running.wiring.target:  # it is another place now
                    running.link.lose_target()
                running.wiring, running.link.settings = wiring, wiring.settings
                self._attach(running)

        return commit

    def settle(self) -> None:
        first_status, self._first_status = self._first_status, None
        if first_status:
            self.hub.emit(first_status)

    async def stop(self) -> None:
        for running in self._links.values():
            running.detach()
        self._links.clear()
        await self._tasks.cancel()

    def state(self) -> dict[str, Any]:
        if not self._links:
            return {}
        listed = dict(islice(self._failing.items(), _LISTED)) | dict(islice(self._links.items(), _LISTED))
        rows = [
            {
                "target": target,
                "expression": running.wiring.settings.expression[:300],
                "state": running.shown[0].value,
                "error": running.shown[1] or None,
                "writes": running.link.writes,
            }
            for target, running in islice(listed.items(), _LISTED)
        ]
        counts = {"configured": len(self._links), "failing": len(self._failing), "writes": self._writes}
        return {"links": counts | {"list": rows}}

    def _attach(self, running: _Running) -> None:
        wiring = running.wiring
        slots = [slot for slot in (*wiring.inputs.values(), wiring.target, wiring.connected) if slot is not None]
        running.unwatch = self.hub.watches.add(slots, partial(self._changed, running))
        self._enqueue(running)

    def _changed(self, running: _Running) -> None:
        """What must not be missed, however brief, is noted here."""
        if self._why_away(running.wiring):
            running.link.lose_target()
        if running.withdrawal and self._bad_input(running.wiring):
            running.withdraw()
        self._enqueue(running)

    def _enqueue(self, running: _Running) -> None:
        if (device := running.wiring.device) not in self._due:
            self._due[device] = {}
            self._tasks.spawn(self._serve(device))
        self._due[device][running] = None

    async def _serve(self, device: int) -> None:
        due = self._due[device]
        try:
            while due:
                await stand_in_line()
                for running in (some := list(islice(due, _AT_ONCE))):
                    del due[running]
                some = [running for running in some if self._exists(running) and not running.withdrawal]
                writes = {running: fitted for running in some if (fitted := self._decide(running))}
                if writes:
                    await self._write(writes, some)
                else:
                    self._show(some)
        finally:
            del self._due[device]

    def _decide(self, running: _Running) -> Fitted | None:
        """What to write now, if anything."""
        link, wiring, table, now = running.link, running.wiring, self.hub.table, time.monotonic()
        if running.timer:
            running.timer.cancel()
        away, bad = self._why_away(wiring), self._bad_input(wiring)
        if away or bad:
            if away:
                link.lose_target()
            state, (name, code) = (State.NO_VALUE, bad) if bad else (State.TARGET_AWAY, (running.target, away))
            if wiring.disabled:  # on purpose, so no fault
                link.hold(State.DISABLED, "")
            elif code == status.BAD_WAITING_FOR_INITIAL_DATA:
                link.hold(State.WAITING, "")
            else:
                link.hold(state, f"{name} is {status.name_of(code)}{self._cause(name)}")
            return None
        assert wiring.target is not None and wiring.spec
        if (value := wiring.expression.evaluate(self._value_of)) is None:
            link.hold(State.NO_VALUE, "the expression has no value, as after a division by zero")
            return None
        try:
            fitted = fit(value, int(table.types[wiring.target]), wiring.spec)
        except Refused as refusal:
            link.hold(State.REFUSED, refusal_text(refusal))
            return None
        if link.wants_to_write(fitted.raw, self._held(wiring) if link.in_doubt else None, now):
            if all(self.hub.up_to_date.get(worker, bool)() for worker in wiring.workers):
                return fitted
            link.hold(State.WAITING, "")
            link.due = now + _LOOK_AGAIN
        if link.due < math.inf:
            running.timer = asyncio.get_running_loop().call_later(link.due - now, self._enqueue, running)
        return None

    async def _write(self, writes: dict[_Running, Fitted], looked_at: list[_Running]) -> None:
        withdrawal: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        for running, fitted in writes.items():
            running.link.sending(fitted.raw)
            running.withdrawal = withdrawal
        origin = self.hub.writes.origin(time.monotonic(), hung_up=withdrawal)
        values = [(running.target, fitted.value) for running, fitted in writes.items()]
        self._show(looked_at)
        codes = await self.hub.writes.write(_IDENTITY, values, origin, audited=False)
        self._writes += len(codes)
        for (running, fitted), code in zip(writes.items(), codes, strict=True):
            running.withdrawal = None
            running.link.answered(code, time.monotonic(), running.wiring.read_within)
            _audit(running, fitted.value, code)
            self._enqueue(running)
        self._show(list(writes))

    def _cause(self, name: str) -> str:
        if (slot := self.hub.table.slot_of.get(name)) is None:
            return ": its device has not told of such a tag"
        [cause] = self.hub.causes.of(np.array([slot]))
        return f": {cause}" if cause else ""

    def _value_of(self, name: str) -> Value | None:
        table = self.hub.table
        if (slot := table.slot_of.get(name)) is None:  # an element, which the expression finds in its array
            return None
        value = table.value(slot)
        return as_meant(value) if isinstance(value, float) and table.types[slot] == DataType.FLOAT32 else value

    def _exists(self, running: _Running) -> bool:
        return self._links.get(running.target) is running

    def _why_away(self, wiring: Wiring) -> int:
        """A status, which is 0 while the target can be reached."""
        if wiring.target is None:
            return status.BAD_NODE_ID_UNKNOWN
        if (code := int(self.hub.table.status[wiring.target])) in _AWAY:
            return code
        return 0 if wiring.connected is None or self.hub.table.bits[wiring.connected] else status.BAD_NO_COMMUNICATION

    def _bad_input(self, wiring: Wiring) -> tuple[str, int] | None:
        for name, slot in wiring.inputs.items():
            code = status.BAD_NODE_ID_UNKNOWN if slot is None else int(self.hub.table.status[slot])
            if not status.is_good(code):
                return name, code
        return None

    def _held(self, wiring: Wiring) -> Value | None:
        table, slot = self.hub.table, wiring.target
        if slot is None or not wiring.spec or not status.is_good(int(table.status[slot])):
            return None
        try:
            value = table.value(slot)
            return fit(value, int(table.types[slot]), wiring.spec).raw if isinstance(value, Plain) else None
        except (Refused, ValueError, OverflowError):
            return math.nan  # which equals nothing that the link may have sent

    def _show(self, looked_at: list[_Running]) -> None:
        shown: Shown = {}
        for running in filter(self._exists, looked_at):
            if (now := (running.link.state, running.link.reason)) != running.shown:
                running.shown = now
                shown |= _status(running.target, *now)
                self._failing.pop(running.target, None)
                if running.link.reason:
                    self._failing[running.target] = running
        if shown:
            self.hub.emit(changes_of(self.hub.table, shown))


def _status(target: str, state: State, reason: str) -> Shown:
    ok, text = status_tags(target)
    words = f"{state}: {reason}" if reason else state.value
    return {ok.name: (state is State.OK, status.GOOD), text.name: (words, status.GOOD)}


def _first_status(table: TagTable, targets: list[str]) -> Batch:
    return changes_of(table, {k: v for target in targets for k, v in _status(target, State.WAITING, "").items()})


def _audit(running: _Running, value: Value, code: int) -> None:
    now = time.monotonic()
    last, count = running.audited.get(code, (-math.inf, 0))
    if now - last < AUDIT_EVERY:
        running.audited[code] = last, count + 1
    else:
        running.audited[code] = now, 0
        tags = [(running.target[:300], repr(value)[:300])]
        audit("write", _IDENTITY.name, _IDENTITY.via, status.name_of(code), tags=tags, count=count + 1)
