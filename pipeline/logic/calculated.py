"""Keeps calculated tags current.

Results enter the table in the order of their dependencies, and leave as one batch. So nobody sees a value that was
made from one new input and one old one.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import TYPE_CHECKING

import numpy as np

from pipeline.config.plan import Plan
from pipeline.expressions import Expression, parse, tag_of
from pipeline.expressions.formulas import Formula, Formulas
from pipeline.model import status
from pipeline.model.batch import Batch
from pipeline.model.table import TagTable
from pipeline.model.types import Mask, Slots
from pipeline.publisher.hub import Commit, Hub, ReloadDiff, Surface

if TYPE_CHECKING:
    from pipeline.logic.stateful.keeper import Keeper


class Bindings:
    """The slots that some names stand for, so that a reload that leaves them alone rebuilds nothing."""

    def __init__(self, tags: TagTable, names: Iterable[str]) -> None:
        self._slots = {tag: tags.slot_of.get(tag) for name in names for tag in (name, tag_of(name, tags.slot_of))}

    def differ_in(self, tags: TagTable) -> bool:
        return any(tags.slot_of.get(name) != slot for name, slot in self._slots.items())


class Calculator(Surface):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._parsed: dict[str, Expression] = {}  # by text, so that a reload parses only what is new
        self._formulas: Formulas | None = None
        self._bindings = Bindings(hub.table, ())
        self._chained = False  # whether any calculated tag uses another
        self._keeper: Keeper | None = None  # once an expression has had memory
        self._in_gap: Slots = np.zeros(0, np.intp)  # only a result ends their gap, so an unchanged one is news too

    async def prepare(self) -> None:
        self._compile(self.hub.plan, self.hub.table)()

    async def start(self) -> None:
        self.settle()

    async def stop(self) -> None:
        if self._keeper:
            self.hub.calculate = None
            await self._keeper.stop()

    def settle(self) -> None:
        if changes := self._evaluate():
            self.hub.emit_derived(changes)

    def prepare_reload(self, diff: ReloadDiff) -> Commit:
        new, old = diff.plan, diff.previous
        same = new.calculated == old.calculated and new.settings.calculated == old.settings.calculated
        if same and new.settings.schedules == old.settings.schedules and not self._bindings.differ_in(diff.draft):
            return super().prepare_reload(diff)
        return self._compile(diff.plan, diff.draft)

    def reload(self, diff: ReloadDiff) -> None:
        if self._formulas:
            self._formulas.grow(len(self.hub.table))

    def _compile(self, plan: Plan, tags: TagTable) -> Commit:
        settings = dict(
            zip(plan.calculated_slots, (plan.settings.calculated[t.name] for t in plan.calculated), strict=True)
        )
        texts = {slot: (one.expression, one.reset_when, one.reset_on_change) for slot, one in settings.items()}
        parsed = {text: self._parsed.get(text) or parse(text) for own in texts.values() for text in own if text}
        bindings = Bindings(tags, (name for one in parsed.values() for name in one.names))
        names = {slot: [name for text in own if text for name in parsed[text].names] for slot, own in texts.items()}
        ranks = _ranks(names, tags)
        listed = [Formula(slot, parsed[own[0]], tags.specs[slot].type, ranks[slot]) for slot, own in texts.items()]
        keeper, use_memory = self._keeper, None
        if not keeper and any(one.has_memory for one in parsed.values()):
            from pipeline.logic.stateful.keeper import Keeper

            keeper = Keeper(self.hub, plan.settings.state_dir, self.settle)
        if keeper:
            formulas, use_memory = keeper.prepare(plan, tags, listed, parsed)
        else:
            formulas = Formulas(self.hub.table, tags, listed)

        def use() -> None:
            self._parsed, self._bindings, self._keeper = parsed, bindings, keeper
            self._formulas = formulas if listed else None
            self._chained = any(ranks.values())
            self.hub.calculate = self._take if listed else None
            self.hub.spread_loss = self._spread_loss if listed else None
            if use_memory:
                use_memory()

        return use

    def _take(self, parts: Sequence[Batch]) -> Batch | None:
        assert self._formulas
        for part in parts:
            self._formulas.touch(part.where)
        return self._evaluate()

    def _spread_loss(self, slots: Slots) -> Slots:
        assert self._formulas
        marked = np.zeros(len(self.hub.table), np.bool_)
        marked[slots] = True
        self._formulas.spread(marked)
        marked[slots] = False
        derived = np.flatnonzero(marked & (self.hub.table.status < status.BAD))
        self._in_gap = np.union1d(self._in_gap, derived)
        return derived

    def _evaluate(self) -> Batch | None:
        if not self._formulas:
            return None
        table, changes = self.hub.table, []
        if self._keeper:
            self._keeper.before_evaluation()
        for results in self._formulas.evaluate():
            batch = results.batch(table, time.time_ns())
            news = _changed(batch, table)
            if len(self._in_gap):
                news |= np.isin(batch.slots, self._in_gap)
                self._in_gap = np.setdiff1d(self._in_gap, batch.slots, assume_unique=True)
            batch = batch if np.count_nonzero(news) == len(news) else batch.take(news)
            if len(batch):
                table.apply(batch)
                changes.append(batch)
                if self._chained:
                    self._formulas.touch(batch.where)
        if self._keeper:
            self._keeper.after_evaluation()
        return Batch.join(changes) if changes else None


def _changed(batch: Batch, table: TagTable) -> Mask:
    changed: Mask = table.bits[batch.where] != batch.bits
    if np.count_nonzero(changed) == len(changed):
        return changed
    changed |= table.status[batch.where] != batch.status
    if batch.boxed:
        changed |= [bool(table.boxed.get(slot) != batch.boxed.get(slot)) for slot in batch.slots.tolist()]
    return changed


def _ranks(names: Mapping[int, list[str]], table: TagTable) -> dict[int, int]:
    """How many calculated tags lie between each one and the devices."""
    needs = {
        slot: [used for name in own if (used := table.slot_of.get(name, -1)) in names] for slot, own in names.items()
    }
    ranks = dict.fromkeys(names, 0)
    for slot in TopologicalSorter({slot: used for slot, used in needs.items() if used}).static_order():
        ranks[slot] = max((ranks[used] + 1 for used in needs[slot]), default=0)
    return ranks
