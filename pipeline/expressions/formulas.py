"""Many expressions over the tag table. Only those whose inputs changed are evaluated, and like ones together."""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np

from pipeline.expressions.group import Group, Results, shape_of
from pipeline.expressions.language import Expression
from pipeline.expressions.operands import Rows
from pipeline.model.table import TagTable, grown
from pipeline.model.types import DataType, Mask, Slots


class Formula(NamedTuple):
    key: int  # the caller's number for it
    expression: Expression
    type: DataType  # of the result
    rank: int = 0  # lower ranks are evaluated first
    memory: Hashable = None  # for one with memory: what else those that are evaluated with it must share


class Evaluator(Protocol):
    keys: Slots
    inputs: list[Slots]  # each has a slot for each key

    def evaluate(self, rows: Rows) -> Iterator[Results]: ...


class Formulas:
    """All start as due. Build a new one when a name that they use stands for another slot.

    Names are looked up in `tags`, which is the table or a draft that it is about to adopt. With `for_alarms`, a truth
    that holds whatever its Bad inputs may be is Uncertain and not Bad, and an infinite input is past any limit.
    `with_memory` makes the evaluator of like formulas that have memory.
    """

    def __init__(
        self,
        table: TagTable,
        tags: TagTable,
        formulas: Iterable[Formula],
        for_alarms: bool = False,
        with_memory: Callable[[Sequence[Formula]], Evaluator] | None = None,
    ) -> None:
        members: dict[Hashable, list[Formula]] = {}
        for formula in formulas:
            shape = shape_of(formula.expression.parts, tags)
            members.setdefault((formula.rank, formula.type, formula.memory, shape), []).append(formula)
        self._groups: list[Evaluator] = []
        for like in sorted(members.values(), key=lambda like: like[0].rank):
            if with_memory and like[0].memory:
                self._groups.append(with_memory(like))
            else:
                keys, parts = np.array([one.key for one in like], np.intp), [one.expression.parts for one in like]
                self._groups.append(Group(table, tags, keys, parts, like[0].type, for_alarms))
        self._starts = [0, *accumulate(len(group.keys) for group in self._groups)]
        self._start_of = dict(zip(self._groups, self._starts, strict=False))
        self._due = np.ones(self._starts[-1] + 1, np.bool_)  # the last is never cleared, and ends the search

        # The formulas that use slot s are _users[_first[s]:_first[s + 1]].
        inputs, users = [np.zeros(0, np.intp)], [np.zeros(0, np.intp)]
        for start, group in zip(self._starts, self._groups, strict=False):
            inputs += group.inputs
            users += [np.arange(start, start + len(group.keys))] * len(group.inputs)
        used = np.concatenate(inputs)
        self._users = np.concatenate(users)[np.argsort(used, kind="stable")]
        self._counts = np.bincount(used)
        self._first = np.concatenate([[0], np.cumsum(self._counts)])
        self.grow(len(tags))

    def grow(self, size: int) -> None:
        """Follow the table, which has new slots that no formula uses."""
        self._counts, self._first = grown(self._counts, size), grown(self._first, size + 1, len(self._users))
        self._used = self._counts > 0  # an eighth of the size, and most slots of a batch are not

    def touch(self, slots: Slots | slice) -> None:
        """Make due what depends on these slots. While `evaluate` runs, that must be of a higher rank."""
        if isinstance(slots, slice):
            self._due[self._users[self._first[slots.start] : self._first[slots.stop]]] = True
            return
        slots = slots[self._used[slots].nonzero()[0]]
        if len(slots):
            counts = self._counts[slots]
            ends = counts.cumsum()
            self._due[self._users[(self._first[slots] + counts - ends).repeat(counts) + np.arange(ends[-1])]] = True

    def spread(self, marked: Mask) -> None:
        """Of formulas whose keys are slots: also mark those that depend on a marked slot, however indirectly."""
        for group in self._groups:
            for slots in group.inputs:
                marked[group.keys] |= marked[slots]

    def make_due(self, group: Evaluator, rows: Mask) -> None:
        start = self._start_of[group]
        self._due[start : start + len(rows)] |= rows

    def evaluate(self) -> Iterator[Results]:
        """What is due, by rank."""
        due, starts, position = self._due, self._starts, 0
        while (position := position + int(due[position:].argmax())) < starts[-1]:
            number = bisect_right(starts, position) - 1
            position = starts[number + 1]
            mine = due[starts[number] : position]
            rows = mine.nonzero()[0]
            mine.fill(False)
            first, last = int(rows[0]), int(rows[-1])
            yield from self._groups[number].evaluate(slice(first, last + 1) if last - first < len(rows) else rows)
