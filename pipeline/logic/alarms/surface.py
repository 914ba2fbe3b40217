"""The gateway's alarms: those in the config, and those that CNCs report."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, ValuesView
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

from pipeline.config.plan import Plan
from pipeline.config.sections.alarms import AlarmSettings
from pipeline.logic.alarms.condition import FAULT, Condition, Refusal, may
from pipeline.logic.alarms.journal import Journal, State
from pipeline.logic.alarms.logbook import Logbook
from pipeline.logic.alarms.monitor import Monitor
from pipeline.logic.alarms.out_of_service import OutOfService
from pipeline.logic.alarms.rules import Rule, make_rule
from pipeline.logic.calculated import Bindings
from pipeline.model import status
from pipeline.model.access import Identity, Role
from pipeline.model.driver import ALARM_LIST
from pipeline.model.records import AlarmEvent
from pipeline.model.table import TagTable
from pipeline.publisher.hub import Commit, Hub, ReloadDiff, Surface
from pipeline.runtime.turns import map_in_turns

log = logging.getLogger(__name__)

_SHOWN = 200  # alarms in `state`
_SHOWN_KEYS = ("alarm", "severity", "enabled", "active", "retain", "acknowledged", "shelving", "message", "time")
_CNC = AlarmSettings.model_construct(severity=800)

Actions = Mapping[str, Callable[[Condition], str]]  # by alarm


class Alarms(Surface):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._logbook = Logbook()
        self.listeners: list[Callable[[AlarmEvent], None]] = [self._logbook.note]  # they must not change the event
        self.conditions: dict[str, Condition] = {}
        self.listed: dict[str, AlarmEvent] = {}  # the last event of each alarm that an operator should see
        self._summary: dict[str, Any] = {}  # of `listed`, until that changes
        self._rules: dict[str, Rule] = {}
        self._revised: set[str] = set()  # alarms that a reload changed, until that has been told
        self._removed: list[AlarmEvent] = []  # the same, for those that it removed
        self._monitor: Monitor | None = None
        self._out_of_service = OutOfService(hub)
        self._journal = Journal(hub.plan.settings.state_dir / "alarms.sqlite")
        self._bindings = Bindings(hub.table, ())
        self._shelf_timers: dict[str, tuple[int, asyncio.TimerHandle]] = {}  # each with its `shelved_until`
        self._cnc: dict[str, set[str]] = {}  # the names of the conditions of each CNC alarm tag
        self._unwatch: list[Callable[[], None]] = []

    async def prepare(self) -> None:
        self.hub.stream.listed_alarms = self.listed
        saved = self._journal.load()
        self._compile(self.hub.plan, self.hub.table, saved)()
        self._watch_cncs(_cnc_sources(self.hub.table, slice(None)), saved)
        for name in saved.keys() - self.conditions.keys():
            self._journal.note(name, None)
        for name in saved.keys() & self.conditions.keys():
            self._follow(self.conditions[name])

    async def start(self) -> None:
        self.settle()

    def prepare_reload(self, diff: ReloadDiff) -> Commit:
        differs = diff.plan.settings.alarms != diff.previous.settings.alarms
        differs = differs or self._bindings.differ_in(diff.draft)
        use = self._compile(diff.plan, diff.draft, {}) if differs else None
        slots = [diff.draft.slot_of[source] for source in list(self._cnc) if source in diff.draft.slot_of]
        sources = _cnc_sources(diff.draft, [*slots, *diff.touched.tolist()])

        def commit() -> None:
            if use:
                use()
            elif self._monitor:
                self._monitor.grow()
            self._watch_cncs(sources, {})

        return commit

    async def stop(self) -> None:
        self._detach()
        self._unwatch_cncs()
        await self._journal.close()  # after the action in hand, which may start a timer
        for _, timer in self._shelf_timers.values():
            timer.cancel()
        self._logbook.flush()

    def state(self) -> dict[str, Any]:
        self._summary = self._summary or _summary_of(self.listed.values())
        figures = {"configured": len(self._rules), "shelved": len(self._shelf_timers), "error": self._journal.error}
        return {"alarms": figures | self._summary}

    async def act(self, identity: Identity, name: str, action: Callable[[Condition], str]) -> None:
        """Run a method of Condition for an operator. It takes effect only once it is on disk. Raises Refusal."""
        if isinstance(result := (await self.act_on_each(identity, {name: action}))[name], Refusal):
            raise result

    async def act_on_each(self, identity: Identity, actions: Actions) -> dict[str, AlarmEvent | Refusal]:
        """The same for several alarms, with one write to the disk."""
        return await asyncio.shield(self._act(identity, actions))  # a caller who leaves must not part disk from memory

    async def _act(self, identity: Identity, actions: Actions) -> dict[str, AlarmEvent | Refusal]:
        results: dict[str, AlarmEvent | Refusal] = {}
        drafts: dict[str, State | None] = {}
        async with self._journal.lock:
            for name, action in actions.items():
                try:
                    draft = replace(self._condition_for(identity, name), user=identity.name)
                    draft.stamp(action(draft), time.time_ns())
                    drafts[name] = _stored(draft)
                except Refusal as refusal:
                    results[name] = refusal
            try:
                if drafts:
                    await self._journal.keep(drafts)
            except Refusal as refusal:
                return results | dict.fromkeys(drafts, refusal)
            done = await map_in_turns(lambda name: (name, self._carry_out(identity, name, actions[name])), drafts)
            return results | dict(done)

    def _carry_out(self, identity: Identity, name: str, action: Callable[[Condition], str]) -> AlarmEvent | Refusal:
        try:  # the alarm may have moved meanwhile, even been raised anew
            condition = self._condition_for(identity, name)
            change = action(condition)
        except Refusal as refusal:
            self._journal.note(name, _stored(self.conditions[name]) if name in self.conditions else None)
            return refusal
        condition.user = identity.name
        if self._monitor:
            condition.quality = self._monitor.quality(condition)
        self._announce(condition, change, time.time_ns())
        return condition.event()

    def _condition_for(self, identity: Identity, name: str) -> Condition:
        condition = self.conditions.get(name)
        if not condition:
            raise Refusal("BadNodeIdUnknown")
        if not may(identity, Role.WRITE, condition.tags):
            raise Refusal("BadUserAccessDenied")
        return condition

    def _unwatch_cncs(self) -> None:
        while self._unwatch:
            self._unwatch.pop()()

    def _detach(self) -> None:
        if self._monitor and self.hub.detect_alarms:
            self.hub.detect_alarms = None
            self._monitor.close()

    def _compile(self, plan: Plan, tags: TagTable, saved: dict[str, State]) -> Commit:
        old, states = self._rules, {name: state["condition"] for name, state in saved.items()}
        rules = {
            name: make_rule(name, settings, tags, old.get(name), states.get(name, {}))
            for name, settings in plan.settings.alarms.items()
        }
        bindings = Bindings(tags, (name for rule in rules.values() for name in rule.names))
        listed, explains = list(rules.values()), self._out_of_service.explains
        monitor = Monitor(self.hub.table, tags, listed, self._report, explains, self._monitor) if rules else None
        edited = [name for name, rule in rules.items() if rule is not old.get(name)]
        removed = [name for name in old if name not in rules]

        def use() -> None:
            self._detach()
            for name in edited:
                rules[name].take_effect(old.get(name), self.hub.table)
                self.conditions[name] = rules[name].condition
            self._revised.update(name for name in edited if name in old)
            if monitor:
                monitor.start()
                self.hub.detect_alarms = monitor.take
            self._rules, self._bindings, self._monitor = rules, bindings, monitor
            for name in removed:
                self._remove(self.conditions.pop(name))

        return use

    def _watch_cncs(self, sources: set[str], saved: dict[str, State]) -> None:
        self._unwatch_cncs()
        hub = self.hub
        for source in self._cnc.keys() - sources:
            for name in self._cnc.pop(source):
                self._remove(self.conditions.pop(name))
        for source in sources:
            self._cnc.setdefault(source, set())
            self._unwatch.append(hub.watches.add([hub.table.slot_of[source]], partial(self._read_cnc, source)))
        for name, state in saved.items():
            if state["cnc"] in sources and name not in self.conditions:
                self._add_cnc(name, state["cnc"], state["condition"])

    def settle(self) -> None:
        while self._removed:
            self._tell(self._removed.pop(0))
        while self._revised:
            if (name := self._revised.pop()) in self.listed and name in self.conditions:
                self._announce(self.conditions[name], "revised", time.time_ns())
        if self._monitor:
            self._monitor.evaluate()
        for source in self._cnc:
            self._read_cnc(source)

    def _add_cnc(self, name: str, source: str, state: State) -> None:
        self.conditions[name] = Condition(name, "cnc", _CNC, [source], **state)
        self._cnc[source].add(name)

    def _read_cnc(self, source: str) -> None:
        """The tag holds a line `ID: message` for each alarm that stands."""
        table, now = self.hub.table, time.time_ns()
        slot = table.slot_of[source]
        quality = int(table.status[slot])
        good = status.is_good(quality)
        lines = str(table.value(slot)).split("\n") if good else []
        standing = {f"{source}.{line.partition(': ')[0]}": line for line in lines if line}
        for name in standing.keys() - self.conditions.keys():
            self._add_cnc(name, source, {})
        for name in sorted(self._cnc[source]):
            condition = self.conditions[name]
            level = int(name in standing) if good or self._out_of_service.has(slot) else condition.level
            self._report(condition, level, quality, standing.get(name, condition.message), now)

    def _report(self, condition: Condition, level: int, quality: int, message: str, when: int) -> None:
        before, condition.quality = condition.quality, quality
        change = condition.move(level, message)
        if change or (quality != before and (condition.retain or FAULT in (before, quality))):
            self._announce(condition, change or "quality", when)

    def _announce(self, condition: Condition, change: str, when: int) -> None:
        condition.stamp(change, when)
        event, name = self._follow(condition), condition.name
        self._journal.note(name, _stored(condition))
        if condition.kind == "cnc" and condition.at_rest and condition.confirmed:
            self._cnc[condition.tags[0]].remove(name)
            del self.conditions[name]
        self._tell(event)

    def _follow(self, condition: Condition) -> AlarmEvent:
        """Bring the list and the timers in line with a condition."""
        event, name = condition.event(), condition.name
        self._summary = {}
        if condition.retain:
            self.listed[name] = event
        else:
            self.listed.pop(name, None)
        if self._monitor:
            self._monitor.follow(condition)
        until = condition.shelved_until
        # A running timer is left alone, so that setting the clock neither ends a shelf nor makes it longer.
        if name in self._shelf_timers and self._shelf_timers[name][0] != until:
            self._shelf_timers.pop(name)[1].cancel()
        if until and name not in self._shelf_timers:
            seconds = min((until - time.time_ns()) / 1e9, condition.settings.max_shelve)
            timer = asyncio.get_running_loop().call_later(
                max(seconds, 0), lambda: self._announce(condition, condition.unshelve(), time.time_ns())
            )
            self._shelf_timers[name] = until, timer
        return event

    def _remove(self, condition: Condition) -> None:
        last = replace(condition, level=0, acknowledged=True, confirmed=True, shelved_until=None)
        last.stamp("removed", time.time_ns())
        event = self._follow(last)
        if not condition.at_rest:
            self._journal.note(condition.name, None)
            self._removed.append(event)

    def _tell(self, event: AlarmEvent) -> None:
        self.hub.stream.record_alarm(event)
        for listener in self.listeners:
            try:
                listener(event)
            except Exception:
                log.exception("an alarm event could not be passed on")


def _stored(condition: Condition) -> State | None:
    if condition.at_rest:
        return None
    return {"cnc": condition.tags[0] if condition.kind == "cnc" else None, "condition": condition.saved()}


def _cnc_sources(tags: TagTable, slots: slice | list[int]) -> set[str]:
    return {name for name, spec in zip(tags.names[slots], tags.specs[slots], strict=True) if spec.form == ALARM_LIST}


def _summary_of(events: ValuesView[AlarmEvent]) -> dict[str, Any]:
    worst = sorted(events, key=itemgetter("severity", "time"), reverse=True)[:_SHOWN]
    return {
        "active": sum(map(itemgetter("active"), events)),
        "unacknowledged": len(events) - sum(map(itemgetter("acknowledged"), events)),
        "list": [{key: event[key] for key in _SHOWN_KEYS} for event in worst],
    }
